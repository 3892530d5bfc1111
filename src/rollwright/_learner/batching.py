"""Cuts a step's turns into micro-batches, keeping together those that share a prefix."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollwright._records.episode import Turn
from rollwright._records.tree import Ids, depth_first_order, shared_prefix


@dataclass(frozen=True)
class Sample:
    turn: Turn
    advantage: float
    inputs: Ids
    """The prompt and the reply without its last token, which predicts nothing."""

    @classmethod
    def of(cls, turn: Turn, advantage: float) -> "Sample":
        return cls(turn, advantage, np.array(turn.prompt_ids + turn.token_ids[:-1], dtype=np.int64))


def micro_batches(samples: Sequence[Sample], budget: int, *, branching: bool) -> list[list[Sample]]:
    """Each batch is a tree of at most `budget` tokens or, without `branching`, one plain sequence.

    A cut computes the prefix at that point again. So a batch may grow to twice that prefix before it is cut, and a
    sequence is never parted from the turn that it extends.
    """
    batches: list[list[Sample]] = []
    previous: Ids = np.empty(0, dtype=np.int64)
    size = 0
    for index in depth_first_order([sample.inputs for sample in samples]):
        sample = samples[index]
        shared = shared_prefix(previous, sample.inputs)
        size += len(sample.inputs) - shared
        fits = size == len(sample.inputs) or (branching and size <= max(budget, 2 * shared))
        if not (batches and fits):
            batches.append([])
            size = len(sample.inputs)
        batches[-1].append(sample)
        previous = sample.inputs
    return batches
