"""Exact fingerprints of weights. Log-probabilities alone can hide a missed update behind rounding."""

import torch
from torch import Tensor


def checksum(weight: Tensor) -> int:
    """The sum of the weight's bit patterns, which wraps around and so is the same in any order and on any device."""
    bits = weight.detach().reshape(-1).view(torch.int32 if weight.element_size() == 4 else torch.int16)
    return int(bits.sum(dtype=torch.int32))
