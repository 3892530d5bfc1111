"""All that a journal says of a run besides its episodes: steps, evaluations, starts, and how it ended."""

from typing import Any, Literal

from msgspec import Raw, Struct, msgpack

from rollwright.monitor.diagnosis import Diagnosis
from rollwright.monitor.viewer.follower import Follower
from rollwright.store.entries import Kind
from rollwright.store.segments import Frame
from rollwright.types.episode import Metrics
from rollwright.types.values import unpack


class Mark(Struct):
    """A step, an evaluation or a weight update on the timeline."""

    kind: str
    number: int
    at: float
    busy: list[tuple[float, float]]


class RunState(Struct):
    name: Literal["reading", "not started", "live", "finished", "stopped", "killed", "unfinished"]
    cause: str | None = None
    """Why it stopped, or finished early: "error", "signal", "patience" or "callback"."""
    message: str | None = None
    at: float | None = None


class _TimedEntry(Struct):
    """A step's entry also has the advantages of its episodes, which are skipped."""

    metrics: Raw = Raw()
    version: int = 0
    at: float | None = None
    busy: list[tuple[float, float]] = []


_read_timed = msgpack.Decoder(_TimedEntry).decode
_TIMED_KINDS = frozenset({Kind.STEP, Kind.EVALUATION, Kind.SERVING})


class Curves(Follower):
    kinds = _TIMED_KINDS | Diagnosis.kinds | {Kind.START, Kind.STOP, Kind.END, Kind.FORK}

    def _clear(self) -> None:
        self.steps: list[Metrics] = []
        self.evaluations: list[Metrics] = []
        self.marks: list[Mark] = []
        self.starts: list[dict[str, Any]] = []
        """Each START entry, with the `step` that the run had reached."""
        self.planned_steps: int | None = None
        """Known also where the settings give `epochs`."""
        self.forks: list[dict[str, Any]] = []
        self.ending: RunState | None = None
        """Set if the latest start recorded its end or its stop, or if this is a fork that has had no start."""
        self.evidence: list[tuple[int, dict[str, Any]]] = []
        """The entries that the diagnosis reads."""
        self.measured_at: float | None = None
        """When the latest step or evaluation ended."""

    def _take(self, frame: Frame, payload: bytes) -> None:
        if frame.kind in _TIMED_KINDS:
            self.ending = None  # Format 1 has no entry for a start.
            entry = self._take_timed(Kind(frame.kind), _read_timed(payload))
        else:
            entry = unpack(payload)
            self._take_event(frame.kind, entry)
        if frame.kind in Diagnosis.kinds:
            self.evidence.append((frame.kind, entry))

    def _take_timed(self, kind: Kind, entry: _TimedEntry) -> dict[str, Any]:
        metrics: Metrics = {}
        if kind != Kind.SERVING:
            metrics = unpack(bytes(entry.metrics))
            (self.steps if kind == Kind.STEP else self.evaluations).append(metrics)
            self.measured_at = entry.at
        if entry.at is not None:
            self.marks.append(Mark(kind.name.lower(), metrics.get("step", entry.version), entry.at, entry.busy))
        return {"metrics": metrics, "at": entry.at}

    def _take_event(self, kind: int, entry: dict[str, Any]) -> None:
        match kind:
            case Kind.START:
                self.ending = None
                self.starts.append(entry | {"step": self.steps[-1]["step"] if self.steps else 0})
            case Kind.STOP:
                self.ending = RunState("stopped", entry["cause"], entry["message"], entry["at"])
            case Kind.END:
                early = entry.get("early") or {}
                self.ending = RunState("finished", early.get("cause"), early.get("message"), self.measured_at)
            case Kind.OBSERVATION:
                self.planned_steps = entry.get("steps", self.planned_steps)
            case Kind.FORK:
                self.ending = RunState("not started")
                self.forks.append(entry)
