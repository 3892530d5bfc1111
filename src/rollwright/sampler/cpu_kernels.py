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
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rollwright.utils.machine import cpu_name

MAX_ROWS = 64
"""With more, a library's product is faster."""
_COMPILE_SECONDS = 120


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
    library.linear.restype = library.paged_attention.restype = None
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
    tokens, heads, size = query.shape
    key_heads, value_size = values.shape[1:]
    output = query.new_empty(tokens, heads, value_size)
    inputs = [each.contiguous() for each in (query, keys, values, table, rows, firsts, positions)]
    sinks = None if sinks is None else sinks.float().contiguous()
    _library().paged_attention(
        *(each.data_ptr() for each in inputs),
        None if sinks is None else sinks.data_ptr(),
        output.data_ptr(),
        *(tokens, key_heads, heads // key_heads, size, value_size, table.shape[1], torch.get_num_threads()),
        *(scale, softcap or 0.0),
    )
    return output


def linear(input: Tensor, weight: Tensor) -> Tensor:
    columns, size = weight.shape
    rows = input.numel() // size
    fits = input.dtype == weight.dtype == torch.float32 and input.shape[-1] == size and weight.is_contiguous()
    if not (fits and 0 < rows <= MAX_ROWS):
        return torch.nn.functional.linear(input, weight).contiguous()
    input = input.contiguous()
    output = input.new_empty(*input.shape[:-1], columns)
    _library().linear(
        input.data_ptr(), weight.data_ptr(), output.data_ptr(), rows, columns, size, torch.get_num_threads()
    )
    return output


# An operator, so that a compiled layer can call it. `custom_op` would add more time to a call than a small one takes.
_OPERATORS = torch.library.Library("rollwright", "FRAGMENT")
_OPERATORS.define("linear(Tensor input, Tensor weight) -> Tensor")
_OPERATORS.impl("linear", linear, "CPU")
torch.library.register_fake("rollwright::linear", lambda input, weight: input.new_empty(*input.shape[:-1], len(weight)))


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
        output: Tensor = torch.ops.rollwright.linear.default(input, self.weight)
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
