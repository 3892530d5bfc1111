import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rewards.episodes import episode, scored
from rollwright.rewards import math_match, math_process


@pytest.mark.parametrize(
    "text",
    [
        "#### 42",
        "####42.",
        "#### 42.0",
        "#### 42\n" + "Then there were 7 more. " * 20,
        "#### 42 " + "and so on " * 40,
        "#### 42. That took 3 steps.",
        "#### $42 dollars",
        "#### 42, which is 6 times 7",
        "#### 42!",
        "<answer>42</answer>",
        "First 6, then 7.\nA: 42",
        "Answer: 42\nI used 2 methods.",
        "**Final Answer:** **42**.",
        "**Answer**: She has 42 eggs left.",
        "Answer:\n\\[\n42\n\\]",
        "Answer: $6 \\times 7$",
        "Answer: 6 * 7 = 42 eggs",
        "The answer is 42. Check it 2 times.",
        r"So $\boxed{42}$ after 3 tries.",
        r"\boxed{41} is wrong. It is \boxed{\frac{84}{2}}",
        r"\boxed{42 \text{ cm}^2}",
        r"\boxed{\$42}",
        r"\boxed{42\%}",
        r"\boxed{42^\circ}",
        r"\boxed{x = 42}",
        "\\boxed{42}\n#### Step 2: check that 7 divides it",
        "#### 1. Multiply\nSix sevens make 42.",
        "She has 6 boxes of 7, so she has 42 eggs.",
        "42",
    ],
)
def test_the_final_answer_is_found_in_any_usual_form(text):
    assert math_match(text, "42")
    assert not math_match(text, "7")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "no idea",
        "#### 420",
        "#### -42",
        "#### 4.2",
        "#### 42.0000001",
        "#### 42 million",
        "#### 42 or 43",
        "#### 43 or 42",
        "Answer: 42 eggs or 43 eggs",
        "Answer: not 42",
        "It is 42.\n#### 41",
        "#### 42\nNo, wait.\n#### 41",
        r"\boxed{41}, \boxed{42}",
        r"$\boxed{41}$ or $\boxed{42}$",
        r"\boxed{42t}",
        r"\boxed{42 \text{ million}}",
        r"\boxed{}",
    ],
)
def test_wrong_and_hedged_answers_do_not_match(text):
    assert not math_match(text, "42")


@pytest.mark.parametrize(
    ("answer", "target"),
    [
        ("2125", "2,125"),
        ("2{,}125", 2125),
        (r"2\,125", 2125),
        ("25", "025"),
        ("27", 27.0),
        ("27", "27.0"),
        ("0", 0),
        ("1/3", r"\frac{1}{3}"),
        ("0.333333", r"$\dfrac13$"),
        ("0.5", Fraction(1, 2)),
        (r"25\%", "0.25"),
        (r"10^{-7}", 1e-7),
        (r"1.5 \times 10^{-9}", "0.0000000015"),
        (r"2\sqrt{2}", r"\sqrt{8}"),
        ("(x+1)^2", "x^2+2x+1"),
        ("2, 1", "1, 2"),
        (r"1} and \boxed{2", "1, 2"),
        ("[0, 1)", r"\left[0,1\right)"),
        (r"\text{Evelyn}", "Evelyn"),
        ("18", "9 * 2 = 18 and 3 more\n#### 18"),
        ("3", ["2", "3"]),
    ],
)
def test_equal_values_match_however_they_are_written(answer, target):
    assert math_match(rf"\boxed{{{answer}}}", target) is True


@pytest.mark.parametrize(
    ("answer", "target"),
    [
        ("0.0000002", "0.0000001"),
        ("0", "10^{-8}"),
        ("0.0000002", r"\frac{1}{10000000}"),
        (r"\frac{1}{2^{98}}", r"\frac{1}{2^{99}}"),
        (r"\frac{1}{2006!}", r"\frac{1}{2004!}"),
        (r"2 \times 10^{-20}", r"1.5 \times 10^{-20}"),
        ("(1, 0.0000002)", "(1, 0.0000001)"),
        ("0.5000001", r"\frac{1}{2}"),
        ("0.33", r"\frac{1}{3}"),
        ("3.14", r"\pi"),
        ("12345678901234567891", "12345678901234567890"),
        ("1", "1, 2"),
        ("2", "1, 2"),
        ("1, 3", "1, 2"),
        ("1, 2, 3", "1, 2"),
        ("y = 2", "x = 1, y = 2"),
        ("(2, 1, 3)", "(1, 2, 3)"),
        ("(0, 1)", "[0, 1)"),
        ("2", "2 xy"),
        ("2", "abc/2"),
        ("0", "2x + xyz = 0"),
    ],
)
def test_close_values_and_parts_of_an_answer_do_not_match(answer, target):
    assert math_match(rf"\boxed{{{answer}}}", target) is False


@given(
    st.integers(-(10**12), 10**12), st.integers(-2, 2), st.sampled_from(["#### {:,}", "A: {}.0", "Answer: {} cows."])
)
def test_whole_numbers_match_exactly_when_python_finds_them_equal(number, error, form):
    assert math_match(form.format(number + error), number) == (error == 0)


@pytest.mark.parametrize("target", [None, "", " ", [], float("nan"), {"a": 1}])
def test_a_missing_target_is_an_error_and_not_a_wrong_answer(target):
    with pytest.raises(ValueError, match="The target is"):
        math_match("#### 1", target)


@pytest.mark.parametrize("piece", ["\\boxed{", "#### ", "$", "9", "Answer: "])
def test_degenerate_text_is_wrong(piece):
    assert not math_match(piece * 1100, "42")


def test_an_answer_too_large_to_work_out_is_wrong(monkeypatch):
    monkeypatch.setattr("rollwright.rewards.math_process.SECONDS", 0.3)
    for answer in ("9^{9^{9^9}}", "(10^{9})!"):
        [result] = scored(episode(rf"\boxed{{{answer}}}", target=["42", "x"]), reward="math")
        assert (result.status, result.reward) == ("ok", 0)
    monkeypatch.undo()
    assert math_match(r"\boxed{6 \cdot 7}", "42")


def test_a_checker_that_cannot_start_is_not_held_against_the_model(monkeypatch):
    math_process._stop()
    monkeypatch.setattr(sys, "executable", "/bin/false")
    [result] = scored(episode(r"\boxed{6 \cdot 7}", target=42), reward="math")
    assert (result.cause, result.reward) == ("unavailable", None)


@pytest.mark.parametrize(
    "text", ["\\boxed{" * 20_000 + "42" + "}" * 20_000, "\\boxed{" * 20_000, "Answer: " * 100_000], ids=len
)
def test_a_huge_reply_is_wrong_without_any_algebra(text, monkeypatch):
    monkeypatch.setattr("rollwright.rewards.math_reward.first_equal", pytest.fail)
    assert not math_match(text, "42")


def test_other_threads_get_the_same_verdicts():
    cases = [(r"\boxed{1/3}", r"\frac{1}{3}"), (r"\boxed{1/4}", r"\frac{1}{3}"), ("So she has 5 of them.", 5)] * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(math_match, *zip(*cases, strict=True))) == [True, False, True] * 3


def test_plain_numbers_load_no_heavy_library():
    code = "import sys, rollwright.rewards as r; print(r.math_match('#### 1', 1), {'sympy', 'torch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True set()\n"


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("A: Janet has 16 eggs. She uses 7. The answer is 18.", "18", "16"),
        ("\\boxed{42}\n\nChecking the answer: 42 / 6 = 7.", "42", "7"),
        ("\\boxed{4:30}", "04:30", "2:15"),
        ("\\boxed{listen}", "Listen", "silent"),
    ],
)
def test_working_checks_times_and_words_are_not_mistaken_for_other_answers(text, right, wrong):
    assert math_match(text, right)
    assert not math_match(text, wrong)
