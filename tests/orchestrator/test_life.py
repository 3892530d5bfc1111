"""The best model, patience and callbacks, in runs with chosen held-out scores."""

from dataclasses import replace
from itertools import count

import numpy
import pytest

from rollwright.orchestrator.life import RunLife, best_of
from rollwright.store.journal import JournalWriter
from rollwright.types.life import HeldOutScore
from rollwright.types.step import ResumeState
from simulation.calm import calm, task
from simulation.faults import Crash, FaultyRuntime
from simulation.virtual import Machines

SCORES = [0.2, 0.1, 0.5, 0.5, 0.3, 0.4, 0.9, 0.1]


def scored(**settings):
    def reward(job):
        return SCORES[int(job.group[4:].partition("-")[0])] if job.info.split == "eval" else job.info.index

    machines = Machines(update_seconds=0.5, save_seconds=1.0)
    sizes = {"steps": 7, "groups_per_step": 1, "eval_every": 1, "keep_best": True}
    return calm([task(held_out=[{"id": "held"}])], reward=reward, machines=machines, **sizes | settings)


def change(run, **changes):
    run.scenario = replace(run.scenario, settings=run.scenario.settings.model_copy(update=changes))


def test_a_tie_keeps_the_earlier_and_no_score_never_wins():
    assert best_of(
        [HeldOutScore(0, None), HeldOutScore(1, -2.0), HeldOutScore(2, -2.0), HeldOutScore(3, None)]
    ) == HeldOutScore(1, -2.0)
    assert best_of([HeldOutScore(0, None)]) is None


def test_patience_ends_a_run_and_more_of_it_goes_on():
    run = scored(patience=3)
    assert len(run.live().after.steps) == 5 and run.disk.best[0] == HeldOutScore(2, 0.5)
    assert len(run.live().after.steps) == 5
    change(run, patience=4)
    life = run.live()
    assert (len(life.after.steps), life.early, run.disk.best[0]) == (7, None, HeldOutScore(6, 0.9))


@pytest.mark.parametrize("fault", ["crash", "lost learner"])
def test_a_fault_at_any_event_changes_neither_the_best_model_nor_the_end(fault):
    for moment in count(1):

        class Faulty(FaultyRuntime):
            def next_event(self, timeout, moment=moment):
                if self._events == moment and fault == "crash":
                    raise Crash
                if self._events == moment:
                    self.record("learner death")
                    self.replace_learner()
                return super().next_event(timeout)

        run = scored(patience=1, eval_every=2, max_lag=0)
        first = run.live(Faulty)
        last = first if first.ending == "finished" else run.live()
        assert (len(last.after.steps), run.disk.best[0]) == (4, HeldOutScore(2, 0.5))
        if first.ending == "finished" and not any(each.kind == "learner death" for each in first.log):
            assert moment > 20
            return


def test_a_run_that_a_callback_ended_goes_on_only_when_it_is_extended_or_rid_of_it():
    run = scored(steps=6, eval_every=None)
    run.scenario.enough = ("step", 2)
    assert [each["step"] for each in run.live().after.evaluations] == [0, 2]
    assert run.live().called == []
    change(run, steps=7)
    assert run.live().called == [("step", 3), ("evaluation", 3)]
    run.scenario.enough = None
    assert len(run.live(checked=False).after.steps) == 7


def test_keep_best_that_is_set_late_says_which_step_was_better():
    run = scored(keep_best=False, steps=4)
    run.live()
    change(run, keep_best=True, steps=5)
    assert "`--step 2`" in run.live(checked=False).notes[0]
    assert run.disk.best[0] == HeldOutScore(5, 0.4)


def life_with(callbacks):
    run = scored()
    return RunLife(run.scenario.settings, 7, ResumeState(), callbacks, JournalWriter(run.frames), print)


@pytest.mark.parametrize(("answer", "ends"), [(True, True), (numpy.True_, True), (False, False), (12, False)])
def test_only_true_ends_a_run(answer, ends):
    life = life_with({"f": lambda event, metrics: answer})
    life.on_step({"step": 1})
    assert life.last_step == (1 if ends else 7)


def test_a_callback_that_raises_or_changes_its_metrics_does_not_disturb_the_next():
    seen, metrics = [], {"step": 1}
    life = life_with(
        {"bad": lambda event, metrics: 1 / len(metrics.pop("step") * ""), "good": lambda *a: seen.append(a)}
    )
    life.on_step(metrics)
    assert seen == [("step", {"step": 1})] == [("step", metrics)]
    assert "'bad' raised" in str(life.failure) and "ZeroDivisionError" in str(life.failure)
