"""Decides when a step must not be learned and when the run must stop: on a wide gap, or on non-finite gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from rollwright.model.architectures import has_towers
from rollwright.model.model import PolicyModel
from rollwright.types.errors import RunError

# Limits on the mean gap at temperature 1. Rounding alone stays well under the first.
_WARN_AT = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_STOP_AT = {torch.float32: 1e-2, torch.float16: 1e-1, torch.bfloat16: 3e-1}
# The mean of a few tokens is noisy, so the limit to stop at is as if there were this many more, all without a gap.
_SPARE_TOKENS = 8
_MAX_FAILED_STEPS = 3
_GRADIENT_ADVICE = "Check `loss` and `loss_weights` if they are your own, lower `lr`, or choose a wider `precision`."


class Gap(NamedTuple):
    """Sums of the absolute differences between the sampler's and the learner's log-probabilities."""

    total: float
    scaled: float
    """With each difference times its temperature, if that is below 1: a low temperature magnifies rounding."""
    tokens: int

    @property
    def mean(self) -> float:
        return self.total / self.tokens


class Guard:
    """All ranks give it the same numbers, and so get the same verdicts."""

    def __init__(self, policy_model: PolicyModel) -> None:
        self.inherited: float = math.inf
        """The newest version that an earlier learner of this run had, or -1. Infinite if no sampler is ours.

        Tokens of such a version came from that learner's weights, and perhaps from another precision or device. They
        say nothing about this learner's samplers.
        """
        self.failed_steps = 0
        """The steps that were skipped since the last one that had an update."""
        self._warn_at, self._stop_at = _WARN_AT[policy_model.dtype], _STOP_AT[policy_model.dtype]
        if any("experts" in name for name, _ in policy_model.module.named_parameters()):
            # In any precision, rounding can send a token to another expert, which changes far more than a last bit.
            self._stop_at = max(_STOP_AT.values())
        self._warned = False

    def gap_fault(self, version: int, tokens: Gap, probe: Gap | None) -> str | None:
        """Why the step after `version` must not be learned. `tokens` is the gap on its tokens of that version."""
        gap = tokens if tokens.tokens and version > self.inherited else probe
        if version < self.inherited or not gap or not gap.scaled > self._stop_at * (gap.tokens + _SPARE_TOKENS):
            return None
        return (
            f"The sampler's and the learner's log-probabilities differ by {gap.mean:.2g} on average, for the same "
            f"version of the weights, and rounding explains at most {self._stop_at:g}. The sampler has other weights, "
            f"or computes this model otherwise. Step {version + 1} was not trained on, and the run stops. Take any "
            "quantisation out of `engine_args`, choose a wider `precision` or another sampler `backend`, and the same "
            "command resumes the run."
        )

    def gap_notes(self, version: int, gap: Gap | None) -> list[str]:
        """Warns once of a gap that is wide, but not enough to stop for."""
        if self._warned or version < self.inherited or not gap or gap.scaled <= self._warn_at * gap.tokens:
            return []
        self._warned = True
        return [
            f"The sampler's and the learner's log-probabilities differ by {gap.mean:.2g} on average, which is more "
            "than rounding usually gives. This biases the gradient. Set `precision` to fp16 or fp32 if it is coarser."
        ]

    def gradient_fault(self, norms: Sequence[float]) -> str | None:
        """Counts a step, by the norms of its updates. One with no gradient is neither a failure nor a recovery."""
        if any(0 < norm < math.inf for norm in norms):
            self.failed_steps = 0
        elif not all(map(math.isfinite, norms)):
            self.failed_steps += 1
            if self.failed_steps >= _MAX_FAILED_STEPS:
                return (
                    f"The gradient was not finite, and {self.failed_steps} steps in a row have now been skipped, so "
                    f"the run stops. {_GRADIENT_ADVICE} The same command then resumes the run."
                )
        return None

    def check_learned(self, updated: bool) -> None:
        """For the end of a run, which may have been too short for `gradient_fault`."""
        if self.failed_steps and not updated:
            raise RunError(
                "The run learned nothing, so no model is saved: in every step that had a gradient it was not finite, "
                f"or the sampler and the learner disagreed. {_GRADIENT_ADVICE} Then raise `steps`, or use a new `out`."
            )


def describe(policy_model: PolicyModel, ranks: int = 1) -> list[str]:
    """What the user is told about a learner at start."""
    trained = sum(weight.numel() for weight in policy_model.trainable().values())
    precision = str(policy_model.dtype).removeprefix("torch.")
    action = f"Training {trained:,} weights of" if trained else "Running"
    place = policy_model.device if ranks == 1 else f"{ranks} {policy_model.device.type} ranks"
    notes = [f"{action} {type(policy_model.module).__name__} on {place} in {precision}."]
    if has_towers(policy_model.module) and not policy_model.vision:
        notes.append("The model takes no images in this run. Its towers stay as they are, and are saved with it.")
    if policy_model.unshared_because:
        notes.append(
            f"This model cannot run on a token tree: {policy_model.unshared_because}. "
            "It is sampled and trained on unshared sequences, which is exact but slower."
        )
    elif policy_model.own_cache_because:
        notes.append(
            f"One pass of this model cannot hold a whole token tree: {policy_model.own_cache_because}. It shares "
            "prefixes through copies of its own cache, which is exact but slower, and rules out "
            "`activation_checkpointing`."
        )
    return notes
