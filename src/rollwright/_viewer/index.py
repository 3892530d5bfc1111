"""One small row for each episode of a run. Text and tokens stay on the disk until they are asked for."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from msgspec import Struct, msgpack

from rollwright._records.values import unpack
from rollwright._store.entries import Kind
from rollwright._store.segments import Frame, SegmentReader
from rollwright._viewer.follower import Follower


class Row(Struct, gc=False):
    id: str
    group: str
    task: str
    split: str
    status: str
    reward: float | None
    step: int | None
    start: float | None
    end: float | None
    frame: Frame
    """Its own entry or, if it was never played, its group's."""
    scored_in: Frame | None = None
    advantages: list[float | None] | None = None

    def public(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("id", "group", "task", "split", "status", "reward", "step")}


class _Head(Struct, gc=False):
    id: str
    group: str = ""
    task: str = ""
    status: str = "ok"
    reward: float | None = None
    step: int | None = None
    timeline: list[tuple[str, float, float]] = []


class _Group(Struct):
    split: str
    scores: list[_Head]
    unplayed: list[_Head]


class _Number(Struct):
    step: int


class _Step(Struct):
    metrics: _Number
    advantages: dict[str, list[float | None]]


read_head = msgpack.Decoder(_Head).decode
_read_group, _read_step = msgpack.Decoder(_Group).decode, msgpack.Decoder(_Step).decode


class EpisodeIndex(Follower):
    kinds = frozenset({Kind.TRAIN_EPISODE, Kind.EVAL_EPISODE, Kind.GROUP, Kind.STEP})

    def rows(self) -> list[Row]:
        """Those read so far, in the order in which they finished."""
        with self.lock:
            return list(self._rows.values())

    def payloads(self, rows: Iterable[Row]) -> Iterator[tuple[Row, bytes]]:
        with closing(SegmentReader(self.journal)) as reader:
            for row in rows:
                if (payload := reader.payload(row.frame)) is not None:
                    yield row, payload

    def final_score(self, row: Row) -> dict[str, Any]:
        """A reward over the whole group comes after the episode's own entry."""
        with closing(SegmentReader(self.journal)) as reader:
            payload = reader.payload(row.scored_in) if row.scored_in else None
        return next((score for score in unpack(payload)["scores"] if score["id"] == row.id), {}) if payload else {}

    def _clear(self) -> None:
        self._rows: dict[str, Row] = {}
        self.tasks: dict[str, str] = {}
        """Each name maps to itself, so that rows share one string."""

    def _take(self, frame: Frame, payload: bytes) -> None:
        if frame.kind == Kind.STEP:
            step = _read_step(payload)
            for name, advantages in step.advantages.items():
                if (row := self._rows.get(name)) and (row.step is None or step.metrics.step <= row.step):
                    row.step, row.advantages = step.metrics.step, advantages
        elif frame.kind == Kind.GROUP:
            group = _read_group(payload)
            for score in group.scores:
                if row := self._rows.get(score.id):
                    row.status, row.reward, row.scored_in = score.status, score.reward, frame
            for head in group.unplayed:
                self._add(head, group.split, frame)
        else:
            self._add(read_head(payload), "train" if frame.kind == Kind.TRAIN_EPISODE else "eval", frame)

    def _add(self, head: _Head, split: str, frame: Frame) -> None:
        start = end = None
        if head.timeline and frame.kind != Kind.GROUP:
            start, end = head.timeline[0][1], max([span[2] for span in head.timeline])
        task = self.tasks.setdefault(head.task, head.task)
        self._rows[head.id] = Row(
            head.id, head.group, task, split, head.status, head.reward, head.step, start, end, frame
        )


def entry_of(row: Row, payload: bytes) -> dict[str, Any]:
    entry: dict[str, Any] = unpack(payload)
    if row.frame.kind == Kind.GROUP:
        entry = next(unplayed for unplayed in entry["unplayed"] if unplayed["id"] == row.id)
    return entry
