"""What advantages are built from: the units that they compare, and the statistics that compare them.

An episode has one `PlayerEpisode` for each player that it trains, which is just one unless the agent names players.
Each of those has a `PlayerTurn` for each trained turn. A player is only ever compared with itself.

Every statistic gives exactly 0 for equal values or a single one. Otherwise rounding error, divided by a tiny standard
deviation, would become a gradient.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from rollwright.types.episode import Episode, TurnAdvantage
from rollwright.types.turn import Turn

T = TypeVar("T")

EpisodeGroup = Sequence[Episode]
"""The scored episodes of one example."""
Advantages = list[list[TurnAdvantage]]
"""[episode of a group][turn]"""

EPSILON = 1e-6
"""Added to a standard deviation before dividing by it."""


def is_flat(values: Sequence[float]) -> bool:
    """Whether the values are all equal, apart from rounding."""
    return math.isclose(min(values), max(values), rel_tol=1e-9, abs_tol=1e-12)


def reaches(value: float, threshold: float) -> bool:
    """`value >= threshold`, apart from rounding: adding and subtracting turn rewards may leave a success just short."""
    return value >= threshold or is_flat([value, threshold])


def centred(values: Sequence[float], weights: Sequence[int] | None = None) -> list[float]:
    """x - mean(x)"""
    if is_flat(values):
        return [0.0] * len(values)
    mean = fmean(values, weights)
    return [value - mean for value in values]


def variance(values: Sequence[float]) -> float:
    """The sample variance, which divides by n - 1."""
    return math.fsum(deviation * deviation for deviation in centred(values)) / max(len(values) - 1, 1)


def z_scores(values: Sequence[float]) -> list[float]:
    """(x - mean(x)) / std(x)"""
    std = math.sqrt(variance(values))
    return [deviation / (std + EPSILON) for deviation in centred(values)]


def population_z_scores(values: Sequence[float]) -> list[float]:
    """Z-scores with a variance that divides by n."""
    std = math.sqrt(variance(values) * (1 - 1 / len(values)))
    return [deviation / (std + EPSILON) for deviation in centred(values)]


def whitened(values: Sequence[float], tokens: Sequence[int]) -> list[float]:
    """Z-scores over tokens: each value counts once for each of its `tokens`."""
    if not any(tokens):
        return [0.0] * len(values)
    deviations = centred(values, tokens)
    squares = math.fsum(count * deviation * deviation for deviation, count in zip(deviations, tokens, strict=True))
    std = math.sqrt(squares / max(sum(tokens) - 1, 1) + 1e-8)
    return [deviation / std for deviation in deviations]


def per_key(
    statistic: Callable[[Sequence[float]], Sequence[T]], keyed_values: Iterable[tuple[Hashable, float]]
) -> list[T]:
    """Applies `statistic` to the values of each key separately. The results are in the order of the values."""
    pairs = list(keyed_values)
    values_by_key: defaultdict[Hashable, list[float]] = defaultdict(list)
    for key, value in pairs:
        values_by_key[key].append(value)
    results = {key: iter(statistic(values)) for key, values in values_by_key.items()}
    return [next(results[key]) for key, _ in pairs]


@dataclass(frozen=True)
class PlayerEpisode:
    """One player's share of an episode."""

    episode: Episode
    player: str | None
    group_index: int
    """Of the episode's group in the batch."""
    episode_index: int
    """Of the episode in its group."""
    turn_indices: list[int]
    """Of the player's trained turns in the episode."""
    reward: float

    @property
    def group_key(self) -> tuple[int, str | None]:
        """The same for this player in every episode of the group."""
        return self.group_index, self.player

    @property
    def task_key(self) -> tuple[str, str | None]:
        """The same for this player in every episode of the task."""
        return self.episode.task, self.player


@dataclass(frozen=True)
class PlayerTurn:
    """One trained turn."""

    owner: PlayerEpisode
    number: int
    """How many trained turns the player had before it."""
    reward: float
    """The turn's own reward. The player's last turn also gets the rest of the player's total."""
    reward_to_go: float
    """The return: the discounted sum of this reward and the player's later ones."""

    @property
    def turn(self) -> Turn:
        return self.owner.episode.turns[self.owner.turn_indices[self.number]]


def reward_of(player: str | None, episode: Episode) -> float:
    """The episode's reward without the turn rewards of other players."""
    assert episode.reward is not None
    if episode.cause:  # A failure counts against every player.
        return episode.reward
    return episode.reward - math.fsum(turn.reward or 0.0 for turn in episode.turns if turn.player != player)


def player_episodes(groups: Sequence[EpisodeGroup]) -> list[PlayerEpisode]:
    found = []
    for group_index, group in enumerate(groups):
        for episode_index, episode in enumerate(group):
            turns_by_player: defaultdict[str | None, list[int]] = defaultdict(list)
            for index, turn in enumerate(episode.turns):
                if turn.train:
                    turns_by_player[turn.player].append(index)
            for player, indices in turns_by_player.items():
                reward = _reward_within_group(player, episode, group)
                found.append(PlayerEpisode(episode, player, group_index, episode_index, indices, reward))
    return found


def _reward_within_group(player: str | None, episode: Episode, group: EpisodeGroup) -> float:
    """After a failure, a player gets no more than in any finished episode whose total is at least the failure's.

    The total of a zero-sum game hides who lost, so a losing player could otherwise gain by breaking off the game.
    """
    if not episode.cause or player is None:
        return reward_of(player, episode)
    finished = [other for other in group if not other.cause and reaches(other.reward or 0.0, episode.reward or 0.0)]
    return min(reward_of(player, other) for other in [episode, *finished])


def player_turns(episodes: Iterable[PlayerEpisode], gamma: float = 1.0) -> list[PlayerTurn]:
    """G_t = r_t + gamma * G_(t+1)"""
    turns: list[PlayerTurn] = []
    for owner in episodes:
        rewards = [owner.episode.turns[index].reward or 0.0 for index in owner.turn_indices[:-1]]
        rewards.append(owner.reward - math.fsum(rewards))
        backwards = []
        reward_to_go = 0.0
        for number in reversed(range(len(rewards))):
            reward_to_go = rewards[number] + gamma * reward_to_go
            backwards.append(PlayerTurn(owner, number, rewards[number], reward_to_go))
        turns += reversed(backwards)
    return turns


def for_each_turn(episodes: Sequence[PlayerEpisode], values: Iterable[T]) -> list[T]:
    """Repeats each episode's value for its turns, in the order of `player_turns`."""
    return [value for episode, value in zip(episodes, values, strict=True) for _ in episode.turn_indices]


def scatter(
    groups: Sequence[EpisodeGroup], episodes: Sequence[PlayerEpisode], values: Iterable[TurnAdvantage]
) -> list[Advantages]:
    """From a value for each of `player_turns(episodes)` to [group][episode][turn]. Untrained turns get None."""
    advantages: list[Advantages] = [[[None] * len(episode.turns) for episode in group] for group in groups]
    positions = [(episode, index) for episode in episodes for index in episode.turn_indices]
    for (episode, index), value in zip(positions, values, strict=True):
        advantages[episode.group_index][episode.episode_index][index] = value
    return advantages
