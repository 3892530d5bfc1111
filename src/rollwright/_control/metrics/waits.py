"""Accounts for a step's time: by what the loop was waiting for, or by what it was running itself."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

from rollwright._records.episode import Metrics

Wait = Literal["episodes", "reward", "learner", "weights", "evaluation"]
Work = Literal["driver", "selection", "group_filter", "shaping", "advantage", "replay", "memory"]
"""A setting whose code the loop runs, or else "driver"."""

# A shorter wait may only be the time that it takes to fetch an event that has already happened.
_IDLE_SECONDS = 0.05

_counting: ContextVar["Waits | None"] = ContextVar("waits", default=None)


class Waits:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now, self._since = now, now()
        self._seconds = defaultdict[str, float](float)
        self._wait: Wait | None = None
        self._step_ended = False
        self._work: Work = "driver"
        self._worked = defaultdict[str, float](float)
        """Seconds of the loop's own work, until it is known whether they held the step up."""

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Within this, `charged_to` reports here."""
        token = _counting.set(self)
        try:
            yield
        finally:
            _counting.reset(token)

    @contextmanager
    def waiting(self, wait: Wait | None) -> Iterator[None]:
        """None is time that says nothing about later steps: a learner's recovery, or the first evaluation."""
        self.switch("driver")
        if wait != self._wait or self._step_ended:
            self._charge_work()
        self._wait, self._step_ended = wait, False
        yield
        seconds = self._lap()
        if wait in ("learner", "weights") and seconds > _IDLE_SECONDS:
            # The loop caught up and still had to wait, so its own work meanwhile cost the step nothing.
            seconds += sum(self._worked.values())
            self._worked.clear()
        if wait:
            self._seconds[wait] += seconds

    def switch(self, work: Work) -> Work:
        """Returns what the loop was doing until now."""
        before, self._work = self._work, work
        self._worked[before] += self._lap()
        return before

    def take(self) -> Metrics:
        """Since the last call."""
        self.switch("driver")
        self._charge_work()
        self._step_ended = True
        seconds = dict.fromkeys([*get_args(Wait), "driver"], 0.0) | self._seconds
        self._seconds.clear()
        return {f"wait_seconds/{what}": value for what, value in seconds.items()}

    def _charge_work(self) -> None:
        if self._wait:
            for work, seconds in self._worked.items():
                self._seconds[work] += seconds
        self._worked.clear()

    def _lap(self) -> float:
        since, self._since = self._since, self._now()
        return self._since - since


@contextmanager
def charged_to(work: Work) -> Iterator[None]:
    """Marks code that runs a part of the algorithm, so that a slow one can be named. It is also a decorator."""
    waits = _counting.get()
    before = waits.switch(work) if waits else work
    try:
        yield
    finally:
        if waits:
            waits.switch(before)
