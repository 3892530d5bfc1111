"""`lora` with its own `alpha` and `targets`, against peft."""

import json

import pytest
from peft import LoraConfig, get_peft_model

from flat_reference import flat_gradients, plain_model, random_groups, relative_error, train_episodes
from model.checkpoints import gap, peft_model, save_adapter, save_multimodal, trained, whole_model
from plain_optimizers import trained_weights
from rollwright.config.optimizer import LoraSettings
from rollwright.config.pools import Pool
from rollwright.config.settings import Settings
from rollwright.learner.footprint import count_weights
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.model.saving import save_model
from rollwright.types.errors import SettingsError
from rollwright.utils.model_source import pin_model


def lora(targets, alpha=7.5):
    return LoraSettings(rank=2, alpha=alpha, targets=targets)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", ["q_proj", "v_proj"]),
        ("llama", r".*\.1\.mlp\.down_proj"),  # No key or value then has a gradient.
        ("llama", ["layers.0.self_attn.q_proj"]),
        ("gpt2", ["c_attn"]),
        ("qwen3_5", ["q_proj", "v_proj"]),  # Nor has the first recurrent state.
        ("qwen3_moe", ["o_proj", "gate_proj", "up_proj"]),
    ],
)
def test_gradients_samples_and_saved_files_equal_those_of_peft(tiny, tmp_path, name, targets):
    policy_model = trained(load_policy_model(tiny(name), lora=lora(targets), precision="fp32")).policy_model
    ours, model = policy_model.trainable(), plain_model(tiny(name))
    get_peft_model(model, LoraConfig(r=2, lora_alpha=7.5, target_modules=targets)).eval()
    assert ours.keys() == trained_weights(model).keys()
    model.load_state_dict(ours, strict=False)
    assert gap(policy_model, model) < 1e-4 < gap(policy_model, plain_model(tiny(name)))
    settings = Settings.model_construct(model=tiny(name), lora=lora(targets))
    assert count_weights(settings).trained == sum(weight.numel() for weight in ours.values())

    learner = Learner(policy_model, micro_batch_tokens=16)
    for group in random_groups(3):
        learner.add(train_episodes(group))
    while learner.has_work:
        learner.work()
    tokens = sum(len(turn.reply) for group in random_groups(3) for episode in group for turn in episode.turns)
    gradients = {key: weight.grad / tokens for key, weight in ours.items()}
    assert relative_error(gradients, flat_gradients(model, random_groups(3))[1]) < 1e-4

    save_model(policy_model, tiny(name), tmp_path / "model", tmp_path / "adapter")
    assert gap(policy_model, plain_model(tmp_path / "model")) < 1e-4
    assert gap(policy_model, peft_model(plain_model(tiny(name)), tmp_path / "adapter")) < 1e-4
    assert isinstance(json.loads((tmp_path / "adapter/adapter_config.json").read_text())["target_modules"], list)


@pytest.mark.parametrize(
    ("name", "pattern", "names"),
    [
        ("llama", r".*\.1\.mlp.*", ["1.mlp.gate_proj", "1.mlp.up_proj", "1.mlp.down_proj"]),
        ("qwen3_moe", r".*\.1\..*q_proj", ["1.self_attn.q_proj"]),
        ("qwen3_moe", r".*\.1\.mlp.*_proj", [f"1.mlp.experts.{name}_proj" for name in ("gate", "up", "down")]),
    ],
)
def test_a_pattern_adapts_only_the_layers_that_it_names(tiny, tmp_path, name, pattern, names):
    policy_model = trained(load_policy_model(tiny(name), lora=lora(pattern), precision="fp32")).policy_model
    listed = get_peft_model(plain_model(tiny(name)), LoraConfig(r=2, target_modules=names)).get_base_model()
    assert policy_model.trainable().keys() == trained_weights(listed).keys()
    assert all(".layers.1." in key for key in policy_model.trainable())
    save_model(policy_model, tiny(name), tmp_path / "model", tmp_path / "adapter")
    assert gap(policy_model, plain_model(tmp_path / "model")) < 1e-4 < gap(policy_model, plain_model(tiny(name)))
    assert gap(policy_model, peft_model(plain_model(tiny(name)), tmp_path / "adapter")) < 1e-4


def test_it_joins_a_given_adapter_that_has_other_targets(tiny, tmp_path):
    save_adapter(tiny(), given := tmp_path / "given", target_modules=["q_proj", "up_proj"])
    policy_model = trained(load_policy_model(str(given), lora=lora(["q_proj", "o_proj"]))).policy_model
    save_model(policy_model, str(given), tmp_path / "model", tmp_path / "adapter")
    assert gap(policy_model, peft_model(plain_model(tiny()), tmp_path / "adapter")) < 1e-4
    assert gap(policy_model, plain_model(tmp_path / "model")) < 1e-4


@pytest.mark.parametrize("targets", [["q_proj"], ".*q_proj"])
def test_a_tower_with_layers_of_the_same_names_gets_none(tmp_path, targets):
    folder = save_multimodal("gemma3", tmp_path / "source")
    source = pin_model(folder).with_fields(text_only=True)
    policy_model = trained(load_policy_model(source, lora=lora(targets))).policy_model
    assert any("vision" in name and "q_proj" in name for name, _ in policy_model.module.named_modules())
    assert all("language_model" in name for name in policy_model.trainable())
    save_model(policy_model, source, tmp_path / "model", tmp_path / "adapter")
    assert gap(policy_model, peft_model(whole_model(folder), tmp_path / "adapter")) < 1e-4


@pytest.mark.parametrize(
    ("name", "targets", "message"),
    [
        (
            "llama",
            ["q_proj", "qkv_proj"],
            "has 'qkv_proj'.* down_proj, gate_proj, k_proj.*model.layers.0.mlp.down_proj",
        ),
        ("qwen3_moe", ["down_proj", "wq"], "has 'wq'"),
        ("gpt2", ["q_proj"], "matches no layer.*c_attn, c_fc, c_proj"),
        ("llama", "q_proj,v_proj", "Give names as a list"),
        ("llama", ["q_proj", "lm_head"], "includes lm_head"),
        ("llama", ".*", "includes model.embed_tokens"),
        ("llama", ["self_attn"], "includes model.layers.0.self_attn, but .* only for linear layers"),
        ("qwen3_5", ["conv1d"], "includes model.layers.0.linear_attn.conv1d"),
        ("mamba", ["in_proj", "out_proj"], "has 'out_proj'"),
        ("qwen3_moe", ".*w1", "matches no layer"),
        ("qwen3_moe", ["up_proj"], "without also targeting gate_proj"),
    ],
)
def test_a_target_that_would_get_no_lora_is_refused_before_any_weight_is_read(tiny, name, targets, message):
    with pytest.raises(SettingsError, match=message):
        count_weights(Settings.model_construct(model=tiny(name), lora=lora(targets)))


def test_targets_that_sglang_would_drop_are_refused_for_it(tiny):
    def count(*targets):
        pools = {"s": Pool(kind="sampler", backend="sglang")}
        return count_weights(Settings.model_construct(model=tiny(), lora=lora(targets), pools=pools))

    assert count("q_proj", "v_proj", "o_proj", "gate_proj")
    with pytest.raises(SettingsError, match="v_proj without q_proj"):
        count("v_proj")


def test_alpha_alone_scales_every_layer(tiny):
    module = load_policy_model(tiny(), lora=LoraSettings(rank=4, alpha=8)).module
    assert [layer.scaling["default"] for layer in module.modules() if hasattr(layer, "lora_A")] == [2] * 14
