"""AdamW on fp32 master weights, with clipping and loss scaling."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from rollwright.learner.distributed import ProcessGroup, local
from rollwright.learner.memory import is_out_of_memory
from rollwright.types.errors import RunError

_MAX_GRAD_NORM = 1.0


class LossScale:
    """Keeps fp16 gradients in range. It starts low because the loss that it scales is a sum over tokens, not a mean."""

    _LOWEST, _HIGHEST, _GROW_AFTER = 2.0**-12, 2.0**16, 100

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self.good_steps = 0
        self.value = 2.0**8 if enabled else 1.0

    def lower(self) -> bool:
        """After an overflow. False if scaling cannot help."""
        if not self._enabled or self.value <= self._LOWEST:
            return False
        self.value /= 4
        self.good_steps = 0
        return True

    def record_good_step(self) -> None:
        self.good_steps += 1
        if self._enabled and self.good_steps % self._GROW_AFTER == 0:
            self.value = min(2 * self.value, self._HIGHEST)


class Optimizer:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = dict(weights)
        self._stepped = {name: self._to_step(weight) for name, weight in weights.items()}
        groups = [{"params": list(self._stepped.values())}]
        self._adam = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
        self._torn = False

    def update(self, lr: float, divisor: float) -> float:
        """Steps along the accumulated gradient over `divisor`, and returns its norm before clipping.

        With no gradient, or one that is 0 or not finite, the weights and the moments stay as they are. So it makes no
        difference whether tokens that have no gradient were computed.
        """
        self.check_whole()
        gradients = [local(weight.grad) for weight in self._weights.values() if weight.grad is not None]
        if not gradients:
            return 0.0
        self._torn = True
        try:
            norm = self._norm(gradients) / divisor
            if 0 < norm < math.inf:
                torch._foreach_div_(gradients, divisor * max(1.0, norm / _MAX_GRAD_NORM))
                self._adam.param_groups[0]["lr"] = lr
                self._step()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                "The optimizer ran out of memory: it needs 16 bytes for each trained weight. Lower `cache_tokens`, or "
                "use a device with more memory, and the same command resumes the run. In a new run, set `lora` or "
                "choose a smaller model."
            ) from error
        self._torn = False
        self.drop_gradient()
        return norm

    def _to_step(self, weight: Tensor) -> Tensor:
        """What AdamW is given for the weight. Its moments are on the same device."""
        return weight

    def _norm(self, gradients: list[Tensor]) -> float:
        return float(torch.nn.utils.get_total_norm(gradients))

    def _step(self) -> None:
        self._adam.step()

    def check_whole(self) -> None:
        if self._torn:
            raise RunError(
                "An update failed halfway, so these weights cannot be used. The same command resumes the run."
            )

    def drop_gradient(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def moments(self) -> dict[str, Tensor]:
        """The live moments and step count of each weight that has had an update, as `name/kind`."""
        return {
            f"{name}/{kind}": value
            for name, stepped in self._stepped.items()
            for kind, value in self._adam.state.get(stepped, {}).items()
        }

    def new_moment(self, key: str) -> Tensor:
        """A live moment, for a checkpoint to fill."""
        name, kind = key.rsplit("/", 1)
        stepped = self._stepped[name]
        # The fused kernel wants moments laid out like their weight, and the count on its device.
        like = torch.empty(()) if kind == "step" else local(self._weights[name])
        self._adam.state[stepped][kind] = moment = torch.empty_like(like, device=stepped.device)
        return moment


# The optimizer over one rank's rows, on the device or in the host's memory.


class RowOptimizer(Optimizer):
    """AdamW steps on stand-ins, each of which holds its weight's rows for the length of its own update."""

    def __init__(self, weights: Mapping[str, Tensor], process_group: ProcessGroup, *, offload: bool) -> None:
        self._process_group, self._offload = process_group, offload
        super().__init__(weights)

    def _to_step(self, weight: Tensor) -> Tensor:
        return torch.empty(0, device="cpu" if self._offload else weight.device)

    def _norm(self, gradients: list[Tensor]) -> float:
        return math.hypot(*self._process_group.gather(super()._norm(gradients)))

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
