"""`optimizer` against plain torch, given the same gradients."""

import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer

from flat_reference import plain_model, random_groups, train_episodes
from plain_optimizers import (
    TRL,
    VERL,
    Averaging,
    Counting,
    PlainMuon,
    randomise_gradients,
    trained_weights,
    trainer_groups,
)
from rollwright.algorithms.algorithm import Objective
from rollwright.config.optimizer import parse_optimizer
from rollwright.config.settings import Settings
from rollwright.learner.capacity import host_holds_moments
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.footprint import MemoryLayout, count_weights
from rollwright.learner.hosting import build_learner
from rollwright.learner.optimizer import Optimizer
from rollwright.learner.optimizer_factory import OptimizerFactory
from rollwright.model.loading import empty_module
from rollwright.model.parallelize import ONE_PROCESS
from rollwright.types.errors import RunError, SettingsError

LR = 0.01
CRITIC = Objective(critic={"gamma": 1.0, "lam": 1.0, "value_weight": 1.0, "value_lr": 0.1})


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """The oracles run there, and the comparisons are to the bit."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def settings_of(model, optimizer, **options):
    options = {"precision": "fp32", "lr": LR, "compile": False} | options
    return Settings.model_construct(model=model, optimizer=parse_optimizer(optimizer), **options)


def learner_of(model, optimizer, *, offload=False, objective=None, **options):
    return build_learner(
        settings_of(model, optimizer, **options), objective or Objective(), ONE_PROCESS, offload=offload
    )


def update(learner, seed, lr=LR):
    randomise_gradients(learner.policy_model.trainable(), seed)
    learner.optimizer.update(lr, 1)


def adamw(groups, **options):
    return torch.optim.AdamW(groups, LR, **{"betas": (0.9, 0.95), "weight_decay": 0, "fused": True} | options)


def faster_b(groups, lr):
    """LoRA+."""
    named = [pair for group in groups for pair in zip(group["param_names"], group["params"], strict=True)]
    return torch.optim.SGD([{"params": [each], "lr": lr * (4 if "lora_B" in name else 1)} for name, each in named])


def plain_faster_b(model):
    weights = trained_weights(model)
    return faster_b([{"params": weights.values(), "param_names": weights}], LR)


CASES = {
    "decay": ("gpt2", {"weight_decay": 0.5, "eps": 0.1}, lambda m: adamw(trainer_groups(m), weight_decay=0.5, eps=0.1)),
    "verl": ("qwen2", VERL, lambda m: adamw(m.parameters(), betas=(0.9, 0.999), weight_decay=0.01)),
    "amsgrad": ("llama", {"args": {"amsgrad": True}}, lambda m: adamw(m.parameters(), amsgrad=True)),
    "muon": ("llama", {"name": "muon", "weight_decay": 0.5}, lambda m: PlainMuon(m, LR, 0.5)),
    "muon experts": ("sinks", {"name": "muon", "args": {"momentum": 0.5}}, lambda m: PlainMuon(m, LR, momentum=0.5)),
    "muon conv1d": ("gpt2", {"name": "muon"}, lambda m: PlainMuon(m, LR)),
    "muon mamba": ("mamba", {"name": "muon"}, lambda m: PlainMuon(m, LR)),
    "muon lora": ("llama", {"name": "muon"}, lambda m: PlainMuon(m, LR)),
    "adafactor": ("llama", {"name": torch.optim.Adafactor}, lambda m: torch.optim.Adafactor(m.parameters(), LR)),
    "adagrad": ("llama", {"name": torch.optim.Adagrad}, lambda m: torch.optim.Adagrad(m.parameters(), LR)),
    "its own decay": ("llama", {"name": torch.optim.AdamW}, lambda m: torch.optim.AdamW(trainer_groups(m), LR)),
    "nested": ("llama", {"name": Averaging, "args": {"window": 3}}, lambda m: Averaging(m.parameters(), LR, 3)),
    "counting": ("llama", {"name": Counting}, lambda m: Counting(m.parameters(), LR)),
    "regrouped lora": ("llama", {"name": faster_b}, plain_faster_b),
}


@pytest.mark.parametrize("case", CASES)
def test_updates_equal_plain_torch_to_the_bit_across_checkpoints_and_offloading(tiny, tmp_path, case):
    name, table, make_plain = CASES[case]
    lora, model = 2 if "lora" in case else None, plain_model(tiny(name))
    if lora:
        torch.manual_seed(0)
        get_peft_model(model, LoraConfig(r=lora, lora_alpha=32, target_modules="all-linear"))
    plain, learner = make_plain(model), learner_of(tiny(name), table | {"clip": 0}, lora=lora)
    for seed in range(4):
        if seed == 2:
            save_learner(learner, tiny(name), tmp_path)
            learner = learner_of(tiny(name), table | {"clip": 0}, lora=lora, offload=case != "counting")
            assert not load_learner(learner, tmp_path)
        update(learner, seed)
        randomise_gradients(trained_weights(model), seed)
        plain.step()
    torch.testing.assert_close(learner.policy_model.trainable(), trained_weights(model), rtol=0, atol=0)


def test_a_large_matrix_on_a_cpu_takes_no_bf16_product_and_gets_the_update_of_torch():
    ours, theirs = torch.zeros(160, 128), torch.zeros(160, 128)
    factory = OptimizerFactory(settings=parse_optimizer({"name": "muon", "clip": 0}), matrices=frozenset("w"))
    optimizer, products = Optimizer({"w": ours}, factory=factory), []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "mm" in str(func):
                products.append(args[0].dtype)
            return func(*args, **kwargs or {})

    for weight in (ours, theirs):
        randomise_gradients({"w": weight}, 0)
    with Watching():
        optimizer.update(LR, 1)
    torch.optim.Muon([theirs], LR, adjust_lr_fn="match_rms_adamw").step()
    assert set(products) == {torch.float32} and (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("clip", [1e-4, 1, 1e6])
def test_clipping_and_the_schedule_are_those_of_torch(tiny, clip):
    learner, model = learner_of(tiny(), {"name": torch.optim.SGD, "clip": clip}), plain_model(tiny())
    randomise_gradients(trained_weights(model), 0)
    randomise_gradients(weights := learner.policy_model.trainable(), 0)
    for weight in model.parameters():
        weight.grad /= 1e5 if clip < 1 else 8
    norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), clip))
    torch.optim.SGD(model.parameters(), 100).step()
    assert learner.optimizer.update(100, 1e5 if clip < 1 else 8) == pytest.approx(norm)
    torch.testing.assert_close(weights, trained_weights(model), rtol=1e-5, atol=1e-7 if clip < 1 else 1e-6)


@pytest.mark.parametrize("name", ["qwen2", "gpt2", "gemma3", "qwen3_5", "mamba", "sinks", "roberta"])
def test_the_weights_that_decay_are_those_of_the_trainer(tiny, name):
    module = empty_module(tiny(name))
    names = {name for name, _ in module.named_parameters()}
    decayed = names - OptimizerFactory.of(settings_of(tiny(name), TRL), module).undecayed
    assert decayed == names & set(Trainer.get_decay_parameter_names(None, module)) != names


@pytest.mark.parametrize("value", [0.0, math.inf])
@pytest.mark.parametrize("name", ["adamw", "muon", torch.optim.Adagrad])
def test_nothing_decays_in_a_step_without_a_usable_gradient(tiny, name, value):
    learner = learner_of(tiny(), {"name": name, "weight_decay": 0.5, "clip": 0})
    for weight in (weights := learner.policy_model.trainable()).values():
        weight.grad = torch.full_like(weight, value)
    assert learner.optimizer.update(LR, 1) == value
    torch.testing.assert_close(weights, trained_weights(plain_model(tiny())), rtol=0, atol=0)
    assert not learner.optimizer.has_updated


def test_an_fp16_overflow_reaches_no_state(tiny):
    def step(scale):
        learner = learner_of(tiny(), {"name": Counting}, precision="fp16")
        learner.scale.value = scale
        learner.add(train_episodes(random_groups(0)[0]))
        return learner.finish_step(LR).metrics["tokens_computed"], learner.optimizer.inner.steps

    (retried, retried_steps), (usual, steps) = step(2.0**20), step(2.0**8)
    assert retried > usual and retried_steps == steps == 1


def test_a_resume_keeps_the_state_and_takes_the_new_options(tiny, tmp_path):
    learner, model = learner_of(tiny(), {"clip": 0}), plain_model(tiny())
    update(learner, 0)
    save_learner(learner, tiny(), tmp_path)
    load_learner(learner := learner_of(tiny(), VERL | {"clip": 0}), tmp_path)
    update(learner, 1)
    plain = adamw(model.parameters())
    for seed in range(2):
        randomise_gradients(trained_weights(model), seed)
        plain.step()
        plain.param_groups[0].update(betas=(0.9, 0.999), weight_decay=0.01)
    torch.testing.assert_close(learner.policy_model.trainable(), trained_weights(model), rtol=0, atol=0)


@pytest.mark.parametrize(("before", "after"), [(None, CRITIC), (CRITIC, None)])
def test_another_optimizer_starts_afresh_from_a_checkpoint_and_says_so(tiny, tmp_path, before, after):
    update(learner := learner_of(tiny(), "adamw", objective=before), 0)
    save_learner(learner, tiny(), tmp_path)
    (note,) = load_learner(learner := learner_of(tiny(), {"name": "muon", "clip": 0}, objective=after), tmp_path)
    assert "'muon' starts from a fresh one" in note and learner.optimizer.has_updated
    update(learner, 1)
    randomise_gradients(trained_weights(model := plain_model(tmp_path)), 1)
    PlainMuon(model, LR).step()
    torch.testing.assert_close(learner.policy_model.trainable(), trained_weights(model), rtol=0, atol=0)


class Normalised(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_([each for group in self.param_groups for each in group["params"]], 1)
        super().step()


class Secretive(torch.optim.SGD):
    def step(self):
        vars(self).setdefault("history", []).append(1)
        for weight in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            weight.grad *= len(self.history)
        super().step()


class Opaque(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["projector"] = object()


@pytest.mark.parametrize(
    ("table", "layout", "message"),
    [
        (Normalised, {"ranks": 2}, "'Normalised' updates a weight by what it knows of the others"),
        (Counting, {"offload": True}, "must be given all at once"),
        (Secretive, {}, "could not be resumed"),
        (Opaque, {}, "cannot be saved. Its state holds a object"),
        (torch.optim.LBFGS, {}, "LBFGS doesn't support per-parameter options"),
        (lambda groups, lr: None, {}, "returned NoneType"),
        ({"name": torch.optim.SGD, "betas": [0.9, 0.9]}, {}, "(?s)argument 'betas'.*It is called with"),
        ({"name": "muon", "args": {"momentun": 0.9}}, {}, "momentun"),
    ],
)
def test_an_optimizer_that_would_go_wrong_is_refused_before_any_weight_is_read(tiny, table, layout, message):
    with pytest.raises(SettingsError, match=message):
        count_weights(settings_of(tiny(), table), layout=MemoryLayout(**layout))


def test_the_memory_plan_never_offloads_what_must_see_all_weights(tiny):
    assert not host_holds_moments(count_weights(settings_of(tiny(), Normalised)))
    assert host_holds_moments(count_weights(settings_of(tiny(), torch.optim.SGD)))


def test_an_exception_in_a_later_step_stops_the_run_with_its_traceback(tiny):
    learner = learner_of(tiny(), torch.optim.SGD)
    learner.optimizer.inner.register_step_post_hook(lambda *_: 1 / 0)
    with pytest.raises(RunError, match=r"(?s)`optimizer` 'SGD' raised.*ZeroDivisionError"):
        update(learner, 0)
    with pytest.raises(RunError, match="failed halfway"):
        learner.optimizer.check_whole()


@pytest.mark.parametrize(
    "table", ["muon", {"args": {"amsgrad": True}}, torch.optim.Adafactor, torch.optim.SGD, torch.optim.RMSprop]
)
def test_the_counted_state_is_just_below_the_real_one(tiny, table):
    update(learner := learner_of(tiny("qwen3_moe"), table), 0)
    held = sum(moment.nbytes for moment in learner.optimizer.moments().values())
    counted = count_weights(settings_of(tiny("qwen3_moe"), table))
    assert 0 <= held - counted.moment_bytes < 0.5 * counted.trained
    assert counted.checkpoint_bytes == 4 * counted.trained + counted.moment_bytes
