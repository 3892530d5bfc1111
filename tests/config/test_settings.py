from pathlib import Path

import numpy as np
import pytest

from rollwright.config.settings import parse_settings
from rollwright.config.task import Task
from rollwright.types.errors import SettingsError

FIELDS = {"name": "qa", "data": [{"prompt": "hi"}], "reward": lambda episode: 0.0}
GOOD = {"model": "owner/name", "tasks": [Task(**FIELDS)], "out": "runs/qa"}


def test_a_run_with_no_length_is_one_epoch():
    settings = parse_settings(GOOD)
    assert (settings.steps, settings.epochs) == (None, 1)
    assert parse_settings(GOOD | {"steps": 3}).epochs is None


@pytest.mark.parametrize("tasks", [Task(**FIELDS), FIELDS, [FIELDS], (Task(**FIELDS),)])
def test_tasks_may_be_objects_or_dicts_alone_or_listed(tasks):
    assert parse_settings(GOOD | {"tasks": tasks}).tasks == [Task(**FIELDS)]


@pytest.mark.parametrize("model", ["~/model", Path("~/model")])
def test_paths_expand_the_home_folder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "model").mkdir()
    settings = parse_settings(GOOD | {"model": model, "out": "~/run"})
    assert (settings.model, settings.out) == (str(tmp_path / "model"), tmp_path / "run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grup_size": 4}, "`grup_size`. Did you mean `group_size`"),
        ({"learning_rate": 1e-5}, "Here that is `lr`"),
        ({"max_tokens": 8}, "on a task"),
        ({"top_p": 0}, "`top_p` must be above 0"),
        ({"top_p": 95}, "`top_p` must be at most 1"),
        ({"min_p": 1}, "`min_p` must be below 1"),
        ({"top_k": 1}, "`top_k` must be at least 2"),
        ({"steps": "many"}, "`steps` must be a whole number, but it is 'many'"),
        ({"steps": 0}, "`steps` must be at least 1"),
        ({"temperature": 0}, "`temperature` must be above 0"),
        ({"lr": float("nan")}, "`lr` must be a finite number"),
        ({"lora": True}, "`lora` cannot be true or false.*rank"),
        ({"precision": "fp8"}, "'fp32', 'bf16' or 'fp16'"),
        ({"steps": 2, "epochs": 1}, "Keep only one"),
        ({"runtime": "slurm"}, "`runtime`"),
        ({"pools": {"x": {"kind": "agent", "replica": 2}}}, "`pools.x.replica`. Did you mean `replicas`"),
        ({"pools": {"x": {"replicas": 2}}}, "`pools.x.kind` is missing"),
        ({"pools": {"x": 2}}, "`pools.x` must be a dict"),
        ({"model": "./nowhere"}, "nowhere does not exist"),
        ({"model": Path("nowhere")}, "nowhere does not exist"),
        ({"model": __file__}, "is a file"),
        ({"model": ""}, "`model` must be some text"),
        ({"out": ""}, "`out` is empty"),
        ({"out": None}, "`out` must be a path"),
        ({"tasks": []}, "at least one task"),
        ({"tasks": ["qa"]}, "must be a Task or a dict"),
        ({"tasks": [FIELDS, FIELDS]}, "2 tasks are named 'qa'"),
        ({"tasks": [{"name": "qa"}]}, "'qa' has no `data`"),
        ({"tasks": [FIELDS | {"rewards": len}]}, "Did you mean `reward`"),
        ({"tasks": [FIELDS | {"steps": 3}]}, "above the first"),
        ({"tasks": [FIELDS | {"pool": "x"}], "pools": {"y": {"kind": "reward"}}}, "not a sampler, agent"),
        ({"tasks": [FIELDS | {"data": lambda seed: {}}]}, "Set `steps`"),
        ({"tasks": [FIELDS | {"data": "task.py:make"}], "epochs": 2}, "Set `steps`"),
    ],
)
def test_a_bad_setting_ends_in_one_line_with_its_cause(change, message):
    with pytest.raises(SettingsError, match=message) as caught:
        parse_settings(GOOD | change)
    assert "\n" not in str(caught.value)
    assert "pydantic" not in str(caught.value)


@pytest.mark.parametrize("key", GOOD)
def test_a_missing_setting_is_named(key):
    with pytest.raises(SettingsError, match=f"`{key}` is missing"):
        parse_settings({name: value for name, value in GOOD.items() if name != key})


@pytest.mark.parametrize(
    "change",
    [
        {"name": ""},
        {"agent": 3},
        {"data": None},
        {"data": {"train": []}},
        {"eval_data": 3},
        {"reward": [len, 3]},
        {"group_reward": {1: len}},
        {"reward_weights": [1.0]},
        {"weight": 0},
        {"timeout": float("inf")},
        {"max_tokens": 1.5},
        {"max_context": True},
        {"template_args": "thinking"},
        {"pool": 1},
    ],
)
def test_a_task_names_its_bad_field(change):
    with pytest.raises(SettingsError, match=f"`{next(iter(change))}`"):
        Task(**FIELDS | change)


@pytest.mark.parametrize("reward", [None, [], {}])
def test_a_task_that_cannot_be_scored_is_refused(reward):
    with pytest.raises(SettingsError, match="cannot be scored"):
        Task("qa", data=[], reward=reward)


def test_a_task_stores_numpy_numbers_as_plain_ones():
    task = Task(**FIELDS, max_tokens=np.int64(8), weight=np.float32(2))
    assert (type(task.max_tokens), type(task.weight)) == (int, float)


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "4"])
def test_max_concurrent_is_a_whole_number_above_zero(value):
    with pytest.raises(SettingsError, match="`max_concurrent` must be a whole number of at least 1"):
        Task("t", len, data=[], max_concurrent=value)
