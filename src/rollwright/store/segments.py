"""An append-only sequence of checksummed frames, kept in numbered files.

The end of the last file may be unfinished, and is then ignored. Anything else that fails its checksum is damage.
"""

import contextlib
import os
import re
import struct
from collections.abc import Container, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple
from zlib import crc32

from rollwright.types.errors import RunError
from rollwright.utils import files

_SEGMENT_BYTES = 64 * 2**20
# Kind, length of the payload, checksum of the payload. The header has a checksum of its own, or else a damaged length
# would look like a torn tail and hide every later frame.
_FIELDS = struct.Struct("<BQI")
_HEADER_BYTES = _FIELDS.size + 4
# A kind that is not 0, and a length under a terabyte.
_LIKELY_HEADER = re.compile(rb"(?=[^\0].{5}\0\0\0)", re.DOTALL)


class JournalDamaged(RunError):
    """Every frame before byte `offset` of the segment `path` is whole."""

    def __init__(self, path: Path, offset: int) -> None:
        super().__init__(path, offset)
        self.path, self.offset = path, offset
        self.cause = f"the entry at byte {offset} of {path} is cut short or fails its checksum"
        if not path.exists():
            self.cause = f"{path} is missing"

    def __str__(self) -> str:
        return f"The journal is damaged: {self.cause}."


class SegmentWriter:
    def __init__(self, folder: Path, segment_bytes: int = _SEGMENT_BYTES) -> None:
        self._folder = folder
        self._segment_bytes = segment_bytes
        folder.mkdir(parents=True, exist_ok=True)
        existing = list(_consecutive(list_segments(folder)))
        self._number = max(len(existing), 1)
        self._size = sum(_HEADER_BYTES + len(payload) for path in existing[-1:] for _, payload in _frames(path, True))
        self._file = self._open()

    def append(self, kind: int, payload: bytes) -> None:
        """The frame has reached the operating system when this returns."""
        # On some shared file systems a lock holds on one machine only, and a suspended run can lose its lease.
        if os.fstat(self._file.fileno()).st_size != self._size:
            raise RunError(f"Another process has written to the journal in {self._folder}, so this run stops.")
        if self._size >= self._segment_bytes:
            self.close()
            self._number, self._size = self._number + 1, 0
            self._file = self._open()
        fields = _FIELDS.pack(kind, len(payload), crc32(payload))
        rest = memoryview(fields + crc32(fields).to_bytes(4, "little") + payload)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except BaseException:
            # Half a frame must not end up in the middle of the file.
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            raise
        self._size += _HEADER_BYTES + len(payload)

    def read(self) -> Iterator[tuple[int, bytes]]:
        return read_frames(self._folder)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        if not self._file.closed:
            with self._file:
                self.sync()

    def _open(self) -> BinaryIO:
        file = _segment_path(self._folder, self._number).open("ab", buffering=0)
        file.truncate(self._size)  # Drops the torn tail of an earlier writer.
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            files.sync(self._folder)
        return file


def read_frames(folder: Path) -> Iterator[tuple[int, bytes]]:
    """The kind and payload of each whole frame, in order, until it raises JournalDamaged. Safe beside a writer."""
    paths = list_segments(folder)
    for path in _consecutive(paths):
        yield from _frames(path, may_be_torn=path == paths[-1])


def surviving_kinds(data: bytes) -> Iterator[int]:
    """The kind of each frame whose header can still be found in a damaged stretch of a segment."""
    start = 0
    while match := _LIKELY_HEADER.search(data, start):
        start = match.start()
        if fields := _parse_header(data[start : start + _HEADER_BYTES]):
            yield fields[0]
            start += _HEADER_BYTES + fields[1]
        else:
            start += 1


class Frame(NamedTuple):
    """Where a frame's payload lies."""

    kind: int
    segment: int
    offset: int
    length: int
    checksum: int


class SegmentReader:
    """Reads on from a known frame, or a single frame. Safe while a writer appends. Close it after use."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number, self._descriptor = 0, -1

    def after(self, last: Frame | None, kinds: Container[int], head: int = 0) -> Iterator[tuple[Frame, bytes]]:
        """Each whole frame of `kinds` after `last`, with its payload. Of the others only the header is read.

        With `head`, only so many bytes of each payload are read, and they are not checked.
        """
        paths = list_segments(self._folder)
        first, start = (last.segment, last.offset + last.length) if last else (1, 0)
        for number, path in enumerate(_consecutive(paths), 1):
            if number < first:
                continue
            size = os.fstat(descriptor := self._open(number)).st_size
            while start < size:
                fields = _parse_header(os.pread(descriptor, _HEADER_BYTES, start))
                end = start + _HEADER_BYTES + (fields[1] if fields else 0)
                if not fields or end > size:
                    break
                if fields[0] in kinds:
                    frame = Frame(fields[0], number, start + _HEADER_BYTES, *fields[1:])
                    if (payload := os.pread(descriptor, head, frame.offset) if head else self.payload(frame)) is None:
                        break
                    yield frame, payload
                start = end
            if start < size and (number < len(paths) or os.pread(descriptor, max(size - end, 0), end).strip(b"\0")):
                raise JournalDamaged(path, start)
            start = 0

    def holds(self, frame: Frame) -> bool:
        """False if the journal was replaced since the frame was seen, or a resume wrote over it."""
        try:
            header = os.pread(self._open(frame.segment), _HEADER_BYTES, frame.offset - _HEADER_BYTES)
        except FileNotFoundError:
            return False
        return _parse_header(header) == (frame.kind, frame.length, frame.checksum)

    def payload(self, frame: Frame) -> bytes | None:
        """None if it fails its checksum."""
        payload = os.pread(self._open(frame.segment), frame.length, frame.offset)
        return payload if crc32(payload) == frame.checksum else None

    def share_read(self, last: Frame) -> float:
        sizes = [path.stat().st_size for path in list_segments(self._folder)]
        return (sum(sizes[: last.segment - 1]) + last.offset) / max(sum(sizes), 1)

    def close(self) -> None:
        if self._number:
            self._number = 0
            os.close(self._descriptor)

    def _open(self, number: int) -> int:
        if number != self._number:
            self.close()
            self._descriptor, self._number = os.open(_segment_path(self._folder, number), os.O_RDONLY), number
        return self._descriptor


def _segment_path(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}.seg"


def list_segments(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]" * 6 + ".seg"))


def _consecutive(paths: list[Path]) -> Iterator[Path]:
    for number, path in enumerate(paths, 1):
        if path != (expected := _segment_path(path.parent, number)):
            raise JournalDamaged(expected, 0)
        yield path


def _frames(path: Path, may_be_torn: bool) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        # What a live writer adds from here on is left for the next read.
        size = os.fstat(file.fileno()).st_size
        while (start := file.tell()) < size:
            frame = _read_frame(file, size)
            if frame is not None:
                yield frame
            elif may_be_torn and _is_torn(os.pread(file.fileno(), size - start, start)):
                return
            else:
                raise JournalDamaged(path, start)


def _is_torn(tail: bytes) -> bool:
    """Whether the writer never finished the frame that `tail` begins with."""
    fields = _parse_header(tail[:_HEADER_BYTES])
    # After a power cut a file can have its full length, with zeros for the blocks that were not written.
    return len(tail.rstrip(b"\0")) < _HEADER_BYTES + (fields[1] if fields else 0)


def _parse_header(header: bytes) -> tuple[int, int, int] | None:
    fields, checksum = header[: _FIELDS.size], header[_FIELDS.size :]
    if len(header) < _HEADER_BYTES or crc32(fields) != int.from_bytes(checksum, "little"):
        return None
    return _FIELDS.unpack(fields)


def _read_frame(file: BinaryIO, size: int) -> tuple[int, bytes] | None:
    if not (fields := _parse_header(file.read(min(_HEADER_BYTES, size - file.tell())))):
        return None
    kind, length, expected = fields
    payload = file.read(min(length, size - file.tell()))
    return (kind, payload) if len(payload) == length and crc32(payload) == expected else None
