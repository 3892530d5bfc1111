"""Writes a trained model as a folder that plain transformers loads, and reads its weights back."""

import copy
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from rollwright.model.chat_spec import PLAIN_TEMPLATE
from rollwright.model.loading import DTYPES, empty_module, read_module
from rollwright.model.model import PolicyModel
from rollwright.model.vision import Vision, write_processor
from rollwright.types.errors import RunError
from rollwright.utils.files import remove, sync, sync_tree, write_failure
from rollwright.utils.hub import PROCESSOR_FILES

# Rounds trained weights to 16 bits without losing what they learned.
#
# RL moves most weights by less than half the distance between two bf16 numbers, so rounding to the nearest would put
# them back where they began. Stochastic rounding is unbiased: the update survives on average over the weights.


# Small enough for the temporary tensors to stay in the processor's cache.
_CHUNK_VALUES = 1 << 18


class Rounding:
    def __init__(self, module: Any, dtype: torch.dtype) -> None:
        """Tensors that transformers keeps in fp32 when it loads `module` in `dtype`, such as routers, stay in fp32."""
        self.dtype = dtype
        kept = list(module._keep_in_fp32_modules_strict or ()) if module else []
        if module and dtype == torch.float16:
            kept += module._keep_in_fp32_modules or ()
        self._kept = [re.compile(pattern.replace("*", ".*")) for pattern in kept]
        self._buffers = {name for name, _ in module.named_buffers()} if module else set()

    def as_loaded(self, name: str, tensor: Tensor) -> Tensor:
        """In fp32, the values that a frozen weight had in a run of this precision."""
        return tensor.to(self._dtype_of(name, tensor)).to(tensor.dtype)

    def stochastic(self, name: str, tensor: Tensor) -> Tensor:
        """The name seeds it, so the result does not depend on the device or on the number of ranks."""
        tensor, dtype = tensor.detach(), self._dtype_of(name, tensor)
        if dtype in (tensor.dtype, torch.float32):
            return tensor.to(dtype)
        generator = torch.Generator().manual_seed(crc32(name.encode()))
        rounded = torch.empty(tensor.shape, dtype=dtype)
        chunks = tensor.reshape(-1).split(_CHUNK_VALUES)
        for chunk, target in zip(chunks, rounded.view(-1).split(_CHUNK_VALUES), strict=True):
            values = chunk.cpu().float()
            if (values.isfinite() & (values.abs() > torch.finfo(dtype).max)).any():
                raise RunError(f"{name} has values that are too large for {dtype}. Use bf16 or fp32.")
            target.copy_(_round(values, dtype, generator))
        return rounded

    def _dtype_of(self, name: str, tensor: Tensor) -> torch.dtype:
        if not tensor.is_floating_point() or name in self._buffers:
            return tensor.dtype
        return torch.float32 if any(pattern.search(name) for pattern in self._kept) else self.dtype


def _round(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Each value becomes one of its two neighbours in `dtype`, with chances that make it their mean."""
    nearest = values.to(dtype)
    error = values - nearest.float()
    other = torch.nextafter(nearest, torch.full_like(error, torch.inf).copysign(error).to(dtype))
    chance = error / (other.float() - nearest.float())
    return torch.where(torch.rand(values.shape, generator=generator) < chance, other, nearest)


# Writes a trained model as a folder that plain transformers loads, and reads its weights back.


_ADAPTER_FILE = "adapter_model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class TrainedChat:
    """How the run spoke to the model, where the model's own files may not say."""

    end_ids: frozenset[int] = frozenset()
    """Every token that ended a reply."""
    template: str | None = None
    """In place of the model's."""
    end_token: str = ""
    """What that template writes after a reply, to be the tokenizer's `eos_token`."""


def save_model(
    policy_model: PolicyModel,
    source: str,
    path: Path,
    adapter_path: Path | None = None,
    chat: TrainedChat | None = None,
) -> None:
    """Saves in the run's precision, in place of any earlier save.

    A LoRA is saved alone, in fp32, or, given `adapter_path`, there and also merged into `path`.
    """
    module, rounding = policy_model.module, Rounding(policy_model.module, policy_model.dtype)
    if has_lora(policy_model):
        with atomic_folder(adapter_path or path) as folder:
            write_trained(policy_model, source, folder)
            write_chat(policy_model.module, source, folder, chat)
        if not adapter_path:
            return
        module = _merged(source, adapter_path, rounding)
    with atomic_folder(path) as folder:
        _write_whole(module, source, folder, policy_model.vision, chat, rounding)


def write_trained(policy_model: PolicyModel, source: str, folder: Path, chat: TrainedChat | None = None) -> None:
    """The whole model or, of a LoRA, the adapter, with the weights exactly as they are."""
    if has_lora(policy_model):
        write_adapter(policy_model, adapter_weights(policy_model), folder)
    else:
        _write_whole(policy_model.module, source, folder, policy_model.vision, chat, None)


def copy_in_precision(source: Path, folder: Path, precision: str) -> None:
    """Copies a saved model or adapter to a new folder, one file of weights at a time."""
    is_model = not (source / _ADAPTER_FILE).exists()
    rounding, size = Rounding(empty_module(source) if is_model else None, DTYPES[precision]), 0
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for file in source.glob("*.safetensors"):
        try:
            tensors = {name: rounding.stochastic(name, tensor) for name, tensor in load_file(file).items()}
            save_file(tensors, folder / file.name, {"format": "pt"})
        except SafetensorError as error:
            raise RunError(f"Cannot convert {file}: {error}") from error
        size += sum(tensor.nbytes for tensor in tensors.values())
    if is_model:
        _write_config(AutoConfig.from_pretrained(source), rounding.dtype, folder)
    if (folder / INDEX_FILE).exists():
        index = json.loads((folder / INDEX_FILE).read_bytes())
        index["metadata"]["total_size"] = size
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


def write_adapter(policy_model: PolicyModel, weights: Mapping[str, Tensor], folder: Path) -> None:
    policy_model.module.peft_config["default"].save_pretrained(folder)
    save_file({name: weight.contiguous() for name, weight in weights.items()}, folder / _ADAPTER_FILE, {"format": "pt"})


def read_trained(policy_model: PolicyModel, folder: Path) -> list[tuple[Tensor, Tensor]]:
    """Each of the network's trained weights, with what `write_trained` wrote for it."""
    if has_lora(policy_model):
        own, saved = adapter_weights(policy_model), load_file(folder / _ADAPTER_FILE)
    else:
        # Only transformers knows how it renamed, split and untied the weights as it saved them.
        module = read_module(folder, torch.float32, local_files_only=True)
        own, saved = policy_model.trainable(), module.state_dict(keep_vars=True)
    return [(weight, saved[name]) for name, weight in own.items()]


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """Syncs what is written into an empty folder or, if writing fails, empties it again."""
    try:
        with reported(folder):
            yield
            sync_tree(folder)
    except BaseException:
        for path in list(folder.glob("*")):
            remove(path)
        raise


def has_lora(policy_model: PolicyModel) -> bool:
    return bool(getattr(policy_model.module, "peft_config", None))


def adapter_weights(policy_model: PolicyModel) -> dict[str, Tensor]:
    """The live weights, by the names that they have in the file."""
    from peft import get_peft_model_state_dict  # slow to import

    # peft is asked for names only. Given sharded weights, it would gather copies of them.
    weights = list(policy_model.trainable().items())
    places = {name: torch.tensor(place) for place, (name, _) in enumerate(weights)}
    renamed = get_peft_model_state_dict(policy_model.module, places, save_embedding_layers=False)
    return {f"base_model.model.{name}": weights[int(place)][1] for name, place in renamed.items()}


def _write_whole(
    module: Any, source: str, folder: Path, vision: Vision | None, chat: TrainedChat | None, rounding: Rounding | None
) -> None:
    # A copy of the modules, around the same or the rounded weights, so that saving cannot change the live model.
    weights = {
        id(weight): torch.nn.Parameter(rounding.stochastic(name, weight)) if rounding else weight
        for name, weight in module.named_parameters()
    }
    saved = copy.deepcopy(module, memo=weights)
    saved.generation_config = GenerationConfig()  # The real one is written below, without transformers' validation.
    saved.save_pretrained(folder)
    write_all_but_weights(module, source, folder, rounding.dtype if rounding else saved.dtype, chat)
    if vision:
        write_processor(vision, source, folder, chat.template if chat else None)


def write_all_but_weights(module: Any, source: str, folder: Path, dtype: torch.dtype, chat: TrainedChat | None) -> None:
    config = copy.deepcopy(module.config)
    config.architectures = [type(module).__name__]
    _write_config(config, dtype, folder)
    write_chat(module, source, folder, chat)
    # A model that can also see needs these, even if only its text side was trained.
    for name in PROCESSOR_FILES if hasattr(module.config, "vision_config") else ():
        try:
            original = cached_file(source, name)
        except OSError:
            continue
        if original:
            shutil.copyfile(original, folder / name)


def write_chat(module: Any, source: str, folder: Path, chat: TrainedChat | None) -> None:
    """The tokenizer and the generation config, with the template and the end tokens that were trained."""
    chat = chat or TrainedChat()
    generation = copy.deepcopy(module.generation_config)
    own = generation.eos_token_id
    own_ends = [own] if isinstance(own, int) else list(own or ())
    if learned := sorted(chat.end_ids.difference(own_ends)):
        generation.eos_token_id = own_ends + learned
    # `save_pretrained` refuses sampling options that greedy decoding ignores, although many models ship them.
    generation.to_json_file(folder / "generation_config.json")
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = chat.template or tokenizer.chat_template or PLAIN_TEMPLATE
    tokenizer.eos_token = chat.end_token or tokenizer.eos_token
    tokenizer.save_pretrained(folder)


def _write_config(config: Any, dtype: torch.dtype, folder: Path) -> None:
    """transformers and vLLM load a model in the type that its config names."""
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    config.save_pretrained(folder)


def _merged(source: str, adapter_path: Path, rounding: Rounding) -> Any:
    """In fp32, on a fresh base on the CPU, since the live one is shared. It has the values that the live one has."""
    from peft import PeftModel

    base = read_module(source, torch.float32)
    for name, weight in base.named_parameters():
        weight.data = rounding.as_loaded(name, weight.data)
    return PeftModel.from_pretrained(base, adapter_path, torch_device="cpu").merge_and_unload()


@contextmanager
def reported(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # tokenizers raises a bare Exception with the text of Rust's error.
        if isinstance(error, OSError | SafetensorError) or "(os error " in str(error):
            raise write_failure(path, error) from error
        raise


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """At every instant `path` is the old folder, the new one, or absent."""
    partial, old = path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.old")
    remove(partial)
    remove(old)
    try:
        with reported(path):
            partial.mkdir(parents=True)
            yield partial
            sync_tree(partial)
            if os.path.lexists(path):
                path.rename(old)
            partial.rename(path)
            sync(path.parent)
    finally:
        remove(partial)
    remove(old)
