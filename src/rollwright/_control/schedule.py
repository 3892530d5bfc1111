"""The learning rate: a function of the step alone, so that there is no state to drift over a resume."""

import math
from dataclasses import dataclass

from rollwright._config.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Schedule:
    peak: float
    steps: int
    warmup_steps: int = 0
    decay: str = "none"

    @classmethod
    def of(cls, settings: Settings, steps: int) -> "Schedule":
        default = 1e-5 if settings.lora else 1e-6
        peak = default if settings.lr is None else settings.lr
        return cls(peak=peak, steps=steps, warmup_steps=settings.warmup_steps, decay=settings.lr_decay)

    def at(self, step: int) -> float:
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        factors = {"none": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak * factors[self.decay]
