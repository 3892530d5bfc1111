"""Who may use an attached server, and whose weights it holds.

A run writes its mark into the server's own label for the version of its weights, so the mark is found under any address
of the server, and goes when the server restarts. It names a file that the run keeps locked, which shows whether the run
is still going. The mark stays afterwards, since the run's weights do.
"""

import fcntl
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from rollwright._engines.backend import EngineLost
from rollwright._engines.server import Origin, Server
from rollwright._records.errors import RunError, SettingsError
from rollwright._system.hub import weight_files

_PREFIX = "rollwright:"
_LOCK_NAME = "server.lock"
_NEVER_CHANGED = "A check or an evaluation never changes a server's weights."


class Lease:
    """The use of a server for as long as its label stays the same."""

    def __init__(self, server: Server, where: str, label: str, *, read_only: bool) -> None:
        self.read_only = read_only
        self._server, self._where, self._label = server, where, label

    async def check(self) -> None:
        label = await self._server.label()
        if label == self._label:
            return
        if mark := _read_mark(label):
            raise RunError(f"{self._where} was taken by {_holder(*mark)}. Give each run a server of its own.")
        raise EngineLost(f"{self._where} was restarted, or something else has changed its weights.")


@asynccontextmanager
async def take(server: Server, where: str, folder: Path) -> AsyncIterator[Lease]:
    """For a run, which overwrites the weights. Of two that start at the same moment, one fails `Lease.check`."""
    if (mark := _read_mark(await server.label())) and _is_held(*mark):
        raise SettingsError(
            f"{where} is in use by {_holder(*mark)}. Give each run, and each pool, a server of its own. "
            "If that run has ended, restart the server."
        )
    lock = folder.absolute() / _LOCK_NAME
    with lock.open("wb") as file:
        try:
            with suppress(OSError):  # On a file system with no locks, the file itself counts as one.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            label = f"{_PREFIX}{socket.gethostname()}:{lock}"
            await server.set_label(label)
            yield Lease(server, where, label, read_only=False)
        finally:
            lock.unlink(missing_ok=True)


async def borrow(server: Server, where: str, model: str, source: Path) -> Lease:
    """For a check or an evaluation of `model`, whose files are in `source`.

    Training can move weights by less than a probe's rounding, so what counts is where the server got them.
    """
    restart = f"{_NEVER_CHANGED} Start a server with {model}, or remove the pool's `url`."
    label = await server.label()
    if mark := _read_mark(label):
        raise SettingsError(f"{where} holds the weights of {_holder(*mark)}. {restart}")
    origin = await server.origin()
    if not _is_source(origin, model, source):
        raise SettingsError(f"{where} holds {origin.model}, which is not known to be `model`. {restart}")
    weights = weight_files(source)
    # Files of the hub never change, whenever they were downloaded.
    is_folder = os.path.isdir(model) and not any(path.is_symlink() for path in weights)
    if origin.started and is_folder and any(path.stat().st_mtime > origin.started for path in weights):
        raise SettingsError(f"{where} was started before the weights in {source} were written. {restart}")
    return Lease(server, where, label, read_only=True)


def _is_source(origin: Origin, model: str, source: Path) -> bool:
    with suppress(OSError, ValueError):  # It is not on this machine, or is no name on the hub.
        if os.path.isabs(origin.model):
            return source.samefile(origin.model)
        if origin.model == model and not origin.revision:
            return True
        config = try_to_load_from_cache(origin.model, "config.json", revision=origin.revision)
        return isinstance(config, str) and source.samefile(Path(config).parent)
    return False


def _read_mark(label: str) -> tuple[str, Path] | None:
    host, _, lock = label.removeprefix(_PREFIX).partition(":")
    return (host, Path(lock)) if label.startswith(_PREFIX) and lock.endswith(f"/{_LOCK_NAME}") else None


def _run_folder(lock: Path) -> Path:
    """The lock is in a sampler's folder, in the run's scratch folder."""
    return lock.parent.parent.parent


def _holder(host: str, lock: Path) -> str:
    return f"the run in {_run_folder(lock)} on {host}"


def _is_held(host: str, lock: Path) -> bool:
    """True as well if this machine cannot tell."""
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return host != socket.gethostname() and not _run_folder(lock).exists()
    except OSError:
        return True
    return False
