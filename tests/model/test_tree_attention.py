"""The block mask for `flex_attention`, and large trees on a CPU."""

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

from random_trees import REACHES, dense_mask, plain_attention, random_inputs, random_section
from rollwright.model import attention, compatibility, flash
from rollwright.model.attention import TreePlan
from rollwright.model.flex import BLOCK
from rollwright.model.loading import load_policy_model
from rollwright.model.plan import UNLIMITED, Layer
from rollwright.types.token_tree import TokenTree

CPU = torch.device("cpu")


def chosen_blocks(counts, indices):
    counts, indices = counts[0, 0], indices[0, 0].long()
    listed = torch.arange(indices.shape[1]) < counts[:, None]
    return torch.zeros_like(listed).scatter(1, indices, listed)


@pytest.mark.parametrize("reach", REACHES)
def test_the_block_mask_is_the_dense_one_and_lists_only_the_blocks_that_are_needed(reach):
    full_blocks = 0
    for seed in range(16):
        section = random_section(seed)
        mask, dense = TreePlan(section, CPU).tree_mask(REACHES[reach][0]), dense_mask(section, reach)
        queries, keys = len(mask.earliest), len(mask.ends)
        blocks = mask.block_mask(queries, keys)
        padded = pad(dense, (0, keys - dense.shape[1], 0, queries - len(dense)))
        assert blocks.mask_mod(0, 0, torch.arange(queries)[:, None], torch.arange(keys)).equal(padded)
        some = padded.view(-1, BLOCK, keys // BLOCK, BLOCK).any(3).any(1)
        padded[len(dense) :] = True  # What the queries of the padding see is dropped.
        full = some & padded.view(-1, BLOCK, keys // BLOCK, BLOCK).all(3).all(1)
        assert chosen_blocks(blocks.kv_num_blocks, blocks.kv_indices).equal(some & ~full)
        assert chosen_blocks(blocks.full_kv_num_blocks, blocks.full_kv_indices).equal(full)
        assert chosen_blocks(blocks.q_num_blocks, blocks.q_indices).equal((some & ~full).T)
        assert chosen_blocks(blocks.full_q_num_blocks, blocks.full_q_indices).equal(full.T)
        assert all(each.is_contiguous() and each.dtype == torch.int32 for each in (*mask.by_query, *mask.by_key))
        full_blocks += int(full.sum())
    assert full_blocks or reach == "narrow"


def test_the_block_mask_computes_few_more_pairs_than_long_replies_need():
    tree = TokenTree([np.array([*range(200), *[reply] * 1100]) for reply in range(16)])
    partial, _, full, _ = TreePlan(tree.whole, CPU).tree_mask(UNLIMITED).by_query
    ratio = int(partial.sum() + full.sum()) * BLOCK**2 / (tree.positions + 1).sum()
    print(f"{ratio:.3f} times the pairs that are needed")
    assert 1 < ratio < 1.35


@pytest.mark.parametrize(("reach", "dtype"), [("all", torch.float32), ("wide", torch.float32), ("all", torch.bfloat16)])
@pytest.mark.parametrize("seed", range(4))
def test_a_large_tree_on_a_cpu_equals_plain_attention(monkeypatch, seed, reach, dtype):
    monkeypatch.setattr(attention, "_SMALL_TREE", 0)
    monkeypatch.setattr(attention, "_LEAST_UNMASKED", 8)
    section = random_section(seed, 250)
    inputs = random_inputs(section, requires_grad=True)
    ours = TreePlan(section, CPU).attend(Layer(0, 0.2, REACHES[reach][0]), *(each.to(dtype) for each in inputs))
    plain = plain_attention(*inputs, dense_mask(section, reach), scale=0.2)
    results = [[each.float(), *torch.autograd.grad(each.float().sin().sum(), inputs)] for each in (ours, plain)]
    for our, expected in zip(*results, strict=True):
        assert (our - expected).norm() < (1e-5 if dtype == torch.float32 else 2e-2) * expected.norm()


def test_a_wrong_backward_pass_of_the_cpu_kernel_is_found_at_start(tiny, monkeypatch):
    kernel = flash._backward
    monkeypatch.setattr(flash, "_backward", lambda *args, **options: [1.01 * x for x in kernel(*args, **options)])
    assert "gradient of attention's queries wrongly" in load_policy_model(tiny(), precision="fp32").own_cache_because


def test_where_nothing_is_compiled_flex_attention_gives_way_rather_than_hold_all_scores(tiny, monkeypatch):
    monkeypatch.setattr(compatibility, "_FLEX_DEVICES", ("cpu", "cuda"))
    with torch.compiler.set_stance("force_eager"):
        policy_model = load_policy_model(tiny(), precision="fp32")
    assert not policy_model.flex and not policy_model.own_cache_because
    [note] = policy_model.notes
    assert "without `flex_attention`, because torch.compile is turned off" in note
