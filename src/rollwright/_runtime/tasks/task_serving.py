"""What agent workers and reward workers have in common: the user's tasks, and a coroutine for each job."""

import asyncio
import gc
import os
import queue
import time
import traceback
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollwright._agent.attempt import current
from rollwright._config.code import load_code
from rollwright._config.loaded import TaskCode
from rollwright._runtime.tasks.import_lock import import_one_at_a_time
from rollwright._runtime.tasks.loop_watch import LoopWatch, Watched
from rollwright._runtime.tasks.messages import Answer, LoadTasks, Ready, Result
from rollwright._runtime.tasks.packing import unpack_task
from rollwright._runtime.workers import board
from rollwright._runtime.workers.channel import Channel
from rollwright._runtime.workers.messages import Worn
from rollwright._runtime.workers.process import listen_to_driver

_LOAD_SECONDS = 600.0
_WIND_DOWN_SECONDS = 1.0
# At Python's 700, the collector walks every open episode's tokens many times a second.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


class Jobs:
    """The open jobs of a worker. Each is answered once, in whatever order they finish."""

    def __init__(self, driver: Channel, setup: LoadTasks, tasks: dict[str, TaskCode]) -> None:
        self.driver, self.model, self.tasks = driver, setup.model, tasks
        self._watch = LoopWatch(max((task.timeout for task in tasks.values()), default=0.0))
        self._open: dict[int, asyncio.Task[None]] = {}
        self._worn = False
        self.error: Exception | None = None
        """A fault of the worker itself, which no other worker would escape."""

    def start(self, ticket: int, work: Callable[[], Coroutine[Any, Any, Result]]) -> None:
        self._open[ticket] = asyncio.create_task(self._answer(Watched(self._watch, ticket), work))

    def cancel(self, ticket: int) -> bool:
        """False if it has been answered."""
        if task := self._open.get(ticket):
            # Not at once, because a task that has yet to start could not answer.
            asyncio.get_running_loop().call_soon(task.cancel)
        return task is not None

    def fail(self, error: Exception) -> None:
        self.error = error
        asyncio.get_running_loop().stop()

    async def _answer(self, attempt: Watched, work: Callable[[], Coroutine[Any, Any, Result]]) -> None:
        current.set(attempt)
        try:
            result = await work()
            blocked = attempt.clock is not None and attempt.blocked > attempt.clock.seconds / 2
            self.driver.send(Answer(attempt.ticket, result, attempt.retryable, blocked))
        except Exception as error:
            return self.fail(error)
        except BaseException:  # The user's code has cancelled a task of ours.
            traceback.print_exc()
            os._exit(1)
        del self._open[attempt.ticket]
        attempt.answered = True
        if attempt.clock and (attempt.tasks or attempt.threads):
            deadline = time.monotonic() + max(attempt.clock.left, 0)
            asyncio.get_running_loop().call_later(_WIND_DOWN_SECONDS, self._check_ended, attempt, deadline)
        return None

    def _check_ended(self, attempt: Watched, deadline: float) -> None:
        """It looks often, since one timer for the deadline would keep every episode in memory until then."""
        if self._worn or not (attempt.tasks or attempt.threads):
            return
        if time.monotonic() < deadline:
            asyncio.get_running_loop().call_later(_WIND_DOWN_SECONDS, self._check_ended, attempt, deadline)
        else:
            self._worn = True
            self.driver.send(Worn())


def serve_tasks(driver: Channel, make_handler: Callable[[Jobs], Callable[[Any], None]]) -> None:
    """Loads the tasks, and then gives the handler each message from the driver, on an event loop."""
    with suppress(OSError):  # When memory runs out, the system should take this process and not the model's.
        Path("/proc/self/oom_score_adj").write_text("1000")
    loop = asyncio.new_event_loop()
    inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
    serving = False

    def deliver(message: object) -> None:
        inbox.put(message)
        if serving:
            loop.call_soon_threadsafe(handle_inbox)

    def handle_inbox() -> None:
        try:
            while not inbox.empty():
                if isinstance(message := inbox.get(), Exception):
                    raise message
                handle(message)
        except Exception as error:
            jobs.fail(error)

    async def begin(setup: LoadTasks) -> tuple[Jobs, Callable[[Any], None]]:
        tasks = [load_code(unpack_task(packed)) for packed in setup.tasks]
        jobs = Jobs(driver, setup, {task.name: task for task in tasks})
        return jobs, make_handler(jobs)

    listen_to_driver(driver, deliver)
    setup = None
    while setup is None:
        with suppress(queue.Empty):
            setup = inbox.get(timeout=1)
        board.promise(_LOAD_SECONDS)
    assert isinstance(setup, LoadTasks), setup
    asyncio.set_event_loop(loop)
    jobs, handle = loop.run_until_complete(begin(setup))
    import_one_at_a_time()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    driver.send(Ready())
    serving = True
    loop.call_soon(handle_inbox)
    while jobs.error is None:  # The user's code may stop the loop, but its neighbours still need it.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
    raise jobs.error
