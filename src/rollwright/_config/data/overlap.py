"""Finds the held-out examples that are also trained on, which would flatter a score."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any

from rollwright._config.data.census import stand_in
from rollwright._config.data.conversations import text_of
from rollwright._config.data.images import image_parts
from rollwright._config.data.shapes import has_prompt, spelled
from rollwright._records.episode import Example
from rollwright._records.image_sources import map_embedded


def left_out(held_out: Sequence[Example], train: Iterable[Example], label: str) -> tuple[frozenset[int], list[str]]:
    """The indices of the held-out examples that scores leave out, and what to tell the user."""
    places: defaultdict[bytes, list[int]] = defaultdict(list)
    for index, example in enumerate(held_out):
        places[_key(example)].append(index)
    shared = frozenset(index for example in train for index in places.pop(_key(example), ()))
    if len(shared) == len(held_out):
        return frozenset(), [f"{label}: every example is also in `data`, so its score is one on the training data."]
    if not shared:
        return shared, []
    return shared, [
        f"{label}: {len(shared):,} of {len(held_out):,} examples are also in `data`, and are left out of the held-out "
        f"score. The first is example {min(shared) + 1}."
    ]


def _key(example: Example) -> bytes:
    """Its prompt and target, whatever file they came from. With no prompt, all of it."""
    compared: Any = example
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
