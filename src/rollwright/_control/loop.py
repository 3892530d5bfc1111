"""The training loop: start what may start, learn from what has finished, wait for the next event."""

from collections import Counter
from collections.abc import Sequence

from rollwright._config.loaded import TaskData
from rollwright._config.settings import Settings
from rollwright._control.evaluation import Evaluation
from rollwright._control.examples import held_out_examples, step_sizes, training_examples
from rollwright._control.groups import Group
from rollwright._control.health import Health
from rollwright._control.ports import EpisodeScored, GroupScored, Journal, Reporter, Runtime
from rollwright._control.scheduler import Scheduler
from rollwright._control.summary import outcomes, trained_tokens
from rollwright._records.episode import Episode
from rollwright._records.step import StepResult

_LONG_WAIT_SECONDS = 120.0


class TrainingLoop:
    def __init__(
        self, settings: Settings, tasks: Sequence[TaskData], runtime: Runtime, journal: Journal, reporter: Reporter
    ) -> None:
        self._settings, self._runtime, self._journal, self._reporter = settings, runtime, journal, reporter
        self._scheduler = Scheduler(step_sizes(settings, tasks), settings.max_lag)
        self._examples = training_examples(tasks, settings.seed, by_epoch=settings.epochs is not None)
        self._held_out = [(task.name, example) for task in tasks for example in held_out_examples(task)]
        self._health = Health(reporter.note, {task.name: task.reward_weights for task in settings.tasks})
        self._running: dict[str, Group] = {}
        self._finished: dict[int, Group] = {}
        self._batch: list[Episode] = []
        self._evaluation: Evaluation | None = None
        self._updating = False
        self._last_step_at = runtime.now()

    def run(self) -> None:
        self._evaluate_if_due()
        while self._evaluation or not self._scheduler.done:
            self._start_groups()
            self._feed_learner()
            self._reporter.status(self._waiting_for())
            match self._runtime.next_event(_LONG_WAIT_SECONDS):
                case EpisodeScored(episode):
                    self._on_episode(episode)
                case GroupScored(episodes):
                    self._on_group(episodes)
                case StepResult() as result:
                    self._on_step(result)
                case None:
                    self._reporter.note(f"Nothing has finished for {_LONG_WAIT_SECONDS:.0f} s: {self._waiting_for()}.")
        self._health.check_all("train")

    def _start_groups(self) -> None:
        settings = self._settings
        groups = self._evaluation.admit() if self._evaluation else []
        for number in self._scheduler.admit():
            task, example = next(self._examples)
            size = settings.group_size
            groups.append(Group(id=f"g{number}", number=number, split="train", task=task, example=example, size=size))
        for group in groups:
            self._running[group.id] = group
            self._health.started(group)
            temperature = settings.held_out_temperature if group.split == "eval" else settings.temperature
            self._runtime.play(group.jobs(settings.seed, temperature))

    def _feed_learner(self) -> None:
        if groups := [self._finished.pop(number).episodes for number in self._scheduler.take()]:
            self._batch += [episode for group in groups for episode in group]
            self._runtime.learn(groups)
        # An evaluation sees one version from start to end, so it holds the update back. All else goes on.
        if not (self._scheduler.missing or self._updating or self._evaluation):
            self._updating = True
            self._runtime.finish_step(self._scheduler.version + 1)

    def _on_episode(self, episode: Episode) -> None:
        group = self._running[episode.group]
        if self._evaluation and group.split == "eval":
            episode.step = self._evaluation.step
        self._journal.add_episode(episode, group.split)
        if group.add(episode):
            self._runtime.score_group(group.episodes)

    def _on_group(self, episodes: list[Episode]) -> None:
        group = self._running.pop(episodes[0].group)
        for before, after in zip(group.episodes, episodes, strict=True):
            if after is not before:
                self._journal.rescore(after)
        group.episodes = episodes
        self._health.finished(group)
        if group.split == "train":
            self._finished[group.number] = group
            self._scheduler.finish(group.number, group.oldest_version())
        elif evaluation := self._evaluation:
            evaluation.finish(group)
            if evaluation.done:
                self._health.check_all("eval")
                metrics = {"step": evaluation.step, **outcomes(evaluation.episodes)}
                self._journal.add_evaluation(metrics)
                self._reporter.evaluation(metrics)
                self._evaluation = None

    def _on_step(self, result: StepResult) -> None:
        self._scheduler.advance()
        now = self._runtime.now()
        metrics = result.metrics | outcomes(self._batch) | trained_tokens(self._batch, self._scheduler.version)
        metrics["seconds"] = now - self._last_step_at
        self._journal.add_step(metrics, result.advantages)
        self._reporter.step(metrics)
        for note in result.notes:
            self._reporter.note(note)
        self._batch, self._updating, self._last_step_at = [], False, now
        self._evaluate_if_due()

    def _evaluate_if_due(self) -> None:
        step, every = self._scheduler.version, self._settings.eval_every
        if self._held_out and (step == 0 or self._scheduler.done or (every and step % every == 0)):
            self._evaluation = Evaluation(step, self._held_out, self._settings.eval_samples)

    def _waiting_for(self) -> str:
        if self._evaluation:
            return f"evaluating, {len(self._evaluation.episodes)} of {self._evaluation.total} episodes done"
        if self._updating:
            return "learning"
        tasks = Counter(group.task for group in self._running.values())
        playing = ", ".join(f"{count} of {task}" for task, count in tasks.items())
        return f"the step needs {self._scheduler.missing} more groups; under way: {playing}"
