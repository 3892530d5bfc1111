"""Draws each sequence's next token from its hidden state."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rollwright.model.model import Distribution, PolicyModel
from rollwright.sampler.filtering import filtered, kept_ids
from rollwright.sampler.sequence import DrawnToken, Sequence, certain
from rollwright.types.errors import RunError
from rollwright.types.tokens import Top
from rollwright.types.turn import TokenFilter
from rollwright.types.values import derive_uniform

_BLOCK = 256
_BELOW_ONE = 1 - 2.0**-52


class _Source(NamedTuple):
    """All that decides the distribution of a sequence's next token."""

    row: int
    distribution: Distribution
    token_filter: TokenFilter | None
    record_kept: bool


def draw(policy_model: PolicyModel, hidden: Tensor, sequences: Mapping[Sequence, int]) -> list[DrawnToken]:
    """The next token of each sequence, from its row of `hidden` [rows, width].

    The random number depends only on the request's seed and the token's position, so a reply does not depend on its
    neighbours in the batch. At temperature 0 the distribution is a point, and the log-probability is 0.
    """
    # Sequences that have said the same so far share one distribution.
    distinct: dict[_Source, int] = {}
    rows = [distinct.setdefault(_source(sequence, row), len(distinct)) for sequence, row in sequences.items()]
    with policy_model.autocast():
        head_output = policy_model.head(hidden[[source.row for source in distinct]])
    logs = policy_model.log_distribution(head_output, [source.distribution for source in distinct])
    kept = _apply_filters(logs, list(distinct))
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
        if request.record_kept:
            token["kept_ids"] = kept[row]
        drawn.append(token)
    return drawn


def _source(sequence: Sequence, row: int) -> _Source:
    request = sequence.request
    distribution = Distribution(request.temperature or 1, sequence.allowed())
    return _Source(row, distribution, request.token_filter if request.temperature else None, request.record_kept)


def _apply_filters(logs: Tensor, sources: list[_Source]) -> dict[int, "array[int]"]:
    """Narrows the rows of `logs` in place. Returns the ids that are left in those that record them."""
    alike: defaultdict[tuple[TokenFilter, bool], list[int]] = defaultdict(list)
    for row, source in enumerate(sources):
        if source.token_filter:
            alike[source.token_filter, source.record_kept].append(row)
    kept: dict[int, array[int]] = {}
    for (token_filter, record_kept), rows in alike.items():
        logs[rows] = narrowed = filtered(logs[rows], token_filter, capped=record_kept)
        if record_kept:
            kept |= zip(rows, kept_ids(narrowed), strict=True)
    return kept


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
