"""Our implementation of transformers' attention interface, which hands each call to the plan that is running.

To the compiler that call is one opaque operator. A compiled layer is then the same graph for every plan and length.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from rollwright.model.plan import UNLIMITED, Layer, Reach, RunningPlan, current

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
    if not isinstance(attention_mask, Reach):
        _running_plan()
        raise NotImplementedError("its attention makes its own mask")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _HARMLESS_OPTIONS:
            raise NotImplementedError(f"its attention takes `{name}`")
    # Rotary embeddings leave queries and keys in fp32 under autocast.
    if query.dtype != value.dtype or key.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    # Unlike indexing, squeezing needs no copy in the backward pass.
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    arguments = query, key, value, s_aux, scaling, softcap, attention_mask.number
    if not torch.compiler.is_compiling():
        output = _attend(*arguments)
    elif torch.is_grad_enabled():
        output, _ = torch.ops.rollwright.attend_with_graph(*arguments)
    else:
        output = torch.ops.rollwright.attend(*arguments)
    return output[None].contiguous(), None


def _reach(*, mask_function: Any, **_: Any) -> Reach:
    """Takes the place of a mask, and so comes to each layer of its kind."""
    return UNLIMITED if mask_function is causal_mask_function else _running_plan().add_reach(mask_function)


AttentionInterface.register(IMPLEMENTATION, _planned_attention)
AttentionMaskInterface.register(IMPLEMENTATION, _reach)


def _running_plan() -> RunningPlan:
    if not (running := current()):
        raise RuntimeError("This model runs on a token tree, so it must be called through its `PolicyModel`.")
    return running


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float | None,
    reach: int,
) -> Tensor:
    running = _running_plan()
    layer = Layer(running.next_index(), scale, running.reaches[reach], softcap, sinks, running.flex)
    return running.plan.attend(layer, query, key, value).contiguous()


def _attend_with_graph(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float | None,
    reach: int,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and a token whose storage holds autograd's graph of it.

    The compiled layer saves the token for its backward pass, so the graph lives as long as any other activation does,
    also under activation checkpointing. The compiler may write over the operator's inputs and its output, so the graph
    has copies of them.
    """
    # An operator runs below autograd, and leaving inference mode is the public way to turn that on again.
    with torch.inference_mode(False), torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        query, key, value = (_leaf(each) for each in (query, key, value))
        sinks = None if sinks is None else _leaf(sinks)
        output = _attend(query, key, value, sinks, scale, softcap, reach)
        edge = get_gradient_edge(output)
    token = query.new_empty(1)
    vars(token.untyped_storage())["graph"] = edge, [each for each in (query, key, value, sinks) if each is not None]
    return output.detach().clone(), token


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).requires_grad_()


def _attend_backward(gradient: Tensor, token: Tensor, key_heads: int, key_size: int) -> list[Tensor]:
    """The gradients of the query, the key, the value and, in fp32, the sinks."""
    edge, leaves = vars(token.untyped_storage()).pop("graph")
    with torch.inference_mode(False):
        gradients = torch.autograd.grad(edge, leaves, gradient)
    sinks = gradients[3].float() if len(leaves) > 3 else torch.zeros(gradient.shape[1], device=gradient.device)
    return [*(each.clone(memory_format=torch.contiguous_format) for each in gradients[:3]), sinks]


def _output_like(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


def _gradients_like(gradient: Tensor, token: Tensor, key_heads: int, key_size: int) -> list[Tensor]:
    tokens, heads, value_size = gradient.shape
    shapes = (heads, key_size), (key_heads, key_size), (key_heads, value_size)
    return [*(gradient.new_empty(tokens, *shape) for shape in shapes), gradient.new_empty(heads, dtype=torch.float32)]


def _save_token(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.key_shape = inputs[1].shape[1:]


def _backward(ctx: Any, gradient: Tensor, _: object) -> tuple[Tensor | None, ...]:
    query, key, value, sinks = torch.ops.rollwright.attend_backward(gradient, *ctx.saved_tensors, *ctx.key_shape)
    return query, key, value, sinks if ctx.needs_input_grad[3] else None, None, None, None


torch.library.custom_op("rollwright::attend", _attend, mutates_args=()).register_fake(_output_like)
torch.library.custom_op("rollwright::attend_backward", _attend_backward, mutates_args=()).register_fake(_gradients_like)
_with_graph = torch.library.custom_op("rollwright::attend_with_graph", _attend_with_graph, mutates_args=())
_with_graph.register_fake(lambda query, *others: (_output_like(query, *others), query.new_empty(1)))
_with_graph.register_autograd(_backward, setup_context=_save_token)
