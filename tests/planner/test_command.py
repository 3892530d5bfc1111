import asyncio
import json
import sys
import tomllib
from pathlib import Path

import pytest

import rollwright as rw
from rollwright.cli.main import main
from rollwright.config.settings import parse_settings
from rollwright.planner import estimates, search
from rollwright.planner.estimates import Estimator
from rollwright.planner.inputs import model_size
from rollwright.planner.measuring import read_question

EXAMPLE = Path(__file__).parents[2] / "examples" / "plan.toml"
SMALL = ["groups_per_step=4", "group_size=2", "tasks.software.turns=3", "hardware.H800.count=8", "hardware.H20.count=4"]


@pytest.fixture(autouse=True)
def short_simulations(monkeypatch):
    monkeypatch.setattr(search, "_MEASURED_WORK", 200)
    monkeypatch.setattr(estimates, "_SAMPLED_EPISODES", 200)


@pytest.fixture
def plan(monkeypatch, capsys):
    def plan(*arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["rollwright", "plan", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        printed = capsys.readouterr()
        assert caught.value.code == code, printed.err
        return printed.err if code else json.loads(printed.out) if "--json" in arguments else printed.out

    return plan


def test_plans_are_ranked_fit_the_hardware_and_repeat(plan):
    report = plan(EXAMPLE, *SMALL, "--json")
    plans = report["plans"]
    assert plans == sorted(plans, key=lambda each: each["step_seconds"])
    assert [plans[place] for place in report["by_cost"]] == sorted(plans, key=lambda each: each["step_cost"])
    assert {each["max_lag"] for each in plans} == {0, 1, 2}
    for each in plans:
        used = {"H800": 0, "H20": 0} | {pool["kind"]: pool["replicas"] * pool["gpus"] for pool in each["samplers"]}
        kind = each["learner"]["kind"]
        used[kind] = each["learner"]["ranks"] + used[kind] * (not each["takes_turns"])
        assert used["H800"] <= 8
        assert used["H20"] <= 4
        assert each["step_cost"] == pytest.approx((2.8 * used["H800"] + used["H20"]) * each["step_seconds"] / 3600)
    text = plan(EXAMPLE, *SMALL)
    assert report["settings"] in text
    assert "never checked on a GPU" in text


@pytest.mark.parametrize("hardware", [[], ["hardware.H20="], ["hardware.H800="]])
def test_train_accepts_the_settings_of_the_best_plan(plan, hardware, tmp_path):
    report = plan(EXAMPLE, *SMALL, *hardware, "--json")
    task = rw.Task("task", data=[{}], reward=len)
    settings = parse_settings(tomllib.loads(report["settings"]) | {"model": "a/b", "out": tmp_path, "tasks": [task]})
    best = report["plans"][report["best"]]
    assert (settings.max_lag, settings.pools["learner"].replicas) == (best["max_lag"], best["learner"]["ranks"])
    for pool in best["samplers"]:
        made = settings.pools[f"sampler-{pool['kind']}"]
        assert (made.replicas, made.gpus, made.takes_turns) == (pool["replicas"], pool["gpus"], best["takes_turns"])


@pytest.mark.parametrize(
    ("changes", "bottleneck"),
    [
        (["tasks.software.environment_seconds=500"], "environments"),
        (["tasks.maths.reply_tokens=30000", "tasks.maths.flat_groups=1"], "long replies"),
        (["tasks.maths=", "tasks.software.prompt_tokens=28000", "hardware.H800.tflops=5", "hardware.H20="], "learner"),
        (["tasks.maths=", "tasks.software.flat_groups=1", "hardware.H800.tflops=1", "hardware.H20="], "samplers"),
    ],
)
def test_it_names_the_bottleneck(plan, changes, bottleneck):
    report = plan(EXAMPLE, *SMALL, "max_lag=1", *changes, "--json")
    assert report["plans"][report["best"]]["bottleneck"] == bottleneck


def test_pruning_keeps_a_plan_close_to_the_best_of_all():
    question = read_question(EXAMPLE, [*SMALL, "max_lag=1"])
    estimator = Estimator(question.file)
    every = [search.outcome_of(question.file, each) for each in search.all_candidates(question, estimator)]
    kept = search.search(question).outcomes
    assert len(every) > 3 * len(kept)
    assert kept[0].seconds <= 1.1 * min(outcome.seconds for outcome in every)
    assert min(outcome.cost for outcome in kept) <= 1.1 * min(outcome.cost for outcome in every)


def test_processes_give_the_same_plan(monkeypatch):
    monkeypatch.setattr(search, "_MAX_CANDIDATES", 2)
    monkeypatch.setattr(search, "usable_cpus", lambda: 2)
    question = read_question(EXAMPLE, [*SMALL, "max_lag=0"])
    alone = search.search(question)
    monkeypatch.setattr(search, "_WORTH_PROCESSES", 0)
    assert search.search(question) == alone


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("hardware.H20.flops=1", "Did you mean `tflops`"),
        ("hardware.H20.count=0", "`hardware.H20.count` must be at least 1"),
        ("hardware.H20.count=1000000", "must be at most 100000"),
        ("hardware.H20.tflops=nan", "`hardware.H20.tflops` must be"),
        ("hardware.H20.memory_gb=", "`hardware.H20.memory_gb` is missing"),
        ("hardware=", "There is no hardware"),
        ("tasks=[]", "`tasks` is missing"),
        ("tasks.maths.name=software", "2 tasks are named 'software'"),
        ("tasks.maths.reply_tokens={mean=5}", "a list of them, or {mean = 10, sd = 5}"),
        ("tasks.maths.reply_tokens=[1,-1]", "must be a number from 0"),
        ("tasks.maths.turns=5000", "at most 2000"),
        ("max_lag=true", "`max_lag.0` must be a whole number"),
        ("model=", "`model` is missing"),
        ("model=no/such-model", "neither a folder nor one that has been downloaded"),
        ("model=./nowhere", "Cannot read"),
        ("model.active_parameters=1e10", "is above `model.parameters`"),
        ("model.parameters=1e12", "no node's GPUs hold a sampler's weights"),
        ("model.parameters=7e10", "The learner alone would need"),
        ("groups_per_step=1000000", "too large to simulate"),
        ("group_size=100000000", "too large to simulate"),
        ("tasks.maths.setup_seconds=1e7", "Check the units"),
    ],
)
def test_bad_input_is_refused_with_its_cause(plan, change, message):
    assert message in plan(EXAMPLE, *SMALL, change, code=2)


def test_it_needs_a_file_or_a_run(plan, tmp_path):
    assert "Give a TOML file" in plan(code=2)
    assert "Cannot read the config file" in plan(tmp_path / "absent.toml", code=2)
    assert "is not a Rollwright run" in plan("--from", tmp_path, code=2)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "qwen3_moe", "mixtral"])
def test_a_models_size_is_read_from_its_config(kind, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, num_hidden_layers=2)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).num_parameters()
    assert model_size(str(tmp_path))["parameters"] == pytest.approx(weights, rel=1e-3)


def test_a_real_run_gives_its_shapes_and_speeds(plan, tiny, tmp_path):
    async def agent(policy, example):
        reply = await policy.chat(example["messages"], choices=["yes", "nah"])
        await asyncio.sleep(0.2)
        await policy.chat([*example["messages"], reply.message, {"role": "user", "content": "and?"}], max_tokens=1)
        return policy.info.index

    task = rw.Task("task", agent, data=[{"messages": [{"role": "user", "content": text}]} for text in ("ab", "ac")])
    run = rw.train(model=tiny("llama"), tasks=[task], out=tmp_path, steps=2, groups_per_step=2, group_size=4)
    question = read_question(None, [], tmp_path)
    (shape,), (first, second) = question.file.tasks, run.episodes()[0].turns
    assert (shape.turns.mean, shape.flat_groups, shape.keeps_history) == (2, 0, True)
    assert (shape.prompt_tokens.mean, shape.reply_tokens.mean) == (len(first.prompt_ids), (4 + 1) / 2)
    assert shape.observation_tokens.mean == len(second.prompt_ids) - len(first.prompt_ids) - 4
    assert 0 < shape.preamble_tokens < len(first.prompt_ids)
    assert shape.overlap > 0.5
    assert min(shape.environment_seconds.values) >= 0.2
    assert question.measured.learner.token_seconds > 0
    assert question.measured.pools["device"].costs.seconds(1, 0, prefill=1) > 0

    slow = plan("--from", tmp_path, "tasks.task.environment_seconds=3000", "--json")["plans"]
    assert [each["step_seconds"] for each in slow] == pytest.approx([1000, 1500, 3000], rel=0.05)
    gpus = "hardware.gpu={count = 4, tflops = 100, bandwidth_gb = 1000, memory_gb = 24}"
    assert "[pools.learner]" in plan("--from", tmp_path, gpus)
    assert "its own model only" in plan("--from", tmp_path, "model.parameters=1e9", code=2)
