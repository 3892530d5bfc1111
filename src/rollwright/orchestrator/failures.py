"""The one rule for failures: the model never gains by failing, and is never blamed for the infrastructure.

Workers report the cause of a failure. Here it is decided whose doing that was, and what the episode counts as. The
answer goes into `Episode.reward`, which the gradient, the metrics, evaluations and the diagnosis all read.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rollwright.config.task import Task
from rollwright.types.episode import MAX_REWARD, Episode, Split, episode_completed, has_replied
from rollwright.types.errors import RunError
from rollwright.types.step import RewardsSeen

if TYPE_CHECKING:
    from rollwright.orchestrator.groups import Group

_NEVER_THE_MODELS = (None, "unavailable", "no_reward")

# A trial is so many groups, of which one must work.
# Later trials catch an environment that has gone down. They are longer, since a long run has many.
_FIRST_TRIAL = 8
_LATER_TRIAL = 32
# A poor model may fail most held-out examples, and that is a score. It takes many to show that the task is broken.
_EVALUATION_TRIAL = 256
_MAX_NOTES = 3


def is_models_doing(episode: Episode) -> bool:
    """Whether the episode failed in a way that one of its replies may have caused."""
    return episode.cause not in _NEVER_THE_MODELS and has_replied(episode)


class Failures:
    def __init__(self, tasks: Sequence[Task], seen: Mapping[str, RewardsSeen]) -> None:
        self._tasks = {task.name: task for task in tasks}
        self._seen = defaultdict(RewardsSeen, deepcopy(dict(seen)))

    def counts(self, episode: Episode) -> bool:
        """Whether the episode failed, and is held against the model."""
        return is_models_doing(episode) and self._tasks[episode.task].failure_reward != "skip"

    def settle(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Takes a group whose rewards are final, and gives a reward to each failure that counts.

        Settling a group again applies what its task has given since.
        """
        self._observe([each for each in episodes if each.status != "truncated" or has_replied(each)])
        settled = self.preview(episodes)
        self._observe(settled)  # As a resumed run finds them in the journal.
        return settled

    def preview(self, episodes: Sequence[Episode]) -> list[Episode]:
        """As `settle`, for rewards that may yet be given again."""
        return [self._settled(episode) for episode in episodes]

    def _observe(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            if episode.reward is not None:
                self._seen[episode.task].add(episode.reward, episode.rewards)

    def _settled(self, episode: Episode) -> Episode:
        task, seen = self._tasks[episode.task], self._seen[episode.task]
        if episode.status == "truncated" and not episode.cause and not self._keeps_its_score(episode):
            episode = replace(episode, cause="overflow")
        if episode.cause is None:
            return episode
        if not self.counts(episode):
            return replace(episode, reward=None)
        if isinstance(task.failure_reward, float):
            reward = task.failure_reward
        else:
            earned = math.fsum(turn.reward or 0.0 for turn in episode.turns)
            reward = min(seen.lowest, max(earned, -MAX_REWARD))
        # Without the parts that it never got, their means would flatter a model that fails.
        return replace(episode, reward=reward, rewards=self._worst_parts(task) | episode.rewards)

    def _keeps_its_score(self, episode: Episode) -> bool:
        """An episode that overflowed keeps what it had earned, unless the rest of it might have cost something."""
        if not has_replied(episode):  # Its reward functions had nothing of the model's to score.
            return False
        task = self._tasks[episode.task]
        turns_cost = any((turn.reward or 0.0) < 0 for turn in episode.turns)
        if (turns_cost or not episode.rewards) and self._seen[task.name].lowest < 0:
            return False
        missing = {name: part for name, part in self._worst_parts(task).items() if name not in episode.rewards}
        return all(task.reward_weights.get(name, 1) * part >= 0 for name, part in missing.items())

    def _worst_parts(self, task: Task) -> dict[str, float]:
        ranges = self._seen[task.name].parts
        return {name: high if task.reward_weights.get(name, 1) < 0 else low for name, (low, high) in ranges.items()}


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
    """Tells the user of failing episodes, and stops a run in which a task gives nothing to learn from."""

    def __init__(self, note: Callable[[str], None], weighted_parts: Mapping[str, Collection[str]]) -> None:
        """`weighted_parts` has the keys of each task's `reward_weights`."""
        self._unchecked_weights = dict(weighted_parts)
        self.note = note
        self._said: defaultdict[Hashable, set[str]] = defaultdict(set)
        self._trials: defaultdict[tuple[str, Split], _Trial] = defaultdict(_Trial)

    def started(self, group: "Group") -> None:
        trial = self._trials[group.task, group.split]
        if trial.started < trial.size:
            trial.started += 1
            trial.unfinished.add(group.id)

    def dropped(self, group: "Group") -> None:
        trial = self._trials[group.task, group.split]
        if group.id in trial.unfinished:
            trial.unfinished.remove(group.id)
            trial.started -= 1

    def retried(self, episode: Episode) -> None:
        text = f"An episode of task {episode.task!r} failed, and is played again.\n{episode.reason}"
        self._say(("retried", episode.task), text)

    def finished(self, group: "Group") -> None:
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

    def _check_weights(self, group: "Group") -> None:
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
