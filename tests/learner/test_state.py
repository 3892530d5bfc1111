import json
import os
import resource
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from flat_reference import plain_model, random_groups, train_episodes
from rollwright.learner import checkpoint
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.forward import Critic
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.model.model import MODULUS, checksum
from rollwright.model.saving import save_model
from rollwright.types.errors import RunError


def fresh(folder, **options):
    return Learner(load_policy_model(folder, **options), micro_batch_tokens=20)


def feed(learner, seed):
    for group in random_groups(seed):
        learner.add(train_episodes(group))
    return learner


def untimed_step(learner):
    result = learner.finish_step(0.01)
    return result.metrics | {"learner_seconds": 0}, result.advantages, result.notes


def assert_same(one, other):
    ours, theirs = (each.policy_model.trainable() | each.optimizer.moments() for each in (one, other))
    assert ours.keys() == theirs.keys()
    assert all(ours[name].equal(theirs[name]) for name in ours)
    assert (one.version, vars(one.scale)) == (other.version, vars(other.scale))


@contextmanager
def files_limited_to(size):
    """The kernel then fails a write halfway, as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("name", "precision", "lora"),
    [
        ("llama", "fp32", None),
        ("llama", "fp16", None),
        ("gpt2", "bf16", None),
        ("qwen3_moe", "fp32", None),
        ("qwen3_5", "fp32", None),
        ("llama", "bf16", 4),
        ("gpt2", "fp16", 4),
        ("qwen3_moe", "fp32", 4),
    ],
)
def test_a_loaded_learner_goes_on_exactly_as_an_unbroken_one(tiny, tmp_path, monkeypatch, name, precision, lora):
    monkeypatch.setattr(checkpoint, "_SHARD_BYTES", 20_000)
    unbroken, saved, loaded = (fresh(tiny(name), precision=precision, lora=lora) for _ in range(3))
    for learner in (unbroken, saved):
        learner.scale.lower()
        feed(learner, 0).finish_step(0.01)
    feed(saved, 1).work()
    assert saved.has_work
    save_learner(saved, tiny(name), tmp_path)
    load_learner(loaded, tmp_path)
    assert_same(loaded, unbroken)
    expected = untimed_step(feed(unbroken, 1))
    assert untimed_step(saved) == untimed_step(feed(loaded, 1)) == expected
    assert_same(saved, unbroken)
    assert_same(loaded, unbroken)


@pytest.mark.parametrize("steps", [0, 1])
def test_weights_that_have_no_moments_yet_get_none(tiny, tmp_path, steps):
    saved, loaded = fresh(tiny()), fresh(tiny())
    late = saved.policy_model.trainable()["model.norm.weight"].requires_grad_(False)
    for _ in range(steps):
        feed(saved, 0).finish_step(0.01)
    late.requires_grad_(True)
    save_learner(saved, tiny(), tmp_path)
    load_learner(loaded, tmp_path)
    assert "model.norm.weight/step" not in loaded.optimizer.moments()
    assert untimed_step(feed(saved, 1)) == untimed_step(feed(loaded, 1))
    assert_same(saved, loaded)


@pytest.mark.parametrize("lora", [None, 4])
def test_a_checkpoint_is_a_model_that_transformers_or_peft_loads(tiny, tmp_path, lora):
    learner = fresh(tiny(), lora=lora)
    feed(learner, 0).finish_step(0.01)
    save_learner(learner, tiny(), tmp_path)
    model = PeftModel.from_pretrained(plain_model(tiny()), tmp_path).get_base_model() if lora else plain_model(tmp_path)
    assert all(
        model.get_parameter(name).equal(weight.cpu()) for name, weight in learner.policy_model.trainable().items()
    )
    assert (tmp_path / "model.safetensors").exists() == (not lora)


@pytest.mark.parametrize("name", ["model.safetensors", "learner/optimizer-00000.safetensors", "learner/state.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + b"123456789"])
def test_a_damaged_checkpoint_is_named_with_the_way_out(tiny, tmp_path, name, damage):
    learner = fresh(tiny())
    feed(learner, 0).finish_step(0.01)
    save_learner(learner, tiny(), tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(RunError, match=r"(?s)delete that folder.*earlier checkpoint") as caught:
        load_learner(fresh(tiny()), tmp_path)
    assert str(tmp_path) in str(caught.value)


REORDERINGS = {
    "transposed": lambda matrix: matrix.T,
    "rows swapped": lambda matrix: matrix[[1, 0, *range(2, len(matrix))]],
    "columns rolled": lambda matrix: matrix.roll(1, 1),
    "negated": lambda matrix: -matrix,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_sees_order_and_shape_but_not_layout_or_sharding(dtype):
    matrix = torch.randn(6, 6, generator=torch.Generator().manual_seed(0)).to(dtype)
    others = [change(matrix) for change in REORDERINGS.values()] + [matrix.view(4, 9), matrix.view(-1)]
    assert len({checksum(each) for each in [matrix, *others]}) == 1 + len(others)
    assert checksum(matrix.T.contiguous().T) == checksum(matrix)
    assert sum(checksum(matrix[first : first + 4], first) for first in (0, 4, 8)) % MODULUS == checksum(matrix)


def rewrite(path, name, change):
    tensors = load_file(path)
    save_file(tensors | {name: change(tensors[name]).contiguous()}, path, {"format": "pt"})


@pytest.mark.parametrize(
    ("file", "name", "change"),
    [
        *(("model.safetensors", "model.layers.0.self_attn.q_proj.weight", change) for change in REORDERINGS.values()),
        ("learner/optimizer-00000.safetensors", "model.norm.weight/exp_avg", lambda moment: moment.flip(0)),
        ("learner/critic.safetensors", "head", lambda head: head.flip(0)),
    ],
)
def test_a_checkpoint_whose_values_have_moved_is_refused(tiny, tmp_path, file, name, change):
    critic = {"gamma": 1.0, "lam": 1.0, "value_weight": 1.0, "value_lr": 0.1}
    saved, loaded = fresh(tiny()), fresh(tiny())
    feed(saved, 0).finish_step(0.01)
    saved.critic, loaded.critic = (Critic(each.policy_model, **critic) for each in (saved, loaded))
    saved.critic.head.data.copy_(torch.arange(33))
    save_learner(saved, tiny(), tmp_path)
    load_learner(loaded, tmp_path)
    rewrite(tmp_path / file, name, change)
    with pytest.raises(RunError, match=f"{name} is not what was saved"):
        load_learner(loaded, tmp_path)


@pytest.mark.parametrize("lora", [None, 4])
def test_a_checkpoint_of_format_1_loads_and_is_still_checked(tiny, tmp_path, lora):
    saved, loaded = fresh(tiny(), lora=lora), fresh(tiny(), lora=lora)
    feed(saved, 0).finish_step(0.01)
    save_learner(saved, tiny(), tmp_path)
    tensors = saved.policy_model.trainable() | saved.optimizer.moments()
    sums = {name: int(t.detach().cpu().numpy().view(np.int32).sum(dtype=np.int32)) for name, t in tensors.items()}
    files = ["optimizer-00000.safetensors"]
    old = {"version": 1, "loss_scale": 1.0, "good_steps": 1, "optimizer_files": files, "checksums": sums}
    (tmp_path / "learner" / "state.json").write_text(json.dumps(old | {"distributed": False}))
    load_learner(loaded, tmp_path)
    assert_same(saved, loaded)
    rewrite(tmp_path / "learner" / files[0], list(tensors)[-1], lambda moment: moment + 1)
    with pytest.raises(RunError, match="is not what was saved"):
        load_learner(loaded, tmp_path)


@pytest.mark.parametrize("size", [100, 20_000, 100_000], ids=["config", "weights", "moments"])
def test_a_failed_write_is_explained_and_leaves_no_partial_file(tiny, tmp_path, size):
    learner = fresh(tiny())
    feed(learner, 0).finish_step(0.01)
    with pytest.raises(RunError, match=r"File too large.*same command resumes") as caught, files_limited_to(size):
        save_learner(learner, tiny(), tmp_path)
    assert str(tmp_path) in str(caught.value)
    assert not os.listdir(tmp_path)


def test_a_failed_write_of_the_model_keeps_the_earlier_one(tiny, tmp_path):
    policy_model = load_policy_model(tiny())
    save_model(policy_model, tiny(), tmp_path / "model")
    with pytest.raises(RunError, match=r"model: .*File too large"), files_limited_to(20_000):
        save_model(policy_model, tiny(), tmp_path / "model")
    assert os.listdir(tmp_path) == ["model"]
    assert plain_model(tmp_path / "model").lm_head.weight.equal(policy_model.head.weight.cpu())
