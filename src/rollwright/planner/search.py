"""Estimates every layout, simulates the most promising, and ranks those."""

import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

from rollwright.planner.costs import Cluster
from rollwright.planner.estimates import Estimate, Estimator
from rollwright.planner.inputs import PlanFile
from rollwright.planner.layouts import Allocation, Layout
from rollwright.planner.measuring import Question
from rollwright.planner.simulation import ModelledRuntime, simulate
from rollwright.planner.workload import workload_of
from rollwright.types.errors import SettingsError
from rollwright.utils.machine import usable_cpus

# Work is counted in simulated turns, not seconds, so that a plan is the same on every machine.
_BUDGET, _MAX_WORK, _WORTH_PROCESSES = 1.3e6, 1e7, 1e5
_MAX_CANDIDATES, _MAX_GROUPS, _MAX_SECONDS = 12, 8192, 1e6
_TURNS_FOR_AN_EPISODE = 4
_MEASURED_STEPS, _MEASURED_WORK, _MAX_STEPS = 4, 10_000, 200
_BUSY, _HELD_UP, _TIE = 0.85, 0.6, 1.03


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
        estimate, sampling = self.candidate.estimate, max(self.samplers_busy.values())
        shared = self.candidate.cluster.devices != "apart"
        if not shared and self.learner_busy > _BUSY:
            return "learner"
        held_up = estimate.slowest_episode / (self.candidate.max_lag + 1) > _HELD_UP * self.seconds
        if held_up and not (shared and self.learner_busy > 1 - _HELD_UP):
            return "environments" if 2 * estimate.its_waits > estimate.slowest_episode else "long replies"
        return "learner" if self.learner_busy > sampling else "samplers"


@dataclass(frozen=True)
class Ranking:
    question: Question
    outcomes: list[Simulated]
    """The fastest first."""
    estimated: int

    @property
    def best(self) -> Simulated:
        """Staleness is worth having only for a clear gain."""
        close = [outcome for outcome in self.outcomes if outcome.seconds <= _TIE * self.outcomes[0].seconds]
        return min(close, key=lambda outcome: outcome.candidate.max_lag)


def search(question: Question) -> Ranking:
    file = question.file
    if (groups := (file.groups_per_step + file.spare_groups) * (max(file.max_lag) + 1)) > _MAX_GROUPS:
        raise _too_large(f"{groups} groups would be under way at once, and the most is {_MAX_GROUPS}")
    _check_work(file, turns=0)
    estimator = Estimator(file)
    _check_work(file, estimator.turns)
    candidates = list(all_candidates(question, estimator))
    if not (timely := [candidate for candidate in candidates if candidate.estimate.seconds < _MAX_SECONDS]):
        raise SettingsError(
            f"A step would take about {min(each.estimate.seconds for each in candidates):.2g} s at best. "
            "Check the units: `tflops` are TFLOP/s, `bandwidth_gb` is GB/s, and times are in seconds."
        )
    chosen, work = list[Candidate](), 0.0
    for candidate in _by_promise(timely):
        more = _work(file, estimator.turns, candidate.max_lag)
        # Whatever the budget, both rankings get their favourites.
        if len(chosen) <= len(set(file.max_lag)) or (work + more <= _BUDGET and len(chosen) < _MAX_CANDIDATES):
            chosen.append(candidate)
            work += more
    chosen.sort(key=lambda candidate: -candidate.max_lag)  # The longest first, so that processes end together.
    run, workers = partial(outcome_of, file), min(usable_cpus(), len(chosen))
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
    site = Allocation(file.hardware, file.model, max(task.max_context for task in file.tasks))
    for layout in site.layouts():
        yield from with_lags(layout, cluster := site.cluster(layout), site.price(layout))
        pins = {task: max(shares, key=shares.__getitem__) for task, shares in estimator.shares(cluster).items()}
        if len(cluster.pools) > 1 and set(pins.values()) == set(cluster.pools):
            yield from with_lags(replace(layout, pins=pins), replace(cluster, pins=pins), site.price(layout))


def outcome_of(file: PlanFile, candidate: Candidate) -> Simulated:
    cluster, lag = candidate.cluster, candidate.max_lag
    runtime, count = ModelledRuntime(cluster, workload_of(file.tasks)), lag + 1 + candidate.measured_steps
    steps = simulate(runtime, file.weights, file, max_lag=lag, steps=count, drains=False)
    first, last = steps[lag], steps[-1]
    seconds, placed = max(last.ended - first.ended, 1e-9), last.placed - first.placed
    totals = {task: sum(placed[task, pool] for pool in cluster.pools) for task in file.weights}
    return Simulated(
        candidate,
        seconds / candidate.measured_steps,
        (last.learner_seconds - first.learner_seconds) / seconds,
        {
            name: min((last.sampler_seconds[name] - first.sampler_seconds[name]) / seconds / pool.replicas, 1.0)
            for name, pool in cluster.pools.items()
        },
        {
            task: {pool: placed[task, pool] / total for pool in cluster.pools if placed[task, pool]}
            for task, total in totals.items()
        },
    )


def _by_promise(candidates: Sequence[Candidate]) -> Iterator[Candidate]:
    """The fastest at each lag, the cheapest of all and the fastest with pins; then the second of each, and so on."""
    by_time = sorted(candidates, key=lambda each: each.estimate.seconds)
    lags = sorted({each.max_lag for each in candidates}, reverse=True)
    lines = [[each for each in by_time if each.max_lag == lag] for lag in lags]
    lines.append(sorted(candidates, key=lambda each: each.estimate.seconds * each.price))
    lines.append([each for each in by_time if each.cluster.pins])
    return iter({id(each): each for row in zip_longest(*lines) for each in row if each}.values())


def _step_work(file: PlanFile, turns: float) -> float:
    episodes = (file.groups_per_step + file.spare_groups) * (file.group_size + file.spare_episodes)
    return turns + _TURNS_FOR_AN_EPISODE * episodes


def _measured_steps(file: PlanFile, turns: float, max_lag: int) -> int:
    """Steps come in waves of `max_lag + 1`, so whole waves are measured. The first is not."""
    work = _step_work(file, turns)
    wanted = min(max(_MEASURED_WORK / work, _MEASURED_STEPS if work < 3 * _MEASURED_WORK else 2), _MAX_STEPS)
    return -int(-wanted // (max_lag + 1)) * (max_lag + 1)


def _work(file: PlanFile, turns: float, max_lag: int) -> float:
    return _step_work(file, turns) * (max_lag + 1 + _measured_steps(file, turns, max_lag) + max_lag / 2)


def _check_work(file: PlanFile, turns: float) -> None:
    if (work := sum(_work(file, turns, lag) for lag in set(file.max_lag))) > _MAX_WORK:
        raise _too_large(f"it takes {work / _MAX_WORK:.2g} times the most turns that a plan may play")


def _too_large(cause: str) -> SettingsError:
    return SettingsError(
        f"This is too large to simulate: {cause}. Try fewer or smaller values of `max_lag`, or plan a part of the "
        "cluster, with the same part of `groups_per_step`."
    )
