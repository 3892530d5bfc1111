"""Writes a checkpoint on a thread of its own, while the device thread goes on sampling and learning.

Where the host has room, a GPU's weights and moments are copied there first. Otherwise the thread reads the live
tensors. Only an update or an offload changes those, so only these two have to wait for it.
"""

import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from rollwright.learner.checkpoint import prepare_learner
from rollwright.learner.learner import Learner
from rollwright.learner.memory import explaining_memory
from rollwright.model.parallelize import ProcessGroup, local
from rollwright.model.saving import TrainedChat
from rollwright.model.startup import FILE_SECONDS, PASS_SECONDS
from rollwright.model.weight_files import Snapshot
from rollwright.utils.machine import available_memory
from rollwright.workers import heartbeat

# The most of the host's free memory that a copy may take.
_COPY_SHARE = 0.5


@dataclass(frozen=True)
class _Write:
    version: int
    reads_live: bool
    started: float
    outcome: Future[None]


_NO_MEMORY = (
    "The learner ran out of memory while writing a checkpoint, for which a rank holds one file's tensors in the host's "
    "memory. Free some of that, and the same command resumes the run."
)


class CheckpointWriter:
    """It belongs to the device thread, and writes one checkpoint at a time."""

    def __init__(self, learner: Learner) -> None:
        """All ranks call this together."""
        self.on_end: Callable[[], object] = lambda: None
        """Called on the writing thread, once `is_due`."""
        self._learner, self._process_group = learner, _group_for_writers(learner.process_group)
        self._write: _Write | None = None

    @property
    def busy(self) -> bool:
        """From `start` until `finish`."""
        return self._write is not None

    @property
    def reads_live(self) -> bool:
        return self._write is not None and self._write.reads_live

    @property
    def is_due(self) -> bool:
        """Whether to call `finish` now: the write has ended, or is so near its deadline that it may be stuck."""
        return self._write is not None and (self._write.outcome.done() or _seconds_left(self._write) < PASS_SECONDS)

    def start(self, source: str, folder: Path, chat: TrainedChat | None) -> None:
        """All ranks call this together."""
        assert not self.busy
        copy = has_room_for_copy(self._learner)
        with explaining_memory(_NO_MEMORY):
            write = prepare_learner(self._learner, source, folder, chat, Snapshot(self._process_group, copy=copy))
        outcome: Future[None] = Future()
        outcome.add_done_callback(lambda _: self.on_end())
        self._write = _Write(self._learner.version, not copy, time.monotonic(), outcome)
        # Not an executor's thread, which the interpreter would wait for as it exits, even on a disk that hangs.
        threading.Thread(target=_run, args=(write, outcome), name="checkpoint", daemon=True).start()

    def finish(self) -> int:
        """Waits until all ranks' files are on the disk, and returns their version. Raises what the write raised."""
        write, self._write = self._write, None
        assert write
        heartbeat.set_deadline(max(_seconds_left(write), PASS_SECONDS))
        with explaining_memory(_NO_MEMORY):
            write.outcome.result()
        return write.version


def has_room_for_copy(learner: Learner) -> bool:
    """The same on all ranks. On a CPU a copy would raise the run's peak memory by three quarters."""
    if learner.policy_model.device.type == "cpu":
        return False
    tensors = learner.policy_model.trainable() | learner.optimizer.moments()
    own, host = sum(local(tensor).nbytes for tensor in tensors.values()), socket.gethostname()
    on_host = sum(size for other, size in learner.process_group.gather((host, own)) if other == host)
    return all(learner.process_group.gather(on_host <= _COPY_SHARE * available_memory()))


def _seconds_left(write: _Write) -> float:
    return write.started + FILE_SECONDS - time.monotonic()


def _run(write: Callable[[], None], outcome: Future[None]) -> None:
    try:
        write()
    except BaseException as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)


def _group_for_writers(process_group: ProcessGroup) -> ProcessGroup:
    """The same ranks, on connections of their own, so that writers and device threads each keep their own order."""
    if process_group.size == 1:
        return process_group
    return replace(process_group, group=dist.new_group(backend="gloo", timeout=timedelta(seconds=FILE_SECONDS)))
