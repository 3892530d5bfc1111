"""Compares the ways of dealing with stragglers. Simulated: the real control code, on modelled machines and episodes.

Each cell has the seconds per step, the share of sampled tokens that were wasted, and the length bias: first the true
one, against the episodes that waiting would have trained on, and then the mean of the `length_bias` that runs report.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean

from rollwright.config.settings import Settings
from rollwright.config.task import Task, TaskData
from rollwright.orchestrator.loop import TrainingLoop
from rollwright.types.episode import EpisodeJob
from rollwright.types.step import ResumeState

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulation.virtual import Disk, Machines, Script, VirtualRuntime

_GROUPS, _GROUP_SIZE, _TURNS, _MEAN_TOKENS = 8, 8, 2, 40


@dataclass(frozen=True, kw_only=True)
class Case:
    """Lengths and the environment's times are log-normal, with these sigmas."""

    slots: int = 256
    length_sigma: float = 0.3
    environment_seconds: float = 0.0
    environment_sigma: float = 0.0
    by_example: bool = False
    """Whether nine tenths of the variance is between examples. Otherwise it is all between episodes."""
    hangs: float = 0.0

    def script(self, seed: int, group: str, index: int, attempt: int = 0) -> Script:
        own, shared = Random(f"{seed} {group} {index}"), Random(f"{seed} {group.partition('r')[0]}")
        part = 0.9 * self.by_example

        def draw(mean: float, sigma: float) -> float:
            normal = math.sqrt(part) * shared.gauss() + math.sqrt(1 - part) * own.gauss()
            return mean * math.exp(sigma * normal - sigma**2 / 2)

        tokens = min(draw(_MEAN_TOKENS, self.length_sigma), 16 * _MEAN_TOKENS)
        seconds = min(draw(self.environment_seconds, self.environment_sigma), 500)
        if Random(f"{seed} {group} {index} {attempt}").random() < self.hangs:
            seconds = math.inf
        return Script([(math.ceil(tokens / _TURNS), seconds / _TURNS)] * _TURNS)


CASES = {
    "light tail, sampler full": Case(slots=32),
    "long replies at random, sampler full": Case(slots=32, length_sigma=1),
    "long replies at random": Case(length_sigma=1),
    "long replies by example": Case(length_sigma=1, by_example=True),
    "slow environment at random": Case(environment_seconds=20, environment_sigma=1.2),
    "slow environment by example": Case(environment_seconds=20, environment_sigma=1.2, by_example=True),
    "1% hang for 600 s": Case(environment_seconds=5, environment_sigma=0.3, hangs=0.01),
}
POLICIES = {
    "wait": {},
    "abort": {"stragglers": "abort"},
    "wait, 2 spare groups": {"spare_groups": 2},
    "abort, 2 spare groups": {"stragglers": "abort", "spare_groups": 2},
    "wait, 1 spare episode": {"spare_episodes": 1},
}


class Steps:
    """A journal and a reporter that keep only the steps."""

    def __init__(self) -> None:
        self.metrics, self.trained = [], []

    def add_serving(self, version: int) -> None:
        pass

    def add_step(self, metrics: dict, advantages: dict, busy: object = ()) -> None:
        self.metrics.append(metrics)
        self.trained += advantages

    def batches(self, after: int) -> Iterator:
        return iter(())

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    add_episode = add_attempt = add_group = add_batch = add_evaluation = _ignore
    step = evaluation = observation = note = status = _ignore


def measure(case: Case, seed: int, **options: object) -> tuple[float, float, float, float]:
    def workload(job: EpisodeJob) -> Script:
        return case.script(seed, job.group, job.info.index, job.info.attempt)

    def length(episode_id: str) -> int:
        group, _, index = episode_id.partition(".")
        return sum(tokens for tokens, _ in case.script(seed, group, int(index)).turns)

    task, steps = Task("task", data=[], reward=len), Steps()
    settings = Settings.model_construct(tasks=[task], groups_per_step=_GROUPS, group_size=_GROUP_SIZE, **options)
    machines = Machines(
        slots=case.slots, token_seconds=0.25, learn_token_seconds=0.002, update_seconds=1, sync_seconds=1
    )
    runtime = VirtualRuntime(machines, workload, {task.name: task.timeout}, Disk())
    TrainingLoop(settings, [TaskData(name=task.name, train=[{}])], runtime, steps, steps, ResumeState()).run()
    trained, wasted = list(map(length, steps.trained)), sum(metrics["tokens_wasted"] for metrics in steps.metrics)
    unbiased = [length(f"g{n}.{index}") for n in range(settings.steps * _GROUPS) for index in range(_GROUP_SIZE)]
    return (
        runtime.now() / settings.steps,
        wasted / (wasted + sum(trained)),
        fmean(trained) / fmean(unbiased) - 1,
        fmean(metrics["length_bias"] for metrics in steps.metrics),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    print(f"Simulated: {args.seeds} runs of {args.steps} steps of {_GROUPS} groups of {_GROUP_SIZE} episodes.")
    print("Seconds per step / wasted tokens / true length bias / reported length bias\n")
    print(f"| Workload | Lag | {' | '.join(POLICIES)} |\n{'|---' * (len(POLICIES) + 2)}|")
    for name, case in CASES.items():
        for lag in (1, 2):
            cells = []
            for policy in POLICIES.values():
                runs = [measure(case, seed, steps=args.steps, max_lag=lag, **policy) for seed in range(args.seeds)]
                cells.append("{:.1f} / {:.0%} / {:+.1%} / {:+.1%}".format(*map(fmean, zip(*runs, strict=True))))
            print(f"| {name} | {lag} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
