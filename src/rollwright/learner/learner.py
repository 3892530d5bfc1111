"""Lessons in, the next version of the weights out. The first update's gradient grows as its groups arrive."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial
from statistics import fmean

import torch
from torch import UntypedStorage

from rollwright.algorithms.algorithm import Objective
from rollwright.learner.batching import Sample, set_sequence_images
from rollwright.learner.distributed import ProcessGroup, local
from rollwright.learner.forward import Critic, Forward, ForwardOutput, Scores, per_token, score_samples
from rollwright.learner.gradient import Batch, Gradient, Sums, look, measure_gap, pooled
from rollwright.learner.guard import Gap, Guard
from rollwright.learner.memory import Budget, is_out_of_memory
from rollwright.learner.optimizer import LossScale, Optimizer
from rollwright.model.model import PolicyModel
from rollwright.types.episode import Metrics, TrainEpisode, TurnAdvantage
from rollwright.types.step import StepResult
from rollwright.types.turn import Turn
from rollwright.utils.stopwatch import Stopwatch, total_seconds


def default_micro_batch_tokens(device: torch.device) -> int:
    return 512 if device.type == "cpu" else 8192


@dataclass
class OptimizerUpdate:
    samples: list[Sample] = field(default_factory=list)
    episodes: int = 0
    tokens: int = 0
    """Those that need no computing count too."""


class OpenStep:
    def __init__(self, objective: Objective) -> None:
        self.samples: list[Sample] = []
        self.updates: defaultdict[int, OptimizerUpdate] = defaultdict(OptimizerUpdate)
        self.trained_tokens = self.flat_groups = 0
        self.notes: list[str] = []
        self._objective = objective
        self._turns: dict[str, list[Sample | None]] = {}

    def add(self, group: Sequence[TrainEpisode]) -> None:
        signals = [self._add(train_episode) for train_episode in group]
        self.flat_groups += not any(signals) and not (group and self._objective.critic)

    def advantages(self) -> dict[str, list[float | None]]:
        return {
            name: [_mean(each.advantage) if each else None for each in turns] for name, turns in self._turns.items()
        }

    def _add(self, train_episode: TrainEpisode) -> bool:
        """Whether it has an advantage other than 0."""
        objective = self._objective
        turns = self._turns[train_episode.id] = [
            None
            if advantage is None or not turn.token_ids
            else Sample(turn, advantage, train_episode.id, train_episode.reward or 0.0)
            for turn, advantage in zip(train_episode.turns, train_episode.advantages, strict=True)
        ]
        trained = [sample for sample in turns if sample]
        tokens = sum(len(sample.turn.token_ids) for sample in trained)
        pushed = [sample for sample in trained if _any(sample.advantage)]
        # Where the advantage is 0 there may be no gradient, but a loss that sees more than a token still reads it.
        needless = objective.proportional and (
            objective.scope == "token" or (objective.scope == "episode" and not pushed)
        )
        computed = pushed if needless else trained
        for sample in computed:
            sample.number, sample.weight = len(self.samples), objective.episode_weight(tokens)
            sample.train_episode = computed[0].number
            self.samples.append(sample)
        self.trained_tokens += tokens
        for update in map(self.updates.__getitem__, train_episode.updates if trained else ()):
            update.samples += computed
            update.episodes, update.tokens = update.episodes + 1, update.tokens + tokens
        return bool(pushed)


class Learner:
    process_group = ProcessGroup()

    def __init__(
        self,
        policy_model: PolicyModel,
        *,
        objective: Objective | None = None,
        reference: PolicyModel | None = None,
        micro_batch_tokens: int | None = None,
    ) -> None:
        """A KL term needs the `reference`."""
        self.policy_model, self.reference = policy_model, reference
        self.version = 0
        self.before_pass: Callable[[], object] = lambda: None
        self._objective = objective = objective or Objective()
        self.critic = Critic(policy_model, **objective.critic) if objective.critic else None
        self._reader = Forward(
            score=self._score, policy_model=policy_model, reference=reference, critic=self.critic, top_k=objective.top_k
        )
        self._budget = Budget(policy_model, micro_batch_tokens or default_micro_batch_tokens(policy_model.device))
        self.optimizer = Optimizer(policy_model.trainable())
        self.scale = LossScale(enabled=policy_model.dtype == torch.float16)
        self.guard = Guard(policy_model)
        self._step, self._stopwatch = OpenStep(objective), Stopwatch()
        self._gradient: Gradient | None = None
        self._offload = Offload(self)

    def offload(self) -> None:
        """Moves its tensors to the host's memory. Call `wake` before anything else."""
        self._offload.park()

    def wake(self) -> None:
        self._offload.wake()

    @property
    def micro_batch_tokens(self) -> int:
        """It falls, for good, when memory runs out."""
        return self._budget.tokens

    def add(self, group: Sequence[TrainEpisode]) -> None:
        known = len(self._step.samples)
        self._step.add(group)
        set_sequence_images(self.policy_model, self._step.samples[known:], group)
        if self._objective.scope != "batch" and not self.critic and self._step.updates.keys() <= {0}:
            self._gradient = self._gradient or self._new_gradient(0)

    @property
    def has_work(self) -> bool:
        return bool(self._gradient and self._gradient.has_work)

    @property
    def worth_starting(self) -> bool:
        """Whether to `work` before the step's last group is in."""
        return self.has_work

    def work(self) -> None:
        """Runs one micro-batch or, if memory runs out, starts the update over with less at a time."""
        assert self._gradient
        if not self._fits(*self._gradient.next_pass()):
            self._start_over()  # Half a backward pass may have been added to the gradient.

    @property
    def needs_probe(self) -> bool:
        """Whether the open step has no token that shows how this version is being sampled."""
        updates = self._step.updates
        samples = updates[min(updates)].samples if updates else []
        stale = all(self.version not in sample.turn.versions for sample in samples)
        return stale or self._objective.loss.traits.supervised or self.version == self.guard.inherited

    def finish_step(self, lr: float, probe: Sequence[Turn] = ()) -> StepResult:
        """Turns the weights into the next version. `probe` has turns that were sampled from this one, for the gap."""
        probed = self._measure_gap(probe) if probe and self.needs_probe else None
        step, numbers = self._step, sorted(self._step.updates) or [0]
        if step.samples and (self.critic or len(numbers) > 1):
            self._read_at_start()
        # The gap is known once the first update's gradient is, and so before any weight changes.
        sums = self._total([self._accumulate(numbers[0]).sums])
        own = Gap(sums.gap, sums.scaled_gap, sums.fresh)
        gap = own if own.tokens else probed
        if fault := self.guard.gap_fault(self.version, own, probed):
            norms, rates, totals, skipped = [0.0], [lr], sums, True
            self.guard.failed_steps += 1
            self._end_update()
        else:
            step.notes += self.guard.gap_notes(self.version, gap)
            updates = [self._update(number, lr) for number in numbers]
            norms, rates = [norm for norm, _, _ in updates], [rate for _, rate, _ in updates]
            totals = self._total([each for _, _, each in updates])
            fault = self.guard.gradient_fault(norms)
            if skipped := not all(map(math.isfinite, norms)):
                what = "left the weights unchanged" if len(numbers) == 1 else "left out an update"
                step.notes.append(f"Step {self.version + 1} {what}, because its gradient was not finite.")
        self.version += 1
        self._step = OpenStep(self._objective)
        busy, (computed,) = self._stopwatch.take(), self.process_group.sum([self._reader.tokens_computed])
        self._reader.tokens_computed = 0
        metrics = {
            "step": self.version,
            **self._means(totals, step),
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
        self.guard.check_learned(updated=any(self.process_group.gather(bool(self.optimizer.moments()))))

    def logprob_gap(self, turns: Sequence[Turn]) -> float:
        """The mean absolute difference between the turns' recorded log-probabilities and ours."""
        return self._measure_gap(turns).mean

    @torch.no_grad()
    def _measure_gap(self, turns: Sequence[Turn]) -> Gap:
        gaps = [Gap(0.0, 0.0, 0)]
        for batch in self._budget.split([Sample(turn, 0.0) for turn in turns]):
            logprobs = self._score(self.policy_model, batch).logprobs
            gaps.append(measure_gap(batch, logprobs - per_token(batch, lambda sample: sample.turn.logprobs, logprobs)))
        return Gap(*self.process_group.sum([sum(column) for column in zip(*gaps, strict=True)]))

    def _score(self, policy_model: PolicyModel, batch: Batch, *, top_k: int = 0, states: bool = False) -> Scores:
        return score_samples(policy_model, batch, top_k=top_k, states=states)

    def _new_gradient(self, number: int) -> Gradient:
        version = self.version if number <= min(self._step.updates, default=0) else None
        gradient = Gradient(self._objective, self._reader, self._budget, self.process_group, self.scale, version)
        gradient.samples = self._step.updates[number].samples
        return gradient

    def _accumulate(self, number: int) -> Gradient:
        """Runs what is left of an update's micro-batches."""
        gradient = self._gradient = self._gradient or self._new_gradient(number)
        while self.has_work:
            self.work()
        return gradient

    def _update(self, number: int, lr: float) -> tuple[float, float, Sums]:
        """Returns the gradient's norm, the learning rate, and the totals."""
        update, scale = self._step.updates[number], self.scale.value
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
        return norm, lr * gradient.step_scale, gradient.sums

    def _end_update(self) -> None:
        self._gradient = None
        self._start_over()

    def _read_at_start(self) -> None:
        """What later updates, and the value head's advantages, need to know of the weights before the first update."""
        samples, own = self._step.samples, dict[int, ForwardOutput]()
        read = partial(look, self._reader, own, with_reference=False)
        while not all(self._fits(read, batch) for batch in self._budget.split(samples)):
            pass
        for sample, reading in zip(samples, pooled(own, samples, self.process_group), strict=True):
            sample.start = reading.logprobs.tolist()
            sample.values = [] if reading.values is None else reading.values.tolist()
        if self.critic:
            self.critic.estimate(samples)

    def _fits(self, run: Callable[[Batch], None], batch: Batch) -> bool:
        self.before_pass()
        try:
            with self._stopwatch.running():
                run(batch)
            return True
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Only out here is the traceback gone, and with it the failed pass's tensors.
        self._step.notes.append(self._budget.shrink(batch))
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
        means |= {"kl": sums.divergence} if self.reference else {}
        means |= {"value_error": sums.value_error} if self.critic else {}
        return {
            "loss": sums.loss / max(divisor, 1),
            **{name: total / sums.scored if sums.scored else None for name, total in means.items()},
            "ess": sums.ratios**2 / (sums.scored * sums.squared_ratios) if sums.squared_ratios else None,
        }


# The lessons of the step that is under way, as the samples of each of its updates.


def _any(advantage: TurnAdvantage) -> bool:
    return any(advantage) if isinstance(advantage, list) else bool(advantage)


def _mean(advantage: float | list[float]) -> float:
    return fmean(advantage) if isinstance(advantage, list) else advantage


# Moves a learner off its device and back, for a sampler that takes turns with it.


class Offload:
    """Empties storages and fills them again, so that every view that FSDP and the optimizer keep stays good."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._parked: list[tuple[UntypedStorage, UntypedStorage]] = []

    def park(self) -> None:
        if self._parked:
            return
        policy_model, reference = self._learner.policy_model, self._learner.reference
        weights = [*policy_model.module.parameters(), *(reference.module.parameters() if reference else ())]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        tensors = [*weights, *gradients, *policy_model.module.buffers(), *self._learner.optimizer.moments().values()]
        for storage in [local(tensor).untyped_storage() for tensor in tensors if tensor.device == policy_model.device]:
            # One that is empty was shared with an earlier tensor. One that is mapped from a file is on no GPU.
            if storage.nbytes() and storage.resizable():
                self._parked.append((storage, UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)
        gc.collect()
        torch.cuda.empty_cache()

    def wake(self) -> None:
        while self._parked:
            storage, copy = self._parked.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
