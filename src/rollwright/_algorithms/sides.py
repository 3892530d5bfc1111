"""Splits episodes into what advantages compare: each player's side of an episode, and that side's moves.

An episode with no players has one side. A player is only ever compared with itself.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rollwright._algorithms.baselines import reaches
from rollwright._records.episode import Episode, Turn
from rollwright._records.lesson import TurnAdvantage

Group = Sequence[Episode]
Advantages = list[list[TurnAdvantage]]
"""For each episode of a group, and each of its turns."""


@dataclass(frozen=True)
class Side:
    episode: Episode
    player: str | None
    place: tuple[int, int]
    """Of the group in the batch, and of the episode in the group."""
    turns: list[int]
    """Those that are trained."""
    reward: float

    @property
    def peers(self) -> tuple[int, str | None]:
        """The same for this player's sides throughout the group."""
        return self.place[0], self.player

    @property
    def role(self) -> tuple[str, str | None]:
        return self.episode.task, self.player


@dataclass(frozen=True)
class Move:
    side: Side
    number: int
    """Its place among the side's."""
    reward: float
    """The turn's own. The last move also gets whatever else is in the side's total."""
    future: float
    """The discounted sum of this reward and the side's later ones."""

    @property
    def turn(self) -> Turn:
        return self.side.episode.turns[self.side.turns[self.number]]


def reward_of(player: str | None, episode: Episode) -> float:
    """The shared parts plus the player's own turn rewards."""
    assert episode.reward is not None
    if episode.cause:  # A failure counts against every player.
        return episode.reward
    return episode.reward - math.fsum(turn.reward or 0.0 for turn in episode.turns if turn.player != player)


def sides_of(groups: Sequence[Group]) -> list[Side]:
    sides = []
    for group_number, group in enumerate(groups):
        for number, episode in enumerate(group):
            turns: dict[str | None, list[int]] = {}
            for index, turn in enumerate(episode.turns):
                if turn.train:
                    turns.setdefault(turn.player, []).append(index)
            place = group_number, number
            sides += [
                Side(episode, name, place, own, _side_reward(name, episode, group)) for name, own in turns.items()
            ]
    return sides


def _side_reward(player: str | None, episode: Episode, group: Group) -> float:
    """The totals of a zero-sum game hide its losses, so a player could otherwise do better by breaking off the game."""
    if not episode.cause or player is None:
        return reward_of(player, episode)
    rivals = [each for each in group if not each.cause and reaches(each.reward or 0.0, episode.reward or 0.0)]
    return min(reward_of(player, each) for each in [episode, *rivals])


def moves_of(sides: Iterable[Side], gamma: float = 1.0) -> list[Move]:
    moves: list[Move] = []
    for side in sides:
        rewards = [side.episode.turns[index].reward or 0.0 for index in side.turns[:-1]]
        rewards.append(side.reward - math.fsum(rewards))
        future, backwards = 0.0, []
        for number, reward in reversed(list(enumerate(rewards))):
            future = reward + gamma * future
            backwards.append(Move(side, number, reward, future))
        moves += reversed(backwards)
    return moves


def laid_out(
    groups: Sequence[Group], owners: Sequence[Side | Move], values: Iterable[TurnAdvantage]
) -> list[Advantages]:
    """Puts each value on the turns of its side, or the turn of its move."""
    advantages: list[Advantages] = [[[None] * len(episode.turns) for episode in group] for group in groups]
    for owner, value in zip(owners, values, strict=True):
        side = owner if isinstance(owner, Side) else owner.side
        group, episode = side.place
        for index in side.turns if isinstance(owner, Side) else [side.turns[owner.number]]:
            advantages[group][episode][index] = value
    return advantages
