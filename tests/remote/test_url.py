"""The driver's side, against a server that follows a script."""

import asyncio
import socket
import time
from contextlib import contextmanager
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from msgspec import msgpack

from remote.support import TOKEN, episode, served, task, url_driver
from rollwright import SettingsError
from rollwright.remote import pool, wire
from rollwright.utils import http
from rollwright.workers.jobs import RolloutDone

TASKS = [task("t", ["plain"], timeout=0.1)]
OUTLINE = {"rewards": ["plain"], "group_rewards": [], "reward_weights": {}, "timeout": 0.1, "retries": 0}


def scores(*rewards):
    body = {"version": 1, "scores": [{"rewards": {}, "reward": reward} for reward in rewards]}
    return 200, {}, msgpack.encode(body)


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The driver's waits between tries, which pass at once."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr(http, "asyncio", SimpleNamespace(sleep=sleep))
    return asked


@pytest.fixture(scope="module")
def scripted():
    """Gives a driver, and a script for the one server. The last answer is repeated. While `held`, none is given."""
    scripts = []

    async def app(scope, receive, send):
        server = scripts[-1]
        status, headers, body = 200, {}, msgpack.encode({"version": 1, "tasks": {"t": OUTLINE}})
        if scope["method"] == "POST":
            while (await receive()).get("more_body"):
                pass
            server.posts, server.open = server.posts + 1, server.open + 1
            server.most_open = max(server.most_open, server.open)
            while server.held:
                await asyncio.sleep(0.01)
            server.open -= 1
            status, headers, body = server.answers.pop(0) if server.answers[1:] else server.answers[0]
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": pairs})
        await send({"type": "http.response.body", "body": body})

    @contextmanager
    def start(*answers, replicas=1):
        server = SimpleNamespace(answers=list(answers), posts=0, open=0, most_open=0, held=False)
        scripts.append(server)
        with url_driver(f"{url}?code=platform-key", TASKS, replicas) as driver:
            try:
                yield driver, server
            finally:
                server.held = False

    with served(app, lifespan="off") as url:
        yield start


def one(driver, **example):
    return driver.score(RolloutDone(episode("t", **example)))[0]


def test_retry_after_is_respected_in_seconds_and_as_a_date(scripted, waits):
    date = formatdate(time.time() + 100, usegmt=True)
    busy = [(429, {"Retry-After": "7"}, b""), (503, {"Retry-After": date}, b""), (502, {"Retry-After": "soon"}, b"")]
    with scripted(*busy, scores(1.0)) as (driver, _):
        assert one(driver).reward == 1
    assert waits == [7, pytest.approx(70, abs=30), pytest.approx(1, abs=0.25)]


def test_a_busy_server_does_not_use_up_the_tries(scripted):
    with scripted(*[(429, {}, b"")] * 20, scores(1.0)) as (driver, _):
        assert one(driver).reward == 1


def test_an_outage_fails_episodes_and_later_ones_fail_at_once_until_it_ends(scripted, waits):
    with scripted((503, {}, b"no capacity")) as (driver, server):
        first = one(driver)
        assert (first.status, first.reward, server.posts) == ("failed", None, 9)
        assert "reward pool 'far' at http://127.0.0.1" in first.reason
        assert "503: no capacity" in first.reason
        assert waits == [pytest.approx(each, rel=0.25) for each in (0.5, 1, 2, 4, 8, 16, 32, 60)]
        assert (one(driver).status, server.posts) == ("failed", 10)
        server.answers = [scores(1.0), (503, {}, b""), scores(2.0)]
        assert [one(driver).reward, one(driver).reward] == [1, 2]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((307, {"Location": "/elsewhere"}, b""), "Redirects are not followed"),
        ((401, {}, f"{TOKEN} is wrong".encode()), "Set ROLLWRIGHT_REWARD_TOKEN"),
        ((413, {}, b""), "Make the examples smaller"),
        ((429, {"Retry-After": "86400"}, b""), "a wait of 86400 s"),
        ((200, {}, b"<html>"), "cannot be read"),
        (scores(1.0, 1.0), "2 scores for 1 episodes"),
        (scores(float("nan")), "not finite"),
        (scores("1"), "malformed"),
        (scores(None), "no reward"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_answer_that_will_not_improve_fails_the_episode_at_once_and_tells_no_secret(scripted, answer, words):
    with scripted(answer) as (driver, server):
        failed = one(driver)
    assert (failed.status, failed.reward, server.posts) == ("failed", None, 1)
    assert words in failed.reason
    assert TOKEN not in failed.reason
    assert "platform-key" not in failed.reason


def test_a_request_over_the_limit_is_not_sent(scripted, monkeypatch):
    monkeypatch.setattr(wire, "MAX_BYTES", 2000)
    with scripted(scores(1.0)) as (driver, server):
        failed = one(driver, image=bytes(2000))
    assert "Make the examples smaller" in failed.reason
    assert (failed.cause, server.posts) == ("error", 0)  # Long replies can cause it.


def test_eight_requests_are_open_for_each_replica_and_no_more(scripted):
    with scripted(scores(1.0), replicas=2) as (driver, server):
        server.held = True
        for _ in range(60):
            driver.pool.submit(RolloutDone(episode("t")))
        driver.until(lambda: server.open >= 16)
        server.held = False
        assert [each.reward for each in driver.results(60)] == [1] * 60
    assert server.most_open == 16


def test_a_silent_server_meets_the_deadline(scripted, monkeypatch):
    monkeypatch.setattr(pool, "_SLACK_SECONDS", 0.1)
    with scripted(scores(1.0)) as (driver, server):
        server.held = True
        assert "was silent or too busy" in one(driver).reason


def test_nothing_is_emitted_after_close(scripted):
    with scripted(scores(1.0)) as (driver, server):
        server.held = True
        driver.pool.submit(RolloutDone(episode("t")))
        driver.until(lambda: server.open)
        driver.pool.close()
        server.held = False
        driver.until(lambda: not server.open)
        driver.workers.handle_next(0.05)
        assert driver.scored == []


def test_an_unreachable_url_stops_the_start():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(SettingsError, match=r"could not be reached.*Check its `url`"), url_driver(url, TASKS):
            pass


def test_a_pool_with_a_url_needs_the_token(monkeypatch):
    monkeypatch.delenv(wire.TOKEN_VARIABLE)
    with pytest.raises(SettingsError, match="The reward pool 'far' needs a token"):
        url_driver("http://127.0.0.1:1", TASKS)
