import json
import sys

import pytest

from rollwright._config.data import load_task_data
from rollwright._config.task import Task
from rollwright._records.errors import RunError, SettingsError

USER = {"role": "user", "content": "2 + 2?"}
ROWS = [{"question": "one\u2028line", "answer": "025"}, {"question": "two", "answer": "x"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def load(data, agent=None):
    return load_task_data(Task("t", agent, data=data, reward=len)).train


@pytest.mark.parametrize(
    ("row", "target"),
    [
        ({"question": "2 + 2?", "answer": "2 + 2 = <<2+2=4>>4\n#### 4"}, "4"),
        ({"problem": "2 + 2?", "answer": 0}, 0),
        ({"prompt": "2 + 2?", "answer": "5", "target": "4"}, "4"),
        ({"prompt": [USER], "messages": None}, None),
        ({"messages": [USER, {"role": "assistant", "content": "4"}]}, "4"),
        ({"prompt": [USER, {"role": "assistant", "content": [{"type": "text", "text": "4"}]}]}, "4"),
    ],
)
def test_examples_keep_their_columns_and_gain_messages_and_a_target(row, target):
    before = json.dumps(row)
    assert load([row]) == [row | {"messages": [USER]} | ({} if target is None else {"target": target})]
    assert json.dumps(row) == before


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.jsonl", "\n".join(LINES)),
        ("windows.JSONL", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n \r\n"),
        ("list.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("lines.json", "\n".join(LINES)),
    ],
)
def test_files_as_people_save_them_give_the_same_examples(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert load(tmp_path / name) == load(str(tmp_path / name)) == load(iter(ROWS))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "a.jsonl, line 3 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n[1]', r"a.jsonl, line 2 is \[1\], not a dict"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "\xe9"}', "a.jsonl, line 2 is not UTF-8"),
        ("a.jsonl", b'{"text": "a", "label": 1}', "line 1 has no prompt. Its columns are: text, label"),
        ("a.jsonl", b"\n", "is empty"),
        ("a.jsonl", None, "a.jsonl, which does not exist"),
        ("a.json", b"[\n{},\n]", "a.json, line 3 is not valid JSON"),
        ("a.json", b'{"data": []}', "does not hold a list"),
        ("a.csv", b"prompt\na", "Only .jsonl and .json"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "is empty"),
        (["a prompt"], "not a dict"),
        ([{"messages": [{"role": "assistant", "content": "4"}]}], "has no prompt"),
        (lambda: ROWS, r"called with \(seed\)"),
        (lambda seed: ROWS, "not a dict"),
        (lambda seed: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_bad_data_is_refused_at_once(data, message):
    with pytest.raises(SettingsError, match=message):
        load(data)


def test_an_agent_needs_no_messages():
    assert load([{"city": "Oslo"}], agent=lambda policy, example: 0) == [{"city": "Oslo"}]


def test_a_function_of_a_seed_gives_completed_examples(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "a-task.py").write_text("def make(seed): return {'prompt': '2 + 2?', 'answer': 8 // (seed - 1)}")
    data = load_task_data(Task("t", data=ROWS, eval_data=f"{tmp_path}/a-task.py:make", reward=len, weight=2))
    assert (data.held_out(3)["messages"], data.held_out(3)["target"], data.weight) == ([USER], 4, 2)
    with pytest.raises(RunError, match="failed for the seed 1"):
        data.held_out(1)


def test_a_hugging_face_dataset_is_read_like_a_list():
    datasets = pytest.importorskip("datasets")
    assert load(datasets.Dataset.from_list(ROWS)) == load(ROWS)
