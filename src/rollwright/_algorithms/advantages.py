"""How much better than its peers each turn did."""

import math
import statistics
from collections.abc import Callable, Sequence

from rollwright._records.episode import Episode

Estimator = Callable[[Sequence[float]], list[float]]


def grpo(rewards: Sequence[float]) -> list[float]:
    """Each reward's z-score in its group. Equal or lone rewards give exactly 0, not float residue over a tiny sd."""
    if math.isclose(min(rewards), max(rewards), rel_tol=1e-9, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean, sd = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (sd + 1e-6) for reward in rewards]


ESTIMATORS: dict[str, Estimator] = {"grpo": grpo}


def turn_advantages(group: Sequence[Episode], estimator: Estimator) -> dict[str, list[float | None]]:
    """A value for each trained turn of each scored episode. A player is compared with itself in the other episodes."""
    scored = [episode for episode in group if episode.reward is not None]
    advantages: dict[str, list[float | None]] = {episode.id: [None] * len(episode.turns) for episode in scored}
    players = {turn.player for episode in scored for turn in episode.turns if turn.train}
    for player in players:
        played = [episode for episode in scored if any(turn.train and turn.player == player for turn in episode.turns)]
        for episode, value in zip(played, estimator([_reward_of(player, e) for e in played]), strict=True):
            for index, turn in enumerate(episode.turns):
                if turn.train and turn.player == player:
                    advantages[episode.id][index] = value
    return advantages


def _reward_of(player: str | None, episode: Episode) -> float:
    """The shared parts plus the player's own turn rewards."""
    assert episode.reward is not None
    return episode.reward - math.fsum(turn.reward or 0.0 for turn in episode.turns if turn.player != player)
