"""The images of a sequence, and those of a whole pass through the model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollwright.types.errors import RunError, SettingsError
from rollwright.types.images import PlacedImage, VisionSpec
from rollwright.types.token_tree import Ids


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
    pictures: Sequence[ImageInput]
    shifts: Ids
    """Rotary position minus depth [3, tokens]. The last column holds for all later tokens too."""

    def shifts_at(self, start: int, stop: int) -> Ids:
        return self.shifts.take(np.arange(start, stop), axis=1, mode="clip")


TEXT_ONLY = SequenceImages((), np.zeros((3, 1), dtype=np.int64))


def make_sequence_images(images: Sequence[PlacedImage], pictures: Sequence[ImageInput]) -> SequenceImages:
    """An image's tokens count from where it starts, and the text after it goes on from their highest position."""
    if not images or pictures[0].grid is None:
        return SequenceImages(pictures, TEXT_ONLY.shifts)
    shifts = np.zeros((3, images[-1].start + images[-1].tokens + 1), dtype=np.int64)
    for image, picture in zip(images, pictures, strict=True):
        assert picture.grid is not None
        end = image.start + image.tokens
        shifts[:, image.start : end] += picture.grid - np.arange(image.tokens)
        shifts[:, end:] += picture.grid.max() + 1 - image.tokens
    return SequenceImages(pictures, shifts)


@dataclass(frozen=True)
class BatchImages:
    """What a pass needs beyond its keys."""

    pictures: Mapping[str, ImageInput]
    shifts: Ids
    """One column for each token of the pass."""

    @classmethod
    def of_tree(cls, sequences: Sequence[SequenceImages], paths: Sequence[Ids], size: int) -> "BatchImages":
        shifts = np.empty((3, size), dtype=np.int64)
        for sequence_images, path in zip(sequences, paths, strict=True):
            shifts[:, path] = sequence_images.shifts_at(0, len(path))
        return cls(_distinct(sequences), shifts)

    @classmethod
    def of_spans(cls, spans: Sequence[tuple[SequenceImages, int, int]]) -> "BatchImages":
        """Each is a scene, and the depths at which its tokens start and stop."""
        shifts = np.concatenate(
            [sequence_images.shifts_at(start, stop) for sequence_images, start, stop in spans], axis=1
        )
        return cls(_distinct(sequence_images for sequence_images, _, _ in spans), shifts)


def _distinct(sequences: Iterable[SequenceImages]) -> dict[str, ImageInput]:
    return {picture.digest: picture for images in sequences for picture in images.pictures}


# Reads off a model's image processor what decides the tokens of an image.


def vision_spec(config: Any, processor: Any) -> VisionSpec:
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
