"""The model on this process's CPU: it writes checkpoints for a server, and says what the server should then sample."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoConfig
from transformers.utils.hub import cached_file

from rollwright._engines.backend import check_weights
from rollwright._model.chat_spec import read_chat_spec
from rollwright._model.checksums import checksum
from rollwright._model.loading import add_lora, read_network
from rollwright._model.saving import atomic_folder, write_trained

# Far from 1, so that a server whose log-probabilities ignore the temperature stands out even in bf16.
PROBE_TEMPERATURE = 2.0
_PROBE_TEXT = "the answer to a short question is often a long one"
_PROBE_TOKENS = 8


@dataclass(frozen=True)
class Checkpoint:
    version: int
    folder: Path | None
    """None for the weights that a server starts with."""
    adapter: bool
    checksums: list[int]
    expected: Tensor
    """The log-probabilities after each token of the probe."""


class Mirror:
    def __init__(self, model: str, precision: str, lora: int | None) -> None:
        chat = read_chat_spec(model)
        self._network = read_network(model, precision, narrow=True)
        self.source = Path(str(cached_file(model, "config.json"))).parent.absolute()
        self.model_type: str = AutoConfig.from_pretrained(self.source).model_type
        self.context = chat.context
        self._tokenizer = Tokenizer.from_str(chat.tokenizer_json)
        self.probe_ids: list[int] = self._tokenizer.encode(_PROBE_TEXT).ids[:_PROBE_TOKENS]
        self.vocabulary = self._network.vocabulary
        self.surplus_ids = range(self.vocabulary, len(self._network.head.weight))
        self._lora = lora
        self._shapes: dict[str, tuple[int, ...]] = {}

    def detokenize(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text

    def base(self, folder: Path | None) -> Checkpoint:
        """Version 0, which has no adapter. It must be asked for first, and once."""
        checkpoint = self._checkpoint(0, folder, adapter=False)
        if self._lora:
            add_lora(self._network.module, self._lora, 0)
        self._shapes = {name: tuple(weight.shape) for name, weight in self._network.trainable().items()}
        self._release()
        return checkpoint

    def write(self, version: int, weights: Mapping[str, Tensor], folder: Path) -> Checkpoint:
        check_weights(weights, self._shapes)
        try:
            for name, own in self._network.trainable().items():
                own.data = weights[name].detach().to(own.dtype).contiguous()
            return self._checkpoint(version, folder, adapter=bool(self._lora))
        finally:
            self._release()

    @torch.no_grad()
    def _checkpoint(self, version: int, folder: Path | None, *, adapter: bool) -> Checkpoint:
        if folder:
            self._save(folder)
        with self._network.autocast():
            output = self._network.module(torch.tensor([self.probe_ids]), use_cache=False)
        expected = (output.logits[0, :, : self.vocabulary].float() / PROBE_TEMPERATURE).log_softmax(-1)
        checksums = [checksum(weight) for weight in self._network.trainable().values()]
        return Checkpoint(version, folder, adapter, checksums, expected)

    def _save(self, folder: Path) -> None:
        # transformers stores a tied head once, and gives tensors the names and layout of the published model.
        with atomic_folder(folder) as partial:
            write_trained(self._network, str(self.source), partial)
            for path in partial.glob("*.safetensors"):
                with safe_open(path, "pt"):  # Fails on a file that is cut short, which would end the engine.
                    pass

    def _release(self) -> None:
        """Between updates only frozen weights are held."""
        for weight in self._network.trainable().values():
            weight.data = weight.new_empty(0)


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
