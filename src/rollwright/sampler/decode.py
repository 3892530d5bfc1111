"""One decoding step: runs the model for every sequence, and draws each one's next token."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollwright.model.model import Distribution, PolicyModel
from rollwright.model.recurrence import State
from rollwright.sampler.cache import CacheNode, CachePlan, KeyValueStore, QuerySpan, RadixCache, StateCache
from rollwright.sampler.sequence import DrawnToken, Sequence, certain
from rollwright.types.errors import RunError
from rollwright.types.token_tree import Ids
from rollwright.types.tokens import Top
from rollwright.types.values import derive_uniform
from rollwright.utils.machine import available_memory

# Long prompts go in chunks of this size, so that replies in flight keep moving and masks stay small.
_PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
_MAX_SLOTS = 1 << 21
_BLOCK = 256
_BELOW_ONE = 1 - 2.0**-52


@dataclass
class _Path:
    """A sequence's nodes in the prefix tree, and their cache slots."""

    slots: Ids
    nodes: list[CacheNode] = field(default_factory=list)
    computed: int = 0
    state: State | None = None
    state_at: int = 0
    """After how many tokens the recurrent `state` is."""


@dataclass
class _Pass:
    """What the next forward pass computes."""

    spans: list[QuerySpan] = field(default_factory=list)
    nodes: set[CacheNode] = field(default_factory=set)
    stops: dict[Sequence, int] = field(default_factory=dict)
    """How far it takes each sequence that has a span."""
    ends: set[CacheNode] = field(default_factory=set)
    """The nodes after which it leaves a recurrent state."""
    shared_ends: list[CacheNode] = field(default_factory=list)
    """Those of the `ends` from which other requests may go on."""


class Decoder:
    """Runs all sequences in one forward pass, on a cache in which each distinct prefix is stored and computed once.

    The cache keeps each token's last hidden state too, so a prompt that is wholly cached needs no forward pass at all.

    A recurrent state is as large as the keys and values of many tokens, so it is kept only in a prompt, at a branch
    point and after a reply. A request that leaves the tree anywhere else goes back to the last state before that.
    """

    def __init__(self, policy_model: PolicyModel, capacity: int | None, nbytes: int | None = None) -> None:
        """`capacity` is in tokens, or else follows from `nbytes`. Recurrent states get as much memory as the tokens."""
        self._policy_model = policy_model
        width = policy_model.head.weight.shape[1]
        slot_bytes, self._fixed_state_bytes, self._token_state_bytes = _measure(policy_model, width)
        state_share = slot_bytes + self._token_state_bytes if policy_model.recurrent else 0
        nbytes = nbytes or _free_bytes(policy_model) // 4
        self.capacity = capacity or min(nbytes // (slot_bytes + state_share), _MAX_SLOTS)
        self.state_budget = self.capacity * state_share
        self.tokens_computed = 0
        self.release_memory()

    def release_memory(self) -> None:
        self._store = KeyValueStore(self.capacity)
        self._hidden = torch.empty(
            self.capacity, self._policy_model.head.weight.shape[1], device=self._policy_model.device
        )
        self.clear()

    def clear(self) -> None:
        """Releases every sequence and forgets all that was computed."""
        self._tree = RadixCache(self.capacity)
        self._states = StateCache()
        self._paths: dict[Sequence, _Path] = {}
        self._reserved = self._reserved_state_bytes = 0

    @property
    def state_bytes(self) -> int:
        """Of the cached recurrent states, and of those that running sequences can come to hold."""
        return self._states.nbytes + self._reserved_state_bytes

    @property
    def _running_budget(self) -> int:
        """A third of the states' memory is for running sequences, a third for a pass's new states, the rest a cache."""
        return self.state_budget // 3

    @property
    def most_running(self) -> int | None:
        """How many short sequences have room for their recurrent states."""
        return max(1, self._running_budget // self._fixed_state_bytes) if self._fixed_state_bytes else None

    def admit(self, sequence: Sequence) -> bool:
        """Reserves room for the whole reply, so that a sequence that has started always finishes. False if none."""
        needed = sequence.most_cached - self._tree.already_held(sequence.tokens)
        if self._tree.held + self._reserved + needed > self.capacity:
            return False
        if self._paths and self._reserved_state_bytes + self._most_state_bytes(sequence) > self._running_budget:
            return False
        self._paths[sequence] = _Path(np.empty(sequence.most_cached, dtype=np.int64))
        self._reserved += sequence.most_cached
        self._reserved_state_bytes += self._most_state_bytes(sequence)
        self._evict_states()
        self._hold_new_tokens(sequence)
        return True

    def release(self, sequence: Sequence) -> None:
        path = self._paths.pop(sequence)
        self._reserved -= sequence.most_cached - len(path.nodes)
        self._reserved_state_bytes -= self._most_state_bytes(sequence)
        if path.state:  # The episode's next turn goes on from here.
            self._keep_state(path.nodes[path.state_at - 1], path.state)
        self._tree.release(path.nodes)

    def advance(self, sequences: list[Sequence]) -> tuple[dict[Sequence, int], Tensor]:
        """Runs the model once. Returns the row of each sequence that is ready, and hidden states [rows, width]."""
        budget = _PREFILL_TOKENS[self._policy_model.device.type]
        work, ready = _Pass(), {}
        row_of_slot: dict[int, int] = {}
        for sequence in sequences:
            path = self._hold_new_tokens(sequence)
            while path.computed < len(path.nodes) and path.nodes[path.computed].computed:
                path.computed += 1
            if path.computed < len(path.nodes):
                start = self._resume(path, work) if self._policy_model.recurrent else path.computed
                count = len(path.nodes) - start
                if count > 1:
                    count = min(count, budget)
                    budget -= count
                if count:
                    self._add_span(work, sequence, start, start + count)
            if path.computed == len(path.nodes):
                ready[sequence] = row_of_slot.setdefault(path.nodes[-1].slot, len(row_of_slot))
        if work.spans:
            self._run(work, sequences)
        return ready, self._hidden[list(row_of_slot)]

    def _resume(self, path: _Path, work: _Pass) -> int:
        """The longest part of the path after which there is a recurrent state, or this pass makes one."""
        for length in range(path.computed, path.state_at, -1):
            node = path.nodes[length - 1]
            if node in work.nodes:
                return length
            if node in self._states:
                path.state, path.state_at = self._states.get(node), length
                break
        return path.state_at

    def _add_span(self, work: _Pass, sequence: Sequence, start: int, stop: int) -> None:
        path = self._paths[sequence]
        nodes = path.nodes[start:stop]
        for node in nodes:  # Marked now, so that a later sequence in this same pass builds on them.
            node.computed = True
        path.computed = max(path.computed, stop)
        state = path.state if path.state_at == start else None
        work.spans.append(QuerySpan(sequence.tokens[start:stop], path.slots[:stop], sequence.sequence_images, state))
        if self._policy_model.recurrent:
            shared = [node for node in nodes if len(node.children) > 1]
            if stop <= len(sequence.request.prompt_ids):
                shared.append(nodes[-1])
            work.nodes.update(nodes)
            work.ends.update([*shared, nodes[-1]])
            work.shared_ends += shared
            work.stops[sequence] = stop

    def _run(self, work: _Pass, sequences: list[Sequence]) -> None:
        policy_model = self._policy_model
        plan = CachePlan(self._store, work.spans, policy_model.device, [node.slot for node in work.ends])
        batch_images = plan.batch_images() if policy_model.vision else None
        self._hidden[plan.slots] = policy_model.hidden(plan, batch_images).float()
        unshared = policy_model.unshared_because
        self.tokens_computed += sum(len(span.slots if unshared else span.tokens) for span in work.spans)
        if not policy_model.recurrent:
            return
        for node in work.shared_ends:
            self._keep_state(node, plan.state_after(node.slot))
        for sequence in sequences:
            path = self._paths[sequence]
            length = work.stops.get(sequence, path.computed)
            if length and path.nodes[length - 1] in work.ends:
                path.state, path.state_at = plan.state_after(path.nodes[length - 1].slot), length
            elif path.state and path.state.batch.size > 1:  # It would keep an old pass's whole batch alive.
                path.state = path.state.copy()

    def _keep_state(self, node: CacheNode, state: State) -> None:
        self._states.put(node, state)
        self._evict_states()

    def _evict_states(self) -> None:
        self._states.shrink_to(self.state_budget - 2 * self._reserved_state_bytes)

    def _most_state_bytes(self, sequence: Sequence) -> int:
        return self._fixed_state_bytes + self._token_state_bytes * sequence.most_cached

    def _hold_new_tokens(self, sequence: Sequence) -> _Path:
        path = self._paths[sequence]
        held = len(path.nodes)
        self._tree.extend(path.nodes, sequence.tokens[held:])
        path.slots[held : len(path.nodes)] = [node.slot for node in path.nodes[held:]]
        self._reserved -= len(path.nodes) - held
        return path


@torch.no_grad()
def _measure(policy_model: PolicyModel, width: int) -> tuple[int, int, int]:
    """The bytes of a slot, of a recurrent state, and of what each token adds to such a state.

    They are measured, since configurations name their head counts and sizes in many ways.
    """
    length = 2 if policy_model.own_cache_because else 1
    store = KeyValueStore(length)
    plan = CachePlan(store, [QuerySpan([0] * length, np.arange(length))], policy_model.device, range(length))
    policy_model.hidden(plan)
    slot_bytes = 4 * width + sum(key[0].nbytes + value[0].nbytes for key, value in store.layers.values())
    if not policy_model.recurrent:
        return slot_bytes, 0, 0
    first, last = plan.state_after(0).nbytes, plan.state_after(length - 1).nbytes
    return slot_bytes, first, last - first


def _free_bytes(policy_model: PolicyModel) -> int:
    """What will be left once the learner has made a gradient and two moments for each trainable weight."""
    device = policy_model.device
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
    return max(free // 16, free - 12 * sum(weight.numel() for weight in policy_model.trainable().values()))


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
