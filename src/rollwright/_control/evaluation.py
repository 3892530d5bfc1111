"""One pass over the held-out examples. The loop holds the next weight update back until it is over."""

from collections import deque
from collections.abc import Callable, Sequence

from rollwright._control.groups import Group
from rollwright._records.episode import Example

# A large held-out set must not open all of its environments at once.
_MOST_OPEN_EPISODES = 256


class Evaluation:
    def __init__(self, step: int, examples: Sequence[tuple[int, str, Example]], samples: int) -> None:
        self.step = step
        self.groups: list[Group] = []
        """Those that are finished."""
        self.played = 0
        self.total = len(examples) * samples
        self._open = 0
        self._queue = deque(
            Group(number=number, evaluates=step, task=task, example=example, size=samples)
            for number, task, example in examples
        )

    @property
    def done(self) -> bool:
        return self.played == self.total

    def admit(self, start: Callable[[Group], None]) -> None:
        while self._queue and self._open < _MOST_OPEN_EPISODES:
            self._open += self._queue[0].size
            start(self._queue.popleft())

    def finish(self, group: Group) -> None:
        self._open -= group.size
        self.groups.append(group)
        self.played += len(group.episodes)
