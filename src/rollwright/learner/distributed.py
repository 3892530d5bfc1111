"""How a learner's ranks find each other, and how they tell that one has gone. A single process needs none of this."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from rollwright.model.loading import default_device
from rollwright.model.parallelize import ProcessGroup
from rollwright.types.errors import SettingsError

_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)


def open_store(host: str, folder: str) -> tuple[Store, int | str]:
    """The store, and its address for `reach_store`: a free port or, on one machine, a file in the private `folder`.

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
        host,
        port,
        is_master=True,
        timeout=_RENDEZVOUS_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, port


def reach_store(host: str, address: int | str) -> Store:
    if isinstance(address, int):
        return TCPStore(host, address, timeout=_RENDEZVOUS_TIMEOUT)
    store = FileStore(address)
    store.set_timeout(_RENDEZVOUS_TIMEOUT)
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
        backend = "cpu:gloo,cuda:nccl"  # Commands go by gloo, where a waiting rank does not spin.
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
