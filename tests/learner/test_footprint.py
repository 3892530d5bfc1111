"""A run that cannot fit is refused from the model's config alone."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import Qwen3Config

from colocated import Colocated
from flat_reference import random_groups, train_episodes
from rollwright.algorithms.algorithm import Objective
from rollwright.config.settings import Settings
from rollwright.learner import capacity
from rollwright.learner.capacity import check_fits
from rollwright.learner.checkpoint import save_learner
from rollwright.learner.footprint import MemoryLayout, count_weights
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.saving import save_model
from rollwright.orchestrator.learner_sync import LrSchedule
from rollwright.store.folder import RunFolder
from rollwright.store.resume import JournalState
from rollwright.store.storage import Storage
from rollwright.types.errors import SettingsError
from rollwright.types.step import DiskPlan

SHARED = MemoryLayout(sampler=True)


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3-8b")
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "vocab_size": 151936}
    Qwen3Config(**sizes, num_attention_heads=32, num_key_value_heads=8, head_dim=128).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def check(qwen3_8b, monkeypatch):
    def run(layout=SHARED, gigabytes=80, training=True, disk=None, host=64, **options):
        monkeypatch.setattr(capacity, "default_device", lambda: torch.device("cuda"))
        monkeypatch.setattr(capacity, "available_memory", lambda: int(host * 1e9))
        monkeypatch.setattr(capacity, "device_memory", lambda _: int(gigabytes * 1e9))
        settings = Settings.model_construct(model=qwen3_8b, **{"precision": "bf16"} | options)
        check_fits(settings, layout, training=training, disk=disk)

    return run


def test_qwen3_8b_is_refused_on_80_gb_with_the_sum_and_with_what_fits(check):
    with pytest.raises(SettingsError) as caught:
        check()
    for part in ("8,190,735,360 weights", "147.4 GB", "65.5 GB for AdamW's moments", "has 80.0 GB"):
        assert part in str(caught.value)
    assert "`lora = 16` (17.2 GB)" in str(caught.value) and "`replicas = 3`" in str(caught.value)
    assert "cache_tokens" not in str(caught.value)
    check(lora=16)
    check(MemoryLayout(ranks=3))


@pytest.mark.parametrize(
    ("options", "bytes_per_weight"),
    [
        ({"layout": MemoryLayout(ranks=2)}, 8),
        ({"layout": MemoryLayout(offload=True, reference=True)}, 10),
        ({"training": False}, 2),
        ({"precision": "fp32"}, 16),
        ({"host": 128}, 10),
    ],
)
def test_only_a_device_below_the_sum_is_refused(check, options, bytes_per_weight):
    check(gigabytes=8.2 * bytes_per_weight, **options)
    with pytest.raises(SettingsError, match="needs at least"):
        check(gigabytes=8.18 * bytes_per_weight, **options)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("name", "precision", "lora"),
    [("llama", "bf16", None), ("qwen3_moe", "fp32", None), ("gpt2", "fp16", 16), ("mamba", "fp32", None)],
)
def test_the_sums_are_just_below_what_a_real_run_holds_and_writes(tiny, tmp_path, name, precision, lora):
    settings = Settings.model_construct(model=tiny(name), precision=precision, lora=lora, cache_tokens=100)
    engine = Colocated(settings, read_chat_spec(tiny(name)), objective=Objective(kl=0.1), inherited=1)
    learner = engine.learner
    learner.add(train_episodes(random_groups(0)[0]))
    while learner.has_work:
        learner.work()
    tensors = [weight.grad for weight in learner.policy_model.trainable().values()]
    engine.finish_step(0.01)
    tensors += learner.optimizer.moments().values()
    for policy_model in (learner.policy_model, learner.reference, engine.sampler.policy_model):
        tensors += policy_model.module.parameters()
    held = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors}.values())
    counted = count_weights(settings)
    assert 0.98 * held < sum(counted.memory(MemoryLayout(sampler=True, reference=True)).values()) <= held
    (tmp_path / "step").mkdir()
    save_learner(learner, tiny(name), tmp_path / "step")
    save_model(learner.policy_model, tiny(name), tmp_path / "model", tmp_path / "adapter")
    assert 0 <= size_of(tmp_path / "step") - counted.checkpoint_bytes < 30_000
    assert 0 <= size_of(tmp_path / "model") - counted.model_bytes < 30_000


@pytest.mark.parametrize(
    ("new", "keep", "old", "gigabytes"),
    [(1, 2, 0, 98.3 + 16.4), (10, 2, 0, 3 * 98.3), (2, 5, 0, 2 * 98.3 + 16.4), (10, 2, 2, 98.3), (0, 2, 2, 16.4)],
)
def test_checkpoints_that_cannot_fit_the_disk_are_refused(check, tmp_path, monkeypatch, new, keep, old, gigabytes):
    out = tmp_path / "runs" / "new"
    for step in range(old):
        (folder := out / "checkpoints" / f"step-{step:06d}").mkdir(parents=True)
        with (folder / "sparse").open("wb") as file:
            file.truncate(98_300_000_000)
    disk = DiskPlan(checkpoints_path=out / "checkpoints", model_path=out / "model", checkpoints=new, keep=keep)
    usage = SimpleNamespace(total=10**12, free=int((gigabytes + 0.1) * 1e9))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    check(MemoryLayout(ranks=8), disk=disk)
    usage.free -= 10**9
    with pytest.raises(SettingsError, match=rf"needs at least {gigabytes:.1f} GB more of the disk") as caught:
        check(MemoryLayout(ranks=8), disk=disk)
    assert ("`keep_checkpoints = 1`" in str(caught.value)) == (new > 1 and not old)


@pytest.mark.parametrize(
    ("new", "has_one", "gigabytes"), [(1, False, 98.3 + 3 * 16.4), (1, True, 98.3 + 2 * 16.4), (10, False, 311.3)]
)
def test_the_disk_must_hold_a_new_best_model_beside_the_old(check, tmp_path, monkeypatch, new, has_one, gigabytes):
    if has_one:
        (tmp_path / "best").mkdir()
    paths = {f"{name}_path": tmp_path / name for name in ("checkpoints", "model", "best")}
    usage = SimpleNamespace(total=10**12, free=int((gigabytes + 0.2) * 1e9))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    check(MemoryLayout(ranks=8), disk=DiskPlan(**paths, checkpoints=new, keep=2))
    usage.free -= 10**9
    with pytest.raises(SettingsError, match=r"best models of 16\.4 GB each"):
        check(MemoryLayout(ranks=8), disk=DiskPlan(**paths, checkpoints=new, keep=2))


@pytest.mark.parametrize(("done", "every", "expected"), [(0, None, 1), (0, 5, 2), (0, 3, 4), (6, 3, 2), (9, 1, 1)])
def test_only_checkpoints_that_a_run_of_ten_steps_is_sure_to_write_are_counted(tmp_path, done, every, expected):
    storage = Storage(RunFolder(tmp_path), JournalState(), LrSchedule(peak=1.0, steps=10), 2, print)
    storage.resumes_at = done
    assert storage.disk_plan(every).checkpoints == expected
