"""What a warm start reads, and what it refuses."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import rollwright as rw
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import parse_settings
from rollwright.data import load_task_data
from rollwright.rollout.task_code import load_code
from rollwright.store.export import EPISODE_WRITERS

ASK, SAY = {"role": "user", "content": "q"}, {"role": "assistant", "content": "4"}
ROWS = [{"messages": [ASK, SAY]}]


def read(rows, **options):
    return load_task_data(rw.Task("sft", "imitate", data=rows, **options)).train


@pytest.mark.parametrize(
    ("row", "columns", "messages", "replies"),
    [
        ({"messages": [ASK, SAY, ASK, SAY, ASK]}, None, [ASK, SAY, ASK, SAY], [1, 3]),
        ({"messages": json.dumps([ASK, SAY]), "completion": None}, None, [ASK, SAY], [1]),
        ({"messages": [ASK, SAY | {"weight": 0}, ASK, SAY]}, None, [ASK, SAY | {"weight": 0}, ASK, SAY], [3]),
        ({"prompt": "q", "completion": "4"}, None, [ASK, SAY], [1]),
        ({"prompt": [ASK, SAY, ASK], "completion": [SAY]}, None, [ASK, SAY, ASK, SAY], [3]),
        ({"prompt": "q", "chosen": [ASK, SAY]}, {"target": "chosen"}, [ASK, SAY], [1]),
        ({"ask": "q", "gold": 4}, {"messages": "ask", "target": "gold"}, [ASK, SAY], [1]),
    ],
)
def test_each_shape_gives_its_conversation(row, columns, messages, replies):
    expected = {"conversations": [{"messages": messages, "tools": None, "replies": replies}]}
    assert list(read([row], columns=columns)) == [expected]
    assert read(lambda seed: row, columns=columns)(0) == expected


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([*ROWS, {"messages": [ASK]}], "index 1 has no assistant turn"),
        ([{"text": "Once upon a time"}], "no assistant turn"),
        ([{"messages": [SAY]}], "begins with a reply"),
        ([ROWS[0] | {"tools": "search"}], "list of OpenAI tool schemas"),
        (rw.load_data([{"messages": [ASK, SAY, ASK, SAY]}]), "original rows"),
        ([{"status": "ok", "reward": 1, "turns": [{}]}], "not an episode"),
        ([{"prompt": "q", "completion": "5", "label": False}], "All 1 rows are left out"),
        ([], "empty"),
    ],
)
def test_data_that_cannot_be_imitated_is_refused(rows, reason):
    with pytest.raises(rw.SettingsError, match=reason):
        read(rows)


@pytest.mark.parametrize(
    ("task", "settings", "reason"),
    [
        ({}, {"loss": "dppo"}, 'loss = "supervised"'),
        ({"agent": None, "reward": "exact"}, {}, "samples its replies"),
        ({}, {"group_size": 2}, "`group_size` is 2"),
        ({}, {"loss": {"name": "supervised"}, "spare_episodes": 1}, "`spare_episodes` is 1"),
        ({"eval_data": ROWS}, {}, "`eval_data`"),
        ({"reward": "exact"}, {}, "rewards have no effect"),
        ({}, {"advantage": "rloo"}, "`advantage` has no use"),
        ({}, {"shaping": "overlong"}, "`shaping` has no use"),
    ],
)
def test_settings_that_make_no_sense_are_refused(tmp_path, task, settings, reason):
    tasks = [{"name": "sft", "agent": "imitate", "data": ROWS} | task]
    with pytest.raises(rw.SettingsError, match=reason):
        rw.train(model="m", out=tmp_path, tasks=tasks, **{"loss": "supervised"} | settings)


def test_the_manuals_examples_load(tmp_path, monkeypatch):
    def train(**settings):
        """Up to the loading of the model. tests/integration has a whole run."""
        parsed = parse_settings(settings)
        (task,) = parsed.tasks
        load_code(task)
        runs.append((load_algorithm(parsed).objective.loss.name, len(load_task_data(task).train)))
        return SimpleNamespace(model_path=tmp_path)

    def played(reward):
        turn = rw.Turn(messages=[ASK], text=str(reward), prompt_ids=[], token_ids=[], logprobs=[], versions=[])
        return rw.Episode(id=str(reward), task="t", example={}, group="g", reward=reward, turns=[turn])

    runs, names = [], {}
    monkeypatch.setattr(rw, "train", train)
    monkeypatch.chdir(tmp_path)
    Path("conversations.jsonl").write_text(json.dumps(ROWS[0]))
    Path("questions.jsonl").write_text('{"question": "q", "answer": "4"}')
    EPISODE_WRITERS[".parquet"](list(map(played, (None, 0.0, 1.0))), tmp_path / "episodes.parquet")
    page = (Path(__file__).parents[2] / "docs" / "warm-start.md").read_text(encoding="utf-8")
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert runs == [("supervised", 1), ("dppo", 1)]
    assert [each["conversations"][0]["messages"][-1]["content"] for each in read(names["best"])] == ["1.0"]
