"""Tree equals flat."""

import math
import random
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel

from flat_reference import (
    flat_gradients,
    make_group,
    make_turn,
    plain_model,
    random_groups,
    random_ids,
    relative_error,
    train_episodes,
)
from rollwright.algorithms.algorithm import Objective
from rollwright.algorithms.components import Component
from rollwright.learner.batching import text_samples
from rollwright.learner.forward import score_samples
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.model.saving import save_model
from tiny_models import ALL_MODELS, END, OWN_CACHE_MODELS, TREE_MODELS, UNSHARED_MODELS


def learn(policy_model, groups, *, eager=False, **options):
    """The step's metrics, and the gradient as the optimizer saw it with clipping undone."""
    learner = Learner(policy_model, **options)
    seen = {}
    learner.optimizer.inner.register_step_pre_hook(
        lambda *_: seen.update({n: w.grad.clone() for n, w in policy_model.trainable().items() if w.grad is not None})
    )
    for group in groups:
        learner.add(train_episodes(group))
        while eager and learner.worth_starting:
            learner.work(more_to_come=True)
    metrics = learner.finish_step(0.0).metrics
    return metrics, {name: gradient * max(1, metrics["grad_norm"]) for name, gradient in seen.items()}


def exact(folder, **options):
    return load_policy_model(folder, precision="fp32", **options)


# `learn` has a learning rate of 0, so tests that change nothing else about a model can share it.
shared = cache(exact)
shared_plain = cache(plain_model)


@cache
def flat_reference_of(folder, prompt_length):
    return flat_gradients(plain_model(folder), random_groups(1, prompt_length))


@cache
def fp32_gradient(folder, lora):
    return {name: gradient.cpu() for name, gradient in learn(shared(folder, lora=lora), random_groups(5))[1].items()}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", [*ALL_MODELS, "wide_head"])
def test_gradients_match_plain_transformers(tiny, name, recompute):
    # The prompt spans more than one attention tile and many windows.
    prompt_length = 12 if name == "mamba" else 140
    groups = random_groups(1, prompt_length)
    policy_model = exact(tiny(name), activation_checkpointing=True) if recompute else shared(tiny(name))
    assert bool(policy_model.unshared_because) == (name in UNSHARED_MODELS)
    assert bool(policy_model.own_cache_because) == (name in OWN_CACHE_MODELS | UNSHARED_MODELS)
    metrics, gradients = learn(policy_model, groups, micro_batch_tokens=prompt_length // 2 if recompute else None)
    loss, reference = flat_reference_of(tiny(name), prompt_length)
    assert relative_error(gradients, reference) < 1e-4
    assert metrics["loss"] == pytest.approx(loss, rel=1e-4)
    assert metrics["grad_norm"] == pytest.approx(float(torch.nn.utils.get_total_norm(reference.values())), rel=1e-4)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "bloom"])
@settings(max_examples=12)
@given(seed=st.integers(0, 10_000), budget=st.integers(1, 80), eager=st.booleans())
def test_any_cut_into_micro_batches_gives_the_flat_gradient(tiny, name, seed, budget, eager):
    groups = random_groups(seed)
    _, gradients = learn(shared(tiny(name)), groups, eager=eager, micro_batch_tokens=budget)
    assert relative_error(gradients, flat_gradients(shared_plain(tiny(name)), groups)[1]) < 1e-4


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("name", ["llama", "qwen3_5", "bloom"])
def test_with_a_tenth_of_the_tree_at_a_time_each_token_goes_through_the_backward_pass_once(tiny, name, eager):
    groups = random_groups(1, 140)
    rows = [turn.prompt_ids + turn.token_ids[:-1] for group in groups for each in group for turn in each.turns]
    distinct = len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    policy_model, passes = shared(tiny(name)), {True: [], False: []}
    embedding = policy_model.module.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, ids: passes[torch.is_grad_enabled()].append(ids[0].numel())):
        metrics, gradients = learn(policy_model, groups, eager=eager, micro_batch_tokens=distinct // 10)
    assert metrics["tokens_computed"] == distinct
    assert max(passes[True] + passes[False]) <= distinct // 10 or name == "bloom"
    assert sum(passes[True]) == distinct or name == "bloom"  # Its branches are padded to run as a batch.
    assert sum(passes[False]) < (2 if eager else 1) * distinct
    assert relative_error(gradients, flat_reference_of(tiny(name), 140)[1]) < 1e-4


@pytest.mark.parametrize("name", ["capped_attention", "sinks"])
def test_caps_and_sinks_give_the_flat_gradient_in_a_tree_that_keeps_no_masks(tiny, monkeypatch, name):
    monkeypatch.setattr("rollwright.model.attention._SMALL_TREE", 0)
    policy_model = shared(tiny(name))
    assert not policy_model.own_cache_because
    _, gradients = learn(policy_model, random_groups(1, 140), micro_batch_tokens=150)
    _, reference = flat_reference_of(tiny(name), 140)
    assert all(relative_error({key: gradients[key]}, {key: reference[key]}) < 1e-3 for key in reference)


@pytest.mark.parametrize("budget", [1, 100])
def test_the_loss_is_a_mean_over_the_tokens_of_the_whole_step(tiny, budget):
    group = make_group([[make_turn([3], [4])], [make_turn([5], [6, 7, 8])]], [1.0, 0.0])
    four_then_zeros = Component("four", lambda batch: 4.0 * (batch.advantages > 0) + 0 * batch.logprobs)
    metrics, _ = learn(shared(tiny()), [group], objective=Objective(loss=four_then_zeros), micro_batch_tokens=budget)
    assert metrics["loss"] == 1.0


def test_a_shared_prefix_is_computed_once(tiny):
    group = make_group([[make_turn([3] * 50, [token, 9, END])] for token in (4, 5, 6, 6)], [1.0, 0.0, 0.0, 0.0])
    metrics, _ = learn(shared(tiny()), [group])
    assert metrics["tokens_computed"] == 50 + 3 * 2
    assert metrics["tokens_trained"] == 12


def test_flat_groups_cost_no_compute_but_count_in_the_mean(tiny):
    groups = random_groups(2)
    for episode in groups[1]:
        episode.reward = 0.5
    metrics, gradients = learn(shared(tiny()), groups)
    assert metrics["flat_groups"] == 1
    assert metrics["tokens_computed"] == learn(shared(tiny()), groups[:1])[0]["tokens_computed"]
    assert relative_error(gradients, flat_gradients(shared_plain(tiny()), groups)[1]) < 1e-4


def test_choices_are_renormalised_as_they_were_sampled(tiny):
    choices = [[4, 5, END], [4, 6, END], [4, END], [7, END]]
    group = make_group([[make_turn([3, 3], reply, choice_ids=choices)] for reply in choices], [1.0, 0.0, 0.3, 0.1])
    metrics, gradients = learn(shared(tiny()), [group])
    assert relative_error(gradients, flat_gradients(shared_plain(tiny()), [group])[1]) < 1e-4
    assert 0 < metrics["entropy"] < math.log(3)


def test_an_end_token_that_is_also_the_padding_is_trained(tiny):
    group = make_group([[make_turn([3], [5, 6, END])], [make_turn([3], [7, END])]], [1.0, 0.0])
    metrics, gradients = learn(shared(tiny()), [group])
    assert metrics["tokens_trained"] == 5
    assert relative_error(gradients, flat_gradients(shared_plain(tiny()), [group])[1]) < 1e-4


def test_untrained_turns_and_unscored_episodes_leave_no_trace(tiny):
    groups = random_groups(3)
    clean_metrics, clean = learn(shared(tiny()), groups)
    groups[0][0].turns.append(make_turn([3], [4, 5], logprobs=[math.nan, -math.inf], train=False))
    groups[0] += make_group([[make_turn([3], [4], logprobs=[math.nan])]], [None], "failed")
    metrics, gradients = learn(shared(tiny()), groups)
    assert metrics | {"learner_seconds": 0} == pytest.approx(clean_metrics | {"learner_seconds": 0})
    assert relative_error(gradients, {name: gradient.cpu() for name, gradient in clean.items()}) < 1e-6


@pytest.mark.parametrize("name", ALL_MODELS)
def test_a_sequence_is_not_affected_by_its_neighbour(tiny, name):
    policy_model, rng = shared(tiny(name)), random.Random(0)
    prompt, reply = [40, *random_ids(rng, 9)], random_ids(rng, 5)
    alone = score_samples(policy_model, text_samples([make_turn(prompt, reply)])).logprobs.tolist()
    learner = Learner(policy_model)
    for _ in range(2):
        other = make_turn([3, *random_ids(rng, 11)], random_ids(rng, 5))
        other.logprobs = score_samples(policy_model, text_samples([other])).logprobs.tolist()
        assert learner.logprob_gap([other, make_turn(prompt, reply, logprobs=alone)]) < 1e-5


@pytest.mark.parametrize("name", [*TREE_MODELS, "qwen3_5"])
def test_lora_gradients_match_peft_and_the_saved_model_is_the_trained_one(tiny, name, tmp_path):
    policy_model, groups = exact(tiny(name), lora=4), random_groups(4)
    with torch.no_grad():
        for weight in policy_model.trainable().values():
            weight.normal_(std=0.02)
    _, gradients = learn(policy_model, groups)
    save_model(policy_model, tiny(name), tmp_path / "model", tmp_path / "adapter")
    adapted = PeftModel.from_pretrained(plain_model(tiny(name)), tmp_path / "adapter", is_trainable=True).eval()
    loss, reference = flat_gradients(adapted.get_base_model(), groups)
    assert all("lora_" in name for name in gradients)
    assert relative_error(gradients, reference) < 1e-4
    assert flat_gradients(plain_model(tmp_path / "model"), groups)[0] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.3), ("fp16", 0.05)])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3", "qwen3_moe", "qwen3_5"])
def test_16_bit_compute_gives_nearly_the_fp32_gradient(tiny, name, precision, tolerance, lora):
    groups = random_groups(5)
    policy_model = load_policy_model(tiny(name), precision=precision, lora=lora)
    assert not policy_model.own_cache_because
    assert {weight.dtype for weight in policy_model.trainable().values()} == {torch.float32}
    frozen = [weight for weight in policy_model.module.parameters() if not weight.requires_grad and weight.ndim > 1]
    assert {weight.element_size() for weight in frozen} == ({2} if lora else set())
    reference = fp32_gradient(tiny(name), lora)
    assert 0 < relative_error(learn(policy_model, groups)[1], reference) < tolerance
