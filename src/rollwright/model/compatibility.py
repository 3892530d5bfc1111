"""Finds out by trial how a model can run on a token tree, so that no list of architectures has to be kept.

The ways are tried in this order, each against plain transformers on the user's own model and device:

1. One pass holds a whole tree. Attention and mixers follow its plan.
2. The model is called for each segment, on copies of its own cache.
3. Nothing is shared.

With the first, on a GPU, `flex_attention` is then tried against attention's formula.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from rollwright.model.attention import TreePlan
from rollwright.model.comparisons import (
    BRANCHES,
    RecordingPlan,
    attention_fault,
    close,
    flash_fault,
    flex_fault,
    in_each_precision,
    mixer_agrees,
    outputs_agree,
    scan_agrees,
    segment_ends,
)
from rollwright.model.files import first_line
from rollwright.model.interface import IMPLEMENTATION
from rollwright.model.mixers import cache_name, find_mixers, plan_mixers
from rollwright.model.model import Distribution, PolicyModel
from rollwright.model.parallelize import checkpoint_activations, keep_activations, local
from rollwright.model.plan import Layer
from rollwright.model.recurrence import WHOLE_MODEL, Step, token_by_token
from rollwright.types.errors import SettingsError
from rollwright.types.token_tree import TokenTree

_SMALL, _HUGE = 2.0**-10, 2.0**20
# On a CPU, `flex_attention` has no backward pass.
_FLEX_DEVICES = ("cuda",)
# Each kind of layer takes some seconds to compile. A model may have another scale in every layer.
_MOST_FLEX_KINDS = 8


class _TrialPlan(RecordingPlan):
    """Also tries one mixer of each class, which must be done while its layer runs."""

    def __init__(self, trial: "_ModelTrial", mixers: Sequence[torch.nn.Module]) -> None:
        super().__init__(trial.tree.whole, trial.policy_model.device, segment_ends(trial.tree))
        self._trial, self._mixers, self._tried = trial, iter(mixers), set[type]()

    def scan(self, index: int, step: Step, inputs: Tensor) -> Any:
        kind = type(next(self._mixers, None))
        if kind not in self._tried:
            self._tried.add(kind)
            if not mixer_agrees(self._trial.policy_model, step, inputs):
                self._trial.mixer_fault = f"its {kind.__name__} does not go on exactly from a saved state"
        return super().scan(index, step, inputs)


class _ModelTrial:
    """Each method returns what is wrong with one way, if anything is."""

    def __init__(self, policy_model: PolicyModel) -> None:
        self.policy_model = policy_model
        sequences = _trial_tokens(policy_model)[np.array(BRANCHES)]
        self.tree = TokenTree(list(sequences))
        self.mixer_fault: str | None = None
        """It outlasts an exception from a later layer."""
        self.recorded: RecordingPlan | None = None
        """The last pass over a whole tree, in the run's precision."""
        tokens = torch.as_tensor(sequences, device=policy_model.device)
        _set_attention(policy_model, "eager")  # transformers' default leaves out a cap on the scores.
        self._flat = policy_model.gathered(lambda: _run_plainly(policy_model, tokens))

    def one_pass(self) -> str | None:
        policy_model, module = self.policy_model, self.policy_model.module
        if not _attending(policy_model)._can_set_attn_implementation():
            return "its attention cannot be replaced"
        _set_attention(policy_model, policy_model.plain_attention)
        tokens, name = torch.as_tensor(self.tree.tokens[None, :2], device=policy_model.device), str(cache_name(module))
        mixers = find_mixers(module, lambda cache: policy_model.call(input_ids=tokens, use_cache=True, **{name: cache}))
        policy_model.recurrent = bool(mixers)
        plan_mixers(mixers, module.config.get_text_config(), stepwise=policy_model.stepwise)
        _set_attention(policy_model, IMPLEMENTATION)
        self.mixer_fault = None
        plans = [_TrialPlan(self, mixers) for _ in self._flat]
        self.recorded = plans[-1]
        difference = self._difference(plans)
        fault = self.mixer_fault or difference or attention_fault(policy_model, plans[-1], _attend_on_tree)
        return fault or flash_fault(policy_model, plans[-1])

    def by_segments(self) -> str | None:
        device, ends = self.policy_model.device, segment_ends(self.tree)
        return self._difference([TreePlan(self.tree.whole, device, ends=ends) for _ in self._flat])

    def own_cache(self) -> str | None:
        if difference := self.by_segments():
            return difference
        policy_model, tree = self.policy_model, self.tree
        embedding = policy_model.module.get_input_embeddings()
        nodes = torch.zeros(policy_model.vocabulary, dtype=torch.long, device=policy_model.device)
        nodes[tree.tokens] = torch.arange(len(tree), device=policy_model.device)
        step = policy_model.step_on_own_cache

        def nudged(nudges: Tensor, tokens: Tensor, state: Any) -> tuple[Any, Any]:
            with embedding.register_forward_hook(lambda _, ids, output: output + nudges[nodes[ids[0]]]):
                return (token_by_token(step) if policy_model.stepwise else step)(tokens, state)

        zeros = torch.zeros(len(tree), embedding.weight.shape[1], device=policy_model.device)
        with policy_model.autocast(keep_casts=True):
            exact = scan_agrees(policy_model, WHOLE_MODEL, nudged, tree, zeros)
        return None if exact else "gradients do not flow exactly through its cache"

    def _difference(self, plans: Sequence[TreePlan]) -> str | None:
        """There is a plan for each precision."""
        nodes, unused = np.concatenate(self.tree.paths), iter(plans)
        ours = in_each_precision(self.policy_model, lambda: self.policy_model.hidden(next(unused))[nodes])
        if outputs_agree(self.policy_model, ours, self._flat):
            return None
        return "its outputs on a tree differ from those on plain sequences"


@torch.no_grad()
def enable_tree_attention(policy_model: PolicyModel, *, flex: bool = True) -> None:
    """Chooses the first way that proves exact. Raises `SettingsError` if none does."""
    recorded = _choose(policy_model)
    way = bool(policy_model.own_cache_because), bool(policy_model.unshared_because), policy_model.stepwise
    if len(set(policy_model.process_group.gather(way))) > 1:
        raise SettingsError(
            "Only some of the learner's ranks can run this model on a token tree. "
            "Give them the same kind of device and the same versions of torch and transformers."
        )
    if flex and recorded and recorded.kinds and policy_model.device.type in _FLEX_DEVICES:
        _try_flex(policy_model, recorded)


def _try_flex(policy_model: PolicyModel, recorded: RecordingPlan) -> None:
    """It reads no weights, so ranks stay in step wherever one fails. All then take the same path."""
    if len(recorded.kinds) > _MOST_FLEX_KINDS:
        own_fault: str | None = f"the model has {len(recorded.kinds)} kinds of attention layer to compile"
    else:
        own_fault = _caught(lambda: flex_fault(policy_model, recorded))
    fault = next(filter(None, policy_model.process_group.gather(own_fault)), None)
    policy_model.flex = not fault
    if fault:
        policy_model.notes.append(
            f"The learner does without `flex_attention`, because {fault}. Its attention is exact, but slower."
        )


def _choose(policy_model: PolicyModel) -> RecordingPlan | None:
    """Returns a pass over a whole tree, if that is the way."""
    module, name = policy_model.module, type(policy_model.module).__name__
    policy_model.plain_attention = module.config.get_text_config()._attn_implementation
    trial = _ModelTrial(policy_model)
    obstacle = attempt(policy_model, trial.one_pass)
    if trial.mixer_fault:
        policy_model.stepwise = True
        obstacle = attempt(policy_model, trial.one_pass)
    if not obstacle:
        return trial.recorded

    leave_tree_attention(policy_model, obstacle)
    recomputed = keep_activations(module)  # A layer that is computed again would add to the cache again.
    for stepwise in (True,) if policy_model.stepwise else (False, True):
        policy_model.stepwise = stepwise
        obstacle = attempt(policy_model, trial.own_cache)
        if not obstacle:
            return None

    policy_model.unshared_because, policy_model.stepwise = obstacle, False
    if fault := attempt(policy_model, lambda: _run_backward(policy_model)):
        raise SettingsError(f"{name} has no backward pass with dropout off: {fault}. Choose another `model`.")
    # Last, since some models keep tensors of their last pass, which must then be in no graph.
    if attempt(policy_model, trial.by_segments):
        raise SettingsError(
            f"{name} is not causal as it is configured: its output for a token depends on the tokens that follow, so "
            "it cannot be trained exactly. Choose another `model`."
        )
    if recomputed:
        checkpoint_activations(module)
    return None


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
    fault = policy_model.gathered(lambda: _caught(find_fault))
    if fault and policy_model.fsdp_root is not None:
        # A trial that failed inside a layer left it gathered. A pass that succeeds shards it again.
        attention = policy_model.module.config.get_text_config()._attn_implementation
        _set_attention(policy_model, policy_model.plain_attention)
        tokens = torch.zeros(1, 2, dtype=torch.long, device=policy_model.device)
        policy_model.gathered(lambda: policy_model.call(input_ids=tokens, use_cache=False)[0])
        _set_attention(policy_model, attention)
    return fault


def _caught(find_fault: Callable[[], str | None]) -> str | None:
    try:
        return find_fault()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return str(error) if isinstance(error, NotImplementedError) else f"in a trial it raised {_named(error)}"


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}"


def _attending(policy_model: PolicyModel) -> Any:
    return policy_model.vision.language_model if policy_model.vision else policy_model.module


def _set_attention(policy_model: PolicyModel, implementation: str) -> None:
    if _attending(policy_model)._can_set_attn_implementation():
        _attending(policy_model).set_attn_implementation(implementation)


def _trial_tokens(policy_model: PolicyModel) -> Any:
    """Distinct ids. The padding's is among them, since it can be sampled and some models treat it specially."""
    tokens = np.arange(20, 20 + np.max(BRANCHES) + 1) % policy_model.vocabulary
    padding = getattr(policy_model.module.config.get_text_config(), "pad_token_id", None)
    if isinstance(padding, int) and 0 <= padding < policy_model.vocabulary and padding not in tokens:
        tokens[1] = padding
    return tokens


def _run_plainly(policy_model: PolicyModel, tokens: Tensor) -> list[Tensor]:
    """The head's input [tokens, width] for plain sequences, in each precision. Raises if even those are no use."""
    name = type(policy_model.module).__name__
    matrices = [weight for weight in policy_model.module.parameters() if weight.ndim == 2]
    first_rows = [local(weight)[:1].clone() for weight in matrices]
    try:
        hidden = in_each_precision(policy_model, lambda: _measure_head(policy_model, tokens))
    except (SettingsError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        other = "" if policy_model.dtype == torch.float32 else ', or `precision = "fp32"`'
        raise SettingsError(
            f"{name} does not turn token ids into logits as a language model does. Choose another `model`{other}. "
            f"It raised {_named(error)}."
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
    is_narrow = head.weight.element_size() < 4
    with torch.autocast(tokens.device.type, head.weight.dtype if is_narrow else None, enabled=is_narrow):
        products = head(hidden[:1]), linear(hidden[:1], head.weight, head.bias)
    is_linear = hidden.isfinite().all() and close(*products, 5e-2)
    if not (is_linear and close(ours[1:], logits[1:, : policy_model.vocabulary], 1e-4)):
        raise SettingsError(
            f"{type(policy_model.module).__name__} does not give finite logits as a linear function of its last hidden "
            "state, so it cannot be trained exactly. Choose another `model`, or a wider `precision` if it overflows."
        )
    return hidden


def _attend_on_tree(tree: TokenTree, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return TreePlan(tree.whole, query.device).attend(layer, query, key, value)
