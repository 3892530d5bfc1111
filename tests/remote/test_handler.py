"""The real handler, served by uvicorn and with its real workers."""

import asyncio
import base64
import http.client
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
from msgspec import msgpack

import rollwright as rw
from remote.support import (
    DEADLINE,
    TASKS,
    TOKEN,
    episode,
    local_driver,
    score_cases,
    served,
    task,
    url_driver,
)
from rollwright.remote import wire
from rollwright.workers.jobs import RolloutDone

BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def app():
    return rw.reward_handler(TASKS, token=TOKEN, workers=1)


@pytest.fixture(scope="module")
def url(app):
    with served(app) as url:
        yield url


def ask(url, method="POST", body=None, headers=BEARER, path="/"):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=DEADLINE)
    connection.request(method, path, body, headers)
    with connection.getresponse() as response:
        answer = response.status, response.headers, response.read()
    connection.close()
    return answer


def test_every_kind_of_function_gives_the_local_pools_records(url, tmp_path):
    def records(make_driver, folder):
        folder.mkdir()
        with make_driver() as driver:
            episodes = score_cases(driver, folder)
        episodes[-1].example["marker"] = None  # It names the folder.
        return episodes

    with ThreadPoolExecutor() as threads:  # Much of the time is waiting.
        local = threads.submit(records, local_driver, tmp_path / "local")
        found = records(lambda: url_driver(url), tmp_path / "remote")
    expected = local.result()
    assert found == expected
    rewards = {each.id: each.reward for each in found if each.status == "ok"}
    assert rewards == {"short": 8, "long": 12, "own": 1 + 1 + 107 + 1 + 1, "verl": 8, "flaky": 1}
    reasons = {each.id: each.reason for each in found if each.status == "failed" and each.reward is None}
    words = {"lost": "agent", "raises": "no such answer", "declines": "None", "hangs": "in hangs", "crashes": "code 7"}
    assert {name: words[name] in reason for name, reason in reasons.items()} == dict.fromkeys(words, True)


def test_an_object_that_cannot_travel_stays_with_the_driver_and_fails_only_who_uses_it(url):
    sent = [episode("verl", object=object()), episode("reads_object", object=object())]
    with url_driver(url) as driver:
        unused, used = (driver.score(RolloutDone(each))[0] for each in sent)
    assert (unused.reward, unused.example is sent[0].example) == (8, True)
    assert used.reward is None
    assert "cannot be sent to a reward handler" in used.reason


def test_requests_with_the_same_id_get_their_own_scores(url, tmp_path):
    with url_driver(url) as driver:
        for value in range(4):
            driver.pool.submit(RolloutDone(episode("gated", folder=str(tmp_path), value=value)))
        driver.until(lambda: list(tmp_path.glob("*.in")))
        (tmp_path / "open").touch()
        assert sorted((each.example["value"], each.reward) for each in driver.results(4)) == [(n, n) for n in range(4)]


def test_a_full_handler_answers_429_and_the_driver_waits_for_room(url, tmp_path):
    with url_driver(url, replicas=5) as driver:
        for number in range(40):
            driver.pool.submit(RolloutDone(episode("gated", id=str(number), folder=str(tmp_path), value=number)))
        driver.until(lambda: len(list(tmp_path.glob("*.in"))) == 32)
        status, headers, _ = ask(url, "GET")
        (tmp_path / "open").touch()
        assert (status, headers["Retry-After"]) == (429, "1")
        assert sorted(each.reward for each in driver.results(40)) == list(range(40))


@pytest.mark.parametrize("authorization", [None, "", "Bearer", "Bearer é", f"Bearer {TOKEN}x", f"Basic {TOKEN}"])
def test_every_route_needs_the_token_before_any_body_is_sent(url, authorization):
    headers = {"Content-Length": "1000"} | ({} if authorization is None else {"Authorization": authorization})
    for method, path in [("POST", "/"), ("GET", "/"), ("GET", "/health"), ("OPTIONS", "/x")]:
        assert ask(url, method, None, headers, path)[0] == 401


def test_a_large_request_is_refused_whether_or_not_it_declares_its_size(url, monkeypatch):
    assert ask(url, headers=BEARER | {"Content-Length": str(wire.MAX_BYTES + 1)})[0] == 413
    monkeypatch.setattr(wire, "MAX_BYTES", 100)
    assert ask(url, body=iter([bytes(60), bytes(60)]))[0] == 413


def documented(**changes):
    turn = {"text": "4", "prompt_ids": [1], "token_ids": [2], "logprobs": [-1.0], "versions": [0]}
    turn |= {"shared_ids": 0, "shared_messages": 0, "written": " 4 "}
    entry = {"id": "e", "task": "verl", "group": "g", "example": {"target": "4"}, "turns": [turn]} | changes
    return {"version": 1, "group": False, "episodes": [entry]}


def test_a_request_in_the_documented_format_is_answered_in_it(url):
    status, _, body = ask(url, body=msgpack.encode(documented()))
    score = {"rewards": {"verl_length": 3, "verl_length.turns": 2}, "reward": 3, "reason": None}
    assert (status, msgpack.decode(body)) == (200, {"version": 1, "scores": [score]})


@pytest.mark.parametrize(
    ("body", "status", "word"),
    [
        (b"", 400, "not msgpack"),
        (pickle.dumps(documented()), 400, "not msgpack"),
        (documented() | {"version": 2}, 400, "version 2"),
        (documented() | {"episodes": []}, 400, "malformed"),
        (documented() | {"episodes": [3]}, 400, "malformed"),
        (documented(turns=[{}]), 400, "malformed"),
        (documented(example=3), 400, "malformed"),
        (documented(example=pickle.dumps({})), 400, "malformed"),
        (documented(example={"x": msgpack.Ext(16, msgpack.encode(["array", ["O", [1], bytes(8)]]))}), 400, "msgpack"),
        (documented(task="other"), 404, "no task 'other'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_what_is_wrong(url, body, status, word):
    found, _, text = ask(url, body=body if isinstance(body, bytes) else msgpack.encode(body))
    assert (found, word in text.decode()) == (status, True)


def test_lambda_events_of_both_versions_are_served(app, url):
    body = {"body": base64.b64encode(msgpack.encode(documented())).decode(), "isBase64Encoded": True}
    for event in ({"httpMethod": "POST"}, {"requestContext": {"http": {"method": "POST"}}}):
        assert app.aws_lambda(event | body | {"headers": None}, None)["statusCode"] == 401
        answer = app.aws_lambda(event | body | {"headers": BEARER}, None)
        assert msgpack.decode(base64.b64decode(answer["body"]))["scores"][0]["reward"] == 3


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        ([task("other", ["plain"])], "has to score task 'other', but its handler has"),
        ([task("verl", ["plain"])], r"has the rewards \['plain'\], but its handler \['verl_length'\]"),
        ([task("verl", ["verl_length"], reward_weights={"verl_length": 2})], "has the reward_weights"),
    ],
)
def test_a_handler_with_other_tasks_stops_the_start(url, tasks, words):
    with pytest.raises(rw.SettingsError, match=words), url_driver(url, tasks):
        pass


def test_a_wrong_token_stops_the_start(url, monkeypatch):
    monkeypatch.setenv(wire.TOKEN_VARIABLE, "not-the-handlers-token")
    with pytest.raises(rw.SettingsError, match=r"401.*Set ROLLWRIGHT_REWARD_TOKEN"), url_driver(url):
        pass


@pytest.mark.parametrize("token", [None, "", "short", "long enough but with spaces"])
def test_there_is_no_handler_without_a_real_token(token, monkeypatch):
    monkeypatch.delenv(wire.TOKEN_VARIABLE)
    with pytest.raises(rw.SettingsError, match="needs a token"):
        rw.reward_handler(TASKS, token=token)


def test_code_that_cannot_be_loaded_fails_the_servers_start_and_each_request():
    app, said = rw.reward_handler(task("t", ["absent"])), []

    async def receive():
        return {"type": "lifespan.startup"}

    async def send(message):
        said.append(message)

    asyncio.run(app({"type": "lifespan"}, receive, send))
    assert [(each["type"], "defines no `absent`" in each["message"]) for each in said] == [
        ("lifespan.startup.failed", True)
    ]
    assert app.aws_lambda({"httpMethod": "GET", "headers": BEARER})["statusCode"] == 503


def test_one_file_holds_the_function_and_the_handler_and_no_data_agent_or_torch_is_loaded(tmp_path):
    (tmp_path / "run.toml").write_text(
        'model = "./absent"\n[[tasks]]\nname = "verl"\ndata = "absent.jsonl"\nagent = "absent.py:a"\n'
        'reward = "app.py:light"\n'
    )
    (tmp_path / "app.py").write_text(
        "import sys, rollwright as rw\n"
        "def light(episode): return float(not {'torch', 'transformers', 'ray'} & set(sys.modules))\n"
        "app = rw.reward_handler('run.toml', workers=1)\n"
    )
    event = {"httpMethod": "POST", "headers": BEARER, "isBase64Encoded": True}
    event["body"] = base64.b64encode(msgpack.encode(documented())).decode()
    code = f"import app; print(app.app.aws_lambda({event})['body']); assert app.light(None)"
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}, timeout=DEADLINE
    )
    assert msgpack.decode(base64.b64decode(output))["scores"][0]["reward"] == 1
