"""What every worker that holds the model does first, and how long it may take over its work."""

import socket
import sys
from pathlib import Path

import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars

from rollwright.config.settings import Settings, model_source
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.files import local_model
from rollwright.types.errors import SettingsError
from rollwright.types.request import ChatSpec
from rollwright.workers.rpc import Channel

# Past these a worker counts as stuck. Loading may include a download, and saving a slow disk.
FILE_SECONDS = 4 * 3600.0
PASS_SECONDS = 1800.0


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
    driver.send(chat := read_chat_spec(model_source(settings), settings.image_args))
    return chat


def with_model_folder(settings: Settings) -> Settings:
    """Downloads a Hub model, and puts this machine's folder of its commit in `model`."""
    return settings.model_copy(update={"model": local_model(model_source(settings), weights=True)})
