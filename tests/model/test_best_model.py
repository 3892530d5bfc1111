"""The best model and its export, as plain transformers sees them."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from model.checkpoints import gap, save_multimodal, trained
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.model.saving import export_checkpoint, save_best
from rollwright.types.life import HeldOutScore


@pytest.mark.parametrize("name", ["qwen3_moe", "multimodal"])
def test_an_adapter_loads_as_it_is_and_merged(tiny, tmp_path, name):
    source = save_multimodal("qwen3_5", tmp_path / "base") if name == "multimodal" else tiny(name)
    (tmp_path / "base/preprocessor_config.json").unlink(missing_ok=True)  # With images, some tokens are never sampled.
    auto = AutoModelForImageTextToText if name == "multimodal" else AutoModelForCausalLM
    policy_model = trained(load_policy_model(source, lora=2)).policy_model
    save_best(policy_model, source, tmp_path / "best", None, HeldOutScore(1, 0.5))
    export_checkpoint(tmp_path / "best", tmp_path / "merged", None, adapter=False)
    assert gap(policy_model, auto.from_pretrained(source)) > 1e-2
    for folder in ("best", "merged"):
        assert gap(policy_model, auto.from_pretrained(tmp_path / folder)) < 1e-4


def test_in_16_bits_it_has_the_samplers_weights(tiny, tmp_path):
    policy_model = trained(load_policy_model(tiny(), precision="bf16"), lr=1e-4).policy_model
    save_best(policy_model, tiny(), tmp_path / "best", None, HeldOutScore(1, 0.5))
    kept = AutoModelForCausalLM.from_pretrained(tmp_path / "best", dtype=torch.float32)
    for weight, sampled in zip(kept.parameters(), sampling_copy(policy_model).module.parameters(), strict=True):
        assert torch.equal(weight, sampled.float())
