"""Images in a prompt: how many tokens each one takes, where they lie, and the keys that tell images apart.

Placeholder ids are the same for every image, so trees and caches go by keys instead.
"""

import math
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

from msgspec import Struct

PLACEHOLDERS = {"idefics3": "<image>", "qwen_vl": "<|image_pad|>"}
IMAGE_TEXTS = {"idefics3": "<image>", "qwen_vl": "<|vision_start|><|image_pad|><|vision_end|>"}
"""What the family's chat templates write for an image."""
_IDEFICS_LONGEST_EDGE = 4096
_QWEN_MAX_RATIO = 200


class PlacedImage(Struct, frozen=True):
    """An image that fills the next `tokens` placeholder ids from `start` on. Other ids may separate its tiles."""

    digest: str
    """The SHA-256 of the image file."""
    start: int
    """The index in the prompt of its first placeholder."""
    tokens: int


class VisionSpec(Struct, frozen=True, kw_only=True):
    """All that it takes to turn an image's size into tokens, in a process that has no torch."""

    family: Literal["idefics3", "qwen_vl"]
    placeholder_id: int
    geometry: dict[str, Any]
    """The processor's settings that decide the count and the layout of the tokens."""


def keyed(ids: Sequence[int], images: Sequence[PlacedImage]) -> list[int]:
    """The ids, with each placeholder replaced by a negative number that stands for that token of that image."""
    keys = list(ids)
    for image in images:
        place, first = image.start, first_key(image.digest)
        for offset in range(image.tokens):
            place = keys.index(ids[image.start], place)
            keys[place] = first + offset
    return keys


def first_key(digest: str) -> int:
    """The keys of an image's tokens count up from here."""
    return int.from_bytes(blake2b(digest.encode(), digest_size=8).digest()) % 2**62 - 2**63


class ImageLayout(NamedTuple):
    text: str
    """The text that replaces the one placeholder that the template wrote."""
    tokens: int
    """The number of placeholders in `text`."""
    columns: int
    rows: int


def layout(spec: VisionSpec, width: int, height: int) -> ImageLayout:
    """An image's tokens as transformers' processors lay them out. Raises ValueError for a shape that does not fit.

    Those processors import torch. We keep their order of operations, since a rounding can change the count of tiles.
    """
    lay_out = _tiles if spec.family == "idefics3" else _cells
    return lay_out(width, height, **spec.geometry)


def _tiles(width: int, height: int, *, resize: Any, split: bool, tile: int, tile_tokens: int) -> ImageLayout:
    """Tiles row by row, then an overview. `resize` is None, the longest edge, or a width and a height."""
    columns, rows = _tile_grid(width, height, resize, tile) if split else (1, 1)
    edge = "<fake_token_around_image>"
    filling = PLACEHOLDERS["idefics3"] * tile_tokens
    overview = f"{edge}<global-img>{filling}{edge}"
    if columns == rows == 1:
        return ImageLayout(overview, tile_tokens, 1, 1)
    lines = ["".join(f"{edge}<row_{y + 1}_col_{x + 1}>{filling}" for x in range(columns)) for y in range(rows)]
    return ImageLayout("\n".join([*lines, "", overview]), (columns * rows + 1) * tile_tokens, columns, rows)


def _tile_grid(width: int, height: int, resize: Any, tile: int) -> tuple[int, int]:
    x, y = width, height
    if isinstance(resize, int):
        x, y = _scaled(x, y, resize)
        if width >= height:  # The shorter side is rounded up to an even length.
            y = max(y + y % 2, 1)
        else:
            x = max(x + x % 2, 1)
        if max(x, y) > _IDEFICS_LONGEST_EDGE:
            x, y = (max(side, 1) for side in _scaled(x, y, _IDEFICS_LONGEST_EDGE))
    elif resize:
        x, y = resize
    x, y = _scaled(x, y, math.ceil(max(x, y) / tile) * tile)
    if x == 0 or y == 0:
        raise ValueError(f"An image of {width}x{height} pixels is too narrow for this model. Pad or crop it.")
    return math.ceil(x / tile), math.ceil(y / tile)


def _scaled(width: int, height: int, longest: int) -> tuple[int, int]:
    ratio = width / height
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)


def _cells(width: int, height: int, *, resize: bool, cell: int, least_pixels: int, most_pixels: int) -> ImageLayout:
    """One token for each square of `cell` pixels."""
    name = f"An image of {width}x{height} pixels"
    if not resize and (width % cell or height % cell):
        raise ValueError(f"{name} cannot be shown with `do_resize` off: its sides must be multiples of {cell}.")
    if resize and max(width, height) / min(width, height) > _QWEN_MAX_RATIO:
        raise ValueError(f"{name} is too narrow for this model, which takes up to {_QWEN_MAX_RATIO}:1. Pad it.")
    columns, rows = round(width / cell), round(height / cell)
    if resize and columns * rows * cell**2 > most_pixels:
        shrink = math.sqrt(width * height / most_pixels)
        columns, rows = (max(math.floor(side / shrink / cell), 1) for side in (width, height))
    elif resize and columns * rows * cell**2 < least_pixels:
        grow = math.sqrt(least_pixels / (width * height))
        columns, rows = (math.ceil(side * grow / cell) for side in (width, height))
    return ImageLayout(PLACEHOLDERS["qwen_vl"] * (columns * rows), columns * rows, columns, rows)
