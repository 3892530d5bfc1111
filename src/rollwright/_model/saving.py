"""Writes a trained model as a folder that plain transformers loads."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file

from rollwright._model.chat_spec import PLAIN_TEMPLATE
from rollwright._model.network import Network

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def save_model(network: Network, source: str, path: Path, adapter_path: Path | None = None) -> None:
    """Saves in fp32, where the small changes that RL makes survive.

    A LoRA is saved alone or, given `adapter_path`, there and also merged into `path`.
    """
    module = network.module
    if getattr(module, "peft_config", None):
        if adapter_path is None:
            _save_adapter(module, path)
            return
        _save_adapter(module, adapter_path)
        module = _merged(source, adapter_path)
    # transformers refuses to save sampling options that greedy decoding ignores, although many models ship them.
    generation = module.generation_config
    if any(getattr(generation, name, None) not in (None, 1) for name in ("temperature", "top_p", "top_k")):
        generation.do_sample = True
    with _atomic_folder(path) as folder:
        module.save_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(source)
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        tokenizer.save_pretrained(folder)
        # A model that can also see needs these, although only its text side was trained.
        for name in _PROCESSOR_FILES if hasattr(module.config, "vision_config") else ():
            with suppress(OSError):
                shutil.copyfile(str(cached_file(source, name)), folder / name)


def _save_adapter(module: Any, path: Path) -> None:
    from peft import get_peft_model_state_dict  # slow to import

    weights = get_peft_model_state_dict(module, save_embedding_layers=False)
    with _atomic_folder(path) as folder:
        module.peft_config["default"].save_pretrained(folder)
        named = {f"base_model.model.{name}": weight.contiguous() for name, weight in weights.items()}
        save_file(named, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _merged(source: str, adapter_path: Path) -> Any:
    """Merges into a fresh base on the CPU, since the live one may be rounded to 16 bits and is shared."""
    from peft import PeftModel

    base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return PeftModel.from_pretrained(base, adapter_path, torch_device="cpu").merge_and_unload()


@contextmanager
def _atomic_folder(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    partial.rename(path)
