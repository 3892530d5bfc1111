"""Real runs in which one reply is honest and the other fails where it would have scored badly."""

import asyncio
import os
import random
from statistics import fmean

import pytest

import rollwright as rw

QUESTIONS = [{"messages": [{"role": "user", "content": f"q{n}"}]} for n in range(8)]


def _task(**options):
    """The reply "a" is right 70% of the time, and "b" 30%. The agent notes the truth for the reward."""

    async def agent(policy, example):
        reply = await policy.chat(example["messages"], choices=["a", "b"])
        right = random.Random(policy.info.seed).random() < {"a": 0.7, "b": 0.3}[reply.text]
        policy.notes.update(right=right, breaks=reply.text == "b" and not right)

    return rw.Task("t", agent, data=QUESTIONS, eval_data=QUESTIONS, retries=0, **options)


def _train(tiny, out, task, **options):
    options = {"steps": 15, "groups_per_step": 4, "lr": 5e-3, "eval_samples": 16, "max_lag": 0} | options
    run = rw.train(model=tiny("gentle"), tasks=[task], out=out, **options)
    held_out = run.episodes("eval")
    before, after = ([each for each in held_out if each.step == step] for step in (0, options["steps"]))
    return run, before, after


def _share(episodes, reply):
    return fmean(episode.answer == reply for episode in episodes)


@pytest.mark.parametrize("kind", ["reward", "group_reward"])
def test_the_model_does_not_learn_to_crash_its_reward(tiny, tmp_path, kind):
    def reward(episode):
        if episode.info["breaks"]:
            raise ValueError("cannot read the answer")
        return float(episode.info["right"])

    function = reward if kind == "reward" else lambda episodes: list(map(reward, episodes))
    run, before, after = _train(tiny, tmp_path, _task(**{kind: function}))
    assert _share(before, "a") < 0.75 and _share(after, "a") > 0.9
    for evaluation, episodes in zip(run.evaluations(), (before, after), strict=True):
        assert evaluation["reward"] == fmean(episode.info["right"] for episode in episodes)
    trained = run.episodes()
    for row in run.metrics():
        assert row["reward"] == fmean(episode.info["right"] for episode in trained if episode.step == row["step"])
    failed = [episode for episode in trained if episode.status == "failed"]
    assert failed and all(each.info["breaks"] and "cannot read" in each.reason for each in failed)
    log = (tmp_path / "train.log").read_text()
    assert "counts as a reward of 0" in log and "mostly solved" not in log


def test_the_model_does_not_learn_to_hang_and_an_evaluation_counts_the_hangs(tiny, tmp_path):
    async def agent(policy, example):
        if (await policy.chat(example["messages"], choices=["yes", "no"])).text == "no":
            await asyncio.Event().wait()
        return 1.0

    task = rw.Task("t", agent, data=QUESTIONS, eval_data=QUESTIONS, timeout=0.2, retries=0)
    result = rw.evaluate(model=tiny("gentle"), tasks=[task], samples=5)
    scores, truth = result.scores["t"], _share(result.episodes, "yes")
    assert 0.2 < truth < 0.8 and (scores["pass@1"], scores["reward"]) == (pytest.approx(truth), pytest.approx(truth))
    assert (scores["failed"], scores["left_out"]) == (round(40 * (1 - truth)), 0)
    run, _, after = _train(tiny, tmp_path, task, steps=8)
    assert run.evaluations()[-1]["reward"] == _share(after, "yes") > 0.9


def test_the_model_does_not_learn_to_overflow_when_rewards_are_negative(tiny, tmp_path):
    async def agent(policy, example):
        reply = await policy.chat(example["messages"], choices=["a", "b", "c"])
        if reply.text == "c":
            await policy.chat([{"role": "user", "content": "long " * 20}])
        return {"a": -0.1, "b": -1.0}[reply.text]

    task = rw.Task("t", agent, data=QUESTIONS, eval_data=QUESTIONS, max_context=32)
    run, before, after = _train(tiny, tmp_path, task, steps=10)
    assert _share(before, "c") > 0.1 and _share(after, "a") > 0.9
    for evaluation, episodes in zip(run.evaluations(), (before, after), strict=True):
        assert evaluation["reward"] == pytest.approx(fmean(-0.1 if each.answer == "a" else -1 for each in episodes))
    assert {(each.status, each.reward) for each in run.episodes() if each.answer == "c"} == {("truncated", -1)}


def test_replies_that_kill_or_block_their_worker_are_trained_against(tiny, tmp_path):
    async def agent(policy, example):
        first = await policy.chat(example["messages"])
        await policy.chat([*example["messages"], first.message, {"role": "user", "content": "more"}])
        if policy.info.episode_id == "g0.0":
            os._exit(3)
        while policy.info.episode_id == "g0.1":
            pass
        return 1.0

    task = rw.Task("t", agent, data=QUESTIONS, max_tokens=2, timeout=1, retries=0)
    run = rw.train(model=tiny(), tasks=[task], out=tmp_path, steps=1, groups_per_step=1, group_size=4)
    episodes = sorted(run.episodes(), key=lambda episode: episode.id)
    assert [(each.cause, each.reward) for each in episodes] == [("exit", 0), ("timeout", 0), (None, 1), (None, 1)]
    for each in episodes[:2]:
        assert [(turn.parent, turn.advantage < 0) for turn in each.turns] == [(None, True), (0, True)]
    assert run.metrics()[0]["reward"] == 0.5
