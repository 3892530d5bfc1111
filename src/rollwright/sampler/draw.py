"""Draws each sequence's next token from its hidden state."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from rollwright.model.model import Distribution, PolicyModel
from rollwright.sampler.sequence import DrawnToken, Sequence, certain
from rollwright.types.errors import RunError
from rollwright.types.tokens import Top
from rollwright.types.values import derive_uniform

_BLOCK = 256
_BELOW_ONE = 1 - 2.0**-52


def draw(policy_model: PolicyModel, hidden: Tensor, sequences: Mapping[Sequence, int]) -> list[DrawnToken]:
    """The next token of each sequence, from its row of `hidden` [rows, width].

    The random number depends only on the request's seed and the token's position, so a reply does not depend on its
    neighbours in the batch. At temperature 0 the distribution is a point, and the log-probability is 0.
    """
    # Sequences that have said the same so far share one distribution.
    distinct: dict[tuple[int, Distribution], int] = {}
    rows = [
        distinct.setdefault((row, Distribution(sequence.request.temperature or 1, sequence.allowed())), len(distinct))
        for sequence, row in sequences.items()
    ]
    with policy_model.autocast():
        head_output = policy_model.head(hidden[[row for row, _ in distinct]])
    logs = policy_model.log_distribution(head_output, [distribution for _, distribution in distinct])
    points = [derive_uniform(sequence.request.seed, len(sequence.reply)) for sequence in sequences]
    token_ids = _quantiles(logs, rows, points)
    logprobs = logs[rows, token_ids]
    likeliest = _likeliest(logs, max(sequence.request.top_logprobs for sequence in sequences))
    greedy = logs.argmax(-1).tolist() if any(sequence.request.temperature == 0 for sequence in sequences) else []
    drawn = []
    for sequence, row, token_id, logprob in zip(sequences, rows, token_ids.tolist(), logprobs.tolist(), strict=True):
        request = sequence.request
        if request.temperature == 0:
            drawn.append(certain(greedy[row], request))
            continue
        token: DrawnToken = {"token_ids": token_id, "logprobs": logprob}
        if request.top_logprobs:
            token["top_logprobs"] = likeliest[row][: request.top_logprobs]
        drawn.append(token)
    return drawn


def _quantiles(logs: Tensor, rows: list[int], points: list[float]) -> Tensor:
    """For each point in [0, 1), the token of its row at which the probabilities add up to more.

    It finds a block of tokens first and then the token, since a running sum over a whole vocabulary is slow.
    """
    shares = logs.exp()
    if short := -shares.shape[1] % _BLOCK:
        shares = torch.nn.functional.pad(shares, (0, short))
    shares = shares.unflatten(1, (-1, _BLOCK))
    masses = shares.sum(-1)[rows]
    if not masses.isfinite().all():
        raise RunError("The model's logits are not finite. Lower `lr`, or choose a wider `precision`.")
    blocks, within = _locate(masses, torch.tensor(points, dtype=torch.float64, device=logs.device))
    return blocks * _BLOCK + _locate(shares[rows, blocks], within)[0]


def _locate(masses: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The mass that each point falls in, which is never one of 0, and how far into it."""
    ends = masses.cumsum(-1, dtype=torch.float64)  # In fp32 the running sum would swallow the small ones.
    targets = points[:, None].clamp(0, _BELOW_ONE) * ends[:, -1:]
    found = torch.searchsorted(ends, targets, right=True)
    return found[:, 0], (1 - (ends.gather(1, found) - targets) / masses.gather(1, found))[:, 0]


def _likeliest(logs: Tensor, k: int) -> list[Top]:
    if not k:
        return [[]] * len(logs)
    values, ids = logs.topk(min(k, logs.shape[1]))
    return [
        [(id_, value) for id_, value in zip(*row, strict=True) if value > -math.inf]
        for row in zip(ids.tolist(), values.tolist(), strict=True)
    ]
