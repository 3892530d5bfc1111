"""A faster linear layer for decoding on x86, where torch's default BLAS is slow on a handful of rows."""

import torch
from torch import Tensor

_FEW_ROWS = 128


def use_onednn_for_few_rows(module: torch.nn.Module) -> None:
    """For inference in fp32 only: the operator, which is the one that torch.compile emits, has no gradient."""
    if torch.backends.cpu.get_cpu_capability().startswith("AVX") and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        for layer in module.modules():
            if type(layer) is torch.nn.Linear:
                layer.__class__ = _FewRowsLinear


class _FewRowsLinear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not 0 < input.numel() <= _FEW_ROWS * self.in_features:
            return super().forward(input)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(input, self.weight, self.bias, "none", [], "")
        return output
