"""Merges a step's turns into one tree of tokens, and cuts it into micro-batches that keep shared prefixes together.

Only what is new in a turn is read, so time and memory are linear in an episode's length.
"""

import gc
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from rollwright.model.images import ImageInput, ImageMismatch
from rollwright.model.model import PolicyModel
from rollwright.model.parallelize import checkpoint_activations
from rollwright.types.episode import TrainEpisode
from rollwright.types.errors import RunError
from rollwright.types.images import PlacedImage, first_key, keyed
from rollwright.types.token_tree import Prefix, PrefixTree, sort_prefixes
from rollwright.types.tokens import TreePath
from rollwright.types.turn import BaseFinder, Turn, shared_length


@dataclass(eq=False)
class Sample:
    """A turn to train on."""

    turn: Turn
    advantage: float | list[float]
    episode: str = ""
    reward: float = 0.0
    number: int = 0
    """Its index in the step, which is the same on every rank."""
    train_episode: int = 0
    """The number of its episode's first sample. Unlike `episode`, it tells apart the copies that a replay may make."""
    weight: float = 1.0
    """On each of its tokens' losses."""
    start: list[float] | None = None
    """Its log-probabilities under the weights at the start of the step, if those are about to change."""
    values: list[float] = field(default_factory=list)
    targets: list[float] = field(default_factory=list)
    inputs: Prefix = field(init=False, repr=False)
    """Set by `StepTree`: the prompt, with a key for each image token, and the reply without its last token."""
    images: Mapping[int, ImageInput] = field(init=False, repr=False)
    """Set by `StepTree`: the images of the whole step, by the key of their first token."""


Batch = Sequence[Sample]


class _AddedTurn(NamedTuple):
    turn: Turn
    inputs: Prefix
    image_ends: TreePath[int]
    """For each image of the prompt, the position after its last placeholder."""


class StepTree:
    """Gives samples their `inputs`. Samples that share a micro-batch must come from one `StepTree`."""

    def __init__(self, policy_model: PolicyModel | None = None) -> None:
        """`policy_model` checks and lays out the images. Turns without any need none."""
        self._policy_model = policy_model
        self._prefixes = PrefixTree()
        self._images: dict[int, ImageInput] = {}

    def add_group(self, samples: Sequence[Sample], group: Sequence[TrainEpisode]) -> None:
        train_episodes = {train_episode.id: train_episode for train_episode in group}
        for episode_id, own_samples in groupby(samples, key=lambda sample: sample.episode):
            train_episode = train_episodes[episode_id]
            try:
                self.add_episode(own_samples, train_episode.images)
            except ImageMismatch as error:
                raise error.in_task(train_episode.task) from error

    def add_episode(self, samples: Iterable[Sample], files: Mapping[str, bytes]) -> None:
        """Each turn goes on from an earlier one that shares a segment of its prompt, or else from the one before."""
        root = _AddedTurn(Turn(), self._prefixes.root, TreePath())
        added: list[_AddedTurn] = []
        bases = BaseFinder()
        for sample in samples:
            base = bases.add(sample.turn)
            added.append(self._add_turn(sample.turn, root if base is None else added[base], files))
            sample.inputs, sample.images = added[-1].inputs, self._images

    def _add_turn(self, turn: Turn, base: _AddedTurn, files: Mapping[str, bytes]) -> _AddedTurn:
        known, known_images = _shared_with(base, turn)
        ids = turn.prompt.tolist(known)
        images = [replace(image, start=image.start - known) for image in turn.prompt_images.tolist(known_images)]
        self._add_images(turn, ids, images, files)
        keys = np.array([*keyed(ids, images), *turn.reply.ids[:-1]], dtype=np.int64)
        placeholders = known + np.flatnonzero(keys < 0)
        image_ends = [int(placeholders[count - 1]) + 1 for count in accumulate(image.tokens for image in images)]
        inputs = self._prefixes.extend(self._prefixes.cut(base.inputs, known), keys)
        return _AddedTurn(turn, inputs, base.image_ends.cut(known_images).extended(image_ends))

    def _add_images(self, turn: Turn, ids: list[int], images: list[PlacedImage], files: Mapping[str, bytes]) -> None:
        """`ids` and `images` are what is new in the turn's prompt."""
        if not self._policy_model:
            return
        try:
            checked = self._policy_model.sequence_images(ids, images, files)
        except ImageMismatch:
            # The user should read the counts and positions of the whole prompt.
            self._policy_model.sequence_images(turn.prompt_ids, turn.images, files)
            raise
        self._images.update((first_key(image.digest), image) for image in checked.images)


def text_samples(turns: Iterable[Turn]) -> list[Sample]:
    """Samples on a tree of their own, for scoring turns that have no images."""
    samples = [Sample(turn, 0.0) for turn in turns]
    StepTree().add_episode(samples, {})
    return samples


def _shared_with(base: _AddedTurn, turn: Turn) -> tuple[int, int]:
    """How many leading tokens and images two prompts share. Equal placeholders may stand for different images."""
    tokens = shared_length(base.turn.prompt, turn.prompt)
    images = shared_length(base.turn.prompt_images, turn.prompt_images)
    while images and base.image_ends[images - 1] > tokens:
        images -= 1
    for placed in (base.turn.prompt_images, turn.prompt_images):
        if images < len(placed):
            tokens = min(tokens, placed[images].start)
    return tokens, images


class _SortedSamples:
    """Samples in depth-first order. A micro-batch is a range of them, so cutting needs their lengths only."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        order, self._shared = sort_prefixes([sample.inputs for sample in samples])
        self.samples = [samples[index] for index in order]
        self._lengths = [sample.inputs.length for sample in self.samples]

    def tree_tokens(self, batch: slice) -> int:
        return sum(self._lengths[batch]) - sum(self._shared[batch][1:])

    def cut(self, budget: int, *, branching: bool, stretch: bool) -> list[slice]:
        lengths, shared = self._lengths, self._shared
        batches, start = [], 0
        while start < len(lengths):
            size, stop = lengths[start], start + 1
            while stop < len(lengths):
                size += lengths[stop] - shared[stop]
                limit = max(budget, 2 * shared[stop]) if stretch else budget
                is_one_sequence = size == lengths[stop]
                if not is_one_sequence and not (branching and size <= limit):
                    if branching:
                        stop = min(range(stop, (start + stop) // 2, -1), key=shared.__getitem__)
                    break
                stop += 1
            batches.append(slice(start, stop))
            start = stop
        return batches


def tree_tokens(batch: Batch) -> int:
    return _SortedSamples(batch).tree_tokens(slice(None))


def micro_batches(samples: Batch, budget: int, *, branching: bool, stretch: bool = True) -> list[list[Sample]]:
    """Each batch is a tree of at most `budget` tokens or, without `branching`, one plain sequence.

    A cut computes the prefix at that point again. So a batch may grow along one sequence or, with `stretch`, to twice
    that prefix, and is then cut where the prefix is shortest in its second half.
    """
    ordered = _SortedSamples(samples)
    return [ordered.samples[batch] for batch in ordered.cut(budget, branching=branching, stretch=stretch)]


def plan_rounds(samples: Batch, budget: int, ranks: int, *, branching: bool, stretch: bool) -> list[list[list[Sample]]]:
    """The fewest rounds that the budget allows. A round has a micro-batch for each rank, which may be empty.

    All ranks wait at every layer for the slowest, so batches of like size go together.
    """
    if ranks == 1:
        return [[batch] for batch in micro_batches(samples, budget, branching=branching, stretch=stretch)]
    ordered = _SortedSamples(samples)

    def cut(tokens: int) -> list[slice]:
        return ordered.cut(tokens, branching=branching, stretch=stretch)

    slots = -(-len(cut(budget)) // ranks) * ranks
    # The smallest batches that need no further round leave the fewest ranks idle.
    smallest = bisect_left(range(budget), True, lo=1, key=lambda tokens: len(cut(tokens)) <= slots)
    batches = [ordered.samples[batch] for batch in sorted(cut(smallest), key=ordered.tree_tokens, reverse=True)]
    while len(batches) % ranks:
        batches.append([])
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]


class Budget:
    """How many tokens go through the model at once, and what gives way when they do not fit."""

    def __init__(self, policy_model: PolicyModel, tokens: int | None) -> None:
        self.tokens = tokens or (512 if policy_model.device.type == "cpu" else 8192)
        self._policy_model, self._process_group = policy_model, policy_model.process_group
        # Ranks that ran out of memory start again with a given size, which stretching would undo.
        self._stretch = tokens is None or self._process_group.size == 1

    def split(self, samples: Batch) -> list[list[Sample]]:
        """This rank's micro-batch of each round."""
        ranks = self._process_group.size
        rounds = plan_rounds(samples, self.tokens, ranks, branching=self._branching, stretch=self._stretch)
        return [batches[self._process_group.rank] for batches in rounds]

    def fills_a_round(self, samples: Batch) -> bool:
        if self._process_group.size == 1:
            return bool(samples)
        batches = micro_batches(samples, self.tokens, branching=self._branching, stretch=self._stretch)
        return len(batches) >= self._process_group.size

    def shrink(self, failed: Batch) -> str:
        """Makes sure that the batch that did not fit is never tried again as it was, and says how."""
        size = tree_tokens(failed)
        if self._process_group.size > 1:  # The other ranks are halfway through the same pass, and cannot go back.
            raise MemoryError(f"{size} tokens did not fit")
        gc.collect()
        torch.cuda.empty_cache()
        if size > max(sample.inputs.length for sample in failed):
            self.tokens = max(1, min(self.tokens, size) // 2)
            self._stretch = False
            return (
                f"The learner ran out of memory on {size} tokens, and goes on with `micro_batch_tokens` at "
                f"{self.tokens}. The gradient is the same."
            )
        if checkpoint_activations(self._policy_model.module):
            return (
                f"The learner ran out of memory on one sequence of {size} tokens, and goes on with "
                "`activation_checkpointing`. The gradient is the same."
            )
        raise RunError(
            f"The learner ran out of memory on one sequence of {size} tokens, which cannot be split. Lower "
            "`cache_tokens`, or use a device with more memory, and the same command resumes the run. In a new run, "
            "lower the task's `max_context`, set `lora`, or choose a smaller model."
        )

    @property
    def _branching(self) -> bool:
        return not self._policy_model.unshared_because
