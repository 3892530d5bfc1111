"""A run's steps, evaluations and weight updates, read without its episodes."""

from msgspec import Raw, Struct, msgpack

from rollwright._records.episode import Metrics
from rollwright._records.values import unpack
from rollwright._store.entries import Kind
from rollwright._store.segments import Frame
from rollwright._viewer.follower import Follower


class Mark(Struct):
    """A step, an evaluation or a weight update on the timeline."""

    kind: str
    number: int
    at: float
    busy: list[tuple[float, float]]


class _Entry(Struct):
    metrics: Raw = Raw()
    version: int = 0
    at: float | None = None
    busy: list[tuple[float, float]] = []


_read_entry = msgpack.Decoder(_Entry).decode


class Curves(Follower):
    kinds = frozenset({Kind.STEP, Kind.EVALUATION, Kind.SERVING, Kind.END})

    def _clear(self) -> None:
        self.steps: list[Metrics] = []
        self.evaluations: list[Metrics] = []
        self.marks: list[Mark] = []
        self.finished = False

    def _take(self, frame: Frame, payload: bytes) -> None:
        self.finished = frame.kind == Kind.END
        if self.finished:
            return
        entry = _read_entry(payload)
        number = entry.version
        if frame.kind != Kind.SERVING:
            metrics = unpack(bytes(entry.metrics))
            (self.steps if frame.kind == Kind.STEP else self.evaluations).append(metrics)
            number = metrics["step"]
        if entry.at is not None:
            self.marks.append(Mark(Kind(frame.kind).name.lower(), number, entry.at, entry.busy))
