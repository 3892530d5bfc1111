"""One pass over the tree of a micro-batch."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwright.algorithms.algorithm import Objective
from rollwright.algorithms.losses import TokenBatch
from rollwright.learner.batching import Sample
from rollwright.learner.distributed import ProcessGroup
from rollwright.model.attention import TreePlan
from rollwright.model.images import BatchImages
from rollwright.model.logprobs import token_logprobs
from rollwright.model.model import Distribution, PolicyModel
from rollwright.types.errors import RunError
from rollwright.types.request import allowed_next
from rollwright.types.token_tree import TokenTree
from rollwright.types.turn import Turn


@dataclass(frozen=True)
class Scores:
    """One entry for each sampled token, in the order of the samples."""

    logprobs: Tensor
    entropies: Tensor
    tokens_computed: int
    top_logprobs: Tensor | None = None
    """Of the ids that `top_tokens` gives."""
    states: Tensor | None = None
    """The last hidden state from which the token was drawn."""


def score_samples(
    policy_model: PolicyModel, samples: Sequence[Sample], *, top_k: int = 0, states: bool = False
) -> Scores:
    tree = TokenTree([sample.inputs for sample in samples])
    # Replies that share a node also share its row of logits.
    row_of: dict[tuple[int, Distribution], int] = {}
    rows = torch.tensor(
        [
            row_of.setdefault(key, len(row_of))
            for sample, path in zip(samples, tree.paths, strict=True)
            for key in zip(path[-len(sample.turn.token_ids) :].tolist(), _distributions(sample.turn), strict=True)
        ],
        device=policy_model.device,
    )
    tokens = torch.tensor(
        [[token] for sample in samples for token in sample.turn.token_ids], device=policy_model.device
    )
    if top_k:
        tokens = torch.cat([tokens, top_tokens(samples, top_k)[0].to(policy_model.device)], dim=1)
    plan = TreePlan(tree, policy_model.device)
    batch_images = (
        BatchImages.of_tree([sample.sequence_images for sample in samples], tree.paths, len(tree))
        if policy_model.vision
        else None
    )
    hidden = policy_model.hidden(plan.tokens, plan.positions, plan, batch_images)[[node for node, _ in row_of]]
    distributions = [distribution for _, distribution in row_of]
    read = token_logprobs(policy_model, hidden, distributions, rows.repeat_interleave(1 + top_k), tokens.flatten())
    logprobs, entropies = (values.view_as(tokens) for values in read)
    top = logprobs[:, 1:].detach() if top_k else None
    return Scores(logprobs[:, 0], entropies[:, 0], len(tree), top, hidden[rows] if states else None)


def _distributions(turn: Turn) -> Iterator[Distribution]:
    for depth in range(len(turn.token_ids)):
        allowed = allowed_next(turn.choice_ids, turn.token_ids[:depth]) if turn.choice_ids else None
        yield Distribution(turn.temperature, allowed)


def checkpoint_activations(policy_model: PolicyModel) -> bool:
    """False if that changes nothing.

    transformers' own switch works only in training mode, which would turn dropout on too.
    """
    layers = [layer for layer in policy_model.module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    plain = [layer for layer in layers if getattr(layer.forward, "func", None) is not checkpoint]
    for layer in plain:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return bool(plain)


# A value head on the policy's last hidden state, and generalised advantage estimation with it.
#
# Every rank holds all of the head. It stays out of the network, so samplers and the saved model never see it.


_VALUE_CLIP = 0.5


class Critic:
    def __init__(
        self, policy_model: PolicyModel, *, gamma: float, lam: float, value_weight: float, value_lr: float
    ) -> None:
        self._gamma, self._lam, self._weight = gamma, lam, value_weight
        self.head = torch.zeros(policy_model.head.weight.shape[1] + 1, device=policy_model.device, requires_grad=True)
        """The weights, then the bias."""
        self.adam = torch.optim.Adam([self.head], lr=value_lr, betas=(0.9, 0.95))

    def values(self, states: Tensor) -> Tensor:
        # States of length 1 let one learning rate suit every model.
        return normalize(states.float(), dim=-1) @ self.head[:-1] + self.head[-1]

    def estimate(self, samples: Sequence[Sample]) -> None:
        """Turns the rewards in the samples' `advantage` into advantages, whitened over all, and sets their targets."""
        estimates: dict[Sample, list[float]] = {}
        for _, turns in groupby(reversed(samples), key=lambda sample: sample.train_episode):
            following: dict[str | None, tuple[float, float]] = {}
            for sample in turns:
                assert isinstance(sample.advantage, list)
                next_value, advantage = following.get(sample.turn.player, (0.0, 0.0))
                backwards = []
                for reward, value in zip(reversed(sample.advantage), reversed(sample.values), strict=True):
                    advantage = reward + self._gamma * (next_value + self._lam * advantage) - value
                    backwards.append(advantage)
                    next_value = value
                following[sample.turn.player], estimates[sample] = (next_value, advantage), backwards[::-1]
        every = torch.tensor([value for values in estimates.values() for value in values], dtype=torch.float64)
        mean, sd = float(every.mean()), float(every.var() + 1e-8) ** 0.5 if len(every) > 1 else 1.0
        for sample, advantages in estimates.items():
            sample.targets = [advantage + value for advantage, value in zip(advantages, sample.values, strict=True)]
            sample.advantage = [(advantage - mean) / sd for advantage in advantages]

    def losses(self, samples: Sequence[Sample], values: Tensor) -> Tensor:
        old = per_token(samples, lambda sample: sample.values, values)
        targets = per_token(samples, lambda sample: sample.targets, values)
        clipped = values.clamp(old - _VALUE_CLIP, old + _VALUE_CLIP)
        return self._weight * 0.5 * torch.maximum((values - targets).square(), (clipped - targets).square())

    def update(self, process_group: ProcessGroup, divisor: float) -> None:
        own = torch.zeros_like(self.head) if self.head.grad is None else self.head.grad
        gradient = torch.stack(process_group.gather(own.cpu())).sum(0)
        if divisor and gradient.isfinite().all():
            self.head.grad = gradient.to(self.head.device) / divisor
            self.adam.step()
        self.head.grad = None

    def state(self) -> dict[str, Tensor]:
        return {"head": self.head.detach(), **self.adam.state.get(self.head, {})}

    def restore(self, state: dict[str, Tensor]) -> None:
        self.head.data.copy_(state.pop("head"))
        if state:
            self.adam.load_state_dict(self.adam.state_dict() | {"state": {0: state}})


# The sampler's likeliest tokens, for a loss that compares more than the sampled one.


def top_tokens(samples: Sequence[Sample], k: int) -> tuple[Tensor, Tensor]:
    """Ids and the sampler's log-probabilities, both [tokens, k]. The sampled token replaces the last if it is absent.

    Where fewer than `k` were allowed, the rest of the row is the sampled id with -inf.
    """
    rows = []
    for turn in (sample.turn for sample in samples):
        if turn.top_logprobs is None:
            raise RunError("The loss compares the likeliest tokens, but the sampler did not record them.")
        for token, logprob, top in zip(turn.token_ids, turn.logprobs, turn.top_logprobs, strict=True):
            row = list(top[:k]) if token in dict(top[:k]) else [*top[: k - 1], (token, logprob)]
            rows.append(row + [(token, -math.inf)] * (k - len(row)))
    ids = torch.tensor([[token for token, _ in row] for row in rows], dtype=torch.long)
    return ids.view(-1, k), torch.tensor([[logprob for _, logprob in row] for row in rows]).view(-1, k)


# What the models say of some samples' tokens, and the form in which a loss sees it.


class ForwardOutput(NamedTuple):
    """Each has one entry for each token. Those that the objective does not need are None."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor | None = None
    reference: Tensor | None = None
    top_logprobs: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "ForwardOutput":
        return ForwardOutput(*(None if each is None else change(each) for each in self))  # type: ignore[arg-type]

    def split(self, samples: Sequence[Sample]) -> list["ForwardOutput"]:
        sizes = [len(sample.turn.token_ids) for sample in samples]
        columns = [[None] * len(sizes) if each is None else each.split(sizes) for each in self]
        return [ForwardOutput(*row) for row in zip(*columns, strict=False)]

    @staticmethod
    def join(parts: Iterable["ForwardOutput"]) -> "ForwardOutput":
        columns = zip(*parts, strict=True)
        return ForwardOutput(*(None if column[0] is None else torch.cat(column) for column in columns))  # type: ignore[arg-type]


def per_token(samples: Sequence[Sample], value_of: Callable[[Sample], float | list[float]], like: Tensor) -> Tensor:
    values: list[float] = []
    for sample in samples:
        value = value_of(sample)
        values += value if isinstance(value, list) else [value] * len(sample.turn.token_ids)
    return torch.tensor(values, device=like.device, dtype=like.dtype)


def token_batch(samples: Sequence[Sample], reading: ForwardOutput, objective: Objective) -> TokenBatch:
    now = reading.logprobs
    sampled = per_token(samples, lambda sample: sample.turn.logprobs, now)
    # Before the step's first update, the weights are still those at its start.
    start = per_token(samples, lambda sample: sample.start or [], now) if samples[0].start else now.detach()
    sizes = torch.tensor([len(sample.turn.token_ids) for sample in samples], device=now.device)
    numbers: dict[int, int] = {}
    episodes = [numbers.setdefault(sample.train_episode, len(numbers)) for sample in samples]
    top = sampled_top = None
    if reading.top_logprobs is not None:
        recorded = top_tokens(samples, objective.top_k)[1].to(now.device)
        top, sampled_top = reading.top_logprobs.exp().masked_fill(recorded.isneginf(), 0.0), recorded.exp()
    return TokenBatch(
        logprobs=now,
        sampled_logprobs=sampled,
        start_logprobs=start,
        old_logprobs=start if objective.anchors_at_start else sampled,
        advantages=per_token(samples, lambda sample: sample.advantage, now),
        entropy=reading.entropies,
        rewards=per_token(samples, lambda sample: sample.reward, now),
        episodes=torch.tensor(episodes, device=now.device).repeat_interleave(sizes),
        turns=torch.arange(len(samples), device=now.device).repeat_interleave(sizes),
        top_probs=top,
        sampled_top_probs=sampled_top,
    )


# Runs a micro-batch through the policy and, where the objective needs them, the value head and the reference.


@dataclass(kw_only=True)
class Forward:
    score: Callable[..., Scores]
    """As `score_samples`."""
    policy_model: PolicyModel
    reference: PolicyModel | None
    """The initial weights. Under LoRA they are the network itself, with its adapter off."""
    critic: Critic | None
    top_k: int
    tokens_computed: int = 0

    def read(self, batch: Sequence[Sample], *, with_reference: bool = True) -> ForwardOutput:
        reference = None
        if self.reference and with_reference:
            with torch.no_grad(), _without_adapter(self.reference):
                reference = self._counted(self.score(self.reference, batch)).logprobs
        scores = self._counted(self.score(self.policy_model, batch, top_k=self.top_k, states=bool(self.critic)))
        values = self.critic.values(scores.states) if self.critic and scores.states is not None else None
        return ForwardOutput(scores.logprobs, scores.entropies, values, reference, scores.top_logprobs)

    def _counted(self, scores: Scores) -> Scores:
        self.tokens_computed += scores.tokens_computed
        return scores


@contextmanager
def _without_adapter(policy_model: PolicyModel) -> Iterator[None]:
    """peft's own switch would also freeze the adapter's weights, which FSDP does not allow."""
    scalings = [layer.scaling for layer in policy_model.module.modules() if hasattr(layer, "lora_A")]
    saved = [dict(scaling) for scaling in scalings]
    for scaling in scalings:
        scaling.update(dict.fromkeys(scaling, 0.0))
    try:
        yield
    finally:
        for scaling, values in zip(scalings, saved, strict=True):
            scaling.update(values)
