"""Refuses keys that are no settings, all at once, and says of each what was most likely meant.

A key may be ours but in the wrong place, another trainer's (`foreign_settings`), or a slip of the hand.
"""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

from rollwright.config.foreign_settings import dotted_keys, foreign_answer, is_verl_key
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import closest

P = ParamSpec("P")
T = TypeVar("T")
Place = Literal["run", "task", "pool", "evaluate"]

_FIRST_NAME = re.compile(r"Here that is `(\w+)")
_IN_EVALUATE = {"group_size": "samples"}
"""Other settings have their own name there, or that without `eval_`."""


def check_keys(values: Mapping[str, Any]) -> None:
    """The keys of a run, of its tasks and of its pools."""
    lines = _explain(values, "run", _keys_of("run"))
    tasks, pools = values.get("tasks"), values.get("pools")
    for index, task in enumerate(tasks if isinstance(tasks, Sequence) else [tasks]):
        if isinstance(task, Mapping):
            lines += _of_task(task, task_label(task, index))
    for name, pool in pools.items() if isinstance(pools, Mapping) else ():
        if isinstance(pool, Mapping):
            lines += _explain(pool, "pool", _keys_of("pool"), f"pools.{name}.")
    _refuse(lines)


def check_task_keys(task: Mapping[str, Any], label: str) -> None:
    _refuse(_of_task(task, label))


def task_label(task: Mapping[str, Any], index: int) -> str:
    return f"Task {task['name']!r}" if "name" in task else f"`tasks.{index}`"


def explains_keywords(place: Place) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Python's own TypeError would name one unknown keyword, and no remedy."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        known = inspect.signature(function).parameters.keys() - {"self"}

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> T:
            if not kwargs.keys() <= known:
                _refuse(_explain(kwargs, place, known))
            return function(*args, **kwargs)

        return checked

    return decorate


def _refuse(lines: list[str]) -> None:
    if lines:
        raise SettingsError("\n".join(lines))


def _of_task(task: Mapping[str, Any], label: str) -> list[str]:
    return [f"{label}: {line}" for line in _explain(task, "task", _keys_of("task"))]


def _explain(values: Mapping[str, Any], place: Place, known: Collection[str], prefix: str = "") -> list[str]:
    """One line for the keys that share their advice. No value is quoted, since it may be a secret."""
    by_advice: dict[str, list[str]] = {}
    for key, value in values.items():
        # In a file for verl, `model` is a table.
        if key not in known or (key == "model" and isinstance(value, Mapping) and value):
            for name in dotted_keys(str(key), value):
                by_advice.setdefault(_advice(name, place, known), []).append(f"`{prefix}{name}`")
    return [
        f"Unknown setting{'s' if len(names) > 1 else ''} {', '.join(names)}. {advice}"
        for advice, names in by_advice.items()
    ]


def _advice(key: str, place: Place, known: Collection[str]) -> str:
    plain = key.lstrip("+~-")
    if plain != key and plain.partition(".")[0] in known and not ("." in key and is_verl_key(key)):
        return f"Write it as `{plain}`."
    if advice := _elsewhere(plain, place, known):
        return advice
    if answer := foreign_answer(key):
        first = _FIRST_NAME.match(answer.text)
        is_of_run = first and first[1] in _keys_of("run") and first[1] not in ("tasks", "pools")
        where = _elsewhere(first[1], place, known) if first and is_of_run else None
        return f"{answer.text} {where}" if where else answer.text
    if "." in key and is_verl_key(key):
        return "That is how verl writes its keys. docs/switching.md gives ours for them."
    if meant := closest(plain, known):
        return f"Did you mean `{meant}`?"
    meant = closest(plain, {*_keys_of("run"), *_keys_of("task")})
    return (meant and _elsewhere(meant, place, known)) or "docs/settings.md lists those that there are."


def _elsewhere(name: str, place: Place, known: Collection[str]) -> str | None:
    """Where one of our names belongs, if not here."""
    if name in known:
        return None
    if name in _keys_of("run"):
        if place != "evaluate":
            above = "[[tasks]]" if place == "task" else "table"
            return (
                f"`{name}` is a setting of the run, not of a {place}. "
                f"Move it out of the {place}: in a config file, above the first {above}."
            )
        if (own := _IN_EVALUATE.get(name, name.removeprefix("eval_"))) in known:
            return f"`evaluate` calls it `{own}`."
        return f"`{name}` is a setting of `train`, which `evaluate` does not take."
    if name in _keys_of("task"):
        return f"Set `{name}` on a task; on the command line that is tasks.NAME.{name}=..."
    if name in _keys_of("pool"):
        return f"Set `{name}` on a pool; on the command line that is pools.NAME.{name}=..."
    return None


@functools.cache
def _keys_of(place: Place) -> frozenset[str]:
    # These modules use this one as they are imported.
    from rollwright.config.pools import Pool
    from rollwright.config.settings import Settings
    from rollwright.config.task import Task

    if place == "task":
        return frozenset(field.name for field in dataclasses.fields(Task))
    return frozenset((Pool if place == "pool" else Settings).model_fields)
