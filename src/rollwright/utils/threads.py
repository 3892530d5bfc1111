"""Runs blocking calls on threads of their own.

A thread cannot be stopped. In a pool, one that hangs would take a slot for good and keep the process alive.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def daemon_thread(action: Callable[[], T]) -> tuple[threading.Thread, Future[T]]:
    """A thread, not yet started, that runs `action` in the caller's context, and the future of its result."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()  # The thread must still be able to set it after the caller has given up.

    def run() -> None:
        try:
            result = action()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(result)

    return threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True), done


async def in_daemon_thread(action: Callable[[], T]) -> T:
    """As `asyncio.to_thread`, whose threads both `asyncio.run` and the interpreter wait for when they end."""
    thread, done = daemon_thread(action)
    thread.start()
    return await asyncio.wrap_future(done)
