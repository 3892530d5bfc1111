"""Loads a task's `data` and `eval_data`, which may be functions of a seed, and finds the examples that they share."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import islice
from typing import Any, cast

from rollwright.config.importing import load_function
from rollwright.config.task import Code, Task, TaskData, imitates, is_function
from rollwright.data.columns import complete, has_prompt, spelled, unboxed
from rollwright.data.demonstrations import demonstration, read_demonstrations
from rollwright.data.examples import Examples, Shape, Source, example_at, image_key, no_prompt, read_examples
from rollwright.data.images import image_parts
from rollwright.data.sources import place_of
from rollwright.types.episode import Example, text_of
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.image_files import map_embedded
from rollwright.utils.user_code import user_traceback

# A function of a seed gives this many held-out examples.
GENERATED_HELD_OUT = 100


def load_task_data(task: Task) -> TaskData:
    train, notes = _examples(task, "data")
    held_out, more = ((), []) if task.eval_data is None else _examples(task, "eval_data")
    return TaskData(name=task.name, train=train, held_out=held_out, weight=task.weight, notes=(*notes, *more))


def load_for_training(tasks: Sequence[Task]) -> list[TaskData]:
    """The tasks' data. Held-out examples that any task trains on would flatter a score, and are marked `left_out`."""
    return _mark_overlap([load_task_data(task) for task in tasks])


def load_for_evaluation(tasks: Sequence[Task], limit: int | None) -> list[TaskData]:
    """Holds out the first `limit` examples of `eval_data` that are not trained on or, if there is none, of `data`."""
    loaded = []
    for task, data in zip(tasks, _mark_overlap([_load_what_is_there(task) for task in tasks]), strict=True):
        examples = listed(data.train if task.eval_data is None else data.held_out)
        kept = islice((index for index in range(len(examples)) if index not in data.left_out), limit)
        held_out = examples.subset(kept) if isinstance(examples, Examples) else [examples[index] for index in kept]
        loaded.append(TaskData(name=task.name, train=(), held_out=held_out, notes=data.notes))
    return loaded


def _load_what_is_there(task: Task) -> TaskData:
    """Unreadable training data is only a note, since a model is often evaluated on another machine."""
    if task.eval_data is None:
        return load_task_data(task)
    held_out, notes = _examples(task, "eval_data")
    train: Sequence[Example] | _Generated = ()
    try:
        if isinstance(task.data, Iterator):
            raise SettingsError("It is an iterator, and reading it would leave nothing to train on.")
        if not is_function(task.data):
            train, _ = _examples(task, "data")
    except SettingsError as error:
        notes.append(f"{_label(task.name, 'eval_data')} cannot be compared with `data`. {error}")
    return TaskData(name=task.name, train=train, held_out=held_out, notes=tuple(notes))


def _mark_overlap(tasks: list[TaskData]) -> list[TaskData]:
    train = {task.name: task.train for task in tasks if not callable(task.train)}
    if not train:
        return tasks
    held_out = {task.name: listed(task.held_out) for task in tasks}
    shared = _trained_on(held_out, train)
    return [_leave_out(task, shared[task.name], len(held_out[task.name])) for task in tasks]


def _leave_out(task: TaskData, shared: Mapping[int, str], total: int) -> TaskData:
    if not shared:
        return task
    label = _label(task.name, "eval_data")
    trainers = sorted(set(shared.values()))
    where = "`data`" if trainers == [task.name] else f"the `data` of {' or '.join(map(repr, trainers))}"
    if len(shared) == total:
        note = f"{label}: every example is also in {where}, so its score is one on the training data."
        return replace(task, notes=(*task.notes, note))
    note = (
        f"{label}: {len(shared):,} of {total:,} examples are also in {where}, and are left out of the held-out score. "
        f"The first is {place_of(task.held_out, min(shared))}."
    )
    return replace(task, left_out=frozenset(shared), notes=(*task.notes, note))


def listed(held_out: Sequence[Example] | Callable[[int], Example]) -> Sequence[Example]:
    """Generated examples take the first seeds, which training never does. They are the same under every run seed."""
    return [held_out(seed) for seed in range(GENERATED_HELD_OUT)] if callable(held_out) else held_out


@dataclass(frozen=True)
class _Generated:
    """The user's function of a seed, with each of its results checked and shaped as a row of a file is."""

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
        location = f"{self.label}: the result for the seed {seed}"
        example = example_at(row, location, self.columns, self.shape)
        if self.needs_prompts and not has_prompt(example):
            raise no_prompt(example, location)
        return example


def _examples(task: Task, key: str) -> tuple[Sequence[Example] | _Generated, list[str]]:
    """The examples of the task's `data` or `eval_data`, and what the user should be told about them."""
    data, label = getattr(task, key), _label(task.name, key)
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


def _label(task: str, key: str) -> str:
    return f"Task {task!r}: `{key}`"


def _trained_on(
    held_out: Mapping[str, Iterable[Example]], train: Mapping[str, Iterable[Example]]
) -> dict[str, dict[int, str]]:
    """For each task, the indices of its held-out examples that are trained on, each with the task that does so."""
    by_key: defaultdict[bytes, list[tuple[str, int]]] = defaultdict(list)
    for task, examples in held_out.items():
        for index, example in enumerate(examples):
            by_key[_key(example, task)].append((task, index))
    shared: dict[str, dict[int, str]] = {task: {} for task in held_out}
    for trainer, examples in train.items():
        if not by_key:
            break
        for example in examples:
            for task, index in by_key.pop(_key(example, trainer), ()):
                shared[task][index] = trainer
    return shared


def _key(example: Example, task: str) -> bytes:
    """A hash of the prompt and the target. An example with no prompt is compared whole, within its own task."""
    compared: Any = [task, example]
    if has_prompt(example):
        messages = [
            message if any(image_parts([message])) else message | {"content": text_of(message)}
            for message in example["messages"]
        ]
        compared = [messages, example.get("tools"), spelled(example.get("target")), example.get("task_digest")]
    return blake2b(ascii(_canonical(map_embedded(compared, image_key))).encode(), digest_size=16).digest()


def _canonical(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """The value without what file formats differ in: the order of keys, nulls, and numbers that are text."""
    if id(value) in parents:
        return ...
    parents = (*parents, id(value))
    value = unboxed(value)
    if isinstance(value, Mapping):
        return {key: _canonical(value[key], parents) for key in sorted(value, key=str) if value[key] is not None}
    if isinstance(value, list | tuple):
        return [_canonical(item, parents) for item in value]
    return spelled(value)
