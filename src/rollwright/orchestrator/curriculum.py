"""Chooses each group's example, and shows finished groups to the selections, filters and memories."""

import inspect
import math
import reprlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Integral, Real
from random import Random
from typing import Any

from msgspec.structs import replace

from rollwright.algorithms.algorithm import Algorithm
from rollwright.algorithms.selection import HOOKS, hooks_of
from rollwright.config.code import load_memory
from rollwright.config.settings import Settings
from rollwright.config.task import Task, TaskData
from rollwright.orchestrator.groups import Group, TrainingExamples, example_of, shuffled
from rollwright.orchestrator.metrics import charged_to, outcomes
from rollwright.orchestrator.ports import Journal
from rollwright.types.episode import Episode, Example, Metrics, TurnAdvantage
from rollwright.types.errors import RunError
from rollwright.types.ids import GroupId, Split
from rollwright.types.step import ExampleDraw, ResumeState
from rollwright.types.values import derive_seed, pack_memory
from rollwright.utils.checks import user_traceback

# Calls a part of the algorithm, and checks what it answers. A part may be the user's, so its faults need words.


def ask(name: str, part: Callable[..., Any], *arguments: Any) -> Any:
    try:
        answer = part(*arguments)
        return list(answer) if isinstance(answer, Iterator) else answer  # A generator raises only once it is read.
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"{name!r} raised an exception:\n{user_traceback(error)}") from None


def one_each(name: str, answer: Any, asked: Sized) -> list[Any]:
    answer = _plain(answer)
    values = list(answer) if isinstance(answer, Iterable) and not isinstance(answer, str | Mapping) else None
    if values is None or len(values) != len(asked):
        raise RunError(f"{name!r} gave {reprlib.repr(answer)} where a list of {len(asked)} values was needed.")
    return values


def turn_advantages(name: str, answer: Any, episode: Episode) -> list[TurnAdvantage]:
    """From one value for the episode, or one for each turn. Turns with `train` off get None."""
    answer = _plain(answer)
    whole = answer is None or isinstance(answer, Real)
    values = [answer] * len(episode.turns) if whole else list(map(_plain, one_each(name, answer, episode.turns)))
    return [
        None
        if value is None or not turn.train
        else finite(name, "advantage", value, episode)
        if isinstance(value, float | Real)
        else [finite(name, "advantage", each, episode) for each in one_each(name, value, turn.token_ids)]
        for turn, value in zip(episode.turns, values, strict=True)
    ]


def _plain(value: Any) -> Any:
    """Arrays and tensors as lists or numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def finite(name: str, what: str, value: Any, episode: Episode) -> float:
    value = _plain(value)
    if not isinstance(value, float | Real) or not math.isfinite(value):
        raise RunError(f"{name!r} gave episode {episode.id} the {what} {value!r}, which is no finite number.")
    return float(value)


# Asks one task's selections, and checks what they answer.


_LARGEST_GROUP = 4096


class Selector:
    def __init__(self, task: TaskData, algorithm: Algorithm) -> None:
        self._task, self._seed, self._picks = task, algorithm.run.seed, 0
        self._hooks: dict[str, list[tuple[str, Callable[..., Any]]]] = {hook: [] for hook in HOOKS}
        for part in algorithm.selection:
            built = ask(part.name, part.build, algorithm.run)
            for hook in hooks_of(part):
                self._hooks[hook].append((part.name, getattr(built, hook) if inspect.isclass(part.code) else built))
        # A filter uses up more examples than there are slots, so the task's order goes on by itself.
        self._order: Iterator[int] | None = shuffled(task, self._seed) if algorithm.filters else None

    def pick(self, default: int) -> int:
        """An index, or the seed of a generated example."""
        self._picks += 1
        for name, pick in self._hooks["pick"]:
            examples = self._task.train
            assert not callable(examples), "the settings refuse to pick from generated data"
            index = _ask(name, pick, examples, self._rng("pick"))
            if not _is_whole(index) or not 0 <= index < len(examples):
                raise _wrong(name, index, f"an index below {len(examples)}, the size of task {self._task.name!r},")
            return int(index)
        return next(self._order) if self._order else default

    def present(self, key: int) -> Example:
        """Call it for the latest pick."""
        example = example_of(self._task, key)
        for place, (name, present) in enumerate(self._hooks["present"]):
            if not isinstance(example := _ask(name, present, deepcopy(example), self._rng(place)), dict):
                raise _wrong(name, example, "an example, as a dict,")
        return example

    def size(self, episodes: list[Episode]) -> int:
        """The largest that any selection asks for."""
        largest = 0
        for name, size in self._hooks["size"]:
            answer = _ask(name, size, list(episodes))
            if not _is_whole(answer) or answer > max(_LARGEST_GROUP, len(episodes)):
                raise _wrong(name, answer, f"a group's size, a whole number up to {_LARGEST_GROUP},")
            largest = max(largest, int(answer))
        return largest

    @property
    def observes(self) -> bool:
        return bool(self._hooks["observe"])

    def observe(self, key: int, episodes: list[Episode]) -> None:
        for name, observe in self._hooks["observe"]:
            _ask(name, observe, key, list(episodes))

    def _rng(self, purpose: int | str) -> Random:
        return Random(derive_seed(self._seed, self._task.name, "selection", self._picks, purpose))


@charged_to("selection")
def _ask(name: str, hook: Callable[..., Any], *arguments: Any) -> Any:
    return ask(name, hook, *arguments)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _wrong(name: str, answer: object, needed: str) -> RunError:
    return RunError(f"{name!r} gave {reprlib.repr(answer)} where {needed} was needed.")


# Asks the group filters, accounts for what they reject, and stops a run in which they reject all of a task.


# A task of which one group in twenty is kept fails a trial twice in a million.
_TRIAL, _WARNING = 256, 32
_SHOWN = 6


@dataclass
class _FilterTrial:
    """A task is judged on the next groups to start. The next to end would be biased towards quick rejections."""

    rejected: int = 0
    unfinished: set[str] = field(default_factory=set)
    rewards: Counter[str] = field(default_factory=Counter)
    parts: set[str] = field(default_factory=set)

    def seen(self) -> str:
        common = ", ".join(f"{reward} ({count} episodes)" for reward, count in self.rewards.most_common(_SHOWN))
        others = f" and {len(self.rewards) - _SHOWN} other values" * (len(self.rewards) > _SHOWN)
        return f"Their rewards were {common}{others}, from the parts {sorted(self.parts)}."


class Filtering:
    def __init__(self, algorithm: Algorithm, note: Callable[[str], None]) -> None:
        self._filters = [(part.name, part.build(algorithm.run)) for part in algorithm.filters]
        self._note = note
        self._trials: defaultdict[str, _FilterTrial] = defaultdict(_FilterTrial)
        self._warned: set[str] = set()
        self._rejected: list[list[Episode]] = []
        """Since the last step, and only their rewards."""

    def started(self, group: Group) -> None:
        if self._filters and group.split == "train":
            trial = self._trials[group.task]
            if trial.rejected + len(trial.unfinished) < _TRIAL:
                trial.unfinished.add(group.id)

    def dropped(self, group: Group) -> None:
        self._trials[group.task].unfinished.discard(group.id)

    def reason_to_reject(self, episodes: list[Episode]) -> str | None:
        for name, keeps in self._filters:
            with charged_to("group_filter"):
                answer = ask(name, keeps, list(episodes))
            if not isinstance(answer.item() if getattr(answer, "shape", None) == () else answer, bool):
                raise RunError(
                    f"{name!r} gave {reprlib.repr(answer)} where True, to keep the group, or False was needed."
                )
            if not answer:
                return f"The group filter {name!r} rejected its group."
        return None

    def count(self, episodes: list[Episode]) -> None:
        """Takes the scored episodes of a rejected group."""
        self._rejected.append(
            [
                Episode(id=e.id, task=e.task, example={}, group=e.group, rewards=e.rewards, reward=e.reward)
                for e in episodes
            ]
        )

    def judge(self, group: Group, scored: list[Episode]) -> None:
        """A group with no score says nothing about the filters."""
        trial = self._trials[group.task]
        on_trial = group.id in trial.unfinished
        trial.unfinished.discard(group.id)
        if scored and not group.rejected:
            del self._trials[group.task]
        elif group.rejected and on_trial:
            trial.rejected += 1
            trial.rewards.update(f"{episode.reward:g}" for episode in scored)
            trial.parts.update(part for episode in scored for part in episode.rewards)
            said = (
                f"`group_filter` has rejected {trial.rejected} groups of task {group.task!r} in a row. {trial.seen()}"
            )
            if trial.rejected == _TRIAL:
                raise RunError(
                    f"{said} The task may be too hard or too easy for the model, or its reward may be broken. "
                    "To finish with the model as it is, lower `steps` to the steps done and run the same command."
                )
            if trial.rejected == _WARNING and group.task not in self._warned:
                self._warned.add(group.task)
                self._note(f"{said} The run stops at {_TRIAL}.")

    def end_step(self, batch: list[Episode]) -> Metrics:
        """The rewards of the kept groups alone would say more about the filter than about the model."""
        rejected, self._rejected = self._rejected, []
        if not (self._filters and batch):
            return {}
        played = outcomes(batch + [episode for group in rejected for episode in group])
        rewards = {key: value for key, value in played.items() if key.partition("/")[0] == "reward"}
        counts = Counter(group[0].task for group in rejected)
        by_task = {f"filtered_groups/{task}": counts[task] for task in sorted({*counts, *(e.task for e in batch)})}
        return rewards | {"kept_reward": outcomes(batch)["reward"], "filtered_groups": len(rejected)} | by_task


# The memory of each task that has one: the driver writes it, and episodes get snapshots.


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


# Gives each slot its example, and shows settled training groups to the selections, filters and memories.
#
# Invariant: what changes their state is in the journal, in the order in which they saw it. So new ones that are led
# along the journal's trail have the state that the first ones did, and none is ever saved.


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
        self.memories, self.filtering = Memories(settings.tasks, journal), Filtering(algorithm, note)
        self._settings, self._journal = settings, journal
        self._examples = TrainingExamples(settings, tasks, resume_state.decided)
        selects = algorithm.selection or algorithm.filters
        self._selectors = {task.name: Selector(task, algorithm) for task in tasks} if selects else {}
        self._picks: dict[int, tuple[int, Example]] = {}
        """The key and the example of each open slot, in a run that selects."""
        self._rejections: Counter[int] = Counter()
        if self._selectors or self.memories.tasks:
            self._follow_trail(resume_state)

    def group(self, slot: int) -> Group:
        task, key = self._examples[slot]
        if (selector := self._selectors.get(task.name)) and slot not in self._picks:
            key = selector.pick(key)
            self._picks[slot] = key, selector.present(key)
            self._journal.add_draw(ExampleDraw(slot, task.name, key))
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
        task, slot = scored[0].task, GroupId.parse(scored[0].group).number
        rejected = any(episode.status == "filtered" for episode in scored)
        if rejected:
            self.filtering.count(scored)
            self._rejections[slot] += 1
        if selector := self._selectors.get(task):
            selector.observe((self._picks.pop(slot) if rejected else self._picks[slot])[0], scored)
        if finished := _not_failed(scored):  # A failed episode may lack the notes that the function reads.
            self.memories.observe(task, finished)

    def _follow_trail(self, resume_state: ResumeState) -> None:
        reached, passed = resume_state.decided.reached, set(resume_state.decided.passed)
        for entry in self._journal.replay_log():
            match entry:
                case ExampleDraw(slot, task, key):
                    self._selectors[task].pick(key)
                    is_open = slot >= reached or slot in passed
                    self._picks[slot] = key, self._selectors[task].present(key) if is_open else {}
                case list():
                    self._observe(entry)
                case step if step == resume_state.position.step:
                    self.end_step([])
                case _:
                    self.filtering.end_step([])
        for slot in [slot for slot in self._picks if slot < reached and slot not in passed]:
            del self._picks[slot], self._rejections[slot]


def _not_failed(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.status != "failed"]


def _scored(episodes: list[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.reward is not None]
