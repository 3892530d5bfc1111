import math

import pytest
import torch

from flat_reference import make_group, make_turn, random_groups, train_episodes
from rollwright.algorithms.algorithm import Objective
from rollwright.algorithms.components import Component
from rollwright.learner.learner import Learner
from rollwright.learner.optimizer import Optimizer
from rollwright.model.loading import load_policy_model


def step(learner, groups):
    """The result, and whether any weight moved."""
    before = {name: weight.clone() for name, weight in learner.policy_model.trainable().items()}
    for group in groups:
        learner.add(train_episodes(group))
    result = learner.finish_step(0.1)
    return result, any(not weight.equal(before[name]) for name, weight in learner.policy_model.trainable().items())


def test_small_updates_add_up_under_bf16_compute(tiny):
    weight = load_policy_model(tiny(), precision="bf16").trainable()["model.norm.weight"]
    optimizer = Optimizer({"norm": weight})
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.update(lr=1e-5, divisor=1)
    assert weight.tolist() == pytest.approx([0.999] * len(weight), abs=1e-5)


@pytest.mark.parametrize("rewards", [[1.0, None, None], [None, None, None], [0.35, 0.35, 0.35]])
def test_a_step_with_nothing_to_compare_counts_and_leaves_the_weights(tiny, rewards):
    learner = Learner(load_policy_model(tiny()))
    assert step(learner, random_groups(0))[1]
    result, moved = step(learner, [make_group([[make_turn([3], [4])] for _ in rewards], rewards)])
    assert not moved
    expected = {"step": 2, "loss": 0, "grad_norm": 0, "tokens_computed": 0, "flat_groups": 1}
    assert expected.items() <= result.metrics.items()


def test_an_fp16_overflow_is_learned_again_at_a_lower_scale(tiny):
    def learner():
        return Learner(load_policy_model(tiny(), precision="fp16"))

    overflowing = learner()
    overflowing.scale.value = 2.0**20
    (result, moved), (usual, _) = step(overflowing, random_groups(0)), step(learner(), random_groups(0))
    assert moved and not result.notes
    assert result.metrics["tokens_computed"] > usual.metrics["tokens_computed"]
    assert result.metrics["grad_norm"] == pytest.approx(usual.metrics["grad_norm"], rel=1e-2)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gradient_that_is_not_finite_is_reported_and_not_applied(tiny, precision):
    factor = 1.0
    loss = Component("scaled", lambda batch: batch.logprobs * factor)
    learner = Learner(load_policy_model(tiny(), precision=precision), objective=Objective(loss=loss))
    assert step(learner, random_groups(0))[0].metrics["skipped"] == 0
    scale, moments = learner.scale.value, {key: value.clone() for key, value in learner.optimizer.moments().items()}
    factor = math.inf
    result, moved = step(learner, random_groups(0))
    assert not moved
    assert moments and all(value.equal(moments[key]) for key, value in learner.optimizer.moments().items())
    assert learner.scale.value == scale
    assert "not finite" in result.notes[0]
    assert (result.metrics["step"], result.metrics["skipped"]) == (2, 1)
    factor = 1.0
    result, moved = step(learner, random_groups(0))
    assert moved and not result.notes and result.metrics["skipped"] == 0
