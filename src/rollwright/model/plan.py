"""The plan of a forward pass. The model sees one row of tokens in any order, and the plan says how they are related.

Tokens meet only in attention and in recurrent layers. Both ask the plan that is `running`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from rollwright.model.recurrence import Segments, Step

# The trial at start applies the mask function of a small pass to larger trees.
_LEAST_KEYS = 256


@dataclass(frozen=True, eq=False)
class Reach:
    """A window or a chunk: which of its ancestors a token may see, by transformers' function of their positions."""

    mask_function: Callable[..., Tensor] | None = None

    def __getitem__(self, rows: object) -> "Reach":
        """Gemma 4 cuts its masks down to the rows that need logits, which here are all."""
        return self

    def limit(self, visible: Tensor, query_at: Tensor, key_at: Tensor) -> Tensor:
        """`visible` is [queries, keys]."""
        if self.mask_function is None:
            return visible
        first = query_at.new_zeros(())
        return visible & self.mask_function(first, first, query_at[:, None], key_at[None])


UNLIMITED = Reach()


@dataclass(frozen=True)
class Layer:
    """One call of attention."""

    index: int
    scale: float | None = None
    reach: Reach = UNLIMITED
    softcap: float | None = None
    sinks: Tensor | None = None
    """A logit for each head, which takes part in the softmax and has no value."""
    flex: bool = False
    """Whether a tree's attention goes through `flex_attention`."""


class Plan(Protocol):
    tokens: Tensor
    positions: Tensor

    @property
    def segments(self) -> Segments: ...

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Every tensor, the result too, is [tokens, heads, head size]."""

    def scan(self, index: int, step: Step, inputs: Tensor) -> Any:
        """Runs something recurrent along every branch. The inputs and the outputs are [tokens, ...]."""


@dataclass
class RunningPlan:
    plan: Plan
    flex: bool = False
    calls: int = 0

    def next_index(self) -> int:
        """Layers are told apart by the order of their calls, since some models call one module several times."""
        self.calls += 1
        return self.calls - 1


_running: ContextVar[RunningPlan | None] = ContextVar("running", default=None)
current = _running.get


@contextmanager
def running(value: RunningPlan | None) -> Iterator[None]:
    token = _running.set(value)
    try:
        yield
    finally:
        _running.reset(token)


class PositionsOnly(Cache):
    """A cache that stores nothing. It is for layers that take their positions from its length, as Llama 4's do."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__(layers=[])
        self._offsets = positions - torch.arange(len(positions), device=positions.device)
        self._keys = max(len(positions), int(positions.max()) + 1, _LEAST_KEYS)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """A mask function may look its keys up in a table, which must have every position."""
        return self._keys, 0

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """What to add to each token's index in the row."""
        return self._offsets

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states
