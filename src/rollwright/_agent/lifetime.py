"""When an episode ends, and what ends with it."""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rollwright._agent.attempt import Attempt, Clock, current
from rollwright._agent.stacks import it_was_at
from rollwright._records.episode import Cause

T = TypeVar("T")
_CLEAN_UP_SECONDS = 1.0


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
        self._pauses = 0
        self._clock = Clock(self.attempt, timeout, self._time_out)
        self.attempt.clock, self.attempt.end, self.attempt.lifetime = self._clock, self.end, self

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
            for task in self._tasks:
                task.cancel()
            if self._tasks:  # Bounded, because an agent can ignore its cancellation.
                await asyncio.wait(self._tasks, timeout=_CLEAN_UP_SECONDS)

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

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the clock, for as long as any caller is inside."""
        if not self._pauses:
            self._clock.stop()
            if self._clock.left <= 0:
                self._time_out()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses and not self.over:
                self._clock.start()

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
        return await self.start(work())

    async def _run_from_other_loop(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        return await asyncio.wrap_future(self._submit(work))

    def _submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> concurrent.futures.Future[T]:
        if self.over:
            raise asyncio.CancelledError
        return asyncio.run_coroutine_threadsafe(self._run(work), self._loop)
