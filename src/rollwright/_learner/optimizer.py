"""AdamW on fp32 master weights, with clipping, a schedule and loss scaling."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_GRAD_NORM = 1.0


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The rate is a function of the step alone, so there is no state to drift."""

    peak: float
    steps: int
    warmup_steps: int = 0
    decay: str = "none"

    def at(self, step: int) -> float:
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        factors = {"none": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak * factors[self.decay]


class LossScale:
    """Keeps fp16 gradients in range. It starts low because the loss that it scales is a sum over tokens, not a mean."""

    _LOWEST, _HIGHEST, _GROW_AFTER = 2.0**-12, 2.0**16, 100

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._good_steps = 0
        self.value = 2.0**8 if enabled else 1.0

    def lower(self) -> bool:
        """After an overflow. False if scaling cannot help."""
        if not self._enabled or self.value <= self._LOWEST:
            return False
        self.value /= 4
        self._good_steps = 0
        return True

    def record_good_step(self) -> None:
        self._good_steps += 1
        if self._enabled and self._good_steps % self._GROW_AFTER == 0:
            self.value = min(2 * self.value, self._HIGHEST)


class Optimizer:
    def __init__(self, weights: list[Tensor]) -> None:
        self._weights = weights
        self._adam = torch.optim.AdamW([{"params": weights}], betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    def update(self, lr: float, divisor: float) -> float:
        """Steps along the accumulated gradient over `divisor`, and returns its norm before clipping.

        With no gradient, or one that is not finite, the weights and the moments stay as they are.
        """
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        if not gradients:
            return 0.0
        norm = float(torch.nn.utils.get_total_norm(gradients)) / divisor
        if math.isfinite(norm):
            torch._foreach_div_(gradients, divisor * max(1.0, norm / _MAX_GRAD_NORM))
            self._adam.param_groups[0]["lr"] = lr
            self._adam.step()
        self._adam.zero_grad()
        return norm
