"""An adapter as `model`, against peft."""

import json
import pickle
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from flat_reference import plain_model, random_groups, train_episodes
from model.checkpoints import edit, gap, peft_model, save_adapter, trained
from model.test_saved_model import score
from rollwright.algorithms.algorithm import Objective
from rollwright.config.settings import Settings
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.hosting import build_learner
from rollwright.learner.learner import Learner
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.loading import load_policy_model
from rollwright.model.parallelize import ONE_PROCESS
from rollwright.model.saving import TrainedChat, save_model
from rollwright.planner.inputs import model_size
from rollwright.store.identity import _model as identity_of
from rollwright.types.errors import SettingsError
from tiny_models import END, TEMPLATE, VOCABULARY, tokenizer

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
# The tiny Llama's head is tied to its embedding.
JOINABLE = {
    "plain": ("llama", {}),
    "patterns": ("llama", ATTENTION | {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "lora_dropout": 0.5}),
    "experts": ("qwen3_moe", {}),
    "conv1d": ("gpt2", {"fan_in_fan_out": True}),
    "tied head": ("llama", {"target_modules": ["lm_head", "embed_tokens", "up_proj"]}),
    "whole modules": ("llama", ATTENTION | {"modules_to_save": ["lm_head", "norm"]}),
    "kept tied": ("llama", ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tokens": ("llama", ATTENTION | {"trainable_token_indices": [4, 7]}),
}
OTHERS = {"dora": ("llama", {"use_dora": True}), "biases": ("qwen2", ATTENTION | {"bias": "all"})}


@pytest.mark.parametrize("kind", JOINABLE)
def test_a_lora_on_an_adapter_starts_from_it_and_saves_one_adapter_of_its_base(tiny, tmp_path, kind):
    name, options = JOINABLE[kind]
    given = save_adapter(base := tiny(name), adapter := tmp_path / "given", **options)
    policy_model = load_policy_model(str(adapter), lora=2)
    assert gap(policy_model, given) < 1e-4 < gap(policy_model, plain_model(base))
    trained(policy_model)
    save_model(policy_model, str(adapter), tmp_path / "model", tmp_path / "adapter")
    shutil.rmtree(adapter)
    assert gap(policy_model, given) > 1e-2
    assert gap(policy_model, peft_model(plain_model(base), tmp_path / "adapter")) < 1e-4
    assert gap(policy_model, plain_model(tmp_path / "model")) < 1e-4


@pytest.mark.parametrize("kind", OTHERS)
def test_an_adapter_that_is_no_plain_lora_trains_in_full_only(tiny, tmp_path, kind):
    name, options = OTHERS[kind]
    given = save_adapter(tiny(name), adapter := tmp_path / "given", **options)
    with pytest.raises(SettingsError, match=r"could not be saved as one adapter.*Remove `lora`"):
        load_policy_model(str(adapter), lora=2)
    policy_model = load_policy_model(str(adapter))
    assert gap(policy_model, given) < 1e-4
    assert len(policy_model.trainable()) == len(list(plain_model(tiny(name)).parameters()))
    save_model(trained(policy_model).policy_model, str(adapter), tmp_path / "model", tmp_path / "adapter")
    assert gap(policy_model, plain_model(tmp_path / "model")) < 1e-4 and not (tmp_path / "adapter").exists()


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_an_adapter_brings_its_added_tokens(tiny, tmp_path, options):
    model, words = plain_model(tiny()), tokenizer()
    words.add_tokens(["<think>", "</think>"])
    model.resize_token_embeddings(len(words), mean_resizing=False)
    given = save_adapter(tiny(), adapter := tmp_path / "given", model, **options)
    words.save_pretrained(adapter)
    policy_model = load_policy_model(str(adapter), lora=2)
    assert policy_model.vocabulary == len(VOCABULARY) + 2 and gap(policy_model, given) < 1e-4
    save_model(trained(policy_model).policy_model, str(adapter), tmp_path / "model", tmp_path / "adapter")
    assert gap(policy_model, plain_model(tmp_path / "model")) < 1e-4
    assert gap(policy_model, AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")) < 1e-4


def test_an_older_adapter_with_a_lora_on_each_expert_in_a_16_bit_pickle(tiny, tmp_path):
    weights, adapter = load_file(f"{tiny('qwen3_moe')}/model.safetensors"), {}
    for name, weight in weights.items():
        if ".experts." in name:
            a, b = (0.1 * torch.randn(shape).bfloat16() for shape in ((2, weight.shape[1]), (len(weight), 2)))
            weight += 3 * b.float() @ a.float()
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            adapter |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    save_file(weights, shutil.copytree(tiny("qwen3_moe"), tmp_path / "merged") / "model.safetensors")
    torch.save(adapter, tmp_path / "adapter_model.bin")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["gate_proj", "up_proj", "down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": tiny("qwen3_moe")}))
    assert gap(load_policy_model(str(tmp_path)), plain_model(tmp_path / "merged")) < 1e-4


def test_each_file_of_the_chat_is_the_adapters_or_else_the_bases(tiny, tmp_path):
    save_adapter(tiny(), adapter := tmp_path / "given")
    (adapter / "config.json").write_text('{"model_type": "gpt2"}')  # Some trainers leave one. It is not the model's.
    assert read_chat_spec(str(adapter)) == read_chat_spec(tiny())
    assert model_size(str(adapter)) == model_size(tiny())
    (adapter / "chat_template.jinja").write_text("own")
    (adapter / "generation_config.json").write_text('{"eos_token_id": 9}')
    spec = read_chat_spec(str(adapter))
    assert (spec.template, spec.end_ids) == ("own", {END, 9})
    words = tokenizer()
    words.add_tokens(["<new>"])
    words.save_pretrained(adapter)
    (adapter / "chat_template.jinja").unlink()
    spec = read_chat_spec(str(adapter))
    assert spec.template == TEMPLATE and "<new>" in spec.tokenizer_json


def test_in_16_bits_a_small_update_survives_and_every_process_has_the_same_weights(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.bfloat16).save_pretrained(base)
    adapted = save_adapter(base, tmp_path / "given")
    factors = [weight for name, weight in adapted.named_parameters() if "lora_B" in name]
    for weight in factors:
        weight.detach().zero_()
    (before := score(adapted)).backward()
    with torch.no_grad():
        for weight in factors:
            weight += 1e-4 * weight.grad.sign()
        expected = float(score(adapted) - before)
        adapted.save_pretrained(tmp_path / "given")
        assert float(score(adapted.merge_and_unload().bfloat16().float()) - before) < 0.5 * expected
    frozen, master = (
        load_policy_model(str(tmp_path / "given"), precision="bf16", frozen=each).module for each in (True, False)
    )
    assert all(a.float().equal(b) for a, b in zip(frozen.parameters(), master.parameters(), strict=True))
    plain = plain_model(base)
    plain.load_state_dict(frozen.state_dict())
    with torch.no_grad():
        assert float(score(plain) - before) == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("lora", [None, 2])
def test_the_reference_for_kl_is_the_adapted_model(tiny, tmp_path, lora):
    save_adapter(tiny(), tmp_path)
    learner = build_learner(Settings.model_construct(model=str(tmp_path), lora=lora), Objective(kl=0.1), ONE_PROCESS)
    divergences = []
    for _ in range(2):
        learner.add(train_episodes(random_groups(0)[0]))
        divergences.append(abs(learner.finish_step(1e-2).metrics["kl"]))
    assert divergences[0] < 1e-5 and divergences[1] > 1e-3


@pytest.mark.parametrize(("on_adapter", "lora"), [(True, 2), (True, None), (False, 2)])
def test_a_checkpoint_resumes_exactly_and_is_a_model(tiny, tmp_path, on_adapter, lora):
    save_adapter(tiny(), tmp_path / "given")
    model = str(tmp_path / "given") if on_adapter else tiny()
    learner = trained(load_policy_model(model, lora=lora))
    (step := tmp_path / "step").mkdir()
    save_learner(learner, model, step, TrainedChat(template="trained"))
    load_learner(resumed := Learner(load_policy_model(model, lora=lora)), step)
    reference = peft_model(plain_model(tiny()), step) if lora else plain_model(step)
    assert gap(resumed.policy_model, reference) < 1e-4
    assert gap(load_policy_model(str(step), frozen=True), reference) < 1e-4
    assert read_chat_spec(str(step)).template == "trained"


def test_a_run_knows_an_adapter_by_its_weights_its_options_and_its_base_wherever_they_are(tiny, tmp_path):
    save_adapter(tiny(), adapter := tmp_path / "given")
    config, first = adapter / "adapter_config.json", identity_of(str(adapter))
    shutil.copytree(tiny(), tmp_path / "moved")
    edit(config, base_model_name_or_path="../moved")
    assert identity_of(str(shutil.copytree(adapter, tmp_path / "copy"))) == first
    identities = {first}
    for change in ({"lora_alpha": 6}, {"base_model_name_or_path": tiny("gentle")}):
        edit(config, **change)
        identities.add(identity_of(str(adapter)))
    weights = load_file(adapter / "adapter_model.safetensors")
    save_file({name: 2 * weight for name, weight in weights.items()}, adapter / "adapter_model.safetensors")
    assert len(identities | {identity_of(str(adapter))}) == 4


def test_an_adapter_that_cannot_be_used_says_why(tiny, tmp_path):
    save_adapter(tiny(), good := tmp_path / "good")
    weights = load_file(good / "adapter_model.safetensors")

    def refusal(files=None, **changes):
        shutil.rmtree(tmp_path / "bad", ignore_errors=True)
        edit(shutil.copytree(good, tmp_path / "bad") / "adapter_config.json", **changes)
        if files:
            files(tmp_path / "bad" / "adapter_model.safetensors")
        with pytest.raises(SettingsError) as error:
            load_policy_model(str(tmp_path / "bad"))
        return str(error.value)

    missing = refusal(base_model_name_or_path=str(tmp_path / "gone"))
    assert f"{tmp_path}/bad/adapter_config.json" in missing and f"'{tmp_path}/gone', which does not exist" in missing
    assert "names no base" in refusal(base_model_name_or_path=None)
    assert "is itself an adapter" in refusal(base_model_name_or_path=str(good))
    assert "Check that it was trained on that model" in refusal(base_model_name_or_path=tiny("gpt2"))
    assert "only LoRA adapters" in refusal(peft_type="PREFIX_TUNING")
    assert "'pissa'" in refusal(init_lora_weights="pissa")
    assert "size mismatch" in refusal(r=4)
    assert "has no place for" in refusal(target_modules=["q_proj"])
    assert "its file lacks" in refusal(lambda file: save_file(dict(list(weights.items())[1:]), file))
    assert "not finite" in refusal(lambda file: save_file({n: w / 0 for n, w in weights.items()}, file))
    assert "has no adapter_model.safetensors" in refusal(lambda file: file.unlink())
    assert "its files are whole" in refusal(lambda file: file.write_bytes(b"damaged"))
    assert "holds both" in refusal(lambda file: shutil.copy(f"{tiny()}/model.safetensors", file.parent))


def test_a_distributed_checkpoint_needs_its_run_and_its_index_runs_no_code(tiny, tmp_path):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (step := tmp_path / "checkpoints/step-000001").joinpath("learner").mkdir(parents=True)
    (step / "learner/.metadata").write_bytes(pickle.dumps(Opens()))
    with pytest.raises(SettingsError, match="Put it back in checkpoints/ of its run"):
        load_policy_model(str(step))
    (tmp_path / "run.json").write_text(json.dumps({"settings": {"model": tiny()}}))
    with pytest.raises(SettingsError, match=r"Cannot read the checkpoint.*its index names"):
        load_policy_model(str(step))
    assert not (tmp_path / "ran").exists()
