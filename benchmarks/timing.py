"""What a trainer's process is asked to do, and what it hands back."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from sys import argv

import workloads
from workloads import Workload

TRL_COMPILE = {
    "layers": "each decoder layer when training, for any length",
    "model": "the whole model when training, by `torch_compile=True`",
    "generate": "the decoding pass, with a static cache",
}


@dataclass(frozen=True)
class Job:
    workload: str
    steps: int
    """All steps, the untimed ones included."""
    gsm8k: str | None = None
    max_lag: int = 0
    model: str | None = None
    """In place of the workload's."""
    compile: bool = False
    """Rollwright's setting."""
    trl_compile: Sequence[str] = ()
    """The parts of TRL that are compiled: keys of `TRL_COMPILE`."""
    trl_micro_batch: int | None = None
    """In place of the best that is known."""

    def load_workload(self) -> Workload:
        workload = workloads.load(self.workload, Path(self.gsm8k) if self.gsm8k else None)
        return replace(workload, model=self.model or workload.model)


@dataclass(frozen=True)
class Step:
    seconds: float
    ended_at: float
    """By `time.time`."""
    flat_tokens: int
    sampled_tokens: int
    any_flat_group: bool
    distinct: dict[str, int] | None = None
    """The work that the step's episodes need if nothing is computed twice, as `Flops.step` takes it."""
    sampling_seconds: float | None = None
    """Known for TRL only, as is `compiled_graphs`."""
    compiled_graphs: int = 0
    rows: int | None = None
    """The sequences that were trained, counting none that another one extends."""


def serve(train: Callable[[Job, Workload, Path], list[Step]]) -> None:
    """Runs the job in the folder that the command line names, and leaves its steps there."""
    folder = Path(argv[1])
    job = Job(**json.loads((folder / "job.json").read_text()))
    steps = train(job, job.load_workload().prepared(folder / "model"), folder / "run")
    (folder / "steps.json").write_text(json.dumps([asdict(step) for step in steps]))
