"""What a sample of episodes says about a model."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

_Z = NormalDist().inv_cdf(0.975)


def mean_interval(rewards_by_example: Sequence[Sequence[float]]) -> tuple[float, float] | None:
    """A 95% interval for the mean reward on such examples. None if one example cannot tell.

    Episodes of one example are not independent, so the examples' means are the sample. When every mean is 0 or 1 it is
    Wilson's interval, which stays honest near 0 and 1, where the normal one shrinks to nothing.
    """
    means = [fmean(rewards) for rewards in rewards_by_example]
    count, mean = len(means), fmean(means)
    if set(means) <= {0, 1}:
        centre = (mean + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
        half = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
        return max(0.0, centre - half), min(1.0, centre + half)
    if count < 2:
        return None
    half = _student_t(count - 1) * stdev(means) / math.sqrt(count)
    return mean - half, mean + half


def pass_at(k: int, passes_by_example: Sequence[Sequence[bool]]) -> float | None:
    """The chance that one of `k` episodes passes, estimated without bias from all that were played."""
    chances = [
        1 - math.comb(passes.count(False), k) / math.comb(len(passes), k)
        for passes in passes_by_example
        if len(passes) >= k
    ]
    return fmean(chances) if chances else None


def _student_t(degrees: int) -> float:
    """The 97.5% point: from the table for few degrees of freedom, then by Fisher's expansion, to within 0.1%."""
    if degrees <= 4:
        return (12.706, 4.303, 3.182, 2.776)[degrees - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / degrees**power for power, term in enumerate(terms, start=1))
