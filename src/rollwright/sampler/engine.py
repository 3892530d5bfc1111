"""Continuous batching. Requests join, leave and get new weights between any two steps."""

import itertools
import time
from collections.abc import Hashable, Mapping

import numpy as np
import torch
from torch import Tensor

from rollwright.model.compiled import compile_layers, compiles_at_start
from rollwright.model.constraints import Constraint
from rollwright.model.model import PolicyModel
from rollwright.model.vision import FeatureCache
from rollwright.sampler.backend import Usage
from rollwright.sampler.decode import Decoder
from rollwright.sampler.draw import draw
from rollwright.sampler.sequence import Detokenize, Sequence, append_forced, flattened
from rollwright.sampler.trial import prove_cached_path, prove_graphs, prove_kernels
from rollwright.types.episode import Metrics
from rollwright.types.errors import RunError
from rollwright.types.request import Completion, Request
from rollwright.types.tokens import Tokens

_FEW_SEQUENCES = 16


class Sampler:
    """The built-in engine. It belongs to one thread, but `usage` may be read from any."""

    def __init__(
        self,
        policy_model: PolicyModel,
        detokenize: Detokenize,
        *,
        cache_tokens: int | None = None,
        cache_bytes: int | None = None,
        context: int | None = None,
        compile: bool | None = None,
    ) -> None:
        """`context` is the most tokens that a request may come to. `compile` is the run's setting."""
        self.policy_model = policy_model
        self.version = 0
        self.usage = Usage()
        self.meter = PassMeter()
        self._detokenize = detokenize
        self._device = policy_model.device
        self._waiting: dict[Hashable, Sequence] = {}
        self._running: dict[Hashable, Sequence] = {}
        self._decoding: set[Sequence] = set()
        """Those that drew a token in the last step, and feed it back in the next."""
        prove_cached_path(policy_model)
        fast = prove_kernels(policy_model, compile)
        # On a CPU a replay of the plain layers is faster than compiled ones.
        if self._device.type != "cpu" and compiles_at_start(policy_model, compile):
            compile_layers(policy_model, sampling=True)
        fast = fast and prove_graphs(policy_model, fast)
        self.decoder = Decoder(policy_model, cache_tokens, cache_bytes, fast=fast, context=context)
        self.capacity = self.decoder.capacity
        self.notes, policy_model.notes = policy_model.notes, []
        self.preemptions = 0
        if (most := self.decoder.most_running) and most < _FEW_SEQUENCES:
            self.notes.append(
                f"The sampler has room for the recurrent states of {most} replies at a time. Raise `cache_tokens` from "
                f"{self.capacity} for more."
            )

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, key: Hashable, request: Request, constraint: Constraint | None = None) -> None:
        """`constraint` is the request's, if another thread has made it already."""
        request = flattened(request)
        images = self.policy_model.sequence_images(request.prompt_ids, request.images, request.image_files)
        if not request.prompt_ids or request.max_tokens < 1:
            raise ValueError("A request needs a prompt, and room for at least one token.")
        begun = request.begun
        if not len(begun) == len(begun.column("logprobs")) == len(begun.column("versions")) <= request.max_tokens:
            raise ValueError("A begun reply needs a log-probability and a version per token, within `max_tokens`.")
        for name, is_wanted in (("top_logprobs", request.top_logprobs), ("kept_ids", request.record_kept)):
            if len(begun.columns.get(name, ())) != (len(begun) if is_wanted else 0):
                raise ValueError(f"A begun reply needs `{name}` for each token if its request records them, else none.")
        constraint = constraint or self.policy_model.constraint(request.choice_ids, request.grammar)
        sequence = Sequence(request, self._detokenize, images, constraint)
        if sequence.most_cached > self.capacity:
            raise ValueError(f"A request of {sequence.most_cached} tokens cannot fit a cache of {self.capacity}.")
        if sequence.most_cached > self.decoder.context:
            raise ValueError(f"A request of {sequence.most_cached} tokens exceeds the context, {self.decoder.context}.")
        self._waiting[key] = sequence

    def abort(self, key: Hashable) -> None:
        """Does nothing if the request has just finished."""
        self._waiting.pop(key, None)
        if sequence := self._running.pop(key, None):
            self.decoder.release(sequence)

    @torch.inference_mode()
    def step(self) -> dict[Hashable, Completion]:
        """Runs the model at most once, and returns the replies that ended."""
        started, computed_before = time.monotonic(), self.decoder.tokens_computed
        finished = self._admit()
        running = list(self._running.values())
        tokens_before = sum(len(sequence.tokens) for sequence in running)
        append_forced(running, self.version)
        finished |= self._take_finished()
        self._preempt()
        unfinished = list(self._running.values())
        ready, hidden = self.decoder.advance(unfinished) if unfinished else ({}, torch.empty(0))
        if ready:
            for sequence, token in zip(ready, draw(self.policy_model, hidden, ready), strict=True):
                sequence.append(token, self.version)
        finished |= self._take_finished()

        seconds, computed = time.monotonic() - started, self.decoder.tokens_computed - computed_before
        self.meter.add(computed, len(ready), seconds)
        self.usage = Usage(
            self.usage.busy_seconds + seconds,
            self.usage.prefill_tokens + max(0, computed - len(self._decoding.intersection(unfinished))),
            self.usage.decoded_tokens + sum(len(sequence.tokens) for sequence in running) - tokens_before,
        )
        self._decoding = set(ready)
        return finished

    def gained(self) -> dict[Hashable, Tokens]:
        """What unfinished replies have gained since the last call, from which another sampler could go on."""
        sequences = self._running | self._waiting
        return {key: tokens for key, sequence in sequences.items() if (tokens := sequence.take_gained())}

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

    def run_now(self, requests: list[Request]) -> list[Completion]:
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

    def release_cache(self) -> None:
        """Gives the cache's memory back until the next step. Replies in flight keep their tokens."""
        self._requeue()
        self.decoder.release_memory()
        torch.cuda.empty_cache()

    def offload(self) -> None:
        """Frees the cache and moves the weights to the host. Until `wake`, requests can only be added and aborted."""
        self.release_cache()
        self.policy_model.module.to("cpu")
        torch.cuda.empty_cache()

    def wake(self) -> None:
        self.policy_model.module.to(self._device)

    def _requeue(self) -> None:
        self.decoder.clear()
        self._decoding.clear()
        self._waiting, self._running = self._running | self._waiting, {}

    def _take_finished(self) -> dict[Hashable, Completion]:
        finished = {key: sequence.completion() for key, sequence in self._running.items() if sequence.finish_reason}
        for key in finished:
            self.abort(key)
        return finished

    def _preempt(self) -> None:
        """While the cache is full, the newest sequence goes back to the head of the queue. The oldest always ends."""
        while not self.decoder.can_advance(list(self._running.values())):
            key, sequence = self._running.popitem()
            self.decoder.release(sequence)
            self._waiting = {key: sequence} | self._waiting
            self.preemptions += 1

    def _admit(self) -> dict[Hashable, Completion]:
        """Strictly in order of arrival, so that small requests cannot starve a large one.

        Returns the replies that were complete as they came.
        """
        complete = {}
        while self._waiting:
            key, sequence = next(iter(self._waiting.items()))
            if not (sequence.finish_reason or self.decoder.admit(sequence)):
                break
            del self._waiting[key]
            sequence.admitted_at = sequence.admitted_at or time.monotonic()
            if sequence.finish_reason:
                complete[key] = sequence.completion()
            else:
                self._running[key] = sequence
        return complete


class PassMeter:
    """What the engine's passes cost, from which `rollwright plan` takes a run's speeds.

    It fits a pass's seconds to a fixed cost, a cost for each prefilled token and a cost for each sampled one.
    """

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
        fixed, per_prefill, per_sampled = _fit_costs(moments[:, :3], moments[:, 3])
        return {
            "sampler/seconds": seconds,
            "sampler/passes": int(passes),
            "sampler/prefill_tokens": int(prefill),
            "sampler/decode_tokens": int(sampled),
            "sampler/pass_seconds": fixed,
            "sampler/prefill_token_seconds": per_prefill,
            "sampler/decode_token_seconds": per_sampled,
        }


def _fit_costs(gram: np.ndarray, products: np.ndarray) -> list[float]:
    """Least squares with no negative cost, from the normal equations. It tries each choice of the costs that are 0."""
    fits = [np.zeros(3)]
    for used in map(np.array, itertools.product((1, 0), repeat=3)):
        fit = used * np.linalg.lstsq(gram * np.outer(used, used), products * used, rcond=None)[0]
        if fit.min() >= 0:
            fits.append(fit)
    return [float(cost) for cost in max(fits, key=lambda fit: float(fit @ products))]
