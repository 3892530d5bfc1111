"""The learner's memory at run time: how to tell that it ran out, and offloading to the host."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage

from rollwright.model.parallelize import local
from rollwright.types.errors import RunError

# Out of memory on a CPU, torch raises a plain RuntimeError, from its own allocator or from C++.
_CPU_MESSAGES = ("DefaultCPUAllocator", "std::bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(message in str(error) for message in _CPU_MESSAGES)


@contextmanager
def explaining_memory(message: str) -> Iterator[None]:
    """Stops the run with `message` if the block runs out of memory, where a smaller micro-batch would not help."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(f"{message} torch says: {error}") from None


class OffloadedTensors:
    """Empties storages and fills them again, so that every view that FSDP and the optimizer keep stays good."""

    def __init__(self) -> None:
        self._copies: list[tuple[UntypedStorage, UntypedStorage]] = []

    def offload(self, tensors: Iterable[Tensor]) -> None:
        if self._copies:
            return
        for storage in [local(tensor).untyped_storage() for tensor in tensors]:
            # An empty storage was shared with an earlier tensor. One that cannot be resized is mapped from a file.
            if storage.nbytes() and storage.resizable():
                self._copies.append((storage, UntypedStorage(storage.nbytes()).copy_(storage)))
                storage.resize_(0)
        gc.collect()
        torch.cuda.empty_cache()

    def restore(self) -> None:
        while self._copies:
            storage, copy = self._copies.pop()
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
