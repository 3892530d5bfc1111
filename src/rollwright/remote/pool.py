"""The driver's side of a reward pool that runs elsewhere. It has the face of `RewardPool`.

Functions that fail are tried again over there. Here only the journey is: an outage fails the episode, with its cause.
"""

import asyncio
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from rollwright.config.foreign_arguments import Decode
from rollwright.config.foreign_rewards import ForeignReward
from rollwright.config.pools import Pool
from rollwright.config.task import TaskCode
from rollwright.orchestrator.ports import EpisodeScored, Event, GroupScored
from rollwright.remote.wire import Order, Score, TaskOutline, outline, with_score
from rollwright.rollout.scoring import decoder
from rollwright.rollout.service import episodes_of, failure
from rollwright.utils.http import Failure, with_retries
from rollwright.workers.jobs import LoadTasks, Played, ScoreGroup
from rollwright.workers.worker import Workers

REQUESTS_PER_REPLICA = 8
_TRIES = 9
"""With the pauses below, an outage of about two minutes is ridden out."""
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_PAUSE_IF_BUSY = 0.5, 60.0, 4.0
_SLACK_SECONDS = 300.0
"""For a cold start, and for the pauses between a function's own tries."""
_CLOSE_SECONDS = 10.0


class RemoteRewards(ABC):
    def __init__(
        self, workers: Workers, name: str, pool: Pool, tasks: Mapping[str, TaskCode], emit: Callable[[Event], None]
    ) -> None:
        """`tasks` are those that this pool has to score."""
        self.ready = False
        """Whether the other side has loaded the tasks. If it cannot, `workers.handle_next` raises."""
        self._workers, self._name, self._pool, self._emit = workers, name, pool, emit
        self._tasks = {task.name: task for task in tasks.values() if task.rewards or task.group_rewards}
        self._decode: Decode | None = None
        self._at_once = REQUESTS_PER_REPLICA * pool.replicas
        self._slots, self._loaded = asyncio.Semaphore(self._at_once), asyncio.Event()
        self._patience = self._answered_at = 0.0
        self._down = self._closed = False
        self._running: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def load(self, setup: LoadTasks) -> None:
        self._decode = decoder(setup.model)
        self._start(partial(self._load, setup))

    def submit(self, work: Played | ScoreGroup) -> None:
        self._start(partial(self._score, work))

    def close(self) -> None:
        """Work that is still open is dropped."""

        async def drop() -> None:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

        if not self._closed:
            self._closed = True
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(drop(), self._loop).result(_CLOSE_SECONDS)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(_CLOSE_SECONDS)
            if not self._thread.is_alive():
                self._loop.close()

    @abstractmethod
    async def _connect(self, setup: LoadTasks) -> Iterable[TaskOutline]:
        """Returns the tasks as the other side has them, or raises `SettingsError`."""

    @abstractmethod
    async def _send(self, order: Order) -> list[Score]:
        """One try, which may raise `Failure`."""

    def _start(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        def reraise(error: BaseException) -> None:
            raise error

        def ended(task: asyncio.Task[None]) -> None:
            self._running.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._on_driver(partial(reraise, error))

        def begin() -> None:
            self._running.add(task := self._loop.create_task(work()))
            task.add_done_callback(ended)

        self._loop.call_soon_threadsafe(begin)

    def _on_driver(self, action: Callable[[], None]) -> None:
        self._workers.call_soon(lambda: None if self._closed else action())

    async def _load(self, setup: LoadTasks) -> None:
        tasks = [*await self._connect(setup), *map(outline, self._tasks.values())]
        self._patience = _SLACK_SECONDS + max(map(_longest_job, tasks), default=0.0)
        self._loaded.set()
        self._on_driver(partial(setattr, self, "ready", True))

    async def _score(self, work: Played | ScoreGroup) -> None:
        await self._loaded.wait()
        result: EpisodeScored | GroupScored
        async with self._slots:  # Held between tries too, so that a busy server gets no more load.
            try:
                order = self._order(work)
                episodes = list(map(with_score, order.episodes, await self._within_deadline(order)))
                result = GroupScored(episodes) if order.group else EpisodeScored(episodes[0])
            except Failure as error:
                reason = f"The episode could not be scored: the reward pool {self._name!r} {error}"
                # Only long replies make an order too large.
                result = failure(work, reason, "error" if error.status == 413 else "unavailable")
        self._on_driver(partial(self._emit, result))

    def _order(self, work: Played | ScoreGroup) -> Order:
        episodes, group = episodes_of(work), isinstance(work, ScoreGroup)
        task = self._tasks[episodes[0].task]
        functions = task.group_rewards if group else task.rewards
        if not (self._decode and any(isinstance(function, ForeignReward) for function in functions.values())):
            return Order(episodes, group, {})
        replies = [turn.token_ids for episode in episodes for turn in episode.turns if turn.train]
        return Order(episodes, group, {tuple(ids): self._decode(ids) for ids in replies})

    async def _within_deadline(self, order: Order) -> list[Score]:
        """It may be queued behind all our other requests, so each of their answers gives it its time anew."""
        started, sending = time.monotonic(), asyncio.create_task(self._persist(order))
        try:
            while not sending.done():
                since = min(max(started, self._answered_at), started + self._patience * self._at_once)
                if (left := since + self._patience - time.monotonic()) <= 0:
                    raise Failure(f"was silent or too busy for {time.monotonic() - started:.0f} s.")
                await asyncio.wait([sending], timeout=left)
            return sending.result()
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)

    async def _persist(self, order: Order) -> list[Score]:
        started, faults, refusals, busy = time.monotonic(), 0, 0, False

        async def attempt() -> list[Score]:
            nonlocal faults, refusals, busy
            try:
                scores = await self._send(order)
            except Failure as error:
                busy = error.status == 429
                faults, refusals = faults + (not busy), refusals + busy
                raise
            self._answered_at, self._down = time.monotonic(), False
            return scores

        def pauses() -> Iterator[float]:
            # Once the other side is known to be down, the queue behind gets one try each, and the run hears soon.
            while busy or (faults < _TRIES and not self._down):
                doublings, longest = (refusals, _LONGEST_PAUSE_IF_BUSY) if busy else (faults, _LONGEST_PAUSE)
                yield min(_FIRST_PAUSE * 2 ** min(doublings - 1, 16), longest) * _jitter.uniform(0.75, 1.25)
            self._down |= self._answered_at < started

        return await with_retries(attempt, pauses())


_jitter = random.Random()


def _longest_job(task: TaskOutline) -> float:
    return (task.retries + 1) * task.timeout * max(len(task.rewards), len(task.group_rewards))
