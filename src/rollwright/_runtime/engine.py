"""A sampler and a learner on one device, and the checked path that weights take from one to the other."""

from pathlib import Path

import torch
from msgspec.structs import replace
from tokenizers import Tokenizer

from rollwright._algorithms.advantages import ESTIMATORS
from rollwright._algorithms.losses import LOSSES
from rollwright._config.settings import Settings
from rollwright._learner.forward import checkpoint_activations
from rollwright._learner.learner import Learner
from rollwright._learner.state import load_learner
from rollwright._model.loading import load_network, sampling_copy
from rollwright._records.episode import Turn
from rollwright._records.sampling import ChatSpec, Request
from rollwright._records.step import StepResult
from rollwright._sampler.sampler import Sampler

# Rounding alone keeps the mean gap well under these.
_GAP_LIMITS = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_PROBE_TEXT = "The answer to a short question is"


class Engine:
    def __init__(self, settings: Settings, chat: ChatSpec, *, training: bool, checkpoint: Path | None = None) -> None:
        network = load_network(
            settings.model, precision=settings.precision, lora=settings.lora, seed=settings.seed, frozen=not training
        )
        tokenizer = Tokenizer.from_str(chat.tokenizer_json)
        self.sampler = Sampler(
            sampling_copy(network),
            lambda ids: tokenizer.decode(ids, skip_special_tokens=False),
            cache_tokens=settings.cache_tokens,
        )
        recompute = settings.activation_checkpointing
        if recompute or (recompute is None and network.device.type == "cuda"):
            checkpoint_activations(network)
        self.learner = Learner(
            network,
            estimator=ESTIMATORS[settings.advantage],
            loss=LOSSES[settings.loss],
            micro_batch_tokens=settings.micro_batch_tokens,
        )
        if checkpoint:
            load_learner(self.learner, checkpoint)
            self._sync()
        # Two tokens, so that both a prefill and a decoding step are checked.
        prompt = tokenizer.encode(_PROBE_TEXT).ids[: min(8, self.sampler.decoder.capacity - 1)]
        self._probe = [
            Request(prompt_ids=prompt, max_tokens=2, temperature=settings.temperature, seed=seed) for seed in range(4)
        ]
        self._warned_of_gap = False

    def describe(self) -> list[str]:
        network = self.learner.network
        trained = sum(weight.numel() for weight in network.trainable().values())
        precision = str(network.dtype).removeprefix("torch.")
        action = f"Training {trained:,} weights of" if trained else "Running"
        notes = [f"{action} {type(network.module).__name__} on {network.device} in {precision}."]
        if network.unshared_because:
            notes.append(
                f"This model cannot run on a token tree: {network.unshared_because}. "
                "It is sampled and trained on unshared sequences, which is exact but slower."
            )
        return notes

    def finish_step(self, lr: float) -> StepResult:
        result = self.learner.finish_step(lr)
        self._sync()
        gap = result.metrics["logprob_gap"]
        gap = self._probe_gap() if gap is None else gap
        return replace(result, metrics=result.metrics | {"logprob_gap": gap}, notes=result.notes + self._warn(gap))

    def _sync(self) -> None:
        weights = self.learner.network.trainable()
        self.sampler.load_weights(self.learner.version, weights)
        self.sampler.verify_weights(self.learner.version, weights)

    def _probe_gap(self) -> float:
        """For a step that trained on no token of the weights it started from."""
        turns = [
            Turn(
                prompt_ids=ask.prompt_ids,
                temperature=ask.temperature,
                token_ids=got.token_ids,
                logprobs=got.logprobs,
                versions=got.versions,
            )
            for ask, got in zip(self._probe, self.sampler.run_now(self._probe), strict=True)
        ]
        return self.learner.logprob_gap(turns)

    def _warn(self, gap: float) -> list[str]:
        limit = _GAP_LIMITS[self.learner.network.dtype]
        if gap <= limit or self._warned_of_gap:
            return []
        self._warned_of_gap = True
        return [
            f"The sampler's and the learner's log-probabilities differ by {gap:.2g} on average, where {limit:g} is the "
            "most that rounding explains. This biases the gradient. Set `precision` to fp16 or fp32 if it is coarser."
        ]
