"""Attention under a mask, and the plan for a token tree."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rollwright.model.flash import Keys, flash_attend
from rollwright.model.flex import TreeMask, flex_attend, tree_mask
from rollwright.model.plan import UNLIMITED, Layer, Reach, to_device
from rollwright.model.recurrence import Segments, State, Step
from rollwright.types.token_tree import Ids, TreeSection

# Up to this many tokens, a tree keeps its masks for the backward pass.
_SMALL_TREE = 1024
# With no fused kernel the scores are in memory, so fewer queries go at once.
_UNFUSED_QUERIES = 128
# Fewer keys than this cost less under a mask than in a call of their own.
_LEAST_UNMASKED = 256


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -torch.inf)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    """The mask is [queries, keys]. The other tensors and the result are [tokens, heads, head size]."""
    if not _is_fused(layer):
        parts = zip(query.split(_UNFUSED_QUERIES), mask.split(_UNFUSED_QUERIES), strict=True)
        return torch.cat([unfused_attention(queries, key, value, rows, layer) for queries, rows in parts])
    query, key, value = query[None].transpose(1, 2), key[None].transpose(1, 2), value[None].transpose(1, 2)
    if query.is_cuda:
        # The memory-efficient kernel needs a key head for each query head, and they must be real copies. Given heads
        # that are expanded with stride 0, torch before 2.14 applies the mask's first row to the last of 33, 65, 129,
        # ... queries: https://github.com/pytorch/pytorch/issues/191937
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        # cuDNN's kernel would plan again for each new shape, and ours change at every call.
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            output = scaled_dot_product_attention(query, key, value, mask, scale=layer.scale)
    else:
        output = scaled_dot_product_attention(query, key, value, mask, scale=layer.scale, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1)


def _is_fused(layer: Layer) -> bool:
    return layer.softcap is None and layer.sinks is None


def takes_flash(layer: Layer, query: Tensor, value: Tensor) -> bool:
    return query.is_cpu and _is_fused(layer) and query.shape[-1] == value.shape[-1]


def unfused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    """Attention by its formula. Scores are [key heads, query heads of each, queries, keys]."""
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key).float() * (layer.scale or query.shape[2] ** -0.5)
    if layer.softcap is not None:
        scores = torch.tanh(scores / layer.softcap) * layer.softcap
    scores = scores + mask
    if layer.sinks is not None:
        sinks = layer.sinks.float().view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    shares = scores.softmax(-1)[..., : len(key)].to(value.dtype)
    return torch.einsum("hgqk,khd->qhgd", shares, value).flatten(1, 2)


class TreePlan:
    """A pass over a section of a token tree, with gradients, in memory linear in its tokens.

    With `flex`, the tree is a block mask for one fused kernel. Otherwise queries go in tiles of consecutive nodes.
    Whatever a tile sees outside itself is an ancestor of its first node, so it gathers only those keys. A large tree
    keeps no masks, scores or gathered keys for the backward pass, which would grow with the square of its depth.
    """

    def __init__(
        self,
        section: TreeSection,
        device: torch.device,
        states: Mapping[int, State] | None = None,
        ends: Sequence[int] = (),
    ) -> None:
        """`states` are the recurrent states after so many of the ancestors. `ends` are the rows that leave one."""
        self._section, self._states, self._state_ends = section, states or {}, ends
        self.tokens = to_device(section.tokens, device)
        self._all_positions = to_device(section.positions, device)
        self.positions = self._all_positions[section.depth :]
        self.longest = int(section.positions.max()) + 1
        self._ends = to_device(section.ends, device)
        # A larger tile gathers a long path's keys less often, and wastes more on pairs in different branches.
        self._tile = min(max(128, section.depth // 8), 512) if device.type == "cpu" else 2048
        self._kept_tiles: dict[tuple[Reach, bool], list[tuple[slice, Tensor, Tensor]]] = {}
        self._tree_masks: dict[Reach, TreeMask] = {}

    @cached_property
    def segments(self) -> Segments:
        section = self._section
        parents = (section.parents - section.depth).tolist()
        positions = section.positions[section.depth :].tolist()
        starts = {row: self._states.get(positions[row]) for row, parent in enumerate(parents) if parent < 0}
        return Segments(parents, positions, starts, self._state_ends)

    def scan(self, index: int, step: Step, inputs: Tensor) -> Any:
        return self.segments.run(index, step, inputs)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """`key` and `value` have the rows of the section's ancestors first."""
        if torch.is_autocast_enabled(query.device.type):
            dtype = torch.get_autocast_dtype(query.device.type)
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if layer.flex:
            return flex_attend(self.tree_mask(layer.reach), layer, query, key, value)
        if len(key) > _SMALL_TREE and takes_flash(layer, query, value):
            return flash_attend(query, key, value, partial(self._flash_tiles, layer.reach, query.dtype), layer.scale)
        if len(key) > _SMALL_TREE:
            output: Tensor = _TiledAttention.apply(query, key, value, layer.sinks, self, layer)  # type: ignore[no-untyped-call]
            return output
        kind = layer.reach, _is_fused(layer)
        if kind not in self._kept_tiles:
            self._kept_tiles[kind] = list(self.tiles(layer, query.dtype))
        tiles = zip(query.split(self._tile_size(layer)), self._kept_tiles[kind], strict=True)
        return torch.cat([_attend(part, key, value, keys, mask, layer) for part, (_, keys, mask) in tiles])

    def tree_mask(self, reach: Reach) -> TreeMask:
        if reach not in self._tree_masks:
            self._tree_masks[reach] = tree_mask(self._ends, self._all_positions, self._section.depth, reach)
        return self._tree_masks[reach]

    def tiles(self, layer: Layer, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each tile's queries, the indices of its keys, and the mask between them."""
        for rows, keys in self._tile_keys(self._tile_size(layer)):
            yield rows, *self._masked(rows, keys, layer.reach, dtype)

    def _flash_tiles(self, reach: Reach, dtype: torch.dtype) -> Iterator[tuple[slice, list[Keys]]]:
        # The kernel takes larger blocks from 192 queries on, and again from 768. A window's keys are all masked.
        size = min(max(192, self._section.depth // 8), 1024) if reach is UNLIMITED else self._tile
        for rows, keys in self._tile_keys(size):
            yield rows, self._split_keys(rows, keys, reach, dtype)

    def _split_keys(self, rows: slice, keys: Ids, reach: Reach, dtype: torch.dtype) -> list[Keys]:
        """The first keys, which all of a tile's queries see, and the rest under a mask."""
        depth = self._section.depth
        common = np.count_nonzero(self._section.ends[keys[keys < depth + rows.start]] >= depth + rows.stop)
        if reach is not UNLIMITED or common < _LEAST_UNMASKED:
            return [Keys(*self._masked(rows, keys, reach, dtype))]
        unmasked = slice(0, common) if keys[common - 1] == common - 1 else torch.from_numpy(keys[:common])
        return [Keys(unmasked, None), Keys(*self._masked(rows, keys[common:], reach, dtype))]

    def _tile_keys(self, size: int) -> Iterator[tuple[slice, Ids]]:
        """Each tile's queries, and the nodes that are those or their ancestors."""
        depth, ends = self._section.depth, self._section.ends
        for start in range(depth, len(ends), size):
            stop = min(start + size, len(ends))
            yield slice(start - depth, stop - depth), np.flatnonzero(ends[:stop] > start)

    def _masked(self, rows: slice, nodes: Ids, reach: Reach, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Those of the nodes that are within the reach of some query, and the mask."""
        keys = to_device(nodes, self._ends.device)
        queries = torch.arange(rows.start, rows.stop, device=keys.device)[:, None] + self._section.depth
        visible = (keys <= queries) & (queries < self._ends[keys])
        if reach is not UNLIMITED:
            visible = reach.limit(visible, self.positions[rows], self._all_positions[keys])
            seen = visible.any(0)
            keys, visible = keys[seen], visible[:, seen]
        return keys, additive_mask(visible, dtype)

    def _tile_size(self, layer: Layer) -> int:
        return self._tile if _is_fused(layer) else _UNFUSED_QUERIES


def _attend(query: Tensor, key: Tensor, value: Tensor, keys: Tensor, mask: Tensor, layer: Layer) -> Tensor:
    return masked_attention(query, key.index_select(0, keys), value.index_select(0, keys), mask, layer)


class _TiledAttention(torch.autograd.Function):
    """For any kernel: the backward pass works each tile out again."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, plan: TreePlan, layer: Layer
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, sinks)
        ctx.plan, ctx.layer = plan, layer
        tiles = plan.tiles(layer, query.dtype)
        return torch.cat([_attend(query[rows], key, value, keys, mask, layer) for rows, keys, mask in tiles])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        if sinks is not None:
            sinks = sinks.detach().float().requires_grad_()
        layer = replace(ctx.layer, sinks=sinks)
        query_grad = torch.empty_like(query)
        # A shared key collects gradient from many tiles, which 16 bits would round away.
        key_grad, value_grad = (torch.zeros(x.shape, device=x.device) for x in (key, value))
        for rows, keys, mask in ctx.plan.tiles(layer, query.dtype):
            q, k, v = (
                x.detach().requires_grad_()
                for x in (query[rows], key.index_select(0, keys), value.index_select(0, keys))
            )
            with torch.enable_grad():
                output = masked_attention(q, k, v, mask, layer)
            output.backward(grad_outputs[0][rows])
            query_grad[rows] = q.grad
            key_grad.index_add_(0, keys, k.grad.float())
            value_grad.index_add_(0, keys, v.grad.float())
        sinks_grad = None if sinks is None else sinks.grad
        return query_grad, key_grad.to(key.dtype), value_grad.to(value.dtype), sinks_grad, None, None
