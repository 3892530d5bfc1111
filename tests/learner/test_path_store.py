"""What the learner keeps alive of a recurrent model."""

import gc
import random
import weakref

import pytest
import torch

from flat_reference import make_group, make_turn, random_groups, random_ids, train_episodes
from rollwright.learner.learner import Learner
from rollwright.learner.path_store import MicroBatchPlan, PathStore
from rollwright.model.loading import load_policy_model
from rollwright.model.recurrence import tensors_of


@pytest.mark.parametrize("recompute", [False, True])
def test_no_pass_outlives_its_step(tiny, monkeypatch, recompute):
    plans, make = weakref.WeakSet(), MicroBatchPlan.__init__
    monkeypatch.setattr(MicroBatchPlan, "__init__", lambda plan, *rest: plans.add(plan) or make(plan, *rest))
    learner = Learner(load_policy_model(tiny("qwen3_5"), activation_checkpointing=recompute), micro_batch_tokens=20)
    learner.add(train_episodes(random_groups(1, 50)[0]))
    assert learner.finish_step(0.0).metrics["tokens_computed"] > 50
    gc.collect()
    assert not plans


def test_the_states_of_a_models_own_cache_take_memory_linear_in_the_path(tiny, monkeypatch):
    policy_model, sizes, save = load_policy_model(tiny("bloom")), [], PathStore.save_state

    def measured(store, *arguments):
        save(store, *arguments)
        tensors = tensors_of([state.batch.layers for state in store.states.values()])
        sizes.append(sum({each.data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values()))

    monkeypatch.setattr(PathStore, "save_state", measured)
    prompt = random_ids(random.Random(0), 400)
    learner = Learner(policy_model, micro_batch_tokens=20)
    learner.add(train_episodes(make_group([[make_turn(prompt, [token])] for token in (4, 5)], [0.0, 1.0])))
    learner.finish_step(0.0)
    assert len(sizes) == 19 and sizes[-1] == 19 * sizes[0]


@pytest.mark.parametrize(("name", "weight"), [("qwen3_5", "in_proj_qkv"), ("bloom", "query_key_value")])
def test_in_16_bits_all_segments_of_a_pass_share_one_copy_of_a_weight(tiny, name, weight):
    policy_model, casts = load_policy_model(tiny(name), precision="bf16"), []
    layer = next(layer for path, layer in policy_model.module.named_modules() if path.endswith(weight))

    def note(_layer, _inputs, output):
        nodes = [output.grad_fn]
        while not any(getattr(source, "variable", None) is layer.weight for source, _ in nodes[0].next_functions):
            nodes += [source for source, _ in nodes.pop(0).next_functions if source]
        casts.append(nodes[0])

    learner = Learner(policy_model)
    learner.add(train_episodes(random_groups(1, 50)[0]))
    with layer.register_forward_hook(note):
        assert torch.isfinite(torch.tensor(learner.finish_step(0.0).metrics["grad_norm"]))
    assert len(casts) > 1 and len(set(casts)) == 1
