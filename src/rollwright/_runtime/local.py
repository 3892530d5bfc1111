"""Runs the workers as processes on this machine."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self, TypeVar

from rollwright._config.loaded import TaskCode
from rollwright._config.settings import Pool, Settings
from rollwright._control.ports import Event, GroupScored, Stop
from rollwright._records.episode import Episode, EpisodeJob
from rollwright._records.machine import usable_cores
from rollwright._records.sampling import ChatSpec, Endpoint
from rollwright._records.step import Batch, Position
from rollwright._runtime.agent_pool import AgentPool
from rollwright._runtime.messages import LoadTasks, Played, ScoreGroup
from rollwright._runtime.model_host import ModelHost
from rollwright._runtime.model_messages import ModelLoaded
from rollwright._runtime.process import MODEL_ENVIRONMENT, WorkerProcess
from rollwright._runtime.progress import Progress
from rollwright._runtime.reward_pool import RewardPool
from rollwright._runtime.sampler_line import Address, Routes
from rollwright._runtime.storage import Storage
from rollwright._runtime.task_serving import pack_task
from rollwright._runtime.workers import Launch, Workers

T = TypeVar("T")

_ROUTE = "model"
_LONG_WAIT_SECONDS = 120.0


class LocalRuntime:
    def __init__(self, settings: Settings, code: Sequence[TaskCode], storage: Storage | None = None) -> None:
        """With no `storage` there is no training."""
        self._settings, self._storage = settings, storage
        self._code = {task.name: task for task in code}
        self._packed_tasks = [pack_task(task) for task in settings.tasks]
        self._workers = Workers()
        self._events: deque[Event] = deque()
        self._model: ModelHost | None = None
        self._agents: dict[str, AgentPool] = {}
        self._rewards: RewardPool | None = None
        self._pool_of = {task.name: task.pool for task in settings.tasks}
        self._turns: deque[str] = deque()
        """The agent pools, each once for each of its workers, for tasks that name none."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.close()

    def start(self) -> ChatSpec:
        """Returns as soon as the tokenizer is read. The weights go on loading, while the caller checks its prompts."""
        launch = partial(WorkerProcess, "model", environment=MODEL_ENVIRONMENT)
        model = ModelHost(self._workers, launch, self._settings, self._storage, self._emit, self._serve)
        self._model = model
        self.start_without_model()
        return self._wait_for("the tokenizer", lambda: model.chat)

    def start_without_model(self) -> None:
        pools, default = self._settings.pools, max(1, min(8, usable_cores() // 2))
        agents = {name: pool for name, pool in pools.items() if pool.kind == "agent"}
        for name, pool in (agents or {"": Pool(kind="agent", replicas=default)}).items():
            self._agents[name] = AgentPool(self._workers, _launch(pool), pool.replicas, self._emit)
            self._turns += [name] * pool.replicas
        if any(task.rewards or task.group_rewards for task in self._code.values()):
            rewards = [pool for pool in pools.values() if pool.kind == "reward"]
            pool = rewards[0] if rewards else Pool(kind="reward")
            replicas = sum(pool.replicas for pool in rewards) or max(2, default)
            self._rewards = RewardPool(self._workers, _launch(pool), replicas, self._code, self._emit)

    def wait_for_model(self) -> ModelLoaded:
        return self._wait_for("the model's weights", lambda: self._host.loaded)

    def load_tasks(self, model: ChatSpec | Endpoint) -> None:
        pools: list[AgentPool | RewardPool] = [*self._agents.values(), *filter(None, [self._rewards])]
        for pool in pools:
            pool.load(LoadTasks(self._packed_tasks, model))
        self._wait_for("the workers to import the tasks' code", lambda: all(pool.ready for pool in pools))
        if self._model:
            self._model.restarts = True

    def request_stop(self) -> None:
        """Safe in a signal handler."""
        self._events.appendleft(Stop())  # Ahead of the failures that the same signal may cause.
        self._workers.call_soon(lambda: None)

    def play(self, jobs: list[EpisodeJob]) -> None:
        for job in jobs:
            self._turns.rotate()
            self._agents[self._pool_of[job.task] or self._turns[0]].play(job, _ROUTE)

    def cancel(self, episode_ids: list[str]) -> None:
        for pool in self._agents.values():
            for episode_id in episode_ids:
                pool.cancel(episode_id)

    def score_group(self, episodes: list[Episode]) -> None:
        if self._rewards and self._code[episodes[0].task].group_rewards:
            self._rewards.submit(ScoreGroup(episodes))
        else:
            self._events.append(GroupScored(episodes))

    def learn(self, groups: list[list[Episode]]) -> None:
        self._host.learn(groups)

    def finish_step(self, batch: Batch) -> None:
        self._host.finish_step(batch.lr)

    def checkpoint(self, position: Position) -> None:
        self._host.checkpoint(position)

    def save_model(self) -> None:
        self._host.save_model()

    def next_event(self, timeout: float) -> Event | None:
        deadline = self.now() + timeout
        while not self._events and (left := deadline - self.now()) > 0:
            self._workers.handle_next(left)
        return self._events.popleft() if self._events else None

    def now(self) -> float:
        return time.monotonic()

    @property
    def _host(self) -> ModelHost:
        assert self._model
        return self._model

    def _emit(self, message: Played | Event) -> None:
        if isinstance(message, Played):
            assert self._rewards
            self._rewards.submit(message)
        else:
            self._events.append(message)

    def _serve(self, address: Address | None) -> None:
        for pool in self._agents.values():
            pool.route(Routes({_ROUTE: address} if address else {}))

    def _wait_for(self, what: str, result: Callable[[], T | None]) -> T:
        """The deadline is the worker's own: one that is stuck is killed, which raises here."""
        started = noted = self.now()
        while not (value := result()):
            self._workers.handle_next(_LONG_WAIT_SECONDS / 10)
            if self.now() - noted > _LONG_WAIT_SECONDS:
                noted = self.now()
                Progress(None, 0).note(f"Still waiting for {what}, after {noted - started:.0f} s.")
        return value


def _launch(pool: Pool) -> Launch:
    return partial(WorkerProcess, pool.kind, memory_limit=int(pool.memory_gb * 1e9) if pool.memory_gb else None)
