import re
from pathlib import Path

import pytest

import rollwright as rw
from monitor.runs import QUESTIONS, virtual_run
from rollwright.config.findings import RUN_KINDS, TASK_KINDS
from simulation.virtual import Script

ALL = {"flat_groups/a", "flat_groups/b", "long_wait", "bottleneck"}


@pytest.mark.parametrize(
    ("silence", "gone"),
    [
        ([], set()),
        (["flat_groups/b"], {"flat_groups/b"}),
        (["flat_groups", "long_wait", "bottleneck"], ALL),
    ],
)
def test_what_is_silenced_is_in_neither_the_log_nor_the_findings(tmp_path, silence, gone):
    run = virtual_run(tmp_path, lambda _: Script([(1, 40)], 0), tasks="ab", silence=silence)
    assert set(re.findall(r" \[(\S+)\]$", run.log, re.MULTILINE)) == ALL - gone
    assert {finding.name for finding in run.findings} == ALL - gone - {"long_wait"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("flat", "no kind of finding.* The kinds are: bottleneck, entropy_collapse, .*flat_groups"),
        ("flat_groups/u", "no task is named 'u'. The tasks are: t"),
        ("low_ess/t", "about the whole run. Write 'low_ess'"),
    ],
)
def test_what_would_silence_nothing_is_refused_at_the_start(tmp_path, name, words):
    task = rw.Task("t", data=QUESTIONS, reward="math")
    with pytest.raises(rw.SettingsError, match=words):
        rw.train(model="owner/name", tasks=task, out=tmp_path / "run", silence=[name])
    assert not (tmp_path / "run").exists()


def test_the_manual_and_the_checks_have_the_kinds_that_can_be_silenced():
    root, kinds = Path(__file__).parents[2], {*TASK_KINDS, *RUN_KINDS}
    table = (root / "docs/diagnosis.md").read_text().partition("| Kind |")[2].partition("\n\n")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == kinds
    source = "".join(path.read_text() for path in (root / "src/rollwright/monitor").glob("*.py"))
    assert set(re.findall(r'(?:Symptom\(|_idle_symptom\(\s*evidence, )"(\w+)"', source)) == kinds
