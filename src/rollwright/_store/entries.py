"""The kinds of entry in a journal."""

from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

from rollwright._records.episode import Episode, Split
from rollwright._records.values import unpack
from rollwright._store.segments import read_frames


class Kind(IntEnum):
    TRAIN_EPISODE = 1
    EVAL_EPISODE = 2
    GROUP = 3
    STEP = 4
    EVALUATION = 5
    BATCH = 6
    END = 7
    SERVING = 8
    MEMORY = 9
    PICK = 10
    GROWTH = 11
    START = 12
    IMAGE = 20


EPISODE_KINDS: dict[Split, Kind] = {"train": Kind.TRAIN_EPISODE, "eval": Kind.EVAL_EPISODE}
_SCORE_FIELDS = ("status", "reason", "cause", "rewards", "reward")


def score_of(episode: Episode) -> dict[str, Any]:
    return {key: getattr(episode, key) for key in ("id", *_SCORE_FIELDS)}


def with_score(episode: Episode, score: dict[str, Any]) -> Episode:
    for key in _SCORE_FIELDS:
        setattr(episode, key, score.get(key))  # Format 1 has no `cause`.
    return episode


def read_entries(path: Path, *kinds: Kind) -> Iterator[tuple[Kind, dict[str, Any]]]:
    """The entries of these kinds, in order. The others are checked but not decoded."""
    for kind, payload in read_frames(path):
        if kind in kinds:
            yield Kind(kind), unpack(payload)
