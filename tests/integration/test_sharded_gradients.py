"""Any number of ranks gives the gradient of plain transformers on flat sequences."""

import math
import random

import pytest
import torch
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
from learner.process_groups import on_ranks
from rollwright.learner.hosting import own_share
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.model.parallelize import checkpoint_activations, local
from rollwright.model.saving import save_model
from tiny_models import ALL_MODELS, OWN_CACHE_MODELS


def learn(learner, groups, lr=0.0):
    """The step's metrics, its whole gradient, and the number of tokens in each of this rank's micro-batches."""
    sizes, before = [], learner._fits
    learner._fits = lambda run, batch: sizes.append(batch.tokens) or before(run, batch)
    for group in groups:
        learner.add(train_episodes(group))
        if learner.worth_starting:
            learner.work(more_to_come=group is not groups[-1])
    while learner.has_work:
        learner.work()
    weights = learner.policy_model.trainable().items()
    sums = {name: weight.grad.full_tensor() for name, weight in weights if weight.grad is not None}
    metrics = learner.finish_step(lr).metrics | {"learner_seconds": 0}
    del learner._fits
    return metrics, {name: total / metrics["tokens_trained"] for name, total in sums.items()}, sizes


def assert_flat(outcome, model, groups):
    metrics, gradients, _ = outcome
    loss, reference = flat_gradients(model, groups)
    assert relative_error(gradients, reference) < 1e-4
    assert metrics["loss"] == pytest.approx(loss, rel=1e-4)
    assert metrics["grad_norm"] == pytest.approx(float(torch.nn.utils.get_total_norm(reference.values())), rel=1e-4)


def whole_weights(policy_model):
    return {name: weight.detach().full_tensor() for name, weight in policy_model.trainable().items()}


@pytest.mark.parametrize(
    "name",
    [*(name for name in ALL_MODELS if name != "openai_gpt"), "roberta", "wide_head", "capped_attention", "sinks"],
)
def test_three_ranks_learn_and_save_every_architecture(tiny, name, tmp_path):
    folder, first, second = tiny(name), random_groups(1), random_groups(2)

    def work(process_group):
        learner = Learner(load_policy_model(folder, process_group=process_group), micro_batch_tokens=40)
        assert bool(learner.policy_model.unshared_because) == (name == "roberta")
        before = learn(learner, first, lr=0.01)
        save_model(learner.policy_model, folder, tmp_path / "model", tmp_path / "adapter")
        if name not in OWN_CACHE_MODELS:
            checkpoint_activations(learner.policy_model.module)
        return before, learn(learner, second), whole_weights(learner.policy_model)

    before, after, weights = on_ranks(3, work)[0]
    assert_flat(before, plain_model(folder), first)
    saved = plain_model(tmp_path / "model")
    assert_flat(after, saved, second)
    assert weights.keys() == dict(saved.named_parameters()).keys()
    assert all(saved.get_parameter(name).equal(weight) for name, weight in weights.items())
    assert not any(plain_model(folder).get_parameter(name).equal(weights[name]) for name in list(weights)[:2])


def test_uneven_work_an_idle_rank_and_an_empty_step(tiny):
    folder, rng = tiny(), random.Random(0)

    def rows(*lengths):
        turns = [[make_turn([3 + n, *random_ids(rng, 5)], random_ids(rng, size))] for n, size in enumerate(lengths)]
        return [make_group(turns, [rng.random() for _ in turns])]

    lone, flat = rows(4, 4), rows(2, 3)
    lone[0][1].turns[0].prompt_ids = lone[0][0].turns[0].prompt_ids + lone[0][0].turns[0].token_ids
    flat[0][0].reward = flat[0][1].reward
    steps = [rows(1, 30), rows(3, 9, 2, 5, 7), lone, flat, [], *(random_groups(seed) for seed in range(4))]

    def work(process_group):
        learner = Learner(load_policy_model(folder, process_group=process_group), micro_batch_tokens=16)
        return [learn(learner, groups) for groups in steps]

    first, second = on_ranks(2, work)
    assert (first[0][2], second[0][2]) == ([6, 0, 0], [16, 16, 3])
    assert (first[2][2], second[2][2]) == ([13], [0])
    for number, (groups, ours, theirs) in enumerate(zip(steps, first, second, strict=True), 1):
        assert ours[0] == theirs[0] and ours[0]["step"] == number
        if groups and groups is not flat:
            assert_flat(ours, plain_model(folder), groups)
        else:
            assert ours[0]["grad_norm"] == ours[0]["tokens_computed"] == 0 and not ours[2]


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_moe", "qwen3_5"])
def test_lora_gives_the_gradient_of_peft_and_is_saved_alone_and_merged(tiny, name, tmp_path):
    folder, groups = tiny(name), random_groups(4)

    def work(process_group):
        learner = Learner(load_policy_model(folder, process_group=process_group, lora=2, seed=7), micro_batch_tokens=40)
        initial = whole_weights(learner.policy_model)
        learn(learner, random_groups(3), lr=0.002)
        save_model(learner.policy_model, folder, tmp_path / "model", tmp_path / "adapter")
        return initial, learn(learner, groups)

    initial, outcome = on_ranks(3, work)[0]  # With a rank of 2, the third has no row of A.
    assert all(
        initial[name].equal(w.cpu()) for name, w in load_policy_model(folder, lora=2, seed=7).trainable().items()
    )
    adapted = PeftModel.from_pretrained(plain_model(folder), tmp_path / "adapter", is_trainable=True).eval()
    assert_flat(outcome, adapted.get_base_model(), groups)
    merged, base = (flat_gradients(plain_model(at), groups)[0] for at in (tmp_path / "model", folder))
    assert merged == pytest.approx(outcome[0]["loss"], rel=1e-4) and merged != pytest.approx(base, rel=1e-3)


@pytest.mark.parametrize(("precision", "lora"), [("bf16", None), ("fp16", None), ("bf16", 4)])
def test_16_bits_step_and_publish_as_one_process_does(tiny, precision, lora):
    folder, groups = tiny("gemma3"), random_groups(5)

    def step(learner):
        if precision == "fp16":
            learner.scale.value = 2.0**16  # It overflows, so the step is learned again.
        for group in groups:
            learner.add(train_episodes(group))
        return learner.finish_step(0.0).metrics | {"learner_seconds": 0}, learner.scale.value

    def work(process_group):
        policy_model = load_policy_model(folder, process_group=process_group, precision=precision, lora=lora)
        return step(Learner(policy_model, micro_batch_tokens=1)), dict(own_share(policy_model))

    ((metrics, scale), part), (other, other_part) = on_ranks(2, work)
    plain = Learner(load_policy_model(folder, precision=precision, lora=lora), micro_batch_tokens=1)
    expected, _ = step(plain)
    assert (metrics, scale) == other and scale < 2.0**16 and not metrics["skipped"]
    assert [metrics["loss"], metrics["grad_norm"]] == pytest.approx([expected["loss"], expected["grad_norm"]], rel=0.03)
    held, published = sampling_copy(plain.policy_model).trainable(), part | other_part
    assert sorted([*part, *other_part]) == sorted(held) and part and other_part
    assert all(published[name].dtype == w.dtype and published[name].equal(w.cpu()) for name, w in held.items())


def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_on_all(tiny):
    folder, groups = tiny(), random_groups(1)

    def work(process_group):
        learner = Learner(load_policy_model(folder, process_group=process_group))
        before = whole_weights(learner.policy_model)
        learner.add(train_episodes(groups[0]))
        while learner.has_work:
            learner.work()
        if process_group.rank == 1:
            local(learner.policy_model.head.weight.grad)[0, 0] = math.nan
        assert learner.finish_step(0.1).metrics["skipped"] == 1
        assert relative_error(whole_weights(learner.policy_model), before) == 0 and not learner.optimizer.moments()
        return learn(learner, groups)

    assert_flat(on_ranks(2, work)[0], plain_model(folder), groups)
