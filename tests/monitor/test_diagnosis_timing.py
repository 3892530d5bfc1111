"""Faults of timing, in the real loop and scheduler on virtual time."""

import pytest

from monitor.runs import QUESTIONS, virtual_run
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
