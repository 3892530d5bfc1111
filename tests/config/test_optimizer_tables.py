import json

import pytest
import torch

from rollwright.config.loading import read_config
from rollwright.config.optimizer import LoraSettings
from rollwright.config.settings import parse_settings
from rollwright.store.identity import changes, identify
from rollwright.store.manifest import recorded_settings
from rollwright.types.errors import SettingsError

BASE = {"model": "owner/name", "out": "out", "tasks": [{"name": "qa", "data": [{"question": "?"}], "reward": len}]}


def parse(**values):
    return parse_settings(BASE | values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"optimizer": "sgd"}, "`optimizer` must name an optimizer, but it is 'sgd'.*file.py:name"),
        ({"optimizer": torch.optim.SGD([torch.ones(1)])}, "not an instance"),
        ({"optimizer": {"betas": [0.9]}}, "`optimizer.betas` must be two numbers"),
        ({"optimizer": {"betas": [0.9, 1]}}, "`optimizer.betas` must be two numbers"),
        ({"optimizer": {"weight_decay": -1}}, "`optimizer.weight_decay` must be at least 0"),
        ({"optimizer": {"clip": None}}, "0 turns this off"),
        ({"optimizer": {"clip": False}}, "0 turns this off"),
        ({"optimizer": {"lr": 1e-5}}, "Did you mean `lr`"),
        ({"optimizer": {"max_grad_norm": 1}}, "Did you mean `optimizer.clip`"),
        ({"optimizer": {"momentum": 0.9}}, "go in `optimizer.args`"),
        ({"optimizer": {"args": {"lr": 1}}}, "a setting of the run"),
        ({"optimizer": {"name": "muon", "args": {"weight_decay": 1}}}, "set `optimizer.weight_decay`"),
        ({"lora": 0}, "`lora` must be at least 1"),
        ({"lora": {"alpha": 16}}, "`lora.rank` is missing"),
        ({"lora": {"r": 16}}, "Did you mean `lora.rank`"),
        ({"lora": {"rank": 1, "alpha": 0}}, "`lora.alpha` must be above 0"),
        ({"lora": {"rank": 1, "lora_dropout": 0.1}}, "There is no dropout"),
        ({"lora": {"rank": 1, "targets": []}}, "`lora.targets` must be some text, or a list"),
        ({"lora": {"rank": 1, "targets": "*_proj"}}, "regular expression .nothing to repeat"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(values, message):
    with pytest.raises(SettingsError, match=message):
        parse(**values)


def test_overrides_reach_into_a_bare_value_and_a_file_is_found_beside_the_config(tmp_path):
    (config := tmp_path / "run.toml").write_text('lora = 8\noptimizer = "own.py:Lion"')
    overrides = [
        "lora.alpha=16",
        'lora.targets=["v_proj","q_proj"]',
        "optimizer.betas=[0.9,0.99]",
        "optimizer.args.k=2",
    ]
    settings = parse(**read_config(config, overrides))
    assert settings.lora == LoraSettings(rank=8, alpha=16, targets=["q_proj", "v_proj"])
    assert settings.optimizer.name == f"{tmp_path}/own.py:Lion"
    assert (settings.optimizer.options, settings.optimizer.args) == ({"betas": (0.9, 0.99)}, {"k": 2})
    without_quotes = parse(**read_config(config, ["lora.targets=[v_proj,q_proj]", "trackers=[tensorboard]"]))
    assert (without_quotes.lora.targets, without_quotes.trackers) == (["q_proj", "v_proj"], ["tensorboard"])


@pytest.mark.parametrize(
    ("before", "now", "refused"),
    [
        ({"lora": 8}, {"lora": {"rank": 8, "alpha": 32, "targets": "all-linear"}}, False),
        ({"lora": {"rank": 8, "targets": ["a", "b"]}}, {"lora": {"rank": 8, "targets": ("b", "a")}}, False),
        ({"lora": 8}, {"lora": {"rank": 8, "alpha": 16}}, True),
        ({"lora": {"rank": 8, "targets": ["a"]}}, {"lora": {"rank": 8, "targets": ["b"]}}, True),
        ({}, {"optimizer": {"betas": [0.9, 0.999], "weight_decay": 0.1, "clip": 0, "decay_all": True}}, False),
        ({"optimizer": "/a/own.py:Lion"}, {"optimizer": "/b/own.py:Lion"}, False),
        ({}, {"optimizer": "muon"}, True),
        ({}, {"optimizer": {"args": {"amsgrad": True}}}, True),
    ],
)
def test_what_a_resume_may_change(before, now, refused):
    recorded = json.loads(json.dumps(identify(parse(**before), [])))
    assert bool(changes(recorded, identify(parse(**now), []))) == refused


def test_a_run_from_before_the_table_had_adamw():
    recorded = {key: value for key, value in identify(parse(), []).items() if key != "optimizer"}
    assert not changes(recorded, identify(parse(), []))
    assert changes(recorded, identify(parse(optimizer="muon"), [])) == ["`optimizer` was 'adamw' and is now 'muon'"]


def test_run_json_gives_the_tables_back_and_holds_no_key():
    optimizer = {"name": "muon", "betas": [0.8, 0.9], "args": {"adjust_lr_fn": "original"}}
    settings = parse(optimizer=optimizer, lora={"rank": 2, "targets": r".*\.(q|v)_proj"})
    recorded = recorded_settings(settings)
    again = parse(optimizer=recorded["optimizer"], lora=recorded["lora"])
    assert (again.optimizer, again.lora) == (settings.optimizer, settings.lora)
    assert "sk-a81b" not in str(recorded_settings(parse(optimizer={"args": {"service": "sk-a81bXq93kzT0pw"}})))
