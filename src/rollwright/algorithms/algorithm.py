"""A run's algorithm: its components, the objective that they make up, and the built-in ones by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rollwright.algorithms.advantages import ADVANTAGES, grpo
from rollwright.algorithms.components import Aggregation, Component, RunInfo, Scope
from rollwright.algorithms.losses import LOSS_WEIGHTS, LOSSES, TokenBatch, dppo
from rollwright.algorithms.replay import REPLAYS
from rollwright.algorithms.selection import FILTERS, SELECTIONS
from rollwright.algorithms.shaping import SHAPING
from rollwright.types.errors import RunError

if TYPE_CHECKING:
    from torch import Tensor


# The names that each setting takes.


BUILT_INS: dict[str, Mapping[str, Callable[..., Any]]] = {
    "selection": SELECTIONS,
    "group_filter": FILTERS,
    "shaping": SHAPING,
    "advantage": ADVANTAGES,
    "replay": REPLAYS,
    "loss": LOSSES,
    "loss_weights": LOSS_WEIGHTS,
}


# All that the learner minimises, put together from the loss, its weights and the two regularisers.


_SCOPES: tuple[Scope, ...] = ("token", "episode", "batch")


@dataclass(frozen=True, kw_only=True)
class Objective:
    loss: Component = field(default_factory=lambda: Component("dppo", dppo))
    weights: tuple[Component, ...] = ()
    kl: float = 0.0
    entropy_bonus: float = 0.0
    aggregation: Aggregation = "token_mean"
    critic: Mapping[str, Any] | None = None
    """The options of an advantage that needs a value head."""
    run: RunInfo = field(default_factory=RunInfo)

    @property
    def scope(self) -> Scope:
        return max((part.traits.scope or "batch" for part in (self.loss, *self.weights)), key=_SCOPES.index)

    @property
    def proportional(self) -> bool:
        """Whether an advantage of 0 means no gradient."""
        return self.loss.traits.proportional and not (self.kl or self.entropy_bonus or self.critic)

    @property
    def top_k(self) -> int:
        return int(self.loss.options["k"]) if self.loss.traits.top_k else 0

    @property
    def anchors_at_start(self) -> bool:
        return any(part.traits.corrects_sampler for part in self.weights)

    def episode_weight(self, tokens: int) -> float:
        return 1 / tokens if self.aggregation == "episode_mean" else 1.0

    def divisor(self, episodes: int, tokens: int) -> int:
        if self.aggregation == "token_mean":
            return tokens
        return episodes * (max(self.run.max_tokens.values(), default=1) if self.aggregation == "fixed_length" else 1)

    def __call__(self, batch: TokenBatch, reference: Tensor | None) -> tuple[Tensor, float]:
        """Each token's loss, and the factor on the learning rate."""
        losses, step_scale = self._run(self.loss, batch)
        for part in self.weights:
            weights = self._run(part, batch)[0].detach()
            losses = losses.masked_fill(weights == 0, 0.0) * weights
        if reference is not None:
            losses = losses + self.kl * k3(batch.logprobs, reference)
        if self.entropy_bonus:
            losses = losses - self.entropy_bonus * batch.entropy
        return losses, step_scale

    def _run(self, part: Component, batch: TokenBatch) -> tuple[Tensor, float]:
        result = part.build(self.run)(batch)
        may_scale = part is self.loss and self.scope == "batch"
        values, step_scale = result if may_scale and isinstance(result, tuple) and len(result) == 2 else (result, 1.0)
        if (shape := getattr(values, "shape", None)) != batch.logprobs.shape:
            got = type(values).__name__ if shape is None else f"a tensor of shape {tuple(shape)}"
            raise RunError(
                f"{part.name!r} must return a tensor with one value for each of the {len(batch.logprobs)} tokens, but "
                f"it returned {got}. Do not sum or average: `aggregation` does that."
            )
        if not 0 <= (step_scale := float(step_scale)) < math.inf:
            raise RunError(f"{part.name!r} gave {step_scale} as the factor on the learning rate. It must be 0 or more.")
        return values, step_scale


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of the divergence from the reference that is unbiased and never negative."""
    difference = (reference - logprobs).clamp(-20, 20)
    return difference.exp() - difference - 1


# The parts that a run has on each seam.


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    selection: tuple[Component, ...] = ()
    filters: tuple[Component, ...] = ()
    shaping: tuple[Component, ...] = ()
    advantage: Component = field(default_factory=lambda: Component("grpo", grpo))
    replay: Component | None = None
    minibatches: int = 1
    passes: int = 1
    objective: Objective = field(default_factory=Objective)
    run: RunInfo = field(default_factory=RunInfo)
