"""Turns a step's scored groups into lessons: shaping, advantages, replay, and the updates that each takes part in.

Invariant: lessons depend on nothing but the groups of this step and the earlier ones, in their order. So a new teacher
that is shown the journal's batches has the state, and gives the lessons, that the first one did.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from msgspec.structs import asdict, replace

from rollwright.algorithms.algorithm import Algorithm
from rollwright.algorithms.shaping import Shaped, with_bonuses
from rollwright.orchestrator.curriculum import ask, finite, one_each, turn_advantages
from rollwright.orchestrator.groups import oldest_version
from rollwright.orchestrator.metrics import charged_to
from rollwright.types.episode import Episode, Groups, Metrics, TrainEpisode, episode_teaches
from rollwright.types.errors import RunError
from rollwright.types.turn import replace_turn


class BatchBuilder:
    def __init__(self, algorithm: Algorithm) -> None:
        self.metrics: Metrics = {}
        """Of the step that was closed last."""
        self._algorithm, run = algorithm, algorithm.run
        self._shaping = [(part.name, ask(part.name, part.build, run)) for part in algorithm.shaping]
        self._advantage = ask(algorithm.advantage.name, algorithm.advantage.build, run)
        self._replay: Any = ask(algorithm.replay.name, algorithm.replay.build, run) if algorithm.replay else None
        self._whole_batch = algorithm.advantage.traits.scope == "batch"
        self._streams = not (self._whole_batch or algorithm.replay or algorithm.minibatches * algorithm.passes > 1)
        self.stateful = any(
            part and part.stateful for part in (*algorithm.shaping, algorithm.advantage, algorithm.replay)
        )
        self._open: Groups = []
        self._version = 0
        """Of the weights that the open step starts from, if this teacher keeps state and so has seen every step."""

    def add(self, groups: Sequence[Sequence[Episode]]) -> Groups:
        """The lessons that need not wait for the rest of the step."""
        shaped = [self._shape(group) for group in groups]
        self._open += shaped
        return self._with_advantages(shaped) if self._streams else []

    def close_step(self) -> Groups:
        """The other lessons."""
        fresh, self._open = self._open, []
        rewards = [
            train_episode.reward for group in fresh for train_episode in group if train_episode.reward is not None
        ]
        self.metrics = {"shaped_reward": fmean(rewards) if rewards else None} if self._shaping else {}
        if self._streams:
            return []
        fresh = self._with_advantages(fresh)
        updates = self._replayed(self._algorithm.replay.name, fresh) if self._algorithm.replay else [fresh]
        self._version += 1
        return self._in_updates(updates)

    def _shape(self, group: Sequence[Episode]) -> list[TrainEpisode]:
        """A lesson's `advantages` start as the bonuses that shaping gives."""
        train_episodes = [
            TrainEpisode(**asdict(each), advantages=[0.0] * len(each.turns)) for each in group if episode_teaches(each)
        ]
        unshaped = [train_episode.reward or 0.0 for train_episode in train_episodes]
        for name, shape in self._shaping if train_episodes else ():
            with charged_to("shaping"):
                answers = one_each(name, ask(name, shape, train_episodes), train_episodes)
            for train_episode, answer in zip(train_episodes, answers, strict=True):
                _apply(name, train_episode, answer if isinstance(answer, Shaped) else Shaped(answer))
                if self._algorithm.advantage.traits.critic and any(train_episode.advantages):
                    raise RunError(
                        f"{name!r} gives a bonus on the advantage, which {self._algorithm.advantage.name!r} would take "
                        "for a reward on every token. Choose another `advantage`, or other `shaping`."
                    )
        _keep_failures_down(train_episodes, unshaped)
        return train_episodes

    @charged_to("advantage")
    def _with_advantages(self, groups: Groups) -> Groups:
        name, scored = self._algorithm.advantage.name, [group for group in groups if group]
        if self._whole_batch and scored:
            answers = one_each(name, ask(name, self._advantage, scored), scored)
        else:
            answers = [ask(name, self._advantage, group) for group in scored]
        for group, values in zip(scored, answers, strict=True):
            for train_episode, value in zip(group, one_each(name, values, group), strict=True):
                train_episode.advantages = with_bonuses(
                    turn_advantages(name, value, train_episode), train_episode.advantages
                )
        # One that is left out whole must not be recorded as trained on, nor take a place in a replay.
        return [[each for each in group if any(value is not None for value in each.advantages)] for group in groups]

    @charged_to("replay")
    def _replayed(self, name: str, fresh: Groups) -> list[Groups]:
        updates: list[Groups] = ask(name, self._replay, [group for group in fresh if group])
        if not _is_nested(updates, depth=3):
            raise RunError(
                f"{name!r} must return a list of updates, each a list of groups of the episodes it was given."
            )
        new = {train_episode.id for group in fresh for train_episode in group}
        old = {each.id: each for update in updates for group in update for each in group if each.id not in new}
        oldest = oldest_version(old.values())
        self.metrics |= {"replayed": len(old), "replay_lag_max": None if oldest is None else self._version - oldest}
        return updates

    def _in_updates(self, updates: list[Groups]) -> Groups:
        count = self._algorithm.minibatches
        # Groups with nothing to teach go last, so that they leave no minibatch short of its share.
        ordered = [sorted(update, key=lambda group: not group) for update in updates]
        parts = [part for update in ordered for first in range(count) if (part := update[first::count])]
        return [
            [
                replace(train_episode, updates=tuple(range(n, len(parts) * self._algorithm.passes, len(parts))))
                for train_episode in group
            ]
            for n, part in enumerate(parts)
            for group in part
        ]


def _apply(name: str, train_episode: TrainEpisode, shaped: Shaped) -> None:
    train_episode.reward = finite(name, "reward", shaped.reward, train_episode)
    if shaped.rewards is not None:
        train_episode.rewards = {
            part: finite(name, "reward", value, train_episode) for part, value in shaped.rewards.items()
        }
    if shaped.turn_rewards is not None:
        train_episode.turns = [
            replace_turn(turn, reward=None if reward is None else finite(name, "turn reward", reward, train_episode))
            for turn, reward in zip(
                train_episode.turns, one_each(name, shaped.turn_rewards, train_episode.turns), strict=True
            )
        ]
    if shaped.bonus is not None:
        train_episode.advantages = with_bonuses(
            train_episode.advantages, turn_advantages(name, shaped.bonus, train_episode)
        )


def _keep_failures_down(train_episodes: list[TrainEpisode], unshaped: list[float]) -> None:
    """A failure that ends early escapes penalties, such as those on length. It must not overtake anyone by that."""
    for train_episode, own in zip(train_episodes, unshaped, strict=True):
        if train_episode.cause:
            rivals = [
                each for each, reward in zip(train_episodes, unshaped, strict=True) if not each.cause and reward >= own
            ]
            train_episode.reward = min(each.reward or 0.0 for each in [train_episode, *rivals])


def _is_nested(value: Any, depth: int) -> bool:
    if not depth:
        return isinstance(value, TrainEpisode)
    return isinstance(value, list | tuple) and all(_is_nested(item, depth - 1) for item in value)
