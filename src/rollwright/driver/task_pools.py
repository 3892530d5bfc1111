"""The pools that run the user's code, and which of them each task goes to."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Literal, Protocol

from rollwright.config.pools import pools_of, with_fallbacks
from rollwright.config.task import Task, TaskCode
from rollwright.orchestrator.ports import EpisodeScored, Event, GroupScored
from rollwright.rollout.pools import AgentPool, GroupScoring, RewardPool
from rollwright.sampler.protocol import Routes
from rollwright.types.episode import Episode, EpisodeJob, Span
from rollwright.types.request import ChatSpec, Endpoint
from rollwright.workers.jobs import AGENT_WORKER, REWARD_WORKER, LoadTasks, Played, ScoreGroup
from rollwright.workers.local import Launcher
from rollwright.workers.worker import Workers


class _Rewards(Protocol):
    ready: bool

    def load(self, setup: LoadTasks) -> None: ...

    def submit(self, work: Played | ScoreGroup) -> None: ...


class TaskPools:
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

    def play(self, job: EpisodeJob, route: str) -> None:
        self._agents[_next(self._plays_in[job.task])].play(job, route)

    def cancel(self, episode_id: str) -> None:
        for pool in self._agents.values():
            pool.cancel(episode_id)

    def score_group(self, episodes: list[Episode]) -> None:
        if self._code[episodes[0].task].group_rewards:
            self._groups.start(episodes)
        else:
            self._emit(GroupScored(episodes))

    def _submit_group(self, episodes: list[Episode]) -> None:
        self._rewards[_next(self._scored_in[episodes[0].task])].submit(ScoreGroup(episodes))

    def _played(self, message: Played | Event) -> None:
        if isinstance(message, Played):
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
