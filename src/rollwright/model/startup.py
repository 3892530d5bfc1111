"""What every worker that holds the model does first, and how long it may take over its work."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils.tqdm import enable_progress_bars
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from rollwright.config.settings import Settings
from rollwright.model.chat_spec import read_chat_spec
from rollwright.types.errors import SettingsError
from rollwright.types.request import ChatSpec
from rollwright.utils.hub import PROCESSOR_FILES, HubModel, pin_model
from rollwright.workers.rpc import Channel

# Past these a worker counts as stuck. Loading may include a download, and saving a slow disk.
FILE_SECONDS = 4 * 3600.0
PASS_SECONDS = 1800.0
# In the order in which transformers looks for them.
_WEIGHT_FILES = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
_PROCESSOR_FILES = (*PROCESSOR_FILES, "chat_template.json")


def check_shared(folder: Path | None) -> None:
    """For a worker that will use files in the run's folder."""
    if folder and not folder.is_dir():
        raise SettingsError(
            f"The machine {socket.gethostname()} does not see the run's folder, {folder.parent}. Put `out` on a file "
            "system that this machine and the driver's mount at the same path."
        )


def hide_progress_bars(*, keep_downloads: bool) -> None:
    transformers.logging.disable_progress_bar()
    if keep_downloads and sys.stderr.isatty():
        enable_progress_bars()


def send_chat_spec(driver: Channel, settings: Settings) -> ChatSpec:
    """The driver uses whichever worker's comes first, so all must be the same."""
    model = _pinned(settings.model)
    folder = _download_all_but_weights(model, model.commit) if isinstance(model, HubModel) else model
    driver.send(chat := read_chat_spec(folder, settings.image_args))
    return chat


def with_model_folder(settings: Settings) -> Settings:
    """Puts this machine's folder of a Hub model's commit in `model`, so that no loader can read another commit."""
    if not isinstance(model := _pinned(settings.model), HubModel):
        return settings
    folder = _download_all_but_weights(model, model.commit)
    _download_weights(model, model.commit, folder)
    return settings.model_copy(update={"model": folder})


def _pinned(model: str) -> str:
    """The model with its commit. The driver has pinned it, except that `rollwright serve` leaves that to its worker."""
    return model if isinstance(model, HubModel) else _pin_once(model)


_pin_once = cache(pin_model)


@cache
def _download_all_but_weights(name: str, commit: str) -> str:
    """transformers chooses the files, so a cache that it has filled is enough offline."""
    with _downloading(name, commit):
        config = transformers.AutoConfig.from_pretrained(name, revision=commit)
        transformers.AutoTokenizer.from_pretrained(name, revision=commit)
        for file in ("generation_config.json", *(_PROCESSOR_FILES if hasattr(config, "vision_config") else ())):
            _download(name, commit, file)
        return str(Path(str(cached_file(name, "config.json", revision=commit))).parent)


def _download_weights(name: str, commit: str, folder: str) -> None:
    """If there are none, loading the folder says so."""
    with _downloading(name, commit):
        named = getattr(transformers.AutoConfig.from_pretrained(folder), "transformers_weights", None)
        for file in [named] if named else _WEIGHT_FILES:
            if path := _download(name, commit, file):
                if file.endswith(".index.json"):
                    get_checkpoint_shard_files(name, path, revision=commit)
                return


def _download(name: str, commit: str, file: str) -> str | None:
    """None if the commit has no such file or, offline, if the cache has none."""
    with suppress(EntryNotFoundError):
        return hf_hub_download(name, file, revision=commit)
    return None


@contextmanager
def _downloading(name: str, commit: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"Cannot load the model {name!r} at commit {commit} on the machine {socket.gethostname()}. It must be in "
            f"that machine's cache, or on a Hub that it can reach. transformers says: {' '.join(str(error).split())}"
        ) from error
