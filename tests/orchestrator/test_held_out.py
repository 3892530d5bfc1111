"""A run's evaluations leave out the held-out examples that it trains on."""

from dataclasses import replace

import pytest

from orchestrator.test_resume import killed_at
from rollwright.config.task import Task
from rollwright.data import load_for_training
from simulation.calm import calm, logged


def overlapping(name, trained, held_out):
    data, eval_data = ([{"question": f"{n}?", "answer": n, "id": n} for n in each] for each in (trained, held_out))
    return load_for_training([Task(name, data=data, eval_data=eval_data, reward=len)])[0]


def knows_its_training_data(job):
    return float(job.example["id"] < 4)


@pytest.mark.parametrize(
    ("held_out", "episodes", "reward"), [([0, 7, 1, 8], 2, 0), ([3, 3, 9], 1, 0), ([7, 8], 2, 0), ([0, 1], 2, 1)]
)
def test_the_score_is_that_of_unseen_examples_unless_there_are_none(held_out, episodes, reward):
    life = calm([overlapping("a", range(4), held_out)], reward=knows_its_training_data, steps=1).live(checked=False)
    assert [(row["episodes"], row["reward"]) for row in life.after.evaluations] == [(episodes, reward)] * 2


def test_an_evaluation_that_began_with_the_shared_examples_resumes_without_them():
    data = [overlapping("a", range(4), [0, 7, 1, 8]), overlapping("b", range(4), [2, 9])]
    whole = [replace(task, left_out=frozenset()) for task in data]
    run = calm(whole, lambda job: 50 if job.example["id"] in (1, 8) else 1, knows_its_training_data, steps=1)
    assert not run.live(killed_at(10)).after.evaluations
    run.scenario = replace(run.scenario, data=data)
    life = run.live(checked=False)
    replayed = [call.what for call in logged(life, "play") if call.what.group.startswith("eval0")]
    assert [(job.group, job.example["id"]) for job in replayed] == [("eval0-3", 8)]
    assert [(row["episodes"], row["reward"]) for row in life.after.evaluations] == [(3, 0)] * 2
