"""Reads weights from a checkpoint that several ranks of Rollwright 0.1.0 wrote, in torch's distributed format."""

import pickle
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load

from rollwright.types.errors import SettingsError

_HARMLESS = {
    ("torch", "Size"),
    ("torch", "float32"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}
_INDEX_MODULE = "torch.distributed.checkpoint.metadata"


class _IndexUnpickler(pickle.Unpickler):
    """The index is a pickle, and naming a folder as `model` must run none of its code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _HARMLESS or (module == _INDEX_MODULE and name.isidentifier()):
            found = super().find_class(module, name)
            if module != _INDEX_MODULE or getattr(found, "__module__", None) == module:
                return found
        raise pickle.UnpicklingError(f"its index names {module}.{name}")


class _IndexReader(FileSystemReader):
    @cached_property
    def index(self) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _IndexUnpickler(file).load()

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self.index


def distributed_weights(checkpoint: str) -> Iterator[tuple[str, Tensor]]:
    """The trained weights, whole and one at a time. A moment's name has a slash."""
    reader = _IndexReader(Path(checkpoint, "learner"))
    try:
        for name, entry in reader.index.state_dict_metadata.items():
            if "/" not in name:
                state = {name: torch.empty(entry.size, dtype=entry.properties.dtype)}
                with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it is a single process
                    load(state, storage_reader=reader, no_dist=True)
                yield name, state[name]
    except (OSError, EOFError, pickle.UnpicklingError, CheckpointException) as error:
        cause = str(error).strip().splitlines()[-1]
        raise SettingsError(f"Cannot read the checkpoint {checkpoint}: {cause}. Choose another one.") from None
