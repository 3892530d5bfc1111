"""Our place in transformers' attention interface.

A forward pass sees one row of tokens in any order. The plan that travels with it says which keys each token sees.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "rollwright"


@dataclass(frozen=True)
class Layer:
    index: int
    scale: float | None
    window: int | None


class AttentionPlan(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Every tensor, the result too, is [tokens, heads, head size]."""


def additive_mask(visible: Tensor, query_at: Tensor, key_at: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Narrows `visible` [queries, keys] to a sliding window over the tokens' positions."""
    if window is not None:
        visible = visible & (key_at > query_at[:, None] - window)
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -torch.inf)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """The mask is [queries, keys]. The other tensors and the result are [tokens, heads, head size]."""
    query, key, value = query[None].transpose(1, 2), key[None].transpose(1, 2), value[None].transpose(1, 2)
    if query.is_cuda:
        # The memory-efficient kernel needs a key head for each query head, and they must be real copies. Given heads
        # that are expanded with stride 0, torch before 2.14 applies the mask's first row to the last of 33, 65, 129,
        # ... queries: https://github.com/pytorch/pytorch/issues/191937
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        # cuDNN's kernel would plan again for each new shape, and ours change at every call.
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    else:
        output = scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1)


def _planned_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attention_plan: AttentionPlan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("its attention scores are capped, biased or have sinks")
    if sliding_window is None:
        sliding_window = _configured_window(module)
    # Rotary embeddings leave queries and keys in fp32 under autocast.
    if query.dtype != value.dtype or key.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    # Unlike indexing, squeezing needs no copy in the backward pass.
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return attention_plan.attend(Layer(module.layer_idx, scaling, sliding_window), query, key, value)[None], None


def _configured_window(module: Any) -> int | None:
    """Some models put their window only into the mask, which transformers does not build for us."""
    kinds = getattr(module.config, "layer_types", None)
    if kinds and kinds[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None) or None


AttentionInterface.register(IMPLEMENTATION, _planned_attention)
