"""An index of a run's episodes and attempts, which follows its journal."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from sys import intern
from typing import Any
from zlib import crc32

from msgspec import Raw, Struct, msgpack

from rollwright.monitor.viewer.follower import Follower
from rollwright.store.entries import Kind
from rollwright.store.segments import Frame, SegmentReader
from rollwright.types.episode import split_of
from rollwright.types.values import unpack
from rollwright.utils.redaction import public_episode

_TEXT_FIELDS = frozenset(
    {"parent", "base", "shared_messages", "messages", "prefix", "text", "reasoning", "tool_calls", "finish_reason"}
    | {"player", "train", "reward", "info"}
)


class Row(Struct, gc=False):
    """What the index keeps of an episode, or of a failed attempt at one. Text and tokens stay on the disk."""

    id: str
    group: str
    task: str
    split: str
    status: str
    reward: float | None
    step: int | None
    """The step that it evaluated, or the first that took its group, even if that step left it out."""
    start: float | None
    end: float | None
    frame: Frame
    """Its own entry or, if it was never played, its group's."""
    number: int
    """Its place in the order in which the rows were added."""
    changed: int
    """The index's `revision` when it was added, scored or trained on."""
    attempt: int = 1
    """Counts from 1, over all starts of the run."""
    retried: bool = False
    """Whether it is an attempt that failed, and was to be played again."""
    example: int | None = None
    """A checksum of a held-out example, unless `keep_detail` has removed that."""
    scored_in: Frame | None = None
    advantages: list[float | None] | None = None
    """None unless a step trained on it."""

    def public(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _PUBLIC_FIELDS} | {"trained": self.advantages is not None}


_PUBLIC_FIELDS = ("id", "group", "task", "split", "status", "reward", "step", "attempt", "retried")


class _EpisodeSummary(Struct, gc=False):
    id: str
    group: str = ""
    task: str = ""
    status: str = "ok"
    reward: float | None = None
    step: int | None = None
    example: Raw = Raw()
    stripped: bool = False
    timeline: list[tuple[str, float, float]] = []


class _Group(Struct):
    split: str
    scores: list[_EpisodeSummary]
    unplayed: list[_EpisodeSummary]


class _Batch(Struct):
    step: int
    groups: list[str]


class _StepNumber(Struct):
    step: int


class _Step(Struct):
    metrics: _StepNumber
    advantages: dict[str, list[float | None]]


read_head = msgpack.Decoder(_EpisodeSummary).decode
_read_group = msgpack.Decoder(_Group).decode
_read_batch = msgpack.Decoder(_Batch).decode
_read_step = msgpack.Decoder(_Step).decode
_read_fields = msgpack.Decoder(dict[str, Raw]).decode
_read_list = msgpack.Decoder(list[dict[str, Raw]]).decode


class EpisodeIndex(Follower):
    kinds = frozenset({Kind.TRAIN_EPISODE, Kind.EVAL_EPISODE, Kind.ATTEMPT, Kind.GROUP, Kind.BATCH, Kind.STEP})

    def rows(self) -> list[Row]:
        """The episodes read so far, each as its last attempt, in the order in which they ended."""
        with self.lock:
            return list(self._ended.values())

    def played(self) -> list[Row]:
        """As `rows`, with the attempts that failed and were retried."""
        with self.lock:
            return list(self._played)

    def members(self, group: str) -> list[Row]:
        """What `played` has of one group."""
        with self.lock:
            return list(self._groups.get(group, ()))

    def payloads(self, rows: Iterable[Row]) -> Iterator[tuple[Row, bytes]]:
        with closing(SegmentReader(self.journal)) as reader:
            for row in rows:
                if (payload := reader.payload(row.frame)) is not None:
                    yield row, payload

    def _clear(self) -> None:
        self.revision = 0
        """How many entries were taken."""
        self.tasks: set[str] = set()
        self._played: list[Row] = []
        self._ended: dict[str, Row] = {}
        self._groups: dict[str, list[Row]] = {}
        self._failed_attempts = Counter[str]()
        self._batches: dict[int, list[str]] = {}
        """The groups of the steps that are being learned."""

    def _take(self, frame: Frame, payload: bytes) -> None:
        self.revision += 1
        if frame.kind == Kind.STEP:
            self._take_step(_read_step(payload))
        elif frame.kind == Kind.BATCH:
            batch = _read_batch(payload)
            self._batches[batch.step] = batch.groups
        elif frame.kind == Kind.GROUP:
            group = _read_group(payload)
            for score in group.scores:
                if row := self._ended.get(score.id):
                    row.status, row.reward = intern(score.status), score.reward
                    row.scored_in, row.changed = frame, self.revision
            for head in group.unplayed:
                self._add(head, group.split, frame)
        elif frame.kind == Kind.ATTEMPT:
            head = read_head(payload)
            self._add(head, split_of(head.group), frame)
            self._failed_attempts[head.id] += 1
        else:
            self._add(read_head(payload), "train" if frame.kind == Kind.TRAIN_EPISODE else "eval", frame)

    def _take_step(self, entry: _Step) -> None:
        step = entry.metrics.step
        groups = set(self._batches.pop(step, ()))
        for name, advantages in entry.advantages.items():
            # A replay may train on an episode again. The first step counts.
            if (row := self._ended.get(name)) and (row.step is None or step <= row.step):
                row.advantages = advantages
                groups.add(row.group)
        for group in groups:
            for row in self._groups.get(group, ()):
                if row.step is None or step <= row.step:
                    row.step, row.changed = step, self.revision

    def _add(self, head: _EpisodeSummary, split: str, frame: Frame) -> None:
        start = end = None
        if head.timeline and frame.kind != Kind.GROUP:
            start, end = head.timeline[0][1], max([span[2] for span in head.timeline])
        row = Row(
            id=head.id,
            group=intern(head.group),
            task=intern(head.task),
            split=split,
            status=intern(head.status),
            reward=head.reward,
            step=head.step,
            start=start,
            end=end,
            frame=frame,
            number=len(self._played),
            changed=self.revision,
            attempt=self._failed_attempts.get(head.id, 0) + 1,
            retried=frame.kind == Kind.ATTEMPT,
            example=crc32(head.example) if split == "eval" and not head.stripped else None,
        )
        self.tasks.add(row.task)
        if not row.retried:
            earlier = self._ended.get(row.id)
            self._ended[row.id] = row
            if earlier:  # As in `Run.episodes`, the later entry stands.
                row.number = earlier.number
                self._played[row.number] = row
                self._groups[row.group] = [row if each is earlier else each for each in self._groups[row.group]]
                return
        self._played.append(row)
        self._groups.setdefault(row.group, []).append(row)


def entry_of(row: Row, payload: bytes, columns: Container[str] = ()) -> dict[str, Any]:
    """Its turns have their text, and those of their `columns` of numbers, which take far longer to decode."""
    entry = _read_fields(payload)
    if row.frame.kind == Kind.GROUP:
        entry = next(each for each in _read_list(entry["unplayed"]) if msgpack.decode(each["id"]) == row.id)
    turns = [
        {name: value for name, value in turn.items() if name in _TEXT_FIELDS or name in columns}
        for turn in _read_list(entry["turns"])
    ]
    unpacked: dict[str, Any] = unpack(msgpack.encode({**entry, "turns": turns}))
    return unpacked


class EntryReader:
    """Reads episodes for one request. Close it after use."""

    def __init__(self, journal: Path) -> None:
        self._entries = SegmentReader(journal)
        self._groups = SegmentReader(journal)
        # Neighbours in a list are mostly of a few groups.
        self._group_payload = lru_cache(maxsize=64)(self._groups.payload)

    def payload(self, row: Row) -> bytes | None:
        """None if the journal was replaced or damaged since it was indexed."""
        return self._entries.payload(row.frame)

    def scores(self, row: Row) -> bytes:
        """Its group's entry, which has what a reward over the whole group made of it. Empty until there is one."""
        return (row.scored_in and self._group_payload(row.scored_in)) or b""

    def entry(self, row: Row, payload: bytes, columns: Container[str] = ()) -> dict[str, Any]:
        """With its final score. A folder of format 1 may hold secrets, which are hidden here."""
        entry = entry_of(row, payload, columns)
        if scores := self.scores(row):
            entry |= next((score for score in unpack(scores)["scores"] if score["id"] == row.id), {})
        return public_episode(entry)

    def close(self) -> None:
        self._entries.close()
        self._groups.close()
