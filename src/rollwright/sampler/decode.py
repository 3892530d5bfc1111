"""One decoding step: runs the model for every sequence, and draws each one's next token."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rollwright.model.model import Distribution, PolicyModel
from rollwright.sampler.cache import CacheNode, CachePlan, KeyValueStore, QuerySpan, RadixCache
from rollwright.sampler.sequence import DrawnToken, Sequence, certain
from rollwright.types.errors import RunError
from rollwright.types.token_tree import Ids
from rollwright.types.tokens import Top
from rollwright.types.values import derive_uniform
from rollwright.utils.machine import available_memory

# Long prompts go in chunks of this size, so that replies in flight keep moving and masks stay small.
_PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
_MAX_SLOTS = 1 << 21
_UNSHARED_CAPACITY = 32_768
# transformers' name for the cache depends on its version and on the model.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_BLOCK = 256
_BELOW_ONE = 1 - 2.0**-52


class Decoder(Protocol):
    capacity: int
    """The most tokens that the cache holds."""
    tokens_computed: int

    def admit(self, sequence: Sequence) -> bool:
        """Reserves room for the whole reply, so that a sequence that has started always finishes. False if none."""

    def release(self, sequence: Sequence) -> None: ...

    def clear(self) -> None:
        """Releases every sequence and forgets all that was computed."""

    def advance(self, sequences: list[Sequence]) -> tuple[dict[Sequence, int], Tensor]:
        """Runs the model once. Returns the row of each sequence that is ready, and hidden states [rows, width]."""


@dataclass
class _Path:
    """A sequence's nodes in the prefix tree, and their cache slots."""

    slots: Ids
    nodes: list[CacheNode] = field(default_factory=list)
    computed: int = 0


class SharedDecoder:
    """Runs all sequences in one forward pass, on a cache in which each distinct prefix is stored and computed once.

    The cache keeps each token's last hidden state too, so a prompt that is wholly cached needs no forward pass at all.
    """

    def __init__(self, policy_model: PolicyModel, capacity: int | None) -> None:
        self._policy_model = policy_model
        width = policy_model.head.weight.shape[1]
        self.capacity = capacity or min(_free_bytes(policy_model) // 4 // self._slot_bytes(width), _MAX_SLOTS)
        self.tokens_computed = 0
        self._store = KeyValueStore(self.capacity)
        self._hidden = torch.empty(self.capacity, width, device=policy_model.device)
        self.clear()

    def clear(self) -> None:
        self._tree = RadixCache(self.capacity)
        self._paths: dict[Sequence, _Path] = {}
        self._reserved = 0

    def admit(self, sequence: Sequence) -> bool:
        needed = sequence.most_cached - self._tree.already_held(sequence.tokens)
        if self._tree.held + self._reserved + needed > self.capacity:
            return False
        self._paths[sequence] = _Path(np.empty(sequence.most_cached, dtype=np.int64))
        self._reserved += sequence.most_cached
        self._hold_new_tokens(sequence)
        return True

    def release(self, sequence: Sequence) -> None:
        path = self._paths.pop(sequence)
        self._reserved -= sequence.most_cached - len(path.nodes)
        self._tree.release(path.nodes)

    def advance(self, sequences: list[Sequence]) -> tuple[dict[Sequence, int], Tensor]:
        device = self._policy_model.device
        budget = _PREFILL_TOKENS[device.type]
        spans, ready = [], {}
        row_of_slot: dict[int, int] = {}
        for sequence in sequences:
            path = self._hold_new_tokens(sequence)
            start = path.computed
            while start < len(path.nodes) and path.nodes[start].computed:
                start += 1
            missing = len(path.nodes) - start
            count = missing if missing <= 1 else min(missing, budget)
            budget -= count if missing > 1 else 0
            path.computed = start + count
            if count:
                # Marked now, so that a later sequence in this same pass builds on these nodes.
                for node in path.nodes[start : path.computed]:
                    node.computed = True
                new_tokens = sequence.tokens[start : path.computed]
                spans.append(QuerySpan(new_tokens, path.slots[: path.computed], sequence.sequence_images))
            if count == missing:
                ready[sequence] = row_of_slot.setdefault(path.nodes[-1].slot, len(row_of_slot))
        if spans:
            plan = CachePlan(self._store, spans, device)
            batch_images = plan.batch_images() if self._policy_model.vision else None
            self._hidden[plan.slots] = self._policy_model.hidden(
                plan.tokens, plan.positions, plan, batch_images
            ).float()
            self.tokens_computed += len(plan.tokens)
        return ready, self._hidden[list(row_of_slot)]

    def _hold_new_tokens(self, sequence: Sequence) -> _Path:
        path = self._paths[sequence]
        held = len(path.nodes)
        self._tree.extend(path.nodes, sequence.tokens[held:])
        path.slots[held : len(path.nodes)] = [node.slot for node in path.nodes[held:]]
        self._reserved -= len(path.nodes) - held
        return path

    @torch.no_grad()
    def _slot_bytes(self, width: int) -> int:
        """Measured with one token, since configurations name their head counts and sizes in many ways."""
        store = KeyValueStore(1)
        plan = CachePlan(store, [QuerySpan([0], np.zeros(1, dtype=np.int64))], self._policy_model.device)
        self._policy_model.hidden(plan.tokens, plan.positions, plan)
        return 4 * width + sum(key.nbytes + value.nbytes for key, value in store.layers.values())


def _free_bytes(policy_model: PolicyModel) -> int:
    """What will be left once the learner has made a gradient and two moments for each trainable weight."""
    device = policy_model.device
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
    return max(free // 16, free - 12 * sum(weight.numel() for weight in policy_model.trainable().values()))


class UnsharedDecoder:
    """Runs each sequence by itself on the model's own cache, for models that a token tree cannot serve."""

    def __init__(self, policy_model: PolicyModel, capacity: int | None) -> None:
        self._policy_model = policy_model
        self.capacity = capacity or _UNSHARED_CAPACITY
        self.tokens_computed = 0
        parameters = inspect.signature(policy_model.module.base_model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), None)
        self._states: dict[Sequence, tuple[Any, int]] = {}
        """Each sequence's cache, and how many tokens are in it."""

    def admit(self, sequence: Sequence) -> bool:
        if sum(other.most_cached for other in self._states) + sequence.most_cached > self.capacity:
            return False
        self._states[sequence] = (None, 0)
        return True

    def release(self, sequence: Sequence) -> None:
        del self._states[sequence]

    def clear(self) -> None:
        self._states.clear()

    def advance(self, sequences: list[Sequence]) -> tuple[dict[Sequence, int], Tensor]:
        rows = {sequence: row for row, sequence in enumerate(sequences)}
        return rows, torch.stack([self._last_hidden(sequence) for sequence in sequences])

    def _last_hidden(self, sequence: Sequence) -> Tensor:
        cache, cached = self._states[sequence]
        while True:
            # Recurrent layers resume from their state only one token at a time.
            tokens = sequence.tokens if cache is None else sequence.tokens[cached : cached + 1]
            options = {} if self._cache_name is None else {self._cache_name: cache, "use_cache": True}
            with self._policy_model.autocast():
                inputs = torch.tensor([tokens], device=self._policy_model.device)
                output = self._policy_model.module.base_model(input_ids=inputs, **options)
            self.tokens_computed += len(tokens)
            cached = len(tokens) if cache is None else cached + 1
            cache = output.get(self._cache_name)
            if cached == len(sequence.tokens):
                self._states[sequence] = (cache, cached)
                hidden: Tensor = output[0][0, -1].float()
                return hidden


def draw(policy_model: PolicyModel, hidden: Tensor, sequences: Mapping[Sequence, int]) -> list[DrawnToken]:
    """The next token of each sequence, from its row of `hidden` [rows, width].

    The random number depends only on the request's seed and the token's position, so a reply does not depend on its
    neighbours in the batch. At temperature 0 the distribution is a point, and the log-probability is 0.
    """
    # Sequences that have said the same so far share one distribution.
    distinct: dict[tuple[int, Distribution], int] = {}
    rows = [
        distinct.setdefault((row, Distribution(sequence.request.temperature or 1, sequence.allowed())), len(distinct))
        for sequence, row in sequences.items()
    ]
    with policy_model.autocast():
        head_output = policy_model.head(hidden[[row for row, _ in distinct]])
    logs = policy_model.log_distribution(head_output, [distribution for _, distribution in distinct])
    points = [derive_uniform(sequence.request.seed, len(sequence.reply)) for sequence in sequences]
    token_ids = _quantiles(logs, rows, points)
    logprobs = logs[rows, token_ids]
    likeliest = _likeliest(logs, max(sequence.request.top_k for sequence in sequences))
    greedy = logs.argmax(-1).tolist() if any(sequence.request.temperature == 0 for sequence in sequences) else []
    drawn = []
    for sequence, row, token_id, logprob in zip(sequences, rows, token_ids.tolist(), logprobs.tolist(), strict=True):
        request = sequence.request
        if request.temperature == 0:
            drawn.append(certain(greedy[row], request))
            continue
        token: DrawnToken = {"token_ids": token_id, "logprobs": logprob}
        if request.top_k:
            token["top_logprobs"] = likeliest[row][: request.top_k]
        drawn.append(token)
    return drawn


def _quantiles(logs: Tensor, rows: list[int], points: list[float]) -> Tensor:
    """For each point in [0, 1), the token of its row at which the probabilities add up to more.

    It finds a block of tokens first and then the token, since a running sum over a whole vocabulary is slow.
    """
    shares = logs.exp()
    if short := -shares.shape[1] % _BLOCK:
        shares = torch.nn.functional.pad(shares, (0, short))
    shares = shares.unflatten(1, (-1, _BLOCK))
    masses = shares.sum(-1)[rows]
    if not masses.isfinite().all():
        raise RunError("The model's logits are not finite. Lower `lr`, or choose a wider `precision`.")
    blocks, within = _locate(masses, torch.tensor(points, dtype=torch.float64, device=logs.device))
    return blocks * _BLOCK + _locate(shares[rows, blocks], within)[0]


def _locate(masses: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """The mass that each point falls in, which is never one of 0, and how far into it."""
    ends = masses.cumsum(-1, dtype=torch.float64)  # In fp32 the running sum would swallow the small ones.
    targets = points[:, None].clamp(0, _BELOW_ONE) * ends[:, -1:]
    found = torch.searchsorted(ends, targets, right=True)
    return found[:, 0], (1 - (ends.gather(1, found) - targets) / masses.gather(1, found))[:, 0]


def _likeliest(logs: Tensor, k: int) -> list[Top]:
    if not k:
        return [[]] * len(logs)
    values, ids = logs.topk(min(k, logs.shape[1]))
    return [
        [(id_, value) for id_, value in zip(*row, strict=True) if value > -math.inf]
        for row in zip(ids.tolist(), values.tolist(), strict=True)
    ]
