"""Accumulates the gradient of one optimizer update, a micro-batch at a time.

Losses are summed, and the gradient is divided once, at the update. So groups can be learned as they arrive, and the cut
into micro-batches makes no difference. A loss that must see more than a micro-batch holds is given all of it at once,
from a pass without gradients. That yields the loss's gradient for each token, which a second pass backpropagates.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from rollwright.algorithms.algorithm import Objective
from rollwright.learner.batching import Batch, Sample
from rollwright.learner.cutting import Budget, MicroBatch
from rollwright.learner.forward import Forward, ForwardOutput, per_token, token_batch
from rollwright.learner.guard import Gap
from rollwright.learner.memory import is_out_of_memory
from rollwright.learner.optimizer import LossScale
from rollwright.model.parallelize import ProcessGroup
from rollwright.model.plan import to_device
from rollwright.types.errors import RunError
from rollwright.utils.tally import Tally
from rollwright.utils.user_code import user_traceback

_GradOutputs = list[Tensor | None]
"""The gradient of the loss for one sample's log-probabilities, entropies and values."""
_FIELDS_WITH_GRADIENT = 3
"""The first fields of a `ForwardOutput`."""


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
    logged: Tally = field(default_factory=Tally)
    """By the loss and its weights."""


class _RunningSums:
    """`Sums` that stay on the device until they are read, so that no pass waits for it."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}
        self.logged = Tally()

    def add(self, **values: Tensor) -> None:
        for name, each in values.items():
            total = each.detach().sum(dtype=torch.float64)
            self._totals[name] = self._totals[name] + total if name in self._totals else total

    def read(self) -> Sums:
        totals = {name: total.item() for name, total in self._totals.items()}
        scored, fresh = int(totals.pop("scored", 0)), int(totals.pop("fresh", 0))
        return Sums(scored=scored, fresh=fresh, logged=self.logged.read(), **totals)


class Gradient:
    """The passes that are left of one update, and the totals of those that have run."""

    def __init__(
        self,
        objective: Objective,
        forward: Forward,
        budget: Budget,
        process_group: ProcessGroup,
        scale: LossScale,
        version: int | None,
    ) -> None:
        """`version` is that of the weights, or None once they have had an update within the step."""
        self._objective, self._forward, self._budget, self._process_group = objective, forward, budget, process_group
        self._scale, self._version = scale, version
        self.samples: list[Sample] = []
        self.start_over()

    def start_over(self) -> None:
        self._sums = _RunningSums()
        self.step_scale = 1.0
        self._planned = 0
        """How many of the samples have been cut into passes."""
        self._passes: deque[tuple[Callable[[MicroBatch], None], MicroBatch]] = deque()
        self._cutter = self._budget.new_cutter()
        self._holding = False
        """Whether some rank has held a prefix back for the samples to come."""

    @property
    def sums(self) -> Sums:
        return self._sums.read()

    @property
    def has_work(self) -> bool:
        return bool(self._passes) or self._planned < len(self.samples) or self._holding

    @property
    def fills_a_round(self) -> bool:
        """Whether a round is planned, or there are samples enough to give every rank a micro-batch."""
        return bool(self._passes) or self._budget.fills_a_round(self.samples[self._planned :])

    def next_pass(self, *, more_to_come: bool) -> tuple[Callable[[MicroBatch], None], MicroBatch]:
        if not self._passes:
            self._plan(self.samples[self._planned :], more_to_come)
            self._planned = len(self.samples)
        return self._passes.popleft()

    def _plan(self, samples: list[Sample], more_to_come: bool) -> None:
        scope = self._objective.scope
        one_turn_each = len({sample.train_episode for sample in samples}) == len(samples)
        if scope == "token" or (scope == "episode" and one_turn_each) or not samples:
            batches = self._budget.split(samples, self._cutter, more_to_come=more_to_come and bool(samples))
            self._passes.extend((self._forward_backward, batch) for batch in batches)
            self._holding = any(self._process_group.gather(self._cutter.holds))
        else:
            outputs: dict[int, ForwardOutput] = {}
            batches = self._budget.split(samples)
            self._passes.extend((partial(forward_no_grad, self._forward, outputs), batch) for batch in batches)
            self._passes.append((lambda _: self._find_grad_outputs(outputs, samples), batches[-1]))

    def _forward_backward(self, batch: MicroBatch) -> None:
        output = self._forward(batch)
        # A batch with no samples must still go through the backward pass, and so must one whose loss is a constant.
        loss = output.logprobs[:0].sum() + (self._loss(batch.samples, output, self._sums) if batch.indices else 0.0)
        (loss * self._scale.value).backward()

    def _find_grad_outputs(self, own: dict[int, ForwardOutput], samples: Batch) -> None:
        whole = ForwardOutput.join(gather_outputs(own, samples, self._process_group))
        leaves = [each.requires_grad_() for each in whole[:_FIELDS_WITH_GRADIENT] if each is not None]
        sums = self._sums if self._process_group.leads else _RunningSums()
        loss = whole.logprobs[:0].sum() + self._loss(samples, whole, sums)
        gradients = torch.autograd.grad(loss * self._scale.value, leaves, allow_unused=True)
        sizes = [len(sample.turn.reply) for sample in samples]
        columns = [[None] * len(sizes) if each is None else each.split(sizes) for each in gradients]
        grad_outputs = {sample: row for sample, *row in zip(samples, *columns, strict=True)}
        with_gradient = [
            sample for sample, row in grad_outputs.items() if any(each is not None and each.any() for each in row)
        ]
        self._passes.extend(
            (partial(self._backpropagate, grad_outputs), batch) for batch in self._budget.split(with_gradient)
        )

    def _backpropagate(self, grad_outputs: dict[Sample, _GradOutputs], batch: MicroBatch) -> None:
        output = self._forward(batch, with_reference=False)
        total = output.logprobs[:0].sum()
        columns = zip(*(grad_outputs[sample] for sample in batch.samples), strict=True)
        for values, column in zip(output, columns, strict=False):
            if values is not None and column[0] is not None:
                gradient = to_device(torch.cat(column), values.device)
                total = total + values.masked_fill(gradient == 0, 0.0) @ gradient
        total.backward()

    def _loss(self, samples: Batch, output: ForwardOutput, sums: _RunningSums) -> Tensor:
        tokens = token_batch(samples, output, self._objective)
        try:
            losses, self.step_scale = self._objective(tokens, output.reference, sums.logged)
        except Exception as error:
            if isinstance(error, RunError | torch.AcceleratorError) or is_out_of_memory(error):
                raise
            # Or else it would count as a crash, and the learner would be started again and again.
            raise RunError(f"`loss` or `loss_weights` raised an exception:\n{user_traceback(error)}") from None
        if self._forward.critic and output.values is not None:
            losses = losses + self._forward.critic.losses(samples, output.values)
            errors = output.values.detach() - per_token(samples, lambda sample: sample.targets, losses)
            sums.add(value_error=errors.square())
        loss = (losses * per_token(samples, lambda sample: sample.weight, losses)).sum()
        sums.add(loss=loss, entropy=output.entropies, scored=torch.ones_like(losses))
        if output.reference is not None:
            sums.add(divergence=tokens.logprobs - output.reference)
        if not self._objective.loss.traits.supervised:
            drift = tokens.logprobs.detach() - tokens.sampled_logprobs
            versions = (version for sample in samples for version in sample.turn.reply.column("versions"))
            fresh = to_device([version == self._version for version in versions], drift.device)
            gaps, scaled_gaps = _gaps(samples, drift.where(fresh, 0.0))
            ratios = drift.clamp(max=20).double().exp()
            sums.add(gap=gaps, scaled_gap=scaled_gaps, fresh=fresh, ratios=ratios, squared_ratios=ratios.square())
        return loss


def measure_gap(samples: Batch, drift: Tensor) -> Gap:
    """`drift` is the learner's log-probability less the sampler's, for each of the samples' tokens."""
    gaps, scaled_gaps = _gaps(samples, drift)
    return Gap(gaps.sum().item(), scaled_gaps.sum().item(), len(gaps))


def _gaps(samples: Batch, drift: Tensor) -> tuple[Tensor, Tensor]:
    gaps = drift.abs()
    return gaps, gaps * per_token(samples, lambda sample: min(1.0, sample.turn.temperature), drift)


@torch.no_grad()
def forward_no_grad(
    forward: Forward, outputs: dict[int, ForwardOutput], batch: MicroBatch, *, with_reference: bool = True
) -> None:
    """Puts each sample's output into `outputs`, under its number."""
    samples = batch.samples
    views = forward(batch, with_reference=with_reference).map(Tensor.cpu).split(samples)
    # A view that is sent to the other ranks would take the whole batch's tensor with it.
    outputs.update((sample.number, view.map(Tensor.clone)) for sample, view in zip(samples, views, strict=False))


def gather_outputs(own: dict[int, ForwardOutput], samples: Batch, process_group: ProcessGroup) -> list[ForwardOutput]:
    """The samples' outputs, whichever rank made them."""
    outputs = {number: output for theirs in process_group.gather(own) for number, output in theirs.items()}
    return [outputs[sample.number] for sample in samples]
