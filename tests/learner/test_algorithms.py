import math

import pytest
import torch

from flat_reference import make_group, make_turn
from rollwright._algorithms.advantages import grpo, turn_advantages
from rollwright._algorithms.losses import dppo


def test_grpo_is_the_z_score():
    assert grpo([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)


@pytest.mark.parametrize("rewards", [[0.2] * 8, [0.1] * 3, [0.35] * 7, [0.1 + 0.2, 0.3], [7.0]])
def test_equal_rewards_give_exactly_zero(rewards):
    assert grpo(rewards) == [0.0] * len(rewards)


def test_one_outlier_gets_a_bounded_advantage():
    assert 2 < max(map(abs, grpo([0.35] * 7 + [0]))) < 3


def test_an_unscored_episode_is_left_out_of_the_baseline():
    advantages = turn_advantages(make_group([[make_turn([3], [4])] for _ in range(3)], [1.0, None, 0.0]), grpo)
    assert advantages == {"g.0": [pytest.approx(0.5**0.5, rel=1e-5)], "g.2": [pytest.approx(-(0.5**0.5), rel=1e-5)]}


def test_each_player_is_judged_on_the_shared_reward_and_its_own_turns():
    def game(first_wins):
        sides = [("x", first_wins), ("o", -first_wins)]
        turns = [make_turn([3], [4], player=player, reward=reward) for player, reward in sides]
        return [*turns, make_turn([3], [4], player="referee", train=False)]

    advantages = turn_advantages(make_group([game(1.0), game(-1.0)], [0.5, 0.5]), grpo)
    high = pytest.approx(0.5**0.5, rel=1e-5)
    low = pytest.approx(-(0.5**0.5), rel=1e-5)
    assert advantages == {"g.0": [high, low, None], "g.1": [low, high, None]}


@pytest.mark.parametrize(
    ("sampled", "now", "advantage", "gradient"),
    [
        (0.5, 0.6, 2.0, -2.4),
        (0.5, 0.7, 2.0, 0.0),
        (0.5, 0.7, -2.0, 2.8),
        (0.5, 0.3, -2.0, 0.0),
        (0.5, 0.3, 2.0, -1.2),
        (0.001, 0.1, 1.0, -10.0),
    ],
)
def test_dppo_masks_only_large_moves_in_the_direction_of_the_push(sampled, now, advantage, gradient):
    logprob = torch.tensor([math.log(now)], requires_grad=True)
    dppo(logprob, torch.tensor([math.log(sampled)]), torch.tensor([advantage])).sum().backward()
    assert logprob.grad.item() == pytest.approx(gradient, rel=1e-5)


def test_nan_at_a_masked_token_reaches_neither_the_loss_nor_the_gradient():
    logprobs = torch.tensor([-1, math.nan, -math.inf], requires_grad=True)
    loss = dppo(logprobs, logprobs.detach(), torch.tensor([1.0, 0.0, 0.0])).sum()
    loss.backward()
    assert loss.item() == 1
    assert logprobs.grad.tolist() == [-1, 0, 0]
