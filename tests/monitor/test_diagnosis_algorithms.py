"""The parts of an algorithm change what a symptom means."""

import pytest

import rollwright as rw
from monitor.findings import diagnose
from monitor.runs import real_run, virtual_run
from rollwright.types.values import derive_uniform
from simulation.virtual import Script


def test_a_supervised_run_raises_no_warning_and_gets_no_advice_on_sampling(tiny, tmp_path):
    data = [{"messages": [{"role": "user", "content": "say"}, {"role": "assistant", "content": "yes"}]}]
    task = rw.Task("t", "imitate", data=data)
    run = real_run(tmp_path, tiny("gentle"), [task], steps=9, loss="supervised", group_size=1, lr=1e-2)
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]
    assert [finding.kind for finding in run.findings] == ["bottleneck"]
    assert "sampler" not in run.only("bottleneck").text and "spare_episodes" not in run.log


@pytest.mark.parametrize(("loss", "kinds"), [("dppo", ["unparsed_tool_calls"]), ({"name": "supervised"}, [])])
def test_calls_in_given_replies_need_not_parse(loss, kinds):
    findings = diagnose(
        [{"calling_replies/t": 4, "unparsed_replies/t": 4}] * 8, {"tasks": [{"name": "t"}], "loss": loss}
    )
    assert [finding.kind for finding in findings] == kinds


def test_a_filter_that_rejects_most_of_a_task_is_told_from_one_that_does_its_job(tmp_path):
    def script(job):
        flat_share, flat_reward = {"hard": (0.95, 0), "easy": (0.95, 1), "fine": (0.4, 0)}[job.task]
        return Script([(10, 1)], flat_reward if derive_uniform(job.info.group_seed) < flat_share else job.info.index)

    run = virtual_run(tmp_path, script, tasks=["hard", "easy", "fine"], group_filter="dapo", groups_per_step=3, steps=8)
    assert sorted(finding.kind for finding in run.findings) == ["bottleneck", "filtered_groups", "solved"]
    assert run.only("solved").text.startswith("Task 'easy'")
    hard = [episode for episode in run.run.episodes() if episode.task == "hard"]
    rejected = len({episode.group for episode in hard if episode.status == "filtered"})
    text = run.only("filtered_groups").text
    assert f"'hard': `group_filter` rejected {rejected} of {rejected + 8} groups" in text and "partial credit" in text


def test_groups_that_a_selection_grows_are_no_drift_of_the_mix(tmp_path):
    def script(job):
        return Script([(10, 1)], float(job.info.index % (8 if job.task == "hard" else 2) == 0))

    hardness = {"name": "dars", "schedule": "hardness"}
    run = virtual_run(tmp_path, script, tasks=["hard", "easy"], selection=hardness, group_size=8, groups_per_step=2)
    assert run.metrics[-1]["episodes/hard"] >= 4 * run.metrics[-1]["episodes/easy"]
    assert not run.warnings


@pytest.mark.parametrize(
    ("settings", "advice"),
    [({}, "`precision`"), ({"passes": 4}, "`passes` (now 4)"), ({"replay": "rollout_replay"}, "`replay`")],
)
def test_a_low_effective_sample_size_without_lag_is_put_down_to_what_reuses_tokens(settings, advice):
    [finding] = diagnose([{"ess": 0.2, "lag_mean": 0}] * 4, settings)
    assert advice in finding.text and "`max_lag`" not in finding.text
