"""Reads a config file, whose paths are relative to it."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollwright._algorithms.built_ins import BUILT_INS
from rollwright._config.overrides import assign, parse_override
from rollwright._config.settings import is_clearly_path
from rollwright._config.task import hub_name, split_reference
from rollwright._records.errors import SettingsError
from rollwright._system.text import open_text


def read_config(
    path: str | os.PathLike[str], overrides: Sequence[str] = (), *, local_model: bool = True
) -> dict[str, Any]:
    """The values for `parse_settings`, with their paths made absolute. A server's model name is no path."""
    file = Path(os.path.abspath(os.path.expanduser(path)))
    values = read_toml(file)
    _anchor_paths(values, file.parent, local_model)
    changes = [parse_override(override) for override in overrides]
    if any(keys in (["steps"], ["epochs"]) and value is not None for keys, value in changes):
        values.pop("steps", None)
        values.pop("epochs", None)
    for keys, value in changes:
        assign(values, keys, value)
    # The file's paths are absolute by now, so this moves only those of the overrides.
    _anchor_paths(values, Path.cwd(), local_model)
    return values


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
    """Values of the wrong type are left for `parse_settings` to explain."""
    out, model, tasks = values.get("out"), values.get("model") if local_model else None, values.get("tasks")
    if isinstance(out, str) and out.strip():
        values["out"] = _join(base, out)
    if isinstance(model, str) and model and (is_clearly_path(model) or os.path.isdir(_join(base, model))):
        values["model"] = _join(base, model)
    for key in values.keys() & BUILT_INS.keys():
        values[key] = _anchor_code(values[key], base)
    for task in tasks if isinstance(tasks, list) else [tasks]:
        if not isinstance(task, dict):
            continue
        for key in task.keys() & {"agent", "reward", "group_reward", "memory"}:
            task[key] = _anchor_code(task[key], base)
        for key in task.keys() & {"data", "eval_data"}:
            if split_reference(task[key]):
                task[key] = _anchor_code(task[key], base)
            elif isinstance(task[key], str) and task[key] and not hub_name(task[key]):
                task[key] = _join(base, task[key])


def _anchor_code(code: Any, base: Path) -> Any:
    if isinstance(code, list):
        return [_anchor_code(item, base) for item in code]
    if isinstance(code, dict):
        return {name: _anchor_code(item, base) for name, item in code.items()}
    reference = split_reference(code)
    return f"{_join(base, reference[0])}:{reference[1]}" if reference else code


def _join(base: Path, path: str) -> str:
    return str(base / os.path.expanduser(path))
