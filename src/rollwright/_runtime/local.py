"""Runs the workers as processes on this machine."""

import os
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
from rollwright._records.errors import RunError
from rollwright._records.sampling import ChatSpec
from rollwright._records.step import StepResult
from rollwright._runtime.channel import Closed
from rollwright._runtime.messages import (
    FinishStep,
    Learn,
    LoadModel,
    LoadTasks,
    ModelLoaded,
    Played,
    Save,
    Saved,
    ScoreGroup,
    TasksLoaded,
)
from rollwright._runtime.process import WorkerProcess
from rollwright._runtime.task_serving import pack_task

T = TypeVar("T")

# Without huge pages, faulting in fresh gradients and activations takes a good part of a step on a CPU.
_MODEL_ENVIRONMENT = {"THP_MEM_ALLOC_ENABLE": "1", "TOKENIZERS_PARALLELISM": "false"}


class LocalRuntime:
    def __init__(
        self, settings: Settings, code: Sequence[TaskCode], steps: int, saves: Mapping[int, list[Save]]
    ) -> None:
        """`saves` says where to write the model after which steps."""
        self._settings, self._steps, self._saves = settings, steps, saves
        self._code = {task.name: task for task in code}
        self._packed_tasks = [pack_task(task) for task in settings.tasks]
        self._inbox: queue.SimpleQueue[tuple[WorkerProcess, object]] = queue.SimpleQueue()
        self._answered_here: deque[Event] = deque()
        self._workers: list[WorkerProcess] = []
        self._agents: dict[str, list[WorkerProcess]] = {}
        self._open_saves = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.kill()

    def start(self) -> ChatSpec:
        """Returns as soon as the tokenizer is read. The weights go on loading, while the caller checks its prompts."""
        pools, default = self._settings.pools, max(1, min(8, _cores() // 2))
        sizes = {name: pool.replicas for name, pool in pools.items() if pool.kind == "agent"} or {"": default}
        sampler_ends = []
        agents: dict[str, list[WorkerProcess]] = {name: [] for name in sizes}
        for name, size in sizes.items():
            for _ in range(size):
                agent_end, sampler_end = socket.socketpair()
                agents[name].append(self._spawn("agent", [agent_end]))
                sampler_ends.append(sampler_end)
        everyone = [worker for workers in agents.values() for worker in workers]
        self._agents = {task.name: agents[task.pool] if task.pool else everyone for task in self._settings.tasks}
        rewarded = any(task.rewards or task.group_rewards for task in self._code.values())
        size = sum(pool.replicas for pool in pools.values() if pool.kind == "reward") or max(2, default)
        self._rewards = [self._spawn("reward") for _ in range(size if rewarded else 0)]
        self._model = self._spawn("model", sampler_ends, _MODEL_ENVIRONMENT)
        self._model.channel.send(LoadModel(self._settings.model_copy(update={"tasks": []}), self._steps))
        return self._expect(ChatSpec)

    def wait_for_model(self) -> ModelLoaded:
        return self._expect(ModelLoaded)

    def load_tasks(self, chat: ChatSpec) -> None:
        workers = [worker for worker in self._workers if worker is not self._model]
        for worker in workers:
            worker.channel.send(LoadTasks(self._packed_tasks, chat))
        for _ in workers:
            self._expect(TasksLoaded)

    def wait_for_saves(self) -> None:
        while self._open_saves:
            self.next_event(0.02)

    def play(self, jobs: list[EpisodeJob]) -> None:
        for job in jobs:
            _send_to_least_loaded(self._agents[job.task], job)

    def score_group(self, episodes: list[Episode]) -> None:
        if self._code[episodes[0].task].group_rewards:
            _send_to_least_loaded(self._rewards, ScoreGroup(episodes))
        else:
            self._answered_here.append(GroupScored(episodes))

    def learn(self, groups: list[list[Episode]]) -> None:
        self._model.channel.send(Learn([[_tokens_only(episode) for episode in group] for group in groups]))

    def finish_step(self, step: int) -> None:
        self._model.channel.send(FinishStep())
        for save in self._saves.get(step, ()):
            self._open_saves += 1
            self._model.channel.send(save)

    def next_event(self, timeout: float) -> Event | None:
        if self._answered_here:
            return self._answered_here.popleft()
        while received := self._receive(timeout):
            worker, message = received
            match message:
                case Played():
                    worker.load -= 1
                    _send_to_least_loaded(self._rewards, message)
                case EpisodeScored() | GroupScored():
                    worker.load -= 1
                    return message
                case StepResult():
                    return message
                case Saved():
                    self._open_saves -= 1
        return None

    def now(self) -> float:
        return time.monotonic()

    def _spawn(
        self, kind: str, peers: Sequence[socket.socket] = (), variables: Mapping[str, str] = {}
    ) -> WorkerProcess:
        self._workers.append(WorkerProcess(kind, lambda *received: self._inbox.put(received), peers, variables))
        return self._workers[-1]

    def _receive(self, timeout: float | None) -> tuple[WorkerProcess, object] | None:
        try:
            worker, message = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(message, Closed):
            self._open_saves = 0
            code = worker.kill()
            hint = " That is how the system ends a process when memory runs out." if code == -9 else ""
            raise RunError(f"The {worker.kind} worker died with exit code {code}.{hint}")
        if isinstance(message, Exception):
            self._open_saves = 0
            raise message
        return worker, message

    def _expect(self, kind: type[T]) -> T:
        received = self._receive(None)
        assert received and isinstance(received[1], kind)
        return received[1]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _send_to_least_loaded(workers: Sequence[WorkerProcess], job: object) -> None:
    worker = min(workers, key=lambda worker: worker.load)
    worker.load += 1
    worker.channel.send(job)


def _tokens_only(episode: Episode) -> Episode:
    """The learner needs none of the user's objects, and should not have to import their classes."""
    turns = [replace(turn, messages=[], info={}) for turn in episode.turns]
    return replace(episode, example={}, info={}, turns=turns)
