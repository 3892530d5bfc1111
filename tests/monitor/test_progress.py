import io
import re
import sys

import pytest

from rollwright.monitor.progress import Progress

STEP = {"step": 1, "reward": 0.5, "loss": 0.25, "entropy": None, "failed": 2, "truncated": 0, "reward/qa": 0.5}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def report(log_path):
    with Progress(log_path, 3) as progress:
        progress.status("waiting for [/sampler]")
        progress.evaluation({"step": 0, "reward": None, "episodes": 4})
        progress.step(STEP)
        progress.note("a [/bold] tag\n\x1b[2J \ud800")


LINES = [
    "eval at step 0  reward none  episodes 4",
    "step 1/3  reward 0.500  loss 0.2500  failed 2",
    "a [/bold] tag",
    r"\x1b[2J \ud800",
]


def logged(log_path):
    return [re.fullmatch(r"[\d-]{10} [\d:]{8} (.*)", line)[1] for line in log_path.read_text().splitlines()]


def test_a_pipe_and_the_log_get_plain_lines(tmp_path, capsys):
    report(tmp_path / "log")
    assert capsys.readouterr() == ("", "\n".join(LINES) + "\n")
    assert logged(tmp_path / "log") == LINES


def test_a_terminal_gets_a_live_bar_and_text_is_never_markup(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    report(tmp_path / "log")
    assert all(text in terminal.getvalue() for text in [*LINES, "waiting for [/sampler]", "━"])
    assert logged(tmp_path / "log") == LINES


def test_rewards_are_shown_by_task_and_part_when_there_are_several(tmp_path, capsys):
    with Progress(tmp_path / "log", 3) as progress:
        progress.step(STEP | {"reward/qa/right": 0.4, "reward/qa/format": 0.1, "reward/sums": 0.5})
    assert "(qa 0.500, qa/right 0.400, qa/format 0.100, sums 0.500)" in capsys.readouterr().err


def test_the_log_says_why_a_run_stopped(tmp_path):
    with pytest.raises(RuntimeError), Progress(tmp_path / "log", 3):
        raise RuntimeError("the sampler died")
    assert logged(tmp_path / "log") == ["Stopped by RuntimeError: the sampler died"]
