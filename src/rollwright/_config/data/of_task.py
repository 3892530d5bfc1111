"""Loads a task's `data` and `eval_data`, which may also be functions of a seed."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import cast

from rollwright._config.data.demonstrations import demonstration, read_demonstrations
from rollwright._config.data.examples import Shape, Source, example_at, no_prompt, read_examples
from rollwright._config.data.overlap import left_out
from rollwright._config.data.shapes import complete, has_prompt
from rollwright._config.functions import load_function
from rollwright._config.imitation import imitates
from rollwright._config.loaded import TaskData
from rollwright._config.task import Code, Task, is_function
from rollwright._config.wording import user_traceback
from rollwright._records.episode import Example
from rollwright._records.errors import RunError, SettingsError

# A function of a seed gives this many held-out examples.
GENERATED_HELD_OUT = 100


def load_task_data(task: Task) -> TaskData:
    train, notes = _examples(task, "data")
    data = TaskData(name=task.name, train=train, weight=task.weight, notes=tuple(notes))
    if task.eval_data is None:
        return data
    held_out, held_out_notes = _examples(task, "eval_data")
    notes += held_out_notes
    shared: frozenset[int] = frozenset()
    if not callable(train):
        shared, overlap_notes = left_out(listed(held_out), train, _label(task, "eval_data"))
        notes += overlap_notes
    return replace(data, held_out=held_out, left_out=shared, notes=tuple(notes))


def load_for_evaluation(task: Task, limit: int | None) -> TaskData:
    """Holds out the first `limit` examples of `eval_data` that are not trained on or, if there is none, of `data`."""
    key = "data" if task.eval_data is None else "eval_data"
    source, notes = _examples(task, key)
    examples, label = listed(source), _label(task, key)
    shared: frozenset[int] = frozenset()
    if key == "eval_data" and not is_function(task.data):
        try:
            if isinstance(task.data, Iterator):
                raise SettingsError("It is an iterator, and reading it would leave nothing to train on.")
            train, _ = _examples(task, "data")
        except SettingsError as error:
            # A model is often scored where its training data is not.
            notes.append(f"{label} is scored whole, since it cannot be compared with `data`. {error}")
        else:
            shared, overlap_notes = left_out(examples, listed(train), label)
            notes += overlap_notes
    kept = islice((index for index in range(len(examples)) if index not in shared), limit)
    return TaskData(name=task.name, train=(), held_out=[examples[index] for index in kept], notes=tuple(notes))


def listed(held_out: Sequence[Example] | Callable[[int], Example]) -> Sequence[Example]:
    """Generated examples take the first seeds, which training never does. They are the same under every run seed."""
    return [held_out(seed) for seed in range(GENERATED_HELD_OUT)] if callable(held_out) else held_out


@dataclass(frozen=True)
class _Generated:
    label: str
    function: Callable[[int], object]
    columns: Mapping[str, str]
    shape: Shape
    needs_prompts: bool

    def __call__(self, seed: int) -> Example:
        try:
            row = self.function(seed)
        except Exception as error:
            raise RunError(
                f"{self.label} failed for the seed {seed}. Fix this error:\n{user_traceback(error)}"
            ) from None
        place = f"{self.label}: the result for the seed {seed}"
        example = example_at(row, place, self.columns, self.shape)
        if self.needs_prompts and not has_prompt(example):
            raise no_prompt(example, place)
        return example


def _examples(task: Task, key: str) -> tuple[Sequence[Example] | _Generated, list[str]]:
    """With what the user should be told about them."""
    data, label = getattr(task, key), _label(task, key)
    if is_function(data):
        return _load_generated(cast(Code, data), task, label), []
    try:
        if imitates(task):
            reading = read_demonstrations(cast(Source, data), task.columns or {})
        else:
            reading = read_examples(cast(Source, data), task.columns, needs_prompts=task.agent is None)
    except SettingsError as error:
        raise SettingsError(f"{label}: {error}") from None
    return reading.examples, [f"{label}: {note}" for note in reading.notes]


def _load_generated(code: Code, task: Task, label: str) -> _Generated:
    function = load_function(code, label, ("seed",))
    if inspect.iscoroutinefunction(function):
        raise SettingsError(f"{label} is an async function. Make it a plain `def` that returns one example.")
    shape = demonstration if imitates(task) else complete
    generated = _Generated(label, function, task.columns or {}, shape, needs_prompts=task.agent is None)
    try:
        generated(0)  # A broken function should fail before the model is loaded.
    except RunError as error:
        raise SettingsError(str(error)) from None
    return generated


def _label(task: Task, key: str) -> str:
    return f"Task {task.name!r}: `{key}`"
