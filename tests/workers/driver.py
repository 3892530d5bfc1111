"""A driver whose agent starts one of every kind of child process. It prints a line when they all run."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

import rollwright as rw
from workers.rig import Rig, job, task

SLEEP = [sys.executable, "-S", "-c", "import time; time.sleep(300)"]
SERVER = str(Path(__file__).parents[1] / "tools" / "mcp_server.py")


async def agent(policy, example):
    from rollwright.rewards.math_process import first_equal

    subprocess.run(["/bin/sh", "-c", "sleep 301 &"], start_new_session=True)
    running = [
        asyncio.create_task(asyncio.to_thread(first_equal, "x", ["y"])),
        asyncio.create_task(asyncio.to_thread(rw.tools.mcp, [sys.executable, SERVER])),
        asyncio.create_task(rw.envs.command(SLEEP)(policy, {})),
        asyncio.create_task(rw.tools.python(timeout=300)("import time; time.sleep(300)")),
    ]
    while not all(sign in command_lines() for sign in ("math_process", "mcp_server", "bwrap", "time.sleep", "301")):
        await asyncio.wait(running, timeout=0.1)
    print("running", flush=True)
    sum(range(10**15))


def command_lines():
    family = psutil.Process().parent().children(recursive=True)
    return str([process.as_dict(["cmdline"]) for process in family if process.is_running()])


if __name__ == "__main__":
    with Rig() as rig:
        pool = rig.agents(task("patient", agent))
        if os.fork() == 0:  # It holds the sockets to the worker and its reaper open.
            os.close(1)
            sys.stdin.read()
            os._exit(0)
        pool.start_rollout(job("e"), "model")
        print(rig.scored(1), flush=True)
        time.sleep(1)
