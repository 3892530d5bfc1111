"""The `Launcher` protocol, by which the driver starts each pool's workers, and the launcher for this machine."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from itertools import cycle, takewhile
from typing import Any, Protocol

from rollwright.config.pools import Pool, learner_pools, with_fallbacks, with_gpus
from rollwright.config.task import Task
from rollwright.types.errors import RunError, SettingsError
from rollwright.utils.machine import usable_cpus
from rollwright.workers.pickling import pack_task
from rollwright.workers.process import WorkerProcess
from rollwright.workers.worker import Deliver, Launch, Service, Worker

# CUDA ignores this entry of CUDA_VISIBLE_DEVICES and all after it. Slurm sets "NoDevFiles" for a job without GPUs.
_NO_DEVICE = ("", "-1", "none", "nodevfiles")
_QUERY_SECONDS = 60.0


class Launcher(Protocol):
    pools: Mapping[str, Pool]

    def plan(self) -> tuple[dict[str, int], list[str]]:
        """How many replicas of each pool can be placed together, and notes. Raises if a pool cannot run at all."""

    def launch_for(self, name: str, service: Service, environment: Mapping[str, str] = {}) -> Launch:
        """Starts workers that run `service` for the pool `name`."""

    def pack(self, task: Task) -> bytes:
        """The task's code, as a worker there can load it."""

    def has_room(self, name: str) -> bool:
        """Whether one more replica could be placed now."""

    def runtime_env(self, name: str) -> dict[str, Any]:
        """On Ray, what a process that hosts a worker of this pool needs."""


class LocalLauncher:
    """It ignores `labels`, so that a cluster's settings also run here. The model's pools are dealt GPUs first."""

    def __init__(self, pools: Mapping[str, Pool]) -> None:
        self._gpus = _visible_gpus()
        self.pools: Mapping[str, Pool] = with_gpus(pools, any_gpus=bool(self._gpus))
        self._free: dict[str, list[list[str]]] = {}
        """For each pool that fits, the GPUs of each replica that is not running."""
        self._threads = 1

    def pack(self, task: Task) -> bytes:
        return pack_task(task)

    def plan(self) -> tuple[dict[str, int], list[str]]:
        learners = learner_pools(self.pools)
        for name in learners:
            if self._deal(name, 0):
                break
        notes = self._deal_to_other_pools()
        for name in [name for name in self.pools if name not in self._free and name not in learners[1:]]:
            lack = f"The pool {name!r} needs {self._size(name)} GPUs, but too few of {len(self._gpus)} are left."
            stand_in = next((each for each in with_fallbacks(name, self.pools) if each in self._free), None)
            if not stand_in:
                if name.startswith("("):  # A default pool, which the user cannot edit.
                    raise SettingsError(
                        f"The pools leave no GPU for the {self.pools[name].kind}. Leave one of the {len(self._gpus)} "
                        "free, or add a vLLM or SGLang pool with `takes_turns`."
                    )
                raise SettingsError(f"{lack} Lower `replicas` or `gpus`, give it a `fallback`, or set `takes_turns`.")
            notes.append(f"{lack} The pool {stand_in!r} stands in.")
        counts = {name: len(self._free.get(name, ())) for name in self.pools}
        computing = sum(counts[name] for name, pool in self.pools.items() if pool.computes)
        self._threads = max(1, usable_cpus() // max(computing, 1))
        return counts, notes

    def launch_for(self, name: str, service: Service, environment: Mapping[str, str] = {}) -> Launch:
        pool = self.pools[name]
        free = self._free.get(name, [])
        dealt = cycle(list(free))

        def launch(deliver: Deliver) -> Worker:
            gpus = free.pop(0) if free else None
            defaults = dict(environment)
            overrides = pool_variables(pool)
            # More busy threads than cores makes all several times slower.
            if pool.computes and not service.all_cores and not pool.cpus:
                defaults["OMP_NUM_THREADS"] = str(self._threads)
            if pool.gpus:  # A pool's extra workers share its replicas' GPUs.
                overrides["CUDA_VISIBLE_DEVICES"] = ",".join(next(dealt) if gpus is None else gpus)
            elif self._gpus:
                overrides["CUDA_VISIBLE_DEVICES"] = ""
            limit = memory_limit(pool)
            process = WorkerProcess(service, deliver, environment=defaults, memory_limit=limit, overrides=overrides)
            return _Lease(process, free, gpus)

        return launch

    def has_room(self, name: str) -> bool:
        return bool(self._free.get(name))

    def runtime_env(self, name: str) -> dict[str, Any]:
        return {}

    def _deal_to_other_pools(self) -> list[str]:
        """Those that take turns start at the first GPU, as the learner does. The rest follow. Gives notes."""
        notes = []
        next_shared = 0
        next_free = sum(self._size(name) for name in self._free)
        in_order = sorted(self.pools.items(), key=lambda item: (not item[1].takes_turns, not item[1].computes))
        for name, pool in in_order:
            if pool.takes_turns and self._deal(name, next_shared):
                next_shared += self._size(name)
                next_free = max(next_free, next_shared)
            elif pool.kind != "learner" and not pool.takes_turns and self._deal(name, next_free):
                next_free += self._size(name)
            elif self._may_share(name, next_free) and self._deal(name, next_free - self._size(name)):
                notes.append(f"No GPU is left for the pool {name!r}, so it shares with the pools before it.")
        return notes

    def _size(self, name: str) -> int:
        return self.pools[name].gpus * self.pools[name].replicas

    def _may_share(self, name: str, taken: int) -> bool:
        """Whether the pool may use GPUs that others have, as a reward model must on a machine with one GPU."""
        pool = self.pools[name]
        return pool.kind in ("agent", "reward") and not pool.fallback and self._size(name) <= taken == len(self._gpus)

    def _deal(self, name: str, first: int) -> bool:
        """Gives the pool the GPUs from index `first` on, if there are enough."""
        pool = self.pools[name]
        if first + self._size(name) > len(self._gpus):
            return False
        self._free[name] = [self._gpus[first + index * pool.gpus :][: pool.gpus] for index in range(pool.replicas)]
        return True


def memory_limit(pool: Pool) -> int | None:
    return int(pool.memory_gb * 1e9) if pool.memory_gb else None


def pool_variables(pool: Pool) -> dict[str, str]:
    """Tell a worker what it was dealt. A model's worker stops if torch cannot use `ROLLWRIGHT_GPUS` devices."""
    variables = {"OMP_NUM_THREADS": str(max(1, int(pool.cpus)))} if pool.cpus else {}
    if pool.kind in ("sampler", "learner"):
        variables["ROLLWRIGHT_GPUS"] = str(pool.gpus)
    return variables


class _Lease:
    """A worker that gives its GPUs back when it is killed."""

    def __init__(self, process: WorkerProcess, free: list[list[str]], gpus: list[str] | None) -> None:
        self._process, self._free, self._gpus = process, free, gpus

    def send(self, message: object) -> None:
        self._process.send(message)

    def kill(self) -> None:
        self._process.kill()
        if self._gpus is not None:
            self._free.append(self._gpus)


def _visible_gpus() -> list[str]:
    """Without torch, which the driver does not import."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return list(takewhile(lambda device: device.lower() not in _NO_DEVICE, visible.replace(" ", "").split(",")))
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=_QUERY_SECONDS, check=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):  # Machines without GPUs often have the program, but no driver.
        return []
    except subprocess.TimeoutExpired:
        raise RunError(
            f"nvidia-smi did not list this machine's GPUs within {_QUERY_SECONDS:.0f} s. Name them in "
            'CUDA_VISIBLE_DEVICES, or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        ) from None
