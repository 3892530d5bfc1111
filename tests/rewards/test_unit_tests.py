import asyncio
import functools
import os
import re
import shutil

import pytest

from rewards.episodes import episode, rewards
from rollwright.rewards import unit_tests
from rollwright.tools import ToolUnavailable

PROMPT = 'import math\n\ndef helper():\n    return 2\n\ndef double(x):\n    """Twice x."""\n'
PROBLEM = {"prompt": PROMPT, "entry_point": "double", "test": "def check(f):\n    assert f(4) == 4 * helper()"}
RIGHT, WRONG = "def double(x):\n    return 2 * x\n", "def double(x):\n    return x\n"


@pytest.fixture
def sandbox():
    if not shutil.which("bwrap") and os.environ.get("CI") != "true":
        pytest.skip("Install bubblewrap to test the code reward.")


def test_a_right_solution_scores_one_as_a_body_a_function_or_a_chat_reply(sandbox):
    replies = [
        "    return math.floor(2 * x)\n",
        RIGHT,
        f"from __future__ import annotations\n{RIGHT}",
        f"```python\n{WRONG}```\nNo:\n```python\n{RIGHT}```\nUse it:\n```python\ndouble(1)\n```\n```text\n2\n```",
        "1. Write:\n   ```py\n   def double(x):\n       return 2 * x\n   ```",
        f"```\n{RIGHT}",
        f"{RIGHT}print('é' * 10**6)\nif __name__ == '__main__':\n    input()",
        f"{RIGHT}text = '''\"\"\"\\n{{0}} %s'''",
    ]
    assert rewards(*(episode(reply, **PROBLEM) for reply in replies), reward="unit_tests") == [1] * len(replies)


def test_solutions_that_are_wrong_raise_exit_early_or_loop_score_zero(sandbox):
    replies = [
        WRONG,
        "",
        "I cannot do that.",
        "\0\ud800",
        "    raise ValueError",
        "    import sys; sys.exit(0)",
        "    import os; os._exit(0)",
        f"{RIGHT}raise SystemExit(0)",
        f"{RIGHT}import os; os._exit(0)",
        f"{WRONG}import atexit, os; atexit.register(os._exit, 0)",
        f"{WRONG}def check(f): pass",
        "    while True: pass",
        f"{RIGHT}#{'x' * 15_000_000}",
        "```" + "x" * 500_000,
    ]
    reward = functools.partial(unit_tests, timeout=2)
    assert rewards(*(episode(reply, **PROBLEM) for reply in replies), reward=reward) == [0] * len(replies)


@pytest.mark.parametrize(
    "tests",
    [
        "assert double(2) == 4",
        ["assert double(0) == 0", "assert double(2) == 4"],
        "from solution import double as d\ndef test_it():\n    assert d(2) == 4",
        "async def test_it():\n    assert double(2) == 4",
        "class TestIt:\n    def test_it(self):\n        assert double(2) == 4",
        "if __name__ == '__main__':\n    assert double(2) == 4",
        "import unittest\nclass A(unittest.TestCase):\n    def test(self): self.assertEqual(double(2), 4)\n"
        "unittest.main()",
    ],
)
def test_a_tests_column_is_really_run_in_every_style(sandbox, tests):
    assert rewards(episode(RIGHT, tests=tests), episode(WRONG, tests=tests), reward="unit_tests") == [1, 0]


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        ({"cases": "assert 1"}, "['cases']"),
        ({"tests": "assert ("}, "not valid Python"),
        ({"tests": "# none"}, "check nothing"),
        ({"tests": "def test_it(fixture): assert 0"}, "check nothing"),
        ({"tests": "import pytest\nassert 1"}, "`pytest`"),
        ({"test": PROBLEM["test"]}, "`entry_point`"),
        ({"tests": "assert np.allclose(double(1), 2)"}, "`np`"),
        ({"tests": "assert 1 + 1 == 2"}, "nothing of the solution"),
        ({"tests": "class Dog(Animal): pass\nassert Dog().legs == 4"}, "extends the solution's `Animal`"),
        ({**PROBLEM, "prompt": "import numpy\n" + PROMPT}, "`numpy`"),
    ],
)
def test_unusable_tests_leave_the_episode_unscored(example, cause):
    with pytest.raises(ToolUnavailable, match=re.escape(cause)):
        asyncio.run(unit_tests(episode(RIGHT, **example)))


def test_a_missing_sandbox_is_not_a_zero_and_can_be_waived_by_name(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ToolUnavailable, match="bubblewrap"):
        asyncio.run(unit_tests(episode(RIGHT, **PROBLEM)))
    assert rewards(episode(RIGHT, **PROBLEM), reward=functools.partial(unit_tests, unsafe_no_sandbox=True)) == [1]


def test_a_list_of_tests_in_a_cell_is_run_and_a_replys_own_tests_are_not_its_solution(sandbox):
    tests = '["assert double(1) == 2", "assert double(2) == 4"]'
    replies = [f"```python\n{RIGHT}```\n```python\ndef test_double():\n    pass\n```", "x = 1"]
    assert rewards(*(episode(reply, tests=tests) for reply in replies), reward="unit_tests") == [1, 0]


@pytest.mark.parametrize("tests", ['[{"input": "1"}]', '"Docs."\nCASES = [1]\ndef run_tests():\n    assert False'])
def test_tests_that_would_never_run_pay_nobody(tests):
    assert rewards(episode("x = 1", tests=tests), reward="unit_tests") == [None]
