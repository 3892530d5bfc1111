"""tests/integration/test_findings.py has a model that really overfits."""

import pytest

from rollwright.monitor.diagnosis import Diagnosis
from rollwright.store.entries import Kind

SETTINGS = {"tasks": [{"name": "t"}, {"name": "u"}], "lr": 0.1}


def run(scores, examples=200, training=lambda step: step / 50, resume=None):
    """Task t gets these scores, 10 steps apart. `resume` is the entry of a start before the last of them."""
    diagnosis = Diagnosis({})
    diagnosis.read(Kind.START, {"settings": SETTINGS, "code": {"tasks.t.reward": "a"}})
    for place, score in enumerate(scores):
        for step in range(10 * place - 9, 10 * place + 1) if place else ():
            diagnosis.read(Kind.STEP, {"metrics": {"step": step, "reward/t": training(step)}})
        if resume and place == len(scores) - 1:
            diagnosis.read(Kind.START, {"settings": SETTINGS, "code": {"tasks.t.reward": "a"}} | resume)
        metrics = {"step": 10 * place}
        for task, reward in (("t", score), ("u", 1 - score if score < scores[0] else 0.1)):
            error = (reward * (1 - reward) / (examples - 1)) ** 0.5
            metrics |= {f"reward/{task}": reward, f"reward_stderr/{task}": error, f"examples/{task}": examples}
        diagnosis.read(Kind.EVALUATION, {"metrics": metrics})
    return diagnosis.findings()


def test_a_fall_is_reported_for_its_task_with_the_best_step_until_the_score_recovers():
    [finding] = run([0.3, 0.7, 0.65, 0.4, 0.45])
    assert (finding.name, finding.first_step, finding.active) == ("held_out_fall/t", 30, True)
    assert "from 0.7 at step 10, its best, to 0.45 at step 40" in finding.text
    assert "training reward rose from 0.17 to 0.77" in finding.text
    [finding] = run([0.3, 0.7, 0.65, 0.4, 0.7])
    assert (finding.first_step, finding.last_step, finding.active) == (30, 40, False)


@pytest.mark.parametrize(("scores", "examples"), [([0.3, 0.7, 0.4], 10), ([0, 1, 0], 2), ([0.3, 0.7, 0.69], 10**6)])
def test_noise_and_trifles_are_no_fall(scores, examples):
    assert run(scores, examples) == []


@pytest.mark.parametrize(
    ("training", "words"),
    [(lambda step: min(step / 6, 1), "stayed at 1. The model overfits"), (lambda step: 1 / step, "`lr` (now 0.1)")],
)
def test_the_training_reward_tells_the_cause(training, words):
    [finding] = run([0.3, 0.7, 0.4], training=training)
    assert words in finding.text


@pytest.mark.parametrize(
    ("resume", "comparable"),
    [
        ({"settings": SETTINGS | {"lr": 0.2, "eval_every": 5}}, True),
        ({"settings": SETTINGS | {"eval_temperature": 0}}, False),
        ({"settings": SETTINGS | {"tasks": [{"name": "t", "max_tokens": 5}]}}, False),
        ({"code": {"tasks.t.reward": "b"}}, False),
    ],
)
def test_scores_under_other_conditions_are_not_compared(resume, comparable):
    assert bool(run([0.3, 0.7, 0.4], resume=resume)) == comparable
