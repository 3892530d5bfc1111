"""A model that comes with Python code of its own."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from flat_reference import plain_model
from model.checkpoints import edit, gap, save_adapter, save_multimodal, save_with_code, trained
from rollwright.config.settings import Settings, model_source
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.footprint import count_weights
from rollwright.learner.learner import Learner
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.loading import load_policy_model
from rollwright.model.saving import copy_in_precision, save_model
from rollwright.types.errors import SettingsError


@pytest.fixture(autouse=True)
def no_prompt_and_a_cache_of_its_own(monkeypatch, tmp_path_factory):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("It asked on the terminal."))
    cache = str(tmp_path_factory.getbasetemp() / "modules")
    for module in ("transformers.dynamic_module_utils", "rollwright.model.files"):
        monkeypatch.setattr(f"{module}.HF_MODULES_CACHE", cache)


def trusted(folder):
    return model_source(Settings.model_construct(model=str(folder), trust_remote_code=True))


def with_its_code(folder):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)


def test_by_default_none_of_it_runs_and_the_error_names_the_setting(tiny, tmp_path):
    witness = save_with_code(tiny(), folder := tmp_path / "model", "never_trusted")
    save_adapter(folder, tmp_path / "adapter", plain_model(tiny()))
    for model in (str(folder), str(tmp_path / "adapter")):
        assert count_weights(Settings.model_construct(model=model)) is None
        for load in (read_chat_spec, load_policy_model):
            with pytest.raises(SettingsError, match="set `trust_remote_code` to true"):
                load(model)
    with pytest.raises(SettingsError, match="give --trust-remote-code"):
        copy_in_precision(folder, tmp_path / "exported", "bf16")
    assert not witness.exists()


def test_by_default_an_architecture_that_transformers_has_runs_on_its_code_and_is_saved_as_that(tiny, tmp_path):
    witness = save_with_code(tiny(), folder := tmp_path / "model", "llama")
    save_model(policy_model := load_policy_model(str(folder)), str(folder), tmp_path / "saved")
    AutoTokenizer.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert gap(policy_model, with_its_code(tmp_path / "saved")) < 1e-4 and not witness.exists()


@pytest.mark.parametrize("lora", [None, 2])
def test_once_trusted_it_trains_resumes_and_is_saved_with_its_code(tiny, tmp_path, lora):
    save_with_code(tiny(), folder := tmp_path / "model", f"trusted_{lora}")
    model = trusted(folder)
    policy_model = load_policy_model(model, lora=lora)
    assert gap(policy_model, with_its_code(folder)) < 1e-4 < gap(policy_model, plain_model(tiny()))
    (step := tmp_path / "step").mkdir()
    save_learner(trained(policy_model), model, step)
    load_learner(resumed := Learner(load_policy_model(model, lora=lora)), step)
    save_model(resumed.policy_model, model, tmp_path / "saved", tmp_path / "adapter")
    copy_in_precision(tmp_path / "saved", tmp_path / "exported", "fp32", trust_remote_code=True)
    reference = with_its_code(tmp_path / "exported")
    for auto_class in (AutoModel, AutoTokenizer):
        assert "Own" in type(auto_class.from_pretrained(tmp_path / "exported", trust_remote_code=True)).__name__
    assert gap(policy_model, reference) < 1e-4 and gap(load_policy_model(trusted(step)), reference) < 1e-4


def test_code_that_lacks_a_package_says_so(tiny, tmp_path):
    save_with_code(tiny(), folder := tmp_path / "model", "needy")
    (folder / "modeling_own.py").write_text("import a_package_that_nobody_has\n")
    with pytest.raises(SettingsError, match=r"cannot be imported.*a_package_that_nobody_has"):
        load_policy_model(trusted(folder))


def test_a_kernel_that_the_config_names_is_not_fetched(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: pytest.fail("Fetched."))
    reference = plain_model(folder := save_multimodal("qwen3_5_moe", tmp_path))
    (tmp_path / "preprocessor_config.json").unlink()
    attention = {"": "sdpa", "text_config": "kernels-community/flash-attn2"}
    edit(tmp_path / "config.json", attn_implementation=attention, experts_implementation="sonicmoe")
    assert gap(load_policy_model(folder), reference) < 1e-4
