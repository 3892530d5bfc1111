"""The router's cost model: how much work a group is, how fast each pool does it, and which pool should get it.

A sampler's busy seconds are `a * prefill tokens + b * decode tokens + c * decoding steps`. The last term is what makes
a token cheaper in a larger batch.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollwright.types.episode import Episode
from rollwright.types.token_tree import Prefix, PrefixTree
from rollwright.types.turn import BaseFinder

Array = NDArray[np.float64]

_TYPICAL = np.array([0.05, 0.5, 4.0])
"""The proportions of a, b and c that are assumed until the measurements can tell them apart."""
_PRIOR_WEIGHT = 1e-4
_MIN_REPORTS = 3
"""A round lasts until there are this many reports for each sampler."""
_MEMORY = 0.7
"""The weight that a pool's earlier reports keep after a round."""
_SURPRISE = 1.5
"""A pool that was this many times faster or slower than its fit has changed."""
_MEMORY_AFTER_SURPRISE = 0.005

_MAX_ROUNDS = 12
# Costs are estimates, so a task goes to a pool that suits it less only for a clear gain.
_SPLIT_PENALTY = 1.05


class Work(NamedTuple):
    prefill_tokens: float
    decode_tokens: float


class Speed(NamedTuple):
    """The seconds that each takes: a, b and c."""

    prefill_token: float
    decode_token: float
    step: float


def distinct_tokens(episodes: Sequence[Episode]) -> tuple[int, int]:
    """The tokens that a perfect prefix cache would compute: those first seen in a prompt, and those in a reply."""
    tree = PrefixTree()
    turns = [ends for episode in episodes for ends in _add_turns(tree, episode)]
    # Counted only now, because a later turn may split a node that an earlier one has added.
    seen = {tree.root}
    in_prompts = in_replies = 0
    for prompt, with_reply in turns:
        in_prompts += _visit(prompt, seen)
        in_replies += _visit(with_reply, seen)
    return in_prompts, in_replies


def _add_turns(tree: PrefixTree, episode: Episode) -> list[tuple[Prefix, Prefix]]:
    """Each turn's prompt, and that with its reply. Only what a turn does not share with an earlier one is read."""
    added: list[tuple[Prefix, Prefix]] = []
    bases = BaseFinder()
    for turn in episode.turns:
        known = tree.root
        if (base := bases.add(turn)) is not None:
            known = tree.cut(added[base][0], turn.prompt.shared_by_tree(episode.turns[base].prompt))
        prompt = tree.extend(known, np.array(turn.prompt.tolist(known.length), dtype=np.int64))
        added.append((prompt, tree.extend(prompt, np.array(turn.reply.ids, dtype=np.int64))))
    return added


def _visit(prefix: Prefix, seen: set[Prefix]) -> int:
    """Adds the prefix and its ancestors to `seen`, and returns how many tokens were not yet there."""
    node = prefix
    while node.parent and node not in seen:
        seen.add(node)
        node = node.parent
    return prefix.length - node.length


def group_work(episodes: Sequence[Episode]) -> Work:
    """Each distinct prefix is computed once, and a token that was decoded needs no prefill in a later turn."""
    in_prompts, _ = distinct_tokens(episodes)
    return Work(in_prompts, sum(len(turn.reply) for episode in episodes for turn in episode.turns))


class Speeds:
    """Least squares over the samplers' reports. What a pool's own reports leave open comes from those of all pools.

    Reports age by rounds, in each of which the groups in flight are replaced once. So however long a step takes, the
    fit sees all of it: the prefill at its start as well as the decoding at its end.
    """

    def __init__(self) -> None:
        self._earlier: dict[str, Array] = defaultdict(_no_moments)
        self._this_round: dict[str, Array] = defaultdict(_no_moments)
        self._turnover = 0.0
        self._reports = 0

    def observe(self, pool: str, busy_seconds: float, work: Work, batch: int) -> None:
        """Takes one report of a sampler that ran up to `batch` episodes at once."""
        row = np.array([*work, work.decode_tokens / batch, busy_seconds])
        self._this_round[pool] += np.outer(row[:3], row)
        self._reports += 1

    def age(self, turnover: float, sizes: Mapping[str, int]) -> None:
        """`turnover` is the share of the groups in flight that has finished since the last call."""
        self._turnover += turnover
        if self._turnover < 0.99 or self._reports < _MIN_REPORTS * sum(sizes.values()):
            return
        known = _fit(self._earlier, sizes)
        for pool in [*self._earlier | self._this_round]:
            recent = self._this_round.pop(pool, _no_moments())
            changed = pool in known and recent.any() and not 1 / _SURPRISE < _slowdown(recent, known[pool]) < _SURPRISE
            self._earlier[pool] = self._earlier[pool] * (_MEMORY_AFTER_SURPRISE if changed else _MEMORY) + recent
        self._turnover = 0.0
        self._reports = 0

    def fit(self, sizes: Mapping[str, int]) -> dict[str, Speed]:
        """For pools with these numbers of samplers. Empty until some work has been reported."""
        moments = {pool: self._earlier[pool] + self._this_round[pool] for pool in [*self._earlier | self._this_round]}
        return {pool: Speed(*speed.tolist()) for pool, speed in _fit(moments, sizes).items()}


def _no_moments() -> Array:
    """[3, 4]: X^T X beside X^T y, where a row of X is a report's three amounts of work, and y its seconds."""
    return np.zeros((3, 4))


def _slowdown(moments: Array, speed: Array) -> float:
    """The factor on `speed` that best explains the reports."""
    return float(speed @ moments[:, 3] / (speed @ moments[:, :3] @ speed + 1e-30))


def _fit(moments: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
    """Fits all pools together, and then each pool with that fit as its prior."""
    pooled = sum(moments.values(), _no_moments())
    if not pooled[:, 3].any():
        return {}
    ridge = _PRIOR_WEIGHT * (np.diag(pooled) + 1e-6)
    common = _non_negative_fit(pooled, _TYPICAL * _slowdown(pooled, _TYPICAL), ridge)
    total = sum(sizes.values())
    return {
        pool: _non_negative_fit(moments.get(pool, _no_moments()), common, ridge * size / total)
        for pool, size in sizes.items()
    }


def _non_negative_fit(moments: Array, prior: Array, ridge: Array) -> Array:
    """A ridge regression toward `prior`. With three unknowns, it can try every choice of which are zero."""
    gram = moments[:, :3] + np.diag(ridge)
    target = moments[:, 3] + ridge * prior
    unconstrained = np.linalg.solve(gram, target)
    if unconstrained.min() >= 0:
        return unconstrained.astype(np.float64)
    best = np.zeros(3)
    for free in map(list, [*combinations(range(3), 2), *combinations(range(3), 1)]):
        fit = np.zeros(3)
        fit[free] = np.linalg.solve(gram[np.ix_(free, free)], target[free])
        if fit.min() >= 0 and fit @ target > best @ target:
            best = fit
    return best


@dataclass(frozen=True)
class Demand:
    """The groups of one task that need a pool."""

    groups: int
    episodes: int
    """In each group."""
    work: Work
    """Of each episode."""
    pool: str | None
    """The only pool that may run it, if it is pinned."""


def episode_seconds(work: Work, speed: Speed) -> float:
    """What an episode adds to a batch that is running anyway."""
    return work.prefill_tokens * speed.prefill_token + work.decode_tokens * speed.decode_token


class PoolAssignment:
    """Divides groups among pools so that the last pool finishes soonest.

    For two pools, it sorts the tasks by how much better they suit the first, and cuts that list where both finish
    together. With more pools, it repeats that over pairs until it gains nothing.
    """

    def __init__(self, demands: Mapping[str, Demand], speeds: Mapping[str, Speed], sizes: Mapping[str, int]) -> None:
        self._demands = demands
        self._speeds = speeds
        self._sizes = sizes
        self.groups: dict[str, Counter[str]] = {pool: Counter() for pool in sizes}
        """By pool and task."""
        for task, demand in demands.items():
            pool = demand.pool or min(sizes, key=lambda pool: self._seconds(pool, {task: demand.groups}))
            self.groups[pool][task] = demand.groups
        for _ in range(_MAX_ROUNDS):
            improved = [self._rebalance(*pair) for pair in combinations(sizes, 2)]
            if not any(improved):
                break

    def _seconds(self, pool: str, groups: Mapping[str, int]) -> float:
        """How long the pool takes for so many groups of each task."""
        speed = self._speeds[pool]
        total = largest = steps = 0.0
        for task, count in groups.items():
            if count:
                demand = self._demands[task]
                seconds = demand.episodes * episode_seconds(demand.work, speed)
                total += count * seconds
                largest = max(largest, seconds)
                steps = max(steps, demand.work.decode_tokens)
        # One group cannot use two samplers, and the episodes of a batch share their decoding steps.
        return max(total / self._sizes[pool], largest) + steps * speed.step

    def _rebalance(self, first: str, second: str) -> bool:
        """Divides the groups of two pools between them again. Returns whether that gained anything."""
        both = self.groups[first] + self.groups[second]

        def disadvantage(task: str) -> float:
            return self._seconds(first, {task: both[task]}) / (self._seconds(second, {task: both[task]}) + 1e-12)

        movable = sorted((task for task in both if not self._demands[task].pool), key=disadvantage)
        bounds = [0, *accumulate(both[task] for task in movable)]
        pinned = Counter({task: both[task] for task in both if self._demands[task].pool == first})

        def before(cut: int) -> Counter[str]:
            """What the first pool gets, if it takes the first `cut` movable groups."""
            starts = zip(movable, bounds, strict=False)
            return pinned + Counter({task: min(both[task], cut - start) for task, start in starts})

        def times(taken: Counter[str]) -> tuple[float, float]:
            return self._seconds(first, taken), self._seconds(second, both - taken)

        def cost(taken: Counter[str]) -> float:
            splits_a_task = bool(taken & (both - taken))
            return max(times(taken)) * (_SPLIT_PENALTY if splits_a_task else 1)

        def first_is_later(cut: int) -> bool:
            one, other = times(before(cut))
            return one >= other

        even = bisect_left(range(bounds[-1]), True, key=first_is_later)
        best = min(map(before, sorted({*bounds, even, max(even - 1, 0)})), key=cost)
        if cost(best) >= 0.999 * cost(self.groups[first]):
            return False
        self.groups[first], self.groups[second] = best, both - best
        return True
