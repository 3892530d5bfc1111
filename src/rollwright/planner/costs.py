"""What work costs on a cluster, in seconds. The figures come from a roofline, or from a measured run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from rollwright.planner.inputs import Hardware, Model

CHUNK_TOKENS = 4096
MICRO_BATCH_TOKENS = 8192

_USABLE_MEMORY = 0.9
_PASS_SECONDS = 2e-3
"""Scheduling, launching kernels and drawing tokens."""
_ALL_REDUCE_SECONDS = 1e-5
_HOST_BYTES_PER_SECOND = 25e9
_WIDTH_PER_LAYER = 128
"""The usual ratio of a model's hidden size to its depth."""


@dataclass(frozen=True, kw_only=True)
class SamplerCosts:
    """Of one replica. A pass prefills up to `chunk_tokens`, and adds a token to each reply whose prefill is done."""

    cache_tokens: int
    pass_seconds: float = 0.0
    weights_seconds: float = 0.0
    """Reading the weights once, which overlaps with the arithmetic on them."""
    prefill_token_seconds: float = 0.0
    decode_token_seconds: float = 0.0
    read_seconds: float = 0.0
    """For each token in the context of a decoded token."""
    pair_seconds: float = 0.0
    """For each token in the context of a prefilled token."""
    max_replies: int = 256
    chunk_tokens: int = CHUNK_TOKENS
    pull_seconds: float = 0.0
    swap_seconds: float = 0.0

    def seconds(self, replies: float, context: float, prefill: float = 0, pairs: float = 0) -> float:
        """Of one pass. `context` is that of all its replies together."""
        arithmetic = replies * self.decode_token_seconds + prefill * self.prefill_token_seconds
        attention = context * self.read_seconds + pairs * self.pair_seconds
        return self.pass_seconds + max(self.weights_seconds, arithmetic) + attention


@dataclass(frozen=True, kw_only=True)
class LearnerCosts:
    token_seconds: float = 0.0
    """Forwards and backwards, on one rank."""
    pair_seconds: float = 0.0
    ranks: int = 1
    micro_batch_tokens: int = MICRO_BATCH_TOKENS
    traffic_seconds: float = 0.0
    """Gathering weights and reducing gradients for one micro-batch on every rank. It overlaps with the arithmetic."""
    update_seconds: float = 0.0
    probe_seconds: float = 0.0
    """What the check of `logprob_gap` adds to a step that computes no token of lag 0."""
    publish_seconds: float = 0.0

    def seconds(self, tokens: float, pairs: float) -> float:
        """Of one rank, for so many tokens and pairs of a query and a key."""
        return tokens * self.token_seconds + pairs * self.pair_seconds


@dataclass(frozen=True)
class ModelledPool:
    replicas: int
    costs: SamplerCosts


@dataclass(frozen=True, kw_only=True)
class Cluster:
    learner: LearnerCosts
    pools: Mapping[str, ModelledPool]
    pins: Mapping[str, str] = field(default_factory=dict)
    """The pool of each task that the router is not to place."""
    devices: Literal["apart", "turns", "process"] = "apart"
    """In "turns" the samplers stop while the learner does its whole step. In "process" it also works when they idle."""
    pulled_weights: bool = True
    """Otherwise the samplers stand still from an update until they have its weights."""
    tree: bool = True
    """Whether a group's episodes share their prefixes. An episode always reuses its own earlier turns."""


class Roofline:
    """Costs of one model on one kind of GPU, from its datasheet.

    An operation takes its FLOPs over the FLOP/s or, if longer, its bytes over the bandwidth. Weights, keys and values
    are 16-bit, and the learner's state is fp32.
    """

    def __init__(self, model: Model, gpu: Hardware, optimizer: str = "adamw") -> None:
        self._gpu = gpu
        self._weights = model.parameters
        self._active = model.active_parameters or model.parameters
        # A dense transformer has about 12 * layers * width ** 2 weights.
        self._layers = model.layers or max(1, round((self._active / 12 / _WIDTH_PER_LAYER**2) ** (1 / 3)))
        self._width = model.width or round((self._active / 12 / self._layers) ** 0.5)
        self._heads = model.heads
        self._kv_heads = model.kv_heads
        self._vocabulary = model.vocabulary
        self._kv_bytes = 2 * 2 * self._layers * model.kv_heads * model.head_size  # Of one token
        self._pair_flops = 4 * self._layers * (model.heads * model.head_size if model.heads else self._width)
        self._flops = gpu.tflops * 1e12 * gpu.flops_efficiency
        self._bandwidth = gpu.bandwidth_gb * 1e9 * gpu.bandwidth_efficiency
        # Muon updates all but the embedding and the head, and keeps one moment where AdamW keeps two.
        self._muon_weights = max(self._weights - 2 * self._vocabulary * self._width, 0) if optimizer == "muon" else 0
        self._learner_state_bytes = 16 * self._weights - 4 * self._muon_weights
        self.memory = gpu.memory_gb * 1e9 * _USABLE_MEMORY

    def sampler(self, gpus: int) -> SamplerCosts:
        """A replica with that tensor-parallel size. Its `cache_tokens` are below 1 if the weights do not fit."""
        flops = gpus * self._flops
        bandwidth = gpus * self._bandwidth
        # Two ring all-reduces in each layer.
        traffic = 2 * self._layers * 2 * self._width * 2 * (gpus - 1) / gpus / self._link(gpus)
        token_seconds = 2 * self._active / flops + traffic
        kv_bytes = self._kv_bytes * max(1, gpus / self._kv_heads)  # GPUs that share a head each keep a copy.
        all_reduces = 2 * self._layers if gpus > 1 else 0
        return SamplerCosts(
            cache_tokens=int((gpus * self.memory - 2 * self._weights) / kv_bytes),
            pass_seconds=_PASS_SECONDS + all_reduces * _ALL_REDUCE_SECONDS,
            weights_seconds=2 * self._weights / bandwidth,
            prefill_token_seconds=token_seconds,
            decode_token_seconds=token_seconds,
            read_seconds=max(kv_bytes / bandwidth, self._pair_flops / flops),
            pair_seconds=self._pair_flops / flops,
            pull_seconds=2 * self._weights / (gpus * self._gpu.network_gb * 1e9),
            swap_seconds=2 * self._weights / (gpus * _HOST_BYTES_PER_SECOND),
        )

    def tensor_parallel_sizes(self, context: int) -> list[int]:
        """Powers of two within a node whose cache holds a whole context, the smallest first."""
        sizes = (1 << power for power in range(min(self._gpu.per_node, self._gpu.count).bit_length()))
        return [gpus for gpus in sizes if not (self._heads or 0) % gpus and self.sampler(gpus).cache_tokens >= context]

    def learner(self, ranks: int) -> LearnerCosts:
        """Fully sharded, with activations computed again: four times the FLOPs of a forward pass."""
        # A round gathers the weights twice and reduces a gradient, all in fp32.
        traffic = 3 * 4 * self._weights * (ranks - 1) / ranks
        # Five Newton-Schulz steps take 20 to 30 FLOPs for each weight and unit of width. A matrix and its gradient
        # go to one rank for that, and the matrix comes back.
        muon_traffic = 3 * 4 * (ranks - 1) / ranks / self._link(ranks)
        muon_seconds = self._muon_weights / ranks * (25 * self._width / self._flops + muon_traffic)
        return LearnerCosts(
            token_seconds=4 * 2 * self._active / self._flops,
            pair_seconds=4 * self._pair_flops / self._flops,
            ranks=ranks,
            traffic_seconds=traffic / self._link(ranks),
            update_seconds=2 * self._learner_state_bytes / ranks / self._bandwidth + muon_seconds,
            publish_seconds=2 * self._weights / (self._gpu.network_gb * 1e9),
        )

    def learner_bytes(self, ranks: int, context: int) -> float:
        """On one rank: its shard; the embedding, the head and two layers with their gradients; and activations."""
        gathered = 2 * self._vocabulary * self._width + 2 * self._weights / self._layers if ranks > 1 else 0
        # Each layer's fp32 input is kept, and one layer is computed again at a time.
        activations = max(context, MICRO_BATCH_TOKENS) * self._width * (4 * self._layers + 68)
        return self._learner_state_bytes / ranks + 8 * gathered + activations

    def learner_fits(self, ranks: int, context: int) -> bool:
        return self.learner_bytes(ranks, context) <= self.memory

    def _link(self, gpus: int) -> float:
        """Bytes a second in a ring of so many GPUs. One over several nodes uses all of each node's network ports."""
        gpu = self._gpu
        return 1e9 * (gpu.link_gb if gpus <= gpu.per_node else min(gpu.link_gb, gpu.per_node * gpu.network_gb))
