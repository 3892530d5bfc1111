"""Episodes in, the next version of the weights out. The first update's gradient grows as its groups arrive.

On several ranks, all are given the same groups and the same calls, so each works out the same plan by itself.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch

from rollwright.algorithms.algorithm import Objective
from rollwright.learner.batching import Sample, StepTree, text_samples
from rollwright.learner.cutting import Budget, MicroBatch
from rollwright.learner.forward import Critic, Forward, ForwardOutput, per_token, score
from rollwright.learner.gradient import Gradient, Sums, forward_no_grad, gather_outputs, measure_gap
from rollwright.learner.guard import Gap, Guard
from rollwright.learner.memory import OffloadedTensors, is_out_of_memory
from rollwright.learner.optimizer import LossScale, Optimizer
from rollwright.learner.optimizer_factory import OptimizerFactory
from rollwright.model.compiled import Compiler
from rollwright.model.model import PolicyModel
from rollwright.types.episode import Metrics, TrainEpisode, TurnAdvantage
from rollwright.types.step import StepResult
from rollwright.types.turn import Turn
from rollwright.utils.stopwatch import Stopwatch, total_seconds


@dataclass
class OptimizerUpdate:
    samples: list[Sample] = field(default_factory=list)
    episodes: int = 0
    tokens: int = 0
    """Those that need no computing count too."""


class OpenStep:
    """The episodes of the step that is under way, as the samples of each of its updates."""

    def __init__(self, objective: Objective) -> None:
        self.samples: list[Sample] = []
        self.updates: defaultdict[int, OptimizerUpdate] = defaultdict(OptimizerUpdate)
        self.trained_tokens = self.flat_groups = 0
        self.notes: list[str] = []
        self._objective = objective
        self._turns: dict[str, list[Sample | None]] = {}

    def add(self, group: Sequence[TrainEpisode]) -> None:
        has_advantage = [self._add(train_episode) for train_episode in group]
        if not any(has_advantage) and not (group and self._objective.critic):
            self.flat_groups += 1

    def advantages(self) -> dict[str, list[float | None]]:
        return {
            name: [_mean(each.advantage) if each else None for each in turns] for name, turns in self._turns.items()
        }

    def _add(self, train_episode: TrainEpisode) -> bool:
        """Whether it has an advantage other than 0."""
        objective = self._objective
        turns: list[Sample | None] = []
        for turn, advantage in zip(train_episode.turns, train_episode.advantages, strict=True):
            if advantage is None or not len(turn.reply):
                turns.append(None)
            else:
                turns.append(Sample(turn, advantage, train_episode.id, train_episode.reward or 0.0))
        self._turns[train_episode.id] = turns
        trained = [sample for sample in turns if sample]
        if not trained:
            return False
        tokens = sum(len(sample.turn.reply) for sample in trained)
        with_advantage = [sample for sample in trained if _any(sample.advantage)]
        # Where the advantage is 0 there may be no gradient, but a loss that sees more than a token still reads it.
        skips_zeros = objective.proportional and (
            objective.scope == "token" or (objective.scope == "episode" and not with_advantage)
        )
        computed = with_advantage if skips_zeros else trained
        for sample in computed:
            sample.number = len(self.samples)
            sample.weight = objective.episode_weight(tokens)
            sample.train_episode = computed[0].number
            self.samples.append(sample)
        self.trained_tokens += tokens
        for number in train_episode.updates:
            update = self.updates[number]
            update.samples += computed
            update.episodes += 1
            update.tokens += tokens
        return bool(with_advantage)


def _any(advantage: TurnAdvantage) -> bool:
    return any(advantage) if isinstance(advantage, list) else bool(advantage)


def _mean(advantage: float | list[float]) -> float:
    return fmean(advantage) if isinstance(advantage, list) else advantage


class _UpdateResult(NamedTuple):
    norm: float
    """Of the gradient, before clipping."""
    lr: float
    sums: Sums


class Learner:
    """One rank of the learner. Its process group, which may have one rank, is that of its model."""

    def __init__(
        self,
        policy_model: PolicyModel,
        *,
        objective: Objective | None = None,
        reference: PolicyModel | None = None,
        micro_batch_tokens: int | None = None,
        optimizer: OptimizerFactory | None = None,
        offload_optimizer: bool = False,
        compile: bool | None = None,
        steps: int | None = None,
    ) -> None:
        """A KL term needs the `reference`. `compile` and `steps` are the run's settings."""
        objective = objective or Objective()
        self.policy_model, self.reference = policy_model, reference
        self.process_group = policy_model.process_group
        self.version = 0
        self.before_pass: Callable[[], object] = lambda: None
        self.make_room: Callable[[], str | None] = lambda: None
        """Called when memory has run out. If it frees some, it returns a note, and the pass is tried as it was."""
        self.critic = Critic(policy_model, **objective.critic) if objective.critic else None
        self.optimizer = Optimizer(
            policy_model.trainable(), self.process_group, factory=optimizer, offload=offload_optimizer
        )
        self.scale = LossScale(enabled=policy_model.dtype == torch.float16)
        self.guard = Guard(policy_model)
        self._objective = objective
        self._forward = Forward(policy_model, reference, self.critic, objective.top_k)
        self._budget = Budget(policy_model, micro_batch_tokens)
        self._compiler = Compiler(policy_model, compile, steps)
        self._stopwatch = Stopwatch()
        self._offloaded = OffloadedTensors()
        self._gradient: Gradient | None = None
        self._open_step()

    @property
    def micro_batch_tokens(self) -> int:
        """It falls, for good, when memory runs out."""
        return self._budget.tokens

    def add(self, group: Sequence[TrainEpisode]) -> None:
        known = len(self._step.samples)
        self._step.add(group)
        self._tree.add_group(self._step.samples[known:], group)
        if self._objective.scope != "batch" and not self.critic and self._step.updates.keys() <= {0}:
            self._gradient = self._gradient or self._new_gradient(0)

    @property
    def has_work(self) -> bool:
        return bool(self._gradient and self._gradient.has_work)

    @property
    def worth_starting(self) -> bool:
        """Whether to `work` before the step's last group is in."""
        return bool(self._gradient and self._gradient.fills_a_round)

    def work(self, *, more_to_come: bool = False) -> None:
        """Runs one micro-batch or, if memory runs out, starts the update over with less at a time.

        With `more_to_come`, a prefix that the step's next group is likely to share waits for it.
        """
        assert self._gradient
        if not self._fits(*self._gradient.next_pass(more_to_come=more_to_come)):
            self._start_over()  # Half a backward pass may have been added to the gradient.

    @property
    def needs_probe(self) -> bool:
        """Whether the open step has no token that shows how this version is being sampled."""
        updates = self._step.updates
        samples = updates[min(updates)].samples if updates else []
        stale = all(self.version not in sample.turn.reply.column("versions") for sample in samples)
        return stale or self._objective.loss.traits.supervised or self.version == self.guard.inherited

    def finish_step(self, lr: float, probe: Sequence[Turn] = ()) -> StepResult:
        """Turns the weights into the next version. `probe` has turns that were sampled from this one, for the gap."""
        probed = self._measure_gap(probe) if probe and self.needs_probe else None
        step = self._step
        numbers = sorted(step.updates) or [0]
        if step.samples and (self.critic or len(numbers) > 1):
            self._score_before_updates()
        # The gap is known once the first update's gradient is, and so before any weight changes.
        sums = self._total([self._accumulate(numbers[0]).sums])
        own = Gap(sums.gap, sums.scaled_gap, sums.fresh)
        gap = own if own.tokens else probed
        if fault := self.guard.gap_fault(self.version, own, probed):
            norms, rates = [0.0], [lr]
            skipped = True
            self.guard.failed_steps += 1
            self._end_update()
        else:
            step.notes += self.guard.gap_notes(self.version, gap)
            updates = [self._update(number, lr) for number in numbers]
            norms = [update.norm for update in updates]
            rates = [update.lr for update in updates]
            sums = self._total([update.sums for update in updates])
            fault = self.guard.gradient_fault(norms)
            skipped = not all(map(math.isfinite, norms))
            if skipped:
                what = "left the weights unchanged" if len(numbers) == 1 else "left out an update"
                step.notes.append(f"Step {self.version + 1} {what}, because its gradient was not finite.")
        self.version += 1
        self._open_step()
        busy = self._stopwatch.take()
        computed = sum(self.process_group.gather(self._forward.tokens_computed))
        self._forward.tokens_computed = 0
        self._compiler.after_step(self.version, computed)
        metrics = {
            "step": self.version,
            **self._means(sums, step),
            "logprob_gap": gap.mean if gap else None,
            "grad_norm": fmean(norms),
            "lr": fmean(rates),
            "learner_seconds": total_seconds(busy),
            "tokens_trained": step.trained_tokens,
            "tokens_computed": computed,
            "flat_groups": step.flat_groups,
            "micro_batch_tokens": self.micro_batch_tokens,
            "skipped": int(skipped),
        }
        return StepResult(metrics, step.advantages(), step.notes, busy, fault)

    def check_learned(self) -> None:
        """Raises if the weights are the initial ones because steps failed."""
        self.guard.check_learned(updated=self.optimizer.has_updated)

    def logprob_gap(self, turns: Sequence[Turn]) -> float:
        """The mean absolute difference between the turns' recorded log-probabilities and ours."""
        return self._measure_gap(turns).mean

    def offload(self) -> None:
        """Moves its tensors to the host's memory, for a sampler that takes turns with it. `wake` must come next."""
        module = self.policy_model.module
        weights = [*module.parameters(), *(self.reference.module.parameters() if self.reference else ())]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        tensors = [*weights, *gradients, *module.buffers(), *self.optimizer.moments().values()]
        self._offloaded.offload(tensor for tensor in tensors if tensor.device == self.policy_model.device)

    def wake(self) -> None:
        self._offloaded.restore()

    def _open_step(self) -> None:
        self._step = OpenStep(self._objective)
        self._tree = StepTree(self.policy_model)

    @torch.no_grad()
    def _measure_gap(self, turns: Sequence[Turn]) -> Gap:
        gaps = [Gap(0.0, 0.0, 0)]
        for batch in self._budget.split(text_samples(turns)):
            logprobs = score(self.policy_model, batch, batch.stores["policy"]).logprobs
            sampled = per_token(batch.samples, lambda sample: sample.turn.reply.column("logprobs"), logprobs)
            gaps.append(measure_gap(batch.samples, logprobs - sampled))
        return Gap(*self.process_group.sum([sum(column) for column in zip(*gaps, strict=True)]))

    def _new_gradient(self, number: int) -> Gradient:
        version = self.version if number <= min(self._step.updates, default=0) else None
        gradient = Gradient(self._objective, self._forward, self._budget, self.process_group, self.scale, version)
        gradient.samples = self._step.updates[number].samples
        return gradient

    def _accumulate(self, number: int) -> Gradient:
        """Runs what is left of an update's micro-batches."""
        gradient = self._gradient = self._gradient or self._new_gradient(number)
        while self.has_work:
            self.work()
        return gradient

    def _update(self, number: int, lr: float) -> _UpdateResult:
        update = self._step.updates[number]
        scale = self.scale.value
        while True:
            gradient = self._accumulate(number)
            divisor = self._objective.divisor(update.episodes, update.tokens) * self.scale.value
            with self._stopwatch.running():
                norm = self.optimizer.update(lr * gradient.step_scale, divisor)
            if math.isfinite(norm):
                self.scale.record_good_step()
                if self.critic:
                    self.critic.update(self.process_group, divisor)
                break
            if not self.scale.lower():
                self.scale.value = scale  # It was no overflow, and so low a scale would starve later steps.
                break
            # An overflow in fp16 says nothing about the episodes, so learn from them again rather than lose them.
            self._start_over()
        self._end_update()
        return _UpdateResult(norm, lr * gradient.step_scale, gradient.sums)

    def _end_update(self) -> None:
        self._gradient = None
        self._start_over()

    def _score_before_updates(self) -> None:
        """What later updates, and the value head's advantages, need to know of the weights before the first update."""
        samples = self._step.samples
        own: dict[int, ForwardOutput] = {}
        run = partial(forward_no_grad, self._forward, own, with_reference=False)
        while not all(self._fits(run, batch) for batch in self._budget.split(samples)):
            pass  # Memory ran out, and the budget has shrunk.
        for sample, output in zip(samples, gather_outputs(own, samples, self.process_group), strict=True):
            sample.start = output.logprobs.tolist()
            sample.values = [] if output.values is None else output.values.tolist()
        if self.critic:
            self.critic.estimate(samples)

    def _fits(self, run: Callable[[MicroBatch], None], batch: MicroBatch) -> bool:
        self.before_pass()
        try:
            with self._stopwatch.running():
                run(batch)
                if self.policy_model.device.type == "cuda":  # Else its time would count as the sampler's.
                    torch.cuda.synchronize()
            return True
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Only out here is the traceback gone, and with it the failed pass's tensors.
        self._step.notes.append(self.make_room() or self._budget.shrink(batch))
        return False

    def _start_over(self) -> None:
        self.optimizer.drop_gradient()
        if self.critic:
            self.critic.head.grad = None
        if self._gradient:
            self._gradient.start_over()

    def _total(self, updates: Sequence[Sums]) -> Sums:
        """Over all ranks."""
        return Sums(*self.process_group.sum([sum(column) for column in zip(*map(astuple, updates), strict=True)]))

    def _means(self, sums: Sums, step: OpenStep) -> Metrics:
        divisor = sum(self._objective.divisor(update.episodes, update.tokens) for update in step.updates.values())
        means = {"entropy": sums.entropy}
        if self.reference:
            means["kl"] = sums.divergence
        if self.critic:
            means["value_error"] = sums.value_error
        return {
            "loss": sums.loss / max(divisor, 1),
            **{name: total / sums.scored if sums.scored else None for name, total in means.items()},
            "ess": sums.ratios**2 / (sums.scored * sums.squared_ratios) if sums.squared_ratios else None,
            **sums.logged.means("algorithm/"),
        }
