"""Has transformers dequantise FP8 and MXFP4 weights as it loads them, and refuses other quantisations."""

import re
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from rollwright.types.errors import SettingsError

_FP8_METHODS = ("fp8", "mxfp8")
_PADDED_FP8 = "rollwright_fp8"
# The scale of a weight. Those of activations and of the key-value cache have no meaning once it is dequantised.
_SCALE = re.compile(r"(.*(?:weight|_proj))_scale(?:s|_inv|_2)?")


def quantization_of(config: Any) -> dict[str, Any] | None:
    """Where transformers looks for it."""
    holders = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), None)


def check_quantization(config: Any, model: str) -> None:
    if not (quantization := quantization_of(config)):
        return
    if name := _unsupported(quantization):
        raise SettingsError(
            f"{model!r} is quantised with {name}, and only FP8 and MXFP4 weights can be dequantised for training. "
            "Use the model that it was made from: in `model` or, for an adapter, in its `base_model_name_or_path`."
        )
    if quantization["quant_method"] == "compressed-tensors" and not find_spec("compressed_tensors"):
        raise SettingsError(
            f"{model!r} is in the format of compressed-tensors. Run: pip install 'rollwright[compressed-tensors]'"
        )


def _unsupported(quantization: dict[str, Any]) -> str | None:
    if quantization.get("load_in_4bit") or quantization.get("load_in_8bit"):
        return "bitsandbytes"
    method = quantization.get("quant_method") or "a method that its config does not name"
    if method != "compressed-tensors":
        return None if method in (*_FP8_METHODS, "mxfp4") else str(method)
    if quantization.get("transform_config"):  # transformers would leave out the rotations that undo these.
        return "compressed-tensors' transforms"
    if (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "compressed-tensors' sparse formats"
    for group in (quantization.get("config_groups") or {}).values():
        weights = group.get("weights") if isinstance(group, dict) else None
        if weights and (weights.get("type"), weights.get("num_bits")) != ("float", 8):
            return f"compressed-tensors' {weights.get('type')}{weights.get('num_bits')}"
    return None


def ask_to_dequantize(config: Any) -> None:
    """Changes a config so that the model loads with plain weights, and with no trace of a quantisation to save."""
    if not (quantization := quantization_of(config)):
        return
    for name in config.sub_configs:
        if (sub_config := getattr(config, name, None)) is not None:
            vars(sub_config).pop("quantization_config", None)
    method = _PADDED_FP8 if quantization["quant_method"] in _FP8_METHODS else quantization["quant_method"]
    config.quantization_config = quantization | {"quant_method": method, "dequantize": True}


def check_scales_used(unexpected_keys: Iterable[str]) -> None:
    """transformers only reports a scale that it does not know, and loads its weight unscaled."""
    unused = set(unexpected_keys)
    for key in sorted(unused):
        if (match := _SCALE.fullmatch(key)) and unused.isdisjoint((match[1], f"{match[1]}_blocks")):
            raise ValueError(f"it is quantised in a layout that cannot be dequantised, with scales such as {key}")


class _PaddedDequantize(Fp8Dequantize):
    """transformers takes a block's size to be the weight's over that of its scales, which a partial block falsifies.

    It then raises, as for DeepSeek-V3's 576 rows, or gives some rows the scale of the next block.
    """

    def _dequantize_one(self, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
        block = self.hf_quantizer.quantization_config.weight_block_size
        rows, columns = quantized.shape[-2:]
        if block and quantized.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            spare_rows, spare_columns = -rows % block[0], -columns % block[1]
            grid = (rows + spare_rows) // block[0], (columns + spare_columns) // block[1]
            if scales.shape[-2:] == grid and (spare_rows or spare_columns):
                padded = torch.nn.functional.pad(quantized.float(), (0, spare_columns, 0, spare_rows))
                return super()._dequantize_one(padded, scales, output_dtype)[..., :rows, :columns].contiguous()
        return super()._dequantize_one(quantized, scales, output_dtype)


class _PaddedFp8Quantizer(FineGrainedFP8HfQuantizer):
    def get_load_operations(self) -> dict[str, type]:
        return {"dequantize": _PaddedDequantize}


register_quantization_config(_PADDED_FP8)(FineGrainedFP8Config)
register_quantizer(_PADDED_FP8)(_PaddedFp8Quantizer)
