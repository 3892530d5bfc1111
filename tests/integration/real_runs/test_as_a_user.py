"""Scripts, config files and mistakes, as users have them."""

import asyncio
import json
import os
import subprocess
import sys
import threading

import pytest

import rollwright as rw

QUESTIONS = [{"question": "what is 1 and 1?", "answer": "it is 2\n#### 2"}]


def run_python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=240)


def train(tiny, out, agent=None, *, model=None, settings=(), **task):
    task = {"data": QUESTIONS, "max_tokens": 4, "reward": lambda episode: len(episode.answer)} | task
    return rw.train(
        model=model or tiny(), tasks=[rw.Task("t", agent, **task)], out=out, **{"steps": 2, **dict(settings)}
    )


def test_a_config_file_trains_from_any_folder(tiny, tmp_path):
    project = tmp_path / "my project"
    project.mkdir()
    (project / "sums.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS * 3)))
    (project / "reward.py").write_text("def right(episode):\n    return episode.example['target'] in episode.answer\n")
    (project / "run.toml").write_text(
        f'model = "{tiny()}"\nout = "out"\nsteps = 50\n'
        '[[tasks]]\nname = "sums"\ndata = "sums.jsonl"\nreward = "reward.py:right"\nmax_tokens = 20\n'
    )
    result = run_python("-m", "rollwright", "train", "my project/run.toml", "steps=2", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "step 2/2" in result.stderr and "\x1b" not in result.stderr and "\r" not in result.stderr
    assert "step 2/2" in (project / "out" / "train.log").read_text()
    episodes = rw.open_run(project / "out").episodes()
    assert {episode.reward for episode in episodes} == {0, 1}
    assert all(episode.reward == ("2" in episode.answer) for episode in episodes)


def test_a_script_needs_no_main_guard_and_its_own_process_loads_no_torch(tiny, tmp_path):
    (tmp_path / "script.py").write_text(
        "from __future__ import annotations\n"
        "import sys, rollwright as rw\n"
        "from typing import Literal\n"
        "print('started')\n"
        "def go(way: Literal['up', 'down']): pass\n"
        "class Question(str): pass\n"
        "async def agent(policy, example):\n"
        "    return len((await policy.chat([{'role': 'user', 'content': example['q']}], tools=[go])).text)\n"
        "task = rw.Task('t', agent, data=[{'q': Question('hi')}], max_tokens=4)\n"
        f"run = rw.train(model={tiny()!r}, tasks=[task], steps=1, out='out')\n"
        "print(len(run.metrics()), 'torch' in sys.modules)\n"
    )
    result = run_python("script.py", cwd=tmp_path)
    assert result.stdout.splitlines() == ["started", "1 False"], result.stderr


def test_it_trains_inside_a_running_event_loop_as_in_a_notebook_and_keeps_the_finished_run(tiny, tmp_path):
    async def cell():
        return train(tiny, tmp_path)

    metrics = asyncio.run(cell()).metrics()
    assert train(tiny, tmp_path).metrics() == metrics
    with pytest.raises(rw.SettingsError, match="`seed` was 0 and is now 1"):
        train(tiny, tmp_path, settings={"seed": 1})
    assert len(metrics) == 2
    assert rw.open_run(tmp_path).metrics() == metrics


def test_a_missing_model_is_named_and_leaves_no_folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(rw.SettingsError, match="Cannot load the model 'nobody/no-such-model'"):
        train(tiny, tmp_path / "out", model="nobody/no-such-model")
    assert not (tmp_path / "out").exists()


def test_a_prompt_longer_than_the_context_is_refused_before_any_work(tiny, tmp_path):
    with pytest.raises(
        rw.SettingsError, match=r"Example 2 in the data of task 't' has a prompt of 3005 .* 2048\. Shorten"
    ):
        train(tiny, tmp_path / "out", data=[*QUESTIONS, {"question": "x" * 3000}])
    assert not (tmp_path / "out").exists()


def test_an_agent_whose_first_prompt_never_fits_stops_the_run_and_can_be_fixed_in_place(tiny, tmp_path):
    async def agent(policy, example):
        await policy.chat(example["messages"])

    with pytest.raises(rw.RunError, match=r"limit is 10.*raise the task's `max_context`"):
        train(tiny, tmp_path, agent, max_context=10)
    assert len(train(tiny, tmp_path, agent).metrics()) == 2


def test_a_reward_that_always_raises_stops_the_run_with_its_traceback(tiny, tmp_path):
    with pytest.raises(rw.RunError, match=r"(?s)test_as_a_user\.py.*KeyError: 'gold'"):
        train(tiny, tmp_path, reward=lambda episode: episode.example["gold"], settings={"steps": 1000})


def test_an_agent_that_always_kills_its_worker_stops_the_run(tiny, tmp_path):
    with pytest.raises(rw.RunError, match=r"(?s)task 't'.*exit code 7"):
        train(tiny, tmp_path, lambda *_: os._exit(7), retries=0, settings={"groups_per_step": 1, "group_size": 2})


def test_code_that_cannot_reach_a_worker_is_refused_with_the_fix(tiny, tmp_path):
    lock = threading.Lock()
    with pytest.raises(rw.SettingsError, match=r"task 't' cannot be sent.*file\.py:name"):
        train(tiny, tmp_path, reward=lambda episode: lock.locked())


def test_a_folder_that_is_not_a_run_is_left_alone(tiny, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(rw.SettingsError, match="not a Rollwright run"):
        train(tiny, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]
