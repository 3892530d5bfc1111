"""docs/algorithms.md lists what is built in, and its examples do what it says."""

import ast
import inspect
import json
import math
import re
import tomllib
from pathlib import Path

import pytest
import torch

import rollwright as rw
from algorithms.flat_losses import algorithm_of, learn, stale_groups
from flat_reference import flat_logprobs, plain_model, relative_error
from rollwright.algorithms.algorithm import BUILT_INS
from rollwright.config.loading import read_config
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model

PAGE = (Path(__file__).parents[2] / "docs" / "algorithms.md").read_text(encoding="utf-8")
DAPO, OWN = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
FUNCTIONS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def config(tiny, tmp_path):
    (tmp_path / "mine.py").write_text("\n\n".join(FUNCTIONS))
    (tmp_path / "run.toml").write_text(f"model = {json.dumps(tiny('gentle'))}\nout = 'run'\n{OWN}")
    return read_config(tmp_path / "run.toml")


def rank(episode, group):
    rewards = sorted(each.reward for each in group)
    return (rewards.index(episode.reward) - rewards[::-1].index(episode.reward)) / len(group)


@pytest.mark.parametrize("setting", BUILT_INS)
def test_each_built_in_has_a_row_with_its_options_and_their_defaults(setting):
    section = PAGE.partition(f"### `{setting}`\n")[2].partition("\n#")[0]
    rows = dict(re.findall(r"^\| `(\w+)`[^|]*\|[^|]+\|[^|]+\|([^|]*)\| \[.+\] \|$", section, re.MULTILINE))
    assert rows.keys() == BUILT_INS[setting].keys() - {"supervised"}
    assert "`supervised`" in PAGE
    for name, cell in rows.items():
        parameters = inspect.signature(BUILT_INS[setting][name]).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
        listed = dict(re.findall(r"`(\w+)=?([^`]*)`", cell))
        assert listed.keys() == defaults.keys() - {"run"}, name
        assert all(ast.literal_eval(text) == defaults[key] for key, text in listed.items() if text), name


def test_the_first_example_is_dapo():
    algorithm = algorithm_of(**tomllib.loads(DAPO))
    assert [each.name for each in (*algorithm.filters, *algorithm.shaping)] == ["dapo", "overlong"]
    assert algorithm.objective.loss.options == {"clip_low": 0.2, "clip_high": 0.28, "dual_clip": 10}


def test_the_own_components_are_short_and_give_the_gradient_of_their_formulas(config):
    assert [len(code.splitlines()) < 15 for code in FUNCTIONS] == [True, True]
    model, algorithm = plain_model(config["model"]), algorithm_of(advantage=config["advantage"], loss=config["loss"])
    groups, losses, trusts = stale_groups(model), [], []
    for group in groups:
        for episode, turn in ((each, turn) for each in group for turn in each.turns if turn.train):
            now = flat_logprobs(model, turn.prompt_ids, turn.token_ids, turn.temperature, turn.choice_ids)
            for logprob, sampled in zip(now, turn.logprobs, strict=True):
                trusts.append(math.exp(-((logprob.item() - sampled) ** 2) / 0.3**2))
                losses.append(-trusts[-1] * rank(episode, group) * logprob)
    assert min(trusts) < 0.01 and max(trusts) > 0.99
    torch.stack(losses).mean().backward()

    _, (update,) = learn(Learner(load_policy_model(config["model"]), objective=algorithm.objective), algorithm, groups)
    assert relative_error(update.gradient, {name: weight.grad for name, weight in model.named_parameters()}) < 1e-4


def test_a_run_learns_with_them(config):
    def vowels(episode):
        return 100.0 * sum(letter in "aeiou" for letter in episode.answer)

    task = rw.Task("vowels", data=[{"messages": [{"role": "user", "content": "say"}]}], reward=vowels, max_tokens=3)
    run = rw.train(**config, tasks=[task], steps=20, groups_per_step=3, max_lag=0, lr=5e-3)

    rewards, episodes = [step["reward"] for step in run.metrics()], run.episodes()
    assert rewards[-1] > rewards[0] + 100
    expected = [rank(episode, [each for each in episodes if each.group == episode.group]) for episode in episodes]
    assert [episode.turns[0].advantage for episode in episodes] == pytest.approx(expected)
