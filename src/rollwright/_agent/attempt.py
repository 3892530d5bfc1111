"""One try at playing or scoring an episode: what it has running, its own time, and whether another try may help."""

import asyncio
import errno
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rollwright._agent import stacks
from rollwright._records.episode import Cause, Turn
from rollwright._records.errors import ToolUnavailable

_BUGS = (NameError, SyntaxError, ImportError, TypeError, AttributeError, NotImplementedError)
# By name, because each client library has classes of its own: requests, openai, aiohttp, httpx, urllib3 and websockets.
_LOST_CONNECTIONS = {
    "ConnectionError",
    "APIConnectionError",
    "ClientConnectionError",
    "NetworkError",
    "RemoteProtocolError",
    "ConnectTimeout",
    "ConnectionTimeoutError",
    "NewConnectionError",
    "ConnectionClosed",
}
# Some of their subclasses mean that a server took too long over what it was sent, or that a child process has ended.
_NOT_CONNECTIONS = {"APITimeoutError", "SocketTimeoutError", "BrokenPipeError"}


class Attempt:
    """A worker, where attempts share an event loop, extends this."""

    def __init__(self) -> None:
        self.retryable = False
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self.threads: dict[threading.Thread, None] = {}
        self.clock: Clock | None = None
        self.lifetime: Any = None
        """The `Lifetime` of the episode, if one is being played."""
        self.end: Callable[[str], object] = lambda fault: None
        self.save_turn: Callable[[Turn, dict[str, bytes]], object] | None = None
        """Takes each turn and its image files before the agent sees the reply, if turns must outlive the process."""
        self._queueing, self._queued_at, self._queued_for = 0, 0.0, 0.0
        self._queue_lock = threading.Lock()

    def now(self) -> float:
        return time.monotonic()

    def own_time(self) -> float:
        """What its clocks read."""
        with self._queue_lock:
            return (self._queued_at if self._queueing else self.now()) - self._queued_for

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """Stops its clocks while it waits behind other attempts, so that no timeout of the model's comes of that."""
        with self._queue_lock:
            if not self._queueing:
                self._queued_at = self.now()
            self._queueing += 1
        try:
            yield
        finally:
            with self._queue_lock:
                if self._queueing == 1:
                    self._queued_for += self.now() - self._queued_at
                self._queueing -= 1

    def add_task(self, task: asyncio.Task[Any]) -> None:
        if task not in self.tasks:
            self.tasks[task] = None
            task.add_done_callback(self.tasks.pop)

    def add_thread(self, thread: threading.Thread) -> None:
        self.threads[thread] = None

    def remove_thread(self, thread: threading.Thread) -> None:
        del self.threads[thread]

    def where(self) -> str:
        frames = sys._current_frames() if self.threads else {}
        running = [stacks.of_thread(frames[each.ident]) for each in list(self.threads) if each.ident in frames]
        return stacks.describe(running + [stacks.of_coroutine(task.get_coro()) for task in self.tasks])


current: ContextVar[Attempt | None] = ContextVar("attempt", default=None)


class SharedLock:
    """A lock for what a worker's episodes share. Waiting for it uses none of an episode's `timeout`."""

    def __init__(self, purpose: str, holders: int = 1) -> None:
        self._purpose, self._semaphore = purpose, threading.Semaphore(holders)

    def __enter__(self) -> None:
        attempt = current.get() or Attempt()
        seconds = attempt.clock.seconds if attempt.clock else None  # A holder that hangs never lets go.
        with attempt.queueing():
            if not self._semaphore.acquire(timeout=seconds):
                raise ToolUnavailable(f"Other episodes kept this one from {self._purpose} for {seconds:g} s.")

    def __exit__(self, *_: object) -> None:
        self._semaphore.release()


def may_pass(error: BaseException) -> bool:
    """False for what is plainly a bug in the code, which another try would only repeat."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(may_pass, error.exceptions))
    return not isinstance(error, _BUGS)


def cause_of(error: BaseException) -> Cause:
    """Whether an exception, or one that led to it, says that something which the episode needs is unavailable."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        if isinstance(link, BaseExceptionGroup):
            return "error" if any(cause_of(inner) == "error" for inner in link.exceptions) else "unavailable"
        names = {kind.__name__ for kind in type(link).__mro__}
        if isinstance(link, ToolUnavailable | socket.gaierror):
            return "unavailable"
        if isinstance(link, OSError) and link.errno in (errno.EMFILE, errno.ENFILE):  # All episodes share that limit.
            return "unavailable"
        if names & _LOST_CONNECTIONS and not names & _NOT_CONNECTIONS:
            return "unavailable"
        chain.append(link)
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return "error"


class Clock:
    """Calls `ring` when an attempt has used up `seconds` of its own time. It starts at once."""

    def __init__(self, attempt: Attempt, seconds: float, ring: Callable[[], object]) -> None:
        self.seconds = self._left = seconds
        self._now, self._ring = attempt.own_time, ring
        self._alarm: asyncio.TimerHandle | None = None
        self.start()

    @property
    def left(self) -> float:
        return self._left - (self._now() - self._started) if self._alarm else self._left

    def start(self) -> None:
        self._started = self._now()
        self._alarm = asyncio.get_running_loop().call_later(self._left, self._check)

    def stop(self) -> None:
        if self._alarm:
            self._alarm.cancel()
            self._left, self._alarm = self.left, None

    def _check(self) -> None:
        self.stop()
        if self._left > 0:
            self.start()
        else:
            self._ring()
