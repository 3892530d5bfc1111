import random
from itertools import combinations
from statistics import fmean

import pytest

from algorithms.batches import episode
from rollwright.driver.evaluation import _scores, mean_interval, pass_at


def test_pass_at_k_is_the_share_of_all_k_subsets_that_hold_a_pass():
    rewards = [[1, 0, 0, 0, 0.5], [1, 1, 0, 0, 0], [0] * 5]
    passes = [[reward >= 1 for reward in row] for row in rewards]
    for k in range(1, 6):
        expected = fmean(fmean(max(subset) >= 1 for subset in combinations(row, k)) for row in rewards)
        assert pass_at(k, passes) == pytest.approx(expected)
    assert pass_at(6, passes) is None


def test_intervals_match_the_textbook():
    assert mean_interval([[0]] * 10) == pytest.approx((0, 0.2775), abs=1e-4)
    assert mean_interval([[1]] * 81 + [[0]] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert mean_interval([[x] for x in (2, 4, 4, 5, 7, 8)]) == pytest.approx((2.701, 7.299), abs=5e-3)
    assert mean_interval([[0.3, 0.5]]) is None


def test_the_interval_covers_the_truth_when_an_examples_episodes_go_together():
    rng = random.Random(0)

    def covers():
        low, high = mean_interval([[rng.random() < p for _ in range(8)] for p in [rng.random() for _ in range(20)]])
        return low <= 0.5 <= high

    assert fmean(covers() for _ in range(1000)) == pytest.approx(0.95, abs=0.02)


def test_parts_that_add_up_to_just_under_the_threshold_pass():
    assert _scores([episode(0.7 + 0.2 + 0.1), episode(0.9)], 2, 1.0)["pass@1"] == 0.5


def test_a_failure_never_passes_and_one_that_is_left_out_is_counted():
    episodes = [episode(0.0), episode(0.0, status="failed", cause="error"), episode(None, cause="unavailable")]
    scores = _scores(episodes, 3, pass_reward=0.0)
    assert (scores["pass@1"], scores["failed"], scores["left_out"]) == (0.5, 2, 1)
