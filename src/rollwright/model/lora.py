"""Puts a run's own LoRA on a model. peft finds the layers, and targets that it would pass over are refused."""

import re
import warnings
from typing import Any

import torch

from rollwright.config.optimizer import ALL_LINEAR, Lora, LoraSettings
from rollwright.model.architectures import body_path, has_towers
from rollwright.model.experts import experts_of
from rollwright.model.files import first_line
from rollwright.types.errors import SettingsError
from rollwright.utils.hub import snapshot_origin

_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
# SGLang joins the adapters of the first layers into one, and looks for them only beside the second.
_SGLANG_FUSED = (({"q_proj", "k_proj", "v_proj"}, {"q_proj", "v_proj"}), ({"gate_proj", "up_proj"}, {"gate_proj"}))


def add_lora(module: Any, lora: Lora, seed: int) -> None:
    from peft import get_peft_model  # slow to import

    config, targets = new_lora_config(module, lora), LoraSettings.of(lora).targets
    torch.manual_seed(seed)
    if targets == ALL_LINEAR:
        get_peft_model(module, config).eval()
    else:
        _add_to_targets(module, config, targets)
    name_base(config, module.name_or_path)


def new_lora_config(module: Any, lora: Lora) -> Any:
    from peft import LoraConfig  # slow to import

    settings = LoraSettings.of(lora)
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=int(settings.alpha) if settings.alpha.is_integer() else settings.alpha,  # type: ignore[arg-type]
        target_modules=_all_linear(module) if settings.targets == ALL_LINEAR else settings.targets,
        task_type="CAUSAL_LM",
    )
    config.exclude_modules = _unadaptable(module) or None
    config.fan_in_fan_out = any(map(_is_conv1d, module.modules()))
    return config


def name_base(config: Any, folder: str) -> None:
    """A saved adapter names its base, which must load on other machines and after a push to the Hub."""
    config.base_model_name_or_path, config.revision = snapshot_origin(folder) or (str(folder), None)


def lora_layers(module: Any) -> list[tuple[str, Any]]:
    return [(path, layer) for path, layer in module.named_modules() if hasattr(layer, "lora_A")]


def _adapted_paths(module: Any) -> list[str]:
    """Without the LoRAs on bare parameters, such as a mixture's experts."""
    return [path for path, layer in lora_layers(module) if not hasattr(layer, "parameter_name")]


def check_for_sglang(module: Any) -> None:
    """`module` has its LoRA."""
    adapted = set(_adapted_paths(module))
    for path in sorted(adapted):
        parent, _, name = path.rpartition(".")
        siblings = dict(module.get_submodule(parent).named_children())
        for fused, needed in _SGLANG_FUSED:
            missing = sorted(each for each in needed & siblings.keys() if f"{parent}.{each}" not in adapted)
            if name in fused and missing:
                raise SettingsError(
                    f"SGLang cannot load an adapter that has {path} without {missing[0]}. Add that to `lora.targets`, "
                    "or use another sampler `backend`."
                )


def _add_to_targets(module: Any, config: Any, targets: str | list[str]) -> None:
    from peft import get_peft_model  # slow to import

    choices = _choices(module)
    matched = {path: layer for path, layer in _language_model(module).items() if _matches(targets, path)}
    if isinstance(targets, str):
        # In a mixture, peft would keep only the last names of what a pattern matches, and so adapt every layer.
        matched = {path: layer for path, layer in matched.items() if _has_matrix(layer)}
        experts = [path for path in _expert_paths(module) if _matches(targets, path)]
        config.target_modules = {*matched, *experts} or targets
    for path, layer in matched.items():
        if layer is module.get_output_embeddings() or isinstance(layer, torch.nn.Embedding) or not _has_matrix(layer):
            raise SettingsError(
                f"`lora.targets` includes {path}, but a LoRA is only for linear layers other than the head. "
                f"Leave it out, or remove `lora` to train all weights. {choices}"
            )
    if _is_multimodal(module):  # The towers' layers often have the same names as the language model's.
        outside = rf"(?!{re.escape(body_path(module))}\.).*"
        config.exclude_modules = "|".join([outside, *(rf".*\.{name}" for name in _unadaptable(module))])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "target_modules=.* no module was matched")  # That is checked below.
            get_peft_model(module, config).eval()
    except ValueError as error:
        is_unknown = not matched and "not found" in str(error)  # peft also knows the names of fused experts.
        fault = "matches no layer." if is_unknown else f"peft refuses: {first_line(error).rstrip('.')}."
        if isinstance(targets, str) and is_unknown:
            fault += ' Text is a regular expression for a whole path. Give names as a list, such as ["a", "b"].'
        raise SettingsError(f"`lora.targets` is {targets!r}, which {fault} {choices}") from None
    adapted = _adapted_paths(module)
    for name in [] if isinstance(targets, str) else targets:
        # peft moves the names of a mixture's experts and routers to `target_parameters`.
        is_parameter = config.target_parameters and name not in config.target_modules
        if not is_parameter and not any(_matches([name], path) for path in adapted):
            raise SettingsError(f"`lora.targets` has {name!r}, which is no layer that can have a LoRA. {choices}")
    if isinstance(targets, str) or _is_multimodal(module):  # Not every server reads patterns or exclusions.
        config.target_modules, config.exclude_modules = set(adapted), None


def _matches(targets: str | list[str], path: str) -> bool:
    """As in peft."""
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, path))
    return any(f".{path}".endswith(f".{name}") for name in targets)


def _has_matrix(layer: torch.nn.Module) -> bool:
    """Unlike a norm, a convolution, or a block of several layers."""
    return getattr(getattr(layer, "weight", None), "ndim", 0) == 2


def _expert_paths(module: Any) -> list[str]:
    """By which peft knows the weights of stacked experts. It passes over the names that a family does not use."""
    stacks = experts_of(module)
    paths = [path for path, layer in _language_model(module).items() if layer in stacks]
    return [f"{path}.{name}" for path in paths for name in _EXPERT_NAMES]


def _choices(module: Any) -> str:
    left_out, head = _unadaptable(module), module.get_output_embeddings()
    paths = {
        path.rpartition(".")[2]: path
        for path, layer in reversed(_language_model(module).items())
        if (isinstance(layer, torch.nn.Linear) or _is_conv1d(layer)) and layer is not head
    }
    names = [name for name in sorted(paths) if name not in left_out]
    if not names:
        return ""
    experts = " Its experts go by the names that they have in its files." if experts_of(module) else ""
    return f"The model's linear layers are {', '.join(names)}, with paths such as {paths[names[0]]}.{experts}"


def _language_model(module: Any) -> dict[str, torch.nn.Module]:
    """Its modules, with the head, by their paths."""
    body, head = f"{body_path(module)}." if _is_multimodal(module) else "", module.get_output_embeddings()
    return {path: layer for path, layer in module.named_modules() if path.startswith(body) or layer is head}


def _is_multimodal(module: Any) -> bool:
    """Unlike `has_towers`, this holds for Gemma too."""
    return module.config.get_text_config() is not module.config and not module.is_remote_code()


def _is_conv1d(layer: torch.nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return type(layer).__name__ == "Conv1D"


def _all_linear(module: Any) -> str:
    """The linear layers of the language model."""
    if not has_towers(module):
        return ALL_LINEAR
    body = body_path(module)
    layers = module.get_submodule(body).named_modules()
    names = sorted({name.rpartition(".")[2] for name, layer in layers if type(layer) is torch.nn.Linear})
    return rf"{re.escape(body)}\.(.*\.)?({'|'.join(names)})"


def _unadaptable(module: Any) -> list[str]:
    """Subclasses of the linear layer that are more than a product, and what peft refuses in Mamba's mixers."""
    names = {
        name.rpartition(".")[2]
        for name, layer in module.named_modules()
        if isinstance(layer, torch.nn.Linear) and type(layer).__name__.endswith(("Router", "GroupedLinear"))
    }
    if module.config.model_type in _MAMBA_TYPES:
        names.add("out_proj")
    return sorted(names)
