"""Both ends of a worker process's life.

A worker is a fresh interpreter that never imports the user's main script, so scripts need no `__main__` guard. It leads
its own process group, which ends with it, and it ends when the driver does, however the driver went.
"""

import importlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from rollwright._records.errors import RunError, SettingsError
from rollwright._runtime.channel import Channel, Closed

Deliver = Callable[[object], object]

# Without huge pages, faulting in fresh gradients and activations takes a good part of a step on a CPU.
MODEL_ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1", "TOKENIZERS_PARALLELISM": "false"}


class WorkerProcess:
    def __init__(
        self,
        kind: str,
        deliver: Callable[["WorkerProcess", object], object],
        peers: Sequence[socket.socket] = (),
        environment: Mapping[str, str] = {},
    ) -> None:
        """Runs `serve` of the module `<kind>_worker`. The sockets in `peers` are handed over to it."""
        self.kind = kind
        self.load = 0
        """How many of the jobs sent to it are still open."""
        ours, theirs = socket.socketpair()
        descriptors = [end.fileno() for end in (theirs, *peers)]
        path = [os.fspath(entry) for entry in sys.path]
        code = f"import sys; sys.path[:] = {path!a}; from {__name__} import main; main({kind!r}, {descriptors})"
        self._process = subprocess.Popen(
            [sys.executable, "-c", code],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,
            env={**environment, **os.environ},
        )
        for end in (theirs, *peers):
            end.close()
        self.channel = Channel(ours.detach())
        self.channel.listen(lambda message: deliver(self, message))

    def kill(self) -> int:
        """Returns the exit code, which is the worker's own if it had already ended."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        return self._process.wait()

    def failure(self, message: object) -> Exception:
        """What to raise when the worker has sent an error, or has gone."""
        if isinstance(message, Exception):
            return message
        code = self.kill()
        hint = " That is how the system ends a process when memory runs out." if code == -signal.SIGKILL else ""
        return RunError(f"The {self.kind} worker died with exit code {code}.{hint}")


def listen_to_driver(driver: Channel, deliver: Deliver) -> None:
    driver.listen(lambda message: os.killpg(0, signal.SIGKILL) if isinstance(message, Closed) else deliver(message))


def main(kind: str, descriptors: list[int]) -> None:
    for descriptor in descriptors:
        # A program that the user's code starts must not keep the channel open after we are gone.
        os.set_inheritable(descriptor, False)
    # Workers end by SIGKILL, which would lose what the user's code has printed into a buffer.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    driver, *peers = map(Channel, descriptors)
    try:
        importlib.import_module(f"{__package__}.{kind}_worker").serve(driver, peers)
    except (SettingsError, RunError) as error:
        driver.send(type(error)(str(error)))
    except BaseException:
        driver.send(RunError(f"The {kind} worker failed:\n{traceback.format_exc()}"))
    os._exit(1)
