"""What `model` names: a whole model, or changes to a base. Either is a folder, or a name on the Hub at one commit."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from rollwright.types.errors import SettingsError
from rollwright.utils.hub import (
    ADAPTER_CONFIG,
    WEIGHT_FILES,
    cannot_load,
    find_config,
    is_clearly_path,
    snapshot_origin,
)


class ModelSource(str):
    """The model's name or folder, which is what messages and run.json show, with all else that decides what loads."""

    commit: str | None = None
    """On the Hub. None for a folder."""
    base: "ModelSource | None" = None
    """Of an adapter, or of a checkpoint that holds only what was trained."""
    trust_remote_code: bool = False
    text_only: bool = False
    """Whether a model that can do without its vision tower is to."""

    def with_fields(self, name: str | None = None, **changes: Any) -> "ModelSource":
        source = ModelSource(name or self)
        vars(source).update(vars(self) | changes)
        return source

    @property
    def whole(self) -> "ModelSource":
        """The model that has a config and all weights: this one, or its base."""
        return self.with_fields(self.base, commit=self.base.commit, base=None) if self.base else self


class NamedBase(NamedTuple):
    name: str
    """An absolute path, or a name on the Hub."""
    revision: str | None
    named_in: Path


def pin_model(
    model: str, *, revision: str | None = None, base_revision: str | None = None, prefer_cache: bool = False
) -> ModelSource:
    """Finds the base, if there is one, and fixes what is on the Hub at a commit."""
    if isinstance(model, ModelSource):
        return model
    source = ModelSource(model)
    if os.path.isdir(model):
        base = named_base(Path(model))
    elif is_clearly_path(source):
        raise cannot_load(source, "There is no such folder.")
    else:
        config = find_config(model, revision, prefer_cache=prefer_cache)
        source.commit = config.parent.name
        base = _adapters_base(config) if config.name == ADAPTER_CONFIG else None
    if base:
        source.base = _pin_base(source, base, base_revision or base.revision, prefer_cache)
    return source


def _pin_base(model: str, base: NamedBase, revision: str | None, prefer_cache: bool) -> ModelSource:
    source = ModelSource(base.name)
    if os.path.isabs(base.name):
        is_whole = not named_base(Path(base.name))
    else:
        try:
            config = find_config(base.name, revision, prefer_cache=prefer_cache)
        except SettingsError as error:
            raise _no_base(base, f"is no folder, and cannot be downloaded. {error}") from None
        source.commit, is_whole = config.parent.name, config.name != ADAPTER_CONFIG
    if not is_whole:
        raise SettingsError(
            f"The base of {model!r}, {base.name!r}, is itself an adapter. Merge that into a whole model, and name the "
            f"result in {base.named_in}."
        )
    return source


def named_base(folder: Path) -> NamedBase | None:
    """None if the folder is a whole model. Nothing is downloaded."""
    if (folder / ADAPTER_CONFIG).is_file():
        check_unmixed(folder)
        return _adapters_base(folder / ADAPTER_CONFIG)
    if is_distributed_checkpoint(folder):
        path, manifest = run_manifest(folder)
        name, commit = manifest["settings"]["model"], manifest.get("identity", {}).get("model_commit")
        return _located(NamedBase(name, commit, path))
    return None


def check_unmixed(folder: Path) -> None:
    """transformers would put an adapter on top of the weights beside it."""
    if (folder / ADAPTER_CONFIG).is_file() and any((folder / name).exists() for name in WEIGHT_FILES):
        raise SettingsError(
            f"{folder} holds both a model's weights and an adapter, which may or may not be merged into them. "
            f"Move {ADAPTER_CONFIG} and the adapter's weights to a folder of their own, and name either folder."
        )


def is_distributed_checkpoint(folder: Path) -> bool:
    """Whether several ranks of Rollwright 0.1.0 wrote it. It then holds only trained weights, in torch's format."""
    return (folder / "learner" / ".metadata").is_file() and not (folder / "config.json").exists()


def replaces_base(source: ModelSource) -> bool:
    """Whether a model on this machine is such a checkpoint of full fine-tuning. Any other with a base is a LoRA."""
    folder = Path(source)
    return is_distributed_checkpoint(folder) and not run_manifest(folder)[1]["settings"].get("lora")


def run_manifest(checkpoint: Path) -> tuple[Path, dict[str, Any]]:
    """The run.json of the run that a checkpoint is in, and its contents."""
    path = checkpoint.absolute().parent.parent / "run.json"
    if not path.is_file() or "model" not in (manifest := read_json(path)).get("settings", {}):
        raise SettingsError(
            f"{checkpoint} does not say which model it was trained from. Put it back in checkpoints/ of its run, "
            "whose run.json does."
        )
    return path, manifest


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"Cannot read {path}: {error}. Restore the file, or choose another `model`.") from None
    if not isinstance(values, dict):
        raise SettingsError(f"{path} is not a JSON object. Restore the file, or choose another `model`.")
    return values


def _adapters_base(path: Path) -> NamedBase:
    config = read_json(path)
    if (kind := config.get("peft_type")) != "LORA":
        raise SettingsError(
            f"{path} is that of a {kind} adapter, and only LoRA adapters load. Merge it into its base with peft, and "
            "set `model` to the result."
        )
    name = config.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise SettingsError(f"{path} names no base. Set its `base_model_name_or_path` to the model that was adapted.")
    return _located(NamedBase(name, config.get("revision"), path))


def _located(base: NamedBase) -> NamedBase:
    """peft reads a relative path from the working directory. One that is not there may be from the adapter's folder."""
    for start in (Path.cwd(), base.named_in.parent):
        if os.path.isdir(folder := start / os.path.expanduser(base.name)):
            return base._replace(name=os.path.abspath(folder), revision=None)
    if origin := snapshot_origin(base.name):  # In the cache of the machine that trained it.
        return NamedBase(*origin, base.named_in)
    if is_clearly_path(base.name):
        raise _no_base(base, "does not exist.")
    return base


def _no_base(base: NamedBase, cause: str) -> SettingsError:
    return SettingsError(
        f"Name the base model's folder, or its Hugging Face name, in {base.named_in}. "
        f"That file names the base {base.name!r}, which {cause}"
    )
