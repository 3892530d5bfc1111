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
from rollwright.orchestrator.life import Callbacks, RunLife
from rollwright.orchestrator.look_ahead import LookAhead
from rollwright.orchestrator.metrics import Wait, Waits, held_out_outcomes, outcomes, symptoms, trained_tokens
from rollwright.orchestrator.rollouts import RolloutManager
from rollwright.types.episode import Episode, split_of
from rollwright.types.errors import RunError
from rollwright.types.step import Batch, ResumeState, StepResult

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
        callbacks: Callbacks | None = None,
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
        self.life = RunLife(settings, self._scheduler.steps, resume_state, callbacks or {}, journal, reporter.note)
        self._winding_up = False
        self._held_out = held_out_examples(tasks)
        self._evaluation: EvaluationPass | None = None
        self._look_ahead = LookAhead(settings, self._rollouts, preparer, self._evaluation_at)
        self._waits = Waits(runtime.now)
        self._fresh = resume_state.position.step == 0
        self._last_step_at = runtime.now()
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
            self._follow_life()
            self._look_ahead.update(self._evaluation)
            if self._learner_sync.model_saved and not self._holding_update:
                return True
            now = self._runtime.now()
            self._report_wait()
            wake_at = min(self._rollouts.retry(), self._rollouts.watch.due_at)
            with self._waits.waiting(self._waiting_for()):
                event = self._runtime.next_event(max(wake_at - now, 0.0))
            match event:
                case ports.Stop():
                    self._stop(_STOP_SECONDS)
                    if self.life.failure:
                        self._reporter.note(str(self.life.failure))
                    return False
                case StepResult(fault=str(fault)) as result if self._learner_sync.caught_up:
                    self._on_event(result)
                    # With a checkpoint after it, a resume does not learn the skipped step from the journal.
                    self._stop(_FAULT_CHECKPOINT_SECONDS)
                    raise RunError(fault)
                case _ if event is not None:
                    self._on_event(event)

    @property
    def _holding_update(self) -> bool:
        """An evaluation sees one version from start to end, and that version may then be kept. All else goes on."""
        return bool(self._evaluation or self.life.unsaved_best)

    def _follow_life(self) -> None:
        life = self.life
        if life.failure:
            self._stop(_FAULT_CHECKPOINT_SECONDS)
            raise life.failure
        if life.end and not self._winding_up:
            self._winding_up = True
            self._learner_sync.end_here()
            spare = self._rollouts.abandon("The run ended early.")
            kept = f" Finished groups that will be trained on only if it goes on: {spare}." if spare else ""
            self._reporter.note(life.end.message + kept)
        if life.end or life.unsaved_best:
            self._learner_sync.save_if_due(stopping=False, best=life.unsaved_best)

    def _stop(self, seconds: float) -> None:
        """Episodes that end from here on are not kept: a signal may have broken their environments."""
        sync, deadline = self._learner_sync, self._runtime.now() + seconds
        while sync.caught_up and self._runtime.now() < deadline:
            if sync.saved >= sync.position.step and not self.life.unsaved_best:
                return
            sync.save_if_due(stopping=True, best=self.life.unsaved_best)
            event = self._runtime.next_event(deadline - self._runtime.now())
            if isinstance(event, ports.LearnerEvent):
                self._on_event(event)

    def _advance(self) -> None:
        scheduler, rollouts = self._scheduler, self._rollouts
        while True:
            if self.life.goes_on:
                rollouts.start_admitted()
            if self._evaluation and scheduler.served == self._evaluation.step:
                self._evaluation.admit(rollouts.start)
            if not rollouts.finished:
                break
            self._on_group(rollouts.finished.pop(0))
        if not self.life.goes_on:
            return
        if scheduler.missing and (groups := rollouts.take()):
            self._learner_sync.add([group.episodes for group in groups])
        if not (scheduler.missing or scheduler.done or self._learner_sync.batch or self._holding_update):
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
                self._rollouts.on_restart(episodes)
                self._reporter.note(cause)
            case ports.Notice(text):
                self._reporter.note(text)
            case ports.Serving(version) if version > self._scheduler.served:
                self._scheduler.served = version
                self._journal.add_serving(version)
            case ports.BestSaved(score):
                self.life.on_best_saved(score)
            case ports.LearnerStarted() | StepResult() | ports.Saved() | ports.ModelSaved():
                if learned := self._learner_sync.on_event(event):
                    self._on_step(*learned)
                elif isinstance(event, ports.Saved | ports.ModelSaved):
                    self._rollouts.curriculum.memories.store()

    def _on_group(self, group: Group) -> None:
        if group.split == "train":
            self._rollouts.offer(group)
        elif evaluation := self._evaluation:
            evaluation.finish(group)
            if evaluation.done:
                self._health.check_all("eval")
                episodes = self._rollouts.settle_evaluation(evaluation.groups)
                metrics = {"step": evaluation.step, **held_out_outcomes(episodes)}
                self._journal.add_evaluation(metrics)
                self._reporter.evaluation(metrics)
                self._evaluation = None
                self.life.on_evaluation(metrics)

    def _on_step(self, result: StepResult, episodes: list[Episode]) -> None:
        self._scheduler.advance()
        now = self._runtime.now()
        metrics = result.metrics | outcomes(episodes) | trained_tokens(episodes, self._scheduler.version)
        metrics |= self._rollouts.end_step(episodes) | {"seconds": now - self._last_step_at}
        metrics |= symptoms(episodes, result.advantages) | self._waits.take()
        if observation := self._rollouts.watch.end_step(self._scheduler.version):
            self._reporter.observation(observation)
        self._journal.add_step(metrics, result.advantages, result.busy)
        self._reporter.step(metrics)
        for note in result.notes:
            self._reporter.note(note)
        self.life.on_step(metrics)
        self._last_step_at = now
        self._evaluation = self._evaluation_at(self._scheduler.version)

    def _evaluation_at(self, step: int, begun: bool = False) -> EvaluationPass | None:
        every = self._settings.eval_every
        due = begun or step in (0, self.life.last_step) or (every and step % every == 0)
        return EvaluationPass(step, self._held_out, self._settings.eval_samples) if due and self._held_out else None

    def _waiting_for(self) -> Wait | None:
        if not self._learner_sync.caught_up:
            return None
        if self._holding_update:
            return "evaluation" if self._scheduler.version else None
        if self._learner_sync.batch:
            return "learner"
        if self._scheduler.served < self._scheduler.version:
            return "weights"
        return "reward" if self._rollouts.scoring else "episodes"

    def _report_wait(self) -> None:
        if self._scheduler.steps and not self._learner_sync.caught_up:
            what = f"the learner is getting back to step {self._scheduler.version}"
        elif self._evaluation:
            what = f"evaluating, {self._evaluation.played} of {self._evaluation.total} episodes done"
        elif self._learner_sync.batch or self._scheduler.done or self.life.end or self.life.unsaved_best:
            what = "learning" if self._learner_sync.batch else "saving the model"
        elif self._scheduler.served < self._scheduler.version:
            what = f"the samplers are loading version {self._scheduler.version}; {self._rollouts.describe()}"
        else:
            what = f"the step needs {self._scheduler.missing} more groups; {self._rollouts.describe()}"
        self._reporter.status(what)
        if observation := self._rollouts.long_wait(what, evaluating=bool(self._evaluation)):
            self._reporter.observation(observation)
