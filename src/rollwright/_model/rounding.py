"""Rounds trained weights to 16 bits without losing what they learned.

RL moves most weights by less than half the distance between two bf16 numbers, so rounding to the nearest would put
them back where they began. Stochastic rounding is unbiased: the update survives on average over the weights.
"""

import re
from typing import Any
from zlib import crc32

import torch
from torch import Tensor

from rollwright._records.errors import RunError

# Small enough for the temporary tensors to stay in the processor's cache.
_CHUNK_VALUES = 1 << 18


class Rounding:
    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        """Tensors that transformers keeps in fp32 when it loads `module` in `dtype`, such as routers, stay in fp32."""
        self.dtype = dtype
        kept = list(module._keep_in_fp32_modules_strict or ()) if module else []
        if module and dtype == torch.float16:
            kept += module._keep_in_fp32_modules or ()
        self._kept = [re.compile(pattern.replace("*", ".*")) for pattern in kept]
        self._buffers = {name for name, _ in module.named_buffers()} if module else set()

    def as_loaded(self, name: str, tensor: Tensor) -> Tensor:
        """In fp32, the values that a frozen weight had in a run of this precision."""
        return tensor.to(self._dtype_of(name, tensor)).to(tensor.dtype)

    def stochastic(self, name: str, tensor: Tensor) -> Tensor:
        """The name seeds it, so the result does not depend on the device or on the number of ranks."""
        tensor, dtype = tensor.detach(), self._dtype_of(name, tensor)
        if dtype in (tensor.dtype, torch.float32):
            return tensor.to(dtype)
        generator = torch.Generator().manual_seed(crc32(name.encode()))
        rounded = torch.empty(tensor.shape, dtype=dtype)
        chunks = tensor.reshape(-1).split(_CHUNK_VALUES)
        for chunk, target in zip(chunks, rounded.view(-1).split(_CHUNK_VALUES), strict=True):
            values = chunk.cpu().float()
            if (values.isfinite() & (values.abs() > torch.finfo(dtype).max)).any():
                raise RunError(f"{name} has values that are too large for {dtype}. Use bf16 or fp32.")
            target.copy_(_round(values, dtype, generator))
        return rounded

    def _dtype_of(self, name: str, tensor: Tensor) -> torch.dtype:
        if not tensor.is_floating_point() or name in self._buffers:
            return tensor.dtype
        return torch.float32 if any(pattern.search(name) for pattern in self._kept) else self.dtype


def _round(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Each value becomes one of its two neighbours in `dtype`, with chances that make it their mean."""
    nearest = values.to(dtype)
    error = values - nearest.float()
    other = torch.nextafter(nearest, torch.full_like(error, torch.inf).copysign(error).to(dtype))
    chance = error / (other.float() - nearest.float())
    return torch.where(torch.rand(values.shape, generator=generator) < chance, other, nearest)
