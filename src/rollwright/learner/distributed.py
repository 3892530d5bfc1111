"""The ranks of a learner. One process is a team of one, and needs no process group.

Invariant: all ranks call the methods that talk to the others in the same order.
"""

import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from rollwright.model.loading import default_device
from rollwright.types.errors import RunError, SettingsError

Value = TypeVar("Value")


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, or all of a plain one. Writing to them changes the tensor."""
    detached: Any = tensor.detach()
    rows: Tensor = detached.to_local() if hasattr(detached, "to_local") else detached
    return rows


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def rows(self, length: int) -> slice:
        """As FSDP cuts a weight: the last ranks may get fewer rows, or none."""
        each = -(-length // self.size)
        return slice(self.rank * each, (self.rank + 1) * each)

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Value) -> Value:
        """The leader's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def sum(self, numbers: Sequence[Any]) -> list[Any]:
        return [sum(column) for column in zip(*self.gather(numbers), strict=True)]

    def collect(self, rows: Tensor, length: int, owner: int) -> Tensor | None:
        """Joins each rank's rows into a tensor that only `owner` gets."""
        if self.size == 1:
            return rows
        padded = rows.new_zeros(-(-length // self.size), *rows.shape[1:])
        padded[: len(rows)] = rows
        whole = padded.new_empty(self.size, *padded.shape) if self.rank == owner else None
        dist.gather(padded.view(torch.uint8), None if whole is None else list(whole.view(torch.uint8)), owner)
        return None if whole is None else whole.flatten(0, 1)[:length]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Ends when all ranks are through, and raises on all what one has to tell the user. No talking inside.

        A rank that just left would look to the others like a crash.
        """
        try:
            yield
        except (RunError, SettingsError) as error:
            self.gather(type(error)(str(error)))
            raise
        failures: list[Exception | None] = self.gather(None)
        for failure in filter(None, failures):
            raise failure


# How the ranks find each other, and how they tell that one has gone.


_MEETING_TIMEOUT = timedelta(minutes=30)


def open_store(host: str, folder: str) -> tuple[Store, int | str]:
    """The store, and its place for `reach_store`: a free port or, on one machine, a file in the private `folder`.

    A port on loopback would answer every user of the machine.
    """
    _, one_machine = _interface(host)
    if one_machine:
        path = os.path.join(folder, "store")
        return reach_store(host, path), path
    # Without a socket of ours, the store would listen on every interface.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = TCPStore(
        host, port, is_master=True, timeout=_MEETING_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, port


def reach_store(host: str, place: int | str) -> Store:
    if isinstance(place, int):
        return TCPStore(host, place, timeout=_MEETING_TIMEOUT)
    store = FileStore(place)
    store.set_timeout(_MEETING_TIMEOUT)
    return store


def join(process_group: ProcessGroup, store: Store, own_host: str, seconds: float) -> None:
    """Makes the process group, in which no rank waits for the others for more than `seconds`."""
    interface, private = _interface(own_host)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if private or variable not in os.environ:
            os.environ[variable] = interface
    backend = "gloo"
    if default_device().type == "cuda":
        torch.cuda.set_device(process_group.rank % torch.cuda.device_count())
        backend = "cpu:gloo,cuda:nccl"  # Orders go by gloo, where a waiting rank does not spin.
    timeout = timedelta(seconds=seconds)
    dist.init_process_group(
        backend, store=store, rank=process_group.rank, world_size=process_group.size, timeout=timeout
    )


def is_lost_peer(error: BaseException) -> bool:
    """gloo raises a plain RuntimeError, which names its source file."""
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo/transport" in str(error))


def _interface(host: str) -> tuple[str, bool]:
    """The network interface that has this address, and whether it is loopback."""
    try:
        wanted = ipaddress.ip_address(host if ":" in host else socket.gethostbyname(host))
    except (OSError, ValueError):
        wanted = None
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if wanted and entry.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(entry.address)
                if address == wanted or (address.is_loopback and wanted.is_loopback):
                    return name, wanted.is_loopback
    raise SettingsError(f"ROLLWRIGHT_HOST is {host!r}, which is no address of {socket.gethostname()}. Set it to one.")
