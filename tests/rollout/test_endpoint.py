"""Episodes on an OpenAI-compatible server."""

import asyncio
import socket
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from msgspec.structs import replace

from rollout.clients import HELLO, ask
from rollout.support import Script, hermes, job, model, search, turns, user
from rollout.walks import Cat
from rollwright.config.task import TaskCode
from rollwright.orchestrator.failures import is_models_doing
from rollwright.rollout import endpoint as endpoint_client
from rollwright.rollout.endpoint import run_on_endpoint
from rollwright.rollout.gateway import serving
from rollwright.types.request import Endpoint
from rollwright.types.turn import TokenFilter
from rollwright.utils import http

KEY = "secret-key-123"


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The client's waits between tries, which pass at once."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr(http, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    return asked


def says(content="hi", finish="stop", **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": content, **fields}, "finish_reason": finish}
    return web.json_response({"choices": [choice], "usage": {"prompt_tokens": 30, "completion_tokens": 2}})


def refuses(status, message="no", code=None, **headers):
    return web.json_response({"error": {"message": message, "code": code}}, status=status, headers=headers)


async def forgiving(policy, example):
    try:
        await policy.chat(HELLO)
    except Exception:
        return 0.0
    return 1.0


def play_on(answers, agent=forgiving, count=1, token_filter=None, **task):
    """The episodes, and the bodies that the server got. `answers` is a list, or a function that gives each."""
    bodies = []

    async def handle(request):
        assert request.headers["Authorization"] == f"Bearer {KEY}"
        bodies.append(await request.json())
        return await answers() if callable(answers) else answers.pop(0)

    async def main():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", handle)
        async with TestServer(app, host="127.0.0.1") as server:
            endpoint = Endpoint(base_url=str(server.make_url("/v1/")), model="big", api_key=KEY)
            code = TaskCode(name="t", agent=agent, **task)
            each = replace(job({"messages": HELLO}), token_filter=token_filter)
            return await asyncio.gather(*(run_on_endpoint(each, code, endpoint) for _ in range(count)))

    return *asyncio.run(asyncio.wait_for(main(), 30)), bodies


async def tool_loop(policy, example):
    messages = [user("Where does Ada live?")]
    while (reply := await policy.chat(messages, tools=[search])).tool_calls:
        messages += [reply.message, *await reply.run_tools()]
    policy.notes["usage"] = reply.usage
    reply.reward(0.5)


def test_a_tool_agent_plays_on_a_served_model_as_it_does_on_a_local_one():
    m = model("qwen3")
    replies = [m.says(f"<think>\nhm\n</think>\n\n{hermes()}"), m.says(hermes()), m.says("Oslo")]
    script = Script(replies)

    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            endpoint = Endpoint(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", model="m", api_key=KEY)
            async with serving(listener, "m", m.chat, script, KEY):
                return await run_on_endpoint(job(), TaskCode(name="t", agent=tool_loop), endpoint)

    def told(turn):
        return turn.text, turn.reasoning, [c["function"] for c in turn.tool_calls], turn.finish_reason, turn.reward

    episode = asyncio.run(main())
    assert list(map(told, episode.turns)) == list(map(told, turns(m, tool_loop, replies))), episode.reason
    assert all(turn.prompt_ids == turn.token_ids == turn.logprobs == turn.versions == [] for turn in episode.turns)
    assert episode.turns[0].tool_calls[0]["id"] != episode.turns[1].tool_calls[0]["id"]
    assert "Ada lives in Oslo." in m.text(script.requests[-1].prompt_ids)
    assert episode.info["usage"]["total_tokens"] == len(script.requests[-1].prompt_ids) + len(replies[-1])


def test_the_settings_of_a_local_call_are_sent_also_from_an_openai_client():
    def agent(policy, example):
        assert policy.chat(HELLO, stop="!").text == "hi"
        assert ask(policy, max_tokens=3, temperature=2).usage.total_tokens == 32

    episode, bodies = play_on([says("hi! there"), says(finish="length")], agent, max_tokens=9, template_args={"a": 1})
    assert [turn.finish_reason for turn in episode.turns] == ["stop", "length"], episode.reason
    local = Script([model().says("hi")] * 2)
    turns(model(), lambda policy, _: [policy.chat(HELLO) for _ in range(2)] and None, local)
    common = {"model": "big", "messages": HELLO, "temperature": 0.7, "chat_template_kwargs": {"a": 1}}
    assert bodies == [
        common | {"max_tokens": 9, "seed": local.requests[0].seed, "stop": ["!"]},
        common | {"max_tokens": 3, "seed": local.requests[1].seed},
    ]


def test_only_the_filters_that_are_set_are_sent():
    _, (body,) = play_on([says("hi")], token_filter=TokenFilter(top_p=0.9, top_k=20))
    assert (body["top_p"], body["top_k"], "min_p" in body) == (0.9, 20, False)


def test_a_malformed_call_gives_the_model_an_error_to_read():
    call = {"id": "theirs", "type": "function", "function": {"name": "search", "arguments": '{"name": '}}
    episode, bodies = play_on([says(None, "tool_calls", tool_calls=[call]), says()], tool_loop)
    assert episode.turns[0].info["tool_errors"] == 1
    assert (bodies[1]["messages"][-1]["tool_call_id"], bodies[1]["messages"][-1]["content"][:6]) == ("theirs", "Error:")


def test_a_busy_server_is_asked_again_when_it_says(waits):
    date = formatdate(http.time.time() + 100, usegmt=True)
    busy = [refuses(429, **{"Retry-After": "7"}), refuses(503), refuses(429, **{"Retry-After": date})]
    episode, bodies = play_on([*busy, says()])
    assert episode.rewards == {"agent": 1}
    assert waits == [7, 1, pytest.approx(85, abs=15)]
    assert bodies == [bodies[0]] * 4


@pytest.mark.parametrize(
    ("answer", "tries", "cause"),
    [
        (lambda: refuses(500, "engine dead"), 5, "engine dead"),
        (lambda: refuses(429, "quota", **{"Retry-After": "3600"}), 1, "quota"),
        (lambda: refuses(401, f"bad key {KEY}"), 1, "bad key <hidden:key>"),
        (lambda: refuses(307, Location="/elsewhere"), 1, "307"),
        (lambda: refuses(200, "upstream"), 1, "upstream"),
        (lambda: web.Response(text="<html>"), 1, "<html>"),
        (lambda: web.json_response({"choices": []}), 1, "not a chat completion"),
        (lambda: says(finish="abort"), 1, "abort"),
    ],
)
def test_a_server_failure_fails_the_episode_and_is_never_a_reward(answer, tries, cause):
    episode, bodies = play_on([answer() for _ in range(tries)])
    assert (episode.status, episode.rewards, len(bodies)) == ("failed", {}, tries)
    assert cause in episode.reason


@pytest.mark.parametrize(
    ("answers", "counts"),
    [
        (lambda: [says(finish="content_filter")], True),
        (lambda: [says(), refuses(400, "invalid tool call")], True),
        (lambda: [refuses(400, "no such model")], False),
        (lambda: [says(), refuses(401)], False),
        (lambda: [says(), says(finish="abort")], False),
    ],
)
def test_only_a_refusal_that_a_reply_can_cause_counts_against_the_model(answers, counts):
    async def twice(policy, example):
        return await forgiving(policy, example) + await forgiving(policy, example)

    episode, _ = play_on(answers(), twice)
    assert (episode.status, is_models_doing(episode)) == ("failed", counts)


def test_a_silent_server_meets_the_deadline_and_not_the_tasks_timeout(monkeypatch):
    monkeypatch.setattr(endpoint_client, "_REPLY_SECONDS", 0.6)
    episode, _ = play_on(asyncio.Event().wait, timeout=0.3)
    assert "did not answer within 0.6 s" in episode.reason


def test_a_server_that_is_down_is_named(waits):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = Endpoint(base_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1", model="m")
        episode = asyncio.run(run_on_endpoint(job(), TaskCode(name="t", agent=forgiving), endpoint))
    assert f"{endpoint.base_url}/chat/completions could not be reached" in episode.reason
    assert waits == [0.5, 1, 2, 4]


@pytest.mark.parametrize(
    "error", [{"code": "context_length_exceeded"}, {"message": "This model's maximum context length is 8 tokens."}]
)
def test_a_context_error_truncates_unless_a_shorter_reply_fits(error):
    assert play_on([refuses(400, **error), refuses(400, **error)], None)[0].status == "truncated"
    episode, bodies = play_on([refuses(400, **error), says()], None)
    assert (episode.answer, ["max_tokens" in body for body in bodies]) == ("hi", [True, False])


def test_the_tasks_context_limit_holds_by_the_servers_count():
    assert [play_on([says()], None, max_context=limit)[0].status for limit in (30, 31)] == ["truncated", "ok"]


def test_a_server_that_wants_the_newer_name_of_the_limit_gets_it():
    episode, bodies = play_on([refuses(400, "Use 'max_completion_tokens' instead."), says()], max_tokens=9)
    assert (episode.status, bodies[1]["max_completion_tokens"], "max_tokens" in bodies[1]) == ("ok", 9, False)


def test_choices_are_refused():
    episode, bodies = play_on([], lambda policy, _: policy.chat(HELLO, choices=["a", "b"]))
    assert (episode.status, bodies) == ("failed", [])
    assert "`choices`" in episode.reason


def test_episodes_share_a_bound_on_open_requests(monkeypatch):
    monkeypatch.setattr(endpoint_client, "_AT_ONCE", 3)
    state, full = SimpleNamespace(now=0, most=0), asyncio.Event()

    async def slow():
        state.now += 1
        state.most = max(state.most, state.now)
        if state.now == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0.03)
        state.now -= 1
        return says()

    *episodes, _ = play_on(slow, count=9)
    assert ([episode.status for episode in episodes], state.most) == (["ok"] * 9, 3)


def test_a_prefix_and_a_template_are_refused():
    episode, bodies = play_on([], lambda policy, _: policy.chat(HELLO, prefix="So"))
    assert (episode.status, "`prefix`" in episode.reason, bodies) == ("failed", True, [])
    episode, bodies = play_on([], chat_template="raw")
    assert (episode.status, "`chat_template`" in episode.reason, bodies) == ("failed", True, [])


def test_a_response_format_and_a_tool_choice_are_passed_on():
    async def agent(policy, example):
        await policy.chat(HELLO, response_format=Cat)
        await policy.chat(HELLO, tools=[search], tool_choice="required")
        await policy.chat(HELLO, tools=[search])

    _, (formatted, forced, free) = play_on([says(), says(), says()], agent)
    assert formatted["response_format"]["json_schema"] == {"name": "Cat", "schema": Cat.model_json_schema()}
    assert forced["tool_choice"] == "required" and not free.keys() & {"tool_choice", "response_format"}
