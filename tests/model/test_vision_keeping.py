"""A vision model in checkpoints, in its saved folder, and in processes apart."""
# ruff: noqa: F811 (fixtures are imported)

import json
import shutil
from pathlib import Path

import pytest
import torch

from flat_reference import make_group, train_episodes
from model.flat_vision import TALL, WIDE, Oracle, encodings, oracle  # noqa: F401
from rollwright.algorithms.algorithm import Objective
from rollwright.config.settings import Settings
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.hosting import build_learner
from rollwright.learner.learner import Learner
from rollwright.model import vision
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.model.parallelize import ProcessGroup
from rollwright.model.saving import save_model
from rollwright.model.vision import FeatureCache, VisionOptions
from rollwright.sampler.builtin import open_builtin
from rollwright.sampler.engine import Sampler
from sampler.contract import in_loop
from tiny_vision_models import reference_processor


def learn(learner, prompt, replies, lr=0.01):
    turns = [[prompt.turn(got.token_ids, logprobs=got.logprobs, versions=got.versions)] for got in replies]
    group = make_group(turns, range(len(turns)))
    for episode in group:
        episode.images = prompt.files
    learner.add(train_episodes(group))
    return learner.finish_step(lr).metrics


def sample(policy_model, prompt):
    return Sampler(sampling_copy(policy_model), str, cache_tokens=256).run_now(
        [prompt.request(seed=n) for n in range(2)]
    )


@pytest.mark.parametrize(
    ("oracle", "lora", "train"),
    [("idefics3", None, False), ("qwen2_5_vl", None, True), ("qwen2_5_vl", 2, False), ("qwen3_vl", None, False)],
    indirect=["oracle"],
)
def test_a_checkpoint_and_the_saved_model_see_as_the_trained_one(oracle, tmp_path, lora, train):
    args = {"do_image_splitting": False} if "idefics" in Path(oracle.folder).name else {"max_pixels": 256}
    options = {"lora": lora, "vision": VisionOptions(args, train)}
    learner, restored = (Learner(load_policy_model(oracle.folder, **options)) for _ in range(2))
    save_model(learner.policy_model, oracle.folder, tmp_path / "model", tmp_path / "adapter")
    prompt = Oracle(tmp_path / "model").prompt([5], TALL, [6])
    assert len(prompt.ids) < len(oracle.prompt([5], TALL, [6]).ids)
    learn(learner, prompt, sample(learner.policy_model, prompt))
    (tmp_path / "checkpoint").mkdir()
    save_learner(learner, oracle.folder, tmp_path / "checkpoint")
    load_learner(restored, tmp_path / "checkpoint")
    save_model(learner.policy_model, oracle.folder, tmp_path / "model", tmp_path / "adapter")
    got, saved = sample(restored.policy_model, prompt)[0], Oracle(tmp_path / "model")
    expected = saved.logprobs(saved.model(), prompt.turn(got.token_ids), prompt.files)
    assert got.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("oracle", ["idefics3"], indirect=True)
def test_the_processors_template_and_nested_settings_are_saved(oracle, tmp_path):
    source = Path(shutil.copytree(oracle.folder, tmp_path / "source"))
    oracle.processor.save_pretrained(source)
    assert "image_processor" in json.loads((source / "processor_config.json").read_text())
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "of the processor"}))
    policy_model = load_policy_model(str(source), vision=VisionOptions({"do_image_splitting": False}))
    save_model(policy_model, str(source), tmp_path / "model")
    saved = reference_processor(tmp_path / "model")
    assert (saved.chat_template, saved.image_processor.do_image_splitting) == ("of the processor", False)


@pytest.mark.parametrize(("oracle", "train"), [("qwen3_vl", False), ("idefics3", True)], indirect=["oracle"])
def test_the_reference_stays_the_initial_model_and_shares_frozen_features(oracle, encodings, train):
    values = {"model": oracle.folder, "train_vision": train, "activation_checkpointing": True, "tasks": []}
    learner = build_learner(Settings.model_construct(None, **values), Objective(kl=0.1), ProcessGroup())
    prompt, initial = oracle.prompt(WIDE, [6]), oracle.model()
    for _ in range(2):
        replies = sample(learner.policy_model, prompt)
        now = torch.tensor([value for got in replies for value in got.logprobs])
        before = torch.cat([oracle.logprobs(initial, prompt.turn(got.token_ids), prompt.files) for got in replies])
        assert learn(learner, prompt, replies)["kl"] == pytest.approx((now - before).mean().item(), abs=1e-4)
    assert train or encodings == [WIDE]


@pytest.mark.parametrize(
    ("oracle", "train", "precision"),
    [
        ("idefics3", False, "bf16"),
        ("qwen2_5_vl", True, "bf16"),
        ("qwen3_vl", False, "fp32"),
        ("qwen3_vl", True, "fp32"),
    ],
    indirect=["oracle"],
)
@in_loop
async def test_a_sampler_apart_takes_weights_and_shares_frozen_features(oracle, encodings, tmp_path, train, precision):
    options = {"precision": precision, "vision": VisionOptions(train=train, scratch=tmp_path)}
    learner, prompt = Learner(load_policy_model(oracle.folder, **options)), oracle.prompt([5], WIDE, [6])
    async with open_builtin(model=oracle.folder, cache_tokens=256, **options) as backend:
        for _ in range(2):
            replies = [await backend.generate(prompt.request(seed=seed), lambda _: None) for seed in range(2)]
            assert learn(learner, prompt, replies)["logprob_gap"] < (1e-4 if precision == "fp32" else 3e-2)
            await backend.stage(learner.version, sampling_copy(learner.policy_model).trainable())
            await backend.swap()
    assert len(encodings) == (4 if train else 1)


def test_the_cache_is_bounded_and_survives_bad_files(tmp_path, monkeypatch):
    monkeypatch.setattr(vision, "_MEMORY_BYTES", 8000)
    monkeypatch.setattr(vision, "_DISK_BYTES", 9000)
    encoded = []

    def read(features, digests):
        encoded.clear()
        for digest in digests:
            value = torch.full((1000,), float(ord(digest)))
            assert features.get(digest, lambda: encoded.append(digest) or value).equal(value)  # noqa: B023
        return "".join(encoded)

    assert read(FeatureCache(), "abacab") == "abcb"
    assert read(FeatureCache(tmp_path), "abc") == "abc"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "c"]
    (tmp_path / "c").write_bytes((tmp_path / "c").read_bytes()[:100])
    assert read(FeatureCache(tmp_path), "bca") == "ca"
    assert read(FeatureCache(tmp_path / "not" / "mounted"), "aa") == "a"
