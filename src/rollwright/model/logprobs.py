"""Log-probabilities and entropies a few rows at a time, so that no tokens-by-vocabulary matrix is ever kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from rollwright.model.model import Distribution, PolicyModel
from rollwright.model.plan import to_device
from rollwright.types.token_tree import Ids

# Products want many rows at once. What follows them wants few enough to stay in the processor's cache.
# One chunk is kept for the backward pass, and the others are computed again.
CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 26}
_PIECE_LOGITS = {"cpu": 1 << 19, "cuda": 1 << 26}
# Banned ids then add 0 * finite to a sum, where 0 * -inf would be NaN.
_MIN_LOG = -1e4


def token_logprobs(
    policy_model: PolicyModel,
    hidden: Tensor,
    distributions: Sequence[Distribution],
    rows: Ids,
    tokens: Ids,
    *,
    accumulate: bool = False,
) -> tuple[Tensor, Tensor]:
    """For each `i`, the log-probability of `tokens[i]` under row `rows[i]` of `hidden`, and that row's entropy.

    `accumulate` lets the backward pass add straight to the head's `grad`, which only `backward()` may do.
    """
    order = np.argsort(rows, kind="stable")
    own_rows, sorted_rows, sorted_tokens, places = to_device(
        np.stack([rows, rows[order], tokens[order], np.argsort(order)]), hidden.device
    )
    firsts = np.searchsorted(rows[order], np.arange(len(hidden) + 1)).tolist()
    # FSDP takes the gradient from autograd.
    in_place = accumulate and policy_model.fsdp_root is None
    head = _Head(policy_model, distributions, sorted_rows, sorted_tokens, firsts, in_place)
    logprobs, entropies = _ChunkedHead.apply(hidden, policy_model.head.weight, policy_model.head.bias, head)  # type: ignore[no-untyped-call]
    return logprobs.index_select(0, places), entropies.index_select(0, own_rows)


@dataclass(frozen=True)
class _Piece:
    rows: slice
    output: Tensor
    """The head's output for these rows [rows, vocabulary]."""
    drawn: slice
    """The tokens that were drawn from these rows."""
    indices: tuple[Tensor, Tensor]
    """The row and the column of each of those tokens in `output`."""


@dataclass(frozen=True)
class _Head:
    policy_model: PolicyModel
    distributions: Sequence[Distribution]
    rows: Tensor
    tokens: Tensor
    """Both in the order of the rows."""
    firsts: list[int]
    """For each row, and one more, how many tokens were drawn from those before it."""
    in_place: bool

    def chunks(self) -> list[slice]:
        return self._cut(0, len(self.distributions), CHUNK_LOGITS)

    def output(self, hidden: Tensor, low_precision_weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = self.policy_model.dtype
        return linear(hidden.to(dtype), low_precision_weight, None if bias is None else bias.to(dtype))

    def pieces(self, chunk: slice, output: Tensor) -> Iterator[_Piece]:
        for rows in self._cut(chunk.start, chunk.stop, _PIECE_LOGITS):
            drawn = slice(self.firsts[rows.start], self.firsts[rows.stop])
            part = output[rows.start - chunk.start : rows.stop - chunk.start]
            yield _Piece(rows, part, drawn, (self.rows[drawn] - rows.start, self.tokens[drawn]))

    def _cut(self, start: int, stop: int, logits: dict[str, int]) -> list[slice]:
        size = max(1, logits[self.rows.device.type] // self.policy_model.head.out_features)
        return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: _Head) -> tuple[Tensor, Tensor]:
        logprobs = torch.empty(len(head.tokens), device=hidden.device)
        entropies = torch.empty(len(hidden), device=hidden.device)
        low_precision_weight = weight.to(head.policy_model.dtype)
        output = None
        # Backwards, so that the chunk that is kept for the backward pass is the first, which is full.
        for chunk in reversed(head.chunks()):
            output = head.output(hidden[chunk], low_precision_weight, bias)
            for piece in head.pieces(chunk, output):
                logs = head.policy_model.log_distribution(piece.output, head.distributions[piece.rows])
                logprobs[piece.drawn] = logs[piece.indices]
                entropies[piece.rows] = -logs.exp().mul_(logs.clamp_(min=_MIN_LOG)).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, entropies)
        ctx.set_materialize_grads(False)
        ctx.head, ctx.kept = head, output
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, entropies = ctx.saved_tensors
        head = ctx.head
        low_precision_weight = weight.to(head.policy_model.dtype)
        hidden_grad = torch.empty_like(hidden)
        # A gradient that went through autograd would be a second matrix of the head's size.
        in_place = head.in_place and weight.is_leaf and weight.grad is not None and not weight.grad.is_sparse
        weight_grad = weight.grad if in_place else None
        bias_grad = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for chunk in head.chunks():
            output, ctx.kept = ctx.kept, None
            output = head.output(hidden[chunk], low_precision_weight, bias) if output is None else output
            for piece in head.pieces(chunk, output):
                _to_gradient(head, piece, entropies[piece.rows], *grad_outputs)
            hidden_grad[chunk] = output @ low_precision_weight
            if ctx.needs_input_grad[1]:
                weight_grad = _add_product(weight_grad, output.T, hidden[chunk].to(output.dtype), weight.dtype)
            if bias_grad is not None:
                bias_grad += output.sum(0)
        return hidden_grad, None if in_place else weight_grad, bias_grad, None


def _to_gradient(
    head: _Head, piece: _Piece, entropies: Tensor, logprob_grad: Tensor | None, entropy_grad: Tensor | None
) -> None:
    """Overwrites the head's output with its gradient.

    By a logit of probability p, a log-probability's derivative is [its own] - p, and the entropy's is -p (log p + H).
    """
    with torch.enable_grad():
        output = piece.output.detach().requires_grad_()
        logits = head.policy_model.logits(output, head.distributions[piece.rows])
    grad_outputs = entropies.new_zeros(len(piece.indices[0])) if logprob_grad is None else logprob_grad[piece.drawn]
    factor = torch.zeros_like(entropies).index_add_(0, piece.indices[0], grad_outputs)[:, None]
    if entropy_grad is not None:
        logs = logits.log_softmax(-1).clamp_(min=_MIN_LOG)
        factor = factor + entropy_grad[piece.rows, None] * (logs + entropies[:, None])
    unchanged = logits is output  # As it is in fp32 at temperature 1.
    logit_grad = torch.softmax(logits, -1, out=piece.output if unchanged else None)
    logit_grad.mul_(-factor).index_put_(piece.indices, grad_outputs, accumulate=True)
    if not unchanged:
        piece.output.copy_(torch.autograd.grad(logits, output, logit_grad)[0])


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return (left @ right).to(dtype)
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)
