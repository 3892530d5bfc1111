"""Places the workers of each pool on a Ray cluster."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

from rollwright.config.pools import Pool, with_gpus
from rollwright.config.task import Task
from rollwright.types.errors import SettingsError
from rollwright.workers.ray import autoscaler, host, nodes, planning, sources
from rollwright.workers.ray.bundles import Bundles
from rollwright.workers.ray.connection import connected, load_ray
from rollwright.workers.ray.worker import RayWorker
from rollwright.workers.worker import Deliver, Launch, Service

_REFRESH_SECONDS = 0.5
_SETTLE_SECONDS = 3.0
_CLOSE_SECONDS = 15.0


class RayLauncher:
    namespace: str
    shipment: Any
    """A reference to a `host.Shipment`, whose `install()` prepares any process of Ray's for what `pack` gives."""

    def __init__(self, pools: Mapping[str, Pool], tasks: Sequence[Task]) -> None:
        self._ray = load_ray()
        self._tasks = tasks
        self.pools: Mapping[str, Pool] = dict(pools)
        self._workers: list[RayWorker] = []
        self._closing = threading.Event()
        for name, pool in pools.items():
            if fault := self._ray._private.label_utils.validate_label_selector(pool.labels):
                raise SettingsError(f"The pool {name!r}: `labels` is not a selector of Ray's. {fault}")

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            private = stack.enter_context(connected())
            self.namespace = self._ray.get_runtime_context().namespace
            self._ray.cloudpickle.register_pickle_by_value(host)
            self.shipment = self._ray.put(sources.gather(self._tasks, same_machine=private))
            self._host = self._ray.remote(max_concurrency=3, enable_task_events=False)(host.Host)
            self.pools = with_gpus(self.pools, any_gpus=any(node.gpus for node in nodes.live_nodes()))
            self._seats = Bundles(self.pools)
            self._may_grow = autoscaler.may_exist()
            self._watcher = threading.Thread(target=self._watch_nodes, daemon=True)
            self._watcher.start()
            stack.callback(self._end_threads)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def pack(self, task: Task) -> bytes:
        """In place of `pack_task`, so that "file.py:name" is found on the nodes."""
        return sources.pack(task)

    def launch_for(self, name: str, service: Service | str, environment: Mapping[str, str] = {}) -> Launch:
        def launch(deliver: Deliver) -> RayWorker:
            started = RayWorker(self._seats, self._host, self.shipment, name, service, environment, deliver)
            self._workers = [*(each for each in self._workers if each.thread.is_alive()), started]
            return started

        return launch

    def plan(self) -> tuple[dict[str, int], list[str]]:
        """Call it before the first launch."""
        wanted = planning.choices(self.pools)[0]
        layout, seen = self._lay_out(wanted)
        if (lacking := self._lacking(layout, wanted)) and autoscaler.may_exist():
            choosy_first = sorted(wanted.values(), key=lambda pool: (-len(pool.labels), -pool.gpus))
            autoscaler.ask([pool for pool in choosy_first for _ in range(pool.replicas)], lacking)
            layout, seen = self._lay_out(wanted)
        notes = planning.explain(layout, self.pools, seen)
        self._seats.assign(layout, seen)
        return {name: len(layout.get(name, ())) for name in self.pools}, notes

    def has_room(self, name: str) -> bool:
        """A cluster that can grow is asked to."""
        return self._seats.has_room(name) or self._may_grow

    def _lacking(self, layout: planning.Layout, wanted: Mapping[str, Pool]) -> list[str]:
        return [name for name, pool in wanted.items() if len(layout.get(name, ())) < pool.replicas]

    def _lay_out(self, wanted: Mapping[str, Pool]) -> tuple[planning.Layout, list[nodes.Node]]:
        """What a job that has just ended held takes a moment to show as free."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            seen = self._seats.refresh()
            layout = planning.lay_out(self.pools, seen)
            busy = any((node.free_cpus, node.free_gpus) != (node.cpus, node.gpus) for node in seen)
            if not (busy and self._lacking(layout, wanted)) or time.monotonic() > deadline:
                return layout, seen
            time.sleep(_REFRESH_SECONDS)

    def _watch_nodes(self) -> None:
        while not self._closing.wait(_REFRESH_SECONDS):
            with suppress(Exception):  # If the head is gone, the workers' own deadlines say so.
                self._seats.refresh()

    def _end_threads(self) -> None:
        self._closing.set()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for worker in self._workers:
            worker.kill()
        for thread in [self._watcher, *(worker.thread for worker in self._workers)]:
            thread.join(max(0, deadline - time.monotonic()))
        self.shipment = None
