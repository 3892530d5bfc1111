"""Steps that take minutes, in the real loop on virtual time. tests/integration/test_findings.py has a real one."""

import re

import pytest

from monitor.runs import QUESTIONS, Timed, virtual_run
from rollwright.monitor.diagnosis import Diagnosis
from rollwright.orchestrator.ports import GroupScored
from rollwright.store.entries import Kind
from simulation.virtual import Script

OPTIONS = {"steps": 1, "groups_per_step": 16, "group_size": 4, "max_lag": 0, "task": {"timeout": 10_000}}


def crawling(reward, seconds=20):
    """One group finishes every so many seconds."""
    return lambda job: Script([(184, seconds * (1 + int(re.findall(r"\d+", job.group)[-1]) % 16) - 1)], reward(job))


def waits(run):
    return list(map(int, re.findall(r"Still waiting after (\d+) s", run.log)))


def test_a_step_that_crawls_and_scores_nothing_is_reported_long_before_it_ends(tmp_path):
    run = virtual_run(tmp_path, crawling(lambda _: 0), **OPTIONS)
    assert waits(run) == [30, 60, 120, 240]
    assert "after 120 s: the step needs 10 more groups; under way: 10 of a; the oldest, g6 of a," in run.log
    assert (
        "Task 'a': 24 of 64 started episodes have finished, after 184 sampled tokens on average; 24 scored 0" in run.log
    )
    [warning] = re.findall("Warning: .*", run.log)
    assert "all 24 episodes that have been scored so far in step 1 got 0, after 184 sampled tokens" in warning
    assert warning.endswith("[flat_groups/a]") and run.log.index(warning) < run.log.index("after 240 s")
    assert run.only("flat_groups").active


def test_a_slow_run_that_is_healthy_is_described_and_less_often_after_its_first_step(tmp_path):
    run = virtual_run(tmp_path, crawling(lambda job: job.info.index / 3), **OPTIONS | {"steps": 2})
    assert waits(run) == [30, 60, 120, 240, 120, 240]
    assert run.log.count("24 scored 0.5 on average, from 0 to 1.") == 2
    assert [finding.kind for finding in run.findings] == ["bottleneck"]


def test_the_few_episodes_that_give_up_at_once_are_not_taken_for_all(tmp_path):
    def script(job):
        return Script([(5, 200 if job.info.index else 1)], bool(job.info.index))

    run = virtual_run(tmp_path, script, **OPTIONS | {"group_size": 8, "steps": 3})
    assert "16 of 128 started episodes have finished" in run.log and not run.warnings


def test_a_finding_that_its_step_refutes_ends_and_is_not_raised_again(tmp_path):
    def script(job):
        return Script([(5, 200 if job.info.index > 1 else 1)], job.info.index > 1)

    run = virtual_run(tmp_path, script, **OPTIONS | {"steps": 3})
    assert run.log.count("Warning: ") == 1 and not run.only("flat_groups").active


def test_the_first_evaluation_is_described_apart_from_the_training_episodes(tmp_path):
    script = crawling(lambda job: job.info.index if job.info.split == "train" else 0)
    run = virtual_run(tmp_path, script, eval_data=QUESTIONS * 3, eval_samples=2, **OPTIONS)
    assert "after 120 s: evaluating, 12 of 30 episodes done.\n" in run.log and "12 scored 0 each" in run.log
    [warning] = re.findall("Warning: .*", run.log)
    assert "so far in the evaluation at step 0 got 0" in warning


@pytest.mark.parametrize(
    ("reward", "kind"),
    [(lambda _: 0, "filtered_groups"), (lambda job: job.info.index % 2, "filtered_groups"), (lambda _: 1, "solved")],
)
def test_a_filter_that_rejects_everything_is_reported_while_groups_keep_finishing(tmp_path, reward, kind):
    options = OPTIONS | {"groups_per_step": 2, "group_filter": lambda group: group[0].group.endswith("r12")}
    run = virtual_run(tmp_path, lambda job: Script([(5, 7)], reward(job)), **options)
    assert "`group_filter` rejected 8 of 8 groups" in run.log
    assert run.log.index(f"[{kind}/a]") < run.log.index("after 60 s")


@pytest.mark.parametrize(("retryable", "kind"), [(False, "failing_task"), (True, "retries")])
def test_failures_come_with_their_commonest_cause(tmp_path, retryable, kind):
    def script(job):
        fails = job.info.index and not job.info.attempt
        return Script([(5, 1 if fails else 100)], None if fails else job.info.index, retryable, "error")

    run = virtual_run(tmp_path, script, **OPTIONS)
    assert re.search(
        rf"Warning: Task 'a': 48 .* all with a cause like 'The environment failed.'.* \[{kind}/a\]", run.log
    )


def test_rewards_that_are_still_to_come_from_the_group_are_not_taken_for_zeros(tmp_path):
    class Ranking(Timed):
        def score_group(self, episodes):
            for place, episode in enumerate(episodes):
                episode.reward = place / 3
            self.agenda.after(100, lambda: self.events.append(GroupScored(episodes)))

    options = OPTIONS | {"runtime": Ranking, "task": {"group_reward": lambda episodes: [0] * len(episodes)}}
    run = virtual_run(tmp_path, lambda _: Script([(5, 1)], 0), **options)
    assert "64 of 64 started episodes have finished, after 5 sampled tokens on average. [" in run.log
    assert not run.warnings


def test_quick_failures_in_a_later_step_are_not_taken_for_a_task_that_earlier_steps_showed_to_work(tmp_path):
    def script(job):
        succeeds = job.info.index > 1
        is_slow = succeeds and int(job.group[1:]) >= 32
        return Script([(5, 200 if is_slow else 1)], succeeds)

    run = virtual_run(tmp_path, script, **OPTIONS | {"steps": 3})
    assert "32 scored 0 each" in run.log and not run.warnings


@pytest.mark.parametrize(("pause", "times"), [(10, 1), (50, 2)])
def test_a_finding_that_is_soon_back_is_not_said_again(pause, times):
    diagnosis, said = Diagnosis({}), []
    for step, ess in enumerate([0.1] * 5 + [1] * pause + [0.1] * 5, start=1):
        said += diagnosis.read(Kind.STEP, {"metrics": {"step": step, "ess": ess}})
    assert len(said) == len(diagnosis.findings()) == times and diagnosis.findings()[-1].active


def test_a_first_step_whose_replies_were_all_cut_off_for_nothing_is_enough():
    diagnosis = Diagnosis({"tasks": [{"name": "t", "max_tokens": 48}]})
    counts = {"groups/t": 8, "flat_groups/t": 8, "replies/t": 64, "cut_off_replies/t": 63}
    first, second, third = (diagnosis.read(Kind.STEP, {"metrics": {"step": n, **counts}}) for n in (1, 2, 3))
    assert [finding.name for finding in first + second] == ["truncated_replies/t"]
    assert "cut off by `max_tokens`, which is the likely cause" in third[0].text
