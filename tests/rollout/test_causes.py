"""Each way for an episode to go wrong is reported under the cause by which it is judged."""

import asyncio
import errno
import socket
import sys
import urllib.request
from contextlib import suppress

import aiohttp
import httpx
import openai
import pytest
import requests

import rollwright as rw
from rollout.support import model, run, user
from rollwright.config.task import TaskCode
from rollwright.rollout.attempt import SharedLock, cause_of
from rollwright.rollout.scoring import score
from rollwright.tools import ToolUnavailable
from rollwright.types.episode import Episode


def played(then, **task):
    async def agent(policy, example):
        await policy.chat([user("q")])
        return await then(policy)

    return run(m := model(), agent, iter(lambda: [m.end], None), **task)


def raising(error):
    async def then(_):
        raise error

    return then


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        (raising(ValueError("no")), "error"),
        (raising(SystemExit(1)), "error"),
        (raising(TimeoutError()), "error"),
        (raising(BrokenPipeError()), "error"),
        (raising(ExceptionGroup("", [ConnectionError(), KeyError()])), "error"),
        (lambda _: asyncio.sleep(0, float("nan")), "error"),
        (lambda _: asyncio.Event().wait(), "timeout"),
        (raising(ConnectionResetError()), "unavailable"),
        (raising(ToolUnavailable("down")), "unavailable"),
        (raising(OSError(errno.EMFILE, "Too many open files")), "unavailable"),
        (raising(ExceptionGroup("", [ConnectionError(), ToolUnavailable()])), "unavailable"),
    ],
)
def test_an_agent_and_a_reward_that_fail_alike_have_the_same_cause(then, cause):
    episode = played(then, timeout=0.2)
    assert (episode.status, episode.cause, len(episode.turns)) == ("failed", cause, 1)
    task = TaskCode(name="t", rewards={"r": then}, timeout=0.2)
    episode = asyncio.run(score(Episode(id="e", task="t", example={}, group="g"), task))
    assert (episode.status, episode.cause) == ("failed", cause)


@pytest.mark.parametrize(("result", "status", "cause"), [(None, "truncated", "overflow"), (0.5, "ok", None)])
def test_an_overflow_that_the_agent_swallows_still_counts_unless_it_gives_a_reward(result, status, cause):
    async def swallows(policy):
        with suppress(rw.ContextFull):
            await policy.chat([user("long " * 100)])
        return result

    episode = asyncio.run(score(played(swallows, max_context=80), TaskCode(name="t")))
    assert (episode.status, episode.cause, episode.reward) == (status, cause, result)


@pytest.mark.parametrize(("status", "cause"), [("ok", "no_reward"), ("truncated", "overflow")])
def test_a_reward_of_none_is_no_excuse_for_an_overflow(status, cause):
    task = TaskCode(name="t", rewards={"r": lambda episode: None})
    assert asyncio.run(score(Episode(id="e", task="t", example={}, group="g", status=status), task)).cause == cause


@pytest.mark.parametrize(
    "task",
    [
        {"rewards": {"r": lambda episode: -sys.float_info.max}},
        {"rewards": {"r": lambda episode: {"a": 1e200, "b": -1e200}}},
        {"rewards": {"r": lambda episode: 1e29}, "reward_weights": {"r": 1e29}},
    ],
)
def test_a_reward_too_large_to_compute_with_fails_in_the_worker(task):
    episode = asyncio.run(score(Episode(id="e", task="t", example={}, group="g"), TaskCode(name="t", **task)))
    assert (episode.status, episode.reward) == ("failed", None) and "within ±1e+30" in episode.reason


async def _aiohttp_get(url):
    async with aiohttp.ClientSession() as session:
        await session.get(url)


def _requests_get(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url)


def _openai_get(url):
    client = openai.OpenAI(
        base_url=url, api_key="k", max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )
    client.models.list()


@pytest.mark.parametrize(
    "get",
    [
        lambda url: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url),
        lambda url: httpx.get(url, trust_env=False),
        lambda url: asyncio.run(_aiohttp_get(url)),
        _requests_get,
        _openai_get,
    ],
)
def test_each_clients_error_for_a_server_that_is_down_is_a_lost_connection(get):
    with socket.socket() as reserved, pytest.raises(Exception, match=r"(?i)connect") as caught:
        reserved.bind(("127.0.0.1", 0))
        get(f"http://127.0.0.1:{reserved.getsockname()[1]}")
    assert cause_of(caught.value) == "unavailable"


def test_waits_for_a_shared_lock_use_none_of_the_timeout():
    lock = SharedLock("drawing")

    def draw():
        with lock:
            pass

    async def draw_after_others(_):
        for _ in range(4):
            lock.__enter__()
            asyncio.get_running_loop().call_later(0.3, lock.__exit__)
            await asyncio.to_thread(draw)
        return 1

    assert played(draw_after_others, timeout=1).status == "ok"


def test_a_neighbour_that_hangs_with_a_shared_lock_is_not_the_models_doing():
    with (lock := SharedLock("drawing")):
        episode = played(lambda _: asyncio.to_thread(lock.__enter__), timeout=0.3)
    assert episode.cause == "unavailable" and "from drawing for 0.3 s" in episode.reason


async def _asks_again(policy):
    while True:
        await policy.chat([user("again")])


async def _swallows_errors(policy):
    while True:
        with suppress(Exception):
            await policy.chat([user("again")])


async def _asks_at_once(policy):
    await asyncio.gather(*(policy.chat([user("all")]) for _ in range(50)), return_exceptions=True)
    return 1


async def _retries_an_overflow(policy):
    while True:
        with suppress(rw.ContextFull):
            await policy.chat([user("long " * 100)])


@pytest.mark.parametrize("then", [_asks_again, _swallows_errors, _asks_at_once, _retries_an_overflow])
def test_an_agent_that_asks_for_ever_ends_at_max_calls(then):
    episode = played(then, max_calls=5, max_context=80)
    assert (episode.status, episode.cause) == ("failed", "max_calls") and "`max_calls`" in episode.reason
    assert 1 <= len(episode.turns) <= 5


def test_an_agent_may_use_all_its_calls_and_has_a_thousand_by_default():
    async def four_more(policy):
        for _ in range(4):
            await policy.chat([user("more")])
        return 1

    assert played(four_more, max_calls=5).status == "ok"
    assert len(played(_asks_again).turns) == rw.Task("t", len, data=[]).max_calls == 1000
