"""The command that started a run, as far as run.json can give it back.

Only the keys of its overrides are recorded. Their values come from the recorded settings, which hold no secrets.
"""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

from rollwright.config.loading import indices_by_key
from rollwright.config.pools import Pool

_DESCRIPTION = re.compile(r"<[\w.<> ]+>|.*<hidden.*", re.DOTALL)


class TrainCommand(NamedTuple):
    config: str
    """The absolute path of the config file."""
    overridden: list[str]


def recorded_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of run.json's `settings`, as a user would write them."""
    values = deepcopy(dict(settings))
    for pool in values.get("pools", {}).values():
        # A pool that states `gpus = 0` gets none, while one that leaves it out gets one where there are any.
        for key, field in Pool.model_fields.items():
            if key in pool and pool[key] == field.get_default(call_default_factory=True):
                del pool[key]
    return values


def is_only_described(value: Any) -> bool:
    """Whether run.json has, somewhere in this value, a description in place of a secret or an object."""
    if isinstance(value, Mapping):
        return any(map(is_only_described, value.values()))
    if isinstance(value, list):
        return any(map(is_only_described, value))
    return isinstance(value, str) and bool(_DESCRIPTION.fullmatch(value))


def recorded_overrides(manifest: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The command's overrides as key=value, and the keys of those that are hidden. `out` is in neither."""
    values, overrides, hidden = recorded_values(manifest["settings"]), [], []
    for key in TrainCommand(**manifest["command"]).overridden:
        value: Any = values
        for part in key.split("."):
            value = _member(value, part)
        if is_only_described(value):
            hidden.append(key)
        elif key != "out":
            overrides.append(f"{key}={'' if value is None else _toml(value)}")
    return overrides, hidden


def _member(holder: Any, key: str) -> Any:
    if isinstance(holder, list):
        holder = {name: holder[index] for name, index in indices_by_key(holder).items()}
    if isinstance(holder, dict):
        return holder.get(key)
    return holder if key == "rank" else None  # A `lora` table with only a rank is recorded as that number.


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{_toml(key)}={_toml(item)}" for key, item in value.items() if item is not None)
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
