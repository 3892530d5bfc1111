"""What a worker was dealt, against what torch finds."""

import pytest
import torch

from rollwright.model import loading
from rollwright.model.loading import default_device, load_policy_model
from rollwright.sampler import decode
from rollwright.sampler.decode import Decoder
from rollwright.types.errors import SettingsError

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="For a machine with no usable GPU")


def test_a_worker_that_was_dealt_a_gpu_does_not_train_on_the_cpu(tiny, monkeypatch):
    monkeypatch.setenv("ROLLWRIGHT_GPUS", "1")
    with pytest.raises(SettingsError, match=r"was given 1 GPU.*(built without CUDA|cannot use CUDA)"):
        load_policy_model(tiny(), precision="fp32")
    monkeypatch.setenv("ROLLWRIGHT_GPUS", "0")
    assert load_policy_model(tiny()).device.type == "cpu"


@pytest.mark.parametrize("cause", ["The NVIDIA driver on your system is too old", "no kernel image is available", None])
def test_the_cause_is_named(monkeypatch, cause):
    def ones(size, device):
        if cause:
            raise RuntimeError(f"{cause}\nmore")
        return torch.zeros(size)

    monkeypatch.setenv("ROLLWRIGHT_GPUS", "2")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.raises(SettingsError, match=cause or "torch sees 1"):
        default_device()


@pytest.mark.parametrize(("asked", "expected"), [("", 2), ("4", 4)])
def test_threads_keep_to_the_containers_quota_unless_a_number_was_set(tiny, monkeypatch, asked, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(loading, "usable_cpus", lambda: 2)
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        loading.read_policy_model(tiny(), "fp32", low_precision=False)
        assert torch.get_num_threads() == expected
    finally:
        torch.set_num_threads(before)


def test_the_cache_takes_a_quarter_of_the_containers_free_memory(tiny, monkeypatch):
    monkeypatch.setattr(decode, "available_memory", lambda: 4_000_000)
    token_bytes = 4 * (32 + 2 * 2 * 2 * 8)  # A hidden state, and keys and values of 2 heads in 2 layers.
    assert Decoder(load_policy_model(tiny(), frozen=True), None).capacity == 1_000_000 // (token_bytes + 1024)
