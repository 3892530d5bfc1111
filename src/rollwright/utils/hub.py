"""A model on the Hugging Face Hub is a name and a commit, since a push changes what the name alone means."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rollwright.types.errors import SettingsError

ADAPTER_CONFIG = "adapter_config.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# In the order in which transformers, and peft, look for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# The layout of huggingface_hub's cache.
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")
_HUB_SECONDS = 300.0
_FIND_CONFIG = f"""
import sys
sys.path[:] = sys.argv[3:]
from contextlib import suppress
from huggingface_hub import file_exists, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
name, revision = sys.argv[1], sys.argv[2] or None

def has_weights(commit):
    if any(isinstance(try_to_load_from_cache(name, file, revision=commit), str) for file in {WEIGHT_FILES}):
        return True
    with suppress(Exception):  # Offline, the cache is all that there is.
        return any(file_exists(name, file, revision=commit) for file in {WEIGHT_FILES})

def find():
    try:
        config = hf_hub_download(name, "config.json", revision=revision)
    except EntryNotFoundError as error:
        with suppress(EntryNotFoundError):
            return hf_hub_download(name, "{ADAPTER_CONFIG}", revision=revision)
        raise error
    # Some trainers save the base's config.json beside an adapter.
    if not has_weights(commit := config.split("/")[-2]):
        with suppress(EntryNotFoundError):
            return hf_hub_download(name, "{ADAPTER_CONFIG}", revision=commit)
    return config

try:
    print(find())
except Exception as error:
    sys.exit(" ".join(str(error).split()))
"""


def find_config(name: str, revision: str | None = None, *, prefer_cache: bool = False) -> Path:
    """A model's config.json, or an adapter's adapter_config.json, in the cache's folder that is named for its commit.

    That is the newest commit of `revision` or, if the Hub cannot be reached, the cached one.
    """
    if prefer_cache:
        with suppress(SettingsError):
            return _ask(name, revision, {"HF_HUB_OFFLINE": "1"})
    return _ask(name, revision, {})


def _ask(name: str, revision: str | None, variables: Mapping[str, str]) -> Path:
    """Asks in a fresh process, as workers do: huggingface_hub reads HF_HOME and the like only when it is imported."""
    command = [sys.executable, "-P", "-c", _FIND_CONFIG, name, revision or "", *map(os.fspath, sys.path)]
    try:
        found = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, timeout=_HUB_SECONDS)
    except subprocess.TimeoutExpired:
        cause = f"The Hub gave no answer in {_HUB_SECONDS:.0f} s. With HF_HUB_OFFLINE=1, the cached model is used."
    else:
        last_line = os.fsdecode((found.stderr if found.returncode else found.stdout).strip()).rpartition("\n")[2]
        if not found.returncode:
            return Path(last_line)
        cause = f"huggingface_hub says: {last_line}"
    raise cannot_load(name, cause)


def cannot_load(model: str, cause: str) -> SettingsError:
    return SettingsError(
        f"Cannot load the model {model!r}. Set `model` to a folder written by save_pretrained, with its tokenizer, "
        f"or to a Hugging Face name that you can download. {cause}"
    )


def snapshot_origin(folder: str) -> tuple[str, str] | None:
    """The name and the commit of the model that a folder of the cache holds."""
    match = _SNAPSHOT.fullmatch(folder.rstrip("/"))
    return (match[1].replace("--", "/"), match[2]) if match else None


def is_clearly_path(model: str) -> bool:
    """Whether it cannot be a Hugging Face name, which is "name" or "owner/name"."""
    return model.startswith(("/", ".", "~")) or model.endswith("/") or model.count("/") > 1


def weight_files(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir())
    return [path for path in paths if path.suffix == ".safetensors" or path.match("pytorch_model*.bin")]
