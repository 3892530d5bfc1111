"""The training loops that Rollwright is compared with, after section 7.1 of the RollArt paper (arXiv 2512.22560).

Each drives the same runtime as the real loop, real or modelled, with the same examples, seeds and retries. Sync is
`sync_plus` on environments that step in lockstep: the runtime's port knows of whole episodes only, so the barrier
between turns is the environments' to keep.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count

from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import Settings
from rollwright.config.task import TaskData
from rollwright.orchestrator import ports
from rollwright.orchestrator.batch_builder import BatchBuilder
from rollwright.orchestrator.failures import Health
from rollwright.orchestrator.groups import Group
from rollwright.orchestrator.loop import TrainingLoop
from rollwright.orchestrator.metrics import trained_tokens
from rollwright.orchestrator.rollouts import RolloutManager
from rollwright.planner.simulation import Enough, Steps
from rollwright.types.episode import Metrics
from rollwright.types.step import Batch, Position, ResumeState, StepResult

ENDLESS = 1000
"""The `steps` of a run that is cut off long before its end, so that it never drains."""
_LONGEST_SILENCE_SECONDS = 7200.0


class Driver:
    """What the baselines have in common."""

    def __init__(
        self, settings: Settings, tasks: Sequence[TaskData], runtime: ports.Runtime, steps: Steps, start: Position
    ) -> None:
        settings = settings.model_copy(update={"spare_episodes": 0})  # No baseline plays spares.
        self.size, self.max_lag = settings.groups_per_step, settings.max_lag
        self.version = self.served = start.step
        self._settings, self._runtime, self._steps = settings, runtime, steps
        health = Health(steps.note, {task.name: task.reward_weights for task in settings.tasks})
        algorithm = load_algorithm(settings)
        self._batch_builder = BatchBuilder(algorithm)
        self._rollouts = RolloutManager(settings, tasks, algorithm, runtime, steps, health, ResumeState(position=start))
        self.finished = self._rollouts.finished
        self._numbers = count(start.reached)
        self._learning: list[Group] = []
        self._last_step_at = runtime.now()
        while not isinstance(self._next_event(), ports.LearnerStarted):
            pass

    def start_batch(self) -> None:
        for _ in range(self.size):
            self._rollouts.start(self._rollouts.curriculum.group(next(self._numbers)))

    def take_batch(self) -> list[Group]:
        """Waits for a batch of finished groups, and takes the oldest."""
        self.wait(lambda: len(self.finished) >= self.size)
        self.finished.sort(key=lambda group: group.number)
        return [self.finished.pop(0) for _ in range(self.size)]

    def learn(self, groups: list[Group]) -> None:
        self._learning = groups
        self._runtime.learn(
            self._batch_builder.add([group.episodes for group in groups]) + self._batch_builder.close_step()
        )

    def update(self) -> None:
        """Returns once the samplers have the new weights."""
        step = self.start_update()
        self.wait(lambda: self.served == step)

    def start_update(self) -> int:
        ids, numbers = [group.id for group in self._learning], [group.number for group in self._learning]
        self._runtime.finish_step(Batch(step=self.version + 1, lr=self._settings.lr, groups=ids, numbers=numbers))
        return self.version + 1

    def wait(self, until: Callable[[], bool]) -> None:
        while not until():
            match self._next_event():
                case ports.EpisodeScored(episode, retryable):
                    self._rollouts.on_episode(episode, retryable)
                case ports.GroupScored(episodes):
                    self._rollouts.on_group(episodes)
                case ports.Serving(version):
                    self.served = version
                case ports.Restarted(cause):
                    raise RuntimeError(f"The baselines do not outlive their workers. {cause}")
                case StepResult(metrics):
                    self._on_step(metrics)

    def _next_event(self) -> ports.Event:
        deadline = self._runtime.now() + _LONGEST_SILENCE_SECONDS
        while (now := self._runtime.now()) < deadline:
            event = self._runtime.next_event(max(min(self._rollouts.retry(), deadline) - now, 0.0))
            if event is not None:
                return event
        raise TimeoutError(f"Nothing happened for {_LONGEST_SILENCE_SECONDS:.0f} s: {self._rollouts.describe()}.")

    def _on_step(self, metrics: Metrics) -> None:
        self.version += 1
        now, episodes = self._runtime.now(), [episode for group in self._learning for episode in group.episodes]
        metrics = metrics | trained_tokens(episodes, self.version) | self._rollouts.end_step(episodes)
        self._steps.step(metrics | {"seconds": now - self._last_step_at})
        self._last_step_at = now


def sync_plus(driver: Driver) -> None:
    """Samples a batch, then trains on it."""
    while True:
        driver.start_batch()
        driver.learn(driver.take_batch())
        driver.update()


def one_off(driver: Driver) -> None:
    """Trains on the last complete batch while the next is sampled. The weights change between batches."""
    driver.start_batch()
    batch = driver.take_batch()
    while True:
        driver.start_batch()
        driver.learn(batch)
        batch = driver.take_batch()
        driver.update()


def areal_style(driver: Driver) -> None:
    """Starts up to `max_lag` batches ahead of the samplers' weights, and trains on whichever groups end first."""
    started = driver.served

    def admit_until(done: Callable[[], bool]) -> None:
        nonlocal started
        while True:
            while started <= driver.served + driver.max_lag:
                driver.start_batch()
                started += 1
            if done():
                return
            served = driver.served
            driver.wait(lambda: done() or driver.served > served)  # noqa: B023

    while True:
        admit_until(lambda: len(driver.finished) >= driver.size)
        driver.learn(driver.take_batch())
        step = driver.start_update()
        admit_until(lambda: driver.version == step)  # noqa: B023


LOOPS = {"Sync": sync_plus, "Sync+": sync_plus, "One-off": one_off, "AReaL-style": areal_style}


def warm_up_steps(system: str, max_lag: int) -> int:
    """The steps whose episodes all start at once, when a run begins. Only later ones are like the steady state."""
    return {"Sync": 0, "Sync+": 0, "One-off": 1}.get(system, max_lag + 1)


def lead(system: str, max_lag: int) -> int:
    """How many batches early to start, so that all systems' timed steps wait for the same episodes."""
    return warm_up_steps(system, max_lag) + (system == "One-off")  # Its step waits for the batch after its own.


def run(
    system: str,
    settings: Settings,
    tasks: Sequence[TaskData],
    runtime: ports.Runtime,
    steps: Steps,
    start: Position = Position(),  # noqa: B008
) -> list[Metrics]:
    """Runs "Rollwright" or one of `LOOPS` until `steps` has enough. What is under way then is left so."""
    with suppress(Enough):
        if system == "Rollwright":
            TrainingLoop(settings, tasks, runtime, steps, steps, ResumeState(position=start)).run()
        else:
            LOOPS[system](Driver(settings, tasks, runtime, steps, start))
    return steps.metrics
