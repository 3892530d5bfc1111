"""Ways to compare rewards. Equal or lone ones give exactly 0, not float residue over a tiny deviation."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean
from typing import TypeVar

from rollwright._records.episode import Episode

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
