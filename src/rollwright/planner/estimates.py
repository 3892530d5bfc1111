"""A closed-form guess at a step's time, which decides the few layouts that are worth simulating."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from rollwright.orchestrator.groups import Group
from rollwright.planner.costs import Cluster, LearnerCosts, SamplerCosts
from rollwright.planner.devices import Backlog
from rollwright.planner.inputs import PlanFile, TaskShape
from rollwright.planner.workload import Script, Shape, attention_pairs
from rollwright.sampler.balancing import Demand, Placement, Speed, Work

_SAMPLED_TURNS, _SAMPLED_EPISODES, _SAMPLED_GROUP = 10_000, 2000, 8
_SHARPNESS = 4
"""Limits that are close to each other add to the time, as queues do."""

Shares = Mapping[str, Mapping[str, float]]
"""Of each task's groups, by pool."""


class Episodes(NamedTuple):
    """Each is an array with a value for each episode, or the mean of those."""

    turns: float
    waits: float
    prefill: float
    pairs: float
    decode: float
    reads: float
    contexts: float
    """Summed over its turns: what it prefills if the cache keeps nothing."""


class TaskSample:
    def __init__(self, table: TaskShape, file: PlanFile) -> None:
        shape, scripts, turns = Shape(table), list[Script](), 0
        while len(scripts) < _SAMPLED_EPISODES and turns < _SAMPLED_TURNS:
            group = Group(number=len(scripts), task=table.name, example={}, size=_SAMPLED_GROUP)
            scripts += [shape.script(job.info) for job in group.jobs(file.seed, 1.0).values()]
            turns += sum(len(script.turns) for script in scripts[-_SAMPLED_GROUP:])
        self.groups = file.groups_per_step * table.weight / sum(file.weights.values())
        self.episodes = self.groups * (file.group_size + file.spare_episodes) / (1 - table.failures)
        self._each = Episodes(*np.array([_totals(script, file.group_size) for script in scripts]).T)
        self.mean = Episodes(*(float(np.mean(column)) for column in self._each))
        self.longest_context = max(script.prompt + max(script.own_lengths) for script in scripts)
        # Costs of 1 for a pair of tokens, so that `seconds` counts the pairs.
        first, later = Backlog(), Backlog()
        for script in scripts:
            first.add([script], LearnerCosts(pair_seconds=1), tree=True)
            later.add([script, script], LearnerCosts(pair_seconds=1), tree=True)
        taught, others = self.groups * (1 - table.flat_groups) / len(scripts), file.group_size - 1
        self.learned_tokens = taught * (first.tokens + others * (later.tokens - first.tokens))
        self.learned_pairs = taught * (first.seconds + others * (later.seconds - first.seconds))
        self.slowest = cache(self._slowest)

    def _slowest(self, costs: SamplerCosts) -> tuple[float, float]:
        """A step's slowest episode, with a sampler to itself: its seconds in all, and in its environment."""
        each = self._each
        decoding = each.decode * costs.seconds(1, 0) + each.reads * costs.read_seconds
        prefilling = each.prefill * costs.prefill_token_seconds + each.pairs * costs.pair_seconds
        total, waits = np.asarray(each.waits + decoding + prefilling), np.asarray(each.waits)
        slowest = np.argsort(total)[-math.ceil(len(total) / max(self.episodes, 1)) :]
        return float(total[slowest].mean()), float(waits[slowest].mean())


def _totals(script: Script, group_size: int) -> Episodes:
    waits, context = script.setup_seconds + script.reward_seconds, script.prompt
    prefill, pairs, decode, reads, contexts = script.prompt / group_size, 0.0, 0, 0.0, 0
    for observation, reply, seconds in script.turns:
        pairs += attention_pairs(context, observation)
        reads += attention_pairs(context + observation, reply)
        contexts += context + observation
        waits, prefill, decode = waits + seconds, prefill + observation, decode + reply
        context += (observation + reply) * script.keeps_history
    return Episodes(len(script.turns), waits, prefill, pairs, decode, reads, contexts)


@dataclass(frozen=True)
class Estimate:
    seconds: float
    slowest_episode: float
    its_waits: float


class Estimator:
    def __init__(self, file: PlanFile) -> None:
        self._group_size = file.group_size
        self.tasks = {table.name: TaskSample(table, file) for table in file.tasks}
        self.turns = sum(task.episodes * task.mean.turns for task in self.tasks.values())
        """In a step."""

    def shares(self, cluster: Cluster) -> Shares:
        """Where the router's own placement would put each task, if it knew the speeds."""
        if cluster.pins or len(cluster.pools) == 1:
            return {name: {cluster.pins.get(name) or next(iter(cluster.pools)): 1.0} for name in self.tasks}
        demands, reads, decode = {}, 0.0, 0.0
        for name, task in self.tasks.items():
            work = Work(task.mean.prefill, task.mean.decode)
            demands[name] = Demand(math.ceil(task.groups), self._group_size, work, None)
            reads, decode = reads + task.episodes * task.mean.reads, decode + task.episodes * task.mean.decode
        speeds = {}
        for name, pool in cluster.pools.items():
            costs = pool.costs
            per_token = costs.decode_token_seconds + costs.read_seconds * reads / decode
            speeds[name] = Speed(costs.prefill_token_seconds, per_token, costs.seconds(1, 0))
        placed = Placement(demands, speeds, {name: pool.replicas for name, pool in cluster.pools.items()}).groups
        return {
            task: {pool: groups[task] / demand.groups for pool, groups in placed.items() if groups[task]}
            for task, demand in demands.items()
        }

    def estimate(self, cluster: Cluster, shares: Shares, max_lag: int) -> Estimate:
        """`max_lag + 1` steps are under way at once, and the slowest episode of each holds up those after it."""
        costs, tasks = cluster.learner, self.tasks.values()
        longest = max(task.longest_context for task in tasks)
        backlog = Backlog(
            sum(task.learned_tokens for task in tasks),
            sum(task.learned_tokens * costs.token_seconds + task.learned_pairs * costs.pair_seconds for task in tasks),
            longest,
            longest * costs.token_seconds + attention_pairs(0, longest) * costs.pair_seconds,
        )
        learning, update = backlog.wall_seconds(costs), costs.update_seconds + costs.publish_seconds
        transfer = max(pool.costs.pull_seconds + pool.costs.swap_seconds for pool in cluster.pools.values())
        sampling = latency = 0.0
        slowest = (0.0, 0.0)
        for name, pool in cluster.pools.items():
            here = {self.tasks[task]: by_pool[name] for task, by_pool in shares.items() if name in by_pool}
            if here:
                busy, crowding = _load(here, pool.replicas, pool.costs, max_lag)
                alone = max(task.slowest(pool.costs) for task in here)
                sampling, slowest = max(sampling, busy), max(slowest, alone)
                latency = max(latency, alone[0] + (max_lag + 1) * crowding)
        if cluster.devices != "apart":
            limits = [max(sampling, latency / (max_lag + 1)) + learning + update + transfer]
        else:
            last_round = backlog.longest_seconds if backlog.tokens else 0.0
            limits = [learning + update, sampling, (latency + last_round + update + transfer) / (max_lag + 1)]
        return Estimate(sum(limit**_SHARPNESS for limit in limits) ** (1 / _SHARPNESS), *slowest)


def _load(tasks: Mapping[TaskSample, float], replicas: int, costs: SamplerCosts, max_lag: int) -> tuple[float, float]:
    """A replica's seconds for a step's work in full batches, and how much of that delays any one reply."""
    replicas = min(replicas, math.ceil(sum(share * task.groups for task, share in tasks.items()) * (max_lag + 1)))
    counts = {task: share * task.episodes / replicas for task, share in tasks.items()}
    columns = zip(*([count * value for value in task.mean] for task, count in counts.items()), strict=True)
    total = Episodes(*map(sum, columns))
    context = total.reads / total.decode
    wanted = (max_lag + 1) * sum(counts.values()) * context
    evicted = max(1 - costs.cache_tokens / wanted, 0) * total.contexts
    prefilling = (total.prefill + evicted) * costs.prefill_token_seconds
    attending = (total.pairs + evicted * context / 2) * costs.pair_seconds + total.reads * costs.read_seconds
    batch = min(costs.most_replies, max(costs.cache_tokens / context, 1))
    busy = prefilling + attending + total.decode / batch * costs.seconds(batch, 0)
    return busy, prefilling + attending + total.decode / batch * (costs.seconds(batch, 0) - costs.seconds(1, 0))
