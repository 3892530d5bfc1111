import sys

import pytest

from rollwright.config.task import Task
from rollwright.data import load_task_data
from rollwright.types.errors import RunError, SettingsError

USER = {"role": "user", "content": "2 + 2?"}
ROWS = [{"question": "one\u2028line", "answer": "025"}, {"question": "two", "answer": "x"}]


def load(data, agent=None):
    return load_task_data(Task("t", agent, data=data, reward=len)).train


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "is empty"),
        (["a prompt"], "not a dict"),
        ([{"messages": [{"role": "assistant", "content": "4"}]}], "has no prompt"),
        ([{"messages": [USER, {"role": "gpt", "content": "4"}]}], "has no prompt"),
        ([{"messages": [{"role": "user", "content": None}]}], "has no prompt"),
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
    (tmp_path / "a-task.py").write_text("def make(seed): return {'prompt': '2 + 2?', 'answer': 8 // (seed - 101)}")
    data = load_task_data(Task("t", data=ROWS, eval_data=f"{tmp_path}/a-task.py:make", reward=len, weight=2))
    assert (data.held_out(103)["messages"], data.held_out(103)["target"], data.weight) == ([USER], 4, 2)
    with pytest.raises(RunError, match="failed for the seed 101"):
        data.held_out(101)


def test_a_missing_prompt_is_named_with_the_task_and_the_line(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\none,1\n,2\n")
    with pytest.raises(SettingsError, match=r"Task 't': `data`: .*a.csv, line 3 has no prompt"):
        load(tmp_path / "a.csv")


def test_named_columns_apply_to_lists_and_functions():
    row = {"q": "2 + 2?", "gold": "4"}
    task = Task("t", data=[row], eval_data=lambda seed: row, reward=len, columns={"messages": "q", "target": "gold"})
    data = load_task_data(task)
    assert data.train[0] == data.held_out(1) == row | {"messages": [USER], "target": "4"}


@pytest.mark.parametrize("columns", [{"prompt": "q"}, {"target": 1}, ["q"], "q"])
def test_bad_columns_are_refused(columns):
    with pytest.raises(SettingsError, match="Task 't': `columns` is"):
        Task("t", data=ROWS, reward=len, columns=columns)


def test_duplicates_are_noted():
    assert load_task_data(Task("t", data=ROWS[:1], eval_data=ROWS[1:], reward=len)).notes == ()
    [note] = load_task_data(Task("t", data=ROWS[1:] * 2, reward=len)).notes
    assert note.startswith("Task 't': `data`: Duplicates: 2 examples hold 1 unique")
