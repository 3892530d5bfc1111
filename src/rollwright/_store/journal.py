"""The record of a run: what each kind of entry holds, and when it reaches the disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

from rollwright._records.episode import Episode, Metrics, Split
from rollwright._records.errors import RunError
from rollwright._store.episodes import episode_to_entry
from rollwright._store.segments import SegmentWriter, read_frames
from rollwright._store.values import pack, unpack


class Kind(IntEnum):
    TRAIN_EPISODE = 1
    EVAL_EPISODE = 2
    RESCORE = 3
    STEP = 4
    EVALUATION = 5


EPISODE_KINDS: dict[Split, Kind] = {"train": Kind.TRAIN_EPISODE, "eval": Kind.EVAL_EPISODE}
SCORE_FIELDS = ("status", "reason", "rewards", "reward")


class JournalWriter:
    """Every entry survives the death of the process. A step, and all before it, also survives that of the machine."""

    def __init__(self, path: Path) -> None:
        self._path = Path(path)
        with self._disk_errors():
            self._segments = SegmentWriter(self._path)

    def add_episode(self, episode: Episode, split: Split) -> None:
        self._append(EPISODE_KINDS[split], episode_to_entry(episode))

    def rescore(self, episode: Episode) -> None:
        self._append(Kind.RESCORE, {key: getattr(episode, key) for key in ("id", *SCORE_FIELDS)})

    def add_step(self, metrics: Metrics, advantages: dict[str, list[float | None]]) -> None:
        self._append(Kind.STEP, {"metrics": metrics, "advantages": advantages})
        with self._disk_errors():
            self._segments.sync()

    def add_evaluation(self, metrics: Metrics) -> None:
        self._append(Kind.EVALUATION, {"metrics": metrics})

    def close(self) -> None:
        with self._disk_errors():
            self._segments.close()

    def _append(self, kind: Kind, entry: dict[str, Any]) -> None:
        with self._disk_errors():
            self._segments.append(kind, pack(entry))

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write the journal in {self._path}: {error.strerror}. Free some space, or choose another `out`."
            ) from error


def read_entries(path: Path, *kinds: Kind) -> Iterator[tuple[Kind, dict[str, Any]]]:
    """The entries of these kinds, in order. The others are checked but not decoded."""
    for kind, payload in read_frames(path):
        if kind in kinds:
            yield Kind(kind), unpack(payload)
