"""Turns a step's scored groups into training episodes: shaping, advantages, replay, and the updates that each is in.

Invariant: the result depends only on the groups of this step and the earlier ones, in their order. So a new builder
that is shown the journal's batches has the same state, and gives the same batches, as the first one.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from msgspec.structs import asdict, replace

from rollwright.algorithms.algorithm import Algorithm
from rollwright.algorithms.shaping import Shaped, with_bonuses
from rollwright.orchestrator.components import ask, finite, one_each, turn_advantages
from rollwright.orchestrator.groups import oldest_version
from rollwright.orchestrator.logged import ComponentLog
from rollwright.orchestrator.metrics import charged_to
from rollwright.types.episode import Episode, Groups, Metrics, TrainEpisode, is_trainable
from rollwright.types.errors import RunError
from rollwright.types.turn import replace_turn


class BatchBuilder:
    def __init__(self, algorithm: Algorithm) -> None:
        self.metrics: Metrics = {}
        """Of the step that was closed last."""
        self._algorithm, run = algorithm, algorithm.run
        self._shaping = [(each.name, ask(each.name, each.build, run)) for each in algorithm.shaping]
        self._advantage = ask(algorithm.advantage.name, algorithm.advantage.build, run)
        self._replay: Any = ask(algorithm.replay.name, algorithm.replay.build, run) if algorithm.replay else None
        self._whole_batch = algorithm.advantage.traits.scope == "batch"
        self._streams = not (self._whole_batch or algorithm.replay or algorithm.minibatches * algorithm.passes > 1)
        self.stateful = any(
            each and each.stateful for each in (*algorithm.shaping, algorithm.advantage, algorithm.replay)
        )
        self._log = ComponentLog()
        self._open: Groups = []
        self._version = 0
        """Of the weights that the open step starts from, if this builder keeps state and so has seen every step."""

    def add(self, groups: Sequence[Sequence[Episode]]) -> Groups:
        """Returns the groups that can be learned without waiting for the rest of the step."""
        shaped = [self._shape(group) for group in groups]
        self._open += shaped
        return self._with_advantages(shaped) if self._streams else []

    def close_step(self) -> Groups:
        """Returns the groups that `add` has held back."""
        fresh, self._open = self._open, []
        rewards = [episode.reward for group in fresh for episode in group if episode.reward is not None]
        self.metrics = {"shaped_reward": fmean(rewards) if rewards else None} if self._shaping else {}
        updates: list[Groups] = []
        if not self._streams:
            fresh = self._with_advantages(fresh)
            updates = self._replayed(self._algorithm.replay.name, fresh) if self._algorithm.replay else [fresh]
            self._version += 1
        self.metrics |= self._log.take()
        return self._in_updates(updates)

    def _shape(self, group: Sequence[Episode]) -> list[TrainEpisode]:
        """An episode's `advantages` start as the bonuses that shaping gives."""
        episodes = [
            TrainEpisode(**asdict(each), advantages=[0.0] * len(each.turns)) for each in group if is_trainable(each)
        ]
        unshaped = [episode.reward or 0.0 for episode in episodes]
        for name, shape in self._shaping if episodes else ():
            with charged_to("shaping"), self._log.of("shaping"):
                answers = one_each(name, ask(name, shape, episodes), episodes)
            for episode, answer in zip(episodes, answers, strict=True):
                _apply(name, episode, answer if isinstance(answer, Shaped) else Shaped(answer))
                if self._algorithm.advantage.traits.critic and any(episode.advantages):
                    raise RunError(
                        f"{name!r} gives a bonus on the advantage, which {self._algorithm.advantage.name!r} would take "
                        "for a reward on every token. Choose another `advantage`, or other `shaping`."
                    )
        _keep_failures_down(episodes, unshaped)
        return episodes

    @charged_to("advantage")
    def _with_advantages(self, groups: Groups) -> Groups:
        name, scored = self._algorithm.advantage.name, [group for group in groups if group]
        with self._log.of("advantage"):
            if self._whole_batch and scored:
                answers = one_each(name, ask(name, self._advantage, scored), scored)
            else:
                answers = [ask(name, self._advantage, group) for group in scored]
        for group, values in zip(scored, answers, strict=True):
            for episode, value in zip(group, one_each(name, values, group), strict=True):
                episode.advantages = with_bonuses(turn_advantages(name, value, episode), episode.advantages)
        # One that is left out whole must not be recorded as trained on, nor take a place in a replay.
        return [[each for each in group if any(value is not None for value in each.advantages)] for group in groups]

    @charged_to("replay")
    def _replayed(self, name: str, fresh: Groups) -> list[Groups]:
        with self._log.of("replay"):
            updates: list[Groups] = ask(name, self._replay, [group for group in fresh if group])
        if not _is_nested(updates, depth=3):
            raise RunError(
                f"{name!r} must return a list of updates, each a list of groups of the episodes it was given."
            )
        new = {episode.id for group in fresh for episode in group}
        old = {each.id: each for update in updates for group in update for each in group if each.id not in new}
        oldest = oldest_version(old.values())
        self.metrics |= {"replayed": len(old), "replay_lag_max": None if oldest is None else self._version - oldest}
        return updates

    def _in_updates(self, updates: list[Groups]) -> Groups:
        count = self._algorithm.minibatches
        # Groups with nothing to learn from go last, so that they leave no minibatch short of its share.
        ordered = [sorted(update, key=lambda group: not group) for update in updates]
        minibatches = [update[first::count] for update in ordered for first in range(min(count, len(update)))]
        total = len(minibatches) * self._algorithm.passes
        groups = []
        for number, minibatch in enumerate(minibatches):
            in_each_pass = tuple(range(number, total, len(minibatches)))
            groups += [[replace(episode, updates=in_each_pass) for episode in group] for group in minibatch]
        return groups


def _apply(name: str, episode: TrainEpisode, shaped: Shaped) -> None:
    episode.reward = finite(name, "reward", shaped.reward, episode)
    if shaped.rewards is not None:
        episode.rewards = {part: finite(name, "reward", value, episode) for part, value in shaped.rewards.items()}
    if shaped.turn_rewards is not None:
        episode.turns = [
            replace_turn(turn, reward=None if reward is None else finite(name, "turn reward", reward, episode))
            for turn, reward in zip(episode.turns, one_each(name, shaped.turn_rewards, episode.turns), strict=True)
        ]
    if shaped.bonus is not None:
        episode.advantages = with_bonuses(episode.advantages, turn_advantages(name, shaped.bonus, episode))


def _keep_failures_down(episodes: list[TrainEpisode], unshaped: list[float]) -> None:
    """A failure that ends early escapes penalties, such as those on length. It must not overtake anyone by that."""
    for episode, own in zip(episodes, unshaped, strict=True):
        if episode.cause:
            rivals = [each for each, reward in zip(episodes, unshaped, strict=True) if not each.cause and reward >= own]
            episode.reward = min(each.reward or 0.0 for each in [episode, *rivals])


def _is_nested(value: Any, depth: int) -> bool:
    if not depth:
        return isinstance(value, TrainEpisode)
    return isinstance(value, list | tuple) and all(_is_nested(item, depth - 1) for item in value)
