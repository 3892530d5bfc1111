"""Records the intervals in which a worker was busy."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_GAP_SECONDS = 0.01
"""Intervals that lie closer together are joined."""


class Stopwatch:
    def __init__(self) -> None:
        self._intervals: list[tuple[float, float]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        start, monotonic_start = time.time(), time.monotonic()
        try:
            yield
        finally:
            end = start + time.monotonic() - monotonic_start
            if self._intervals and 0 <= start - self._intervals[-1][1] < _MAX_GAP_SECONDS:
                start = self._intervals.pop()[0]
            self._intervals.append((start, end))

    def take(self) -> list[tuple[float, float]]:
        """The intervals since the last call, in Unix time."""
        intervals, self._intervals = self._intervals, []
        return intervals


def total_seconds(intervals: list[tuple[float, float]]) -> float:
    return sum(end - start for start, end in intervals)
