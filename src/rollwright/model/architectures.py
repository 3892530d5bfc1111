"""Which of transformers' classes holds a checkpoint, and where the language model is within a multimodal one."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from rollwright.model.files import explaining_code
from rollwright.utils.model_source import ModelSource


def auto_class(config: Any, source: ModelSource) -> Any:
    """A multimodal checkpoint loads whole. `AutoModelForCausalLM` would drop the towers of some, such as Qwen3.5."""
    has_own_code = source.trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    is_multimodal = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if not is_multimodal or has_own_code or getattr(config, "is_encoder_decoder", False):
        return AutoModelForCausalLM
    if config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not _describes_towers(config):
        return AutoModelForCausalLM
    return AutoModelForImageTextToText


def _describes_towers(config: Any) -> bool:
    """A text model may come with the whole's kind of config, but without what its towers need."""
    try:
        with torch.device("meta"):
            AutoModelForImageTextToText.from_config(copy.deepcopy(config), trust_remote_code=False)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def on_meta_device(config: Any, source: ModelSource) -> Any:
    """The names and shapes of a model's weights, with no memory for them."""
    with torch.device("meta"), explaining_code(source):
        return auto_class(config, source).from_config(config, trust_remote_code=source.trust_remote_code)


def has_towers(module: Any) -> bool:
    """Whether it is more than the causal language model of its checkpoint. Gemma's towers are part of that model."""
    kind, name = module.config.model_type, type(module).__name__
    is_whole = name == MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    return is_whole and name != MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind) and _is_composite(module)


def _is_composite(module: Any) -> bool:
    return module.config.get_text_config() is not module.config and not module.is_remote_code()


def path_of(module: Any, part: torch.nn.Module) -> str:
    return next(str(name) for name, child in module.named_modules() if child is part)


def body_path(module: Any) -> str:
    """Of the language model without its head. `get_decoder` includes the head in some families."""
    return path_of(module, module.get_input_embeddings()).rpartition(".")[0]


def tower_weights(module: Any) -> dict[str, torch.nn.Parameter]:
    """All that is outside the language model, connectors included."""
    if not has_towers(module):
        return {}
    language_model = (f"{body_path(module)}.", f"{path_of(module, module.get_output_embeddings())}.")
    return {name: weight for name, weight in module.named_parameters() if not name.startswith(language_model)}


def train_language_model(module: Any) -> None:
    module.requires_grad_(True)
    for weight in tower_weights(module).values():
        weight.requires_grad_(False)


def whole_name(module: Any, name: str) -> str:
    """What a multimodal model calls a module or a weight that its text model calls `name`. Other names stay."""
    first, dot, rest = name.partition(".")
    if first not in ("model", "lm_head") or not _is_composite(module):
        return name
    if first == "lm_head":
        return path_of(module, module.get_output_embeddings()) + dot + rest
    body = body_path(module)
    is_in_body = rest.partition(".")[0] in dict(module.get_submodule(body).named_children())
    return f"{body}.{rest}" if is_in_body else name
