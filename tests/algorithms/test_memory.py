import json
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from orchestrator.test_resume import killed_at
from rollwright import Task
from rollwright.rollout.task_code import load_code
from rollwright.store.run import Run
from rollwright.store.segments import SegmentWriter
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.memory import pack_memory, read_only_memory, unpack_memory
from rollwright.workers.jobs import StartRollout
from simulation.calm import calm, logged, task
from workers import rig


def remember(memory, episodes):
    memory.setdefault("groups", []).append(episodes[0].group)


def with_memory(memory, **settings):
    run = calm([task(held_out=[{"id": "h0"}, {"id": "h1"}])], **{"steps": 4, "groups_per_step": 2} | settings)
    tasks = [replace(each, memory=memory) for each in run.scenario.settings.tasks]
    run.scenario.settings = run.scenario.settings.model_copy(update={"tasks": tasks})
    return run


@pytest.mark.parametrize("killed", [None, 2.2, 3.9])
def test_the_run_keeps_a_memory_of_every_training_group_once(tmp_path, killed):
    run = with_memory(remember, eval_every=1)
    if killed:
        assert run.live(killed_at(killed), checked=False).ending == "crashed"
    life = run.live(checked=False)
    writer = SegmentWriter(tmp_path / "journal")
    for frame in run.frames.frames:
        writer.append(*frame)
    writer.close()
    groups = Run(tmp_path).memory("a")["groups"]
    assert groups == [group for group in life.after.settled if group.startswith("g")] and len(groups) == 8
    with pytest.raises(ValueError, match=r"no memory of a task 'b'.*\['a'\]"):
        Run(tmp_path).memory("b")


def test_an_evaluation_sees_one_snapshot_though_training_and_a_resume_go_on():
    def seconds(job):
        return {"eval1-1": 50, "g0": 1, "g1": 1}.get(job.group, 1 if job.info.split == "eval" else 10)

    run = with_memory(remember, eval_every=1, seconds=seconds)
    lives = [run.live(killed_at(30), checked=False), run.live(checked=False)]
    assert "g3" in lives[0].after.settled and "eval1-1" not in lives[0].after.settled
    for life in lives:
        jobs = [call.what for call in logged(life, "play") if call.what.group.startswith("eval1-")]
        assert jobs and all(unpack_memory(job.memory) == {"groups": ["g0", "g1"]} for job in jobs)


def test_a_worker_is_sent_a_snapshot_only_when_it_has_changed():
    def agent(policy, example):
        policy.notes["saw"] = policy.memory
        return 1.0

    memories = [{"n": [1]}, {"n": [1]}, {"n": [1, 2]}, {"n": [1, 2]}, {"n": [1]}]
    with rig.Rig() as workers:
        pool, orders = workers.agents(rig.task("t", agent, memory=remember)), []
        send = workers.processes[0].send
        workers.processes[0].send = lambda message: (orders.append(message), send(message))
        for index, memory in enumerate(memories):
            pool.start_rollout(structs.replace(rig.job(str(index), "t"), memory=pack_memory(memory)), "")
        events = workers.scored(len(memories))
    assert [events[str(index)].episode.info["saw"] for index in range(5)] == memories
    assert [bool(order.job.memory) for order in orders if isinstance(order, StartRollout)] == [
        True,
        False,
        True,
        False,
        True,
    ]


def test_agents_cannot_change_a_snapshot_but_can_copy_and_print_it():
    memory = read_only_memory(pack_memory({"lessons": [{"uses": np.int64(1)}], 3: np.ones(2)}))
    for change in (memory.clear, lambda: memory["lessons"][0].update(uses=2), lambda: memory.__setitem__(3, 0)):
        with pytest.raises(TypeError, match="read-only"):
            change()
    deepcopy(memory)["lessons"][0]["uses"] = 5
    assert json.dumps(memory) == '{"lessons": [{"uses": 1}], "3": [1.0, 1.0]}'
    assert read_only_memory(None) == {}


@pytest.mark.parametrize(
    ("memory", "words"),
    [
        (lambda memory, episodes: 1 / 0, "(?s)tasks.a.memory.*ZeroDivisionError"),
        (lambda memory, episodes: {"new": 1}, "must change the dict"),
        (lambda memory, episodes: memory.update(lock=object()), "task 'a' cannot be sent.*holds a object"),
    ],
)
def test_a_faulty_memory_function_stops_the_run_with_the_cause(memory, words):
    with pytest.raises(RunError, match=words):
        raise with_memory(memory).live(checked=False).ending


def test_a_memory_function_that_cannot_be_called_is_refused():
    async def slow(memory, episodes):
        pass

    for memory, words in ((len, "memory, episodes"), (slow, "is async"), (3, "must be a function")):
        with pytest.raises(SettingsError, match=words):
            load_code(Task("t", data=[{}], reward=len, memory=memory))
