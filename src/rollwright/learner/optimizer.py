"""A torch optimizer on fp32 master weights, with clipping and loss scaling, on any number of ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from rollwright.learner.memory import explaining_memory
from rollwright.learner.optimizer_factory import OptimizerFactory
from rollwright.learner.optimizer_state import CommonState, Outline, fill_outline, map_tensors, outline_of, tensors_in
from rollwright.model.parallelize import ONE_PROCESS, ProcessGroup, local
from rollwright.types.errors import RunError
from rollwright.utils.machine import available_memory
from rollwright.utils.redaction import public_identity
from rollwright.utils.user_code import user_traceback

COMMON = "optimizer"
"""In place of a weight's name, for the state that belongs to no one weight."""
# As in torch's `clip_grad_norm_`.
_CLIP_EPSILON = 1e-6
_PINNED_SHARE = 0.5
_NO_MEMORY = (
    "The optimizer ran out of memory: it needs each trained weight, its gradient and its state, which is 16 bytes with "
    "AdamW. Lower `cache_tokens`, or use a device with more memory, and the same command resumes the run. In a new "
    "run, set `lora` or choose a smaller model."
)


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
    """The torch optimizer is given a stand-in for each weight, which is a view of its values while they are updated.

    Each rank updates its own rows. But where an update needs the whole weight, one rank owns that weight's state: it
    gathers the weight and its gradient, updates it, and sends the rows back.

    With `offload` the state waits in the host's memory, and passes through the device one weight at a time. The same
    kernel then makes the same update.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        process_group: ProcessGroup = ONE_PROCESS,
        *,
        factory: OptimizerFactory | None = None,
        offload: bool = False,
    ) -> None:
        """All ranks call this together, as they do `reset` and `update`."""
        self._weights, self._process_group, self._offload = dict(weights), process_group, offload
        self._factory = factory = factory or OptimizerFactory()
        whole = {name: weight for name, weight in weights.items() if factory.needs_whole(name, weight)}
        self._owners = process_group.owners(whole) if process_group.size > 1 else {}
        self._pin = offload and _can_pin([local(weight) for weight in weights.values()], process_group.size)
        self._half_updated = False
        self.has_updated = False
        self.reset()

    def reset(self) -> None:
        """Makes a new torch optimizer. It sees the weights as they are now, since some start their state from them."""
        self._stand_ins: dict[str, Tensor] = {}
        for name, weight in self._weights.items():
            values = self._gather(name, weight)
            self._stand_ins[name] = torch.nn.Parameter(local(weight)[:0] if values is None else values)
        with self._process_group.together(), self._explaining():
            self.inner = self._factory.make(self._stand_ins)
            self._lr_shares = [float(group["lr"]) / self._factory.lr for group in self.inner.param_groups]
            self._common = CommonState(self.inner)
            for name, stand_in in self._stand_ins.items():
                stand_in.data = stand_in.new_empty(0)
                if not self._has_state_of(name):
                    self.inner.state.pop(stand_in, None)
                elif self._offload and stand_in in self.inner.state:
                    self._move_to_host(stand_in, {})

    @property
    def label(self) -> str:
        return self._factory.settings.label

    @property
    def kind(self) -> str:
        """Optimizers of one kind can go on from each other's state. An edited function may make another class."""
        settings = self._factory.settings
        identity: str = public_identity({"optimizer": settings.identity})["optimizer"]
        return f"{identity} ({type(self.inner).__name__})" if settings.is_own else identity

    def update(self, lr: float, divisor: float) -> float:
        """Steps along the accumulated gradient over `divisor`, and returns its norm before clipping.

        With no gradient, or one that is 0 or not finite, the weights and the state stay as they are: nothing decays,
        and no momentum moves them. So it makes no difference whether tokens that have no gradient were computed.
        """
        self.check_whole()
        gradients = {name: local(weight.grad) for name, weight in self._weights.items() if weight.grad is not None}
        if not gradients:
            return 0.0
        self._half_updated = True
        with explaining_memory(_NO_MEMORY):
            own_norm = float(torch.nn.utils.get_total_norm(gradients.values()))
            norm = math.hypot(*self._process_group.gather(own_norm)) / divisor
            if 0 < norm < math.inf:
                clip = self._factory.settings.clip
                excess = max(1.0, (norm + _CLIP_EPSILON) / clip) if clip else 1.0
                torch._foreach_div_(list(gradients.values()), divisor * excess)
                for group, share in zip(self.inner.param_groups, self._lr_shares, strict=True):
                    group["lr"] = lr * share
                if not self.has_updated:
                    # New state would otherwise be cut from the activations' blocks, and keep those for good.
                    torch.cuda.empty_cache()
                rows = [name for name in gradients if name not in self._owners]
                self._step({name: (local(self._weights[name]), gradients[name]) for name in rows})
                for turn in self._turns(gradients):
                    self._step_whole(turn)
                self.has_updated = True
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
        """The live tensors of this rank's state, step counts included, as `name/kind`."""
        return {
            f"{name}/{kind}": tensor
            for name, state in self._states().items()
            for kind, tensor in tensors_in(state).items()
        }

    def outlines(self) -> dict[str, Outline]:
        """The rest of this rank's state, for each weight whose state is more than a dict of tensors."""
        return {
            name: outline_of(state)
            for name, state in self._states().items()
            if not all(isinstance(kind, str) and type(value) is Tensor for kind, value in state.items())
        }

    def is_cut(self, key: str, moment: Tensor) -> bool:
        """Whether each of several ranks has its rows of that moment."""
        return self._process_group.size > 1 and moment.ndim > 0 and key.partition("/")[0] not in self._owners

    def saves(self, key: str) -> bool:
        """Whether this rank writes a moment that is not cut. Of a step count that all ranks have, the leader does."""
        return self._owners.get(key.partition("/")[0], 0) == self._process_group.rank

    def restore(self, moments: Iterable[tuple[str, Tensor]], outlines: Mapping[str, Outline]) -> None:
        """Copies this rank's part out of the whole state, which any number of ranks may have saved."""
        self.inner.state.clear()
        tensors: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, whole in moments:
            name, _, kind = key.partition("/")
            if self._has_state_of(name):
                saved = whole[self._process_group.rows(len(whole))] if self.is_cut(key, whole) else whole
                tensors[name][kind] = self._new_moment(name, kind, saved).copy_(saved)
        for name in filter(self._has_state_of, tensors.keys() | outlines.keys()):
            state: Any = fill_outline(outlines[name], tensors[name]) if name in outlines else tensors[name]
            if name == COMMON:
                self._common.write(state)
            else:
                self.inner.state[self._stand_ins[name]] = state

    def _states(self) -> dict[str, dict[Any, Any]]:
        states = {name: self.inner.state.get(stand_in) for name, stand_in in self._stand_ins.items()}
        return {name: state for name, state in (states | {COMMON: self._common.read()}).items() if state}

    def _has_state_of(self, name: str) -> bool:
        return self._owners.get(name, self._process_group.rank) == self._process_group.rank

    def _new_moment(self, name: str, kind: str, like: Tensor) -> Tensor:
        rows = local(next(iter(self._weights.values())) if name == COMMON else self._weights[name])
        # torch keeps a step count on the host, unless a kernel reads it.
        in_kernel = any(group.get("fused") or group.get("capturable") for group in self.inner.param_groups)
        if kind == "step" and not in_kernel:
            return torch.empty_like(like, device="cpu")
        if (like.shape, like.dtype) == (rows.shape, rows.dtype):
            like = rows  # A fused kernel wants moments laid out like their weight.
        return self._on_host(like) if self._offload and like.ndim else torch.empty_like(like, device=rows.device)

    def _gather(self, name: str, tensor: Tensor) -> Tensor | None:
        """What this rank updates of a weight, or of its gradient: its rows, or else all or nothing."""
        if name not in self._owners:
            return local(tensor)
        return self._process_group.collect(local(tensor), len(tensor), self._owners[name])

    def _turns(self, names: Iterable[str]) -> Iterator[list[str]]:
        """The owned weights, one for each rank at a time. Those of a turn are about equally large, so no rank waits."""
        by_owner = defaultdict(list)
        for name in sorted(filter(self._owners.__contains__, names), key=lambda name: -self._weights[name].numel()):
            by_owner[self._owners[name]].append(name)
        for turn in zip_longest(*by_owner.values()):
            yield [name for name in turn if name is not None]

    def _step_whole(self, names: list[str]) -> None:
        own = {}
        for name in names:
            weight = self._weights[name]
            assert weight.grad is not None
            values, gradient = self._gather(name, weight), self._gather(name, weight.grad)
            if values is not None and gradient is not None:
                own[name] = values, gradient
        with self._process_group.together():
            self._step(own)
        for name in names:
            weight, whole = self._weights[name], own[name][0] if name in own else None
            self._process_group.spread(whole, local(weight), len(weight), self._owners[name])

    def _step(self, tensors: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """Changes each weight's values in place, given its gradient."""
        if not tensors:
            return
        with self._explaining():
            if self._offload:
                self._step_offloaded(tensors)
            else:
                self._step_at_once(tensors)

    def _step_offloaded(self, tensors: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """Copies and kernels are queued on one stream, so only the end has to wait for them."""
        device = next(iter(self._stand_ins.values())).device

        def to_device(_: str, moment: Tensor) -> Tensor:
            return moment.to(device, non_blocking=True, copy=True) if moment.ndim else moment

        for name, pair in tensors.items():
            stand_in = self._stand_ins[name]
            state = self.inner.state[stand_in]
            on_host = tensors_in(state)
            state.update(map_tensors(state, to_device))
            self._step_at_once({name: pair})
            self._move_to_host(stand_in, on_host)
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    def _move_to_host(self, stand_in: Tensor, buffers: Mapping[str, Tensor]) -> None:
        def to_host(kind: str, moment: Tensor) -> Tensor:
            if not moment.ndim:
                return moment
            buffer = buffers.get(kind)
            if buffer is None or (buffer.shape, buffer.dtype) != (moment.shape, moment.dtype):
                buffer = self._on_host(moment)
            return buffer.copy_(moment, non_blocking=True)

        state = self.inner.state[stand_in]
        state.update(map_tensors(state, to_host))

    def _on_host(self, like: Tensor) -> Tensor:
        if self._pin:
            try:
                return torch.empty_like(like, device="cpu", pin_memory=True)
            except RuntimeError:  # Some systems limit pinned memory.
                self._pin = False
        return torch.empty_like(like, device="cpu")

    @torch.no_grad()
    def _step_at_once(self, tensors: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        for name, (values, gradient) in tensors.items():
            self._stand_ins[name].data = values
            self._stand_ins[name].grad = gradient
        self.inner.step()
        for name, (values, _) in tensors.items():
            stand_in = self._stand_ins[name]
            if stand_in.data_ptr() != values.data_ptr():  # The optimizer assigned to `.data`.
                values.copy_(stand_in)
            stand_in.grad = None
            stand_in.data = stand_in.new_empty(0)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Else a fault of the user's optimizer would count as a crash, and the learner be started again and again."""
        settings = self._factory.settings
        try:
            with explaining_memory(_NO_MEMORY):
                yield
        except Exception as error:
            if isinstance(error, RunError | torch.AcceleratorError) or not (settings.is_own or settings.args):
                raise
            raise RunError(f"`optimizer` {settings.label!r} raised an exception:\n{user_traceback(error)}") from error


def _can_pin(weights: list[Tensor], ranks: int) -> bool:
    """Pinned memory is copied several times faster, but torch rounds each block of it up to a power of two."""
    if not any(weight.is_cuda for weight in weights):
        return False
    pinned = sum(2 << (weight.nbytes - 1).bit_length() for weight in weights)  # As for AdamW's two moments.
    return ranks * pinned <= _PINNED_SHARE * available_memory()  # All ranks may be on this machine.
