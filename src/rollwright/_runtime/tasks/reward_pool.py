"""The workers that run reward functions. One that fails in a way that may pass is tried again on the same episodes.

A worker gets a job only when it has asked for one, so nothing queues behind a function that blocks. Functions that
await run many to a worker.
"""

from collections.abc import Callable, Mapping

from rollwright._agent.stacks import it_was_at
from rollwright._config.loaded import TaskCode
from rollwright._control.ports import EpisodeScored, Event, GroupScored, Restarted
from rollwright._runtime.tasks.messages import Answer, Played, Score, ScoreGroup
from rollwright._runtime.tasks.pool import Job, Member, Pool
from rollwright._runtime.tasks.reward_worker import OVERDUE, episodes_of, failure
from rollwright._runtime.workers.messages import Died
from rollwright._runtime.workers.roster import Launch, Workers

Work = Played | ScoreGroup

_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 30.0


class RewardPool(Pool[Work]):
    kind = "reward"

    def __init__(
        self,
        workers: Workers,
        launch: Launch,
        replicas: int,
        tasks: Mapping[str, TaskCode],
        emit: Callable[[Event], None],
    ) -> None:
        self._tasks, self._emit = tasks, emit
        super().__init__(workers, launch, replicas)

    def submit(self, work: Work) -> None:
        self._add(Job(work))

    def _may_take(self, member: Member[Work]) -> bool:
        return member.asking

    def _order(self, job: Job[Work]) -> Score:
        return Score(job.ticket, job.work)

    def _answered(self, job: Job[Work], answer: Answer) -> None:
        assert isinstance(answer.result, EpisodeScored | GroupScored)
        if not (answer.retryable and self._retry(job)):
            self._emit(answer.result)

    def _lost(self, death: Died, killer: Job[Work] | None, others: list[Job[Work]]) -> None:
        self._emit(Restarted(f"A reward worker {death.cause}."))
        if killer is None:
            return
        killer.company = 1
        if death.stuck or not self._retry(killer):
            reason = OVERDUE if death.stuck else f"A reward function's worker {death.cause}."
            self._emit(failure(killer.work, reason + it_was_at(death.where), "timeout" if death.stuck else "exit"))

    def _retry(self, job: Job[Work]) -> bool:
        if job.retries >= self._tasks[episodes_of(job.work)[0].task].retries:
            return False
        wait = min(_FIRST_WAIT_SECONDS * 2 ** min(job.retries, 16), _LONGEST_WAIT_SECONDS)
        self._workers.call_later(wait, lambda: self._add(job))
        job.retries += 1
        return True
