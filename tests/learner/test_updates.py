import math

import pytest
import torch
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

from flat_reference import make_group, make_turn, random_groups
from rollwright._learner.learner import Learner
from rollwright._learner.optimizer import Optimizer, Schedule
from rollwright._model.loading import load_network


def step(learner, groups):
    """The result, and whether any weight moved."""
    before = {name: weight.clone() for name, weight in learner.network.trainable().items()}
    for group in groups:
        learner.add(group)
    result = learner.finish_step()
    return result, any(not weight.equal(before[name]) for name, weight in learner.network.trainable().items())


def test_small_updates_add_up_under_bf16_compute(tiny):
    weight = load_network(tiny(), precision="bf16").trainable()["model.norm.weight"]
    optimizer = Optimizer([weight])
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.update(lr=1e-5, divisor=1)
    assert weight.tolist() == pytest.approx([0.999] * len(weight), abs=1e-5)


@pytest.mark.parametrize("rewards", [[1.0, None, None], [None, None, None], [0.35, 0.35, 0.35]])
def test_a_step_with_nothing_to_compare_counts_and_leaves_the_weights(tiny, rewards):
    learner = Learner(load_network(tiny()), Schedule(peak=0.1, steps=2))
    assert step(learner, random_groups(0))[1]
    result, moved = step(learner, [make_group([[make_turn([3], [4])] for _ in rewards], rewards)])
    assert not moved
    expected = {"step": 2, "loss": 0, "grad_norm": 0, "tokens_computed": 0, "flat_groups": 1}
    assert expected.items() <= result.metrics.items()


def test_an_fp16_overflow_is_learned_again_at_a_lower_scale(tiny):
    def learner():
        return Learner(load_network(tiny(), precision="fp16"), Schedule(peak=1e-3, steps=1))

    overflowing = learner()
    overflowing._scale.value = 2.0**20
    (result, moved), (usual, _) = step(overflowing, random_groups(0)), step(learner(), random_groups(0))
    assert moved and not result.notes
    assert result.metrics["tokens_computed"] > usual.metrics["tokens_computed"]
    assert result.metrics["grad_norm"] == pytest.approx(usual.metrics["grad_norm"], rel=1e-2)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gradient_that_is_not_finite_is_reported_and_not_applied(tiny, precision):
    network = load_network(tiny(), precision=precision)
    learner = Learner(network, Schedule(peak=0.1, steps=1), loss=lambda logprobs, *_: logprobs * math.inf)
    scale = learner._scale.value
    result, moved = step(learner, random_groups(0))
    assert not moved
    assert learner._scale.value == scale
    assert "not finite" in result.notes[0]


@pytest.mark.parametrize(
    ("decay", "oracle"), [("linear", get_linear_schedule_with_warmup), ("cosine", get_cosine_schedule_with_warmup)]
)
def test_warm_up_and_decay(decay, oracle):
    factor = oracle(torch.optim.SGD([torch.zeros(1)], lr=1.0), 3, 10).lr_lambdas[0]
    schedule = Schedule(peak=2.0, steps=10, warmup_steps=3, decay=decay)
    # Unlike transformers, the first step does not have a rate of 0.
    expected = [2 / 3, 4 / 3, 2.0] + [2 * factor(done) for done in range(3, 10)]
    assert [schedule.at(step) for step in range(1, 11)] == pytest.approx(expected)
