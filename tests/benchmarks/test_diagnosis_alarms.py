"""Noisy runs that are healthy seldom get a warning, and those with a fault mostly do."""

import runpy
from pathlib import Path

import pytest

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "diagnosis.py"))
alarms, HEALTHY, FAULTY = (BENCHMARK[name] for name in ("alarms", "HEALTHY", "FAULTY"))


@pytest.mark.parametrize("name", HEALTHY)
def test_false_alarms_are_rare(name):
    runs = 150 if "held-out" in name else 25
    assert alarms(HEALTHY[name], runs) <= 0.03 * runs


@pytest.mark.parametrize("name", [name for name in FAULTY if name != "log-odds fall by 1, 30 examples"])
def test_clear_faults_are_found(name):
    assert alarms(FAULTY[name], 20) >= 16
