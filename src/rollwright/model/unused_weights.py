"""Weights of a checkpoint that transformers does not load, but that its config promises and inference servers read.

These are the layers for multi-token prediction, and the keys and values of Gemma's layers that share another's.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from rollwright.model.files import local_model, read_config
from rollwright.model.quantization import block_size, dequantize, quantization_of
from rollwright.utils.hub import WEIGHT_FILES
from rollwright.utils.model_source import read_json

_MTP = re.compile(r"(^|\.)mtp")
_LAYER = re.compile(r"(?:model\.|language_model\.)*layers\.(\d+)\.")
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale")
_OTHER_SCALES = ("input_scale", "activation_scale", "q_scale", "k_scale", "v_scale")


class UnusedWeights:
    def __init__(self, module: Any, model: str) -> None:
        """`module` was loaded from `model`, and has no LoRA."""
        source = local_model(model).whole
        self._paths = _paths_by_key(Path(source))
        self._block = block_size(quantization_of(read_config(source)) or {})
        by_path: dict[Path, list[str]] = {}
        for key in _not_loaded(module, [key for key in self._paths if _is_promised(module, key)]):
            if not self._is_scale(key):
                by_path.setdefault(self._paths[key], []).append(key)
        self.files = list(by_path.values())
        """The keys, grouped as in the source's files."""

    def read(self, key: str) -> Tensor:
        """As it is stored or, if that is quantised, in bf16."""
        tensor = self._stored(key)
        stem, _, name = key.rpartition(".")
        scales = [f"{stem}.{each}" for each in _WEIGHT_SCALES] if name == "weight" else [f"{key}_scale_inv"]
        if scale := next((each for each in scales if each in self._paths), None):
            return dequantize(tensor, self._stored(scale), self._block, torch.bfloat16)
        return tensor

    def _is_scale(self, key: str) -> bool:
        stem, _, name = key.rpartition(".")
        is_beside_weight = name in _WEIGHT_SCALES and f"{stem}.weight" in self._paths
        return is_beside_weight or name in _OTHER_SCALES or name.endswith("_scale_inv")

    def _stored(self, key: str) -> Tensor:
        with safe_open(self._paths[key], "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor


def _paths_by_key(folder: Path) -> dict[str, Path]:
    """Of the safetensors files that transformers reads."""
    single, index = (folder / name for name in WEIGHT_FILES[:2])
    if single.is_file():
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), single)
    if index.is_file():
        return {key: folder / name for key, name in read_json(index)["weight_map"].items()}
    return {}


def _is_promised(module: Any, key: str) -> bool:
    """DeepSeek and GLM number the layers for multi-token prediction after the others."""
    if _MTP.search(key):
        return True
    if not (layer := _LAYER.match(key)):
        return False
    if int(layer[1]) >= getattr(module.config.get_text_config(), "num_hidden_layers", 0):
        return _has_mtp_layers(module.config.get_text_config())
    skipped = module._keys_to_ignore_on_load_unexpected or ()
    return key.endswith(".weight") and any(re.search(pattern, key) for pattern in skipped)


def _has_mtp_layers(config: Any) -> bool:
    return any(getattr(config, name, None) for name in ("num_mtp_layers", "num_nextn_predict_layers"))


def _not_loaded(module: Any, keys: list[str]) -> Iterator[str]:
    """A stale copy of a trained weight, under the name that it had in the source, could be loaded in its place."""
    if not keys:
        return
    own, transforms = module.state_dict(), get_model_conversion_mapping(module)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    for key in keys:
        name, _ = rename_source_key(key, renamings, converters, module.base_model_prefix, own)
        if name not in own and key not in own:
            yield key
