"""A closed-form guess at a step's time, which decides the few layouts that are worth simulating."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from rollwright.orchestrator.groups import Group
from rollwright.planner.costs import Cluster, SamplerCosts
from rollwright.planner.devices import Backlog
from rollwright.planner.inputs import PlanFile, TaskShape
from rollwright.planner.workload import Script, Shape, attention_pairs
from rollwright.sampler.balancing import Demand, PoolAssignment, Speed, Work

# A task's sample is drawn in groups, until it has this many turns or episodes.
_SAMPLED_TURNS = 10_000
_SAMPLED_EPISODES = 2000
_SAMPLED_GROUP = 8
_SHARPNESS = 4
"""Limits combine as this p-norm, not as a maximum: those that are close to each other add up, as queues do."""

Shares = Mapping[str, Mapping[str, float]]
"""Of each task's groups, by pool."""


class _Totals(NamedTuple):
    """Sums over an episode's turns. Each may also be an array [episodes], or the mean of one."""

    turns: float
    waits: float
    """Seconds in the environment and the reward."""
    prefill: float
    pairs: float
    """Of a prefilled token and a key."""
    decode: float
    reads: float
    """Pairs of a decoded token and a key."""
    contexts: float
    """The tokens that it prefills if the cache keeps nothing."""


class TaskSample:
    """Some episodes of a task, and from them the task's work in an average step."""

    def __init__(self, table: TaskShape, file: PlanFile) -> None:
        shape = Shape(table)
        scripts: list[Script] = []
        turns = 0
        while len(scripts) < _SAMPLED_EPISODES and turns < _SAMPLED_TURNS:
            group = Group(number=len(scripts), task=table.name, example={}, size=_SAMPLED_GROUP)
            scripts += [shape.script(job.info) for job in group.jobs(file.seed, 1.0).values()]
            turns += sum(len(script.turns) for script in scripts[-_SAMPLED_GROUP:])
        self.groups = file.groups_per_step * table.weight / sum(file.weights.values())
        self.episodes = self.groups * (file.group_size + file.spare_episodes) / (1 - table.failures)
        self._each = _Totals(*np.array([_totals(script, file.group_size) for script in scripts]).T)
        self.mean = _Totals(*(float(np.mean(column)) for column in self._each))
        self.longest_context = max(script.prompt + max(script.own_lengths) for script in scripts)
        # What a group of two costs beyond a group of one is the cost of each episode after the first.
        one, two = Backlog(), Backlog()
        for script in scripts:
            one.add([script], tree=True)
            two.add([script, script], tree=True)
        trained = self.groups * (1 - table.flat_groups) / len(scripts)
        others = file.group_size - 1
        self.learned_tokens = trained * (one.tokens + others * (two.tokens - one.tokens))
        self.learned_pairs = trained * (one.pairs + others * (two.pairs - one.pairs))
        self.slowest = cache(self._slowest)

    def _slowest(self, costs: SamplerCosts) -> tuple[float, float]:
        """A step's slowest episode, with a sampler to itself: its seconds in all, and in its environment."""
        each = self._each
        decoding = each.decode * costs.seconds(1, 0) + each.reads * costs.read_seconds
        prefilling = each.prefill * costs.prefill_token_seconds + each.pairs * costs.pair_seconds
        total = np.asarray(each.waits + decoding + prefilling)
        waits = np.asarray(each.waits)
        slowest = np.argsort(total)[-math.ceil(len(total) / max(self.episodes, 1)) :]
        return float(total[slowest].mean()), float(waits[slowest].mean())


def _totals(script: Script, group_size: int) -> _Totals:
    waits = script.setup_seconds + script.reward_seconds
    context = script.prompt
    prefill = script.prompt / group_size
    pairs = reads = 0.0
    decode = contexts = 0
    for observation, reply, seconds in script.turns:
        pairs += attention_pairs(context, observation)
        reads += attention_pairs(context + observation, reply)
        contexts += context + observation
        waits += seconds
        prefill += observation
        decode += reply
        if script.keeps_history:
            context += observation + reply
    return _Totals(len(script.turns), waits, prefill, pairs, decode, reads, contexts)


@dataclass(frozen=True)
class Estimate:
    seconds: float
    slowest_episode: float
    """Its seconds, with a sampler to itself."""
    slowest_waits: float
    """How many of those it spends in its environment."""


class Estimator:
    def __init__(self, file: PlanFile) -> None:
        self._group_size = file.group_size
        self.tasks = {table.name: TaskSample(table, file) for table in file.tasks}
        self.turns = sum(task.episodes * task.mean.turns for task in self.tasks.values())
        """In a step."""
        self._backlog = Backlog(
            tokens=sum(task.learned_tokens for task in self.tasks.values()),
            pairs=sum(task.learned_pairs for task in self.tasks.values()),
            longest=max(task.longest_context for task in self.tasks.values()),
        )

    def shares(self, cluster: Cluster) -> Shares:
        """Where the router's own placement would put each task, if it knew the speeds."""
        if cluster.pins or len(cluster.pools) == 1:
            return {name: {cluster.pins.get(name) or next(iter(cluster.pools)): 1.0} for name in self.tasks}
        demands = {}
        reads = decode = 0.0
        for name, task in self.tasks.items():
            work = Work(task.mean.prefill, task.mean.decode)
            demands[name] = Demand(math.ceil(task.groups), self._group_size, work, None)
            reads += task.episodes * task.mean.reads
            decode += task.episodes * task.mean.decode
        speeds = {}
        for name, pool in cluster.pools.items():
            costs = pool.costs
            per_token = costs.decode_token_seconds + costs.read_seconds * reads / decode
            speeds[name] = Speed(costs.prefill_token_seconds, per_token, costs.seconds(1, 0))
        placed = PoolAssignment(demands, speeds, {name: pool.replicas for name, pool in cluster.pools.items()}).groups
        return {
            task: {pool: groups[task] / demand.groups for pool, groups in placed.items() if groups[task]}
            for task, demand in demands.items()
        }

    def estimate(self, cluster: Cluster, shares: Shares, max_lag: int) -> Estimate:
        """`max_lag + 1` steps are under way at once, and the slowest episode of each holds up those after it."""
        costs = cluster.learner
        backlog = self._backlog
        learning = backlog.wall_seconds(costs)
        update = costs.update_seconds + costs.publish_seconds
        transfer = max(pool.costs.pull_seconds + pool.costs.swap_seconds for pool in cluster.pools.values())
        sampling = latency = 0.0
        slowest = (0.0, 0.0)
        for name, pool in cluster.pools.items():
            here = {self.tasks[task]: by_pool[name] for task, by_pool in shares.items() if name in by_pool}
            if here:
                busy, crowding = _load(here, pool.replicas, pool.costs, max_lag)
                alone = max(task.slowest(pool.costs) for task in here)
                sampling = max(sampling, busy)
                slowest = max(slowest, alone)
                latency = max(latency, alone[0] + (max_lag + 1) * crowding)
        if cluster.devices != "apart":
            limits = [max(sampling, latency / (max_lag + 1)) + learning + update + transfer]
        else:
            last_round = backlog.longest_seconds(costs) if backlog.tokens else 0.0
            limits = [learning + update, sampling, (latency + last_round + update + transfer) / (max_lag + 1)]
        return Estimate(sum(limit**_SHARPNESS for limit in limits) ** (1 / _SHARPNESS), *slowest)


def _load(tasks: Mapping[TaskSample, float], replicas: int, costs: SamplerCosts, max_lag: int) -> tuple[float, float]:
    """A replica's seconds for a step's work in full batches, and how much of that delays any one reply."""
    replicas = min(replicas, math.ceil(sum(share * task.groups for task, share in tasks.items()) * (max_lag + 1)))
    counts = {task: share * task.episodes / replicas for task, share in tasks.items()}
    columns = zip(*([count * value for value in task.mean] for task, count in counts.items()), strict=True)
    total = _Totals(*map(sum, columns))
    context = total.reads / total.decode
    wanted = (max_lag + 1) * sum(counts.values()) * context
    evicted = max(1 - costs.cache_tokens / wanted, 0) * total.contexts
    prefilling = (total.prefill + evicted) * costs.prefill_token_seconds
    attending = (total.pairs + evicted * context / 2) * costs.pair_seconds + total.reads * costs.read_seconds
    batch = min(costs.max_replies, max(costs.cache_tokens / context, 1))
    passes = total.decode / batch
    busy = prefilling + attending + passes * costs.seconds(batch, 0)
    crowding = prefilling + attending + passes * (costs.seconds(batch, 0) - costs.seconds(1, 0))
    return busy, crowding
