"""A transformers model, split into the body that gives hidden states and the head that gives a distribution.

The sampler and the learner both get their distribution from `PolicyModel.logits`, so they cannot differ on it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from rollwright.model.constraints import ChoiceConstraint, Constraint, GrammarCompiler, TokenSet
from rollwright.model.images import TEXT_ONLY, BatchImages, ImageMismatch, SequenceImages
from rollwright.model.mixers import cache_name, differentiable_decoding
from rollwright.model.parallelize import ONE_PROCESS, ProcessGroup
from rollwright.model.plan import ForwardPlan, PositionsOnly, RunningPlan, running, to_device
from rollwright.model.recurrence import WHOLE_MODEL, token_by_token
from rollwright.model.vision import Vision
from rollwright.types.images import PlacedImage
from rollwright.types.turn import Grammar

T = TypeVar("T")

MODULUS = 2**64
"""Of checksums."""
_BITS = 1 << np.arange(8, dtype=np.uint8)


@dataclass(frozen=True)
class Distribution:
    """How the next token is drawn from the model's logits."""

    temperature: float = 1.0
    allowed: TokenSet | None = None
    """The ids over which it is renormalised. None stands for all but the model's `banned_ids`."""
    kept: bytes = b""
    """In place of `allowed`: the ids that a sampler's filter kept, as int32. They are few, and new for each token."""


@dataclass
class PolicyModel:
    module: Any
    """The causal language model, with any LoRA layers injected. Always in eval mode: dropout would bias the ratio."""
    vocabulary: int
    """The head may be wider than the tokenizer. Ids from here on are never sampled."""
    dtype: torch.dtype
    """The precision of matrix products."""
    vision: Vision | None = None
    banned_ids: tuple[int, ...] = ()
    """Never sampled: an image's placeholders, which would stand for no image."""
    grammars: GrammarCompiler | None = None
    """None for a model that has no tokenizer."""
    process_group: ProcessGroup = ONE_PROCESS
    """The ranks over which the weights are cut by rows."""
    fsdp_root: Any = None
    # The trial at start sets the rest.
    plain_attention: str = "eager"
    """The implementation with which transformers loaded it."""
    logit_scale: float = 1.0
    logit_cap: float | None = None
    """What some families do after their head."""
    recurrent: bool = False
    """Whether a pass leaves a state that later tokens need: in its mixers, or in the model's own cache."""
    stepwise: bool = False
    """Whether it goes on from such a state only one token at a time."""
    own_cache_because: str | None = None
    """Why one pass cannot hold a whole tree, if it cannot. The model is then called for each segment."""
    unshared_because: str | None = None
    """Why its own cache will not do either, if it will not. Every sequence is then computed from its start."""
    flex: bool = False
    """Whether `flex_attention` has proved itself for its trees."""
    notes: list[str] = field(default_factory=list)
    """The fast paths that gave way to plain ones, and why, until the user has been told."""

    @property
    def device(self) -> torch.device:
        device: torch.device = self.head.weight.device
        return device

    @property
    def head(self) -> torch.nn.Linear:
        head: torch.nn.Linear = self.module.get_output_embeddings()
        return head

    def autocast(self, *, keep_casts: bool = False) -> AbstractContextManager[Any]:
        """Kept casts are a 16-bit copy of every layer, even of those that a rank has given back."""
        if torch.is_autocast_enabled(self.device.type):
            return nullcontext()
        is_on = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype, enabled=is_on, cache_enabled=keep_casts)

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

    def hidden(self, plan: ForwardPlan, batch_images: BatchImages | None = None) -> Tensor:
        """What goes into the head [tokens, width]."""
        if self.own_cache_because:
            return self._hidden_by_segments(plan)
        with running(RunningPlan(plan, self.flex)), self.autocast():
            options: dict[str, Any] = {"use_cache": False}
            options[cache_name(self.module) or "past_key_values"] = PositionsOnly(plan.positions, plan.longest)
            if self.vision:
                inputs = self.vision.inputs(plan.tokens, plan.positions, batch_images)
                states: Tensor = self.vision.language_model(**options | inputs)[0][0]
                return states
            if not self.recurrent:  # Older models would make one from the cache's length. Mixers would read it.
                options["attention_mask"] = torch.ones_like(plan.tokens[None])
            return self.call(input_ids=plan.tokens[None], position_ids=plan.positions[None], **options)[0][0]

    def call(self, head_output: Tensor | None = None, /, **inputs: Any) -> tuple[Tensor, Any]:
        """Runs the module with no head. Returns what the head was given [batch, tokens, width], and the output.

        Families put all kinds of things between their last layer and the head, so the body alone would not do.
        """
        given = []

        def no_head(hidden: Tensor) -> Tensor:
            given.append(hidden)
            return hidden.new_empty(len(hidden), 0, len(head.weight)) if head_output is None else head_output

        head = self.head
        vars(head)["forward"] = no_head
        try:
            with self.autocast():
                output = self.module(**inputs)
        finally:
            del vars(head)["forward"]
        return given[0], output

    def step_on_own_cache(self, tokens: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The whole model as a recurrent layer. An unshared model's state is the tokens, which it reads again."""
        if self.unshared_because:
            whole = tokens if state is None else torch.cat([state, tokens], dim=1)
            return self.call(input_ids=whole, use_cache=False)[0][:, -tokens.shape[1] :], whole
        name = cache_name(self.module)
        if name is None:
            raise NotImplementedError("it takes no cache")
        with differentiable_decoding(self.module):
            hidden, output = self.call(input_ids=tokens, use_cache=True, **{name: state})
        if output.get(name) is None:
            raise NotImplementedError("it returns no cache")
        return hidden, output[name]

    def _hidden_by_segments(self, plan: ForwardPlan) -> Tensor:
        step = token_by_token(self.step_on_own_cache) if self.stepwise else self.step_on_own_cache
        # Ranks gather each layer together, so all have to call the model equally often.
        calls = plan.segments.calls_of_whole_model(stepwise=self.stepwise)
        idle_calls = max(self.process_group.gather(calls)) - calls
        with self.autocast(keep_casts=True):  # Else each call would save its own for the backward pass.
            hidden: Tensor = plan.scan(WHOLE_MODEL, step, plan.tokens)
        for _ in range(idle_calls):
            hidden = hidden + self.call(input_ids=plan.tokens[None, :1], use_cache=False)[0][0, :0].sum()
        return hidden

    def constraint(self, choice_ids: list[list[int]] | None, grammar: Grammar | None) -> Constraint | None:
        """For the start of a reply. A grammar's first use compiles it, which can take a second."""
        if grammar:
            assert self.grammars
            return self.grammars.start(grammar, self.banned_ids)
        return ChoiceConstraint(choice_ids) if choice_ids else None

    def log_distribution(self, head_output: Tensor, distributions: Sequence[Distribution]) -> Tensor:
        """Log-probabilities [rows, vocabulary] in fp32."""
        return self.logits(head_output, distributions).log_softmax(-1)

    def logits(self, head_output: Tensor, distributions: Sequence[Distribution]) -> Tensor:
        if head_output.shape[1] > self.vocabulary:
            head_output = head_output[:, : self.vocabulary]
        logits = self._shape_logits(head_output.float())
        temperatures = [distribution.temperature for distribution in distributions]
        if any(temperature != 1 for temperature in temperatures):
            logits = logits / to_device(temperatures, logits.device)[:, None]
        if self.banned_ids or any(distribution.allowed for distribution in distributions):
            logits = logits.masked_fill(self._banned(distributions, logits.shape[1], logits.device), -torch.inf)
        if any(distribution.kept for distribution in distributions):
            logits = logits.masked_fill(_dropped(distributions, logits.shape[1], logits.device), -torch.inf)
        return logits

    def _banned(self, distributions: Sequence[Distribution], width: int, device: torch.device) -> Tensor:
        """[rows or 1, width]. Each distinct set goes to the device once, as bits."""
        places: dict[TokenSet | None, int] = {}
        rows = [places.setdefault(distribution.allowed, len(places)) for distribution in distributions]
        packed = np.zeros((len(places), (width + 7) // 8), dtype=np.uint8)
        for row, allowed in zip(packed, places, strict=True):
            bits = (allowed or TokenSet.of(self.banned_ids)).bits[: len(row)]
            row[: len(bits)] = np.frombuffer(bits, dtype=np.uint8)
            if allowed:
                np.invert(row, out=row)
        banned = (to_device(packed, device)[:, :, None] & to_device(_BITS, device)).bool().flatten(1)[:, :width]
        return banned if len(places) == 1 else banned[to_device(rows, device)]

    def _shape_logits(self, logits: Tensor) -> Tensor:
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        if self.logit_cap:
            logits = torch.tanh(logits / self.logit_cap) * self.logit_cap
        return logits


def _dropped(distributions: Sequence[Distribution], width: int, device: torch.device) -> Tensor:
    """[rows, width]: the ids outside each row's `kept`, and none in a row that has no such set."""
    ids = [np.frombuffer(distribution.kept, dtype=np.int32) for distribution in distributions]
    sizes = np.array([len(row) for row in ids])
    places = np.repeat(np.arange(len(ids)) * width, sizes) + np.concatenate(ids)
    dropped = to_device(sizes > 0, device)[:, None].repeat(1, width)
    dropped.view(-1).index_fill_(0, to_device(places, device), False)
    return dropped


def checksum(weight: Tensor, first_row: int = 0) -> int:
    """A fingerprint that changes if a value changes or moves: the sum of each row's hash, seeded with its index.

    The checksums of a tensor's shards, each given its `first_row`, therefore add up to that of the whole.
    """
    if not weight.numel():
        return 0
    rows = torch.atleast_1d(weight.detach()).cpu().contiguous()
    data = rows.view(-1).view(torch.uint8).view(len(rows), -1).numpy()
    return sum(xxh3_64_intdigest(row, seed=index) for index, row in enumerate(data, first_row)) % MODULUS
