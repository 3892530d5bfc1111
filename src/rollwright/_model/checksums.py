"""Exact fingerprints of weights, which change if a value changes or moves."""

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

MODULUS = 2**64


def checksum(weight: Tensor, first_row: int = 0) -> int:
    """The sum of a hash of each row, seeded with the row's index.

    The checksums of a tensor's shards, each given its `first_row`, therefore add up to that of the whole.
    """
    if not weight.numel():
        return 0
    rows = torch.atleast_1d(weight.detach()).cpu().contiguous()
    data = rows.view(-1).view(torch.uint8).view(len(rows), -1).numpy()
    return sum(xxh3_64_intdigest(row, seed=index) for index, row in enumerate(data, first_row)) % MODULUS
