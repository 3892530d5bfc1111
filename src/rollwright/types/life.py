"""A run's life beyond its steps: its held-out scores, an early end, and where a fork took over."""

from typing import Literal

from msgspec import Struct


class HeldOutScore(Struct, frozen=True):
    """The held-out reward of one version."""

    step: int
    reward: float | None


class EndRequest(Struct, frozen=True):
    """A callback's wish to end, after `step`, a run that was to have `steps`."""

    step: int
    steps: int
    callback: str


class EarlyEnd(Struct, frozen=True):
    cause: Literal["patience", "callback"]
    message: str


class ForkOrigin(Struct, frozen=True, kw_only=True):
    """How a fork's own steps follow those of its parent, whose size and data may have been different."""

    step: int
    """The parent's last."""
    used: int
    """How many slots the steps up to it have used up."""
    first: int
    """The slot at which the order of the examples begins. It is 0 unless a fork has changed the data."""
    seed: int
    by_epoch: bool
    """With `seed`, it fixes that order. A fork that keeps the data keeps both, and so its place in the data."""
    selecting_since: int
    """The selections are shown only what came after this step."""
