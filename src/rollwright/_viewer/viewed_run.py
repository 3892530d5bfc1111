"""One run, and the answers to all that the page asks about it."""

import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from tokenizers import Tokenizer

from rollwright._config.imitation import is_supervised
from rollwright._control.diagnosis import Diagnosis, Finding
from rollwright._store.folder import RunFolder
from rollwright._store.images import ImageIndex
from rollwright._store.manifest import read_manifest
from rollwright._store.run import open_run
from rollwright._system.redaction import public_episode, public_settings
from rollwright._viewer.curves import Curves
from rollwright._viewer.index import EpisodeIndex, Row, entry_of
from rollwright._viewer.listing import Query, list_episodes
from rollwright._viewer.timeline import Window, timeline
from rollwright._viewer.transcript import find_tokenizer, transcript


class Seen(Struct):
    """What the page has already."""

    reading: str = ""
    steps: int = 0
    evaluations: int = 0


class ViewedRun:
    def __init__(self, path: Path, name: str) -> None:
        self.name, self.folder = name, RunFolder(path)
        self.curves, self.index = Curves(self.folder.journal_path), EpisodeIndex(self.folder.journal_path)
        self.images = ImageIndex(self.folder.journal_path)
        self._tokenizer: Tokenizer | None = None
        self._diagnosis, self._diagnosed = Diagnosis({}), 0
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
                subject, steps = (self.curves.reading, settings), list(self.curves.steps)
            if subject != self._diagnosis_of:  # A resume may change the settings.
                self._diagnosis, self._diagnosed, self._diagnosis_of = Diagnosis(settings), 0, subject
            for metrics in steps[self._diagnosed :]:
                self._diagnosis.add(metrics)
                self._diagnosed += 1
            return self._diagnosis.findings()

    def indexed(self) -> dict[str, Any]:
        """Reads on for a moment. The page calls it until `progress` is 1, so nothing is read that nobody looks at."""
        with self.index.lock:
            self.index.advance()
            return {"progress": self.index.progress, "tasks": sorted(self.index.tasks), "error": self.index.error}

    def episodes(self, query: Query) -> dict[str, Any]:
        return list_episodes(self.index, query)

    def timeline(self, window: Window) -> dict[str, Any]:
        return timeline(self.index, list(self.curves.marks), window)

    def group(self, name: str) -> list[dict[str, Any]]:
        return self.transcripts([row for row in self.index.rows() if row.group == name])

    def transcripts(self, rows: list[Row]) -> list[dict[str, Any]]:
        if self._tokenizer is None:
            self._tokenizer = find_tokenizer(self.folder, self._settings().get("model"))
        return [
            transcript(row, public_episode(entry_of(row, payload) | self.index.final_score(row)), self._tokenizer)
            for row, payload in self.index.payloads(rows)
        ]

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
