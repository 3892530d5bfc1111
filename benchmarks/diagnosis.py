"""How often the diagnosis is wrong.

python benchmarks/diagnosis.py alarms [RUNS]    The share of simulated runs, healthy and faulty, that get a warning.
python benchmarks/diagnosis.py time-left RUN    The error of the time left, in a finished run that was never resumed.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from rollwright.monitor.diagnosis import Diagnosis
from rollwright.store.entries import Kind, read_entries
from rollwright.store.manifest import read_manifest

SETTINGS = {"tasks": [{"name": "t"}]}


def warns(diagnosis: Diagnosis, kind: str) -> bool:
    return any(finding.kind == kind for finding in diagnosis.findings())


def held_out_run(rng: np.random.Generator, *, change: float, examples: int = 0, evaluations: int = 0) -> bool:
    """Examples differ in difficulty, and the model's skill moves by `change` in log-odds from first to last.

    An `examples` or `evaluations` of 0 is drawn at random, as are the samples and the first skill.
    """
    examples = examples or int(rng.choice([3, 10, 30, 100, 1000]))
    evaluations = evaluations or int(rng.choice([2, 5, 20, 50]))
    samples = rng.choice([1, 4])
    ease = rng.normal(rng.uniform(-2, 2) if change >= 0 else 0.8, rng.choice([0, 2]), examples)
    diagnosis = Diagnosis(SETTINGS)
    for step, skill in enumerate(np.linspace(0, change, evaluations)):
        means = rng.binomial(samples, 1 / (1 + np.exp(-ease - skill))) / samples
        error = means.std(ddof=1) / examples**0.5
        metrics = {"step": step, "reward/t": means.mean(), "reward_stderr/t": error, "examples/t": examples}
        diagnosis.read(Kind.EVALUATION, {"metrics": metrics})
    return warns(diagnosis, "held_out_fall")


def yes_no_run(rng: np.random.Generator, *, yes: float, accuracy: tuple[float, float] | None, steps: int = 60) -> bool:
    """A share `yes` of the examples has that answer. With no `accuracy`, the model says yes 99% of the time.

    Otherwise its accuracy rises between the two values, and it is nearly sure of each answer, right or wrong.
    """
    groups, size = int(rng.choice([4, 16])), 8
    diagnosis = Diagnosis(SETTINGS)
    for step, skill in enumerate(np.linspace(*accuracy or (0, 0), steps), start=1):
        is_yes = rng.random(groups) < yes
        right = rng.beta(0.3 * skill, 0.3 * (1 - skill), groups) if accuracy else np.where(is_yes, 0.99, 0.01)
        said_yes = rng.binomial(size, np.where(is_yes, right, 1 - right))
        summary = {"groups": groups}
        for key, counts, is_right in ((1, said_yes, is_yes), (0, size - said_yes, ~is_yes)):
            if 2 * counts.sum() > groups * size:
                rows = [
                    (step * groups + place, count, float(hit) if count else None, [float(not hit)] * (size - count))
                    for place, (count, hit) in enumerate(zip(counts.tolist(), is_right.tolist(), strict=True))
                ]
                summary["answer"] = {"text": str(key), "key": key, "groups": rows}
        entry = {"type": "Observation", "split": "train", "step": step, "seconds": 1, "tasks": {"t": summary}}
        diagnosis.read(Kind.OBSERVATION, entry)
        metrics = {"step": step, "groups/t": groups, "reward_min/t": 0, "reward_max/t": 1}
        diagnosis.read(Kind.STEP, {"metrics": metrics})
    return warns(diagnosis, "same_answer")


Scenario = Callable[[np.random.Generator], bool]
HEALTHY: dict[str, Scenario] = {
    "held-out skill stays level": partial(held_out_run, change=0),
    "held-out skill rises": partial(held_out_run, change=1),
    "50% yes, accuracy 55 to 95%": partial(yes_no_run, yes=0.5, accuracy=(0.55, 0.95)),
    "76% yes, accuracy 55 to 95%": partial(yes_no_run, yes=0.76, accuracy=(0.55, 0.95)),
    "95% yes, accuracy 80 to 98%": partial(yes_no_run, yes=0.95, accuracy=(0.8, 0.98)),
}
FAULTY: dict[str, Scenario] = {
    "log-odds fall by 1, 30 examples": partial(held_out_run, change=-1, examples=30, evaluations=10),
    "log-odds fall by 1, 300 examples": partial(held_out_run, change=-1, examples=300, evaluations=10),
    "log-odds fall by 3, 30 examples": partial(held_out_run, change=-3, examples=30, evaluations=10),
    "76% yes, always yes for 20 steps": partial(yes_no_run, yes=0.76, accuracy=None, steps=20),
    "90% yes, always yes for 60 steps": partial(yes_no_run, yes=0.9, accuracy=None),
}


def alarms(scenario: Scenario, runs: int) -> int:
    return sum(scenario(np.random.default_rng(seed)) for seed in range(runs))


def time_left_errors(folder: Path) -> list[tuple[int, float, float]]:
    """After each step: its number, the estimate, and the time that it then took until the last step or evaluation."""
    manifest = read_manifest(folder)
    assert manifest, f"{folder} is not a run."
    diagnosis, estimates, end = Diagnosis(manifest["settings"]), [], 0.0
    for kind, entry in read_entries(folder / "journal", *Diagnosis.kinds):
        diagnosis.read(kind, entry)
        if kind in (Kind.STEP, Kind.EVALUATION):
            end = entry["at"]
        if kind is Kind.STEP:
            estimates.append((entry["metrics"]["step"], diagnosis.seconds_left(), end))
    return [(step, left, end - at) for step, left, at in estimates if left]


if __name__ == "__main__":
    if sys.argv[1:2] == ["alarms"]:
        count = int(sys.argv[2]) if sys.argv[2:] else 1000
        for label, scenarios in (("healthy", HEALTHY), ("faulty", FAULTY)):
            for name, each in scenarios.items():
                print(f"{label:8} {name:36} {alarms(each, count)} of {count}", flush=True)
    elif sys.argv[1:2] == ["time-left"] and sys.argv[2:]:
        rows = time_left_errors(Path(sys.argv[2]))
        for number, estimate, actual in rows:
            print(f"step {number:4}  estimate {estimate:7.1f} s  actual {actual:7.1f} s  {estimate / actual - 1:+.0%}")
        errors = [abs(estimate / actual - 1) for _, estimate, actual in rows]
        print(f"median error {median(errors):.0%}, greatest {max(errors):.0%}")
    else:
        sys.exit(__doc__)
