"""Starts workers on a Ray cluster.

Each worker is a `WorkerProcess`, as on one machine. Its parent is a `Host` actor in a bundle of its pool, which passes
its messages on, still pickled, over a `Channel` to the `RayWorker` in the driver. Pings watch that channel, and not
TCP's keepalive, which would take a suspended driver for a lost one.
"""

import os
import pickle
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, Self

from rollwright.config.pools import Pool, with_gpus
from rollwright.config.task import Task
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import require
from rollwright.workers import pickling, rpc
from rollwright.workers.local import memory_limit, pool_variables
from rollwright.workers.process import WorkerProcess
from rollwright.workers.ray import placement, sources
from rollwright.workers.ray.connection import connected, load_ray, node_variables
from rollwright.workers.ray.placement import Claim, Placement
from rollwright.workers.rpc import Address, Channel, Closed
from rollwright.workers.worker import Deliver, Died, Launch, Service

PLACE_SECONDS = 120.0
_INSTALL_SECONDS = 600.0
_ANSWER_SECONDS = 120.0
_PING_SECONDS = 1.0
_SILENCE_SECONDS = 5.0
_CUT_OFF_SECONDS = 60.0
_POLL_SECONDS = 0.25
_REFRESH_SECONDS = 0.5
_KILL_SECONDS = 2.0
_CLOSE_SECONDS = 15.0
_HOST_VARIABLES = {
    # Ray would kill the reaper before that has ended the worker's descendants.
    "RAY_kill_child_processes_on_worker_exit": "0",
    # Ray would set the thread counts to 1. Before 2.61 it has no switch, but leaves alone a variable that is set.
    "RAY_NUM_THREADS_ENV_VARS": "",
    "OMP_NUM_THREADS": "${OMP_NUM_THREADS}",
}


class RayLauncher:
    """A `Launcher`. It is connected to Ray, and holds its reservations, while it is entered."""

    namespace: str
    placement: Placement
    host_class: Any
    """`Host`, as an actor's class."""

    def __init__(self, pools: Mapping[str, Pool], tasks: Sequence[Task]) -> None:
        self.pools: Mapping[str, Pool] = dict(pools)
        self._ray = load_ray()
        self._tasks = tasks
        self._runtime_env: dict[str, Any] = {"env_vars": {}}
        """What the hosts of all pools have in common."""
        self._workers: list[RayWorker] = []
        self._closing = threading.Event()
        for name, pool in pools.items():
            try:
                self._ray.remote(label_selector=pool.labels)(Host)
            except ValueError as error:
                raise SettingsError(f"The pool {name!r}: `labels` is not a selector of Ray's. {error}") from None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            private = stack.enter_context(connected())
            self.namespace = self._ray.get_runtime_context().namespace
            self._runtime_env = stack.enter_context(sources.shipping(self._tasks, same_machine=private))
            self.host_class = self._ray.remote(enable_task_events=False)(Host)
            self.pools = with_gpus(self.pools, any_gpus=placement.any_gpus())
            self.placement = Placement(self.pools)
            self._may_grow = placement.may_autoscale()
            self._watcher = threading.Thread(target=self._watch_nodes, daemon=True)
            self._watcher.start()
            stack.callback(self._close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def plan(self) -> tuple[dict[str, int], list[str]]:
        """Call it before the first launch."""
        return self.placement.plan()

    def launch_for(self, name: str, service: Service, environment: Mapping[str, str] = {}) -> Launch:
        def launch(deliver: Deliver) -> RayWorker:
            self._workers = [worker for worker in self._workers if worker.thread.is_alive()]
            self._workers.append(RayWorker(self, name, service, environment, deliver))
            return self._workers[-1]

        return launch

    def pack(self, task: Task) -> bytes:
        return sources.pack(task)

    def has_room(self, name: str) -> bool:
        """On a cluster that can grow, a worker waits for the autoscaler."""
        return self.placement.has_room(name) or self._may_grow

    def runtime_env(self, name: str) -> dict[str, Any]:
        """For a process of Ray's that hosts a worker of this pool. It must first call `sources.install`."""
        pool = self.pools[name]
        variables = _HOST_VARIABLES | self._runtime_env["env_vars"] | pool_variables(pool)
        if not pool.gpus:  # Ray would leave it all the node's GPUs, which others have reserved.
            variables["CUDA_VISIBLE_DEVICES"] = ""
        runtime_env = self._runtime_env | {"env_vars": variables}
        if pool.packages:
            runtime_env["pip"] = pool.packages
        return runtime_env

    def _watch_nodes(self) -> None:
        while not self._closing.wait(_REFRESH_SECONDS):
            with suppress(Exception):  # If the head is gone, the workers' own deadlines say so.
                self.placement.refresh()
        with suppress(Exception):
            self.placement.close()

    def _close(self) -> None:
        """Only threads call Ray here, since it waits for ever on a head that does not answer."""
        deadline = time.monotonic() + _CLOSE_SECONDS
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.thread.join(max(0, deadline - time.monotonic()))
        self._closing.set()
        self._watcher.join(max(_KILL_SECONDS, deadline - time.monotonic()))


class Host:
    """The actor that is one worker's parent on its node."""

    def __init__(self) -> None:
        self._driver: Future[Channel] = Future()
        self._process: WorkerProcess | None = None
        self._heard_at = time.monotonic()

    def start(
        self, service: Service, environment: dict[str, str], overrides: dict[str, str], memory_limit: int | None
    ) -> tuple[Address, str]:
        """Returns where the driver should connect, and the worker's GPUs."""
        sources.install()
        os.environ.update(node_variables() | overrides)
        self._process = WorkerProcess(
            service, self._to_driver, environment=environment, memory_limit=memory_limit, pickled=True
        )
        node = load_ray().get_runtime_context().get_node_id()
        threading.Thread(target=self._end_with_node, args=(node,), daemon=True).start()
        return rpc.listen(self._accept, keepalive=False), os.environ.get("CUDA_VISIBLE_DEVICES", "")

    def ping(self) -> None:
        self._heard_at = time.monotonic()

    def stop(self) -> None:
        if self._process:
            self._process.kill()

    def _accept(self, driver: Channel) -> None:
        self._driver.set_result(driver)
        driver.listen(self._to_worker, pickled=True)

    def _to_driver(self, message: object) -> None:
        self._driver.result().send_pickled(message if isinstance(message, bytes) else pickle.dumps(message))

    def _to_worker(self, message: object) -> None:
        if isinstance(message, bytes) and self._process:
            self._process.send_pickled(message)
        else:  # The driver has gone, or has given up on this node and runs a replacement elsewhere.
            self.stop()

    def _end_with_node(self, node: str) -> None:
        """A node that was frozen or cut off would keep its workers, while their replacements run elsewhere.

        A silent driver may only be busy or suspended, so the head decides.
        """
        while True:
            time.sleep(_PING_SECONDS)
            if time.monotonic() - self._heard_at > _SILENCE_SECONDS:
                cut_off = threading.Timer(_CUT_OFF_SECONDS, self._end)
                cut_off.start()
                if not _head_counts_alive(node):
                    self._end()
                cut_off.cancel()
                self._heard_at = time.monotonic()

    def _end(self) -> NoReturn:
        self.stop()
        os._exit(1)


def _head_counts_alive(node: str) -> bool:
    """Waits until the head answers."""
    while True:
        with suppress(Exception):
            return any(each["NodeID"] == node and each["Alive"] for each in load_ray().nodes())
        time.sleep(_PING_SECONDS)


class _Ended(Exception):
    """The worker was killed, has died, or has lost its connection."""


class _NotStarted(Exception):
    """Its text completes "The worker ..."."""


class RayWorker:
    """The driver's end of a worker. Every call to Ray is made on its own thread, so the driver never waits."""

    def __init__(
        self, launcher: RayLauncher, pool: str, service: Service, environment: Mapping[str, str], deliver: Deliver
    ) -> None:
        self._ray = load_ray()
        self._launcher, self._placement = launcher, launcher.placement
        self._pool, self._service, self._environment = pool, service, dict(environment)
        self._deliver = deliver
        self._claim = self._placement.claim_vacant(pool)
        self._host = ""
        """The address of its node."""
        self._actor: Any = None
        self._channel: Channel | None = None
        self._unsent: list[bytes] = []
        """What was sent before there was a channel."""
        self._sending = threading.Lock()
        self._death: Died | None = None
        self._killed = False
        self._ending = threading.Event()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def send(self, message: object) -> None:
        data = pickling.dumps(message)
        with self._sending:
            if self._channel:
                self._channel.send_pickled(data)
            else:
                self._unsent.append(data)

    def kill(self) -> None:
        """Waits a moment for the worker's end, but not for a node that does not answer."""
        self._killed = True
        self._ending.set()
        self.thread.join(_KILL_SECONDS)
        self._release()

    def _run(self) -> None:
        try:
            self._start()
            while not self._ending.wait(_PING_SECONDS):
                self._await(self._actor.ping.remote(), _ANSWER_SECONDS)
            raise _Ended
        except _NotStarted as error:
            death = Died(cause=str(error))
        except _Ended:
            death = self._death or self._loss("it could not be reached")
        except Exception as error:
            death = self._death or self._loss(_first_line(error))
        self._ending.set()
        self._end_actor()
        self._release()
        if not self._killed:
            self._deliver(death)

    def _start(self) -> None:
        while not self._channel:
            claim = self._claim = self._claim or self._wait_for_room()
            name = claim.bundle.pool
            pool = self._placement.pools[name]
            self._host = self._placement.hosts.get(claim.node, "")
            seconds = PLACE_SECONDS + (_INSTALL_SECONDS if pool.packages else 0)
            where = f"the pool {name!r} on the node {self._host}"
            try:
                self._connect(self._start_host(claim, pool, seconds))
            except TimeoutError:
                raise _NotStarted(f"could not be placed for {where} within {seconds:.0f} s") from None
            except (self._ray.exceptions.RayError, ConnectionError) as error:
                if self._node_lives():
                    if isinstance(error, self._ray.exceptions.RayActorError):
                        raise
                    raise _NotStarted(f"could not start for {where} ({str(error).strip()[-2000:]})") from None
                # Nothing has been sent, so another node will do as well.
                self._end_actor()
                self._release()
                self._claim = None

    def _wait_for_room(self) -> Claim:
        began = time.monotonic()

        def claimed() -> bool:
            self._claim = self._claim or self._placement.claim(self._pool)
            if not self._claim and self._ending.wait(_REFRESH_SECONDS):
                raise _Ended
            return bool(self._claim)

        if not claimed() and placement.may_autoscale():
            placement.wait_for_autoscaler([self._pool], claimed)
        deadline = time.monotonic() + PLACE_SECONDS
        while not claimed():
            if time.monotonic() > deadline:
                pool = self._placement.pools[self._pool]
                raise _NotStarted(
                    f"found no place within {time.monotonic() - began:.0f} s (the pool {self._pool!r} needs "
                    f"{placement.describe_needs(pool)}, and the cluster has {placement.describe_cluster(pool)})"
                )
        assert self._claim
        return self._claim

    def _start_host(self, claim: Claim, pool: Pool, seconds: float) -> Address:
        bundle = claim.bundle
        strategies = require("ray.util.scheduling_strategies", "ray")
        self._actor = self._launcher.host_class.options(
            num_cpus=0 if claim.guest else pool.cpus or 0,
            num_gpus=0 if claim.guest else pool.gpus,
            scheduling_strategy=strategies.PlacementGroupSchedulingStrategy(bundle.group, bundle.index),
            runtime_env=self._launcher.runtime_env(bundle.pool),
        ).remote()
        overrides = {}
        if claim.guest or not pool.gpus:  # Ray deals it no GPU.
            overrides["CUDA_VISIBLE_DEVICES"] = self._environment.get("CUDA_VISIBLE_DEVICES", bundle.devices or "")
        call = self._actor.start.remote(self._service, self._environment, overrides, memory_limit(pool))
        started: tuple[Address, str] = self._await(call, seconds)
        address, devices = started
        if pool.gpus and not claim.guest:
            bundle.devices = devices
        return address

    def _connect(self, address: Address) -> None:
        channel = rpc.connect(address, "its Ray actor", keepalive=False)
        channel.listen(self._receive)
        with self._sending:
            for data in self._unsent:
                channel.send_pickled(data)
            self._unsent.clear()
            self._channel = channel

    def _receive(self, message: object) -> None:
        if self._ending.is_set():
            return
        if isinstance(message, Died):
            self._death = message
        if isinstance(message, Died | Closed):
            self._ending.set()
        else:
            self._deliver(message)

    def _await(self, call: Any, seconds: float) -> Any:
        # It counts polls, so that a driver that was suspended does not give up on waking.
        for _ in range(max(1, round(seconds / _POLL_SECONDS))):
            if self._ending.is_set():
                raise _Ended
            if self._claim and self._claim.node not in self._placement.hosts:
                raise ConnectionError("Ray has declared the node dead")
            with suppress(self._ray.exceptions.GetTimeoutError):
                return self._ray.get(call, timeout=_POLL_SECONDS)
        raise TimeoutError(f"it did not answer for {seconds:.0f} s")

    def _node_lives(self) -> bool:
        with suppress(Exception):
            self._placement.refresh()
        return bool(self._claim and self._claim.node in self._placement.hosts)

    def _loss(self, reason: str) -> Died:
        node = f"node {self._host}" if self._host else "node"
        if not self._killed and self._node_lives():
            return Died(cause=f"was lost with its {node} or its Ray actor ({reason})", blameless=True)
        return Died(cause=f"was lost with its {node}", blameless=True)

    def _end_actor(self) -> None:
        if self._channel:
            self._channel.close()
            with suppress(Exception):  # The replacement must not find the GPU's memory still in use.
                self._ray.get(self._actor.stop.remote(), timeout=_KILL_SECONDS)
        if self._actor:
            with suppress(Exception):
                self._ray.kill(self._actor)

    def _release(self) -> None:
        if claim := self._claim:
            self._placement.release(claim)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
