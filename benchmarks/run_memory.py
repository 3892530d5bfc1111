"""The memory of a whole run on a tiny model: with 2,000 episodes open at once, and over 1,000 steps."""

import asyncio
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import rollwright as rw

EPISODES = 2000
QUESTIONS = [{"messages": [{"role": "user", "content": f"say {n}"}]} for n in range(50)]


@contextmanager
def sampled_memory():
    """Gives a growing list of (time, the model worker's MB, all other processes' MB), as resident sets."""
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(0.25):
            with suppress(psutil.NoSuchProcess):
                sizes = sorted(child.memory_info().rss / 1e6 for child in psutil.Process().children(recursive=True))
                if sizes:
                    samples.append((time.time(), sizes[-1], sum(sizes[:-1]) + psutil.Process().memory_info().rss / 1e6))

    threading.Thread(target=watch).start()
    try:
        yield samples
    finally:
        done.set()


async def waits(policy, example):
    policy.notes["start"] = time.time()
    reply = await policy.chat(example["messages"])
    await asyncio.sleep(30)
    reply = await policy.chat([*example["messages"], reply.message, {"role": "user", "content": "more"}])
    policy.notes["end"] = time.time()
    return len(reply.text)


def waits_in_a_thread(policy, example):
    policy.notes["start"] = time.time()
    reply = policy.chat(example["messages"])
    time.sleep(30)
    reply = policy.chat([*example["messages"], reply.message, {"role": "user", "content": "more"}])
    policy.notes["end"] = time.time()
    return len(reply.text)


async def quick(policy, example):
    reply = await policy.chat(example["messages"])
    policy.notes["end"] = time.time()
    if policy.info.attempt == 0 and policy.info.seed % 200 == 0:
        raise ConnectionError("the environment is down")
    return len(reply.text) + policy.info.index


def main(folder: Path) -> None:
    # In another process, so that torch does not count towards this one.
    code = f"from tiny_models import save_tiny_model; save_tiny_model('llama', {str(folder / 'model')!r})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1] / "tests", check=True)
    common = {"model": folder / "model", "cache_tokens": 20_000}

    task = rw.Task("t", quick, data=QUESTIONS, max_tokens=4, reward=lambda episode: 0)
    with sampled_memory() as samples:
        options = {"steps": 1000, "groups_per_step": 4, "spare_episodes": 1, "checkpoint_every": 100}
        run = rw.train(tasks=[task], out=folder / "long", **common, **options)
    ends = {episode.step: episode.info["end"] for episode in run.episodes() if episode.step}
    for step in (100, 250, 500, 750, 990):
        _, model, rest = min(samples, key=lambda sample: abs(sample[0] - ends[step]))
        print(f"step {step}: model worker {model:.0f} MB, all else {rest:.0f} MB")

    for agent in (waits, waits_in_a_thread):
        task = rw.Task("t", agent, data=QUESTIONS, max_tokens=4)
        with sampled_memory() as samples:
            run = rw.train(tasks=[task], out=folder / agent.__name__, steps=1, groups_per_step=EPISODES // 8, **common)
        notes = [episode.info for episode in run.episodes() if episode.status == "ok"]
        first_end = min(note["end"] for note in notes)
        together = sum(note["start"] < first_end for note in notes)
        model, rest = (max(sample[part] for sample in samples) for part in (1, 2))
        print(
            f"{agent.__name__}: {together} episodes at once; peak: model worker {model:.0f} MB, all else {rest:.0f} MB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
