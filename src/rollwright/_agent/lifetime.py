"""When an episode ends, and what ends with it."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
_CLEAN_UP_SECONDS = 1.0


class Lifetime:
    """Runs an episode's work on one event loop, whichever thread asks, and keeps the clock of its own time."""

    def __init__(self, timeout: float) -> None:
        self.over = False
        self.fault: str | None = None
        """Why the episode was ended from outside, if it was."""
        self.thread_id = threading.get_ident()
        """The thread that runs the event loop."""
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        self._tasks: set[asyncio.Future[Any]] = set()
        self._timeout = self._left = timeout
        self._pauses = 0
        self._start_clock()

    def end(self, fault: str | None = None) -> None:
        if not self.over:
            self.over, self.fault = True, fault
            self._ended.set()

    def end_from_thread(self, fault: str) -> None:
        """Takes effect at once, so that an agent that is blocking the loop cannot return a reward first."""
        if not self.over:
            self.over, self.fault = True, fault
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
            self._alarm.cancel()
            for task in self._tasks:
                task.cancel()
            if self._tasks:  # Bounded, because an agent can ignore its cancellation.
                await asyncio.wait(self._tasks, timeout=_CLEAN_UP_SECONDS)

    def start(self, work: Awaitable[T]) -> asyncio.Future[T]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def call(self, work: Callable[[], Awaitable[Any]]) -> Any:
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
            self._alarm.cancel()
            self._left = self._alarm.when() - self._loop.time()
            if self._left <= 0:
                self._time_out()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses and not self.over:
                self._start_clock()

    def _start_clock(self) -> None:
        self._alarm = self._loop.call_later(self._left, self._time_out)

    def _time_out(self) -> None:
        self.end(
            f"The agent timed out after {self._timeout:g} s of its own time, waits for the policy aside. "
            "If it needs longer, raise the task's `timeout`."
        )

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        if self.over:
            await asyncio.sleep(0)  # An agent that retries for ever must not starve the loop.
            raise asyncio.CancelledError
        return await self.start(work())

    async def _run_from_other_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        return await asyncio.wrap_future(self._submit(work))

    def _submit(self, work: Callable[[], Awaitable[T]]) -> concurrent.futures.Future[T]:
        if self.over:
            raise asyncio.CancelledError
        return asyncio.run_coroutine_threadsafe(self._run(work), self._loop)
