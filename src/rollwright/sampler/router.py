"""Decides which sampler serves each group. A state machine with no I/O.

Invariant: a group keeps its sampler until that one leaves, and a pinned task runs only on its pool or a fallback of it.

A step's groups arrive one by one, and the best pool for the first depends on the rest. So the router plans for the
groups in flight together with those that earlier bursts lead it to expect, and each group fills a slot in that plan.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from rollwright.sampler.balancing import Demand, PoolAssignment, Speeds, Work, episode_seconds

# A plan stands until this share of the groups in flight has come or gone.
_REPLAN_AFTER = 1 / 16
# A task's work is a moving mean over at least this many groups.
_WORK_MEMORY_GROUPS = 8


@dataclass
class _TaskLoad:
    episodes: int = 1
    """In its latest group."""
    in_flight: Counter[str] = field(default_factory=Counter)
    """Its groups in flight, by pool."""
    expected: float = 0.0
    """Its groups in flight when a burst ends."""
    work: Work | None = None
    """Of one episode."""
    measured: int = 0
    """How many finished groups `work` comes from."""


@dataclass
class _SamplerLoad:
    pool: str
    groups: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The task and the number of episodes of each."""
    episodes: int = 0
    batch: int = 0
    """The most episodes that it has had since its last report."""
    seconds: float = 0.0
    """The work of its groups."""


class Router:
    def __init__(self, pins: Mapping[str, str], fallbacks: Mapping[str, str]) -> None:
        """`pins` gives a task's pool, and `fallbacks` the pool that stands in for one that is down."""
        self._pins = dict(pins)
        self._fallbacks = dict(fallbacks)
        self._samplers: dict[str, _SamplerLoad] = {}
        self._pools: dict[str, dict[str, _SamplerLoad]] = {}
        self._sampler_of: dict[str, str] = {}
        self._tasks: dict[str, _TaskLoad] = {}
        self._speeds = Speeds()
        self._plan: dict[str, dict[str, int]] = {}
        """Groups by task and pool. A task is left out until its work and the speeds have been measured."""
        self._episode_seconds: dict[tuple[str, str], float] = {}
        self._changes = math.inf
        """Groups that have come or gone since the last plan. Infinite if the samplers have changed."""
        self._released = 0
        self._in_burst = False
        """Whether a group has been assigned since one was last released."""

    def join(self, sampler: str, pool: str) -> None:
        """A sampler that was already here has started again, and so has lost its groups."""
        self.leave(sampler)
        self._samplers[sampler] = self._pools.setdefault(pool, {})[sampler] = _SamplerLoad(pool)
        self._changes = math.inf

    def leave(self, sampler: str) -> None:
        """Its groups get another sampler when they are next assigned."""
        if sampler in self._samplers:
            for group in self.groups_of(sampler):
                self._remove(group)
            pool = self._samplers.pop(sampler).pool
            del self._pools[pool][sampler]
            if not self._pools[pool]:
                del self._pools[pool]
            self._changes = math.inf

    def assign(self, group: str, task: str, episodes: int) -> str | None:
        """The group's sampler. None while no sampler that the task may use is up."""
        if group in self._sampler_of:
            return self._sampler_of[group]
        if not self._allowed(task):
            return None
        state = self._tasks.setdefault(task, _TaskLoad())
        state.episodes = episodes
        self._in_burst = True
        self._changes += 1
        unplanned = self._plan and state.work and task not in self._plan
        if unplanned or self._changes > _REPLAN_AFTER * len(self._sampler_of):
            self._replan(arriving=task)
        pool = self._choose_pool(task)
        name, sampler = min(self._pools[pool].items(), key=lambda item: (item[1].seconds, item[1].episodes))
        self._sampler_of[group] = name
        sampler.groups[group] = (task, episodes)
        self._count(sampler, task, episodes, +1)
        return name

    def release(self, group: str) -> None:
        """Called when a group has ended. The first release after a burst shows how large that burst was."""
        if group not in self._sampler_of:
            return
        if self._in_burst:
            self._in_burst = False
            memory = 0.5 if any(task.expected for task in self._tasks.values()) else 0.0
            for task in self._tasks.values():
                task.expected = memory * task.expected + (1 - memory) * task.in_flight.total()
        self._remove(group)
        self._released += 1
        self._changes += 1

    def groups_of(self, sampler: str) -> list[str]:
        """The groups that are assigned to a sampler. It has none once it has left."""
        return list(self._samplers[sampler].groups) if sampler in self._samplers else []

    def observe_task(self, task: str, prefill_tokens: float, decode_tokens: float, episodes: int) -> None:
        """The work of a finished group, as `group_work` counts it."""
        if episodes <= 0 or not decode_tokens:
            return  # It failed before it sampled, which says nothing about the task.
        state = self._tasks.setdefault(task, _TaskLoad())
        state.measured += 1
        # Short groups finish first, so the mean must span a whole burst.
        rate = 1 / min(state.measured, max(_WORK_MEMORY_GROUPS, state.expected))
        pairs = zip(state.work or (0.0, 0.0), (prefill_tokens, decode_tokens), strict=True)
        state.work = Work(*(old + rate * (tokens / episodes - old) for old, tokens in pairs))

    def observe_sampler(self, sampler: str, busy_seconds: float, prefill_tokens: float, decode_tokens: float) -> None:
        """What it did since its last report. Counters that went backwards, as after a restart, are ignored."""
        state = self._samplers.get(sampler)
        if state is None:
            return
        work = Work(prefill_tokens, decode_tokens)
        if state.batch and busy_seconds and all(0 <= value < math.inf for value in (busy_seconds, *work)):
            self._speeds.observe(state.pool, busy_seconds, work, state.batch)
        state.batch = state.episodes

    def mapping(self) -> dict[str, dict[str, float]]:
        """The share of each task's groups that the latest plan gives to each pool that is up."""
        shares = {}
        for task in self._pins | self._tasks:
            allowed, planned = self._allowed(task), self._plan.get(task, {})
            weights = {pool: planned[pool] for pool in allowed if pool in planned}
            weights = weights or {pool: len(self._pools[pool]) for pool in allowed}
            shares[task] = {pool: weight / sum(weights.values()) for pool, weight in weights.items()}
        return shares

    def _allowed(self, task: str) -> list[str]:
        """The pools that are up and may run the task."""
        if task not in self._pins:
            return list(self._pools)
        pool = self._pins[task]
        tried = set()
        while pool not in self._pools:
            if pool in tried or pool not in self._fallbacks:
                return []
            tried.add(pool)
            pool = self._fallbacks[pool]
        return [pool]

    def _choose_pool(self, task: str) -> str:
        in_flight = self._tasks[task].in_flight
        if slots := self._plan.get(task):
            return min(slots, key=lambda pool: (in_flight[pool] + 1) / slots[pool])

        def crowding(pool: str) -> tuple[float, float]:
            """Without measurements, spread the load, and show each pool every task."""
            samplers = self._pools[pool].values()
            return sum(sampler.episodes for sampler in samplers) / len(samplers), in_flight[pool] / len(samplers)

        return min(self._allowed(task), key=crowding)

    def _replan(self, arriving: str) -> None:
        sizes = {pool: len(samplers) for pool, samplers in self._pools.items()}
        expected = sum(task.expected for task in self._tasks.values())
        self._speeds.age(self._released / max(expected, 1), sizes)
        self._changes = self._released = 0
        self._plan = {}
        measured = [task.work for task in self._tasks.values() if task.work]
        speeds = self._speeds.fit(sizes) if measured else {}
        if not speeds:
            return
        usual = Work(*map(fmean, zip(*measured, strict=True)))
        demands = {}
        for name, groups in self._forecast(arriving).items():
            task, allowed = self._tasks[name], self._allowed(name)
            for pool, speed in speeds.items():
                self._episode_seconds[name, pool] = episode_seconds(task.work or usual, speed)
            if groups and allowed and task.work:
                pool_if_pinned = allowed[0] if name in self._pins else None
                demands[name] = Demand(groups, task.episodes, task.work, pool_if_pinned)
        placed = PoolAssignment(demands, speeds, sizes).groups
        self._plan = {task: {pool: placed[pool][task] for pool in sizes if placed[pool][task]} for task in demands}
        for sampler in self._samplers.values():
            assigned = sampler.groups.values()
            sampler.seconds = sum(size * self._episode_seconds[task, sampler.pool] for task, size in assigned)

    def _forecast(self, arriving: str) -> dict[str, int]:
        """Each task's groups in flight once this burst has ended.

        A burst has about its usual size, so more of one task than expected means less of the others.
        """
        have = {name: task.in_flight.total() + (name == arriving) for name, task in self._tasks.items()}
        missing = {name: max(task.expected - have[name], 0.0) for name, task in self._tasks.items()}
        room = max(sum(task.expected for task in self._tasks.values()) - sum(have.values()), 0.0)
        share = room / (sum(missing.values()) or 1.0)
        return {name: have[name] + round(share * missing[name]) for name in have}

    def _remove(self, group: str) -> None:
        sampler = self._samplers[self._sampler_of.pop(group)]
        self._count(sampler, *sampler.groups.pop(group), -1)

    def _count(self, sampler: _SamplerLoad, task: str, episodes: int, sign: int) -> None:
        """Adds a group to the loads or, with a `sign` of -1, takes it off."""
        self._tasks[task].in_flight[sampler.pool] += sign
        sampler.episodes += sign * episodes
        sampler.batch = max(sampler.batch, sampler.episodes)
        sampler.seconds += sign * episodes * self._episode_seconds.get((task, sampler.pool), 0.0)
