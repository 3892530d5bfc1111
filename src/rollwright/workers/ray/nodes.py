"""What the cluster's nodes have, and what a pool needs of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from rollwright.config.pools import Pool
from rollwright.workers.ray.connection import load_ray

_SLACK = 1e-6


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    labels: Mapping[str, str]
    cpus: float
    gpus: float
    free_cpus: float
    free_gpus: float

    def matches(self, pool: Pool) -> bool:
        return all(_selects(selector, self.labels.get(key)) for key, selector in pool.labels.items())

    def fits(self, pool: Pool) -> bool:
        return self.matches(pool) and (pool.cpus or 0) <= self.free_cpus + _SLACK and pool.gpus <= self.free_gpus

    def less(self, pool: Pool) -> Self:
        cpus, gpus = self.free_cpus - (pool.cpus or 0), self.free_gpus - pool.gpus
        return replace(self, free_cpus=max(cpus, 0), free_gpus=max(gpus, 0))

    def describe(self, keys: Sequence[str] = ()) -> str:
        """Of Ray's own labels, only those in `keys`."""
        labels = {key: value for key, value in self.labels.items() if key in keys or not key.startswith("ray.io/")}
        free = f"{self.free_cpus:g} of {self.cpus:g} CPUs and {self.free_gpus:g} of {self.gpus:g} GPUs free"
        return f"{free}, {f'labels {labels}' if labels else 'no labels'}"


def needs(pool: Pool) -> str:
    parts = [f"{key}={value:g}" for key, value in (("cpus", pool.cpus), ("gpus", pool.gpus)) if value]
    return " and ".join([*parts, *([f"labels {pool.labels}"] if pool.labels else [])]) or "any node"


def live_nodes() -> list[Node]:
    ray = load_ray()
    free = ray._private.state.available_resources_per_node()
    return [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["Labels"],
            *(node["Resources"].get(key, 0) for key in ("CPU", "GPU")),
            *(free.get(node["NodeID"], {}).get(key, 0) for key in ("CPU", "GPU")),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def _selects(selector: str, value: str | None) -> bool:
    wanted = selector.removeprefix("!")
    listed = wanted.startswith("in(") and wanted.endswith(")")
    values = [each.strip() for each in wanted[3:-1].split(",")] if listed else [wanted]
    return (value in values) != selector.startswith("!")
