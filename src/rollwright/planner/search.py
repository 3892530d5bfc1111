"""Lists the ways to divide the hardware, estimates each, simulates the most promising, and ranks those."""

import math
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product, zip_longest
from typing import NamedTuple

from rollwright.planner.costs import Cluster, ModelledPool, Roofline
from rollwright.planner.estimates import Estimate, Estimator
from rollwright.planner.inputs import Hardware, Model, PlanFile
from rollwright.planner.measuring import Question
from rollwright.planner.simulation import ModelledRuntime, simulate
from rollwright.planner.workload import workload_of
from rollwright.types.errors import SettingsError
from rollwright.utils.machine import usable_cpus

_DIVISORS = (1, 2, 4)
"""A layout uses all of each kind of GPU, a half or a quarter. A smaller cluster is slower, but often cheaper."""

# Work is counted in simulated turns, not seconds, so that a plan is the same on every machine.
_BUDGET = 1.3e6
_MAX_WORK = 1e7
_WORTH_PROCESSES = 1e5
_TURNS_FOR_AN_EPISODE = 4
"""What starting and ending an episode costs."""
_MEASURED_WORK = 10_000
"""Small steps are measured until they add up to this."""
_MEASURED_STEPS = 4
_MAX_STEPS = 200
_MAX_CANDIDATES = 12
_MAX_GROUPS = 8192
_MAX_SECONDS = 1e6

_BUSY = 0.85
"""A learner that is busy for this share of a step is the bottleneck."""
_HELD_UP = 0.6
"""So is the slowest episode, if it explains this share of a step."""
_TIE = 1.03


class Samplers(NamedTuple):
    kind: str
    replicas: int
    gpus: int
    """Of each replica."""


@dataclass(frozen=True)
class Layout:
    """One way to divide the hardware between the learner and sampler pools."""

    learner: str
    """The kind of its GPUs."""
    ranks: int
    samplers: tuple[Samplers, ...]
    takes_turns: bool = False
    pins: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def gpus(self) -> dict[str, int]:
        """How many of each kind it uses."""
        used = {kind: replicas * gpus for kind, replicas, gpus in self.samplers}
        beside_learner = 0 if self.takes_turns else used.get(self.learner, 0)
        return used | {self.learner: self.ranks + beside_learner}


class Allocation:
    """The layouts in which a model fits on some hardware, with their costs and prices."""

    def __init__(self, hardware: Mapping[str, Hardware], model: Model, context: int, optimizer: str = "adamw") -> None:
        self.hardware = hardware
        self._context = context
        self.rooflines = {kind: Roofline(model, gpu, optimizer) for kind, gpu in hardware.items()}
        self._sizes = {kind: roofline.tensor_parallel_sizes(context) for kind, roofline in self.rooflines.items()}

    def layouts(self) -> list[Layout]:
        if layouts := list(dict.fromkeys([*self._apart(), *self._taking_turns()])):
            return layouts
        if not any(self._sizes.values()):
            cause = f"no node's GPUs hold a sampler's weights and the cache for {self._context} tokens"
        else:
            needs = (
                f"{self.rooflines[kind].learner_bytes(gpu.count, self._context) / 1e9:.3g} GB "
                f"on each of {gpu.count} {kind}, where {self.rooflines[kind].memory / 1e9:.3g} GB can be used"
                for kind, gpu in self.hardware.items()
            )
            cause = f"a learner and a sampler do not both fit. The learner alone would need {', or '.join(needs)}"
        raise SettingsError(
            f"There is no plan: {cause}. Add GPUs or memory, lower the tasks' `max_context`, or take a smaller model."
        )

    def cluster(self, layout: Layout) -> Cluster:
        pools = {kind: ModelledPool(count, self.rooflines[kind].sampler(gpus)) for kind, count, gpus in layout.samplers}
        learner = self.rooflines[layout.learner].learner(layout.ranks)
        return Cluster(
            learner=learner, pools=pools, pins=layout.pins, devices="turns" if layout.takes_turns else "apart"
        )

    def price(self, layout: Layout) -> float:
        """For an hour."""
        return sum(count * self.hardware[kind].price for kind, count in layout.gpus.items())

    def _apart(self) -> Iterator[Layout]:
        """The learner has GPUs of its own. Samplers have the rest of every kind or of one, in a few sizes."""
        usable = [kind for kind, sizes in self._sizes.items() if sizes]
        choices = [usable, *([kind] for kind in usable)]
        for learner, divisor, kinds in product(self.hardware, _DIVISORS, choices):
            for ranks, doublings in product(self._ranks(learner, self.hardware[learner].count // divisor), range(4)):
                samplers = []
                for kind in kinds:
                    free = self.hardware[kind].count // divisor - (ranks if kind == learner else 0)
                    if sizes := [gpus for gpus in self._sizes[kind][: doublings + 1] if gpus <= free]:
                        samplers.append(Samplers(kind, free // sizes[-1], sizes[-1]))
                if samplers:
                    yield Layout(learner, ranks, tuple(samplers))

    def _taking_turns(self) -> Iterator[Layout]:
        """On one machine only, since Ray gives each worker GPUs of its own."""
        for (kind, gpu), divisor in product(self.hardware.items(), _DIVISORS):
            count = gpu.count // divisor
            if 0 < count <= gpu.per_node and self.rooflines[kind].learner_fits(count, self._context):
                for gpus in (gpus for gpus in self._sizes[kind] if gpus <= count):
                    yield Layout(kind, count, (Samplers(kind, count // gpus, gpus),), takes_turns=True)

    def _ranks(self, kind: str, most: int) -> list[int]:
        """The learner sizes to try: in steps of about 1.4 times, and in whole nodes beyond one."""
        node = self.hardware[kind].per_node
        counts = {factor << power for power in range(most.bit_length()) for factor in (1, 3)} | {most, most * 7 // 8}
        rounded = {count if count <= node else count // node * node for count in counts if 0 < count <= most}
        return [ranks for ranks in sorted(rounded) if self.rooflines[kind].learner_fits(ranks, self._context)]


@dataclass(frozen=True)
class Candidate:
    layout: Layout | None
    """None is the measured run's own device."""
    cluster: Cluster
    max_lag: int
    price: float
    estimate: Estimate
    measured_steps: int


@dataclass(frozen=True)
class Simulated:
    candidate: Candidate
    seconds: float
    learner_busy: float
    samplers_busy: Mapping[str, float]
    mapping: Mapping[str, Mapping[str, float]]

    @property
    def cost(self) -> float:
        return self.seconds * self.candidate.price / 3600

    @property
    def bottleneck(self) -> str:
        estimate = self.candidate.estimate
        sampling = max(self.samplers_busy.values())
        shared = self.candidate.cluster.devices != "apart"
        if not shared and self.learner_busy > _BUSY:
            return "learner"
        held_up = estimate.slowest_episode / (self.candidate.max_lag + 1) > _HELD_UP * self.seconds
        if held_up and not (shared and self.learner_busy > 1 - _HELD_UP):
            return "environments" if 2 * estimate.slowest_waits > estimate.slowest_episode else "long replies"
        return "learner" if self.learner_busy > sampling else "samplers"


@dataclass(frozen=True)
class Ranking:
    question: Question
    outcomes: list[Simulated]
    """The fastest first."""
    estimated: int
    """How many candidates there were."""

    @property
    def best(self) -> Simulated:
        """Staleness is worth having only for a clear gain."""
        close = [outcome for outcome in self.outcomes if outcome.seconds <= _TIE * self.outcomes[0].seconds]
        return min(close, key=lambda outcome: outcome.candidate.max_lag)


def search(question: Question) -> Ranking:
    file = question.file
    groups = (file.groups_per_step + file.spare_groups) * (max(file.max_lag) + 1)
    if groups > _MAX_GROUPS:
        raise _too_large(f"{groups} groups would be under way at once, and the most is {_MAX_GROUPS}")
    _check_work(file, turns=0)
    estimator = Estimator(file)
    _check_work(file, estimator.turns)
    candidates = list(all_candidates(question, estimator))
    timely = [candidate for candidate in candidates if candidate.estimate.seconds < _MAX_SECONDS]
    if not timely:
        raise SettingsError(
            f"A step would take about {min(each.estimate.seconds for each in candidates):.2g} s at best. "
            "Check the units: `tflops` are TFLOP/s, `bandwidth_gb` is GB/s, and times are in seconds."
        )
    chosen: list[Candidate] = []
    work = 0.0
    for candidate in _best_first(timely):
        more = _work(file, estimator.turns, candidate.max_lag)
        # Whatever the budget, both rankings get their favourites.
        if len(chosen) <= len(set(file.max_lag)) or (work + more <= _BUDGET and len(chosen) < _MAX_CANDIDATES):
            chosen.append(candidate)
            work += more
    chosen.sort(key=lambda candidate: -candidate.max_lag)  # The longest first, so that processes end together.
    run = partial(outcome_of, file)
    workers = min(usable_cpus(), len(chosen))
    if work < _WORTH_PROCESSES or workers == 1:
        outcomes = list(map(run, chosen))
    else:
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            outcomes = list(pool.map(run, chosen))
    return Ranking(question, sorted(outcomes, key=lambda outcome: outcome.seconds), len(candidates))


def all_candidates(question: Question, estimator: Estimator) -> Iterator[Candidate]:
    file = question.file
    steps = {lag: _measured_steps(file, estimator.turns, lag) for lag in file.max_lag}

    def with_lags(layout: Layout | None, cluster: Cluster, price: float) -> list[Candidate]:
        estimate = partial(estimator.estimate, cluster, estimator.shares(cluster))
        return [Candidate(layout, cluster, lag, price, estimate(lag), count) for lag, count in steps.items()]

    if question.measured:
        yield from with_lags(None, question.measured, 0.0)
        return
    assert file.model
    allocation = Allocation(file.hardware, file.model, max(task.max_context for task in file.tasks), file.optimizer)
    for layout in allocation.layouts():
        cluster = allocation.cluster(layout)
        price = allocation.price(layout)
        yield from with_lags(layout, cluster, price)
        pins = {task: max(shares, key=shares.__getitem__) for task, shares in estimator.shares(cluster).items()}
        if len(cluster.pools) > 1 and set(pins.values()) == set(cluster.pools):
            yield from with_lags(replace(layout, pins=pins), replace(cluster, pins=pins), price)


def outcome_of(file: PlanFile, candidate: Candidate) -> Simulated:
    """Simulates a candidate. The first `max_lag + 1` steps fill the pipeline, and are not measured."""
    cluster, lag = candidate.cluster, candidate.max_lag
    runtime = ModelledRuntime(cluster, workload_of(file.tasks))
    steps = simulate(runtime, file.weights, file, max_lag=lag, steps=lag + 1 + candidate.measured_steps, drains=False)
    first, last = steps[lag], steps[-1]
    seconds = max(last.ended - first.ended, 1e-9)
    samplers_busy = {
        name: min((last.sampler_seconds[name] - first.sampler_seconds[name]) / seconds / pool.replicas, 1.0)
        for name, pool in cluster.pools.items()
    }
    placed = last.placed - first.placed
    mapping = {}
    for task in file.weights:
        total = sum(placed[task, pool] for pool in cluster.pools)
        mapping[task] = {pool: placed[task, pool] / total for pool in cluster.pools if placed[task, pool]}
    learner_busy = (last.learner_seconds - first.learner_seconds) / seconds
    return Simulated(candidate, seconds / candidate.measured_steps, learner_busy, samplers_busy, mapping)


def _best_first(candidates: Sequence[Candidate]) -> Iterator[Candidate]:
    """The fastest at each lag, the cheapest of all and the fastest with pins; then the second of each, and so on."""
    by_time = sorted(candidates, key=lambda each: each.estimate.seconds)
    lags = sorted({each.max_lag for each in candidates}, reverse=True)
    rankings = [[each for each in by_time if each.max_lag == lag] for lag in lags]
    rankings.append(sorted(candidates, key=lambda each: each.estimate.seconds * each.price))
    rankings.append([each for each in by_time if each.cluster.pins])
    interleaved = (each for row in zip_longest(*rankings) for each in row if each)
    return iter({id(each): each for each in interleaved}.values())  # Each once


def _step_work(file: PlanFile, turns: float) -> float:
    episodes = (file.groups_per_step + file.spare_groups) * (file.group_size + file.spare_episodes)
    return turns + _TURNS_FOR_AN_EPISODE * episodes


def _measured_steps(file: PlanFile, turns: float, max_lag: int) -> int:
    """Steps come in waves of `max_lag + 1`, so whole waves are measured. The first is not."""
    work = _step_work(file, turns)
    wanted = min(max(_MEASURED_WORK / work, _MEASURED_STEPS if work < 3 * _MEASURED_WORK else 2), _MAX_STEPS)
    return math.ceil(wanted / (max_lag + 1)) * (max_lag + 1)


def _work(file: PlanFile, turns: float, max_lag: int) -> float:
    return _step_work(file, turns) * (max_lag + 1 + _measured_steps(file, turns, max_lag) + max_lag / 2)


def _check_work(file: PlanFile, turns: float) -> None:
    work = sum(_work(file, turns, lag) for lag in set(file.max_lag))
    if work > _MAX_WORK:
        raise _too_large(f"it takes {work / _MAX_WORK:.2g} times the most turns that a plan may play")


def _too_large(cause: str) -> SettingsError:
    return SettingsError(
        f"This is too large to simulate: {cause}. Try fewer or smaller values of `max_lag`, or plan a part of the "
        "cluster, with the same part of `groups_per_step`."
    )
