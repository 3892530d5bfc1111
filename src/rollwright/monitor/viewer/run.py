"""One run, and the answers to all that the page asks about it."""

import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Raw, Struct, msgpack

from rollwright.config.settings import is_supervised
from rollwright.monitor.diagnosis import Diagnosis, Finding
from rollwright.monitor.viewer.episode_pages import EpisodePages
from rollwright.monitor.viewer.episodes import EpisodeIndex, read_head
from rollwright.monitor.viewer.follower import Follower
from rollwright.store.entries import Kind
from rollwright.store.folder import RunFolder
from rollwright.store.manifest import read_manifest
from rollwright.store.run import open_run
from rollwright.store.segments import Frame
from rollwright.types.episode import Metrics
from rollwright.types.values import unpack
from rollwright.utils.redaction import public_settings

# The limits of one window of the timeline.
MAX_EPISODES = 2000
_MAX_MARKS = 2000
_LATEST_EPISODES = 400


class Mark(Struct):
    """A step, an evaluation or a weight update on the timeline."""

    kind: str
    number: int
    at: float
    busy: list[tuple[float, float]]


class _CurveEntry(Struct):
    metrics: Raw = Raw()
    version: int = 0
    at: float | None = None
    busy: list[tuple[float, float]] = []


_read_entry = msgpack.Decoder(_CurveEntry).decode


class Curves(Follower):
    """A run's steps, evaluations and weight updates, read without its episodes."""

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


class Window(Struct):
    """In Unix time. With neither end, the time of the latest episodes."""

    start: float | None = None
    end: float | None = None
    step: int | None = None
    """In place of the ends: the time in which this step's episodes were played and learned."""


def timeline(index: EpisodeIndex, marks: list[Mark], window: Window, latest: int = _LATEST_EPISODES) -> dict[str, Any]:
    """What the episodes and the learner did in one window of time."""
    timed = [(row.start, row.end, row) for row in index.rows() if row.start is not None and row.end is not None]
    if not timed:
        return {"episodes": [], "marks": [], "total": 0, "extent": None}
    first = min(start for start, _, _ in timed)
    last = max(max(end for _, end, _ in timed), marks[-1].at if marks and index.progress == 1 else 0)
    if moments := _moments_of(window.step, [start for start, _, row in timed if row.step == window.step], marks):
        start, end = min(moments), max(moments)
    elif window.start is None or window.end is None:
        start, end = min(start for start, _, _ in timed[-latest:]), last
    else:
        start, end = window.start, window.end
    rows = [row for began, ended, row in timed if began <= end and ended >= start]
    episodes = [
        row.public() | {"spans": read_head(payload).timeline}
        for row, payload in index.payloads(_even_sample(rows, MAX_EPISODES))
    ]
    seen = [mark for mark in marks if mark.at >= start and (mark.busy[0][0] if mark.busy else mark.at) <= end]
    return {
        "episodes": episodes,
        "marks": _even_sample(seen, _MAX_MARKS),
        "total": len(rows),
        "window": (start, end),
        "extent": (first, last),
    }


def _even_sample(items: list[Any], most: int) -> list[Any]:
    """An even sample, in order, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[number * (len(items) - 1) // max(most - 1, 1)] for number in range(most)]


def _moments_of(step: int | None, starts: list[float], marks: list[Mark]) -> list[float]:
    """When the step's episodes began, and when its marks were made."""
    if step is None or not starts:
        return []
    return starts + [mark.at for mark in marks if mark.number == step]


class Seen(Struct):
    """What the page has already."""

    reading: str = ""
    steps: int = 0
    evaluations: int = 0


class ViewedRun:
    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self.folder = RunFolder(path)
        self.curves = Curves(self.folder.journal_path)
        self.index = EpisodeIndex(self.folder.journal_path)
        self.pages = EpisodePages(self.folder, self.index, self._settings)
        self._diagnosis = Diagnosis({})
        self._diagnosed = 0
        """How many steps the diagnosis has seen."""
        self._diagnosis_of: object = None
        self._diagnosing = threading.Lock()

    def news(self, seen: Seen) -> dict[str, Any]:
        written = self._last_segment()  # First, so that whatever is written from now on counts as a change.
        with self.curves.lock:
            curves = self.curves
            if seen.reading or curves.progress in (0, 1):  # A page that has nothing yet gets what there is at once.
                curves.advance()
            if seen.reading != curves.reading:
                seen = Seen()
            return {
                "reading": curves.reading,
                "steps": curves.steps[seen.steps :],
                "evaluations": curves.evaluations[seen.evaluations :],
                "position": written and written.st_size,
                "finished": curves.finished,
                "supervised": is_supervised(self._settings().get("loss")),
                "idle_seconds": written and time.time() - written.st_mtime,
                "progress": curves.progress,
                "error": curves.error,
            }

    def manifest(self) -> dict[str, Any]:
        """A folder of format 1 may hold secrets, which must not get into a report."""
        manifest = read_manifest(self.folder.path) or {}
        manifest.pop("identity", None)
        return manifest | {"settings": public_settings(manifest.get("settings", {}))}

    def findings(self) -> list[Finding]:
        settings = self._settings()
        with self._diagnosing:
            with self.curves.lock:
                subject = (self.curves.reading, settings)
                steps = list(self.curves.steps)
            if subject != self._diagnosis_of:  # A resume may change the settings.
                self._diagnosis = Diagnosis(settings)
                self._diagnosed = 0
                self._diagnosis_of = subject
            for metrics in steps[self._diagnosed :]:
                self._diagnosis.add(metrics)
                self._diagnosed += 1
            return self._diagnosis.findings()

    def indexed(self) -> dict[str, Any]:
        """Reads on for a moment. The page calls it until `progress` is 1, so nothing is read that nobody looks at."""
        with self.index.lock:
            self.index.advance()
            return {"progress": self.index.progress, "tasks": sorted(self.index.tasks), "error": self.index.error}

    def timeline(self, window: Window) -> dict[str, Any]:
        return timeline(self.index, list(self.curves.marks), window)

    def _settings(self) -> dict[str, Any]:
        return dict(self.manifest().get("settings", {}))

    def _last_segment(self) -> os.stat_result | None:
        try:
            return max(self.folder.journal_path.glob("*.seg")).stat()
        except (OSError, ValueError):
            return None


def open_runs(paths: Sequence[Path]) -> list[ViewedRun]:
    """Each is named by its folder, with as much of its path as tells them apart."""
    folders = list(dict.fromkeys(open_run(path).path for path in paths))
    if len({folder.name for folder in folders}) == len(folders):
        return [ViewedRun(folder, folder.name) for folder in folders]
    common = os.path.commonpath([folder.parent for folder in folders])
    return [ViewedRun(folder, str(folder.relative_to(common))) for folder in folders]
