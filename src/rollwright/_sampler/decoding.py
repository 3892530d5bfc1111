"""A request in flight, and what the sampler asks of the code that runs the model for it."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from rollwright._records.sampling import Request, allowed_next


class Stream:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt_ids)
        """The prompt, then the reply so far."""
        self.logprobs: list[float] = []
        self.versions: list[int] = []

    @property
    def reply(self) -> list[int]:
        return self.tokens[len(self.request.prompt_ids) :]

    @property
    def most_cached(self) -> int:
        """How many tokens it can come to hold in a cache. A reply's last token is never fed back."""
        return len(self.request.prompt_ids) + self.request.max_tokens - 1

    def allowed(self) -> tuple[int, ...] | None:
        return allowed_next(self.request.choice_ids, self.reply) if self.request.choice_ids else None


class Decoder(Protocol):
    capacity: int
    """The most tokens that the cache holds."""
    tokens_computed: int

    def admit(self, stream: Stream) -> bool:
        """Reserves room for the whole reply, so that a stream that has started always finishes. False if none."""

    def release(self, stream: Stream) -> None: ...

    def clear(self) -> None:
        """Releases every stream and forgets all that was computed."""

    def advance(self, streams: Sequence[Stream]) -> tuple[dict[Stream, int], Tensor]:
        """Runs the model once. Returns hidden states, and which row is the last of each stream that is ready."""
