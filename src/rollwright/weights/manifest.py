"""What is in a weight store, and under which names.

Each start of the learner has a new learner id, and each of its ranks publishes one part of every version. A part is the
bytes of its tensors, end to end and cut into buckets. Full copies and deltas of buckets are named after their
checksums. A part's manifest, which is written last, says how to reach each bucket.
"""

from typing import TypeVar

import msgspec
import numpy as np
import zstandard
from msgspec import Struct
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

HEAD = "weights-head"
ANY_LEARNER = "weights."
_SEAL_BYTES = 32
# Suits numbers of one, two and four bytes alike, so a bucket may mix them.
_PLANES = 4

Bytes = NDArray[np.uint8]
Record = TypeVar("Record", bound=Struct)


class Head(Struct, frozen=True):
    """The learner that started last."""

    learner_id: str


class Delta(Struct, frozen=True):
    before: str
    """The checksum of the bucket that it applies to."""
    checksum: str
    size: int


class Bucket(Struct, frozen=True):
    size: int
    checksum: str
    base: str
    """The checksum of its latest full copy."""
    deltas: tuple[Delta, ...] = ()
    """Oldest first. The first may lead to the base, for readers that were just behind it."""

    def route(self, start: str) -> tuple[Delta, ...] | None:
        """The deltas that lead here from the bytes with that checksum, if any do."""
        if start == self.checksum:
            return ()
        matches = [index for index, delta in enumerate(self.deltas) if delta.before == start]
        return self.deltas[matches[-1] :] if matches else None


class TensorEntry(Struct, frozen=True):
    """Where a tensor's bytes are in its part."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class PartManifest(Struct, frozen=True):
    learner_id: str
    version: int
    part: int
    parts: int
    tensors: tuple[TensorEntry, ...]
    buckets: tuple[Bucket, ...]


class Names:
    """The names in the store of one part's objects. The attributes are prefixes."""

    def __init__(self, learner_id: str, part: int) -> None:
        self.learner = f"{ANY_LEARNER}{learner_id}."
        self.part = f"{self.learner}{part}."
        self.manifests = f"{self.part}version-"

    def manifest(self, version: int) -> str:
        return f"{self.manifests}{version}"

    def data(self, checksum: str) -> str:
        return f"{self.part}{checksum}"

    @staticmethod
    def is_manifest(name: str) -> bool:
        return name.rpartition(".")[2].startswith("version-")


def checksum(data: bytes | memoryview) -> str:
    return xxh3_128_hexdigest(data)


def seal(name: str, record: Struct) -> bytes:
    """The checksum covers the name, so a record under another's name counts as damaged."""
    body = msgspec.msgpack.encode(record)
    return checksum(name.encode() + body).encode() + body


def unseal(name: str, data: bytes | memoryview, kind: type[Record]) -> Record:
    body = bytes(data[_SEAL_BYTES:])
    if bytes(data[:_SEAL_BYTES]) != checksum(name.encode() + body).encode():
        raise OSError(f"{name} does not match its checksum")
    return msgspec.msgpack.decode(body, type=kind)


def encode_delta(before: Bytes, after: Bytes) -> bytes:
    """The lossless difference between two buckets of the same size.

    A small update leaves most of a number's bits as they were, above all its sign and exponent. So the XOR of the two
    is mostly zeros, and sorting its bytes by their position in a number puts like with like for the compressor.
    """
    planes = np.empty((_PLANES, len(after) // _PLANES), np.uint8)
    for index, plane in enumerate(planes):
        np.bitwise_xor(before[index::_PLANES], after[index::_PLANES], out=plane)
    return zstandard.ZstdCompressor(level=1).compress(planes.data)


def apply_delta(delta: bytes | memoryview, bucket: Bytes) -> None:
    planes = np.frombuffer(zstandard.ZstdDecompressor().decompress(delta), np.uint8).reshape(_PLANES, -1)
    for index, plane in enumerate(planes):
        bucket[index::_PLANES] ^= plane
