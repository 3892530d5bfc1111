"""Runs blocking calls for an event loop, on threads that do not hold up the end of the process."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_daemon_thread(action: Callable[[], T]) -> T:
    """As `asyncio.to_thread`, whose threads both `asyncio.run` and the interpreter wait for when they end."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()  # The thread must still be able to set it after the caller has given up.

    def run() -> None:
        try:
            done.set_result(action())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(done)
