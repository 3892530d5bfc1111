"""Publishes versions of the weights as buckets of tensors, and reads them back."""

import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from rollwright.types.errors import RunError
from rollwright.weights.manifest import (
    ANY_LEARNER,
    HEAD,
    Bucket,
    Bytes,
    Delta,
    Head,
    Names,
    PartManifest,
    Record,
    TensorEntry,
    apply_delta,
    checksum,
    encode_delta,
    seal,
    unseal,
)
from rollwright.weights.store import WeightStore

ALIGNMENT = 16
"""Tensors and buckets start at multiples of this, so no number is split or misaligned."""
# However small the deltas, a late joiner has to pass over the bucket once for each.
_LONGEST_CHAIN = 16
_RETRY_PAUSES = (0.1, 0.5)
_LONGEST_POLL = 0.25
_THREADS = 4

Result = TypeVar("Result")


def pack(tensors: Iterable[tuple[str, Tensor]], bucket_bytes: int, entries: list[TensorEntry]) -> Iterator[Bytes]:
    """Yields buckets. It notes where each tensor is in `entries`, and has copied it before asking for the next."""
    bucket, position = np.zeros(bucket_bytes, np.uint8), 0
    for name, tensor in tensors:
        dtype = str(tensor.dtype).removeprefix("torch.")
        entries.append(TensorEntry(name, dtype, tuple(tensor.shape), position, position + tensor.nbytes))
        rest = tensor.detach().reshape(-1)
        while len(rest):
            room = torch.from_numpy(bucket[position % bucket_bytes :]).view(tensor.dtype)
            piece, rest = rest[: len(room)], rest[len(room) :]
            room[: len(piece)].copy_(piece)
            position += piece.nbytes + -piece.nbytes % ALIGNMENT
            if position % bucket_bytes == 0:
                yield bucket
                bucket = np.zeros(bucket_bytes, np.uint8)
    if position % bucket_bytes:
        yield bucket[: position % bucket_bytes]


def view(part_bytes: Bytes, entry: TensorEntry) -> Tensor:
    dtype = getattr(torch, entry.dtype)
    if entry.start == entry.end:
        return torch.empty(entry.shape, dtype=dtype)
    return torch.from_numpy(part_bytes[entry.start : entry.end]).view(dtype).reshape(entry.shape)


class Publisher:
    """Writes one part of each version, and deletes what earlier learners left in the store.

    All parts give the same `learner_id`, and a new one each time the learner starts. Nothing else could tell a part of
    this learner's version from that of the learner before it. The last `keep` versions can be pulled.

    Invariant: a manifest is in the store only while everything that it names is. It is written last and deleted first.
    """

    def __init__(
        self,
        weight_store: WeightStore,
        part: int = 0,
        parts: int = 1,
        *,
        learner_id: str | None = None,
        keep: int = 3,
        bucket_bytes: int = 64 << 20,
    ) -> None:
        if not 0 <= part < parts or keep < 1 or bucket_bytes <= 0 or bucket_bytes % ALIGNMENT:
            raise ValueError(f"Needs 0 <= part < parts, keep >= 1 and bucket_bytes a positive multiple of {ALIGNMENT}.")
        self.learner_id = uuid.uuid4().hex if learner_id is None and parts == 1 else learner_id or ""
        if not re.fullmatch(r"[\w-]{1,100}", self.learner_id, re.ASCII):
            raise ValueError("All parts need the same `learner_id` of letters, digits and dashes, new at each start.")
        self.bytes_written = 0
        self._weight_store, self._part, self._parts, self._bucket_bytes = weight_store, part, parts, bucket_bytes
        self._names = Names(self.learner_id, part)
        self._kept: deque[PartManifest] = deque(maxlen=keep)
        self._latest: dict[int, tuple[Bucket, Bytes]] = {}
        try:
            self._take_over_store()
        except OSError as error:
            raise RunError(f"Cannot publish weights: {error}") from error

    def publish(self, version: int, tensors: Iterable[tuple[str, Tensor]]) -> int:
        """Returns the bytes written. Versions must rise, and may skip. One that failed can be tried again."""
        if self._kept and version <= self._kept[-1].version:
            raise ValueError(f"Version {version} cannot follow {self._kept[-1].version}. Use a new `learner_id`.")
        before = self.bytes_written
        entries: list[TensorEntry] = []
        try:
            buckets = [self._store(*numbered) for numbered in enumerate(pack(tensors, self._bucket_bytes, entries))]
            manifest = PartManifest(self.learner_id, version, self._part, self._parts, tuple(entries), tuple(buckets))
            self._put(self._names.manifest(version), seal(self._names.manifest(version), manifest))
            self._kept.append(manifest)
            self._latest = {index: self._latest[index] for index in range(len(buckets))}
            self._prune()
        except OSError as error:
            raise RunError(f"Cannot publish version {version} of the weights: {error}") from error
        return self.bytes_written - before

    def _take_over_store(self) -> None:
        if self._weight_store.list(self._names.part):
            raise RunError(f"The `learner_id` {self.learner_id!r} was used before. Each start needs a new one.")
        if self._part == 0:
            self._put(HEAD, seal(HEAD, Head(self.learner_id)))
            self._delete(
                [name for name in self._weight_store.list(ANY_LEARNER) if not name.startswith(self._names.learner)]
            )

    def _store(self, index: int, data: Bytes) -> Bucket:
        digest = checksum(data.data)
        previous, old = self._latest.get(index, (None, data))
        if previous and previous.checksum == digest:
            return previous
        bucket = Bucket(len(data), digest, base=digest)
        if previous and previous.size == len(data):
            encoded = encode_delta(old, data)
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
        self._delete([name for name in self._weight_store.list(self._names.part) if name not in needed])

    def _delete(self, names: list[str]) -> None:
        for name in sorted(names, key=lambda name: not Names.is_manifest(name)):
            self._weight_store.delete(name)

    def _put(self, name: str, data: bytes | memoryview) -> None:
        self._weight_store.put(name, data)
        self.bytes_written += len(data)


class Superseded(RunError):
    """The version will never be in the store again, and a later one is: pull that."""

    def __init__(self, version: int, newest: int) -> None:
        super().__init__(version, newest)
        self.version, self.newest = version, newest

    def __str__(self) -> str:
        return f"Version {self.version} of the weights is not kept. The learner has reached version {self.newest}."


class Subscriber:
    """Reads versions back, one pull at a time.

    Invariant: a pull returns exactly the bytes that one learner published as that version, or raises and changes
    nothing.
    """

    def __init__(self, weight_store: WeightStore) -> None:
        self.bytes_pulled = 0
        self._weight_store = weight_store
        self._held: dict[str, Bytes] = {}
        """The buckets of the last pull, by checksum."""
        self._counting = threading.Lock()
        self._deadline = 0.0

    def pull(self, version: int, timeout: float) -> Mapping[str, Tensor]:
        """Waits for the version from the learner that started last.

        No later pull changes the tensors. Writing to them is safe, but costs the next pull a full copy.
        """
        self._deadline = time.monotonic() + timeout
        try:
            manifests = self._wait_for(version)
            while True:
                try:
                    return self._assemble(manifests)
                except OSError:
                    # Bytes also go missing when they are pruned, or when the learner starts again.
                    failed, manifests = manifests, self._wait_for(version)
                    if manifests == failed:
                        raise
        except OSError as error:
            raise RunError(f"Cannot pull version {version} of the weights: {error}.") from error

    def _wait_for(self, version: int) -> list[PartManifest]:
        pause = 0.005
        while isinstance(found := _retrying(lambda: self._find(version)), str):
            if time.monotonic() >= self._deadline:
                raise TimeoutError(f"time ran out while waiting for {found}")
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL)
        return found

    def _find(self, version: int) -> list[PartManifest] | str:
        """The manifest of each part, or what is still missing."""
        if not (head := self._record(HEAD, Head)):
            return "a learner to start"
        manifests: list[PartManifest] = []
        while not manifests or len(manifests) < manifests[0].parts:
            names = Names(head.learner_id, len(manifests))
            if not (manifest := self._record(names.manifest(version), PartManifest)):
                versions = [
                    int(name.removeprefix(names.manifests)) for name in self._weight_store.list(names.manifests)
                ]
                # The version may have been written while the names were listed.
                if versions and max(versions) > version and self._get(names.manifest(version)) is None:
                    raise Superseded(version, max(versions))
                return f"the learner to publish part {len(manifests)}"
            manifests.append(manifest)
        return manifests

    def _assemble(self, manifests: list[PartManifest]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        jobs: list[tuple[Names, Bucket, Bytes]] = []
        for manifest in manifests:
            part_bytes, start = np.empty(sum(bucket.size for bucket in manifest.buckets), np.uint8), 0
            for bucket in manifest.buckets:
                data = part_bytes[start : start + bucket.size]
                jobs.append((Names(manifest.learner_id, manifest.part), bucket, data))
                start += bucket.size
            for entry in manifest.tensors:
                if entry.name in tensors:
                    raise RunError(f"Version {manifest.version} of the weights has {entry.name} twice.")
                tensors[entry.name] = view(part_bytes, entry)
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(lambda job: self._fill(*job), jobs))
        self._held = {bucket.checksum: data for _, bucket, data in jobs}
        return tensors

    def _fill(self, names: Names, bucket: Bucket, data: Bytes) -> None:
        starts = [bucket.checksum, *(delta.before for delta in reversed(bucket.deltas))]
        if start := next((start for start in starts if start in self._held), None):
            with suppress(OSError):  # The way from the base may not need what failed.
                data[:] = self._held[start]
                return self._follow(names, bucket, bucket.route(start) or (), data)
        data[:] = np.frombuffer(self._data(names, bucket.base), np.uint8)
        return self._follow(names, bucket, bucket.route(bucket.base) or (), data)

    def _follow(self, names: Names, bucket: Bucket, route: tuple[Delta, ...], data: Bytes) -> None:
        for delta in route:
            apply_delta(self._data(names, delta.checksum), data)
        if checksum(data.data) != bucket.checksum:
            raise OSError(f"the bytes rebuilt for {names.data(bucket.checksum)} do not match their checksum")

    def _data(self, names: Names, digest: str) -> bytes | memoryview:
        if time.monotonic() >= self._deadline:
            raise TimeoutError("time ran out while reading it")

        def read() -> bytes | memoryview:
            data = self._get(names.data(digest))
            if data is None or checksum(data) != digest:
                raise OSError(f"{names.data(digest)} {'is missing' if data is None else 'does not match its checksum'}")
            return data

        return _retrying(read)

    def _record(self, name: str, kind: type[Record]) -> Record | None:
        data = self._get(name)
        return None if data is None else unseal(name, data, kind)

    def _get(self, name: str) -> bytes | memoryview | None:
        data = self._weight_store.get(name)
        with self._counting:
            self.bytes_pulled += len(data or b"")
        return data


def _retrying(read: Callable[[], Result]) -> Result:
    for pause in _RETRY_PAUSES:
        with suppress(OSError):
            return read()
        time.sleep(pause)
    return read()
