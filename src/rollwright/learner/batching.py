"""Merges a step's turns into one tree of tokens.

Only what is new in a turn is read, so time and memory are linear in an episode's length.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from rollwright.model.images import ImageInput, ImageMismatch
from rollwright.model.model import PolicyModel
from rollwright.types.episode import TrainEpisode
from rollwright.types.images import PlacedImage, first_key, keyed
from rollwright.types.token_tree import Prefix, PrefixTree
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
    prefixes: PrefixTree = field(init=False, repr=False)
    """Set by `StepTree`: the tree that `inputs` is in."""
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
            sample.inputs, sample.prefixes, sample.images = added[-1].inputs, self._prefixes, self._images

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
