"""Tensors to a stream of buckets, and back."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from rollwright._weights.deltas import Bytes
from rollwright._weights.manifest import Entry

ALIGNMENT = 16
"""Tensors and buckets start at multiples of this, so no number is split or misaligned."""


def pack(tensors: Iterable[tuple[str, Tensor]], bucket_bytes: int, entries: list[Entry]) -> Iterator[Bytes]:
    """Notes each tensor's place in `entries`, and has copied it before asking for the next."""
    bucket, position = np.zeros(bucket_bytes, np.uint8), 0
    for name, tensor in tensors:
        dtype = str(tensor.dtype).removeprefix("torch.")
        entries.append(Entry(name, dtype, tuple(tensor.shape), position, position + tensor.nbytes))
        rest = tensor.detach().reshape(-1)
        while len(rest):
            room = torch.from_numpy(bucket[position % bucket_bytes :]).view(tensor.dtype)
            piece, rest = rest[: len(room)], rest[len(room) :]
            room[: len(piece)].copy_(piece)
            position += piece.nbytes + -piece.nbytes % ALIGNMENT
            if position % bucket_bytes == 0:
                yield bucket
                bucket = np.zeros(bucket_bytes, np.uint8)
    if position % bucket_bytes:
        yield bucket[: position % bucket_bytes]


def view(stream: Bytes, entry: Entry) -> Tensor:
    dtype = getattr(torch, entry.dtype)
    if entry.start == entry.end:
        return torch.empty(entry.shape, dtype=dtype)
    return torch.from_numpy(stream[entry.start : entry.end]).view(dtype).reshape(entry.shape)
