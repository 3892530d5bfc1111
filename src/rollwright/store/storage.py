"""Where a run's learner starts from, and where its checkpoints and its model go."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from rollwright.orchestrator.learner_sync import LrSchedule
from rollwright.store.checkpoints import Checkpoint, Checkpoints
from rollwright.store.folder import RunFolder
from rollwright.store.resume import JournalState
from rollwright.types.step import DiskPlan, Position, ResumeState


class Storage:
    def __init__(
        self, folder: RunFolder, history: JournalState, schedule: LrSchedule, keep: int, note: Callable[[str], None]
    ) -> None:
        self.folder = folder
        self.resumes_at = history.resume_state.position.step
        self.resumed = history.resume_state != ResumeState()
        self._forked_at = history.forked_at
        self._schedule, self._keep = schedule, keep
        self._checkpoints = Checkpoints(folder.checkpoints_path, keep, pinned=history.forked_at)
        self._drafts: dict[int, Position] = {}
        self.newest: Checkpoint | None = None
        if history.positions:
            self.newest = self._checkpoints.newest(partial(is_in_journal, history), note)
            self.discard_drafts()

    @property
    def newest_step(self) -> int:
        """The version that a new learner starts from."""
        return self.newest.step if self.newest else 0

    def disk_plan(self, every: int | None, keep_best: bool = False) -> DiskPlan:
        """Of checkpoints that go by the clock, only the last is certain."""
        count = max(0, (self._schedule.steps - 1) // every - self.resumes_at // every) if every else 0
        if not self.newest or self.newest.step < self._schedule.steps:
            count += 1
        folder = self.folder
        return DiskPlan(
            checkpoints_path=folder.checkpoints_path,
            model_path=folder.model_path,
            checkpoints=count,
            keep=self._keep,
            best_path=folder.best_path if keep_best else None,
        )

    def usable_steps(self) -> list[int]:
        """Those from whose checkpoints a learner could start."""
        # A fork's first is never pruned. Like the initial weights, it must not hold `keep_detail` back.
        return [step for step in self._checkpoints.usable() if step > self._forked_at]

    def draft(self, position: Position) -> Path:
        """A folder for the learner to write a checkpoint to. It counts only once `seal` has been called."""
        self._drafts[position.step] = position
        return self._checkpoints.draft(position.step)

    def seal(self, step: int) -> None:
        record = {"position": _describe(self._drafts.pop(step)), "schedule": asdict(self._schedule)}
        self.newest = self._checkpoints.seal(step, record)

    def discard_drafts(self) -> None:
        """For when no worker is writing."""
        self._drafts.clear()
        self._checkpoints.discard_drafts()


def is_in_journal(history: JournalState, record: dict[str, Any]) -> bool:
    """Whether a checkpoint's record is that of one of this journal's steps."""
    position = record.get("position", {})
    return bool(position == _describe(history.positions.get(position.get("step"))))


def _describe(position: Position | None) -> Any:
    return position and to_builtins(position) | {"passed": list(position.passed)}
