import asyncio
import dataclasses
import json
import pickle
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import cloudpickle
import psutil
import pytest

from envs.playing import play_together
from rollwright import SettingsError, tools
from rollwright.rollout.parsing import ToolCall
from rollwright.rollout.tools import read_tools, run_call
from rollwright.tools import mcp_client
from rollwright.tools.builtin import ToolError

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]


@contextmanager
def serving():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
        port = listener.getsockname()[1]
    try:
        yield f"http://127.0.0.1:{port}/mcp"
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def url():
    with serving() as url:
        yield url


@pytest.fixture(scope="module")
def stdio():
    return read_tools(pickle.loads(cloudpickle.dumps(tools.mcp(COMMAND))))


@pytest.fixture(scope="module")
def small():
    command = [sys.executable, "-S", str(Path(__file__).with_name("small_mcp_server.py"))]
    return read_tools(pickle.loads(cloudpickle.dumps(tools.mcp(command, env={"GIVEN": "yes"}))))


@pytest.fixture(scope="module")
def http(url):
    return read_tools(pickle.loads(cloudpickle.dumps(tools.mcp(url, headers={"x-key": "right"}))))


@pytest.fixture(params=["stdio", "http"])
def found(request):
    return request.getfixturevalue(request.param)


def call(found, tool, /, **arguments):
    return asyncio.run(run_call(ToolCall(tool, json.dumps(arguments)), found))


def test_tools_have_the_servers_schemas_and_results(found):
    described = found["add"].schema["function"]
    assert (described["description"], described["parameters"]["required"]) == ("Adds two numbers.", ["a", "b"])
    assert call(found, "add", a=40, b=2) == ("42", False)


def test_the_model_reads_the_servers_objection(found):
    text, failed = call(found, "add", a="x", b=2)
    assert failed and text.startswith("Error: ") and "integer" in text


def in_episodes(work, count=1):
    """What `work` returns in each of some episodes that are played together."""

    async def agent(policy, example):
        await policy.chat([{"role": "user", "content": "Go."}])
        policy.notes["result"] = await work(policy.info.index)
        return 1

    episodes = play_together(agent, [{}] * count, ["ok"])
    assert [episode.reason for episode in episodes] == [None] * count
    return [episode.info["result"] for episode in episodes]


def test_state_is_kept_within_an_episode_and_reaches_no_other(found):
    note, both = found["note"].function, asyncio.Barrier(2)

    async def side_by_side(index):
        await note(text=f"a{index}")
        await both.wait()
        await asyncio.to_thread(asyncio.run, note(text=f"b{index}"))  # As a plain `def` agent would call it
        return await asyncio.create_task(note(text="c"))

    assert in_episodes(side_by_side, 2) == ["a0 b0 c", "a1 b1 c"]
    assert in_episodes(lambda _: note(text="later")) == ["later"]


def test_concurrent_calls_share_a_server_that_ends_with_the_episode_as_its_children_do(stdio):
    async def work(_):
        met = await asyncio.gather(stdio["meet"].function(), stdio["meet"].function())
        return [*met, *(await stdio["spawn"].function()).split()]

    def is_running(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    [(one, other, server, child)] = in_episodes(work)
    assert one == other == server
    deadline = time.monotonic() + 30
    while is_running(server) or is_running(child):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_episodes_wait_for_memory_but_one_that_has_a_server_may_start_a_second(small, monkeypatch):
    """Here each server takes a fifth of the memory, and one starts at a time."""
    first, holding, most = small["add"].function, set(), []
    second = dataclasses.replace(first, server=dataclasses.replace(first.server, env=()))
    budget = mcp_client._MemoryBudget()
    budget._newcomers = asyncio.Semaphore(1)
    monkeypatch.setattr(mcp_client, "_memory", budget)
    monkeypatch.setattr(mcp_client, "available_memory", lambda: 100 - 20 * len(budget._running))

    async def work(index):
        await first(a=1, b=1)
        holding.add(index)
        while len(most) < 2 and len(holding) < 2:
            await asyncio.sleep(0.01)
        most.append(len(holding))
        result = await second(a=index, b=1)
        most.append(len(holding))
        holding.remove(index)
        return result

    assert in_episodes(work, 3) == ["1", "2", "3"]
    assert max(most) == 2


def test_a_slow_call_to_a_healthy_server_is_an_error_for_the_model(found):
    hasty = read_tools([dataclasses.replace(found["meet"].function, timeout=0.2)])
    assert call(hasty, "meet") == ("Error: ToolError: the call was stopped after 0.2 seconds.", True)


def test_a_command_gets_only_the_environment_that_it_is_given(small):
    async def read():  # One task is one session.
        return [await small["variable"].function(name=name) for name in ("GIVEN", "PYTEST_VERSION")]

    assert asyncio.run(read()) == ["yes", "unset"]


@pytest.mark.parametrize("name", ["die", "freeze"])
def test_a_call_that_kills_or_hangs_a_command_is_an_error_for_the_model(small, name, monkeypatch):
    monkeypatch.setattr(mcp_client, "_PROBE_SECONDS", 0.2)

    async def work(_):
        await small["note"].function(text="lost")
        with pytest.raises(ToolError, match="session was lost"):
            await dataclasses.replace(small[name].function, timeout=0.5)()
        return await small["note"].function(text="new")

    assert in_episodes(work) == ["new"]


def test_a_command_that_no_longer_starts_is_unavailable(stdio):
    add = stdio["add"].function
    broken = dataclasses.replace(add, server=dataclasses.replace(add.server, command=(sys.executable, "-c", "")))
    with pytest.raises(tools.ToolUnavailable, match="MCP server"):
        asyncio.run(broken(a=1, b=1))


def test_a_huge_result_is_cut(http):
    assert call(http, "flood", size=500_000) == ("x" * 4000 + "\n[496000 characters left out]", False)


def test_tools_can_be_chosen_by_name(url):
    assert list(read_tools(tools.mcp(url, headers={"x-key": "right"}, only=["add"]))) == ["add"]
    with pytest.raises(SettingsError, match=r"no tool named 'sum'\. It has: add, "):
        tools.mcp(url, headers={"x-key": "right"}, only=["sum"])


def test_a_wrong_key_is_refused_and_not_repeated(url):
    with pytest.raises(SettingsError, match="headers") as error:
        tools.mcp(url + "?key=hidden", headers={"x-key": "hidden"})
    assert "hidden" not in str(error.value)


@pytest.mark.parametrize("server", [["no-such-program"], [sys.executable, "-c", "pass"], "", None])
def test_a_command_that_is_no_server_is_refused_before_training(server):
    with pytest.raises(SettingsError, match="MCP server"):
        tools.mcp(server)


def test_a_dead_url_is_unavailable_to_all_but_the_episode_that_killed_it():
    async def killer(found, connected):
        await connected.wait()
        for name in ("die", "meet"):
            with pytest.raises(ToolError):
                await found[name].function()

    async def bystander(found):
        connected = asyncio.Event()
        killing = asyncio.create_task(killer(found, connected))
        assert await found["add"].function(a=1, b=1) == "2"
        connected.set()
        await killing
        with pytest.raises(tools.ToolUnavailable, match="MCP server"):
            await found["add"].function(a=1, b=1)

    with serving() as url:
        found = read_tools(tools.mcp(url, headers={"x-key": "right"}, timeout=2))
        asyncio.run(bystander(found))
        with pytest.raises(tools.ToolUnavailable, match="MCP server"):
            call(found, "add")
