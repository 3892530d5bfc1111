"""Cuts a step's turns into micro-batches, keeping together those that share a prefix."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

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


def micro_batches(
    samples: Sequence[Sample], budget: int, *, branching: bool, stretch: bool = True
) -> list[list[Sample]]:
    """Each batch is a tree of at most `budget` tokens or, without `branching`, one plain sequence.

    A cut computes the prefix at that point again. So a batch may grow along one sequence or, with `stretch`, to twice
    that prefix, and is then cut where the prefix is shortest in its second half.
    """
    ordered = [samples[index] for index in depth_first_order([sample.inputs for sample in samples])]
    shared = [0, *(shared_prefix(one.inputs, other.inputs) for one, other in pairwise(ordered))]
    batches, start = [], 0
    while start < len(ordered):
        size, stop = len(ordered[start].inputs), start + 1
        while stop < len(ordered):
            size += len(ordered[stop].inputs) - shared[stop]
            limit = max(budget, 2 * shared[stop]) if stretch else budget
            if size > len(ordered[stop].inputs) and not (branching and size <= limit):
                stop = min(range(stop, (start + stop) // 2, -1), key=shared.__getitem__) if branching else stop
                break
            stop += 1
        batches.append(ordered[start:stop])
        start = stop
    return batches
