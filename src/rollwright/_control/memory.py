"""The memory of each task that has one: the driver writes it, and episodes get snapshots."""

from collections.abc import Sequence
from typing import Any

from rollwright._config.code import load_memory
from rollwright._config.task import Task
from rollwright._control.answers import ask
from rollwright._control.metrics.waits import charged_to
from rollwright._control.ports import Journal
from rollwright._records.episode import Episode, Split
from rollwright._records.errors import RunError
from rollwright._records.memory import pack_memory


class Memories:
    def __init__(self, tasks: Sequence[Task], journal: Journal) -> None:
        self._journal = journal
        self._writers = {task.name: writer for task in tasks if (writer := load_memory(task)) is not None}
        self._contents: dict[str, dict[Any, Any]] = {task: {} for task in self._writers}
        self._snapshots = {task: pack_memory({}) for task in self._writers}
        self._at_step = dict(self._snapshots)
        self._stored: dict[str, bytes] = {}
        self._written: set[str] = set()
        """The tasks whose snapshot may be out of date."""

    @property
    def tasks(self) -> set[str]:
        return set(self._writers)

    def observe(self, task: str, episodes: list[Episode]) -> None:
        if task in self._writers:
            with charged_to("memory"):
                answer = ask(f"tasks.{task}.memory", self._writers[task], self._contents[task], episodes)
            if answer is not None:
                raise RunError(f"Task {task!r}: `memory` returned a value. It must change the dict that it is given.")
            self._written.add(task)

    def snapshot(self, task: str, split: Split = "train") -> bytes | None:
        """An evaluation sees the memory of the moment when its step ended, even if the run is resumed meanwhile."""
        if split == "eval":
            return self._at_step.get(task)
        if task in self._written:
            self._written.remove(task)
            self._snapshots[task] = _packed(task, self._contents[task])
        return self._snapshots.get(task)

    def end_step(self) -> None:
        for task in self._writers:
            self.snapshot(task)
        self._at_step = dict(self._snapshots)

    def store(self) -> None:
        """For `Run.memory` alone: a resume rebuilds the memory."""
        for task in self._writers:
            if (snapshot := self.snapshot(task)) and snapshot != self._stored.get(task):
                self._stored[task] = snapshot
                self._journal.add_memory(task, snapshot)


@charged_to("memory")
def _packed(task: str, memory: dict[Any, Any]) -> bytes:
    try:
        return pack_memory(memory)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise RunError(
            f"The memory of task {task!r} cannot be sent to its agents: {error}. "
            "Keep only strings, numbers, booleans, None, lists and dicts in it."
        ) from None
