"""Runs one trainer in a fresh process and watches the memory of its whole process tree."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from timing import Job, Step

# Both sides get the same environment: no telemetry; no GPU, since TRL's settings were tuned for a CPU; and the huge
# pages that Rollwright asks for by itself.
ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CUDA_VISIBLE_DEVICES": ""}
_POLL_SECONDS = 0.2
_WATCHER_SHARE = 0.02
"""Of one core. Reading a proportional set size walks the page tables, which costs more as a process grows."""


@dataclass(frozen=True)
class Run:
    steps: list[Step]
    peak_bytes: int
    first_step_seconds: float
    """From the start of the process to the end of its first step: imports, loading and compiling included."""
    notes: list[str]
    """Rollwright's, on fast paths that gave way to plain ones."""


def measure(script: str, job: Job, compile_cache: Path) -> Run:
    """The compilers are the trainer's children, so their memory counts."""
    environment = os.environ | ENVIRONMENT | {"TORCHINDUCTOR_CACHE_DIR": str(compile_cache)}
    with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(asdict(job)))
        command = [sys.executable, str(Path(__file__).with_name(script)), name]
        started_at = time.time()
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            peak = _peak_memory(process)
        finally:
            process.terminate()
            process.wait()
        output = (folder / "log").read_text(errors="replace")
        if status := process.returncode:
            raise SystemExit(f"{output[-4000:]}\n{script} failed with status {status}; its last output is above.")
        steps = [Step(**step) for step in json.loads((folder / "steps.json").read_text())]
    if len(steps) != job.steps:
        raise SystemExit(f"{script} reported {len(steps)} steps instead of {job.steps}.")
    notes = [line for line in output.splitlines() if "slower" in line]
    return Run(steps, peak, steps[0].ended_at - started_at, notes)


def _peak_memory(process: subprocess.Popen[bytes]) -> int:
    root = psutil.Process(process.pid)
    peak = 0
    while process.poll() is None:
        start = time.process_time()
        peak = max(peak, _tree_memory(root))
        time.sleep(max(_POLL_SECONDS, (time.process_time() - start) / _WATCHER_SHARE))
    return peak


def _tree_memory(root: psutil.Process) -> int:
    """Proportional set sizes, so that a page that several workers share counts once."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # It is just exiting.
                total += member.memory_full_info().pss
    return total
