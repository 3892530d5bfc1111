"""Decides which groups may start, which step trains on each, and which are given up. A state machine with no I/O.

A group's deadline is the last step of its epoch at which its oldest token is within `max_lag`. Invariant: every group
that must be waited for has a place in a step up to its deadline. No group starts, or overtakes another, if that would
break this. Spares and aborts exempt some groups from being waited for, but never an example that was given up before.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from rollwright.types.step import Position


class _Claim(NamedTuple):
    deadline: int
    first_try: bool


class Scheduler:
    """A group goes by the number of its slot: its place in the stream of examples."""

    def __init__(
        self,
        step_sizes: Sequence[int],
        max_lag: int,
        *,
        epoch_ends: Sequence[int] = (),
        spare_groups: int = 0,
        abort: bool = False,
        position: Position = Position(),  # noqa: B008
        version: int | None = None,
        given_up: Iterable[int] = (),
    ) -> None:
        """`version` is one behind `position` if that step is decided but not yet learned."""
        self.version = position.step if version is None else version
        """The learner's. The open step is the one after."""
        self.served = self.version
        """No sampler has older weights."""
        self.steps = len(step_sizes)
        self._max_lag, self._spares = max_lag, spare_groups
        self._epoch_ends = [0, *(epoch_ends or [self.steps])]
        self._exempt = math.inf if abort else spare_groups
        self._places = [0, *accumulate(step_sizes)]
        """For each step, how many groups it and the steps before it train on."""
        self._taken = self._places[position.step]
        self._queue = list(position.passed[: self._places[-1] - self._taken])
        """A heap of the groups that are yet to start."""
        self._next = position.reached
        self._given_up = set(given_up)
        self._claims: dict[int, _Claim] = {}
        self._counts: Counter[_Claim] = Counter()
        self._finished: set[int] = set()

    @property
    def done(self) -> bool:
        return self.version == self.steps

    @property
    def missing(self) -> int:
        """How many more groups the open step needs."""
        return self._places[min(self.version + 1, self.steps)] - self._taken

    def admit(self) -> list[int]:
        """The groups to start now."""
        groups: list[int] = []
        while True:
            self._enqueue_through(self._queue[0] if self._queue else self._next)
            if not self._queue or not self._open(self._queue[0], self.served):
                return groups
            groups.append(heapq.heappop(self._queue))

    def upcoming(self, count: int) -> list[int]:
        """The groups that `admit` will offer next, as things stand."""
        later = range(self._next, min(self._next + count, self._places[-1]))
        return [*heapq.nsmallest(count, self._queue), *later][:count]

    def readmit(self, group: int, oldest_version: int) -> bool:
        """Takes back a group from before a resume, the oldest first. False if it has no place any more."""
        self._enqueue_through(group)
        if group not in self._queue or not self._open(group, oldest_version, started=True):
            self._given_up.add(group)
            return False
        self._queue.remove(group)
        heapq.heapify(self._queue)
        return True

    def finish(self, group: int, oldest_version: int | None) -> None:
        """A group whose first token came after a weight update has more time than it was promised."""
        if oldest_version is not None:
            claim = self._release(group)
            self._hold(group, claim._replace(deadline=self._deadline(group, oldest_version)))
        self._finished.add(group)

    def reject(self, group: int) -> None:
        """In place of `finish`. `admit` will offer the slot again, as a first try, since it gets a new example."""
        self._release(group)
        self._given_up.discard(group)
        heapq.heappush(self._queue, group)

    def take(self) -> list[int]:
        """The finished groups that join the open step now."""
        taken: list[int] = []
        refused = set()
        for claim, group in sorted((self._claims[group], group) for group in self._finished):
            if not self.missing or self._epoch_start(claim.deadline) > self.version:
                break
            if claim in refused:
                continue
            self._release(group)
            self._taken += 1
            if self._all_have_places():
                self._finished.remove(group)
                self._given_up.discard(group)
                taken.append(group)
            else:
                self._taken -= 1
                self._hold(group, claim)
                refused.add(claim)
        return taken

    def give_up(self) -> list[int]:
        """Once the open step is full: the groups for which it was the last chance. `admit` will offer them again."""
        assert not self.missing
        groups = [group for group, claim in self._claims.items() if claim.deadline <= self.version + 1]
        for group in groups:
            self._release(group)
            self._finished.discard(group)
            self._given_up.add(group)
            heapq.heappush(self._queue, group)
        return groups

    def advance(self) -> None:
        assert not self.missing and not self.done
        self.version += 1

    def _enqueue_through(self, group: int) -> None:
        while self._next <= min(group, self._places[-1] - 1):
            heapq.heappush(self._queue, self._next)
            self._next += 1

    def _open(self, group: int, version: int, started: bool = False) -> bool:
        """Gives the group a claim to a place, if there is one for a group that starts under `version`."""
        deadline = self._deadline(group, version)
        start = self._epoch_start(self._deadline(group, self.steps))
        room = self._places[deadline] - max(self._taken, self._places[start])
        rivals = [(claim, n) for claim, n in self._counts.items() if self._epoch_start(claim.deadline) == start]
        promised = sum(n for claim, n in rivals if not claim.first_try and claim.deadline <= deadline)
        crowded = promised >= room or sum(n for _, n in rivals) >= room + self._spares
        # Started groups may outnumber their places once others have overtaken them. Any of them may yet get one.
        if room <= 0 or (crowded and not started):
            return False
        self._hold(group, _Claim(deadline, group not in self._given_up))
        if self._all_have_places():
            return True
        self._release(group)
        return False

    def _all_have_places(self) -> bool:
        """Checks each deadline in turn. `firm` counts the places that are taken or owed to a group's second try."""
        start, firm, soft = -1, 0, 0
        for claim, count in sorted(self._counts.items()):
            if self._epoch_start(claim.deadline) != start:
                start = self._epoch_start(claim.deadline)
                firm, soft = max(self._taken, self._places[start]), 0
            if claim.first_try:
                soft += count
            else:
                firm += count
            if firm + max(0, soft - self._exempt) > self._places[claim.deadline]:
                return False
        return True

    def _deadline(self, group: int, version: int) -> int:
        epoch = bisect_right(self._epoch_ends, group, hi=len(self._epoch_ends) - 1, key=self._places.__getitem__)
        return min(version + 1 + self._max_lag, self._epoch_ends[epoch])

    def _epoch_start(self, step: int) -> int:
        """The version at which the step's epoch begins."""
        return self._epoch_ends[bisect_left(self._epoch_ends, step) - 1]

    def _hold(self, group: int, claim: _Claim) -> None:
        self._claims[group] = claim
        self._counts[claim] += 1

    def _release(self, group: int) -> _Claim:
        claim = self._claims.pop(group)
        self._counts -= Counter([claim])
        return claim
