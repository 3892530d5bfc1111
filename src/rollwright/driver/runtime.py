"""The `Runtime` of a real run: worker processes, on this machine or on a Ray cluster.

`TaskPools` runs the user's code, `SamplerPool` the samplers and `LearnerClient` the learner.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from secrets import token_hex
from typing import Any, Literal, Protocol, Self, TypeVar

from msgspec.structs import replace

from rollwright.algorithms.algorithm import BUILT_INS, Objective
from rollwright.config.optimizer import OptimizerSettings
from rollwright.config.pools import Pool, learner_pools, pools_of, with_defaults, with_fallbacks
from rollwright.config.settings import Settings
from rollwright.config.task import Task, TaskCode
from rollwright.driver.reward_models import device_notes, with_reward_models
from rollwright.learner.client import LearnerClient, TurnTakingClient
from rollwright.learner.messages import pack_objective, pack_optimizer
from rollwright.monitor.progress import Progress
from rollwright.orchestrator.ports import EpisodeScored, Event, GroupScored, Preparer, Stop
from rollwright.rollout.admission import Admission
from rollwright.rollout.pools import AgentPool, GroupScoring, RewardPool
from rollwright.rollout.preparation import Preparation
from rollwright.sampler.pool import SamplerPool
from rollwright.sampler.protocol import Routes
from rollwright.store.manifest import secrets_of
from rollwright.store.storage import Storage
from rollwright.types.episode import Episode, EpisodeId, EpisodeJob, Span, TrainEpisode
from rollwright.types.life import HeldOutScore
from rollwright.types.request import ChatSpec, Endpoint
from rollwright.types.step import Batch, Position, StepResult
from rollwright.utils.redaction import hide_in_error, public_messages
from rollwright.weights.store import RayWeightStore, WeightStoreSpec
from rollwright.workers.context import RuntimeContext
from rollwright.workers.jobs import AGENT_WORKER, REWARD_WORKER, LoadTasks, RolloutDone, ScoreGroup
from rollwright.workers.local import Launcher, LocalLauncher
from rollwright.workers.worker import Workers

T = TypeVar("T")

_LONG_WAIT_SECONDS = 120.0


class _Rewards(Protocol):
    ready: bool

    def load(self, setup: LoadTasks) -> None: ...

    def submit(self, work: RolloutDone | ScoreGroup) -> None: ...


class TaskPools:
    """The pools that run the user's code, and which of them each task goes to."""

    def __init__(
        self,
        workers: Workers,
        launcher: Launcher,
        counts: Mapping[str, int],
        tasks: Sequence[Task],
        code: Sequence[TaskCode],
        emit: Callable[[Event], None],
    ) -> None:
        self._workers, self._launcher, self._counts, self._emit = workers, launcher, counts, emit
        self._remote = ExitStack()
        self._groups = GroupScoring(self._submit_group, emit)
        self._code = {task.name: task for task in code}
        self._packed = {task.name: launcher.pack(task) for task in tasks}
        scored = {task.name for task in code if task.rewards or task.group_rewards}
        self._plays_in = self._rotations(tasks, "agent")
        self._scored_in = {task: pools for task, pools in self._rotations(tasks, "reward").items() if task in scored}
        self._agents = {
            name: AgentPool(workers, launcher.launch_for(name, AGENT_WORKER), counts[name], self._played)
            for name in set().union(*self._plays_in.values())
        }
        agents = {task: deque(self._agents[name] for name in names) for task, names in self._plays_in.items()}
        self._admission = Admission(self._code, agents, emit)
        self.preparation = Preparation(self._code, agents, emit)
        self._rewards = {name: self._reward_pool(name) for name in set().union(*self._scored_in.values())}

    @property
    def ready(self) -> bool:
        return all(pool.ready for pool in self._pools().values())

    def load(self, model: ChatSpec | Endpoint) -> None:
        """A pool gets only its own tasks, since it may lack the packages of the others."""
        for name, pool in self._pools().items():
            pool.load(LoadTasks([self._packed[task] for task in self._tasks_of(name)], model))

    def close(self) -> None:
        self._remote.close()

    def route(self, routes: Routes) -> None:
        for pool in self._agents.values():
            pool.route(routes)

    def start_rollout(self, job: EpisodeJob, route: str) -> None:
        self._admission.start(job, route)

    def cancel(self, episode_id: str) -> None:
        self._admission.cancel(episode_id)

    def score_group(self, episodes: list[Episode]) -> None:
        if self._code[episodes[0].task].group_rewards:
            self._groups.start(episodes)
        else:
            self._emit(GroupScored(episodes))

    def _submit_group(self, episodes: list[Episode]) -> None:
        self._rewards[_next(self._scored_in[episodes[0].task])].submit(ScoreGroup(episodes))

    def _played(self, message: RolloutDone | Event) -> None:
        if isinstance(message, RolloutDone):
            self._rewards[_next(self._scored_in[message.episode.task])].submit(message)
        else:
            self._emit(message)

    def _scored(self, event: Event) -> None:
        if isinstance(event, GroupScored):
            self._groups.on_answer(event.episodes)
            return
        if isinstance(event, EpisodeScored) and (timeline := event.episode.timeline):
            played = max(span.end for span in timeline)
            timeline.append(Span("reward", played, max(played, time.time())))
        self._emit(event)

    def _pools(self) -> dict[str, AgentPool | _Rewards]:
        return {**self._agents, **self._rewards}

    def _tasks_of(self, name: str) -> list[str]:
        return [task for task, pools in [*self._plays_in.items(), *self._scored_in.items()] if name in pools]

    def _rotations(self, tasks: Sequence[Task], kind: Literal["agent", "reward"]) -> dict[str, deque[str]]:
        """For each task, the pools that take its jobs in rotation. A pool appears once for each of its workers."""
        pools, rotations = self._launcher.pools, {}
        for task, names in pools_of(tasks, pools, kind).items():
            placed = {next(filter(self._counts.get, with_fallbacks(name, pools))): None for name in names}
            rotations[task] = deque(name for name in placed for _ in range(self._counts[name]))
        return rotations

    def _reward_pool(self, name: str) -> _Rewards:
        code = {task: self._code[task] for task in self._tasks_of(name)}
        pool = self._launcher.pools[name]
        if pool.url or pool.backend == "serve":
            from rollwright.remote.pool import open_remote_pool  # slow to import

            remote = open_remote_pool(self._workers, self._launcher, name, code, self._scored)
            return self._remote.enter_context(closing(remote))
        return RewardPool(
            self._workers, self._launcher.launch_for(name, REWARD_WORKER), self._counts[name], code, self._scored
        )


def _next(rotation: deque[str]) -> str:
    rotation.rotate()
    return rotation[0]


class WorkerRuntime:
    def __init__(
        self,
        settings: Settings,
        code: Sequence[TaskCode],
        storage: Storage | None = None,
        *,
        with_model: bool = True,
        objective: Objective | None = None,
        reward_commits: Mapping[str, str] | None = None,
    ) -> None:
        """With no `storage` there is no training."""
        settings = with_reward_models(settings, code, reward_commits)
        self.notes: list[str] = []
        self._settings, self._code, self._storage, self._with_model = settings, code, storage, with_model
        self._objective = pack_objective(objective) if objective else None
        self._optimizer = pack_optimizer(settings.optimizer) if storage else OptimizerSettings()
        self._secrets = secrets_of(settings)
        self._workers = Workers()
        self._events: deque[Event] = deque()
        self._learner: LearnerClient | None = None
        self._samplers: SamplerPool | None = None

    def __enter__(self) -> Self:
        settings, emit, pools = self._settings, self._events.append, self._pools()
        with ExitStack() as stack:
            stack.push(lambda _kind, error, _traceback: hide_in_error(error))
            launcher: Launcher
            if settings.runtime == "ray":
                from rollwright.workers.ray.launcher import RayLauncher  # slow to import

                launcher = stack.enter_context(RayLauncher(pools, settings.tasks))
            else:
                launcher = LocalLauncher(pools)
            counts, self.notes = launcher.plan()
            self.notes += device_notes(launcher.pools)
            without_code: dict[str, Any] = {
                "tasks": [],
                "callbacks": None,
                "optimizer": self._optimizer,
                **dict.fromkeys(BUILT_INS),
            }
            self._run_context = RuntimeContext(
                settings=settings.model_copy(update=without_code),
                tasks=settings.tasks,
                objective=self._objective,
                workers=self._workers,
                launcher=launcher,
                storage=self._storage,
                emit=emit,
                route=lambda routes: self._tasks.route(routes),
                notes=self.notes,
            )
            # Entered before the workers start, and so left after they have ended.
            files = stack.enter_context(ExitStack())
            stack.callback(self._workers.close)
            if self._with_model:
                self._start_model(counts, files)
            self._tasks = self._start_task_pools(counts)
            stack.callback(self._tasks.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        hide_in_error(error)
        self._stack.close()

    @property
    def preparer(self) -> Preparer:
        return self._tasks.preparation

    def wait_for_tokenizer(self) -> ChatSpec:
        """The weights go on loading, while the caller checks its prompts."""
        return self._wait_for("the tokenizer", lambda: self._run_context.chat)

    def wait_for_model(self) -> int:
        """Returns the most tokens that every sampler can hold."""
        self._wait_for("the learner to load", lambda: not self._learner or self._learner.loaded)
        return self._wait_for("the samplers to load", lambda: self._samplers.context if self._samplers else None)

    def load_tasks(self, model: ChatSpec | Endpoint) -> None:
        self._tasks.load(model)
        self._wait_for("the workers to import the tasks' code", lambda: self._tasks.ready)
        self._run_context.running = True

    def request_stop(self) -> None:
        """Safe in a signal handler."""
        self._events.appendleft(Stop())  # Ahead of the failures that the same signal may cause.
        self._workers.call_soon(lambda: None)

    def start_rollouts(self, jobs: list[EpisodeJob]) -> None:
        sizes = Counter(job.group for job in jobs)
        for job in jobs:
            route = self._samplers.assign(job.group, job.task, sizes[job.group]) if self._samplers else ""
            self._tasks.start_rollout(job, route)

    def cancel(self, episode_ids: list[str]) -> None:
        for episode_id in episode_ids:
            self._tasks.cancel(episode_id)
            if self._samplers:  # An episode is cancelled only with all that its group has under way.
                self._samplers.release(EpisodeId.parse(episode_id).group)

    def score_group(self, episodes: list[Episode]) -> None:
        if self._samplers:
            self._samplers.release(episodes[0].group, episodes)
        self._tasks.score_group(episodes)

    def learn(self, groups: list[list[TrainEpisode]]) -> None:
        assert self._learner
        self._learner.learn(groups)

    def finish_step(self, batch: Batch) -> None:
        assert self._learner and self._samplers
        self._learner.finish_step(batch.lr, self._samplers.probe(batch.step - 1))

    def checkpoint(self, position: Position) -> None:
        assert self._learner
        self._learner.checkpoint(position)

    def save_model(self) -> None:
        assert self._learner
        self._learner.save_model()

    def save_best(self, score: HeldOutScore) -> None:
        assert self._learner
        self._learner.save_best(score)

    def next_event(self, timeout: float) -> Event | None:
        deadline = self.now() + timeout
        while not self._events and (left := deadline - self.now()) > 0:
            self._workers.handle_next(left)
        event = self._events.popleft() if self._events else None
        if isinstance(event, StepResult) and self._samplers:
            return replace(event, metrics=event.metrics | self._samplers.metrics())
        if isinstance(event, EpisodeScored):
            return replace(event, episode=_with_public_text(event.episode))
        if isinstance(event, GroupScored):
            return replace(event, episodes=[_with_public_text(episode) for episode in event.episodes])
        return event

    def now(self) -> float:
        return time.monotonic()

    def _pools(self) -> dict[str, Pool]:
        settings = self._settings
        return with_defaults(settings.pools, settings.tasks, sampling=self._with_model, learning=bool(self._storage))

    def _start_task_pools(self, counts: dict[str, int]) -> TaskPools:
        launcher, emit = self._run_context.launcher, self._run_context.emit
        return TaskPools(self._workers, launcher, counts, self._settings.tasks, self._code, emit)

    def _start_model(self, counts: dict[str, int], files: ExitStack) -> None:
        """Makes `_samplers` and, in training, `_learner`. `files` is closed once their workers have ended."""
        run_context, pools = self._run_context, self._run_context.launcher.pools
        learner = next(filter(counts.get, learner_pools(pools)), "")
        samplers = {name: counts[name] for name, pool in pools.items() if pool.kind == "sampler"}
        if samplers and not run_context.settings.precision:
            # Left to themselves, workers with and without a GPU would choose differently.
            deciding = [pools[learner]] if learner else [pools[name] for name in samplers]
            precision = "bf16" if any(pool.gpus or pool.url for pool in deciding) else "fp32"
            run_context.settings = run_context.settings.model_copy(update={"precision": precision})
        if not self._storage:
            self._samplers = SamplerPool(run_context, samplers or {learner: 1}, None)
            return
        if samplers or self._settings.runtime == "ray":
            run_context.scratch = files.enter_context(self._storage.folder.scratch())
        self._samplers = SamplerPool(run_context, samplers, self._make_weight_store(files) if samplers else None)
        client = TurnTakingClient if any(pool.takes_turns for pool in pools.values()) else LearnerClient
        self._learner = client(run_context, learner, self._samplers)

    def _make_weight_store(self, files: ExitStack) -> WeightStoreSpec:
        if (self._settings.weight_store or self._settings.runtime) == "ray":
            spec = WeightStoreSpec("ray", f"rollwright-weights-{token_hex(8)}")
            files.callback(RayWeightStore.create(spec.where).close)
            return spec
        assert self._run_context.scratch
        return WeightStoreSpec("folder", str(self._run_context.scratch / "weights"))

    def _wait_for(self, what: str, result: Callable[[], T | None]) -> T:
        """The deadline is the worker's own: one that is stuck is killed, which raises here."""
        started = noted = self.now()
        while not (value := result()):
            self._workers.handle_next(_LONG_WAIT_SECONDS / 10)
            if self.now() - noted > _LONG_WAIT_SECONDS:
                noted = self.now()
                Progress(None, 0).note(f"Still waiting for {what}, after {noted - started:.0f} s.")
        return value


def _with_public_text(episode: Episode) -> Episode:
    shown = public_messages(episode.reason, episode.output, episode.logged)
    return replace(episode, **shown) if shown else episode
