"""One try at running or scoring an episode.

An `Attempt` knows the tasks and threads that it has running, and its own time, which leaves out waits for the policy
and for other episodes. A `Clock` counts that time against a timeout.
A `Lifetime` ends an episode, and all that it has started.
"""

import asyncio
import concurrent.futures
import contextvars
import errno
import inspect
import socket
import sys
import threading
import time
from bdb import BdbQuit
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from rollwright.types.episode import Cause
from rollwright.types.errors import ContextFull, ToolUnavailable
from rollwright.types.turn import Turn
from rollwright.utils import user_code
from rollwright.utils.threads import daemon_thread
from rollwright.utils.user_code import it_was_at

T = TypeVar("T")
_CLEAN_UP_SECONDS = 1.0
_SHORTEST_RECHECK_SECONDS = 0.01


P = ParamSpec("P")

_loops: dict[str, asyncio.AbstractEventLoop] = {}
_starting_loop = threading.Lock()


_BUGS = (NameError, SyntaxError, ImportError, TypeError, AttributeError, NotImplementedError, BdbQuit)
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
    """Workers, in which attempts share an event loop, use the subclass in `loop_watch`."""

    def __init__(self) -> None:
        self.retryable = False
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self.threads: dict[threading.Thread, None] = {}
        self.clock: Clock | None = None
        self.lifetime: Lifetime | None = None
        """None while an episode is being scored."""
        self.save_turn: Callable[[Turn, dict[str, bytes]], object] | None = None
        """Takes each turn and its image files before the agent sees the reply, if turns must outlive the process."""
        self._queueing = 0
        """How many of its tasks and threads are inside `queueing`."""
        self._queued_at = 0.0
        self._queued_for = 0.0
        self._queue_lock = threading.Lock()

    @property
    def still_runs(self) -> bool:
        """Whether any of its tasks or threads has yet to end. A task stays in `tasks` for one round after its end."""
        return bool(self.threads) or not all(task.done() for task in self.tasks)

    def end(self, fault: str) -> None:
        if self.lifetime:
            self.lifetime.end(fault)

    def on_error(self, error: BaseException, *, ends_episode: bool = True) -> None:
        """Gets each exception that is caught from the user's code, while a debugger can still look at its frames."""
        if isinstance(error, BdbQuit):  # pdb has read the end of a worker's empty stdin.
            error.add_note("A worker has no terminal for breakpoint(). Use `rollwright check --debug`.")

    def now(self) -> float:
        return time.monotonic()

    def own_time(self) -> float:
        """What its clocks read."""
        with self._queue_lock:
            return (self._queued_at if self._queueing else self.now()) - self._queued_for

    @contextmanager
    def queueing(self) -> Iterator[None]:
        """Stops its clocks while it waits for the policy or for other attempts, since that is not the model's fault."""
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
        running = [user_code.of_thread(frames[each.ident]) for each in list(self.threads) if each.ident in frames]
        return user_code.describe(running + [user_code.of_coroutine(task.get_coro()) for task in self.tasks])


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
    """False for what another try would only repeat: what is plainly a bug in the code, or text that is too long."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(may_pass, error.exceptions))
    return not isinstance(error, (*_BUGS, ContextFull))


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
        self.seconds = seconds
        self._now, self._ring = attempt.own_time, ring
        self._started = self._now()
        self._stopped: float | None = None
        self._alarm = asyncio.get_running_loop().call_later(seconds, self._check)

    @property
    def left(self) -> float:
        now = self._now() if self._stopped is None else self._stopped
        return self.seconds - (now - self._started)

    def stop(self) -> None:
        if self._stopped is None:
            self._stopped = self._now()
            self._alarm.cancel()

    def _check(self) -> None:
        """The alarm goes by the loop's time, and so is early by however long the attempt's own time stood still."""
        if (left := self.left) > 0:
            self._alarm = asyncio.get_running_loop().call_later(max(left, _SHORTEST_RECHECK_SECONDS), self._check)
        else:
            self.stop()
            self._ring()


class Lifetime:
    """Runs an episode's work on one event loop, whichever thread asks, and keeps the clock of its own time."""

    def __init__(self, timeout: float) -> None:
        self.attempt = current.get() or Attempt()
        self.over = False
        self.fault: str | None = None
        """Why the episode was ended from outside, if it was."""
        self.cause: Cause = "error"
        """The kind of that fault."""
        self.fault_may_pass = True
        """Whether another attempt might not meet that fault."""
        self.thread_id = threading.get_ident()
        """The thread that runs the event loop."""
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._tasks: set[asyncio.Future[Any]] = set()
        self._at_end: dict[Callable[[], object], None] = {}
        self._clock = Clock(self.attempt, timeout, self._time_out)
        self.attempt.clock, self.attempt.lifetime = self._clock, self

    def end(self, fault: str | None = None, cause: Cause = "error") -> None:
        if not self.over:
            self.over, self.fault, self.cause = True, fault, cause
            self.fault_may_pass = cause != "max_calls"
            self._ended.set()

    def end_from_thread(self, fault: str) -> None:
        """Takes effect at once, so that an agent that is blocking the loop cannot return a reward first."""
        if not self.over:
            self.over, self.fault, self.fault_may_pass = True, fault, False
            self._loop.call_soon_threadsafe(self._ended.set)

    def at_end(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Calls it, perhaps twice, once the episode has ended. Any thread may ask. Returns what takes this back."""
        self._at_end[callback] = None
        if self.over:
            callback()
        return lambda: self._at_end.pop(callback, None)

    def holds_loop(self) -> bool:
        """Whether the loop is running this episode's agent at this moment. Any thread may ask."""
        return asyncio.current_task(self._loop) in self._tasks

    async def wait(self) -> None:
        """Waits for the end, and then cancels whatever is still running."""
        try:
            await self._ended.wait()
        finally:
            self.end()
            self._clock.stop()
            for callback in self._at_end.copy():
                callback()
            running = [task for task in self._tasks if not task.done()]
            for task in running:
                task.cancel()
            if running:  # Bounded, because an agent can ignore its cancellation.
                await asyncio.wait(running, timeout=_CLEAN_UP_SECONDS)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        context = contextvars.copy_context()
        context.run(current.set, self.attempt)  # A call through the gateway comes in the context of its server.
        task = self._loop.create_task(work, context=context)
        self.attempt.add_task(task)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def call(self, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """A coroutine where an event loop is running. Anywhere else this blocks and gives the result."""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            try:
                return self._submit(work).result()
            except concurrent.futures.CancelledError:
                # Unlike its namesake, this one gets past an agent's `except Exception` retry loop.
                raise asyncio.CancelledError from None
        return self._run(work) if loop is self._loop else self._run_from_other_loop(work)

    def paused(self) -> AbstractContextManager[None]:
        """Stops the clock, for as long as any caller is inside."""
        if self._clock.left <= 0:  # The agent has blocked the loop, so the alarm could not ring.
            self._time_out()
        return self.attempt.queueing()

    def _time_out(self) -> None:
        if not self.over:
            self.end(
                f"The agent timed out after {self._clock.seconds:g} s of its own time, waits for the policy aside. "
                f"If it needs longer, raise the task's `timeout`.{it_was_at(self.attempt.where())}",
                "timeout",
            )

    async def _run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self.over:
            await asyncio.sleep(0)  # An agent that retries for ever must not starve the loop.
            raise asyncio.CancelledError
        if asyncio.current_task() in self._tasks:  # The end cancels it already, so it needs no task of its own.
            await asyncio.sleep(0)  # Or else an agent that retries a refused call would never let the loop run.
            return await work()
        return await self.start(work())

    async def _run_from_other_loop(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await asyncio.wrap_future(self._submit(work))

    def _submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> concurrent.futures.Future[T]:
        if self.over:
            raise asyncio.CancelledError
        return asyncio.run_coroutine_threadsafe(self._run(work), self._loop)


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Awaits an `async def`, or runs a plain function in a thread of its own."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return await function(*args, **kwargs)

    def work() -> tuple[Any, BaseException | None]:
        try:
            return function(*args, **kwargs), None
        except BaseException as error:  # A future would change some kinds, and refuse StopIteration.
            return None, error

    result, error = await asyncio.wrap_future(_start(work))
    if error is not None:
        raise error
    return await result if inspect.isawaitable(result) else result


def background_loop(name: str) -> asyncio.AbstractEventLoop:
    """The process's one event loop of this name, on a thread of its own, for what outlives an episode."""
    with _starting_loop:
        if name not in _loops:
            loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
            _loops[name] = loop
        return _loops[name]


class ThreadEach(ThreadPoolExecutor):
    """For `asyncio.to_thread`. An event loop accepts no other base class."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return _start(lambda: fn(*args, **kwargs))


def _start(work: Callable[[], T]) -> Future[T]:
    """Runs it on a thread that counts as the current attempt's."""
    attempt = current.get() or Attempt()

    def run() -> T:
        try:
            return work()
        finally:
            attempt.remove_thread(thread)

    thread, future = daemon_thread(run)
    attempt.add_thread(thread)
    try:
        thread.start()
    except RuntimeError:
        attempt.remove_thread(thread)
        raise
    return future
