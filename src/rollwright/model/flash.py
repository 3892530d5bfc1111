"""A large token tree's attention on a CPU, by torch's flash kernel and that kernel's own backward pass.

A query's keys may be spread over several calls, which are joined by their log-sum-exp. So the long path that a whole
tile of queries sees needs no mask and no gathering, and the backward pass does not repeat the forward one.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class Keys(NamedTuple):
    """Some of the keys of a tile of queries. Each query sees at least one."""

    rows: slice | Tensor
    mask: Tensor | None
    """[queries, keys], additive. None if every query sees all."""

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[self.rows] if isinstance(self.rows, slice) else tensor.index_select(0, self.rows)

    def add_to(self, total: Tensor, gradient: Tensor) -> None:
        if isinstance(self.rows, slice):
            total[self.rows].add_(gradient)
        else:
            total.index_add_(0, self.rows, gradient.to(total.dtype))


Tiles = Callable[[], Iterable[tuple[slice, list[Keys]]]]
"""Gives each tile's queries and their keys, once for each pass."""


def flash_attend(query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, scale: float | None) -> Tensor:
    """Every tensor, the result too, is [tokens, heads, head size], with one head size."""
    # The kernel takes the last stride to be 1.
    query, key, value = (each if each.stride(2) == 1 else each.contiguous() for each in (query, key, value))
    output: Tensor = _FlashAttention.apply(query, key, value, tiles, scale)  # type: ignore[no-untyped-call]
    return output


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [each.transpose(0, 1)[None] for each in tensors]


def _tokens_first(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [each[0].transpose(0, 1) for each in tensors]


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: Tiles, scale: float | None) -> Tensor:
        output = query.new_empty(query.shape)
        log_sums = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
        for rows, parts in tiles():
            for number, keys in enumerate(parts):
                inputs = _heads_first(query[rows], keys.of(key), keys.of(value))
                part, log_sum = _tokens_first(_forward(*inputs, attn_mask=keys.mask, scale=scale))
                if number:
                    share = torch.sigmoid(log_sum - log_sums[rows])[..., None]
                    part = torch.lerp(output[rows].to(share.dtype), part.to(share.dtype), share)
                    log_sum = torch.logaddexp(log_sums[rows], log_sum)
                output[rows], log_sums[rows] = part, log_sum
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        # A shared key collects gradient from many tiles, which 16 bits would round away.
        query_grad, key_grad, value_grad = (log_sums.new_zeros(each.shape) for each in (query, key, value))
        for rows, parts in ctx.tiles():
            for keys in parts:
                # Given the output and the log-sum-exp over all keys, the kernel gives these keys' share.
                tensors = grad_outputs[0][rows], query[rows], keys.of(key), keys.of(value), output[rows], log_sums[rows]
                shares = _backward(*_heads_first(*tensors), 0.0, False, attn_mask=keys.mask, scale=ctx.scale)
                of_query, of_key, of_value = _tokens_first(shares)
                query_grad[rows].add_(of_query)
                keys.add_to(key_grad, of_key)
                keys.add_to(value_grad, of_value)
        return query_grad.to(query.dtype), key_grad.to(key.dtype), value_grad.to(value.dtype), None, None
