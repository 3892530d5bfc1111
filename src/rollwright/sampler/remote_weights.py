"""Puts weights on an inference server, and proves that it samples from them.

The proof is a probe, with two tests. It must agree with transformers, which catches wrong weights. But in 16 bits a
whole update is smaller than the rounding between the two, so the probe must also have moved since the last version.
"""

import asyncio
import shutil
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any
from uuid import uuid4

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from rollwright.config.optimizer import Lora, LoraSettings
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.files import local_model, read_config
from rollwright.model.loading import read_policy_model
from rollwright.model.lora import add_lora
from rollwright.model.model import checksum
from rollwright.model.quantization import quantization_of
from rollwright.model.saving import atomic_folder, write_trained
from rollwright.model.token_bytes import has_byte_tokens
from rollwright.sampler.backend import EngineLost, check_weights
from rollwright.sampler.remote_api import ServerApi, ServerRequest
from rollwright.types.errors import RunError

# Far from 1, so that a server whose log-probabilities ignore the temperature stands out even in bf16.
PROBE_TEMPERATURE = 2.0
_PROBE_TEXT = "the answer to a short question is often a long one"
_PROBE_TOKENS = 8
# A server's first request may have to compile kernels.
_PROBE_SECONDS = 600
# Well above rounding, since passing one of these stops the run.
_GAP_LIMITS = {"float32": 0.01, "float16": 0.1, "bfloat16": 0.5}

Probe = list[tuple[int, float]]
"""The token that a server drew after each prefix of the probe's text, and its log-probability."""


@dataclass(frozen=True)
class ExportedCheckpoint:
    version: int
    folder: Path | None
    """None for the weights that a server starts with."""
    adapter: bool
    checksums: list[int]
    expected: Tensor
    """The log-probabilities after each token of the probe: [probe tokens, vocabulary]."""


class CheckpointExporter:
    """The model on this process's CPU. It writes checkpoints for a server, and says what that should then sample."""

    def __init__(self, model: str, precision: str, lora: Lora | None) -> None:
        self._model = local_model(model, weights=True).with_fields(text_only=True)
        chat, config = read_chat_spec(self._model), read_config(self._model)
        self.policy_model = read_policy_model(self._model, precision, low_precision=True)
        self.source = Path(self._model).absolute()
        self.converts = bool(self._model.base or quantization_of(config))
        """Whether the weights are merged or dequantised, so that a server cannot get them from `source`."""
        self.reshapes = _shape_of(config) != _shape_of(self.policy_model.module.config)
        """Whether an adapter gave the model other tensors than its base has."""
        self.model_type: str = config.model_type
        self.context = chat.context
        self._tokenizer = Tokenizer.from_str(chat.tokenizer_json)
        self.has_byte_tokens = has_byte_tokens(chat.tokenizer_json)
        self.probe_ids: list[int] = self._tokenizer.encode(_PROBE_TEXT).ids[:_PROBE_TOKENS]
        self.vocabulary = self.policy_model.vocabulary
        self.surplus_ids = range(self.vocabulary, len(self.policy_model.head.weight))
        self._lora = lora
        self.lora_rank = LoraSettings.of(lora).rank if lora else None
        self._shapes: dict[str, tuple[int, ...]] = {}

    def detokenize(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text

    def base(self, folder: Path | None) -> ExportedCheckpoint:
        """Version 0, which has no adapter. It must be asked for first, and once."""
        checkpoint = self._checkpoint(0, folder, adapter=False)
        if self._lora:
            add_lora(self.policy_model.module, self._lora, 0)
        self._shapes = {name: tuple(weight.shape) for name, weight in self.policy_model.trainable().items()}
        self._release()
        return checkpoint

    def write(self, version: int, weights: Mapping[str, Tensor], folder: Path) -> ExportedCheckpoint:
        check_weights(weights, self._shapes)
        try:
            for name, own in self.policy_model.trainable().items():
                own.data = weights[name].detach().to(own.dtype).contiguous()
            return self._checkpoint(version, folder, adapter=bool(self._lora))
        finally:
            self._release()

    @torch.no_grad()
    def _checkpoint(self, version: int, folder: Path | None, *, adapter: bool) -> ExportedCheckpoint:
        if folder:
            self._save(folder)
        with self.policy_model.autocast():
            output = self.policy_model.module(torch.tensor([self.probe_ids]), use_cache=False)
        expected = (output.logits[0, :, : self.vocabulary].float() / PROBE_TEMPERATURE).log_softmax(-1)
        checksums = [checksum(weight) for weight in self.policy_model.trainable().values()]
        return ExportedCheckpoint(version, folder, adapter, checksums, expected)

    def _save(self, folder: Path) -> None:
        # transformers stores a tied head once, and gives tensors the names and layout of the published model.
        with atomic_folder(folder) as partial:
            write_trained(self.policy_model, self._model, partial)
            for path in partial.glob("*.safetensors"):
                with safe_open(path, "pt"):  # Fails on a file that is cut short, which would end the engine.
                    pass

    def _release(self) -> None:
        """Between updates only frozen weights are held."""
        for weight in self.policy_model.trainable().values():
            weight.data = weight.new_empty(0)


def _shape_of(config: Any) -> tuple[int, bool]:
    text = config.get_text_config()
    return text.vocab_size, getattr(config, "tie_word_embeddings", False) or getattr(text, "tie_word_embeddings", False)


def write_decoy(source: Path, folder: Path) -> None:
    """A copy of a checkpoint with enough noise in its matrices to move any probe."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    generator = torch.Generator().manual_seed(0)
    for path in source.glob("*.safetensors"):
        weights = load_file(path)
        for name, weight in weights.items():
            if weight.ndim > 1:
                weights[name] = weight + torch.empty_like(weight).normal_(std=0.01, generator=generator)
        save_file(weights, folder / path.name, metadata={"format": "pt"})


class WeightSync:
    """Only `stage` may run while the server has other requests."""

    def __init__(
        self, server: ServerApi, exporter: CheckpointExporter, base: ExportedCheckpoint, dtype: str, folder: Path
    ) -> None:
        self._server = server
        self._exporter = exporter
        self._gap_limit = _GAP_LIMITS[dtype]
        self._folders = (folder / str(number) for number in count(1))
        self._writing = asyncio.Lock()
        self._last_probe: Probe = []
        self.loaded = base
        self.salt = ""
        """New with each load, so that no cache of the server's, whatever it is kept in, can serve old weights."""

    async def stage(self, version: int, weights: Mapping[str, Tensor]) -> ExportedCheckpoint:
        async with self._writing:
            return await asyncio.to_thread(self._exporter.write, version, weights, next(self._folders))

    async def discard(self, checkpoint: ExportedCheckpoint | None) -> None:
        if checkpoint and checkpoint.folder:
            await asyncio.to_thread(shutil.rmtree, checkpoint.folder, ignore_errors=True)

    async def load(self, new: ExportedCheckpoint) -> None:
        old, adapter = self.loaded, new.adapter
        probe = await self._load_and_probe(new.folder, adapter)
        if new.folder and probe == self._last_probe and new.checksums != old.checksums:
            # The update was ignored, or is too small to show. A detour through very different weights tells which.
            decoy = next(self._folders)
            await asyncio.to_thread(write_decoy, new.folder, decoy)
            moved = await self._load_and_probe(decoy, adapter)
            probe = await self._load_and_probe(new.folder, adapter)
            await asyncio.to_thread(shutil.rmtree, decoy)
            if probe == moved:
                raise self._failure(new, "it reports success, but samples just as before")
        self._compare(probe, new)
        self.loaded, self._last_probe, self.salt = new, probe, uuid4().hex
        if old is not new:
            await self.discard(old)

    async def verify(self) -> None:
        self._last_probe = await self._probe(self.loaded.adapter)
        self._compare(self._last_probe, self.loaded)

    async def _load_and_probe(self, folder: Path | None, adapter: bool) -> Probe:
        if folder:
            await self._server.load(folder, adapter=adapter)
        return await self._probe(adapter)

    async def _probe(self, adapter: bool) -> Probe:
        """One request at a time and from a cold cache, so that the same weights give the same bits."""
        probe: Probe = []
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                for length in range(1, len(self._exporter.probe_ids) + 1):
                    request = ServerRequest(
                        token_ids=self._exporter.probe_ids[:length],
                        max_tokens=1,
                        temperature=PROBE_TEMPERATURE,
                        seed=length,
                        salt=uuid4().hex,
                        adapter=adapter,
                    )
                    async with aclosing(self._server.stream(request)) as chunks:
                        async for chunk in chunks:
                            probe += zip(chunk.token_ids, chunk.logprobs, strict=True)
        except TimeoutError:
            raise EngineLost(f"{self._server.name} did not answer a probe in {_PROBE_SECONDS} s.") from None
        return probe

    def _compare(self, probe: Probe, checkpoint: ExportedCheckpoint) -> None:
        if len(probe) != len(checkpoint.expected) or any(token >= self._exporter.vocabulary for token, _ in probe):
            raise self._failure(checkpoint, "it did not answer a probe with tokens of the model's tokenizer")
        gap = fmean(
            abs(float(row[token]) - logprob) for row, (token, logprob) in zip(checkpoint.expected, probe, strict=True)
        )
        if not gap <= self._gap_limit:
            raise self._failure(
                checkpoint,
                f"its log-probabilities on a probe differ from transformers' by {gap:.2g}, and rounding explains at "
                f"most {self._gap_limit}. It has other weights, computes this model otherwise, or reports "
                "log-probabilities from before the temperature",
            )

    def _failure(self, checkpoint: ExportedCheckpoint, reason: str) -> RunError:
        return RunError(
            f"The weight sync failed: {self._server.name} does not sample from version {checkpoint.version}: {reason}."
        )
