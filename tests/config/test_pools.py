import pytest

import rollwright as rw
from rollwright.config.pools import pools_of, with_defaults
from rollwright.config.settings import parse_settings
from rollwright.sampler.messages import MODEL_WORKER, SAMPLER_WORKER
from rollwright.workers.local import LocalLauncher

SAMPLER, LEARNER, AGENT = ({"kind": kind} for kind in ("sampler", "learner", "agent"))
VLLM = SAMPLER | {"backend": "vllm"}


def settings(pools, pin=None, **more):
    tasks = [rw.Task("a", data=[], reward=len, pool=pin), rw.Task("b", data=[], reward=len)]
    return parse_settings({"model": "owner/name", "out": "run", "tasks": tasks, "pools": pools} | more)


@pytest.mark.parametrize(
    ("pools", "more", "message"),
    [
        ({"p": AGENT | {"offload": True}}, {}, "`offload` is for learner pools"),
        ({"p": SAMPLER | {"backend": "serve"}}, {}, "not one for sampler pools"),
        ({"p": SAMPLER | {"url": "http://a"}}, {}, "Set `backend`"),
        ({"p": VLLM | {"url": "a:8000"}}, {}, "Write it in full"),
        ({"p": VLLM | {"url": "unix:relative.sock"}}, {}, "unix:/path"),
        ({"p": {"kind": "reward", "url": "unix:/a.sock"}}, {}, "Write it in full"),
        ({"p": VLLM | {"url": "http://a", "gpus": 1}}, {}, "`gpus` is for what we launch"),
        ({"p": VLLM | {"url": "http://a", "replicas": 2}}, {}, "one server"),
        ({"p": LEARNER | {"gpus": 8}}, {}, "raise `replicas`"),
        ({"p": SAMPLER | {"takes_turns": True}}, {}, "can sleep"),
        ({"p": VLLM | {"takes_turns": True}}, {"runtime": "ray"}, "local runtime only"),
        ({"p": AGENT | {"packages": ["x"]}}, {}, "needs Ray"),
        ({"p": SAMPLER | {"fallback": "q"}, "q": AGENT}, {}, "not another sampler pool"),
        ({"p": LEARNER, "q": LEARNER}, {}, "several learner pools"),
        ({"p": LEARNER}, {"pin": "p"}, "not a sampler, agent or reward pool"),
        ({"p": AGENT, "q": AGENT}, {"pin": ["p", "q"]}, "2 agent pools"),
        ({}, {"weight_store": "ray"}, "needs `runtime`"),
    ],
)
def test_pools_that_cannot_work_are_refused_with_the_cause(pools, more, message):
    with pytest.raises(rw.SettingsError, match=message):
        settings(pools, **more)


@pytest.mark.parametrize(
    ("given", "learning", "kinds"),
    [
        ({}, True, ["learner"]),
        ({"p": SAMPLER}, True, ["learner", "sampler"]),
        ({"p": LEARNER}, True, ["learner", "sampler"]),
        ({"p": SAMPLER, "q": LEARNER}, False, ["sampler"]),
    ],
)
def test_naming_a_sampler_or_a_learner_separates_the_two(given, learning, kinds):
    config = settings(given)
    pools = with_defaults(config.pools, config.tasks, sampling=True, learning=learning)
    assert sorted(pool.kind for pool in pools.values()) == sorted(["agent", "reward", *kinds])


def test_a_sampler_may_be_at_a_unix_socket():
    assert settings({"p": VLLM | {"url": "unix:/run/a.sock"}}).pools["p"].url == "unix:/run/a.sock"


@pytest.mark.parametrize(
    "pools",
    [
        {"p": {"kind": "reward", "url": "rewards.invalid/Zq81xTkey55"}},
        {"p": {"kind": "reward", "url": ["http://a/Zq81xTkey55"]}},
        {"p": VLLM | {"engine_args": "--hf-token Zq81xTkey55"}},
        [VLLM | {"engine_args": {"hf_token": "Zq81xTkey55"}}],
    ],
)
def test_a_malformed_value_that_may_hold_a_key_is_not_repeated(pools):
    with pytest.raises(rw.SettingsError, match=r"Write it in full|must be") as error:
        settings(pools)
    assert "Zq81xTkey55" not in str(error.value)


def test_a_pool_that_a_task_is_pinned_to_is_not_given_to_the_others():
    config = settings({"browsers": AGENT}, pin="browsers")
    pools = with_defaults(config.pools, config.tasks, sampling=True, learning=True)
    assert pools_of(config.tasks, pools, "agent") == {"a": ["browsers"], "b": ["(agent)"]}


def dealt(monkeypatch, pools, gpus, extra=0):
    """The CUDA_VISIBLE_DEVICES of each replica that the plan has."""
    seen = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)

    def launch(*_, overrides, **__):
        seen.append(overrides["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setattr("rollwright.workers.local.WorkerProcess", launch)
    launcher = LocalLauncher(settings(pools).pools)
    counts, notes = launcher.plan()
    for name, count in counts.items():
        launch_one = launcher.launch_for(name, SAMPLER_WORKER)
        for _ in range(count + extra):
            launch_one(print)
        assert not launcher.has_room(name)
    return seen, notes


def test_gpus_are_dealt_to_the_learner_first_and_shared_only_by_those_that_take_turns(monkeypatch):
    pools = {"own": VLLM | {"gpus": 2}, "cpu": SAMPLER | {"gpus": 0}, "train": LEARNER | {"replicas": 2}}
    assert dealt(monkeypatch, pools, "4,5,6,7")[0] == ["6,7", "", "4", "5"]
    pools["turns"] = VLLM | {"gpus": 3, "takes_turns": True}
    assert dealt(monkeypatch, pools, "0,1,2,3,4")[0] == ["3,4", "", "0", "1", "0,1,2"]


def test_a_pool_with_too_few_gpus_is_refused_unless_it_has_a_fallback(monkeypatch):
    pools = {"big": VLLM | {"gpus": 4}, "small": SAMPLER, "train": LEARNER}
    with pytest.raises(rw.SettingsError, match="'big' needs 4 GPUs"):
        dealt(monkeypatch, pools, "0,1")
    pools["big"]["fallback"] = "small"
    devices, notes = dealt(monkeypatch, pools, "0,1")
    assert devices == ["1", "0"] and "'small' stands in" in notes[0]


def test_a_pools_extra_workers_share_its_gpus(monkeypatch):
    assert dealt(monkeypatch, {"envs": AGENT | {"gpus": 1, "replicas": 2}}, "3,4", extra=1)[0] == ["3", "4", "3"]


def test_agents_and_rewards_see_no_gpu_unless_their_pool_asks(monkeypatch):
    pools = {"envs": AGENT, "rules": {"kind": "reward"}, "judge": {"kind": "reward", "gpus": 1}}
    pools |= {"train": LEARNER, "generate": SAMPLER}
    assert dealt(monkeypatch, pools, "0,1,2,3") == (["", "", "2", "0", "1"], [])
    devices, notes = dealt(monkeypatch, pools, "0,1")
    assert devices == ["", "", "1", "0", "1"] and "No GPU is left for the pool 'judge'" in notes[0]
    pools["judge"]["replicas"] = 2
    with pytest.raises(rw.SettingsError, match="'judge' needs 2 GPUs"):
        dealt(monkeypatch, pools, "0,1,2")


@pytest.mark.parametrize(
    ("pool", "visible", "listed", "gpus"),
    [
        (LEARNER, None, "echo 0; echo 1", "1"),
        (LEARNER, None, "echo It has no driver.; exit 9", "0"),
        (LEARNER, "", "echo 0", "0"),
        (LEARNER, "-1,0", "echo 0", "0"),
        (LEARNER, "NoDevFiles", "echo 0", "0"),
        (LEARNER | {"gpus": 0}, "0", "echo 0", "0"),
        (VLLM | {"gpus": 2}, "GPU-8932f937,GPU-b1e0c3a2", "exit 9", "2"),
    ],
)
def test_a_model_worker_is_told_how_many_gpus_it_was_dealt(monkeypatch, tmp_path, pool, visible, listed, gpus):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listed}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    told = {}
    monkeypatch.setattr("rollwright.workers.local.WorkerProcess", lambda *_, overrides, **__: told.update(overrides))
    launcher = LocalLauncher(settings({"p": pool}).pools)
    launcher.plan()
    launcher.launch_for("p", MODEL_WORKER)(print)
    assert told["ROLLWRIGHT_GPUS"] == gpus
