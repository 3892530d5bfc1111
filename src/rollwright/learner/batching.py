"""Cuts a step's turns into micro-batches, keeping together those that share a prefix."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from rollwright.model.images import TEXT_ONLY, ImageMismatch, SequenceImages
from rollwright.model.model import PolicyModel
from rollwright.types.episode import TrainEpisode
from rollwright.types.images import keyed
from rollwright.types.token_tree import Ids, TokenTree, depth_first_order, shared_prefix
from rollwright.types.turn import Turn


@dataclass(eq=False)
class Sample:
    """A turn to train on."""

    turn: Turn
    advantage: float | list[float]
    episode: str = ""
    reward: float = 0.0
    number: int = 0
    """Its place in the step, which is the same on every rank."""
    train_episode: int = 0
    """The number of its lesson's first sample. Unlike `episode`, it tells apart the copies that a replay may make."""
    weight: float = 1.0
    """On each of its tokens' losses."""
    start: list[float] | None = None
    """Its log-probabilities under the weights at the start of the step, if those are about to change."""
    values: list[float] = field(default_factory=list)
    targets: list[float] = field(default_factory=list)
    sequence_images: SequenceImages = TEXT_ONLY

    @cached_property
    def inputs(self) -> Ids:
        """The prompt and the reply without its last token, which predicts nothing."""
        return np.array(keyed(self.turn.prompt_ids, self.turn.images) + self.turn.token_ids[:-1], dtype=np.int64)


def tree_tokens(batch: Sequence[Sample]) -> int:
    return len(TokenTree([sample.inputs for sample in batch]))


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


# Gives samples their images, before any of them goes through the model.


def set_sequence_images(policy_model: PolicyModel, samples: Sequence[Sample], group: Sequence[TrainEpisode]) -> None:
    train_episodes = {train_episode.id: train_episode for train_episode in group}
    for sample in samples:
        turn, train_episode = sample.turn, train_episodes[sample.episode]
        try:
            sample.sequence_images = policy_model.sequence_images(turn.prompt_ids, turn.images, train_episode.images)
        except ImageMismatch as error:
            raise error.in_task(train_episode.task) from error


# Shares samples out. In a round each rank takes one micro-batch, and all wait at every layer for the slowest.


def plan_rounds(
    samples: Sequence[Sample], budget: int, ranks: int, *, branching: bool, stretch: bool
) -> list[list[list[Sample]]]:
    """The fewest rounds that the budget allows, with batches of like size together. A batch may be empty."""

    def cut(tokens: int) -> list[list[Sample]]:
        return micro_batches(samples, tokens, branching=branching, stretch=stretch)

    places = -(-len(cut(budget)) // ranks) * ranks
    # The smallest batches that need no further round leave the fewest ranks idle.
    batches = cut(bisect_left(range(budget), True, lo=1, key=lambda tokens: len(cut(tokens)) <= places))
    batches.sort(key=tree_tokens, reverse=True)
    batches += [[]] * (-len(batches) % ranks)
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]
