"""Gives each slot its example, and shows settled training groups to the selections, filters and memories.

Invariant: what changes their state is in the journal, in the order in which they saw it. So new ones that are led along
the journal's trail have the state that the first ones did, and none is ever saved.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from rollwright._algorithms.algorithm import Algorithm
from rollwright._config.loaded import TaskData
from rollwright._config.settings import Settings
from rollwright._control.examples import TrainingExamples, example_of
from rollwright._control.filtering import Filtering
from rollwright._control.groups import Group, parse_group_id
from rollwright._control.memory import Memories
from rollwright._control.ports import Journal
from rollwright._control.selector import Selector
from rollwright._records.episode import Episode, Example, Metrics
from rollwright._records.past import Past, Pick


class Curriculum:
    def __init__(
        self,
        settings: Settings,
        tasks: Sequence[TaskData],
        algorithm: Algorithm,
        journal: Journal,
        note: Callable[[str], None],
        past: Past,
    ) -> None:
        self.memories, self.filtering = Memories(settings.tasks, journal), Filtering(algorithm, note)
        self._settings, self._journal = settings, journal
        self._examples = TrainingExamples(settings, tasks, past.decided)
        selects = algorithm.selection or algorithm.filters
        self._selectors = {task.name: Selector(task, algorithm) for task in tasks} if selects else {}
        self._picks: dict[int, tuple[int, Example]] = {}
        """The key and the example of each open slot, in a run that selects."""
        self._rejections: Counter[int] = Counter()
        if self._selectors or self.memories.tasks:
            self._follow_trail(past)

    def group(self, slot: int) -> Group:
        task, key = self._examples[slot]
        if (selector := self._selectors.get(task.name)) and slot not in self._picks:
            key = selector.pick(key)
            self._picks[slot] = key, selector.present(key)
            self._journal.add_pick(Pick(slot, task.name, key))
        return Group(
            number=slot,
            task=task.name,
            example=self._picks[slot][1] if selector else example_of(task, key),
            size=self._settings.group_size,
            spares=self._settings.spare_episodes,
            rejections=self._rejections[slot],
        )

    def forget(self, slot: int) -> None:
        """It has joined a step."""
        self._examples.forget(slot)
        self._picks.pop(slot, None)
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

    def _observe(self, episodes: list[Episode]) -> None:
        if not (scored := _scored(episodes)):
            return
        task, slot = scored[0].task, parse_group_id(scored[0].group)[1]
        rejected = any(episode.status == "filtered" for episode in scored)
        if rejected:
            self.filtering.count(scored)
            self._rejections[slot] += 1
        if selector := self._selectors.get(task):
            selector.observe((self._picks.pop(slot) if rejected else self._picks[slot])[0], scored)
        if finished := _not_failed(scored):  # A failed episode may lack the notes that the function reads.
            self.memories.observe(task, finished)

    def _follow_trail(self, past: Past) -> None:
        reached, passed = past.decided.reached, set(past.decided.passed)
        for entry in self._journal.trail():
            match entry:
                case Pick(slot, task, key):
                    self._selectors[task].pick(key)
                    is_open = slot >= reached or slot in passed
                    self._picks[slot] = key, self._selectors[task].present(key) if is_open else {}
                case list():
                    self._observe(entry)
                case step if step == past.position.step:
                    self.end_step([])
                case _:
                    self.filtering.end_step([])
        for slot in [slot for slot in self._picks if slot < reached and slot not in passed]:
            del self._picks[slot], self._rejections[slot]


def _not_failed(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.status != "failed"]


def _scored(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.reward is not None]
