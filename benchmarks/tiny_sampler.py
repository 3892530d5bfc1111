"""Samples from the tiny Llama of cipher.py as one padded batch, with no cache.

At this size the real sampler's bookkeeping, and transformers' own, cost several times the arithmetic.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from rollwright.types.turn import Turn


class TinySampler:
    """It reads the model's weights as they are at each call."""

    def __init__(self, model: Any, *, seed: int, end: int, max_tokens: int, top_k: int) -> None:
        self.version = 0
        self._model, self._end, self._max_tokens, self._top_k = model, end, max_tokens, top_k
        self._random = torch.Generator().manual_seed(seed)

    @torch.inference_mode()
    def sample(self, prompts: Sequence[list[int]]) -> list[Turn]:
        width = max(map(len, prompts)) + self._max_tokens
        tokens = torch.tensor([prompt + [self._end] * (width - len(prompt)) for prompt in prompts])
        lengths, rows = torch.tensor(list(map(len, prompts))), torch.arange(len(prompts))
        cos, sin = self._model.model.rotary_emb(torch.zeros(()), torch.arange(width)[None])
        points = torch.rand(self._max_tokens, len(prompts), 1, generator=self._random)
        turns = [Turn(prompt_ids=prompt) for prompt in prompts]
        for point in points:
            size = int(lengths[rows].max())
            logs = self._next(tokens[rows, :size], lengths[rows] - 1, cos[0, :size], sin[0, :size])
            drawn = (logs.exp().cumsum(1)[:, :-1] <= point[rows]).sum(1)
            for row, token, values in zip(rows.tolist(), drawn.tolist(), logs.tolist(), strict=True):
                self._append(turns[row], token, values)
            tokens[rows, lengths[rows]] = drawn
            lengths[rows] += 1
            if not len(rows := rows[drawn != self._end]):
                break
        return turns

    def _append(self, turn: Turn, token: int, logprobs: list[float]) -> None:
        turn.reply.append(token_ids=token, logprobs=logprobs[token], versions=self.version)
        turn.finish_reason = "stop" if token == self._end else "length"
        if self._top_k:
            turn.reply.append(top_logprobs=sorted(enumerate(logprobs), key=lambda pair: -pair[1])[: self._top_k])

    def _next(self, tokens: Tensor, last: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The log-probabilities after each row's place `last`."""
        body, heads = self._model.model, self._model.config.num_attention_heads
        x = body.embed_tokens.weight[tokens]
        for layer in body.layers:
            attention, mlp, h = layer.self_attn, layer.mlp, _norm(layer.input_layernorm, x)
            weights = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
            qkv = linear(h, weights).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            first, second = qkv[:2].chunk(2, -1)
            query, key = qkv[:2] * cos + torch.cat([-second, first], -1) * sin
            mixed = scaled_dot_product_attention(query, key, qkv[2], is_causal=True)
            x = x + linear(mixed.transpose(1, 2).flatten(2), attention.o_proj.weight)
            h = _norm(layer.post_attention_layernorm, x)
            x = x + linear(silu(linear(h, mlp.gate_proj.weight)) * linear(h, mlp.up_proj.weight), mlp.down_proj.weight)
        return linear(_norm(body.norm, x[torch.arange(len(x)), last]), self._model.lm_head.weight).log_softmax(-1)


def _norm(layer: Any, x: Tensor) -> Tensor:
    return rms_norm(x, layer.weight.shape, layer.weight, layer.variance_epsilon)
