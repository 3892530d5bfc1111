"""A transformers model, split into the body that gives hidden states and the head that gives a distribution.

The sampler and the learner both get their distribution from `PolicyModel.logits`, so they cannot differ on it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from rollwright.model.attention import AttentionPlan
from rollwright.model.images import TEXT_ONLY, BatchImages, ImageMismatch, SequenceImages
from rollwright.model.parallelize import ONE_PROCESS, ProcessGroup
from rollwright.model.vision import Vision
from rollwright.types.images import PlacedImage

T = TypeVar("T")

MODULUS = 2**64
"""Of checksums."""


@dataclass(frozen=True)
class Distribution:
    """How the next token is drawn from the model's logits."""

    temperature: float = 1.0
    allowed: tuple[int, ...] | None = None


@dataclass
class PolicyModel:
    module: Any
    """The causal language model, with any LoRA layers injected. Always in eval mode: dropout would bias the ratio."""
    vocabulary: int
    """The head may be wider than the tokenizer. Ids from here on are never sampled."""
    dtype: torch.dtype
    """The precision of matrix products."""
    unshared_because: str | None = None
    """Why the model cannot run on a token tree, if it cannot."""
    vision: Vision | None = None
    process_group: ProcessGroup = ONE_PROCESS
    """The ranks over which the weights are cut by rows."""
    fsdp_root: Any = None

    @property
    def device(self) -> torch.device:
        device: torch.device = self.head.weight.device
        return device

    @property
    def head(self) -> torch.nn.Linear:
        head: torch.nn.Linear = self.module.get_output_embeddings()
        return head

    def autocast(self) -> torch.autocast:
        # The cache would keep a 16-bit copy of every layer, even of those that a rank has given back.
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def gathered(self, work: Callable[[], T]) -> T:
        """Runs `work`, on all ranks, with the embedding and the head whole, and each layer while it is called.

        Tensors that need a gradient must be returned in a tuple, where FSDP looks for them.
        """
        if self.fsdp_root is None:
            return work()
        result: T = self.fsdp_root(work)
        if not torch.is_grad_enabled():  # Else the backward pass does it.
            self.fsdp_root.reshard()
        return result

    def trainable(self) -> dict[str, Tensor]:
        """A tied head appears once, as the embedding."""
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def sequence_images(
        self, ids: Sequence[int], images: Sequence[PlacedImage], files: Mapping[str, bytes]
    ) -> SequenceImages:
        """Raises `ImageMismatch` unless the prompt's placeholders are those of its images."""
        if images and not self.vision:
            raise ImageMismatch("A prompt holds an image, but `model` is not a supported vision model.")
        return self.vision.sequence_images(ids, images, files) if self.vision else TEXT_ONLY

    def hidden(
        self, tokens: Tensor, positions: Tensor, plan: AttentionPlan, batch_images: BatchImages | None = None
    ) -> Tensor:
        """The last hidden states [tokens, width]. On an unshared model the tokens must be one plain sequence."""
        options = {} if self.unshared_because else {"position_ids": positions[None], "attention_plan": plan}
        with self.autocast():
            if self.vision:
                body, inputs = self.vision.language_model, self.vision.inputs(tokens, positions, batch_images)
            else:
                body, inputs = self.module.base_model, {"input_ids": tokens[None]}
            states: Tensor = body(**options | inputs, use_cache=False)[0][0]
        return states

    def log_distribution(self, head_output: Tensor, distributions: Sequence[Distribution]) -> Tensor:
        """Log-probabilities [rows, vocabulary] in fp32."""
        return self.logits(head_output, distributions).log_softmax(-1)

    def logits(self, head_output: Tensor, distributions: Sequence[Distribution]) -> Tensor:
        if head_output.shape[1] > self.vocabulary:
            head_output = head_output[:, : self.vocabulary]
        logits = self._shape_logits(head_output.float())
        temperatures = [distribution.temperature for distribution in distributions]
        if any(temperature != 1 for temperature in temperatures):
            logits = logits / torch.tensor(temperatures, device=logits.device)[:, None]
        if self.vision or any(distribution.allowed for distribution in distributions):
            banned = torch.zeros_like(logits, dtype=torch.bool)
            if self.vision:  # A sampled placeholder would stand for no image.
                banned[:, self.vision.placeholder_ids] = True
            for row, distribution in enumerate(distributions):
                if distribution.allowed:
                    banned[row] = True
                    banned[row, list(distribution.allowed)] = False
            logits = logits.masked_fill(banned, -torch.inf)
        return logits

    @cached_property
    def _logit_shaping(self) -> list[float | None]:
        config = self.module.config.get_text_config()
        return [getattr(config, name, None) for name in ("logit_scale", "logits_scaling", "final_logit_softcapping")]

    def _shape_logits(self, logits: Tensor) -> Tensor:
        """What some families do after their head. Loading checks the result against the model's own logits."""
        scale, divisor, cap = self._logit_shaping
        if scale:
            logits = logits * scale
        if divisor:
            logits = logits / divisor
        if cap:
            logits = torch.tanh(logits / cap) * cap
        return logits


def checksum(weight: Tensor, first_row: int = 0) -> int:
    """A fingerprint that changes if a value changes or moves: the sum of each row's hash, seeded with its index.

    The checksums of a tensor's shards, each given its `first_row`, therefore add up to that of the whole.
    """
    if not weight.numel():
        return 0
    rows = torch.atleast_1d(weight.detach()).cpu().contiguous()
    data = rows.view(-1).view(torch.uint8).view(len(rows), -1).numpy()
    return sum(xxh3_64_intdigest(row, seed=index) for index, row in enumerate(data, first_row)) % MODULUS
