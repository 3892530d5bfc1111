"""Trains a tiny model under each advantage and each loss, with and without lag, and prints the tables.

python benchmarks/algorithms.py FOLDER

Each run's result is kept in the folder, and is not computed again.
"""

import argparse
import gc
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import cipher
from rollwright.model.model import PolicyModel
from rollwright.types.errors import RunError
from rollwright.types.values import derive_seed
from small_runs import SmallRun, stored

SEEDS = (0, 1, 2)
LAGS = (0, 1, 4, 16)
# An odd group, since `mc_grpo` needs one and all get the same episodes to spend.
STEPS = 32
GROUPS = 4
GROUP_SIZE = 7
EVAL_EVERY = 16
RATES = (4e-3, 8e-3, 16e-3)
"""The best for the default advantage and loss, with no lag, is used for all."""

_ADVANTAGES = "grpo dr_grpo rloo reinforce_pp rebn gae mc_grpo gdpo tmn gigpo mapo dr_mas mars"
ADVANTAGES = {name: {"advantage": name} for name in _ADVANTAGES.split()} | {
    "reinforce_pp with baseline": {"advantage": {"name": "reinforce_pp", "baseline": True}}
}
_LOSSES = "dppo dppo_kl dppo_top_k ppo decoupled_ppo cispo gspo minpro vcpo"
LOSSES = {name: {"loss": name} for name in _LOSSES.split()} | {
    f"ppo with {name}": {"loss": "ppo", "loss_weights": name} for name in ("truncated_is", "masked_is")
}
# With no lag and one update a step every ratio is 1, so the others have the gradient of dppo.
_DISTINCT_WITHOUT_LAG = ("dppo", "gspo", "vcpo")

Result = dict[str, Any]


def train(policy_model: PolicyModel, *, seed: int, lag: int, steps: int = STEPS, **settings: Any) -> Result:
    """Step s learns from episodes of version s - 1 - lag, or of the initial weights until there is such a version."""
    sizes = {"steps": steps, "groups_per_step": GROUPS, "group_size": GROUP_SIZE}
    run = SmallRun(policy_model, seed=seed, max_lag=lag, **sizes, **settings)
    curve, lags, waiting, error, started = [], [], deque(), None, time.process_time()
    try:
        for step in range(1, steps + 1):
            while (coming := step + len(waiting)) <= min(step + lag, steps):
                examples = [cipher.training_example(derive_seed(seed, coming, n)) for n in range(GROUPS)]
                waiting.append(run.play(examples))
            lags.append(step - 1 - waiting[0][0][0].turns[0].versions[0])
            run.learn(waiting.popleft())
            if step % EVAL_EVERY == 0 or step == steps:
                curve.append(run.success())
    except RunError as failure:
        curve, error = [*curve, 0.0], str(failure)
    return {"curve": curve, "lags": lags, "error": error, "seconds": time.process_time() - started}


def final(results: Sequence[Result]) -> float:
    return fmean(result["curve"][-1] for result in results)


def cell(results: Sequence[Result]) -> str:
    """A run has collapsed if it ends under half of its best."""
    ends = [100 * result["curve"][-1] for result in results]
    failures = {
        "stopped": sum(bool(result["error"]) for result in results),
        "collapsed": sum(not result["error"] and result["curve"][-1] < max(result["curve"]) / 2 for result in results),
    }
    notes = "".join(f", {count} {what}" for what, count in failures.items() if count)
    return f"{fmean(ends):.0f} ({min(ends):.0f}-{max(ends):.0f}){notes}"


def early(results: Sequence[Result]) -> str:
    return cell([result | {"curve": result["curve"][:1]} for result in results])


def show(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(head)} |\n|---|{'--:|' * (len(head) - 1)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def compare(seeds: Callable[..., list[Result]]) -> None:
    by_rate = {lr: seeds("grpo", "dppo", lr, 0) for lr in RATES}
    lr = max(by_rate, key=lambda rate: final(by_rate[rate]))
    when = [f"Step {EVAL_EVERY}", f"Step {STEPS}"]
    show(["Learning rate", *when], ([f"{rate:g}", early(each), cell(each)] for rate, each in by_rate.items()))
    print(f"\nThe rest is at a learning rate of {lr:g}.")
    by_advantage = ((name, seeds(name, "dppo", lr, 0)) for name in ADVANTAGES)
    show(["Advantage", *when], ([name, early(each), cell(each)] for name, each in by_advantage))

    def at(loss: str, lag: int) -> str:
        return cell(seeds("grpo", loss, lr, lag)) if lag or loss in _DISTINCT_WITHOUT_LAG else "as dppo"

    show(["Loss", *(f"Lag {lag}" for lag in LAGS)], ([name, *(at(name, lag) for lag in LAGS)] for name in LOSSES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.set_num_threads(1)
    gc.freeze()  # Or each full collection walks all of torch and transformers.
    policy_model, results = cipher.pretrained(folder), {}

    def seeds(advantage: str, loss: str, lr: float, lag: int) -> list[Result]:
        run = partial(train, policy_model, lag=lag, lr=lr, **ADVANTAGES[advantage], **LOSSES[loss])
        names = {f"{advantage}-{loss}-lr{lr:g}-lag{lag}-seed{seed}".replace(" ", "_"): seed for seed in SEEDS}
        results.update({name: stored(folder, name, partial(run, seed=seed)) for name, seed in names.items()})
        return [results[name] for name in names]

    start = 100 * SmallRun(policy_model).success()
    print(f"Held-out success in %: the mean of {len(SEEDS)} seeds, and their range. It starts at {start:.1f}.")
    compare(seeds)
    print(f"\n{len(results)} runs in {sum(each['seconds'] for each in results.values()) / 60:.1f} CPU-minutes.")
    for name, result in results.items():
        if result["error"]:
            print(f"{name} stopped: {result['error']}")


if __name__ == "__main__":
    main()
