"""A training script with no `__main__` guard. It plays each of its cases in a real worker, and prints the results."""

import functools
import importlib
import json
import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import NewType

from workers.rig import Rig, job, task

Number = NewType("Number", int)
CALLS, OFFSET = [], 0
METHODS = ("fork", "spawn", "forkserver")


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.lru_cache(maxsize=1, typed=True)
def noted(value):
    """Notes its calls."""
    CALLS.append(value)


@functools.singledispatch
def kind(value):
    return "other"


@kind.register
def _(value: int):
    return "whole"


@dataclass(frozen=True)
class Square:
    side: int

    @functools.cached_property
    def area(self):
        return self.side**2

    @staticmethod
    @functools.cache
    def corners():
        return 4

    @functools.singledispatchmethod
    def scaled(self, by):
        return self.side * by


@dataclass
class OnlyInExamples:
    n: int

    @functools.cached_property
    def double(self):
        return 2 * self.n


def set_offset(offset):
    global OFFSET
    OFFSET = offset


def grow(square):
    return Square(square.side + OFFSET)


def same(value):
    return value


def caches(example):
    for value in (1, 1, 1.0, 1):
        noted(value)
    square = Square(3)
    return {
        "cache": [fibonacci(80), fibonacci.cache_info().misses],
        "lru_cache": [len(CALLS), noted.__name__, noted.__doc__],
        "singledispatch": [kind(1), kind("a"), square.scaled(2)],
        "class": [square.area, Square.corners(), Number(5), example["object"].double],
        "pickle": pickle.loads(pickle.dumps(square)) == square,
    }


def pool(example):
    context = multiprocessing.get_context(example["method"])
    with ProcessPoolExecutor(1, context, set_offset, (10,)) as processes:
        grown = list(processes.map(grow, [Square(1), Square(2)]))
        returned = processes.submit(same, example["object"]).result()
        return [grown == [Square(11), Square(12)], processes.submit(fibonacci, 10).result(), returned.double]


def arguments(example):
    return sys.argv


def wait_for_all(example):
    barrier = vars(threading).setdefault("barrier", threading.Barrier(example["of"]))
    barrier.wait(60)


def circular(example):
    wait_for_all(example)
    if example["module"] == "left":
        import left as module
    else:
        module = importlib.import_module("right")
    return module.other_name()


def replaced(example):
    wait_for_all(example)
    import lazy

    return lazy.VALUE


def threaded(example):
    wait_for_all(example)
    import starts_a_thread

    return starts_a_thread.FOUND


def absent(example):
    import absent_module

    return absent_module


def agent(policy, example, cases=(caches, pool, arguments, circular, replaced, threaded, absent)):
    policy.notes["result"] = {case.__name__: case for case in cases}[example["case"]](example)
    return 1.0


with Rig() as rig:
    # Each task has its own copy of the script's functions.
    agents = rig.agents(task("first", agent), task("second", agent), task("file", "in_file.py:agent"))
    rounds = [
        [job("caches", "first", case="caches", object=OnlyInExamples(4)), job("argv", "first", case="arguments")],
        [job(method, "second", case="pool", method=method, object=OnlyInExamples(4)) for method in METHODS],
        [job("file", "file"), job("absent", "first", case="absent")],
        [job(name, "first", case="circular", module=name, of=6) for name in ("left", "right")]
        + [job(f"{case} {n}", "first", case=case, of=6) for case in ("replaced", "threaded") for n in (1, 2)],
    ]
    played = 0
    for jobs in rounds:
        for each in jobs:
            agents.start_rollout(each, "model")
        played += len(jobs)
        events = rig.scored(played)
    print(json.dumps({name: each.episode.reason or each.episode.info["result"] for name, each in events.items()}))
