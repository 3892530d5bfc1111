"""A saved model keeps the source's weights that transformers does not load and inference servers do."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from flat_reference import plain_model
from model.checkpoints import edit, gap, save_fp8, trained
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.model.saving import copy_in_precision, save_model
from tiny_models import VOCABULARY, tokenizer

SIZES = {"vocab_size": len(VOCABULARY), "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
GLM = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "num_nextn_predict_layers": 1}
GEMMA = {
    "layer_types": ["full_attention"] * 2,
    "num_kv_shared_layers": 1,
    "global_head_dim": 8,
    "hidden_size_per_layer_input": 0,
}


def save_with(folder, model_type, options, unused):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES, **HEADS, **options)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    more = {key: torch.randn(24, 32).bfloat16().float() for key in unused}
    save_file(load_file(folder / "model.safetensors") | more, folder / "model.safetensors")
    return str(folder)


def indexed(folder):
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert {path.name for path in folder.glob("*.safetensors")} == set(files.values())
    return {key: load_file(folder / file)[key] for key, file in files.items()}


@pytest.mark.parametrize(
    ("model_type", "options", "key", "lora"),
    [
        ("qwen3", {}, "mtp.layers.0.mlp.up_proj.weight", 2),
        ("glm4_moe", GLM, "model.layers.2.mlp.experts.0.up_proj.weight", None),
        ("gemma4_text", GEMMA, "model.layers.1.self_attn.k_norm.weight", None),
    ],
)
def test_they_reach_the_saved_and_the_exported_model_unchanged(tmp_path, model_type, options, key, lora):
    source = save_with(tmp_path / "source", model_type, options, [key])
    policy_model = trained(load_policy_model(source, lora=lora)).policy_model
    save_model(policy_model, source, tmp_path / "model", tmp_path / "adapter")
    copy_in_precision(tmp_path / "model", tmp_path / "exported", "bf16")
    before, after = load_file(f"{source}/model.safetensors"), indexed(tmp_path / "exported")
    assert before.keys() == after.keys() and after[key].float().equal(before[key])
    assert gap(policy_model, plain_model(tmp_path / "model")) < 1e-4


def test_they_are_dequantised_and_pass_through_a_checkpoint(tmp_path):
    key = "model.layers.2.eh_proj.weight"
    exact = save_fp8(save_with(tmp_path / "plain", "glm4_moe", GLM, [key]), source := tmp_path / "source")
    (step := tmp_path / "step").mkdir()
    save_learner(trained(load_policy_model(str(source))), str(source), step)
    load_learner(Learner(load_policy_model(str(source))), step)
    save_model(load_policy_model(str(step)), str(step), tmp_path / "model")
    before, after = load_file(exact / "model.safetensors"), indexed(tmp_path / "model")
    assert before.keys() == after.keys() and after[key].equal(before[key].bfloat16())


def test_no_trained_weight_is_saved_as_it_was_in_the_source(tmp_path):
    """transformers lists GLM-4.5-Air's extra layer as one to skip even in GLM-4.5, which has such a layer."""
    source = save_with(tmp_path / "source", "glm4_moe", GLM, ["model.layers.2.up_proj.weight"])
    edit(tmp_path / "source/config.json", num_nextn_predict_layers=0)
    policy_model = trained(load_policy_model(source)).policy_model
    policy_model.module._keys_to_ignore_on_load_unexpected = {r"model\.layers\.1.*"}
    save_model(policy_model, source, tmp_path / "model")
    assert [path.name for path in (tmp_path / "model").glob("*.safetensors")] == ["model.safetensors"]
