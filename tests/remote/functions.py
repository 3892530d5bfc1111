"""Reward functions of every kind. Workers load them from this file."""

import asyncio
import os
import signal
import time
from pathlib import Path


def plain(episode):
    return {"right": float(episode.answer == episode.example["target"]), "turns": len(episode.turns)}


async def awaits(episode):
    await asyncio.sleep(0)
    return len(episode.turns[-1].prompt_ids) + episode.info["bonus"]


def alarmed(episode):
    def ring(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(30)
    except TimeoutError:
        return 1.0
    return 0.0


def exact_types(episode):
    return float(episode.example["pairs"] == {(1, 2): {3}} and episode.example["shape"] == (2, 3))


def ranked(episodes):
    return [sum(len(other.answer) < len(episode.answer) for other in episodes) for episode in episodes]


def trl_length(completions, **kwargs):
    return [len(completion) for completion in completions]


def verl_length(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str), "turns": extra_info["num_turns"]}


def hangs(episode):
    while True:
        time.sleep(1)


def crashes(episode):
    os._exit(7)


def raises(episode):
    raise KeyError("no such answer")


def declines(episode):
    return None


def flaky(episode):
    marker = Path(episode.example["marker"])
    if not marker.exists():
        marker.touch()
        raise ConnectionError
    return 1.0


def reads_object(episode):
    return float(episode.example["object"] == episode.answer)


async def gated(episode):
    """Signs in with its worker's process id, and waits until the test opens the gate."""
    folder = Path(episode.example["folder"])
    (folder / f"{episode.id}.{os.getpid()}.in").touch()
    while not (folder / "open").exists():
        await asyncio.sleep(0.02)
    return episode.example["value"]


def surroundings(episode):
    import only_here

    return {"package": only_here.VALUE, "gpus": len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))}
