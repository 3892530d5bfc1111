"""The benchmarks of algorithms measure what they say: lag, success and episodes played."""

import importlib
import math
import runpy
from collections import Counter
from copy import deepcopy
from pathlib import Path
from statistics import fmean

import pytest
import torch

from flat_reference import flat_logprobs

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(BENCHMARKS)
    cipher, small_runs, selection = map(importlib.import_module, ["cipher", "small_runs", "selection"])
    # The name `algorithms` is also that of a folder of tests.
    train = runpy.run_path(str(BENCHMARKS / "algorithms.py"))["train"]


@pytest.fixture(scope="module")
def policy_model(tmp_path_factory):
    return cipher.pretrained(tmp_path_factory.mktemp("cipher"), steps=0)


def test_the_lag_grows_to_the_one_asked_for_and_stays(policy_model):
    result = train(policy_model, seed=0, lag=2, steps=5, lr=1e-3)
    assert (result["lags"], result["error"]) == ([0, 1, 2, 2, 2], None)


def test_success_is_the_chance_of_the_right_path_in_plain_transformers(policy_model):
    plain = type(policy_model.module)._from_config(deepcopy(policy_model.module.config), attn_implementation="eager")
    plain.load_state_dict(policy_model.module.state_dict())
    examples, chances = cipher.HELD_OUT[:3], []
    for example in examples:
        logs = [flat_logprobs(plain, turn.prompt_ids, turn.token_ids) for turn in cipher.solved_turns(example)]
        chances.append(torch.cat(logs).sum().exp().item())
    assert small_runs.SmallRun(policy_model).success(examples) == pytest.approx(fmean(chances), rel=1e-3, abs=0)


def test_the_episodes_of_a_grown_group_are_counted(policy_model, monkeypatch):
    """An untrained model never succeeds, so DARS grows each group of 4 to its limit."""
    monkeypatch.setattr(selection, "BUDGET", 60)
    dars = {"name": "dars", "max_size": 6}
    curve = selection.train(policy_model, selection=dars, groups_per_step=5, group_size=4, lr=1e-3)["curve"]
    assert [episodes for episodes, _ in curve] == [30, 60]


def test_the_tiny_sampler_draws_from_the_learners_distribution(policy_model):
    run = small_runs.SmallRun(policy_model, loss={"name": "dppo_top_k", "k": cipher.GO + 1}, group_size=500)
    turns = [episode.turns[0] for episode in run.play(cipher.HELD_OUT[:1])[0]]
    chances, drawn = dict(turns[0].top_logprobs[0]), Counter(turn.token_ids[0] for turn in turns)
    expected = {token: len(turns) * math.exp(logprob) for token, logprob in chances.items()}
    # The 99.9% point of chi-squared, for 21 tokens.
    assert sum((drawn[token] - count) ** 2 / count for token, count in expected.items()) < 45.3

    run = small_runs.SmallRun(policy_model, lr=1e-2, advantage=lambda group: [1.0] * len(group))
    assert max(run.learn(run.play(cipher.HELD_OUT[:3]))["logprob_gap"] for _ in range(2)) < 1e-5
