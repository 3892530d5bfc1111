"""The training loop: start what may start, learn from what has finished, wait for the next event."""

from collections.abc import Sequence

from rollwright.algorithms.algorithm import Algorithm
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import Settings
from rollwright.config.task import TaskData
from rollwright.orchestrator import ports
from rollwright.orchestrator.evaluation_pass import EvaluationPass
from rollwright.orchestrator.failures import Health
from rollwright.orchestrator.groups import Group, held_out_examples
from rollwright.orchestrator.learner_sync import LearnerSync, LrSchedule
from rollwright.orchestrator.look_ahead import LookAhead
from rollwright.orchestrator.metrics import Wait, Waits, outcomes, symptoms, trained_tokens
from rollwright.orchestrator.rollouts import RolloutManager
from rollwright.types.episode import Episode, split_of
from rollwright.types.errors import RunError
from rollwright.types.step import Batch, ResumeState, StepResult

_LONG_WAIT_SECONDS = 120.0
# Whoever sent the signal may follow it with SIGKILL, often after ten seconds.
_STOP_SECONDS = 8.0
_FAULT_CHECKPOINT_SECONDS = 3600.0


class TrainingLoop:
    def __init__(
        self,
        settings: Settings,
        tasks: Sequence[TaskData],
        runtime: ports.Runtime,
        journal: ports.Journal,
        reporter: ports.Reporter,
        resume_state: ResumeState,
        algorithm: Algorithm | None = None,
        preparer: ports.Preparer | None = None,
    ) -> None:
        algorithm = algorithm or load_algorithm(settings)
        self._settings, self._runtime, self._journal, self._reporter = settings, runtime, journal, reporter
        self._health = Health(reporter.note, {task.name: task.reward_weights for task in settings.tasks})
        self._rollouts = RolloutManager(settings, tasks, algorithm, runtime, journal, self._health, resume_state)
        self._scheduler = self._rollouts.scheduler
        self._schedule = LrSchedule.of(settings, self._scheduler.steps)
        self._learner_sync = LearnerSync(
            runtime, journal, resume_state, algorithm, self._scheduler.steps, settings.checkpoint_every
        )
        self._held_out = held_out_examples(tasks)
        self._evaluation: EvaluationPass | None = None
        self._look_ahead = LookAhead(settings, self._rollouts, preparer, self._evaluation_at)
        self._waits = Waits(runtime.now)
        self._fresh = resume_state.position.step == 0
        self._last_step_at = self._progress_at = runtime.now()
        if resume_state.evaluated != resume_state.position.step and not resume_state.unfinished:
            begun = any(split_of(name) == "eval" for name in resume_state.waiting)
            self._evaluation = self._evaluation_at(self._scheduler.version, begun)

    def run(self) -> bool:
        """False if it was asked to stop before the end."""
        with self._waits.counting():
            return self._run()

    def _run(self) -> bool:
        while True:
            self._learner_sync.save_if_due(stopping=False)
            self._advance()
            self._look_ahead.update(self._evaluation)
            if self._learner_sync.model_saved and not self._evaluation:
                return True
            now = self._runtime.now()
            self._report_wait(now)
            wake_at = min(self._rollouts.retry(), self._progress_at + _LONG_WAIT_SECONDS)
            with self._waits.waiting(self._waiting_for()):
                event = self._runtime.next_event(max(wake_at - now, 0.0))
            match event:
                case ports.Stop():
                    self._stop(_STOP_SECONDS)
                    return False
                case StepResult(fault=str(fault)) as result if self._learner_sync.caught_up:
                    self._on_event(result)
                    # With a checkpoint after it, a resume does not learn the skipped step from the journal.
                    self._stop(_FAULT_CHECKPOINT_SECONDS)
                    raise RunError(fault)
                case _ if event is not None:
                    self._on_event(event)

    def _stop(self, seconds: float) -> None:
        """Episodes that end from here on are not kept: a signal may have broken their environments."""
        sync, deadline = self._learner_sync, self._runtime.now() + seconds
        while sync.caught_up and sync.saved < sync.position.step and self._runtime.now() < deadline:
            sync.save_if_due(stopping=True)
            event = self._runtime.next_event(deadline - self._runtime.now())
            if isinstance(event, ports.LearnerEvent):
                self._on_event(event)

    def _advance(self) -> None:
        scheduler, rollouts = self._scheduler, self._rollouts
        while True:
            rollouts.start_admitted()
            if self._evaluation and scheduler.served == self._evaluation.step:
                self._evaluation.admit(rollouts.start)
            if not rollouts.finished:
                break
            self._on_group(rollouts.finished.pop(0))
        if scheduler.missing and (groups := rollouts.take()):
            self._learner_sync.add([group.episodes for group in groups])
        # An evaluation sees one version from start to end, so it holds the update back. All else goes on.
        if not (scheduler.missing or scheduler.done or self._learner_sync.batch or self._evaluation):
            step, groups = scheduler.version + 1, rollouts.close_step()
            if step == scheduler.steps and self._fresh:
                self._health.check_all("train")
            ids, numbers = [group.id for group in groups], [group.number for group in groups]
            lr, logged = self._schedule.at(step), rollouts.curriculum.log.take()
            self._learner_sync.finish_step(Batch(step=step, lr=lr, groups=ids, numbers=numbers, logged=logged))
        rollouts.start_admitted()

    def _on_event(self, event: ports.Event) -> None:
        match event:
            case ports.EpisodeScored(episode, retryable):
                self._rollouts.on_episode(episode, retryable)
            case ports.GroupScored(episodes):
                self._rollouts.on_group(episodes)
            case ports.Cancelled(tokens):
                self._rollouts.waste.cancelled_lengths.append(tokens)
            case ports.Restarted(cause, episodes):
                self._rollouts.waste.restarts += episodes
                self._reporter.note(cause)
            case ports.Notice(text):
                self._reporter.note(text)
            case ports.Serving(version) if version > self._scheduler.served:
                self._scheduler.served = version
                self._journal.add_serving(version)
            case ports.LearnerStarted() | StepResult() | ports.Saved() | ports.ModelSaved():
                if learned := self._learner_sync.on_event(event):
                    self._on_step(*learned)
                elif isinstance(event, ports.Saved | ports.ModelSaved):
                    self._rollouts.curriculum.memories.store()

    def _on_group(self, group: Group) -> None:
        self._progress_at = self._runtime.now()
        if group.split == "train":
            self._rollouts.offer(group)
        elif evaluation := self._evaluation:
            evaluation.finish(group)
            if evaluation.done:
                self._health.check_all("eval")
                metrics = {"step": evaluation.step, **outcomes(self._rollouts.settle_evaluation(evaluation.groups))}
                self._journal.add_evaluation(metrics)
                self._reporter.evaluation(metrics)
                self._evaluation = None

    def _on_step(self, result: StepResult, episodes: list[Episode]) -> None:
        self._scheduler.advance()
        now = self._runtime.now()
        metrics = result.metrics | outcomes(episodes) | trained_tokens(episodes, self._scheduler.version)
        metrics |= self._rollouts.end_step(episodes) | {"seconds": now - self._last_step_at}
        metrics |= symptoms(episodes, result.advantages) | self._waits.take()
        self._journal.add_step(metrics, result.advantages, result.busy)
        self._reporter.step(metrics)
        for note in result.notes:
            self._reporter.note(note)
        self._last_step_at = self._progress_at = now
        self._evaluation = self._evaluation_at(self._scheduler.version)

    def _evaluation_at(self, step: int, begun: bool = False) -> EvaluationPass | None:
        every = self._settings.eval_every
        due = begun or step in (0, self._scheduler.steps) or (every and step % every == 0)
        return EvaluationPass(step, self._held_out, self._settings.eval_samples) if due and self._held_out else None

    def _waiting_for(self) -> Wait | None:
        if not self._learner_sync.caught_up:
            return None
        if self._evaluation:
            return "evaluation" if self._evaluation.step else None
        if self._learner_sync.batch:
            return "learner"
        if self._scheduler.served < self._scheduler.version:
            return "weights"
        return "reward" if self._rollouts.scoring else "episodes"

    def _report_wait(self, now: float) -> None:
        if self._scheduler.steps and not self._learner_sync.caught_up:
            what = f"the learner is getting back to step {self._scheduler.version}"
        elif self._evaluation:
            what = f"evaluating, {self._evaluation.played} of {self._evaluation.total} episodes done"
        elif self._learner_sync.batch or self._scheduler.done:
            what = "learning" if self._learner_sync.batch else "saving the model"
        elif self._scheduler.served < self._scheduler.version:
            what = f"the samplers are loading version {self._scheduler.version}; {self._rollouts.describe()}"
        else:
            what = f"the step needs {self._scheduler.missing} more groups; {self._rollouts.describe()}"
        self._reporter.status(what)
        if now >= self._progress_at + _LONG_WAIT_SECONDS:
            self._progress_at = now
            self._reporter.note(f"Nothing has finished for {_LONG_WAIT_SECONDS:.0f} s: {what}.")
