"""The CUDA sampler's attention kernel, as far as it can be tested with no GPU.

The checks run in processes of their own, since Triton is outside the environment and picks its interpreter on import.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = Path(__file__).parent / "triton_checks"
ROOT = Path(__file__).parents[2]
TRITON = ROOT / ".triton"


@pytest.mark.parametrize("checks", ["interpreted", "compiled"])
def test_the_kernel(checks, tmp_path):
    if not (TRITON / "triton").is_dir():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Needs Triton, on Linux: make triton")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TRITON), os.environ.get("PYTHONPATH")])),
        "TRITON_INTERPRET": str(int(checks == "interpreted")),
        "TRITON_CACHE_DIR": str(tmp_path / "cache"),
    }
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'files'}", CHECKS / f"{checks}.py"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
