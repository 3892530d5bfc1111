"""From the episodes' text to the finding. tests/integration/test_findings.py has a model that really learns "yes"."""

import json

import pytest
from msgspec import to_builtins

from rollwright.monitor.diagnosis import Diagnosis
from rollwright.orchestrator.groups import Group
from rollwright.orchestrator.metrics import symptoms
from rollwright.orchestrator.watch import StepWatch
from rollwright.store.entries import Kind
from rollwright.types.episode import Episode
from rollwright.types.turn import Turn


def target(number):
    return "No" if number % 4 == 0 else "Yes"


def yes_is_right(number, _):
    return float(target(number) == "Yes")


def turn(reply, prompt):
    fields = reply if isinstance(reply, dict) else {"text": reply}
    if isinstance(reply, tuple):
        fields = {"tool_calls": [{"function": {"name": reply[0], "arguments": json.dumps(reply[1])}}]}
    return Turn(prompt_ids=[prompt], token_ids=[], logprobs=[], versions=[], **fields)


def told(replies, reward=yes_is_right, prompt=lambda number: number, label=target, ahead=1, size=8, **settings):
    """`replies` and `reward` take the number of the example and that of the episode. A pair is a tool call.

    The `size` groups of each of `ahead` steps finish together.
    """
    watch, diagnosis = StepWatch([], lambda: 0.0), Diagnosis({"tasks": [{"name": "t"}], **settings})

    def play(number):
        group = Group(number=number, task="t", example={"id": number % 5, "target": label(number)}, size=4)
        for index in range(4):
            turns = [turn(reply, prompt(number)) for reply in replies(number, 4 * number + index)]
            fields = {"task": "t", "example": group.example, "group": group.id, "turns": turns}
            group.episodes.append(Episode(id=f"{group.id}.{index}", reward=reward(number, index), **fields))
        watch.settled(group)
        return group.episodes

    played = []
    for step in range(1, settings.get("steps", 64 // size) + 1):
        played = played or [each for number in range(size * step, size * (step + ahead)) for each in play(number)]
        batch, played = played[: 4 * size], played[4 * size :]
        if observation := watch.end_step(step):
            diagnosis.read(Kind.OBSERVATION, to_builtins(observation))
        flat = {episode.id: [0] for episode in batch}
        diagnosis.read(Kind.STEP, {"metrics": {"step": step, **symptoms(batch, flat)}})
    return diagnosis.findings()


def found(replies, **options):
    return [finding.text for finding in told(replies, **options) if finding.kind == "same_answer"]


def test_steps_whose_groups_finished_early_do_not_hide_it():
    [text] = found(lambda *_: ["Yes"], ahead=2, size=4)
    assert "answered 'Yes'" in text


@pytest.mark.parametrize(("one_in", "kinds"), [(4, ["flat_groups", "same_answer"]), (8, []), (1000, ["solved"])])
def test_a_constant_that_is_mostly_right_has_not_solved_its_task(one_in, kinds):
    findings = told(lambda *_: ["Yes"], reward=lambda number, _: float(number % one_in > 0), size=4)
    assert sorted(finding.kind for finding in findings) == kinds


def test_flat_groups_quote_the_answer_before_it_is_a_finding_of_its_own():
    finding = told(lambda *_: ["Yes"], reward=lambda number, _: float(number > 4), size=1, steps=8)[0]
    assert finding.kind == "flat_groups" and "Nearly every episode answered 'Yes'" in finding.text


@pytest.mark.parametrize(
    ("replies", "quote"),
    [
        (lambda _, n: [["Yes", "yes.", " YES!\n", "**Yes**", "Yes"][n % 5]], "'Yes'"),
        (lambda _, n: [f"{n} times {n} is large, so \\boxed{{\\frac{{1}}{{2}}}}."], r"'\\frac{1}{2}'"),
        (lambda _, n: [f"Case {n} is unclear.\nThe answer is: maybe"], "'maybe'"),
        (lambda _, n: [f"Case {n}.\n#### 7"], "'7'"),
        (lambda _, n: [f"Case {n}. <answer>B</answer>"], "'B'"),
        (lambda _, n: [f"I weighed {n} things.\n\nYes."], "'Yes.'"),
        (lambda _, n: [f"Yes, for {n} reasons"], "'Yes'"),
        (lambda _, n: [f"Yes, {n % 5}"], "'Yes'"),
        (lambda _, n: [("search", {"for": n}), "Yes"], "'Yes'"),
        (lambda _, n: [("search", {"for": n}), ("submit", {"answer": "yes"})], "'yes'"),
        (lambda _, n: ["left"] * (1 + n % 7), "'left'"),
        (lambda _, n: [""], "''"),
        (lambda _, n: ["\x1b[2J`a`\nWarning: \ud800"], r"'\x1b[2J\x60a\x60\nWarning: \ud800'"),
    ],
)
def test_one_answer_is_found_and_quoted(replies, quote):
    [text] = found(replies)
    assert f"answered {quote}, " in text and "(100%) on 32 different examples" in text


@pytest.mark.parametrize(
    ("replies", "options"),
    [
        (lambda number, _: [target(number)], {"reward": lambda *_: 1.0}),
        (lambda *_: ["Yes"], {"reward": lambda *_: 1.0, "label": lambda _: "Yes"}),
        (lambda *_: ["Yes"], {"reward": lambda *_: 0.5}),
        (lambda *_: ["Yes"], {"reward": lambda _, index: float(index % 2)}),
        (lambda *_: ["Yes"], {"prompt": lambda _: 0}),
        (lambda *_: ["Yes"], {"loss": "supervised"}),
        (lambda number, _: [("edit", {"line": number}), "Done"], {}),
        (lambda number, _: [f"sed -i {number}d file", ("submit", {})], {}),
        (lambda number, _: [f"```python\nprint({number})\n```"], {}),
        (lambda number, _: [f"1. Take {number}.\n2. Halve it.\nHope this helps!"], {}),
        (lambda number, _: [["5", "-5", "0.5", "0,5"][number % 4]], {}),
        (lambda number, _: ["+-"[number % 2]], {}),
        (lambda *_: [{"reasoning": "Let me see", "finish_reason": "length"}], {"reward": lambda *_: 0.0}),
    ],
    ids=[
        *("right", "constant is right", "constant is the best", "noisy reward", "one example", "warm start"),
        *("done", "submit", "code", "list", "numbers", "signs", "cut off while thinking"),
    ],
)
def test_what_only_looks_like_one_answer(replies, options):
    assert found(replies, **options) == []


def test_a_secret_is_hidden_before_the_answer_is_shortened(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", secret := "zq81hw73kd02mx55")
    [text] = found(lambda *_: ["word " * 14 + secret + " and more"])
    assert "word word" in text and secret[:6] not in text
