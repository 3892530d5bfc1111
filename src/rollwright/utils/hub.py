"""A model on the Hugging Face Hub is a name and a commit, since a push changes what the name alone means."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from rollwright.types.errors import SettingsError

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# The layout of huggingface_hub's cache.
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")
_HUB_SECONDS = 300.0
_FIND_CONFIG = """
import sys
sys.path[:] = sys.argv[2:]
from huggingface_hub import hf_hub_download
try:
    print(hf_hub_download(sys.argv[1], "config.json"))
except Exception as error:
    sys.exit(" ".join(str(error).split()))
"""


class HubModel(str):
    """The model's name, which is what messages and run.json show, with the commit that every worker loads."""

    commit: str

    def __new__(cls, name: str, commit: str) -> Self:
        model = super().__new__(cls, name)
        model.commit = commit
        return model

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (str(self), self.commit)


def pin_model(model: str, *, prefer_cache: bool = False) -> str:
    """A folder as it is, and a name at its newest commit or, if the Hub cannot be reached, at the cached one."""
    if isinstance(model, HubModel) or os.path.isdir(model):
        return model
    if prefer_cache:
        with suppress(SettingsError):
            return HubModel(model, _commit(model, {"HF_HUB_OFFLINE": "1"}))
    return HubModel(model, _commit(model, {}))


def _commit(name: str, variables: Mapping[str, str]) -> str:
    """Asks in a fresh process, as workers do: huggingface_hub reads HF_HOME and the like only when it is imported."""
    command = [sys.executable, "-P", "-c", _FIND_CONFIG, name, *map(os.fspath, sys.path)]
    try:
        found = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, timeout=_HUB_SECONDS)
    except subprocess.TimeoutExpired:
        cause = f"The Hub gave no answer in {_HUB_SECONDS:.0f} s. With HF_HUB_OFFLINE=1, the cached model is used."
    else:
        last_line = os.fsdecode((found.stderr if found.returncode else found.stdout).strip()).rpartition("\n")[2]
        if not found.returncode:
            return Path(last_line).parent.name
        cause = f"huggingface_hub says: {last_line}"
    raise SettingsError(
        f"Cannot load the model {name!r}. Set `model` to a folder written by save_pretrained, with its tokenizer, "
        f"or to a Hugging Face name that you can download. {cause}"
    )


def snapshot_origin(folder: str) -> HubModel | None:
    """The model that a folder of the cache holds."""
    match = _SNAPSHOT.fullmatch(folder)
    return HubModel(match[1].replace("--", "/"), match[2]) if match else None


def weight_files(folder: Path) -> list[Path]:
    paths = sorted(folder.iterdir())
    return [path for path in paths if path.suffix == ".safetensors" or path.match("pytorch_model*.bin")]
