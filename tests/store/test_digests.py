"""Each version of a project is digested in a fresh namespace, or a fresh process."""

import datetime
import importlib
import os
import subprocess
import sys
import tempfile
import time

import httpx
import httpx2
import pytest

from rollwright.config.importing import import_file
from rollwright.store.digests import code_digest, value_digest

PROJECT = {
    "script.py": """
import dataclasses, enum, functools, json, logging, re, threading
from pathlib import Path
from random import choice
import numpy, pydantic, rollwright.rewards
import helpers

LR, BONUS, WORDS = 0.1, 0.5, {"one", "two", "three", "four"}
ANSWERS, LOCK, LOG = Path(__file__).parent / "answers.txt", threading.Lock(), logging.getLogger("mine")
PATTERN, TABLE, RANDOM = re.compile("a+"), numpy.array([1, 2]), numpy.random.default_rng()
SIZES, MATCH = {word: len(word) for word in WORDS}, rollwright.rewards.regex("yes")

class Mode(enum.Enum):
    STRICT = "strict"

class Verdict(pydantic.BaseModel):
    score: float

@dataclasses.dataclass
class Judge:
    strictness: int

    @property
    def floor(self):
        return -1

    def __call__(self, text):
        return max(self.floor, len(text) - self.strictness)

@functools.cache
def penalty(text):
    return 0.25

def scaled(scale):
    judge = Judge(3)
    def reward(episode, offset=0, weight=1):
        from lazy import rules
        used = (ANSWERS, LOCK, LOG, PATTERN, TABLE, RANDOM, SIZES, MATCH, WORDS, Mode.STRICT, Verdict, choice, reward)
        return scale * judge(episode.answer) + BONUS - penalty("") + helpers.LIMIT + rules.score() + episode.LR
    return reward

def unrelated():
    return "unused"

reward = functools.partial(scaled(2), weight=4)
if __name__ == "__main__":
    from rollwright.store.digests import code_digest
    print(code_digest(reward))
""",
    "helpers.py": """
import json, pathlib
LIMIT = json.loads(pathlib.Path(__file__).with_name("limit.json").read_text())
def other():
    return 7
""",
    "limit.json": "10",
    "lazy/__init__.py": "",
    "lazy/rules.py": "from .deep import VALUE\ndef score():\n    return VALUE + 1\n",
    "lazy/deep.py": "VALUE = 40\n",
}


def write(folder, old="", new=""):
    assert not old or sum(text.count(old) for text in PROJECT.values()) == 1
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace(old, new) if old else text)
    return folder / "script.py"


def digest(folder, *edit):
    script = write(folder, *edit)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        module = type(sys)("users_script")
        module.__file__ = str(script)
        patch.setitem(sys.modules, module.__name__, module)
        try:
            exec(compile(script.read_text(), script, "exec"), vars(module))
            return code_digest(module.reward)
        finally:
            del sys.modules["helpers"]
            assert "lazy" not in sys.modules


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return digest(tmp_path_factory.mktemp("original"))


@pytest.mark.parametrize(
    "edit",
    [
        ("+ BONUS -", "- BONUS -"),
        ("0.1, 0.5", "0.1, 0.6"),
        ('"four"', '"five"'),
        ("scaled(2)", "scaled(3)"),
        ("weight=4", "weight=5"),
        ("offset=0", "offset=1"),
        ("Judge(3)", "Judge(4)"),
        ("return -1", "return -2"),
        ("max(self.floor", "min(self.floor"),
        ("return 0.25", "return 0.5"),
        ('"a+"', '"b+"'),
        ("[1, 2]", "[2, 1]"),
        ('"yes"', '"no"'),
        ('"strict"', '"lax"'),
        ("answers.txt", "others.txt"),
        ("return 7", "return 8"),
        ("10", "11"),
        ("VALUE + 1", "VALUE + 2"),
        ("VALUE = 40", "VALUE = 41"),
    ],
    ids=lambda edit: edit[1],
)
def test_an_edit_of_anything_that_the_reward_uses_is_noticed(tmp_path, original, edit):
    assert digest(tmp_path, *edit) != original


@pytest.mark.parametrize(
    "edit",
    [
        (),
        ("= 0.1, 0.5", "= 0.2, 0.5"),
        ('"unused"', '"still unused"'),
        ("import helpers\n", "import helpers\n\n# A comment moves every line.\n"),
        ("VALUE = 40", "VALUE = 40  # a comment"),
    ],
    ids=["moved", "a setting", "another function", "lines", "a comment"],
)
def test_other_edits_and_another_folder_change_nothing(tmp_path, original, edit):
    assert digest(tmp_path / "some/where", *edit) == original


def test_a_script_has_one_digest_in_every_process(tmp_path):
    def printed(folder, seed):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, write(tmp_path / folder)], env=environment, text=True)

    assert len(first := printed("here", "1")) == 17 and printed("moved/there", "2") == first


def test_deep_and_shared_values_are_quick_to_digest():
    deep, doubled = [], [0]
    for _ in range(5000):
        deep = [deep]
    for _ in range(80):
        doubled = [doubled, doubled]
    assert code_digest([deep, doubled, 1]) != code_digest([deep, doubled, 2])


def run_cell(source):
    namespace = {"__name__": "__main__"}
    exec("import collections, datetime, itertools, pathlib, tempfile, time, uuid\n" + source, namespace)
    return namespace["reward"]


@pytest.mark.parametrize(
    "value",
    [
        "time.time()",
        "time.time() + 3600",
        "time.time_ns()",
        "time.monotonic()",
        "{'began': time.perf_counter()}",
        "datetime.datetime.now()",
        "datetime.datetime.now().isoformat()",
        "f'samples-{datetime.datetime.now():%Y%m%d-%H%M%S.%f}.jsonl'",
        "tempfile.mkdtemp()",
        "pathlib.Path(tempfile.mkdtemp(prefix='mine-')) / 'cache.db'",
        "tempfile.TemporaryDirectory()",
        "uuid.uuid4()",
        "uuid.uuid4().hex",
    ],
)
def test_what_a_script_makes_anew_at_each_start_is_no_edit(value, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    source = f"VALUE, BONUS = {value}, 1\ndef reward(episode):\n    return VALUE and BONUS"
    first = code_digest(run_cell(source))
    assert code_digest(run_cell(source)) == first != code_digest(run_cell(source.replace(", 1\n", ", 2\n")))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (1_700_000_000, 1_700_000_001),
        (round(time.monotonic(), 2), round(time.monotonic() - 0.5, 2)),
        (datetime.datetime(2020, 1, 1), datetime.datetime(2020, 1, 2)),
        ("2024-05-01", "2024-05-02"),
        (f"{tempfile.gettempdir()}/answers1.json", f"{tempfile.gettempdir()}/answers2.json"),
        ([{"answer": time.monotonic()}] * 1000, [{"answer": time.monotonic() - 0.5}] * 1000),
    ],
    ids=["a time", "a number", "a datetime", "a date", "a path", "a table"],
)
def test_an_edit_of_a_value_that_only_resembles_those_is_noticed(before, after):
    assert code_digest(before) != code_digest(after)


def test_in_data_every_time_stamp_counts():
    assert value_digest([time.time(), "a"]) != value_digest([time.time() - 0.5, "a"])
    assert value_digest({"2024-05-01 10:00:00"}) != value_digest({"2024-05-01 10:00:01"})


STATEFUL = """
CALLS, CACHE, STATS, SEEN, IDS, MODEL = 0, {}, collections.Counter(), [], itertools.count(), None
WEIGHTS = {"length": 1}
def known(text):
    return text in CACHE
def remember(text):
    CACHE[text] = len(text)
def make():
    count, log = 0, collections.defaultdict(list)
    def reward(text):
        global CALLS, MODEL
        nonlocal count
        CALLS, MODEL, count = CALLS + 1, MODEL or object(), count + 1
        STATS["calls"] += 1
        SEEN.append(next(IDS))
        log[text].append(count)
        parts = {}
        parts[WEIGHTS["length"]] = WEIGHTS.get("length")
        return known(text) or remember(text)
    return reward
reward = make()
"""


def test_the_counters_and_caches_that_a_reward_writes_to_are_no_edit():
    reward = run_cell(STATEFUL)
    fresh = code_digest(reward)
    reward("a")
    assert code_digest(reward) == fresh != code_digest(run_cell(STATEFUL.replace('"length": 1', '"length": 2')))


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_a_client_is_the_same_after_it_has_logged_in(library):
    def client(url):
        transport = library.MockTransport(lambda request: library.Response(200, headers={"Set-Cookie": "session=1"}))
        return library.Client(base_url=url, transport=transport)

    used = client("http://judge.invalid")
    used.get("/login")
    assert used.cookies["session"] == "1"
    assert code_digest(used) == code_digest(client("http://judge.invalid")) != code_digest(client("http://b.invalid"))


def test_a_notebook_notices_an_edit_of_a_module_that_it_has_already_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited_limits.py").write_text("LIMIT = 1")
    (tmp_path / "edited_rules.py").write_text("from edited_limits import LIMIT\ndef reward(e):\n    return LIMIT")
    reward = importlib.import_module("edited_rules").reward
    first = code_digest(reward)
    (tmp_path / "edited_limits.py").write_text("\nLIMIT = 1  # a comment")
    assert code_digest(reward) == first
    (tmp_path / "edited_limits.py").write_text("LIMIT = 2")
    assert code_digest(reward) != first


def test_a_named_file_is_imported_again_after_an_edit_and_only_then(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file := tmp_path / "edited_file.py").write_text("def reward(episode):\n    return 1")
    first = import_file(str(file), "reward")
    digest = code_digest(first.reward)
    assert import_file(str(file), "reward") is first
    file.write_text("def reward(episode):\n    return 2")
    second = import_file(str(file), "reward")
    assert second.reward(None) == 2 and code_digest(second.reward) != digest
    assert importlib.import_module("edited_file") is second
