"""Checks that a comparison was fair, and prints it."""

import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median

import psutil

import workloads
from timing import Step

_MIN_TOKEN_SHARE = 0.95


@dataclass(frozen=True)
class Result:
    """One run of one trainer."""

    steps: list[Step]
    """The timed ones only."""
    peak_bytes: int
    first_step_seconds: float

    @property
    def seconds(self) -> float:
        return fmean(step.seconds for step in self.steps)

    @property
    def flat_tokens(self) -> float:
        return fmean(step.flat_tokens for step in self.steps)

    @property
    def sampled_tokens(self) -> float:
        return fmean(step.sampled_tokens for step in self.steps)


Comparisons = dict[str, dict[str, list[Result]]]
"""By workload, then by trainer with TRL first, then by run. Runs with the same index were made one after the other."""


def objections(comparisons: Comparisons) -> list[str]:
    """Reasons why the timings cannot be compared."""
    found = []
    for workload, trainers in comparisons.items():
        trl_runs = next(iter(trainers.values()))
        for trainer, runs in trainers.items():
            for number, (result, trl) in enumerate(zip(runs, trl_runs, strict=True), start=1):
                reasons = _objections(result, trl, workloads.load(workload).rows_per_step, workload == "tool-agent")
                found += [f"{workload}, {trainer}, run {number}: {reason}" for reason in reasons]
    return found


def _objections(result: Result, trl: Result, rows: int, same_work: bool) -> list[str]:
    """Without `same_work`, Rollwright may do more than TRL, which is handed an agent's first turn."""
    found = []
    if any(step.any_flat_group for step in result.steps):
        found.append("a group had equal rewards, so its update could be skipped")
    if any(step.compiled_graphs for step in result.steps):
        found.append("it compiled during a timed step. Raise --warm-up")
    if same_work and any(step.rows != rows for step in result.steps):
        found.append(f"a step did not train {rows} rows, so a turn was left out or extended the one before")
    shares = {"flat": result.flat_tokens / trl.flat_tokens, "sampled": result.sampled_tokens / trl.sampled_tokens}
    for kind, share in shares.items():
        if share < _MIN_TOKEN_SHARE:
            found.append(f"handled only {share:.1%} of TRL's {kind} tokens, and {_MIN_TOKEN_SHARE:.0%} are needed")
        elif same_work and 1 / share < _MIN_TOKEN_SHARE:
            found.append(f"handled {share:.1%} of TRL's {kind} tokens, though both should do the same work")
    return found


def spread(values: Iterable[float], form: str) -> str:
    """The median, and the range if there are several values."""
    ordered = sorted(values)
    middle = form.format(median(ordered))
    return f"{middle} ({form.format(ordered[0])}-{form.format(ordered[-1])})" if len(ordered) > 1 else middle


def table(comparisons: Comparisons, floors: dict[str, float]) -> str:
    """A ratio is taken within each pair of runs, since the machine's speed drifts. `floors` are seconds a step."""
    columns = ["Seconds a step", "Speed-up", "Over the floor", "Peak memory, GB", "Of TRL's", "First step ends, s"]
    columns += ["Flat tokens", "Sampled tokens"]
    lines = [f"| Workload | Trainer | {' | '.join(columns)} |", "|---|---|" + "--:|" * len(columns)]
    for workload, trainers in comparisons.items():
        trl_runs = next(iter(trainers.values()))
        for trainer, runs in trainers.items():
            pairs = list(zip(runs, trl_runs, strict=True)) if runs is not trl_runs else []
            floor = floors.get(workload)
            cells = [
                workload,
                trainer,
                spread((run.seconds for run in runs), "{:.1f}"),
                spread((trl.seconds / run.seconds for run, trl in pairs), "{:.2f}x") if pairs else "",
                spread((run.seconds / floor for run in runs), "{:.1f}x") if floor else "",
                spread((run.peak_bytes / 1e9 for run in runs), "{:.2f}"),
                spread((run.peak_bytes / trl.peak_bytes for run, trl in pairs), "{:.0%}") if pairs else "",
                spread((run.first_step_seconds for run in runs), "{:.0f}"),
                f"{fmean(run.flat_tokens for run in runs):,.0f}",
                f"{fmean(run.sampled_tokens for run in runs):,.0f}",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def machine() -> dict[str, str]:
    cpu = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cores = len(psutil.Process().cpu_affinity())
    memory = psutil.virtual_memory().total / 1e9
    packages = [f"{name} {version(name)}" for name in ("torch", "transformers", "trl", "rollwright")]
    return {
        "hardware": f"{cpu[1] if cpu else platform.machine()}, {cores} cores, {memory:.0f} GB of memory",
        "versions": ", ".join([f"Python {platform.python_version()}", *packages]),
    }
