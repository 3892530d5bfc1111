"""What all readers of data have in common."""

import contextlib
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from typing import IO, Any, NoReturn, Protocol

from rollwright.types.errors import SettingsError

Rows = Iterator[tuple[str, object]]
"""Each row with its place, for error messages."""


class Store(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class BadRow(Exception):
    """The message goes after the place of the row."""


def is_blank(value: object) -> bool:
    # pandas writes a missing value as NaN.
    return (
        not value.strip() if isinstance(value, str) else value is None or (isinstance(value, float) and value != value)
    )


# Keeps rows on disk. As Python objects they take several times the size of their file.


class Spool:
    """A list in a nameless temporary file, so a run does not notice when its data file is changed or removed."""

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        except OSError as error:
            _refuse(error)
        weakref.finalize(self, _discard, self._file)
        self._offsets = array("Q", [0])

    def append(self, row: object) -> None:
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(row)))
        except OSError as error:
            _refuse(error)

    def finish(self) -> None:
        """Makes the rows readable."""
        try:
            self._file.flush()
        except OSError as error:
            _refuse(error)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        # pread moves no file position, so threads and forked processes can read at once.
        start = self._offsets[index]
        return pickle.loads(os.pread(self._file.fileno(), self._offsets[index + 1] - start, start))


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the last flush fails again.
        file.close()


def _refuse(error: OSError) -> NoReturn:
    raise SettingsError(
        f"Cannot keep the examples in a temporary file: {error.strerror}. "
        "Free some space, or set TMPDIR to a folder on a larger disk."
    ) from None
