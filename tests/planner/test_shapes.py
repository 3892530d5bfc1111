"""The episodes that are drawn from a task's table."""

from pathlib import Path
from statistics import fmean, pstdev

import pytest

from rollwright.orchestrator.groups import Group
from rollwright.planner.inputs import Hardware, Model, PlanFile, TaskShape
from rollwright.planner.workload import Shape


def groups(count, **table):
    shape = Shape(TaskShape(**{"name": "task", "prompt_tokens": 10, "reply_tokens": 5} | table))
    jobs = (Group(number=number, task="task", example={}, size=2).jobs(0, 1.0) for number in range(count))
    return [[shape.script(job.info) for job in group.values()] for group in jobs]


@pytest.mark.parametrize(("given", "mean", "sd"), [(7, 7, 0), ({"mean": 10, "sd": 5}, 10, 5), ([1, 1, 4], 2, 2**0.5)])
def test_draws_have_the_mean_and_the_spread_that_were_given(given, mean, sd):
    drawn = [script.setup_seconds for group in groups(1000, setup_seconds=given) for script in group]
    assert (fmean(drawn), pstdev(drawn)) == pytest.approx((mean, sd), rel=0.08)


def test_a_group_shares_its_prompt_and_its_flatness_but_not_its_failures():
    drawn = groups(1000, prompt_tokens={"mean": 100, "sd": 50}, flat_groups=0.3, failures=0.2)
    assert all(one.prompt == other.prompt and {one.reward, other.reward} != {0, 1} for one, other in drawn)
    assert fmean(one.reward == 0 for one, _ in drawn if one.reward is not None) == pytest.approx(0.3, abs=0.05)
    assert fmean(one.reward is other.reward is None for one, other in drawn) == pytest.approx(0.2**2, abs=0.02)


def test_an_episode_ends_when_its_context_is_full_unless_it_drops_its_history():
    table = {"turns": 50, "observation_tokens": 3, "max_context": 30}
    assert [turn.reply for turn in groups(1, **table)[0][0].turns] == [5, 5, 4]
    assert len(groups(1, **table, keeps_history=False)[0][0].turns) == 50


def test_the_manual_has_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "planner.md").read_text()
    keys = [key for table in (PlanFile, Hardware, Model, TaskShape) for key in table.model_fields]
    assert [key for key in keys if f"`{key}`" not in manual] == []
