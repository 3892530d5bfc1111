"""Decides which groups may start and which step trains on each. A state machine with no I/O.

Invariant: no group is trained after its deadline, the last step at which its oldest token is within `max_lag`. A group
starts only when a place is left for it by then, and a finished group may overtake an older one only if that leaves
every older group a place. So nothing goes stale and nothing is thrown away: at worst a step waits for a slow group.
"""

from collections.abc import Sequence
from itertools import accumulate


class Scheduler:
    """Groups are numbered from 0, in the order in which they start."""

    def __init__(self, step_sizes: Sequence[int], max_lag: int) -> None:
        self.version = 0
        """The newest weights that the sampler is known to have. The open step is the one after."""
        self.steps = len(step_sizes)
        self._max_lag = max_lag
        self._places = [0, *accumulate(step_sizes)]
        self._started = 0
        self._taken = 0
        self._deadlines: dict[int, int] = {}
        self._finished: set[int] = set()

    @property
    def done(self) -> bool:
        return self.version == self.steps

    @property
    def missing(self) -> int:
        """How many more groups the open step needs."""
        return self._places_through(self.version + 1) - self._taken

    def admit(self) -> range:
        """The groups to start now."""
        deadline = self._deadline(self.version)
        groups = range(self._started, self._places_through(deadline))
        self._deadlines.update(dict.fromkeys(groups, deadline))
        self._started += len(groups)
        return groups

    def finish(self, group: int, oldest_version: int | None) -> None:
        """A group whose first token came after a weight update has more time than it was promised."""
        if oldest_version is not None:
            self._deadlines[group] = self._deadline(oldest_version)
        self._finished.add(group)

    def take(self) -> list[int]:
        """The finished groups that join the open step now."""
        taken = []
        for group in sorted(self._finished, key=lambda group: (self._deadlines[group], group)):
            if not self.missing or not self._may_overtake(self._deadlines[group]):
                break
            self._finished.remove(group)
            del self._deadlines[group]
            self._taken += 1
            taken.append(group)
        return taken

    def advance(self) -> None:
        """The open step is complete, and the sampler has its weights."""
        assert not self.missing and not self.done
        self.version += 1

    def _deadline(self, version: int) -> int:
        return min(version + 1 + self._max_lag, self.steps)

    def _places_through(self, step: int) -> int:
        return self._places[min(step, self.steps)]

    def _may_overtake(self, deadline: int) -> bool:
        older = sorted(other for other in self._deadlines.values() if other < deadline)
        return all(self._taken + 1 + rank <= self._places_through(due) for rank, due in enumerate(older, start=1))
