"""Compiled layers, in the learner and in the sampler, against plain transformers on flat sequences."""

import gc
import os
import random
import shutil
import sys
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from transformers import GPT2Config, GPT2LMHeadModel, Qwen3Config, Qwen3ForCausalLM

from exactness import largest_gap, two_turns
from flat_reference import (
    flat_gradients,
    flat_logprobs,
    make_group,
    make_turn,
    plain_model,
    random_ids,
    relative_error,
    train_episodes,
)
from learner.process_groups import on_ranks
from model.flat_vision import oracle  # noqa: F401
from rollwright.learner.learner import Learner
from rollwright.model import compiled, interface
from rollwright.model.attention import TreePlan
from rollwright.model.compiled import Compiler, compile_layers
from rollwright.model.loading import add_lora, load_policy_model, sampling_copy
from rollwright.model.parallelize import LayerForward, call_layer
from rollwright.sampler import cpu_kernels
from rollwright.sampler.engine import Sampler
from rollwright.types.token_tree import TokenTree
from tiny_models import VOCABULARY, detokenize, tokenizer


@pytest.fixture
def quick_backend(monkeypatch):
    """The same graphs, forward and backward, without the seconds that making their kernels takes."""
    monkeypatch.setattr(compiled, "_BACKEND", "aot_eager")


def group_of(plain, prompt_length):
    rng = random.Random(prompt_length)
    prompt, turns = random_ids(rng, prompt_length), []
    for length in (9, 2, 14, 5):
        reply = random_ids(rng, length)
        turns.append([make_turn(prompt, reply, logprobs=flat_logprobs(plain, prompt, reply).tolist())])
    return make_group(turns, [0.0, 1.0, 0.3, 0.5])


def gradient_of(policy_model, group, micro_batch_tokens):
    learner = Learner(policy_model, micro_batch_tokens=micro_batch_tokens)
    learner.optimizer.drop_gradient()
    learner.add(train_episodes(group))
    while learner.has_work:
        learner.work()
    return {name: weight.grad / 30 for name, weight in policy_model.trainable().items()}


def is_compiled(policy_model):
    layers = policy_model.module.model.layers
    return [isinstance(layer.forward, LayerForward) and layer.forward.run is not call_layer for layer in layers]


@pytest.fixture
def plain_calls(monkeypatch):
    """One entry for each call of attention from a layer that does not run compiled."""
    calls, attend = [], interface._attend

    def counting(*arguments):
        if sys._getframe(1).f_code is interface._planned_attention.__code__:
            calls.append(len(arguments[0]))
        return attend(*arguments)

    monkeypatch.setattr(interface, "_attend", counting)
    return calls


@pytest.mark.skipif(not shutil.which("g++") and os.environ.get("CI") != "true", reason="Needs g++")
def test_a_layer_is_one_graph_for_all_layers_and_lengths_and_its_gradient_is_exact(tiny, plain_calls):
    policy_model, plain = load_policy_model(tiny("qwen3")), plain_model(tiny("qwen3"))
    graphs, breaks = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    compile_layers(policy_model)
    assert not policy_model.notes
    plain_calls.clear()
    # With the smaller budgets, later micro-batches read keys that a compiled pass without gradients has left.
    for prompt_length, budget in ((12, 512), (70, 24), (1100, 400)):
        group = group_of(plain, prompt_length)
        assert relative_error(gradient_of(policy_model, group, budget), flat_gradients(plain, [group])[1]) < 1e-4
    assert set(plain_calls) <= {1}
    assert counters["stats"]["unique_graphs"] == graphs + 2  # With gradients, and without.
    assert sum(counters["graph_break"].values()) == breaks


@pytest.mark.parametrize(("name", "lora"), [("capped_attention", 2), ("qwen3_5", None)])
def test_with_checkpointing_windows_a_lora_or_mixers(tiny, quick_backend, plain_calls, name, lora):
    policy_model = load_policy_model(tiny(name), lora=lora, activation_checkpointing=True)
    plain = plain_model(tiny(name))
    if lora:
        add_lora(plain, lora, 0)
        for key, weight in policy_model.trainable().items():
            plain.get_parameter(key).data.copy_(weight.data.normal_(std=0.05))
    compile_layers(policy_model)
    assert is_compiled(policy_model) == ([True, True] if lora else [False, True, False])
    plain_calls.clear()
    group = group_of(plain, 40)
    assert relative_error(gradient_of(policy_model, group, 24), flat_gradients(plain, [group])[1]) < 1e-4
    assert set(plain_calls) <= {1}


def test_checkpointing_frees_the_graphs_of_attention(tiny, quick_backend, monkeypatch):
    policy_model, leaves, leaf = load_policy_model(tiny(), activation_checkpointing=True), [], interface._leaf
    compile_layers(policy_model)

    def noted(tensor):
        leaves.append(weakref.ref(made := leaf(tensor)))
        return made

    monkeypatch.setattr(interface, "_leaf", noted)
    gc.disable()
    try:
        hidden = policy_model.hidden(TreePlan(TokenTree([np.arange(9)]).whole, policy_model.device))
        assert len(leaves) == 6 and not any(each() is not None for each in leaves)
        hidden.sum().backward()
        assert len(leaves) == 12 and not any(each() is not None for each in leaves)
    finally:
        gc.enable()


def test_on_two_ranks(tiny):
    folder, plain = tiny(), plain_model(tiny())
    group = group_of(plain, 40)

    def work(process_group):
        compiled._BACKEND = "aot_eager"
        policy_model = load_policy_model(folder, process_group=process_group)
        compile_layers(policy_model)
        assert all(is_compiled(policy_model))
        return {name: each.full_tensor() for name, each in gradient_of(policy_model, group, 24).items()}

    assert relative_error(on_ranks(2, work)[0], flat_gradients(plain, [group])[1]) < 1e-4


def test_one_graph_serves_a_samplers_prefills_and_its_decoding(tiny, quick_backend, plain_calls):
    """As on a GPU."""
    sampling = sampling_copy(load_policy_model(tiny()))
    sampler = Sampler(sampling, detokenize, cache_tokens=500, compile=True)
    sampler.decoder._fast = replace(sampler.decoder._fast, new_capture=None)
    for layer in cpu_kernels.linear_layers(sampling.module):
        layer.__class__ = torch.nn.Linear
    compile_layers(sampling, sampling=True)
    plain_calls.clear()
    assert largest_gap(plain_model(tiny()), two_turns(sampler, list(range(3, 30)))) < 1e-4
    assert not plain_calls and not sampling.notes


def test_attention_is_not_repeated_to_save_memory(tmp_path, monkeypatch):
    """The compiler would like to where the heads are wider than the model, as in Qwen3-0.6B."""
    monkeypatch.setattr(compiled, "_BACKEND", "aot_eager_decomp_partition")
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = Qwen3Config(vocab_size=len(VOCABULARY), hidden_size=32, intermediate_size=96, num_hidden_layers=1, **heads)
    Qwen3ForCausalLM(config).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    policy_model, plain = load_policy_model(str(tmp_path)), plain_model(str(tmp_path))
    compile_layers(policy_model)
    assert not policy_model.notes
    group = group_of(plain, 12)
    assert relative_error(gradient_of(policy_model, group, 24), flat_gradients(plain, [group])[1]) < 1e-4


@pytest.mark.parametrize("oracle", ["qwen3_vl"], indirect=True)
def test_a_vision_models_layers_run_compiled(oracle, quick_backend, plain_calls):  # noqa: F811
    compile_layers(policy_model := load_policy_model(oracle.folder))
    plain_calls.clear()
    learner = Learner(policy_model)
    learner.add(train_episodes(oracle.group()))
    assert learner.finish_step(0.0).metrics["grad_norm"] > 0 and not plain_calls


def test_the_trial_of_a_gpu_fits_a_model_with_few_positions(tmp_path, quick_backend, monkeypatch):
    config = GPT2Config(vocab_size=len(VOCABULARY), n_positions=64, n_embd=8, n_layer=1, n_head=1)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    monkeypatch.setitem(compiled._TRIAL_TOKENS, "cpu", compiled._TRIAL_TOKENS["cuda"])
    compile_layers(policy_model := load_policy_model(str(tmp_path)), sampling=True)
    assert not policy_model.notes


def wrong_gradient(graph, inputs):
    def run(*arguments):
        return [each + (each - each.detach()) / 100 if each.requires_grad else each for each in graph(*arguments)]

    return run


def no_compiler(graph, inputs):
    raise FileNotFoundError("g++")


@pytest.mark.parametrize(("backend", "cause"), [(wrong_gradient, "differ"), (no_compiler, "FileNotFoundError: g++")])
def test_layers_that_fail_their_trial_stay_plain(tiny, monkeypatch, backend, cause):
    monkeypatch.setattr(compiled, "_BACKEND", backend)
    policy_model, plain = load_policy_model(tiny()), plain_model(tiny())
    compile_layers(policy_model)
    (note,) = policy_model.notes
    assert cause in note and not any(is_compiled(policy_model))
    assert all(weight.grad is None for weight in policy_model.module.parameters())
    group = group_of(plain, 12)
    assert relative_error(gradient_of(policy_model, group, 24), flat_gradients(plain, [group])[1]) < 1e-4


@pytest.mark.parametrize(
    ("choice", "steps", "expected"),
    [(None, 5, []), (None, 50, [1]), (None, None, [10]), (True, 5, [0]), (False, 50, [])],
)
def test_a_cpu_compiles_once_if_enough_of_the_run_is_left(tiny, monkeypatch, choice, steps, expected):
    policy_model, versions, version = load_policy_model(tiny()), [], 0
    monkeypatch.setattr(compiled, "compile_layers", lambda _: versions.append(version))
    monkeypatch.setattr(compiled, "_LEAST_WORK_ON_A_CPU", 1000 * compiled._weights(policy_model))
    compiler = Compiler(policy_model, choice, steps)
    for version in range(1, (steps or 20) + 1):
        compiler.after_step(version, 100)
    assert versions == expected
