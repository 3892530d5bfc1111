"""Chooses the episodes of an export.

Several queues take turns, and the one that has had the least of the limits goes next. So a short queue, such as three
failures, is taken whole, and the long ones share the rest equally.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import takewhile
from typing import Any, TypeVar

from msgspec import Raw, Struct, msgpack

from rollwright.monitor.viewer.episodes import Row
from rollwright.monitor.viewer.run import ViewedRun
from rollwright.monitor.viewer.timeline import LATEST_EPISODES, RunTimeline
from rollwright.store.export import to_json
from rollwright.types.episode import GroupId

_SLOWEST = 20
_EVALUATIONS = 12
"""In how many evaluations a held-out example is followed, before the next example has its turn."""
_MAX_TURN_SHARE = 0.25
"""Of the bytes, so that one huge group does not crowd out the others."""
_MAX_MISSES = 50
"""A queue is given up after so many episodes in a row that did not fit. Finding an episode's size is slow."""
_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)
_Queue = Iterator[list[Row]]
"""Each item is a turn's episodes."""


class _Detail(Struct):
    stripped: bool = False


_read_detail = msgpack.Decoder(_Detail).decode


class ExportSample:
    def __init__(self, run: ViewedRun, timeline: RunTimeline, max_episodes: int, max_bytes: int) -> None:
        self._run = run
        self._rows = run.index.rows()
        self._max_episodes = max_episodes
        self._max_bytes = max_bytes
        self._bytes_left = max_bytes
        self._held: dict[str, Raw] = {}
        self._sizes: dict[str, int] = {}
        self.total = len(self._rows)
        self.digests: list[str] = []
        """Those of the episodes' images, in the order in which the episodes were chosen."""
        # First one episode of every kind. The smallest leaves most room for the other kinds.
        for rows in _split(self._rows, _kind).values():
            self._take(min(rows, key=lambda row: row.frame.length), self._bytes_left)
        self._take_in_turns(self._queues(timeline), int(max_bytes * _MAX_TURN_SHARE))
        self._take_in_turns([([row] for group in _spread(_groups(self._rows)) for row in group)], max_bytes)

    def episodes(self) -> list[tuple[Row, Raw]]:
        """In the journal's order."""
        return [(row, self._held[row.id]) for row in self._rows if row.id in self._held]

    def counts(self) -> list[dict[str, Any]]:
        """For each kind of episode, how many the sample holds and how many the run has."""
        held = Counter(_kind(row) for row in self._rows if row.id in self._held)
        return [
            dict(zip(("task", "split", "status"), kind, strict=True), held=held[kind], total=total)
            for kind, total in sorted(Counter(map(_kind, self._rows)).items())
        ]

    def _queues(self, timeline: RunTimeline) -> list[_Queue]:
        queues: list[_Queue] = []
        unusual = [row for row in self._rows if row.status != "ok" or row.attempt > 1]
        for rows in _split(unusual, _kind).values():
            queues.append([row] for row in _spread(rows))
        for (_, split), rows in _split(self._rows, lambda row: (row.task, row.split)).items():
            groups = _by_example(rows) if split == "eval" else _spread(_groups(rows))
            queues.append(filter(self._has_turns, groups))
        by_id = {row.id: row for row in self._rows}
        queues.append([by_id[name]] for name in timeline.slowest(_SLOWEST) if name in by_id)
        # With all of the newest episodes, the timeline opens on a stretch that has no holes.
        queues.append(takewhile(self._has_turns, ([row] for row in reversed(self._rows[-LATEST_EPISODES:]))))
        return queues

    def _take_in_turns(self, queues: list[_Queue], turn_bytes: int) -> None:
        waiting = [(0.0, number, 0) for number in range(len(queues))]
        while waiting and len(self._held) < self._max_episodes:
            spent, number, misses = heapq.heappop(waiting)
            if (rows := next(queues[number], None)) is None:
                continue
            used = 0
            for row in rows:
                if row.id in self._held:
                    continue
                size = self._take(row, min(turn_bytes - used, self._bytes_left))
                if size is None:
                    misses += 1
                    continue
                misses = 0
                used += size
                spent += max(1 / self._max_episodes, size / self._max_bytes)
            if misses < _MAX_MISSES:
                heapq.heappush(waiting, (spent, number, misses))

    def _take(self, row: Row, room: int) -> int | None:
        """Returns the episode's size, or None if it does not fit."""
        if len(self._held) == self._max_episodes or self._sizes.get(row.id, 0) > room:
            return None
        shown, digests = self._run.pages.exported_episode(row)
        encoded = to_json(shown)
        size = self._sizes[row.id] = len(encoded)
        if size > room:
            return None
        self._held[row.id] = Raw(encoded)
        self._bytes_left -= size
        self.digests += digests
        return size

    def _has_turns(self, rows: list[Row]) -> bool:
        """False if `keep_detail` has removed them."""
        return any(not _read_detail(payload).stripped for _, payload in self._run.index.payloads(rows))


def _kind(row: Row) -> tuple[str, str, str]:
    return row.task, row.split, "retried" if row.status == "ok" and row.attempt > 1 else row.status


def _split(rows: Iterable[Row], key: Callable[[Row], _Key]) -> dict[_Key, list[Row]]:
    parts: dict[_Key, list[Row]] = {}
    for row in rows:
        parts.setdefault(key(row), []).append(row)
    return parts


def _groups(rows: Iterable[Row]) -> list[list[Row]]:
    return list(_split(rows, lambda row: row.group).values())


def _by_example(held_out: list[Row]) -> _Queue:
    """One example's groups after another's, so that an example can be compared across evaluations."""
    for rows in _split(held_out, lambda row: GroupId.parse(row.group).number).values():
        yield from _spread(_groups(rows))[:_EVALUATIONS]


def _spread(items: list[_Item]) -> list[_Item]:
    """The last, the first, and then the others in an order of which every beginning is spread evenly."""
    between = items[1:-1]
    # Multiples of the golden ratio fill a range evenly, and have no stride that could meet a pattern in the items.
    order = sorted(range(len(between)), key=lambda place: (place + 1) * 0.6180339887498949 % 1)
    return [*items[-1:], *items[:-1][:1], *(between[place] for place in order)]
