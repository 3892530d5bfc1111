"""The comparison with TRL reports what was run, and refuses runs that did different work."""

import importlib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from jinja2 import Template

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    report, timing, tool_agent, workloads = map(
        importlib.import_module, ["report", "timing", "tool_agent", "workloads"]
    )

STEP = timing.Step(seconds=1.0, ended_at=0.0, flat_tokens=27_000, sampled_tokens=576, any_flat_group=False, rows=24)


def result(peak_bytes=1e9, **changes):
    return report.Result([replace(STEP, **changes)], peak_bytes, first_step_seconds=5.0)


def test_ratios_are_taken_within_each_pair_of_runs():
    trl = [result(4e9, seconds=40), result(5e9, seconds=60), result(8e9, seconds=90)]
    ours = [result(3e9, seconds=20), result(2e9, seconds=10), result(2e9, seconds=18)]
    row = report.table({"maths": {"TRL": trl, "ours": ours}}, {"maths": 4.0}).splitlines()[-1]
    assert row.split(" | ")[2:7] == [
        "18.0 (10.0-20.0)",
        "5.00x (2.00x-6.00x)",
        "4.5x (2.5x-5.0x)",
        "2.00 (2.00-3.00)",
        "40% (25%-75%)",
    ]


@pytest.mark.parametrize(
    ("trl", "ours", "reason"),
    [
        ({}, {"sampled_tokens": 540}, "only 93.8% of TRL's sampled tokens"),
        ({}, {"flat_tokens": 25_000}, "only 92.6% of TRL's flat tokens"),
        ({"sampled_tokens": 96}, {}, "both should do the same work"),
        ({}, {"rows": 23}, "did not train 24 rows"),
        ({"rows": 4}, {}, "did not train 24 rows"),
        ({"compiled_graphs": 1}, {}, "compiled during a timed step"),
        ({}, {"any_flat_group": True}, "equal rewards"),
    ],
)
def test_one_unfair_run_is_objected_to(trl, ours, reason):
    runs = {"TRL": [result(), result(**trl)], "ours": [result(), result(**ours)]}
    (objection,) = report.objections({"tool-agent": runs})
    assert "run 2" in objection
    assert reason in objection


def test_rollwright_may_do_more_where_trl_is_handed_a_turn():
    assert not report.objections({"agent": {"TRL": [result(sampled_tokens=150)], "ours": [result(rows=32)]}})


@pytest.mark.parametrize("reply", ["", "first think, then act: refund(7)"])
def test_no_prompt_of_the_tool_agent_extends_the_turn_before_it(reply):
    example = workloads.load("tool-agent").example(0)
    messages, prompts = list(example.prompt), []
    for observation in example.observations[0]:
        prompts.append(Template(tool_agent.TEMPLATE).render(messages=messages, add_generation_prompt=True))
        messages += [{"role": "assistant", "content": reply}, observation]
    assert len(prompts) == 6
    assert not any(later.startswith(earlier) for earlier, later in pairwise(prompts))
    assert "first think" not in prompts[-1]
    assert prompts[-1].count("refund(7)") == (5 if reply else 0)


def test_each_episode_of_the_tool_agent_reads_its_own_observations():
    workload = workloads.load("tool-agent")
    texts = [each["content"] for step in (0, 1) for episode in workload.example(step).observations for each in episode]
    assert len(set(texts)) == 2 * 4 * 6
