"""Times TRL's GRPOTrainer and Rollwright on the same work, on the CPU, in turns.

Leave the machine idle meanwhile: one other busy process can double the time of a step.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import report
import workloads
from measure import measure
from timing import TRL_COMPILE, Job

WORKLOADS = ("maths", "agent", "agent-scattered", "tool-agent", "vision")
HYBRID_WORKLOADS = ("hybrid", "hybrid-scattered")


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


def time_trainer(trainer: Trainer, workload: str, arguments: argparse.Namespace, cache: Path) -> report.Result:
    # With a lag, long and short steps take turns, so only whole cycles give a fair mean.
    cycle, timed_steps = trainer.max_lag + 1, arguments.steps or workloads.load(workload).timed_steps
    end = arguments.warm_up + max(1, timed_steps // cycle) * cycle
    job = Job(
        workload,
        steps=end + trainer.closing_steps,
        gsm8k=str(arguments.gsm8k) if arguments.gsm8k else None,
        max_lag=trainer.max_lag,
        model=arguments.model,
        compile=arguments.compile,
        trl_compile=arguments.trl_compile,
        trl_micro_batch=arguments.trl_micro_batch,
    )
    run = measure(trainer.script, job, cache)
    result = report.Result(run.steps[arguments.warm_up : end], run.peak_bytes, run.first_step_seconds)
    sampling = [step.sampling_seconds for step in result.steps if step.sampling_seconds is not None]
    print(
        f"{result.seconds:.1f} s a step{f' ({fmean(sampling):.1f} s sampling)' if sampling else ''},",
        f"{run.peak_bytes / 1e9:.2f} GB, first step ended at {run.first_step_seconds:.0f} s. All steps:",
        ", ".join(f"{step.seconds:.1f}" for step in run.steps),
        file=sys.stderr,
    )
    for note in run.notes:
        print(f"  Note: {note}", file=sys.stderr)
    return result


def compare(workload: str, arguments: argparse.Namespace) -> dict[str, list[report.Result]]:
    """The first run compiles from nothing, as a user's first does. Later runs find its results in the cache."""
    trainers = [trainer for trainer in TRAINERS if arguments.lagged or not trainer.max_lag]
    results = {trainer.name: [] for trainer in trainers}
    with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as caches:
        for number in range(1, arguments.runs + 1):
            for index, trainer in enumerate(trainers):
                print(f"{workload}, run {number}, {trainer.name}:", end=" ", file=sys.stderr, flush=True)
                results[trainer.name].append(time_trainer(trainer, workload, arguments, Path(caches, str(index))))
    return results


def find_floors(comparisons: report.Comparisons, models: dict[str, str]) -> dict[str, float]:
    """Prints them too. They are seconds a step, for the models whose FLOPs can be counted."""
    # Only now: libraries that this process shared with the trainers would lower their proportional memory.
    from transformers import AutoConfig

    from floor import Flops, matrix_rate

    rate, floors = matrix_rate(), {}
    print(f"Large matrix products run at {rate / 1e9:.0f} GFLOP/s.\n")
    print("| Workload | Distinct tokens | Floor, seconds a step |\n|---|--:|--:|")
    for workload, trainers in comparisons.items():
        if workload not in HYBRID_WORKLOADS:
            flops = Flops.of(AutoConfig.from_pretrained(models[workload]))
            works = [step.distinct for run in trainers[TRAINERS[1].name] for step in run.steps]
            floors[workload] = fmean(flops.step(**work) for work in works) / rate
            print(f"| {workload} | {fmean(work['tokens'] for work in works):,.0f} | {floors[workload]:.1f} |")
    print()
    return floors


def print_method(arguments: argparse.Namespace, models: dict[str, str]) -> None:
    names = " and ".join(dict.fromkeys(models.values()))
    print(
        f"- {names} in fp32. Each cell has the median and the range of the runs, of which there are {arguments.runs}."
    )
    print(f"- A run's seconds and tokens are means over its timed steps. Warm-up steps: {arguments.warm_up}.")
    trl_parts = " and ".join(arguments.trl_compile) or "nothing"
    print(f"- Rollwright has compile={arguments.compile}. TRL compiles {trl_parts}.")
    print("- The first step's end is counted from the start of the process. Run 1 starts with inductor's cache empty.")
    if "tool-agent" in models and not arguments.trl_compile:
        print("- On tool-agent TRL's first step, which is not timed, has only one of the turns.")
    print("- Memory is the proportional set size of the whole process tree, compilers included, over the whole run.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS + HYBRID_WORKLOADS, nargs="+", default=WORKLOADS)
    parser.add_argument("--lagged", action="store_true", help="also time Rollwright at max_lag=1")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="runs of each trainer (default: 3)")
    parser.add_argument("--steps", type=int, metavar="N", help="timed steps of a run (default: 3, or 1 on tool-agent)")
    parser.add_argument(
        "--warm-up", type=int, metavar="N", help="steps before those (default: 1, or 2 if TRL compiles)"
    )
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="give Rollwright compile=False")
    parts = "; ".join(f"{name}: {meaning}" for name, meaning in TRL_COMPILE.items())
    parser.add_argument("--trl-compile", choices=TRL_COMPILE, nargs="+", default=[], help=f"what TRL compiles. {parts}")
    parser.add_argument("--trl-micro-batch", type=int, metavar="N", help="TRL's rows a pass (default: the best known)")
    parser.add_argument("--model", help="in place of each workload's; tool-agent needs SmolLM2's tokenizer")
    parser.add_argument("--gsm8k", type=Path, metavar="FILE", help="GSM8K as JSONL (default: built-in word problems)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every timed step here")
    arguments = parser.parse_args()
    if sys.platform != "linux":
        parser.error("this needs Linux, which alone reports proportional set sizes")
    if arguments.warm_up is None:
        arguments.warm_up = 2 if arguments.trl_compile else 1
    for name in ("runs", "steps", "warm_up", "trl_micro_batch"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    for name in arguments.workload:
        if (rows := workloads.load(name).rows_per_step) % (arguments.trl_micro_batch or 1):
            parser.error(f"--trl-micro-batch must divide the {rows} rows of a step of {name}")
    if {"layers", "model"} <= set(arguments.trl_compile):
        parser.error("--trl-compile takes layers or model, not both")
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
    machine = report.machine()
    comparisons = {workload: compare(workload, arguments) for workload in arguments.workload}
    models = {workload: arguments.model or workloads.load(workload).model for workload in comparisons}
    objections, floors = report.objections(comparisons), find_floors(comparisons, models)
    print(report.table(comparisons, floors), end="\n\n")
    print_method(arguments, models)
    print(f"- {machine['hardware']}.\n- {machine['versions']}.")
    if arguments.json:
        record = {**machine, "models": models, "floors": floors, "results": comparisons, "objections": objections}
        arguments.json.write_text(json.dumps(record, indent=2, default=asdict) + "\n")
    if objections:
        raise SystemExit("\n- ".join(["This comparison is not valid:", *objections]))


if __name__ == "__main__":
    main()
