"""The path for a GPU, as far as a CPU can run it: the compiled forward pass, and gradients by torch's reference."""

from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention

from flat_reference import random_groups, relative_error
from learner.test_gradients import flat_reference_of, learn
from random_trees import REACHES, dense_mask, plain_attention, random_inputs, random_section
from rollwright.model import attention, compatibility, compiled, flex
from rollwright.model.attention import TreePlan
from rollwright.model.loading import load_policy_model
from rollwright.model.parallelize import ProcessGroup
from rollwright.model.plan import Layer


@pytest.fixture(scope="module")
def reference_kernel():
    """Traced with gradients as on a GPU, and then run by torch's reference implementation."""
    counter = CompileCounterWithBackend("aot_eager")
    return counter, torch.compile(flex._attention, fullgraph=True, dynamic=False, backend=counter)


@pytest.fixture
def compilations(reference_kernel, monkeypatch):
    counter, kernel = reference_kernel
    monkeypatch.setattr(flex, "_compiled", lambda: kernel)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(compatibility, "_FLEX_DEVICES", ("cpu", "cuda"))
    return counter


def test_the_compiled_kernel_equals_plain_attention_on_random_trees_and_is_compiled_once():
    for seed in range(12):
        section = random_section(seed, 400 if seed else 5)
        plan, inputs = TreePlan(section, torch.device("cpu")), random_inputs(section, value_size=32)
        for name, (reach, _) in REACHES.items():
            with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
                ours = plan.attend(Layer(0, 0.3, reach, softcap=2.0, flex=True), *inputs)
            expected = plain_attention(*inputs, dense_mask(section, name), scale=0.3, cap=2.0)
            torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("name", "recompute"), [("sinks", False), ("capped_attention", True)])
def test_a_step_has_the_flat_gradient_and_compiles_nothing_after_the_trial(
    tiny, compilations, monkeypatch, name, recompute
):
    policy_model = load_policy_model(tiny(name), precision="fp32", activation_checkpointing=recompute)
    assert policy_model.flex and not policy_model.notes
    before = compilations.frame_count
    monkeypatch.delattr(TreePlan, "tiles")
    _, reference = flat_reference_of(tiny(name), 140)
    for budget in (70, None):
        _, gradients = learn(policy_model, random_groups(1, 140), micro_batch_tokens=budget)
        assert all(relative_error({key: gradients[key]}, {key: reference[key]}) < 1e-3 for key in reference)
    assert compilations.frame_count == before


def test_rounding_in_16_bits_passes_the_trial(tiny, compilations):
    policy_model = load_policy_model(tiny("sinks"), precision="bf16", lora=4)
    assert policy_model.flex, policy_model.notes


def wrong_last_token(mask, layer, query, key, value):
    output = flex.flex_attend(mask, layer, query, key, value)
    return torch.cat([output[:-1], output[:1]]) if len(query) % 128 == 1 else output


def no_gradient_for_the_path(mask, layer, query, key, value):
    depth = len(key) - len(query)
    return flex.flex_attend(mask, layer, query, torch.cat([0 * key[:depth] + key[:depth].detach(), key[depth:]]), value)


def no_compiler(*_):
    raise RuntimeError("Triton is not installed")


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (wrong_last_token, "computes attention wrongly for 129 tokens"),
        (no_gradient_for_the_path, "the gradient of attention's keys wrongly"),
        (no_compiler, "raised RuntimeError: Triton is not installed"),
    ],
)
def test_a_faulty_kernel_gives_way_with_a_note(tiny, compilations, monkeypatch, kernel, cause):
    monkeypatch.setattr(attention, "flex_attend", kernel)
    policy_model = load_policy_model(tiny("sinks"), precision="fp32")
    [note] = policy_model.notes
    assert cause in note and not policy_model.flex and not policy_model.own_cache_because
    _, gradients = learn(policy_model, random_groups(1, 140))
    assert relative_error(gradients, flat_reference_of(tiny("sinks"), 140)[1]) < 1e-4


def test_a_fault_on_another_rank_counts_on_this_one(tiny, compilations, monkeypatch):
    monkeypatch.setattr(ProcessGroup, "gather", lambda _, value: [value, value or "rank 1 failed"])
    monkeypatch.setattr(ProcessGroup, "together", lambda _: nullcontext())
    policy_model = load_policy_model(tiny("sinks"), precision="fp32")
    assert not policy_model.flex and "rank 1 failed" in policy_model.notes[0]


def test_it_runs_inside_compiled_layers(tiny, compilations, monkeypatch):
    monkeypatch.setattr(compiled, "_BACKEND", "aot_eager")
    # That check runs an operator where the reference implementation cannot use vmap.
    monkeypatch.setattr(torch._functorch.config, "check_custom_op_aliasing", False)
    policy_model = load_policy_model(tiny("capped_attention"), precision="fp32")
    before = compilations.frame_count
    compiled.compile_layers(policy_model)
    assert policy_model.flex and not policy_model.notes
    monkeypatch.delattr(TreePlan, "tiles")
    _, gradients = learn(policy_model, random_groups(1, 140), micro_batch_tokens=70)
    assert relative_error(gradients, flat_reference_of(tiny("capped_attention"), 140)[1]) < 1e-4
    assert compilations.frame_count == before
