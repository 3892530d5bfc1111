"""The learner's memory: whether a run can fit, how to tell that it ran out, and offloading to the host.

What a run is sure to need is counted from the model's config before any weight is read. Activations, the sampler's
cache and the journal are left out, so a run that is refused here could never have fitted.
"""

import gc
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, UntypedStorage

from rollwright.config.settings import Settings, model_source
from rollwright.model.loading import add_lora, compute_dtype, default_device, empty_module
from rollwright.model.parallelize import local
from rollwright.types.errors import SettingsError
from rollwright.types.step import DiskPlan
from rollwright.utils.machine import usable_memory

_SUGGESTED_RANK = 16
# A remedy is offered only if it leaves room for what is not counted.
_SUGGESTED_SHARE = 0.8
# Out of memory on a CPU, torch raises a plain RuntimeError, from its own allocator or from C++.
_CPU_MESSAGES = ("DefaultCPUAllocator", "std::bad_alloc")


@dataclass(frozen=True, kw_only=True)
class MemoryLayout:
    """What one device holds of the learner, and what it holds beside it."""

    ranks: int = 1
    offload: bool = False
    sampler: bool = False
    reference: bool = False


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Counts of weights."""

    base: int
    trained: int
    """Those that are sure to get a gradient."""
    lora: bool
    dtype: torch.dtype

    def memory(self, layout: MemoryLayout) -> dict[str, int]:
        """The bytes on one device, by what they hold."""
        size = self.dtype.itemsize
        frozen = self.lora or not self.trained
        parts = {
            "weights": size * self.base + 4 * self.trained if frozen else 4 * self.base,
            "gradients": 4 * self.trained,
            "AdamW's moments": 0 if layout.offload else 8 * self.trained,
            # In fp32 the sampler shares the learner's tensors.
            "the sampler's copy": size * self.trained if layout.sampler and size < 4 else 0,
            "the reference model for `kl`": size * self.base if layout.reference and not self.lora else 0,
        }
        return {name: total // layout.ranks for name, total in parts.items() if total}

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * self.trained

    @property
    def model_bytes(self) -> int:
        return self.dtype.itemsize * self.base


def check_fits(
    settings: Settings, layout: MemoryLayout, *, training: bool = True, disk: DiskPlan | None = None
) -> None:
    """Raises `SettingsError`, with the sum and with what would fit."""
    device = default_device()
    if (footprint := count_weights(settings, training=training)) is None:
        return
    # On a CPU, the host's memory is the device's.
    layout = replace(layout, offload=layout.offload and device.type != "cpu")
    parts, capacity = footprint.memory(layout), device_memory(device)
    if sum(parts.values()) > capacity:
        place = f"each of its {layout.ranks} ranks" if layout.ranks > 1 else "one device"
        terms = ", ".join(f"{_size(total)} for {name}" for name, total in parts.items())
        raise SettingsError(
            f"{settings.model!r} has {footprint.base:,} weights, and this run needs at least "
            f"{_size(sum(parts.values()))} of memory on {place}: {terms}. Activations and the sampler's cache come on "
            f"top, and the device ({device}) has {_size(capacity)}. "
            + _memory_remedies(settings, footprint, layout, device, capacity)
        )
    if disk:
        _check_disk(footprint, disk)


def count_weights(settings: Settings, *, training: bool = True) -> Footprint | None:
    """None if the config does not tell: loading then says what is wrong with it.

    Quantised weights count as what they become, and an adapter as the base that it is merged into.
    """
    try:
        module = empty_module(model_source(settings))
    except (OSError, ValueError):
        return None
    base = _count(module.parameters())
    if settings.lora and training:
        with torch.device("meta"):
            add_lora(module, settings.lora, settings.seed)
    # A vision tower, or any other module beside the language model, may never get a gradient.
    blocks: list[Any] = [module] if settings.train_vision else [module.get_decoder(), module.get_output_embeddings()]
    weights = {weight for block in blocks if block for weight in block.parameters()}
    trained = [weight for weight in weights if weight.requires_grad and training]
    return Footprint(
        base=base, trained=_count(trained), lora=bool(settings.lora), dtype=compute_dtype(settings.precision)
    )


def device_memory(device: torch.device) -> int:
    """All of it: what is in use now may be freed, as by a sampler that takes turns."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return usable_memory() + psutil.swap_memory().total


def _memory_remedies(
    settings: Settings, footprint: Footprint, layout: MemoryLayout, device: torch.device, capacity: int
) -> str:
    alone = replace(layout, sampler=False)
    options: dict[str, tuple[Footprint, MemoryLayout]] = {}
    if footprint.trained and not settings.lora:
        if adapted := count_weights(settings.model_copy(update={"lora": _SUGGESTED_RANK, "train_vision": False})):
            options[f"`lora = {_SUGGESTED_RANK}`"] = adapted, layout
        if device.type != "cpu":
            options["a learner pool with `offload`, and a GPU for the sampler"] = (
                footprint,
                replace(alone, offload=True),
            )
    if footprint.dtype == torch.float32:
        options['`precision = "bf16"`'] = replace(footprint, dtype=torch.bfloat16), layout
    if footprint.trained and device.type != "cpu":
        whole = sum(footprint.memory(replace(alone, ranks=1)).values())
        ranks = int(whole / (_SUGGESTED_SHARE * capacity)) + 1
        options[f"a learner pool with `replicas = {ranks}`, and a GPU for the sampler"] = (
            footprint,
            replace(alone, ranks=ranks),
        )
    needs = {name: sum(option.memory(where).values()) for name, (option, where) in options.items()}
    fitting = [f"{name} ({_size(need)})" for name, need in needs.items() if need <= _SUGGESTED_SHARE * capacity]
    if not fitting:
        return "Choose a smaller model, or a device with more memory."
    return f"What fits, with its sum for each device: {'; '.join(fitting)}."


def _check_disk(footprint: Footprint, plan: DiskPlan) -> None:
    checkpoint, model = footprint.checkpoint_bytes, footprint.model_bytes
    place, model_place = _existing(plan.checkpoints_path), _existing(plan.model_path.parent)
    if place.stat().st_dev != model_place.stat().st_dev:  # checkpoints/ is a link to another disk.
        _check_free(model_place, model, f"the final model of {_size(model)}", "")
        model = 0
    # Old checkpoints are deleted once a new one is whole, so theirs is room for all but the first new one.
    old = sum(file.stat().st_size for file in plan.checkpoints_path.glob("step-*/**/*") if file.is_file())
    at_once, at_end = min(plan.checkpoints, plan.keep + 1), min(plan.checkpoints, plan.keep)
    first = checkpoint if plan.checkpoints else model
    need = max(first, at_once * checkpoint - old, at_end * checkpoint + model - old)
    what = f"checkpoints of {_size(checkpoint)} each, {at_once} at a time"
    if model:
        what += f", and the final model of {_size(model)}"
    free = shutil.disk_usage(place).free
    keep = (free + old - max(checkpoint, model)) // checkpoint
    remedies = []
    if keep >= 1 and free >= first:
        remedies.append(f"set `keep_checkpoints = {keep}`")
    if not footprint.lora:
        remedies.append("in a new run set `lora`, whose checkpoints hold only the adapter")
    _check_free(place, need, what, "".join(f", or {remedy}" for remedy in remedies))


def _check_free(place: Path, need: int, what: str, remedies: str) -> None:
    usage = shutil.disk_usage(place)
    if usage.total and need > usage.free:  # Some mounts of object stores report no size.
        raise SettingsError(
            f"The run needs at least {_size(need)} more of the disk at {place}, which has {_size(usage.free)} free. "
            f"It writes {what}. Free some space, or put `out` on a larger disk{remedies}."
        )


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _CPU_MESSAGES)


class OffloadedTensors:
    """Empties storages and fills them again, so that every view that FSDP and the optimizer keep stays good."""

    def __init__(self) -> None:
        self._copies: list[tuple[UntypedStorage, UntypedStorage]] = []

    def offload(self, tensors: Iterable[Tensor]) -> None:
        if self._copies:
            return
        for storage in [local(tensor).untyped_storage() for tensor in tensors]:
            # An empty storage was shared with an earlier tensor. One that cannot be resized is mapped from a file.
            if storage.nbytes() and storage.resizable():
                self._copies.append((storage, UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)
        gc.collect()
        torch.cuda.empty_cache()

    def restore(self) -> None:
        while self._copies:
            storage, copy = self._copies.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
