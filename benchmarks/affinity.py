"""Simulated: automatic mapping of tasks to pools against every fixed mapping. Usage: affinity.py [--seeds N]

The router is the real one. The samplers are a model on virtual time: prefill takes a time per token and goes first, and
a decoding step takes a fixed time plus a time for each reply in the batch. One pool is slowed in prefill and the other
in decode. The router starts with no knowledge, so times are given with and without the first steps, in which it learns.
"""

import argparse
import heapq
import itertools
import random
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from rollwright.sampler.router import Router

POOLS = ("slow-prefill", "slow-decode")
GROUP_SIZE = 8
FIRST_STEPS = 3


@dataclass(frozen=True)
class Shape:
    turns: int
    observation: int
    reply: int
    pause: float
    """Seconds in the environment after each turn."""


MANY_TURNS = Shape(turns=10, observation=800, reply=12, pause=0.05)
LONG_REPLY = Shape(turns=1, observation=50, reply=1500, pause=0.0)
PROMPT = 300


@dataclass(frozen=True)
class Phase:
    groups: tuple[int, int] = (8, 8)
    """Of each task, in a step."""
    shapes: tuple[Shape, Shape] = (MANY_TURNS, LONG_REPLY)
    slowdowns: tuple[tuple[float, float], ...] = ((4, 1), (1, 4))
    """Of each pool, in prefill and in decode."""


@dataclass(frozen=True)
class Scenario:
    phases: tuple[Phase, ...] = (Phase(),)
    steps: int = 30
    samplers: tuple[int, int] = (2, 2)
    costs: tuple[float, float, float] = (5e-5, 2e-4, 4e-3)
    """Seconds for a prefill token, a decode token and a decoding step."""
    report_every: float = 1.0
    lag: int = 0
    shuffled: bool = False
    """A step's groups arrive in random order, and otherwise task by task."""


SCENARIOS = {
    "even mix": Scenario(),
    "even mix, max_lag 1": Scenario(lag=1, shuffled=True),
    "mostly many-turn": Scenario((Phase((14, 2)),), shuffled=True),
    "mostly long-reply": Scenario((Phase((2, 14)),), shuffled=True),
    "one sampler a pool, 4 groups": Scenario((Phase((2, 2)),), samplers=(1, 1)),
    "pools of 6 and 1": Scenario(samplers=(6, 1), shuffled=True),
    "slowed only 1.5 times": Scenario((Phase(slowdowns=((1.5, 1), (1, 1.5))),), shuffled=True),
    "batching gains nothing": Scenario(costs=(5e-5, 4e-4, 0), shuffled=True),
    "a larger batch costs nothing": Scenario(costs=(5e-5, 0, 8e-3), shuffled=True),
    "one report a step": Scenario(report_every=25.0, shuffled=True),
    "the mix shifts": Scenario((Phase((14, 2)), Phase((2, 14))), shuffled=True),
    "the tasks swap shapes": Scenario((Phase(), Phase(shapes=(LONG_REPLY, MANY_TURNS)))),
    "the pools swap speeds": Scenario((Phase(), Phase(slowdowns=((1, 4), (4, 1))))),
}


@dataclass
class Group:
    name: str
    task: str
    prefill: int = PROMPT
    decode: int = 0
    running: int = GROUP_SIZE


@dataclass
class Episode:
    group: Group
    turns: list[tuple[int, int]]
    """The tokens to prefill and to decode in each turn that is left."""
    pause: float


@dataclass
class Sampler:
    name: str
    pool: int
    waiting: list[Episode] = field(default_factory=list)
    decoding: list = field(default_factory=list)
    """A heap of replies, by the step at which they end."""
    steps: int = 0
    awake: bool = False
    unreported: tuple[float, int, int] = (0.0, 0, 0)


class Seconds(NamedTuple):
    whole: float
    after_first_steps: float


class Simulation:
    def __init__(self, scenario: Scenario, seed: int, pins: dict[str, str], *, measuring: bool = True) -> None:
        self.scenario, self.measuring, self.router = scenario, measuring, Router(pins, {})
        # Apart, so that every mapping is given the same episodes.
        self.workload, self.noise = random.Random(seed), random.Random(-1 - seed)
        self.now, self.events, self.order = 0.0, [], itertools.count()
        self.started = self.finished = 0
        self.phase = scenario.phases[0]
        self.samplers = {}
        for pool, count in enumerate(scenario.samplers):
            for name in (f"{POOLS[pool]}-{index}" for index in range(count)):
                self.samplers[name] = Sampler(name, pool)
                self.router.join(name, POOLS[pool])

    def run(self) -> Seconds:
        self.start_steps()
        self.after(self.scenario.report_every, self.report)
        first = self.run_through(FIRST_STEPS)
        whole = self.run_through(self.scenario.steps)
        return Seconds(whole, whole - first)

    def run_through(self, step: int) -> float:
        while self.finished < step * sum(self.phase.groups):
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
        return self.now

    def after(self, seconds: float, action, *arguments) -> None:
        heapq.heappush(self.events, (self.now + seconds, next(self.order), action, arguments))

    def start_steps(self) -> None:
        scenario = self.scenario
        while self.started < min(scenario.steps, self.finished // sum(self.phase.groups) + scenario.lag + 1):
            self.phase = scenario.phases[self.started * len(scenario.phases) // scenario.steps]
            tasks = [task for task, count in enumerate(self.phase.groups) for _ in range(count)]
            if scenario.shuffled:
                self.workload.shuffle(tasks)
            for index, task in enumerate(tasks):
                self.start_group(Group(f"{self.started}/{index}", "ab"[task]), self.phase.shapes[task])
            self.started += 1

    def start_group(self, group: Group, shape: Shape) -> None:
        sampler = self.samplers[self.router.assign(group.name, group.task, GROUP_SIZE)]
        size = self.workload.lognormvariate(0, 0.2)

        def about(tokens: int) -> int:
            return max(1, round(tokens * size * self.workload.lognormvariate(0, 0.3)))

        for index in range(GROUP_SIZE):
            turns = [(about(shape.observation), about(shape.reply)) for _ in range(shape.turns)]
            group.prefill += sum(prefill for prefill, _ in turns)
            group.decode += sum(decode for _, decode in turns)
            turns[0] = (turns[0][0] + PROMPT * (index == 0), turns[0][1])
            self.after(0.0, self.next_turn, sampler, Episode(group, turns, shape.pause))

    def next_turn(self, sampler: Sampler, episode: Episode) -> None:
        group = episode.group
        if episode.turns:
            sampler.waiting.append(episode)
            if not sampler.awake:
                sampler.awake = True
                self.after(0.0, self.work, sampler)
            return
        group.running -= 1
        if not group.running:
            self.router.release(group.name)
            if self.measuring:
                self.router.observe_task(group.task, group.prefill, group.decode, GROUP_SIZE)
            self.finished += 1
            self.start_steps()

    def work(self, sampler: Sampler) -> None:
        prefill = steps = 0
        if sampler.waiting:
            episode = sampler.waiting.pop(0)
            prefill, reply = episode.turns.pop(0)
            heapq.heappush(sampler.decoding, (sampler.steps + reply, next(self.order), episode))
        elif sampler.decoding:
            steps = min(sampler.decoding[0][0] - sampler.steps, 16)
        else:
            sampler.awake = False
            return
        decode = steps * len(sampler.decoding)
        in_prefill, in_decode = self.phase.slowdowns[sampler.pool]
        prefill_token, decode_token, step = self.scenario.costs
        seconds = in_prefill * prefill_token * prefill + in_decode * (decode_token * decode + step * steps)
        seconds *= self.noise.uniform(0.7, 1.3)
        self.after(seconds, self.worked, sampler, steps, (seconds, prefill, decode))

    def worked(self, sampler: Sampler, steps: int, done: tuple[float, int, int]) -> None:
        sampler.steps += steps
        sampler.unreported = tuple(old + new for old, new in zip(sampler.unreported, done, strict=True))
        while sampler.decoding and sampler.decoding[0][0] <= sampler.steps:
            episode = heapq.heappop(sampler.decoding)[2]
            self.after(episode.pause, self.next_turn, sampler, episode)
        self.work(sampler)

    def report(self) -> None:
        for sampler in self.samplers.values():
            if self.measuring:
                self.router.observe_sampler(sampler.name, *sampler.unreported)
            sampler.unreported = (0.0, 0, 0)
        self.after(self.scenario.report_every, self.report)


def best_fixed(scenario: Scenario, seed: int) -> Seconds:
    mappings = (dict(zip("ab", pools, strict=True)) for pools in itertools.product(POOLS, repeat=2))
    runs = [Simulation(scenario, seed, pins, measuring=False).run() for pins in mappings]
    return Seconds(*map(min, zip(*runs, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=Scenario.steps)
    arguments = parser.parse_args()
    print("Simulated time to finish, over that of the best fixed mapping")
    print(f"| Scenario | After step {FIRST_STEPS} | Its worst seed | Whole run | Even spread |\n|---|---|---|---|---|")
    for name, scenario in SCENARIOS.items():
        scenario, later, whole, spread = replace(scenario, steps=arguments.steps), [], [], []
        for seed in range(arguments.seeds):
            best, automatic = best_fixed(scenario, seed), Simulation(scenario, seed, {}).run()
            later.append(automatic.after_first_steps / best.after_first_steps)
            whole.append(automatic.whole / best.whole)
            spread.append(Simulation(scenario, seed, {}, measuring=False).run().whole / best.whole)
        figures = fmean(later), max(later), fmean(whole), fmean(spread)
        print(f"| {name} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
