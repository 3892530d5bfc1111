"""Which example comes next."""

import random
from collections.abc import Iterator, Sequence
from itertools import count

from rollwright._config.loaded import TaskData
from rollwright._config.settings import Settings
from rollwright._records.episode import Example
from rollwright._records.seeds import derive_seed

_GENERATED_HELD_OUT = 100


def step_sizes(settings: Settings, tasks: Sequence[TaskData]) -> list[int]:
    """The number of groups in each step. An epoch ends with a short step rather than leave examples out."""
    if settings.epochs is None:
        return [settings.groups_per_step] * (settings.steps or 0)
    full, rest = divmod(sum(_size(task) for task in tasks), settings.groups_per_step)
    return ([settings.groups_per_step] * full + [rest] * bool(rest)) * settings.epochs


def training_examples(tasks: Sequence[TaskData], seed: int, *, by_epoch: bool) -> Iterator[tuple[str, Example]]:
    """Task names and examples without end. Tasks take turns by weight, so that even a short stretch has the mix.

    With `by_epoch`, a task whose examples have all been drawn waits for the others.
    """
    streams = {task.name: _shuffled(task, seed) for task in tasks}
    while True:
        drawn = dict.fromkeys(streams, 0)
        while open_tasks := [task for task in tasks if not by_epoch or drawn[task.name] < _size(task)]:
            task = min(open_tasks, key=lambda task: (drawn[task.name] + 0.5) / task.weight)
            drawn[task.name] += 1
            yield task.name, next(streams[task.name])


def held_out_examples(task: TaskData) -> Sequence[Example]:
    """Generated examples take odd seeds and training takes even ones. They are the same under every run seed."""
    if callable(task.held_out):
        return [task.held_out(2 * index + 1) for index in range(_GENERATED_HELD_OUT)]
    return task.held_out


def _shuffled(task: TaskData, seed: int) -> Iterator[Example]:
    for index in count():
        if callable(task.train):
            yield task.train(derive_seed(seed, task.name, index) // 2 * 2)
        else:
            order = list(range(len(task.train)))
            random.Random(derive_seed(seed, task.name, index)).shuffle(order)
            yield from (task.train[position] for position in order)


def _size(task: TaskData) -> int:
    assert not callable(task.train), "the settings refuse epochs over generated data"
    return len(task.train)
