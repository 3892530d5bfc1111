"""Writes one part of each version.

Invariant: a manifest is on the shelf only while everything that it names is. It is written last and deleted first.
"""

import re
import uuid
from collections import deque
from collections.abc import Iterable

from torch import Tensor

from rollwright._records.errors import RunError
from rollwright._weights import deltas
from rollwright._weights.deltas import Bytes
from rollwright._weights.manifest import ANY_SERIES, HEAD, Bucket, Delta, Entry, Head, Manifest, Names, checksum, seal
from rollwright._weights.packing import ALIGNMENT, pack
from rollwright._weights.shelf import Shelf

# However small the deltas, a late joiner has to pass over the bucket once for each.
_LONGEST_CHAIN = 16


class Publisher:
    """Starts a series, which replaces any other on the shelf.

    All parts give the same `series`, and a new one each time the learner starts. Nothing else could tell a part of this
    learner's version from that of the learner before it. The last `keep` versions can be pulled.
    """

    def __init__(
        self,
        shelf: Shelf,
        part: int = 0,
        parts: int = 1,
        *,
        series: str | None = None,
        keep: int = 3,
        bucket_bytes: int = 64 << 20,
    ) -> None:
        if not 0 <= part < parts or keep < 1 or bucket_bytes <= 0 or bucket_bytes % ALIGNMENT:
            raise ValueError(f"Needs 0 <= part < parts, keep >= 1 and bucket_bytes a positive multiple of {ALIGNMENT}.")
        self.series = uuid.uuid4().hex if series is None and parts == 1 else series or ""
        if not re.fullmatch(r"[\w-]{1,100}", self.series, re.ASCII):
            raise ValueError("All parts need the same `series` of letters, digits and dashes, new at each start.")
        self.bytes_written = 0
        self._shelf, self._part, self._parts, self._bucket_bytes = shelf, part, parts, bucket_bytes
        self._names = Names(self.series, part)
        self._kept: deque[Manifest] = deque(maxlen=keep)
        self._latest: dict[int, tuple[Bucket, Bytes]] = {}
        try:
            self._start_series()
        except OSError as error:
            raise RunError(f"Cannot publish weights: {error}") from error

    def publish(self, version: int, tensors: Iterable[tuple[str, Tensor]]) -> int:
        """Returns the bytes written. Versions must rise, and may skip. One that failed can be tried again."""
        if self._kept and version <= self._kept[-1].version:
            raise ValueError(f"Version {version} cannot follow {self._kept[-1].version}. Start a new series.")
        before = self.bytes_written
        entries: list[Entry] = []
        try:
            buckets = [self._store(*numbered) for numbered in enumerate(pack(tensors, self._bucket_bytes, entries))]
            manifest = Manifest(self.series, version, self._part, self._parts, tuple(entries), tuple(buckets))
            self._put(self._names.manifest(version), seal(self._names.manifest(version), manifest))
            self._kept.append(manifest)
            self._latest = {index: self._latest[index] for index in range(len(buckets))}
            self._prune()
        except OSError as error:
            raise RunError(f"Cannot publish version {version} of the weights: {error}") from error
        return self.bytes_written - before

    def _start_series(self) -> None:
        if self._shelf.list(self._names.part):
            raise RunError(f"The weight series {self.series!r} was used before. Each start needs a new one.")
        if self._part == 0:
            self._put(HEAD, seal(HEAD, Head(self.series)))
            self._delete([name for name in self._shelf.list(ANY_SERIES) if not name.startswith(self._names.series)])

    def _store(self, index: int, data: Bytes) -> Bucket:
        digest = checksum(data.data)
        previous, old = self._latest.get(index, (None, data))
        if previous and previous.checksum == digest:
            return previous
        bucket = Bucket(len(data), digest, base=digest)
        if previous and previous.size == len(data):
            encoded = deltas.encode(old, data)
            delta = Delta(previous.checksum, checksum(encoded), len(encoded))
            chain = (*previous.deltas, delta)
            if len(chain) <= _LONGEST_CHAIN and sum(link.size for link in chain) < len(data):
                bucket = Bucket(len(data), digest, previous.base, chain)
            elif 2 * delta.size < len(data):  # Worth writing beside the new base, to spare those who keep up.
                bucket = Bucket(len(data), digest, digest, (delta,))
            if bucket.deltas:
                self._put(self._names.data(delta.checksum), encoded)
        if bucket.base == digest:
            self._put(self._names.data(digest), data.data)
        self._latest[index] = bucket, data
        return bucket

    def _prune(self) -> None:
        needed = {self._names.manifest(manifest.version) for manifest in self._kept}
        for bucket in (bucket for manifest in self._kept for bucket in manifest.buckets):
            needed.update(map(self._names.data, [bucket.base, *(delta.checksum for delta in bucket.deltas)]))
        self._delete([name for name in self._shelf.list(self._names.part) if name not in needed])

    def _delete(self, names: list[str]) -> None:
        for name in sorted(names, key=lambda name: not Names.is_manifest(name)):
            self._shelf.delete(name)

    def _put(self, name: str, data: bytes | memoryview) -> None:
        self._shelf.put(name, data)
        self.bytes_written += len(data)
