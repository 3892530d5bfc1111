"""Sections of random token trees, and their attention written out from each node's parent."""

import numpy as np
import torch
from transformers.masking_utils import chunked_causal_mask_function, sliding_window_causal_mask_function

from rollwright.model.plan import UNLIMITED, Reach
from rollwright.types.token_tree import TokenTree

# Each reach, and whether a query at one position sees an ancestor at another.
REACHES = {
    "all": (UNLIMITED, lambda query, key: key <= query),
    "narrow": (Reach(sliding_window_causal_mask_function(20)), lambda query, key: query - key < 20),
    "wide": (Reach(sliding_window_causal_mask_function(300)), lambda query, key: query - key < 300),
    "chunks": (
        Reach(chunked_causal_mask_function(290, torch.zeros(1, dtype=torch.long))),
        lambda query, key: query // 290 == key // 290,
    ),
}


def random_section(seed, longest=400):
    """With odd seeds, it starts somewhere inside its tree."""
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(1000, size=rng.integers(1, 2 * longest))]
    for _ in range(rng.integers(6)):
        base = sequences[rng.integers(len(sequences))]
        tail = rng.integers(1000, size=rng.choice([1, 128, rng.integers(1, longest)]))
        sequences.append(np.concatenate([base[: rng.integers(len(base) + 1)], tail]))
    tree = TokenTree(sequences)
    start = int(rng.integers(len(tree))) if seed % 2 else 0
    path = tree.ancestors(start)
    return tree.section(np.concatenate([path, np.arange(start, len(tree))]), len(path))


def dense_mask(section, reach="all"):
    """[queries, keys]"""
    sees = np.eye(len(section.nodes), dtype=bool)
    for node, parent in enumerate([*range(-1, section.depth - 1), *section.parents][-len(sees) :]):
        if parent >= 0:
            sees[node] |= sees[parent]
    sees &= REACHES[reach][1](section.positions[:, None], section.positions)
    return torch.from_numpy(sees[section.depth :])


def random_inputs(section, value_size=16, **options):
    """Queries in 4 heads, and keys and values in 2."""
    generator, keys = torch.Generator().manual_seed(0), len(section.nodes)
    shapes = (keys - section.depth, 4, 16), (keys, 2, 16), (keys, 2, value_size)
    return [torch.randn(shape, generator=generator, **options) for shape in shapes]


def plain_attention(query, key, value, visible, *, scale, cap=None, sinks=None):
    key, value = (each.repeat_interleave(2, dim=1) for each in (key, value))
    scores = scale * torch.einsum("qhd,khd->hqk", query, key)
    weights = (scores if cap is None else cap * (scores / cap).tanh()).exp() * visible
    total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)
