"""The workers that play episodes. Each job is answered once, whatever becomes of its worker."""

from collections.abc import Callable

from msgspec.structs import replace

from rollwright._agent.stacks import it_was_at
from rollwright._control.ports import Cancelled, EpisodeScored, Event, Restarted
from rollwright._records.episode import Episode, EpisodeJob, Turn
from rollwright._runtime.sampling.sampler_line import Routes
from rollwright._runtime.tasks.messages import Answer, Cancel, Play, Played, TurnPlayed
from rollwright._runtime.tasks.pool import Job, Pool
from rollwright._runtime.workers.messages import Died
from rollwright._runtime.workers.roster import Launch, Worker, Workers

Work = tuple[EpisodeJob, str]

_REMEMBERED_OFFENDERS = 4096


class AgentPool(Pool[Work]):
    kind = "agent"

    def __init__(self, workers: Workers, launch: Launch, replicas: int, emit: Callable[[Played | Event], None]) -> None:
        self._emit = emit
        self._routes = Routes({})
        self._open: dict[str, Job[Work]] = {}
        self._offenders: dict[str, None] = {}
        """The latest episodes that killed or blocked a worker. Their retries run alone."""
        super().__init__(workers, launch, replicas)

    def route(self, routes: Routes) -> None:
        self._routes = Routes(dict(routes.addresses))
        if self._setup:
            for worker in self._members:
                worker.send(self._routes)

    def play(self, job: EpisodeJob, route: str) -> None:
        name = job.info.episode_id
        self._open[name] = Job((job, route), company=1 if name in self._offenders else None)
        self._add(self._open[name])

    def cancel(self, episode_id: str) -> None:
        job = self._open.get(episode_id)
        if job is None or job.cancelled:
            return
        job.cancelled = True
        if job.member:
            job.member.worker.send(Cancel(job.ticket))
        else:
            self._close(job, Cancelled(0))

    def _brief(self, worker: Worker) -> None:
        super()._brief(worker)
        worker.send(self._routes)

    def _order(self, job: Job[Work]) -> Play:
        work, route = job.work
        if work.memory and job.member:
            key = work.task, work.info.split
            if job.member.memories.get(key) == work.memory:
                return Play(job.ticket, replace(work, memory=None), route, same_memory=True)
            job.member.memories[key] = work.memory
        return Play(job.ticket, work, route)

    def _answered(self, job: Job[Work], answer: Answer) -> None:
        result = answer.result
        if isinstance(result, EpisodeScored) and answer.retryable:
            result = EpisodeScored(result.episode, retryable=True)
            if answer.blocked:
                self._remember(job)
        self._close(job, result)

    def _lost(self, death: Died, killer: Job[Work] | None, others: list[Job[Work]]) -> None:
        self._emit(Restarted(f"An agent worker {death.cause}.", sum(not job.cancelled for job in others)))
        for job in [job for job in others if job.cancelled]:
            self._close(job, Cancelled(0))
        if killer:
            self._remember(killer)
            self._close(killer, Cancelled(0) if killer.cancelled else _failure(killer.work[0], killer.turns, death))

    def _remember(self, job: Job[Work]) -> None:
        self._offenders[job.work[0].info.episode_id] = None
        if len(self._offenders) > _REMEMBERED_OFFENDERS:
            del self._offenders[next(iter(self._offenders))]

    def _close(self, job: Job[Work], result: Played | Event) -> None:
        name = job.work[0].info.episode_id
        if self._open.get(name) is job:
            del self._open[name]
        self._emit(result)


def _failure(job: EpisodeJob, played: list[TurnPlayed], death: Died) -> EpisodeScored:
    reason = f"The agent's worker {death.cause}."
    if death.stuck:
        reason = (
            f"The agent timed out in blocking code: its worker {death.cause}. "
            "If it needs longer, raise the task's `timeout`."
        )
    episode = Episode(id=job.info.episode_id, task=job.task, example=job.example, group=job.group)
    episode.status, episode.reason = "failed", reason + it_was_at(death.where)
    episode.cause = "timeout" if death.stuck else "exit"
    for each in played:
        episode.turns.append(replace(each.turn, parent=_parent(each.turn, episode.turns)))
        episode.images |= each.images
    return EpisodeScored(episode, retryable=True)


def _parent(turn: Turn, earlier: list[Turn]) -> int | None:
    for index in reversed(range(len(earlier))):
        ids = earlier[index].prompt_ids + earlier[index].token_ids
        if ids and turn.prompt_ids[: len(ids)] == ids:
            return index
    return None
