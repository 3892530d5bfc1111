"""Finds the held-out examples that are also trained on, which would flatter a score."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Any

from rollwright._config.data.census import stand_in
from rollwright._config.data.images import image_parts
from rollwright._config.data.shapes import has_prompt, spelled
from rollwright._records.episode import Example, text_of
from rollwright._records.image_sources import map_embedded


def trained_on(
    held_out: Mapping[str, Iterable[Example]], train: Mapping[str, Iterable[Example]]
) -> dict[str, dict[int, str]]:
    """For each task, the indices of its held-out examples that are trained on, each with the task that does so."""
    places: defaultdict[bytes, list[tuple[str, int]]] = defaultdict(list)
    for task, examples in held_out.items():
        for index, example in enumerate(examples):
            places[_key(example, task)].append((task, index))
    shared: dict[str, dict[int, str]] = {task: {} for task in held_out}
    for trainer, examples in train.items():
        for example in examples if places else ():
            for task, index in places.pop(_key(example, trainer), ()):
                shared[task][index] = trainer
    return shared


def _key(example: Example, task: str) -> bytes:
    """Its prompt and target, whatever file they came from. With no prompt it has a meaning only in its own task."""
    compared: Any = [task, example]
    if has_prompt(example):
        messages = [
            message if any(image_parts([message])) else message | {"content": text_of(message)}
            for message in example["messages"]
        ]
        compared = [messages, example.get("tools"), spelled(example.get("target"))]
    return blake2b(ascii(_canonical(map_embedded(compared, stand_in))).encode(), digest_size=16).digest()


def _canonical(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """Formats differ in the order of keys, in keeping nulls, and in having numbers."""
    if id(value) in parents:
        return ...
    parents = (*parents, id(value))
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _canonical(value[key], parents) for key in sorted(value, key=str) if value[key] is not None}
    if isinstance(value, list | tuple):
        return [_canonical(item, parents) for item in value]
    return spelled(value)
