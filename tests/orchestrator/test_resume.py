import math
from dataclasses import replace

import pytest

from rollwright.orchestrator.loop import TrainingLoop
from rollwright.store.journal import JournalWriter
from rollwright.store.resume import read_history
from simulation.calm import calm, logged, metrics, task, trained_ids
from simulation.faults import Crash, FaultyRuntime
from simulation.harness import Life
from simulation.ledger import Ledger
from simulation.virtual import Machines, Script


def killed_at(seconds):
    class Runtime(FaultyRuntime):
        def next_event(self, timeout):
            if self.now() >= seconds:
                raise Crash
            return super().next_event(min(timeout, seconds - self.now()))

    return Runtime


def test_trained_waiting_and_running_examples_are_each_trained_once():
    def seconds(job):
        return 50 if job.group not in ("g0", "g2", "g3") else 1 + int(job.group[1:])

    run = calm([task()], seconds, epochs=1, groups_per_step=2, max_lag=2, checkpoint_every=1)
    first = run.live(killed_at(10))
    assert [batch["numbers"] for batch in first.after.batches] == [[0, 2]] and "g3" in first.after.settled
    second = run.live()
    assert sorted(name for step in trained_ids(second) for name in step) == [f"a{index}" for index in range(10)]
    assert {call.what.group for call in logged(second, "play")} == {f"g{n}" for n in (1, 4, 5, 6, 7, 8, 9)}


def test_a_resumed_run_with_a_paused_learner_starts_no_more_than_the_lag_allows():
    run = calm([task()], steps=50, groups_per_step=4, max_lag=1, checkpoint_every=50)
    run.live()
    longer = run.scenario.settings.model_copy(update={"steps": 100})
    run.scenario = replace(run.scenario, settings=longer, machines=Machines(update_seconds=math.inf))
    life = run.live(killed_at(1000))
    assert {call.what.group for call in logged(life, "play")} == {f"g{number}" for number in range(200, 208)}


@pytest.mark.parametrize("checkpoint_every", [None, 2])
@pytest.mark.parametrize("seconds", [4.2, 4.7])
def test_rates_and_weights_after_a_resume_are_those_of_an_unbroken_run(checkpoint_every, seconds):
    settings = {"steps": 6, "max_lag": 0, "warmup_steps": 2, "lr_decay": "linear", "checkpoint_every": checkpoint_every}
    unbroken, broken = calm([task()], **settings), calm([task()], **settings)
    assert len(broken.live(killed_at(seconds)).after.batches) == 3
    rates = [metrics(run.live(), "lr") for run in (unbroken, broken)]
    assert rates[0] == rates[1] == [(1e-3 * factor,) for factor in (0.5, 1, 1, 0.75, 0.5, 0.25)]
    assert broken.disk.model == unbroken.disk.model


def _killed_in_an_evaluation(script):
    run = calm([task(held_out=[{"id": n} for n in range(4)])], steps=1, groups_per_step=1)
    run._workload = script
    assert len(run.live(killed_at(10)).after.evaluations) == 0
    return run


def _evaluated_again(life):
    return sorted(call.what.example["id"] for call in logged(life, "play") if call.what.group.startswith("eval0"))


def test_a_resume_gives_a_failure_no_second_chance():
    def script(job):
        if job.example["id"] == 0:
            return Script([(1, 1)], None, cause="error")
        return Script([(1, 50 if job.example["id"] == 3 else 1)], 1)

    life = _killed_in_an_evaluation(script).live()
    assert _evaluated_again(life) == [3] and life.after.evaluations[0]["reward"] == 0.75


def test_an_evaluation_does_not_mix_rewards_from_before_and_after_an_edit():
    run = _killed_in_an_evaluation(lambda job: Script([(1, 50 if job.example["id"] == 3 else 1)], 1))
    resume_state = read_history(run.frames.read()).resume_state
    resume_state.outdated = {"a"}
    runtime = FaultyRuntime(run.scenario, run._dice, run.frames, run.disk, 0, lambda job: Script([(1, 1)], 5))
    life = Life(run.scenario.settings, Ledger([]))
    TrainingLoop(run.scenario.settings, run.scenario.data, runtime, JournalWriter(run.frames), life, resume_state).run()
    assert [row["reward"] for row in Ledger(run.frames.entries).evaluations] == [5, 5]
