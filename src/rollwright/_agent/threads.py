"""Lets blocking code run beside the event loop."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Awaits an `async def`, or runs a plain function in a thread of its own."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        return await function(*args, **kwargs)
    loop = asyncio.get_running_loop()
    finished = asyncio.Event()
    results: list[Any] = []
    errors: list[BaseException] = []

    def work() -> None:
        try:
            results.append(function(*args, **kwargs))
        except BaseException as error:
            errors.append(error)
        with suppress(RuntimeError):  # The loop may have closed since it gave up on this thread.
            loop.call_soon_threadsafe(finished.set)

    # A thread cannot be stopped. In a pool, one that hangs would take a slot for good and keep the process alive.
    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    await finished.wait()
    if errors:
        raise errors[0]
    return await results[0] if inspect.isawaitable(results[0]) else results[0]
