"""The functions of a training script behave in a worker as they do in the script."""

import asyncio
import functools
import importlib
import json
import os
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rollwright import SettingsError
from rollwright.algorithms.algorithm import Objective
from rollwright.algorithms.components import Component
from rollwright.learner.messages import pack_objective, unpack_objective
from rollwright.rollout import loop_watch
from rollwright.rollout.attempt import Attempt, current
from rollwright.rollout.task_code import load_code
from rollwright.workers.pickling import dumps, pack_task, unpack_task
from workers.rig import PATIENCE, Rig, chat_spec, job, task

SCRIPT = str(Path(__file__).with_name("script.py"))
ARGUMENTS = ["--name", "two words", "é"]
# Either module can be imported first. Imported at once, one import returns while the other module is incomplete.
CIRCULAR = """
import time
time.sleep(0.1)
import {other}
time.sleep(0.1)
NAME = __name__
def other_name():
    return {other}.NAME
"""
FILES = {
    "in_file.py": """
import multiprocessing, sys
from typing import NamedTuple
ARGUMENTS = sys.argv[1:]
class Pair(NamedTuple):
    n: int
    arguments: list
def pair(n):
    return Pair(n, ARGUMENTS)
def agent(policy, example):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        (result,) = pool.map_async(pair, [7]).get(100)
    policy.notes["result"] = [isinstance(result, Pair), *result]
    return 1.0
""",
    "left.py": CIRCULAR.format(other="right"),
    "right.py": CIRCULAR.format(other="left"),
    "lazy.py": "import sys, time, types\ntime.sleep(0.1)\nsys.modules[__name__] = types.SimpleNamespace(VALUE=5)",
    "starts_a_thread.py": """
import threading
FOUND = []
thread = threading.Thread(target=lambda: FOUND.append(__import__("colorsys").__name__))
thread.start()
thread.join(30)
FOUND = list(FOUND)
""",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[1]), *sys.path])
    command, environment = [sys.executable, SCRIPT, *ARGUMENTS], {**os.environ, "PYTHONPATH": path}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_decorators_of_functools_work(results):
    assert results["caches"] == {
        "cache": [23416728348467685, 81],
        "lru_cache": [3, "noted", "Notes its calls."],
        "singledispatch": ["whole", "other", 6],
        "class": [9, 4, 5, 8],
        "pickle": True,
    }


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_process_pool_has_the_scripts_functions_classes_and_globals(results, method):
    assert results[method] == [True, 55, 8]


def test_a_process_pool_has_the_code_of_a_named_file(results):
    assert results["file"] == [True, 7, ARGUMENTS]


def test_an_agent_sees_the_scripts_arguments(results):
    assert results["argv"] == [SCRIPT, *ARGUMENTS]


def test_agents_that_import_at_the_same_moment_get_whole_modules(results):
    assert (results["left"], results["right"]) == ("right", "left")
    assert results["replaced 1"] == results["replaced 2"] == 5
    assert results["threaded 1"] == results["threaded 2"] == ["colorsys"]


def test_a_failed_import_shows_only_the_users_frames(results):
    assert results["absent"].endswith("    import absent_module\nModuleNotFoundError: No module named 'absent_module'")


def test_an_import_that_hangs_does_not_hold_up_the_others_for_ever(monkeypatch):
    monkeypatch.setattr(loop_watch, "_LONGEST_TURN_SECONDS", 0.0)
    lock, begun, released = loop_watch._ImportLock(), threading.Event(), threading.Event()

    def in_episode(load):
        current.set(Attempt())
        return lock.run(load)

    hung = threading.Thread(target=in_episode, args=(lambda: begun.set() or released.wait(PATIENCE),))
    hung.start()
    begun.wait(PATIENCE)
    with ThreadPoolExecutor() as threads:
        assert threads.submit(in_episode, hung.is_alive).result()
    released.set()
    hung.join()


def test_a_slow_import_neither_blocks_the_event_loop_nor_uses_up_a_neighbours_time(tmp_path, monkeypatch):
    """The import ends only after a coroutine has imported, and has then outlived the timeout of a waiting thread."""
    (tmp_path / "gated.py").write_text(
        "import sys\nwhile 'opens_gate' not in sys.modules: __import__('time').sleep(0.01)"
    )
    for name in ("in_thread", "on_loop", "opens_gate"):
        (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def slow(policy, example):
        __import__("gated")
        return 1.0

    def in_thread(policy, example):
        while "gated" not in sys.modules:
            time.sleep(0.01)
        __import__("in_thread")
        return 1.0

    async def on_loop(policy, example):
        while "gated" not in sys.modules:
            await asyncio.sleep(0.01)
        __import__("on_loop")
        await asyncio.sleep(1.5)
        __import__("opens_gate")
        return 1.0

    tasks = [task("slow", slow), task("in_thread", in_thread, timeout=1), task("on_loop", on_loop, timeout=10)]
    with Rig() as rig:
        agents = rig.agents(*tasks)
        for each in tasks:
            agents.start_rollout(job(each.name, each.name), "model")
        assert [event.episode.reason for event in rig.scored(3).values()] == [None] * 3
        assert len(rig.processes) == 1


def test_a_cached_function_goes_by_name_only_if_it_can_be_imported():
    assert pickle.loads(dumps(chat_spec)) is chat_spec
    local = pickle.loads(dumps(functools.lru_cache(maxsize=3)(lambda n: n + 1)))
    assert local(1) == 2 and local.cache_info().maxsize == 3


def test_a_loss_can_use_a_cached_function():
    scale = functools.cache(lambda: 3)
    objective = Objective(loss=Component("own", lambda batch: scale() * batch))
    assert unpack_objective(pack_objective(objective)).loss.code(2) == 6


def test_an_object_that_only_has_a_name_in_the_script_is_refused_with_the_fix(monkeypatch):
    class Named:
        __module__ = "__main__"

        def __reduce__(self):
            return "only_named"

    named = Named()
    with monkeypatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "only_named", named, raising=False)
        packed = pack_task(task("a", lambda policy, example: named))
    with pytest.raises(SettingsError, match=r"only_named.*file\.py:name"):
        unpack_task(packed)


def test_a_worker_that_starts_after_an_edit_runs_the_code_that_the_run_began_with(tmp_path, monkeypatch):
    files = {
        "pinned_file.py": "import pinned_helper\ndef agent(policy, example):\n    return 1 + pinned_helper.score()",
        "pinned_helper.py": "def score():\n    from pinned_package import late\n    return 10 + late.VALUE",
        "pinned_package/__init__.py": "",
        "pinned_package/late.py": "VALUE = 100",
        "pinned_own.py": "def agent(policy, example):\n    return 1",
        "pinned_lazy.py": "VALUE = 1",
    }
    (tmp_path / "pinned_package").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)

    def by_value(policy, example):
        import pinned_lazy

        return pinned_lazy.VALUE

    tasks = [
        task("file", f"{tmp_path}/pinned_file.py:agent"),
        task("module", importlib.import_module("pinned_own").agent),
        task("script", by_value),
        task("crash", lambda policy, example: os._exit(1), retries=0),
    ]
    load_code(tasks[0])
    with Rig() as rig:
        pool = rig.agents(*tasks)
        for name, text in files.items():
            (tmp_path / name).write_text(text.replace("1", "55"))
        pool.start_rollout(job("crash", "crash"), "")
        rig.scored(1)
        for name in ("file", "module", "script"):
            pool.start_rollout(job(name, name), "")
        events = rig.scored(4)
    assert [events[name].episode.reward for name in ("file", "module", "script")] == [111, 1, 1]
