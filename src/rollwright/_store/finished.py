"""A finished run stands for the command that made it, and for no other."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from rollwright._algorithms.built_ins import BUILT_INS
from rollwright._config.settings import Settings
from rollwright._config.wording import brief

# The identity and the digests of the code cover these, by what they hold and not by where that is.
_COMPARED_ELSEWHERE = {
    *("model", "out", "tasks", "aggregation", *BUILT_INS),
    *("data", "eval_data", "columns", "agent", "reward", "group_reward", "reward_weights", "memory"),
}
# These say where and how the work is done, and not what is learned.
_OPERATIONAL = {
    *("runtime", "pools", "pool", "weight_store", "trackers", "checkpoint_every", "keep_checkpoints"),
    *("micro_batch_tokens", "activation_checkpointing"),
}


def setting_changes(recorded: Mapping[str, Any], settings: Settings) -> tuple[list[str], list[str]]:
    """The differences from run.json's `settings`: those that would give another result, and the others."""
    material, operational = list[str](), list[str]()
    for label, key, before, now in _pairs(recorded, settings):
        if key in _COMPARED_ELSEWHERE or _same(before, now):
            continue
        # A table may hold a secret.
        values = "has changed" if isinstance(now, Mapping) else f"was {brief(before)} and is now {brief(now)}"
        (operational if key in _OPERATIONAL else material).append(f"`{label}` {values}")
    return material, operational


def _pairs(recorded: Mapping[str, Any], settings: Settings) -> Iterator[tuple[str, str, Any, Any]]:
    """A setting that is newer than the run had its default."""
    for key, now in settings.model_dump(exclude=_COMPARED_ELSEWHERE).items():
        if key in recorded:
            yield key, key, recorded[key], now
    for before, task in zip(recorded.get("tasks", ()), settings.tasks, strict=False):
        for field in dataclasses.fields(task):
            key = field.name
            yield f"tasks.{task.name}.{key}", key, before.get(key, field.default), getattr(task, key)


def _same(before: Any, now: Any) -> bool:
    """run.json has a description in angle brackets for a secret or an object, and leaves out parts of a URL."""
    if isinstance(before, str) and ("<hidden" in before or "://" in before):
        return isinstance(now, str | int | list | Mapping)
    if isinstance(before, dict) and isinstance(now, Mapping):
        return before.keys() == set(map(str, now)) and all(_same(before[str(key)], now[key]) for key in now)
    if isinstance(before, list) and isinstance(now, list | tuple):
        return len(before) == len(now) and all(map(_same, before, now))
    if isinstance(before, str) and not isinstance(now, str) and now is not None:
        return before.startswith("<") or before == str(now)
    return bool(before == now)
