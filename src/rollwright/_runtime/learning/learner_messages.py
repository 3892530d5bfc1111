"""What the driver and the ranks of a learner pool say to each other, beyond the model worker's messages."""

from pathlib import Path

from msgspec import Struct

from rollwright._config.settings import Settings
from rollwright._runtime.learning.model_messages import RunFacts
from rollwright._weights.shelf import ShelfSpec

OUT_OF_MEMORY = 86
"""The exit code of a rank whose micro-batch did not fit."""
PEER_LOST = 87
"""The exit code of a rank that lost another."""


class LoadLearner(Struct):
    settings: Settings
    """Without the user's code."""
    rank: int
    ranks: int
    checkpoint: Path | None
    shelf: ShelfSpec
    offload: bool = False
    takes_turns: bool = False
    shared: Path | None = None
    """A folder that the driver has made in `out`, and that every rank must see."""
    objective: bytes | None = None
    facts: RunFacts = RunFacts()


class Meeting(Struct):
    """From rank 0, if there are others, for the driver to pass on to them."""

    host: str
    place: int | str
    """A port, or a file."""


class LearnerLoaded(Struct):
    micro_batch_tokens: int
    notes: list[str]


class Publish(Struct):
    version: int
    afresh: bool = False
    """As a full copy, in place of all that is on the shelf."""


class Published(Struct):
    version: int
    bytes: int
    """What all ranks wrote. 0 if the version was on the shelf already."""


class Rest(Struct):
    """Frees the GPUs until the next message that needs them."""


class Resting(Struct):
    pass
