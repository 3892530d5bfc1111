"""What the episodes and the learner did in a window of time. Times are seconds since the first episode began."""

import heapq
from collections.abc import Iterable
from random import Random
from typing import Any, TypeVar

from msgspec import Struct

from rollwright.monitor.viewer.curves import Mark
from rollwright.monitor.viewer.episodes import EpisodeIndex, Row, read_head

MAX_EPISODES = 2000
LATEST_EPISODES = 400
_MAX_MARKS = 2000
_Item = TypeVar("_Item")
_Stretch = tuple[float, float]


class Window(Struct):
    """With no field, the time of the latest episodes."""

    start: float | None = None
    end: float | None = None
    step: int | None = None
    """In place of the ends: the time in which this step's episodes were played and learned."""
    episode: str | None = None
    """In place of the ends: the time of this episode, which is then sure to be in the answer."""


class _Played(Struct, gc=False):
    """An episode with all its attempts, in Unix time."""

    attempts: list[Row]
    start: float
    end: float
    seconds: float
    """Leaves out the time between attempts, in which the run may have been down."""


class RunTimeline:
    def __init__(self, index: EpisodeIndex, marks: list[Mark]) -> None:
        self._index = index
        self._marks = marks
        self._played = _by_episode(index.played())
        self._origin = min((played.start for played in self._played.values()), default=0.0)
        self._last = max((played.end for played in self._played.values()), default=0.0)
        if marks and index.progress == 1:
            self._last = max(self._last, marks[-1].at)

    def show(self, window: Window) -> dict[str, Any]:
        """Its `window` is None if the run has no such step or episode, or no episode at all."""
        if not self._played or not (stretch := self._stretch(window)):
            return {"window": None}
        start, end = stretch
        inside = [played for played in self._played.values() if played.start <= end and played.end >= start]
        marks = [
            mark for mark in self._marks if mark.at >= start and (mark.busy[0][0] if mark.busy else mark.at) <= end
        ]
        answer = self._answer(_sample(inside, window.episode), _sample_marks(marks))
        return answer | {"window": self._since(stretch), "total": len(inside)}

    def exported(self, held: set[str]) -> dict[str, Any]:
        """The episodes that an export holds, and the windows that its page can ask for."""
        episodes = [played for name, played in self._played.items() if name in held]
        if not episodes:
            return {"latest": None, "steps": {}, "episodes": []}
        # The newest episodes are all there, and earlier ones only here and there.
        latest = [episodes[-1]]
        for played in reversed(list(self._played.values())[-LATEST_EPISODES:]):
            if played.attempts[0].id not in held:
                break
            latest.append(played)
        return self._answer(episodes, self._marks) | {
            "latest": self._since((min(played.start for played in latest), self._last)),
            "steps": {step: self._since(stretch) for step, stretch in self._steps().items()},
        }

    def slowest(self, count: int) -> list[str]:
        return [played.attempts[0].id for played in _slowest(self._played.values(), count)]

    def _stretch(self, window: Window) -> _Stretch | None:
        if window.start is not None and window.end is not None:
            return self._origin + window.start, self._origin + window.end
        if window.episode is not None:
            played = self._played.get(window.episode)
            return (played.start, played.end) if played else None
        if window.step is not None:
            return self._steps().get(window.step)
        return min(played.start for played in list(self._played.values())[-LATEST_EPISODES:]), self._last

    def _steps(self) -> dict[int, _Stretch]:
        """From the start of each step's first episode to its last mark. Step 0 is the first evaluation."""
        moments: dict[int, list[float]] = {}
        for played in self._played.values():
            if (step := played.attempts[-1].step) is not None:
                moments.setdefault(step, []).extend((played.start, played.end))
        for mark in self._marks:
            # Samplers are given a version again at a resume, which may be days later.
            if mark.kind != "serving" and mark.number in moments:
                moments[mark.number].append(mark.at)
        return {step: (min(times), max(times)) for step, times in moments.items()}

    def _answer(self, episodes: list[_Played], marks: list[Mark]) -> dict[str, Any]:
        attempts: dict[str, list[dict[str, Any]]] = {}
        for row, payload in self._index.payloads(row for played in episodes for row in played.attempts):
            spans = [(phase, *self._since((start, end))) for phase, start, end in read_head(payload).timeline]
            attempts.setdefault(row.id, []).append(row.public() | {"spans": spans})
        return {
            "episodes": list(attempts.values()),
            "marks": [Mark(m.kind, m.number, m.at - self._origin, list(map(self._since, m.busy))) for m in marks],
            "origin": self._origin,
            "length": self._last - self._origin,
        }

    def _since(self, stretch: _Stretch) -> _Stretch:
        """A Unix time is exact to a microsecond, and further digits would only make the answer longer."""
        return round(stretch[0] - self._origin, 6), round(stretch[1] - self._origin, 6)


def _by_episode(rows: list[Row]) -> dict[str, _Played]:
    """In the order in which their latest attempts ended."""
    episodes: dict[str, _Played] = {}
    for row in rows:
        if row.start is None or row.end is None:
            continue
        played = episodes.pop(row.id, None) or _Played([], row.start, row.end, 0.0)
        played.attempts.append(row)
        played.end = max(played.end, row.end)
        played.seconds += row.end - row.start
        episodes[row.id] = played
    return episodes


def _slowest(episodes: Iterable[_Played], count: int) -> list[_Played]:
    return heapq.nlargest(count, episodes, key=lambda played: played.seconds)


def _sample(episodes: list[_Played], chosen: str | None) -> list[_Played]:
    """An even sample would lose what people look for, so the slowest and the failed are taken first."""
    if len(episodes) <= MAX_EPISODES:
        return episodes
    failed = [played for played in episodes if played.attempts[0].status == "failed"]
    first = _slowest(episodes, MAX_EPISODES // 10) + _even_sample(failed, MAX_EPISODES // 10)
    first += [played for played in episodes if played.attempts[0].id == chosen]
    kept = {played.attempts[0].id: played for played in first}
    others = [played for played in episodes if played.attempts[0].id not in kept]
    return [*kept.values(), *_even_sample(others, MAX_EPISODES - len(kept))]


def _sample_marks(marks: list[Mark]) -> list[Mark]:
    """Each kind apart, or a few evaluations would be lost among many steps."""
    kinds = dict.fromkeys(mark.kind for mark in marks)
    by_kind = ([mark for mark in marks if mark.kind == kind] for kind in kinds)
    return [mark for alike in by_kind for mark in _even_sample(alike, _MAX_MARKS)]


def _even_sample(items: list[_Item], most: int) -> list[_Item]:
    """One of each `most`th part, at random: a fixed stride could meet the order in which tasks take turns."""
    if len(items) <= most:
        return items
    draw = Random(0)
    return [items[draw.randrange(n * len(items) // most, (n + 1) * len(items) // most)] for n in range(most)]
