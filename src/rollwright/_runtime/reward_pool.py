"""Reward workers that are killed and replaced when a function hangs or crashes.

A worker gets a job only when it has asked for one, so nothing queues behind a function that blocks. Functions that
await run many to a worker. If such a worker is lost, the culprit is not known, so each of its jobs runs again alone.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from rollwright._config.loaded import TaskCode
from rollwright._control.ports import EpisodeScored, Event, GroupScored
from rollwright._records.episode import Episode
from rollwright._runtime.channel import Closed
from rollwright._runtime.messages import LoadTasks, Played, Ready, ScoreGroup
from rollwright._runtime.process import WorkerProcess

# Lets a function that awaits be timed out by its own worker, which costs no restart.
_GRACE_SECONDS = 1.0


@dataclass
class _Job:
    message: Played | ScoreGroup
    alone: bool = False
    deadline: float = 0.0


class RewardPool:
    setup: LoadTasks
    """What a replacement worker is sent first."""

    def __init__(
        self,
        tasks: Mapping[str, TaskCode],
        spawn: Callable[[], WorkerProcess],
        retire: Callable[[WorkerProcess], int],
        emit: Callable[[Event], None],
    ) -> None:
        self._tasks, self._spawn, self._retire, self._emit = tasks, spawn, retire, emit
        self._queue: deque[_Job] = deque()
        self._jobs: dict[WorkerProcess, dict[str, _Job]] = {}
        """For each worker that has loaded the tasks, its open jobs."""
        self._asking: set[WorkerProcess] = set()

    def submit(self, message: Played | ScoreGroup) -> None:
        self._queue.append(_Job(message))
        self._dispatch()

    def receive(self, worker: WorkerProcess, message: object) -> bool:
        """False if the message is a failure that a new worker would not mend."""
        match message:
            case Ready():
                self._jobs.setdefault(worker, {})
                self._asking.add(worker)
            case EpisodeScored() | GroupScored():
                del self._jobs[worker][_episodes(message)[0].id]
                self._emit(message)
            case Closed() if worker in self._jobs:
                self._replace(worker, None)
            case _:
                return False
        self._dispatch()
        return True

    def end_overdue(self) -> None:
        now = time.monotonic()
        for worker, jobs in list(self._jobs.items()):
            if any(job.deadline < now for job in jobs.values()):
                self._replace(worker, "ran past the task's `timeout` and was killed")
                self._dispatch()

    def _dispatch(self) -> None:
        while self._queue:
            job = self._queue[0]
            free = [worker for worker in self._asking if self._may_take(worker, job)]
            if not free:
                return
            worker = min(free, key=lambda worker: len(self._jobs[worker]))
            first = _episodes(job.message)[0]
            task = self._tasks[first.task]
            functions = task.rewards if isinstance(job.message, Played) else task.group_rewards
            job.deadline = time.monotonic() + task.timeout * len(functions) + _GRACE_SECONDS
            self._jobs[worker][first.id] = self._queue.popleft()
            self._asking.remove(worker)
            worker.channel.send(job.message)

    def _may_take(self, worker: WorkerProcess, job: _Job) -> bool:
        other = next(iter(self._jobs[worker].values()), None)
        return other is None or not (job.alone or other.alone)

    def _replace(self, worker: WorkerProcess, cause: str | None) -> None:
        code = self._retire(worker)
        jobs = list(self._jobs.pop(worker).values())
        self._asking.discard(worker)
        self._spawn().channel.send(self.setup)
        if len(jobs) != 1:
            self._queue.extendleft(_Job(job.message, alone=True) for job in jobs)
            return
        reason = f"A reward function {cause or f'ended its process, with exit code {code}'}."
        failed = [
            episode if episode.status == "failed" else replace(episode, status="failed", reason=reason, reward=None)
            for episode in _episodes(jobs[0].message)
        ]
        self._emit(EpisodeScored(failed[0]) if isinstance(jobs[0].message, Played) else GroupScored(failed))


def _episodes(message: Played | ScoreGroup | EpisodeScored | GroupScored) -> list[Episode]:
    return [message.episode] if isinstance(message, Played | EpisodeScored) else message.episodes
