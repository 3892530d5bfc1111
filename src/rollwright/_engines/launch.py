"""Starts a server that only this user can call, under an interpreter of its own."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from rollwright._engines.backend import EngineLost
from rollwright._engines.connection import UNIX, Connection, Refused
from rollwright._engines.server import PLAIN_CACHE_DTYPES, Command, Server
from rollwright._records.errors import SettingsError

# Loading a large model and compiling its kernels can take this long.
_START_SECONDS = 1800
_STOP_SECONDS = 5
_TAIL_LINES, _TAIL_BYTES = 40, 16_384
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


def normalise_options(kind: type[Server], engine_args: Mapping[str, Any]) -> dict[str, Any]:
    options = {name.lstrip("-").replace("_", "-"): value for name, value in engine_args.items()}
    if refused := sorted(options.keys() & (kind.refused_options | {"host", "port"})):
        raise _conflict(kind, refused[0])
    if options.get("kv-cache-dtype", "auto") not in PLAIN_CACHE_DTYPES:
        raise _conflict(kind, "kv-cache-dtype")
    return options


def _conflict(kind: type[Server], name: str) -> SettingsError:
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
    def __init__(
        self, kind: type[Server], command: Command, options: Mapping[str, Any], python: str, log: Path, private: Path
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
