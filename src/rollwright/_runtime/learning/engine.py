"""A sampler and a learner on one device, and the checked path that weights take from one to the other."""

import time
from pathlib import Path

from msgspec.structs import replace
from tokenizers import Tokenizer

from rollwright._algorithms.objective import Objective
from rollwright._config.settings import Settings
from rollwright._learner.state import load_learner
from rollwright._learner.team import Team
from rollwright._model.loading import load_network, sampling_copy
from rollwright._model.vision.loading import VisionOptions
from rollwright._records.episode import Turn
from rollwright._records.sampling import ChatSpec
from rollwright._records.step import StepResult
from rollwright._runtime.learning.building import build_learner
from rollwright._runtime.sampling.probe import probe_requests, probe_turn
from rollwright._sampler.sampler import Sampler


class Engine:
    def __init__(
        self,
        settings: Settings,
        chat: ChatSpec,
        *,
        training: bool,
        checkpoint: Path | None = None,
        objective: Objective | None = None,
        inherited: int = -1,
    ) -> None:
        network = load_network(
            settings.model,
            precision=settings.precision,
            lora=settings.lora,
            seed=settings.seed,
            frozen=not training,
            vision=VisionOptions.of(settings),
        )
        tokenizer = Tokenizer.from_str(chat.tokenizer_json)
        sampling = sampling_copy(network)
        self.learner = build_learner(settings, objective or Objective(), Team(), network)
        self.learner.guard.inherited = inherited
        # After the learner, so that the cache is not given the memory of a reference model.
        self.sampler = Sampler(
            sampling, lambda ids: tokenizer.decode(ids, skip_special_tokens=False), cache_tokens=settings.cache_tokens
        )
        if checkpoint:
            load_learner(self.learner, checkpoint)
            self._sync()
        self._probe = probe_requests(tokenizer, self.sampler.decoder.capacity, settings.temperature)

    def finish_step(self, lr: float) -> StepResult:
        probe = self._sample_probe() if self.learner.needs_probe else []
        started = time.monotonic()
        result = self.learner.finish_step(lr, probe)
        updated = time.monotonic()
        self._sync()
        times = {"update_seconds": updated - started, "sync_seconds": time.monotonic() - updated}
        return replace(result, metrics=result.metrics | times | self.sampler.meter.take())

    def _sync(self) -> None:
        weights = self.learner.network.trainable()
        self.sampler.load_weights(self.learner.version, weights)
        self.sampler.verify_weights(self.learner.version, weights)

    def _sample_probe(self) -> list[Turn]:
        """It drops the sampler's cache, which the sync after the step would do anyway."""
        return list(map(probe_turn, self._probe, self.sampler.run_now(self._probe)))
