"""A learner on disk: the model at the top of a folder, and all else that the next update depends on in learner/."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from rollwright._learner.learner import Learner
from rollwright._learner.memory import is_out_of_memory
from rollwright._model.checksums import checksum
from rollwright._model.saving import filling, read_trained, write_trained
from rollwright._records.errors import RunError

# Tensors on a GPU pass through the host's memory one file at a time.
_SHARD_BYTES = 1 << 30


class _State(msgspec.Struct):
    version: int
    loss_scale: float
    good_steps: int
    optimizer_files: list[str]
    checksums: dict[str, int]
    """Of every weight and moment. transformers would fill in a missing weight at random."""


def save_learner(learner: Learner, source: str, folder: Path) -> None:
    """Fills an empty folder with the learner as its last update left it. A step that is under way goes on unharmed."""
    learner.optimizer.check_whole()
    moments = learner.optimizer.moments()
    shards = {f"optimizer-{number:05d}.safetensors": shard for number, shard in enumerate(_shards(moments))}
    state = _State(learner.version, learner.scale.value, learner.scale.good_steps, list(shards), _checksums(learner))
    with filling(folder):
        write_trained(learner.network, source, folder)
        (folder / "learner").mkdir()
        for name, shard in shards.items():
            save_file(shard, folder / "learner" / name)
        (folder / "learner" / "state.json").write_bytes(msgspec.json.encode(state))


def load_learner(learner: Learner, folder: Path) -> None:
    """Restores in place, so weights that a sampler shares stay shared. After an error the learner is of no use."""
    try:
        state = msgspec.json.decode((folder / "learner" / "state.json").read_bytes(), type=_State)
        read_trained(learner.network, folder)
        for name in state.optimizer_files:
            with safe_open(folder / "learner" / name, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (it is no mapping)
                    learner.optimizer.restore_moment(key, file.get_tensor(key))
        if changed := _checksums(learner).items() ^ state.checksums.items():
            raise ValueError(f"{min(changed)[0]} is not what was saved")
    except Exception as error:  # Each library that reads a damaged file raises something else.
        if is_out_of_memory(error):
            raise RunError(
                f"Memory ran out while loading the checkpoint {folder}. Free some, or lower `cache_tokens`, and the "
                "same command resumes the run."
            ) from error
        raise RunError(
            f"Cannot read the checkpoint {folder} ({type(error).__name__}: {error}). If you delete that folder, the "
            "same command goes on from an earlier checkpoint, or from the start of the journal."
        ) from error
    learner.version, learner.scale.value, learner.scale.good_steps = state.version, state.loss_scale, state.good_steps


@torch.no_grad()
def _checksums(learner: Learner) -> dict[str, int]:
    tensors = learner.network.trainable() | learner.optimizer.moments()
    return {name: checksum(tensor) for name, tensor in tensors.items()}


def _shards(tensors: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.contiguous()
        size += tensor.nbytes
    if shard:
        yield shard
