"""Keeps the episodes of one worker from harming each other.

`LoopWatch` tracks whose code runs on the event loop and in threads, and writes that to the heartbeat, so that a hang or
a crash can be blamed. `import_one_at_a_time` keeps their imports apart.
"""

import asyncio
import builtins
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from contextvars import ContextVar
from types import TracebackType
from typing import Any

from rollwright.rollout.attempt import Attempt, ThreadEach, current
from rollwright.utils.user_code import user_traceback
from rollwright.workers import heartbeat

# Lets code that is merely late be timed out by its own worker, which costs no restart.
_GRACE_SECONDS = 2.0
_IDLE_SECONDS = 60.0
_HEARTBEAT_SECONDS = 0.25
# Shorter steps are the loop's ordinary work. If they stopped the clocks too, nothing would time out on a busy loop.
_BLOCK_SECONDS = 0.01
# An import that hangs, or waits for another episode, holds up the others' imports for no longer than this.
_LONGEST_TURN_SECONDS = 60.0

_importing = ContextVar("importing", default=False)


class LoopWatch:
    def __init__(self, longest_timeout: float) -> None:
        self.blocked = 0.0
        """For how long the loop has been blocked, by anyone."""
        self.threads: dict[threading.Thread, Watched] = {}
        self._longest_timeout = longest_timeout
        self._loop = asyncio.get_running_loop()
        self._loop.set_task_factory(self._create_task)
        self._loop.set_default_executor(ThreadEach())
        self._stepped = 0.0
        self._beat(time.monotonic())

    def step(self, attempt: "Watched", resume: Callable[..., Any], *arguments: Any) -> Any:
        """Runs one of the attempt's coroutines up to its next wait."""
        heartbeat.set_deadline(attempt.allowance() + _GRACE_SECONDS, attempt.job_id)
        start = time.monotonic()
        try:
            return resume(*arguments)
        except (SystemExit, KeyboardInterrupt) as error:  # A task would pass these on to the loop, and stop it.
            attempt.on_error(error)
            attempt.end(user_traceback(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)))
            raise asyncio.CancelledError from None
        finally:
            taken = time.monotonic() - start
            self._stepped += taken
            if taken > _BLOCK_SECONDS:
                self.blocked += taken
                attempt.blocked += taken
            self._set_idle_deadline()

    def _set_idle_deadline(self) -> None:
        # A thread may keep the interpreter's lock for as long as its episode has time.
        heartbeat.set_deadline(self._longest_timeout + _GRACE_SECONDS if self.threads else _IDLE_SECONDS)

    def _beat(self, due: float) -> None:
        now = time.monotonic()
        stalled = now - due - self._stepped
        self._stepped = 0.0
        if stalled > _HEARTBEAT_SECONDS:  # No task did it, so only those who have threads may have.
            self.blocked += stalled
            for attempt in set(self.threads.copy().values()):
                attempt.stalled += stalled
        self._set_idle_deadline()
        self._loop.call_later(_HEARTBEAT_SECONDS, self._beat, now + _HEARTBEAT_SECONDS)

    def _create_task(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
        context = options.get("context")
        attempt = current.get() if context is None else context.get(current)
        if not isinstance(attempt, Watched) or not asyncio.iscoroutine(coroutine):
            return asyncio.Task(coroutine, loop=loop, **options)
        task = asyncio.Task(_Stepped(coroutine, attempt), loop=loop, **options)
        attempt.add_task(task)
        return task


class Watched(Attempt):
    """An attempt whose tasks and threads a `LoopWatch` tracks."""

    def __init__(self, watch: LoopWatch, job_id: int) -> None:
        super().__init__()
        self.watch, self.job_id = watch, job_id
        self.blocked = 0.0
        """For how long its tasks have blocked the loop."""
        self.stalled = 0.0
        """For how long its threads may have."""
        self.answered = False
        self._cells: dict[threading.Thread, int | None] = {}

    def now(self) -> float:
        """Stands still while a neighbour blocks the loop."""
        return time.monotonic() - (self.watch.blocked - self.blocked - self.stalled)

    def allowance(self) -> float:
        """For how long it may hold the loop. Cleaning up after its end gets a whole timeout."""
        if self.clock is None:
            return _IDLE_SECONDS
        left = self.clock.left
        return left if left > 0 and not self.answered else self.clock.seconds

    def add_thread(self, thread: threading.Thread) -> None:
        super().add_thread(thread)
        self.watch.threads[thread] = self
        self._cells[thread] = heartbeat.list_thread(self.job_id)

    def remove_thread(self, thread: threading.Thread) -> None:
        heartbeat.unlist_thread(self._cells.pop(thread))
        del self.watch.threads[thread]
        super().remove_thread(thread)


class _Stepped(Coroutine[Any, Any, Any]):
    """A coroutine whose every step goes through `LoopWatch.step`."""

    def __init__(self, coroutine: Any, attempt: Watched) -> None:
        self._coroutine, self._attempt = coroutine, attempt

    def send(self, value: Any) -> Any:
        return self._attempt.watch.step(self._attempt, self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._attempt.watch.step(self._attempt, self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._coroutine.__await__()  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        """asyncio and anyio look at the frame and the state of a task's coroutine."""
        return getattr(self._coroutine, name)


class _ImportLock:
    """Lets one episode of a worker import at a time.

    Python locks each module apart. Threads that enter a package with circular imports at different modules would
    deadlock, which Python avoids by handing one of them a half-imported module. A package that replaces itself in
    `sys.modules`, as transformers does, gives a thread that waited for it the discarded module.

    The event loop never waits for its turn, since every episode of the worker would wait with it.
    """

    def __init__(self) -> None:
        self.complete = frozenset(sys.modules)
        """The modules that there were when no episode was importing."""
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._taken_at = time.monotonic()

    def has(self, name: str, attributes: Sequence[str]) -> bool:
        """Whether importing these would run no code, and so needs no turn."""
        namespace = getattr(sys.modules.get(name), "__dict__", None) if name in self.complete else None
        return namespace is not None and all(attribute in namespace for attribute in attributes)

    def run(self, load: Callable[..., Any], *arguments: Any) -> Any:
        # A thread that a module starts while it is imported belongs to no episode, and so cannot deadlock with it.
        if _importing.get() or (attempt := current.get()) is None:
            return load(*arguments)
        if (lock := self._acquire(attempt)) is None:
            return load(*arguments)
        token = _importing.set(True)
        try:
            return load(*arguments)
        finally:
            _importing.reset(token)
            if lock is self._lock and len(sys.modules) != len(self.complete):
                self.complete = frozenset(sys.modules)
            lock.release()

    def _acquire(self, attempt: Attempt) -> "threading.Lock | None":
        lock = self._lock
        if not lock.acquire(blocking=False):
            if threading.current_thread() is threading.main_thread():  # It runs the event loop.
                return None
            with attempt.queueing():
                lock = self._wait()
        self._taken_at = time.monotonic()
        return lock

    def _wait(self) -> threading.Lock:
        lock = self._lock
        since = time.monotonic()
        while not lock.acquire(timeout=0.1):
            if time.monotonic() > max(since, self._taken_at) + _LONGEST_TURN_SECONDS:
                self.reset()  # The others go on in turn, without the one that is late.
            lock = self._lock
        return lock


def import_one_at_a_time() -> None:
    lock, plain_import = _ImportLock(), builtins.__import__

    def locked_import(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        # pickle comes here for every class in every message, so the plainest case leaves at once.
        if not level and not fromlist and name in lock.complete and name in sys.modules:
            return plain_import(name, globals, locals, (), 0)
        package = (globals or {}).get("__package__") if level else None
        absolute = importlib.util.resolve_name("." * level + name, package) if package else name
        try:
            if lock.has(absolute, fromlist or ()):
                return plain_import(name, globals, locals, fromlist or (), level)
            return lock.run(plain_import, name, globals, locals, fromlist or (), level)
        except Exception as error:
            error.__traceback__ = _without_own_frames(error.__traceback__)
            raise

    def locked_find(name: str, import_: object) -> Any:
        return plain_find(name, import_) if lock.has(name, ()) else lock.run(plain_find, name, import_)

    builtins.__import__ = locked_import
    # `importlib.import_module` and compiled modules pass by `__import__`, but all come through this function.
    bootstrap: Any = sys.modules["importlib._bootstrap"]
    plain_find, bootstrap._find_and_load = bootstrap._find_and_load, locked_find
    os.register_at_fork(after_in_child=lock.reset)


def _without_own_frames(frames: TracebackType | None) -> TracebackType | None:
    """They would bury the user's in the reason for a failed episode."""
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return frames
