"""AdamW on fp32 master weights, with clipping and loss scaling."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from rollwright.learner.memory import is_out_of_memory
from rollwright.model.parallelize import ONE_PROCESS, ProcessGroup, local
from rollwright.types.errors import RunError

_MAX_GRAD_NORM = 1.0


class LossScale:
    """Keeps fp16 gradients in range. It starts low because the loss that it scales is a sum over tokens, not a mean."""

    _LOWEST = 2.0**-12
    _HIGHEST = 2.0**16
    _GROW_AFTER = 100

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
    """AdamW over this rank's rows. With `offload`, the moments and the update are in the host's memory.

    AdamW is given a stand-in for each weight, which holds the weight's rows only while they are being updated. Without
    `offload` that is a view, and nothing is copied.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], process_group: ProcessGroup = ONE_PROCESS, *, offload: bool = False
    ) -> None:
        self._weights, self._process_group, self._offload = dict(weights), process_group, offload
        self._stand_ins = {
            name: torch.empty(0, device="cpu" if offload else weight.device) for name, weight in weights.items()
        }
        groups = [{"params": list(self._stand_ins.values())}]
        self._adam = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
        self._half_updated = False

    def update(self, lr: float, divisor: float) -> float:
        """Steps along the accumulated gradient over `divisor`, and returns its norm before clipping.

        With no gradient, or one that is 0 or not finite, the weights and the moments stay as they are. So it makes no
        difference whether tokens that have no gradient were computed.
        """
        self.check_whole()
        gradients = [local(weight.grad) for weight in self._weights.values() if weight.grad is not None]
        if not gradients:
            return 0.0
        self._half_updated = True
        try:
            own_norm = float(torch.nn.utils.get_total_norm(gradients))
            norm = math.hypot(*self._process_group.gather(own_norm)) / divisor
            if 0 < norm < math.inf:
                torch._foreach_div_(gradients, divisor * max(1.0, norm / _MAX_GRAD_NORM))
                self._adam.param_groups[0]["lr"] = lr
                names = [name for name, weight in self._weights.items() if weight.grad is not None]
                if self._offload:
                    for name in names:  # One at a time, so that the host holds one weight beside the moments.
                        self._step([name])
                else:
                    self._step(names)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                "The optimizer ran out of memory: it needs 16 bytes for each trained weight. Lower `cache_tokens`, or "
                "use a device with more memory, and the same command resumes the run. In a new run, set `lora` or "
                "choose a smaller model."
            ) from error
        self._half_updated = False
        self.drop_gradient()
        return norm

    def check_whole(self) -> None:
        if self._half_updated:
            raise RunError(
                "An update failed halfway, so these weights cannot be used. The same command resumes the run."
            )

    def drop_gradient(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def moments(self) -> dict[str, Tensor]:
        """This rank's rows of the live moments, and the step count, of each updated weight, as `name/kind`."""
        return {
            f"{name}/{kind}": value
            for name, stand_in in self._stand_ins.items()
            for kind, value in self._adam.state.get(stand_in, {}).items()
        }

    def new_moment(self, key: str) -> Tensor:
        """A live moment, for a checkpoint to fill."""
        name, kind = key.rsplit("/", 1)
        stand_in = self._stand_ins[name]
        # The fused kernel wants moments laid out like their weight, and the count on its device.
        like = torch.empty(()) if kind == "step" else local(self._weights[name])
        self._adam.state[stand_in][kind] = moment = torch.empty_like(like, device=stand_in.device)
        return moment

    def _step(self, names: list[str]) -> None:
        pairs = [(self._weights[name], self._stand_ins[name]) for name in names]
        for weight, stand_in in pairs:
            assert weight.grad is not None
            stand_in.data = local(weight).to(stand_in.device, copy=self._offload)
            stand_in.grad = local(weight.grad).to(stand_in.device)
        self._adam.step()
        for weight, stand_in in pairs:
            if self._offload:
                local(weight).copy_(stand_in)
            stand_in.grad = None
            stand_in.data = stand_in.new_empty(0)
