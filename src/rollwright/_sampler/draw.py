"""Draws each stream's next token."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rollwright._model.network import Distribution, Network
from rollwright._records.errors import RunError
from rollwright._records.seeds import derive_uniform
from rollwright._sampler.decoding import Stream


def draw(network: Network, hidden: Tensor, streams: Mapping[Stream, int]) -> list[tuple[int, float]]:
    """A token and its log-probability for each stream, from its row of `hidden`.

    The random number depends only on the request's seed and the token's place, so a reply does not depend on its
    neighbours in the batch. At temperature 0 the distribution is a point, and the log-probability is 0.
    """
    # Streams that have said the same so far share one distribution.
    distinct: dict[tuple[int, Distribution], int] = {}
    rows = [
        distinct.setdefault((row, Distribution(stream.request.temperature or 1, stream.allowed())), len(distinct))
        for stream, row in streams.items()
    ]
    with network.autocast():
        head_output = network.head(hidden[[row for row, _ in distinct]])
    logs = network.log_distribution(head_output, [distribution for _, distribution in distinct])
    # In fp32 the running sum would swallow the tail of a large vocabulary.
    cumulative = logs.exp().cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1:]
    if not totals.isfinite().all():
        raise RunError("The model's logits are not finite. Lower `lr`, or choose a wider `precision`.")
    points = totals.new_tensor([derive_uniform(stream.request.seed, len(stream.logprobs)) for stream in streams])
    tokens = torch.searchsorted(cumulative, points * totals, right=True)[rows, list(range(len(rows)))]
    logprobs = logs[rows, tokens]
    if greedy := [index for index, stream in enumerate(streams) if stream.request.temperature == 0]:
        tokens[greedy], logprobs[greedy] = logs.argmax(-1)[rows][greedy], 0.0
    return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))
