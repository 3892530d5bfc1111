"""Whole runs of a tiny model on sampler pools that sleep to stand in for other hardware.

Usage: slowed_pools.py affinity|transfer
"""

import os
import random
import sys
import tempfile
from itertools import count, product
from pathlib import Path
from statistics import fmean

import rollwright as rw

STEPS, WARM_UP = 16, 4
_runs = count()


async def many_turns(policy, example):
    messages, rng = [], random.Random(policy.info.seed)
    for _ in range(3):
        messages.append({"role": "user", "content": "".join(rng.choices("abcdefgh", k=100))})
        messages.append((await policy.chat(messages, max_tokens=2)).message)
    return policy.info.index


async def long_reply(policy, example):
    await policy.chat([{"role": "user", "content": f"say {example['n']}"}], max_tokens=40)
    return policy.info.index


def save_talker(folder: Path) -> None:
    """A model that never ends a reply, so that the work of each step is the same."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny_models import save_talker

    save_talker(folder)


def sampler(**speeds: float) -> dict:
    return {"kind": "sampler", "labels": {key: str(value) for key, value in speeds.items()}}


def run(folder: Path, tasks: list[rw.Task], pools: dict, **settings) -> list[dict]:
    out = folder / f"run-{next(_runs)}"
    options = {"steps": STEPS, "groups_per_step": 8, "group_size": 2, "lr": 1e-5} | settings
    return rw.train(model=folder / "model", tasks=tasks, pools=pools, out=out, **options).metrics()


def task(name: str, agent, pool: str | None = None) -> rw.Task:
    return rw.Task(name, agent, data=[{"n": number} for number in range(100)], pool=pool)


def steady(metrics: list[dict], key: str = "seconds") -> float:
    """Without the first steps, and the last two, for which nothing new is started."""
    return fmean(row[key] for row in metrics[WARM_UP:-2])


def affinity(folder: Path) -> None:
    pools = {
        "slow-prefill": sampler(prefill=0.0015, decode=0.003),
        "slow-decode": sampler(prefill=0.0005, decode=0.009),
    }
    results = {}
    for pins in [(None, None), *product(pools, repeat=2)]:
        metrics = run(
            folder, [task("turns", many_turns, pins[0]), task("replies", long_reply, pins[1])], pools, max_lag=0
        )
        results[pins] = steady(metrics), fmean(row["seconds"] for row in metrics)
        print(f"turns, replies on {pins}: {results[pins][0]:.2f} s a step, {results[pins][1]:.2f} s with all steps")
    automatic = results.pop((None, None))
    ratios = [automatic[part] / min(times[part] for times in results.values()) for part in (0, 1)]
    print(f"Automatic over the best fixed mapping: {ratios[0]:.3f} after {WARM_UP} steps, {ratios[1]:.3f} over all.")


def transfer(folder: Path) -> None:
    for lag in (1, 0):
        steps = {}
        for link in (float("inf"), 35_000):
            # A small cache keeps later groups queued, as on a sampler that is the bottleneck.
            pools = {"far": sampler(prefill=0.0, decode=0.005, link=link)}
            steps[link] = run(folder, [task("replies", long_reply)], pools, max_lag=lag, cache_tokens=250)
        fast, slow = steps.values()
        added = steady(slow, "weight_transfer_seconds") - steady(fast, "weight_transfer_seconds")
        print(
            f"max_lag {lag}: the link adds {added:.2f} s to a transfer. A step goes from {steady(fast):.2f} to "
            f"{steady(slow):.2f} s, so {1 - (steady(slow) - steady(fast)) / added:.0%} is hidden. "
            f"Sampling pauses for {steady(slow, 'weight_pause_seconds'):.3f} s."
        )


if __name__ == "__main__":
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent / "slowed"), *inherited])
    with tempfile.TemporaryDirectory() as scratch:
        save_talker(Path(scratch, "model"))
        {"affinity": affinity, "transfer": transfer}[sys.argv[1]](Path(scratch))
