"""Asks Ray's autoscaler for nodes, and waits for as long as it is adding some."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from rollwright.config.pools import Pool
from rollwright.monitor.progress import Progress
from rollwright.utils.checks import require
from rollwright.workers.ray.connection import load_ray

MAX_SECONDS = 900.0
REACTION_SECONDS = 30.0
_NOTE_SECONDS = 60.0


def may_exist() -> bool:
    """KubeRay and Ray's launcher give their nodes a type. Ray does not say whether they also scale."""
    status = _status()
    return any(node.ray_node_type_name != f"node_{node.node_id}" for node in status.active_nodes + status.idle_nodes)


def ask(replicas: Sequence[Pool], names: Sequence[str], pause: Callable[[float], object] = time.sleep) -> None:
    """Returns when there is room for them all, when no more nodes are coming, or when `pause` returns true."""
    util = load_ray().util
    # Unlike `request_resources`, placement groups override no other job's request and end with the driver.
    groups = [
        util.placement_group([{"CPU": pool.cpus or 0.001, "GPU": pool.gpus}], bundle_label_selector=[pool.labels])
        for pool in replicas
    ]
    began = active = due = time.monotonic()
    try:
        while (now := time.monotonic()) < min(began + MAX_SECONDS, active + REACTION_SECONDS):
            if now >= due:
                due, left = now + _NOTE_SECONDS, began + MAX_SECONDS - now
                Progress(None, 0).note(f"Waiting up to {left:.0f} s for Ray to add nodes for the pools {names}.")
            if pause(1.0) or all(util.placement_group_table(group)["state"] == "CREATED" for group in groups):
                return
            status = _status()
            if status.pending_launches or status.pending_nodes:
                active = time.monotonic()
    finally:
        for group in groups:
            util.remove_placement_group(group)


def _status() -> Any:
    return require("ray.autoscaler.v2.sdk", "ray").get_cluster_status(load_ray().get_runtime_context().gcs_address)
