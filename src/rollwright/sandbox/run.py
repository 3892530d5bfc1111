"""Runs code within its limits, a few runs at a time, and leaves nothing of a run behind."""

import asyncio
import json
import os
import select
import selectors
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from weakref import WeakKeyDictionary

from rollwright.rollout.attempt import Attempt, current
from rollwright.sandbox import bubblewrap
from rollwright.sandbox.bubblewrap import SandboxError
from rollwright.utils.kept_output import KeptOutput
from rollwright.utils.machine import usable_cpus

_START_SECONDS = 30.0
_LAUNCHER = Path(__file__).with_name("launcher.py").read_text(encoding="utf-8")
# A fixed hash seed makes sets print alike each time. Each malloc arena would take 64 MiB of the address space.
_ENVIRONMENT = {"PYTHONUTF8": "1", "PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1"}

_POLL_SECONDS = 0.05
KILLED = 137

# Up to eight workers share the cores. Were each to fill them all, right code would run out of time.
CONCURRENCY = max(2, usable_cpus() // 8)
# Threads, so that one bound holds for every event loop of the process.
_POOL = ThreadPoolExecutor(CONCURRENCY, thread_name_prefix="sandbox")
_unfinished: WeakKeyDictionary[Attempt, int] = WeakKeyDictionary()
"""How many programs each attempt has waiting or running."""


@dataclass(frozen=True)
class Result:
    stdout: str
    stderr: str
    exit_code: int
    """Never 0 after a timeout. Death by a signal is 128 plus its number."""
    timed_out: bool


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_bytes: int
    processes: int
    scratch_bytes: int
    output_bytes: int


async def run_python(
    code: str,
    *,
    timeout: float,
    unsafe_no_sandbox: bool = False,
    memory_mb: int = 512,
    processes: int = 16,
    scratch_mb: int = 64,
    max_output: int = 65_536,
) -> Result:
    """Runs `code` as main.py in an empty folder, with the standard library and no input. Cancelling kills it.

    Args:
        timeout: Seconds from the start of the code. The wait for a free slot counts neither here nor for the task.
        unsafe_no_sandbox: Runs it as an ordinary process, with the user's files and network and any number of children.
        memory_mb: The address space of each process.
        processes: How many processes and threads it may have at once.
        scratch_mb: The size of /tmp, and of /dev/shm.
        max_output: Bytes kept of each stream. The middle of a longer one is left out.

    Raises:
        SandboxError: The code could not be started.
    """
    limits = Limits(timeout, memory_mb << 20, processes, scratch_mb << 20, max_output)
    if not all(value > 0 for value in vars(limits).values()):
        raise ValueError(f"Every limit of the sandbox must be above 0, but they are {limits}.")
    source = code.encode(errors="replace")
    if len(source) > limits.scratch_bytes:
        raise ValueError(f"The code has {len(source)} bytes, and does not fit in a scratch folder of {scratch_mb} MiB.")
    cancelled = threading.Event()
    attempt = current.get() or Attempt()
    # Only an attempt's first program waits for others alone. The rest may be waiting for that one.
    queue = ExitStack()
    if not _unfinished.setdefault(attempt, 0):
        queue.enter_context(attempt.queueing())
    _unfinished[attempt] += 1

    def run() -> Result:
        queue.close()
        return _run(source, limits, not unsafe_no_sandbox, cancelled)

    try:
        running = _POOL.submit(run)
        running.add_done_callback(lambda _: queue.close())  # It may be cancelled before it starts.
        return await asyncio.wrap_future(running)
    except OSError as error:
        raise SandboxError(f"The sandbox could not be started: {error}") from error
    finally:
        cancelled.set()
        _unfinished[attempt] -= 1


def _run(code: bytes, limits: Limits, sandboxed: bool, cancelled: threading.Event) -> Result:
    stdout = KeptOutput(limits.output_bytes)
    stderr = KeptOutput(limits.output_bytes)
    status = KeptOutput(100)
    with _start(code, limits, sandboxed) as (process, out_pipe, status_pipe), selectors.DefaultSelector() as selector:
        for pipe, output in ((out_pipe, stdout), (process.stderr, stderr), (status_pipe, status)):
            assert pipe is not None
            selector.register(pipe, selectors.EVENT_READ, output)
        deadline = time.monotonic() + _START_SECONDS
        while not cancelled.is_set() and time.monotonic() < deadline:
            ended = process.poll() is not None
            pause = _POLL_SECONDS if selector.get_map() else 0.002  # The pipes close just before the process ends.
            if ended:
                _kill(process)  # Children that it left would keep the pipes open.
            events = selector.select(0 if ended else pause)
            if ended and not events:
                break
            for key, _ in events:
                chunk = os.read(key.fd, 65_536)
                if not chunk:
                    selector.unregister(key.fileobj)
                elif key.data is status:  # The code starts now, and so does its time.
                    deadline = time.monotonic() + limits.seconds
                key.data.add(chunk)
        exit_code = process.poll()
    if status.data != b"ready":
        raise bubblewrap.start_error(stderr.text().strip())
    if exit_code is None:
        return Result(stdout.text(), stderr.text(), KILLED, timed_out=True)
    return Result(stdout.text(), stderr.text(), exit_code if exit_code >= 0 else 128 - exit_code, timed_out=False)


@contextmanager
def _start(
    code: bytes, limits: Limits, sandboxed: bool
) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes], IO[bytes]]]:
    """Gives the process, the code's output, and the pipe on which the launcher says that it is ready.

    `theirs` holds the child's ends of the pipes, which close once it has started, and `ours` holds all else.
    """
    with ExitStack() as ours, ExitStack() as theirs:
        status, status_end = _pipe(ours, theirs)
        output, output_end = _pipe(ours, theirs)
        passed = [status_end, _file(theirs, code), output_end]
        for_launcher = [file.fileno() for file in passed]
        command = []
        user = processes = 0
        if sandboxed:
            passed.append(_file(theirs, bubblewrap.seccomp_filter()))
            command = [bubblewrap.find_bubblewrap(), *bubblewrap.arguments(limits.scratch_bytes)]
            command += ["--seccomp", str(passed[-1].fileno())]
            processes = limits.processes + 1  # bubblewrap's own first process counts, unless it is another user's.
            if bubblewrap.must_change_user():
                user = bubblewrap.NOBODY
                processes = limits.processes
                info, info_end = _pipe(ours, theirs)
                hold_end, hold = _pipe(theirs, ours)
                passed += [info_end, hold_end]
                command += ["--info-fd", str(info_end.fileno()), "--userns-block-fd", str(hold_end.fileno())]
                command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]  # Lost with the change of user.
        home = "/tmp" if sandboxed else ours.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        numbers = (*for_launcher, user, limits.memory_bytes, limits.scratch_bytes, processes)
        process = subprocess.Popen(
            [*command, bubblewrap.INTERPRETER, "-I", "-S", "-c", _LAUNCHER, *map(str, numbers)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[file.fileno() for file in passed],
            cwd=home,
            env={**_ENVIRONMENT, "HOME": home, "TMPDIR": home},
            # No terminal to type into, and one process group to kill. bubblewrap's --new-session would split that.
            start_new_session=True,
        )
        ours.enter_context(process)
        ours.callback(_kill, process)
        theirs.close()
        if user and (report := _read_report(info)):
            bubblewrap.map_users(json.loads(report)["child-pid"])
            hold.close()
        yield process, output, status


def _kill(process: subprocess.Popen[bytes]) -> None:
    """The group holds the sandbox's first process, and the kernel ends all the others with that one."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    read, write = os.pipe()
    return reader.enter_context(open(read, "rb", buffering=0)), writer.enter_context(open(write, "wb", buffering=0))


def _file(owner: ExitStack, content: bytes) -> IO[bytes]:
    file = owner.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def _read_report(pipe: IO[bytes]) -> bytes:
    """Reads bubblewrap's one JSON object. The pipe stays open after it, in the child that is waiting for us."""
    data = b""
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    while b"}" not in data:
        chunk = pipe.read(4096) if poller.poll(_START_SECONDS * 1000) else b""
        if not chunk:
            return b""
        data += chunk
    return data
