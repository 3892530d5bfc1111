"""Writes a trained model as a folder that plain transformers loads, and reads its weights back."""

import copy
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from rollwright._model.chat_spec import PLAIN_TEMPLATE
from rollwright._model.loading import DTYPES, empty_module, read_module
from rollwright._model.network import Network
from rollwright._model.rounding import Rounding
from rollwright._model.vision.loading import write_processor
from rollwright._model.vision.tower import Vision
from rollwright._records.errors import RunError
from rollwright._system.disk import remove, sync, sync_tree, write_failure
from rollwright._system.hub import PROCESSOR_FILES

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
    network: Network, source: str, path: Path, adapter_path: Path | None = None, chat: TrainedChat | None = None
) -> None:
    """Saves in the run's precision, in place of any earlier save.

    A LoRA is saved alone, in fp32, or, given `adapter_path`, there and also merged into `path`.
    """
    module, rounding = network.module, Rounding(network.module, network.dtype)
    if has_lora(network):
        with atomic_folder(adapter_path or path) as folder:
            write_trained(network, source, folder)
            write_chat(network.module, source, folder, chat)
        if not adapter_path:
            return
        module = _merged(source, adapter_path, rounding)
    with atomic_folder(path) as folder:
        _write_whole(module, source, folder, network.vision, chat, rounding)


def write_trained(network: Network, source: str, folder: Path, chat: TrainedChat | None = None) -> None:
    """The whole model or, of a LoRA, the adapter, with the weights exactly as they are."""
    if has_lora(network):
        write_adapter(network, adapter_weights(network), folder)
    else:
        _write_whole(network.module, source, folder, network.vision, chat, None)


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


def write_adapter(network: Network, weights: Mapping[str, Tensor], folder: Path) -> None:
    network.module.peft_config["default"].save_pretrained(folder)
    save_file({name: weight.contiguous() for name, weight in weights.items()}, folder / _ADAPTER_FILE, {"format": "pt"})


def read_trained(network: Network, folder: Path) -> list[tuple[Tensor, Tensor]]:
    """Each of the network's trained weights, with what `write_trained` wrote for it."""
    if has_lora(network):
        own, saved = adapter_weights(network), load_file(folder / _ADAPTER_FILE)
    else:
        # Only transformers knows how it renamed, split and untied the weights as it saved them.
        module = read_module(folder, torch.float32, local_files_only=True)
        own, saved = network.trainable(), module.state_dict(keep_vars=True)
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


def has_lora(network: Network) -> bool:
    return bool(getattr(network.module, "peft_config", None))


def adapter_weights(network: Network) -> dict[str, Tensor]:
    """The live weights, by the names that they have in the file."""
    from peft import get_peft_model_state_dict  # slow to import

    # peft is asked for names only. Given sharded weights, it would gather copies of them.
    weights = list(network.trainable().items())
    places = {name: torch.tensor(place) for place, (name, _) in enumerate(weights)}
    renamed = get_peft_model_state_dict(network.module, places, save_embedding_layers=False)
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
