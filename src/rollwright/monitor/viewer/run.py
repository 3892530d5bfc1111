"""One run, and the answers to all that the page asks about it."""

import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from rollwright.config.settings import is_supervised
from rollwright.monitor.diagnosis import Diagnosis
from rollwright.monitor.viewer.curves import Curves, RunState
from rollwright.monitor.viewer.episode_pages import EpisodePages
from rollwright.monitor.viewer.episodes import EpisodeIndex
from rollwright.monitor.viewer.starts import describe_starts
from rollwright.monitor.viewer.timeline import RunTimeline
from rollwright.store.best import read_score
from rollwright.store.folder import RunFolder
from rollwright.store.lock import is_held
from rollwright.store.manifest import read_manifest
from rollwright.store.run import open_run
from rollwright.store.segments import list_segments
from rollwright.utils.redaction import public_settings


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
        """How many entries the diagnosis has read."""
        self._diagnosis_of: object = None
        self._diagnosing = threading.Lock()

    def news(self, seen: Seen) -> dict[str, Any]:
        # These come first, so that a run that ends while it is read has not been killed, and so that whatever is
        # written from now on counts as a change.
        was_held = is_held(self.folder.path)
        position, written_at = self._last_write()
        manifest = self._manifest()
        settings = manifest.get("settings", {})
        with self.curves.lock:
            curves = self.curves
            if seen.reading or curves.progress in (0, 1):  # A page that has nothing yet gets what there is at once.
                curves.advance()
            if seen.reading != curves.reading:
                seen = Seen()
            held = was_held or is_held(self.folder.path)
            return {
                "reading": curves.reading,
                "steps": curves.steps[seen.steps :],
                "evaluations": curves.evaluations[seen.evaluations :],
                "evidence": len(curves.evidence),
                "position": position,
                "state": self._state(held, written_at, manifest.get("format")),
                "held": held,
                "now": time.time(),
                "measured_at": curves.measured_at,
                "planned_steps": curves.planned_steps or (None if settings.get("epochs") else settings.get("steps")),
                "best": read_score(self.folder.best_path),
                "forks": list(curves.forks),
                "resumes": [start["step"] for start in curves.starts if start["step"]],
                "supervised": is_supervised(settings.get("loss")),
                "progress": curves.progress,
                "error": curves.error,
            }

    def details(self) -> dict[str, Any]:
        """For the Settings tab."""
        manifest = self._manifest()
        with self.curves.lock:
            starts = list(self.curves.starts)
        return {
            "starts": describe_starts(manifest, starts),
            "version": manifest.get("version"),
            "environments": [*manifest.get("earlier_environments", ()), manifest.get("environment", {})],
        }

    def diagnosis(self) -> dict[str, Any]:
        settings = self._settings()
        with self._diagnosing:
            with self.curves.lock:
                # START entries bring the settings of each resume. Format 1 has none.
                subject = (self.curves.reading, None if self.curves.starts else settings)
                evidence = list(self.curves.evidence)
            if subject != self._diagnosis_of:
                self._diagnosis = Diagnosis(settings)
                self._diagnosed = 0
                self._diagnosis_of = subject
            for kind, entry in evidence[self._diagnosed :]:
                self._diagnosis.read(kind, entry)
                self._diagnosed += 1
            return {"findings": self._diagnosis.findings(), "seconds_left": self._diagnosis.seconds_left()}

    def indexed(self) -> dict[str, Any]:
        """Reads on for a moment. The page calls it until `progress` is 1, so nothing is read that nobody looks at."""
        with self.index.lock:
            self.index.advance()
            return {"progress": self.index.progress, "tasks": sorted(self.index.tasks), "error": self.index.error}

    def timeline(self) -> RunTimeline:
        return RunTimeline(self.index, list(self.curves.marks))

    def _state(self, held: bool | None, written_at: float | None, format_number: int | None) -> RunState:
        """A step can take hours, so only the folder's lock tells a live run from one that was killed."""
        if self.curves.progress < 1:
            return RunState("reading")
        if self.curves.ending and not self.curves.error:
            return self.curves.ending
        if held:
            return RunState("live", at=written_at)
        if written_at is None:
            return RunState("not started")
        if held is None or self.curves.error:  # Its end may be in the part that cannot be read.
            return RunState("unfinished", at=written_at)
        if format_number == 1:
            return RunState("stopped", message="A run of format 1 does not record why. See train.log.", at=written_at)
        return RunState("killed", at=written_at)

    def _manifest(self) -> dict[str, Any]:
        return read_manifest(self.folder.path) or {}

    def _settings(self) -> dict[str, Any]:
        """A folder of format 1 may hold secrets, which must not get into a report."""
        return public_settings(self._manifest().get("settings", {}))

    def _last_write(self) -> tuple[str | None, float | None]:
        """How far the journal goes, and when it got there."""
        try:
            path = list_segments(self.folder.journal_path)[-1]
            status = path.stat()
        except (OSError, IndexError):
            return None, None
        return f"{path.name}:{status.st_size}", status.st_mtime


def open_runs(paths: Sequence[Path]) -> list[ViewedRun]:
    """Each is named by its folder, with as much of its path as tells them apart."""
    folders = list(dict.fromkeys(open_run(path).path for path in paths))
    if len({folder.name for folder in folders}) == len(folders):
        return [ViewedRun(folder, folder.name) for folder in folders]
    common = os.path.commonpath([folder.parent for folder in folders])
    return [ViewedRun(folder, str(folder.relative_to(common))) for folder in folders]
