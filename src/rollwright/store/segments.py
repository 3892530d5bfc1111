"""An append-only sequence of checksummed frames, kept in numbered files.

The end of the last file may be unfinished, and is then ignored. Anything else that fails its checksum is damage.
A closed file may be replaced as a whole, with frames that are shorter or left out.

Beside a closed file is its table of contents: the fields of each header, and a checksum of them all. It only spares a
reader the walk through the file, which makes the system read all of it. One that is absent or does not fit is ignored.
"""

import contextlib
import os
import re
import shutil
import struct
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO, NamedTuple
from zlib import crc32

from rollwright.types.errors import RunError
from rollwright.utils import files

_SEGMENT_BYTES = 64 * 2**20
_DRAFT_PREFIX = ".draft-"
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
        for draft in folder.glob(f"{_DRAFT_PREFIX}*"):
            files.remove(draft)
        existing = list(_consecutive(list_segments(folder)))
        self._number = max(len(existing), 1)
        self._size, self._contents = 0, bytearray()
        for kind, payload in _frames(existing[-1], may_be_torn=True) if existing else ():
            self._size += _HEADER_BYTES + len(payload)
            self._contents += signature(kind, payload)
        self._file = self._open()

    def append(self, kind: int, payload: bytes) -> None:
        """The frame has reached the operating system when this returns."""
        self._check_alone()
        if self._size >= self._segment_bytes:
            self.close_segment()
        header = _header(kind, payload)
        rest = memoryview(header + payload)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except BaseException:
            # Half a frame must not end up in the middle of the file.
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            raise
        self._size += _HEADER_BYTES + len(payload)
        self._contents += header[: _FIELDS.size]

    def close_segment(self) -> int:
        """Returns the number of the last segment that nothing more will be added to."""
        self._check_alone()
        if self._size:
            self.close()
            _write_contents(self._folder, self._number, self._contents)
            self._number, self._size, self._contents = self._number + 1, 0, bytearray()
            self._file = self._open()
        return self._number - 1

    def read(self) -> Iterator[tuple[int, bytes]]:
        return read_frames(self._folder)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        if not self._file.closed:
            with self._file:
                self.sync()

    def _check_alone(self) -> None:
        # On some shared file systems a lock holds on one machine only, and a suspended run can lose its lease.
        if os.fstat(self._file.fileno()).st_size != self._size:
            raise RunError(f"Another process has written to the journal in {self._folder}, so this run stops.")

    def _open(self) -> BinaryIO:
        _contents_path(self._folder, self._number).unlink(missing_ok=True)  # From before a damaged end was set aside.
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


def read_segment(folder: Path, number: int) -> Iterator[tuple[int, bytes]]:
    """The frames of a closed segment."""
    return _frames(_segment_path(folder, number), may_be_torn=False)


def replace_segment(folder: Path, number: int, frames: Iterable[tuple[int, bytes]]) -> None:
    """A reader, or a start after a crash, finds all of the old file or all of the new one.

    A payload that takes the place of another must end with that one's `signature`.
    """
    path, draft = _segment_path(folder, number), folder / f"{_DRAFT_PREFIX}{token_hex(4)}"
    contents = bytearray()
    try:
        with draft.open("xb") as file:
            shutil.copymode(path, draft)
            for kind, payload in frames:
                header = _header(kind, payload)
                file.writelines((header, payload))
                contents += header[: _FIELDS.size]
        files.sync(draft)
        _contents_path(folder, number).unlink(missing_ok=True)
        draft.rename(path)
    finally:
        files.remove(draft)
    _write_contents(folder, number, contents)
    files.sync(folder)


def signature(kind: int, payload: bytes) -> bytes:
    return _FIELDS.pack(kind, len(payload), crc32(payload))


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
        self._by_signature: dict[bytes, Frame] | None = None
        """The frames of the open segment, once one was not where it had been."""

    def after(self, last: Frame | None, kinds: Container[int], head: int = 0) -> Iterator[tuple[Frame, bytes]]:
        """Each whole frame of `kinds` after `last`, with its payload. Of the others only the header is read.

        With `head`, only so many bytes of each payload are read, and they are not checked. Nothing would then
        show that a table of contents is wrong, so none is used.
        """
        paths = list_segments(self._folder)
        first, start = (last.segment, last.offset + last.length) if last else (1, 0)
        for number, path in enumerate(_consecutive(paths), 1):
            if number < first:
                continue
            size = os.fstat(descriptor := self._open(number)).st_size
            contents = self._contents(size) if number < len(paths) and not head else {}
            while start < size:
                fields = contents.get(start) or _parse_header(os.pread(descriptor, _HEADER_BYTES, start))
                end = start + _HEADER_BYTES + (fields[1] if fields else 0)
                if not fields or end > size:
                    break
                if fields[0] in kinds:
                    frame = Frame(fields[0], number, start + _HEADER_BYTES, *fields[1:])
                    if (payload := os.pread(descriptor, head, frame.offset) if head else self._read(frame)) is None:
                        break
                    yield frame, payload
                start = end
            if start < size and (number < len(paths) or os.pread(descriptor, max(size - end, 0), end).strip(b"\0")):
                raise JournalDamaged(path, start)
            start = 0

    def holds(self, frame: Frame) -> bool:
        """False if the journal was replaced since the frame was seen, a resume wrote over it, or it has moved."""
        try:
            header = os.pread(self._open(frame.segment), _HEADER_BYTES, frame.offset - _HEADER_BYTES)
        except FileNotFoundError:
            return False
        return _parse_header(header) == (frame.kind, frame.length, frame.checksum)

    def payload(self, frame: Frame) -> bytes | None:
        """If its segment has been replaced since, what took its place. None if it is gone or fails its checksum."""
        if (payload := self._read(frame)) is not None:
            return payload
        moved = self._moved(frame)
        return self._read(moved) if moved else None

    def find(self, frame: Frame) -> Frame | None:
        """The frame or, if its segment has been replaced since, what took its place. None if it is gone."""
        if self.holds(frame):
            return frame
        try:
            return self._moved(frame)
        except FileNotFoundError:
            return None

    def share_read(self, last: Frame) -> float:
        sizes = [path.stat().st_size for path in list_segments(self._folder)]
        return (sum(sizes[: last.segment - 1]) + last.offset) / max(sum(sizes), 1)

    def close(self) -> None:
        if self._number:
            self._number, self._by_signature = 0, None
            os.close(self._descriptor)

    def _read(self, frame: Frame) -> bytes | None:
        payload = os.pread(self._open(frame.segment), frame.length, frame.offset)
        return payload if crc32(payload) == frame.checksum else None

    def _moved(self, frame: Frame) -> Frame | None:
        self._open(frame.segment)
        if self._by_signature is None:
            self._by_signature = dict(self._signatures())
        return self._by_signature.get(_FIELDS.pack(frame.kind, frame.length, frame.checksum))

    def _contents(self, size: int) -> dict[int, tuple[int, int, int]]:
        """The header at each offset of the open segment. Empty if it has no table of contents that fits it."""
        try:
            data = _contents_path(self._folder, self._number).read_bytes()
        except OSError:
            return {}
        table, checksum = data[:-4], data[-4:]
        if not table or len(table) % _FIELDS.size or crc32(table) != int.from_bytes(checksum, "little"):
            return {}
        contents, end = {}, 0
        for fields in _FIELDS.iter_unpack(table):
            contents[end] = fields
            end += _HEADER_BYTES + fields[1]
        last = max(contents)
        fits = end == size and _parse_header(os.pread(self._descriptor, _HEADER_BYTES, last)) == contents[last]
        return contents if fits else {}

    def _signatures(self) -> Iterator[tuple[bytes, Frame]]:
        """Each frame of the open segment, under its own signature and that of the frame that it may have replaced."""
        start = 0
        while fields := _parse_header(os.pread(self._descriptor, _HEADER_BYTES, start)):
            frame = Frame(fields[0], self._number, start + _HEADER_BYTES, *fields[1:])
            start = frame.offset + frame.length
            yield _FIELDS.pack(*fields), frame
            yield os.pread(self._descriptor, _FIELDS.size, start - _FIELDS.size), frame

    def _open(self, number: int) -> int:
        if number != self._number:
            self.close()
            self._descriptor, self._number = os.open(_segment_path(self._folder, number), os.O_RDONLY), number
        return self._descriptor


def _segment_path(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}.seg"


def _contents_path(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}.toc"


def _write_contents(folder: Path, number: int, table: bytearray) -> None:
    with contextlib.suppress(OSError):  # Readers can do without it.
        _contents_path(folder, number).write_bytes(table + crc32(table).to_bytes(4, "little"))


def list_segments(folder: Path) -> list[Path]:
    listed = {int(path.stem) for path in folder.glob("[0-9]" * 6 + ".seg")}
    # A listing may miss a file that is replaced meanwhile, or have it twice.
    paths = ((number, _segment_path(folder, number)) for number in range(1, max(listed, default=0) + 1))
    return [path for number, path in paths if number in listed or path.exists()]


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


def _header(kind: int, payload: bytes) -> bytes:
    fields = signature(kind, payload)
    return fields + crc32(fields).to_bytes(4, "little")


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
