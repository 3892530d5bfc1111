"""Runs all streams in one forward pass, on a cache in which each distinct prefix is stored and computed once.

The cache keeps each token's last hidden state too, so a prompt that is wholly cached needs no forward pass at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollwright._model.network import Network
from rollwright._records.tree import Ids
from rollwright._sampler.cache_attention import CachePlan, KeyValueStore, Span
from rollwright._sampler.decoding import Stream
from rollwright._sampler.prefix_tree import Node, PrefixTree
from rollwright._system.machine import available_memory

# Long prompts go in pieces of this size, so that replies in flight keep moving and masks stay small.
_PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
_MOST_SLOTS = 1 << 21


@dataclass
class _Path:
    slots: Ids
    nodes: list[Node] = field(default_factory=list)
    computed: int = 0


class SharedDecoder:
    def __init__(self, network: Network, capacity: int | None) -> None:
        self._network = network
        width = network.head.weight.shape[1]
        self.capacity = capacity or min(_free_bytes(network) // 4 // self._slot_bytes(width), _MOST_SLOTS)
        self.tokens_computed = 0
        self._store = KeyValueStore(self.capacity)
        self._hidden = torch.empty(self.capacity, width, device=network.device)
        self.clear()

    def clear(self) -> None:
        self._tree = PrefixTree(self.capacity)
        self._paths: dict[Stream, _Path] = {}
        self._reserved = 0

    def admit(self, stream: Stream) -> bool:
        needed = stream.most_cached - self._tree.already_held(stream.tokens)
        if self._tree.held + self._reserved + needed > self.capacity:
            return False
        self._paths[stream] = _Path(np.empty(stream.most_cached, dtype=np.int64))
        self._reserved += stream.most_cached
        self._hold_new_tokens(stream)
        return True

    def release(self, stream: Stream) -> None:
        path = self._paths.pop(stream)
        self._reserved -= stream.most_cached - len(path.nodes)
        self._tree.release(path.nodes)

    def advance(self, streams: Sequence[Stream]) -> tuple[dict[Stream, int], Tensor]:
        device = self._network.device
        budget = _PREFILL_TOKENS[device.type]
        spans, ready = [], {}
        row_of_slot: dict[int, int] = {}
        for stream in streams:
            path = self._hold_new_tokens(stream)
            start = path.computed
            while start < len(path.nodes) and path.nodes[start].computed:
                start += 1
            missing = len(path.nodes) - start
            count = missing if missing <= 1 else min(missing, budget)
            budget -= count if missing > 1 else 0
            path.computed = start + count
            if count:
                # Marked now, so that a later stream in this same pass builds on these nodes.
                for node in path.nodes[start : path.computed]:
                    node.computed = True
                spans.append(Span(stream.tokens[start : path.computed], path.slots[: path.computed], stream.scene))
            if count == missing:
                ready[stream] = row_of_slot.setdefault(path.nodes[-1].slot, len(row_of_slot))
        if spans:
            plan = CachePlan(self._store, spans, device)
            sight = plan.sight() if self._network.vision else None
            self._hidden[plan.slots] = self._network.hidden(plan.tokens, plan.positions, plan, sight).float()
            self.tokens_computed += len(plan.tokens)
        return ready, self._hidden[list(row_of_slot)]

    def _hold_new_tokens(self, stream: Stream) -> _Path:
        path = self._paths[stream]
        held = len(path.nodes)
        self._tree.extend(path.nodes, stream.tokens[held:])
        path.slots[held : len(path.nodes)] = [node.slot for node in path.nodes[held:]]
        self._reserved -= len(path.nodes) - held
        return path

    @torch.no_grad()
    def _slot_bytes(self, width: int) -> int:
        """Measured with one token, since configurations name their head counts and sizes in many ways."""
        store = KeyValueStore(1)
        plan = CachePlan(store, [Span([0], np.zeros(1, dtype=np.int64))], self._network.device)
        self._network.hidden(plan.tokens, plan.positions, plan)
        return 4 * width + sum(key.nbytes + value.nbytes for key, value in store.layers.values())


def _free_bytes(network: Network) -> int:
    """What will be left once the learner has made a gradient and two moments for each trainable weight."""
    device = network.device
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
    return max(free // 16, free - 12 * sum(weight.numel() for weight in network.trainable().values()))
