"""When a worker was busy."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SAME_STRETCH_SECONDS = 0.01


class Stopwatch:
    def __init__(self) -> None:
        self._stretches: list[tuple[float, float]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        start, ticks = time.time(), time.monotonic()
        try:
            yield
        finally:
            end = start + time.monotonic() - ticks
            if self._stretches and 0 <= start - self._stretches[-1][1] < _SAME_STRETCH_SECONDS:
                start = self._stretches.pop()[0]
            self._stretches.append((start, end))

    def take(self) -> list[tuple[float, float]]:
        """The stretches since the last call, in Unix time."""
        stretches, self._stretches = self._stretches, []
        return stretches


def total_seconds(stretches: list[tuple[float, float]]) -> float:
    return sum(end - start for start, end in stretches)
