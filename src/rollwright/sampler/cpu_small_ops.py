"""Binds the small operations of a recorded pass, those of norms, rotations and gates, to a kernel of `cpu_kernels.c`.

Each binder takes the output and the operator's arguments. It returns None for anything unusual, which torch then does.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from rollwright.sampler.cpu_kernels import Bound, bind

# Above this, torch's threads repay their start.
_MAX_NUMBERS = 1 << 17
_AXES = 4


class _Operation(IntEnum):
    ADD = 0
    MULTIPLY = 1
    RSQRT = 2
    SILU = 3
    MEAN = 4


def _bind(operation: _Operation, output: Tensor, left: Tensor, right: Tensor | float = 0.0) -> Bound | None:
    right = right if isinstance(right, Tensor) else torch.tensor(right, dtype=torch.float32)
    shape = left.shape if operation == _Operation.MEAN else output.shape
    tensors = output, left, right
    if any(each.dtype != torch.float32 for each in tensors) or len(shape) > _AXES or shape.numel() > _MAX_NUMBERS:
        return None
    sizes = (1,) * (_AXES - len(shape)) + tuple(shape)
    to, one, other = (each.expand(sizes).stride() for each in tensors)
    if sizes[-1] > 1 and not (one[-1] == 1 and other[-1] <= 1 and (to[-1] == 1 or operation == _Operation.MEAN)):
        return None
    layout = torch.tensor([operation, sizes[-1], other[-1], *sizes[:-1], *to[:-1], *one[:-1], *other[:-1]])
    return bind("small_operation", (*tensors, layout))


def _power(output: Tensor, base: Tensor, exponent: float) -> Bound | None:
    return _bind(_Operation.MULTIPLY, output, base, base) if exponent == 2 else None


def _mean(output: Tensor, input: Tensor, axes: Sequence[int] | None, keeps_axis: bool = False) -> Bound | None:
    return _bind(_Operation.MEAN, output, input) if keeps_axis and axes == [-1] else None


def _join(output: Tensor, parts: Sequence[Tensor], axis: int = 0) -> Bound | None:
    if any(part.ndim != output.ndim for part in parts):
        return None
    places = output.split([part.shape[axis] for part in parts], axis)
    copies = [_bind(_Operation.MULTIPLY, place, part, 1.0) for place, part in zip(places, parts, strict=True)]
    return [call for copy in copies for call in copy or ()] if all(copies) else None


SMALL_OPERATIONS: dict[object, Callable[..., Bound | None]] = {
    torch.ops.aten.add.Tensor: partial(_bind, _Operation.ADD),
    torch.ops.aten.mul.Tensor: partial(_bind, _Operation.MULTIPLY),
    torch.ops.aten.neg.default: partial(_bind, _Operation.MULTIPLY, right=-1.0),
    torch.ops.aten.rsqrt.default: partial(_bind, _Operation.RSQRT),
    torch.ops.aten.silu.default: partial(_bind, _Operation.SILU),
    torch.ops.aten.pow.Tensor_Scalar: _power,
    torch.ops.aten.mean.dim: _mean,
    torch.ops.aten.cat.default: _join,
}
