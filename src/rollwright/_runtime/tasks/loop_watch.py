"""Keeps track of whose code runs on a worker's event loop and in its threads, and says so on the board."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from rollwright._agent.attempt import Attempt, current
from rollwright._agent.threads import ThreadEach
from rollwright._agent.values import user_traceback
from rollwright._runtime.workers import board

# Lets code that is merely late be timed out by its own worker, which costs no restart.
_GRACE_SECONDS = 2.0
_IDLE_SECONDS = 60.0
_HEARTBEAT_SECONDS = 0.25
# Shorter steps are the loop's ordinary work. If they stopped the clocks too, nothing would time out on a busy loop.
_BLOCK_SECONDS = 0.01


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
        board.promise(attempt.allowance() + _GRACE_SECONDS, attempt.ticket)
        start = time.monotonic()
        try:
            return resume(*arguments)
        except (SystemExit, KeyboardInterrupt) as error:  # A task would pass these on to the loop, and stop it.
            attempt.end(user_traceback(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)))
            raise asyncio.CancelledError from None
        finally:
            taken = time.monotonic() - start
            self._stepped += taken
            if taken > _BLOCK_SECONDS:
                self.blocked += taken
                attempt.blocked += taken
            self._promise_idle()

    def _promise_idle(self) -> None:
        # A thread may keep the interpreter's lock for as long as its episode has time.
        board.promise(self._longest_timeout + _GRACE_SECONDS if self.threads else _IDLE_SECONDS)

    def _beat(self, due: float) -> None:
        now = time.monotonic()
        stalled, self._stepped = now - due - self._stepped, 0.0
        if stalled > _HEARTBEAT_SECONDS:  # No task did it, so only those who have threads may have.
            self.blocked += stalled
            for attempt in set(self.threads.copy().values()):
                attempt.stalled += stalled
        self._promise_idle()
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
    def __init__(self, watch: LoopWatch, ticket: int) -> None:
        super().__init__()
        self.watch, self.ticket = watch, ticket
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
        return self.clock.left if self.clock.left > 0 and not self.answered else self.clock.seconds

    def add_thread(self, thread: threading.Thread) -> None:
        super().add_thread(thread)
        self.watch.threads[thread] = self
        self._cells[thread] = board.list_thread(self.ticket)

    def remove_thread(self, thread: threading.Thread) -> None:
        board.unlist_thread(self._cells.pop(thread))
        del self.watch.threads[thread]
        super().remove_thread(thread)


class _Stepped(Coroutine[Any, Any, Any]):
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
