"""Numbers that the user's code logs, and their means. Agents, reward functions and components all use this.

A mistake in a call raises at that call. No number does, since a metric must not decide how an episode or a run ends.
"""

import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any

MAX_NAMES = 128
"""For an episode, and in a step for a task or for the algorithm. Each name is a curve in the viewer and trackers."""
MAX_VALUE = 1e30
"""Trackers store 32-bit floats, and sums of larger values might overflow."""
_MAX_NAME_LENGTH = 128

Sink = Callable[[str, Any], object]
_sink: ContextVar[Sink | None] = ContextVar("sink", default=None)


def log(name: str, value: Any) -> None:
    """Reports a number, or a list or a tensor of them, from a component of the algorithm.

    The step's metric `algorithm/SETTING/NAME` is the mean of all of them, NaN aside. A loss or a loss weight gives a
    tensor with one value for each token. Outside a run this does nothing, so a component can be tested by itself.
    """
    name = checked_name(name)
    if sink := _sink.get():
        sink(name, value)


@contextmanager
def logging_to(sink: Sink) -> Iterator[None]:
    """Where `log` reports within this block, and in the tasks and threads that inherit its context."""
    token = _sink.set(sink)
    try:
        yield
    finally:
        _sink.reset(token)


def is_name(name: Any) -> bool:
    return isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()


def checked_name(name: Any) -> str:
    if not is_name(name):
        raise ValueError(
            f"A metric's name must be one line of 1 to {_MAX_NAME_LENGTH} characters, not {reprlib.repr(name)}."
        )
    return str.__str__(name)


def checked_number(name: str, value: Any) -> float | None:
    """None for a number that cannot be part of a mean: NaN, or one beyond `MAX_VALUE`."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, Real):
        raise ValueError(
            f"The metric {name!r} is {reprlib.repr(value)}, but it must be a number, a bool, or an array or a tensor "
            "with no dimensions."
        )
    size: Any = abs(number)
    return float(number) if size <= MAX_VALUE else None


class Tally:
    """A sum and a count for each name, so that a mean is the same however its values were divided up.

    The learner adds tensors, which stay on their device until `read`.
    """

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Any, Any]] = {}

    def __len__(self) -> int:
        return len(self._totals)

    def __contains__(self, name: str) -> bool:
        return name in self._totals

    def __add__(self, other: "Tally") -> "Tally":
        both = Tally()
        for name, (total, count) in [*self._totals.items(), *other._totals.items()]:
            both.add(name, total, count)
        return both

    def __radd__(self, _zero: int) -> "Tally":
        """For `sum`, which starts from 0."""
        return self

    def add(self, name: str, total: Any, count: Any = 1) -> None:
        if name in self._totals:
            total, count = self._totals[name][0] + total, self._totals[name][1] + count
        self._totals[name] = total, count

    def add_numbers(self, name: str, values: Any) -> None:
        """Takes a number, or a list, an array or a tensor of numbers."""
        values = values.tolist() if hasattr(values, "tolist") else values
        for value in values if isinstance(values, list | tuple) else [values]:
            if (number := checked_number(name, value)) is not None:
                self.add(name, number)

    def read(self) -> "Tally":
        """A copy with plain numbers."""
        copy = Tally()
        copy._totals = {name: (float(total), int(count)) for name, (total, count) in self._totals.items()}
        return copy

    def means(self, prefix: str = "") -> dict[str, float]:
        """Of the `MAX_NAMES` names that have the most values."""
        totals = self._totals
        commonest = sorted(totals, key=lambda name: (-totals[name][1], name))[:MAX_NAMES]
        return {prefix + name: totals[name][0] / totals[name][1] for name in sorted(commonest) if totals[name][1]}
