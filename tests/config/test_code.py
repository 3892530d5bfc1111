import dataclasses
import functools
import pickle
import sys

import cloudpickle
import pytest

from rollwright.config.task import Task
from rollwright.rollout.task_code import load_code
from rollwright.types.errors import SettingsError


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def write(name, source):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)

    yield write
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def rewards(reward):
    return load_code(Task("t", data=(), reward=reward)).rewards


def exact(episode, scale=1):
    return scale


def test_rewards_are_named_by_key_or_by_function():
    assert list(rewards(lambda episode: 0)) == ["reward"]
    assert list(rewards({"right": exact})) == ["right"]
    listed = [exact, functools.partial(exact, scale=2), lambda episode: 0, lambda episode: 1]
    assert list(rewards(listed)) == ["exact", "exact_2", "reward", "reward_2"]


def test_a_group_reward_never_takes_the_name_of_a_reward():
    code = load_code(Task("t", data=(), reward=lambda episode: 0, group_reward=lambda episodes: []))
    assert [*code.rewards, *code.group_rewards] == ["reward", "reward_2"]
    with pytest.raises(SettingsError, match="both have a part named 'exact'"):
        load_code(Task("t", data=(), reward=exact, group_reward={"exact": exact}))


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_runs_once_even_if_a_sibling_imports_it(write, capsys, order):
    write("scoring.py", "print('ran')\ndef a(episode): ...\ndef b(episode): ...")
    write("other.py", "from scoring import a as c")
    found = rewards(["scoring.py:a", "./scoring.py:b", "other.py:c"][::order])
    assert found["a"] is found["c"]
    assert capsys.readouterr().out == "ran\n"


def test_files_with_the_same_name_do_not_collide(write):
    for folder in "ab":
        write(f"{folder}/json.py", "import json, neighbour\ndef f(episode): return json.dumps(neighbour.NAME)")
        write(f"{folder}/neighbour.py", f"NAME = {folder!r}")
    found = rewards({"a": "a/json.py:f", "b": "b/json.py:f"})
    assert (found["a"](None), found["b"](None)) == ('"a"', '"b"')


def test_a_task_without_its_data_travels_to_a_worker():
    task = Task("t", lambda policy, example: 1.0, data=(row for row in [{}]), max_tokens=7)
    code = load_code(pickle.loads(cloudpickle.dumps(dataclasses.replace(task, data=()))))
    assert (code.agent(None, None), code.max_tokens) == (1.0, 7)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("score", "file.py:name"),
        ("missing.py:score", "missing.py, which does not exist"),
        ("task.py:scroe", "Did you mean `score`"),
        ("task.py:LIMIT", "not a function"),
        ("task.py:score", r"called with \(episode\), but the function takes \(text, gold\)"),
        ("task.py:stream", "generator"),
    ],
)
def test_a_bad_reference_is_explained(write, reference, message):
    write("task.py", "LIMIT = 3\ndef score(text, gold): ...\ndef stream(episode): yield 1")
    with pytest.raises(SettingsError, match=message):
        rewards(reference)


def test_an_agent_must_take_a_policy_and_an_example():
    with pytest.raises(SettingsError, match=r"\(policy, example\)"):
        load_code(Task("t", lambda example: 0, data=()))


@pytest.mark.parametrize("line", ["1 / 0", "def broken(:", "raise SystemExit(3)"])
def test_a_file_that_raises_shows_only_its_own_traceback_and_can_be_fixed(write, line):
    write("task.py", f"\n{line}")
    with pytest.raises(SettingsError, match=r'task\.py", line 2') as caught:
        rewards("task.py:score")
    assert "importlib" not in str(caught.value)
    write("task.py", "def score(episode): return 1")
    assert rewards("task.py:score")["score"](None) == 1


def test_a_script_that_names_itself_is_not_run_again(write):
    imports = "from rollwright.rollout.task_code import Task, load_code\n"
    write("script.py", imports + "def f(episode): ...\nload_code(Task('t', data=(), reward='script.py:f'))")
    with pytest.raises(SettingsError, match="starts a run when it is imported"):
        rewards("script.py:f")
