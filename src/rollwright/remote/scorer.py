"""Hosts a reward pool for a handler or a Serve replica, so that functions run there exactly as they do locally."""

import logging
import pickle
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from rollwright.config.code import load_code
from rollwright.orchestrator.ports import EpisodeScored, Event, GroupScored, Restarted
from rollwright.remote import reward_worker
from rollwright.remote.wire import Order, Score, TaskOutline, outline
from rollwright.rollout.pools import RewardPool
from rollwright.types.episode import Episode
from rollwright.types.errors import RunError
from rollwright.types.request import Endpoint
from rollwright.workers.jobs import LoadTasks
from rollwright.workers.worker import Workers

T = TypeVar("T")
Key = tuple[bool, tuple[str, ...]]

_NO_MODEL = Endpoint(base_url="", model="")
_CLOSE_SECONDS = 60.0


class Scorer:
    """Safe from any thread. It ends if its workers cannot be started, and all its futures then hold the error."""

    def __init__(self, packed_tasks: list[bytes], workers: int, memory_limit: int | None = None) -> None:
        self.tasks: Future[dict[str, TaskOutline]] = _promise()
        """Resolved once the workers have loaded the tasks."""
        self.error: Exception | None = None
        self._workers = Workers()
        self._lock = threading.Lock()
        self._orders: dict[Key, deque[tuple[Order, Future[list[Score]]]]] = {}
        """The pool's results are told apart by their ids, so orders with equal ids take turns."""
        launch = partial(reward_worker.launch, memory_limit=memory_limit)
        self._thread = threading.Thread(target=self._run, args=(packed_tasks, launch, workers), daemon=True)
        self._thread.start()

    def score(self, order: Order) -> Future[list[Score]]:
        future: Future[list[Score]] = _promise()
        with self._lock:
            if self.error:
                future.set_exception(self.error)
                return future
            turns = self._orders.setdefault(_key(order.group, order.episodes), deque())
            turns.append((order, future))
            if len(turns) == 1:
                self._submit(order)
        return future

    def close(self) -> None:
        def stop() -> None:
            raise RunError("The reward handler is shutting down.")

        self._workers.call_soon(stop)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self, packed_tasks: list[bytes], launch: Callable[..., Any], workers: int) -> None:
        try:
            # These come from whoever made the scorer, never from a request.
            code = {task.name: task for task in (load_code(pickle.loads(packed)) for packed in packed_tasks)}
            self._pool = RewardPool(self._workers, launch, workers, code, self._emitted)
            self._pool.load(LoadTasks(packed_tasks, _NO_MODEL))
            while True:
                self._workers.handle_next(60)
                if self._pool.ready and not self.tasks.done():
                    self.tasks.set_result({name: outline(task) for name, task in code.items()})
        except Exception as error:
            with self._lock:
                self.error = error
            if not self.tasks.done():
                self.tasks.set_exception(error)
            for turns in self._orders.values():
                for _, future in turns:
                    future.set_exception(error)
        finally:
            self._workers.close()

    def _submit(self, order: Order) -> None:
        self._workers.call_soon(lambda: self._pool.submit(reward_worker.work_of(order)))

    def _emitted(self, event: Event) -> None:
        if isinstance(event, Restarted):
            logging.getLogger("rollwright").warning(event.cause)
            return
        assert isinstance(event, EpisodeScored | GroupScored)
        episodes = event.episodes if isinstance(event, GroupScored) else [event.episode]
        key = _key(isinstance(event, GroupScored), episodes)
        with self._lock:
            _, future = self._orders[key].popleft()
            if self._orders[key]:
                self._submit(self._orders[key][0][0])
            else:
                del self._orders[key]
        future.set_result([Score(each.rewards, each.reward, _why_not(each), each.cause) for each in episodes])


def _why_not(episode: Episode) -> str | None:
    return episode.reason if episode.reward is None else None


def _key(group: bool, episodes: list[Episode]) -> Key:
    return group, tuple(episode.id for episode in episodes)


def _promise() -> Future[T]:
    """A future that a caller who gives up cannot cancel."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future
