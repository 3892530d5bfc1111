"""Quantised checkpoints, against plain models whose weights the tests have dequantised by each format's formula."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from flat_reference import plain_model
from model.checkpoints import edit, fp8_blocks, gap, quantize, save_adapter, save_fp8, save_multimodal, trained
from rollwright.config.settings import Settings
from rollwright.learner.footprint import count_weights
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.loading import load_policy_model
from rollwright.model.saving import save_model
from rollwright.types.errors import SettingsError
from tiny_models import VOCABULARY, tokenizer

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def mxfp4(name, weight):
    """Random codes. A block is 32 inputs, two to a byte, with one power of two."""
    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    scales = torch.randint(121, 124, codes.shape[:-1], dtype=torch.uint8)
    values = E2M1[codes.long()] * 2.0 ** (scales[..., None].float() - 127)
    blocks = codes[..., 0::2] | codes[..., 1::2] << 4
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.flatten(2).transpose(1, 2)


def save_mxfp4(_, folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8, "num_local_experts": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = AutoConfig.for_model("gpt_oss", vocab_size=len(VOCABULARY), initializer_range=0.15, **sizes, **heads)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(source := folder.with_name("source"))
    tokenizer().save_pretrained(source)
    return quantize(source, folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, mxfp4)


def compressed(**weights):
    scheme = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True} | weights
    activations = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme, "input_activations": activations}},
    }


def with_weight_scale(quantization, block):
    return lambda source, folder: quantize(source, folder, quantization, fp8_blocks(block, "_scale"))


def save_with_plain_experts(source, folder):
    def convert(name, weight):
        if "experts" in name:
            return {name: weight.bfloat16()}, weight.bfloat16().float()
        return fp8_blocks((16, 16))(name, weight)

    return quantize(source, folder, {"quant_method": "fp8", "weight_block_size": [16, 16]}, convert)


FORMATS = {
    "fp8": ("llama", save_fp8),
    "fp8 experts": ("qwen3_moe", save_fp8),
    # 48 rows in blocks of 32 have two scales, as blocks of 24 would.
    "fp8 with partial blocks": ("llama", lambda source, folder: save_fp8(source, folder, (32, 20))),
    "fp8 beside bf16 experts": ("qwen3_moe", save_with_plain_experts),
    "fp8 by tensor": ("qwen3_moe", with_weight_scale({"quant_method": "fp8"}, (None, None))),
    "fbgemm": ("llama", with_weight_scale({"quant_method": "fbgemm_fp8"}, (1, None))),
    "modelopt": ("llama", with_weight_scale({"quant_method": "modelopt", "quant_algo": "FP8"}, (None, None))),
    "compressed-tensors": ("qwen3_moe", with_weight_scale(compressed(), (1, None))),
    "compressed-tensors by block": (
        "qwen3_moe",
        with_weight_scale(compressed(strategy="block", block_structure=[12, 20]), (12, 20)),
    ),
    "mxfp4": ("llama", save_mxfp4),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_quantised_weights_train_as_the_values_that_they_stand_for_and_are_saved_plain(tiny, tmp_path, kind):
    name, save = FORMATS[kind]
    exact = plain_model(save(tiny(name), folder := tmp_path / "quantised"))
    assert count_weights(Settings.model_construct(model=str(folder))).base == exact.num_parameters()
    policy_model = load_policy_model(str(folder))
    torch.testing.assert_close(policy_model.trainable(), dict(exact.named_parameters()), atol=1e-7, rtol=0)
    save_model(trained(policy_model).policy_model, str(folder), tmp_path / "model")
    assert "quant" not in (tmp_path / "model" / "config.json").read_text()
    assert gap(policy_model, plain_model(tmp_path / "model")) < 1e-4 < gap(policy_model, exact)


def test_the_scales_of_a_layer_that_is_not_loaded_are_no_fault(tiny, tmp_path):
    """As those of DeepSeek's layer for multi-token prediction."""
    exact = save_fp8(tiny("qwen3_moe"), tmp_path / "model")
    for folder in (exact, tmp_path / "model"):
        edit(folder / "config.json", num_hidden_layers=1)
    assert gap(load_policy_model(str(tmp_path / "model")), plain_model(exact)) < 1e-4


def test_an_adapter_on_a_quantised_base_loads_in_16_bits_and_is_saved_merged(tiny, tmp_path):
    exact = save_fp8(tiny(), tmp_path / "base")
    saved = {}
    for base in (exact, tmp_path / "base"):
        save_adapter(base, tmp_path / "given", plain_model(exact))
        policy_model = load_policy_model(str(tmp_path / "given"), lora=2, precision="bf16")
        save_model(policy_model, str(tmp_path / "given"), tmp_path / "model", tmp_path / "adapter")
        saved[base] = [(tmp_path / "model" / name).read_bytes() for name in ("model.safetensors", "config.json")]
    assert saved[exact] == saved[tmp_path / "base"]


def test_a_multimodal_mixture_whose_text_config_names_the_quantisation(tmp_path):
    exact = save_fp8(save_multimodal("qwen3_5_moe", tmp_path / "source"), folder := tmp_path / "quantised")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").unlink()
    policy_model = load_policy_model(str(folder))
    save_model(policy_model, str(folder), tmp_path / "model")
    assert "quant" not in (tmp_path / "model" / "config.json").read_text()
    assert gap(policy_model, plain_model(exact)) < 1e-4 and gap(policy_model, plain_model(tmp_path / "model")) < 1e-4


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "unheard-of"}, "unheard-of"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "a method that its config does not name"),
        (compressed(num_bits=4, type="int"), "compressed-tensors' int4"),
        (compressed(symmetric=False), "compressed-tensors' zero points or reordered groups"),
        (compressed() | {"format": "dense"}, "compressed-tensors' dense format"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt's NVFP4"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "compressed-tensors' transforms"),
    ],
)
def test_other_quantisations_are_refused_by_name_before_any_weight_is_read(tiny, tmp_path, quantization, name):
    folder = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    edit(folder / "config.json", quantization_config=quantization)
    with pytest.raises(SettingsError, match=f"is quantised with {name}, and only FP8 and MXFP4"):
        read_chat_spec(str(folder))


@pytest.mark.parametrize(("quantization", "suffix"), [(None, "_scale"), ({"quant_method": "fp8"}, "_scales")])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_weights_are_never_loaded_without_their_scales(tiny, tmp_path, name, quantization, suffix):
    quantize(tiny(name), tmp_path / "model", quantization, fp8_blocks((None, None), suffix))
    with pytest.raises(SettingsError, match=r"cannot be dequantised|cannot be converted"):
        load_policy_model(str(tmp_path / "model"))
