"""The code for CUDA, run on a CPU against an emulation of a faulty kernel: pytorch/pytorch#191937."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from rollwright.model import attention
from rollwright.model.attention import TreePlan
from rollwright.model.interface import IMPLEMENTATION
from rollwright.model.loading import load_policy_model
from rollwright.model.plan import Layer
from rollwright.types.token_tree import TokenTree


class AsIfOnCuda(torch.Tensor):
    is_cuda = True


def faulty_kernel(block, is_affected):
    """If the last block holds one query, that query gets the first row of the mask."""

    def kernel(query, key, value, attn_mask, **options):
        if query.shape[2] % block == 1 and is_affected(key, value):
            attn_mask = torch.cat([attn_mask[:-1], attn_mask[:1]])
        return scaled_dot_product_attention(query, key, value, attn_mask, **options)

    return kernel


@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize("size", [33, 65, 97, 129])
def test_an_episode_never_reads_the_text_of_another_on_cuda(monkeypatch, size, key_heads):
    kernel = faulty_kernel(32, lambda key, value: key.stride(1) == value.stride(1) == 0)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", kernel)
    tree = TokenTree([np.arange(20), np.arange(20, size)])
    plan = TreePlan(tree.whole, torch.device("cpu"))
    plan._tile = 2048
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(size, heads, 8, generator=generator) for heads in (4, key_heads, key_heads)]
    output = plan.attend(Layer(0), *(x.as_subclass(AsIfOnCuda) for x in inputs))
    for path in tree.paths:
        alone = scaled_dot_product_attention(
            *(x[path].transpose(0, 1) for x in inputs), is_causal=True, enable_gqa=True
        )
        assert torch.allclose(output[path], alone.transpose(0, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "precision", "block"), [("llama", "fp32", 64), ("qwen3_moe", "bf16", 32), ("gemma3", "fp16", 128)]
)
def test_the_trial_at_start_finds_one_wrong_token_and_takes_the_plain_path(tiny, monkeypatch, name, precision, block):
    assert not load_policy_model(tiny(name), precision=precision).own_cache_because
    plan_tiles = TreePlan.__init__

    def with_tiles_of_cuda(plan, *arguments, **options):
        plan_tiles(plan, *arguments, **options)
        plan._tile = 2048

    monkeypatch.setattr(TreePlan, "__init__", with_tiles_of_cuda)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", faulty_kernel(block, lambda *_: True))
    policy_model = load_policy_model(tiny(name), precision=precision)
    assert f"wrongly for {block + 1} tokens" in policy_model.own_cache_because
    assert policy_model.module.config._attn_implementation != IMPLEMENTATION
