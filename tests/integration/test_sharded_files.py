"""Checkpoints move between any numbers of ranks, and what goes wrong with files is told by every rank."""

import json
import os
import resource
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import PeftModel
from transformers import AutoModelForCausalLM

from flat_reference import plain_model, random_groups, relative_error, train_episodes
from learner.process_groups import on_ranks
from rollwright.learner.checkpoint import _distributed_state, load_learner, save_learner
from rollwright.learner.learner import Learner
from rollwright.model import saving
from rollwright.model.loading import load_policy_model
from rollwright.model.parallelize import local
from rollwright.model.saving import TrainedChat, save_model
from rollwright.types.errors import RunError, SettingsError


def step(learner):
    for group in random_groups(learner.version):
        learner.add(train_episodes(group))
    learner.finish_step(1e-3)
    return learner


def save_as_released(learner, checkpoint, folder):
    """The learner as several ranks of Rollwright 0.1.0 wrote it. `checkpoint` has it in today's format."""
    dcp.save(_distributed_state(learner), checkpoint_id=folder / "learner")
    if learner.process_group.leads:
        state = json.loads((checkpoint / "learner" / "state.json").read_text())
        (folder / "learner" / "state.json").write_text(json.dumps(state | {"distributed": True, "optimizer_files": []}))
    learner.process_group.gather(None)


@pytest.mark.parametrize(("name", "lora"), [("llama", None), ("qwen3_moe", None), ("llama", 2)])
def test_a_run_moves_from_one_process_to_two_ranks_to_three_and_back(tiny, tmp_path, name, lora):
    folder = tiny(name)

    def go_on(learner, version):
        if version:
            load_learner(learner, tmp_path / str(version))
        (tmp_path / str(version + 1)).mkdir(exist_ok=True)
        save_learner(step(learner), folder, tmp_path / str(version + 1))
        return learner

    def work(process_group):
        policy_model = load_policy_model(folder, process_group=process_group, lora=lora)
        learner = Learner(policy_model, offload_optimizer=process_group.size == 3)
        if process_group.size == 3:
            load_learner(learner, tmp_path / "distributed-2")
            assert learner.version == 2
        with patch.object(saving, "read_module", wraps=saving.read_module) as read_whole:
            go_on(learner, process_group.size - 1)
        assert read_whole.called == (name == "qwen3_moe"), "only fused experts need more than the rank's rows"
        save_as_released(learner, tmp_path / str(learner.version), tmp_path / f"distributed-{learner.version}")
        return learner.version

    unbroken = go_on(Learner(load_policy_model(folder, precision="fp32", lora=lora)), 0)
    assert on_ranks(2, work) == [2, 2] and on_ranks(3, work) == [3, 3, 3]
    assert len(list((tmp_path / "3" / "learner").glob("optimizer-*.safetensors"))) >= 3
    assert len(list((tmp_path / "distributed-3" / "learner").glob("*.distcp"))) == 3
    moved = Learner(load_policy_model(folder, precision="fp32", lora=lora))
    load_learner(moved, tmp_path / "distributed-3")
    plain = (
        PeftModel.from_pretrained(plain_model(folder), tmp_path / "3").get_base_model()
        if lora
        else plain_model(tmp_path / "3")
    )
    assert all(plain.get_parameter(key).equal(weight.cpu()) for key, weight in moved.policy_model.trainable().items())
    moved = go_on(Learner(load_policy_model(folder, precision="fp32", lora=lora)), 3)
    step(step(step(unbroken)))
    with torch.no_grad():
        for read in (lambda learner: learner.policy_model.trainable(), lambda learner: learner.optimizer.moments()):
            for key, tensor in read(unbroken).items():
                assert relative_error({key: read(moved)[key]}, {key: tensor.cpu()}) < 1e-3, key


def test_all_ranks_name_a_fault_that_one_of_them_meets(tiny, tmp_path):
    (tmp_path / "out").mkdir(exist_ok=True)
    folder = tiny()

    def work(process_group):
        with pytest.raises(SettingsError, match="Cannot load the model"):
            load_policy_model(folder if process_group.leads else str(tmp_path / "out"), process_group=process_group)

        learner = step(Learner(load_policy_model(folder, process_group=process_group)))
        save_learner(learner, folder, tmp_path / "good")
        save_model(learner.policy_model, folder, tmp_path / "out" / "model", tmp_path / "unused")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if not process_group.leads:
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        with pytest.raises(RunError, match=r"Cannot write .*File too large"):
            save_learner(learner, folder, tmp_path / "full")
        with pytest.raises(RunError, match=r"Cannot write .*File too large"):
            save_model(learner.policy_model, folder, tmp_path / "out" / "model", tmp_path / "unused")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        save_as_released(learner, tmp_path / "good", tmp_path / "released")
        row = learner.policy_model.head.weight.detach().full_tensor()[-1].numpy().tobytes()
        first_file = min((tmp_path / "good").glob("model-*.safetensors"))
        for checkpoint, file in (("good", first_file), ("released", tmp_path / "released/learner/__1_0.distcp")):
            data = file.read_bytes()
            for damaged in (data[: len(data) // 2], data.replace(row, row[::-1][1:] + b"0")):
                process_group.gather(None)
                if process_group.leads:
                    file.write_bytes(damaged)
                process_group.gather(None)
                with pytest.raises(RunError, match=r"(?s)Cannot read the checkpoint .*delete that folder"):
                    load_learner(learner, tmp_path / checkpoint)

    on_ranks(2, work)
    assert os.listdir(tmp_path / "out") == ["model"]
    assert not os.listdir(tmp_path / "full")


def test_two_ranks_save_the_16_bit_model_of_one_process_and_skip_a_step_with_a_wide_gap(tiny, tmp_path):
    folder, chat = tiny(), TrainedChat(frozenset({1}))

    def prepare(learner):
        for number, weight in enumerate(learner.policy_model.trainable().values()):
            local(weight).add_(1e-4 * (number + 1))
        learner.guard.inherited = -1
        learner.add(train_episodes(random_groups(0)[0]))  # Its log-probabilities are made up.
        assert "not trained on" in learner.finish_step(0.1).fault
        with pytest.raises(RunError, match="learned nothing"):
            learner.check_learned()
        return learner.policy_model

    def work(process_group):
        for lora in (None, 2):
            policy_model = prepare(
                Learner(load_policy_model(folder, process_group=process_group, precision="bf16", lora=lora))
            )
            save_model(policy_model, folder, tmp_path / f"ranks-{lora}", tmp_path / "adapter", chat)

    on_ranks(2, work)
    for lora in (None, 2):
        policy_model = prepare(Learner(load_policy_model(folder, precision="bf16", lora=lora)))
        save_model(policy_model, folder, tmp_path / f"one-{lora}", tmp_path / "adapter", chat)
        one, ranks = (AutoModelForCausalLM.from_pretrained(tmp_path / f"{kind}-{lora}") for kind in ("one", "ranks"))
        assert ranks.dtype == torch.bfloat16 and ranks.generation_config.eos_token_id == [2, 1]
        assert all(weight.equal(one.get_parameter(name)) for name, weight in ranks.named_parameters())
