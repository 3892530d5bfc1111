"""Faults of timing, in the real loop and scheduler on virtual time."""

import pytest

from monitor.runs import QUESTIONS, Timed, virtual_run
from rollwright.orchestrator.ports import Restarted
from simulation.virtual import Script

POOLS = {"s": {"kind": "sampler"}}


def taking(seconds):
    return lambda job: Script([(10, seconds(job))], job.info.index)


@pytest.mark.parametrize(
    ("stage", "seconds", "machines", "setting"),
    [
        ("the sampler", 0.1, {"token_seconds": 1.0}, "sampler pool"),
        ("the learner", 0.1, {"update_seconds": 10.0}, "learner pool"),
        ("the environment", 10.0, {}, "`spare_episodes`"),
        ("the reward", 0.1, {"group_reward_seconds": 10.0}, "reward pool"),
        ("weight transfer", 0.1, {"sync_seconds": 10.0}, "`weight_store`"),
    ],
)
@pytest.mark.parametrize("max_lag", [0, 2])
def test_the_slow_stage_is_named(tmp_path, stage, seconds, machines, setting, max_lag):
    run = virtual_run(tmp_path, taking(lambda _: seconds), machines, pools=POOLS, max_lag=max_lag, groups_per_step=2)
    finding = run.only("bottleneck")
    assert finding.text.startswith(f"The bottleneck is {stage}.") and setting in finding.text
    assert finding.severity == "info" and finding.text in run.log
    for row in run.metrics[1:]:
        waits = [value for key, value in row.items() if key.startswith("wait_seconds/")]
        assert sum(waits) == pytest.approx(row["seconds"])


@pytest.mark.parametrize(("every", "stage"), [(2, "evaluation"), (None, "the environment")])
def test_evaluation_is_the_bottleneck_only_if_it_recurs(tmp_path, every, stage):
    script = taking(lambda job: 50 if job.info.split == "eval" else 1)
    run = virtual_run(tmp_path, script, eval_data=QUESTIONS, eval_every=every, groups_per_step=2)
    assert run.only("bottleneck").text.startswith(f"The bottleneck is {stage}.")


def test_one_episode_that_times_out_twice_is_blamed_and_not_the_many_that_sample(tmp_path):
    def script(job):
        hangs = job.info.episode_id == "g0.0" and job.info.attempt < 2
        return Script([(10, 100 if hangs else 0)], job.info.index)

    options = {"task": {"timeout": 8}, "steps": 1, "groups_per_step": 64}
    run = virtual_run(tmp_path, script, {"token_seconds": 0.1}, **options)
    assert run.only("bottleneck").text.startswith("The bottleneck is failed attempts.")
    [row] = run.metrics
    assert row["straggler_seconds/sampling"] == pytest.approx(1, abs=0.11)
    assert row["straggler_seconds/retries"] == pytest.approx(row["wait_seconds/episodes"] - 1, abs=0.11)
    assert not run.warnings


@pytest.mark.parametrize(("limit", "stage"), [(None, "the sampler"), (2, "a free slot")])
def test_a_wait_for_a_slot_is_not_the_samplers(tmp_path, limit, stage):
    options = {"task": {"max_concurrent": limit}, "groups_per_step": 8}
    text = virtual_run(tmp_path, taking(lambda _: 0.1), {"token_seconds": 0.1}, **options).only("bottleneck").text
    assert text.startswith(f"The bottleneck is {stage}.") and ("`max_concurrent`" in text) == bool(limit)


@pytest.mark.parametrize("losses", [1, 12])
def test_work_that_is_lost_with_a_worker_is_not_the_samplers(tmp_path, losses):
    class Losing(Timed):
        def start_rollouts(self, jobs):
            super().start_rollouts(jobs)
            if int(jobs[0].group[1:]) < losses:
                self.agenda.after(0.5, lambda: self.lose(jobs))

        def lose(self, jobs):
            self.events.append(Restarted("An agent worker died.", len(jobs)))
            for job in jobs:
                self.stop(job.info.episode_id)
                self.agenda.after(20, lambda job=job: self.begin(job))

    options = {"runtime": Losing, "groups_per_step": 1, "group_size": 16, "max_lag": 0}
    run = virtual_run(tmp_path, taking(lambda _: 0), {"token_seconds": 0.1}, **options)
    assert run.only("bottleneck").text.startswith("The bottleneck is lost workers.")
    assert run.metrics[0]["straggler_seconds/restarts"] == pytest.approx(20.5)
    assert run.warnings == ({"restarts"} if losses > 1 else set())


@pytest.mark.parametrize(("every", "warns"), [(2, True), (20, False)])
def test_many_retries_are_reported_though_every_episode_succeeds(tmp_path, every, warns):
    def script(job):
        fails = not job.info.attempt and job.info.seed % every == 0
        return Script([(1, 1.0)], None if fails else job.info.index, retryable=True)

    run = virtual_run(tmp_path, script, groups_per_step=8)
    assert sum(row["retries"] for row in run.metrics) and not any(row["failed"] for row in run.metrics)
    assert run.warnings == ({"retries"} if warns else set())
    assert ("commonest cause is 'The environment failed.'" in run.log) == warns


def test_without_pools_the_advice_is_to_stop_taking_turns(tmp_path):
    run = virtual_run(tmp_path, taking(lambda _: 0.1), {"update_seconds": 10.0}, steps=2)
    assert "take turns on one device" in run.only("bottleneck").text
    assert run.log.count("The bottleneck is the learner.") == 1


@pytest.mark.parametrize(("max_lag", "drifts"), [(1, False), (12, True)])
def test_a_slow_task_that_is_overtaken_drifts_from_its_weight(tmp_path, max_lag, drifts):
    script = taking(lambda job: 100 if job.task == "slow" else 1)
    run = virtual_run(tmp_path, script, tasks=["fast", "slow"], steps=20, groups_per_step=4, max_lag=max_lag)
    texts = [finding.text for finding in run.findings if finding.kind == "task_mix"]
    assert bool(texts) == drifts
    if drifts:
        assert texts[0].startswith("Task 'slow' had") and "asks for 50%" in texts[0] and "`max_lag`" in texts[0]
