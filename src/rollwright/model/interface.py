"""Our implementation of transformers' attention interface, which hands each call to the plan that is running."""

from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from rollwright.model.plan import UNLIMITED, Layer, Reach, current

IMPLEMENTATION = "rollwright"
# Any other tensor that a layer passes, such as a bias or a sparse layer's indices, would change the result.
_HARMLESS_OPTIONS = frozenset({"position_ids", "cache_position"})


def _planned_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not (running := current()):
        raise RuntimeError("This model runs on a token tree, so it must be called through its `PolicyModel`.")
    if not isinstance(attention_mask, Reach):
        raise NotImplementedError("its attention makes its own mask")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _HARMLESS_OPTIONS:
            raise NotImplementedError(f"its attention takes `{name}`")
    # Rotary embeddings leave queries and keys in fp32 under autocast.
    if query.dtype != value.dtype or key.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    # Unlike indexing, squeezing needs no copy in the backward pass.
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    layer = Layer(running.next_index(), scaling, attention_mask, softcap, s_aux, running.flex)
    return running.plan.attend(layer, query, key, value)[None].contiguous(), None


def _reach(*, mask_function: Any, **_: Any) -> Reach:
    """Takes the place of a mask, and so comes to each layer of its kind."""
    return UNLIMITED if mask_function is causal_mask_function else Reach(mask_function)


AttentionInterface.register(IMPLEMENTATION, _planned_attention)
AttentionMaskInterface.register(IMPLEMENTATION, _reach)
