"""Top-k, top-p and min-p, in transformers' order.

Each rule is a cutoff on the log-probability. So tokens that tie are kept or dropped together, and the set depends
neither on a sort's order nor on the other rows.
"""

import math
from array import array

import numpy as np
import torch
from torch import Tensor

from rollwright.types.turn import MAX_KEPT, TokenFilter

# Sorting a whole vocabulary is slow, and a nucleus is nearly always small. A row that needs more is looked at again.
_FIRST_WIDTH = 64
_WIDER = 16


def filtered(logs: Tensor, token_filter: TokenFilter, *, capped: bool) -> Tensor:
    """Log-probabilities [rows, vocabulary], renormalised over what the filter keeps, with -inf for the rest.

    `capped` keeps no more than the `MAX_KEPT` likeliest, unless the filter has its own `top_k`.
    """
    limit = logs.shape[1]
    if token_filter.top_k:
        logs = _keep(logs, _kth(logs, token_filter.top_k))
    elif capped:
        limit = min(limit, MAX_KEPT)
    # The remaining rules all cut the same order, and min-p does not depend on the normalisation.
    cutoffs = []
    if token_filter.top_p < 1:
        cutoffs.append(_nucleus_cutoff(logs, token_filter.top_p, _FIRST_WIDTH, limit))
    elif limit < logs.shape[1]:
        cutoffs.append(_kth(logs, limit))
    if token_filter.min_p:
        cutoffs.append(logs.amax(-1, keepdim=True) + math.log(token_filter.min_p))
    return _keep(logs, torch.stack(cutoffs).amax(0)) if cutoffs else logs


def kept_ids(logs: Tensor) -> list["array[int]"]:
    """For each row, the ids that it can draw, in rising order."""
    rows, ids = (logs > -math.inf).nonzero().int().cpu().numpy().T
    ends = np.searchsorted(rows, np.arange(1, len(logs)))
    return [array("i", part.tobytes()) for part in np.split(ids, ends)]


def _keep(logs: Tensor, cutoff: Tensor) -> Tensor:
    return logs.masked_fill(logs < cutoff, -math.inf).log_softmax(-1)


def _kth(logs: Tensor, k: int) -> Tensor:
    """[rows, 1]"""
    return logs.topk(min(k, logs.shape[1]), sorted=False).values.amin(-1, keepdim=True)


def _nucleus_cutoff(logs: Tensor, top_p: float, width: int, limit: int) -> Tensor:
    """[rows, 1]: the value at which the likeliest tokens add up to `top_p`, or else that of the `limit`-th."""
    width = min(width, limit)
    values = logs.topk(width).values
    before = (values.exp().cumsum(-1, dtype=torch.float64) < top_p).sum(-1, keepdim=True)
    cutoff = values.gather(1, before.clamp(max=width - 1))
    if width < limit and (short := before[:, 0] == width).any():
        cutoff[short] = _nucleus_cutoff(logs[short], top_p, width * _WIDER, limit)
    return cutoff
