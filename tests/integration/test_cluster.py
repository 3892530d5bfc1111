"""Whole runs on a real Ray cluster of three labelled nodes."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import rollwright as rw
from integration.runs import QUESTIONS, assert_invariants, sampled_on, vowel_task

OPTIONS = {"runtime": "ray", "groups_per_step": 4, "lr": 5e-3, "eval_samples": 4}


def test_a_run_learns_with_two_sampler_pools_two_ranks_and_a_serve_reward(ray_cluster, tiny, tmp_path):
    pools = {
        "prefill": {"kind": "sampler", "labels": {"name": "a"}},
        "decode": {"kind": "sampler", "labels": {"name": "b"}},
        "absent": {"kind": "sampler", "labels": {"name": "nobody"}, "fallback": "decode"},
        "train": {"kind": "learner", "replicas": 2, "labels": {"role": "worker"}},
        "envs": {"kind": "agent", "labels": {"role": "head"}},
        "judge": {"kind": "reward", "backend": "serve", "labels": {"role": "head"}},
    }
    tasks = [vowel_task("turns", eval_data=QUESTIONS, pool="prefill"), vowel_task("replies", pool="absent")]
    run = rw.train(model=tiny("gentle"), tasks=tasks, out=tmp_path, epochs=6, pools=pools, **OPTIONS)
    assert_invariants(run)
    before, after = run.evaluations()
    assert after["reward"] > before["reward"] + 0.3
    assert set(sampled_on(run)) == {("turns", "prefill"), ("replies", "decode")}
    tokens = sum(len(turn.token_ids) for e in run.episodes() if e.task == "replies" for turn in e.turns)
    assert sampled_on(run)["replies", "decode"] == tokens
    assert "'absent' has no place on the cluster, so 'decode' stands in" in (tmp_path / "train.log").read_text()


def test_a_pool_that_no_node_can_host_is_refused_at_once(ray_cluster, tiny, tmp_path):
    pools = {"big": {"kind": "sampler", "labels": {"gpu": "h20"}}}
    with pytest.raises(rw.SettingsError, match=r"'big' has no place.*gpu.*h20"):
        rw.train(model=tiny(), tasks=vowel_task("t"), out=tmp_path / "run", pools=pools, **OPTIONS)
    assert not (tmp_path / "run").exists()


def test_a_run_outlives_a_sampler_node_an_environment_node_and_a_rank_and_gains_a_sampler(ray_cluster, tiny, tmp_path):
    ray_cluster.add_node("envs", labels={"name": "envs"})
    pools = {
        "first": {"kind": "sampler", "labels": {"name": "a"}, "fallback": "second"},
        "second": {"kind": "sampler", "labels": {"name": "b"}},
        "late": {"kind": "sampler", "labels": {"name": "late"}, "fallback": "second"},
        "train": {"kind": "learner", "replicas": 2, "labels": {"role": "head"}},
        "envs": {"kind": "agent", "labels": {"name": "envs"}, "fallback": "spare"},
        "spare": {"kind": "agent", "labels": {"role": "head"}},
        "rewards": {"kind": "reward", "labels": {"role": "head"}},
    }
    out, gate, ended = tmp_path / "run", tmp_path / "gate", threading.Event()
    gate.write_text("5")

    def gated(task):
        """Holds episodes of later steps open, half played, so that each fault strikes in mid-run on any machine."""
        inner = task.agent

        async def agent(policy, example):
            await inner(policy, example)
            group = policy.info.episode_id.partition(".")[0]
            while group.startswith("g") and int(group[1:]) // 4 >= int(gate.read_text() or 0):
                await asyncio.sleep(0.05)
            await policy.chat(example["messages"], max_tokens=1)

        return rw.Task(**vars(task) | {"agent": agent})

    def wait_until(condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline and not ended.is_set()
            time.sleep(0.1)

    def metrics():
        return rw.open_run(out).metrics() if (out / "run.json").exists() else []

    def kill_a_rank():
        ranks = [each for each in ray_cluster.processes("head") if "main('learner'" in " ".join(_command(each))]
        max(ranks, key=lambda process: process.memory_info().rss).kill()

    def add_a_sampler():
        ray_cluster.add_node("late", labels={"name": "late"})
        wait_until(lambda: "joined" in (out / "train.log").read_text())

    def disturb():
        try:
            faults = [lambda: ray_cluster.kill_node("a"), lambda: ray_cluster.kill_node("envs"), kill_a_rank]
            for step, fault in zip((5, 9, 13, 17), [*faults, add_a_sampler], strict=True):
                wait_until(lambda step=step: len(metrics()) == step)
                fault()
                gate.write_text(str(step + 4))
        finally:
            gate.write_text("1000")

    tasks = [
        gated(vowel_task("one", eval_data=QUESTIONS, pool=["first", "envs"])),
        gated(vowel_task("two", pool=["late", "envs"])),
    ]
    with ThreadPoolExecutor(1) as thread:
        disturbing = thread.submit(disturb)
        try:
            run = rw.train(
                model=tiny("gentle"), tasks=tasks, out=out, epochs=6, checkpoint_every=5, pools=pools, **OPTIONS
            )
        finally:
            ended.set()
        disturbing.result()

    assert_invariants(run)
    assert run.evaluations()[-1]["reward"] > run.evaluations()[0]["reward"] + 0.3
    assert set(sampled_on(run)) == {("one", "first"), ("one", "second"), ("two", "second"), ("two", "late")}
    assert sum(row["restarts"] for row in run.metrics()) > 0
    log = (out / "train.log").read_text()
    for cause in ("A sampler of the pool 'first' was lost", "An agent worker was lost", "The learner worker died"):
        assert cause in log


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
