"""Writes the record of a run: what each kind of entry holds, and when it reaches the disk."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

from msgspec.structs import asdict

from rollwright.store.detail import DetailLimit
from rollwright.store.entries import (
    EPISODE_KINDS,
    ImageIndex,
    Kind,
    episode_from_entry,
    episode_to_entry,
    score_of,
    with_files,
    without_files,
)
from rollwright.store.resume import read_batches, read_replay_log
from rollwright.store.segments import SegmentWriter
from rollwright.types.episode import Episode, Metrics, Split
from rollwright.types.errors import RunError
from rollwright.types.life import EarlyEnd, EndRequest, ForkOrigin
from rollwright.types.step import Batch, ExampleDraw
from rollwright.types.values import pack, prepacked, unpack
from rollwright.utils.redaction import public_episode, without_secrets


class Frames(Protocol):
    def append(self, kind: int, payload: bytes) -> None: ...

    def read(self) -> Iterator[tuple[int, bytes]]: ...

    def sync(self) -> None: ...

    def close(self) -> None: ...


class JournalWriter:
    """Every entry survives the death of the process. A step, and all before it, also survives that of the machine."""

    def __init__(self, place: Path | Frames, clock: Callable[[], float] = time.time) -> None:
        self._place, self._clock = place, clock
        with self._disk_errors():
            self._frames = SegmentWriter(place) if isinstance(place, Path) else place
            # A killed run may have left its last step unsynced, and this one is about to build a checkpoint on it.
            self._frames.sync()
        # Frames that are not on disk keep images in their episodes.
        self._images = ImageIndex(place) if isinstance(place, Path) else None
        self._limit: DetailLimit | None = None

    def limit_detail(self, limit: DetailLimit) -> None:
        """From here on, old episodes are stripped after steps and at the end."""
        self._limit = limit

    def add_start(
        self,
        identity: Mapping[str, Any],
        code: Mapping[str, Any],
        outdated: set[str],
        settings: Mapping[str, Any],
        origin: ForkOrigin | None = None,
    ) -> None:
        """`settings` are as in run.json, which has only the latest start's. A fork's first start has an `origin`."""
        entry = {"identity": identity, "code": code, "outdated": sorted(outdated), "settings": settings}
        self._append(Kind.START, entry | {"origin": origin and asdict(origin), "at": self._clock()})

    def add_stop(self, cause: Literal["error", "signal"], message: str) -> None:
        """The run has stopped before its end, and can be resumed."""
        self._append(Kind.STOP, {"cause": cause, "message": without_secrets(message), "at": self._clock()})

    def add_episode(self, episode: Episode, split: Split) -> None:
        self._append(EPISODE_KINDS[split], self._entry(episode))

    def add_attempt(self, episode: Episode) -> None:
        self._append(Kind.ATTEMPT, self._entry(episode))

    def add_group(self, group: str, ended: list[Episode], unplayed: list[Episode], split: Split, dropped: bool) -> None:
        scores = [public_episode(score_of(episode)) for episode in ended]
        episodes = {"scores": scores, "unplayed": list(map(self._entry, unplayed))}
        self._append(Kind.GROUP, {"id": group, "split": split, "dropped": dropped, **episodes})

    def add_batch(self, batch: Batch) -> None:
        self._append(Kind.BATCH, asdict(batch))

    def add_step(
        self, metrics: Metrics, advantages: dict[str, list[float | None]], busy: Sequence[tuple[float, float]] = ()
    ) -> None:
        times = {"at": self._clock(), "busy": [list(stretch) for stretch in busy]}
        self._append(Kind.STEP, {"metrics": metrics, **times, "advantages": advantages})
        with self._disk_errors():
            self._frames.sync()
            if self._limit:
                self._limit.after_step(metrics["step"], self._close_segment)

    def add_evaluation(self, metrics: Metrics) -> None:
        self._append(Kind.EVALUATION, {"metrics": metrics, "at": self._clock()})
        with self._disk_errors():  # The best model may be replaced because of it.
            self._frames.sync()

    def add_serving(self, version: int) -> None:
        self._append(Kind.SERVING, {"version": version, "at": self._clock()})

    def add_end(self, step: int, early: EarlyEnd | None = None) -> None:
        """The model of this step is saved, and nothing is left to do."""
        if self._limit:  # First, since a finished run is not started again.
            with self._disk_errors():
                self._limit.at_end(step, self._close_segment)
        self._append(Kind.END, {"step": step, "early": early and asdict(early)})

    def add_end_request(self, request: EndRequest) -> None:
        self._append(Kind.END_REQUEST, asdict(request))

    def add_fork(self, parent: str, step: int) -> None:
        """All before this entry is a copy of that run's journal."""
        self._append(Kind.FORK, {"parent": parent, "step": step, "at": self._clock()})

    def add_observation(self, observation: Mapping[str, Any]) -> None:
        """What the diagnosis reads besides metrics. A resume does not depend on it."""
        self._append(Kind.OBSERVATION, {**observation, "at": self._clock()})

    def add_draw(self, draw: ExampleDraw) -> None:
        self._append(Kind.PICK, asdict(draw))

    def add_growth(self, group: str, size: int) -> None:
        self._append(Kind.GROWTH, {"id": group, "size": size})

    def add_memory(self, task: str, snapshot: bytes) -> None:
        self._append(Kind.MEMORY, {"task": task, "snapshot": snapshot})

    def as_stored(self, episodes: list[Episode]) -> list[Episode]:
        stored = (without_files(public_episode(episode_to_entry(episode))) for episode in episodes)
        return [episode_from_entry(with_files(unpack(pack(entry)), files.__getitem__)) for entry, files in stored]

    def replay_log(self) -> Iterator[ExampleDraw | list[Episode] | int]:
        return read_replay_log(self._frames.read(), self._images.reader() if self._images else None)

    def batches(self, after: int) -> Iterator[tuple[Batch, list[list[Episode]]]]:
        yield from read_batches(self._frames.read(), after, self._images.reader() if self._images else None)

    def close(self) -> None:
        if self._limit:
            self._limit.close()
        with self._disk_errors():
            self._frames.close()

    def _close_segment(self) -> int:
        assert isinstance(self._frames, SegmentWriter)
        self._stored = set()  # The images in closed segments may now go, so later episodes must not rely on them.
        return self._frames.close_segment()

    @cached_property
    def _stored(self) -> set[str]:
        """Read after the writer has dropped a torn tail, and only in a run that has images."""
        return self._images.digests() if self._images else set()

    def _entry(self, episode: Episode) -> dict[str, Any]:
        """Writes the images that are new to the journal, so an episode is never there without its own."""
        entry = public_episode(episode_to_entry(episode))
        entry["turns"] = prepacked(entry["turns"])  # Their messages and notes were made plain in the agent's worker.
        entry["timeline"] = prepacked(entry["timeline"])
        if not self._images:
            return entry
        entry, files = without_files(entry)
        for digest, file in files.items():
            if digest not in self._stored:
                self._append(Kind.IMAGE, {"digest": digest, "file": file})
                self._stored.add(digest)
        return entry

    def _append(self, kind: Kind, entry: dict[str, Any]) -> None:
        with self._disk_errors():
            self._frames.append(kind, pack(entry))

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write the journal in {self._place}: {error.strerror}. "
                "Free some space or mend the disk, and the same command resumes the run."
            ) from error
