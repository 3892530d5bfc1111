"""Keeps the learner in step with the journal.

A learner starts from a checkpoint, after a resume or after the loss of another. It is then sent the journal's later
steps again, and then the open step. The rest of the loop goes on meanwhile, as if nothing had happened.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from rollwright.algorithms.algorithm import Algorithm
from rollwright.config.algorithm import look_back
from rollwright.config.settings import Settings
from rollwright.orchestrator.batch_builder import BatchBuilder
from rollwright.orchestrator.ports import Journal, LearnerEvent, LearnerStarted, ModelSaved, Runtime, Saved
from rollwright.types.episode import Episode, Groups
from rollwright.types.life import HeldOutScore
from rollwright.types.step import Batch, ResumeState, StepResult

_CHECKPOINT_SECONDS = 600.0


class LearnerSync:
    def __init__(
        self,
        runtime: Runtime,
        journal: Journal,
        resume_state: ResumeState,
        algorithm: Algorithm,
        steps: int,
        checkpoint_every: int | None,
    ) -> None:
        self.position = resume_state.position
        self.batch: Batch | None = None
        """The open step, once it is decided."""
        self.groups: list[list[Episode]] = []
        self._algorithm = algorithm
        self._forked_at = resume_state.origin.step if resume_state.origin else 0
        self.caught_up = False
        """Whether the learner has learned every finished step."""
        self.model_saved = not steps
        self.saved = 0
        """The step of the newest checkpoint."""
        self._runtime, self._journal, self._steps, self._every = runtime, journal, steps, checkpoint_every
        self._catch_up: Iterator[tuple[Batch, Groups]] = iter(())
        """The finished steps that a new learner has yet to learn again."""
        self._open: Groups = []
        """What the open step has so far, for a new learner."""
        self._batch_builder = BatchBuilder(algorithm)
        if self._batch_builder.stateful:
            for _ in self._finished_steps(self._batch_builder, after=self.position.step):
                pass  # It yields nothing, but brings the builder's state up to date.
        if resume_state.unfinished:
            self.batch, self.groups = resume_state.unfinished
            self._open = self._batch_builder.add(self.groups) + self._batch_builder.close_step()
        self._asked_to_save = 0
        self._saved_at = runtime.now()
        self._asked_for_model = False
        self._asked_for_best: HeldOutScore | None = None

    def add(self, groups: list[list[Episode]]) -> None:
        self.groups += groups
        self._send(self._batch_builder.add(groups))

    def finish_step(self, batch: Batch) -> None:
        self._send(self._batch_builder.close_step())
        self._journal.add_batch(batch)
        self.batch = batch
        if self.caught_up:
            self._runtime.finish_step(batch)

    def on_event(self, event: LearnerEvent) -> tuple[StepResult, list[Episode]] | None:
        """Returns the result and the episodes of a step that was learned for the first time."""
        match event:
            case LearnerStarted(version):
                self.caught_up, self._asked_for_model, self._asked_for_best = False, False, None
                self.saved = self._asked_to_save = version
                self._catch_up = iter(())
                if version < self.position.step:
                    self._catch_up = self._finished_steps(BatchBuilder(self._algorithm), after=version)
                self._send_next_step()
            case StepResult() if not self.caught_up:
                self._send_next_step()
            case StepResult():
                assert self.batch
                metrics = event.metrics | self._batch_builder.metrics | self.batch.logged
                episodes = [episode for group in self.groups for episode in group]
                self.position, self.batch, self.groups = self.position.after(self.batch), None, []
                self._open = []
                return replace(event, metrics=metrics), episodes
            case Saved(step):
                self.saved, self._saved_at = step, self._runtime.now()
            case ModelSaved():
                self.model_saved = True
        return None

    def end_here(self) -> None:
        """Makes the latest step the last."""
        self._steps = self.position.step

    def save_if_due(self, stopping: bool, best: HeldOutScore | None = None) -> None:
        """`best` is the score of the latest step, if its model is to be kept."""
        step, now = self.position.step, self._runtime.now()
        if not self.caught_up:
            return
        if best and best != self._asked_for_best:
            self._asked_for_best = best
            self._runtime.save_best(best)
        if self._every:
            due = step // self._every > self._asked_to_save // self._every
        else:
            # The time counts from the end of a write, or a slow disk would never rest.
            writing = self._asked_to_save > self.saved
            # Behind an update the request would be ignored, and a busy learner would never save.
            due = not self.batch and not writing and now - self._saved_at >= _CHECKPOINT_SECONDS
        if due or stopping or step == self._steps:
            self._checkpoint()
        if step == self._steps and not (stopping or self.model_saved or self._asked_for_model):
            self._asked_for_model = True
            self._runtime.save_model()

    def _checkpoint(self) -> None:
        if self.position.step > self._asked_to_save:
            self._asked_to_save = self.position.step
            self._runtime.checkpoint(self.position)

    def _send(self, train_episodes: Groups) -> None:
        self._open += train_episodes
        if self.caught_up and train_episodes:
            self._runtime.learn(train_episodes)

    def _finished_steps(self, batch_builder: BatchBuilder, after: int) -> Iterator[tuple[Batch, Groups]]:
        """The batches of the steps after `after`. A builder that keeps state is first shown those before."""
        held = look_back(self._algorithm)
        first = 0 if held is None else max(after - held, 0)
        for _ in range(first if batch_builder.stateful else 0):
            batch_builder.close_step()  # It counts these steps, but would by now have forgotten their episodes.
        for batch, groups in islice(self._journal.batches(after=first), self.position.step - first):
            if batch.step <= self._forked_at:  # The components know nothing of a task that only the parent had.
                groups = [group for group in groups if group[0].task in self._algorithm.run.max_tokens]
            train_episodes = batch_builder.add(groups) + batch_builder.close_step()
            if batch.step > after:
                yield batch, train_episodes

    def _send_next_step(self) -> None:
        batch, groups = next(self._catch_up, (None, None))
        if groups is None:
            self.caught_up, batch, groups = True, self.batch, list(self._open)
            # Without a checkpoint here, a run that is often cut short would have ever more to learn again.
            self._checkpoint()
        if groups:
            self._runtime.learn(groups)
        if batch:
            self._runtime.finish_step(batch)


@dataclass(frozen=True, kw_only=True)
class LrSchedule:
    """The learning rate is a function of the step alone, so there is no state to drift over a resume."""

    peak: float
    steps: int
    warmup_steps: int = 0
    decay: str = "none"

    @classmethod
    def of(cls, settings: Settings, steps: int) -> "LrSchedule":
        default = 1e-5 if settings.lora else 1e-6
        peak = default if settings.lr is None else settings.lr
        return cls(peak=peak, steps=steps, warmup_steps=settings.warmup_steps, decay=settings.lr_decay)

    def at(self, step: int) -> float:
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        factors = {"none": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak * factors[self.decay]
