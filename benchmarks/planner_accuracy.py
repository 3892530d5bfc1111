"""Calibrates the planner on one real run, and sets its step times for five others beside the measured ones.

Usage: planner_accuracy.py FOLDER. Runs that FOLDER already holds are not made again. A step's time is the mean over a
whole run. The runs are short, so the planner simulates as many steps, filling and draining included, on several seeds.
The last column is no prediction. It is the error that is left when the planner is given a run's own speeds and waits.
"""

import argparse
import asyncio
import math
import shutil
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean, stdev
from typing import Any, NamedTuple

import rollwright as rw
from rollwright.planner.measuring import Question, read_question
from rollwright.planner.simulation import ModelledRuntime, simulate
from rollwright.planner.workload import Script, Workload, workload_of
from rollwright.types.episode import EpisodeJob

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS_PER_STEP, TURNS, MAX_TOKENS, SD_OVER_MEAN = 2, 3, 6, 0.5
SIMULATED_RUNS = 100


class Setup(NamedTuple):
    max_lag: int
    group_size: int
    latency: float
    """The mean seconds between two turns, which are log-normal."""
    steps: int

    @property
    def name(self) -> str:
        return f"lag{self.max_lag}-group{self.group_size}-latency{self.latency:g}-steps{self.steps}"


CALIBRATION = Setup(max_lag=1, group_size=4, latency=1.0, steps=7)
OTHERS = (
    Setup(max_lag=0, group_size=4, latency=3.0, steps=4),
    Setup(max_lag=2, group_size=2, latency=4.0, steps=9),
    Setup(max_lag=1, group_size=8, latency=1.0, steps=4),
    Setup(max_lag=0, group_size=2, latency=0.25, steps=8),
    Setup(max_lag=1, group_size=3, latency=8.0, steps=16),  # In 4 steps, luck alone has an sd of a tenth.
)


def run_for_real(setup: Setup, model: str, out: Path, seed: int) -> None:
    latency, sigma, turns = setup.latency, math.sqrt(math.log1p(SD_OVER_MEAN**2)), TURNS

    async def walk(policy: rw.Policy, example: dict[str, Any]) -> float:
        random, messages = Random(policy.info.seed), example["messages"]
        for turn in range(1, turns + 1):
            reply = await policy.chat(messages)
            if turn < turns:
                await asyncio.sleep(latency * random.lognormvariate(-(sigma**2) / 2, sigma))
                messages = [*messages, reply.message, {"role": "user", "content": f"Room {random.randrange(10)}."}]
        return float(policy.info.index % 2)  # No group is flat.

    def maze(example_seed: int) -> dict[str, Any]:
        system = {"role": "system", "content": "Say where you go next."}
        return {"messages": [system, {"role": "user", "content": f"You are in maze {100 + example_seed % 900}."}]}

    rw.train(
        model=model,
        tasks=[rw.Task("maze", walk, data=maze, max_tokens=MAX_TOKENS)],
        out=out,
        steps=setup.steps,
        groups_per_step=GROUPS_PER_STEP,
        group_size=setup.group_size,
        max_lag=setup.max_lag,
        lr=0.0,
        seed=seed,
    )


def ensure_run(setup: Setup, model: str, folder: Path, seed: int) -> None:
    """A run takes its name only once it is whole: one that was resumed would have other timings."""
    out, draft = folder / setup.name, folder / f"{setup.name}.unfinished"
    if not out.exists():
        shutil.rmtree(draft, ignore_errors=True)
        run_for_real(setup, model, draft, seed)
        for weights in ("model", "checkpoints"):
            shutil.rmtree(draft / weights)
        draft.rename(out)


def predict(setup: Setup, calibration: Path) -> list[float]:
    """The step time of each simulated run. It knows of `setup` only what a user would type."""
    latency = f"{{mean = {setup.latency}, sd = {SD_OVER_MEAN * setup.latency}}}"
    overrides = [f"group_size={setup.group_size}", f"tasks.maze.environment_seconds={latency}"]
    question = read_question(None, overrides, calibration)
    return [step_seconds(setup, question, workload_of(question.file.tasks), seed) for seed in range(SIMULATED_RUNS)]


def with_hindsight(setup: Setup, run: Path) -> float:
    question = read_question(None, [], run)
    drawn, timelines = workload_of(question.file.tasks), {e.id: e.timeline for e in rw.open_run(run).episodes()}

    def as_it_was(job: EpisodeJob) -> Script:
        script = drawn(job)
        _, *waits = (end - start for phase, start, end in timelines[job.info.episode_id] if phase == "environment")
        return replace(script, turns=[t._replace(seconds=wait) for t, wait in zip(script.turns, waits, strict=True)])

    return step_seconds(setup, question, as_it_was, seed=0)


def step_seconds(setup: Setup, question: Question, workload: Workload, seed: int) -> float:
    file, runtime = question.file.model_copy(update={"seed": seed}), ModelledRuntime(question.measured, workload)
    return simulate(runtime, file.weights, file, max_lag=setup.max_lag, steps=setup.steps)[-1].ended / setup.steps


def compare(folder: Path) -> None:
    heads = ["`max_lag`", "Group size", "Latency, s", "Steps", "Predicted, s", "Its sd over seeds", "Measured, s"]
    print(f"| {' | '.join(heads)} | Error | With hindsight |\n" + "|--:" * 9 + "|")
    for setup in (CALIBRATION, *OTHERS):
        times = predict(setup, folder / CALIBRATION.name)
        measured = fmean(step["seconds"] for step in rw.open_run(folder / setup.name).metrics())
        error = f"{fmean(times) / measured - 1:+.1%}" + " (calibration)" * (setup is CALIBRATION)
        cells = [f"{value:g}" for value in setup] + [f"{value:.2f}" for value in (fmean(times), stdev(times), measured)]
        print(f"| {' | '.join(cells)} | {error} | {with_hindsight(setup, folder / setup.name) / measured - 1:+.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=0, help="Of the real runs.")
    parser.add_argument("--runs-only", action="store_true", help="Predict nothing.")
    arguments = parser.parse_args()
    for index, setup in enumerate((CALIBRATION, *OTHERS)):
        ensure_run(setup, arguments.model, arguments.folder, 10 * arguments.seed + index)
    if not arguments.runs_only:
        compare(arguments.folder)


if __name__ == "__main__":
    main()
