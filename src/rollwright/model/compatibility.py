"""Finds out by trial whether a model can run on a token tree, so that no list of architectures has to be kept."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwright.model.attention import IMPLEMENTATION, Layer, TreePlan
from rollwright.model.model import Distribution, PolicyModel
from rollwright.types.errors import SettingsError
from rollwright.types.tokens import TokenTree

# Kernels work on blocks of 32, 64 or 128 queries, and treat a last block of one query specially.
_AWKWARD_SIZES = (33, 65, 129)


class _RecordingPlan(TreePlan):
    """Keeps one token's query, key and value for each kind of attention layer that the model has."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self.kinds: dict[object, tuple[Layer, list[Tensor]]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.kinds[layer.window, query.shape, key.shape, value.shape] = layer, [query[0], key[0], value[0]]
        return super().attend(layer, query, key, value)


@torch.no_grad()
def enable_tree_attention(network: PolicyModel) -> None:
    """Switches the model to tree attention, or leaves it as it is and sets `unshared_because`."""
    sequences = np.array([[31, 41, 59, 26, 53, 58], [31, 41, 97, 93, 23, 84]]) % network.vocabulary
    tokens = torch.as_tensor(sequences, device=network.device)
    with network.autocast():
        hidden = network.module.base_model(input_ids=tokens, use_cache=False)[0].flatten(0, 1)
        head_output = network.head(hidden)
        logits = network.module(input_ids=tokens, use_cache=False).logits.flatten(0, 1)
    ours = replace(network, vision=None).log_distribution(head_output, [Distribution()] * len(hidden))
    if not _agree(network, ours, logits[:, : network.vocabulary].float().log_softmax(-1)):
        raise SettingsError(
            f"{type(network.module).__name__} does not give finite logits as a linear function of its last hidden "
            "state, so it cannot be trained exactly. Choose another `model`, or a wider `precision` if it overflows."
        )
    original = network.module.config._attn_implementation
    network.unshared_because = _obstacle(network, TokenTree(list(sequences)), hidden)
    if network.unshared_because and network.vision:
        raise SettingsError(f"A vision model must run on a token tree, but {network.unshared_because}.")
    if network.unshared_because:
        network.module.set_attn_implementation(original)


def _obstacle(network: PolicyModel, tree: TokenTree, flat_hidden: Tensor) -> str | None:
    kinds = getattr(network.module.config.get_text_config(), "layer_types", None) or ()
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    attending: Any = network.vision.language_model if network.vision else network.module
    if not attending.is_backend_compatible():
        return "its attention cannot be replaced"
    attending.set_attn_implementation(IMPLEMENTATION)
    plan = _RecordingPlan(tree, network.device)
    try:
        hidden = network.hidden(plan.tokens, plan.positions, plan)
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        return str(error)
    if not _agree(network, hidden[np.concatenate(tree.paths)], flat_hidden):
        return "its outputs on a tree differ from those on plain sequences"
    for size in _AWKWARD_SIZES:
        if not all(_attends_rightly(network, layer, like, size) for layer, like in plan.kinds.values()):
            return f"torch {torch.__version__} computes masked attention wrongly for {size} tokens on {network.device}"
    return None


def _attends_rightly(network: PolicyModel, layer: Layer, like: list[Tensor], size: int) -> bool:
    """Compares attention on a tree of `size` tokens with its formula on each sequence, token by token.

    It runs on random inputs in the model's shapes. In the model's own outputs, one wrong token could not be told from
    16-bit rounding or from a mixture's change of experts.
    """
    tree = TokenTree([np.arange(size // 2), np.array([0, 1, *range(size // 2, size)])])
    generator = torch.Generator().manual_seed(size)
    query, key, value = (torch.randn(size, *row.shape, generator=generator).to(row) for row in like)
    with network.autocast():
        output = TreePlan(tree, network.device).attend(layer, query, key, value)
    for path in tree.paths:
        expected = _causal_attention(layer, query[path].float(), key[path].float(), value[path].float()).flatten(1)
        errors = (output[path].flatten(1) - expected).norm(dim=1)
        if not (errors <= _tolerance(network) * expected.norm(dim=1)).all():
            return False
    return True


def _causal_attention(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """On one sequence, with no fused kernel. Tensors are [tokens, heads, head size]."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (layer.scale or query.shape[2] ** -0.5)
    positions = torch.arange(len(query), device=query.device)
    distance = positions[:, None] - positions
    unseen = (distance < 0) | (distance >= (layer.window or len(query)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(-1), value)


def _tolerance(network: PolicyModel) -> float:
    return 1e-4 if network.dtype == torch.float32 else 5e-2


def _agree(network: PolicyModel, ours: Tensor, reference: Tensor) -> bool:
    return bool((ours.float() - reference.float()).norm() <= _tolerance(network) * reference.float().norm())
