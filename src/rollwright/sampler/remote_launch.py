"""Launches an inference server that only this user can call, or leases one that is running."""

import asyncio
import fcntl
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import try_to_load_from_cache

from rollwright.sampler.backend import EngineLost
from rollwright.sampler.remote_api import PLAIN_CACHE_DTYPES, UNIX, Command, Connection, Origin, Refused, ServerApi
from rollwright.types.errors import RunError, SettingsError
from rollwright.utils.hub import weight_files

# Loading a large model and compiling its kernels can take this long.
_START_SECONDS = 1800
_STOP_SECONDS = 5
_TAIL_LINES = 40
_TAIL_BYTES = 16_384
# The path of a Unix socket has at most 103 bytes on macOS. Ours adds 24 to its parent's.
_MAX_SOCKET_PARENT = 75
_PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
# These would put our packages, such as another torch, before the server's own.
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME")
_MARK_PREFIX = "rollwright:"
_LOCK_NAME = "server.lock"
_NEVER_CHANGED = "A check or an evaluation never changes a server's weights."


def normalise_options(kind: type[ServerApi], engine_args: Mapping[str, Any]) -> dict[str, Any]:
    options = {name.lstrip("-").replace("_", "-"): value for name, value in engine_args.items()}
    if refused := sorted(options.keys() & (kind.refused_options | {"host", "port"})):
        raise _conflict(kind, refused[0])
    if options.get("kv-cache-dtype", "auto") not in PLAIN_CACHE_DTYPES:
        raise _conflict(kind, "kv-cache-dtype")
    return options


def _conflict(kind: type[ServerApi], name: str) -> SettingsError:
    if name == "trust-remote-code":
        return SettingsError("`trust_remote_code` is a setting of the run. Move it out of `engine_args`.")
    return SettingsError(
        f"Remove {name!r} from `engine_args`. Either the run decides it, or with it {kind.name} would not sample "
        "from exactly the distribution that is trained."
    )


@contextmanager
def private_folder(parent: Path) -> Iterator[Path]:
    """A folder that only this user can enter, for a socket and for keys."""
    is_short = len(os.fsencode(parent.absolute())) <= _MAX_SOCKET_PARENT
    with tempfile.TemporaryDirectory(prefix="rw", dir=parent.absolute() if is_short else "/tmp") as folder:
        yield Path(folder)


class ServerProcess:
    """A server that only this user can call, under an interpreter of its own."""

    def __init__(
        self, kind: type[ServerApi], command: Command, options: Mapping[str, Any], python: str, log: Path, private: Path
    ) -> None:
        self._name, self._log = kind.name, log
        for name, value in options.items():
            if command.options.get(name, value) != value:
                raise _conflict(kind, name)
        if not (program := shutil.which(os.path.expanduser(python))):
            raise SettingsError(f"`python` must be an interpreter that has {kind.name}, but {python!r} is no program.")
        program = os.path.abspath(program)  # Not resolved: a virtual environment's interpreter is a link.
        address: dict[str, Any]
        if kind.takes_unix_socket:  # vLLM's key does not guard its control routes, but the folder does.
            address = {"uds": private / "server.sock"}
            self.url = f"{UNIX}{address['uds']}"
        else:
            address = {"host": "127.0.0.1", "port": _free_port()}
            self.url = f"http://127.0.0.1:{address['port']}"
        # The last of two wins, so no abbreviation of the user's can undo one of ours.
        own = command.options | address
        if command.private_options:
            own["config"] = private / "config.yaml"
            own["config"].write_text(json.dumps(command.private_options))  # JSON is YAML too.
        theirs = {name: value for name, value in options.items() if name not in own}
        arguments = [word for name, value in (theirs | own).items() for word in _words(name, value, kind.negates_flags)]
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        # Both servers compile kernels with programs that are installed beside their interpreter.
        environment["PATH"] = os.pathsep.join([os.path.dirname(program), os.environ.get("PATH", os.defpath)])
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [program, "-m", *command.module, *arguments],
                env=environment | _PRIVATE | command.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    async def wait_until_ready(self, connection: Connection) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            if (status := self._process.poll()) is not None:
                raise SettingsError(
                    f"{self._name} ended with status {status} as it started. Check `python` and `engine_args`."
                    + self.log_tail()
                )
            with suppress(EngineLost, Refused):
                await connection.get("/health", seconds=60)
                return
            await asyncio.sleep(0.2)
        raise SettingsError(f"{self._name} was not ready after {_START_SECONDS} s.{self.log_tail()}")

    def check_alive(self) -> None:
        if (status := self._process.poll()) is not None:
            raise EngineLost(f"{self._name} ended with status {status}.{self.log_tail()}")

    def log_tail(self) -> str:
        with self._log.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]
        return f"\nThe end of {self._log}:\n" + "\n".join(lines)

    def stop(self) -> None:
        """The engine is a child of the server, and would keep the GPU if it outlived it."""
        if self._process.poll() is not None:
            return
        children = psutil.Process(self._process.pid).children(recursive=True)
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_SECONDS)
        self._process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self._process.wait(_STOP_SECONDS)


def _words(name: str, value: Any, negates_flags: bool) -> list[str]:
    if value is True:
        return [f"--{name}"]
    if value is False or value is None:
        return [f"--no-{name}"] if value is False and negates_flags else []
    values = value if isinstance(value, list | tuple) else [value]
    return [f"--{name}", *(json.dumps(dict(item)) if isinstance(item, Mapping) else str(item) for item in values)]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Lease:
    """The use of an attached server, for as long as its label stays the same.

    A run writes its mark into the server's own label for the version of its weights, so the mark is found under any
    address of the server, and goes when the server restarts. It names a file that the run keeps locked, which shows
    whether the run is still going. The mark stays afterwards, since the run's weights do.
    """

    def __init__(self, server: ServerApi, where: str, label: str, *, read_only: bool) -> None:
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
async def take(server: ServerApi, where: str, folder: Path) -> AsyncIterator[Lease]:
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
            label = f"{_MARK_PREFIX}{socket.gethostname()}:{lock}"
            await server.set_label(label)
            yield Lease(server, where, label, read_only=False)
        finally:
            lock.unlink(missing_ok=True)


async def borrow(server: ServerApi, where: str, model: str, source: Path) -> Lease:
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
    host, _, lock = label.removeprefix(_MARK_PREFIX).partition(":")
    return (host, Path(lock)) if label.startswith(_MARK_PREFIX) and lock.endswith(f"/{_LOCK_NAME}") else None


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
