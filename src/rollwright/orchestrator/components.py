"""Calls the algorithm's components and checks their answers. Any may be the user's, so each fault gets a message."""

import inspect
import math
import reprlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from numbers import Integral, Real
from random import Random
from typing import Any

from msgspec.structs import replace

from rollwright.algorithms.algorithm import Algorithm
from rollwright.algorithms.selection import HOOKS, hooks_of
from rollwright.config.task import TaskData
from rollwright.orchestrator.groups import Group, shuffled
from rollwright.orchestrator.logged import ComponentLog, logged_metrics
from rollwright.orchestrator.metrics import charged_to, outcomes
from rollwright.types.episode import Episode, Example, Metrics, TurnAdvantage
from rollwright.types.errors import RunError
from rollwright.types.values import derive_seed
from rollwright.utils.user_code import user_traceback

# If one group in twenty is kept, so many rejections in a row happen twice in a million tries.
_MAX_REJECTIONS = 256
_REJECTIONS_BEFORE_WARNING = 32
_SHOWN_REWARDS = 6

_MAX_GROUP_SIZE = 4096


def ask(name: str, component: Callable[..., Any], *arguments: Any) -> Any:
    try:
        answer = component(*arguments)
        return list(answer) if isinstance(answer, Iterator) else answer  # A generator raises only once it is read.
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"{name!r} raised an exception:\n{user_traceback(error)}") from None


def one_each(name: str, answer: Any, asked: Sized) -> list[Any]:
    answer = _without_arrays(answer)
    values = list(answer) if isinstance(answer, Iterable) and not isinstance(answer, str | Mapping) else None
    if values is None or len(values) != len(asked):
        raise RunError(f"{name!r} gave {reprlib.repr(answer)} where a list of {len(asked)} values was needed.")
    return values


def turn_advantages(name: str, answer: Any, episode: Episode) -> list[TurnAdvantage]:
    """From one value for the episode, or one for each turn. Turns with `train` off get None."""
    answer = _without_arrays(answer)
    if answer is None or isinstance(answer, Real):
        values = [answer] * len(episode.turns)
    else:
        values = [_without_arrays(value) for value in one_each(name, answer, episode.turns)]
    advantages: list[TurnAdvantage] = []
    for turn, value in zip(episode.turns, values, strict=True):
        if value is None or not turn.train:
            advantages.append(None)
        elif isinstance(value, float | Real):  # A check for `float` is far faster than one for `Real`.
            advantages.append(finite(name, "advantage", value, episode))
        else:
            advantages.append([finite(name, "advantage", each, episode) for each in one_each(name, value, turn.reply)])
    return advantages


def _without_arrays(value: Any) -> Any:
    """Arrays and tensors as lists or numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def finite(name: str, what: str, value: Any, episode: Episode) -> float:
    value = _without_arrays(value)
    if not isinstance(value, float | Real) or not math.isfinite(value):
        raise RunError(f"{name!r} gave episode {episode.id} the {what} {value!r}, which is no finite number.")
    return float(value)


class Selector:
    """The selections of one task."""

    def __init__(self, task: TaskData, algorithm: Algorithm, log: ComponentLog) -> None:
        self._task, self._seed, self._log = task, algorithm.run.seed, log
        self._draws = 0
        self._hooks: dict[str, list[tuple[str, Callable[..., Any]]]] = {hook: [] for hook in HOOKS}
        for component in algorithm.selection:
            built = ask(component.name, component.build, algorithm.run)
            for hook in hooks_of(component):
                self._hooks[hook].append(
                    (component.name, getattr(built, hook) if inspect.isclass(component.code) else built)
                )
        # A filter uses up more examples than there are slots, so the task's order goes on by itself.
        self._order: Iterator[int] | None = shuffled(task, self._seed) if algorithm.filters else None
        self._peeked: deque[int] = deque()
        """Those of `_order` that have been looked at, and not yet picked."""

    def pick(self, default: int) -> int:
        """An index, or the seed of a generated example."""
        self._draws += 1
        for name, pick in self._hooks["pick"]:
            examples = self._task.train
            assert not callable(examples), "the settings refuse to pick from generated data"
            index = self._ask(name, pick, examples, self._rng("pick"))
            if not _is_whole(index) or not 0 <= index < len(examples):
                raise _wrong(name, index, f"an index below {len(examples)}, the size of task {self._task.name!r},")
            return int(index)
        if self._peeked:
            return self._peeked.popleft()
        return next(self._order) if self._order else default

    def peek(self, defaults: list[int]) -> list[int]:
        """What the next calls of `pick` will give. Nothing if a selection picks, since it may learn until then."""
        if self._hooks["pick"]:
            return []
        if not self._order:
            return defaults
        self._peeked.extend(islice(self._order, max(len(defaults) - len(self._peeked), 0)))
        return list(islice(self._peeked, len(defaults)))

    def present(self, example: Example) -> Example:
        """Call it for the latest pick."""
        for place, (name, present) in enumerate(self._hooks["present"]):
            if not isinstance(example := self._ask(name, present, deepcopy(example), self._rng(place)), dict):
                raise _wrong(name, example, "an example, as a dict,")
        return example

    def size(self, episodes: list[Episode]) -> int:
        """The largest that any selection asks for."""
        largest = 0
        for name, size in self._hooks["size"]:
            answer = self._ask(name, size, list(episodes))
            if not _is_whole(answer) or answer > max(_MAX_GROUP_SIZE, len(episodes)):
                raise _wrong(name, answer, f"a group's size, a whole number up to {_MAX_GROUP_SIZE},")
            largest = max(largest, int(answer))
        return largest

    @property
    def observes(self) -> bool:
        return bool(self._hooks["observe"])

    def observe(self, key: int, episodes: list[Episode]) -> None:
        for name, observe in self._hooks["observe"]:
            self._ask(name, observe, key, list(episodes))

    def _rng(self, purpose: int | str) -> Random:
        return Random(derive_seed(self._seed, self._task.name, "selection", self._draws, purpose))

    def _ask(self, name: str, hook: Callable[..., Any], *arguments: Any) -> Any:
        with charged_to("selection"), self._log.of("selection"):
            return ask(name, hook, *arguments)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _wrong(name: str, answer: object, needed: str) -> RunError:
    return RunError(f"{name!r} gave {reprlib.repr(answer)} where {needed} was needed.")


@dataclass
class _FilterTrial:
    """A task is judged on the next groups to start. The next to end would be biased towards quick rejections."""

    rejected: int = 0
    unfinished: set[str] = field(default_factory=set)
    rewards: Counter[str] = field(default_factory=Counter)
    parts: set[str] = field(default_factory=set)

    def seen(self) -> str:
        common = ", ".join(f"{reward} ({count} episodes)" for reward, count in self.rewards.most_common(_SHOWN_REWARDS))
        hidden = len(self.rewards) - _SHOWN_REWARDS
        others = f" and {hidden} other values" if hidden > 0 else ""
        return f"Their rewards were {common}{others}, from the parts {sorted(self.parts)}."


class Filtering:
    """Asks the group filters, counts what they reject, and stops a run in which they reject all of a task."""

    def __init__(self, algorithm: Algorithm, note: Callable[[str], None], log: ComponentLog) -> None:
        self._filters = [(component.name, component.build(algorithm.run)) for component in algorithm.filters]
        self._note, self._log = note, log
        self._trials: defaultdict[str, _FilterTrial] = defaultdict(_FilterTrial)
        self._warned: set[str] = set()
        self._rejected: list[list[Episode]] = []
        """Since the last step, and only their rewards and what they logged."""

    def started(self, group: Group) -> None:
        if self._filters and group.split == "train":
            trial = self._trials[group.task]
            if trial.rejected + len(trial.unfinished) < _MAX_REJECTIONS:
                trial.unfinished.add(group.id)

    def dropped(self, group: Group) -> None:
        self._trials[group.task].unfinished.discard(group.id)

    def reason_to_reject(self, episodes: list[Episode]) -> str | None:
        for name, keeps in self._filters:
            with charged_to("group_filter"), self._log.of("group_filter"):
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
        only_rewards = [replace(episode, example={}, info={}, output="", turns=[], images={}) for episode in episodes]
        self._rejected.append(only_rewards)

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
            if trial.rejected == _MAX_REJECTIONS:
                raise RunError(
                    f"{said} The task may be too hard or too easy for the model, or its reward may be broken. "
                    "To finish with the model as it is, lower `steps` to the steps done and run the same command."
                )
            if trial.rejected == _REJECTIONS_BEFORE_WARNING and group.task not in self._warned:
                self._warned.add(group.task)
                self._note(f"{said} The run stops at {_MAX_REJECTIONS}.")

    def end_step(self, batch: list[Episode]) -> Metrics:
        """The rewards of the kept groups alone would say more about the filter than about the model."""
        rejected, self._rejected = self._rejected, []
        if not (self._filters and batch):
            return {}
        played = batch + [episode for group in rejected for episode in group]
        rewards = {key: value for key, value in outcomes(played).items() if key.partition("/")[0] == "reward"}
        rewards |= logged_metrics(played)
        counts = Counter(group[0].task for group in rejected)
        by_task = {f"filtered_groups/{task}": counts[task] for task in sorted({*counts, *(e.task for e in batch)})}
        return rewards | {"kept_reward": outcomes(batch)["reward"], "filtered_groups": len(rejected)} | by_task
