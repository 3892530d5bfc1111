"""What one micro-batch needs of the tokens before it, and the gradient that it owes them.

A path's values are computed without gradients. Micro-batches that read them add up their gradient here, and the one
that holds those tokens takes it into its own backward pass.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from rollwright.model.attention import TreePlan
from rollwright.model.plan import Layer, to_device
from rollwright.model.recurrence import State, Step, tensors_of
from rollwright.types.token_tree import TreeSection


@dataclass
class PathStore:
    rows: dict[Hashable, Tensor] = field(default_factory=dict)
    """Each layer's keys and values, and the last hidden states: [tokens of the path, ...]."""
    gradients: dict[Hashable, Tensor] = field(default_factory=dict)
    """Of the first of those rows, in fp32."""
    states: dict[int, State] = field(default_factory=dict)
    """Recurrent states, after so many tokens. Their tensors are leaves, which collect their own gradient."""

    def pop(self, length: int) -> "PathStore":
        """Cuts the path to `length`. Returns the gradients and the states of the rest."""
        rest = PathStore()
        for name, rows in self.rows.items():
            self.rows[name] = rows[:length]
        for name, gradient in self.gradients.items():
            self.gradients[name], rest.gradients[name] = gradient[:length], gradient[length:]
        for later in [each for each in self.states if each > length]:
            state = self.states.pop(later)
            if any(tensor.grad is not None for tensor in tensors_of(state.batch.layers)):
                rest.states[later] = state
        return rest

    def save_state(self, length: int, state: State) -> None:
        earlier = [tensors_of(self.states[each].batch.layers) for each in sorted(self.states) if each < length]
        self.states[length] = state.copy()
        tensors = tensors_of(self.states[length].batch.layers)
        for number, tensor in enumerate(tensors):
            _share_memory(tensor, [each[number] for each in earlier if len(each) == len(tensors)])
            tensor.requires_grad_(tensor.is_floating_point())

    def add_gradient(self, name: Hashable, gradient: Tensor) -> None:
        known = self.gradients.get(name)
        if known is not None and len(known) == len(gradient):
            known += gradient
            return
        total = gradient.to(torch.float32, copy=True)
        if known is not None:
            total[: len(known)] += known
        self.gradients[name] = total


def _share_memory(grown: Tensor, earlier: list[Tensor]) -> None:
    """A model's own cache has all keys so far. Those of earlier states become views, so that memory stays linear."""

    def start_like(tensor: Tensor) -> Tensor:
        return grown[tuple(slice(size) for size in tensor.shape)]

    if not earlier or earlier[-1].ndim != grown.ndim or earlier[-1].numel() >= grown.numel():
        return
    if earlier[-1].equal(start_like(earlier[-1])):
        for tensor in [each for each in earlier if each.data_ptr() == earlier[-1].data_ptr()]:
            tensor.data = start_like(tensor)


class PathPlan(TreePlan):
    """A pass over a section whose ancestors are in a store."""

    def __init__(self, section: TreeSection, device: torch.device, store: PathStore, ends: list[int]) -> None:
        super().__init__(section, device, store.states, ends)
        self._store, self._depth = store, section.depth

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = self.with_path((layer.index, "key"), key), self.with_path((layer.index, "value"), value)
        return super().attend(layer, query, key, value)

    def with_path(self, name: Hashable, own: Tensor) -> Tensor:
        """The rows of the ancestors, and then `own`."""
        return torch.cat([self._store.rows[name][: self._depth], own]) if self._depth else own


class PrefillPlan(PathPlan):
    """Extends the path. A pass that only fills in a missing state leaves the rows as they are."""

    def with_path(self, name: Hashable, own: Tensor) -> Tensor:
        rows = super().with_path(name, own)
        if len(rows) > len(self._store.rows.get(name, ())):
            self._store.rows[name] = rows if self._depth else own.clone(memory_format=torch.contiguous_format)
        return rows


class MicroBatchPlan(PathPlan):
    """Its backward pass adds to the gradient of the path, and takes in that of the tokens that have left the path.

    Both happen inside the layer concerned, so activation checkpointing and FSDP see nothing unusual.
    """

    def __init__(
        self, section: TreeSection, device: torch.device, store: PathStore, popped: PathStore, kept: int
    ) -> None:
        """`popped` came from cutting the path to `kept` tokens. That path led to the section's last subtree."""
        own = slice(section.depth, None)
        # The rows from which later nodes go on, from the shallowest down.
        last_path = np.flatnonzero(section.ends[own] == len(section.nodes))
        self._popped_rows = to_device(last_path, device)
        self._popped_states = {int(last_path[length - kept - 1]): state for length, state in popped.states.items()}
        self._popped_gradients = popped.gradients
        super().__init__(section, device, store, list(self._popped_states))

    def with_path(self, name: Hashable, own: Tensor) -> Tensor:
        if not self._depth and not len(self._popped_gradients.get(name, ())):
            return own
        rows: Tensor = _WithPath.apply(own, self, name)  # type: ignore[no-untyped-call]
        return rows

    def pass_back(self, name: Hashable, gradient: Tensor) -> Tensor:
        """Takes the gradient of `with_path`'s result, and returns that of `own`."""
        if self._depth:
            self._store.add_gradient(name, gradient[: self._depth])
        own, owed = gradient[self._depth :], self._popped_gradients.pop(name, None)
        return own if owed is None else own.index_add(0, self._popped_rows[: len(owed)], owed.to(own.dtype))

    def scan(self, index: int, step: Step, inputs: Tensor) -> Any:
        try:
            return self._with_popped_states(index, super().scan(index, step, inputs))
        finally:
            # The graph holds this plan, so a state that the plan held would keep the graph alive for good.
            self.segments.forget(index)

    def _with_popped_states(self, index: int, outputs: Any) -> Any:
        states, gradients = [], []
        for row, saved in self._popped_states.items():
            pairs = zip(
                tensors_of(self.segments.states[row].layer(index)), tensors_of(saved.batch.layers[index]), strict=True
            )
            for state, leaf in pairs:
                if leaf.grad is not None:
                    states.append(state)
                    gradients.append(leaf.grad)
        if not states:
            return outputs
        (first, *others), structure = tree_flatten(outputs)
        return tree_unflatten([_WithStates.apply(first, gradients, *states), *others], structure)  # type: ignore[no-untyped-call]


class _WithPath(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, plan: MicroBatchPlan, name: Hashable) -> Tensor:
        ctx.plan, ctx.rows_name = plan, name
        return PathPlan.with_path(plan, name, own.view_as(own))

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.plan.pass_back(ctx.rows_name, grad_outputs[0]), None, None


class _WithStates(torch.autograd.Function):
    """Returns `output`. When the backward pass reaches it, the `states` get their `gradients`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradients: list[Tensor], *states: Tensor) -> Tensor:
        ctx.gradients = gradients
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return grad_outputs[0], None, *ctx.gradients
