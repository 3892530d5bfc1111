"""How much better than its peers each episode did. Those that tell an episode's turns apart are in turn_advantages.

An advantage takes a group's scored episodes. For each it gives a number, None to leave it out, or a list with a
`TurnAdvantage` for each turn. One that needs the batch takes a list of groups, and gives a list of such answers.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean, median
from typing import Annotated, Any

from pydantic import Field

from rollwright._algorithms.baselines import EPSILON, among_peers, centred, is_flat, variance, z_scores
from rollwright._algorithms.options import Share
from rollwright._algorithms.parts import RunInfo, declare
from rollwright._algorithms.sides import Advantages, Group, Side, laid_out, sides_of
from rollwright._algorithms.turn_advantages import dr_mas, gae, gigpo, mapo, mars, rebn, reinforce_pp


@declare(compares_episodes=True)
def grpo(group: Group) -> Advantages:
    return _by_player(group, z_scores)


@declare(compares_episodes=True)
def dr_grpo(group: Group) -> Advantages:
    return _by_player(group, centred)


@declare(compares_episodes=True)
def rloo(group: Group) -> Advantages:
    """The reward less the mean of the others'."""
    return _by_player(group, lambda rewards: [each + each / max(len(rewards) - 1, 1) for each in centred(rewards)])


def _needs_a_middle(_: Mapping[str, Any], run: RunInfo) -> str | None:
    if run.group_size % 2:
        return None
    return (
        f"`group_size` is {run.group_size}. It leaves out the episode in the middle of each group, so the size must be "
        f"odd. Set `group_size` to {run.group_size + 1} to train on {run.group_size}."
    )


@declare(compares_episodes=True, objection=_needs_a_middle)
def mc_grpo(group: Group, *, limit: Annotated[float, Field(ge=1)] = 4.0) -> Advantages:
    """The distance from the median, over the median such distance. One episode that has the median is left out."""
    return _by_player(group, partial(_from_median, limit=limit))


def _from_median(rewards: Sequence[float], limit: float) -> list[float | None]:
    middle = median(rewards)
    distances = [0.0 if is_flat([reward, middle]) else reward - middle for reward in rewards]
    # With rewards of 0 and 1 the median distance is always 0.
    scale = max(median(map(abs, distances)), max(map(abs, distances)) / limit) + EPSILON
    left_out = distances.index(0.0) if 0.0 in distances else None
    return [None if index == left_out else distance / scale for index, distance in enumerate(distances)]


@declare(scope="batch", compares_episodes=True)
def gdpo(groups: Sequence[Group], *, run: RunInfo) -> list[Advantages]:
    """Each reward part is normalised in its group, and their weighted sum in the batch."""
    sides = sides_of(groups)
    parts = [(n, *part) for n, side in enumerate(sides) for part in _components(side, run)]
    scores = among_peers(z_scores, (((sides[n].peers, name), value) for n, name, _, value in parts))
    sums = [0.0] * len(sides)
    for (n, _, weight, _), score in zip(parts, scores, strict=True):
        sums[n] += weight * score
    for n, side in enumerate(sides):
        if side.episode.cause:  # The parts that a failure got before it failed must not lift it over anyone.
            rivals = [m for m, each in enumerate(sides) if each.peers == side.peers and each.reward >= side.reward]
            sums[n] = min(sums[m] for m in rivals)
    return laid_out(groups, sides, z_scores(sums))


def _components(side: Side, run: RunInfo) -> list[tuple[str | None, float, float]]:
    """Names, weights and values. The last is what no part accounts for, such as turn rewards and shaping."""
    weights = run.reward_weights.get(side.episode.task, {})
    # "function.key" is what another trainer's reward function only logs, unless it has a weight.
    counted = [(name, value) for name, value in side.episode.rewards.items() if name in weights or "." not in name]
    parts = [(name, weights.get(name, 1.0), value) for name, value in counted]
    rest = side.reward - math.fsum(weight * value for _, weight, value in parts)
    return [*parts, (None, 1.0, rest)]


@declare(scope="batch", compares_episodes=True)
def tmn(groups: Sequence[Group], *, group_share: Share = 0.8) -> list[Advantages]:
    """One scale for each task. Where few of a group do well, their advantages grow and the others' shrink."""
    sides = sides_of(groups)
    by_role: dict[object, dict[object, list[float]]] = {}
    for side in sides:
        by_role.setdefault(side.role, {}).setdefault(side.peers, []).append(side.reward)
    results = {}
    for peers in by_role.values():
        task_mean = fmean(reward for rewards in peers.values() for reward in rewards)
        scale = math.sqrt(fmean([variance(each) for each in peers.values() if len(each) > 1] or [0.0])) + EPSILON
        for key, rewards in peers.items():
            bar = group_share * fmean(rewards) + (1 - group_share) * task_mean
            boost = math.exp(0.5 - fmean(reward > bar for reward in rewards))
            results[key] = iter([each / scale * (boost if each > 0 else 1 / boost) for each in centred(rewards)])
    return laid_out(groups, sides, (next(results[side.peers]) for side in sides))


def imitation(group: Group) -> list[float | None]:
    return [None if episode.status == "failed" else 1.0 for episode in group]


def _by_player(group: Group, compare: Callable[[Sequence[float]], Sequence[float | None]]) -> Advantages:
    sides = sides_of([group])
    return laid_out([group], sides, among_peers(compare, ((side.player, side.reward) for side in sides)))[0]


_ALL = (grpo, dr_grpo, rloo, reinforce_pp, rebn, gae, mc_grpo, gdpo, tmn, gigpo, mapo, dr_mas, mars)
ADVANTAGES: dict[str, Callable[..., Any]] = {advantage.__name__: advantage for advantage in _ALL}
