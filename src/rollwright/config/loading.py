"""Reads a config file, whose paths are relative to it, and the `key=value` overrides of a command line."""

import datetime
import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollwright.algorithms.algorithm import BUILT_INS
from rollwright.config.foreign_settings import is_verl_key
from rollwright.config.task import hub_name, is_file_list, is_model_folder, is_reward_table, split_reference
from rollwright.config.unknown_keys import check_keys
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import brief, suggest
from rollwright.utils.files import open_text
from rollwright.utils.hub import is_clearly_path

# out=2024 names a folder, not a number.
_TEXT_KEYS = ("model", "out", "name", "pool")
_LIST_KEYS = ("data", "eval_data", "targets", "trackers", "silence")
# A bare value of these settings is short for a table with this one key.
_SHORT_FOR = {"lora": "rank", "optimizer": "name"}


def read_config(
    path: str | os.PathLike[str], overrides: Sequence[str] = (), *, local_model: bool = True
) -> dict[str, Any]:
    """The values for `parse_settings`, with absolute paths. Without `local_model`, `model` is a name on a server."""
    file = Path(os.path.abspath(os.path.expanduser(path)))
    values = read_toml(file)
    _anchor_paths(values, file.parent, local_model)
    _refuse_flags(overrides)
    changes = [parse_override(override) for override in overrides]
    if any(keys in (["steps"], ["epochs"]) and value is not None for keys, value in changes):
        values.pop("steps", None)
        values.pop("epochs", None)
    for keys, value in changes:
        if len(keys) > 1 and is_verl_key(keys[0]):
            values[".".join(keys)] = value  # Whole, for `parse_settings` to answer.
            continue
        if len(keys) > 1 and keys[0] in _SHORT_FOR and not isinstance(values.get(keys[0], {}), dict):
            values[keys[0]] = {_SHORT_FOR[keys[0]]: values[keys[0]]}
        assign(values, keys, value)
    # The file's paths are absolute by now, so this moves only those of the overrides.
    _anchor_paths(values, Path.cwd(), local_model)
    return values


def _refuse_flags(overrides: Sequence[str]) -> None:
    """TRL's command line has `--learning_rate 1e-6`."""
    if flags := [override.partition("=")[0] for override in overrides if override.startswith("--")]:
        try:
            check_keys(dict.fromkeys(flags))
        except SettingsError as error:
            raise SettingsError(f"Settings are given as key=value, with no dashes.\n{error}") from None


def read_toml(file: Path) -> dict[str, Any]:
    try:
        with open_text(file) as text:
            return tomllib.loads(text.read())
    except OSError as error:
        raise SettingsError(
            f"Cannot read the config file {file}: {error.strerror}. Give the path of a TOML file."
        ) from None
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(
            f'The config file {file} is not valid TOML: {error}. Write each setting once, as key = 1 or key = "text".'
        ) from None


def _anchor_paths(values: dict[str, Any], base: Path, local_model: bool) -> None:
    """Joins relative paths to `base`, in place. Values of the wrong type are left for `parse_settings` to explain."""
    out = values.get("out")
    model = values.get("model") if local_model else None
    tasks = values.get("tasks")
    if isinstance(out, str) and out.strip():
        values["out"] = _join(base, out)
    if model is not None:
        values["model"] = _anchor_model(model, base)
    for key in values.keys() & {*BUILT_INS, "optimizer", "callbacks"}:
        values[key] = _anchor_code(values[key], base)
    for task in tasks if isinstance(tasks, list) else [tasks]:
        if not isinstance(task, dict):
            continue
        for key in task.keys() & {"agent", "memory"}:
            task[key] = _anchor_code(task[key], base)
        for key in task.keys() & {"reward", "group_reward"}:
            task[key] = _anchor_reward(task[key], base)
        for key in task.keys() & {"data", "eval_data"}:
            task[key] = _anchor_data(task[key], base)


def _anchor_model(model: Any, base: Path) -> Any:
    is_folder = isinstance(model, str) and model and (is_clearly_path(model) or os.path.isdir(_join(base, model)))
    return _join(base, model) if is_folder else model


def _anchor_reward(reward: Any, base: Path) -> Any:
    if is_reward_table(reward):
        has_folder = reward["name"] == "reward_model" and "model" in reward
        return {**reward, "model": _anchor_model(reward["model"], base)} if has_folder else reward
    if isinstance(reward, list):
        return [_anchor_reward(item, base) for item in reward]
    if isinstance(reward, dict):
        return {name: _anchor_reward(item, base) for name, item in reward.items()}
    if isinstance(reward, str) and "/" in reward and is_model_folder(folder := _join(base, reward)):
        return folder
    return _anchor_code(reward, base)


def _anchor_data(data: Any, base: Path) -> Any:
    if is_file_list(data):
        return [_anchor_data(name, base) for name in data]
    if split_reference(data):
        return _anchor_code(data, base)
    return _join(base, data) if isinstance(data, str) and data and not hub_name(data) else data


def _anchor_code(code: Any, base: Path) -> Any:
    if isinstance(code, list):
        return [_anchor_code(item, base) for item in code]
    if isinstance(code, dict):
        return {name: _anchor_code(item, base) for name, item in code.items()}
    reference = split_reference(code)
    return f"{_join(base, reference[0])}:{reference[1]}" if reference else code


def _join(base: Path, path: str) -> str:
    return str(base / os.path.expanduser(path))


def parse_override(override: str) -> tuple[list[str], Any]:
    """The parts of the key, and the value: None if it was left empty, to bring the default back."""
    key, equals, text = override.partition("=")
    keys, text = key.strip().split("."), text.strip()
    if not equals or not all(keys):
        raise SettingsError(
            f"Cannot read the override {override!r}. Write key=value, such as steps=10 or tasks.NAME.max_tokens=64."
        )
    if not text:
        return keys, None
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if keys[-1] in _LIST_KEYS and text[0] + text[-1] == "[]":  # A shell has removed the quotes.
            return keys, [name.strip() for name in text[1:-1].split(",")]
        return keys, text
    is_text = keys[-1] in _TEXT_KEYS or keys[-2:-1] == ["columns"]
    if isinstance(value, datetime.date | datetime.time) or (is_text and not isinstance(value, str)):
        return keys, text
    return keys, value


def assign(values: dict[str, Any], keys: list[str], value: Any) -> None:
    """Sets the nested value that `keys` lead to. None removes it."""
    holder: Any = values
    for depth, key in enumerate(keys):
        slot: Any = key
        if isinstance(holder, list):
            slot = _find(holder, key, keys)
        elif not isinstance(holder, dict):
            raise SettingsError(
                f"Cannot set `{'.'.join(keys)}`: `{'.'.join(keys[:depth])}` is {brief(holder)}, not a table. "
                "Set it as a whole."
            )
        if depth < len(keys) - 1:
            holder = holder.setdefault(key, {}) if isinstance(holder, dict) else holder[slot]
        elif value is not None:
            holder[slot] = value
        elif isinstance(holder, list) or key in holder:
            del holder[slot]


def indices_by_key(items: list[Any]) -> dict[str, int]:
    """An override finds an item of a list by its name or, failing that, by its index."""
    indices = {
        str(item["name"]): index for index, item in enumerate(items) if isinstance(item, dict) and "name" in item
    }
    for index in range(len(items)):
        indices.setdefault(str(index), index)
    return indices


def _find(items: list[Any], key: str, keys: list[str]) -> int:
    indices = indices_by_key(items)
    if key not in indices:
        raise SettingsError(
            f"Cannot set `{'.'.join(keys)}`: the config file has no entry {key!r} there. {suggest(key, indices)}"
        )
    return indices[key]
