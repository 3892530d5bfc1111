"""Episodes that share a real worker each keep their own prints, and all of them reach the terminal."""

import re

import pytest

from workers.rig import Rig, job, task

CODE = """
import asyncio, logging, os, sys, time, warnings

logging.basicConfig(level=logging.INFO, format="%(message)s")  # Its handler holds sys.stderr from here on.
arrived = []

def say(name, where):
    print(f"{name} {where} print\\n", end="")
    sys.stderr.writelines([f"{name} {where} stderr\\n"])
    logging.info(f"{name} {where} logging")
    warnings.warn(f"{name} {where} warning")

async def later(name):
    await asyncio.sleep(0)
    say(name, "task")

async def in_turns(policy, example):
    name = policy.info.episode_id
    say(name, "start")
    arrived.append(name)
    while len(arrived) < example["company"]:
        await asyncio.sleep(0.01)
    await asyncio.gather(asyncio.create_task(later(name)), asyncio.to_thread(say, name, "thread"))
    policy.log("number", int(name[1:]))
    return 1

def plain(policy, example):
    return asyncio.run(in_turns(policy, example))

async def faulty(policy, example):
    print("so far")
    policy.log("reached", 1)
    if example["fault"] == "raises":
        raise ValueError
    if example["fault"] == "breaks":
        breakpoint()
    if example["fault"] == "dies":
        os._exit(3)
    await asyncio.sleep(600)

def stuck(policy, example):
    print("so far")
    policy.log("reached", 1)
    time.sleep(600)
"""


@pytest.fixture
def tasks(tmp_path):
    (tmp_path / "talkers.py").write_text(CODE)
    timeouts = {"in_turns": 300, "plain": 300, "faulty": 0.5, "stuck": 0.5}
    return [task(name, f"{tmp_path}/talkers.py:{name}", timeout=timeout) for name, timeout in timeouts.items()]


def test_interleaved_episodes_get_their_own_lines_and_no_others(tasks, capfd):
    with Rig() as rig:
        pool = rig.agents(*tasks)
        for number in range(24):
            pool.start_rollout(job(f"e{number}", "plain" if number % 2 else "in_turns", company=24), "")
        events = rig.scored(24)
    terminal = "".join(capfd.readouterr())
    for name, event in events.items():
        places, ways = ("start", "task", "thread"), ("print", "stderr", "logging", "warning")
        expected = sorted(f"{name} {place} {way}" for place in places for way in ways)
        assert sorted(re.findall(r"e\d+ \w+ \w+", event.episode.output)) == expected
        assert all(line in terminal for line in expected)
        assert event.episode.logged == {"number": int(name[1:])}


def test_a_failure_keeps_them_unless_it_takes_its_worker_along(tasks, capfd):
    with Rig() as rig:
        pool = rig.agents(*tasks)
        for each in (job("a", "faulty", fault="raises"), job("b", "faulty", fault="waits"), job("c", "stuck")):
            pool.start_rollout(each, "")
        rig.scored(3)
        pool.start_rollout(job("d", "faulty", fault="dies"), "")
        episodes = [event.episode for _, event in sorted(rig.scored(4).items())]
        pool.start_rollout(job("e", "faulty", fault="breaks"), "")
        stopped = rig.scored(5)["e"]
    assert stopped.episode.reason.endswith("Use `rollwright check --debug`.") and not stopped.retryable
    assert [each.cause for each in episodes] == ["error", "timeout", "timeout", "exit"]
    assert [(each.output, each.logged) for each in episodes] == [("so far\n", {"reached": 1})] * 3 + [("", {})]
    assert capfd.readouterr().out.count("so far") >= 4
