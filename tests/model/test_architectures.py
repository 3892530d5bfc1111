"""Today's architectures share their prefix and stay exact. `benchmarks/architectures.py` does this for all."""

import functools
import random

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from exactness import compare, largest_gap, two_turns, way_in_bf16
from flat_reference import plain_model, random_ids
from rollwright.model import mixers
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.model.recurrence import State
from rollwright.sampler.cache import TiledPlan
from rollwright.sampler.engine import Sampler
from rollwright.types.errors import SettingsError
from tiny_architectures import save_tiny_architecture
from tiny_models import detokenize

IN_ONE_PASS = [
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gpt_oss", "gemma2", "gemma4_text", "llama4_text"),
    *("glm4_moe", "deepseek_v3", "lfm2", "granitemoehybrid", "nemotron_h", "jamba"),
]
ON_OWN_CACHE = ["deepseek_v32"]


@pytest.mark.parametrize("kind", IN_ONE_PASS + ON_OWN_CACHE)
def test_two_turns_and_an_update_are_exact_and_shared(tmp_path, kind):
    # The trial at start has sequences of 11 tokens, so it sees no end of a window or a chunk, as in real models.
    save_tiny_architecture(kind, tmp_path, reach=12)
    result = compare(str(tmp_path), prompt_length=14, micro_batch_tokens=16)
    assert result.logprob_error < 1e-4 and result.gradient_error < 1e-4
    assert not result.policy_model.unshared_because and not result.sampler_notes
    assert bool(result.policy_model.own_cache_because) == (kind in ON_OWN_CACHE)
    assert result.learner_tokens == result.distinct_tokens
    assert 0.8 < result.planned_cache < 1.5
    # A recurrent model has no state in the middle of a reply, where one episode leaves it.
    assert result.sampler_tokens == result.distinct_tokens + 2 * result.policy_model.recurrent


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("xlm", "XLMWithLMHeadModel is not causal"),
        ("rwkv", "RwkvForCausalLM changes its weights"),
        ("reformer", "ReformerModelWithLMHead has no backward pass"),
    ],
)
def test_a_model_that_cannot_be_trained_exactly_is_refused_by_name(tmp_path, kind, cause):
    save_tiny_architecture(kind, tmp_path)
    with pytest.raises(SettingsError, match=cause):
        load_policy_model(str(tmp_path))


@pytest.mark.parametrize("kind", ["gpt_oss", "kimi_linear", "llama4_text", "nemotron_h", "zamba"])
def test_rounding_and_a_lora_do_not_change_how_a_model_runs(tmp_path, kind):
    save_tiny_architecture(kind, tmp_path, reach=12)
    assert way_in_bf16(str(tmp_path)) == (kind == "zamba", kind == "zamba", "")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_trial_finds_a_mixer_that_drops_its_state_even_in_16_bits(tiny, precision):
    assert load_policy_model(tiny("mamba"), precision=precision).stepwise
    assert not load_policy_model(tiny("qwen3_5"), precision=precision).stepwise


def test_a_decoding_kernel_with_no_gradient_is_kept_out_of_the_learner(tiny, monkeypatch):
    plain = modeling_qwen3_5.torch_recurrent_gated_delta_rule
    calls = []

    @functools.wraps(plain)
    def kernel(*arguments, **options):
        calls.append(torch.is_grad_enabled())
        return tuple(output.detach() for output in plain(*arguments, **options))

    monkeypatch.setattr(modeling_qwen3_5, "torch_recurrent_gated_delta_rule", kernel)
    result = compare(tiny("qwen3_5"), prompt_length=3, micro_batch_tokens=1)
    assert result.gradient_error < 1e-4 and not result.policy_model.own_cache_because
    assert set(calls) == {False}

    monkeypatch.setattr(mixers, "_DECODING_KERNEL", mixers.re.compile("^$"))
    result = compare(tiny("qwen3_5"), prompt_length=3, micro_batch_tokens=1)
    assert result.gradient_error < 1e-4 and result.policy_model.unshared_because


@pytest.mark.parametrize("fault", ["state", "keys"])
def test_a_sampler_whose_cache_is_wrong_says_so_and_samples_without_it(tiny, monkeypatch, fault):
    policy_model = load_policy_model(tiny("qwen3_5"))
    if fault == "state":
        state_after = TiledPlan.state_after

        monkeypatch.setattr(TiledPlan, "state_after", lambda plan, slot: State(state_after(plan, slot).batch, 0))
    else:
        attend = TiledPlan.attend
        monkeypatch.setattr(TiledPlan, "attend", lambda plan, *tensors: attend(plan, *tensors).roll(1, 0))
    sampler = Sampler(sampling_copy(policy_model), detokenize, cache_tokens=2000)
    monkeypatch.undo()
    (note,) = sampler.notes
    assert "cannot use its cache" in note and not policy_model.own_cache_because
    episodes = two_turns(sampler, random_ids(random.Random(0), 9))
    assert largest_gap(plain_model(tiny("qwen3_5")), episodes) < 1e-4
