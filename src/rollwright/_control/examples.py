"""Which example comes next."""

import random
from collections.abc import Iterator, Sequence
from itertools import count, islice

from rollwright._config.data.of_task import GENERATED_HELD_OUT, listed
from rollwright._config.loaded import TaskData
from rollwright._config.settings import Settings
from rollwright._records.episode import Example
from rollwright._records.seeds import derive_seed
from rollwright._records.step import Position


def step_sizes(settings: Settings, tasks: Sequence[TaskData]) -> list[int]:
    """The number of groups in each step. An epoch ends with a short step rather than leave examples out."""
    if settings.epochs is None:
        return [settings.groups_per_step] * (settings.steps or 0)
    full, rest = divmod(sum(_size(task) for task in tasks), settings.groups_per_step)
    return ([settings.groups_per_step] * full + [rest] * bool(rest)) * settings.epochs


class TrainingExamples:
    """The run's examples by number. The order depends on the seed and the tasks alone, so a number is a position."""

    def __init__(self, settings: Settings, tasks: Sequence[TaskData], position: Position) -> None:
        self._draws = enumerate(_draws(tasks, settings.seed, by_epoch=settings.epochs is not None))
        passed = set(position.passed)
        self._untrained = {number: draw for number, draw in islice(self._draws, position.reached) if number in passed}

    def __getitem__(self, number: int) -> tuple[TaskData, int]:
        """The task, and the example's key."""
        while number not in self._untrained:
            self._untrained.update([next(self._draws)])
        return self._untrained[number]

    def forget(self, number: int) -> None:
        del self._untrained[number]


def example_of(task: TaskData, key: int) -> Example:
    return task.train(key) if callable(task.train) else task.train[key]


def held_out_examples(tasks: Sequence[TaskData]) -> list[tuple[int, str, Example]]:
    """Those to score, each with its group's number and its task.

    Examples that are left out keep their numbers, by which a journal knows the groups of an unfinished evaluation.
    """
    every = ((task, index, example) for task in tasks for index, example in enumerate(listed(task.held_out)))
    return [
        (number, task.name, example)
        for number, (task, index, example) in enumerate(every)
        if index not in task.left_out
    ]


def _draws(tasks: Sequence[TaskData], seed: int, *, by_epoch: bool) -> Iterator[tuple[TaskData, int]]:
    """Tasks take turns by weight, so that even a short stretch has the mix.

    With `by_epoch`, a task whose examples have all been drawn waits for the others.
    """
    streams = {task.name: shuffled(task, seed) for task in tasks}
    while True:
        drawn = dict.fromkeys(streams, 0)
        while open_tasks := [task for task in tasks if not by_epoch or drawn[task.name] < _size(task)]:
            task = min(open_tasks, key=lambda task: (drawn[task.name] + 0.5) / task.weight)
            drawn[task.name] += 1
            yield task, next(streams[task.name])


def shuffled(task: TaskData, seed: int) -> Iterator[int]:
    """Indices of examples, or seeds of generated ones."""
    for index in count():
        if callable(task.train):
            yield max(derive_seed(seed, task.name, index), GENERATED_HELD_OUT)
        else:
            order = list(range(len(task.train)))
            random.Random(derive_seed(seed, task.name, index)).shuffle(order)
            yield from order


def _size(task: TaskData) -> int:
    assert not callable(task.train), "the settings refuse epochs over generated data"
    return len(task.train)
