"""Log-probabilities and entropies a few rows at a time, so that no tokens-by-vocabulary matrix is ever kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rollwright.model.model import Distribution, PolicyModel

# Products want many rows at once. What follows them wants few enough to stay in the processor's cache.
_CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 26}
_PIECE_LOGITS = {"cpu": 1 << 19, "cuda": 1 << 26}
# Banned ids then add 0 * finite to a sum, where 0 * -inf would be NaN.
_MIN_LOG = -1e4


def token_logprobs(
    policy_model: PolicyModel, hidden: Tensor, distributions: Sequence[Distribution], rows: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """For each `i`, the log-probability of `tokens[i]` under row `rows[i]` of `hidden`, and that row's entropy."""
    head = _Head(policy_model, distributions, rows, tokens)
    logprobs, entropies = _ChunkedHead.apply(hidden, policy_model.head.weight, policy_model.head.bias, head)  # type: ignore[no-untyped-call]
    return logprobs, entropies[rows]


@dataclass(frozen=True)
class _Piece:
    rows: slice
    output: Tensor
    """The head's output for these rows [rows, vocabulary]."""
    drawn: Tensor
    """The indices of the tokens that were drawn from these rows."""
    indices: tuple[Tensor, Tensor]
    """The row and the column of each of those tokens in `output`."""


@dataclass(frozen=True)
class _Head:
    policy_model: PolicyModel
    distributions: Sequence[Distribution]
    rows: Tensor
    tokens: Tensor

    def chunks(self) -> list[slice]:
        return self._cut(0, len(self.distributions), _CHUNK_LOGITS)

    def output(self, hidden: Tensor, low_precision_weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = self.policy_model.dtype
        return linear(hidden.to(dtype), low_precision_weight, None if bias is None else bias.to(dtype))

    def pieces(self, chunk: slice, output: Tensor) -> Iterator[_Piece]:
        for rows in self._cut(chunk.start, chunk.stop, _PIECE_LOGITS):
            drawn = torch.nonzero((self.rows >= rows.start) & (self.rows < rows.stop))[:, 0]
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
        hidden_grad, weight_grad = torch.empty_like(hidden), None
        bias_grad = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for chunk in head.chunks():
            output, ctx.kept = ctx.kept, None
            output = head.output(hidden[chunk], low_precision_weight, bias) if output is None else output
            for piece in head.pieces(chunk, output):
                piece.output.copy_(_output_grad(head, piece, entropies[piece.rows], *grad_outputs))
            hidden_grad[chunk] = output @ low_precision_weight
            if ctx.needs_input_grad[1]:
                weight_grad = _add_product(weight_grad, output.T, hidden[chunk].to(output.dtype), weight.dtype)
            if bias_grad is not None:
                bias_grad += output.sum(0)
        return hidden_grad, weight_grad, bias_grad, None


def _output_grad(
    head: _Head, piece: _Piece, entropies: Tensor, logprob_grad: Tensor | None, entropy_grad: Tensor | None
) -> Tensor:
    """The gradient of the head's output [rows, vocabulary].

    By a logit of probability p, a log-probability's derivative is [its own] - p, and the entropy's is -p (log p + H).
    """
    with torch.enable_grad():
        output = piece.output.detach().requires_grad_()
        logits = head.policy_model.logits(output, head.distributions[piece.rows])
    grad_outputs = entropies.new_zeros(len(piece.drawn)) if logprob_grad is None else logprob_grad[piece.drawn]
    factor = torch.zeros_like(entropies).index_add_(0, piece.indices[0], grad_outputs)[:, None]
    if entropy_grad is not None:
        logs = logits.log_softmax(-1).clamp_(min=_MIN_LOG)
        factor = factor + entropy_grad[piece.rows, None] * (logs + entropies[:, None])
    logit_grad = logits.softmax(-1).mul_(-factor).index_put_(piece.indices, grad_outputs, accumulate=True)
    return torch.autograd.grad(logits, output, logit_grad)[0]


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return (left @ right).to(dtype)
    return total.addmm_(left, right) if left.dtype == dtype else total.add_(left @ right)
