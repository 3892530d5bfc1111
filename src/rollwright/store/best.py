"""The record in best/ of which model that is. It is written with the weights, so the two never disagree."""

from pathlib import Path

import msgspec

from rollwright.types.life import HeldOutScore

RECORD_NAME = "best.json"


def write_score(folder: Path, score: HeldOutScore) -> None:
    (folder / RECORD_NAME).write_bytes(msgspec.json.encode(score) + b"\n")


def read_score(folder: Path) -> HeldOutScore | None:
    try:
        return msgspec.json.decode((folder / RECORD_NAME).read_bytes(), type=HeldOutScore)
    except (OSError, msgspec.DecodeError):
        return None
