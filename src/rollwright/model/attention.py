"""Our implementation of transformers' attention interface.

A forward pass sees one row of tokens in any order. The plan that travels with it says which keys each token sees.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollwright.types.token_tree import TokenTree

IMPLEMENTATION = "rollwright"
# Up to this many tokens, a tree keeps its masks for the backward pass.
_SMALL_TREE = 1024


@dataclass(frozen=True)
class Layer:
    index: int
    scale: float | None
    window: int | None


class AttentionPlan(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Every tensor, the result too, is [tokens, heads, head size]."""


def additive_mask(visible: Tensor, query_at: Tensor, key_at: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Limits `visible` [queries, keys] to a sliding window over the tokens' positions."""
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


class TreePlan:
    """Attention over a token tree, with gradients, in memory linear in its tokens.

    Queries go in tiles of consecutive nodes. Whatever a tile sees outside itself is an ancestor of its first node, so
    it gathers only those keys. In a large tree, the backward pass works each tile out again and keeps no masks, scores
    or gathered keys, which would grow with the square of its depth.
    """

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        self.tokens = torch.as_tensor(tree.tokens, device=device)
        self.positions = torch.as_tensor(tree.positions, device=device)
        self._ends = torch.as_tensor(tree.ends, device=device)
        self._tile = 128 if device.type == "cpu" else 2048
        self._kept_tiles: dict[int | None, list[tuple[slice, Tensor, Tensor]]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if len(self.tokens) > _SMALL_TREE:
            output: Tensor = _TiledAttention.apply(query, key, value, self, layer)  # type: ignore[no-untyped-call]
            return output
        if layer.window not in self._kept_tiles:
            self._kept_tiles[layer.window] = list(self.tiles(layer.window, query.dtype))
        tiles = zip(query.split(self._tile), self._kept_tiles[layer.window], strict=True)
        return torch.cat([_attend(part, key, value, keys, mask, layer) for part, (_, keys, mask) in tiles])

    def tiles(self, window: int | None, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each tile's queries, the indices of its keys, and the mask between them."""
        for start in range(0, len(self.tokens), self._tile):
            stop = min(start + self._tile, len(self.tokens))
            queries = torch.arange(start, stop, device=self.tokens.device)[:, None]
            keys = torch.nonzero(self._ends[:stop] > start)[:, 0]
            visible = (keys <= queries) & (queries < self._ends[keys])
            mask = additive_mask(visible, self.positions[start:stop], self.positions[keys], window, dtype)
            yield slice(start, stop), keys, mask


def _attend(query: Tensor, key: Tensor, value: Tensor, keys: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    return masked_attention(query, key.index_select(0, keys), value.index_select(0, keys), mask, layer.scale)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: TreePlan, layer: Layer) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.plan, ctx.layer = plan, layer
        tiles = plan.tiles(layer.window, query.dtype)
        return torch.cat([_attend(query[rows], key, value, keys, mask, layer) for rows, keys, mask in tiles])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        query_grad = torch.empty_like(query)
        # A shared key collects gradient from many tiles, which 16 bits would round away.
        key_grad, value_grad = (torch.zeros(x.shape, device=x.device) for x in (key, value))
        for rows, keys, mask in ctx.plan.tiles(ctx.layer.window, query.dtype):
            q, k, v = (
                x.detach().requires_grad_()
                for x in (query[rows], key.index_select(0, keys), value.index_select(0, keys))
            )
            with torch.enable_grad():
                output = masked_attention(q, k, v, mask, ctx.layer.scale)
            dq, dk, dv = torch.autograd.grad(output, (q, k, v), grad_outputs[0][rows])
            query_grad[rows] = dq
            key_grad.index_add_(0, keys, dk.float())
            value_grad.index_add_(0, keys, dv.float())
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), None, None
