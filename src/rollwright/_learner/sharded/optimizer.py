"""The optimizer over one rank's rows, on the device or in the host's memory."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from rollwright._learner.optimizer import Optimizer
from rollwright._learner.team import Team, local


class RowOptimizer(Optimizer):
    """AdamW steps on stand-ins, each of which holds its weight's rows for the length of its own update."""

    def __init__(self, weights: Mapping[str, Tensor], team: Team, *, offload: bool) -> None:
        self._team, self._offload = team, offload
        super().__init__(weights)

    def _to_step(self, weight: Tensor) -> Tensor:
        return torch.empty(0, device="cpu" if self._offload else weight.device)

    def _norm(self, gradients: list[Tensor]) -> float:
        return math.hypot(*self._team.gather(super()._norm(gradients)))

    def _step(self) -> None:
        for name, weight in self._weights.items():
            if weight.grad is None:
                continue
            stand_in = self._stepped[name]
            stand_in.data = local(weight).to(stand_in.device, copy=self._offload)
            stand_in.grad = local(weight.grad).to(stand_in.device)
            self._adam.step()
            if self._offload:
                local(weight).copy_(stand_in)
            stand_in.grad, stand_in.data = None, stand_in.new_empty(0)
