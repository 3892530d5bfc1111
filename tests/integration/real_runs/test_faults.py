"""Real runs in which environments and the model's process fail."""

import asyncio
import os
import signal
import time
from collections import Counter

import psutil
import pytest

import rollwright as rw
from flat_reference import flat_logprobs, plain_model
from tiny_models import save_talker

QUESTIONS = [{"messages": [{"role": "user", "content": f"say {n}"}], "n": n} for n in range(4)]


def test_episodes_that_raise_hang_spin_or_die_are_retried_or_failed_and_their_neighbours_unharmed(tiny, tmp_path):
    async def agent(policy, example):
        await policy.chat(example["messages"])
        policy.notes["attempt"] = policy.info.attempt
        match policy.info.episode_id, policy.info.attempt:
            case "g0.0", _:
                await asyncio.Event().wait()
            case "g0.1", 0:
                raise ConnectionError("the sandbox is starting")
            case "g1.0", _:
                while True:
                    pass
            case "g2.0", _:
                os._exit(7)
        return policy.info.index

    task = rw.Task("flaky", agent, data=QUESTIONS, max_tokens=2, timeout=1, retries=1)
    run = rw.train(model=tiny(), tasks=[task], out=tmp_path, groups_per_step=2)
    episodes = {episode.id: episode for episode in run.episodes()}
    failed = {name: episode.reason for name, episode in episodes.items() if episode.status == "failed"}
    assert len(episodes) == 32 and set(failed) == {"g0.0", "g1.0", "g2.0"}
    assert "timed out" in failed["g0.0"] and "Event().wait()" in failed["g0.0"] and "exit code 7" in failed["g2.0"]
    assert all(episodes[name].reward == 0 and episodes[name].turns[0].advantage < 0 for name in failed)
    assert {name for name, e in episodes.items() if name not in failed and e.info["attempt"]} == {"g0.1"}
    # The rewards are the indices 1 to 7, and a 0 for the episode that failed.
    assert [episodes[f"g{number}.4"].turns[0].advantage for number in range(3)] == pytest.approx([0.5 / 6**0.5] * 3)
    assert sum(row["retries"] for row in run.metrics()) == 4
    log = (tmp_path / "train.log").read_text()
    assert "task 'flaky'" in log and "timed out" in log


def test_spares_and_aborts_cancel_the_slow_and_still_train_every_example_once(tiny, tmp_path):
    async def agent(policy, example):
        await policy.chat(example["messages"])
        if policy.info.index == 0 or policy.info.episode_id.startswith("g1."):
            await asyncio.sleep(600)
        return policy.info.index

    task = rw.Task("t", agent, data=QUESTIONS, max_tokens=2)
    options = {"groups_per_step": 1, "group_size": 2, "spare_episodes": 1, "stragglers": "abort"}
    run = rw.train(model=tiny(), tasks=[task], out=tmp_path, **options)
    trained = [episode for episode in run.episodes() if episode.step]
    assert Counter(episode.example["n"] for episode in trained) == dict.fromkeys(range(4), 2)
    cancelled = {episode.id for episode in run.episodes() if episode.status == "cancelled" and episode.reason}
    assert cancelled == {"g0.0", "g1.0", "g1.1", "g1.2", "g1r1.0", "g2.0", "g3.0"}
    assert sum(row["cancelled"] for row in run.metrics()) == 7
    assert sum(row["tokens_wasted"] for row in run.metrics()) > 0


def test_a_reply_goes_on_from_its_tokens_after_the_models_process_is_killed(tmp_path):
    save_talker(tmp_path / "talker")
    model = plain_model(tmp_path / "talker")
    driver, started = os.getpid(), time.time() - 2

    async def agent(policy, example):
        name = policy.info.episode_id
        reply = await policy.chat(example["messages"], max_tokens=2000 if name == "g0.0" else 30 if name < "g2" else 2)
        if name == "g3.0":
            family = psutil.Process(driver).children(recursive=True)
            # Other tests may have left larger processes there, such as the server that ranks fork from.
            own = [process for process in family if process.create_time() >= started]
            max(own, key=lambda process: process.memory_info().rss).send_signal(signal.SIGKILL)
            time.sleep(0.2)
            await policy.chat(example["messages"], max_tokens=2)
        policy.notes["attempt"] = policy.info.attempt
        return policy.info.index + len(reply.text) / 1e4

    options = {"steps": 4, "groups_per_step": 1, "group_size": 2, "max_lag": 2, "lr": 1e-3, "checkpoint_every": 4}
    task = rw.Task("t", agent, data=QUESTIONS)
    run = rw.train(model=tmp_path / "talker", tasks=[task], out=tmp_path / "run", **options)
    assert "The model worker died" in (run.path / "train.log").read_text()
    assert [(episode.status, episode.info["attempt"]) for episode in run.episodes()] == [("ok", 0)] * 8
    turn = next(episode for episode in run.episodes() if episode.id == "g0.0").turns[0]
    # A reply that had started again would have no token of version 0, which the new process never samples from.
    early = turn.versions.count(0)
    assert len(turn.token_ids) == 2000 and 0 < early < 2000 and turn.versions == sorted(turn.versions)
    expected = flat_logprobs(model, turn.prompt_ids, turn.token_ids[:early]).tolist()
    assert turn.logprobs[:early] == pytest.approx(expected, abs=1e-4)
    assert max(row["logprob_gap"] for row in run.metrics()) < 1e-4
