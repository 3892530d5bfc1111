"""Decides which node gets each replica at the start. It does no I/O."""

from collections import Counter
from collections.abc import Mapping, Sequence

from rollwright.config.pools import Pool, learner_pools, with_fallbacks
from rollwright.types.errors import SettingsError
from rollwright.workers.ray.nodes import Node, needs

Layout = dict[str, list[str]]
"""The node of each replica, for the pools that should run."""


def choices(pools: Mapping[str, Pool]) -> list[dict[str, Pool]]:
    """The sets of pools that could run, the preferred first. Each has one of the learner pools."""
    others = {name: pool for name, pool in pools.items() if pool.kind != "learner"}
    return [{name: pools[name]} | others for name in learner_pools(pools)] or [others]


def lay_out(pools: Mapping[str, Pool], nodes: Sequence[Node]) -> Layout:
    """The best that was found, which `explain` may still refuse."""

    def faults(layout: Layout) -> tuple[int, int, int]:
        absent = [name for name in layout if not layout[name]]
        return sum(not _stand_in(name, layout, pools) for name in absent), len(absent), missing(layout, pools)

    best = [min((_fill(each, nodes, tight) for tight in (False, True)), key=faults) for each in choices(pools)]
    return next((layout for layout in best if not faults(layout)[0]), best[0])


def missing(layout: Layout, pools: Mapping[str, Pool]) -> int:
    return sum(pools[name].replicas - len(launcher) for name, launcher in layout.items())


def explain(layout: Layout, pools: Mapping[str, Pool], nodes: Sequence[Node]) -> list[str]:
    """Notes on what is missing. Raises if the run cannot do without it."""
    notes = []
    for name in {**choices(pools)[0], **layout}:
        pool, count = pools[name], len(layout.get(name, ()))
        if count == pool.replicas:
            continue
        each = f"each of its {pool.replicas} {'ranks' if pool.kind == 'learner' else 'replicas'}"
        need = f"{each if pool.replicas > 1 else 'it'} needs {needs(pool)}"
        if count:
            notes.append(f"The pool {name!r} lacks {pool.replicas - count} of its replicas, for want of room: {need}.")
        elif other := _stand_in(name, layout, pools):
            notes.append(f"The pool {name!r} has no place on the cluster, so {other!r} stands in: {need}.")
        else:
            fallbacks = " Its `fallback` has none either." if pool.fallback else ""
            rivals = [other for other in layout if layout[other] and (pools[other].cpus or pools[other].gpus)]
            shared = f" The pools {rivals} need their share of that." if rivals and _room(pool, nodes) else ""
            raise SettingsError(
                f"The pool {name!r} has no place on the Ray cluster: {need}.{fallbacks} The cluster has "
                f"{describe(nodes, pool)}.{shared} Add a node, ask for less, or give the pool a `fallback`."
            )
    return notes


def describe(nodes: Sequence[Node], pool: Pool) -> str:
    kinds = Counter(node.describe(list(pool.labels)) for node in sorted(nodes, key=lambda node: not node.matches(pool)))
    lines = [f"{count} node{'s' * (count > 1)} with {text}" for text, count in kinds.items()]
    return "; ".join([*lines[:8], *["and others"] * (len(lines) > 8)])


def _stand_in(name: str, layout: Layout, pools: Mapping[str, Pool]) -> str | None:
    return next((other for other in with_fallbacks(name, pools) if layout.get(other)), None)


def _room(pool: Pool, nodes: Sequence[Node]) -> int:
    return sum(node.fits(pool) for node in nodes)


def _fill(pools: Mapping[str, Pool], nodes: Sequence[Node], tight: bool) -> Layout:
    """Spreads each pool, or if `tight`, keeps to the nodes that other pools can use least."""
    free = {node.id: node for node in nodes}
    layout: Layout = {name: [] for name in pools}
    # First what the run cannot do without, and of that what has the fewest places.
    order = sorted(
        (
            0 if pool.kind == "learner" else turn,
            bool(pool.fallback),
            _room(pool, nodes),
            -pool.gpus,
            -(pool.cpus or 0),
            name,
        )
        for name, pool in pools.items()
        for turn in range(pool.replicas)
    )
    for *_, name in order:
        pool = pools[name]
        rivals = [each for other, each in pools.items() if other != name and len(layout[other]) < each.replicas]
        ranked = [
            (sum(map(node.fits, rivals)), node.free_gpus, node.free_cpus, node.id)
            if tight and (pool.cpus or pool.gpus)
            else (layout[name].count(node.id), sum(each.count(node.id) for each in layout.values()), 0, node.id)
            for node in free.values()
            if node.fits(pool)
        ]
        if ranked:
            chosen = min(ranked)[-1]
            free[chosen] = free[chosen].less(pool)
            layout[name].append(chosen)
    for name, pool in pools.items():
        if pool.kind == "learner" and len(layout[name]) < pool.replicas:
            return {name: []} | _fill({other: pools[other] for other in pools if other != name}, nodes, tight)
    return layout
