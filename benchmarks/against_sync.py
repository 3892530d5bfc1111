"""Times Rollwright against Sync, Sync+ and One-off, with a real model and the slow environments of slow_corridor.py.

All cells share one set of workers, and the learning rate is 0. A cell's timed steps begin at the same example, after
its pipeline has filled, and it is cut off at the last of them with its pipeline still full. So it leaves about as much
work unfinished as it found begun.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

import baselines
from rollwright.config.settings import Settings, parse_settings
from rollwright.config.task import Task, TaskData
from rollwright.data import load_task_data
from rollwright.driver.runtime import WorkerRuntime
from rollwright.driver.startup import start_up
from rollwright.orchestrator import ports
from rollwright.orchestrator.learner_sync import LrSchedule
from rollwright.planner.simulation import Steps
from rollwright.rollout.task_code import load_code
from rollwright.store.folder import RunFolder
from rollwright.store.identity import identify
from rollwright.store.storage import Storage
from rollwright.types.episode import EpisodeJob
from rollwright.types.step import Batch, Position, StepResult
from slow_corridor import GROUP_SIZE, HEAVY_TAIL, MEAN_SECONDS
from workloads import MODEL

# Ten steps are two rounds of a pipeline at lag 4. Narrow spreads vary little from step to step.
_TIMED_STEPS = {"sd-100": 10, HEAVY_TAIL: 10, "sd-50": 4, "sd-10": 4}
_FIRST_TIMED_EXAMPLE = 10
_TIDY_SECONDS = 300.0


@dataclass(frozen=True)
class Cell:
    latency: str
    system: str
    max_lag: int = 1
    spares: int = 0

    @property
    def label(self) -> str:
        return self.system + f", lag {self.max_lag}" * (self.system == "Rollwright") + ", 1 spare" * self.spares

    def path(self, folder: Path) -> Path:
        return folder / f"{self.latency}_{self.label.replace(', ', '_').replace(' ', '-')}.json"


def cells(latency: str) -> list[Cell]:
    ours = [(lag, spares) for spares in (0, 1) for lag in (1, 2, 4)] if _TIMED_STEPS[latency] == 10 else [(1, 0)]
    theirs = [Cell(latency, system) for system in ("Sync", "Sync+", "One-off")]
    return theirs + [Cell(latency, "Rollwright", *options) for options in ours]


class Reused:
    """A runtime that one loop after another can drive, each as if it had resumed a run."""

    def __init__(self, runtime: WorkerRuntime) -> None:
        self.version = 0
        self._runtime, self._playing, self._announce = runtime, set[str](), False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runtime, name)

    def start_rollouts(self, jobs: list[EpisodeJob]) -> None:
        self._playing.update(job.info.episode_id for job in jobs)
        self._runtime.start_rollouts(jobs)

    def next_event(self, timeout: float) -> ports.Event | None:
        if self._announce:
            self._announce = False
            return ports.LearnerStarted(self.version)
        match event := self._runtime.next_event(timeout):
            case ports.EpisodeScored(episode):
                self._playing.discard(episode.id)
            case StepResult(metrics):
                self.version = metrics["step"]
            case ports.Restarted(cause):
                raise SystemExit(f"{cause} That spoils the timing. The same command goes on from this cell.")
        return event

    def tidy(self) -> None:
        """After a step: stops all episodes, and has the sampler drop its cache at a step with no groups."""
        self._runtime.cancel(list(self._playing))
        self._playing.clear()
        step, deadline = self.version + 1, time.monotonic() + _TIDY_SECONDS
        self._runtime.finish_step(Batch(step=step, lr=0.0, groups=[], numbers=[]))
        while self.next_event(0.3) is not None or self.version < step:
            if time.monotonic() > deadline:
                raise SystemExit("The workers did not come to rest between two cells.")
        self._announce = True


@contextmanager
def workers(model: str) -> Iterator[tuple[Settings, Reused]]:
    task = Task("corridor", f"{Path(__file__).resolve().with_name('slow_corridor.py')}:walk", data=[{"latency": ""}])
    with ExitStack() as stack:
        out = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollwright-benchmark-"))) / "run"
        sizes = {"steps": baselines.ENDLESS, "groups_per_step": 1, "group_size": GROUP_SIZE}
        pools = {"agents": {"kind": "agent", "replicas": 1}}  # The lockstep is kept in one process.
        settings = parse_settings({"model": model, "tasks": [task], "out": out, "lr": 0.0, "pools": pools, **sizes})
        code, data = [load_code(settings.tasks[0])], [load_task_data(settings.tasks[0])]
        folder = RunFolder(settings.out)
        stack.callback(folder.close)
        history = folder.resume(identify(settings, data), baselines.ENDLESS)
        storage = Storage(folder, history, LrSchedule.of(settings, baselines.ENDLESS), 1, print)
        runtime = stack.enter_context(WorkerRuntime(settings, code, storage))
        start_up(runtime, settings, code, data)
        yield settings, Reused(runtime)


def device_clock() -> Callable[[], float]:
    """The CPU time of the model worker's main thread, which takes part in all arithmetic and else sleeps."""
    worker = max(psutil.Process().children(recursive=True), key=lambda child: child.memory_info().rss)
    return lambda: next(thread.user_time + thread.system_time for thread in worker.threads() if thread.id == worker.pid)


def measure(cell: Cell, settings: Settings, runtime: Reused, timed: int, mean_seconds: float) -> dict[str, Any]:
    example = {"latency": cell.latency, "lockstep": cell.system == "Sync", "mean_seconds": mean_seconds}
    settings = settings.model_copy(update={"max_lag": cell.max_lag, "spare_episodes": cell.spares})
    warm_up, clock = baselines.warm_up_steps(cell.system, cell.max_lag), device_clock()
    busy = [clock()]
    steps = Steps(warm_up + timed, lambda: busy.append(clock()))
    start = Position(step=runtime.version, reached=_FIRST_TIMED_EXAMPLE - baselines.lead(cell.system, cell.max_lag))
    baselines.run(cell.system, settings, [TaskData(name="corridor", train=[example])], runtime, steps, start)
    runtime.tidy()
    window = steps.metrics[warm_up:]
    seconds, wasted, trained = (sum(s[key] for s in window) for key in ("seconds", "tokens_wasted", "tokens_trained"))
    if any(step["flat_groups"] for step in window):
        raise SystemExit(f"The learner skipped a group of {cell}, so its time would be too low.")
    return asdict(cell) | {
        "seconds": seconds / timed,
        "seconds_from_cold": fmean(step["seconds"] for step in steps.metrics),
        "wasted": wasted / (wasted + trained),
        "lag_max": max(step["lag_max"] for step in window),
        "device_busy": (busy[-1] - busy[warm_up]) / seconds,
        "load": os.getloadavg()[0],
        "warm_up": warm_up,
        "steps": steps.metrics,
    }


def report(folder: Path) -> None:
    heads = "Seconds a step | From cold | Over Sync | Over Sync+ | Over One-off | Wasted | Device busy"
    print(f"\n| Latency | System | {heads} |")
    print("|---|---" + "|--:" * 7 + "|")
    for latency in _TIMED_STEPS:
        results = {cell.label: json.loads(cell.path(folder).read_text()) for cell in cells(latency)}
        for label, r in results.items():
            gains = " | ".join(f"{results[s]['seconds'] / r['seconds']:.2f}x" for s in ("Sync", "Sync+", "One-off"))
            shares = f"{r['wasted']:.1%} | {r['device_busy']:.0%}"
            print(f"| {latency} | {label} | {r['seconds']:.2f} | {r['seconds_from_cold']:.2f} | {gains} | {shares} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for each cell's result; cells that are there are skipped")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--mean-seconds", type=float, default=MEAN_SECONDS, help="for trying the command out")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if missing := [cell for latency in _TIMED_STEPS for cell in cells(latency) if not cell.path(args.folder).exists()]:
        with workers(args.model) as (settings, runtime):
            measure(Cell("sd-10", "Sync"), settings, runtime, 2, 0.0)  # The first update allocates the optimizer.
            for cell in missing:
                result = measure(cell, settings, runtime, _TIMED_STEPS[cell.latency], args.mean_seconds)
                cell.path(args.folder).write_text(json.dumps(result))
                print(f"{cell.latency}, {cell.label}: {result['seconds']:.2f} s a step", flush=True)
    report(args.folder)


if __name__ == "__main__":
    main()
