"""Which node each worker goes to. A pool keeps a dead worker's seat for its replacement, while the node lives."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rollwright.config.pools import Pool, with_fallbacks
from rollwright.workers.ray.nodes import Node, live_nodes
from rollwright.workers.ray.planning import Layout


@dataclass(eq=False)
class Bundle:
    pool: str
    node: Node
    reserves: bool = True
    taken: bool = False
    devices: str | None = None
    """Its worker's GPUs, once that has started. A seat that reserves nothing borrows another's."""


class Bundles:
    def __init__(self, pools: Mapping[str, Pool]) -> None:
        self.pools = pools
        self.nodes: dict[str, Node] = {}
        self._seats: list[Bundle] = []
        self._planned: dict[str, int] = {}
        self._lock, self._refreshing = threading.Lock(), threading.Lock()
        self.refresh()

    def refresh(self) -> list[Node]:
        with self._refreshing:  # An older view must not replace a newer one.
            nodes = live_nodes()
            with self._lock:
                self.nodes = {node.id: node for node in nodes}
                self._seats = [seat for seat in self._seats if seat.node.id in self.nodes]
        return nodes

    def assign(self, layout: Layout, nodes: Sequence[Node]) -> None:
        by_id = {node.id: node for node in nodes}
        with self._lock:
            self._seats = [Bundle(name, by_id[node]) for name, launcher in layout.items() for node in launcher]
            self._planned = {name: len(launcher) for name, launcher in layout.items()}

    def has_room(self, name: str) -> bool:
        with self._lock:
            return bool(self._vacant(name) or self._new(name))

    def take(self, name: str) -> Bundle | None:
        users_code = self.pools[name].kind in ("agent", "reward")
        chain = with_fallbacks(name, self.pools) if users_code else [name]
        with self._lock:
            seat = next(filter(None, (self._find(each, users_code) for each in chain)), None)
            if not seat and users_code:  # A crowded node is better than none.
                seat = next(filter(None, map(self._extra, chain)), None)
            if seat:
                seat.taken = True
                if seat not in self._seats:
                    self._seats.append(seat)
            return seat

    def release(self, seat: Bundle, *, keep: bool) -> None:
        with self._lock:
            seat.taken, seat.devices = False, None
            if seat in self._seats and not (keep and seat.reserves):
                self._seats.remove(seat)

    def _find(self, name: str, users_code: bool) -> Bundle | None:
        count, replicas = len(self._reserved(name)), self.pools[name].replicas
        seat = self._vacant(name) or (self._new(name) if count < replicas else None)
        full = count >= ((users_code and self._planned.get(name)) or replicas)
        return seat or (self._extra(name) if full else None)

    def _reserved(self, name: str) -> list[Bundle]:
        return [seat for seat in self._seats if seat.pool == name and seat.reserves]

    def _vacant(self, name: str) -> Bundle | None:
        return next((seat for seat in self._reserved(name) if not seat.taken), None)

    def _new(self, name: str) -> Bundle | None:
        nodes = [node for node in self.nodes.values() if self._left(node).fits(self.pools[name])]
        return Bundle(name, min(nodes, key=lambda node: self._crowd(name, node))) if nodes else None

    def _extra(self, name: str) -> Bundle | None:
        hosts = [seat for seat in self._reserved(name) if seat.devices or not self.pools[name].gpus]
        host = min(hosts, key=lambda seat: self._crowd(name, seat.node), default=None)
        return host and Bundle(name, host.node, reserves=False, devices=host.devices)

    def _crowd(self, name: str, node: Node) -> tuple[int, int]:
        there = [seat.pool for seat in self._seats if seat.node.id == node.id]
        return there.count(name), len(there)

    def _left(self, node: Node) -> Node:
        """Ray's count lags, and knows nothing of seats whose workers have yet to start."""
        ours = replace(node, free_cpus=node.cpus, free_gpus=node.gpus)
        for seat in self._seats:
            if seat.node.id == node.id and seat.reserves:
                pool = self.pools[seat.pool]
                ours = ours.less(pool)
                if seat.devices is None and pool.backend != "serve":  # Serve starts its replicas itself.
                    node = node.less(pool)
        cpus, gpus = min(node.free_cpus, ours.free_cpus), min(node.free_gpus, ours.free_gpus)
        return replace(node, free_cpus=cpus, free_gpus=gpus)
