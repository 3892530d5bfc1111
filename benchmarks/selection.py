"""Counts the episodes that a tiny model needs to reach a target, under each way to select, filter or replay groups.

python benchmarks/selection.py FOLDER

The real training loop and journal drive the real learner, in one process. The task is that of cipher.py,
rewarded for success alone. Each run's result is kept in the folder, and is not computed again.
"""

import argparse
import gc
import tempfile
import time
from collections import deque
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import cipher
from rollwright.config.task import TaskData
from rollwright.model.model import PolicyModel
from rollwright.orchestrator import ports
from rollwright.orchestrator.loop import TrainingLoop
from rollwright.store.journal import JournalWriter
from rollwright.types.episode import Episode, EpisodeJob
from rollwright.types.step import ResumeState
from small_runs import SmallRun, stored

SEEDS = (0, 1, 2)
TARGETS = (0.5, 0.8)
BUDGET = 10_000
# Two, because a method that makes more or larger updates gains most where the rate is too low.
RATES = (4e-3, 8e-3)
EXAMPLES = [cipher.training_example(seed) for seed in range(256)]
SETTINGS = {"steps": 1000, "groups_per_step": 8, "group_size": 8, "max_lag": 0}
METHODS = {
    "uniform": {},
    "vade": {"selection": "vade"},
    "dars": {"selection": "dars"},
    "dapo": {"group_filter": "dapo"},
    "rollout_replay": {"replay": "rollout_replay"},
    # The plain way to learn twice from each episode, as `rollout_replay` does.
    "two_passes": {"passes": 2},
    "rorecomp": {"replay": "rorecomp"},
}


class InProcess(SmallRun):
    """A runtime with no workers. It asks the loop to stop at the last target, or when the budget is spent."""

    def __init__(self, policy_model: PolicyModel, **settings: Any) -> None:
        super().__init__(policy_model, **settings)
        self.curve: list[tuple[int, float]] = []
        """After each step: all episodes played so far, and held-out success."""
        self._jobs: list[EpisodeJob] = []
        self._events: deque[ports.Event] = deque([ports.LearnerStarted(0)])

    def start_rollouts(self, jobs):
        self._jobs += jobs

    def score_group(self, episodes):
        self._events.append(ports.GroupScored(episodes))

    def learn(self, groups):
        for train_episodes in groups:
            self._learner.add(train_episodes)

    def finish_step(self, batch):
        result = self._learner.finish_step(batch.lr)
        self._sampler.version = batch.step
        self.curve.append((self.episodes_played, self.success()))
        done = self.curve[-1][1] >= TARGETS[-1] or self.episodes_played >= BUDGET
        self._events += [result, ports.Stop() if done else ports.Serving(batch.step)]

    def checkpoint(self, position):
        self._events.append(ports.Saved(position.step))

    def next_event(self, timeout):
        if not self._events:
            self._play_all()
        return self._events.popleft()

    def now(self):
        return 0.0

    def _play_all(self) -> None:
        jobs, self._jobs = self._jobs, []
        episodes = [
            Episode(id=job.info.episode_id, task=job.task, example=job.example, group=job.group) for job in jobs
        ]
        for _ in range(2):
            self._take_turn(episodes)
        for episode in episodes:
            solved = all(turn.token_ids == cipher.solution(episode.example, n) for n, turn in enumerate(episode.turns))
            episode.reward = float(solved)
            episode.rewards = dict.fromkeys(cipher.REWARD_WEIGHTS, 0.0) | {"success": episode.reward}
        self.episodes_played += len(episodes)
        self._events += map(ports.EpisodeScored, episodes)


class Silent:
    def step(self, _: object) -> None:
        pass

    evaluation = observation = note = status = step


def train(policy_model: PolicyModel, **settings: Any) -> dict[str, Any]:
    run, started = InProcess(policy_model, **SETTINGS | settings), time.process_time()
    with tempfile.TemporaryDirectory() as folder, closing(JournalWriter(Path(folder))) as journal:
        data = [TaskData(name=cipher.NAME, train=EXAMPLES)]
        TrainingLoop(run.settings, data, run, journal, Silent(), ResumeState(), run.algorithm).run()
    return {"curve": run.curve, "seconds": time.process_time() - started}


def reached(curves: list[list[tuple[int, float]]], target: float) -> list[str]:
    """The mean episodes with those of each seed, and the mean number of steps."""
    firsts = [next(((n, step) for step, (n, p) in enumerate(curve, 1) if p >= target), None) for curve in curves]
    each = ", ".join(str(first[0]) if first else "never" for first in firsts)
    if not all(firsts):
        return [each, ""]
    return [f"{fmean(first[0] for first in firsts):.0f} ({each})", f"{fmean(first[1] for first in firsts):.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.set_num_threads(1)
    gc.freeze()  # Or each full collection walks all of torch and transformers.
    policy_model, seconds = cipher.pretrained(folder), 0.0
    start = SmallRun(policy_model)
    chances = sorted(start.success([example]) for example in EXAMPLES)
    spread = ", ".join(f"{chances[round(share * (len(chances) - 1))]:.1%}" for share in (0, 0.25, 0.5, 0.75, 1))
    print(f"Held-out success starts at {start.success():.1%}. The quartiles of the training examples are {spread}.\n")
    print(f"| Learning rate | Method |{''.join(f' Episodes to {target:.0%} | Steps |' for target in TARGETS)}")
    print(f"|---|---|{'--:|' * 2 * len(TARGETS)}")
    for lr, (name, settings) in product(RATES, METHODS.items()):
        one = partial(train, policy_model, lr=lr, **settings)
        runs = [stored(folder, f"selection-{name}-lr{lr:g}-seed{seed}", partial(one, seed=seed)) for seed in SEEDS]
        cells = [cell for target in TARGETS for cell in reached([run["curve"] for run in runs], target)]
        print(f"| {lr:g} | {name} | {' | '.join(cells)} |", flush=True)
        seconds += sum(run["seconds"] for run in runs)
    print(f"\nA run is given up after {BUDGET} episodes. All took {seconds / 60:.1f} CPU-minutes.")


if __name__ == "__main__":
    main()
