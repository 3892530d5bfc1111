"""Reserves room for each pool's replicas in Ray's placement groups, and says why a pool does not fit.

We rank the nodes, and Ray says which of them have room. A learner's ranks share one group, so that all or none are
placed, on few nodes. Every other replica has a group of its own, so that a pool can run with some missing. A group that
has no node stays pending: Ray places it when a node has room, and an autoscaler sees it as demand.
"""

import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollwright.config.pools import Pool, learner_pools, with_fallbacks
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import require
from rollwright.workers.ray.connection import load_ray

AUTOSCALER_SECONDS = 900.0
REACTION_SECONDS = 30.0
"""How long an autoscaler may have no node on its way before we stop waiting for it."""
_NOTE_SECONDS = 60.0
_SETTLE_SECONDS = 2.0
"""What a job or a group has just given back takes a moment to show as free."""
_VERDICT_SECONDS = 30.0
_MAX_KINDS_DESCRIBED = 8
_ROUNDING_SLACK = 1e-6
_NODE_ID = "ray.io/node-id"
_USERS_KINDS = ("agent", "reward")

_Node = Mapping[str, Any]
"""An entry of `ray.nodes()`."""
_Rank = Callable[[_Node], tuple[float, ...]]
"""A node with a lower rank is tried sooner."""


@dataclass(eq=False)
class Bundle:
    """The room of one replica. It outlasts its worker, so that no other job takes the replacement's room."""

    pool: str
    group: Any
    index: int
    """In the placement group."""
    node: str | None = None
    """The node's id, or None while the group is pending."""
    taken: bool = False
    guests: int = 0
    """How many extra workers run in it without a reservation."""
    devices: str | None = None
    """Its CUDA_VISIBLE_DEVICES, once a worker has started in it."""


@dataclass(eq=False)
class Claim:
    """One worker's use of a bundle."""

    bundle: Bundle
    node: str
    guest: bool
    released: bool = False


class Placement:
    """`has_room`, `claim_vacant` and `release` never call Ray, so the driver's thread may use them."""

    def __init__(self, pools: Mapping[str, Pool]) -> None:
        self.pools = pools
        self.hosts: dict[str, str] = {}
        """The address of each live node, by its id."""
        self._ray = load_ray()
        self._bundles: list[Bundle] = []
        self._planned: dict[str, int] = {}
        self._serve_nodes: set[str] = set()
        self._used_by_others: dict[str, dict[str, float]] = {}
        """What other jobs held on each node when the plan began. It only ranks nodes, since it may be out of date."""
        self._settled_at = 0.0
        self._lock = threading.Lock()
        """Guards the bundles' fields. It is never held during a call to Ray."""
        self._reserving = threading.RLock()
        """Held while groups are made, read or removed."""
        self.refresh()

    def plan(self) -> tuple[dict[str, int], list[str]]:
        """Reserves what fits. Gives each pool's number of replicas, and notes on what is missing."""
        others = [name for name, pool in self.pools.items() if pool.kind != "learner"]
        choices = [[learner, *others] for learner in learner_pools(self.pools)] or [others]
        with self._reserving:
            self._used_by_others = _used_resources()
            counts = self._reserve_first_viable(choices)
            lacking = [name for name in choices[0] if counts.get(name, 0) < self.pools[name].replicas]
            if lacking and may_autoscale():
                self._ask_autoscaler(choices[0], lacking)
                counts = self._reserve_first_viable(choices)
            if self._stranded(counts):
                raise self._refusal(counts)
            self._planned = counts
            self._hand_over_to_serve()
            for name in others:
                if self.pools[name].kind == "sampler":  # A missing sampler joins when a node has room.
                    self._request_missing(name)
        notes = [self._note(name, counts) for name in dict.fromkeys([*choices[0], *counts])]
        return {name: counts.get(name, 0) for name in self.pools}, [note for note in notes if note]

    def refresh(self) -> None:
        """Learns which nodes have died, and which pending groups Ray has placed."""
        with self._reserving:
            self.hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in _live_nodes()}
            for group in {bundle.group for bundle in self._bundles if bundle.node not in self.hosts}:
                bundles = [bundle for bundle in self._bundles if bundle.group == group]
                if all(bundle.node and bundle.node not in self.hosts for bundle in bundles):
                    # Ray would place it again, but still under the preferences of its first placement.
                    self._remove(bundles)
                    self._request_missing(bundles[0].pool)
                    continue
                nodes = self._nodes_of(group)
                with self._lock:
                    for bundle in bundles:
                        if bundle.node not in self.hosts:
                            bundle.node, bundle.devices = nodes.get(bundle.index), None

    def has_room(self, name: str) -> bool:
        with self._lock:
            return any(not bundle.taken for bundle in self._placed(name))

    def claim_vacant(self, name: str) -> Claim | None:
        with self._lock:
            for bundle in self._placed(name):
                if bundle.node and not bundle.taken:
                    bundle.taken = True
                    return Claim(bundle, bundle.node, guest=False)
        return None

    def claim(self, name: str) -> Claim | None:
        """A worker that runs the user's code may also go to a fallback, or be the guest of another replica."""
        self.refresh()
        if self.pools[name].kind not in _USERS_KINDS:
            self._request_missing(name)
            return self.claim_vacant(name)
        chain = with_fallbacks(name, self.pools)
        for each in chain:
            self._request_missing(each)
            if claim := self.claim_vacant(each):
                return claim
            # A pool that has lost no node is only asked for more workers to isolate suspect episodes.
            if len(self._placed(each)) == self._size(each) and (claim := self._claim_as_guest(each)):
                return claim
        return next(filter(None, map(self._claim_as_guest, chain)), None)

    def release(self, claim: Claim) -> None:
        with self._lock:
            if claim.released:
                return
            claim.released = True
            if claim.guest:
                claim.bundle.guests -= 1
            else:
                claim.bundle.taken = False

    def close(self) -> None:
        """The caller's Ray session may go on, and its groups with it."""
        with self._reserving:
            self._remove(self._bundles)

    def _size(self, name: str) -> int:
        """How many bundles the pool should have. An agent or reward pool keeps the size that it started with."""
        pool = self.pools[name]
        if pool.kind in _USERS_KINDS:
            return self._planned.get(name) or pool.replicas
        return pool.replicas

    def _placed(self, name: str) -> list[Bundle]:
        return [bundle for bundle in self._bundles if bundle.pool == name and bundle.node in self.hosts]

    def _claim_as_guest(self, name: str) -> Claim | None:
        with self._lock:
            usable = [bundle for bundle in self._placed(name) if bundle.devices or not self.pools[name].gpus]
            bundle = min(usable, key=lambda bundle: bundle.guests, default=None)
            if not (bundle and bundle.node):
                return None
            bundle.guests += 1
            return Claim(bundle, bundle.node, guest=True)

    def _reserve_first_viable(self, choices: Sequence[Sequence[str]]) -> dict[str, int]:
        """Each choice has one of the learner pools. If none is viable, gives the counts of the first."""
        refused = []
        for names in choices:
            counts = self._reserve_together(names)
            if not self._stranded(counts):
                return counts
            refused.append(counts)
        return refused[0]

    def _reserve_together(self, names: Sequence[str]) -> dict[str, int]:
        """Tries layouts until one has every replica, and otherwise keeps the first of the best.

        The pools that the fewest nodes can host go first, and of those the largest replicas.
        """
        nodes, pools = _live_nodes(), self.pools
        hosts = {name: sum(_could_host(node, pools[name]) for node in nodes) for name in names}

        def difficulty(name: str) -> tuple[float, ...]:
            pool = pools[name]
            return hosts[name], pool.kind != "learner", -pool.gpus, -(pool.cpus or 0)

        def reserve(steps: Sequence[tuple[str, int]], packed: bool) -> dict[str, int]:
            """Starts afresh. Each step brings a pool up to a number of replicas."""
            self._remove(self._bundles)
            self._settled_at = time.monotonic() + _SETTLE_SECONDS
            full = set()
            for name, replicas in steps:
                while name not in full and len(self._placed(name)) < replicas:
                    if not self._reserve_next(name, packed_with=order if packed else ()):
                        full.add(name)
            return {name: len(self._placed(name)) for name in names}

        order = sorted(filter(hosts.get, names), key=difficulty)
        whole_pools = [(name, pools[name].replicas) for name in order]
        in_turns = [(name, count + 1) for name in order for count in range(pools[name].replicas)]
        in_turns.sort(key=lambda step: (step[1], bool(pools[step[0]].fallback)))
        layouts = [(whole_pools, False)]
        if sum(_reserves(pools[name]) for name in order) > 1:  # Otherwise no pool can take another's room.
            layouts += [(in_turns, False), (in_turns, True)]
        faults = []
        for layout in layouts:
            counts = reserve(*layout)
            missing = sum(pools[name].replicas - counts[name] for name in order)
            if not missing:
                return counts
            faults.append((len(self._stranded(counts)), list(counts.values()).count(0), missing))
        best = layouts[faults.index(min(faults))]
        return counts if best is layouts[-1] else reserve(*best)

    def _reserve_next(self, name: str, packed_with: Sequence[str] = ()) -> bool:
        """Places all of a learner's ranks, on one node if it can, or one more replica of another pool."""
        pool = self.pools[name]
        nodes = [self._less_our_bundles(node) for node in _live_nodes()]
        if pool.kind == "sampler":
            nodes = [node for node in nodes if node["NodeID"] not in self._serve_nodes]
        roomy = [node for node in nodes if _could_host(node, pool, _group_size(pool))]
        rank = self._packing_rank(name, packed_with) if packed_with and _reserves(pool) else self._spreading_rank(name)
        ids_by_rank = defaultdict(list)
        for node in roomy:
            ids_by_rank[rank(node)].append(node["NodeID"])
        for _, ids in sorted(ids_by_rank.items()):
            if self._try(name, "STRICT_PACK", pool.labels | {_NODE_ID: f"in({','.join(ids)})"}):
                return True
        if _group_size(pool) == 1:
            return False
        ranks_that_fit = sum(_could_host(node, pool, count + 1) for node in nodes for count in range(pool.replicas))
        return ranks_that_fit >= pool.replicas and self._try(name, "PACK", pool.labels)

    def _spreading_rank(self, name: str) -> _Rank:
        """Prefers the nodes with the fewest replicas of this pool, and then of all pools."""
        of_pool = Counter(bundle.node for bundle in self._placed(name))
        of_all = Counter(bundle.node for bundle in self._bundles)
        return lambda node: (of_pool[node["NodeID"]], of_all[node["NodeID"]])

    def _packing_rank(self, name: str, names: Sequence[str]) -> _Rank:
        """Prefers the nodes that the fewest unfinished pools could use, and then the fullest."""
        unfinished = [other for other in names if other != name and len(self._placed(other)) < self._size(other)]

        def rank(node: _Node) -> tuple[float, ...]:
            left = _less(node, self._used_by_others.get(node["NodeID"], {}))
            rivals = sum(_could_host(left, self.pools[other]) for other in unfinished)
            return rivals, left["Resources"]["GPU"], left["Resources"]["CPU"]

        return rank

    def _less_our_bundles(self, node: _Node) -> _Node:
        """Ray's own count of what is free lags behind."""
        there = [self.pools[bundle.pool] for bundle in self._bundles if bundle.node == node["NodeID"]]
        return _less(node, {"CPU": sum(pool.cpus or 0 for pool in there), "GPU": sum(pool.gpus for pool in there)})

    def _try(self, name: str, strategy: str, selector: Mapping[str, str]) -> bool:
        """Keeps a new group only if Ray has placed it by the time that the cluster's counts have settled."""
        group = self._new_group(name, strategy, selector)
        try:
            nodes = self._nodes_of(group, patience=self._settled_at - time.monotonic())
        except BaseException:
            self._ray.util.remove_placement_group(group)
            raise
        if nodes:
            self._keep(name, group, nodes)
        else:
            self._ray.util.remove_placement_group(group)
        return bool(nodes)

    def _request_missing(self, name: str) -> None:
        """Gives the pool a bundle for each replica. Those that Ray cannot place stay pending."""
        with self._reserving:
            selector = dict(self.pools[name].labels)
            if self.pools[name].kind == "sampler" and self._serve_nodes:
                selector.setdefault(_NODE_ID, f"!in({','.join(self._serve_nodes)})")
            fits = True
            while sum(bundle.pool == name for bundle in self._bundles) < self._size(name):
                fits = fits and self._reserve_next(name)
                if not fits:
                    group = self._new_group(name, "PACK", selector)
                    self._keep(name, group, self._nodes_of(group))

    def _new_group(self, name: str, strategy: str, selector: Mapping[str, str]) -> Any:
        pool = self.pools[name]
        # Ray refuses an empty bundle, and a byte of memory costs nothing.
        resources = {key: value for key, value in (("CPU", pool.cpus), ("GPU", pool.gpus)) if value} or {"memory": 1}
        size = _group_size(pool)
        return self._ray.util.placement_group([resources] * size, strategy, bundle_label_selector=[selector] * size)

    def _nodes_of(self, group: Any, patience: float = 0.0) -> dict[int, str]:
        """Waits for Ray's verdict on the group. Gives each bundle's node, or nothing if they do not all fit."""
        began = time.monotonic()
        while (waited := time.monotonic() - began) < _VERDICT_SECONDS:
            table = self._ray.util.placement_group_table(group)
            if table.get("state") == "CREATED":
                if not self.hosts.keys() >= set(table["bundles_to_node_id"].values()):
                    self.hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in _live_nodes()}
                return dict(table["bundles_to_node_id"])
            if table.get("state") == "RESCHEDULING":  # It has lost a node. The next `refresh` looks again.
                break
            verdict = table.get("stats", {}).get("scheduling_state")
            if verdict in ("INFEASIBLE", "REMOVED") or (verdict == "NO_RESOURCES" and waited >= patience):
                break
            time.sleep(0.01)
        return {}

    def _keep(self, name: str, group: Any, nodes: Mapping[int, str]) -> None:
        bundles = [Bundle(name, group, index, nodes.get(index)) for index in range(group.bundle_count)]
        bundles.sort(key=lambda bundle: bundle.node or "")  # Neighbouring ranks then share a node.
        with self._lock:
            self._bundles = self._bundles + bundles

    def _remove(self, bundles: Sequence[Bundle]) -> None:
        with self._lock:
            self._bundles = [bundle for bundle in self._bundles if bundle not in bundles]
        for group in {bundle.group for bundle in bundles}:
            self._ray.util.remove_placement_group(group)

    def _hand_over_to_serve(self) -> None:
        """Serve places its replicas itself. Pending samplers keep off their nodes, or they would take that room."""
        served = [bundle for bundle in self._bundles if self.pools[bundle.pool].backend == "serve"]
        self._serve_nodes = {bundle.node for bundle in served if bundle.node and _reserves(self.pools[bundle.pool])}
        self._remove(served)

    def _ask_autoscaler(self, names: Sequence[str], lacking: Sequence[str]) -> None:
        """Unlike `request_resources`, pending groups override no other job's request, and end with the driver."""
        self._remove(self._bundles)
        for name in sorted(names, key=lambda name: (-len(self.pools[name].labels), -self.pools[name].gpus)):
            self._request_missing(name)

        def all_placed() -> bool:
            time.sleep(1.0)
            self.refresh()
            return all(bundle.node for bundle in self._bundles)

        wait_for_autoscaler(lacking, all_placed)

    def _stand_in(self, name: str, counts: Mapping[str, int]) -> str | None:
        return next((other for other in with_fallbacks(name, self.pools) if counts.get(other)), None)

    def _stranded(self, counts: Mapping[str, int]) -> list[str]:
        return [name for name in counts if not self._stand_in(name, counts)]

    def _note(self, name: str, counts: Mapping[str, int]) -> str | None:
        pool, count = self.pools[name], counts.get(name, 0)
        if count == pool.replicas:
            return None
        if count:
            return f"The pool {name!r} lacks {pool.replicas - count} of its replicas, for want of room: {_need(pool)}."
        other = self._stand_in(name, counts)
        return f"The pool {name!r} has no place on the cluster, so {other!r} stands in: {_need(pool)}."

    def _refusal(self, counts: Mapping[str, int]) -> SettingsError:
        self._remove(self._bundles)
        time.sleep(_SETTLE_SECONDS)  # The message should show what other jobs hold, and not what we have tried.
        name = self._stranded(counts)[0]
        pool = self.pools[name]
        fallbacks = " Its `fallback` has none either." if pool.fallback else ""
        rivals = [other for other, count in counts.items() if count and _reserves(self.pools[other])]
        shared = ""
        if rivals and any(_could_host(node, pool) for node in _live_nodes()):
            shared = f" The pools {rivals} need their share of that."
        return SettingsError(
            f"The pool {name!r} has no place on the Ray cluster: {_need(pool)}.{fallbacks} The cluster has "
            f"{describe_cluster(pool)}.{shared} Add a node, ask for less, or give the pool a `fallback`."
        )


def any_gpus() -> bool:
    return any(node["Resources"].get("GPU") for node in _live_nodes())


def may_autoscale() -> bool:
    """KubeRay and Ray's launcher give their nodes a type. Ray does not say whether they also scale."""
    status = _cluster_status()
    return any(node.ray_node_type_name != f"node_{node.node_id}" for node in status.active_nodes + status.idle_nodes)


def wait_for_autoscaler(names: Sequence[str], done: Callable[[], object]) -> None:
    """Returns when `done`, which should pause for a moment, is true, or when no more nodes are coming."""
    began = active = next_note = time.monotonic()
    while (now := time.monotonic()) < min(began + AUTOSCALER_SECONDS, active + REACTION_SECONDS):
        if now >= next_note:
            next_note = now + _NOTE_SECONDS
            left = began + AUTOSCALER_SECONDS - now
            with suppress(OSError):  # A closed pipe is no reason to end a run.
                print(f"Waiting up to {left:.0f} s for Ray to add nodes for the pools {names}.", file=sys.stderr)
        if done():
            return
        status = _cluster_status()
        if status.pending_launches or status.pending_nodes:
            active = time.monotonic()


def describe_needs(pool: Pool) -> str:
    needs = [f"{key}={value:g}" for key, value in (("cpus", pool.cpus), ("gpus", pool.gpus)) if value]
    if pool.labels:
        needs.append(f"labels {pool.labels}")
    return " and ".join(needs) or "any node"


def describe_cluster(pool: Pool) -> str:
    """Counts the nodes of each kind, those with the pool's labels first."""
    used = _used_resources()
    nodes = sorted(_live_nodes(), key=lambda node: not matches(node["Labels"], pool))
    kinds = Counter(_describe_node(node, used.get(node["NodeID"], {}), pool) for node in nodes)
    lines = [f"{count} {'node' if count == 1 else 'nodes'} with {text}" for text, count in kinds.items()]
    if len(lines) > _MAX_KINDS_DESCRIBED:
        lines[_MAX_KINDS_DESCRIBED:] = ["and others"]
    return "; ".join(lines)


def matches(labels: Mapping[str, str], pool: Pool) -> bool:
    """Whether Ray would find that a node with these labels satisfies the pool's selectors."""
    for key, selector in pool.labels.items():
        wanted = selector.removeprefix("!")
        is_list = wanted.startswith("in(") and wanted.endswith(")")
        values = [value.strip() for value in wanted[3:-1].split(",")] if is_list else [wanted]
        if (labels.get(key) in values) == selector.startswith("!"):
            return False
    return True


def _describe_node(node: _Node, used: Mapping[str, float], pool: Pool) -> str:
    """Of Ray's own labels, it names only those that the pool selects by."""
    amounts = []
    for resource in ("CPU", "GPU"):
        total = node["Resources"].get(resource, 0)
        amounts.append(f"{total - used.get(resource, 0):g} of {total:g} {resource}s")
    labels = {
        key: value for key, value in node["Labels"].items() if key in pool.labels or not key.startswith("ray.io/")
    }
    return f"{' and '.join(amounts)} free, {f'labels {labels}' if labels else 'no labels'}"


def _need(pool: Pool) -> str:
    if pool.replicas == 1:
        return f"it needs {describe_needs(pool)}"
    return (
        f"each of its {pool.replicas} {'ranks' if pool.kind == 'learner' else 'replicas'} needs {describe_needs(pool)}"
    )


def _reserves(pool: Pool) -> bool:
    return bool(pool.cpus or pool.gpus)


def _group_size(pool: Pool) -> int:
    return pool.replicas if pool.kind == "learner" else 1


def _could_host(node: _Node, pool: Pool, replicas: int = 1) -> bool:
    """Whether that many replicas would fit on the node if nothing else ran there."""
    needs = {"CPU": pool.cpus or 0, "GPU": pool.gpus}
    fits = all(replicas * need <= node["Resources"].get(key, 0) + _ROUNDING_SLACK for key, need in needs.items())
    return fits and matches(node["Labels"], pool)


def _less(node: _Node, used: Mapping[str, float]) -> _Node:
    left = {key: max(0, node["Resources"].get(key, 0) - used.get(key, 0)) for key in ("CPU", "GPU")}
    return {**node, "Resources": left}


def _used_resources() -> dict[str, dict[str, float]]:
    return {node.node_id: node.used_resources() for node in _cluster_status().active_nodes}


def _live_nodes() -> list[dict[str, Any]]:
    return [node for node in load_ray().nodes() if node["Alive"]]


def _cluster_status() -> Any:
    return require("ray.autoscaler.v2.sdk", "ray").get_cluster_status(load_ray().get_runtime_context().gcs_address)
