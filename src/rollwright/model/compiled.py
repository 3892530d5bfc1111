"""Compiles a model's decoder layers: one graph for each kind of layer, which serves all its layers and every length.

A `Learner` keeps a `Compiler`, made from the settings `compile` and `steps`, and calls its `after_step` for each new
version. A `Sampler` is given `compile`, and compiles only on a GPU.
"""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from rollwright.model.attention import TreePlan
from rollwright.model.files import first_line
from rollwright.model.images import BatchImages
from rollwright.model.mixers import is_mixer
from rollwright.model.model import PolicyModel
from rollwright.model.parallelize import LayerForward, call_layer, layers_of
from rollwright.model.plan import current, running
from rollwright.model.recurrence import tensors_of
from rollwright.types.token_tree import TokenTree

# On a GPU, any run of a real model repays compiling.
_LEAST_WEIGHTS_ON_A_GPU = 10**8
# Weights times tokens. That is about five minutes of a learner's work on two cores, of which compiling saves one.
_LEAST_WORK_ON_A_CPU = 7e12
# Primes, which no axis but that of the tokens is likely to have. Kernels are tuned for the first.
_TRIAL_TOKENS = {"cpu": (131, 37), "cuda": (2053, 37)}
_BRANCH_TOKENS = 30
# Of a layer's activations. Norms and gates are then worked out again in the backward pass, which on a CPU takes no
# longer than saving them. On a GPU whole layers are, by activation checkpointing.
_SAVED_SHARE = {"cpu": 0.75, "cuda": 1.0}
_MAX_KINDS = 4
_BACKEND = "inductor"


def compiles_at_start(policy_model: PolicyModel, choice: bool | None) -> bool:
    """`choice` is the setting `compile`."""
    if choice is None:
        return policy_model.device.type != "cpu" and _weights(policy_model) >= _LEAST_WEIGHTS_ON_A_GPU
    return choice


def _weights(policy_model: PolicyModel) -> int:
    return sum(weight.numel() for weight in policy_model.module.parameters())


class Compiler:
    """Decides when a learner's layers are compiled. It goes by counts and not by timings, so that a run repeats."""

    def __init__(self, policy_model: PolicyModel, choice: bool | None, steps: int | None = None) -> None:
        self._policy_model, self._steps = policy_model, steps
        self._tokens = 0
        self._undecided = choice is None and policy_model.device.type == "cpu"
        if compiles_at_start(policy_model, choice):
            compile_layers(policy_model)

    def after_step(self, version: int, tokens: int) -> None:
        """All ranks call this together, with the same numbers. A run of unknown length is taken to be half over."""
        self._tokens += tokens
        ahead = tokens * (self._steps - version) if self._steps else self._tokens
        if self._undecided and _weights(self._policy_model) * ahead >= _LEAST_WORK_ON_A_CPU:
            self._undecided = False
            compile_layers(self._policy_model)


def compile_layers(policy_model: PolicyModel, *, sampling: bool = False) -> None:
    """Layers that prove themselves run compiled from here on. Otherwise the model's `notes` say why they do not.

    Layers with a mixer stay as they are, since their plan cuts each pass in its own way.
    """
    if policy_model.own_cache_because:
        return
    trial = _LayerTrial(policy_model, sampling=sampling)
    trial.run()
    if trial.fault:
        owner = "sampler" if sampling else "learner"
        policy_model.notes.append(f"The {owner}'s layers are not compiled, which is exact but slower: {trial.fault}.")
        return
    for layer in trial.proved:
        # This never compiles. A call that fits none of the proved graphs runs as plain code.
        LayerForward.of(layer).run = torch._dynamo.run(call_layer)


class _LayerTrial:
    """Runs each layer both ways, on the inputs that it gets in a plain pass.

    So rounding does not add up over layers, no weight gets a gradient, and a rank that fails stays in step.
    """

    def __init__(self, policy_model: PolicyModel, *, sampling: bool) -> None:
        self.fault: str | None = None
        self.proved: dict[torch.nn.Module, None] = {}
        self._policy_model, self._sampling = policy_model, sampling
        self._compiled = torch.compile(call_layer, backend=self._backend, fullgraph=True, dynamic=False)
        self._graphs = 0
        self._max_graphs = _MAX_KINDS * (1 if sampling else 2)
        self._tokens = 0

    def run(self) -> None:
        policy_model = self._policy_model
        layers = [layer for layer in layers_of(policy_model.module).values() if not any(map(is_mixer, layer.modules()))]
        budget = _SAVED_SHARE[policy_model.device.type]
        # The limit counts the graphs of all models in the process. `_backend` keeps this one's.
        with ExitStack() as stack, torch._dynamo.config.patch(recompile_limit=256):
            stack.enter_context(torch._functorch.config.patch(activation_memory_budget=budget))
            stack.enter_context(torch.inference_mode() if self._sampling else torch.no_grad())
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(self._try, with_kwargs=True))
            for self._tokens in _TRIAL_TOKENS[policy_model.device.type]:
                policy_model.gathered(self._plain_pass)
                self._max_graphs = self._graphs

    def _plain_pass(self) -> Tensor:
        """Its branches are short, since a model may have few positions."""
        ids = np.arange(3, 3 + self._tokens)
        branches = [ids[start : start + _BRANCH_TOKENS] for start in range(2, len(ids), _BRANCH_TOKENS)]
        tree = TokenTree([np.concatenate([ids[:2], branch]) for branch in branches])
        section = tree.whole._replace(tokens=tree.tokens % self._policy_model.vocabulary)
        return self._policy_model.hidden(TreePlan(section, self._policy_model.device), BatchImages.of_tree(tree, {}))

    def _backend(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        self._graphs += 1
        if self._graphs > self._max_graphs:
            raise NotImplementedError("they would be compiled again for each layer or each length")
        for node in graph.graph.nodes:
            if node.target is torch.ops.rollwright.attend_with_graph:  # It cannot be repeated in the backward pass.
                for each in (node, *node.users):
                    each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return torch._dynamo.lookup_backend(_BACKEND)(graph, inputs)

    def _try(self, layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Layers that share keys through a dictionary, as Gemma 4's do, would find it different in each call.
        if self.fault or any(isinstance(each, MutableMapping) for each in (*args, *kwargs.values())):
            return
        for tensor in tensors_of((args, kwargs)):
            axes = [axis for axis, size in enumerate(tensor.shape) if size == self._tokens]
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
        try:
            for with_gradient in (False,) if self._sampling else (False, True):
                plain = self._results(call_layer, layer, args, kwargs, with_gradient=with_gradient)
                compiled = self._results(self._compiled, layer, args, kwargs, with_gradient=with_gradient)
                if not _agree(compiled, plain, self._policy_model.dtype):
                    self.fault = "their results differ from those of the plain layers"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A missing compiler, or code that cannot be one graph.
            cause = getattr(error, "inner_exception", error)
            named = "" if isinstance(cause, NotImplementedError) else f"torch.compile raised {type(cause).__name__}: "
            self.fault = named + first_line(cause).rstrip(".")
        self.proved[layer] = None

    def _results(
        self,
        run: Callable[..., Any],
        layer: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        with_gradient: bool,
    ) -> list[Tensor]:
        """The layer's output, or the gradients of its input and its weights."""
        with running(copy.copy(current())):
            if not with_gradient:
                return tree_leaves(run(layer, *args, **kwargs))[:1]
            with torch.enable_grad(), self._as_in_training(layer, tensors_of((args, kwargs))[0]) as hidden:
                output = tree_leaves(run(layer, *args, **kwargs))[0]
                leaves = [leaf for leaf in (hidden, *layer.parameters()) if leaf.requires_grad]
                direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
                with running(None):  # As in a real backward pass.
                    return list(torch.autograd.grad(output, leaves, direction, materialize_grads=True))

    @contextmanager
    def _as_in_training(self, layer: torch.nn.Module, hidden: Tensor) -> Iterator[Tensor]:
        """A layer's input has a gradient, unless it comes straight from a frozen embedding."""
        is_first = next(iter(self.proved), layer) is layer
        hidden.requires_grad_(not is_first or self._policy_model.module.get_input_embeddings().weight.requires_grad)
        try:
            yield hidden
        finally:
            hidden.requires_grad_(False)


def _agree(ours: list[Tensor], references: list[Tensor], dtype: torch.dtype) -> bool:
    """In 16 bits, rounding sends some tokens to other experts. A gradient may be all rounding, as a key's bias is."""
    errors = torch.stack([(one - other).float().norm() for one, other in zip(ours, references, strict=True)])
    sizes = torch.stack([reference.float().norm() for reference in references])
    tolerance = 1e-4 if dtype == torch.float32 else 0.15
    return bool((errors <= tolerance * (sizes + 1e-2 * sizes.max())).all())
