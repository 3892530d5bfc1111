"""Chooses each group's example, and shows finished groups to the selections, filters and memories.

Invariant: all that changes their state is in the journal, in the order in which they saw it. A resumed run rebuilds
that state by replaying the journal, so none of it is ever saved.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from rollwright.algorithms.algorithm import Algorithm
from rollwright.config.importing import load_memory
from rollwright.config.settings import Settings
from rollwright.config.task import Task, TaskData
from rollwright.orchestrator.components import Filtering, Selector, ask
from rollwright.orchestrator.groups import Group, TrainingExamples, example_of
from rollwright.orchestrator.logged import ComponentLog
from rollwright.orchestrator.metrics import charged_to
from rollwright.orchestrator.ports import Journal, Upcoming
from rollwright.types.episode import Episode, Example, GroupId, Metrics, Split
from rollwright.types.errors import RunError
from rollwright.types.memory import pack_memory
from rollwright.types.step import ExampleDraw, ResumeState


class Memories:
    """The memory of each task that has one. The driver writes it, and episodes get snapshots."""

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
        """Journals the memories for `Run.memory`. A resume does not read them, but rebuilds them."""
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


class Curriculum:
    def __init__(
        self,
        settings: Settings,
        tasks: Sequence[TaskData],
        algorithm: Algorithm,
        journal: Journal,
        note: Callable[[str], None],
        resume_state: ResumeState,
    ) -> None:
        self.log = ComponentLog()
        """What selections and filters log. It is journalled with each batch, since a resume asks no filter again."""
        self.memories, self.filtering = Memories(settings.tasks, journal), Filtering(algorithm, note, self.log)
        self._settings, self._journal = settings, journal
        self._examples = TrainingExamples(settings, tasks, resume_state.decided, resume_state.origin)
        selects = algorithm.selection or algorithm.filters
        self._selectors = {task.name: Selector(task, algorithm, self.log) for task in tasks} if selects else {}
        self._draws: dict[int, tuple[int, Example]] = {}
        """The key and the example of each open slot, in a run that selects."""
        self._rejections: Counter[int] = Counter()
        self._tasks = {task.name: task for task in tasks}
        self._made: dict[tuple[str, int], Example] = {}
        """Examples that were made ahead of their draw, by task and key. A generator may be slow, so it runs once."""
        if self._selectors or self.memories.tasks:
            self._replay_journal(resume_state)

    def group(self, slot: int) -> Group:
        task, key = self._examples[slot]
        if (selector := self._selectors.get(task.name)) and slot not in self._draws:
            key = selector.pick(key)
            self._draws[slot] = key, selector.present(self._example(task.name, key))
            self._journal.add_draw(ExampleDraw(slot, task.name, key))
        return Group(
            number=slot,
            task=task.name,
            example=self._draws[slot][1] if selector else self._example(task.name, key),
            size=self._settings.group_size,
            spares=self._settings.spare_episodes,
            rejections=self._rejections[slot],
        )

    def drawn(self, groups: Sequence[Group], tasks: Collection[str]) -> list[Upcoming]:
        """The examples of those open groups that are of these tasks."""
        wanted = [group for group in groups if group.task in tasks]
        keys = [self._draws[each.number][0] if self._selectors else self._examples[each.number][1] for each in wanted]
        return [Upcoming(group.task, "train", key, group.example) for group, key in zip(wanted, keys, strict=True)]

    def upcoming(self, slots: Sequence[int], tasks: Collection[str]) -> list[Upcoming]:
        """The examples of these tasks that the slots will get, as far as that is known, before any `present`."""
        found: dict[int, Upcoming] = {}
        for task in tasks:
            own = [slot for slot in slots if self._examples[slot][0].name == task and slot not in self._draws]
            keys = [self._examples[slot][1] for slot in own]
            if selector := self._selectors.get(task):
                keys = selector.peek(keys)
            for slot, key in zip(own, keys, strict=False):
                with suppress(RunError):  # The draw meets it again, when it would have without a look ahead.
                    found[slot] = Upcoming(task, "train", key, self._example(task, key))
                    self._made[task, key] = found[slot].example
        return [found[slot] for slot in slots if slot in found]

    def forget(self, slot: int) -> None:
        """Called once the slot's group is in a training batch."""
        self._examples.forget(slot)
        self._draws.pop(slot, None)
        del self._rejections[slot]

    def size(self, group: Group, episodes: list[Episode]) -> int:
        selector, scored = self._selectors.get(group.task), _scored(episodes)
        return selector.size(scored) if selector and scored and group.split == "train" else 0

    def settle(self, group: Group) -> None:
        """Journals a scored group, which the filters may reject, and has it observed."""
        scored = _scored(group.episodes) if group.split == "train" else []
        # Failures alone say nothing about a filter, and what is hopeless about them is found by `Health`.
        judged = scored if _not_failed(scored) else []
        if judged and (reason := self.filtering.reason_to_reject(scored)):
            group.rejected = True
            filtered = {each.id: replace(each, status="filtered", reason=reason) for each in _not_failed(scored)}
            group.episodes = [filtered.get(episode.id, episode) for episode in group.episodes]
        self._journal.add_group(group.id, group.episodes, group.cancelled, group.split, dropped=group.rejected)
        if scored:
            selector = self._selectors.get(group.task)
            observed = group.task in self.memories.tasks or (selector and selector.observes)
            self._observe(self._journal.as_stored(group.episodes) if observed else group.episodes)
        if group.split == "train":
            self.filtering.judge(group, judged)

    def end_step(self, batch: list[Episode]) -> Metrics:
        self.memories.end_step()
        return self.filtering.end_step(batch)

    def _example(self, task: str, key: int) -> Example:
        return self._made.pop((task, key)) if (task, key) in self._made else example_of(self._tasks[task], key)

    def _observe(self, episodes: list[Episode]) -> None:
        if not (scored := _scored(episodes)):
            return
        task, slot = scored[0].task, GroupId.parse(scored[0].group).number
        rejected = any(episode.status == "filtered" for episode in scored)
        if rejected:
            self.filtering.count(scored)
            self._rejections[slot] += 1
        if selector := self._selectors.get(task):
            selector.observe((self._draws.pop(slot) if rejected else self._draws[slot])[0], scored)
        if finished := _not_failed(scored):  # A failed episode may lack the notes that the function reads.
            self.memories.observe(task, finished)

    def _replay_journal(self, resume_state: ResumeState) -> None:
        reached, passed = resume_state.decided.reached, set(resume_state.decided.passed)
        step, since = 0, resume_state.origin.selecting_since if resume_state.origin else 0
        for entry in self._journal.replay_log():
            step = entry if isinstance(entry, int) else step
            match entry:
                case ExampleDraw() if step < since:  # A fork's parent picked it, from other data or in another way.
                    pass
                case list() if step < since:
                    if finished := _not_failed(_scored(entry)):
                        self.memories.observe(finished[0].task, finished)
                case ExampleDraw(slot, task, key):
                    self._selectors[task].pick(key)
                    is_open = slot >= reached or slot in passed
                    example = self._selectors[task].present(self._example(task, key)) if is_open else {}
                    self._draws[slot] = key, example
                case list():
                    self._observe(entry)
                case int() if step == resume_state.position.step:
                    self.end_step([])
                    self.log.take()
                case _:
                    self.filtering.end_step([])
                    self.log.take()
        if resume_state.unfinished:
            self.log.take()  # Its batch has that.
        for slot in [slot for slot in self._draws if slot < reached and slot not in passed]:
            del self._draws[slot], self._rejections[slot]


def _not_failed(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.status != "failed"]


def _scored(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.reward is not None]
