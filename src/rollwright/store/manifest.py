"""run.json: the mark that a folder is a run, its format, its identity, its latest settings and where it ran."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sized
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rollwright.config.settings import Settings
from rollwright.config.task import Task, is_file_list
from rollwright.store.command import TrainCommand
from rollwright.store.identity import Identity
from rollwright.types.errors import SettingsError
from rollwright.utils.files import sync
from rollwright.utils.machine import describe_environment
from rollwright.utils.redaction import Secrets, public_identity, public_settings

FORMAT = 2
NAME = "run.json"
DRAFT_NAME = ".rollwright.draft"
_KIND = "rollwright-run"
_MAX_DEPTH = 16


def write_manifest(folder: Path, settings: Settings, identity: Identity, command: TrainCommand | None = None) -> None:
    before = read_manifest(folder) or {}
    manifest: dict[str, Any] = {"kind": _KIND, "format": FORMAT, "version": version("rollwright")}
    manifest |= {"identity": public_identity(identity), "settings": recorded_settings(settings)}
    if command:
        manifest["command"] = command._asdict()
    if "fork" in before:
        manifest["fork"] = before["fork"]
    _write(folder, manifest | _environments(before))


def write_forked_manifest(folder: Path, parent: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    _write(folder, {**parent, "format": FORMAT, **changes})


def _write(folder: Path, manifest: Mapping[str, Any]) -> None:
    with (folder / DRAFT_NAME).open("w", encoding="utf-8") as file:
        file.write(json.dumps(manifest, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
    (folder / DRAFT_NAME).replace(folder / NAME)
    with suppress(OSError):  # Not every file system can sync a folder.
        sync(folder)


def recorded_settings(settings: Settings) -> dict[str, Any]:
    """As JSON's values, without secrets."""
    return public_settings(_describe_settings(settings))


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if the folder is not a run. Other tools write files called run.json too."""
    path = folder / NAME
    try:
        data = path.read_bytes()
    except PermissionError:
        raise SettingsError(f"Cannot read {path}. Change its permissions, or choose another folder.") from None
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}. Try again, or choose another folder.") from None
    manifest = _parse(data)
    if manifest is None:
        is_empty = not data.strip()
        if is_empty or _KIND.encode() in data or any(folder.glob("journal/*.seg")):
            stand_in = json.dumps({"kind": _KIND, "format": FORMAT, "identity": {}})
            raise SettingsError(
                f"{path} is {'empty' if is_empty else 'damaged'}. Nothing in the folder was changed. Restore the file "
                f"from a copy or, if there is none, write {stand_in} into it. The run can then be read, and the "
                "command that started it resumes it, without the check that its settings are the same."
            )
        return None
    if manifest["format"] > FORMAT:
        raise SettingsError(
            f"The run in {folder} has format {manifest['format']}, which is newer than this Rollwright can read "
            f"(format {FORMAT}). Upgrade Rollwright, or choose another folder."
        )
    return manifest


def _parse(data: bytes) -> dict[str, Any] | None:
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(manifest, dict) or manifest.get("kind") != _KIND or not isinstance(manifest.get("format"), int):
        return None
    tables = [manifest.get(key, {}) for key in ("identity", "settings")]
    return manifest if all(isinstance(table, dict) for table in tables) else None


def _environments(before: Mapping[str, Any]) -> dict[str, Any]:
    now, earlier = describe_environment(), before.get("earlier_environments", [])
    if before.get("environment", now) != now:
        earlier = [*earlier, before["environment"]]
    return {"environment": now, "earlier_environments": earlier}


def secrets_of(settings: Settings) -> Secrets:
    """The values that run.json hides. Keep the result for as long as a message may quote them."""
    return Secrets.of_settings(_describe_settings(settings))


def _describe_settings(settings: Settings) -> dict[str, Any]:
    values = settings.model_dump(exclude={"tasks", "callbacks"})
    values["callbacks"] = settings.callbacks  # pydantic would unfold one that is a dataclass.
    values["tasks"] = [_describe_task(task) for task in settings.tasks]
    return dict(_describe(values))


def _describe_task(task: Task) -> dict[str, Any]:
    values = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    for key in ("data", "eval_data"):
        if isinstance(values[key], Sized) and not isinstance(values[key], str) and not is_file_list(values[key]):
            values[key] = f"<{len(values[key])} examples>"
    return values


def _describe(value: object, depth: int = 0) -> Any:
    """As JSON, with a name in place of whatever JSON cannot hold."""
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(key): _describe(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [_describe(item, depth + 1) for item in value]
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"
