"""Asks the group filters, accounts for what they reject, and stops a run in which they reject all of a task."""

import reprlib
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from rollwright._algorithms.algorithm import Algorithm
from rollwright._control.answers import ask
from rollwright._control.groups import Group
from rollwright._control.metrics.summary import outcomes
from rollwright._control.metrics.waits import charged_to
from rollwright._records.episode import Episode, Metrics
from rollwright._records.errors import RunError

# A task of which one group in twenty is kept fails a trial twice in a million.
_TRIAL, _WARNING = 256, 32
_SHOWN = 6


@dataclass
class _Trial:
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
        self._trials: defaultdict[str, _Trial] = defaultdict(_Trial)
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
