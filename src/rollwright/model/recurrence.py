"""Recurrent layers on a token tree: linear attention, Mamba and convolutions.

The tree is cut into segments between branch points. Each runs as an ordinary sequence, from a copy of the state that
its parent left, whatever that holds. Segments that can run together form a batch, called a wave.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers import PreTrainedConfig

WHOLE_MODEL = -1
"""The index under which a model runs as one recurrent layer, whose state is the model's own cache."""
Step = Callable[[Tensor, Any], tuple[Any, Any]]
"""Takes inputs [batch, tokens, ...] and the state before them, or None. Returns the outputs and the state after."""
# Replies often branch at each of their first tokens. A mixer reads so short a segment again for each child, which costs
# less than a call of its own.
_SHORTEST_SHARED = 32


def map_tensors(change: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """A copy of a cache of any kind, in which each tensor is `change` of it and of its like in the `others`."""
    if isinstance(first, Tensor):
        return change(first, *others)
    if isinstance(first, dict):
        return {key: map_tensors(change, item, *(other[key] for other in others)) for key, item in first.items()}
    if type(first) in (list, tuple):
        return type(first)(map_tensors(change, *items) for items in zip(first, *others, strict=True))
    if not hasattr(first, "__dict__") or callable(first) or isinstance(first, PreTrainedConfig):
        return first
    changed = copy.copy(first)
    vars(changed).update(map_tensors(change, vars(first), *map(vars, others)))
    return changed


def tensors_of(cache: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, cache)
    return found


def has_rows(tensor: Tensor) -> bool:
    """Counters and empty placeholders are the same for a whole batch."""
    return tensor.ndim > 0 and tensor.numel() > 0


def _select(rows: Tensor, tensor: Tensor) -> Tensor:
    """Always a copy, since layers write to their states in place."""
    return tensor.index_select(0, rows.to(tensor.device)) if has_rows(tensor) else tensor.clone()


def _stack(*tensors: Tensor) -> Tensor:
    return torch.cat(tensors) if has_rows(tensors[0]) else tensors[0]


@dataclass(eq=False)
class StateBatch:
    size: int
    layers: dict[int, Any] = field(default_factory=dict)
    """What each recurrent layer left in its cache, by the layer's index. Tensors are [size, ...]."""


@dataclass(frozen=True, eq=False)
class State:
    """The states of all recurrent layers after one token. It is a row of a batch, so that decoding copies little."""

    batch: StateBatch
    row: int = 0

    def layer(self, index: int) -> Any:
        return map_tensors(partial(_select, torch.tensor([self.row])), self.batch.layers[index])

    def copy(self) -> "State":
        """It keeps nothing else alive: not the batch, and not a larger tensor of which a state is a view."""
        return State(StateBatch(1, {index: self.layer(index) for index in self.batch.layers}))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_of(self.batch.layers)) // self.batch.size


@dataclass(eq=False)
class _Segment:
    rows: list[int]
    position: int
    """Of its first token."""
    before: "_Segment | State | None"
    level: int
    after: State | None = None

    @property
    def start(self) -> State | None:
        return self.before.after if isinstance(self.before, _Segment) else self.before


class _Wave:
    """Segments that run as one batch. Those that leave a state are equally long; others are padded on the right."""

    def __init__(self, segments: list[_Segment], *, leaves_state: bool) -> None:
        sources = {start.batch: None for segment in segments if (start := segment.start)}
        order = {batch: number for number, batch in enumerate(sources)}
        segments = sorted(segments, key=lambda segment: order[segment.start.batch] if segment.start else 0)
        length = max(len(segment.rows) for segment in segments)
        self.rows = [segment.rows + segment.rows[-1:] * (length - len(segment.rows)) for segment in segments]
        starts = [segment.start for segment in segments if segment.start]
        self.sources = [
            (batch, torch.tensor([state.row for state in states]))
            for batch, states in groupby(starts, key=lambda state: state.batch)
        ]
        self.after = StateBatch(len(segments)) if leaves_state else None
        if self.after:
            for row, segment in enumerate(segments):
                segment.after = State(self.after, row)

    def run(self, index: int, step: Step, inputs: Tensor) -> Any:
        parts = [map_tensors(partial(_select, rows), batch.layers[index]) for batch, rows in self.sources]
        state = map_tensors(_stack, *parts) if len(parts) > 1 else next(iter(parts), None)
        outputs, state = step(inputs, state)
        if self.after:
            self.after.layers[index] = state
        return outputs


class Segments:
    """How the recurrent layers go through one pass, whose tokens are a forest."""

    def __init__(
        self, parents: Sequence[int], positions: Sequence[int], starts: Mapping[int, State | None], ends: Iterable[int]
    ) -> None:
        """`starts` has the state before each row whose parent is not in the pass. `ends` are rows that leave one."""
        self._parents, self._positions, self._starts, self._ends = parents, positions, starts, set(ends)
        self._whole_model = False
        """Set by the first call, which also cuts the waves: a pass is of one kind or of the other."""
        self.states: dict[int, State] = {}
        """The state after each of the `ends`, once the pass is over."""

    def calls_of_whole_model(self, *, stepwise: bool) -> int:
        self._whole_model = True
        return sum(len(wave.rows[0]) if stepwise and wave.sources else 1 for wave in self._waves)

    def run(self, index: int, step: Step, inputs: Tensor) -> Any:
        self._whole_model = index == WHOLE_MODEL
        gather, scatter = (indices.to(inputs.device) for indices in self._layout)
        sizes = [len(wave.rows) * len(wave.rows[0]) for wave in self._waves]
        parts = inputs.index_select(0, gather).split(sizes)
        outputs = [
            wave.run(index, step, part.unflatten(0, (len(wave.rows), -1)))
            for wave, part in zip(self._waves, parts, strict=True)
        ]

        def in_row_order(*batches: Tensor | None) -> Tensor | None:
            flat = [batch.flatten(0, 1) for batch in batches if batch is not None]
            return torch.cat(flat).index_select(0, scatter) if flat else None

        return tree_map(in_row_order, *outputs)

    def forget(self, index: int) -> None:
        """Drops the states that one layer has left."""
        for wave in self._waves:
            if wave.after:
                wave.after.layers.pop(index, None)

    @cached_property
    def _layout(self) -> tuple[Tensor, Tensor]:
        """The row of each place in the waves, and the first place of each row."""
        rows = [row for wave in self._waves for segment in wave.rows for row in segment]
        places: dict[int, int] = {}
        for place, row in enumerate(rows):
            places.setdefault(row, place)
        return torch.tensor(rows), torch.tensor([places[row] for row in range(len(places))])

    @cached_property
    def _waves(self) -> list[_Wave]:
        inner, leaves = self._cut()
        by_level: defaultdict[tuple[int, int, int], list[_Segment]] = defaultdict(list)
        for segment in inner.values():
            by_level[segment.level, self._shape(segment), len(segment.rows)].append(segment)
        waves = [_Wave(by_level[key], leaves_state=True) for key in sorted(by_level)]
        for _, alike in groupby(sorted(leaves, key=self._shape), key=self._shape):
            waves += [_Wave(bucket, leaves_state=False) for bucket in _by_length(alike)]
        self.states = {row: state for row in self._ends if (state := inner[row].after)}
        return waves

    def _shape(self, segment: _Segment) -> int:
        """Equal for segments whose states can be stacked. A model's own cache grows with the position."""
        return segment.position if self._whole_model else min(segment.position, 1)

    def _cut(self) -> tuple[dict[int, _Segment], list[_Segment]]:
        """The segments that leave a state, by their last row, and those that end a branch."""
        children: defaultdict[int, list[int]] = defaultdict(list)
        for row, parent in enumerate(self._parents):
            children[parent].append(row)
        shortest = 1 if self._whole_model else _SHORTEST_SHARED
        inner, leaves = {}, []
        stack = [_Segment([row], self._positions[row], state, 0) for row, state in self._starts.items()]
        while stack:
            segment = stack.pop()
            last = segment.rows[-1]
            while len(children[last]) == 1 and last not in self._ends:
                last = children[last][0]
                segment.rows.append(last)
            if last in self._ends or (children[last] and len(segment.rows) >= shortest):
                inner[last] = segment
                stack += [_Segment([row], self._positions[row], segment, segment.level + 1) for row in children[last]]
            elif children[last]:
                stack += [
                    _Segment([*segment.rows, row], segment.position, segment.before, segment.level)
                    for row in children[last]
                ]
            else:
                leaves.append(segment)
        return inner, leaves


def _by_length(segments: Iterable[_Segment]) -> Iterator[list[_Segment]]:
    """Buckets in which padding adds at most a quarter, or a few tokens."""
    bucket: list[_Segment] = []
    for segment in sorted(segments, key=lambda segment: len(segment.rows), reverse=True):
        if bucket and len(bucket[0].rows) > len(segment.rows) + max(len(segment.rows) // 4, 16):
            yield bucket
            bucket = []
        bucket.append(segment)
    yield bucket


def token_by_token(step: Step) -> Step:
    """For layers that go on from a state only one token at a time, as those of the first Mamba do."""

    def stepwise(inputs: Tensor, state: Any) -> tuple[Any, Any]:
        if state is None:
            return step(inputs, state)
        outputs = []
        for token in inputs.split(1, dim=1):
            output, state = step(token, state)
            outputs.append(output)
        return tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts, dim=1), *outputs), state

    return stepwise
