"""Has transformers dequantise FP8 and MXFP4 weights as it loads them, and refuses other quantisations.

Every FP8 format holds 8-bit floats and a grid of scales to multiply them by, so one quantizer reads them all.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import FineGrainedFP8Config
from transformers.core_model_loading import WeightRenaming
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from rollwright.types.errors import SettingsError

_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4")
_ANY_FP8 = "rollwright_fp8"
# The scale of a weight. Those of activations and of the key-value cache have no meaning once it is dequantised.
_SCALE = re.compile(r"(.*(?:weight|_proj))_scale(?:s|_inv|_2)?")


def quantization_of(config: Any) -> dict[str, Any] | None:
    """Where transformers looks for it."""
    holders = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), None)


def check_quantization(config: Any, model: str) -> None:
    if (quantization := quantization_of(config)) and (name := _unsupported(quantization)):
        raise SettingsError(
            f"{model!r} is quantised with {name}, and only FP8 and MXFP4 weights can be dequantised for training. "
            "Use the model that it was made from: in `model` or, for an adapter, in its `base_model_name_or_path`."
        )


def _unsupported(quantization: dict[str, Any]) -> str | None:
    if quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        return "bitsandbytes"
    method = quantization.get("quant_method") or "a method that its config does not name"
    if method == "modelopt":
        return None if quantization.get("quant_algo") == "FP8" else f"modelopt's {quantization.get('quant_algo')}"
    if method != "compressed-tensors":
        return None if method in _METHODS else str(method)
    if quantization.get("transform_config"):  # The weights are rotated, and only a change to the model undoes that.
        return "compressed-tensors' transforms"
    if (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "compressed-tensors' sparse formats"
    for scheme in _weight_schemes(quantization):
        if (scheme.get("type"), scheme.get("num_bits")) != ("float", 8):
            return f"compressed-tensors' {scheme.get('type')}{scheme.get('num_bits')}"
        if not scheme.get("symmetric", True) or scheme.get("actorder") in (True, "group", "dynamic"):
            return "compressed-tensors' zero points or reordered groups"
        if quantization.get("format") == "dense":  # Its weights come with scales, but were never divided by them.
            return "compressed-tensors' dense format"
    return None


def _weight_schemes(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (quantization.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]


def block_size(quantization: dict[str, Any]) -> Sequence[int] | None:
    """The rows and columns that share a scale, if the format goes by blocks."""
    blocks = (scheme.get("block_structure") for scheme in _weight_schemes(quantization))
    return quantization.get("weight_block_size") or next(filter(None, blocks), None)


def ask_to_dequantize(config: Any) -> None:
    """Changes a config so that the model loads with plain weights, and with no trace of a quantisation to save."""
    if not (quantization := quantization_of(config)):
        return
    for name in config.sub_configs:
        if (sub_config := getattr(config, name, None)) is not None:
            vars(sub_config).pop("quantization_config", None)
    if quantization["quant_method"] != "mxfp4":
        quantization = {"quant_method": _ANY_FP8, "weight_block_size": block_size(quantization)}
    config.quantization_config = quantization | {"dequantize": True}


def check_scales_used(unexpected_keys: Iterable[str]) -> None:
    """transformers only reports a scale that it does not know, and loads its weight unscaled."""
    unused = set(unexpected_keys)
    for key in sorted(unused):
        if (match := _SCALE.fullmatch(key)) and unused.isdisjoint((match[1], f"{match[1]}_blocks")):
            raise ValueError(f"it is quantised in a layout that cannot be dequantised, with scales such as {key}")


def dequantize(codes: Tensor, scales: Tensor, block: Sequence[int] | None, dtype: torch.dtype | None) -> Tensor:
    """transformers takes a block's size to be the weight's over that of its scales, which a partial block falsifies.

    It then raises, as for DeepSeek-V3's 576 rows, or gives some rows the scale of the next block.
    """
    multiply = Fp8Dequantize(None)._dequantize_one
    rows, columns = codes.shape[-2:]
    if block and codes.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        spare_rows, spare_columns = -rows % block[0], -columns % block[1]
        grid = (rows + spare_rows) // block[0], (columns + spare_columns) // block[1]
        if scales.shape[-2:] == grid and (spare_rows or spare_columns):
            padded = torch.nn.functional.pad(codes.float(), (0, spare_columns, 0, spare_rows))
            return multiply(padded, scales, dtype)[..., :rows, :columns].contiguous()
    return multiply(codes, scales, dtype)


class _Dequantize(Fp8Dequantize):
    def convert(self, *arguments: Any, **options: Any) -> Any:
        """transformers leaves experts that have no scales in the file's type, where 16 bits would lose each update."""
        dtype = self._get_target_dtype(options["model"], options["full_layer_name"])
        return {
            key: [each.to(dtype) for each in weights] if isinstance(weights, list) else weights
            for key, weights in super().convert(*arguments, **options).items()
        }

    def _dequantize_one(self, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
        return dequantize(quantized, scales, self.hf_quantizer.quantization_config.weight_block_size, output_dtype)


class _Fp8Quantizer(FineGrainedFP8HfQuantizer):
    def get_load_operations(self) -> dict[str, type]:
        return {"dequantize": _Dequantize}

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        same_scale = WeightRenaming(source_patterns=r"\.weight_scale$", target_patterns=".weight_scale_inv")
        return [same_scale, *super().update_weight_conversions(weight_conversions, model)]  # type: ignore[no-untyped-call]


register_quantization_config(_ANY_FP8)(FineGrainedFP8Config)
register_quantizer(_ANY_FP8)(_Fp8Quantizer)
