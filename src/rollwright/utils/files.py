"""Files: writing them durably, and reading the text files that users give us."""

import errno
import io
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

import charset_normalizer

from rollwright.types.errors import RunError, SettingsError

_ENCODINGS = {"utf_8": "UTF-8", "utf_16": "UTF-16", "cp1252": "Windows-1252"}
_BLOCK = 1 << 16
# Almost any bytes decode as Windows-1252, and charset-normalizer accepts a short Greek file as such. But the languages
# of Windows-1252 never have four accented letters in a row.
_NOT_PUNCTUATION = r"[^\0-\x7f\xa0«»\u2013-\u2026]"
_ANOTHER_SCRIPT = re.compile(rf"(?={_NOT_PUNCTUATION}{{0,3}}[À-ÿ]){_NOT_PUNCTUATION}{{4}}")
SAVE_AS_UTF8 = 'Save it as UTF-8 (in Excel, as "CSV UTF-8").'


def sync(path: Path) -> None:
    """Flushes a file to the disk or, for a folder, the names in it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():  # Some file systems sync only files.
            raise
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


def remove(path: Path) -> None:
    """Removes what it can, and never follows a link."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def write_failure(path: Path, error: Exception) -> RunError:
    cause = getattr(error, "strerror", None) or error
    return RunError(
        f"Cannot write {path}: {cause}. Free some space, or mend that cause, and the same command resumes the run."
    )


@contextmanager
def open_text(path: Path, note: Callable[[str], None] = lambda _: None) -> Iterator[TextIO]:
    """Streams a data file, a config file or a corpus as text, without its byte-order mark.

    Raises `SettingsError` at bytes that do not fit the encoding. `note` is told if the encoding may be a wrong guess.
    """
    with path.open("rb") as opened:
        file: BinaryIO = opened if opened.seekable() else io.BytesIO(opened.read())  # A pipe can be read only once.
        # With no chunks to rate, the first candidate that decodes wins. Ratings can rank valid UTF-8 below cp1252.
        match = charset_normalizer.from_bytes(
            _sample(file), cp_isolation=list(_ENCODINGS), steps=1, chunk_size=0, preemptive_behaviour=False
        ).best()
        if match is None or (match.encoding == "cp1252" and _ANOTHER_SCRIPT.search(str(match))):
            raise SettingsError(f"{path} is not text in any of: {', '.join(_ENCODINGS.values())}. {SAVE_AS_UTF8}")
        if match.encoding == "cp1252":
            words = [word for word in str(match).split() if not word.isascii()]
            note(f"{path} is read as Windows-1252, as in {' '.join(words)!r:.80}. Is that garbled? {SAVE_AS_UTF8}")
        file.seek(0)
        with io.TextIOWrapper(file, "utf_8_sig" if match.encoding == "utf_8" else match.encoding) as text:
            try:
                yield text
            except UnicodeDecodeError as error:
                raise SettingsError(
                    f"{path}, line {_line_of(error, file)} is not {_ENCODINGS[match.encoding]} like the text before "
                    f"it: the file is damaged, or mixes encodings. {SAVE_AS_UTF8}"
                ) from None


def _sample(file: BinaryIO) -> bytes:
    """The first line that is not ASCII. charset-normalizer would hold a whole file in memory."""
    sample = bytearray(next((line for line in iter(lambda: file.readline(_BLOCK), b"") if not line.isascii()), b""))
    while sample and _may_split_a_character(sample) and (byte := file.read(1)):
        sample += byte
    return bytes(sample)


def _may_split_a_character(sample: bytearray) -> bool:
    """Whether it may end inside a UTF-16 code unit, a UTF-8 sequence or a big-endian surrogate pair."""
    return len(sample) % 2 == 1 or sample[-1] > 0x7F or 0xD8 <= sample[-2] <= 0xDB


def _line_of(error: UnicodeDecodeError, file: BinaryIO) -> int:
    """The line of the bad byte. The error has only its offset in the chunk that was read last."""
    end = file.tell() - len(error.object) + error.start
    file.seek(0)
    return 1 + sum(file.read(min(_BLOCK, end - start)).count(b"\n") for start in range(0, end, _BLOCK))
