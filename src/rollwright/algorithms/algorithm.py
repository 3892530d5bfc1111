"""A run's algorithm: its components, the objective that they make up, and the built-in ones by name."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from rollwright.algorithms.advantages import ADVANTAGES, grpo
from rollwright.algorithms.components import Aggregation, Component, RunInfo, Scope
from rollwright.algorithms.losses import LOSS_WEIGHTS, LOSSES, TokenBatch, dppo
from rollwright.algorithms.replay import REPLAYS
from rollwright.algorithms.selection import FILTERS, SELECTIONS
from rollwright.algorithms.shaping import SHAPING
from rollwright.types.errors import RunError
from rollwright.utils.tally import MAX_VALUE, Tally, logging_to

if TYPE_CHECKING:
    from torch import Tensor


BUILT_INS: dict[str, Mapping[str, Callable[..., Any]]] = {
    "selection": SELECTIONS,
    "group_filter": FILTERS,
    "shaping": SHAPING,
    "advantage": ADVANTAGES,
    "replay": REPLAYS,
    "loss": LOSSES,
    "loss_weights": LOSS_WEIGHTS,
}
"""For each setting, the built-in components by name."""

_SCOPES: tuple[Scope, ...] = ("token", "episode", "batch")
"""What a loss may need to see at once, from the least to the most."""


@dataclass(frozen=True, kw_only=True)
class Objective:
    """What the learner minimises for each token: loss * weights + kl * k3 - entropy_bonus * entropy."""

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
        """The most that the loss or any of its weights must see at once."""
        scopes = (component.traits.scope or "batch" for component in (self.loss, *self.weights))
        return max(scopes, key=_SCOPES.index)

    @property
    def proportional(self) -> bool:
        """Whether an advantage of 0 means no gradient."""
        return self.loss.traits.proportional and not (self.kl or self.entropy_bonus or self.critic)

    @property
    def top_k(self) -> int:
        """How many of its likeliest tokens the sampler must record at each position."""
        return int(self.loss.options["k"]) if self.loss.traits.top_k else 0

    @property
    def anchors_at_start(self) -> bool:
        """Whether ratios are against the start of the step, because a loss weight corrects for the sampler."""
        return any(component.traits.corrects_sampler for component in self.weights)

    def episode_weight(self, tokens: int) -> float:
        """The factor on the losses of an episode that has so many trained tokens."""
        return 1 / tokens if self.aggregation == "episode_mean" else 1.0

    def divisor(self, episodes: int, tokens: int) -> int:
        """What the sum of an update's losses is divided by."""
        if self.aggregation == "token_mean":
            return tokens
        if self.aggregation == "fixed_length":
            return episodes * max(self.run.max_tokens.values(), default=1)
        return episodes

    def __call__(
        self, batch: TokenBatch, reference: Tensor | None, logged: Tally | None = None
    ) -> tuple[Tensor, float]:
        """The losses [tokens], and the factor on the learning rate.

        `reference` [tokens] holds log-probabilities. What the components give to `log` is added to `logged`.
        """
        logged = Tally() if logged is None else logged
        losses, step_scale = self._evaluate("loss", self.loss, batch, logged)
        for component in self.weights:
            weights = self._evaluate("loss_weights", component, batch, logged)[0].detach()
            losses = losses.masked_fill(weights == 0, 0.0) * weights
        if reference is not None:
            losses = losses + self.kl * k3(batch.logprobs, reference)
        if self.entropy_bonus:
            losses = losses - self.entropy_bonus * batch.entropy
        return losses, step_scale

    def _evaluate(self, setting: str, component: Component, batch: TokenBatch, logged: Tally) -> tuple[Tensor, float]:
        """Calls a loss or a loss weight, and checks what it returns."""
        with logging_to(partial(_add_logged, logged, setting, component, batch)):
            values = component.build(self.run)(batch)
        step_scale = 1.0
        may_scale = component is self.loss and self.scope == "batch"
        if may_scale and isinstance(values, tuple) and len(values) == 2:
            values, step_scale = values
        shape = getattr(values, "shape", None)
        if shape != batch.logprobs.shape:
            got = type(values).__name__ if shape is None else f"a tensor of shape {tuple(shape)}"
            raise RunError(
                f"{component.name!r} must return a tensor with one value for each of the {len(batch.logprobs)} "
                f"tokens, but it returned {got}. Do not sum or average: `aggregation` does that."
            )
        step_scale = float(step_scale)
        if not 0 <= step_scale < math.inf:
            raise RunError(
                f"{component.name!r} gave {step_scale} as the factor on the learning rate. It must be 0 or more."
            )
        return values, step_scale


def _add_logged(logged: Tally, setting: str, component: Component, batch: TokenBatch, name: str, values: Any) -> None:
    """Adds a sum and a count that no cut into micro-batches can change. Nothing here waits for the device."""
    key, is_tensor = f"{setting}/{name}", hasattr(values, "detach")
    if is_tensor and values.shape == batch.logprobs.shape:
        values = values.detach().to(batch.logprobs.device).double()
        counted = values.abs() <= MAX_VALUE  # False for NaN
        if setting == "loss_weights" or component.traits.proportional:
            counted &= batch.advantages != 0  # Whether the other tokens are computed at all is up to the learner.
    elif (component.traits.scope or "batch") != "batch" or getattr(values, "shape", ()) != ():
        got = f"has the shape {tuple(values.shape)}" if hasattr(values, "shape") else f"is a {type(values).__name__}"
        raise ValueError(
            f"The metric {name!r} {got}, but it must be a tensor with one value for each of the {len(batch.logprobs)} "
            "tokens. Do not average or select, since the result would depend on the cut into micro-batches. To leave "
            'a token out, give it NaN. A component that `needs("batch")` may also log a single number.'
        )
    elif is_tensor:
        values = values.detach().to(batch.logprobs.device).double()
        counted = values.abs() <= MAX_VALUE
    else:
        logged.add_numbers(key, values)
        return
    logged.add(key, values.where(counted, 0.0).sum(), counted.sum())


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of the KL divergence from the reference that is unbiased and never negative."""
    difference = (reference - logprobs).clamp(-20, 20)
    return difference.exp() - difference - 1


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """The components of one run."""

    selection: tuple[Component, ...] = ()
    filters: tuple[Component, ...] = ()
    shaping: tuple[Component, ...] = ()
    advantage: Component = field(default_factory=lambda: Component("grpo", grpo))
    replay: Component | None = None
    minibatches: int = 1
    passes: int = 1
    objective: Objective = field(default_factory=Objective)
    run: RunInfo = field(default_factory=RunInfo)
