"""Cuts a tree of samples into micro-batches, so that each distinct token is in one of them.

A micro-batch is a range of the tree's nodes, and ranges go last to first. All that a range sees outside itself is then
on one path, the ancestors of its first node, and all that depends on it has been through the backward pass. So memory
holds one micro-batch's activations and a `PathStore`. A token that joins the path is computed once more, without
gradients, as under activation checkpointing.
"""

import gc
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from rollwright.learner.batching import Batch, Sample, text_samples
from rollwright.learner.path_store import PathStore
from rollwright.model.images import BatchImages
from rollwright.model.model import PolicyModel
from rollwright.model.parallelize import checkpoint_activations
from rollwright.types.errors import RunError
from rollwright.types.token_tree import Ids, Prefix, TokenTree, TreeSection, shared_prefix, sort_prefixes
from rollwright.types.turn import Turn

# A shared prefix that is less than this share of a group's tokens costs less to repeat than to keep for the next group.
_WORTH_KEEPING = 0.02
_SMALLEST_BUDGET = 16


class SampleTree(TokenTree):
    def __init__(self, samples: Batch, *, last: Prefix | None = None, like: Sample | None = None) -> None:
        """`like` is any sample of the step, for when there are none."""
        super().__init__([sample.inputs for sample in samples], last=last)
        self.samples = samples
        self._images = (like or samples[0]).images

    @cached_property
    def _batch_images(self) -> BatchImages:
        return BatchImages.of_tree(self, self._images)

    def images_of(self, section: TreeSection) -> BatchImages:
        return BatchImages(self._batch_images.images, self._batch_images.shifts[:, section.nodes[section.depth :]])


class Prefill(NamedTuple):
    """A pass without gradients over the path from `start` to `stop`, which are lengths of the path."""

    start: int
    stop: int
    saves: list[int]
    """The lengths after which it saves the recurrent states."""


@dataclass(eq=False)
class MicroBatch:
    tree: SampleTree
    start: int
    stop: int
    indices: list[int]
    """Of the tree's samples that end in this range. Their first tokens may be on the path."""
    kept: int = 0
    """The length to which the path is cut first. The rest of it is in this range."""
    prefills: list[Prefill] = field(default_factory=list)
    stores: defaultdict[str, PathStore] = field(default_factory=lambda: defaultdict(PathStore))
    """The path of each model that runs on it."""
    idle_prefills: int = 0
    """How many more the busiest rank has, to which this one must lend its rows."""
    is_filler: bool = False

    @property
    def samples(self) -> list[Sample]:
        return [self.tree.samples[index] for index in self.indices]

    @property
    def tokens(self) -> int:
        return 0 if self.is_filler else self.stop - self.start

    def section(self) -> TreeSection:
        path = self.tree.ancestors(self.start)
        return self.tree.section(np.concatenate([path, np.arange(self.start, self.stop)]), len(path))


def whole(samples: Batch) -> MicroBatch:
    """All of them in one."""
    tree = SampleTree(samples)
    return MicroBatch(tree, 0, len(tree), list(range(len(samples))))


def filler() -> MicroBatch:
    """For a rank that has no work in a round, and still has to lend its rows to the others."""
    tree = SampleTree(text_samples([Turn(prompt_ids=[0, 0], token_ids=[0], logprobs=[0.0], versions=[0])]))
    return MicroBatch(tree, 0, len(tree), [], is_filler=True)


class Cutter:
    """Cuts the samples of one rank as they come. Between two calls it may keep a prefix on the path."""

    def __init__(self, *, recurrent: bool = False) -> None:
        self._recurrent = recurrent
        self._stores: defaultdict[str, PathStore] = defaultdict(PathStore)
        self._held: Prefix | None = None
        self._any_sample: Sample | None = None
        self._saved: list[int] = [0]
        """The lengths of the path from which a pass can go on."""

    @property
    def holds(self) -> bool:
        return self._held is not None

    def cut(self, samples: Batch, budget: int, hold: int = 0) -> list[MicroBatch]:
        """The first `hold` tokens, which all samples share and go on from, are left for a later call."""
        if not samples and not self._held:
            return []
        self._any_sample = samples[0] if samples else self._any_sample
        tree = SampleTree(samples, last=self._held, like=self._any_sample)
        path = tree.last_nodes(len(samples), len(tree)) if self._held else np.empty(0, dtype=np.int64)
        self._held = samples[0].prefixes.cut(samples[0].inputs, hold) if hold else None
        bounds = _bounds(tree.positions, hold, budget)
        range_of = np.searchsorted(bounds, np.arange(len(tree)), side="right")
        # The nodes from which another range goes on.
        is_joint = np.zeros(len(tree), dtype=bool)
        is_joint[tree.parents[(tree.parents >= 0) & (range_of != range_of[tree.parents])]] = True
        ending: defaultdict[int, list[int]] = defaultdict(list)
        for index in range(len(samples)):
            ending[range_of[tree.last_nodes(index, 1)[0]]].append(index)
        batches = []
        for number, (start, stop) in reversed(list(enumerate(pairwise(bounds), 1))):
            kept = int(np.searchsorted(path, start))
            path = tree.ancestors(start)
            prefills = self._prefills(kept, (np.flatnonzero(is_joint[path]) + 1).tolist(), budget)
            batches.append(MicroBatch(tree, start, stop, ending[number], kept, prefills, self._stores))
        return batches

    def _prefills(self, kept: int, joints: list[int], budget: int) -> list[Prefill]:
        """The passes that extend a path of `kept` tokens, and give it a state at each of the `joints`."""
        if self._recurrent:
            saved = self._saved = [length for length in self._saved if length <= kept]
            missing = sorted(set(joints) - set(saved))
        else:  # Attention goes on from any token.
            saved, missing = [kept], [length for length in joints[-1:] if length > kept]
        prefills = []
        while missing:
            start = saved[bisect_left(saved, missing[0]) - 1]
            saves = [length for length in missing if length <= start + budget] or [start + budget]
            prefills.append(Prefill(start, saves[-1], saves))
            missing = [length for length in missing if length > saves[-1]]
            saved[:] = sorted(saved + saves)
        return prefills


def _bounds(positions: Ids, first: int, budget: int) -> list[int]:
    """Of ranges from node `first` on. Each is at least half full, and starts where the path is shortest."""
    bounds = [len(positions)]
    while bounds[-1] - first > budget:
        earliest = bounds[-1] - budget
        bounds.append(earliest + int(positions[earliest : earliest + budget // 2 + 1].argmin()))
    return [first, *reversed(bounds)]


class _SortedSamples:
    """Samples in depth-first order, in which the tokens of any run of them follow from their lengths."""

    def __init__(self, samples: Batch) -> None:
        order, self.shared = sort_prefixes([sample.inputs for sample in samples])
        self.samples = [samples[index] for index in order]
        self._lengths = [sample.inputs.length for sample in self.samples]
        self.tokens = sum(self._lengths) - sum(self.shared)

    def runs(self, most_tokens: int) -> Iterator[list[Sample]]:
        """As few as hold at most so many tokens each. One may hold more if it is a single sequence."""
        start = size = 0
        for index, (length, shared) in enumerate(zip(self._lengths, self.shared, strict=True)):
            size += length - shared
            if size > max(most_tokens, length):
                yield self.samples[start:index]
                start, size = index, length
        if self.samples:
            yield self.samples[start:]


def tree_tokens(samples: Batch) -> int:
    return _SortedSamples(samples).tokens


def shares(samples: Batch, ranks: int) -> list[list[Sample]]:
    """Each rank's samples. Neighbours stay together, since a prefix is computed on each rank that needs it."""
    if ranks == 1:
        return [list(samples)]
    ordered = _SortedSamples(samples)
    most = bisect_left(range(ordered.tokens), True, key=lambda tokens: len(list(ordered.runs(tokens))) <= ranks)
    runs = list(ordered.runs(most))
    return runs + [[] for _ in range(ranks - len(runs))]


class Budget:
    """How many tokens go through the model at once, and what gives way when they do not fit."""

    def __init__(self, policy_model: PolicyModel, tokens: int | None) -> None:
        self.tokens = self._first = tokens or (512 if policy_model.device.type == "cpu" else 8192)
        self._policy_model, self._process_group = policy_model, policy_model.process_group
        self._last_prefix: Ids | None = None
        """What the samples of the last call had in common."""

    def new_cutter(self) -> Cutter:
        return Cutter(recurrent=self._policy_model.recurrent)

    def split(self, samples: Batch, cutter: Cutter | None = None, *, more_to_come: bool = False) -> list[MicroBatch]:
        """This rank's micro-batch of each round. All ranks call this together.

        With `more_to_come`, the `cutter` holds back a prefix that later samples are likely to share.
        """
        cutter = cutter or self.new_cutter()
        own = shares(samples, self._process_group.size)[self._process_group.rank]
        if self._policy_model.unshared_because:
            batches = [whole(sequence) for sequence in _SortedSamples(own).runs(0)]
        elif more_to_come:
            batches = cutter.cut(own, self.tokens, self._worth_holding(own)) if own else []
        else:
            batches = cutter.cut(own, self.tokens)
        return _in_step(batches, self._process_group.gather([len(batch.prefills) for batch in batches]))

    def _worth_holding(self, samples: Batch) -> int:
        ordered = _SortedSamples(samples)
        common = min([*ordered.shared[1:], *(sample.inputs.length - 1 for sample in samples)])
        prefix, last = TokenTree([samples[0].inputs]).tokens[:common], self._last_prefix
        self._last_prefix = prefix
        length = common if last is None else shared_prefix(prefix, last)
        return length if length >= _WORTH_KEEPING * ordered.tokens else 0

    def fills_a_round(self, samples: Batch) -> bool:
        if self._process_group.size == 1:  # Asked between the sampler's steps, so it should not sort the samples.
            return bool(samples)
        return tree_tokens(samples) > (self._process_group.size - 1) * self.tokens

    def shrink(self, failed: MicroBatch) -> str:
        """Makes sure that the batch that did not fit is never tried again as it was, and says how."""
        size = max([failed.tokens, *(prefill.stop - prefill.start for prefill in failed.prefills)])
        if self._process_group.size > 1:  # The other ranks are halfway through the same pass, and cannot go back.
            raise MemoryError(f"{size} tokens did not fit")
        gc.collect()
        torch.cuda.empty_cache()
        model = self._policy_model
        can_cut = not model.unshared_because and min(self.tokens, size) > min(_SMALLEST_BUDGET, self._first // 2)
        # A layer that is computed again would add to the model's own cache again.
        can_recompute = model.unshared_because or not model.own_cache_because
        # Very small micro-batches are slower than computing each layer twice.
        if (not can_cut or self.tokens <= self._first // 8) and can_recompute and checkpoint_activations(model.module):
            return (
                f"The learner ran out of memory on {size} tokens, and goes on with `activation_checkpointing`. "
                "The gradient is the same."
            )
        if can_cut:
            self.tokens = max(1, min(self.tokens, size) // 2)
            return (
                f"The learner ran out of memory on {size} tokens, and goes on with `micro_batch_tokens` at "
                f"{self.tokens}. The gradient is the same."
            )
        length = int(failed.tree.positions[failed.start : failed.stop].max()) + 1
        raise RunError(
            f"The learner ran out of memory on one sequence of {length} tokens, with {size} of them at a time. Lower "
            "`cache_tokens`, or use a device with more memory, and the same command resumes the run. In a new run, "
            "lower the task's `max_context`, set `lora`, or choose a smaller model."
        )


def _in_step(batches: list[MicroBatch], prefills: Sequence[list[int]]) -> list[MicroBatch]:
    """Pads a rank's work, so that all make the same passes. `prefills` has each rank's count for each micro-batch."""
    batches = batches + [filler() for _ in range(max(map(len, prefills)) - len(batches))]
    for number, batch in enumerate(batches):
        most = max(counts[number] for counts in prefills if number < len(counts))
        batch.idle_prefills = most - len(batch.prefills)
    return batches
