"""The driver's end of a worker on Ray. Every call to Ray is made on its own threads, so the driver never waits."""

import queue
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rollwright.config.pools import Pool
from rollwright.workers import pickling
from rollwright.workers.local import memory_limit, pool_variables
from rollwright.workers.ray import autoscaler
from rollwright.workers.ray.bundles import Bundle, Bundles
from rollwright.workers.ray.connection import load_ray
from rollwright.workers.ray.host import POLL_SECONDS, take_all
from rollwright.workers.ray.nodes import needs
from rollwright.workers.ray.planning import describe
from rollwright.workers.rpc import unpickle
from rollwright.workers.worker import Deliver, Died

PLACE_SECONDS = 120.0
_INSTALL_SECONDS = 600.0
_ANSWER_SECONDS = 120.0
_KILL_SECONDS = 2.0
HOST_VARIABLES = {
    # Ray would kill the keeper before that has ended the worker's descendants.
    "RAY_kill_child_processes_on_worker_exit": "0",
    # Ray would set OMP_NUM_THREADS to 1.
    "RAY_NUM_THREADS_ENV_VARS": "",
}


class _Killed(Exception):
    pass


class _Unplaced(Exception):
    """Its text completes "The worker ..."."""


class RayWorker:
    def __init__(
        self, seats: Bundles, host: Any, shipment: Any, name: str, kind: Any, env: Mapping[str, str], deliver: Deliver
    ) -> None:
        """`host` is the actor's class, and `shipment` a reference to the source code."""
        self._seats, self._host, self._shipment = seats, host, shipment
        self._name, self._kind, self._environment, self._deliver = name, kind, dict(env), deliver
        self._ray = load_ray()
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._actor: Any = None
        self._stopped: Any = None
        self._started = self._killed = False
        self._ending = threading.Event()
        self._gone = threading.Event()
        self.seat: Bundle | None = seats.take(name)
        self._holds_seat = self.seat is not None
        self.thread = threading.Thread(target=self._live, daemon=True)
        self.thread.start()

    def send(self, message: object) -> None:
        self._outbox.put(pickling.dumps(message))

    def kill(self) -> None:
        """Waits a moment for the worker's end, but not for a node that does not answer."""
        self._killed = True
        self._stop()
        self._gone.wait(_KILL_SECONDS)
        self._leave_seat(keep=True)

    def _stop(self) -> None:
        with self._lock, suppress(Exception):
            self._ending.set()
            if self._started and self._stopped is None:
                self._stopped = self._actor.stop.remote()
                self._stopped.future().add_done_callback(lambda _: self._gone.set())
            elif not self._started:
                self._gone.set()

    def _live(self) -> None:
        sender = threading.Thread(target=self._send_all, daemon=True)
        death: Died | None = None
        try:
            self._start()
            sender.start()
            while not death:
                for message in map(unpickle, self._await(self._actor.receive.remote(), _ANSWER_SECONDS)):
                    if isinstance(message, Died):
                        death = message
                    else:
                        self._deliver(message)
        except _Killed:
            death = self._loss("it could not be reached")
        except _Unplaced as error:
            death = Died(cause=str(error))
        except Exception as error:
            death = self._loss(_first_line(error))
        self._stop()
        self._gone.wait(_KILL_SECONDS)
        self._end_actor()
        self._gone.set()
        self._leave_seat(keep=self._started or self._killed)
        if not self._killed:
            self._deliver(death)
        if sender.ident:
            sender.join()

    def _send_all(self) -> None:
        with suppress(Exception):
            while not self._ending.is_set():
                if messages := take_all(self._outbox):
                    self._await(self._actor.send.remote(messages), _ANSWER_SECONDS)
        self._ending.set()

    def _start(self) -> None:
        while not self._started:
            seat = self.seat if self._holds_seat and self.seat else self._wait_for_seat()
            pool = self._seats.pools[seat.pool]
            self._actor = self._host.options(**_options(pool, seat)).remote()
            fixed = _variables(pool, seat, self._environment)
            seconds = PLACE_SECONDS + _INSTALL_SECONDS * bool(pool.packages)
            where = f"the pool {seat.pool!r} on the node {seat.node.host}"
            try:
                call = self._actor.start.remote(
                    self._shipment, pickling.dumps(self._kind), self._environment, fixed, memory_limit(pool)
                )
                seat.devices = self._await(call, seconds)
                self._started = True
            except TimeoutError:
                raise _Unplaced(
                    f"could not be placed for {where} within {seconds:.0f} s (another job may have taken {needs(pool)})"
                ) from None
            except (self._ray.exceptions.RayError, ConnectionError) as error:
                self._end_actor()
                if self._node_lives():
                    if isinstance(error, self._ray.exceptions.RayActorError):
                        raise
                    raise _Unplaced(f"could not start for {where} ({str(error).strip()[-2000:]})") from None
                self._leave_seat(keep=False)  # Nothing has been sent, so another node will do as well.

    def _wait_for_seat(self) -> Bundle:
        pool, began = self._seats.pools[self._name], time.monotonic()
        if not self._seats.has_room(self._name) and autoscaler.may_exist():
            autoscaler.ask([pool], [self._name], self._ending.wait)
        deadline = time.monotonic() + PLACE_SECONDS
        while not (seat := self._seats.take(self._name)):
            if self._ending.wait(0.2):
                raise _Killed
            if time.monotonic() > deadline:
                nodes = describe(list(self._seats.nodes.values()), pool)
                raise _Unplaced(
                    f"found no place within {time.monotonic() - began:.0f} s "
                    f"(the pool {self._name!r} needs {needs(pool)}, and the cluster has {nodes})"
                )
        self.seat, self._holds_seat = seat, True
        return seat

    def _await(self, call: Any, seconds: float) -> Any:
        # It counts polls, so that a driver that was suspended does not give up on waking.
        for _ in range(max(1, round(seconds / POLL_SECONDS))):
            if self._ending.is_set():
                raise _Killed
            with suppress(self._ray.exceptions.GetTimeoutError):
                return self._ray.get(call, timeout=POLL_SECONDS)
            if self.seat and self.seat.node.id not in self._seats.nodes:
                raise ConnectionError("Ray has declared the node dead")
        raise TimeoutError(f"it did not answer for {seconds:.0f} s")

    def _node_lives(self) -> bool:
        with suppress(Exception):
            self._seats.refresh()
        return bool(self.seat and self.seat.node.id in self._seats.nodes)

    def _loss(self, reason: str) -> Died:
        node = f"node {self.seat.node.host}" if self.seat else "node"
        if not self._killed and self._node_lives():
            return Died(cause=f"was lost with its {node} or its Ray actor ({reason})", blameless=True)
        return Died(cause=f"was lost with its {node}", blameless=True)

    def _end_actor(self) -> None:
        with suppress(Exception):
            self._ray.kill(self._actor)

    def _leave_seat(self, *, keep: bool) -> None:
        with self._lock:
            if self.seat and self._holds_seat:
                self._holds_seat = False
                self._seats.release(self.seat, keep=keep)


def _options(pool: Pool, seat: Bundle) -> dict[str, Any]:
    return {
        "num_cpus": (pool.cpus or 0) * seat.reserves,
        "num_gpus": pool.gpus * seat.reserves,
        "label_selector": {"ray.io/node-id": seat.node.id},
        "runtime_env": {"env_vars": HOST_VARIABLES, **({"pip": pool.packages} if pool.packages else {})},
    }


def _variables(pool: Pool, seat: Bundle, asked: Mapping[str, str]) -> dict[str, str]:
    """Those that override the node's own."""
    variables = pool_variables(pool)
    if not (pool.gpus and seat.reserves):  # Ray would leave it all the node's GPUs, which others have reserved.
        variables["CUDA_VISIBLE_DEVICES"] = asked.get("CUDA_VISIBLE_DEVICES", seat.devices or "")
    return variables


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
