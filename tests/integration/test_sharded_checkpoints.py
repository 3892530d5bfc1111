"""Adapters, quantised weights and multimodal models load into shards as into one process, and are saved alike."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from flat_reference import plain_model, random_groups, train_episodes
from learner.process_groups import on_ranks
from model.checkpoints import gap, peft_model, save_adapter, save_fp8, save_multimodal, trained, whole_model
from rollwright.learner import checkpoint_writer
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.model.parallelize import ONE_PROCESS, local
from rollwright.model.saving import save_model
from rollwright.types.errors import RunError
from rollwright.utils.model_source import pin_model


def test_each_rank_gets_its_rows_of_the_same_weights_in_16_bits(tiny, tmp_path):
    save_fp8(tiny("qwen3_moe"), tmp_path / "fp8")
    save_adapter(tmp_path / "fp8", tmp_path / "experts", plain_model(tiny("qwen3_moe")))
    save_adapter(tiny(), tmp_path / "dora", use_dora=True)
    save_adapter(tiny(), tmp_path / "ends", target_modules=["lm_head", "embed_tokens"], modules_to_save=["norm"])
    save_adapter(tiny("gpt2"), tmp_path / "conv1d", fan_in_fan_out=True)

    def weights(process_group):
        return {
            (kind, name): local(weight).clone()
            for kind in ("fp8", "experts", "dora", "ends", "conv1d")
            for name, weight in load_policy_model(
                str(tmp_path / kind), precision="bf16", frozen=True, process_group=process_group
            ).module.named_parameters()
        }

    whole, shards = weights(ONE_PROCESS), on_ranks(2, weights)
    assert whole.keys() == shards[0].keys()
    assert [key for key in whole if not torch.cat([rows[key] for rows in shards]).equal(whole[key])] == []


def test_two_ranks_train_resume_and_save_as_one_process_does(tiny, tmp_path):
    save_adapter(tiny("qwen3_moe"), tmp_path / "given", modules_to_save=["lm_head"])
    qwen = save_multimodal("qwen3_5", tmp_path / "qwen")
    file = f"{qwen}/model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.ones(2, 2)}, file)
    cases = {"joined": (str(tmp_path / "given"), 2), "whole": (qwen, None), "whole with lora": (qwen, 2)}

    def work(process_group):
        for name, (model, lora) in cases.items():
            learner = trained(load_policy_model(model, lora=lora, process_group=process_group))
            (step := tmp_path / name / "step").mkdir(parents=True, exist_ok=True)
            save_learner(learner, model, step)
            load_learner(learner, step)
            save_model(learner.policy_model, model, tmp_path / name / "model", tmp_path / name / "adapter")

    on_ranks(2, work)
    for name, (model, lora) in cases.items():
        resumed = Learner(load_policy_model(pin_model(model).with_fields(text_only=True), lora=lora))
        load_learner(resumed, tmp_path / name / "step")
        read, base = (whole_model, qwen) if model == qwen else (plain_model, tiny("qwen3_moe"))
        assert gap(resumed.policy_model, read(tmp_path / name / "model")) < 1e-4 < gap(resumed.policy_model, read(base))
        if lora:
            assert gap(resumed.policy_model, peft_model(read(base), tmp_path / name / "adapter")) < 1e-4
    saved = {key for file in (tmp_path / "whole/model").glob("*.safetensors") for key in load_file(file)}
    assert saved == load_file(f"{qwen}/model.safetensors").keys()


def test_two_ranks_write_in_the_background_while_they_learn(tiny, tmp_path):
    model = tiny("qwen3_moe")

    def work(process_group):
        learner = trained(load_policy_model(model, process_group=process_group))
        save_learner(learner, model, tmp_path / "plain")
        writer = checkpoint_writer.CheckpointWriter(learner)
        for copy in (False, True):
            checkpoint_writer.has_room_for_copy = lambda _, copy=copy: copy
            writer.start(model, tmp_path / str(copy), None)
            for group in random_groups(5):
                learner.add(train_episodes(group))
            while learner.has_work:
                learner.work()
            if copy:
                learner.finish_step(0.1)
            assert writer.finish() == 1
        (tmp_path / "file").touch()
        writer.start(model, tmp_path / "file" / "step", None)
        with pytest.raises(RunError, match="Cannot write"):
            writer.finish()

    on_ranks(2, work)
    plain, live, copied = (
        {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*") if path.is_file()}
        for name in ("plain", "False", "True")
    )
    assert plain and live == plain and copied == plain
