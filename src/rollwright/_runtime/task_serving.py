"""What agent workers and reward workers have in common: the user's tasks, and a coroutine for each job."""

import asyncio
import inspect
import io
import marshal
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from rollwright._config.code import load_code
from rollwright._config.loaded import TaskCode
from rollwright._config.task import Task
from rollwright._records.errors import SettingsError
from rollwright._records.sampling import ChatSpec, Endpoint
from rollwright._runtime.channel import Channel
from rollwright._runtime.messages import LoadTasks, Ready
from rollwright._runtime.process import listen_to_driver

Handler = Callable[[Any], Awaitable[object]]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # cloudpickle drops a function's file name, and the user's tracebacks would lose their source lines.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # It also leaves behind the globals that only postponed annotations name, and a tool's schema needs them.
        if isinstance(value, FunctionType) and value.__module__ == "__main__":
            with suppress(Exception):
                value.__annotations__ = inspect.get_annotations(value, eval_str=True)
        return super().reducer_override(value)


def pack_task(task: Task) -> bytes:
    """The task without its data, for another process."""
    packed = io.BytesIO()
    try:
        _Pickler(packed).dump(replace(task, data=(), eval_data=None))
    except Exception as error:
        raise SettingsError(
            f"The code of task {task.name!r} cannot be sent to a worker process: {error}. It refers to something that "
            'cannot be pickled. Create that inside the function, or put the function in a file and give "file.py:name".'
        ) from error
    return packed.getvalue()


async def serve_tasks(
    driver: Channel, make_handler: Callable[[dict[str, TaskCode], ChatSpec | Endpoint], Handler], *, paced: bool = False
) -> None:
    """Answers each message from the driver with what the handler returns for it, in whatever order they finish.

    A `paced` worker asks for each next job, once the last has ended or awaits something.
    """
    loop = asyncio.get_running_loop()
    inbox: asyncio.Queue[object] = asyncio.Queue()
    listen_to_driver(driver, lambda message: loop.call_soon_threadsafe(inbox.put_nowait, message))
    setup = await inbox.get()
    assert isinstance(setup, LoadTasks)
    tasks = [load_code(pickle.loads(packed)) for packed in setup.tasks]
    handle = make_handler({task.name: task for task in tasks}, setup.model)
    driver.send(Ready())

    async def answer(message: object) -> None:
        driver.send(await handle(message))

    async with asyncio.TaskGroup() as jobs:
        while True:
            message = await inbox.get()
            if isinstance(message, Exception):
                raise message
            jobs.create_task(answer(message))
            if paced:
                loop.call_soon(driver.send, Ready())
