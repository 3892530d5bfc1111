import math
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollwright as rw
from monitor.findings import diagnose
from rollwright.config.settings import parse_settings
from rollwright.monitor.reporter import reporting
from rollwright.orchestrator.metrics import symptoms
from rollwright.store.folder import RunFolder
from rollwright.store.journal import JournalWriter
from rollwright.types.episode import Episode, Span
from rollwright.types.turn import Turn

SETTINGS = {"tasks": [{"name": "t"}, {"name": "u"}]}
KEYS = [*symptoms([Episode(id="e", task="t", example={}, group="g")], {}), "step", "reward/t", "ess", "logprob_gap"]
KEYS += ["lag_mean", "wait_seconds/learner", "wait_seconds/episodes", "episode_seconds/reward"]


def steps(key, values, start=1):
    return [{"step": step, key: value} for step, value in enumerate(values, start)]


@settings(max_examples=40)
@given(
    st.lists(st.dictionaries(st.sampled_from(KEYS), st.sampled_from([None, math.nan, math.inf, 0, 1, 50])), max_size=12)
)
def test_missing_and_broken_metrics_are_passed_over(rows):
    assert not any(word in f.text.split() for f in diagnose(rows, SETTINGS) for word in ("nan", "inf", "nan%"))
    assert diagnose([dict.fromkeys(row, math.nan) for row in rows], {}) == []


def test_a_finding_does_not_flicker_at_its_threshold_but_can_begin_anew():
    values = ([0.45] * 4 + [0.55] * 4) * 3 + [1.0] * 48 + [0.2] * 4
    spans = [(f.first_step, f.last_step, f.active) for f in diagnose(steps("ess", values), {})]
    assert spans == [(4, 25, False), (75, 76, True)]


@pytest.mark.parametrize("values", [[1e-7] * 8 + [1e-5] * 8, [0.004] * 8 + [0.015] * 8, [0.01] * 8 + [1] + [0.01] * 8])
def test_rounding_and_a_lone_spike_are_no_growing_gap(values):
    assert diagnose(steps("logprob_gap", values), {}) == []


def test_a_resume_says_a_finding_again_only_if_it_begins_anew(tmp_path):
    folder, task = RunFolder(tmp_path), rw.Task("t", data=[{}], reward="math")
    with closing(folder):
        folder.begin(parse_settings({"model": "owner/name", "out": tmp_path, "tasks": task}), {})
    said = []
    for start, values in ((1, [0.2] * 5), (6, [0.2] * 5), (11, [1.0] * 45 + [0.2] * 5)):
        with (
            closing(JournalWriter(folder.journal_path)) as journal,
            reporting(folder, 60, start > 1, journal) as reporter,
        ):
            for metrics in steps("ess", values, start):
                journal.add_step(metrics, {})
                reporter.step(metrics)
        said.append(folder.log_path.read_text().count("Warning: The effective sample size"))
    assert said == [1, 1, 2]


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"tool_calls": [{"function": {"name": "f", "arguments": "{}"}}], "info": {"tool_errors": 1}}, (1, 0)),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "[1]"}}]}, (1, 1)),
        ({"tool_calls": [{"function": {"name": "f", "arguments": "{oops"}}]}, (1, 1)),
        ({"text": '```json\n{"name": "f", "arguments": {}}\n```'}, (1, 1)),
        ({"text": '<tool_call>{"na', "finish_reason": "length"}, (0, 0)),
        ({"text": '{"name": "Ada", "age": 36}'}, (0, 0)),
    ],
)
def test_what_counts_as_an_unparsed_call(fields, counts):
    turn = Turn(prompt_ids=[], token_ids=[], logprobs=[], versions=[], **fields)
    metrics = symptoms([Episode(id="e", task="t", example={}, group="g", turns=[turn])], {})
    assert (metrics["calling_replies/t"], metrics["unparsed_replies/t"]) == counts


def test_phases_are_those_of_a_groups_slowest_episode_with_concurrent_calls_counted_once():
    slow = [Span("sampling", 0, 3), Span("sampling", 1, 2), Span("sampling", 2, 4), Span("reward", 4, 9)]
    episodes = [Episode(id="e", task="t", example={}, group="g", timeline=t) for t in ([Span("waiting", 0, 8)], slow)]
    phases = {key: value for key, value in symptoms(episodes, {}).items() if key.startswith("episode_seconds/")}
    assert phases == {"episode_seconds/sampling": 4, "episode_seconds/reward": 5}
