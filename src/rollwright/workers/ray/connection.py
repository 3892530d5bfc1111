"""Connects to Ray: to the caller's session, to a running cluster, or to a private one that contacts nothing.

Only this file uses private names of Ray's. Each keeps Ray to loopback, to its token or off our signals, where Ray has
no setting.
"""

import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from rollwright.types.errors import RunError, SettingsError
from rollwright.utils.checks import require
from rollwright.workers.reaper import ReapedProcess

_START_SECONDS = 180.0
_CONNECT_SECONDS = 30.0
_PRIVATE_CLUSTER = """
import pathlib, signal, sys, ray
folder = pathlib.Path(sys.argv[1])
ray._private.utils.get_dashboard_dependency_error = ImportError  # Its agents then skip what only a dashboard needs.
idle = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}  # No host could use such a process.
ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, log_to_driver=False, _system_config=idle)
(folder / "new").write_text(ray.get_runtime_context().gcs_address)
(folder / "new").rename(folder / "address")
signal.pause()
"""


def load_ray() -> Any:
    return require("ray", "ray")


@contextmanager
def connected() -> Iterator[bool]:
    """Gives whether the cluster is a private one. Only what this has started is shut down."""
    ray = load_ray()
    with ExitStack() as stack:
        # A call that comes after the end would otherwise start a cluster, with all of Ray's defaults.
        stack.enter_context(patch("ray._private.auto_init_hook.enable_auto_connect", False))
        address = os.environ.get("RAY_ADDRESS") or _started_here() or "local"
        if ray.util.client.ray.is_connected() or (not ray.is_initialized() and "://" in address):
            raise SettingsError(
                "A run must start on a node of the Ray cluster, not through Ray Client or the dashboard's address. "
                "Use `ray job submit`, or set RAY_ADDRESS to the head's host:port."
            )
        if ray.is_initialized():
            yield False
            return
        private = address == "local"
        options = {}
        if private:
            address = stack.enter_context(_private_cluster())
            options["runtime_env"] = {"env_vars": {"HOME": str(Path.home())}}
        stack.callback(_shut_down)
        _init(address, namespace=f"rollwright-{secrets.token_hex(6)}", **options)
        yield private


def node_variables() -> dict[str, str]:
    """What `join` needs in a child of this process, which is connected to Ray."""
    ray = load_ray()
    context = ray.get_runtime_context()
    return {
        "RAY_ADDRESS": context.gcs_address,
        "ROLLWRIGHT_HOST": ray.util.get_node_ip_address(),
        "ROLLWRIGHT_RAY_NAMESPACE": context.namespace,
        "ROLLWRIGHT_RAY_FOLDER": context.get_temp_dir(),
    }


def join(**options: object) -> None:
    """Connects a worker to the cluster that hosts it, on its own node and in the driver's namespace."""
    if not load_ray().is_initialized():
        _init(
            os.environ["RAY_ADDRESS"],
            namespace=os.environ["ROLLWRIGHT_RAY_NAMESPACE"],
            _node_ip_address=os.environ["ROLLWRIGHT_HOST"],
            _temp_dir=os.environ["ROLLWRIGHT_RAY_FOLDER"],  # It tells apart the nodes of one machine.
            log_to_driver=False,
            **options,
        )


def loopback_environment(scratch: Path) -> dict[str, str]:
    """For the process that starts a cluster which listens on loopback, needs a token and contacts nothing."""
    # Without this file in its home, Ray asks the clouds' metadata servers where it is. No variable stops that.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": str(scratch),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, it keeps Ray to loopback.
    }


def bind_serve_replica_to_node() -> None:
    """Call it in a replica's `__init__`. Serve then opens a gRPC port, which would be on every interface."""
    replica: Any = sys.modules.get("ray.serve._private.replica")
    if add_port := getattr(replica, "add_port_to_grpc_server", None):
        host = load_ray().util.get_node_ip_address()
        own = f"[{host}]:0" if ":" in host else f"{host}:0"
        replica.add_port_to_grpc_server = lambda server, at: add_port(server, own if at == "[::]:0" else at)


def _started_here() -> str | None:
    """The address that `ray start` has left on this machine. `ray.init("auto")` would also take a private cluster."""
    system_folder = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    file = Path(os.environ.get("RAY_TMPDIR", system_folder), "ray", "ray_current_cluster")
    return file.read_text().strip() if file.exists() else None


@contextmanager
def _private_cluster() -> Iterator[str]:
    """Gives its address. It runs under a reaper, so that Ctrl-C does not reach it and it does not outlive us."""
    # The folder holds sockets, whose paths must be short.
    with tempfile.TemporaryDirectory(prefix="rw", dir=os.environ.get("RAY_TMPDIR", "/tmp")) as folder:
        scratch = Path(folder)
        switches = loopback_environment(scratch)
        with (scratch / "log").open("wb") as log:
            command = [sys.executable, "-P", "-c", _PRIVATE_CLUSTER, folder]
            cluster = ReapedProcess(command, env=os.environ | switches, stdout=log, stderr=subprocess.STDOUT)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (scratch / "address").exists():
                if cluster.poll() is not None or time.monotonic() > deadline:
                    said = (scratch / "log").read_text(errors="replace")[-2000:]
                    raise RunError(f"Ray did not start on this machine. It said:\n{said}")
                time.sleep(0.05)
            with _variables({name: switches[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}):
                yield (scratch / "address").read_text()
        finally:
            cluster.kill()


def _init(address: str, **options: object) -> None:
    ray = load_ray()
    _reread_token()
    # Ray would replace a loopback address by one that it finds with a socket to a public DNS server.
    with _keeping_signals(), patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        try:
            head = urlsplit(f"//{address}")
            if head.port:  # Ray would keep trying a closed port for many minutes.
                socket.create_connection((head.hostname, head.port), _CONNECT_SECONDS).close()
            ray.init(address=address, logging_level="warning", **options)
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            raise RunError(
                f"Cannot connect to the Ray cluster at {address}: {error}\nCheck that it is running, that this machine "
                "is one of its nodes and that RAY_AUTH_TOKEN is its token. RAY_ADDRESS=local starts a private one."
            ) from error


def _shut_down() -> None:
    with _keeping_signals():
        load_ray().shutdown()


def _reread_token() -> None:
    """Ray remembers the first token that it has read, which may be another cluster's."""
    core = load_ray()._raylet
    core.Config.initialize("")
    core.AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def _keeping_signals() -> Iterator[None]:
    """Ray takes SIGTERM when it connects, and resets it when it disconnects."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with _variables({"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}), patch("ray._private.utils.set_sigterm_handler"):
            yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
