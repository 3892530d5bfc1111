"""The plan of a forward pass. The model sees one row of tokens in any order, and the plan says how they are related.

Tokens meet only in attention and in recurrent layers. Both ask the plan that is `running`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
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
    number: int = 0
    """Among those of its pass. A compiled layer can hand on no more than this."""

    def __getitem__(self, rows: object) -> "Reach":
        """Gemma 4 cuts its masks down to the rows that need logits, which here are all."""
        return self

    def limit(self, visible: Tensor, query_at: Tensor, key_at: Tensor) -> Tensor:
        """`visible` is [queries, keys]."""
        if self.mask_function is None:
            return visible
        first = query_at.new_zeros(())
        return visible & self.mask_function(first, first, query_at[:, None], key_at[None])

    def firsts(self, positions: Tensor, longest: int) -> Tensor:
        """The earliest position that each of `positions` may see. It bisects, so it never waits for the device."""
        low, high = torch.zeros_like(positions), positions
        first = positions.new_zeros(1)  # With no axis, it would be read back where it indexes a table.
        if self.mask_function is None:
            return low
        for _ in range(longest.bit_length()):
            middle = (low + high) // 2
            visible = self.mask_function(first, first, positions, middle)
            low, high = torch.where(visible, low, middle + 1), torch.where(visible, middle, high)
        return high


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


class ForwardPlan(Protocol):
    tokens: Tensor
    positions: Tensor
    longest: int
    """More than any of the positions."""

    @property
    def segments(self) -> Segments: ...

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Every tensor, the result too, is [tokens, heads, head size].

        A plan must copy any of them that it keeps, since a compiled layer uses their memory again.
        """

    def scan(self, index: int, step: Step, inputs: Tensor) -> Any:
        """Runs something recurrent along every branch. The inputs and the outputs are [tokens, ...]."""


@dataclass
class RunningPlan:
    plan: ForwardPlan
    flex: bool = False
    calls: int = 0
    reaches: list[Reach] = field(default_factory=lambda: [UNLIMITED])

    def add_reach(self, mask_function: Callable[..., Tensor]) -> Reach:
        self.reaches.append(Reach(mask_function, len(self.reaches)))
        return self.reaches[-1]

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


def to_device(array: Any, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class PositionsOnly(Cache):
    """A cache that stores nothing. It is for layers that take their positions from its length, as Llama 4's do."""

    def __init__(self, positions: Tensor, longest: int) -> None:
        super().__init__(layers=[])
        self._offsets = positions - torch.arange(len(positions), device=positions.device)
        self._keys = max(len(positions), longest, _LEAST_KEYS)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """A mask function may look its keys up in a table, which must have every position."""
        return self._keys, 0

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """What to add to each token's index in the row."""
        return self._offsets

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states
