"""Each version of a project is digested in a fresh namespace, or a fresh process."""

import os
import subprocess
import sys

import pytest

from rollwright._store.digests import value_digest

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
    from rollwright._store.digests import value_digest
    print(value_digest(reward))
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
            return value_digest(module.reward)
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
    assert value_digest([deep, doubled, 1]) != value_digest([deep, doubled, 2])
