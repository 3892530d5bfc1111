"""Runs code within its limits, a few runs at a time."""

import asyncio
import os
import selectors
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from weakref import WeakKeyDictionary

from rollwright._agent.attempt import Attempt, current
from rollwright._sandbox.records import Limits, Result, SandboxError
from rollwright._sandbox.starting import START_SECONDS, kill, started
from rollwright._system.machine import usable_cpus

# Up to eight workers share the cores. Were each to fill them all, right code would run out of time.
CONCURRENCY = max(2, usable_cpus() // 8)
# Threads, so that one bound holds for every event loop of the process.
_POOL = ThreadPoolExecutor(CONCURRENCY, thread_name_prefix="sandbox")
_unfinished: WeakKeyDictionary[Attempt, int] = WeakKeyDictionary()
_POLL_SECONDS = 0.05
_KILLED = 137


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


class _Output:
    """Keeps both ends, because a program's result or its traceback comes last."""

    def __init__(self, limit: int) -> None:
        self._head, self._limit = limit // 2, limit
        self._dropped = 0
        self.data = bytearray()

    def add(self, chunk: bytes) -> None:
        self.data += chunk
        if (excess := len(self.data) - self._limit) > 0:
            del self.data[self._head : self._head + excess]
            self._dropped += excess

    def text(self) -> str:
        gap = f"\n[{self._dropped} bytes left out]\n".encode() if self._dropped else b""
        return (self.data[: self._head] + gap + self.data[self._head :]).decode(errors="replace")


def _run(code: bytes, limits: Limits, sandboxed: bool, cancelled: threading.Event) -> Result:
    stdout, stderr, status = _Output(limits.output_bytes), _Output(limits.output_bytes), _Output(100)
    with started(code, limits, sandboxed) as (process, out_pipe, status_pipe), selectors.DefaultSelector() as selector:
        for pipe, output in ((out_pipe, stdout), (process.stderr, stderr), (status_pipe, status)):
            assert pipe is not None
            selector.register(pipe, selectors.EVENT_READ, output)
        deadline = time.monotonic() + START_SECONDS
        while not cancelled.is_set() and time.monotonic() < deadline:
            if ended := process.poll() is not None:
                kill(process)  # Children that it left would keep the pipes open.
            # The pipes close just before the process ends.
            events = selector.select(0 if ended else _POLL_SECONDS if selector.get_map() else 0.002)
            if ended and not events:
                break
            for key, _ in events:
                if not (chunk := os.read(key.fd, 65_536)):
                    selector.unregister(key.fileobj)
                elif key.data is status:
                    deadline = time.monotonic() + limits.seconds
                key.data.add(chunk)
        exit_code = process.poll()
    if status.data != b"ready":
        cause = stderr.text().strip() or "It gave no reason."
        raise SandboxError(
            f"The sandbox did not start. {cause}\nIt needs bubblewrap 0.8 or later and permission to make user "
            "namespaces, which containers and AppArmor can withhold."
        )
    if exit_code is None:
        return Result(stdout.text(), stderr.text(), _KILLED, timed_out=True)
    return Result(stdout.text(), stderr.text(), exit_code if exit_code >= 0 else 128 - exit_code, timed_out=False)
