"""Log-probabilities and entropies a few rows at a time, so that no tokens-by-vocabulary matrix is ever kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rollwright._model.network import Distribution, Network

_CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 26}


def token_logprobs(
    network: Network, hidden: Tensor, distributions: Sequence[Distribution], rows: Tensor, tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """For each `i`, the log-probability of `tokens[i]` under row `rows[i]` of `hidden`, and that row's entropy."""
    head = _Head(network, distributions, rows, tokens)
    logprobs, entropies = _ChunkedHead.apply(hidden, network.head.weight, network.head.bias, head)  # type: ignore[no-untyped-call]
    return logprobs, entropies[rows]


@dataclass(frozen=True)
class _Head:
    network: Network
    distributions: Sequence[Distribution]
    rows: Tensor
    tokens: Tensor

    def chunks(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk's rows, the indices of the tokens drawn from them, and the head's output."""
        dtype = self.network.dtype
        hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        size = max(1, _CHUNK_LOGITS[hidden.device.type] // len(weight))
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            drawn = torch.nonzero((self.rows >= start) & (self.rows < chunk.stop))[:, 0]
            yield chunk, drawn, linear(hidden[chunk], weight, bias)

    def read(self, chunk: slice, drawn: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """The drawn tokens' log-probabilities, and the whole rows that they come from."""
        logs = self.network.log_distribution(output, self.distributions[chunk])
        return logs[self.rows[drawn] - chunk.start, self.tokens[drawn]], logs


def _entropy(logs: Tensor) -> Tensor:
    # The floor keeps banned ids at 0 * finite, where 0 * -inf would be NaN.
    return -(logs.exp() * logs.clamp(min=-1e4)).sum(-1)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: _Head) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.head = head
        logprobs = torch.empty(len(head.tokens), device=hidden.device)
        entropies = torch.empty(len(hidden), device=hidden.device)
        for chunk, drawn, output in head.chunks(hidden, weight, bias):
            logprobs[drawn], logs = head.read(chunk, drawn, output)
            entropies[chunk] = _entropy(logs)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        logprob_grad, entropy_grad = grad_outputs
        narrow_weight = weight.to(ctx.head.network.dtype)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for chunk, drawn, output in ctx.head.chunks(hidden, narrow_weight, bias):
            with torch.enable_grad():
                logprobs, logs = ctx.head.read(chunk, drawn, output.requires_grad_())
                total: Any = 0 if logprob_grad is None else logprobs @ logprob_grad[drawn]
                total += 0 if entropy_grad is None else _entropy(logs) @ entropy_grad[chunk]
            (output_grad,) = torch.autograd.grad(total, output)
            hidden_grad[chunk] = output_grad @ narrow_weight
            if weight_grad is not None and output_grad.dtype == weight_grad.dtype:
                weight_grad.addmm_(output_grad.T, hidden[chunk])
            elif weight_grad is not None:
                weight_grad += output_grad.T @ hidden[chunk].to(output_grad.dtype)
            if bias_grad is not None:
                bias_grad += output_grad.sum(0)
        return hidden_grad, weight_grad, bias_grad, None
