"""Times TRL's GRPOTrainer and Rollwright on the same work, on the CPU, one after the other.

Leave the machine idle meanwhile: one other busy process can double the time of a step.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import report
import workloads
from measure import measure
from timing import Job

WORKLOADS = ("maths", "agent", "agent-scattered", "vision")
HYBRID_WORKLOADS = ("hybrid", "hybrid-scattered")
WARM_UP_STEPS = 1


@dataclass(frozen=True)
class Trainer:
    name: str
    script: str
    max_lag: int = 0
    closing_steps: int = 0
    """Run but not timed."""


TRAINERS = (
    Trainer("TRL GRPOTrainer", "time_trl.py"),
    Trainer("Rollwright, max_lag=0", "time_rollwright.py"),
    # Sampling runs ahead here, so the last steps have nothing left to sample and would look too fast.
    Trainer("Rollwright, max_lag=1", "time_rollwright.py", max_lag=1, closing_steps=2),
)


def time_trainer(trainer: Trainer, workload: str, timed_steps: int, gsm8k: Path | None) -> report.Result:
    # With a lag, long and short steps take turns, so only whole cycles give a fair mean.
    cycle = trainer.max_lag + 1
    end = WARM_UP_STEPS + max(1, timed_steps // cycle) * cycle
    job = Job(workload, end + trainer.closing_steps, str(gsm8k) if gsm8k else None, trainer.max_lag)
    print(f"{workload}: {trainer.name}, {job.steps} steps ...", end=" ", file=sys.stderr, flush=True)
    steps, peak_bytes = measure(trainer.script, job)
    print(*(f"{step.seconds:.1f} s" for step in steps), sep=", ", file=sys.stderr)
    if len(steps) != job.steps:
        raise SystemExit(f"{trainer.name} reported {len(steps)} steps instead of {job.steps}.")
    return report.Result(trainer.name, steps[WARM_UP_STEPS:end], peak_bytes)


def print_floors(comparisons: report.Comparisons, models: dict[str, str]) -> None:
    # Only now: libraries that this process shared with the trainers would lower their proportional memory.
    from transformers import AutoConfig

    from floor import Flops, matrix_rate

    rate = matrix_rate()
    print(f"Large matrix products run at {rate / 1e9:.0f} GFLOP/s.\n")
    print("| Workload | Distinct tokens | Floor, seconds per step | TRL over the floor |\n|---|--:|--:|--:|")
    for workload, (trl, ours, *_) in comparisons.items():
        flops, works = Flops.of(AutoConfig.from_pretrained(models[workload])), [step.distinct for step in ours.steps]
        floor, tokens = fmean(flops.step(**work) for work in works) / rate, fmean(work["tokens"] for work in works)
        print(f"| {workload} | {tokens:,.0f} | {floor:.1f} | {trl.seconds / floor:.1f}x |")
    print()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS + HYBRID_WORKLOADS, nargs="+", default=WORKLOADS)
    parser.add_argument("--lagged", action="store_true", help="also time Rollwright at max_lag=1")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="timed steps (default: 3)")
    parser.add_argument("--gsm8k", type=Path, metavar="FILE", help="GSM8K as JSONL (default: built-in word problems)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every timed step here")
    arguments = parser.parse_args()
    if sys.platform != "linux":
        parser.error("this needs Linux, which alone reports proportional set sizes")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json must name a file in an existing folder, not {arguments.json}")
    try:
        workloads.load("maths", arguments.gsm8k)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f'--gsm8k must name a JSONL file with a "question" on each line ({error})')
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if any(name in HYBRID_WORKLOADS and not Path(workloads.load(name).model).is_dir() for name in arguments.workload):
        subprocess.run([sys.executable, Path(__file__).with_name("hybrid_model.py")], check=True)
    machine, trainers = report.machine(), [trainer for trainer in TRAINERS if arguments.lagged or not trainer.max_lag]
    comparisons = {
        workload: [time_trainer(trainer, workload, arguments.steps, arguments.gsm8k) for trainer in trainers]
        for workload in arguments.workload
    }
    models = {workload: workloads.load(workload).model for workload in comparisons}
    objections = report.objections(comparisons)
    print(report.table(comparisons), end="\n\n")
    if plain := {workload: rows for workload, rows in comparisons.items() if workload not in HYBRID_WORKLOADS}:
        print_floors(plain, models)
    names = " and ".join(dict.fromkeys(models.values()))
    print(f"- {names} in fp32. Seconds and tokens are means per step; timed steps: {arguments.steps}.")
    print("- With a lag, that number is rounded to whole cycles of max_lag + 1 steps.")
    print("- Memory is the proportional set size of the whole process tree, over the whole run.")
    print(f"- {machine['hardware']}.\n- {machine['versions']}.")
    if arguments.json:
        results = {workload: [asdict(result) for result in rows] for workload, rows in comparisons.items()}
        record = {**machine, "models": models, "results": results, "objections": objections}
        arguments.json.write_text(json.dumps(record, indent=2) + "\n")
    if objections:
        raise SystemExit("\n- ".join(["This comparison is not valid:", *objections]))


if __name__ == "__main__":
    main()
