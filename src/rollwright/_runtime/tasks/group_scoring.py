"""Finds the episodes that made a group reward raise, hang or crash, so that the others keep their scores.

If the whole group failed, its rewards would be equal and give no gradient. A reply that breaks the reward whenever it
is wrong would then never be trained against.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from rollwright._agent.scoring import scorable
from rollwright._control.failures import is_models_doing
from rollwright._control.ports import GroupScored
from rollwright._records.episode import Episode


@dataclass
class _Search:
    episodes: list[Episode]
    """As they were before any group reward."""
    failed: list[Episode] = field(default_factory=list)
    """The first answer, for the whole group."""
    alone: dict[str, Episode] = field(default_factory=dict)
    """The answer for each episode without the others."""


class GroupScoring:
    def __init__(self, submit: Callable[[list[Episode]], None], emit: Callable[[GroupScored], None]) -> None:
        self._submit, self._emit = submit, emit
        self._searches: dict[str, _Search] = {}

    def start(self, episodes: list[Episode]) -> None:
        self._searches[episodes[0].group] = _Search(episodes)
        self._submit(episodes)

    def on_answer(self, answer: list[Episode]) -> None:
        search = self._searches.get(answer[0].group)
        if search is None:
            self._emit(GroupScored(answer))
        elif search.failed:
            self._on_alone(search, answer[0])
        else:
            self._on_whole(search, answer)

    def _on_whole(self, search: _Search, answer: list[Episode]) -> None:
        results = [after for before, after in zip(search.episodes, answer, strict=True) if scorable(before)]
        if len(results) < 2 or any(map(scorable, results)) or not any(map(is_models_doing, results)):
            del self._searches[answer[0].group]
            self._emit(GroupScored(answer))
            return
        search.failed = answer
        for episode in filter(scorable, search.episodes):
            self._submit([episode, episode])  # A function that compares episodes may need two.

    def _on_alone(self, search: _Search, result: Episode) -> None:
        search.alone[result.id] = result
        if len(search.alone) < sum(map(scorable, search.episodes)):
            return
        del self._searches[result.group]
        culprits = {name: episode for name, episode in search.alone.items() if not scorable(episode)}
        if 0 < len(culprits) < len(search.alone):
            self._submit([culprits.get(episode.id, episode) for episode in search.episodes])
        else:
            self._emit(GroupScored(search.failed))
