"""Makes a mixture's experts compute in the run's precision.

transformers multiplies all experts at once with `grouped_mm`, which autocast does not know. It would run in the dtype
of the weights, which under full fine-tuning is fp32: several times slower on a GPU, and unlike the sampler.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


def experts_of(module: torch.nn.Module) -> list[Any]:
    """transformers gives these attributes to the modules that go through its experts interface."""
    return [part for part in module.modules() if hasattr(part, "has_gate") and hasattr(part, "is_transposed")]


@contextmanager
def grouped_experts(module: torch.nn.Module) -> Iterator[None]:
    """Within the block, experts use `grouped_mm` where transformers would choose for each call."""
    configs = [part.config for part in experts_of(module) if part.config._experts_implementation == "auto"]
    for config in configs:
        config._experts_implementation = "grouped_mm"
    try:
        yield
    finally:
        for config in configs:
            config._experts_implementation = "auto"


def autocast_experts(module: torch.nn.Module, dtype: torch.dtype) -> None:
    for part in experts_of(module):
        if any(weight.ndim == 3 and weight.dtype != dtype for weight in part.parameters()):
            part.forward = partial(_forward, part)


class _CastExperts:
    """Stands in for a module of experts, with its stacked weights and biases in another dtype."""

    def __init__(self, experts: torch.nn.Module, dtype: torch.dtype) -> None:
        self._experts = experts
        for name, weight in experts.named_parameters(recurse=False):
            if weight.ndim > 1:
                setattr(self, name, weight.to(dtype))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experts, name)


def _forward(experts: Any, *args: Any, **kwargs: Any) -> Any:
    device = next(experts.parameters()).device.type
    # Casts are kept where the model is called for each segment. Ours cannot be, and each call would save its own.
    casts = torch.is_autocast_enabled(device) and not torch.is_autocast_cache_enabled()
    stand_in = _CastExperts(experts, torch.get_autocast_dtype(device)) if casts else experts
    return type(experts).forward(stand_in, *args, **kwargs)
