"""Runs each stream by itself on the model's own cache, for models that a token tree cannot serve."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollwright._model.network import Network
from rollwright._sampler.decoding import Stream

_DEFAULT_CAPACITY = 32_768
# transformers' name for the cache depends on its version and on the model.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class UnsharedDecoder:
    def __init__(self, network: Network, capacity: int | None) -> None:
        self._network = network
        self.capacity = capacity or _DEFAULT_CAPACITY
        self.tokens_computed = 0
        parameters = inspect.signature(network.module.base_model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in parameters), None)
        self._states: dict[Stream, tuple[Any, int]] = {}
        """Each stream's cache, and how many tokens are in it."""

    def admit(self, stream: Stream) -> bool:
        if sum(other.most_cached for other in self._states) + stream.most_cached > self.capacity:
            return False
        self._states[stream] = (None, 0)
        return True

    def release(self, stream: Stream) -> None:
        del self._states[stream]

    def clear(self) -> None:
        self._states.clear()

    def advance(self, streams: Sequence[Stream]) -> tuple[dict[Stream, int], Tensor]:
        rows = {stream: row for row, stream in enumerate(streams)}
        return rows, torch.stack([self._last_hidden(stream) for stream in streams])

    def _last_hidden(self, stream: Stream) -> Tensor:
        cache, cached = self._states[stream]
        while True:
            # Recurrent layers resume from their state only one token at a time.
            tokens = stream.tokens if cache is None else stream.tokens[cached : cached + 1]
            options = {} if self._cache_name is None else {self._cache_name: cache, "use_cache": True}
            with self._network.autocast():
                inputs = torch.tensor([tokens], device=self._network.device)
                output = self._network.module.base_model(input_ids=inputs, **options)
            self.tokens_computed += len(tokens)
            cached = len(tokens) if cache is None else cached + 1
            cache = output.get(self._cache_name)
            if cached == len(stream.tokens):
                self._states[stream] = (cache, cached)
                hidden: Tensor = output[0][0, -1].float()
                return hidden
