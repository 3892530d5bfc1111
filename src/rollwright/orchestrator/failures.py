"""The one rule for failures: the model never gains by failing, and is never blamed for the infrastructure.

Workers report the cause of a failure. Here it is decided whose doing that was, and what the episode counts as. The
answer goes into `Episode.reward`, which the gradient, the metrics, evaluations and the diagnosis all read.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy

from msgspec.structs import replace

from rollwright.config.task import Task
from rollwright.types.episode import MAX_REWARD, Episode
from rollwright.types.step import RewardsSeen

_NEVER_THE_MODELS = (None, "unavailable", "no_reward")


def is_models_doing(episode: Episode) -> bool:
    """Whether the episode failed in a way that one of its replies may have caused."""
    return episode.cause not in _NEVER_THE_MODELS and _has_replied(episode)


def _has_replied(episode: Episode) -> bool:
    return any(turn.train for turn in episode.turns)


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
        self._observe([each for each in episodes if each.status != "truncated" or _has_replied(each)])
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
        if not _has_replied(episode):  # Its reward functions had nothing of the model's to score.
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
