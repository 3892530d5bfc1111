"""Refuses a run that the device's memory or the disk cannot hold.

Activations, the sampler's cache and the journal are left out, so a run that is refused here could never have fitted.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from rollwright.config.settings import Settings
from rollwright.learner.footprint import Footprint, MemoryLayout, count_weights, format_bytes
from rollwright.model.loading import default_device
from rollwright.types.errors import SettingsError
from rollwright.types.step import DiskPlan
from rollwright.utils.machine import available_memory, usable_memory

_SUGGESTED_RANK = 16
# A remedy is offered only if it leaves room for what is not counted.
_SUGGESTED_SHARE = 0.8
# The rest is for the other workers, and for the file of a checkpoint that is being written.
_HOST_SHARE = 0.8


def check_fits(
    settings: Settings, layout: MemoryLayout, *, training: bool = True, disk: DiskPlan | None = None
) -> Footprint | None:
    """Raises `SettingsError`, with the sum and with what would fit. Returns what it counted, if the config tells."""
    device = default_device()
    if (footprint := count_weights(settings, training=training, layout=layout)) is None:
        return None
    # Beside a sampler, the memory plan offloads by itself. On a CPU, the host's memory is the device's.
    offload = layout.offload or (layout.sampler and host_holds_moments(footprint))
    layout = replace(layout, offload=offload and device.type != "cpu")
    parts, capacity = footprint.memory(layout), device_memory(device)
    if sum(parts.values()) > capacity:
        place = f"each of its {layout.ranks} ranks" if layout.ranks > 1 else "one device"
        terms = ", ".join(f"{format_bytes(total)} for {name}" for name, total in parts.items())
        raise SettingsError(
            f"{settings.model!r} has {footprint.base:,} weights, and this run needs at least "
            f"{format_bytes(sum(parts.values()))} of memory on {place}: {terms}. Activations and the sampler's cache "
            f"come on top, and the device ({device}) has {format_bytes(capacity)}. "
            + _memory_remedies(settings, footprint, layout, device, capacity)
        )
    if disk:
        _check_disk(footprint, disk)
    return footprint


def host_holds_moments(footprint: Footprint) -> bool:
    return footprint.can_offload and footprint.moment_bytes <= _HOST_SHARE * available_memory()


def device_memory(device: torch.device) -> int:
    """All of it: what is in use now may be freed, as by a sampler that takes turns."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return usable_memory() + psutil.swap_memory().total


def _memory_remedies(
    settings: Settings, footprint: Footprint, layout: MemoryLayout, device: torch.device, capacity: int
) -> str:
    alone = replace(layout, sampler=False, offload=layout.offload and not layout.sampler)
    options: dict[str, tuple[Footprint, MemoryLayout]] = {}
    if footprint.trained and not settings.lora:
        if adapted := count_weights(settings.model_copy(update={"lora": _SUGGESTED_RANK, "train_vision": False})):
            options[f"`lora = {_SUGGESTED_RANK}`"] = adapted, layout
        if device.type != "cpu" and footprint.can_offload:
            options["a learner pool with `offload`, and a GPU for the sampler"] = (
                footprint,
                replace(alone, offload=True),
            )
    if footprint.dtype == torch.float32:
        options['`precision = "bf16"`'] = replace(footprint, dtype=torch.bfloat16), layout
    if footprint.trained and device.type != "cpu" and footprint.can_offload:
        whole = sum(footprint.memory(replace(alone, ranks=1)).values())
        room = _SUGGESTED_SHARE * capacity - 8 * footprint.largest_whole
        ranks = int(whole / max(room, 1)) + 1
        options[f"a learner pool with `replicas = {ranks}`, and a GPU for the sampler"] = (
            footprint,
            replace(alone, ranks=ranks),
        )
    needs = {name: sum(option.memory(where).values()) for name, (option, where) in options.items()}
    fitting = [f"{name} ({format_bytes(need)})" for name, need in needs.items() if need <= _SUGGESTED_SHARE * capacity]
    if not fitting:
        return "Choose a smaller model, or a device with more memory."
    return f"What fits, with its sum for each device: {'; '.join(fitting)}."


def _check_disk(footprint: Footprint, plan: DiskPlan) -> None:
    checkpoint, model = footprint.checkpoint_bytes, footprint.model_bytes
    best = (4 * footprint.trained if footprint.lora else model) if plan.best_path else 0
    # A new best model is whole before the old one goes, and the last step's may be one.
    first_best = best if plan.best_path and not plan.best_path.exists() else 0
    and_best = f", and best models of {format_bytes(best)} each, 2 at a time" if best else ""
    place, model_place = _existing(plan.checkpoints_path), _existing(plan.model_path.parent)
    if place.stat().st_dev != model_place.stat().st_dev:  # checkpoints/ is a link to another disk.
        _check_free(model_place, model + first_best + best, f"the final model of {format_bytes(model)}{and_best}", "")
        model = first_best = best = 0
    # Old checkpoints are deleted once a new one is whole, so theirs is room for all but the first new one.
    old = sum(file.stat().st_size for file in plan.checkpoints_path.glob("step-*/**/*") if file.is_file())
    at_once, at_end = min(plan.checkpoints, plan.keep + 1), min(plan.checkpoints, plan.keep)
    first = checkpoint if plan.checkpoints else model
    need = first_best + max(first, at_once * checkpoint - old, at_end * checkpoint + model + best - old)
    what = f"checkpoints of {format_bytes(checkpoint)} each, {at_once} at a time"
    if model:
        what += f", and the final model of {format_bytes(model)}{and_best}"
    free = shutil.disk_usage(place).free - first_best
    keep = (free + old - max(checkpoint, model + best)) // checkpoint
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
            f"The run needs at least {format_bytes(need)} more of the disk at {place}, which has "
            f"{format_bytes(usage.free)} free. It writes {what}. Free some space, or put `out` on a larger "
            f"disk{remedies}."
        )


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())
