"""Runs the workers as processes on this machine."""

import queue
import socket
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Self, TypeVar

from msgspec.structs import replace

from rollwright._config.loaded import TaskCode
from rollwright._config.settings import Settings
from rollwright._control.ports import EpisodeScored, Event, GroupScored
from rollwright._records.episode import Episode, EpisodeJob
from rollwright._records.machine import usable_cores
from rollwright._records.sampling import ChatSpec, Endpoint
from rollwright._records.step import StepResult
from rollwright._runtime.messages import (
    FinishStep,
    Learn,
    LoadModel,
    LoadTasks,
    ModelLoaded,
    Played,
    Ready,
    Save,
    Saved,
    ScoreGroup,
)
from rollwright._runtime.process import MODEL_ENVIRONMENT, WorkerProcess
from rollwright._runtime.reward_pool import RewardPool
from rollwright._runtime.task_serving import pack_task

T = TypeVar("T")

_POLL_SECONDS = 0.25


class LocalRuntime:
    def __init__(self, settings: Settings, code: Sequence[TaskCode], saves: Mapping[int, list[Save]] = {}) -> None:
        """`saves` says where to write the model after which steps."""
        self._settings, self._saves = settings, saves
        self._code = {task.name: task for task in code}
        self._packed_tasks = [pack_task(task) for task in settings.tasks]
        self._inbox: queue.SimpleQueue[tuple[WorkerProcess, object]] = queue.SimpleQueue()
        self._events: deque[Event] = deque()
        self._workers: set[WorkerProcess] = set()
        self._agents: dict[str, list[WorkerProcess]] = {}
        self._rewards = RewardPool(self._code, lambda: self._spawn("reward"), self._retire, self._events.append)
        self._open_saves = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.kill()

    def start(self, steps: int) -> ChatSpec:
        """Returns as soon as the tokenizer is read. The weights go on loading, while the caller checks its prompts."""
        self._model = self._spawn("model", self._start_task_workers(), MODEL_ENVIRONMENT)
        self._model.channel.send(LoadModel(self._settings.model_copy(update={"tasks": []}), steps))
        return self._expect(ChatSpec)[1]

    def start_without_model(self) -> None:
        for unused in self._start_task_workers():
            unused.close()

    def wait_for_model(self) -> ModelLoaded:
        return self._expect(ModelLoaded)[1]

    def load_tasks(self, model: ChatSpec | Endpoint) -> None:
        self._rewards.setup = setup = LoadTasks(self._packed_tasks, model)
        workers = [worker for worker in self._workers if worker.kind != "model"]
        for worker in workers:
            worker.channel.send(setup)
        for worker, ready in [self._expect(Ready) for _ in workers]:
            if worker.kind == "reward":
                self._rewards.receive(worker, ready)

    def wait_for_saves(self) -> None:
        while self._open_saves:
            self._handle_next(_POLL_SECONDS)

    def play(self, jobs: list[EpisodeJob]) -> None:
        for job in jobs:
            worker = min(self._agents[job.task], key=lambda worker: worker.load)
            worker.load += 1
            worker.channel.send(job)

    def score_group(self, episodes: list[Episode]) -> None:
        if self._code[episodes[0].task].group_rewards:
            self._rewards.submit(ScoreGroup(episodes))
        else:
            self._events.append(GroupScored(episodes))

    def learn(self, groups: list[list[Episode]]) -> None:
        self._model.channel.send(Learn([[_tokens_only(episode) for episode in group] for group in groups]))

    def finish_step(self, step: int) -> None:
        self._model.channel.send(FinishStep())
        for save in self._saves.get(step, ()):
            self._open_saves += 1
            self._model.channel.send(save)

    def next_event(self, timeout: float) -> Event | None:
        deadline = self.now() + timeout
        while not self._events and (left := deadline - self.now()) > 0:
            self._handle_next(min(left, _POLL_SECONDS))
        return self._events.popleft() if self._events else None

    def now(self) -> float:
        return time.monotonic()

    def _handle_next(self, timeout: float) -> None:
        self._rewards.end_overdue()
        try:
            worker, message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return
        if worker not in self._workers:
            return
        if worker.kind == "reward" and self._rewards.receive(worker, message):
            return
        match message:
            case Played():
                worker.load -= 1
                self._rewards.submit(message)
            case EpisodeScored():
                worker.load -= 1
                self._events.append(message)
            case StepResult():
                self._events.append(message)
            case Saved():
                self._open_saves -= 1
            case _:
                self._open_saves = 0
                raise worker.failure(message)

    def _start_task_workers(self) -> list[socket.socket]:
        """Returns the sampler's end of each agent worker's line to it."""
        pools, default = self._settings.pools, max(1, min(8, usable_cores() // 2))
        sizes = {name: pool.replicas for name, pool in pools.items() if pool.kind == "agent"} or {"": default}
        lines = {name: [socket.socketpair() for _ in range(size)] for name, size in sizes.items()}
        agents = {name: [self._spawn("agent", [end]) for end, _ in pairs] for name, pairs in lines.items()}
        everyone = [worker for workers in agents.values() for worker in workers]
        self._agents = {task.name: agents[task.pool] if task.pool else everyone for task in self._settings.tasks}
        if any(task.rewards or task.group_rewards for task in self._code.values()):
            for _ in range(sum(pool.replicas for pool in pools.values() if pool.kind == "reward") or max(2, default)):
                self._spawn("reward")
        return [end for pairs in lines.values() for _, end in pairs]

    def _spawn(
        self, kind: str, peers: Sequence[socket.socket] = (), variables: Mapping[str, str] = {}
    ) -> WorkerProcess:
        worker = WorkerProcess(kind, lambda *received: self._inbox.put(received), peers, variables)
        self._workers.add(worker)
        return worker

    def _retire(self, worker: WorkerProcess) -> int:
        self._workers.remove(worker)
        return worker.kill()

    def _expect(self, kind: type[T]) -> tuple[WorkerProcess, T]:
        worker, message = self._inbox.get()
        if not isinstance(message, kind):
            raise worker.failure(message)
        return worker, message


def _tokens_only(episode: Episode) -> Episode:
    """The learner needs none of the user's objects, and should not have to import their classes."""
    turns = [replace(turn, messages=[], info={}) for turn in episode.turns]
    return replace(episode, example={}, info={}, turns=turns)
