"""Whole runs, with real worker processes, on tiny models. Agents are closures, which travel by value."""

import asyncio
import os
import sys
import time
from collections import Counter
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollwright as rw
from flat_reference import flat_gradients, flat_logprobs, plain_model, relative_error
from tiny_models import save_talker

QUESTIONS = [{"messages": [{"role": "user", "content": f"say {n}"}], "n": n} for n in range(5)]


def vowel_task(**options):
    async def two_turns(policy, example):
        first = await policy.chat(example["messages"])
        second = await policy.chat([*example["messages"], first.message, {"role": "user", "content": "more"}])
        return sum(letter in "aeiou" for letter in first.text + second.text) / 6

    return rw.Task("vowels", two_turns, data=QUESTIONS, max_tokens=3, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gentle", {"max_lag": 0}),
        ("gentle", {"max_lag": 2}),
        ("qwen3", {"lora": 4, "precision": "fp16", "activation_checkpointing": True}),
    ],
)
def test_reward_rises(tiny, tmp_path, name, options):
    task = vowel_task(eval_data=QUESTIONS)
    run = rw.train(
        model=tiny(name), tasks=[task], out=tmp_path, steps=30, groups_per_step=4, lr=5e-3, eval_samples=8, **options
    )
    before, after = run.evaluations()
    assert after["reward"] > before["reward"] + 0.4
    metrics = run.metrics()
    assert [row["step"] for row in metrics] == list(range(1, 31))
    lags = [e.step - 1 - version for e in run.episodes() for turn in e.turns for version in turn.versions]
    assert max(lags) == max(row["lag_max"] for row in metrics) == options.get("max_lag", 1)
    assert max(row["logprob_gap"] for row in metrics) < (2e-2 if "precision" in options else 1e-4)
    assert Counter(episode.step for episode in run.episodes()) == dict.fromkeys(range(1, 31), 32)

    # The saved model is the one that was evaluated last.
    model = AutoModelForCausalLM.from_pretrained(run.model_path)
    turn = run.episodes("eval")[-1].turns[1]
    assert set(turn.versions) == {30}
    expected = flat_logprobs(model, turn.prompt_ids, turn.token_ids).tolist()
    assert turn.logprobs == pytest.approx(expected, abs=5e-2 if "precision" in options else 1e-4)
    assert AutoTokenizer.from_pretrained(run.model_path).chat_template


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_whole_run_equals_flat_training_on_its_episodes(tiny, tmp_path, name):
    options = {"epochs": 1, "groups_per_step": 2, "temperature": 0.8, "precision": "fp32", "checkpoint_every": 2}
    options["keep_checkpoints"] = kept = 2 if name == "llama" else 1
    run = rw.train(model=tiny(name), tasks=[vowel_task()], out=tmp_path, lr=1e-3, warmup_steps=2, **options)
    assert "exact but slow" not in (tmp_path / "train.log").read_text()
    assert sorted(episode.example["n"] for episode in run.episodes()) == sorted(list(range(5)) * 8)
    model = plain_model(tiny(name))
    start = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    for row, lr in zip(run.metrics(), [5e-4, 1e-3, 1e-3], strict=True):
        episodes = [episode for episode in run.episodes() if episode.step == row["step"]]
        groups = [[e for e in episodes if e.group == group] for group in {episode.group for episode in episodes}]
        assert all(episode.turns[1].parent == 0 for episode in episodes)
        assert row["tokens"] == sum(len(e.turns[1].prompt_ids + e.turns[1].token_ids) for e in episodes)
        assert row["reward"] == pytest.approx(fmean(episode.reward for episode in episodes))
        assert row["loss"] == pytest.approx(flat_gradients(model, groups)[0], rel=1e-3, abs=1e-5)
        assert row["grad_norm"] == pytest.approx(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1)), rel=1e-4)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
    ours, flat = (
        {n: w.detach() - start[n] for n, w in m.named_parameters()} for m in (plain_model(run.model_path), model)
    )
    assert relative_error(ours, flat) < 1e-2
    checkpoints = sorted((tmp_path / "checkpoints").glob("step-*"))
    assert [path.name for path in checkpoints] == ["step-000002", "step-000003"][-kept:]
    assert plain_model(checkpoints[0])


def test_episodes_and_rewards_run_on_their_own_timelines_in_workers_without_torch(tiny, tmp_path):
    scored = tmp_path / "scored"

    async def waits_for_a_neighbours_reward(policy, example):
        await policy.chat(example["messages"])
        while policy.info.index == 0 and not scored.exists():
            await asyncio.sleep(0.01)
        policy.notes.update(pid=os.getpid(), torch="torch" in sys.modules)

    def blocking_agent(policy, example):
        time.sleep(0.01)
        reply = policy.chat(example["messages"], choices=["yes", "no"])
        policy.notes.update(pid=os.getpid(), torch="torch" in sys.modules)
        return reply.text == "yes"

    def touch(episode):
        scored.touch()
        return {
            "length": len(episode.answer),
            "elsewhere": os.getpid() != episode.info["pid"],
            "torch": "torch" in sys.modules,
        }

    def rank(episodes):
        return list(range(len(episodes)))

    tasks = [
        rw.Task(
            "waits", waits_for_a_neighbours_reward, data=QUESTIONS, reward=touch, max_tokens=4, timeout=60, pool="a"
        ),
        rw.Task(
            "blocks", blocking_agent, data=QUESTIONS, group_reward=rank, reward_weights={"rank": 2}, weight=3, pool="b"
        ),
    ]
    pools = {"a": {"kind": "agent"}, "b": {"kind": "agent", "replicas": 2}}
    run = rw.train(
        model=tiny(), tasks=tasks, out=tmp_path / "run", steps=2, groups_per_step=4, group_size=3, pools=pools
    )
    episodes = rw.open_run(run.path).episodes()
    assert Counter((e.task, e.status) for e in episodes) == {("waits", "ok"): 6, ("blocks", "ok"): 18}
    assert len({episode.info["pid"] for episode in episodes} - {os.getpid()}) == 3
    for episode in episodes:
        assert not episode.info["torch"]
        assert episode.turns[0].advantage is not None
        if episode.task == "waits":
            assert episode.rewards == {"length": len(episode.answer), "elsewhere": 1, "torch": 0}
        else:
            assert episode.reward == (episode.answer == "yes") + 2 * int(episode.id[-1])


def test_a_long_reply_spans_a_weight_update(tmp_path):
    async def agent(policy, example):
        if policy.info.episode_id.startswith("g0."):
            await policy.chat(example["messages"], max_tokens=2000)
        else:
            await policy.chat(example["messages"], choices=["a", "b"])
        return policy.info.index

    # Without an end token in its way, the long reply takes 2,000 passes against the other group's one.
    save_talker(tmp_path / "talker")
    task = rw.Task("t", agent, data=QUESTIONS)
    run = rw.train(
        model=tmp_path / "talker", tasks=[task], out=tmp_path / "run", steps=2, groups_per_step=1, group_size=2
    )
    for episode in run.episodes():
        versions = episode.turns[0].versions
        assert versions == sorted(versions)
        assert (episode.step, set(versions)) == ((2, {0, 1}) if episode.group == "g0" else (1, {0}))
