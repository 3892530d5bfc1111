"""How the ranks find each other, and how they tell that one has gone."""

import ipaddress
import os
import socket
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from rollwright._learner.team import Team
from rollwright._model.loading import default_device
from rollwright._records.errors import SettingsError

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


def join(team: Team, store: Store, own_host: str, seconds: float) -> None:
    """Makes the process group, in which no rank waits for the others for more than `seconds`."""
    interface, private = _interface(own_host)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if private or variable not in os.environ:
            os.environ[variable] = interface
    backend = "gloo"
    if default_device().type == "cuda":
        torch.cuda.set_device(team.rank % torch.cuda.device_count())
        backend = "cpu:gloo,cuda:nccl"  # Orders go by gloo, where a waiting rank does not spin.
    timeout = timedelta(seconds=seconds)
    dist.init_process_group(backend, store=store, rank=team.rank, world_size=team.size, timeout=timeout)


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
