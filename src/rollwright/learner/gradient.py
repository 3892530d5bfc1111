"""Accumulates the gradient of one optimizer update, a micro-batch at a time.

Losses are summed, and the gradient is divided once, at the update. So groups can be learned as they arrive, and the cut
into micro-batches makes no difference. A loss that must see more than a micro-batch holds is given all of it at once,
from a pass without gradients. That yields the loss's slope at each token, which a second pass carries into the weights.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rollwright.algorithms.algorithm import Objective
from rollwright.learner.batching import Sample
from rollwright.learner.distributed import ProcessGroup
from rollwright.learner.forward import Forward, ForwardOutput, per_token, token_batch
from rollwright.learner.guard import Gap
from rollwright.learner.memory import Budget, is_out_of_memory
from rollwright.learner.optimizer import LossScale
from rollwright.types.errors import RunError
from rollwright.utils.checks import user_traceback

Batch = Sequence[Sample]
_Slopes = list[Tensor | None]
_WITH_GRADIENT = 3
"""The first fields of a reading."""


@dataclass
class Sums:
    """Totals over the tokens that went through the model on this rank."""

    loss: float = 0.0
    entropy: float = 0.0
    scored: int = 0
    gap: float = 0.0
    scaled_gap: float = 0.0
    fresh: int = 0
    ratios: float = 0.0
    squared_ratios: float = 0.0
    divergence: float = 0.0
    value_error: float = 0.0


class Gradient:
    def __init__(
        self,
        objective: Objective,
        reader: Forward,
        budget: Budget,
        process_group: ProcessGroup,
        scale: LossScale,
        version: int | None,
    ) -> None:
        """`version` is that of the weights, or None once they have had an update within the step."""
        self._objective, self._reader, self._budget, self._process_group = objective, reader, budget, process_group
        self._scale, self._version = scale, version
        self.samples: list[Sample] = []
        self.start_over()

    def start_over(self) -> None:
        self.sums, self.step_scale, self.planned = Sums(), 1.0, 0
        self.passes: deque[tuple[Callable[[Batch], None], Batch]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self.passes) or self.planned < len(self.samples)

    def next_pass(self) -> tuple[Callable[[Batch], None], Batch]:
        if not self.passes:
            self._plan(self.samples[self.planned :])
            self.planned = len(self.samples)
        return self.passes.popleft()

    def _plan(self, samples: list[Sample]) -> None:
        scope, batches = self._objective.scope, self._budget.split(samples)
        if scope == "token" or (
            scope == "episode" and len({sample.train_episode for sample in samples}) == len(samples)
        ):
            self.passes.extend((self._learn, batch) for batch in batches)
        else:
            readings: dict[int, ForwardOutput] = {}
            self.passes.extend((partial(look, self._reader, readings), batch) for batch in batches)
            self.passes.append((partial(self._find_grad_outputs, readings), samples))

    def _learn(self, batch: Batch) -> None:
        reading = self._reader.read(batch)
        # A rank with no batch must still go through the backward pass, and so must one whose loss is a constant.
        loss = reading.logprobs[:0].sum() + (self._loss(batch, reading, self.sums) if batch else 0.0)
        (loss * self._scale.value).backward()

    def _find_grad_outputs(self, own: dict[int, ForwardOutput], samples: Batch) -> None:
        whole = ForwardOutput.join(pooled(own, samples, self._process_group))
        leaves = [each.requires_grad_() for each in whole[:_WITH_GRADIENT] if each is not None]
        loss = whole.logprobs[:0].sum() + self._loss(samples, whole, self.sums if self._process_group.leads else Sums())
        gradients = torch.autograd.grad(loss * self._scale.value, leaves, allow_unused=True)
        sizes = [len(sample.turn.token_ids) for sample in samples]
        columns = [[None] * len(sizes) if each is None else each.split(sizes) for each in gradients]
        grad_outputs = {sample: row for sample, *row in zip(samples, *columns, strict=True)}
        sloped = [
            sample for sample, row in grad_outputs.items() if any(each is not None and each.any() for each in row)
        ]
        self.passes.extend((partial(self._carry, grad_outputs), batch) for batch in self._budget.split(sloped))

    def _carry(self, grad_outputs: dict[Sample, _Slopes], batch: Batch) -> None:
        reading = self._reader.read(batch, with_reference=False)
        total = reading.logprobs[:0].sum()
        for values, column in zip(reading, zip(*(grad_outputs[sample] for sample in batch), strict=True), strict=False):
            if values is not None and column[0] is not None:
                slope = torch.cat(column).to(values.device)
                total = total + values.masked_fill(slope == 0, 0.0) @ slope
        total.backward()

    def _loss(self, samples: Batch, reading: ForwardOutput, sums: Sums) -> Tensor:
        tokens = token_batch(samples, reading, self._objective)
        try:
            losses, self.step_scale = self._objective(tokens, reading.reference)
        except Exception as error:
            if isinstance(error, RunError | torch.AcceleratorError) or is_out_of_memory(error):
                raise
            # Or else it would count as a crash, and the learner would be started again and again.
            raise RunError(f"`loss` or `loss_weights` raised an exception:\n{user_traceback(error)}") from None
        if self._reader.critic and reading.values is not None:
            losses = losses + self._reader.critic.losses(samples, reading.values)
            errors = reading.values.detach() - per_token(samples, lambda sample: sample.targets, losses)
            sums.value_error += errors.square().sum().item()
        loss = (losses * per_token(samples, lambda sample: sample.weight, losses)).sum()
        sums.loss += loss.item()
        sums.entropy += reading.entropies.sum().item()
        sums.scored += len(losses)
        if reading.reference is not None:
            sums.divergence += (tokens.logprobs - reading.reference).sum().item()
        if not self._objective.loss.traits.supervised:
            drift = tokens.logprobs.detach() - tokens.sampled_logprobs
            fresh = [version == self._version for sample in samples for version in sample.turn.versions]
            gap = measure_gap(samples, drift, fresh)
            sums.gap += gap.total
            sums.scaled_gap += gap.scaled
            sums.fresh += gap.tokens
            ratios = drift.clamp(max=20).double().exp()
            sums.ratios += ratios.sum().item()
            sums.squared_ratios += ratios.square().sum().item()
        return loss


def measure_gap(samples: Batch, drift: Tensor, chosen: list[bool] | slice = slice(None)) -> Gap:
    """`drift` is the learner's log-probability less the sampler's, for each of the samples' tokens."""
    scales = per_token(samples, lambda sample: min(1.0, sample.turn.temperature), drift)[chosen]
    gaps = drift[chosen].abs()
    return Gap(gaps.sum().item(), (gaps * scales).sum().item(), len(gaps))


@torch.no_grad()
def look(reader: Forward, readings: dict[int, ForwardOutput], batch: Batch, *, with_reference: bool = True) -> None:
    """A pass without gradients. It files each sample's reading under its number."""
    parts = reader.read(batch, with_reference=with_reference).map(Tensor.cpu).split(batch)
    # A view would take all that it is part of to the other ranks.
    readings.update((sample.number, part.map(Tensor.clone)) for sample, part in zip(batch, parts, strict=False))


def pooled(own: dict[int, ForwardOutput], samples: Batch, process_group: ProcessGroup) -> list[ForwardOutput]:
    """The samples' readings, whichever rank made them."""
    readings = {number: reading for part in process_group.gather(own) for number, reading in part.items()}
    return [readings[sample.number] for sample in samples]
