"""Continuous batching. Requests join, leave and get new weights between any two steps."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rollwright.model.model import PolicyModel
from rollwright.model.vision import FeatureCache
from rollwright.sampler.decode import Decoder, SharedDecoder, Stream, UnsharedDecoder, draw
from rollwright.types.episode import Metrics
from rollwright.types.errors import RunError
from rollwright.types.request import Completion, Request
from rollwright.types.tokens import Tokens, Top

# Bounds the logits of one step.
_MAX_STREAMS = 256


class Sampler:
    def __init__(
        self, policy_model: PolicyModel, detokenize: Callable[[list[int]], str], *, cache_tokens: int | None = None
    ) -> None:
        self.policy_model = policy_model
        self.version = 0
        self.decoder: Decoder = (UnsharedDecoder if policy_model.unshared_because else SharedDecoder)(
            policy_model, cache_tokens
        )
        self.meter = PassMeter()
        self._detokenize = detokenize
        self._waiting: dict[Hashable, Stream] = {}
        self._running: dict[Hashable, Stream] = {}

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, key: Hashable, request: Request) -> None:
        stream = Stream(
            request, self.policy_model.sequence_images(request.prompt_ids, request.images, request.image_files)
        )
        if not request.prompt_ids or request.max_tokens < 1:
            raise ValueError("A request needs a prompt, and room for at least one token.")
        begun = request.begun
        if not len(begun.token_ids) == len(begun.logprobs) == len(begun.versions) <= request.max_tokens:
            raise ValueError("A begun reply needs a log-probability and a version per token, within `max_tokens`.")
        if len(begun.top_logprobs) != (len(begun.token_ids) if request.top_k else 0):
            raise ValueError("A begun reply needs the likeliest ids of each token if there is a `top_k`, else none.")
        if stream.most_cached > self.decoder.capacity:
            raise ValueError(f"A request of {stream.most_cached} tokens cannot fit a cache of {self.decoder.capacity}.")
        self._waiting[key] = stream

    def abort(self, key: Hashable) -> None:
        """Does nothing if the request has just finished."""
        self._waiting.pop(key, None)
        if stream := self._running.pop(key, None):
            self.decoder.release(stream)

    @torch.inference_mode()
    def step(self) -> dict[Hashable, Completion]:
        """Runs the model at most once, and returns the replies that ended."""
        started, computed = time.monotonic(), self.decoder.tokens_computed
        finished = self._admit()
        # A token that `choices` forces needs no model, so such streams sit this step out.
        undecided = [stream for stream in self._running.values() if not self._append_forced(stream)]
        ready, hidden = self.decoder.advance(undecided) if undecided else ({}, torch.empty(0))
        if ready:
            for stream, drawn in zip(ready, draw(self.policy_model, hidden, ready), strict=True):
                self._append(stream, *drawn)
        finished |= {key: done for key, stream in self._running.items() if (done := self._completion(stream))}
        for key in finished:
            self.abort(key)
        self.meter.add(self.decoder.tokens_computed - computed, len(ready), time.monotonic() - started)
        return finished

    def gained(self) -> dict[Hashable, Tokens]:
        """What unfinished replies have gained since the last call, from which another sampler could go on."""
        streams = self._running | self._waiting
        return {key: tokens for key, stream in streams.items() if (tokens := stream.take_gained())}

    @torch.no_grad()
    def load_weights(self, version: int, weights: Mapping[str, Tensor]) -> None:
        """Replies in flight keep their tokens, and go on from a cache that is rebuilt under the new weights."""
        own = self.policy_model.trainable()
        if unmatched := sorted(own.keys() ^ weights.keys()):
            raise RunError(f"The weight sync failed: only one of the learner and the sampler has {unmatched[0]}.")
        for name, weight in own.items():
            if weight is not weights[name]:
                weight.copy_(weights[name])
        if self.policy_model.vision and self.policy_model.vision.trained:
            self.policy_model.vision.cache = FeatureCache()
        self.version = version
        self._requeue()

    def verify_weights(self, version: int, weights: Mapping[str, Tensor]) -> None:
        """Compares every value, since log-probabilities alone can hide a missed update behind rounding."""
        for name, own in self.policy_model.trainable().items():
            same = own is weights[name] or own.equal(weights[name].to(own))
            if not same or self.version != version:
                raise RunError(
                    f"The weight sync failed: the sampler's {name} is not that of version {version}. "
                    "The run stops here, since it would go on sampling from other weights than it trains."
                )

    def run_now(self, requests: Sequence[Request]) -> list[Completion]:
        """Serves these alone. It drops the cache, so the time for it is when the weights change."""
        self._requeue()
        postponed, self._waiting = self._waiting, {}
        for index, request in enumerate(requests):
            self.add(index, request)
        finished: dict[Hashable, Completion] = {}
        while self.busy:
            finished |= self.step()
        self._waiting = postponed
        return [finished[index] for index in range(len(requests))]

    def _requeue(self) -> None:
        self.decoder.clear()
        self._waiting, self._running = self._running | self._waiting, {}

    def _admit(self) -> dict[Hashable, Completion]:
        """Strictly in order of arrival, so that small requests cannot starve a large one.

        Returns the replies that were complete as they came.
        """
        complete = {}
        while self._waiting and len(self._running) < _MAX_STREAMS:
            key, stream = next(iter(self._waiting.items()))
            if completion := self._completion(stream):
                complete[key] = completion
            elif self.decoder.admit(stream):
                self._running[key] = stream
                stream.admitted_at = stream.admitted_at or time.monotonic()
            else:
                break
            del self._waiting[key]
        return complete

    def _completion(self, stream: Stream) -> Completion | None:
        if not (why := self._finish_reason(stream)):
            return None
        seconds = time.monotonic() - stream.admitted_at if stream.admitted_at else 0.0
        return Completion(
            token_ids=stream.reply,
            logprobs=stream.logprobs,
            versions=stream.versions,
            top_logprobs=stream.top_logprobs,
            finish_reason=why,
            seconds=seconds,
        )

    def _append(self, stream: Stream, token: int, logprob: float, top: Top) -> None:
        stream.tokens.append(token)
        stream.logprobs.append(logprob)
        stream.versions.append(self.version)
        if stream.request.top_k:
            stream.top_logprobs.append(top)

    def _append_forced(self, stream: Stream) -> bool:
        """True if the forced tokens end the reply."""
        while (allowed := stream.allowed()) and len(allowed) == 1:
            self._append(stream, allowed[0], 0.0, [(allowed[0], 0.0)])
            if self._finish_reason(stream):
                return True
        return False

    def _finish_reason(self, stream: Stream) -> Literal["stop", "length"] | None:
        request, sampled = stream.request, len(stream.logprobs)
        if not sampled:
            return None
        if stream.tokens[-1] in request.end_ids:
            return "stop"
        if request.stop:
            # A token is at least one byte. One token more, since decoding may strip a space from the first.
            reach = min(sampled, max(len(stop.encode()) for stop in request.stop) + 1)
            tail = self._detokenize(stream.tokens[-reach:])
            if any(stop in tail for stop in request.stop):
                return "stop"
        return "length" if sampled >= request.max_tokens else None


# What the sampler's passes cost, from which `rollwright plan` takes a run's speeds.


class PassMeter:
    """Fits a pass's seconds to a fixed part, a part for each prefilled token and a part for each sampled one."""

    def __init__(self) -> None:
        self._moments = np.zeros((3, 4))

    def add(self, computed: int, sampled: int, seconds: float) -> None:
        if computed:
            row = np.array([1, max(computed - sampled, 0), sampled, seconds])
            self._moments += np.outer(row[:3], row)

    def take(self) -> Metrics:
        """For the passes since the last call."""
        moments, self._moments = self._moments, np.zeros((3, 4))
        passes, prefill, sampled, seconds = moments[0].tolist()
        fixed, per_prefill, per_sampled = np.linalg.lstsq(moments[:, :3], moments[:, 3], rcond=None)[0].tolist()
        return {
            "sampler/seconds": seconds,
            "sampler/passes": int(passes),
            "sampler/prefill_tokens": int(prefill),
            "sampler/decode_tokens": int(sampled),
            "sampler/pass_seconds": fixed,
            "sampler/prefill_token_seconds": per_prefill,
            "sampler/decode_token_seconds": per_sampled,
        }
