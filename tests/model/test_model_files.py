import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config

from flat_reference import flat_logprobs, plain_model
from rollwright.model.chat_spec import read_chat_spec, template_notes
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.model.saving import save_model
from rollwright.rollout.chat import ChatFormat
from rollwright.sampler.engine import Sampler
from rollwright.types.errors import SettingsError
from rollwright.types.request import Request
from tiny_models import END, detokenize


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "source")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_end_token_named_only_by_the_generation_settings_stops_a_reply(folder):
    edit(folder / "generation_config.json", eos_token_id=[END, 9])
    end_ids = ChatFormat(read_chat_spec(str(folder))).end_ids
    request = Request(prompt_ids=[3], max_tokens=5, end_ids=end_ids, choice_ids=[[4, 9, 5, END]])
    (completion,) = Sampler(load_policy_model(str(folder)), detokenize).run_now([request])
    assert (completion.token_ids, completion.finish_reason) == ([4, 9], "stop")


def test_a_base_model_gets_a_plain_template_that_is_saved_with_it(folder, tmp_path):
    (folder / "chat_template.jinja").unlink()
    spec, messages = read_chat_spec(str(folder)), [{"role": "user", "content": "hi"}]
    assert "no chat template" in template_notes(spec)[0]
    save_model(load_policy_model(str(folder)), str(folder), tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved.apply_chat_template(messages, add_generation_prompt=True).input_ids == ChatFormat(spec).prompt_ids(
        messages
    )


def test_sampling_options_without_do_sample_do_not_stop_the_save(folder, tmp_path):
    edit(folder / "generation_config.json", temperature=0.6, top_p=0.9)
    save_model(load_policy_model(str(folder)), str(folder), tmp_path / "saved")
    assert plain_model(tmp_path / "saved").generation_config.temperature == 0.6


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_weight_that_the_files_lack_is_not_made_up(folder, name):
    weights = load_file(folder / "model.safetensors")
    del weights[name]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(SettingsError, match=f"lack 1 of its weights, such as {name}"):
        load_policy_model(str(folder))


def test_longrope_is_kept_to_the_lengths_at_which_its_frequencies_are_fixed(folder):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    edit(folder / "config.json", rope_parameters=rope | {"original_max_position_embeddings": 64, "factor": 32.0})
    assert read_chat_spec(str(folder)).context == 64


def test_the_text_side_of_a_multimodal_gemma_runs_on_the_tree_and_keeps_its_processor(tiny, tmp_path):
    source = shutil.copytree(tiny("gemma3"), tmp_path / "source")
    text = json.loads((source / "config.json").read_text()) | {"final_logit_softcapping": None}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=1
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(source)
    (source / "preprocessor_config.json").write_text("{}")
    policy_model = load_policy_model(str(source), precision="fp32")
    assert not policy_model.unshared_because
    save_model(policy_model, str(source), tmp_path / "saved")
    assert (tmp_path / "saved" / "preprocessor_config.json").exists()
    prompt = list(range(3, 20))
    (reply,) = Sampler(sampling_copy(policy_model), detokenize).run_now([Request(prompt_ids=prompt, max_tokens=4)])
    expected = flat_logprobs(plain_model(tmp_path / "saved"), prompt, reply.token_ids)
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
