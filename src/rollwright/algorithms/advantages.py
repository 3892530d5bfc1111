"""Advantages: how much better than the rest of its group each episode, or each of its turns, did."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from itertools import takewhile
from statistics import fmean, median
from typing import Annotated, Any, TypeVar

from pydantic import Field, NonNegativeFloat, PositiveFloat

from rollwright.algorithms.components import RunInfo, Share, declare
from rollwright.types.episode import Episode, TurnAdvantage
from rollwright.types.turn import Turn

# Ways to compare rewards. Equal or lone ones give exactly 0, not float residue over a tiny deviation.


Result = TypeVar("Result")

EPSILON = 1e-6


def is_flat(values: Sequence[float]) -> bool:
    return math.isclose(min(values), max(values), rel_tol=1e-9, abs_tol=1e-12)


def reaches(value: float, threshold: float) -> bool:
    """Adding turn rewards and taking them off again may leave a success just short."""
    return value >= threshold or is_flat([value, threshold])


def succeeded(episode: Episode, threshold: float) -> bool:
    """A failure is never a success, even where its reward is as high as the threshold."""
    return episode.reward is not None and not episode.cause and reaches(episode.reward, threshold)


def centred(values: Sequence[float], weights: Sequence[int] | None = None) -> list[float]:
    if is_flat(values):
        return [0.0] * len(values)
    mean = fmean(values, weights)
    return [value - mean for value in values]


def variance(values: Sequence[float]) -> float:
    return math.fsum(each * each for each in centred(values)) / max(len(values) - 1, 1)


def z_scores(values: Sequence[float]) -> list[float]:
    scale = math.sqrt(variance(values)) + EPSILON
    return [each / scale for each in centred(values)]


def population_z_scores(values: Sequence[float]) -> list[float]:
    """The variance divides by n, not n - 1."""
    scale = math.sqrt(variance(values) * (1 - 1 / len(values))) + EPSILON
    return [each / scale for each in centred(values)]


def whitened(values: Sequence[float], tokens: Sequence[int]) -> list[float]:
    """The z-scores, if each value were listed once for each of its tokens."""
    if not any(tokens):
        return [0.0] * len(values)
    deviations = centred(values, tokens)
    squares = math.fsum(count * each * each for each, count in zip(deviations, tokens, strict=True))
    scale = math.sqrt(squares / max(sum(tokens) - 1, 1) + 1e-8)
    return [each / scale for each in deviations]


def among_peers(
    compare: Callable[[Sequence[float]], Sequence[Result]], keyed_values: Iterable[tuple[Hashable, float]]
) -> list[Result]:
    """Compares each value with those that have the same key. The results keep the values' order."""
    pairs = list(keyed_values)
    peers: defaultdict[Hashable, list[float]] = defaultdict(list)
    for key, value in pairs:
        peers[key].append(value)
    results = {key: iter(compare(values)) for key, values in peers.items()}
    return [next(results[key]) for key, _ in pairs]


# Splits episodes into what advantages compare: each player's side of an episode, and that side's moves.
#
# An episode with no players has one side. A player is only ever compared with itself.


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


# How much better than its peers each episode did. Those that tell an episode's turns apart are in turn_advantages.
#
# An advantage takes a group's scored episodes. For each it gives a number, None to leave it out, or a list with a
# `TurnAdvantage` for each turn. One that needs the batch takes a list of groups, and gives a list of such answers.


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


@declare(compares_episodes=True, validate=_needs_a_middle)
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


# Advantages that count turns, or give each its own.


def _baseline_needs_peers(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if options["baseline"] and run.group_size == 1:
        return "its `baseline` is the group's mean and `group_size` is 1. Turn it off, or raise `group_size`."
    return None


@declare(scope="batch", validate=_baseline_needs_peers)
def reinforce_pp(groups: Sequence[Group], *, baseline: bool = False) -> list[Advantages]:
    """The reward still to come or, with `baseline`, the total less the group's mean. Whitened over all tokens."""
    sides = sides_of(groups)
    moves = moves_of(sides)
    if baseline:
        totals = among_peers(centred, ((side.peers, side.reward) for side in sides))
        values = [total for side, total in zip(sides, totals, strict=True) for _ in side.turns]
    else:
        values = [move.future for move in moves]
    return laid_out(groups, moves, whitened(values, [len(move.turn.token_ids) for move in moves]))


@declare(scope="batch")
def rebn(groups: Sequence[Group], *, gamma: Share = 1.0) -> list[Advantages]:
    """The reward still to come, normalised over all turns of the batch."""
    moves = moves_of(sides_of(groups), gamma)
    return laid_out(groups, moves, population_z_scores([move.future for move in moves]))


@declare(critic=True)
def gae(
    group: Group,
    *,
    gamma: Share = 1.0,
    lam: Share = 1.0,
    value_weight: NonNegativeFloat = 0.1,
    value_lr: PositiveFloat = 3e-3,
) -> Advantages:
    """Each token's reward. The learner's value head does the rest, with these options."""
    moves = moves_of(sides_of([group]))
    rewards = ([0.0] * (size - 1) + [move.reward] if (size := len(move.turn.token_ids)) else None for move in moves)
    return laid_out([group], moves, rewards)[0]


@declare(compares_episodes=True)
def gigpo(
    group: Group,
    *,
    gamma: Share = 0.95,
    step_weight: NonNegativeFloat = 1.0,
    scale: bool = False,
    similarity: Share = 1.0,
) -> Advantages:
    """The episode's advantage, plus the turn's among all those of the group that began with the same observation."""
    compare, sides = z_scores if scale else centred, sides_of([group])
    moves = moves_of(sides, gamma)
    totals = among_peers(compare, ((side.player, side.reward) for side in sides))
    by_episode = (total for side, total in zip(sides, totals, strict=True) for _ in side.turns)
    by_state = among_peers(compare, zip(_states(moves, similarity), (move.future for move in moves), strict=True))
    return laid_out([group], moves, (a + step_weight * b for a, b in zip(by_episode, by_state, strict=True)))[0]


def _states(moves: Sequence[Move], similarity: float) -> Iterator[tuple[str | None, str]]:
    """An observation stands for all later ones that are similar enough."""
    known: dict[str | None, dict[str, str]] = {}
    for move in moves:
        seen, states = _observation(move.turn), known.setdefault(move.side.player, {})
        if seen not in states:
            firsts = dict.fromkeys(states.values()) if similarity < 1 else ()
            states[seen] = next((first for first in firsts if _alike(first, seen, similarity)), seen)
        yield move.side.player, states[seen]


def _alike(one: str, other: str, similarity: float) -> bool:
    matcher = SequenceMatcher(None, one, other)
    return matcher.quick_ratio() >= similarity and matcher.ratio() >= similarity


def _observation(turn: Turn) -> str:
    """What the model was told since its last reply, leaving aside the system prompt and the ids of tool calls."""
    news = takewhile(lambda message: message.get("role") != "assistant", reversed(turn.messages))
    contents = [str(message.get("content")) for message in news if message.get("role") not in ("system", "developer")]
    return "\n".join(reversed(contents)) if contents else str(turn.prompt_ids)


@declare(compares_episodes=True)
def mapo(group: Group, *, gamma: Share = 0.85, alpha: Share = 0.5) -> Advantages:
    """Mixes the reward still to come, among turns of the same number, with the turn's own reward among all turns."""
    moves = moves_of(sides_of([group]), gamma)
    later = among_peers(population_z_scores, (((move.side.player, move.number), move.future) for move in moves))
    now = among_peers(population_z_scores, ((move.side.player, move.reward) for move in moves))
    return laid_out([group], moves, (alpha * a + (1 - alpha) * b for a, b in zip(later, now, strict=True)))[0]


@declare(compares_episodes=True)
def dr_mas(group: Group) -> Advantages:
    """GRPO for each player, in which an episode counts once for each of that player's turns."""
    moves = moves_of(sides_of([group]))
    return laid_out([group], moves, among_peers(z_scores, ((move.side.player, move.side.reward) for move in moves)))[0]


@declare(scope="batch")
def mars(groups: Sequence[Group]) -> list[Advantages]:
    """The reward still to come, less its mean over that player's turns in the batch."""
    moves = moves_of(sides_of(groups))
    return laid_out(groups, moves, among_peers(centred, ((move.side.role, move.future) for move in moves)))


_ALL = (grpo, dr_grpo, rloo, reinforce_pp, rebn, gae, mc_grpo, gdpo, tmn, gigpo, mapo, dr_mas, mars)


ADVANTAGES: dict[str, Callable[..., Any]] = {advantage.__name__: advantage for advantage in _ALL}
