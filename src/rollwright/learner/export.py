"""Writes the trained model as a folder that plain transformers loads. The ranks take turns, a layer to a file."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rollwright.learner.distributed import ProcessGroup, local
from rollwright.learner.learner import Learner
from rollwright.learner.parallelize import OwnRows, ShardedNetwork, hollow, layers_of
from rollwright.model.loading import read_policy_model, sampling_dtype
from rollwright.model.model import PolicyModel
from rollwright.model.saving import (
    INDEX_FILE,
    Rounding,
    TrainedChat,
    adapter_weights,
    atomic_folder,
    has_lora,
    reported,
    save_model,
    write_adapter,
    write_all_but_weights,
    write_chat,
)
from rollwright.utils.files import sync

Tensors = dict[str, Tensor]


def export_model(learner: Learner, source: str, path: Path, adapter_path: Path, chat: TrainedChat | None) -> None:
    learner.check_learned()
    if isinstance(learner.policy_model, ShardedNetwork):
        save_sharded_model(learner.policy_model, source, path, adapter_path, chat)
    else:
        save_model(learner.policy_model, source, path, adapter_path, chat)


def weights_to_publish(learner: Learner) -> Iterator[tuple[str, Tensor]]:
    part = own_part(learner.policy_model, learner.process_group)
    if learner.process_group.size == 1:
        return part
    # All of it first: a rank that stopped to compress would hold up the others' gathering.
    waiting = deque((name, tensor.cpu()) for name, tensor in part)
    return (waiting.popleft() for _ in range(len(waiting)))


@torch.no_grad()
def save_sharded_model(
    policy_model: ShardedNetwork, source: str, path: Path, adapter_path: Path, chat: TrainedChat | None = None
) -> None:
    """Writes what `save_model` would, in more files."""
    process_group, rounding = policy_model.process_group, Rounding(policy_model.module, policy_model.dtype)
    if not has_lora(policy_model):
        _write(
            policy_model.module,
            joined_files(files_of(policy_model.module), local, process_group),
            process_group,
            source,
            path,
            chat,
            rounding,
        )
        return
    adapter = _join(adapter_weights(policy_model), local, process_group, owner=0)
    with _shared_folder(adapter_path, process_group) as folder, process_group.together(), reported(adapter_path):
        if process_group.leads:
            write_adapter(policy_model, adapter, folder)
            write_chat(policy_model.module, source, folder, chat)
    # A fresh base, in fp32, since the live one has the adapter's layers in it.
    with process_group.together(), OwnRows(process_group) as rows:
        base = read_policy_model(source, "fp32", narrow=False).module
    files = files_of(base)
    merge = _merger(base, adapter_path, rounding)
    merged = (
        {n: merge(files[n], whole) for n, whole in turn.items()}
        for turn in joined_files(files, rows.take, process_group)
    )
    _write(base, merged, process_group, source, path, chat, rounding)


def files_of(module: Any) -> dict[str, Tensors]:
    """What goes in each file. A layer stays together, as transformers may fuse or split its weights to save them."""
    layers, untied = layers_of(module), dict(module.named_parameters()) | dict(module.named_buffers())
    parts: dict[str, Tensors] = {}
    for name in filter(untied.__contains__, module.state_dict()):
        part = next((layer for layer in layers if name.startswith(f"{layer}.")), name.rpartition(".")[0])
        parts.setdefault(part, {})[name] = untied[name]
    return {f"model-{n:05d}-of-{len(parts):05d}.safetensors": part for n, part in enumerate(parts.values(), 1)}


def joined_files(
    files: dict[str, Tensors], rows_of: Callable[[Tensor], Tensor], process_group: ProcessGroup
) -> Iterator[dict[str, Tensors]]:
    """In each turn a rank gets one file's tensors whole, or no file."""
    names = list(files)
    for start in range(0, len(names), process_group.size):
        turn = enumerate(names[start : start + process_group.size])
        yield {name: whole for owner, name in turn if (whole := _join(files[name], rows_of, process_group, owner))}


def _join(tensors: Tensors, rows_of: Callable[[Tensor], Tensor], process_group: ProcessGroup, owner: int) -> Tensors:
    joined = {}
    for name, tensor in tensors.items():
        sharded = isinstance(tensor, torch.nn.Parameter)  # All ranks have the whole of a buffer.
        whole = process_group.collect(rows_of(tensor), len(tensor), owner) if sharded else tensor
        if whole is not None and process_group.rank == owner:
            joined[name] = whole
    return joined


def _merger(base: Any, adapter_path: Path, rounding: Rounding) -> Callable[[Tensors, Tensors], Tensors]:
    """Gives a function that fills some of the hollow base's weights for long enough to let peft merge into them."""
    from peft import PeftModel  # slow to import
    from peft.tuners.lora import LoraLayer

    adapted = PeftModel.from_pretrained(base, adapter_path, torch_device="cpu")
    layers = [layer for layer in adapted.modules() if isinstance(layer, LoraLayer)]

    def merge(weights: Tensors, values: Tensors) -> Tensors:
        for name, weight in weights.items():
            weight.data = rounding.as_loaded(name, values[name])
        filled = set(weights.values())
        for layer in layers:
            if not filled.isdisjoint(layer.get_base_layer().parameters()):
                layer.merge()
        merged = {name: weight.data for name, weight in weights.items()}
        for weight in weights.values():
            hollow(weight)
        return merged

    return merge


def _write(
    module: Any,
    turns: Iterator[dict[str, Tensors]],
    process_group: ProcessGroup,
    source: str,
    path: Path,
    chat: TrainedChat | None,
    rounding: Rounding,
) -> None:
    places: dict[str, str] = {}
    size = 0
    with _shared_folder(path, process_group) as folder:
        for turn in turns:
            with process_group.together(), reported(path):
                while turn:
                    file, tensors = turn.popitem()
                    tensors = {name: rounding.stochastic(name, tensor) for name, tensor in tensors.items()}
                    tensors = {name: t.contiguous() for name, t in revert_weight_conversion(module, tensors).items()}
                    save_file(tensors, folder / file, {"format": "pt"})
                    sync(folder / file)
                    places |= dict.fromkeys(tensors, file)
                    size += sum(tensor.nbytes for tensor in tensors.values())
                    del tensors
        places = {name: file for theirs in process_group.gather(places) for name, file in theirs.items()}
        index = {"metadata": {"total_size": sum(process_group.gather(size))}, "weight_map": places}
        with process_group.together(), reported(path):
            if process_group.leads:
                write_all_but_weights(module, source, folder, rounding.dtype, chat)
                (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


@contextmanager
def _shared_folder(path: Path, process_group: ProcessGroup) -> Iterator[Path]:
    """The leader's `atomic_folder`, for all ranks to fill."""
    with ExitStack() as stack:
        with process_group.together():
            folder = stack.enter_context(atomic_folder(path)) if process_group.leads else path
        yield process_group.broadcast(folder)
        with process_group.together():
            stack.close()


# Gives each rank a share of the trained weights, as whole tensors in the sampler's precision.


def owners(weights: Mapping[str, Tensor], ranks: int) -> dict[str, int]:
    """The same at each version, so that a rank's part has deltas. The largest go first, each to the emptiest rank."""
    loads, owner_of = [0] * ranks, {}
    for name in sorted(weights, key=lambda name: -weights[name].numel()):
        owner_of[name] = owner = loads.index(min(loads))
        loads[owner] += weights[name].numel()
    return owner_of


def own_part(policy_model: PolicyModel, process_group: ProcessGroup) -> Iterator[tuple[str, Tensor]]:
    """All ranks must run this to its end."""
    weights = policy_model.trainable()
    owner_of = owners(weights, process_group.size)
    for name, weight in weights.items():
        whole = process_group.collect(
            local(weight).to(sampling_dtype(weight, policy_model.dtype)), len(weight), owner_of[name]
        )
        if whole is not None:
            yield name, whole
