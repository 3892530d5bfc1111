"""A multimodal checkpoint that is trained on text is saved as the architecture that it was, with its towers."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from flat_reference import plain_model
from model.checkpoints import PROMPT, gap, peft_model, save_adapter, save_multimodal, trained, whole_model
from rollwright.config.pools import Pool
from rollwright.config.settings import Settings, model_source
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.guard import describe
from rollwright.learner.learner import Learner
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.compatibility import leave_tree_attention
from rollwright.model.loading import load_policy_model
from rollwright.model.saving import save_model
from rollwright.model.vision import VisionOptions
from rollwright.sampler.builtin import open_builtin
from rollwright.sampler.engine import Sampler
from rollwright.sampler.remote_weights import CheckpointExporter
from rollwright.types.errors import SettingsError
from rollwright.types.request import Request
from sampler.contract import in_loop


def on_vllm(folder):
    return model_source(Settings.model_construct(model=str(folder), pools={"s": Pool(kind="sampler", backend="vllm")}))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_multimodal("qwen3_5", tmp_path_factory.mktemp("qwen3_5"))


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gemma3", "gemma4", "llama4", "mistral3"])
def test_the_saved_model_has_the_architecture_the_names_and_the_towers_that_it_came_with(tmp_path, name, lora):
    source = save_multimodal(name, tmp_path / "source")
    policy_model = trained(load_policy_model(on_vllm(source), lora=lora)).policy_model
    save_model(policy_model, on_vllm(source), saved := tmp_path / "model", tmp_path / "adapter")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (source, saved))
    towers = [key for key in before if any(part in key for part in ("visual", "vision", "projector"))]
    assert before.keys() == after.keys() and towers and all(before[key].equal(after[key]) for key in towers)
    original = whole_model(source)
    assert json.loads((saved / "config.json").read_text())["architectures"] == [type(original).__name__]
    assert (saved / "preprocessor_config.json").exists()
    assert gap(policy_model, whole_model(saved)) < 1e-4 < gap(policy_model, original)
    if lora:
        assert gap(policy_model, peft_model(original, tmp_path / "adapter")) < 1e-4


def test_a_lora_covers_the_linear_attention_and_is_never_ignored_by_the_text_model(qwen, tmp_path):
    policy_model = trained(load_policy_model(on_vllm(qwen), lora=2)).policy_model
    adapted = {name.split(".")[-4] for name in policy_model.trainable()}
    assert adapted >= {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj", "up_proj"}
    save_model(policy_model, on_vllm(qwen), tmp_path / "model", tmp_path / "adapter")
    with pytest.raises(ValueError, match="not found in the base model"):
        peft_model(plain_model(qwen), tmp_path / "adapter")
    assert gap(policy_model, plain_model(tmp_path / "model")) < 1e-4


def test_an_adapter_of_the_text_model_loads_onto_the_whole(qwen, tmp_path):
    given = save_adapter(qwen, tmp_path / "given")
    policy_model = load_policy_model(model := on_vllm(tmp_path / "given"), lora=2)
    assert gap(policy_model, given) < 1e-4
    save_model(trained(policy_model).policy_model, model, tmp_path / "model", tmp_path / "adapter")
    assert gap(policy_model, peft_model(whole_model(qwen), tmp_path / "adapter")) < 1e-4


@pytest.mark.parametrize("lora", [None, 2])
def test_a_checkpoint_of_the_text_model_resumes_in_the_whole(qwen, tmp_path, lora):
    plain_model(qwen).save_pretrained(text := tmp_path / "text")
    AutoTokenizer.from_pretrained(qwen).save_pretrained(text)
    unbroken = trained(load_policy_model(str(text), lora=lora))
    (step := tmp_path / "step").mkdir()
    save_learner(unbroken, str(text), step)
    load_learner(resumed := Learner(load_policy_model(on_vllm(qwen), lora=lora)), step)
    save_model(trained(unbroken).policy_model, str(text), tmp_path / "model", tmp_path / "adapter")
    assert gap(trained(resumed).policy_model, plain_model(tmp_path / "model")) < 1e-4


@in_loop
async def test_every_kind_of_sampler_takes_the_weights_that_the_learner_trains(qwen, tmp_path):
    weights = load_policy_model(on_vllm(qwen)).trainable()
    exporter = CheckpointExporter(qwen, "fp32", None)
    exporter.base(None)
    exporter.write(1, weights, tmp_path / "served")
    assert load_file(tmp_path / "served/model.safetensors").keys() == load_file(f"{qwen}/model.safetensors").keys()
    async with open_builtin(model=on_vllm(qwen), cache_tokens=64) as backend:
        await backend.stage(1, weights)


def test_qwen_sees_only_where_images_can_go_and_says_why_not(qwen, tmp_path):
    assert read_chat_spec(qwen).vision and not read_chat_spec(on_vllm(qwen)).vision
    with pytest.raises(SettingsError, match=r"`train_vision` is set.*no images on vLLM"):
        load_policy_model(on_vllm(qwen), vision=VisionOptions(train=True))
    folder = shutil.copytree(qwen, tmp_path / "model", ignore=shutil.ignore_patterns("preprocessor*"))
    with pytest.raises(SettingsError, match=r"`image_args` is set.*no preprocessor_config"):
        load_policy_model(str(folder), vision=VisionOptions({"max_pixels": 256}))


def test_off_the_tree_qwen_runs_on_as_a_text_model_unless_its_tower_is_trained(qwen):
    leave_tree_attention(policy_model := load_policy_model(qwen), "it failed the trial")
    seeing, blind = (
        Sampler(each, str, cache_tokens=64).run_now([Request(prompt_ids=PROMPT, max_tokens=4)])[0]
        for each in (load_policy_model(qwen), policy_model)
    )
    assert blind.logprobs == pytest.approx(seeing.logprobs, abs=1e-4)
    assert any("takes no images" in note for note in describe(policy_model))
    with pytest.raises(SettingsError, match="must run on a token tree"):
        leave_tree_attention(load_policy_model(qwen, vision=VisionOptions(train=True)), "it failed the trial")


def test_a_checkpoint_that_was_stripped_of_its_tower_runs_as_the_text_model(qwen, tmp_path):
    file = shutil.copytree(qwen, tmp_path / "model") / "model.safetensors"
    weights = load_file(file)
    save_file({key: weight for key, weight in weights.items() if "visual" not in key}, file)
    assert gap(load_policy_model(str(file.parent)), plain_model(qwen)) < 1e-4
    save_file({key: weight for key, weight in weights.items() if "visual.merger" not in key}, file)
    with pytest.raises(SettingsError, match="its files lack"):
        load_policy_model(str(file.parent))
