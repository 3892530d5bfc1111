"""Virtual time: a clock that jumps to the next thing that happens."""

import heapq
from collections.abc import Callable
from itertools import count

Action = Callable[[], object]


class Agenda:
    def __init__(self) -> None:
        self.now = 0.0
        self._actions: list[tuple[float, int, Action]] = []
        self._order = count()

    @property
    def empty(self) -> bool:
        return not self._actions

    def after(self, seconds: float, action: Action) -> None:
        """Actions that are due at the same time run in the order in which they were added."""
        heapq.heappush(self._actions, (self.now + seconds, next(self._order), action))

    def run_next(self, until: float) -> bool:
        """False, with the clock at `until`, if nothing is due by then."""
        if not self._actions or self._actions[0][0] > until:
            self.now = until
            return False
        self.now, _, action = heapq.heappop(self._actions)
        action()
        return True
