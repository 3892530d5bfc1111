"""What a model takes of a device's memory, counted from its config on the meta device before any weight is read.

Weights, gradients and the state of AdamW and Muon are exact. That of a user's optimizer is scaled up from a trial.
Activations and the cache are estimates, for a decoder of the usual build.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rollwright.config.optimizer import OptimizerSettings
from rollwright.config.settings import Settings, model_source
from rollwright.learner.optimizer_factory import OptimizerFactory
from rollwright.learner.optimizer_trial import check_optimizer
from rollwright.model.loading import compute_dtype, empty_module
from rollwright.model.logprobs import CHUNK_LOGITS
from rollwright.model.lora import add_lora, check_for_sglang
from rollwright.sampler.decode import SLOT_TABLE_BYTES

GRADIENTS = "gradients"


@dataclass(frozen=True, kw_only=True)
class MemoryLayout:
    """What one device holds of the learner, and what it holds beside it."""

    ranks: int = 1
    offload: bool = False
    sampler: bool = False
    reference: bool = False


@dataclass(frozen=True, kw_only=True)
class DecoderShape:
    """The widths are in values for each token, in one layer."""

    layers: int
    attention_layers: int
    """Those that keep keys and values."""
    recurrent: bool
    vocabulary: int
    width: int
    query_width: int
    key_value_width: int
    """Of a key and a value together."""
    mlp_width: int
    """In a mixture, of all the experts that a token goes to."""
    active_experts: int
    context: int
    """0 if the config names no limit."""

    @classmethod
    def of(cls, module: Any) -> "DecoderShape":
        config = module.config.get_text_config()
        # Where layers differ, as Gemma 4's heads do, asking the config itself raises.
        configs = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]

        def first(*names: str, default: int = 0) -> int:
            """The largest of any layer, for the first of the names that the config has."""
            for name in names:
                leaves = tree_leaves([getattr(each, name, None) for each in configs])
                if numbers := [leaf for leaf in leaves if isinstance(leaf, int) and leaf > 0]:
                    return max(numbers)
            return default

        vocabulary, width = module.get_output_embeddings().weight.shape
        layers, heads = first("num_hidden_layers", default=1), first("num_attention_heads")
        kinds = getattr(config, "layer_types", None) or ["attention" if heads else "recurrent"] * layers
        attending = sum("attention" in kind and "linear" not in kind for kind in kinds)
        key_size = first("qk_head_dim", "head_dim", default=width // max(heads, 1))
        value_size = first("v_head_dim", default=key_size)
        experts = first("num_experts_per_tok")
        mlp_width = first("intermediate_size", default=4 * width)
        if experts:
            mlp_width = experts * first("moe_intermediate_size", default=mlp_width)
            mlp_width += first("shared_expert_intermediate_size")
        return cls(
            layers=layers,
            attention_layers=attending + sum("hybrid" in kind for kind in kinds),
            recurrent=attending < layers,
            vocabulary=vocabulary,
            width=width,
            query_width=heads * key_size,
            key_value_width=first("num_key_value_heads", default=heads) * (key_size + value_size),
            mlp_width=mlp_width,
            active_experts=experts,
            context=first("max_position_embeddings"),
        )


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Counts of weights, and the bytes that follow from them."""

    base: int
    trained: int
    """Those that are sure to get a gradient."""
    largest: int
    """Those of the largest trained tensor."""
    largest_whole: int
    """Those of the largest that the optimizer must be given whole, and not in rows."""
    optimizer: OptimizerSettings
    moment_bytes: int
    """Of the optimizer's state."""
    can_offload: bool
    lora: bool
    dtype: torch.dtype
    shape: DecoderShape

    def memory(self, layout: MemoryLayout) -> dict[str, int]:
        """The bytes that one device is sure to need, by what they hold."""
        size = self.dtype.itemsize
        frozen = self.lora or not self.trained
        parts = {
            "weights": size * self.base + 4 * self.trained if frozen else 4 * self.base,
            GRADIENTS: 4 * self.trained,
            self.moments_name: 0 if layout.offload else self.moment_bytes,
            # In fp32 the sampler shares the learner's tensors.
            "the sampler's copy": size * self.trained if layout.sampler and size < 4 else 0,
            "the reference model for `kl`": size * self.base if layout.reference and not self.lora else 0,
        }
        shares = {name: total // layout.ranks for name, total in parts.items()}
        if layout.ranks > 1:
            shares["one whole weight and its gradient"] = 8 * self.largest_whole
        return {name: share for name, share in shares.items() if share}

    @property
    def moments_name(self) -> str:
        return "AdamW's moments" if self.optimizer.name == "adamw" else "the optimizer's state"

    def update_bytes(self, layout: MemoryLayout) -> int:
        """What an update needs for a moment, once the activations are gone."""
        passing = self.moment_bytes * self.largest // max(self.trained, 1) if layout.offload else 0
        if self.optimizer.is_own and not layout.offload:  # torch's `foreach` kernels take a copy of all weights.
            return max(4 * self.trained, 12 * self.largest)
        return passing + 12 * self.largest_whole

    @property
    def checkpoint_bytes(self) -> int:
        return 4 * self.trained + self.moment_bytes

    @property
    def model_bytes(self) -> int:
        return self.dtype.itemsize * self.base

    @property
    def cache_token_bytes(self) -> int:
        """A slot of the sampler's cache. A recurrent model reserves as much again for its states."""
        slot = self.dtype.itemsize * self._kept_values
        return SLOT_TABLE_BYTES + (2 * slot if self.shape.recurrent else slot)

    def layer_bytes(self, tokens: int) -> int:
        """The activations that one layer saves for its backward pass."""
        shape = self.shape
        attention = shape.query_width + shape.key_value_width
        # Norms save their input and their output in fp32: the layer's two, and those of queries and keys.
        norms = 2 * (2 * shape.width + shape.query_width + shape.key_value_width // 2)
        # Each product saves its own input, and a gated MLP four tensors of its width.
        products = (5 + 2 * shape.active_experts) * shape.width + 2 * attention + 4 * shape.mlp_width
        return tokens * (4 * norms + self.dtype.itemsize * products)

    def saved_bytes(self, tokens: int, *, checkpointing: bool) -> int:
        """What all layers hold when the forward pass of a micro-batch ends."""
        if checkpointing:  # Each layer's input in fp32, and what the last norm and the head save.
            return (self.shape.layers + 4) * tokens * 4 * self.shape.width
        casts = self.dtype.itemsize * self.trained if self.dtype != torch.float32 else 0  # autocast's, of the weights
        return self.shape.layers * self.layer_bytes(tokens) + 4 * tokens * 4 * self.shape.width + casts

    def activation_bytes(self, tokens: int, path_tokens: int, layout: MemoryLayout, *, checkpointing: bool) -> int:
        """The peak of a micro-batch of `tokens` that goes on from a path of `path_tokens`."""
        shape, size = self.shape, self.dtype.itemsize
        head_weights = 0 if self.lora else shape.vocabulary * shape.width
        # A chunk of logits, in the run's precision and about four times in fp32. Then the head's cast weight, and a
        # chunk's share of its gradient.
        head = (size + 16) * min(tokens * shape.vocabulary, CHUNK_LOGITS["cuda"]) + 2 * size * head_weights
        # A layer is computed again, and its gradients take half as much on top.
        layer = 3 * self.layer_bytes(tokens) // 2
        # A tied head's gradient waits for the embedding's, and the two are then added to the step's.
        waiting = 4 * head_weights
        path = path_tokens * self._kept_values * (size + 4 + size * layout.reference)
        return self.saved_bytes(tokens, checkpointing=checkpointing) + max(head, layer, waiting) + waiting + path

    @property
    def _kept_values(self) -> int:
        """For each token, in the cache or on the learner's path: its keys, its values and its last hidden state."""
        return self.shape.attention_layers * self.shape.key_value_width + self.shape.width


def count_weights(settings: Settings, *, training: bool = True, layout: MemoryLayout | None = None) -> Footprint | None:
    """None if the config does not tell: loading then says what is wrong with it.

    Quantised weights count as what they become, and an adapter as the base that it is merged into. Raises
    `SettingsError` if `lora` or `optimizer` cannot work with this model, or in that `layout`.
    """
    try:
        module = empty_module(model_source(settings))
    except (OSError, ValueError):
        return None
    base, shape = _count(module.parameters()), DecoderShape.of(module)
    if settings.lora and training:
        with torch.device("meta"):
            add_lora(module, settings.lora, settings.seed)
        if any(pool.backend == "sglang" for pool in settings.pools.values()):
            check_for_sglang(module)
    # A vision tower, or any other module beside the language model, may never get a gradient.
    blocks: list[Any] = [module] if settings.train_vision else [module.get_decoder(), module.get_output_embeddings()]
    weights = {weight for block in blocks if block for weight in block.parameters()}
    trained = {name: each for name, each in module.named_parameters() if each in weights and each.requires_grad}
    if not training:
        trained = {}
    factory, layout = OptimizerFactory.of(settings, module), layout or MemoryLayout()
    traits = check_optimizer(factory, trained, ranks=layout.ranks, offload=layout.offload)
    whole = [weight for name, weight in trained.items() if factory.needs_whole(name, weight)]
    return Footprint(
        base=base,
        trained=_count(trained.values()),
        largest=max((weight.numel() for weight in trained.values()), default=0),
        largest_whole=max((weight.numel() for weight in whole), default=0),
        optimizer=settings.optimizer,
        moment_bytes=traits.state_bytes,
        can_offload=traits.separable,
        lora=bool(settings.lora),
        dtype=compute_dtype(settings.precision),
        shape=shape,
    )


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def format_bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"
