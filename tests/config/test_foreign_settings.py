"""A setting of TRL's or verl's is answered with ours, wherever it is typed."""

import dataclasses
import inspect
import re
import tomllib
from operator import attrgetter
from pathlib import Path

import pytest
from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments
from typer.testing import CliRunner

import rollwright as rw
from rollwright.algorithms.algorithm import BUILT_INS
from rollwright.cli.main import app
from rollwright.config import foreign_settings
from rollwright.config.algorithm import load_components
from rollwright.config.foreign_settings import ANSWERS, foreign_answer
from rollwright.config.loading import read_config
from rollwright.config.optimizer import LoraSettings, OptimizerSettings
from rollwright.config.pools import Pool
from rollwright.config.settings import Settings, parse_settings

TASK = {"name": "t", "data": [], "reward": len}
RUN = {"model": "owner/name", "out": "run", "tasks": [TASK]}
OUR_KEYS = {
    *Settings.model_fields,
    *(f"tasks.NAME.{field.name}" for field in dataclasses.fields(rw.Task)),
    *(f"pools.NAME.{key}" for key in Pool.model_fields),
    *(f"optimizer.{key}" for key in OptimizerSettings.model_fields),
    *(f"lora.{key}" for key in LoraSettings.model_fields),
}
TRL_NAMES = {
    *(field.name for table in (GRPOConfig, ModelConfig, ScriptArguments) for field in dataclasses.fields(table)),
    *inspect.signature(GRPOTrainer).parameters,
}
PAGE = (Path(__file__).parents[2] / "docs" / "switching.md").read_text()


def refusal(function, *arguments, **keywords):
    with pytest.raises(rw.SettingsError) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


def quoted(text):
    return re.findall("`([^`]+)`", text)


def test_every_setting_of_trl_is_ours_or_has_an_answer():
    assert len(TRL_NAMES) > 200
    for name in TRL_NAMES - Settings.model_fields.keys():
        answer = foreign_answer(name)
        assert answer, name
        expected = f"Set `{name}` on a task" if f"tasks.NAME.{name}" in OUR_KEYS else answer.text
        assert expected in refusal(parse_settings, RUN | {name: 1}), name


def test_whatever_an_answer_names_exists():
    commands = {f"rollwright {command.name}" for command in app.registered_commands}
    for name in {name for answer in ANSWERS.values() for name in quoted(answer.text)} - OUR_KEYS - commands:
        if " = " in name:
            ((key, value),) = tomllib.loads(name).items()
            assert getattr(parse_settings(RUN | {key: value}), key) == value
            assert key not in BUILT_INS or load_components(key, value, BUILT_INS[key])
        else:
            assert callable(attrgetter(name.replace("policy.", "Policy."))(rw)), name


def test_no_name_has_two_answers():
    listed = [name for _, _, table in foreign_settings._TABLES for names in table for name in names.split()]
    assert len(listed) == len(ANSWERS)


@pytest.fixture
def from_file(tmp_path):
    def read(*overrides, more=""):
        (tmp_path / "run.toml").write_text(f'out = "o"\n{more}\n[[tasks]]\nname = "t"\ndata = "a"\nreward = "exact"')
        return parse_settings(read_config(tmp_path / "run.toml", ["model=a/b"] * ("model" not in more) + [*overrides]))

    return read


@pytest.mark.parametrize(
    ("override", "answer"),
    [
        ("actor_rollout_ref.actor.optim.lr=1e-6", "Here that is `lr`."),
        ("actor_rollout_ref.actor.optim.weight_decay=0.1", "`optimizer.weight_decay`"),
        ("critic.optim.lr=1e-5", "value_lr"),
        ("actor_rollout_ref.rollout.n=5", "`group_size`"),
        ("actor_rollout_ref.rollout.val_kwargs.n=5", "`eval_samples`"),
        ("actor_rollout_ref.rollout.val_kwargs.top_p=0.7", "`eval_top_p`"),
        ("actor_rollout_ref.rollout.name=vllm", "`pools.NAME.backend`"),
        ("actor_rollout_ref.ref.fsdp_config.param_offload=True", "It is not needed"),
        ("actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2", "Rollwright has no such parallelism"),
        ("model.path=a/b", "Here that is `model`."),
        ("reward_model.model.path=a/b", 'name = "reward_model"'),
        ("data.train_files=[a,b]", "`tasks.NAME.data`"),
        ("+data.apply_chat_template_kwargs.enable_thinking=False", "`tasks.NAME.template_args`"),
        ("++trainer.logger=['console']", "`trackers`"),
        ("+data.x=", "That is how verl writes its keys"),
        ("ppo_mini_batch_size=8", "`minibatches`"),
        ("+steps=3", "Write it as `steps`"),
    ],
)
def test_an_override_of_verls_is_named_in_full_and_answered(from_file, override, answer):
    message = refusal(from_file, override)
    assert message.startswith(f"Unknown setting `{override.partition('=')[0]}`. ") and answer in message


def test_all_unknown_keys_are_named_at_once_and_no_value_is(from_file):
    tables = 'hub_token = "hunter"\n[model]\npath = "a/b"\n[actor_rollout_ref.actor.optim]\nlr = 1\nbetas = [0, 0]'
    overrides = (
        "tasks.t.max_completion_length=9",
        "tasks.t.beta=1",
        "pools.p.kind=sampler",
        "pools.p.enforce_eager=true",
    )
    lines = refusal(from_file, *overrides, "adam_beta1=0", more=tables).splitlines()
    assert [quoted(line.partition(". ")[0]) for line in lines] == [
        ["hub_token"],
        ["model.path"],
        ["actor_rollout_ref.actor.optim.lr"],
        ["actor_rollout_ref.actor.optim.betas", "adam_beta1"],
        ["max_completion_length"],
        ["beta"],
        ["pools.p.enforce_eager"],
    ]
    assert "hunter" not in lines[0] and "`pools.NAME.engine_args`" in lines[-1]
    assert lines[-2].startswith("Task 't': ") and "`kl` is a setting of the run, not of a task" in lines[-2]


def test_trls_flags_are_answered(tmp_path):
    (tmp_path / "run.toml").write_text("")
    result = CliRunner().invoke(app, ["train", str(tmp_path / "run.toml"), "--learning_rate", "1e-6", "--steps=2"])
    assert result.exit_code == 2
    assert all(text in result.stderr for text in ("key=value", "Here that is `lr`", "Write it as `steps`"))


def test_keywords_of_task_are_answered():
    message = refusal(rw.Task, "t", train_dataset=[], reward_funcs=len, lr=1, max_tokns=1)
    expected = "`tasks.NAME.data`", "`tasks.NAME.reward`", "`lr` is a setting of the run", "Did you mean `max_tokens`"
    assert all(part in line for part, line in zip(expected, message.splitlines(), strict=True))
    assert "data" in inspect.signature(rw.Task).parameters


@pytest.mark.parametrize(
    ("keyword", "answer"),
    [
        ("num_generations", "`evaluate` calls it `samples`"),
        ("eval_top_p", "`evaluate` calls it `top_p`"),
        ("max_completion_length", "`tasks.NAME.max_tokens`"),
        ("learning_rate", "`lr` is a setting of `train`, which `evaluate` does not take"),
        ("sampels", "Did you mean `samples`"),
    ],
)
def test_keywords_of_evaluate_are_answered(keyword, answer):
    assert answer in refusal(rw.evaluate, model="owner/name", tasks=[TASK], **{keyword: 1})


def rows_under(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return [line.strip("|").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def their_names(cell):
    """`a.b`, `.c` stands for `a.b`, `a.c`. What follows a colon are values."""
    names = []
    for name in quoted(cell.partition(": ")[0]):
        name = name.partition("=")[0]
        names.append(names[-1].rpartition(".")[0] + name if name.startswith(".") else name)
    return [name for name in names if " " not in name and name not in Settings.model_fields]


def test_the_page_on_switching_gives_the_same_answers():
    rows = rows_under("From TRL") + rows_under("From verl")
    assert len(rows) > 50
    wrong = []
    for theirs, ours in rows:
        words = set(re.findall(r"\w+", ours))
        for name in their_names(theirs):
            answer = foreign_answer(name)
            assert answer and answer.kind != "lacking", name
            said = {re.split(" = |\\.", each)[0 if " = " in each else -1].split()[-1] for each in quoted(answer.text)}
            if answer.kind == "ours" and not said & words:
                wrong.append(name)
    assert not wrong
    missing = [name for _, cell in rows_under("What Rollwright does not have") for name in quoted(cell)]
    assert not OUR_KEYS.intersection(missing)
    assert {answer.kind for answer in map(foreign_answer, missing) if answer} == {"lacking"}
    for line in re.findall("^Unknown setting .*", PAGE, re.MULTILINE):
        assert refusal(parse_settings, RUN | {quoted(line)[0]: 1}) == line
