"""Tells the user how a run is going: a live bar in a terminal, plain lines elsewhere and in the log."""

import contextlib
import sys
import time
from pathlib import Path
from types import TracebackType
from typing import Self

from rich import progress as bars
from rich.console import Console
from rich.table import Column
from rich.text import Text

from rollwright.monitor.long_wait import describe_wait
from rollwright.types.episode import Metrics
from rollwright.types.observation import Observation
from rollwright.utils.redaction import hide_in_error, without_secrets

# Each is a key, its label and its format. The journal has every metric; a line has those worth watching.
_STEP_COLUMNS = (
    ("loss", "loss", ".4f"),
    ("grad_norm", "grad", ".3g"),
    ("entropy", "entropy", ".3f"),
    ("lr", "lr", ".2g"),
    ("lag_max", "lag", ".0f"),
    ("logprob_gap", "gap", ".1e"),
    ("tokens", "tokens", ".0f"),
    ("tokens_computed", "computed", ".0f"),
    ("seconds", "seconds", ".1f"),
)
# Each is a key and its label. A line shows these counts only when they are not 0.
_TROUBLES = (
    ("failed", "failed"),
    ("retries", "retries"),
    ("restarts", "restarts"),
    ("cancelled", "cancelled"),
    ("tokens_wasted", "wasted tokens"),
    ("truncated", "truncated"),
    ("tool_errors", "tool errors"),
    ("flat_groups", "flat groups"),
)


class Progress:
    def __init__(self, log_path: Path | None, total_steps: int) -> None:
        self._log_path = log_path
        self._total_steps = total_steps
        self._bar: bars.Progress | None = None

    def __enter__(self) -> Self:
        if sys.stderr is not None and sys.stderr.isatty():
            self._bar = _make_bar()
            self._task = self._bar.add_task("", total=self._total_steps or None)
            self._bar.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._bar is not None:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None
        hide_in_error(error)
        # The caller shows the error, but the log should also say why the run ended.
        if error is not None:
            self._log(f"Stopped by {type(error).__name__}" + (f": {without_secrets(str(error))}" if str(error) else ""))

    def step(self, metrics: Metrics, seconds_left: float | None = None) -> None:
        columns = [
            f"{label} {metrics[key]:{spec}}" for key, label, spec in _STEP_COLUMNS if metrics.get(key) is not None
        ]
        if seconds_left is not None and metrics["step"] < self._total_steps:
            columns.append(f"left {_duration(seconds_left)}")
        if self._bar is not None:
            self._bar.update(self._task, completed=metrics["step"])
        self._say(_line(f"step {metrics['step']}/{self._total_steps}", metrics, columns))

    def evaluation(self, metrics: Metrics) -> None:
        if not self._total_steps:  # With no training, the caller prints the scores in full.
            return
        columns = [f"episodes {metrics['episodes']}"] if "episodes" in metrics else []
        self._say(_line(f"eval at step {metrics['step']}", metrics, columns), style="bold")

    def expect(self, seconds_left: float | None) -> None:
        """The bar counts down from here."""
        if self._bar is not None and seconds_left is not None:
            self._bar.update(self._task, ends_at=time.monotonic() + seconds_left)

    def observation(self, observation: Observation) -> None:
        if observation.waiting_for:
            self.inform(describe_wait(observation))

    def note(self, text: str) -> None:
        self._say(text, style="yellow")

    def inform(self, text: str) -> None:
        self._say(text, style="cyan")

    def status(self, text: str) -> None:
        if self._bar is not None:
            self._bar.update(self._task, description=" ".join(printable(text).split()))

    def _say(self, text: str, style: str = "") -> None:
        text = without_secrets(text)
        self._log(text)
        # A closed pipe or a lost terminal is no reason to end a run.
        with contextlib.suppress(OSError):
            if self._bar is not None:
                self._bar.console.print(Text(printable(text), style=style), soft_wrap=True)
            elif sys.stderr is not None:
                print(printable(text), file=sys.stderr, flush=True)

    def _log(self, text: str) -> None:
        if self._log_path is None:
            return
        stamp = time.strftime("%Y-%m-%d %H:%M:%S")
        # If the disk is full, the journal's next write stops the run and says so.
        with contextlib.suppress(OSError), self._log_path.open("a", encoding="utf-8") as log:
            log.writelines(f"{stamp} {line}\n" for line in printable(text).split("\n"))


class _TimeLeftColumn(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        if "ends_at" not in task.fields:
            return Text()
        return Text(f"{_duration(task.fields['ends_at'] - time.monotonic())} left", style="progress.remaining")


def _duration(seconds: float) -> str:
    """No more digits than an estimate deserves: "40s", "3m20s", "25m" or "2h05m"."""
    seconds = max(round(seconds), 0)
    if seconds < 60:
        return f"{seconds}s"
    if seconds < 600:
        return f"{seconds // 60}m{seconds % 60:02}s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m"


def _make_bar() -> bars.Progress:
    return bars.Progress(
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        _TimeLeftColumn(),
        bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
        console=Console(stderr=True, force_jupyter=False),
        refresh_per_second=2,
        transient=True,
        expand=True,
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    )


def _line(title: str, metrics: Metrics, columns: list[str]) -> str:
    reward = metrics.get("reward")
    troubles = [f"{label} {metrics[key]}" for key, label in _TROUBLES if metrics.get(key)]
    if metrics.get("cut_off"):
        troubles.append(f"cut by max_tokens {metrics['cut_off']:.0%}")
    if (metrics.get("branches") or 0) > 1:
        troubles.append(f"branches {metrics['branches']:.2f}")
    head = [title, "reward none" if reward is None else f"reward {reward:.3f}"]
    return "  ".join([*head, *_reward_details(metrics), *columns, *troubles])


def _reward_details(metrics: Metrics) -> list[str]:
    """The rewards of tasks and of their parts, leaving out those that would only repeat a total."""
    rewards = {key: value for key, value in metrics.items() if key.startswith("reward/") and value is not None}
    totals = [key.rpartition("/")[0] for key in rewards]
    details = [
        f"{key.removeprefix('reward/')} {value:.3f}"
        for (key, value), total in zip(rewards.items(), totals, strict=True)
        if totals.count(total) > 1 or value != metrics.get(total)
    ]
    return [f"({', '.join(details)})"] if details else []


def printable(text: str) -> str:
    """Text from a model or from data may hold terminal escapes and lone surrogates."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
