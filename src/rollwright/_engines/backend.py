"""What a sampler's worker asks of the thing that samples for it."""

from collections.abc import Callable, Mapping
from typing import NoReturn, Protocol

from msgspec import Struct
from torch import Tensor

from rollwright._records.errors import RunError
from rollwright._records.sampling import Completion, Request, Tokens


class Usage(Struct, frozen=True):
    """Totals since the start."""

    busy_seconds: float = 0.0
    prefill_tokens: int = 0
    """Those that were computed, not read from a cache."""
    decoded_tokens: int = 0


class EngineLost(Exception):
    """The engine is dead or stuck. Unlike a `RunError`, this is no reason to stop a run: a new one may do better."""


class Backend(Protocol):
    """It starts with the base model's weights, as version 0. Any method may raise `EngineLost`."""

    context: int
    """The most tokens in a prompt and its reply."""

    async def generate(self, request: Request, progress: Callable[[Tokens], None]) -> Completion:
        """`progress` gets each token after `request.begun` once, in order. Cancelling the call aborts the request."""

    async def stage(self, version: int, weights: Mapping[str, Tensor]) -> None:
        """The slow part of an update, during which generation goes on. It replaces what was staged before.

        The weights are named as in `Network.trainable`, and must stay as they are until they have been loaded.
        """

    async def swap(self) -> None:
        """Loads and verifies what was staged. Replies keep their tokens. During sleep, it is put off until `wake`."""

    async def sleep(self) -> None:
        """Frees the GPU's memory. Replies keep their tokens, and wait."""

    async def wake(self) -> None: ...

    async def watch(self) -> NoReturn:
        """Raises when the engine is dead or stuck."""

    def usage(self) -> Usage: ...


def check_weights(weights: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    if unmatched := sorted(shapes.keys() ^ weights.keys()):
        raise RunError(f"The weight sync failed: only one of the learner and the sampler has {unmatched[0]}.")
    for name, weight in weights.items():
        if weight.shape != shapes[name]:
            raise RunError(f"The weight sync failed: {name} has the shape {tuple(weight.shape)}, not {shapes[name]}.")
        if not weight.isfinite().all():
            raise RunError(f"The weight sync failed: {name} is not finite. Lower `lr`, or choose a wider `precision`.")
