"""Losses and their per-token weights, and the `TokenBatch` that they see.

Each returns a tensor of shape [tokens]. The learner sums the losses, and divides once for the whole update.
In the formulas, A is the advantage, p a token's probability for the sampler, q its probability now, and sg stops the
gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from rollwright.algorithms.components import Cap, Floor, PositiveShare, RunInfo, Scope, declare
from rollwright.utils.tally import log

if TYPE_CHECKING:
    from torch import Tensor

DualClip = Annotated[float, Field(gt=1)] | None
Level = Literal["token", "episode", "geometric"]

# DPPO's default trust regions, for total variation and for the KL divergence.
_TV_DELTA = 0.15
_KL_DELTA = 0.05
_ENTROPY_TIE = 1e-5
"""Mean entropies that are this close count as equal."""


@dataclass(frozen=True, kw_only=True)
class TokenBatch:
    """Tensors of shape [tokens], over the trained tokens. Only `logprobs` and `entropy` have a gradient.

    Unless the loss needs only tokens, each episode is here whole, with its tokens together and in order.
    """

    logprobs: Tensor
    """Under the weights as they are now."""
    sampled_logprobs: Tensor
    start_logprobs: Tensor
    """Under the weights at the start of the step."""
    old_logprobs: Tensor
    """What a ratio is taken against: `sampled_logprobs`, or `start_logprobs` if a loss weight corrects for those."""
    advantages: Tensor
    entropy: Tensor
    rewards: Tensor
    """Of the token's episode."""
    episodes: Tensor
    """The index of each token's episode, from 0."""
    turns: Tensor
    """The index of each token's turn, from 0 and across episodes."""
    top_probs: Tensor | None = None
    """[tokens, k]: q for the sampler's likeliest tokens, the sampled one among them. 0 where fewer were allowed."""
    sampled_top_probs: Tensor | None = None
    """[tokens, k]: p for the same tokens."""

    @property
    def ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(-20, 20).exp()

    def episode_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its episode."""
        return _segment_sums(values, self.episodes)[self.episodes]

    def episode_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean over its episode."""
        return _segment_means(values, self.episodes)[self.episodes]


def _segment_sums(values: Tensor, segments: Tensor) -> Tensor:
    """[segments], from `values` [tokens] and the index of each token's segment, such as its episode."""
    count = int(segments.max()) + 1 if len(segments) else 0
    return values.new_zeros(count).index_add(0, segments, values)


def _segment_means(values: Tensor, segments: Tensor) -> Tensor:
    return _segment_sums(values, segments) / segments.bincount()


# Losses


@declare(scope="token", proportional=True)
def ppo(
    batch: TokenBatch, *, clip_low: PositiveShare = 0.2, clip_high: PositiveFloat = 0.2, dual_clip: DualClip = 3.0
) -> Tensor:
    """-min(ratio * A, clip(ratio, 1 - clip_low, 1 + clip_high) * A), with the ratio at most `dual_clip` if A < 0."""
    return _clipped(batch.ratio, batch.advantages, clip_low, clip_high, dual_clip)


def _validate_cap(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if options["cap"] == 1:
        return "with a `cap` of 1, rounding alone would mask about half of all fresh tokens. Raise it."
    return None


@declare(scope="token", proportional=True, corrects_sampler=True, validate=_validate_cap)
def decoupled_ppo(
    batch: TokenBatch,
    *,
    clip_low: PositiveShare = 0.2,
    clip_high: PositiveFloat = 0.2,
    dual_clip: DualClip = 3.0,
    cap: Cap = 5.0,
) -> Tensor:
    """PPO around the weights at the start of the step, and a separate weight for how those differ from the sampler."""
    ratio = replace(batch, old_logprobs=batch.start_logprobs).ratio
    return _clipped(ratio, masked_is(batch, cap=cap) * batch.advantages, clip_low, clip_high, dual_clip)


@declare(scope="token", proportional=True)
def cispo(batch: TokenBatch, *, floor: Floor = 0.0, cap: Cap = 5.0) -> Tensor:
    """-sg(clip(ratio, floor, cap)) * A * log q. Only the weight is clipped, so every token keeps a gradient."""
    return _reinforce(batch, _clip(batch.ratio, floor, cap))


@declare(scope="episode", proportional=True, aggregation="episode_mean")
def gspo(batch: TokenBatch, *, clip_low: PositiveShare = 3e-4, clip_high: PositiveFloat = 4e-4) -> Tensor:
    """Each token's ratio has the value of its episode's geometric mean, and a gradient of its own."""
    now = batch.logprobs.detach()
    log_ratio = batch.episode_mean(now - batch.old_logprobs) + (batch.logprobs - now)
    return _clipped(log_ratio.clamp(max=10).exp(), batch.advantages, clip_low, clip_high, None)


@declare(scope="token", proportional=True, corrects_sampler=True)
def dppo(batch: TokenBatch, *, delta: PositiveFloat = _TV_DELTA, cap: Cap = 10.0) -> Tensor:
    """DPPO with binary total variation: no gradient for a token whose probability has moved by `delta` already."""
    p, q = batch.sampled_logprobs.exp(), batch.logprobs.exp()
    return _trust_region(batch, (q - p).abs() > delta, cap)


@declare(scope="token", proportional=True, corrects_sampler=True)
def dppo_kl(batch: TokenBatch, *, delta: PositiveFloat = _KL_DELTA, cap: Cap = 10.0) -> Tensor:
    """DPPO with the binary KL divergence, over the two outcomes "this token" and "any other"."""
    p, q = batch.sampled_logprobs.exp(), batch.logprobs.exp()
    kl = p * (batch.sampled_logprobs - batch.logprobs) + (1 - p) * ((1 - p + 1e-8) / (1 - q + 1e-8)).log()
    return _trust_region(batch, kl > delta, cap)


def _validate_k(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if options["k"] == 1:
        return "with a `k` of 1 it sees only the sampled token. Raise `k`, or use dppo or dppo_kl, which cost less."
    return None


@declare(scope="token", proportional=True, corrects_sampler=True, top_k=True, validate=_validate_k)
def dppo_top_k(
    batch: TokenBatch,
    *,
    k: PositiveInt = 20,
    divergence: Literal["tv", "kl"] = "tv",
    delta: PositiveFloat | None = None,
    cap: Cap = 10.0,
) -> Tensor:
    """DPPO with a divergence over the sampler's `k` likeliest tokens, and one bucket for all the rest."""
    p, q = batch.sampled_top_probs, batch.top_probs  # [tokens, k]
    assert p is not None and q is not None
    p_rest = (1 - p.sum(1)).clamp(min=1e-12)
    q_rest = (1 - q.sum(1)).clamp(min=1e-12)
    if divergence == "tv":
        tv = 0.5 * ((p - q).abs().sum(1) + (p_rest - q_rest).abs())
        return _trust_region(batch, tv > (delta or _TV_DELTA), cap)
    kl = (p.xlogy(p) - p.xlogy(q)).sum(1) + p_rest * (p_rest / q_rest).log()
    return _trust_region(batch, kl > (delta or _KL_DELTA), cap)


@declare(scope="episode", proportional=True, corrects_sampler=True)
def minpro(batch: TokenBatch, *, floor: Floor = 0.0, cap: Cap = 5.0) -> Tensor:
    """CISPO, with each ratio multiplied by the least of those before it in its episode."""
    ratio = batch.ratio.detach()
    return _reinforce(batch, _clip(_prefix_minimum(ratio, batch.episodes) * ratio, floor, cap))


@declare(scope="batch", proportional=True, corrects_sampler=True, aggregation="episode_mean")
def vcpo(batch: TokenBatch, *, cap: Cap = 8.0, reference_ess: PositiveShare = 1.0) -> tuple[Tensor, float]:
    """Truncated episode weights, and a step that shrinks with the effective sample size of the untruncated ones."""
    log_ratios = (batch.logprobs.detach() - batch.sampled_logprobs).nan_to_num().double()
    log_weights = _segment_sums(log_ratios, batch.episodes)  # [episodes]
    # (sum W)^2 / (B sum W^2), without the weights themselves, which overflow or vanish on long episodes.
    ess = 1 / (len(log_weights) * float(log_weights.softmax(0).square().sum()))
    weights = _clip(log_weights.exp()[batch.episodes], 0.0, cap).to(batch.logprobs.dtype)
    lr_factor = min(1.0, ess / reference_ess) ** 0.5
    return _reinforce(batch, weights), lr_factor


@declare(scope="token", proportional=True, supervised=True)
def supervised(batch: TokenBatch) -> Tensor:
    """Cross-entropy, where A is 1."""
    return -batch.advantages * batch.logprobs


def _reinforce(batch: TokenBatch, weights: Tensor) -> Tensor:
    """-sg(weights) * A * log q"""
    coefficients = (weights.detach() * batch.advantages).masked_fill(batch.advantages == 0, 0.0)
    # Selecting, unlike multiplying by 0, keeps a NaN or -inf at a masked token out of the loss and the gradient.
    return -coefficients * batch.logprobs.masked_fill(coefficients == 0, 0.0)


def _clip(weights: Tensor, floor: float, cap: float) -> Tensor:
    clipped = weights.clamp(floor, cap)
    log("clipped", clipped != weights)
    return clipped


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float, dual: float | None) -> Tensor:
    """The pessimistic one of the plain and the clipped objective, by the sign of the advantage."""
    bounded = ratio.clamp(max=1 + high).where(advantages > 0, ratio.clamp(1 - low, dual))
    log("clipped", (bounded != ratio) & (advantages != 0))
    return -advantages * bounded.masked_fill(advantages == 0, 0.0)


def _trust_region(batch: TokenBatch, outside: Tensor, cap: float) -> Tensor:
    """The importance-weighted policy gradient, but 0 where it would move a token further `outside` the region."""
    outwards = (batch.logprobs - batch.sampled_logprobs) * batch.advantages > 0
    masked = outside & outwards
    log("clipped", masked)
    return _reinforce(batch, batch.ratio.clamp(max=cap).masked_fill(masked, 0.0))


def _prefix_minimum(ratio: Tensor, episodes: Tensor) -> Tensor:
    """For each token, the least ratio before it in its episode. 1 for an episode's first token."""
    # Log-ratios lie within +-20. With each episode wholly below the one before, a running minimum starts afresh.
    offsets = 100.0 * episodes.double()
    least = ((ratio.double().log() - offsets).cummin(0).values + offsets).exp().to(ratio.dtype)
    is_first = episodes.diff(prepend=episodes[:1] - 1) != 0
    return least.roll(1).masked_fill(is_first, 1.0)


LOSSES: dict[str, Callable[..., Any]] = {
    loss.__name__: loss
    for loss in (dppo, dppo_kl, dppo_top_k, ppo, decoupled_ppo, cispo, gspo, minpro, vcpo, supervised)
}


# Loss weights: factors on each token's loss, with no gradient. A token that gets 0 still counts in the denominator.


def _scope_of_level(options: Mapping[str, Any]) -> Scope:
    return "token" if options.get("level", "token") == "token" else "episode"


@declare(scope_for=_scope_of_level, corrects_sampler=True)
def truncated_is(batch: TokenBatch, *, level: Level = "token", cap: Cap = 2.0) -> Tensor:
    """min(importance weight, cap)"""
    return _importance(batch, level).clamp(max=cap)


@declare(scope_for=_scope_of_level, corrects_sampler=True, validate=_validate_cap)
def masked_is(batch: TokenBatch, *, level: Level = "token", floor: Floor = 0.0, cap: Cap = 3.0) -> Tensor:
    """The importance weight, or 0 where it is outside `floor` to `cap`."""
    weights = _importance(batch, level)
    return weights.masked_fill((weights < floor) | (weights > cap), 0.0)


def _importance(batch: TokenBatch, level: Level) -> Tensor:
    """How much likelier a token or its episode is at the start of the step than it was to the sampler."""
    log_ratios = batch.start_logprobs - batch.sampled_logprobs
    if level == "episode":
        log_ratios = batch.episode_sum(log_ratios)
    elif level == "geometric":
        log_ratios = batch.episode_mean(log_ratios)
    return log_ratios.exp()


@declare(scope="batch")
def dart(batch: TokenBatch, *, keep: PositiveShare = 0.8) -> Tensor:
    """Keeps the turns of the highest mean entropy, or all if the share is less than one turn."""
    entropy = _segment_means(batch.entropy.detach(), batch.turns)  # [turns]
    count = math.floor(keep * len(entropy) + 1e-9) or len(entropy)
    # One-token replies to one prompt tie. Keeping all that do leaves no choice to rounding or the order of arrival.
    kept = entropy >= entropy.topk(count).values[-1] - _ENTROPY_TIE
    return kept[batch.turns].to(entropy.dtype)


@declare(scope="episode")
def ulorl(
    batch: TokenBatch, *, probability: PositiveShare = 0.99, entropy: PositiveFloat = 0.2, threshold: float = 1.0
) -> Tensor:
    """Masks the tokens that a successful episode has mastered, once its entropy is low."""
    mastered = (batch.rewards >= threshold) & (batch.start_logprobs.exp() >= probability)
    low_entropy = batch.episode_mean(batch.entropy.detach()) < entropy
    return (~(mastered & low_entropy)).to(batch.logprobs.dtype)


LOSS_WEIGHTS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (truncated_is, masked_is, dart, ulorl)}
