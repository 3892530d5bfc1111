"""Agents and rewards that go wrong in the way that their example names."""

import asyncio
import ctypes
import os
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

leaked = []


def spin():
    while True:
        pass


def hold_the_lock():
    sum(range(10**15))


def leak():
    while len(leaked) < 100:  # Bounded, in case nothing stops it.
        leaked.append(b"x" * 10_000_000)
        time.sleep(0.002)
    hang()


def start_large_child():
    code = "import time; kept = b'x' * 290_000_000; time.sleep(300)"
    leaked.append(subprocess.Popen([sys.executable, "-S", "-c", code]))


def exit_process():
    os._exit(7)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hang():
    threading.Event().wait()


def block():
    time.sleep(2.5)


def bug():
    return len(None)


def outage():
    raise ConnectionError("The sandbox is away.")


def nothing():
    pass


async def wait_for_ever():
    await asyncio.Event().wait()


async def hang_in_to_thread():
    await asyncio.to_thread(hang)


async def use_to_thread():
    await asyncio.to_thread(nothing)


async def spawn_exit():
    async def leave():
        sys.exit(3)

    await asyncio.gather(leave(), return_exceptions=True)


async def spawn_interrupt():
    async def interrupt():
        raise KeyboardInterrupt

    await asyncio.create_task(interrupt())


async def block_and_wait():
    block()
    await wait_for_ever()


async def nap():
    for _ in range(3):
        await asyncio.sleep(0.01)


async def use_anyio():
    import anyio

    async with anyio.create_task_group() as group:
        group.start_soon(wait_for_ever)
        await anyio.sleep(0.01)
        group.cancel_scope.cancel()


async def ignore_cancellation():
    while True:
        try:
            await wait_for_ever()
        except asyncio.CancelledError:
            continue


async def perform(example):
    while "after" in example and not Path(example["after"]).exists():
        await asyncio.sleep(0.02)
    if result := globals()[example.get("do", "nothing")]():
        await result


async def agent(policy, example):
    policy.notes.update(attempt=policy.info.attempt, pid=os.getpid())
    await perform(example)
    if example.get("chat"):
        await policy.chat([{"role": "user", "content": "q"}])
    return example.get("result", 1.0)


def plain_agent(policy, example):
    globals()[example["do"]]()
    return 1.0


async def reward(episode):
    """Goes wrong for the first `times` calls."""
    example = episode.example
    with open(example["calls"], "a") as calls:
        calls.write(".")
    if os.path.getsize(example["calls"]) <= example.get("times", 99):
        await perform(example)
    return example.get("result", 1.0)


async def group_reward(episodes):
    return [await reward(episodes[0])] * len(episodes)
