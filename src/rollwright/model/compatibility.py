"""Finds out by trial whether a model can run on a token tree, so that no list of architectures has to be kept."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwright.model.attention import IMPLEMENTATION, Layer, TreePlan
from rollwright.model.model import Distribution, PolicyModel
from rollwright.types.errors import SettingsError
from rollwright.types.token_tree import TokenTree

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
def enable_tree_attention(policy_model: PolicyModel) -> None:
    """Switches the model to tree attention, or leaves it as it is and sets `unshared_because`."""
    policy_model.gathered(lambda: _try_tree_attention(policy_model))
    if len(set(policy_model.process_group.gather(bool(policy_model.unshared_because)))) > 1:
        raise SettingsError(
            "Only some of the learner's ranks can run this model on a token tree. "
            "Give them the same kind of device and the same versions of torch and transformers."
        )


def _try_tree_attention(policy_model: PolicyModel) -> None:
    sequences = np.array([[31, 41, 59, 26, 53, 58], [31, 41, 97, 93, 23, 84]]) % policy_model.vocabulary
    tokens = torch.as_tensor(sequences, device=policy_model.device)
    with policy_model.autocast():
        hidden = policy_model.module.base_model(input_ids=tokens, use_cache=False)[0].flatten(0, 1)
        head_output = policy_model.head(hidden)
        logits = policy_model.module(input_ids=tokens, use_cache=False).logits.flatten(0, 1)
    ours = replace(policy_model, vision=None).log_distribution(head_output, [Distribution()] * len(hidden))
    if not _agree(policy_model, ours, logits[:, : policy_model.vocabulary].float().log_softmax(-1)):
        raise SettingsError(
            f"{type(policy_model.module).__name__} does not give finite logits as a linear function of its last hidden "
            "state, so it cannot be trained exactly. Choose another `model`, or a wider `precision` if it overflows."
        )
    original = policy_model.module.config._attn_implementation
    policy_model.unshared_because = _obstacle(policy_model, TokenTree(list(sequences)), hidden)
    if policy_model.unshared_because and policy_model.vision:
        raise SettingsError(f"A vision model must run on a token tree, but {policy_model.unshared_because}.")
    if policy_model.unshared_because:
        policy_model.module.set_attn_implementation(original)
        if policy_model.fsdp_root is not None:
            # A trial that failed inside a layer left it gathered. A pass that succeeds shards it again.
            with policy_model.autocast():
                policy_model.module.base_model(input_ids=tokens, use_cache=False)


def _obstacle(policy_model: PolicyModel, tree: TokenTree, flat_hidden: Tensor) -> str | None:
    kinds = getattr(policy_model.module.config.get_text_config(), "layer_types", None) or ()
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    attending: Any = policy_model.vision.language_model if policy_model.vision else policy_model.module
    if not attending.is_backend_compatible():
        return "its attention cannot be replaced"
    attending.set_attn_implementation(IMPLEMENTATION)
    plan = _RecordingPlan(tree, policy_model.device)
    try:
        hidden = policy_model.hidden(plan.tokens, plan.positions, plan)
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        return str(error)
    if not _agree(policy_model, hidden[np.concatenate(tree.paths)], flat_hidden):
        return "its outputs on a tree differ from those on plain sequences"
    for size in _AWKWARD_SIZES:
        if not all(_attends_rightly(policy_model, layer, like, size) for layer, like in plan.kinds.values()):
            device = policy_model.device
            return f"torch {torch.__version__} computes masked attention wrongly for {size} tokens on {device}"
    return None


def _attends_rightly(policy_model: PolicyModel, layer: Layer, like: list[Tensor], size: int) -> bool:
    """Compares attention on a tree of `size` tokens with its formula on each sequence, token by token.

    It runs on random inputs in the model's shapes. In the model's own outputs, one wrong token could not be told from
    16-bit rounding or from a mixture's change of experts.
    """
    tree = TokenTree([np.arange(size // 2), np.array([0, 1, *range(size // 2, size)])])
    generator = torch.Generator().manual_seed(size)
    query, key, value = (torch.randn(size, *row.shape, generator=generator).to(row) for row in like)
    with policy_model.autocast():
        output = TreePlan(tree, policy_model.device).attend(layer, query, key, value)
    for path in tree.paths:
        expected = _causal_attention(layer, query[path].float(), key[path].float(), value[path].float()).flatten(1)
        errors = (output[path].flatten(1) - expected).norm(dim=1)
        if not (errors <= _tolerance(policy_model) * expected.norm(dim=1)).all():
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


def _tolerance(policy_model: PolicyModel) -> float:
    return 1e-4 if policy_model.dtype == torch.float32 else 5e-2


def _agree(policy_model: PolicyModel, ours: Tensor, reference: Tensor) -> bool:
    return bool((ours.float() - reference.float()).norm() <= _tolerance(policy_model) * reference.float().norm())
