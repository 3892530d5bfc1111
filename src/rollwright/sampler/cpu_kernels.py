"""Faster decoding on a CPU in fp32, where torch's own products are slow on a handful of rows.

With a C compiler, linear layers and attention run the kernels of `cpu_kernels.c`. A library's packed weights would be a
second copy of the model, to be made again for each version. Without a compiler, torch's products are called in the
order that suits them best.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollwright.utils.machine import cpu_name

_MAX_ROWS = 64
"""With more, a library's product is faster."""
_COMPILE_SECONDS = 120

Bound = list[Callable[[], object]]
"""Calls with all their arguments, to be made in this order."""


@cache
def _library() -> ctypes.CDLL:
    """Compiling takes a second, so nothing is kept that could be stale or meant for another processor."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    options = ["-O2", "-ftree-vectorize", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory(prefix="rollwright-kernels-") as folder:
        path = os.path.join(folder, "kernels.so")
        command = [*compiler, *options, str(Path(__file__).with_suffix(".c")), "-o", path, "-lm"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_SECONDS, check=False)
        except FileNotFoundError:
            raise NotImplementedError(f"there is no C compiler named {compiler[0]}; install one, or set CC") from None
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr.strip()]
            raise NotImplementedError(f"{compiler[0]} cannot compile them with OpenMP ({errors[0]})")
        library = ctypes.CDLL(path)
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    library.linear.argtypes = [pointer] * 3 + [number] * 4
    library.paged_attention.argtypes = [pointer] * 9 + [number] * 7 + [ctypes.c_float] * 2
    library.small_operation.argtypes = [pointer] * 4
    library.linear.restype = library.paged_attention.restype = library.small_operation.restype = None
    return library


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    rows: Tensor,
    firsts: Tensor,
    positions: Tensor,
    bounds: Tensor | None,
    longest: int,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """A `PagedKernel`. It takes each token by itself, so it needs no `bounds`."""
    if not query.dtype == keys.dtype == values.dtype == torch.float32:
        raise NotImplementedError("its attention is not in fp32")
    inputs = [each.contiguous() for each in (query, keys, values, table, rows, firsts, positions)]
    sinks = None if sinks is None else sinks.float().contiguous()
    output: Tensor = torch.ops.rollwright.paged_attention.default(*inputs, sinks, scale, softcap or 0.0)
    return output


def linear(input: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = torch.ops.rollwright.linear.default(input.contiguous(), weight)
    return output


def bind(name: str, tensors: Sequence[Tensor | None], *numbers: float) -> Bound:
    """The arguments are converted once, and the call keeps its tensors alive."""
    kernel = getattr(_library(), name)
    values = [*(None if each is None else each.data_ptr() for each in tensors), *numbers]
    call = partial(kernel, *(kind(value) for kind, value in zip(kernel.argtypes, values, strict=True)))
    vars(call)["tensors"] = tensors
    return [call]


def _bind_attention(output: Tensor, query: Tensor, keys: Tensor, values: Tensor, *others: Any) -> Bound:
    table, rows, firsts, positions, sinks, scale, softcap = others
    (tokens, heads, size), (_, key_heads, value_size) = query.shape, values.shape
    tensors = query, keys, values, table, rows, firsts, positions, sinks, output
    sizes = tokens, key_heads, heads // key_heads, size, value_size, table.shape[1]
    return bind("paged_attention", tensors, *sizes, torch.get_num_threads(), scale, softcap)


def _bind_linear(output: Tensor, input: Tensor, weight: Tensor) -> Bound | None:
    """None where the kernel is not the right one."""
    columns, size = weight.shape
    rows = input.numel() // size
    fits = input.dtype == weight.dtype == torch.float32 and input.shape[-1] == size and weight.is_contiguous()
    if not (fits and 0 < rows <= _MAX_ROWS):
        return None
    return bind("linear", (input, weight, output), rows, columns, size, torch.get_num_threads())


def _run_attention(query: Tensor, keys: Tensor, values: Tensor, *others: Any) -> Tensor:
    output = query.new_empty(*query.shape[:2], values.shape[2])
    (call,) = _bind_attention(output, query, keys, values, *others)
    call()
    return output


def _run_linear(input: Tensor, weight: Tensor) -> Tensor:
    output = input.new_empty(*input.shape[:-1], len(weight))
    if not (calls := _bind_linear(output, input, weight)):
        return torch.nn.functional.linear(input, weight)
    calls[0]()
    return output


# As operators, the kernels are seen when a pass is recorded.
_OPERATORS = torch.library.Library("rollwright", "FRAGMENT")
_OPERATORS.define("linear(Tensor input, Tensor weight) -> Tensor")
_OPERATORS.define(
    "paged_attention(Tensor query, Tensor keys, Tensor values, Tensor table, Tensor rows, Tensor firsts, "
    "Tensor positions, Tensor? sinks, float scale, float softcap) -> Tensor"
)
_OPERATORS.impl("linear", _run_linear, "CPU")
_OPERATORS.impl("paged_attention", _run_attention, "CPU")
KERNELS: dict[object, Callable[..., Bound | None]] = {
    torch.ops.rollwright.linear.default: _bind_linear,
    torch.ops.rollwright.paged_attention.default: _bind_attention,
}
"""Each takes an output and its operator's arguments, and returns what fills that output."""


def use_linear(module: torch.nn.Module, *, kernel: bool) -> None:
    """Gives a model's plain linear layers our kernel, or else the best of torch's. It has no backward pass after that.

    The choice goes by the processor and not by a timing, so that one machine always rounds in the same way.
    """
    kind: type[torch.nn.Linear] = torch.nn.Linear
    if kernel:
        kind = _KernelLinear
    elif torch.backends.mkl.is_available():
        mkl_suffices = "intel" in cpu_name().lower() or not hasattr(torch.ops.mkldnn, "_linear_pointwise")
        kind = _WeightFirstLinear if mkl_suffices else _OneDnnLinear
    for layer in linear_layers(module):
        layer.__class__ = kind


def linear_layers(module: torch.nn.Module) -> list[torch.nn.Linear]:
    """Not a model's own subclasses, which may compute anything."""
    kinds = torch.nn.Linear, _KernelLinear, _WeightFirstLinear, _OneDnnLinear
    return [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear) and type(layer) in kinds]


class _KernelLinear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        output = linear(input, self.weight)
        return output if self.bias is None else output + self.bias


class _WeightFirstLinear(torch.nn.Linear):
    """In the usual order, MKL copies the whole weight before it multiplies. In this one it reads it in place."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.numel() // self.in_features
        if not 4 <= rows <= 48:
            return self._otherwise(input, rows)
        output = torch.mm(self.weight, input.reshape(rows, -1).T).T.contiguous().view(*input.shape[:-1], -1)
        return output if self.bias is None else output.add_(self.bias)

    def _otherwise(self, input: Tensor, rows: int) -> Tensor:
        return super().forward(input)


class _OneDnnLinear(_WeightFirstLinear):
    """The operator is the one that torch.compile emits."""

    def _otherwise(self, input: Tensor, rows: int) -> Tensor:
        if not 0 < rows <= 128:
            return super()._otherwise(input, rows)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")
        return output
