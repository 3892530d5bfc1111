"""Pools of workers: their settings, and which tasks are pinned to them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field

from rollwright.config.task import Task
from rollwright.config.validation import Table
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import suggest
from rollwright.utils.machine import usable_cpus

Kind = Literal["sampler", "learner", "agent", "reward"]

_ENGINES = ("vllm", "sglang")
_BACKENDS = {"sampler": _ENGINES, "reward": ("serve",)}
ONLY_FOR = {
    "backend": tuple(_BACKENDS),
    "url": ("sampler", "reward"),
    "engine_args": ("sampler",),
    "python": ("sampler",),
    "takes_turns": ("sampler",),
    "offload": ("learner",),
    "packages": ("agent", "reward"),
    "memory_gb": ("agent", "reward"),
}
"""The kinds of pool that may have each of these settings."""


class Pool(Table):
    kind: Kind = Field(description="What the pool's workers run.")
    backend: Literal["vllm", "sglang", "serve"] | None = Field(
        default=None, description="What samples or, with `serve`, scores on Ray Serve. Unset: our own workers."
    )
    replicas: int = Field(default=1, ge=1, description="The number of worker processes, or of a learner's ranks.")
    gpus: int = Field(
        default=0, ge=0, description="For each replica. Unset: 1 for a sampler or learner where there are GPUs, else 0."
    )
    cpus: float | None = Field(default=None, ge=0, description="Threads for each replica, and on Ray a reservation.")
    labels: dict[str, str] = Field(default_factory=dict, description="What a Ray node must have to host a replica.")
    fallback: str | None = Field(default=None, description="The pool that stands in while no node can host this one.")
    url: str | None = Field(default=None, description="A sampler or a reward handler that is already running.")
    engine_args: dict[str, Any] = Field(default_factory=dict, description="Options for vLLM's or SGLang's command.")
    python: str | None = Field(
        default=None, description="The interpreter that has vLLM or SGLang. Unset: the run's own."
    )
    takes_turns: bool = Field(default=False, description="Shares the learner's GPUs, and sleeps while it learns.")
    offload: bool = Field(default=False, description="Keeps the optimizer in the host's memory.")
    packages: list[str] = Field(
        default_factory=list, description="Python packages that Ray installs for this pool alone."
    )
    memory_gb: float | None = Field(
        default=None,
        gt=0,
        description="The memory at which a worker is killed. Unset: half of the machine's or container's.",
    )

    @property
    def computes(self) -> bool:
        """Whether we start the model in its workers."""
        return self.kind in ("sampler", "learner") and not self.url


def with_defaults(
    pools: Mapping[str, Pool], tasks: Sequence[Task], *, sampling: bool, learning: bool
) -> dict[str, Pool]:
    """The pools that a run starts. With no sampler among them, the learner's one process also samples."""
    given = {pool.kind for pool in pools.values()}
    split = "sampler" in given or (learning and "learner" in given)
    wanted = {"agent", "reward"}
    if sampling and (learning or not split):
        wanted.add("learner")
    if sampling and split:
        wanted.add("sampler")
    pools = {name: pool for name, pool in pools.items() if pool.kind in wanted}
    if not learning:  # The learner's pool only samples, which one process does.
        pools |= {name: pools[name].model_copy(update={"replicas": 1}) for name in learner_pools(pools)}
    size = max(1, min(8, usable_cpus() // 2))
    for kind, replicas in (("sampler", 1), ("learner", 1), ("agent", size), ("reward", max(2, size))):
        open_to_all = _unpinned(pools, tasks, kind) if kind in ("agent", "reward") else kind in given
        if kind in wanted and not open_to_all:
            pools[f"({kind})"] = Pool(kind=kind, replicas=replicas)  # type: ignore[arg-type]
    return pools


def with_gpus(pools: Mapping[str, Pool], *, any_gpus: bool) -> dict[str, Pool]:
    """Where there are GPUs, a sampler or a learner that does not say otherwise takes one."""
    result = dict(pools)
    for name, pool in pools.items():
        if any_gpus and pool.computes and "gpus" not in pool.model_fields_set:
            result[name] = pool.model_copy(update={"gpus": 1})
    return result


def learner_pools(pools: Mapping[str, Pool]) -> list[str]:
    """The learner's pool, and then its fallbacks."""
    chains = (with_fallbacks(name, pools) for name, pool in pools.items() if pool.kind == "learner")
    return max(chains, key=len, default=[])


def carry_images(pools: Mapping[str, Pool]) -> bool:
    """Images reach neither vLLM, SGLang nor a learner of several ranks."""
    served = any(pool.kind == "sampler" and pool.backend for pool in pools.values())
    sharded = any(pool.kind == "learner" and pool.replicas > 1 for pool in pools.values())
    return not served and not sharded


def pools_of(tasks: Sequence[Task], pools: Mapping[str, Pool], kind: Kind) -> dict[str, list[str]]:
    """The pools of this kind that each task may use. One that is not pinned uses those that no task is pinned to."""
    shared = _unpinned(pools, tasks, kind)
    return {task.name: [name] if (name := pinned(task, pools, kind)) else shared for task in tasks}


def pinned(task: Task, pools: Mapping[str, Pool], kind: Kind) -> str | None:
    """The pool of this kind that the task names, if any."""
    return next((name for name in _names(task) if name in pools and pools[name].kind == kind), None)


def with_fallbacks(name: str, pools: Mapping[str, Pool]) -> list[str]:
    """The pool, its fallback, that one's fallback, and so on."""
    chain = [name]
    while (fallback := pools[chain[-1]].fallback) and fallback not in chain:
        chain.append(fallback)
    return chain


def check_pools(pools: Mapping[str, Pool], tasks: Sequence[Task], runtime: str) -> None:
    for name, pool in pools.items():
        if fault := _fault(pool, runtime) or _fallback_fault(name, pools):
            raise SettingsError(f"The pool {name!r}: {fault}")
    learners = [name for name, pool in pools.items() if pool.kind == "learner"]
    if len(learners) > len(learner_pools(pools)):
        raise SettingsError(
            f"There are several learner pools, {learners}. Keep one, whose `replicas` are its ranks. "
            "Another may only be its `fallback`."
        )
    choices = [name for name, pool in pools.items() if pool.kind != "learner"]
    for task in tasks:
        for name in _names(task):
            if name not in choices:
                fix = suggest(name, choices) if choices else "Add it to `pools`."
                raise SettingsError(
                    f"Task {task.name!r}: `pool` is {name!r}, which is not a sampler, agent or reward pool. {fix}"
                )
        for kind, count in Counter(pools[name].kind for name in _names(task)).items():
            if count > 1:
                raise SettingsError(f"Task {task.name!r}: `pool` names {count} {kind} pools. Keep one.")


def _unpinned(pools: Mapping[str, Pool], tasks: Sequence[Task], kind: str) -> list[str]:
    taken = {name for task in tasks for name in _names(task)}
    return [name for name, pool in pools.items() if pool.kind == kind and name not in taken]


def _names(task: Task) -> Sequence[str]:
    return [task.pool] if isinstance(task.pool, str) else task.pool or ()


def _fault(pool: Pool, runtime: str) -> str | None:
    for key, kinds in ONLY_FOR.items():
        if getattr(pool, key) and pool.kind not in kinds:
            return f"`{key}` is for {' and '.join(kinds)} pools, but its `kind` is {pool.kind!r}. Remove it."
    if pool.backend and pool.backend not in _BACKENDS.get(pool.kind, ()):
        return f"`backend` is {pool.backend!r}, which is not one for {pool.kind} pools. Change or remove it."
    for key in ("url", "engine_args", "python"):
        if getattr(pool, key) and pool.kind == "sampler" and pool.backend not in _ENGINES:
            return f'`{key}` is for an inference server. Set `backend` to "vllm" or "sglang".'
    if pool.url:
        is_socket = pool.kind == "sampler" and pool.url.startswith("unix:/")
        if urlsplit(pool.url).scheme not in ("http", "https") and not is_socket:
            # Not quoted, since it may hold a key.
            socket = ' or "unix:/path/to/socket"' if pool.kind == "sampler" else ""
            return f'`url` is no HTTP address. Write it in full, such as "http://127.0.0.1:8000"{socket}.'
        launching = ["engine_args", "python", "gpus"] if pool.kind == "sampler" else ["backend", "packages", "gpus"]
        if given := [key for key in launching if getattr(pool, key)]:
            return f"`{given[0]}` is for what we launch, but `url` names a server that is running. Remove one."
        if pool.kind == "sampler" and pool.replicas > 1:
            return "a `url` is one server, so `replicas` must be 1. Give each server a pool of its own."
    if pool.url and pool.kind == "reward" and pool.fallback:
        return "a handler at a `url` needs no place, so its `fallback` would never be used. Remove it."
    if pool.gpus > 1 and (pool.kind == "learner" or (pool.kind == "sampler" and pool.backend not in _ENGINES)):
        return "each replica of it uses one GPU. Set `gpus` to 1, and raise `replicas`."
    if pool.takes_turns and pool.backend not in _ENGINES:
        return '`takes_turns` needs a server that can sleep. Set `backend` to "vllm" or "sglang".'
    if pool.takes_turns and runtime == "ray":
        return "`takes_turns` works under the local runtime only, since Ray gives each worker GPUs of its own."
    if runtime != "ray" and (pool.packages or pool.backend == "serve"):
        return f'{"`packages`" if pool.packages else "Ray Serve"} needs Ray. Set `runtime` to "ray".'
    return None


def _fallback_fault(name: str, pools: Mapping[str, Pool]) -> str | None:
    kind, fallback = pools[name].kind, pools[name].fallback
    others = [other for other, pool in pools.items() if pool.kind == kind and other != name]
    if fallback is None or fallback in others:
        return None
    fix = suggest(fallback, others) if others else "Add one, or remove `fallback`."
    return f"`fallback` is {fallback!r}, which is not another {kind} pool. {fix}"
