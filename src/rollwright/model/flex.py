"""A token tree's attention as one fused kernel: compiled `flex_attention`, with the tree as a block mask.

Queries and keys are padded to whole blocks, and the two numbers of blocks are all that varies between calls. So a kind
of layer is compiled once with gradients and once without, whatever the lengths, the tree and the window.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from rollwright.model.plan import Layer, Reach

BLOCK = 128
# A size of 1 would get a compilation of its own.
_LEAST_BLOCKS = 2
# torch's own limit of 8 is too low for several models in one process.
_MOST_COMPILATIONS = 256


class TreeMask(NamedTuple):
    """Query `q` sees key `k` when `starts[k] <= q < ends[k]` and `positions[k] >= earliest[q]`.

    These four are padded to whole blocks. Queries count from the first node that is not an ancestor.
    """

    starts: Tensor
    ends: Tensor
    positions: Tensor
    earliest: Tensor
    by_query: tuple[Tensor, ...]
    """For each block of queries, the number and the indices of its partial blocks of keys, then of its full ones."""
    by_key: tuple[Tensor, ...]
    """The same for each block of keys, which the backward pass reads."""

    def block_mask(self, queries: int, keys: int) -> BlockMask:
        starts, ends, positions, earliest = self.starts, self.ends, self.positions, self.earliest

        def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (starts[key] <= query) & (query < ends[key]) & (positions[key] >= earliest[query])

        lists: Any = (*self.by_query, *self.by_key)
        return BlockMask((queries, keys), *lists, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[misc]


def tree_mask(ends: Tensor, positions: Tensor, depth: int, reach: Reach) -> TreeMask:
    """From those fields of a `TreeSection`, on their device. Its largest tensor is [blocks of queries, keys]."""
    queries, device = len(ends) - depth, ends.device
    starts = _in_blocks(torch.arange(-depth, queries, device=device).int())
    earliest = _in_blocks(reach.firsts(positions[depth:], len(positions)).int())
    # No query sees a key of the padding, which ends at 0.
    ends, positions = _in_blocks((ends - depth).int()), _in_blocks(positions.int())

    first = BLOCK * torch.arange(len(earliest), device=device, dtype=torch.int32)[:, None, None]
    stop = (first + BLOCK).clamp(max=queries)
    # A key before a block is an ancestor of the block's first few queries. One of those reaches furthest back.
    descendants = (ends - first).clamp(0, BLOCK)
    furthest = earliest.cummin(1).values.gather(1, (descendants - 1).clamp(min=0).flatten(1).long())
    in_reach = (positions >= furthest.view_as(descendants)) | (starts >= first)
    some = ((starts < stop) & (descendants > 0) & in_reach).any(2)
    seen_by_all = (starts <= first) & (ends >= stop) & (positions >= earliest.amax(1)[:, None, None])
    full = some & seen_by_all.all(2)
    partial = some & ~full
    by_query, by_key = (*_listed(partial), *_listed(full)), (*_listed(partial.T), *_listed(full.T))
    mask = TreeMask(starts.flatten(), ends.flatten(), positions.flatten(), earliest.flatten(), by_query, by_key)
    for each in (mask.starts, mask.ends, mask.positions, mask.earliest):
        torch._dynamo.maybe_mark_dynamic(each, 0)
    for each in (*by_query, *by_key):
        torch._dynamo.maybe_mark_dynamic(each, list(range(2, each.ndim)))
    return mask


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """How many columns of each row are chosen [1, 1, rows], and all the columns, those first [1, 1, rows, columns]."""
    chosen = chosen.to(torch.int32, memory_format=torch.contiguous_format)[None, None]
    return chosen.sum(-1, dtype=torch.int32), chosen.argsort(dim=-1, descending=True, stable=True).int()


def _in_blocks(rows: Tensor) -> Tensor:
    """[blocks, BLOCK, ...], padded with zeros. Always a contiguous copy, since other strides would be compiled anew."""
    blocks = max(_LEAST_BLOCKS, -(-len(rows) // BLOCK))
    padding = rows.new_zeros(blocks * BLOCK - len(rows), *rows.shape[1:])
    return torch.cat([rows, padding]).view(blocks, BLOCK, *rows.shape[1:])


def flex_attend(mask: TreeMask, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Every tensor, the result too, is [tokens, heads, head size]."""
    with_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    # Every difference in these modes would be compiled anew. Inside an operator, autograd is off as in inference mode.
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(with_gradients),
        torch.autocast(query.device.type, enabled=False, cache_enabled=False),
        torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS),
    ):
        inputs = [_in_blocks(each).requires_grad_(with_gradients) for each in (query, key, value)]
        for each in inputs:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        output, log_sum = _compiled()(*inputs, mask, layer.scale, layer.softcap, layer.sinks is not None)
    output = output[: len(query)]
    if layer.sinks is not None:
        # A sink adds exp(sink) to the softmax's denominator, and nothing to its numerator.
        output = (output * torch.sigmoid(log_sum[: len(query)] - layer.sinks)[..., None]).to(output.dtype)
    result: Tensor = output
    return result


@cache
def _compiled() -> Callable[..., Any]:
    # With `fullgraph`, the limit on compilations raises. Without it, torch would go on eagerly.
    return torch.compile(_attention, fullgraph=True, dynamic=False)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scale: float | None, cap: float | None, log_sum: bool
) -> tuple[Tensor, Tensor | None]:
    """From [blocks, BLOCK, heads, head size] to [tokens, heads, head size], and the log-sum-exp [tokens, heads]."""
    if not torch.compiler.is_compiling():  # Eagerly, `flex_attention` holds all scores at once.
        raise NotImplementedError("torch.compile is turned off")

    def capped(score: Tensor, _batch: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        assert cap is not None
        return torch.tanh(score / cap) * cap

    query, key, value = (each.flatten(0, 1).transpose(0, 1)[None] for each in (query, key, value))
    output, extra = flex_attention(
        query,
        key,
        value,
        score_mod=None if cap is None else capped,
        block_mask=mask.block_mask(query.shape[2], key.shape[2]),
        scale=scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=log_sum),
    )
    return output.squeeze(0).transpose(0, 1), None if extra.lse is None else extra.lse.squeeze(0).T
