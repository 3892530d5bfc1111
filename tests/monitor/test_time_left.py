import io
import re
import sys
from itertools import accumulate

import pytest

from monitor.runs import QUESTIONS, virtual_run
from rollwright.monitor.diagnosis import Diagnosis
from rollwright.monitor.progress import Progress
from rollwright.store.entries import Kind, read_entries
from simulation.virtual import Script


@pytest.mark.parametrize("every", [None, 1, 4, 5])
def test_the_estimate_is_the_time_that_the_rest_takes_with_its_evaluations(tmp_path, every):
    def script(job):
        warming_up = 100 * (job.group == "g0")
        return Script([(1, 25 if job.info.split == "eval" else 9 + warming_up)], job.info.index)

    options = {"eval_data": QUESTIONS, "eval_every": every, "groups_per_step": 1, "max_lag": 0}
    run = virtual_run(tmp_path, script, {"update_seconds": 1.0}, **options)
    diagnosis, estimates = Diagnosis({}), []
    for kind, entry in read_entries(tmp_path / "journal", *Diagnosis.kinds):
        diagnosis.read(kind, entry)
        if kind is Kind.STEP:
            estimates.append(diagnosis.seconds_left())
    ends = list(accumulate(row["seconds"] for row in run.metrics))
    actual = [ends[-1] + 25 - end for end in ends]
    # The step after an evaluation is short, since its episodes were played meanwhile.
    assert estimates[1:] == pytest.approx(actual[1:], rel=0.2 if every else 1e-6)
    assert diagnosis.seconds_left() == 0
    assert len(re.findall(r"step \d+/12 .* left \d", run.log)) == 11


def test_a_resume_takes_the_new_length_and_keeps_the_old_pace_only_until_it_has_its_own():
    diagnosis = Diagnosis({})

    def step(number, seconds, waited):
        diagnosis.read(Kind.STEP, {"metrics": {"step": number, "seconds": seconds, "wait_seconds/episodes": waited}})

    diagnosis.read(Kind.OBSERVATION, {"type": "Plan", "steps": 10})
    assert diagnosis.seconds_left() is None
    step(1, 50, 50)
    step(2, 10, 10)
    assert diagnosis.seconds_left() == 80
    diagnosis.read(Kind.START, {"settings": {}})
    diagnosis.read(Kind.OBSERVATION, {"type": "Plan", "steps": 20})
    assert diagnosis.seconds_left() == 180
    step(3, 500, 1)
    assert diagnosis.seconds_left() == 170
    step(4, 2, 2)
    assert diagnosis.seconds_left() == 32


def test_steps_that_are_sampled_together_share_their_time():
    diagnosis, paces = Diagnosis({}), []
    diagnosis.read(Kind.START, {"settings": {"max_lag": 1}})
    diagnosis.read(Kind.OBSERVATION, {"type": "Plan", "steps": 100})
    for step, seconds in enumerate([60, 0, *[30, 0] * 7], start=1):
        diagnosis.read(Kind.STEP, {"metrics": {"step": step, "wait_seconds/episodes": seconds}})
        paces.append(diagnosis.seconds_left() / (100 - step))
    assert paces == [60, 30, 30] + [15] * 13


@pytest.mark.parametrize(("seconds", "text"), [(0.2, "0s"), (59.7, "1m00s"), (1500, "25m"), (7199, "2h00m")])
def test_how_a_step_line_says_it(capsys, seconds, text):
    Progress(None, 3).step({"step": 1, "reward": 1}, seconds)
    assert capsys.readouterr().err == f"step 1/3  reward 1.000  left {text}\n"


def test_the_bar_shows_it(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", terminal := type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    with Progress(None, 3) as progress:
        progress.expect(7520)
    assert "2h05m left" in terminal.getvalue()
