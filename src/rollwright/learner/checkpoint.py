"""A learner on disk: the model at the top of a folder, and all else that the next update depends on in learner/.

Several ranks write their weights and moments into learner/ as a distributed checkpoint. Any learner reads both forms.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import c_int32
from pathlib import Path

import msgspec
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollwright.learner.distributed import local
from rollwright.learner.learner import Learner
from rollwright.learner.memory import is_out_of_memory
from rollwright.learner.parallelize import OwnRows
from rollwright.model.model import MODULUS, checksum
from rollwright.model.saving import TrainedChat, filling, read_trained, write_trained
from rollwright.types.errors import RunError
from rollwright.utils.files import remove, write_failure

# Tensors on a GPU pass through the host's memory one file at a time.
_SHARD_BYTES = 1 << 30
_CRITIC_FILE = "critic.safetensors"


class _State(msgspec.Struct):
    version: int
    loss_scale: float
    good_steps: int
    optimizer_files: list[str]
    checksums: dict[str, int]
    """Of every weight and moment."""
    distributed: bool = False
    format: int = 1
    """Rollwright 0.1.0 wrote format 1, whose `checksums` are sums of bit patterns, with none for the critic."""
    critic_checksums: dict[str, int] = {}
    failed_steps: int = 0


def save_learner(learner: Learner, source: str, folder: Path, chat: TrainedChat | None = None) -> None:
    """Fills an empty folder with the learner as its last update left it. A step that is under way goes on unharmed."""
    learner.optimizer.check_whole()
    process_group, distributed = learner.process_group, learner.process_group.size > 1
    parts = () if distributed else _shards(learner.optimizer.moments())
    shards = {f"optimizer-{number:05d}.safetensors": shard for number, shard in enumerate(parts)}
    state = _State(
        version=learner.version,
        loss_scale=learner.scale.value,
        good_steps=learner.scale.good_steps,
        optimizer_files=list(shards),
        checksums=_checksums(learner),
        distributed=distributed,
        format=2,
        critic_checksums=_critic_checksums(learner),
        failed_steps=learner.guard.failed_steps,
    )
    if distributed:
        write_distributed(learner, folder / "learner")
    with process_group.together():
        if process_group.leads:
            with filling(folder):
                if not distributed:
                    write_trained(learner.policy_model, source, folder, chat)
                (folder / "learner").mkdir(exist_ok=True)
                for name, shard in shards.items():
                    save_file(shard, folder / "learner" / name)
                if learner.critic:
                    save_file(learner.critic.state(), folder / "learner" / _CRITIC_FILE)
                (folder / "learner" / "state.json").write_bytes(msgspec.json.encode(state))


@torch.no_grad()
def load_learner(learner: Learner, folder: Path) -> None:
    """Restores in place, so weights that a sampler shares stay shared. After an error the learner is of no use."""
    with learner.process_group.together(), _reading(folder):
        state = msgspec.json.decode((folder / "learner" / "state.json").read_bytes(), type=_State)
        if state.distributed:
            read_distributed(learner, folder / "learner", state.checksums)
        else:
            _read_whole(learner, folder, state.optimizer_files)
        if learner.critic:
            learner.critic.restore(load_file(folder / "learner" / _CRITIC_FILE))
    checksums = _bit_sums(learner) if state.format == 1 else _checksums(learner) | _critic_checksums(learner)
    with _reading(folder):
        if changed := checksums.items() ^ (state.checksums | state.critic_checksums).items():
            raise ValueError(f"{min(changed)[0]} is not what was saved")
    learner.version, learner.scale.value, learner.scale.good_steps = state.version, state.loss_scale, state.good_steps
    learner.guard.failed_steps = state.failed_steps


def _read_whole(learner: Learner, folder: Path, optimizer_files: list[str]) -> None:
    with OwnRows(learner.process_group) as rows:
        pairs = read_trained(learner.policy_model, folder)
    for weight, saved in pairs:
        local(weight).copy_(rows.take(saved))
    for name in optimizer_files:
        with safe_open(folder / "learner" / name, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no mapping)
                learner.optimizer.new_moment(key).copy_(rows.take(file.get_tensor(key)))


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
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


def _own_rows(learner: Learner) -> Iterator[tuple[str, Tensor, int]]:
    """This rank's rows of each weight and moment, with the index of the first."""
    process_group, weights = learner.process_group, learner.policy_model.trainable()
    for name, tensor in (weights | learner.optimizer.moments()).items():
        if tensor.ndim:
            yield name, local(tensor), process_group.rows(len(weights[name.partition("/")[0]])).start
        else:  # Every rank has the whole of a step count, so only the leader counts it.
            yield name, local(tensor) if process_group.leads else torch.empty(0), 0


def _checksums(learner: Learner) -> dict[str, int]:
    """The same on any number of ranks, since a tensor's checksum is the sum of those of its rows."""
    own = {name: checksum(rows, first_row) for name, rows, first_row in _own_rows(learner)}
    return {
        name: total % MODULUS for name, total in zip(own, learner.process_group.sum(list(own.values())), strict=True)
    }


def _bit_sums(learner: Learner) -> dict[str, int]:
    """The checksums of format 1."""
    own = {name: int(rows.view(torch.int32).sum(dtype=torch.int32)) for name, rows, _ in _own_rows(learner)}
    return {
        name: c_int32(total).value
        for name, total in zip(own, learner.process_group.sum(list(own.values())), strict=True)
    }


def _critic_checksums(learner: Learner) -> dict[str, int]:
    tensors = learner.critic.state() if learner.critic else {}
    return {f"critic/{name}": checksum(tensor) for name, tensor in tensors.items()}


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


# Weights and moments as a distributed checkpoint of torch's. Each rank writes and reads its own rows only.


def write_distributed(learner: Learner, folder: Path) -> None:
    from torch.distributed import checkpoint  # slow to import

    try:
        checkpoint.state_dict_saver.save(distributed_state(learner), checkpoint_id=folder)
    except checkpoint.api.CheckpointException as failure:  # All ranks get it, once all have stopped writing.
        remove(folder)
        raise write_failure(folder, _cause(failure.failures.values())) from None


def read_distributed(learner: Learner, folder: Path, names: Iterable[str]) -> None:
    """Needs no word with the other ranks."""
    from torch.distributed import checkpoint

    weights = learner.policy_model.trainable()
    for key in names:
        if key not in weights:
            learner.optimizer.new_moment(key)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it loads in a single process
            checkpoint.state_dict_loader.load(distributed_state(learner), checkpoint_id=folder, no_dist=True)
    except checkpoint.api.CheckpointException as failure:
        raise _cause(failure.failures.values()) from None


def distributed_state(learner: Learner) -> dict[str, Tensor]:
    """The live tensors, each marked with its place in the whole."""
    from torch.distributed import group
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    weights = learner.policy_model.trainable()
    state = {key: local(tensor) for key, tensor in (weights | learner.optimizer.moments()).items()}
    if learner.process_group.size > 1:
        assert group.WORLD
        for key, rows in state.items():
            if rows.ndim:
                # Offloaded moments are not on the weights' mesh.
                mesh = DeviceMesh.from_group(group.WORLD, "cuda" if rows.is_cuda else "cpu")
                whole = weights[key.partition("/")[0]]
                state[key] = DTensor.from_local(rows, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    return state


def _cause(failures: Iterable[tuple[BaseException, object]]) -> Exception:
    error, _ = next(iter(failures))
    # torch.save hides the system's error behind one of its own.
    cause = error.__context__ if isinstance(error.__context__, OSError) else error
    return cause if isinstance(cause, Exception) else RuntimeError(cause)
