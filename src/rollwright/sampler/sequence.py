"""A reply in the making, and the rule that ends it. The built-in engine, vLLM and SGLang all sample into one of these.

It holds no state of an engine, so an engine can be stopped at any token and asked again.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec.structs import replace

from rollwright.model.constraints import Constraint, TokenSet, compute_masks
from rollwright.model.images import TEXT_ONLY, SequenceImages
from rollwright.types.images import keyed
from rollwright.types.request import Completion, Request
from rollwright.types.tokens import Tokens, TreePath

Detokenize = Callable[[list[int]], str]
DrawnToken = dict[str, Any]
"""One token's value in each column of `Tokens` but `versions`."""


def flattened(request: Request) -> Request:
    """The request with its prompt as a list, which is far faster to index and to scan than a `TreePath`."""
    prompt = request.prompt_ids
    return replace(request, prompt_ids=prompt.tolist()) if isinstance(prompt, TreePath) else request


def certain(token_id: int, request: Request) -> DrawnToken:
    """A token whose probability is 1, because it was forced or the temperature is 0."""
    token: DrawnToken = {"token_ids": token_id, "logprobs": 0.0}
    if request.top_logprobs:
        token["top_logprobs"] = [(token_id, 0.0)]
    if request.record_kept:
        token["kept_ids"] = [token_id]
    return token


class Sequence:
    def __init__(
        self,
        request: Request,
        detokenize: Detokenize,
        sequence_images: SequenceImages = TEXT_ONLY,
        constraint: Constraint | None = None,
    ) -> None:
        """`request` has been `flattened`. `constraint` is that of its choices or its grammar, at the reply's start."""
        self.request = request
        self.sequence_images = sequence_images
        self.reply = request.begun[:]
        self.tokens = keyed(request.prompt_ids, request.images)
        """The prompt, with keys for its images, and then the reply so far."""
        self.tokens.extend(self.reply.ids)
        self.constraint = constraint
        if constraint:
            for token_id in self.reply.ids:
                constraint.accept(token_id)
        self._fault: str | None = None
        self.admitted_at: float | None = None
        """When it left the engine's queue, if the engine says."""
        self._detokenize = detokenize
        self._reported = len(self.reply)
        # A token is at least one byte. One token more, since decoding may strip a space from the first.
        self._stop_reach = max((len(stop.encode()) for stop in request.stop), default=0) + 1
        self.finish_reason = self._finish_reason()

    @property
    def most_cached(self) -> int:
        """How many tokens it can come to hold in a cache. A reply's last token is never fed back."""
        return len(self.request.prompt_ids) + self.request.max_tokens - 1

    def allowed(self) -> TokenSet | None:
        """The ids that may come next, or None if any may."""
        return self.constraint.allowed() if self.constraint else None

    def append(self, token: DrawnToken, version: int) -> None:
        if self.constraint:
            if self.request.grammar:  # The learner checks its own masks against these.
                token = token | {"mask_checksums": self.constraint.allowed().checksum}
            self.constraint.accept(token["token_ids"])
        self.reply.append(versions=version, **token)
        self.tokens.append(token["token_ids"])
        self.finish_reason = self._finish_reason()

    def append_if_forced(self, version: int) -> bool:
        """Appends the next token if no other is allowed, and ends the reply if none is."""
        assert self.constraint
        allowed = self.constraint.allowed()
        if not allowed:
            self.finish_reason, self._fault = "length", self.constraint.fault()
        elif allowed.only is not None:
            self.append(certain(allowed.only, self.request), version)
        return allowed.only is not None

    def take_gained(self) -> Tokens | None:
        """The tokens since the last call, if there are any."""
        start, self._reported = self._reported, len(self.reply)
        return self.reply[start:] if start < self._reported else None

    def completion(self) -> Completion:
        assert self.finish_reason
        seconds = None if self.admitted_at is None else time.monotonic() - self.admitted_at
        return Completion(self.reply, finish_reason=self.finish_reason, seconds=seconds, fault=self._fault)

    def _finish_reason(self) -> Literal["stop", "length"] | None:
        request, ids = self.request, self.reply.ids
        if not ids:
            return None
        if ids[-1] in request.end_ids:
            return "stop"
        if request.stop:
            tail = self._detokenize(ids[-self._stop_reach :].tolist())
            if any(stop in tail for stop in request.stop):
                return "stop"
        return "length" if len(ids) >= request.max_tokens else None


def append_forced(sequences: Iterable[Sequence], version: int) -> None:
    """Appends the tokens that the sequences' constraints leave no alternative to. They need no model."""
    while sequences := [sequence for sequence in sequences if sequence.constraint and not sequence.finish_reason]:
        compute_masks(sequence.constraint for sequence in sequences)
        sequences = [sequence for sequence in sequences if sequence.append_if_forced(version)]
