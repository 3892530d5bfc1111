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
    fields = {"text": reply}
    if isinstance(reply, tuple):
        fields = {"tool_calls": [{"function": {"name": reply[0], "arguments": json.dumps(reply[1])}}]}
    return Turn(prompt_ids=[prompt], token_ids=[], logprobs=[], versions=[], **fields)


def found(replies, reward=yes_is_right, prompt=lambda number: number, label=target, **settings):
    """`replies` and `reward` take the number of the example and that of the episode. A pair is a tool call."""
    watch, diagnosis = StepWatch([], lambda: 0.0), Diagnosis({"tasks": [{"name": "t"}], **settings})
    for step in range(1, 9):
        batch = []
        for number in range(8 * step, 8 * step + 8):
            group = Group(number=number, task="t", example={"id": number % 5, "target": label(number)}, size=4)
            for index in range(4):
                turns = [turn(reply, prompt(number)) for reply in replies(number, 4 * number + index)]
                fields = {"task": "t", "example": group.example, "group": group.id, "turns": turns}
                group.episodes.append(Episode(id=f"{group.id}.{index}", reward=reward(number, index), **fields))
            watch.settled(group)
            batch += group.episodes
        if observation := watch.end_step(step):
            diagnosis.read(Kind.OBSERVATION, to_builtins(observation))
        diagnosis.read(Kind.STEP, {"metrics": {"step": step, **symptoms(batch, {})}})
    return [finding.text for finding in diagnosis.findings() if finding.kind == "same_answer"]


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
    ],
    ids=[
        *("right", "constant is right", "constant is the best", "noisy reward", "one example", "warm start"),
        *("done", "submit", "code", "list", "numbers", "signs"),
    ],
)
def test_what_only_looks_like_one_answer(replies, options):
    assert found(replies, **options) == []


def test_a_secret_is_hidden_before_the_answer_is_shortened(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", secret := "zq81hw73kd02mx55")
    [text] = found(lambda *_: ["word " * 14 + secret + " and more"])
    assert "word word" in text and secret[:6] not in text
