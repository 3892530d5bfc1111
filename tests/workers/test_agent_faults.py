"""An episode that goes wrong costs its own attempt, and never that of a neighbour."""

import os
import signal

import psutil
import pytest

from rollwright import RunError, SettingsError
from rollwright.orchestrator.ports import Cancelled, Restarted
from rollwright.sampler.protocol import Abort, Advanced, Routes, Sampled
from rollwright.types.request import Completion
from rollwright.types.tokens import Tokens
from rollwright.workers.jobs import RolloutDone
from workers import faults
from workers.rig import Rig, Sampler, job, task

END = Completion(token_ids=[256], logprobs=[-1.0], versions=[0], finish_reason="stop")
TASKS = [
    task("patient", faults.agent, timeout=300),
    task("hasty", faults.agent, timeout=0.3),
    task("brisk", faults.agent, timeout=2),
    task("plain", faults.plain_agent, timeout=0.3),
    task("rewarded", faults.agent, reward=faults.reward),
]


@pytest.fixture
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture(scope="module")
def shared():
    with Rig() as rig:
        yield rig, rig.agents(*TASKS)


@pytest.fixture
def calm(shared):
    """A pool for the faults that a worker survives."""
    rig, pool = shared
    rig.events.clear()
    yield rig, pool
    assert len(rig.processes) == 1


def play(pool, *jobs):
    for each in jobs:
        pool.start_rollout(each, "model")


def assert_unharmed(event):
    assert (event.episode.reason, event.episode.reward, event.episode.info["attempt"]) == (None, 1.0, 0)


@pytest.mark.parametrize(
    ("example", "retryable", "sign"),
    [
        ({"do": "outage"}, True, "in outage"),
        ({"do": "bug"}, False, "in bug"),
        ({"result": "one"}, False, "finite number"),
        ({"result": None}, False, "nothing gave it a reward"),
        ({"do": "spawn_exit"}, True, "SystemExit: 3"),
        ({"do": "spawn_interrupt"}, True, "KeyboardInterrupt"),
        ({"task": "hasty", "do": "wait_for_ever"}, True, "in wait_for_ever"),
        ({"task": "rewarded", "do": "outage"}, True, "in outage"),
    ],
)
def test_a_failure_names_its_place_and_says_whether_a_retry_can_help(calm, example, retryable, sign):
    rig, pool = calm
    play(pool, job("bad", **example), job("good", do="nap"))
    events = rig.scored(2)
    assert (events["bad"].episode.status, events["bad"].retryable) == ("failed", retryable)
    assert sign in events["bad"].episode.reason and "loop_watch" not in events["bad"].episode.reason
    assert_unharmed(events["good"])


def test_a_library_that_inspects_its_tasks_still_works(calm):
    rig, pool = calm
    play(pool, job("e", do="use_anyio"))
    assert_unharmed(rig.scored(1)["e"])


def test_an_episode_with_reward_functions_is_handed_on(calm):
    rig, pool = calm
    play(pool, job("e", "rewarded"))
    assert rig.until(lambda: rig.seen(RolloutDone))[0].episode.rewards == {"agent": 1.0}


def test_a_cancelled_episode_aborts_its_request_and_counts_its_tokens(calm):
    rig, pool = calm
    sampler = Sampler()
    pool.route(Routes({"model": sampler.address}))
    play(pool, job("e", chat=True), job("marker", chat=True))
    (connection, first), (_, second) = sampler.next(), sampler.next()
    connection.send(Advanced({first.id: Tokens([1, 2, 3], [-1.0] * 3, [0] * 3)}))
    connection.send(Sampled(second.id, END))
    rig.scored(1)
    play(pool, job("unstarted", do="wait_for_ever"))
    for name in ("unstarted", "e", "e", "unknown"):
        pool.cancel(name)
    rig.until(lambda: len(rig.events) == 3)
    assert sorted(event.tokens for event in rig.seen(Cancelled)) == [0, 3]
    assert sampler.next()[1] == Abort(first.id)


def test_a_reply_goes_on_from_its_tokens_at_a_second_sampler(calm):
    rig, pool = calm
    first, second = Sampler(), Sampler()
    pool.route(Routes({"model": first.address}))
    play(pool, job("e", chat=True))
    connection, sample = first.next()
    begun = Tokens([40, 41], [-1.0, -2.0], [4, 5])
    connection.send(Advanced({sample.id: begun}))
    connection.close()
    assert first.next()[1].request.begun == begun  # It calls again, until it is told of another.
    pool.route(Routes({"model": second.address}))
    connection, again = second.next()
    assert (again.request.begun, again.request.prompt_ids) == (begun, sample.request.prompt_ids)
    whole = Completion(token_ids=[40, 41, 256], logprobs=[-1.0, -2.0, -3.0], versions=[4, 5, 6], finish_reason="stop")
    connection.send(Sampled(again.id, whole))
    assert rig.scored(1)["e"].episode.turns[0].versions == [4, 5, 6]


def test_one_worker_carries_two_thousand_waiting_episodes(calm):
    rig, pool = calm
    sampler = Sampler()
    pool.route(Routes({"model": sampler.address}))
    play(pool, *(job(str(number), chat=True) for number in range(2000)))
    for connection, sample in [sampler.next() for _ in range(2000)]:
        connection.send(Sampled(sample.id, END))
    assert {event.episode.reward for event in rig.scored(2000).values()} == {1.0}


def test_a_clock_stands_still_while_a_neighbour_blocks_and_the_blocker_is_retried_alone(rig):
    pool = rig.agents(*TASKS)
    play(pool, job("good", "brisk", do="nap"), job("bad", "brisk", do="block_and_wait"))
    events = rig.scored(2)
    assert_unharmed(events["good"])
    assert events["bad"].retryable and "timed out" in events["bad"].episode.reason
    rig.events.clear()
    play(pool, job("bad"))
    assert rig.scored(1)["bad"].episode.info["pid"] != events["good"].episode.info["pid"]


def test_only_the_episode_that_kills_its_worker_fails(rig):
    cases = {
        "spin": ("hasty", "timed out in blocking code", "in spin"),
        "hold_the_lock": ("plain", "timed out in blocking code", "in hold_the_lock"),
        "segfault": ("patient", "SIGSEGV", "in segfault"),
        "leak": ("patient", "limit of 0.3 GB"),
    }
    pools = []  # One for each, so that their deadlines pass together.
    for fault, (name, *_) in cases.items():
        pools.append(rig.agents(*(each for each in TASKS if each.name in (name, "brisk")), memory_limit=300_000_000))
        # The neighbour waits for a sampler, so its clock is stopped.
        play(pools[-1], job(f"beside {fault}", "brisk", chat=True))
        play(pools[-1], job(fault, name, do=fault))
    events = rig.scored(4)
    for fault, (_, *signs) in cases.items():
        assert events[fault].retryable and all(sign in events[fault].episode.reason for sign in signs)
    sampler = Sampler()
    for pool in pools:
        pool.route(Routes({"model": sampler.address}))
        connection, sample = sampler.next()
        connection.send(Sampled(sample.id, END))
    for fault in cases:
        assert_unharmed(rig.scored(8)[f"beside {fault}"])


def test_nobody_is_blamed_for_a_worker_that_is_killed_from_outside(rig, tmp_path):
    pool = rig.agents(*TASKS)
    play(pool, job("first"), job("waiting", after=str(tmp_path / "go")))
    os.kill(rig.scored(1)["first"].episode.info["pid"], signal.SIGKILL)
    assert "(SIGKILL)" in rig.until(lambda: rig.seen(Restarted))[0].cause
    (tmp_path / "go").touch()
    assert_unharmed(rig.scored(2)["waiting"])


def test_code_that_runs_on_starves_nobody_and_its_worker_is_replaced_once_drained(rig, tmp_path):
    pool = rig.agents(*TASKS)
    old = psutil.Process(rig.processes[0].pid)
    play(pool, *(job(str(number), "hasty", do="hang_in_to_thread") for number in range(40)))
    play(pool, job("deaf", "hasty", do="ignore_cancellation"), job("plain", "plain", do="spin"))
    play(pool, job("slow", do="use_to_thread", after=str(tmp_path / "go")))
    events = rig.scored(42)
    assert "in hang\n" in events["39"].episode.reason and "in spin" in events["plain"].episode.reason
    rig.until(lambda: len(rig.processes) == 2)
    (tmp_path / "go").touch()
    assert rig.scored(43)["slow"].episode.info["pid"] == old.pid
    assert not old.is_running() and not rig.seen(Restarted)


def test_a_worker_whose_children_near_its_memory_limit_is_replaced_at_no_cost(rig):
    pool = rig.agents(*TASKS, memory_limit=400_000_000)
    play(pool, job("e", do="start_large_child"))
    assert_unharmed(rig.scored(1)["e"])
    rig.until(lambda: len(rig.processes) == 2)
    assert not rig.seen(Restarted)


@pytest.mark.parametrize(
    ("source", "error", "sign"),
    [("import os; os._exit(4)", RunError, "exit code 4 while loading"), ("1 / 0", SettingsError, "ZeroDivisionError")],
)
def test_a_worker_that_cannot_load_the_tasks_stops_the_run(rig, tmp_path, source, error, sign):
    (tmp_path / "broken.py").write_text(source)
    with pytest.raises(error, match=sign):
        rig.agents(task("t", f"{tmp_path / 'broken.py'}:agent"))
