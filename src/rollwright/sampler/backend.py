"""What a sampler's worker asks of the thing that samples for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NoReturn, Protocol

from msgspec import Struct
from torch import Tensor

from rollwright.types.errors import RunError
from rollwright.types.request import Completion, Request, allowed_next
from rollwright.types.tokens import Tokens, Top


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


# A reply in the making. It lives outside the engine, so the engine can be stopped at any token and asked again.


def check_request(request: Request, context: int, vocabulary: int) -> None:
    if not request.prompt_ids or request.max_tokens < 1:
        raise RunError("A request needs a prompt, and room for at least one token.")
    if (length := len(request.prompt_ids) + request.max_tokens) > context:
        raise RunError(f"A request of {length} tokens cannot fit the sampler's context of {context}.")
    if not 0 <= min(request.prompt_ids) <= max(request.prompt_ids) < vocabulary:
        raise RunError(f"A prompt has an id outside the model's vocabulary of {vocabulary}.")


class PartialReply:
    def __init__(
        self, request: Request, progress: Callable[[Tokens], None], detokenize: Callable[[list[int]], str]
    ) -> None:
        self.request = request
        self._progress = progress
        self._detokenize = detokenize
        self.token_ids = list(request.begun.token_ids)
        self._logprobs = list(request.begun.logprobs)
        self._versions = list(request.begun.versions)
        self._tops = list(request.begun.top_logprobs)
        self.finish_reason = self._finish_reason()

    def allowed(self) -> tuple[int, ...]:
        """Empty if any token may come next."""
        return allowed_next(self.request.choice_ids or [], self.token_ids)

    def extend(
        self, token_ids: Sequence[int], logprobs: Sequence[float], version: int, tops: Sequence[Top] = ()
    ) -> None:
        """Ignores tokens past the end, which an engine that knows less of how replies end may have sampled."""
        known = len(self.token_ids)
        for token, logprob in zip(token_ids, logprobs, strict=True):
            if self.finish_reason:
                break
            self.token_ids.append(token)
            self._logprobs.append(logprob if self.request.temperature else 0.0)
            self._versions.append(version)
            self.finish_reason = self._finish_reason()
        if len(self.token_ids) > known:
            self._tops += tops[: len(self.token_ids) - known]
            self._progress(self.tokens(known))

    def tokens(self, start: int = 0) -> Tokens:
        return Tokens(self.token_ids[start:], self._logprobs[start:], self._versions[start:], self._tops[start:])

    def completion(self) -> Completion:
        assert self.finish_reason
        return Completion(
            token_ids=self.token_ids,
            logprobs=self._logprobs,
            versions=self._versions,
            top_logprobs=self._tops,
            finish_reason=self.finish_reason,
        )

    def _finish_reason(self) -> Literal["stop", "length"] | None:
        request = self.request
        if not self.token_ids:
            return None
        if self.token_ids[-1] in request.end_ids:
            return "stop"
        if request.stop:
            # A token is at least one byte. One token more, since decoding may strip a space from the first.
            tail = self._detokenize(self.token_ids[-max(len(stop.encode()) for stop in request.stop) - 1 :])
            if any(stop in tail for stop in request.stop):
                return "stop"
        return "length" if len(self.token_ids) >= request.max_tokens else None
