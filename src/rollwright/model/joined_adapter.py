"""Joins a run's LoRA with the adapter that it was trained on top of, since peft cannot name an adapter as a base.

Two low-rank updates add up to one whose factors are theirs side by side: B1 A1 + B2 A2 = [B1 B2] [A1; A2].
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from rollwright.model.adapters import PREFIX, GivenAdapter, ModuleChange, base_skeleton, with_lora_layers
from rollwright.model.architectures import path_of
from rollwright.model.lora import lora_layers, name_base
from rollwright.model.weight_files import SharedFolder, Tensors, collector
from rollwright.types.errors import SettingsError
from rollwright.utils.hub import ADAPTER_FILES
from rollwright.utils.model_source import ModelSource


class _Factors(NamedTuple):
    """Of one weight's update. A plain layer counts as one expert."""

    a: Tensor
    """[experts, rank, inputs]"""
    b: Tensor
    """[outputs, rank, experts], times the adapter's scaling."""
    is_parameter: bool
    """Whether peft adapts it as one of `target_parameters`."""

    @classmethod
    def of(cls, layer: Any, a: Tensor, b: Tensor) -> "_Factors":
        experts, scaled = getattr(layer, "num_experts", 1), b.cpu().float() * layer.scaling["default"]
        a = a.cpu().float().reshape(experts, -1, a.shape[1])
        return cls(a, scaled.reshape(len(b), -1, experts), hasattr(layer, "parameter_name"))


def check_joinable(source: ModelSource, module: Any) -> None:
    """What is no low-rank update is saved whole, which peft cannot do for a layer that has a LoRA."""
    ends = [path_of(module, part) for part in (module.get_input_embeddings(), module.get_output_embeddings())]
    for path, change in GivenAdapter(source, module).changes.items():
        has_matrix = any(weight.ndim > 1 for weight in change.twin.parameters())
        if has_matrix and path not in ends and not _is_low_rank(change):
            raise not_joinable(source, f"its change to {path} is not a plain LoRA's")


def not_joinable(source: str, cause: str) -> SettingsError:
    return SettingsError(
        f"A new LoRA on {source!r} could not be saved as one adapter of its base, because {cause}. Remove `lora`, "
        "or set `model` to a whole model with these weights, such as a run's model/."
    )


def _is_low_rank(change: ModuleChange) -> bool:
    return not change.replaced and all(map(_is_plain_lora, change.layers))


def _is_plain_lora(layer: Any) -> bool:
    """Not on an embedding or a convolution, and with no bias or norm of its own."""
    if not getattr(layer, "lora_A", None) or layer.lora_variant or layer.lora_bias["default"]:
        return False
    return _matrices(layer)[0].ndim == 2


def write_joined(module: Any, source: ModelSource, folder: SharedFolder) -> None:
    """`module` has the adapter `source` merged into it, and a LoRA of its own. All ranks call this together."""
    process_group = folder.process_group

    def on_leader(tensor: Tensor) -> Tensor | None:
        return collector({"": tensor}, process_group)("", 0)

    with folder.writing():
        given = GivenAdapter(source, module)
    factors: dict[str, list[_Factors]] = {}
    whole: Tensors = {}
    for path, change in given.changes.items():
        if _is_low_rank(change):
            for layer in change.layers:
                factors[_weight_name(path, layer)] = [_Factors.of(layer, *_matrices(layer))]
            continue
        for name, weight in module.get_submodule(path).state_dict(keep_vars=True).items():
            if (collected := on_leader(weight)) is not None:
                whole[f"{path}.{name}"] = collected.to("cpu", torch.float32, copy=True)
    for path, layer in lora_layers(module):
        a, b = map(on_leader, _matrices(layer))
        if a is not None and b is not None:
            factors.setdefault(_weight_name(path, layer), []).append(_Factors.of(layer, a, b))
    with folder.writing():
        if process_group.leads:
            _write(module, source, factors, whole, folder.path)


def _write(module: Any, source: ModelSource, factors: dict[str, list[_Factors]], whole: Tensors, folder: Path) -> None:
    """All layers get one rank, with zeros to spare, and a scaling of 1: vLLM and SGLang read no patterns of either."""
    from peft import LoraConfig, get_peft_model_state_dict  # slow to import

    rank = max(sum(part.a.shape[1] for part in parts) for parts in factors.values())
    targets = [name.removesuffix(".weight") for name, parts in factors.items() if not parts[-1].is_parameter]
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=targets,
        target_parameters=[name for name, parts in factors.items() if parts[-1].is_parameter] or None,
        fan_in_fan_out=module.peft_config["default"].fan_in_fan_out,
        task_type="CAUSAL_LM",
    )
    adapted = with_lora_layers(skeleton := base_skeleton(source, module, {}), config)
    for path, layer in lora_layers(skeleton):
        parts = factors[_weight_name(path, layer)]
        layer.lora_A["default"].weight = torch.nn.Parameter(_joined([part.a for part in parts], rank).flatten(0, 1))
        layer.lora_B["default"].weight = torch.nn.Parameter(_joined([part.b for part in parts], rank).flatten(1, 2))
    tensors = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    tensors |= {PREFIX + name: weight for name, weight in whole.items()}
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / ADAPTER_FILES[0], {"format": "pt"})
    config.modules_to_save = sorted({name.rpartition(".")[0] for name in whole}) or None
    config.target_modules = targets  # peft has shortened them, so that they would match in another model too.
    config.inference_mode = True
    name_base(config, source.whole)
    config.save_pretrained(str(folder))


def _joined(factors: list[Tensor], rank: int) -> Tensor:
    joined = torch.cat(factors, dim=1)
    return torch.nn.functional.pad(joined, (0, 0, 0, rank - joined.shape[1]))


def _matrices(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight


def _weight_name(path: str, layer: Any) -> str:
    """In the base. peft nests the layers of a module that has several adapted weights."""
    return f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}"
