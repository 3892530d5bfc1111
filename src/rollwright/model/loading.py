"""Loads a model onto one device or several, and makes the sampler's copy of it."""

import copy
import os
import socket
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rollwright.config.optimizer import Lora
from rollwright.model.adapters import GivenAdapter
from rollwright.model.architectures import auto_class, on_meta_device, tower_weights, train_language_model, whole_name
from rollwright.model.compatibility import enable_tree_attention
from rollwright.model.constraints import GrammarCompiler
from rollwright.model.experts import autocast_experts
from rollwright.model.files import (
    explaining_code,
    first_line,
    local_model,
    read_config,
    read_generation_config,
    read_tokenizer,
)
from rollwright.model.joined_adapter import check_joinable, not_joinable
from rollwright.model.lora import add_lora
from rollwright.model.model import PolicyModel
from rollwright.model.parallelize import ONE_PROCESS, OwnRows, ProcessGroup, keep_activations, parallelize
from rollwright.model.quantization import ask_to_dequantize, check_scales_used
from rollwright.model.vision import FeatureCache, VisionOptions, open_vision, refuse_vision_model
from rollwright.model.weight_files import Rounding
from rollwright.types.errors import SettingsError
from rollwright.utils.machine import usable_cpus
from rollwright.utils.model_source import ModelSource, check_unmixed, replaces_base

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_policy_model(
    model: str,
    *,
    precision: str | None = None,
    lora: Lora | None = None,
    seed: int = 0,
    frozen: bool = False,
    vision: VisionOptions | None = None,
    process_group: ProcessGroup = ONE_PROCESS,
    activation_checkpointing: bool = False,
    flex: bool = True,
) -> PolicyModel:
    """Loads this rank's rows of the model onto its device. All ranks call this together.

    Without `flex`, `flex_attention` is not tried. A sampler has no use for it.
    """
    sharded, low_precision = process_group.size > 1, bool(lora or frozen)
    with process_group.together(), OwnRows(process_group) as rows:
        device, source = default_device(), local_model(model, weights=True)
        if sharded:
            refuse_vision_model(
                source, "a learner of several ranks cannot train one. Set the learner's `replicas` to 1."
            )
            source = source.with_fields(text_only=True)
        if lora and source.base:
            _check_takes_lora(source)
        policy_model = read_policy_model(source, precision, low_precision=low_precision, rows=rows)
    module = policy_model.module
    if frozen:
        module.requires_grad_(False)
    policy_model.vision = open_vision(module, source, vision or VisionOptions(), lora=bool(lora), frozen=frozen)
    if policy_model.vision:
        policy_model.banned_ids = tuple(policy_model.vision.placeholder_ids)
    if lora:
        add_lora(module, lora, seed)
    if sharded and policy_model.dtype != torch.float32 and not low_precision:
        activation_checkpointing = True  # Else autograd would keep autocast's copy of every layer.
    policy_model.process_group = process_group
    policy_model.fsdp_root = parallelize(
        module, rows, process_group, device, activation_checkpointing=activation_checkpointing
    )
    autocast_experts(module, policy_model.dtype)
    enable_tree_attention(policy_model, flex=flex)
    return policy_model


def default_device() -> torch.device:
    """Raises if the worker was given a GPU that it cannot use, rather than run on the CPU unnoticed."""
    assigned = int(os.environ.get("ROLLWRIGHT_GPUS") or 0)
    if assigned and (cause := _gpu_fault(assigned)):
        raise SettingsError(
            f"A worker on {socket.gethostname()} was given {assigned} GPU(s), but {cause}. Mend that or, to run on the "
            "CPU, set CUDA_VISIBLE_DEVICES to the empty string or the pool's `gpus` to 0."
        )
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _gpu_fault(assigned: int) -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA, and a build with CUDA has to be installed"
    try:
        # A driver that is too old, or a build with no kernels for this GPU, shows only when one runs.
        torch.ones(1, device="cuda").sum().item()
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot use CUDA: {str(error).strip().splitlines()[0].rstrip('.')}"
    if (seen := torch.cuda.device_count()) < assigned:
        return f"torch sees {seen}, with CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '')}"
    return None


def _limit_threads() -> None:
    """torch starts a thread for each core of the machine, whatever the container's quota."""
    if not os.environ.get("OMP_NUM_THREADS") and torch.get_num_threads() > usable_cpus():
        torch.set_num_threads(usable_cpus())


def compute_dtype(precision: str | None) -> torch.dtype:
    return DTYPES[precision or ("bf16" if default_device().type == "cuda" else "fp32")]


def read_module(model: str | Path, dtype: torch.dtype) -> Any:
    """A whole model or, of an adapter, the base. Quantised weights are dequantised."""
    source = local_model(model, weights=True).whole
    try:
        with explaining_code(source):
            return _read_checked(source, dtype)
    except SettingsError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise SettingsError(
            f"Cannot load the weights of {source!r}: {first_line(error).rstrip('.')}. `model` must name a causal "
            "language model, with all its files."
        ) from error


def _read_checked(source: ModelSource, dtype: torch.dtype) -> Any:
    check_unmixed(Path(source))  # Another program may have put an adapter into the cache's folder.
    config = read_config(source)
    module, report = _from_pretrained(auto_class(config, source), source, dtype)
    towers = tower_weights(module).keys()
    if towers and towers <= set(report["missing_keys"]) and config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        del module  # The checkpoint was stripped of its towers, and kept its config.
        module, report = _from_pretrained(AutoModelForCausalLM, source, dtype)
    # Each load would fill these in with other random numbers: in the samplers, after a resume, and under a LoRA.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"its files lack {len(missing)} of its weights, such as {missing[0]}")
    check_scales_used(report["unexpected_keys"])
    return module


def _from_pretrained(kind: Any, source: ModelSource, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    ask_to_dequantize(config := read_config(source))
    try:
        # Unless it is told not to, transformers may fetch kernels from the Hub and put them in the model.
        module, report = kind.from_pretrained(
            source,
            config=config,
            dtype=dtype,
            trust_remote_code=source.trust_remote_code,
            use_kernels=False,
            output_loading_info=True,
        )
    except RuntimeError as error:
        if "report" not in str(error):  # Such as a lack of memory.
            raise
        raise ValueError("some do not fit its config or cannot be converted, as transformers reports above") from error
    return module, report


def empty_module(model: str | Path) -> Any:
    """The model on the meta device: its weights' names and shapes, from the config alone."""
    return on_meta_device(read_config(model), local_model(model).whole)


def read_policy_model(
    model: str, precision: str | None, *, low_precision: bool, rows: OwnRows | None = None
) -> PolicyModel:
    """Into the host's memory. `low_precision` is for frozen weights: 16 bits would round small updates away.

    `rows` is what it is being loaded under, on several ranks.
    """
    _limit_threads()
    dtype, source = compute_dtype(precision), local_model(model, weights=True)
    storage = dtype if low_precision else torch.float32
    module = read_module(source, storage)
    if source.base:
        _apply_changes(module, source, dtype, rows or OwnRows(ONE_PROCESS))
    train_language_model(module)
    if storage != torch.float32:
        _keep_residuals_in_fp32(module)
    vocabulary = max(read_tokenizer(source).get_vocab().values()) + 1
    vocabulary = min(vocabulary, len(module.get_output_embeddings().weight))
    grammars = GrammarCompiler(lambda: read_tokenizer(source).backend_tokenizer.to_str(), vocabulary)
    return PolicyModel(module.eval(), vocabulary, dtype, grammars=grammars)


def _apply_changes(module: Any, source: ModelSource, dtype: torch.dtype, rows: OwnRows) -> None:
    """Turns a base into the model `source`.

    An adapter is rounded to `dtype` even in fp32 weights, since autocast and the sampler would round its update away.
    """
    if replaces_base(source):
        from rollwright.model.distributed_checkpoint import distributed_weights  # slow to import

        for name, trained in distributed_weights(source):
            weight = dict(module.named_parameters()).get(whole_name(module, name))
            if weight is None or weight.shape != trained.shape:
                raise SettingsError(f"The checkpoint {source!r} does not fit its base, {source.whole!r}, at {name}.")
            with rows.opened([weight]):
                weight.data = trained.to(weight.dtype)
    else:
        GivenAdapter(source, module).merge_into(module, Rounding(module, dtype), rows)
    module.generation_config = read_generation_config(source) or module.generation_config


def _check_takes_lora(source: ModelSource) -> None:
    if replaces_base(source):
        raise not_joinable(source, "it changes all weights, and is in a format that peft cannot load")
    check_joinable(source, empty_module(source))


def sampling_copy(policy_model: PolicyModel) -> PolicyModel:
    """Holds trainable matrices in the precision that autocast would give them, and shares all that it can.

    Under full fine-tuning in fp32 a copy would only repeat the master weights. Sharing them is safe because the
    learner changes them between the sampler's steps.
    """
    shares_all = policy_model.dtype == torch.float32 and policy_model.head.weight.requires_grad
    replacements = {}
    for weight in policy_model.module.parameters():
        shared = shares_all or not weight.requires_grad
        replacements[id(weight)] = weight if shared else _low_precision_copy(weight, policy_model.dtype)
    module = copy.deepcopy(policy_model.module, memo=replacements)
    keep_activations(module)  # The sampler has no backward pass.
    if policy_model.dtype != torch.float32:
        _keep_residuals_in_fp32(module)
    vision = policy_model.vision
    if vision:
        vision = replace(vision, module=module, cache=vision.cache or FeatureCache())
    return replace(policy_model, module=module, vision=vision, flex=False, notes=[])


def sampling_dtype(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    return dtype if weight.ndim > 1 else weight.dtype


def _low_precision_copy(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.nn.Parameter(weight.detach().to(sampling_dtype(weight, dtype), copy=True))


def _keep_residuals_in_fp32(module: Any) -> None:
    """Only matrices are kept in 16 bits. With fp32 norms and residuals, the model computes as under autocast."""
    for weight in module.parameters():
        if weight.ndim < 2:
            weight.data = weight.data.float()
    module.get_input_embeddings().register_forward_hook(lambda _module, _inputs, output: output.float())
