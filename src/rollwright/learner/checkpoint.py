"""A learner on disk: the model at the top of a folder, and all else that the next update depends on in learner/.

Every tensor is written whole, so any number of ranks writes the same format and can read it. The distributed
checkpoints that Rollwright 0.1.0 wrote on several ranks are still read.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import c_int32
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rollwright.learner.learner import Learner
from rollwright.learner.memory import is_out_of_memory
from rollwright.model.architectures import whole_name
from rollwright.model.model import MODULUS, checksum
from rollwright.model.parallelize import ONE_PROCESS, ProcessGroup, local
from rollwright.model.saving import TrainedChat, prepare_checkpoint, read_trained
from rollwright.model.weight_files import Collect, SharedFolder, Snapshot, Tensors, pack_files
from rollwright.types.errors import RunError
from rollwright.utils.files import remove, sync_tree

# A rank holds one file of moments whole, and tensors on a GPU pass through the host's memory.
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
    """Whether the weights and moments are in torch's distributed format, which is no longer written."""
    format: int = 1
    """Rollwright 0.1.0 wrote format 1, whose `checksums` are sums of bit patterns, with none for the critic."""
    critic_checksums: dict[str, int] = {}
    failed_steps: int = 0
    optimizer: str = "adamw"
    """Its kind."""
    optimizer_outlines: dict[str, Any] = {}
    """What its state has besides tensors."""
    has_updated: bool | None = None
    """If this is unset, it has once there are moments."""


def save_learner(learner: Learner, source: str, folder: Path, chat: TrainedChat | None = None) -> None:
    """Fills an empty folder with the learner as its last update left it. A step that is under way goes on unharmed."""
    prepare_learner(learner, source, folder, chat, Snapshot(learner.process_group, copy=False))()


def prepare_learner(
    learner: Learner, source: str, folder: Path, chat: TrainedChat | None, snapshot: Snapshot
) -> Callable[[], None]:
    """`save_learner` in two halves. It returns the slow one, which may run on another thread while the learner works.

    That half talks to the other ranks only over the snapshot's process group.
    """
    optimizer, process_group = learner.optimizer, snapshot.process_group
    optimizer.check_whole()
    files, collect = moment_files(learner, snapshot)
    own_files, own_collect, file_count = _whole_moment_files(learner, snapshot, len(files))
    outlines = {name: each for theirs in process_group.gather(optimizer.outlines()) for name, each in theirs.items()}
    rows = list(_own_rows(learner, snapshot.rows))
    critic = {name: snapshot.rows(tensor) for name, tensor in _critic_state(learner).items()}
    state = _State(
        version=learner.version,
        loss_scale=learner.scale.value,
        good_steps=learner.scale.good_steps,
        optimizer_files=[_file_name(number) for number in range(file_count)],
        checksums={},
        format=2,
        failed_steps=learner.guard.failed_steps,
        optimizer=optimizer.kind,
        optimizer_outlines=outlines,
        has_updated=optimizer.has_updated,
    )
    with _emptied_on_error(folder, process_group):
        write_model = prepare_checkpoint(learner.policy_model, source, folder, chat, snapshot)
    inner = SharedFolder(folder / "learner", process_group, final_path=folder)

    def write() -> None:
        with _emptied_on_error(folder, process_group):
            state.checksums, state.critic_checksums = _checksums(rows, process_group), _critic_checksums(critic)
            with inner.writing():
                inner.path.mkdir(parents=True, exist_ok=True)
            write_model()
            inner.write_files(files, collect)
            with inner.writing():
                SharedFolder(inner.path, ONE_PROCESS, folder).write_files(own_files, own_collect, _unshared)
            with inner.writing():
                if process_group.leads:
                    if critic:
                        save_file(critic, inner.path / _CRITIC_FILE)
                    (inner.path / "state.json").write_bytes(msgspec.json.encode(state))
                    sync_tree(folder)

    return write


@contextmanager
def _emptied_on_error(folder: Path, process_group: ProcessGroup) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if process_group.leads:
            for path in list(folder.glob("*")):
                remove(path)
        raise


def moment_files(learner: Learner, snapshot: Snapshot) -> tuple[dict[str, list[str]], Collect]:
    """Of the moments that are cut over several ranks: those in each file, and the function that gathers one."""
    optimizer, weights = learner.optimizer, learner.policy_model.trainable()
    moments = {key: moment for key, moment in optimizer.moments().items() if optimizer.is_cut(key, moment)}
    collect = snapshot.collector(moments, {key: len(weights[_weight_name(key)]) for key in moments})
    sizes = {key: weights[_weight_name(key)].nbytes for key in moments}
    max_bytes = min(_SHARD_BYTES, sum(sizes.values()) // learner.process_group.size)
    files = pack_files(({key: size} for key, size in sizes.items()), max_bytes)
    return {_file_name(number): keys for number, keys in enumerate(files)}, collect


def _whole_moment_files(learner: Learner, snapshot: Snapshot, first: int) -> tuple[dict[str, list[str]], Collect, int]:
    """The same for those that this rank writes alone, numbered from `first`. Also returns the count of all files."""
    optimizer, process_group = learner.optimizer, snapshot.process_group
    moments = {
        key: moment
        for key, moment in optimizer.moments().items()
        if not optimizer.is_cut(key, moment) and optimizer.saves(key)
    }
    files = pack_files(({key: moment.nbytes} for key, moment in moments.items()), _SHARD_BYTES)
    counts = process_group.gather(len(files))
    names = {_file_name(number): keys for number, keys in enumerate(files, first + sum(counts[: process_group.rank]))}
    return names, snapshot.collector(moments, {}), first + sum(counts)


def _file_name(number: int) -> str:
    return f"optimizer-{number:05d}.safetensors"


def _unshared(tensors: Tensors) -> Tensors:
    """safetensors refuses tensors that share memory, as a table does that an optimizer puts in each weight's state."""
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    return {
        key: each.clone() if users[each.untyped_storage().data_ptr()] > 1 else each for key, each in tensors.items()
    }


@torch.no_grad()
def load_learner(learner: Learner, folder: Path) -> list[str]:
    """Restores in place, so weights that a sampler shares stay shared. After an error the learner is of no use.

    Returns what the user should be told.
    """
    optimizer, process_group, inner = learner.optimizer, learner.process_group, folder / "learner"
    with process_group.together(), _reading(folder):
        state = msgspec.json.decode((inner / "state.json").read_bytes(), type=_State)
        moment_keys = [key for key in state.checksums if "/" in key]
        if state.distributed:
            _read_distributed(learner, inner, [key for key in state.checksums if "/" not in key])
        else:
            read_trained(learner.policy_model, folder)
        # A fork may have gained or lost its value head.
        if learner.critic and (state.critic_checksums or (inner / _CRITIC_FILE).exists()):
            learner.critic.restore(load_file(inner / _CRITIC_FILE))
    keeps_state = state.optimizer == optimizer.kind
    if keeps_state:
        with process_group.together(), _reading(folder):
            if state.distributed and moment_keys:
                optimizer.restore(_blank_moments(learner, moment_keys), {})
                _read_distributed(learner, inner, moment_keys)
            else:
                optimizer.restore(_read_moments(learner, inner, state.optimizer_files), state.optimizer_outlines)
    else:
        optimizer.reset()
    rows = [each for each in _own_rows(learner) if keeps_state or "/" not in each[0]]
    checksums = (_bit_sums if state.format == 1 else _checksums)(rows, process_group)
    saved = {_own_key(learner, key): each for key, each in state.checksums.items() if keeps_state or "/" not in key}
    if learner.critic and state.critic_checksums:
        checksums |= _critic_checksums(_critic_state(learner))
        saved |= state.critic_checksums
    with _reading(folder):
        if changed := checksums.items() ^ saved.items():
            raise ValueError(f"{min(changed)[0]} is not what was saved")
    learner.version = state.version
    learner.scale.value, learner.scale.good_steps = state.loss_scale, state.good_steps
    learner.guard.failed_steps = state.failed_steps
    optimizer.has_updated = bool(moment_keys) if state.has_updated is None else state.has_updated
    if keeps_state:
        return []
    return [
        f"The checkpoint of step {state.version} has the state of another optimizer, so {optimizer.label!r} starts "
        "from a fresh one."
    ]


def _read_moments(learner: Learner, folder: Path, files: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """The files are mapped, so only what this rank keeps is read."""
    for name in files:
        with safe_open(folder / name, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is no mapping)
                yield _own_key(learner, key), file.get_tensor(key)


def _blank_moments(learner: Learner, keys: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """AdamW's, for a distributed checkpoint to fill."""
    weights = learner.policy_model.trainable()
    for key in (_own_key(learner, key) for key in keys):
        yield key, torch.zeros(()).expand(() if key.endswith("/step") else weights[_weight_name(key)].shape)


def _own_key(learner: Learner, key: str) -> str:
    """Rollwright 0.1.0 loaded only the text model of a checkpoint such as Qwen3.5, and saved under its names."""
    return whole_name(learner.policy_model.module, key)


def _weight_name(key: str) -> str:
    """Of the weight that a moment belongs to. A weight's own name stays as it is."""
    return key.partition("/")[0]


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


def _own_rows(learner: Learner, rows_of: Callable[[Tensor], Tensor] = local) -> Iterator[tuple[str, Tensor, int]]:
    """The rows of each weight and moment that this rank answers for, with the index of the first."""
    process_group, weights = learner.process_group, learner.policy_model.trainable()
    for name, weight in weights.items():
        if weight.ndim or process_group.leads:
            yield name, rows_of(weight), process_group.rows(len(weight)).start if weight.ndim else 0
    for key, moment in learner.optimizer.moments().items():
        if learner.optimizer.is_cut(key, moment):
            yield key, rows_of(moment), process_group.rows(len(weights[_weight_name(key)])).start
        elif learner.optimizer.saves(key):
            yield key, rows_of(moment), 0


def _checksums(own_rows: Iterable[tuple[str, Tensor, int]], process_group: ProcessGroup) -> dict[str, int]:
    """The same on any number of ranks, since a tensor's checksum is the sum of those of its rows."""
    own = {name: checksum(rows, first_row) for name, rows, first_row in own_rows}
    return {name: total % MODULUS for name, total in _totals(own, process_group).items()}


def _bit_sums(own_rows: Iterable[tuple[str, Tensor, int]], process_group: ProcessGroup) -> dict[str, int]:
    """The checksums of format 1."""
    own = {name: int(rows.view(torch.int32).sum(dtype=torch.int32)) for name, rows, _ in own_rows}
    return {name: c_int32(total).value for name, total in _totals(own, process_group).items()}


def _totals(own: dict[str, int], process_group: ProcessGroup) -> Counter[str]:
    totals = Counter[str]()
    for theirs in process_group.gather(own):
        totals.update(theirs)
    return totals


def _critic_state(learner: Learner) -> dict[str, Tensor]:
    return learner.critic.state() if learner.critic else {}


def _critic_checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    return {f"critic/{name}": checksum(tensor) for name, tensor in tensors.items()}


def _read_distributed(learner: Learner, folder: Path, keys: Iterable[str]) -> None:
    """Each rank reads its own rows, without talking to the others."""
    from torch.distributed import checkpoint  # slow to import

    own_keys = {key: _own_key(learner, key) for key in keys}
    live = _distributed_state(learner)
    state = {key: live[own_key] for key, own_key in own_keys.items()}
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it loads in a single process
            checkpoint.state_dict_loader.load(state, checkpoint_id=folder, no_dist=True)
    except checkpoint.api.CheckpointException as failure:
        error, _ = next(iter(failure.failures.values()))
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise (cause if isinstance(cause, Exception) else RuntimeError(cause)) from None


def _distributed_state(learner: Learner) -> dict[str, Tensor]:
    """The live tensors, each marked with its rows in the whole."""
    from torch.distributed import group
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    weights = learner.policy_model.trainable()
    state = {key: local(tensor) for key, tensor in (weights | learner.optimizer.moments()).items()}
    if learner.process_group.size > 1:
        assert group.WORLD
        for key, rows in state.items():
            if rows.ndim and (key in weights or learner.optimizer.is_cut(key, rows)):
                # Offloaded moments are not on the weights' mesh.
                mesh = DeviceMesh.from_group(group.WORLD, "cuda" if rows.is_cuda else "cpu")
                whole = weights[_weight_name(key)]
                state[key] = DTensor.from_local(rows, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())
    return state
