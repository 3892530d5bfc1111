"""The driver's side of the samplers: keeps them running and on the newest weights, and routes groups to them.

Invariant: a replica is given requests only if its weights are no older than the version announced as `Serving`.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path

from rollwright.config.pools import Pool, pinned
from rollwright.config.settings import Settings
from rollwright.config.task import Task
from rollwright.orchestrator.ports import Restarted, Serving
from rollwright.sampler.balancing import group_work
from rollwright.sampler.messages import (
    MODEL_WORKER,
    SAMPLER_WORKER,
    Asleep,
    LoadSampler,
    PullFailed,
    Report,
    SamplerLoaded,
    Sleep,
    Update,
    Updated,
    Wake,
)
from rollwright.sampler.protocol import Routes, route_to
from rollwright.sampler.router import Router
from rollwright.types.episode import Episode, Metrics
from rollwright.types.errors import RunError
from rollwright.types.request import ChatSpec
from rollwright.types.turn import Turn
from rollwright.utils.files import remove
from rollwright.weights.store import WeightStoreSpec
from rollwright.workers.context import RuntimeContext
from rollwright.workers.process import MODEL_ENVIRONMENT
from rollwright.workers.replica_set import Replica, ReplicaSet, RestartPolicy
from rollwright.workers.rpc import Address
from rollwright.workers.worker import Died, Worker

_TICK_SECONDS = 1.0
_GATHER_SECONDS = 30.0
_STRANDED_SECONDS = 600.0
_MAX_LOSSES_IN_A_STEP = 5
_MAX_FAILED_PULLS = 3
_TRANSFER_METRICS = ("weight_bytes", "weight_transfer_seconds", "weight_pause_seconds")
_MEMORY_ADVICE = " Lower `cache_tokens` or a task's `max_context`, add ranks, or in a new run set `lora`."


def lost_too_often(last_loss: str, losses: int, *, out_of_memory: bool) -> RunError:
    """For the model worker or the learner."""
    advice = _MEMORY_ADVICE if out_of_memory else ""
    return RunError(f"{last_loss}\nIt was lost {losses} times with no step between, so the run stops.{advice}")


class RouteTable:
    """Tells agent workers which sampler serves each group, and keeps count of who sampled what."""

    def __init__(self, pools: Mapping[str, Pool], tasks: Sequence[Task], route: Callable[[Routes], None]) -> None:
        pins = {task.name: name for task in tasks if (name := pinned(task, pools, "sampler"))}
        self._router = Router(pins, {name: pool.fallback for name, pool in pools.items() if pool.fallback})
        self._measures = len(pins) < len(tasks) and sum(pool.kind == "sampler" for pool in pools.values()) > 1
        self._route = route
        self._addresses: dict[str, Address] = {}
        self._groups: dict[str, tuple[str, int, str]] = {}
        """The task, the number of episodes and the first sampler of each."""
        self._stranded: dict[str, float] = {}
        """Since when each group that has no sampler has had none."""
        self._tokens: Counter[str] = Counter()

    def join(self, samplers: Sequence[tuple[str, str, Address]]) -> None:
        """The name, the pool and the address of each. Groups that have no sampler are spread over them all."""
        for sampler, pool, address in samplers:
            self._router.join(sampler, pool)
            self._addresses[sampler] = address
        self._announce()

    def leave(self, sampler: str) -> None:
        if self._addresses.pop(sampler, None):
            self._router.leave(sampler)
            self._announce()

    def assign(self, group: str, task: str, episodes: int) -> str:
        if group not in self._groups:
            self._groups[group] = task, episodes, self._sampler_of(group, task, episodes) or ""
        return route_to(self._groups[group][2], group)

    def release(self, group: str, episodes: Sequence[Episode]) -> None:
        self._groups.pop(group, None)
        self._stranded.pop(group, None)
        self._router.release(group)
        if episodes and self._measures:
            self._router.observe_task(episodes[0].task, *group_work(episodes), len(episodes))

    def observe(self, sampler: str, pool: str, report: Report) -> None:
        self._router.observe_sampler(sampler, report.busy_seconds, report.prefill_tokens, report.decoded_tokens)
        self._tokens.update({f"tokens_sampled/{task}/{pool}": count for task, count in report.tokens_by_task.items()})

    def stranded_task(self, seconds: float) -> str | None:
        """A task that has had no sampler for so long."""
        group, since = next(iter(self._stranded.items()), ("", 0.0))
        return self._groups[group][0] if group and time.monotonic() - since > seconds else None

    def metrics(self) -> Metrics:
        tokens, self._tokens = self._tokens, Counter()
        return dict(sorted(tokens.items())) | {"samplers": len(self._addresses)}

    def _sampler_of(self, group: str, task: str, episodes: int) -> str | None:
        if sampler := self._router.assign(group, task, episodes):
            self._stranded.pop(group, None)
        else:
            self._stranded.setdefault(group, time.monotonic())
        return sampler

    def _announce(self) -> None:
        routes = dict(self._addresses)
        for group, (task, episodes, first) in self._groups.items():
            if (sampler := self._sampler_of(group, task, episodes)) and sampler != first:
                routes[route_to(first, group)] = self._addresses[sampler]
        self._route(Routes(routes))


@dataclass(eq=False, kw_only=True)
class _SamplerReplica(Replica):
    """It is ready, and so is given requests, once it has loaded and has caught up with the served version."""

    name: str
    pool: str
    late: bool = False
    """It was started after the run had begun, so the user is told when it joins."""
    address: Address | None = None
    folder: Path | None = None
    version: int = 0
    asleep: bool = False
    failed_pulls: int = 0


class SamplerPool:
    republish: Callable[[], None]
    """Asks the learner for a full copy."""

    def __init__(
        self, run_context: RuntimeContext, counts: Mapping[str, int], weight_store: WeightStoreSpec | None
    ) -> None:
        """`counts` has the pools whose workers this starts, and how many replicas each begins with.

        Without sampler pools, the one sampler is the model worker, which runs in the learner's pool. For an evaluation
        `counts` names that pool. In training it is empty: the learner's client starts the worker, and calls `adopt`.
        """
        self.weight_store = weight_store
        self._run_context = run_context
        self._first = counts
        self._pools = {name: run_context.launcher.pools[name] for name in counts}
        self._sets = {name: self._replica_set(name, pool) for name, pool in self._pools.items()}
        self._adopted: list[_SamplerReplica] = []
        self._routes = RouteTable(run_context.launcher.pools, run_context.tasks, run_context.route)
        self._numbers = count()
        self._published = 0
        self._served = run_context.storage.resumes_at if run_context.storage else 0
        self._last_loss = ""
        self._context = 0
        self._gather_until = 0.0
        self._cache_tokens: dict[str, int] = {}
        """For the pools whose next replica must not size its cache by the memory that happens to be free."""
        self._lent = False
        """Whether the learner has the GPUs of the pools that take turns."""
        self._when_asleep: Callable[[], None] | None = None
        self._probe: tuple[int, list[Turn]] = -1, []
        self._transfers = dict.fromkeys(_TRANSFER_METRICS, 0.0)
        run_context.workers.call_soon(self._tick)

    @property
    def context(self) -> int | None:
        """Known once the first replicas have all loaded."""
        loaded = sum(replica.address is not None for replica in self._replicas())
        return self._context if self._run_context.running or loaded >= sum(self._first.values()) else None

    def assign(self, group: str, task: str, episodes: int) -> str:
        return self._routes.assign(group, task, episodes)

    def release(self, group: str, episodes: Sequence[Episode] = ()) -> None:
        self._routes.release(group, episodes)

    def probe(self, version: int) -> list[Turn]:
        return self._probe[1] if self._probe[0] == version else []

    def metrics(self) -> Metrics:
        if not self.weight_store:  # The model worker's own metrics come with the step's result.
            return {}
        transfers, self._transfers = self._transfers, dict.fromkeys(_TRANSFER_METRICS, 0.0)
        return self._routes.metrics() | transfers

    def settings_for(self, pool: str, settings: Settings) -> Settings:
        """The settings for a new sampler in that pool. Agents rely on the context that the first one allowed."""
        if pool not in self._cache_tokens:
            return settings
        return settings.model_copy(update={"cache_tokens": self._cache_tokens[pool]})

    def adopt(self, worker: Worker, pool: str) -> None:
        """Routes to a worker that the caller supervises. The caller reports when it has loaded, and when it is gone."""
        self._adopted.append(_SamplerReplica(worker, name=str(next(self._numbers)), pool=pool))

    def adopted_loaded(self, message: SamplerLoaded) -> None:
        self._receive(self._adopted[0], message)

    def drop_adopted(self) -> None:
        self._drop(self._adopted.pop())

    def update(self, version: int, size: int) -> None:
        """The version is in the weight store or, if there is none, in the model worker's sampler already."""
        self._published = version
        self._transfers["weight_bytes"] += size
        for replica in self._replicas():
            if self.weight_store:
                replica.worker.send(Update(version))
            else:
                replica.version = version
        self._advance()

    def sleep(self, then: Callable[[], None]) -> None:
        """Calls `then` once the replicas that take turns have left their GPUs. A later call replaces it."""
        if not self._lent:
            self._lent = True
            for replica in self._turn_takers():
                replica.worker.send(Sleep())
        self._when_asleep = then
        self._check_asleep()

    def wake(self) -> None:
        self._lent = False
        for replica in self._turn_takers():
            replica.asleep = False
            replica.worker.send(Wake())
        self._fill()

    def _replica_set(self, name: str, pool: Pool) -> ReplicaSet[_SamplerReplica]:
        in_pool = pool.kind == "sampler"
        service = SAMPLER_WORKER if in_pool else MODEL_WORKER
        launch = self._run_context.launcher.launch_for(name, service, MODEL_ENVIRONMENT)
        # Other samplers may carry the run while a pool cannot start. Nothing stands in for the model worker.
        policy = RestartPolicy(max_losses=_MAX_LOSSES_IN_A_STEP * pool.replicas, back_off=in_pool)
        return ReplicaSet(self._run_context.workers, launch, policy, partial(self._set_up, name), self._receive)

    def _replicas(self) -> list[_SamplerReplica]:
        return list(chain(self._adopted, *self._sets.values()))

    def _tick(self) -> None:
        self._advance()
        self._fill()
        starting = any(not replica.ready for replica in self._replicas())
        if (task := self._routes.stranded_task(_STRANDED_SECONDS)) and not starting and not self._lent:
            raise RunError(
                f"Task {task!r} has had no sampler for {_STRANDED_SECONDS:.0f} s. Bring a node for its pool back, or "
                f"give the pool a `fallback`, and the same command resumes the run. {self._last_loss}"
            )
        self._run_context.workers.call_later(_TICK_SECONDS, self._tick)

    def _fill(self) -> None:
        """Replicas that were lost, or that had no room, start when there is some."""
        for name, replicas in self._sets.items():
            pool = self._pools[name]
            if pool.takes_turns and self._lent:
                continue
            if not self._run_context.running:
                replicas.fill(self._first[name])
            elif replicas.missing(pool.replicas) and self._run_context.launcher.has_room(name):
                replicas.start()

    def _set_up(self, name: str, worker: Worker) -> _SamplerReplica:
        run_context, pool, number = self._run_context, self._pools[name], next(self._numbers)
        shares_files = pool.url or (self.weight_store and self.weight_store.kind == "folder")
        shared = run_context.scratch if shares_files else None
        folder = shared / f"sampler-{number}" if shared and pool.url else None
        late = run_context.running and pool.kind == "sampler"
        settings = self.settings_for(name, run_context.settings)
        worker.send(
            LoadSampler(settings, pool, self.weight_store, folder, shared, run_context.scratch, run_context.templates)
        )
        if self._published:
            worker.send(Update(self._published))
        return _SamplerReplica(worker, name=str(number), pool=name, late=late, folder=folder)

    def _receive(self, replica: _SamplerReplica, message: object) -> None:
        match message:
            case ChatSpec():
                self._run_context.chat = message
            case SamplerLoaded(_, context) if self._run_context.running and context < self._context:
                self._cache_tokens[replica.pool] = self._context
                self._lose(replica, f"holds only {context} tokens, where the run's context is {self._context}")
            case SamplerLoaded(address, context, cache_tokens, notes):
                replica.address = address
                if cache_tokens:
                    self._cache_tokens[replica.pool] = cache_tokens
                if not self._run_context.running:
                    self._context = min(context, self._context or context)
                    self._run_context.notes += notes
                self._advance()
            case Updated():
                replica.version, replica.failed_pulls = message.version, 0
                self._probe = message.version, message.probe
                if replica.ready:
                    self._transfers["weight_transfer_seconds"] += message.transfer_seconds
                    self._transfers["weight_pause_seconds"] += message.pause_seconds
                self._advance()
            case PullFailed(cause):
                replica.failed_pulls += 1
                if replica.failed_pulls == _MAX_FAILED_PULLS:
                    raise RunError(f"A sampler of the pool {replica.pool!r} cannot get the weights. {cause}")
                self._run_context.emit(Restarted(f"{cause} The learner publishes a full copy."))
                self.republish()
            case Report():
                self._routes.observe(replica.name, replica.pool, message)
            case Asleep():
                replica.asleep = True
                self._check_asleep()
            case Died(cause=cause):
                self._lose(replica, cause, out_of_memory=message.out_of_memory)
            case Exception() if self._pools[replica.pool].kind != "sampler":
                raise message
            case Exception() if self._run_context.running and not replica.address:
                self._lose(replica, f"could not start: {message}")
            case Exception():
                raise type(message)(f"The pool {replica.pool!r}: {message}")

    def _advance(self) -> None:
        """Announces the version that all serving replicas have, and lets those that have caught up serve."""
        serving = [replica.version for replica in self._replicas() if replica.ready]
        if (oldest := min(serving, default=self._published)) > self._served:
            self._served = oldest
            for replicas in self._sets.values():
                replicas.mark_progress()
            self._run_context.emit(Serving(oldest))
        outside = [each for each in self._replicas() if each.address and not each.ready]
        if not (ready := [each for each in outside if each.version >= self._served]):
            return
        # After a resume, the first to be ready would get every waiting group, and keep it.
        self._gather_until = self._gather_until or time.monotonic() + _GATHER_SECONDS
        if not serving and len(ready) < len(outside) and time.monotonic() < self._gather_until:
            return
        self._gather_until = 0.0
        for replica in ready:
            if replica in self._adopted:
                replica.ready = True
            else:
                self._sets[replica.pool].mark_ready(replica)
            if replica.late:
                self._run_context.emit(Restarted(f"A sampler has joined the pool {replica.pool!r}."))
        self._routes.join([(each.name, each.pool, each.address) for each in ready if each.address])

    def _lose(self, replica: _SamplerReplica, cause: str, *, out_of_memory: bool = False) -> None:
        replicas = self._sets[replica.pool]
        replicas.lose(replica)
        if replica.folder:
            remove(replica.folder)
        in_pool = self._pools[replica.pool].kind == "sampler"
        who = f"A sampler of the pool {replica.pool!r}" if in_pool else "The model worker"
        self._last_loss = f"{who} {cause.rstrip('.')}."
        if not self._run_context.running:
            raise RunError(self._last_loss)
        if replicas.gave_up:
            losses = replicas.losses
            if not in_pool:
                raise lost_too_often(self._last_loss, losses, out_of_memory=out_of_memory)
            raise RunError(f"{self._last_loss}\nThe pool lost {losses} with no step in between, so the run stops.")
        remedy = "Its replies go on elsewhere, or when it is back." if in_pool else "It starts again."
        self._run_context.emit(Restarted(f"{self._last_loss} {remedy}"))
        self._drop(replica)
        self._check_asleep()

    def _drop(self, replica: _SamplerReplica) -> None:
        self._routes.leave(replica.name)
        self._advance()

    def _turn_takers(self) -> list[_SamplerReplica]:
        return [replica for replica in self._replicas() if self._pools[replica.pool].takes_turns]

    def _check_asleep(self) -> None:
        if self._when_asleep and all(replica.asleep for replica in self._turn_takers()):
            then, self._when_asleep = self._when_asleep, None
            then()
