"""Code that the loop runs itself is named when it is slow, in the real loop on virtual time."""

import pytest

from monitor.runs import QUESTIONS, Diagnosed, Timed
from rollwright import Task
from rollwright.planner.devices import Agenda
from simulation.virtual import Machines, Script

RESULTS = {
    "advantage": lambda group: [episode.reward for episode in group],
    "shaping": lambda group: [episode.reward for episode in group],
    "group_filter": lambda group: True,
    "selection": lambda examples, rng: 0,
    "replay": lambda groups: [groups],
    "memory": lambda memory, episodes: None,
    "data": lambda seed: QUESTIONS[0],
}


@pytest.fixture
def run_with(tmp_path, monkeypatch):
    """A run in which each call of the function of this setting takes so many seconds."""
    run_next, agendas = Agenda.run_next, []

    def never_backwards(agenda, until):
        before, ran = agenda.now, run_next(agenda, until)
        agenda.now = max(agenda.now, before)
        return ran

    monkeypatch.setattr(Agenda, "run_next", never_backwards)

    def run(key, seconds, update_seconds=0.1, **values):
        def spend():
            for agenda in agendas:
                agenda.now += seconds

        def of_one(value):
            spend()
            return RESULTS[key](value)

        def of_two(first, second):
            spend()
            return RESULTS[key](first, second)

        def make_runtime(settings):
            machines = Machines(update_seconds=update_seconds)
            runtime = Timed(settings, machines, lambda job: Script([(10, 0.1)], job.info.index))
            agendas.append(runtime.agenda)
            return runtime

        fields = {"data": QUESTIONS, "reward": lambda episode: 0}
        (fields if key in ("memory", "data") else values)[key] = of_two if key in ("selection", "memory") else of_one
        values |= {"model": "owner/name", "steps": 12, "group_size": 2, "groups_per_step": 2}
        return Diagnosed(tmp_path, make_runtime, tasks=[Task("a", **fields)], **values)

    return run


@pytest.mark.parametrize("max_lag", [0, 2])
@pytest.mark.parametrize(
    ("key", "stage"),
    [
        ("advantage", "the advantage"),
        ("shaping", "the shaping"),
        ("group_filter", "the group filter"),
        ("selection", "the selection"),
        ("replay", "the replay"),
        ("memory", "the memory function"),
        ("data", "the driver"),
    ],
)
def test_a_slow_part_is_named(run_with, key, stage, max_lag):
    run = run_with(key, 5.0, max_lag=max_lag)
    text = run.only("bottleneck").text
    assert text.startswith(f"The bottleneck is {stage}.") and f"`{key}`" in text and "reward" not in text
    for row in run.metrics[1:]:
        waits = [value for name, value in row.items() if name.startswith("wait_seconds/")]
        assert sum(waits) == pytest.approx(row["seconds"])


def test_the_advantage_is_charged_its_own_seconds_even_between_two_updates(run_with):
    run = run_with("advantage", 3.0, update_seconds=4.0, max_lag=2)
    assert [row["wait_seconds/advantage"] for row in run.metrics] == pytest.approx([6.0] * 12)


def test_a_part_that_runs_while_the_learner_does_costs_nothing(run_with):
    run = run_with("group_filter", 3.0, update_seconds=10.0, max_lag=2)
    assert run.only("bottleneck").text.startswith("The bottleneck is the learner.")
