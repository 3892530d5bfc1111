"""The demo, with 10% of attempts raising, 5% hanging and 1% killing their worker. Usage: faulty_demo.py OUT [SEED]"""

import asyncio
import dataclasses
import os
import random
import runpy
import signal
import sys
from pathlib import Path

import rollwright as rw

train = rw.train


def with_faults(agent):
    async def faulty(policy, example):
        reward = await agent(policy, example)
        luck = random.Random(f"{policy.info.seed} {policy.info.episode_id} {policy.info.attempt}").random()
        if luck < 0.10:
            raise RuntimeError("the environment is down")
        if luck < 0.15:
            await asyncio.Event().wait()
        if luck < 0.16:
            os.kill(os.getpid(), signal.SIGKILL)
        return reward

    return faulty


def train_with_faults(*, tasks, **settings):
    return train(tasks=[dataclasses.replace(t, agent=with_faults(t.agent), timeout=2) for t in tasks], **settings)


rw.train = train_with_faults
runpy.run_path(str(Path(__file__).parents[1] / "examples" / "lookup.py"), run_name="__main__")
metrics = rw.open_run(sys.argv[1]).metrics()
totals = ("episodes", "retries", "failed", "left_out", "restarts", "tokens_trained", "tokens_wasted", "seconds")
print({key: round(sum(row[key] for row in metrics)) for key in totals})
