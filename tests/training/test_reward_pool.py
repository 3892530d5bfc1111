"""Reward functions that hang or crash cost their own episode and nothing else."""

import asyncio
import os
from collections import Counter

import rollwright as rw

POOL_OF_TWO = {"rewards": {"kind": "reward", "replicas": 2}}


def outcomes(tiny, kinds, **task):
    data = [{"question": "q", "kind": kind} for kind in kinds]
    tasks = [rw.Task("t", data=data, max_tokens=1, **{"timeout": 2} | task)]
    episodes = rw.evaluate(model=tiny(), tasks=tasks, pools=POOL_OF_TWO).episodes
    return Counter((episode.example["kind"], episode.reward, episode.reason) for episode in episodes)


def test_stuck_rewards_are_killed_and_do_not_use_up_the_pool(tiny, tmp_path):
    def reward(episode):
        if episode.example["kind"] == "stuck":
            (tmp_path / str(os.getpid())).touch()
            return sum(range(10**15))  # It holds the interpreter's lock, so no thread or signal handler could end it.
        return 1.0

    assert outcomes(tiny, ["stuck"] * 3 + ["fine"] * 10, reward=reward) == {
        ("stuck", None, "A reward function ran past the task's `timeout` and was killed."): 3,
        ("fine", 1.0, None): 10,
    }
    assert len(list(tmp_path.iterdir())) == 3


def test_awaiting_rewards_overlap_and_a_crash_fails_only_its_own_episode(tiny, tmp_path):
    async def reward(episode):
        (tmp_path / episode.id).touch()
        while len(list(tmp_path.iterdir())) < 8:  # More than the pool has workers.
            await asyncio.sleep(0.01)
        if episode.example["kind"] == "crash":
            os._exit(7)
        await asyncio.sleep(0.2)
        return 1.0

    assert outcomes(tiny, ["crash"] + ["fine"] * 7, reward=reward, timeout=60) == {
        ("crash", None, "A reward function ended its process, with exit code 7."): 1,
        ("fine", 1.0, None): 7,
    }


def test_a_group_reward_that_crashes_fails_its_group(tiny):
    def rank(episodes):
        return os._exit(3) if episodes[0].example["kind"] == "crash" else [1.0]

    assert outcomes(tiny, ["crash", "fine"], group_reward=rank, timeout=60) == {
        ("crash", None, "A reward function ended its process, with exit code 3."): 1,
        ("fine", 1.0, None): 1,
    }
