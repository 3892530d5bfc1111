"""AdamW on fp32 master weights, with clipping and loss scaling."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from rollwright.learner.memory import is_out_of_memory
from rollwright.model.parallelize import ONE_PROCESS, ProcessGroup, local
from rollwright.types.errors import RunError
from rollwright.utils.machine import available_memory

_MAX_GRAD_NORM = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq")
_PINNED_SHARE = 0.5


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
    """AdamW over this rank's rows. It is given a stand-in for each weight, a view of the rows while they are updated.

    With `offload` the moments wait in the host's memory, and pass through the device one weight at a time. The same
    kernel then makes the same update.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], process_group: ProcessGroup = ONE_PROCESS, *, offload: bool = False
    ) -> None:
        self._weights, self._process_group, self._offload = dict(weights), process_group, offload
        self._stand_ins = {name: torch.empty(0, device=weight.device) for name, weight in weights.items()}
        self._pin = offload and _can_pin([local(weight) for weight in weights.values()], process_group.size)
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
                if not self._adam.state:
                    # New moments would otherwise be cut from the activations' blocks, and keep those for good.
                    torch.cuda.empty_cache()
                if self._offload:
                    self._step_offloaded(names)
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
        if kind == "step":
            moment = torch.empty((), device=stand_in.device)
        else:
            rows = local(self._weights[name])
            moment = self._on_host(rows) if self._offload else torch.empty_like(rows)
        self._adam.state[stand_in][kind] = moment
        return moment

    def _step_offloaded(self, names: list[str]) -> None:
        """Copies and kernels are queued on one stream, so only the end has to wait for them."""
        for name in names:
            stand_in = self._stand_ins[name]
            state = self._adam.state[stand_in]
            on_host = {kind: state[kind] for kind in _MOMENTS if kind in state}
            for kind, moment in on_host.items():
                state[kind] = moment.to(stand_in.device, non_blocking=True, copy=True)
            self._step([name])
            for kind in _MOMENTS:
                moment = on_host[kind] if on_host else self._on_host(state[kind])
                state[kind] = moment.copy_(state[kind], non_blocking=True)
        if stand_in.is_cuda:
            torch.cuda.synchronize(stand_in.device)

    def _on_host(self, like: Tensor) -> Tensor:
        if self._pin:
            try:
                return torch.empty_like(like, device="cpu", pin_memory=True)
            except RuntimeError:  # Some systems limit pinned memory.
                self._pin = False
        return torch.empty_like(like, device="cpu")

    def _step(self, names: list[str]) -> None:
        pairs = [(self._weights[name], self._stand_ins[name]) for name in names]
        for weight, stand_in in pairs:
            assert weight.grad is not None
            stand_in.data = local(weight)
            stand_in.grad = local(weight.grad)
        self._adam.step()
        for _, stand_in in pairs:
            stand_in.grad = None
            stand_in.data = stand_in.new_empty(0)


def _can_pin(weights: list[Tensor], ranks: int) -> bool:
    """Pinned memory is copied several times faster, but torch rounds each block of it up to a power of two."""
    if not any(weight.is_cuda for weight in weights):
        return False
    pinned = sum(len(_MOMENTS) << (weight.nbytes - 1).bit_length() for weight in weights)
    return ranks * pinned <= _PINNED_SHARE * available_memory()  # All ranks may be on this machine.
