"""Tells the user of failing episodes, and stops a run in which a task gives nothing to learn from."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from rollwright._control.groups import Group
from rollwright._records.episode import Episode, Split
from rollwright._records.errors import RunError

_TRIAL_GROUPS = 8
_MOST_NOTES = 3


@dataclass
class _Trial:
    """A task is judged on the first groups to start. The first to end would be biased towards quick failures."""

    started: int = 0
    unfinished: set[str] = field(default_factory=set)
    passed: bool = False
    causes: list[str] = field(default_factory=list)


class Health:
    def __init__(self, note: Callable[[str], None], weighted_parts: Mapping[str, Collection[str]]) -> None:
        """`weighted_parts` has the keys of each task's `reward_weights`."""
        self._unchecked_weights = dict(weighted_parts)
        self._note = note
        self._notices: set[str] = set()
        self._trials: defaultdict[tuple[str, str], _Trial] = defaultdict(_Trial)

    def started(self, group: Group) -> None:
        trial = self._trials[group.task, group.split]
        if trial.started < _TRIAL_GROUPS:
            trial.started += 1
            trial.unfinished.add(group.id)

    def finished(self, group: Group) -> None:
        trial = self._trials[group.task, group.split]
        trial.unfinished.discard(group.id)
        notices = {str(turn.info["notice"]) for e in group.episodes for turn in e.turns if "notice" in turn.info}
        for notice in sorted(notices - self._notices)[: max(0, _MOST_NOTES - len(self._notices))]:
            self._notices.add(notice)
            self._note(notice)
        noted = len(trial.causes) if trial.passed else 0
        for cause in map(_cause, group.episodes):
            trial.passed |= cause is None
            is_new = cause and all(_last_line(cause) != _last_line(other) for other in trial.causes)
            if cause and is_new and len(trial.causes) < _MOST_NOTES:
                trial.causes.append(cause)
        if trial.passed:
            self._check_weights(group)
            for cause in trial.causes[noted:]:
                self._note(f"An episode of task {group.task!r} gave nothing to learn from. The run goes on.\n{cause}")
        elif trial.started == _TRIAL_GROUPS and not trial.unfinished:
            raise _hopeless(group.task, group.split, trial)

    def check_all(self, split: Split) -> None:
        """For the end of an evaluation or a run that was too short for a full trial."""
        for (task, trial_split), trial in self._trials.items():
            if trial_split == split and not trial.passed:
                raise _hopeless(task, split, trial)

    def _check_weights(self, group: Group) -> None:
        """Parts get their names at run time, so a misspelt weight cannot be found earlier."""
        parts = {part for episode in group.episodes for part in episode.rewards}
        if unused := sorted(set(self._unchecked_weights.pop(group.task, ())) - parts):
            self._note(
                f"Task {group.task!r}: `reward_weights` names {unused}, but its first group's rewards have only the "
                f"parts {sorted(parts)}. A part with no weight counts 1."
            )


def _hopeless(task: str, split: str, trial: _Trial) -> RunError:
    return RunError(f"No {split} episode of task {task!r} gave a scored reply. The first cause:\n{trial.causes[0]}")


def _cause(episode: Episode) -> str | None:
    if episode.reward is not None and any(turn.train for turn in episode.turns):
        return None
    return episode.reason or "The agent never called policy.chat with training on."


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
