"""Qwen3.5, whose recurrent layers carry an image's features, against transformers' own processor and forward pass."""
# ruff: noqa: F811 (fixtures are imported)

import pytest

from model import test_vision_agreement as agreement
from model.checkpoints import peft_model, save_adapter
from model.flat_vision import WIDE, oracle  # noqa: F401
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.model.saving import save_model
from rollwright.model.vision import VisionOptions
from rollwright.sampler.engine import Sampler

SLOW = pytest.mark.slow
pytestmark = pytest.mark.parametrize("oracle", ["qwen3_5", pytest.param("qwen3_5_moe", marks=SLOW)], indirect=True)
MODES = pytest.mark.parametrize("mode", ["trained", *(pytest.param(mode, marks=SLOW) for mode in ("frozen", "lora"))])


@MODES
def test_tree_gradients_equal_flat_ones(oracle, mode):
    agreement.test_tree_gradients_equal_flat_ones(oracle, mode)


@MODES
def test_the_sampler_agrees_across_an_update(oracle, mode, monkeypatch):
    agreement.test_the_sampler_agrees_with_the_learner_and_transformers_across_an_update(oracle, mode, monkeypatch)


def test_an_adapter_of_the_tower_too_sees_as_in_peft_and_is_saved_with_the_runs_processor(oracle, tmp_path):
    given = save_adapter(oracle.folder, tmp_path / "given", oracle.model())
    policy_model = load_policy_model(str(tmp_path / "given"), lora=2, vision=VisionOptions({"max_pixels": 1024}))
    save_model(policy_model, str(tmp_path / "given"), tmp_path / "model", tmp_path / "adapter")
    again, prompt = load_policy_model(str(tmp_path / "adapter"), frozen=True), oracle.prompt([5], WIDE, [6])
    assert again.vision.spec == policy_model.vision.spec != load_policy_model(oracle.folder).vision.spec
    (reply,) = Sampler(sampling_copy(again), str, cache_tokens=64).run_now([prompt.request()])
    for model in (given, peft_model(oracle.model(), tmp_path / "adapter")):
        expected = oracle.logprobs(model, prompt.turn(reply.token_ids), prompt.files)
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
