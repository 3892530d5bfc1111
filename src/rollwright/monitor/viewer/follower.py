"""Keeps up with a journal that may be growing."""

import threading
import time
from abc import ABC, abstractmethod
from contextlib import closing
from pathlib import Path
from secrets import token_hex
from typing import ClassVar

from rollwright.store.segments import Frame, SegmentReader
from rollwright.types.errors import RunError

SLICE_SECONDS = 0.25
"""How long one request may read the journal."""


class Follower(ABC):
    """Keeps up with a journal that may be growing, in slices of time short enough to answer a request after each."""

    kinds: ClassVar[frozenset[int]]
    """The entries to take. Of the others only the header is read."""

    def __init__(self, journal: Path) -> None:
        self.journal = journal
        self.lock = threading.RLock()
        self.progress = 0.0
        """The share of the journal that is read, which is 1 once there is nothing more to read."""
        self.error: str | None = None
        self._first: Frame | None
        self._last: Frame | None
        self._start_over()

    def advance(self) -> None:
        with self.lock, closing(SegmentReader(self.journal)) as reader:
            deadline = time.monotonic() + SLICE_SECONDS
            self.error = None
            try:
                self._find_place(reader)
                for frame, payload in reader.after(self._last, self.kinds):
                    self._take(frame, payload)
                    self._first, self._last = self._first or frame, frame
                    if time.monotonic() > deadline:
                        self.progress = min(reader.share_read(frame), 0.999)
                        return
            except (RunError, OSError) as error:  # What came before it can still be shown.
                self.error = str(error)
            self.progress = 1.0

    def catch_up(self) -> None:
        self.advance()
        while self.progress < 1:
            time.sleep(0.001)  # Or a request that waits for the lock would never get it.
            self.advance()

    def _find_place(self, reader: SegmentReader) -> None:
        """`keep_detail` may have moved what was read. A new run in the same folder may have the same last entry."""
        if self._first and self._last:
            self._first, self._last = reader.find(self._first), reader.find(self._last)
            if not (self._first and self._last):
                self._start_over()

    def _start_over(self) -> None:
        self._first = self._last = None
        self.reading = token_hex(4)
        """An id of this pass through the journal. It changes when what was read before no longer holds."""
        self._clear()

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _take(self, frame: Frame, payload: bytes) -> None: ...
