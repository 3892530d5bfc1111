"""Counts a server's work, from what its replies say."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rollwright._engines.backend import Usage
from rollwright._engines.server import Piece


class Meter:
    def __init__(self) -> None:
        self.last_sign = 0.0
        """When a token last came, or else when the server was given work."""
        self._requests = 0
        self._busy_since = self._busy_seconds = 0.0
        self._decoded = 0
        self._prefill = 0.0
        self._reported_prompts = self._reported_hits = 0

    def usage(self) -> Usage:
        running = time.monotonic() - self._busy_since if self._requests else 0.0
        return Usage(self._busy_seconds + running, round(self._prefill), self._decoded)

    @contextmanager
    def request(self, prompt: int) -> Iterator[Callable[[Piece], None]]:
        pieces, cached = 0, None

        def count(piece: Piece) -> None:
            nonlocal pieces, cached
            pieces += 1
            cached = cached if piece.cached is None else piece.cached
            self._decoded += len(piece.token_ids)
            self.last_sign = time.monotonic()

        if not self._requests:
            self._busy_since = self.last_sign = time.monotonic()
        self._requests += 1
        try:
            yield count
        finally:
            self._requests -= 1
            if not self._requests:
                self._busy_seconds += time.monotonic() - self._busy_since
            if cached is not None:
                self._prefill += prompt - cached
                self._reported_prompts += prompt
                self._reported_hits += cached
            elif pieces:
                # vLLM tells of cache hits only at a request's end. One that is cut short is taken to be typical.
                self._prefill += prompt * (1 - self._reported_hits / max(self._reported_prompts, 1))
