"""Supervises the workers of one pool: starts them, retires them, and decides what follows when one is lost.

A lost replica may be replaced at once or after a wait, or the set gives up. What the loss means for the replica's
work is up to the set's owner.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from rollwright.workers.worker import Launch, Worker, Workers

_FIRST_BACK_OFF_SECONDS = 2.0
_LONGEST_BACK_OFF_SECONDS = 60.0


@dataclass(frozen=True, kw_only=True)
class RestartPolicy:
    max_losses: int
    """The set gives up at this many losses with no progress between them."""
    back_off: bool = False
    """A replica that was never ready is not counted as a loss. The next start waits, twice as long each time."""
    together: bool = False
    """The loss of one replica ends them all, and counts once."""


@dataclass(eq=False)
class Replica:
    """A worker of a set. Its owner adds what it knows of the worker in a subclass."""

    worker: Worker
    ready: bool = False
    """Set by `ReplicaSet.mark_ready`."""


State = TypeVar("State", bound=Replica)


class ReplicaSet(Generic[State]):
    """The live replicas, oldest first."""

    def __init__(
        self,
        workers: Workers,
        launch: Launch,
        policy: RestartPolicy,
        set_up: Callable[[Worker], State],
        receive: Callable[[State, object], None],
    ) -> None:
        """`set_up` is called with each new worker. `receive` gets that replica's messages until it is retired."""
        self.losses = 0
        """Since the last progress."""
        self._workers, self._launch, self._policy = workers, launch, policy
        self._set_up, self._receive = set_up, receive
        self._replicas: list[State] = []
        self._back_off_seconds = 0.0
        self._wait_until = 0.0

    def __iter__(self) -> Iterator[State]:
        return iter(self._replicas)

    def __len__(self) -> int:
        return len(self._replicas)

    def __getitem__(self, index: int) -> State:
        return self._replicas[index]

    @property
    def gave_up(self) -> bool:
        return self.losses >= self._policy.max_losses

    def missing(self, wanted: int) -> int:
        """How many replicas may start now. None may while the set backs off, or once it has given up."""
        if self.gave_up or time.monotonic() < self._wait_until:
            return 0
        return max(wanted - len(self._replicas), 0)

    def fill(self, wanted: int) -> None:
        for _ in range(self.missing(wanted)):
            self.start()

    def start(self) -> State:
        # Messages are handled on this thread, so none can come before `replica` is set.
        worker = self._workers.spawn(self._launch, lambda _, message: self._receive(replica, message))
        replica = self._set_up(worker)
        self._replicas.append(replica)
        return replica

    def mark_ready(self, replica: State) -> None:
        """It has shown that the pool's workers can start, so any back-off ends."""
        replica.ready = True
        self._back_off_seconds = self._wait_until = 0.0

    def mark_progress(self) -> None:
        self.losses = 0

    def retire(self, replica: State) -> None:
        """Ends a replica without counting a loss."""
        self._replicas.remove(replica)
        self._workers.retire(replica.worker)

    def lose(self, replica: State) -> None:
        """Ends a replica that has died or failed, and applies the policy. The owner must then check `gave_up`."""
        ended = list(self._replicas) if self._policy.together else [replica]
        for each in ended:
            self.retire(each)
        if self._policy.back_off and not replica.ready:
            doubled = max(2 * self._back_off_seconds, _FIRST_BACK_OFF_SECONDS)
            self._back_off_seconds = min(doubled, _LONGEST_BACK_OFF_SECONDS)
            self._wait_until = time.monotonic() + self._back_off_seconds
        else:
            self.losses += 1
