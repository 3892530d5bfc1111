"""Passes what the loop reports to the terminal, the diagnosis and the trackers."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from rollwright.monitor import tracker_worker
from rollwright.monitor.diagnosis import Diagnosis, Finding
from rollwright.monitor.evidence import number
from rollwright.monitor.progress import Progress
from rollwright.store.entries import Kind, read_entries
from rollwright.store.folder import RunFolder
from rollwright.store.journal import JournalWriter
from rollwright.store.manifest import read_manifest
from rollwright.types.episode import Metrics, Split
from rollwright.types.observation import Observation, RunPlan
from rollwright.utils.checks import check_installed
from rollwright.workers.rpc import start_helper

_FINISH_SECONDS = 60.0
# Whoever stops a run with a signal may soon follow it with SIGKILL.
_STOP_SECONDS = 5.0


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        check_installed(name, extra=name)


class Tracker:
    """Sends metrics to TensorBoard or W&B, which runs in a process of its own, where it can fail or hang alone.

    Only `close` waits, and nothing raises.
    """

    def __init__(self, name: str, run: Path, setup: Mapping[str, Any], note: Callable[[str], None]) -> None:
        self._name, self._note = name, note
        self._output = run / name / "tracker.log"
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._output.parent.mkdir(exist_ok=True)
            with self._output.open("ab") as output:
                # In a session of its own, so that it outlives a Ctrl-C for long enough to send the last steps.
                self._process, self._channel = start_helper(
                    f"{tracker_worker.__name__}:serve", stdout=output, stderr=output, start_new_session=True
                )
        except OSError as error:
            note(f"The tracker {name} could not start: {error}. The run goes on without it.")
            return
        self._channel.send((name, self._output.parent, setup))

    def log(self, split: Split, metrics: Metrics) -> None:
        if not self._process:
            return
        if self._process.poll() is not None:
            self._give_up(self._failure())
        else:
            values = {f"{split}/{key}": value for key, value in metrics.items() if number(value) is not None}
            values.pop(f"{split}/step", None)
            self._channel.send((metrics["step"], values))

    def end(self, finished: bool) -> None:
        if self._process:
            self._channel.send(finished)

    def close(self, deadline: float) -> None:
        if not self._process:
            return
        try:
            if self._process.wait(max(0.0, deadline - time.monotonic())):
                self._give_up(self._failure())
        except subprocess.TimeoutExpired:
            self._give_up("did not finish in time")
        finally:
            self._kill()

    def _failure(self) -> str:
        with suppress(OSError, IndexError):
            return f"failed ({self._output.read_text(errors='replace').strip().splitlines()[-1][:300]})"
        return "failed"

    def _give_up(self, what: str) -> None:
        self._kill()
        self._note(f"The tracker {self._name} {what}. The journal has every metric all the same. See {self._output}")

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process and process.poll() is None:
            with suppress(OSError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(_STOP_SECONDS)


@contextmanager
def tracking(
    run: Path, manifest: Mapping[str, Any], next_step: int, note: Callable[[str], None]
) -> Iterator[list[Tracker]]:
    """`next_step` is 0 for a new run. Trackers get the settings from run.json, which has no secrets."""
    setup = {"settings": manifest["settings"], "environment": manifest["environment"], "next_step": next_step}
    trackers = [Tracker(name, run, setup, note) for name in dict.fromkeys(manifest["settings"]["trackers"])]
    finished = False
    try:
        yield trackers
        finished = True
    finally:
        deadline = time.monotonic() + (_FINISH_SECONDS if finished else _STOP_SECONDS)
        for tracker in trackers:
            tracker.end(finished)
        for tracker in trackers:
            tracker.close(deadline)


class RunReporter:
    """It gives the diagnosis the same entries that a resume and the viewer later read from the journal."""

    def __init__(
        self, progress: Progress, diagnosis: Diagnosis, trackers: Sequence[Tracker], journal: JournalWriter
    ) -> None:
        self._progress, self._diagnosis, self._trackers, self._journal = progress, diagnosis, trackers, journal
        self._bottleneck_said = True

    def step(self, metrics: Metrics) -> None:
        findings = self._read(Kind.STEP, {"metrics": metrics})
        self._progress.step(metrics, self._diagnosis.seconds_left())
        self._bottleneck_said = False
        self.say(findings)
        for tracker in self._trackers:
            tracker.log("train", metrics)

    def evaluation(self, metrics: Metrics) -> None:
        self._progress.evaluation(metrics)
        self.say(self._read(Kind.EVALUATION, {"metrics": metrics}))
        for tracker in self._trackers:
            tracker.log("eval", metrics)

    def observation(self, observation: Observation | RunPlan) -> None:
        entry = to_builtins(observation)
        self._journal.add_observation(entry)
        self.say(self._diagnosis.read(Kind.OBSERVATION, entry))

    def note(self, text: str) -> None:
        self._progress.note(text)

    def status(self, text: str) -> None:
        self._progress.status(text)

    def conclude(self) -> None:
        if not self._bottleneck_said:
            self.say(self._diagnosis.bottleneck())

    def say(self, findings: list[Finding]) -> None:
        for finding in findings:
            self._bottleneck_said |= finding.kind == "bottleneck"
            if finding.severity == "warning":
                self._progress.note(f"Warning: {finding.text} [{finding.name}]")
            else:
                self._progress.inform(f"{finding.text} [{finding.name}]")

    def _read(self, kind: Kind, entry: Mapping[str, Any]) -> list[Finding]:
        findings = self._diagnosis.read(kind, entry)
        self._progress.expect(self._diagnosis.seconds_left())
        return findings


@contextmanager
def reporting(folder: RunFolder, steps: int, resumed: bool, journal: JournalWriter) -> Iterator[RunReporter]:
    """For a folder whose run has begun. What earlier starts have said is not said again."""
    manifest = read_manifest(folder.path)
    assert manifest
    diagnosis = Diagnosis(manifest["settings"])
    next_step = 1 if resumed else 0
    unsaid: list[Finding] = []
    for kind, entry in read_entries(folder.journal_path, *Diagnosis.kinds):
        findings = diagnosis.read(kind, entry)
        if kind is Kind.START:
            unsaid = findings
        elif kind is Kind.STEP and resumed:
            next_step = entry["metrics"]["step"] + 1
    with (
        Progress(folder.log_path, steps) as progress,
        tracking(folder.path, manifest, next_step, progress.note) as trackers,
    ):
        reporter = RunReporter(progress, diagnosis, trackers, journal)
        reporter.observation(RunPlan(steps))
        reporter.say(unsaid)
        progress.expect(diagnosis.seconds_left())
        yield reporter
        reporter.conclude()
