import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from simulation.harness import Simulation
from simulation.scenario import RATES

_SEEDS, _PARTS = 300, 3
_SITUATIONS = [
    "ended by a callback",
    "ended by patience",
    "episode cancelled",
    "episode that outran its cancellation",
    "failed group played again at a resume",
    "failure left out",
    "failure that counts",
    "group aborted",
    "group cancelled at an early end",
    "group dropped for changed settings",
    "group filtered",
    "group grown",
    "hopeless task",
    "memory read after a resume",
    "pick after a resume",
    "reply across an update",
    "retry",
    "run with no resume",
    "step learned again",
    "stop with a checkpoint",
    "token at the bound",
    "wait for a slot",
    "waiting episode cancelled",
    "weights served before their step's result",
]


@pytest.mark.parametrize("part", range(_PARTS))
def test_random_runs_with_every_kind_of_fault_pass_all_checks(part):
    counts = Counter()
    for seed in range(part, _SEEDS, _PARTS):
        try:
            counts += Simulation.of_seed(seed).run().counts
        except Exception as error:
            error.add_note(f"Replay it with: python benchmarks/simulate.py --seed {seed}")
            raise
    assert [kind for kind in [*RATES, *_SITUATIONS] if not counts[kind]] == []


def test_a_power_cut_does_not_undo_a_step_that_a_resume_has_built_on():
    lives = Simulation.of_seed(6931).run().lives
    assert lives[1].power_cut and len(lives[2].before.steps) >= len(lives[1].before.steps) > 0


def test_a_seed_replays_exactly_in_any_process():
    seeds = range(8)
    code = f"from simulation.harness import Simulation\nfor s in {seeds}: print(Simulation.of_seed(s).run().trace())"
    here = "".join(Simulation.of_seed(seed).run().trace() + "\n" for seed in seeds)
    assert "END crashed" in here
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    for hash_seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed, "PYTHONPATH": path}
        there = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True, timeout=120)
        assert there.splitlines() == here.splitlines()
