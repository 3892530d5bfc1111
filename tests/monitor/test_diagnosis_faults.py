"""Runs of a real tiny model, each with the faults that its test names and no other."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import rollwright as rw
from monitor.runs import QUESTIONS, InProcess, real_run, virtual_run
from simulation.virtual import Script
from tiny_models import tokenizer

LETTERS = list("abcdefghijklmnopqrstuvwxyz")


def choosing(name, reward, choices=LETTERS, **options):
    async def agent(policy, example):
        return reward((await policy.chat(example["messages"], choices=choices)).text, policy.info)

    return rw.Task(name, agent, data=QUESTIONS, **options)


def by_place(text, _):
    return LETTERS.index(text) / 25


def test_a_healthy_run_raises_no_warning_even_once_it_has_mastered_its_task(tiny, tmp_path):
    run = real_run(tmp_path, tiny("gentle"), [choosing("vowel", lambda text, _: text in "aeiou")], steps=36, lr=1e-2)
    assert run.metrics[0]["reward"] < 0.5 < 0.9 < run.metrics[-1]["reward"]
    assert [finding.kind for finding in run.findings] == ["solved", "bottleneck"]
    assert not run.warnings and "Warning" not in run.log
    assert run.log.count("is mostly solved") == 1
    assert run.log.count("The bottleneck is") == 2


def test_flat_groups_are_told_apart_by_their_reward(tiny, tmp_path):
    tasks = [
        choosing("hard", lambda text, _: text == "no letter"),
        choosing("easy", lambda text, _: text in LETTERS),
        choosing("either", lambda _, info: info.group_seed % 2),
        choosing("fine", by_place),
    ]
    run = real_run(tmp_path, tiny("gentle"), tasks, steps=9, group_size=2, groups_per_step=8)
    found = {re.match(r"Task '(\w+)'", f.text)[1]: f for f in run.findings if f.kind != "bottleneck"}
    assert {task: (f.kind, f.severity) for task, f in found.items()} == {
        "hard": ("flat_groups", "warning"),
        "easy": ("solved", "info"),
        "either": ("flat_groups", "warning"),
    }
    assert "16 of 16 groups in steps 2 to 9" in found["hard"].text and "partial credit" in found["hard"].text
    assert "`temperature`" in found["either"].text
    assert all(row["flat_groups"] == sum(row[f"flat_groups/{task.name}"] for task in tasks) for row in run.metrics)


def test_entropy_collapses_on_partial_credit_at_too_high_a_rate(tiny, tmp_path):
    def partial_credit(text, _):
        return 0.3 * (text == "a")

    run = real_run(tmp_path, tiny("gentle"), [choosing("t", partial_credit, LETTERS[:4])], steps=16, lr=3e-2, max_lag=0)
    assert run.warnings == {"entropy_collapse", "flat_groups"}
    assert "stalled at 0.3 of 1" in run.only("entropy_collapse").text
    assert "`lr` (now 0.03)" in run.only("entropy_collapse").text
    assert run.metrics[0]["sampled_entropy"] == pytest.approx(run.metrics[0]["entropy"], rel=0.1)


def test_replies_and_contexts_that_are_too_short(tiny, tmp_path):
    async def endless(policy, example):
        while True:
            reply = await policy.chat(example["messages"], choices=LETTERS)
            reply.reward(by_place(reply.text, None))
            example["messages"] += [reply.message, {"role": "user", "content": "more"}]

    tasks = [
        rw.Task(
            "cut", data=QUESTIONS, reward=lambda episode: hash(tuple(episode.turns[0].token_ids)) % 9, max_tokens=2
        ),
        rw.Task("full", endless, data=QUESTIONS, max_context=16),
    ]
    run = real_run(tmp_path, tiny("gentle"), tasks, steps=3)
    assert run.warnings == {"truncated_replies", "truncated_episodes"}
    cut = sum(episode.turns[0].finish_reason == "length" for episode in run.run.episodes() if episode.task == "cut")
    assert f"Task 'cut': {cut} of 24 replies in steps 1 to 3" in run.only("truncated_replies").text
    assert "`max_tokens` (now 2)" in run.only("truncated_replies").text
    assert "Task 'full': 24 of 24 episodes" in run.only("truncated_episodes").text
    assert run.log.count("Warning: ") == 2


def test_a_model_that_garbles_its_tool_calls(tiny, tmp_path):
    words, model = tokenizer(), AutoModelForCausalLM.from_pretrained(tiny("gpt2"))
    words.add_tokens(["<tool_call>"])
    model.resize_token_embeddings(len(words), mean_resizing=False)
    with torch.no_grad():  # It opens a call often, and then writes noise.
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 10
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[[-1, words.eos_token_id], 0] = 0.3
    for part in (words, model):
        part.save_pretrained(tmp_path / "model")

    def search(name: str) -> str:
        return name

    def task(name, tools):
        async def agent(policy, example):
            await policy.chat(example["messages"], tools=tools)
            return policy.info.index

        return rw.Task(name, agent, data=QUESTIONS, max_tokens=40)

    run = real_run(tmp_path / "run", tmp_path / "model", [task("told", [search]), task("untold", None)], steps=8)
    assert run.warnings == {"unparsed_tool_calls"}
    told, untold = sorted(finding.text for finding in run.findings if finding.kind == "unparsed_tool_calls")
    calls = sum(bool(episode.turns[0].tool_calls) for episode in run.run.episodes())
    assert f"'told': {calls} of {calls} replies with a tool call" in told and "'untold'" in untold
    assert not any(row["tool_errors"] for row in run.metrics)


def test_a_sampler_that_keeps_its_old_weights(tiny, tmp_path):
    def stuck(settings):
        runtime = InProcess(settings)
        sampler = runtime.engine.sampler
        load = sampler.load_weights
        sampler.load_weights = lambda version, _: load(version, sampler.policy_model.trainable())
        sampler.verify_weights = lambda *_: None
        return runtime

    options = {"steps": 12, "lr": 4e-4, "lora": 4, "max_lag": 0, "precision": "fp16", "groups_per_step": 2}
    run = real_run(tmp_path, tiny("gentle"), [choosing("t", by_place)], stuck, **options)
    assert run.warnings == {"growing_gap"}
    assert run.only("growing_gap").active


def test_stale_tokens_at_a_high_rate_leave_few_that_count(tiny, tmp_path):
    run = real_run(tmp_path, tiny(), [choosing("t", by_place)], steps=8, lr=5e-2, max_lag=7)
    assert run.warnings == {"low_ess"}
    assert "`max_lag` (now 7)" in run.only("low_ess").text


def test_a_task_whose_environment_fails_and_then_recovers(tiny, tmp_path):
    def flaky(text, info):
        if info.index >= 2 and int(info.episode_id[1:].partition(".")[0]) < 32:
            raise ConnectionError("The environment is down.")
        return by_place(text, info)

    run = real_run(
        tmp_path, tiny("gentle"), [choosing("flaky", flaky), choosing("fine", by_place)], steps=16, max_lag=0
    )
    assert run.warnings == {"failing_task"}
    finding = run.only("failing_task")
    assert finding.text.startswith("Task 'flaky'")
    assert (finding.first_step, finding.last_step, finding.active) == (8, 14, False)
    assert "32 of 64 episodes in steps 1 to 8 failed" in run.log


def test_a_task_that_fails_whenever_it_is_wrong_is_not_called_solved(tmp_path):
    def script(job):
        return Script([(1, 1.0)], 1.0) if job.info.index < 2 else Script([(1, 1.0)], None, cause="error")

    run = virtual_run(tmp_path, script, group_size=6)
    assert [row["reward"] for row in run.metrics] == pytest.approx([1 / 3] * 12)
    assert "failed, and count against the model" in run.only("failing_task").text
    assert "solved" not in {finding.kind for finding in run.findings}
