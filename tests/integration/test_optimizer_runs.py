"""Whole runs and sharded learners under each kind of optimizer, against plain torch."""

import inspect

import pytest
import torch
from peft import LoraConfig, get_peft_model

import plain_optimizers
import rollwright as rw
from flat_reference import flat_gradients, plain_model
from integration.runs import vowel_task
from learner.process_groups import on_ranks
from model.checkpoints import peft_model
from plain_optimizers import TRL, VERL, Averaging, PlainMuon, randomise_gradients, trained_weights, trainer_groups
from rollwright.algorithms.algorithm import Objective
from rollwright.config.optimizer import LoraSettings, parse_optimizer
from rollwright.config.settings import Settings
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.hosting import build_learner
from rollwright.model.parallelize import ONE_PROCESS
from rollwright.types.errors import RunError, SettingsError

LR = 1e-3
SLOW = pytest.mark.slow
TWO_RANKS = {"sampler": {"kind": "sampler"}, "learner": {"kind": "learner", "replicas": 2}}


def train(model, out, **options):
    options = {"steps": 3, "groups_per_step": 2, "lr": LR, "precision": "fp32", "compile": False} | options
    return rw.train(model=model, tasks=[vowel_task("vowels")], out=out, **options)


def error_against(run, model, make_optimizer, trained=None):
    """Trains `model` on the run's episodes. Returns the largest error of a tensor, over how far that moved."""
    optimizer = make_optimizer(model)
    weights = trained_weights(model)
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    norms = []
    for row in run.metrics():
        episodes = [episode for episode in run.episodes() if episode.step == row["step"]]
        flat_gradients(model, [[e for e in episodes if e.group == group] for group in {e.group for e in episodes}])
        norms.append(float(torch.nn.utils.clip_grad_norm_(weights.values(), 1)))
        optimizer.step()
    assert len(norms) == 3 and min(norms) > 0 and max(norms) > 1, "every step must update, and one must clip"
    trained = trained or plain_model(run.model_path)
    with torch.no_grad():
        errors = [(trained.get_parameter(name) - w).norm() / (w - start[name]).norm() for name, w in weights.items()]
    print(f"{type(optimizer).__name__}: {max(errors):.1e}")
    return float(max(errors))


def as_in_trl(model):
    from trl import GRPOConfig

    config = GRPOConfig(use_cpu=True, bf16=False, report_to=[])
    assert config.max_grad_norm == 1
    betas = config.adam_beta1, config.adam_beta2
    return torch.optim.AdamW(trainer_groups(model), LR, betas, config.adam_epsilon, config.weight_decay)


def as_in_verl(model):
    """Its FSDP workers give all weights to AdamW, with these defaults of trainer/config/optim/fsdp.yaml."""
    return torch.optim.AdamW(model.parameters(), LR, betas=(0.9, 0.999), weight_decay=0.01)


def as_by_default(model):
    return torch.optim.AdamW(model.parameters(), LR, betas=(0.9, 0.95), weight_decay=0)


@pytest.mark.parametrize(("table", "plain", "other"), [(TRL, as_in_trl, as_in_verl), (VERL, as_in_verl, as_in_trl)])
def test_three_updates_under_the_defaults_of_trl_and_of_verl(tiny, tmp_path, table, plain, other):
    run = train(tiny(), tmp_path, optimizer=table)
    assert error_against(run, plain_model(tiny()), plain) < 1e-4
    for wrong in (other, as_by_default):
        assert error_against(run, plain_model(tiny()), wrong) > 2e-3


@SLOW
def test_muon_resumes_on_two_ranks_and_no_other_optimizer_does(tiny, tmp_path):
    table = {"name": "muon", "weight_decay": 0.1}
    train(tiny(), tmp_path, optimizer=table, steps=1)
    with pytest.raises(SettingsError, match="`optimizer` was 'muon' and is now 'adamw'"):
        train(tiny(), tmp_path)
    run = train(tiny(), tmp_path, optimizer=table, pools=TWO_RANKS)
    # Muon orthogonalises in bf16, where the last bit of a gradient can change a rounding.
    assert error_against(run, plain_model(tiny()), lambda model: PlainMuon(model, LR, 0.1)) < 0.05
    assert error_against(run, plain_model(tiny()), lambda model: PlainMuon(model, LR, 0.1, momentum=0.5)) > 0.1


@pytest.mark.parametrize("pools", [{}, pytest.param(TWO_RANKS, marks=SLOW)], ids=["one process", "two ranks"])
def test_an_optimizer_from_a_file_trains_a_lora_across_a_resume(tiny, tmp_path, pools):
    (tmp_path / "own.py").write_text(f"import torch\n\n{inspect.getsource(plain_optimizers.Averaging)}")
    options = {"optimizer": {"name": f"{tmp_path}/own.py:Averaging", "args": {"window": 3}}, "lr": 0.05}
    options["lora"] = {"rank": 2, "alpha": 24, "targets": ["q_proj", "v_proj"]}
    train(tiny(), tmp_path / "run", steps=2, **options)
    with pytest.raises(SettingsError, match="`lora` was"):
        train(tiny(), tmp_path / "run", **options | {"lora": 2})
    run = train(tiny(), tmp_path / "run", pools=pools, **options)
    assert max(row["logprob_gap"] for row in run.metrics()) < 1e-4
    model = plain_model(tiny())
    torch.manual_seed(0)
    get_peft_model(model, LoraConfig(r=2, lora_alpha=24, target_modules=["q_proj", "v_proj"])).eval()
    saved = peft_model(plain_model(tiny()), run.adapter_path).get_base_model()
    assert error_against(run, model, lambda _: Averaging(trained_weights(model).values(), 0.05, 3), saved) < 1e-4


def test_any_number_of_ranks_makes_the_updates_of_one_process(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    one_layer = {"lora": LoraSettings(rank=1, targets=["layers.1.mlp.up_proj"])}
    cases = [
        (tiny("qwen3_moe"), {"name": "muon", "weight_decay": 0.1}, {}),  # On three ranks, one has no expert.
        (tiny(), {"name": torch.optim.Adafactor}, {}),
        (tiny(), {"name": torch.optim.Adagrad}, one_layer),  # There are fewer weights than ranks.
        (tiny(), {"name": Averaging}, {}),
    ]

    def go_on(number, process_group, steps):
        model, table, options = cases[number]
        optimizer = parse_optimizer(table | {"clip": 0})
        settings = Settings.model_construct(model=model, optimizer=optimizer, compile=False, **options)
        learner = build_learner(settings, Objective(), process_group, offload=process_group.size == 3)
        if steps[0]:
            assert not load_learner(learner, tmp_path / f"{number}-{steps[0]}")
        for step in steps:
            randomise_gradients(learner.policy_model.trainable(), step)
            learner.optimizer.update(0.01, 1)
        save_learner(learner, model, tmp_path / f"{number}-{steps[-1] + 1}")
        return learner

    def work(process_group):
        learners = [go_on(number, process_group, [process_group.size - 1]) for number in range(len(cases))]
        if not process_group.leads:
            learners[1].optimizer.inner.register_step_post_hook(lambda *_: 1 / 0)
        randomise_gradients(learners[1].policy_model.trainable(), 0)
        with pytest.raises(RunError, match="ZeroDivisionError"):
            learners[1].optimizer.update(0.01, 1)
        return sum(moment.nbytes for moment in learners[0].optimizer.moments().values())

    for number in range(len(cases)):
        go_on(number, ONE_PROCESS, [0])
    shares = on_ranks(2, work)
    on_ranks(3, work)
    for number in range(len(cases)):
        moved, unbroken = go_on(number, ONE_PROCESS, [3]), go_on(number, ONE_PROCESS, range(4))
        for read in (lambda learner: learner.policy_model.trainable(), lambda learner: learner.optimizer.moments()):
            # On a CPU, the last bit of AdamW's kernel depends on where a value lies in its tensor.
            tolerance = 0 if number else 1e-7
            torch.testing.assert_close(read(moved), read(unbroken), rtol=tolerance, atol=tolerance)
        assert moved.optimizer.outlines() == unbroken.optimizer.outlines()
    assert max(shares) < 1.1 * min(shares)
