"""Measures each pool's speed, and divides groups among pools so that the last one finishes soonest."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollwright.types.episode import Episode
from rollwright.types.token_tree import depth_first_order, shared_prefix

# How much work an episode is, and how fast each pool does it.
#
# A sampler's busy seconds are `a * prefill tokens + b * decode tokens + c * decoding steps`. The last term is what
# makes a token cheaper in a larger batch.


Array = NDArray[np.float64]

_TYPICAL = np.array([0.05, 0.5, 4.0])
"""The proportions of a, b and c that are assumed until the measurements can tell them apart."""
_PRIOR_WEIGHT = 1e-4
_MIN_REPORTS = 3
"""In a round, for each sampler."""
_SURPRISE = 1.5
_MEMORY, _MEMORY_AFTER_SURPRISE = 0.7, 0.005
"""The weight that a pool's earlier reports keep after a round."""


class Work(NamedTuple):
    prefill_tokens: float
    decode_tokens: float


class Speed(NamedTuple):
    """In seconds."""

    prefill_token: float
    decode_token: float
    step: float


def group_work(episodes: Sequence[Episode]) -> Work:
    """Each distinct prefix is computed once, and a token that was decoded needs no prefill in a later turn."""
    sequences, replies = [], []
    for episode in episodes:
        parents = {turn.parent for turn in episode.turns}
        for index, last in enumerate(episode.turns):
            if index in parents:
                continue  # A later turn holds all its tokens.
            sequences.append(np.array(last.prompt_ids + last.token_ids, dtype=np.int64))
            replies.append(np.zeros(len(sequences[-1]), dtype=bool))
            place: int | None = index
            while place is not None:
                turn = episode.turns[place]
                replies[-1][len(turn.prompt_ids) : len(turn.prompt_ids) + len(turn.token_ids)] = True
                place = turn.parent
    prefill, previous = 0, np.empty(0, dtype=np.int64)
    for index in depth_first_order(sequences):
        prefill += int(np.count_nonzero(~replies[index][shared_prefix(previous, sequences[index]) :]))
        previous = sequences[index]
    return Work(prefill, sum(len(turn.token_ids) for episode in episodes for turn in episode.turns))


class Speeds:
    """Least squares over the samplers' reports. What a pool's own reports leave open comes from those of all pools.

    Reports age by rounds, in each of which the groups in flight are replaced once. So however long a step takes, the
    fit sees all of it: the prefill at its start as well as the decoding at its end.
    """

    def __init__(self) -> None:
        self._earlier: dict[str, Array] = defaultdict(_no_moments)
        self._this_round: dict[str, Array] = defaultdict(_no_moments)
        self._turnover, self._reports = 0.0, 0

    def observe(self, pool: str, busy_seconds: float, work: Work, batch: int) -> None:
        row = np.array([*work, work.decode_tokens / batch, busy_seconds])
        self._this_round[pool] += np.outer(row[:3], row)
        self._reports += 1

    def age(self, turnover: float, sizes: Mapping[str, int]) -> None:
        """That share of the groups in flight has finished."""
        self._turnover += turnover
        if self._turnover < 0.99 or self._reports < _MIN_REPORTS * sum(sizes.values()):
            return
        known = _fit(self._earlier, sizes)
        for pool in [*self._earlier | self._this_round]:
            recent = self._this_round.pop(pool, _no_moments())
            changed = pool in known and recent.any() and not 1 / _SURPRISE < _slowdown(recent, known[pool]) < _SURPRISE
            self._earlier[pool] = self._earlier[pool] * (_MEMORY_AFTER_SURPRISE if changed else _MEMORY) + recent
        self._turnover, self._reports = 0.0, 0

    def fit(self, sizes: Mapping[str, int]) -> dict[str, Speed]:
        """For pools with these numbers of samplers. Empty until some work has been reported."""
        moments = {pool: self._earlier[pool] + self._this_round[pool] for pool in [*self._earlier | self._this_round]}
        return {pool: Speed(*speed.tolist()) for pool, speed in _fit(moments, sizes).items()}


def _no_moments() -> Array:
    """Sums of products: each of the three amounts, times each of them and the seconds."""
    return np.zeros((3, 4))


def _slowdown(moments: Array, speed: Array) -> float:
    """The factor on `speed` that best explains the reports."""
    return float(speed @ moments[:, 3] / (speed @ moments[:, :3] @ speed + 1e-30))


def _fit(moments: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
    everyone = sum(moments.values(), _no_moments())
    if not everyone[:, 3].any():
        return {}
    pull = _PRIOR_WEIGHT * (np.diag(everyone) + 1e-6)
    common = _non_negative_fit(everyone, _TYPICAL * _slowdown(everyone, _TYPICAL), pull)
    total = sum(sizes.values())
    return {
        pool: _non_negative_fit(moments.get(pool, _no_moments()), common, pull * size / total)
        for pool, size in sizes.items()
    }


def _non_negative_fit(moments: Array, prior: Array, pull: Array) -> Array:
    """A ridge regression toward `prior`. With three unknowns, it can try every choice of which are zero."""
    gram, target = moments[:, :3] + np.diag(pull), moments[:, 3] + pull * prior
    best = np.zeros(3)
    for free in (list(free) for count in (3, 2, 1) for free in combinations(range(3), count)):
        fit = np.zeros(3)
        fit[free] = np.linalg.solve(gram[np.ix_(free, free)], target[free])
        if fit.min() >= 0 and fit @ target > best @ target:
            best = fit
    return best


# Divides groups among pools so that the last pool finishes soonest.
#
# Between two pools, line the tasks up by how much better they suit the first, and cut the line where both finish
# together. With more pools, repeat that over pairs until it gains nothing.


_MAX_ROUNDS = 12
# Costs are estimates, so a task goes to a pool that suits it less only for a clear gain.
_SPLIT_PENALTY = 1.05


@dataclass(frozen=True)
class Demand:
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


class Placement:
    def __init__(self, demands: Mapping[str, Demand], speeds: Mapping[str, Speed], sizes: Mapping[str, int]) -> None:
        self._demands, self._speeds, self._sizes = demands, speeds, sizes
        self.groups: dict[str, Counter[str]] = {pool: Counter() for pool in sizes}
        """By pool and task."""
        for task, demand in demands.items():
            pool = demand.pool or min(sizes, key=lambda pool: self._seconds(pool, {task: demand.groups}))
            self.groups[pool][task] = demand.groups
        for _ in range(_MAX_ROUNDS):
            if not sum(self._rebalance(*pair) for pair in combinations(sizes, 2)):
                break

    def _seconds(self, pool: str, groups: Mapping[str, int]) -> float:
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
        both = self.groups[first] + self.groups[second]

        def disadvantage(task: str) -> float:
            return self._seconds(first, {task: both[task]}) / (self._seconds(second, {task: both[task]}) + 1e-12)

        connection = sorted((task for task in both if not self._demands[task].pool), key=disadvantage)
        bounds = [0, *accumulate(both[task] for task in connection)]
        pinned = Counter({task: both[task] for task in both if self._demands[task].pool == first})

        def before(cut: int) -> Counter[str]:
            return pinned + Counter(
                {task: min(both[task], cut - at) for task, at in zip(connection, bounds, strict=False)}
            )

        def times(taken: Counter[str]) -> tuple[float, float]:
            return self._seconds(first, taken), self._seconds(second, both - taken)

        def cost(taken: Counter[str]) -> float:
            return max(times(taken)) * (_SPLIT_PENALTY if taken & (both - taken) else 1)

        def first_is_later(cut: int) -> bool:
            one, other = times(before(cut))
            return one >= other

        even = bisect_left(range(bounds[-1]), True, key=first_is_later)
        best = min(map(before, sorted({*bounds, even, max(even - 1, 0)})), key=cost)
        if cost(best) >= 0.999 * cost(self.groups[first]):
            return False
        self.groups[first], self.groups[second] = best, both - best
        return True
