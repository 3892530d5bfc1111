"""Tells the user of failing episodes, and stops a run in which a task gives nothing to learn from."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field

from rollwright.orchestrator.groups import Group
from rollwright.types.episode import Episode, episode_completed
from rollwright.types.errors import RunError
from rollwright.types.ids import Split

# Later trials catch an environment that has gone down. They are longer, since a long run has many.
_FIRST_TRIAL, _LATER_TRIAL = 8, 32
# A poor model may fail most held-out examples, and that is a score. It takes many to show that the task is broken.
_EVALUATION_TRIAL = 256
_MAX_NOTES = 3


@dataclass
class _Trial:
    """A task is judged on the next groups to start. The next to end would be biased towards quick failures."""

    size: int = _FIRST_TRIAL
    first: bool = True
    started: int = 0
    unfinished: set[str] = field(default_factory=set)
    causes: dict[str, str] = field(default_factory=dict)
    """By their last lines."""
    notes: list[str] = field(default_factory=list)
    """What to say of them, once the task is known to work."""


class Health:
    def __init__(self, note: Callable[[str], None], weighted_parts: Mapping[str, Collection[str]]) -> None:
        """`weighted_parts` has the keys of each task's `reward_weights`."""
        self._unchecked_weights = dict(weighted_parts)
        self.note = note
        self._said: defaultdict[Hashable, set[str]] = defaultdict(set)
        self._trials: defaultdict[tuple[str, Split], _Trial] = defaultdict(_Trial)

    def started(self, group: Group) -> None:
        trial = self._trials[group.task, group.split]
        if trial.started < trial.size:
            trial.started += 1
            trial.unfinished.add(group.id)

    def dropped(self, group: Group) -> None:
        trial = self._trials[group.task, group.split]
        if group.id in trial.unfinished:
            trial.unfinished.remove(group.id)
            trial.started -= 1

    def retried(self, episode: Episode) -> None:
        text = f"An episode of task {episode.task!r} failed, and is played again.\n{episode.reason}"
        self._say(("retried", episode.task), text)

    def finished(self, group: Group) -> None:
        key = group.task, group.split
        trial = self._trials[key]
        trial.unfinished.discard(group.id)
        notices = [turn.info.get("notice") for episode in group.episodes for turn in episode.turns]
        # The agent may have put anything under this key of `reply.info`. The gateway's notices are printable text.
        for notice in sorted({each for each in notices if isinstance(each, str) and each.isprintable()}):
            self._say("notice", notice)
        causes = [_cause(episode) for episode in group.episodes]
        for episode, cause in zip(group.episodes, causes, strict=True):
            if cause and len(trial.causes) < _MAX_NOTES and _last_line(cause) not in trial.causes:
                trial.causes[_last_line(cause)] = cause
                trial.notes.append(f"An episode of task {group.task!r} {_outcome(episode)}. The run goes on.\n{cause}")
        if group.split == "eval" and any(episode.reward is not None for episode in group.episodes):
            trial.size = _EVALUATION_TRIAL
        if None in causes:
            self._trials[key] = _Trial(_LATER_TRIAL, first=False)
            self._check_weights(group)
        elif trial.started == trial.size and not trial.unfinished:
            raise _hopeless(*key, trial)
        if not self._trials[key].first:
            for text in trial.notes:
                self._say(key, text)

    def check_all(self, split: Split) -> None:
        """For the end of an evaluation or a run that was too short for a full trial."""
        for (task, trial_split), trial in self._trials.items():
            if trial_split == split and trial.first and trial.causes:
                raise _hopeless(task, split, trial)

    def _say(self, topic: Hashable, text: str) -> None:
        said = self._said[topic]
        if len(said) < _MAX_NOTES and _last_line(text) not in said:
            said.add(_last_line(text))
            self.note(text)

    def _check_weights(self, group: Group) -> None:
        """Parts get their names at run time, so a misspelt weight cannot be found earlier."""
        parts = {part for episode in group.episodes for part in episode.rewards}
        if unused := sorted(set(self._unchecked_weights.pop(group.task, ())) - parts):
            self.note(
                f"Task {group.task!r}: `reward_weights` names {unused}, but its first group's rewards have only the "
                f"parts {sorted(parts)}. A part with no weight counts 1."
            )


def _hopeless(task: str, split: str, trial: _Trial) -> RunError:
    lately = "" if trial.first else f" in its last {trial.size} groups"
    cause = next(iter(trial.causes.values()))
    return RunError(f"No {split} episode of task {task!r} gave a scored reply{lately}. The first cause:\n{cause}")


def _cause(episode: Episode) -> str | None:
    if episode_completed(episode):
        return None
    return episode.reason or "The agent never called policy.chat with training on."


def _outcome(episode: Episode) -> str:
    if episode.status == "failed" and episode.reward is not None:
        return f"failed after the model had replied, and counts as a reward of {episode.reward:g}"
    return "gave nothing to learn from"


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
