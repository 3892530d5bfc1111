"""The tests that need a GPU: `make test-gpu`. With `--rehearse`, those that can run on the CPU do so instead."""

import os

import pytest
import torch

# Several test processes compile at once, and each would start a compiler for every core.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="try the tests themselves on the CPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda_only: has no rehearsal")
    if config.getoption("rehearse"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise pytest.UsageError(
            f"There is no GPU that torch {torch.__version__} can use, so nothing was tested. "
            "`--rehearse` tries the tests themselves on the CPU."
        )


def pytest_runtest_setup(item):
    if item.config.getoption("rehearse") and item.get_closest_marker("cuda_only"):
        pytest.skip("Needs a GPU")


def pytest_terminal_summary(terminalreporter, config):
    rehearsed = config.getoption("rehearse")
    where = "A REHEARSAL on the CPU, which says nothing of a GPU" if rehearsed else torch.cuda.get_device_name()
    terminalreporter.write_line(f"{where}; torch {torch.__version__}.")
