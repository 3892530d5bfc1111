"""The images of a sequence and of a forward pass, their rotary positions, and what decides their tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rollwright.types.errors import RunError, SettingsError
from rollwright.types.images import PlacedImage, VisionSpec
from rollwright.types.token_tree import Ids, TokenTree

if TYPE_CHECKING:
    from torch import Tensor


class ImageMismatch(RunError):
    """A prompt's placeholders and its images do not go together."""

    def in_task(self, task: str) -> RunError:
        return RunError(f"In task {task!r}: {self}" if task else str(self))


@dataclass(frozen=True)
class ImageInput:
    digest: str
    file: bytes
    tokens: int
    grid: Ids | None
    """Each token's time, row and column [3, tokens], if the model's positions have these axes."""


@dataclass(frozen=True)
class SequenceImages:
    images: Sequence[ImageInput]
    shifts: Ids
    """Rotary position minus depth [3, tokens]. The last column holds for all later tokens too."""

    def shifts_at(self, start: int, stop: int) -> Ids:
        return self.shifts.take(np.arange(start, stop), axis=1, mode="clip")


TEXT_ONLY = SequenceImages((), np.zeros((3, 1), dtype=np.int64))


def make_sequence_images(placed: Sequence[PlacedImage], images: Sequence[ImageInput]) -> SequenceImages:
    if not images or images[0].grid is None:
        return SequenceImages(images, TEXT_ONLY.shifts)
    length = placed[-1].start + placed[-1].tokens + 1
    spans = [(where.start, length, image) for where, image in zip(placed, images, strict=True)]
    return SequenceImages(images, _shifts(length, spans))


def _shifts(length: int, spans: Iterable[tuple[int, int, ImageInput]]) -> Ids:
    """Rotary position minus depth [3, length]. A span has an image's first token, and the end of all that follows it.

    An image's tokens count from where it starts, and the text after it goes on from their highest position.
    """
    within = np.zeros((3, length), dtype=np.int64)
    steps = np.zeros(length + 1, dtype=np.int64)
    for start, end, image in spans:
        if image.grid is not None:
            within[:, start : start + image.tokens] = image.grid - np.arange(image.tokens)
            step = image.grid.max() + 1 - image.tokens
            steps[start + image.tokens] += step
            steps[end] -= step
    within += steps[:-1].cumsum()
    return within


@dataclass(frozen=True)
class BatchImages:
    """The images of one forward pass, by digest, and the rotary positions of its tokens."""

    images: Mapping[str, ImageInput]
    shifts: "Ids | Tensor"
    """Rotary position minus depth [3, tokens of the pass]."""

    @classmethod
    def of_tree(cls, tree: TokenTree, by_first_key: Mapping[int, ImageInput]) -> "BatchImages":
        """A tree never branches inside an image, so an image's nodes are consecutive if its placeholders are."""
        nodes = np.flatnonzero(tree.tokens < 0)
        spans = [
            (node, int(tree.ends[node]), by_first_key[key])
            for node, key in zip(nodes.tolist(), tree.tokens[nodes].tolist(), strict=True)
            if key in by_first_key
        ]
        return cls({image.digest: image for _, _, image in spans}, _shifts(len(tree), spans))

    @classmethod
    def of_spans(cls, spans: Sequence[tuple[SequenceImages, int, int]]) -> "BatchImages":
        """A span has a sequence's images, and the depths at which its tokens in this pass start and stop."""
        images = {image.digest: image for sequence, _, _ in spans for image in sequence.images}
        shifts = [sequence.shifts_at(start, stop) for sequence, start, stop in spans]
        return cls(images, np.concatenate(shifts, axis=1))


def vision_spec(config: Any, processor: Any) -> VisionSpec:
    """Reads off a model's image processor what decides the tokens of an image."""
    if config.model_type.startswith("qwen"):
        return VisionSpec(family="qwen_vl", placeholder_id=config.image_token_id, geometry=_qwen(config, processor))
    return VisionSpec(family="idefics3", placeholder_id=config.image_token_id, geometry=_idefics(config, processor))


def _idefics(config: Any, processor: Any) -> dict[str, Any]:
    (tile,) = _whole_numbers(processor, "max_image_size", "longest_edge")
    # The connector merges squares of patches, so a smaller tile has fewer tokens.
    cell = config.vision_config.patch_size * config.scale_factor
    if tile % cell:
        raise SettingsError(
            f"In `image_args`, the `longest_edge` of `max_image_size` must be a multiple of {cell}, not {tile}."
        )
    resize: Any = None
    if processor.do_resize and "height" in dict(processor.size):
        resize = _whole_numbers(processor, "size", "width", "height")
    elif processor.do_resize:
        (resize,) = _whole_numbers(processor, "size", "longest_edge")
    split = bool(processor.do_image_splitting)
    return {"resize": resize, "split": split, "tile": tile, "tile_tokens": (tile // cell) ** 2}


def _qwen(config: Any, processor: Any) -> dict[str, Any]:
    tower = config.vision_config
    fixed = {"patch_size": tower.patch_size, "merge_size": tower.spatial_merge_size}
    for name, value in (fixed | {"temporal_patch_size": tower.temporal_patch_size}).items():
        if getattr(processor, name) != value:
            raise SettingsError(f"The model's weights need a `{name}` of {value}. Correct it in `image_args`.")
    least, most = _whole_numbers(processor, "size", "shortest_edge", "longest_edge")
    cell = tower.patch_size * tower.spatial_merge_size
    return {"resize": bool(processor.do_resize), "cell": cell, "least_pixels": least, "most_pixels": most}


def _whole_numbers(processor: Any, name: str, *keys: str) -> list[int]:
    given = getattr(processor, name)
    values: list[Any] = [given.get(key) if hasattr(given, "get") else None for key in keys]
    if not all(type(value) is int and value > 0 for value in values):
        table = ", ".join(f"{key} = N" for key in keys)
        raise SettingsError(f"In `image_args`, `{name}` must be {{{table}}}, with whole numbers above 0.")
    return values
