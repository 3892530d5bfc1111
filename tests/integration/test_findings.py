"""Each fault is really had, by a tiny model in `train`, and is reported alike in the log and in the viewer."""

import asyncio
import os
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean, stdev

import pytest

import rollwright as rw
from rollwright.monitor.viewer.run import ViewedRun
from rollwright.orchestrator import watch
from tiny_models import save_talker

LETTERS = list("abcdefgh")


def asked(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


QUESTIONS = [asked(f"say {n}") for n in range(8)]


def yes_or_no(name, **data):
    async def agent(policy, example):
        return (await policy.chat(example["messages"], choices=["yes", "no"])).text == example["target"]

    return rw.Task(name, agent, **data)


def viewed(folder):
    run = ViewedRun(folder, "run")
    run.curves.catch_up()
    return {finding.name: finding for finding in run.diagnosis()["findings"]}


def logged(folder):
    """The first warning under each name."""
    warnings = re.findall(r"Warning: (.*) \[(\S+)\]$", (folder / "train.log").read_text(), re.MULTILINE)
    return {name: text for text, name in reversed(warnings)}


def warnings_of(folder):
    warnings = logged(folder)
    assert set(warnings) == {name for name, finding in viewed(folder).items() if finding.severity == "warning"}
    return warnings


def test_a_reward_that_rises_because_the_model_always_says_yes(tiny, tmp_path):
    data = [asked(f"is {n} it?", target="no" if n % 25 < 6 else "yes") for n in range(100)]
    task = yes_or_no("quiz", data=data)
    settings = {"model": tiny("gentle"), "tasks": task, "out": tmp_path, "lr": 1e-2, "groups_per_step": 8, "max_lag": 0}
    run = rw.train(**settings, steps=16, silence=["flat_groups/quiz", "entropy_collapse"])
    rewards = [row["reward"] for row in run.metrics()]
    assert rewards[0] < 0.65 < fmean(rewards[-8:]) < 0.85
    warnings = warnings_of(tmp_path)
    assert set(warnings) == {"same_answer/quiz"}
    found = re.search(r"(\d+) of (\d+) episodes .* steps (\d+) to (\d+) answered 'yes'", warnings["same_answer/quiz"])
    same, total, first, last = map(int, found.groups())
    answers = Counter(episode.answer for episode in run.episodes() if first <= episode.step <= last)
    assert (same, total) == (answers["yes"], answers.total())

    rw.train(**settings, steps=17, silence=["same_answer"])
    assert "flat_groups/quiz" in viewed(tmp_path) and "same_answer/quiz" not in viewed(tmp_path)
    log = (tmp_path / "train.log").read_text()
    assert log.count("[flat_groups/quiz]") == log.count("[same_answer/quiz]") == 1
    assert len(re.findall(r"step \d+/16 .* left \d", log)) == 15


def test_a_model_that_overfits_to_a_cue_of_its_training_examples(tiny, tmp_path):
    def examples(numbers, cues):
        """The question is whether a number is even. In training, an easier cue happens to tell."""
        return [asked(f"{n} {cues[n % 2] * 6}", target="no" if n % 2 else "yes") for n in numbers]

    task = yes_or_no("even", data=examples(range(16), "pq"), eval_data=examples(range(20, 60), "qp"))
    settings = {"lr": 5e-3, "groups_per_step": 8, "max_lag": 0, "eval_every": 8, "eval_samples": 2}
    run = rw.train(model=tiny("gentle"), tasks=task, out=tmp_path, steps=24, **settings)
    scores = {row["step"]: row["reward"] for row in run.evaluations()}
    assert run.metrics()[-1]["reward"] > 0.9 and scores[24] < 0.1
    warnings = warnings_of(tmp_path)
    assert set(warnings) == {"held_out_fall/even"}
    best = max(scores, key=scores.get)
    assert f"from {scores[best]:.3g} at step {best}, its best" in warnings["held_out_fall/even"]
    assert "training reward rose" in warnings["held_out_fall/even"] and "`keep_best`" in warnings["held_out_fall/even"]
    first = [episode for episode in run.episodes("eval") if episode.step == 0]
    means = [fmean(each.reward for each in first if each.group == group) for group in {each.group for each in first}]
    assert run.evaluations()[0]["reward_stderr/even"] == pytest.approx(stdev(means) / 40**0.5)


def test_a_step_that_does_not_end_says_what_it_has_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "FIRST_WAIT_SECONDS", 0.5)
    monkeypatch.setattr(watch, "LONG_WAIT_SECONDS", 0.5)
    monkeypatch.setenv("SERVICE_KEY", secret := "zq81hw73kd02mx55")
    save_talker(tmp_path / "model")
    out, release = tmp_path / "run", tmp_path / "release"

    async def rambling(policy, example):
        reply = await policy.chat(example["messages"])
        while policy.info.index == 3 and not release.exists():
            await asyncio.sleep(0.05)
        return reply.text == "42"

    async def broken(policy, example):
        await policy.chat(example["messages"], choices=LETTERS)
        if policy.info.index:
            raise KeyError(f"no such user {os.environ['SERVICE_KEY']}")
        return 1

    def look():
        """At the viewer, while the step is still open."""
        deadline, seen = time.monotonic() + 120, {}
        try:
            while time.monotonic() < deadline and not (ended := training_ended):
                time.sleep(0.2)
                seen = viewed(out) if (out / "train.log").exists() else {}
                if "long_wait" in seen and all(count in seen["long_wait"].text for count in ("12 of 16", "16 of 16")):
                    return seen
            raise AssertionError((ended, seen))
        finally:
            release.touch()

    tasks = [
        rw.Task("long", rambling, data=QUESTIONS, max_tokens=12),
        rw.Task("down", broken, data=QUESTIONS, retries=0),
    ]
    training_ended = False
    with ThreadPoolExecutor() as threads:
        looking = threads.submit(look)
        try:
            rw.train(model=tmp_path / "model", tasks=tasks, out=out, steps=1, groups_per_step=8, group_size=4)
        finally:
            training_ended = True
    seen, log = looking.result(), (out / "train.log").read_text()
    assert set(seen) == {"long_wait", "truncated_replies/long", "failing_task/down"}
    line = "Task 'long': 12 of 16 started episodes have finished, after 12 sampled tokens on average; 12 scored 0 each"
    assert line in seen["long_wait"].text and line in log
    assert "all 12 episodes" in seen["truncated_replies/long"].text
    assert "`max_tokens` (now 12)" in warnings_of(out)["truncated_replies/long"]
    assert "12 of the 16 episodes" in seen["failing_task/down"].text
    assert "KeyError: 'no such user" in seen["failing_task/down"].text
    assert log.index("[truncated_replies/long]") < log.index("step 1/1") and "long_wait" not in viewed(out)
    assert secret not in log and all(secret.encode() not in file.read_bytes() for file in out.glob("journal/*.seg"))


def test_attempts_that_time_out_are_blamed_for_the_steps_that_they_hold(tiny, tmp_path):
    async def hanging(policy, example):
        reply = await policy.chat(example["messages"], choices=LETTERS)
        if policy.info.index and policy.info.attempt < 2:
            await asyncio.Event().wait()
        return LETTERS.index(reply.text) / 7

    task = rw.Task("t", hanging, data=QUESTIONS, timeout=0.5, retries=8)
    run = rw.train(model=tiny("gentle"), tasks=task, out=tmp_path, steps=2, groups_per_step=2, group_size=4, max_lag=0)
    assert {episode.status for episode in run.episodes()} == {"ok"}
    assert viewed(tmp_path)["bottleneck"].text.startswith("The bottleneck is failed attempts.")
    warnings = warnings_of(tmp_path)
    assert set(warnings) == {"retries/t"}
    assert f"{sum(row['retries'] for row in run.metrics())} attempts failed" in warnings["retries/t"]
    assert "The agent timed out after 0.5 s" in warnings["retries/t"]


def test_workers_that_keep_dying_are_reported(tiny, tmp_path):
    async def killing(policy, example):
        reply = await policy.chat(example["messages"], choices=LETTERS)
        marker = tmp_path / policy.info.episode_id.partition(".")[0]
        if policy.info.index == 0 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while not marker.exists():
            await asyncio.sleep(0.01)
        return LETTERS.index(reply.text) / 7

    task, out = rw.Task("t", killing, data=QUESTIONS), tmp_path / "run"
    pools = {"agents": {"kind": "agent", "replicas": 1}}
    run = rw.train(model=tiny("gentle"), tasks=task, out=out, steps=3, groups_per_step=1, max_lag=0, pools=pools)
    assert f"{sum(row['restarts'] for row in run.metrics())} episodes started again" in warnings_of(out)["restarts"]
    assert all(row.keys() & {"straggler_seconds/restarts", "straggler_seconds/retries"} for row in run.metrics())
