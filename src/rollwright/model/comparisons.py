"""How the trial at start tells a fault from rounding: in a model's outputs, its attention and its recurrent layers."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rollwright.model.attention import TreePlan, additive_mask, takes_flash, unfused_attention
from rollwright.model.mixers import ANY_KERNEL, kernels_replaced
from rollwright.model.model import PolicyModel
from rollwright.model.parallelize import layers_of
from rollwright.model.plan import UNLIMITED, Layer
from rollwright.model.recurrence import WHOLE_MODEL, Step
from rollwright.types.token_tree import TokenTree, TreeSection

# Two sequences of nodes, and where each is cut: into segments that run as a batch, one of them of a single token.
BRANCHES = ([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10], [0, 1, 2, 3, 11, 12, 13, 14, 15, 16, 17])
_CUTS = (3, 7, 8)
# Kernels work on blocks of 32, 64 or 128 queries, and treat a last block of one query specially.
_AWKWARD_SIZES = (33, 65, 129)
# A prompt, its replies, and how many of its tokens are a path from an earlier pass. No position is past 255.
_FLEX_TREES = ((150, (1, 37, 100, 101), 131), (140, (16, 100), 0), (2, (63, 64), 0), (3, (1,), 3))
_FLASH_TREE = (1030, (3, 4), 1029)

Attend = Callable[[TokenTree, Layer, Tensor, Tensor, Tensor], Tensor]


def segment_ends(tree: TokenTree) -> list[int]:
    return [int(path[length - 1]) for path in tree.paths for length in _CUTS]


def in_each_precision(policy_model: PolicyModel, work: Callable[[], Any]) -> list[Any]:
    """The results in fp32 and, if that is another, in the run's precision.

    In 16 bits, rounding changes a mixture's experts and moves its outputs as far as a fault would. So it is fp32 that
    shows whether a way of running the model is right, and the run's precision only that its kernels are.
    """
    if policy_model.dtype == torch.float32:
        return [work()]
    with _in_fp32(policy_model):
        exact = work()
    return [exact, work()]


def outputs_agree(policy_model: PolicyModel, ours: Sequence[Tensor], references: Sequence[Tensor]) -> bool:
    """Each has the results of `in_each_precision`: [tokens, width]."""
    # Some models round their last hidden state to the type of the head.
    allowed = max(_tolerance(policy_model, torch.float32), 1e-3 if policy_model.head.weight.element_size() < 4 else 0)
    errors, sizes = (ours[-1].float() - references[-1].float()).norm(dim=1), references[-1].float().norm(dim=1)
    roughly = errors.isfinite().all() and errors.median() <= 0.5 * sizes.median()
    return close(ours[0], references[0], allowed) and bool(roughly)


def close(ours: Tensor, reference: Tensor, tolerance: float) -> bool:
    return bool((ours.float() - reference.float()).norm() <= tolerance * reference.float().norm())


def _tolerance(policy_model: PolicyModel, dtype: torch.dtype) -> float:
    if dtype != torch.float32:
        return 5e-2
    # On CUDA, convolutions and the kernels of recurrent layers use TF32.
    return 5e-3 if policy_model.device.type == "cuda" and policy_model.recurrent else 1e-4


@contextmanager
def _in_fp32(policy_model: PolicyModel) -> Iterator[None]:
    """Weights that are kept in 16 bits are widened a layer at a time. Kernels for 16 bits give way to plain torch."""
    module, dtype, flex = policy_model.module, policy_model.dtype, policy_model.flex
    layers = list(layers_of(module).values())
    embeddings = [part for part in module.modules() if isinstance(part, torch.nn.Embedding)]
    apart = {tensor for part in (*layers, *embeddings, policy_model.head) for tensor in _tensors(part)}
    in_layer = ExitStack()

    def widen(tensors: Iterable[Tensor], until: ExitStack) -> None:
        for tensor in tensors:
            if tensor.dtype == dtype:
                until.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.float()

    with ExitStack() as stack:
        widen((tensor for tensor in _tensors(module) if tensor not in apart), stack)
        for embedding in embeddings:
            stack.enter_context(embedding.register_forward_hook(lambda _part, _ids, rows: rows.float()))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda part, _: widen(_tensors(part), in_layer)))
            # Before FSDP's hook, which frees the weights.
            hook = layer.register_forward_hook(lambda *_: in_layer.close(), prepend=True, always_call=True)
            stack.enter_context(hook)
        for part in {type(part).__module__: part for part in layers}.values():
            stack.enter_context(kernels_replaced(part, ANY_KERNEL, inspect.unwrap))
        policy_model.dtype, policy_model.flex = torch.float32, False
        try:
            yield
        finally:
            policy_model.dtype, policy_model.flex = dtype, flex


def _tensors(module: torch.nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


class RecordingPlan(TreePlan):
    """Keeps one token's query, key and value for each kind of attention layer that the model has."""

    def __init__(self, section: TreeSection, device: torch.device, ends: Sequence[int] = ()) -> None:
        super().__init__(section, device, ends=ends)
        self.kinds: dict[object, tuple[Layer, list[Tensor]]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kind = layer.reach, layer.scale, layer.softcap, layer.sinks is None, query.shape, key.shape, value.shape
        # A sharded learner frees a layer's weights when it has run.
        sinks = None if layer.sinks is None else layer.sinks.clone()
        self.kinds[kind] = replace(layer, sinks=sinks), [query[0], key[0], value[0]]
        return super().attend(layer, query, key, value)


def attention_fault(policy_model: PolicyModel, recorded: RecordingPlan, attend: Attend) -> str | None:
    for size in _AWKWARD_SIZES:
        if not all(_attends_rightly(policy_model, attend, *kind, size) for kind in recorded.kinds.values()):
            device = policy_model.device
            return f"torch {torch.__version__} computes masked attention wrongly for {size} tokens on {device}"
    return None


def _attends_rightly(policy_model: PolicyModel, attend: Attend, layer: Layer, like: list[Tensor], size: int) -> bool:
    """Compares attention on a tree of `size` tokens with its formula on each sequence, token by token.

    It runs on random inputs in the model's shapes. In the model's own outputs, one wrong token would be lost.
    """
    tree = TokenTree([np.arange(size // 2), np.array([0, 1, *range(size // 2, size)])])
    generator = torch.Generator().manual_seed(size)
    query, key, value = (torch.randn(size, *row.shape, generator=generator).to(row) for row in like)
    with policy_model.autocast():
        output = attend(tree, layer, query, key, value)
    for path in tree.paths:
        positions = torch.arange(len(path), device=query.device)
        mask = additive_mask(layer.reach.limit(positions <= positions[:, None], positions, positions), torch.float32)
        expected = unfused_attention(query[path].float(), key[path].float(), value[path].float(), mask, layer)
        errors = (output[path] - expected).flatten(1).norm(dim=1)
        if not (errors <= _tolerance(policy_model, policy_model.dtype) * expected.flatten(1).norm(dim=1)).all():
            return False
    return True


def flex_fault(policy_model: PolicyModel, recorded: RecordingPlan) -> str | None:
    """Tries every form in which a run calls `flex_attention`, so that all are compiled by the end."""
    modes = (False, True) if policy_model.trainable() else (False,)
    for (layer, like), shape, with_gradients in product(recorded.kinds.values(), _FLEX_TREES, modes):
        with torch.set_grad_enabled(with_gradients):
            if fault := _section_fault(policy_model, replace(layer, flex=True), like, *shape):
                return fault
    return None


@torch.enable_grad()
def flash_fault(policy_model: PolicyModel, recorded: RecordingPlan) -> str | None:
    """In a large tree on a CPU, a path's keys go in a call of their own, and the backward pass is called directly."""
    for layer, like in recorded.kinds.values():
        if takes_flash(layer, like[0], like[2]):
            # A mask function may know no positions beyond the small pass that made it.
            fault = _section_fault(policy_model, replace(layer, reach=UNLIMITED), like, *_FLASH_TREE)
            if fault:
                return fault
    return None


def _section_fault(
    policy_model: PolicyModel, layer: Layer, like: list[Tensor], prompt: int, replies: Sequence[int], depth: int
) -> str | None:
    """Compares a tree's attention with the formula under a dense mask, token by token, and in its gradients if on."""
    tree = TokenTree([np.array([*range(prompt), *[number] * size]) for number, size in enumerate(replies)])
    section = tree.section(np.arange(len(tree)), depth)
    device, size = policy_model.device, len(tree)
    generator = torch.Generator().manual_seed(size)

    def random(tokens: int, *shape: int) -> Tensor:
        return torch.randn(tokens, *shape, generator=generator).to(device, policy_model.dtype)

    inputs = [random(size - depth, *like[0].shape), random(size, *like[1].shape), random(size, *like[2].shape)]
    if layer.scale:  # Large scores would magnify rounding.
        inputs[0] /= layer.scale * like[0].shape[1] ** 0.5
    output_grad = random(size - depth, len(like[0]), like[2].shape[1])
    random_sinks = random(len(like[0])).float()  # The model's own may be too small to show a fault.

    def results(attend: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        sinks = None if layer.sinks is None else random_sinks.clone().requires_grad_()
        output = attend(replace(layer, sinks=sinks), *leaves)
        if not torch.is_grad_enabled():
            return [output]
        gradients = torch.autograd.grad(output, leaves if sinks is None else [*leaves, sinks], output_grad.to(dtype))
        return [output, *map(torch.atleast_2d, gradients)]

    def formula(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ends, positions = (torch.as_tensor(each, device=device) for each in (section.ends, section.positions))
        nodes = torch.arange(size, device=device)
        visible = (nodes <= nodes[depth:, None]) & (nodes[depth:, None] < ends)
        mask = additive_mask(layer.reach.limit(visible, positions[depth:], positions), torch.float32)
        return unfused_attention(query, key, value, mask, layer)

    ours, expected = results(TreePlan(section, device).attend, policy_model.dtype), results(formula, torch.float32)
    names = ("attention", *(f"the gradient of attention's {name}" for name in ("queries", "keys", "values", "sinks")))
    for name, our, reference in zip(names, ours, expected, strict=False):
        errors, sizes = (our - reference).flatten(1).norm(dim=1), reference.flatten(1).norm(dim=1)
        # A query that sees one key has a gradient of 0, but for rounding.
        if not (errors <= _tolerance(policy_model, policy_model.dtype) * sizes.clamp(min=sizes.mean())).all():
            return f"torch {torch.__version__} computes {name} wrongly for {size} tokens on {device}"
    return None


def mixer_agrees(policy_model: PolicyModel, step: Step, like: Tensor) -> bool:
    """On random inputs. The last segments are of awkward sizes."""
    first, second = BRANCHES
    tree = TokenTree([np.array([*first, *range(18, 48)]), np.array([*second, *range(48, 110)])])
    inputs = torch.randn(len(tree), *like.shape[1:], generator=torch.Generator().manual_seed(0)).to(like)
    return scan_agrees(policy_model, 0, lambda table, tokens, state: step(table[tokens], state), tree, inputs)


@torch.enable_grad()
def scan_agrees(
    policy_model: PolicyModel, index: int, step: Callable[..., tuple[Any, Any]], tree: TokenTree, inputs: Tensor
) -> bool:
    """Compares segments with whole sequences, in the gradient of `inputs` [tokens, width].

    `step` takes those inputs before a `Step`'s arguments. The loss is on the last two segments alone, so earlier tokens
    get all of their gradient through the states. In the outputs, a lost state could hide behind rounding.
    """
    paths = tree.paths
    plan = TreePlan(tree.whole, inputs.device, ends=segment_ends(tree))
    leaves = [inputs.clone().requires_grad_() for _ in range(2)]
    on_tree = _joined(plan.scan(index, partial(step, leaves[0]), plan.tokens), 1)
    ours = torch.cat([on_tree[path] for path in paths])
    flat = torch.cat([_joined(step(leaves[1], plan.tokens[path][None], None)[0], 2) for path in paths])
    weights = torch.randn(flat.shape, generator=torch.Generator().manual_seed(1))
    weights[torch.cat([torch.arange(len(path)) for path in paths]) < _CUTS[1]] = 0
    # One backward pass, since at its end FSDP gives the weights back.
    gradients = torch.autograd.grad(((ours + flat) * weights.to(flat)).sum(), leaves)
    our_gradient, gradient = (each.flatten(1).float() for each in gradients)
    sizes = gradient.norm(dim=1)
    errors = (our_gradient - gradient).norm(dim=1) / (sizes + 1e-2 * sizes.max())
    if policy_model.dtype == torch.float32:
        return bool(errors.max() <= 5 * _tolerance(policy_model, torch.float32))
    # A gradient that is lost is wrong by all of its size. A whole model has tokens whose experts change.
    return bool((errors[tree.positions < _CUTS[1]].median() if index == WHOLE_MODEL else errors.max()) < 0.6)


def _joined(outputs: Any, token_axes: int) -> Tensor:
    """All the outputs of a step as one tensor [tokens, width]."""
    tensors = [each.flatten(token_axes).float() for each in tree_leaves(outputs) if each is not None]
    return torch.cat(tensors, dim=-1).flatten(0, token_axes - 1)
