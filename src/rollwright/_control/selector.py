"""Asks one task's selections, and checks what they answer."""

import inspect
import reprlib
from collections.abc import Callable, Iterator
from copy import deepcopy
from numbers import Integral
from random import Random
from typing import Any

from rollwright._algorithms.algorithm import Algorithm
from rollwright._algorithms.selection import HOOKS, hooks_of
from rollwright._config.loaded import TaskData
from rollwright._control.answers import ask
from rollwright._control.examples import example_of, shuffled
from rollwright._control.metrics.waits import charged_to
from rollwright._records.episode import Episode, Example
from rollwright._records.errors import RunError
from rollwright._records.seeds import derive_seed

_LARGEST_GROUP = 4096


class Selector:
    def __init__(self, task: TaskData, algorithm: Algorithm) -> None:
        self._task, self._seed, self._picks = task, algorithm.run.seed, 0
        self._hooks: dict[str, list[tuple[str, Callable[..., Any]]]] = {hook: [] for hook in HOOKS}
        for part in algorithm.selection:
            built = ask(part.name, part.build, algorithm.run)
            for hook in hooks_of(part):
                self._hooks[hook].append((part.name, getattr(built, hook) if inspect.isclass(part.code) else built))
        # A filter uses up more examples than there are slots, so the task's order goes on by itself.
        self._order: Iterator[int] | None = shuffled(task, self._seed) if algorithm.filters else None

    def pick(self, default: int) -> int:
        """An index, or the seed of a generated example."""
        self._picks += 1
        for name, pick in self._hooks["pick"]:
            examples = self._task.train
            assert not callable(examples), "the settings refuse to pick from generated data"
            index = _ask(name, pick, examples, self._rng("pick"))
            if not _is_whole(index) or not 0 <= index < len(examples):
                raise _wrong(name, index, f"an index below {len(examples)}, the size of task {self._task.name!r},")
            return int(index)
        return next(self._order) if self._order else default

    def present(self, key: int) -> Example:
        """Call it for the latest pick."""
        example = example_of(self._task, key)
        for place, (name, present) in enumerate(self._hooks["present"]):
            if not isinstance(example := _ask(name, present, deepcopy(example), self._rng(place)), dict):
                raise _wrong(name, example, "an example, as a dict,")
        return example

    def size(self, episodes: list[Episode]) -> int:
        """The largest that any selection asks for."""
        largest = 0
        for name, size in self._hooks["size"]:
            answer = _ask(name, size, list(episodes))
            if not _is_whole(answer) or answer > max(_LARGEST_GROUP, len(episodes)):
                raise _wrong(name, answer, f"a group's size, a whole number up to {_LARGEST_GROUP},")
            largest = max(largest, int(answer))
        return largest

    @property
    def observes(self) -> bool:
        return bool(self._hooks["observe"])

    def observe(self, key: int, episodes: list[Episode]) -> None:
        for name, observe in self._hooks["observe"]:
            _ask(name, observe, key, list(episodes))

    def _rng(self, purpose: int | str) -> Random:
        return Random(derive_seed(self._seed, self._task.name, "selection", self._picks, purpose))


@charged_to("selection")
def _ask(name: str, hook: Callable[..., Any], *arguments: Any) -> Any:
    return ask(name, hook, *arguments)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _wrong(name: str, answer: object, needed: str) -> RunError:
    return RunError(f"{name!r} gave {reprlib.repr(answer)} where {needed} was needed.")
