"""Losses and their per-token weights, and the `TokenBatch` that they see."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from rollwright.algorithms.components import Cap, Floor, PositiveShare, RunInfo, Scope, declare

if TYPE_CHECKING:
    from torch import Tensor


# What a loss sees.


@dataclass(frozen=True, kw_only=True)
class TokenBatch:
    """Flat tensors with one entry for each trained token. Only `logprobs` and `entropy` have a gradient.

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
    """Numbers each token's episode, from 0."""
    turns: Tensor
    """Numbers each token's turn, from 0 and across episodes."""
    top_probs: Tensor | None = None
    """[tokens, k]: of the sampler's likeliest tokens, the sampled one among them. 0 where fewer were allowed."""
    sampled_top_probs: Tensor | None = None

    @property
    def ratio(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(-20, 20).exp()

    def episode_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its episode."""
        return sums(values, self.episodes)[self.episodes]

    def episode_mean(self, values: Tensor) -> Tensor:
        return means(values, self.episodes)[self.episodes]


def sums(values: Tensor, numbers: Tensor) -> Tensor:
    """One for each number."""
    return values.new_zeros(int(numbers.max()) + 1 if len(numbers) else 0).index_add(0, numbers, values)


def means(values: Tensor, numbers: Tensor) -> Tensor:
    return sums(values, numbers) / numbers.bincount()


# Losses: a value for each token. The learner sums them, and divides once for the whole update.


DualClip = Annotated[float, Field(gt=1)] | None
_TV_DELTA, _KL_DELTA = 0.15, 0.05


@declare(scope="token", proportional=True)
def ppo(
    batch: TokenBatch, *, clip_low: PositiveShare = 0.2, clip_high: PositiveFloat = 0.2, dual_clip: DualClip = 3.0
) -> Tensor:
    return _clipped(batch.ratio, batch.advantages, clip_low, clip_high, dual_clip)


def rounding_decides(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if options["cap"] == 1:
        return "with a `cap` of 1, rounding alone would mask about half of all fresh tokens. Raise it."
    return None


@declare(scope="token", proportional=True, corrects_sampler=True, validate=rounding_decides)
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
    """It clips the weight and not the update, so every token keeps a gradient."""
    return _reinforce(batch, batch.ratio.clamp(floor, cap))


@declare(scope="episode", proportional=True, aggregation="episode_mean")
def gspo(batch: TokenBatch, *, clip_low: PositiveShare = 3e-4, clip_high: PositiveFloat = 4e-4) -> Tensor:
    """Each token's ratio has the value of its episode's geometric mean, and a gradient of its own."""
    now = batch.logprobs.detach()
    log_ratio = batch.episode_mean(now - batch.old_logprobs) + (batch.logprobs - now)
    return _clipped(log_ratio.clamp(max=10).exp(), batch.advantages, clip_low, clip_high, None)


@declare(scope="token", proportional=True, corrects_sampler=True)
def dppo(batch: TokenBatch, *, delta: PositiveFloat = _TV_DELTA, cap: Cap = 10.0) -> Tensor:
    """DPPO with binary total variation: no push on a token whose probability has already moved far that way."""
    p, q = batch.sampled_logprobs.exp(), batch.logprobs.exp()
    return _within_trust(batch, (q - p).abs() > delta, cap)


@declare(scope="token", proportional=True, corrects_sampler=True)
def dppo_kl(batch: TokenBatch, *, delta: PositiveFloat = _KL_DELTA, cap: Cap = 10.0) -> Tensor:
    p, q = batch.sampled_logprobs.exp(), batch.logprobs.exp()
    kl = p * (batch.sampled_logprobs - batch.logprobs) + (1 - p) * ((1 - p + 1e-8) / (1 - q + 1e-8)).log()
    return _within_trust(batch, kl > delta, cap)


def _one_token_is_binary(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if options["k"] == 1:
        return "with a `k` of 1 it sees only the sampled token. Raise `k`, or use dppo or dppo_kl, which cost less."
    return None


@declare(scope="token", proportional=True, corrects_sampler=True, top_k=True, validate=_one_token_is_binary)
def dppo_top_k(
    batch: TokenBatch,
    *,
    k: PositiveInt = 20,
    divergence: Literal["tv", "kl"] = "tv",
    delta: PositiveFloat | None = None,
    cap: Cap = 10.0,
) -> Tensor:
    """The divergence is over the sampler's `k` likeliest tokens, and one bucket for all the rest."""
    p, q = batch.sampled_top_probs, batch.top_probs
    assert p is not None and q is not None
    p_rest, q_rest = (1 - p.sum(1)).clamp(min=1e-12), (1 - q.sum(1)).clamp(min=1e-12)
    if divergence == "tv":
        far = 0.5 * ((p - q).abs().sum(1) + (p_rest - q_rest).abs()) > (delta or _TV_DELTA)
    else:
        far = (p.xlogy(p) - p.xlogy(q)).sum(1) + p_rest * (p_rest / q_rest).log() > (delta or _KL_DELTA)
    return _within_trust(batch, far, cap)


@declare(scope="episode", proportional=True, corrects_sampler=True)
def minpro(batch: TokenBatch, *, floor: Floor = 0.0, cap: Cap = 5.0) -> Tensor:
    """CISPO, with each ratio multiplied by the least of those before it in its episode."""
    ratio = batch.ratio.detach()
    return _reinforce(batch, (_least_before(ratio, batch.episodes) * ratio).clamp(floor, cap))


@declare(scope="batch", proportional=True, corrects_sampler=True, aggregation="episode_mean")
def vcpo(batch: TokenBatch, *, cap: Cap = 8.0, reference_ess: PositiveShare = 1.0) -> tuple[Tensor, float]:
    """Truncated episode weights, and a step that shrinks with the effective sample size of the untruncated ones."""
    log_weights = sums((batch.logprobs.detach() - batch.sampled_logprobs).nan_to_num().double(), batch.episodes)
    # (sum W)^2 / (B sum W^2), without the weights themselves, which overflow or vanish on long episodes.
    ess = 1 / (len(log_weights) * float(log_weights.softmax(0).square().sum()))
    weights = log_weights.exp().clamp(max=cap).to(batch.logprobs.dtype)
    return _reinforce(batch, weights[batch.episodes]), min(1.0, ess / reference_ess) ** 0.5


@declare(scope="token", proportional=True, supervised=True)
def supervised(batch: TokenBatch) -> Tensor:
    return -batch.advantages * batch.logprobs


def _reinforce(batch: TokenBatch, weights: Tensor) -> Tensor:
    push = (weights.detach() * batch.advantages).masked_fill(batch.advantages == 0, 0.0)
    # Selecting, unlike multiplying by 0, keeps a NaN or -inf at a masked token out of the loss and the gradient.
    return -push * batch.logprobs.masked_fill(push == 0, 0.0)


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float, dual: float | None) -> Tensor:
    """The pessimistic one of the plain and the clipped objective, by the sign of the advantage."""
    bounded = ratio.clamp(max=1 + high).where(advantages > 0, ratio.clamp(1 - low, dual))
    return -advantages * bounded.masked_fill(advantages == 0, 0.0)


def _within_trust(batch: TokenBatch, far: Tensor, cap: float) -> Tensor:
    """A push back towards the sampler always passes."""
    outwards = (batch.logprobs - batch.sampled_logprobs) * batch.advantages > 0
    return _reinforce(batch, batch.ratio.clamp(max=cap).masked_fill(far & outwards, 0.0))


def _least_before(ratio: Tensor, episodes: Tensor) -> Tensor:
    """1 for an episode's first token."""
    # Log-ratios lie within +-20. With each episode wholly below the one before, a running minimum starts afresh.
    offsets = 100.0 * episodes.double()
    least = ((ratio.double().log() - offsets).cummin(0).values + offsets).exp().to(ratio.dtype)
    return least.roll(1).masked_fill(episodes.diff(prepend=episodes[:1] - 1) != 0, 1.0)


LOSSES: dict[str, Callable[..., Any]] = {
    loss.__name__: loss
    for loss in (dppo, dppo_kl, dppo_top_k, ppo, decoupled_ppo, cispo, gspo, minpro, vcpo, supervised)
}


# Factors on each token's loss, with no gradient. A token that gets 0 still counts in the denominator.


Level = Literal["token", "episode", "geometric"]

_ENTROPY_TIE = 1e-5


def _scope_of_level(options: Mapping[str, Any]) -> Scope:
    return "token" if options.get("level", "token") == "token" else "episode"


@declare(scope_for=_scope_of_level, corrects_sampler=True)
def truncated_is(batch: TokenBatch, *, level: Level = "token", cap: Cap = 2.0) -> Tensor:
    return _importance(batch, level).clamp(max=cap)


@declare(scope_for=_scope_of_level, corrects_sampler=True, validate=rounding_decides)
def masked_is(batch: TokenBatch, *, level: Level = "token", floor: Floor = 0.0, cap: Cap = 3.0) -> Tensor:
    weights = _importance(batch, level)
    return weights.masked_fill((weights < floor) | (weights > cap), 0.0)


def _importance(batch: TokenBatch, level: Level) -> Tensor:
    """How much likelier a token or its episode is at the start of the step than it was to the sampler."""
    logs = batch.start_logprobs - batch.sampled_logprobs
    if level != "token":
        logs = batch.episode_sum(logs) if level == "episode" else batch.episode_mean(logs)
    return logs.exp()


@declare(scope="batch")
def dart(batch: TokenBatch, *, keep: PositiveShare = 0.8) -> Tensor:
    """Keeps the turns of the highest mean entropy, or all if the share is less than one turn."""
    entropy = means(batch.entropy.detach(), batch.turns)
    count = math.floor(keep * len(entropy) + 1e-9) or len(entropy)
    # One-token replies to one prompt tie. Keeping all that do leaves no choice to rounding or the order of arrival.
    return (entropy >= entropy.topk(count).values[-1] - _ENTROPY_TIE)[batch.turns].to(entropy.dtype)


@declare(scope="episode")
def ulorl(
    batch: TokenBatch, *, probability: PositiveShare = 0.99, entropy: PositiveFloat = 0.2, threshold: float = 1.0
) -> Tensor:
    """Masks the tokens that a successful episode has mastered, once its entropy is low."""
    mastered = (batch.rewards >= threshold) & (batch.start_logprobs.exp() >= probability)
    return (~(mastered & (batch.episode_mean(batch.entropy.detach()) < entropy))).to(batch.logprobs.dtype)


LOSS_WEIGHTS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (truncated_is, masked_is, dart, ulorl)}
