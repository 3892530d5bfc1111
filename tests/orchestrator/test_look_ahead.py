"""The real loop on virtual time: what it has prepared, and that slots and looking ahead change nothing else."""

from dataclasses import replace
from itertools import count, pairwise
from random import Random

import pytest

from rollwright.config.task import TaskData
from rollwright.orchestrator.loop import TrainingLoop
from simulation import harness, witnesses
from simulation.calm import calm, logged, task, trained_ids


class Recording:
    tasks = frozenset(["a", "t0", "t1"])

    def __init__(self):
        self.lists, self.first_at = [], {}

    def loop(self, settings, data, runtime, *others, **options):
        self.now = runtime.now
        return TrainingLoop(settings, data, runtime, *others, preparer=self, **options)

    def prepare(self, examples):
        self.lists.append(examples)
        for each in examples:
            assert each.task in self.tasks
            self.first_at.setdefault(each.example["id"], self.now())


@pytest.fixture
def preparer(monkeypatch):
    monkeypatch.setattr(harness, "TrainingLoop", (recording := Recording()).loop)
    return recording


def held_out(name, size):
    return [{"id": f"{name}-held{index}"} for index in range(size)]


@pytest.mark.parametrize("group_filter", [None, witnesses.fussy])
def test_examples_are_prepared_shortly_before_they_are_played(preparer, group_filter):
    data, rng = [task("a", 5000, held_out=held_out("a", 5)), task("b")], Random(0)
    settings = {"steps": 12, "groups_per_step": 4, "max_lag": 0, "eval_every": 6, "group_filter": group_filter}
    (life,) = calm(data, reward=lambda job: rng.random(), **settings).run().lives
    plays = [(each.time, each.what) for each in logged(life, "play") if each.what.task == "a"]
    last_step_at = logged(life, "finish step")[-2].time  # Only what a filter rejects then is not foreseen.
    for time, job in plays:
        assert preparer.first_at[job.example["id"]] < time or time == 0 or (group_filter and time > last_step_at)
    assert len(preparer.first_at) <= len({job.example["id"] for _, job in plays}) + bool(group_filter) * 8
    assert max(map(len, preparer.lists)) <= 3 * 4 + 5
    with_held_out = [any(each.split == "eval" for each in examples) for examples in preparer.lists]
    changes = [after for before, after in pairwise(with_held_out) if before != after]
    assert changes[:4] == [False, True, False, True]


def test_a_large_held_out_set_is_prepared_as_the_evaluation_goes(preparer):
    calm([task("a", held_out=held_out("a", 100))], steps=1, groups_per_step=1, eval_samples=8).live(checked=False)
    assert max(map(len, preparer.lists)) < 80 and len(preparer.first_at) == 101


def test_a_generator_is_called_once_for_each_example(preparer):
    numbers = count()
    data = [TaskData(name="a", train=lambda seed: {"id": next(numbers)})]
    (life,) = calm(data, steps=5, groups_per_step=2, max_lag=0).run().lives
    assert trained_ids(life) == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]] and next(numbers) == 10


def test_looking_ahead_changes_nothing_in_random_runs_with_faults_and_resumes(monkeypatch):
    plain = [harness.Simulation.of_seed(seed).run().trace() for seed in range(10)]
    monkeypatch.setattr(harness, "TrainingLoop", (recording := Recording()).loop)
    assert [harness.Simulation.of_seed(seed).run().trace() for seed in range(10)] == plain and recording.first_at


def test_a_task_that_waits_for_slots_does_not_hold_up_the_evaluation_of_another():
    simulation = calm([task(name, held_out=held_out(name, 34)) for name in "ab"], steps=1, eval_samples=8)
    settings = simulation.scenario.settings
    settings.tasks[0] = replace(settings.tasks[0], max_concurrent=1)
    life = simulation.live(checked=False)
    begun = [each for each in logged(life, "begin") if each.what.group.startswith("eval0")]
    assert max(each.time for each in begun if each.what.task == "b") < 5 < max(each.time for each in begun)
