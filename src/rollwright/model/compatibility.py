"""Finds out by trial how a model can run on a token tree, so that no list of architectures has to be kept.

The ways are tried in this order, each against plain transformers on the user's own model and device:

1. One pass holds a whole tree. Attention and mixers follow its plan.
2. The model is called for each segment, on copies of its own cache.
3. Nothing is shared.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils._pytree import tree_leaves

from rollwright.model.attention import IMPLEMENTATION, TreePlan, additive_mask, unfused_attention
from rollwright.model.mixers import cache_name, find_mixers, plan_mixers
from rollwright.model.model import Distribution, PolicyModel
from rollwright.model.parallelize import keep_activations, local
from rollwright.model.plan import Layer
from rollwright.model.recurrence import WHOLE_MODEL, Step, token_by_token
from rollwright.types.errors import SettingsError
from rollwright.types.token_tree import TokenTree, TreeSection

# Kernels work on blocks of 32, 64 or 128 queries, and treat a last block of one query specially.
_AWKWARD_SIZES = (33, 65, 129)
# The segments are 3 tokens, then 1, then two of 4 that run as a batch, and a last one of 3 on each.
_BRANCHES = ([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10], [0, 1, 2, 3, 11, 12, 13, 14, 15, 16, 17])
_SEGMENT_ENDS = (2, 3, 7, 14)
_SMALL, _HUGE = 2.0**-10, 2.0**20

Attend = Callable[[TokenTree, Layer, Tensor, Tensor, Tensor], Tensor]
_Differs = Callable[[TreePlan], str | None]


class RecordingPlan(TreePlan):
    """Keeps one token's query, key and value for each kind of attention layer that the model has."""

    def __init__(self, section: TreeSection, device: torch.device, ends: Sequence[int] = ()) -> None:
        super().__init__(section, device, ends=ends)
        self.kinds: dict[object, tuple[Layer, list[Tensor]]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kind = layer.reach, layer.softcap, layer.sinks is None, query.shape, key.shape, value.shape
        # A sharded learner frees a layer's weights when it has run.
        sinks = None if layer.sinks is None else layer.sinks.clone()
        self.kinds[kind] = replace(layer, sinks=sinks), [query[0], key[0], value[0]]
        return super().attend(layer, query, key, value)


class _TrialPlan(RecordingPlan):
    """Also tries one mixer of each class, which must be done while its layer runs. If one fails, it sets `stepwise`."""

    def __init__(self, tree: TokenTree, policy_model: PolicyModel, mixers: Sequence[torch.nn.Module]) -> None:
        super().__init__(tree.whole, policy_model.device, _SEGMENT_ENDS)
        self._policy_model, self._mixers, self._tried = policy_model, iter(mixers), set[type]()

    def scan(self, index: int, step: Step, inputs: Tensor) -> Any:
        kind = type(next(self._mixers, None))
        if kind not in self._tried:
            self._tried.add(kind)
            if not _mixer_agrees(self._policy_model, step, inputs):
                self._policy_model.stepwise = True
                raise NotImplementedError(f"its {kind.__name__} does not go on exactly from a saved state")
        return super().scan(index, step, inputs)


@torch.no_grad()
def enable_tree_attention(policy_model: PolicyModel) -> None:
    """Chooses the first way that proves exact. Raises `SettingsError` if none does."""
    _choose(policy_model)
    way = bool(policy_model.own_cache_because), bool(policy_model.unshared_because), policy_model.stepwise
    if len(set(policy_model.process_group.gather(way))) > 1:
        raise SettingsError(
            "Only some of the learner's ranks can run this model on a token tree. "
            "Give them the same kind of device and the same versions of torch and transformers."
        )


def _choose(policy_model: PolicyModel) -> None:
    module, name = policy_model.module, type(policy_model.module).__name__
    sequences = _trial_tokens(policy_model)[np.array(_BRANCHES)]
    tree = TokenTree(list(sequences))
    policy_model.plain_attention = module.config.get_text_config()._attn_implementation
    _set_attention(policy_model, "eager")  # transformers' default leaves out a cap on the scores.
    tokens = torch.as_tensor(sequences, device=policy_model.device)
    flat = policy_model.gathered(lambda: _run_plainly(policy_model, tokens))

    def differs(plan: TreePlan) -> str | None:
        hidden = policy_model.hidden(plan)[np.concatenate(tree.paths)]
        return None if agree(policy_model, hidden, flat) else "its outputs on a tree differ from plain sequences'"

    obstacle = attempt(policy_model, lambda: _one_pass_fault(policy_model, tree, differs))
    if policy_model.stepwise:
        obstacle = attempt(policy_model, lambda: _one_pass_fault(policy_model, tree, differs))
    if not obstacle:
        return
    leave_tree_attention(policy_model, obstacle)
    keep_activations(module)  # A layer that is computed again would add to the cache again.
    for stepwise in (True,) if policy_model.stepwise else (False, True):
        policy_model.stepwise = stepwise
        obstacle = attempt(policy_model, lambda: _own_cache_fault(policy_model, tree, differs))
        if not obstacle:
            return
    policy_model.unshared_because, policy_model.stepwise = obstacle, False
    if fault := attempt(policy_model, lambda: _run_backward(policy_model)):
        raise SettingsError(f"{name} has no backward pass with dropout off: {fault}. Choose another `model`.")
    # Last, since some models keep tensors of their last pass, which must then be in no graph.
    if attempt(policy_model, lambda: differs(TreePlan(tree.whole, policy_model.device, ends=_SEGMENT_ENDS))):
        raise SettingsError(
            f"{name} is not causal as it is configured: its output for a token depends on the tokens that follow, so "
            "it cannot be trained exactly. Choose another `model`."
        )


@torch.enable_grad()
def _run_backward(policy_model: PolicyModel) -> None:
    nudge = torch.zeros((), device=policy_model.device, requires_grad=True)
    with policy_model.module.get_input_embeddings().register_forward_hook(lambda *call: call[-1] + nudge):
        hidden, _ = policy_model.step_on_own_cache(torch.zeros(1, 2, dtype=torch.long, device=nudge.device), None)
    torch.autograd.grad(hidden.sum(), nudge)


def leave_tree_attention(policy_model: PolicyModel, obstacle: str) -> None:
    if policy_model.vision and not policy_model.vision.is_optional:
        raise SettingsError(f"A vision model must run on a token tree, but {obstacle}.")
    _set_attention(policy_model, policy_model.plain_attention)
    policy_model.vision = None  # Its `banned_ids` stay, since another process may still see.
    policy_model.own_cache_because, policy_model.recurrent = obstacle, True


def attempt(policy_model: PolicyModel, find_fault: Callable[[], str | None]) -> str | None:
    """Models fail in all kinds of ways where they are not run as they expect. An exception is a fault too."""

    def caught() -> str | None:
        try:
            return find_fault()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return str(error) if isinstance(error, NotImplementedError) else f"it raised {_first_line(error)}"

    fault = policy_model.gathered(caught)
    if fault and policy_model.fsdp_root is not None:
        # A trial that failed inside a layer left it gathered. A pass that succeeds shards it again.
        attention = policy_model.module.config.get_text_config()._attn_implementation
        _set_attention(policy_model, policy_model.plain_attention)
        tokens = torch.zeros(1, 2, dtype=torch.long, device=policy_model.device)
        policy_model.gathered(lambda: policy_model.call(input_ids=tokens, use_cache=False)[0])
        _set_attention(policy_model, attention)
    return fault


def _first_line(error: Exception) -> str:
    line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {line.rstrip('.')}"


def _set_attention(policy_model: PolicyModel, implementation: str) -> None:
    attending: Any = policy_model.vision.language_model if policy_model.vision else policy_model.module
    if attending._can_set_attn_implementation():
        attending.set_attn_implementation(implementation)


def _trial_tokens(policy_model: PolicyModel) -> Any:
    """Distinct ids. The padding's is among them, since it can be sampled and some models treat it specially."""
    tokens = np.arange(20, 20 + np.max(_BRANCHES) + 1) % policy_model.vocabulary
    padding = getattr(policy_model.module.config.get_text_config(), "pad_token_id", None)
    if isinstance(padding, int) and 0 <= padding < policy_model.vocabulary and padding not in tokens:
        tokens[1] = padding
    return tokens


def _run_plainly(policy_model: PolicyModel, tokens: Tensor) -> Tensor:
    """The head's input [tokens, width] for plain sequences. Raises if the model is no use even for those."""
    name = type(policy_model.module).__name__
    matrices = [weight for weight in policy_model.module.parameters() if weight.ndim == 2]
    first_rows = [local(weight)[:1].clone() for weight in matrices]
    try:
        hidden = _measure_head(policy_model, tokens)
    except (SettingsError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise SettingsError(
            f"{name} does not turn token ids into logits as a language model does. Choose another `model`. "
            f"It raised {_first_line(error)}."
        ) from error
    if not all(local(weight)[:1].equal(row) for weight, row in zip(matrices, first_rows, strict=True)):
        raise SettingsError(f"{name} changes its weights as it runs, so it cannot be trained. Choose another `model`.")
    return hidden


def _measure_head(policy_model: PolicyModel, tokens: Tensor) -> Tensor:
    """Finds what the model does to its head's output, by giving it a known one. Returns the head's input."""
    head, generator = policy_model.head, torch.Generator().manual_seed(0)
    known = 4 * torch.randn(*tokens.shape, len(head.weight), generator=generator).to(tokens.device)
    known[0, 0, :3] = torch.tensor([_SMALL, _HUGE, 2 * _HUGE])
    hidden, output = policy_model.call(known.clone(), input_ids=tokens, use_cache=False)
    hidden, logits = hidden.flatten(0, 1), output.logits.flatten(0, 1).float()
    small, huge, twice = logits[0, :3].tolist()
    policy_model.logit_scale = 1.0 if abs(small / _SMALL - 1) < 1e-6 else small / _SMALL
    policy_model.logit_cap = huge if huge == twice else None
    policy_model.vocabulary = min(policy_model.vocabulary, logits.shape[1])
    ours = replace(policy_model, banned_ids=()).logits(known.flatten(0, 1), [Distribution()] * len(hidden))
    with policy_model.autocast():
        is_linear = agree(policy_model, head(hidden), linear(hidden, head.weight, head.bias))
    if not (is_linear and agree(policy_model, ours[1:], logits[1:, : policy_model.vocabulary])):
        raise SettingsError(
            f"{type(policy_model.module).__name__} does not give finite logits as a linear function of its last hidden "
            "state, so it cannot be trained exactly. Choose another `model`, or a wider `precision` if it overflows."
        )
    return hidden


def _one_pass_fault(policy_model: PolicyModel, tree: TokenTree, differs: _Differs) -> str | None:
    module = policy_model.module
    if not (policy_model.vision.language_model if policy_model.vision else module)._can_set_attn_implementation():
        return "its attention cannot be replaced"
    _set_attention(policy_model, policy_model.plain_attention)
    inputs = {"input_ids": torch.as_tensor(tree.tokens[None, :2], device=policy_model.device), "use_cache": True}
    mixers = find_mixers(module, lambda cache: policy_model.call(None, **inputs, **{str(cache_name(module)): cache}))
    policy_model.recurrent = bool(mixers)
    plan_mixers(mixers, module.config.get_text_config(), stepwise=policy_model.stepwise)
    _set_attention(policy_model, IMPLEMENTATION)
    plan = _TrialPlan(tree, policy_model, mixers)
    return differs(plan) or kernel_fault(policy_model, plan, _attend_on_tree)


def _own_cache_fault(policy_model: PolicyModel, tree: TokenTree, differs: _Differs) -> str | None:
    if obstacle := differs(TreePlan(tree.whole, policy_model.device, ends=_SEGMENT_ENDS)):
        return obstacle
    embedding = policy_model.module.get_input_embeddings()
    nodes = torch.zeros(policy_model.vocabulary, dtype=torch.long, device=policy_model.device)
    nodes[tree.tokens] = torch.arange(len(tree), device=policy_model.device)
    step = token_by_token(policy_model.step_on_own_cache) if policy_model.stepwise else policy_model.step_on_own_cache

    def nudged(nudges: Tensor, tokens: Tensor, state: Any) -> tuple[Any, Any]:
        with embedding.register_forward_hook(lambda _, ids, output: output + nudges[nodes[ids[0]]]):
            return step(tokens, state)

    zeros = torch.zeros(len(tree), embedding.weight.shape[1], device=policy_model.device)
    exact = _scan_agrees(policy_model, WHOLE_MODEL, nudged, tree, zeros)
    return None if exact else "gradients do not flow exactly through its cache"


def _mixer_agrees(policy_model: PolicyModel, step: Step, like: Tensor) -> bool:
    """On random inputs. The last segments are of awkward sizes."""
    first, second = _BRANCHES
    tree = TokenTree([np.array([*first, *range(18, 48)]), np.array([*second, *range(48, 110)])])
    inputs = torch.randn(len(tree), *like.shape[1:], generator=torch.Generator().manual_seed(0)).to(like)
    return _scan_agrees(policy_model, 0, lambda table, tokens, state: step(table[tokens], state), tree, inputs)


@torch.enable_grad()
def _scan_agrees(
    policy_model: PolicyModel, index: int, step: Callable[..., tuple[Any, Any]], tree: TokenTree, inputs: Tensor
) -> bool:
    """Compares segments with whole sequences, in their outputs and in the gradient of `inputs` [tokens, width].

    `step` takes those inputs before a `Step`'s arguments. The loss is on the last two segments alone, so earlier tokens
    get all of their gradient through the states. In the outputs, a lost state could hide behind 16-bit rounding.
    """
    paths, lengths = tree.paths, (3, 7, 8)
    plan = TreePlan(tree.whole, inputs.device, ends=[int(path[length - 1]) for path in paths for length in lengths])
    leaves = [inputs.clone().requires_grad_() for _ in range(2)]
    on_tree = _joined(plan.scan(index, partial(step, leaves[0]), plan.tokens), 1)
    ours = torch.cat([on_tree[path] for path in paths])
    flat = torch.cat([_joined(step(leaves[1], plan.tokens[path][None], None)[0], 2) for path in paths])
    weights = torch.randn(flat.shape, generator=torch.Generator().manual_seed(1))
    weights[torch.cat([torch.arange(len(path)) for path in paths]) < lengths[1]] = 0
    # One backward pass, since at its end FSDP gives the weights back.
    gradients = torch.autograd.grad(((ours + flat) * weights.to(flat)).sum(), leaves)
    our_gradient, gradient = (each.flatten(1).float() for each in gradients)
    sizes = gradient.norm(dim=1)
    allowed = 5 * tolerance(policy_model) * (sizes + 1e-2 * sizes.max())
    return agree(policy_model, ours, flat) and bool(((our_gradient - gradient).norm(dim=1) <= allowed).all())


def _joined(outputs: Any, token_axes: int) -> Tensor:
    """All the outputs of a step as one tensor [tokens, width]."""
    tensors = [each.flatten(token_axes).float() for each in tree_leaves(outputs) if each is not None]
    return torch.cat(tensors, dim=-1).flatten(0, token_axes - 1)


def _attend_on_tree(tree: TokenTree, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return TreePlan(tree.whole, query.device).attend(layer, query, key, value)


def kernel_fault(policy_model: PolicyModel, recorded: RecordingPlan, attend: Attend) -> str | None:
    for size in _AWKWARD_SIZES:
        if not all(_attends_rightly(policy_model, attend, *kind, size) for kind in recorded.kinds.values()):
            device = policy_model.device
            return f"torch {torch.__version__} computes masked attention wrongly for {size} tokens on {device}"
    return None


def _attends_rightly(policy_model: PolicyModel, attend: Attend, layer: Layer, like: list[Tensor], size: int) -> bool:
    """Compares attention on a tree of `size` tokens with its formula on each sequence, token by token.

    It runs on random inputs in the model's shapes. In the model's own outputs, one wrong token could not be told from
    16-bit rounding or from a mixture's change of experts.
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
        if not (errors <= tolerance(policy_model) * expected.flatten(1).norm(dim=1)).all():
            return False
    return True


def tolerance(policy_model: PolicyModel) -> float:
    if policy_model.dtype != torch.float32:
        return 5e-2
    # On CUDA, convolutions and the kernels of recurrent layers use TF32.
    return 5e-3 if policy_model.device.type == "cuda" and policy_model.recurrent else 1e-4


def agree(policy_model: PolicyModel, ours: Tensor, reference: Tensor) -> bool:
    """Both are [tokens, width]. In 16 bits a few tokens may be far apart, since rounding changes their experts."""
    errors, sizes = (ours.float() - reference.float()).norm(dim=1), reference.float().norm(dim=1)
    if policy_model.dtype == torch.float32:
        return bool(errors.norm() <= tolerance(policy_model) * sizes.norm())
    return bool(errors.isfinite().all() and (errors <= tolerance(policy_model) * sizes).float().mean() >= 0.75)
