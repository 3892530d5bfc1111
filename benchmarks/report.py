"""Checks that a comparison was fair, and prints it."""

import platform
import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

import psutil

from timing import Step

_MIN_TOKEN_SHARE = 0.95


@dataclass(frozen=True)
class Result:
    trainer: str
    steps: list[Step]
    """The timed ones only."""
    peak_bytes: int

    @property
    def seconds(self) -> float:
        return fmean(step.seconds for step in self.steps)

    @property
    def flat_tokens(self) -> float:
        return fmean(step.flat_tokens for step in self.steps)

    @property
    def sampled_tokens(self) -> float:
        return fmean(step.sampled_tokens for step in self.steps)


Comparisons = dict[str, list[Result]]
"""By workload. TRL's result comes first."""


def objections(comparisons: Comparisons) -> list[str]:
    """Reasons why the timings cannot be compared."""
    found = []
    for workload, results in comparisons.items():
        trl = results[0]
        for result in results:
            who = f"{workload}, {result.trainer}"
            if any(step.any_flat_group for step in result.steps):
                found.append(f"{who}: a group had equal rewards, so its update could be skipped")
            shares = {
                "flat": result.flat_tokens / trl.flat_tokens,
                "sampled": result.sampled_tokens / trl.sampled_tokens,
            }
            found += [
                f"{who}: handled only {share:.1%} of TRL's {kind} tokens, and {_MIN_TOKEN_SHARE:.0%} are needed"
                for kind, share in shares.items()
                if share < _MIN_TOKEN_SHARE
            ]
    return found


def table(comparisons: Comparisons) -> str:
    lines = [
        "| Workload | Trainer | Seconds per step (range) | Speed-up | Flat tokens | Sampled tokens | Peak memory |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for workload, results in comparisons.items():
        for result in results:
            seconds = [step.seconds for step in result.steps]
            cells = [
                workload,
                result.trainer,
                f"{result.seconds:.1f} ({min(seconds):.1f}-{max(seconds):.1f})",
                f"{results[0].seconds / result.seconds:.2f}x",
                f"{result.flat_tokens:,.0f}",
                f"{result.sampled_tokens:,.0f}",
                f"{result.peak_bytes / 1e9:.2f} GB",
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
