"""The saved model, as plain transformers sees it."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, pipeline
from typer.testing import CliRunner

import rollwright as rw
from flat_reference import plain_model
from rollwright.cli.main import app
from rollwright.config.settings import Settings, parse_settings
from rollwright.learner.checkpoint import save_learner
from rollwright.learner.hosting import trained_chat
from rollwright.learner.learner import Learner
from rollwright.model.loading import DTYPES, load_policy_model
from rollwright.model.saving import save_model
from rollwright.model.weight_files import Rounding
from rollwright.store.folder import RunFolder
from rollwright.types.errors import RunError
from tiny_models import END, TEMPLATE, VOCABULARY, save_base_model

QUESTION = [{"role": "user", "content": "hi"}]
START, UNKNOWN = VOCABULARY.index("<start>"), VOCABULARY.index("<unk>")
OTHER_TEMPLATE = "{% for m in messages %}{{ m.content }}<start>{% endfor %}"


def save(source, path, templates=(None,), **options):
    chat = trained_chat(Settings.model_construct(model=str(source)), [(each, {}) for each in templates])
    save_model(load_policy_model(str(source), **options), str(source), path / "model", path / "adapter", chat)
    return path / "model"


def save_reciter(folder):
    """A base model, whose eos is <unk>, that answers "ok<end>" and then goes on for ever."""
    save_base_model(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    chain = [VOCABULARY.index(text) for text in ("a", "o", "k", "<end>", "z", "z")]
    with torch.no_grad():
        for weight in (*model.model.layers.parameters(), model.lm_head.weight):
            weight.zero_()
        for place, token in enumerate(chain[:-1]):
            model.model.embed_tokens.weight[token] = torch.eye(32)[place]
            model.lm_head.weight[chain[place + 1], place] = 10
    model.save_pretrained(folder)


def reply_of(folder):
    talk = pipeline("text-generation", str(folder))
    return talk(QUESTION, max_new_tokens=6, do_sample=False)[0]["generated_text"][-1]["content"]


@pytest.mark.parametrize("options", [{}, {"lora": 2}, {"precision": "bf16"}])
def test_a_base_model_is_saved_to_end_where_its_template_does(tmp_path, options):
    save_reciter(tmp_path / "base")
    assert reply_of(tmp_path / "base") == "okzzz"
    saved = save(tmp_path / "base", tmp_path, **options)
    assert reply_of(saved) == "ok"
    assert plain_model(saved).generation_config.eos_token_id == [UNKNOWN, END]


def test_so_is_an_adapter_that_is_loaded_alone(tmp_path):
    save_reciter(tmp_path / "base")
    save(tmp_path / "base", tmp_path, lora=2)
    tokenizer = AutoTokenizer.from_pretrained(adapter := tmp_path / "adapter")
    model = AutoModelForCausalLM.from_pretrained(adapter, generation_config=GenerationConfig.from_pretrained(adapter))
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=6)[0]).endswith("aok<end>")


def test_so_is_a_checkpoint_of_one_that_came_with_no_generation_config(tmp_path):
    save_reciter(base := tmp_path / "base")
    (base / "generation_config.json").unlink()
    (tmp_path / "step").mkdir()
    chat = trained_chat(Settings.model_construct(model=str(base)), [(None, {})])
    save_learner(Learner(load_policy_model(str(base))), str(base), tmp_path / "step", chat)
    assert reply_of(tmp_path / "step") == "ok"


@pytest.mark.parametrize(
    ("templates", "template", "ends"),
    [
        ([OTHER_TEMPLATE] * 2, OTHER_TEMPLATE, [UNKNOWN, START]),
        ([OTHER_TEMPLATE, None], TEMPLATE, [UNKNOWN, START, END]),
        (["raw"], TEMPLATE, [UNKNOWN, END]),
    ],
)
def test_the_template_and_the_ends_are_those_of_the_tasks(tmp_path, templates, template, ends):
    save_base_model(tmp_path / "base")
    saved = save(tmp_path / "base", tmp_path, templates)
    assert AutoTokenizer.from_pretrained(saved).chat_template == template
    assert plain_model(saved).generation_config.eos_token_id == ends


@pytest.mark.parametrize(
    "shipped",
    [{"do_sample": False, "temperature": 0.6, "top_k": 20}, {"min_p": 0.1}, {"do_sample": True, "top_p": 0.9}],
)
def test_generation_settings_are_saved_as_they_came(tmp_path, shipped):
    save_base_model(base := tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps(shipped | {"eos_token_id": UNKNOWN}))
    saved = json.loads((save(base, tmp_path) / "generation_config.json").read_text())
    del saved["transformers_version"]
    assert saved == shipped | {"eos_token_id": [UNKNOWN, END]}


IDS = torch.randint(3, len(VOCABULARY), (4, 16), generator=torch.Generator().manual_seed(0))


def score(model):
    return -model(input_ids=IDS, labels=IDS).loss


def nudged(tiny, folder, precision, stored, lora, name="llama"):
    """A policy model, on a base that is stored in 16 bits, after an update far below their spacing. Also its gain."""
    shutil.copytree(tiny(name), folder)
    AutoModelForCausalLM.from_pretrained(tiny(name), dtype=DTYPES[stored]).save_pretrained(folder)
    policy_model, exact = (load_policy_model(str(folder), precision=each, lora=lora) for each in (precision, "fp32"))
    exact.module.set_attn_implementation("eager")
    before = score(exact.module)
    before.backward()
    size = torch.finfo(DTYPES[stored]).eps / (1000 if lora else 400)
    with torch.no_grad():
        for ours, weight in zip(policy_model.trainable().values(), exact.trainable().values(), strict=True):
            ours.copy_(weight.add_(size * weight.grad.sign()))
        return policy_model, float(score(exact.module) - before)


@torch.no_grad()
def gain(folder, base, dtype=torch.float32):
    """Loaded in `dtype`, as a server would. The arithmetic is fp32, so that only the weights' rounding shows."""
    return float(score(plain_model(folder).to(dtype).float()) - score(plain_model(base)))


@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.parametrize(("name", "precision"), [("llama", "bf16"), ("llama", "fp16"), ("qwen3_moe", "bf16")])
def test_a_16_bit_run_saves_a_16_bit_model_that_keeps_a_small_update(tiny, tmp_path, name, precision, lora):
    policy_model, expected = nudged(tiny, tmp_path / "base", precision, precision, lora, name)
    before = {name: weight.clone() for name, weight in policy_model.trainable().items()}
    save_model(policy_model, str(tmp_path / "base"), tmp_path / "model", tmp_path / "adapter")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").dtype == DTYPES[precision]
    assert {each.dtype for each in load_file(tmp_path / "model" / "model.safetensors").values()} == {DTYPES[precision]}
    assert gain(tmp_path / "model", tmp_path / "base") == pytest.approx(expected, rel=0.25)
    assert all(weight.equal(before[name]) for name, weight in policy_model.trainable().items())


def test_a_lora_is_merged_into_the_base_as_the_run_had_rounded_it(tiny, tmp_path):
    saved = load_file(save(tiny(), tmp_path, lora=2, precision="bf16") / "model.safetensors")
    base = load_file(f"{tiny()}/model.safetensors")
    assert saved.keys() == base.keys() and all(saved[name].equal(base[name].bfloat16()) for name in base)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_a_large_model_is_saved_in_several_files_with_the_same_tensors(tiny, tmp_path, monkeypatch, name, lora):
    whole = load_file(save(tiny(name), tmp_path / "one", lora=lora, precision="bf16") / "model.safetensors")
    monkeypatch.setattr("rollwright.model.weight_files._MODEL_FILE_BYTES", 20_000)
    folder = save(tiny(name), tmp_path / "several", lora=lora, precision="bf16")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == whole.keys() and len(set(index["weight_map"].values())) > 1
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in whole.values())
    assert all(load_file(folder / file)[key].equal(whole[key]) for key, file in index["weight_map"].items())


def export(run, *arguments):
    return CliRunner().invoke(app, ["export", str(run), *map(str, arguments)])


def finished_run(policy_model, base, out):
    folder = RunFolder(out)
    folder.begin(parse_settings({"model": base, "out": out, "tasks": rw.Task("t", data=[{}], reward="math")}), {})
    folder.close()
    save_model(policy_model, str(base), folder.model_path, folder.adapter_path)
    return folder


@pytest.mark.parametrize(("dtype", "lora"), [("bf16", 4), ("bf16", None), ("fp16", 4)])
def test_an_export_to_16_bits_keeps_the_gain_that_a_plain_cast_loses(tiny, tmp_path, dtype, lora):
    base = tmp_path / "base"
    policy_model, expected = nudged(tiny, base, "fp32", dtype, lora)
    run = finished_run(policy_model, base, tmp_path / "run")
    assert gain(run.model_path, base) == pytest.approx(expected, rel=0.02)
    assert gain(run.model_path, base, DTYPES[dtype]) < 0.3 * expected
    assert export(run.path, tmp_path / "16-bit", "--dtype", dtype).exit_code == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "16-bit").dtype == DTYPES[dtype]
    assert gain(tmp_path / "16-bit", base) == pytest.approx(expected, rel=0.25)
    assert {path.name for path in (tmp_path / "16-bit").iterdir()} == {path.name for path in run.model_path.iterdir()}


def test_an_export_converts_an_adapter_or_widens_a_model_and_refuses_what_it_cannot_do(tiny, tmp_path):
    base = tmp_path / "base"
    policy_model, expected = nudged(tiny, base, "bf16", "bf16", 4)
    run = finished_run(policy_model, base, tmp_path / "run")
    assert export(run.path, tmp_path / "lora", "--adapter", "--dtype", "bf16").exit_code == 0
    assert {each.dtype for each in load_file(tmp_path / "lora/adapter_model.safetensors").values()} == {torch.bfloat16}
    with torch.no_grad():
        adapted = score(PeftModel.from_pretrained(plain_model(base), tmp_path / "lora")) - score(plain_model(base))
    assert float(adapted) == pytest.approx(expected, rel=0.05)
    assert export(run.path, tmp_path / "32-bit", "--dtype", "fp32").exit_code == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "32-bit").dtype == torch.float32
    assert gain(tmp_path / "32-bit", base) == gain(run.model_path, base)
    assert "--dtype exports a folder" in export(run.path, tmp_path / "e.jsonl", "--dtype", "bf16").stderr
    (run.model_path / "model.safetensors").write_bytes(b"damaged")
    assert "Cannot convert" in export(run.path, tmp_path / "none", "--dtype", "fp16").stderr
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.0001, 0.9999, -0.30003, 1e-7, 2.0, 0.0])
def test_rounding_is_unbiased_and_takes_a_neighbour(dtype, value):
    rounded = Rounding(None, dtype).stochastic("w", torch.full((100_000,), value))
    low, high = rounded.min(), rounded.max()
    assert float(low) <= value <= float(high) and high in (low, torch.nextafter(low, high))
    assert float(rounded.double().mean()) == pytest.approx(value, abs=0.005 * (float(high) - float(low)))


def test_rounding_refuses_an_overflow_and_leaves_what_transformers_keeps_in_fp32(tiny):
    module, values = plain_model(tiny()), torch.tensor([1e5, 1.0001])
    module._keep_in_fp32_modules_strict = {"router.bias"}
    module.register_buffer("scale", values)
    rounding = Rounding(module, torch.float16)
    assert rounding.stochastic("scale", values).equal(values)
    assert rounding.stochastic("layers.0.router.bias", values).equal(values)
    with pytest.raises(RunError, match=r"head has values that are too large for torch\.float16"):
        rounding.stochastic("head", values)
