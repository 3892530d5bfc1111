"""What a test needs to launch the real vLLM on a CPU. install.sh builds its interpreter."""

import os
from pathlib import Path

import pytest

# A launched server inherits these. The switches against phoning home are the launcher's own.
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
}
ENGINE_ARGS = {
    "enforce_eager": True,
    "max_model_len": 1024,
    "max_num_seqs": 32,
    "block_size": 32,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


def cpu_vllm(monkeypatch):
    """Sets the environment, and returns `python` and `engine_args` for a pool or for `open_engine`."""
    default = Path(__file__).parents[3] / ".venv-vllm/bin/python"
    python = Path(os.environ.get("ROLLWRIGHT_TEST_VLLM_PYTHON", default)).absolute()
    if not python.exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"There is no vLLM at {python}. Run tests/integration/vllm/install.sh .venv-vllm")
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    return {"python": str(python), "engine_args": dict(ENGINE_ARGS)}
