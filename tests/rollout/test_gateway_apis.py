"""The Responses and Messages APIs give the recorder what chat completions would, through their own clients."""

import asyncio
import base64
import json
import tracemalloc

import anthropic
import openai
import pytest
from msgspec.structs import replace

from cli.test_serve import served
from model.seeing import ONE, TALL, data_url, qwen
from rollout.api_shapes import APIS, Messages, Responses, typed
from rollout.clients import HELLO, SEARCH, ask, blocking, claude, post
from rollout.support import Script, assistant, hermes, job, model, run, turns, user
from rollout.test_endpoint import play_on, says
from rollout.test_images import assert_shows
from rollwright.config.task import TaskCode
from rollwright.rollout.episode import run_episode
from rollwright.rollout.gateway import routes
from rollwright.rollout.gateway import served as served_model
from rollwright.rollout.gateway.conversations import Conversations
from rollwright.types.request import Completion

THINK = "<think>\nhm\n</think>\n\n"
ADA = '{"name":"search","arguments":{"name":"Ada","age":36.0}}'
ADAPTIVE = {"type": "adaptive"}


def respond(policy, input, stream=False, **options):
    with blocking(policy) as client:
        if not stream:
            return client.responses.create(model="any", input=input, **options)
        with client.responses.stream(model="any", input=input, **options) as events:
            return events.get_final_response()


def message(policy, messages=HELLO, stream=False, **options):
    options = {"model": "any", "max_tokens": 200, "messages": messages} | options
    with claude(policy) as client:
        if not stream:
            return client.messages.create(**options)
        with client.messages.stream(**options) as events:
            return events.get_final_message()


def as_javascript(value):
    """With its keys in another order, and 1.0 as 1."""
    return json.loads(json.dumps(value, sort_keys=True).replace(".0", ""))


def through_chat(policy, stream, keep):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    while (reply := ask(policy, messages, tools=[SEARCH]).choices[0].message).tool_calls:
        messages.append(reply.model_dump(exclude=None if keep else {"reasoning_content"}))
        messages += [{"role": "tool", "tool_call_id": call.id, "content": "Oslo"} for call in reply.tool_calls]


def through_responses(policy, stream, keep):
    items, options = list(HELLO), {"tools": [Responses.tool], "instructions": "Be brief."}
    while not (got := respond(policy, items, stream, **options)).output_text.endswith("Oslo"):
        calls = [item for item in got.output if item.type == "function_call"]
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Oslo"} for call in calls]
        if keep == "previous":
            items, options["previous_response_id"] = results, got.id
        elif keep == "references":
            items += [*({"type": "item_reference", "id": item.id} for item in got.output), *results]
        else:
            items += [*(item for item in got.output if keep or item.type != "reasoning"), *results]


def through_messages(policy, stream, keep):
    messages, options = list(HELLO), {"tools": [Messages.tool]} | ({"thinking": ADAPTIVE} if keep else {})
    while True:
        system = [f"x-anthropic-billing-header: cch={len(messages)};", "Be brief."]
        options["system"] = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system]
        if (got := message(policy, messages, stream, **options)).stop_reason != "tool_use":
            return
        assert (got.content[0].type == "thinking") == keep
        calls = [block for block in got.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Oslo"} for call in calls]
        messages += [assistant(as_javascript([block.to_dict() for block in got.content])), user(results)]


def through_a_thread(policy, stream, keep):
    options = {"model": "any", "max_tokens": 200, "system": "Be brief.", "tools": [Messages.tool]}
    with claude(policy) as client:
        thread, sent = client.beta.messages.thread(**options), HELLO[0]
        while sent["content"]:
            if stream:
                with thread.stream(sent) as events:
                    got = events.get_final_message()
            else:
                got = thread.send(sent)
            calls = [block for block in got.content if block.type == "tool_use"]
            sent = user([{"type": "tool_result", "tool_use_id": call.id, "content": "Oslo"} for call in calls])


LOOPS = [(through_chat, True)]
LOOPS += [(loop, keep) for loop in (through_responses, through_messages) for keep in (True, False)]
LOOPS += [(through_responses, "previous"), (through_responses, "references"), (through_a_thread, False)]


@pytest.mark.parametrize(("loop", "keep"), LOOPS)
def test_every_api_records_the_tokens_of_policy_chat_on_one_branch(loop, keep):
    m = model("qwen3")
    texts = [f"Looking.\n{hermes(ADA)}\n{hermes()}", hermes("{broken"), hermes('{"name":"search","arguments":[1]}')]
    replies = [m.ids(THINK) + m.spells(text) for text in (*texts, hermes(ADA.replace("36.0", "NaN")), "Oslo")]

    def direct(policy, example):
        messages = [{"role": "system", "content": "Be brief."}, *HELLO]
        while (reply := policy.chat(messages, tools=[SEARCH])).tool_calls:
            results = [{"role": "tool", "tool_call_id": call["id"], "content": "Oslo"} for call in reply.tool_calls]
            messages += [reply.message, *results]

    expected = [turn.prompt_ids for turn in turns(m, direct, replies)]
    for stream in (False, True):
        got = turns(m, lambda policy, example: loop(policy, stream, keep), replies)  # noqa: B023
        assert [turn.parent for turn in got] == [None, 0, 1, 2, 3]
        assert [turn.prompt_ids for turn in got] == expected
        assert [turn.info for turn in got] == [{}] * 5


def test_reasoning_that_a_client_of_chat_completions_drops_stays_out_of_the_prompt():
    m = model("qwen3")
    replies = [m.ids(THINK) + m.says(text) for text in (hermes(ADA), "Oslo")]
    first, second = turns(m, lambda policy, example: through_chat(policy, False, keep=False), replies)
    assert first.reasoning and first.reasoning not in m.text(second.prompt_ids)
    assert second.parent is None


@pytest.mark.parametrize("loop", [through_responses, through_messages])
def test_a_served_model_has_the_same_routes_and_sees_the_reasoning_that_training_would(loop):
    m = model("qwen3")
    script = Script([m.says(THINK + hermes()), m.says("Oslo")])
    served(script, lambda server: loop(server, True, False))
    assert f"{THINK}<tool_call>" in m.text(list(script.requests[1].prompt_ids))


def test_an_edited_reply_is_taken_as_it_is_sent():
    m = model("qwen3")

    def agent(policy, example):
        thinking, call = (b.to_dict() for b in message(policy, tools=[Messages.tool], thinking=ADAPTIVE).content)
        result = user([{"type": "tool_result", "tool_use_id": call["id"]}])
        for edited in ([thinking | {"thinking": "other"}, call], [call | {"input": {"name": "Bob"}}]):
            message(policy, [*HELLO, assistant(edited), result], tools=[Messages.tool])

    _, first, second = turns(m, agent, [m.says(THINK + hermes()), m.says("a"), m.says("b")])
    assert (first.parent, "other" in m.text(first.prompt_ids), "hm" in m.text(first.prompt_ids)) == (None, True, False)
    assert (second.parent, "Bob" in m.text(second.prompt_ids)) == (None, True)


def test_codexs_custom_and_namespaced_tools_and_its_sealed_reasoning_come_back():
    m = model("qwen3")
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "s: X"}}
    tools = [patch, {"type": "namespace", "name": "mcp__people", "description": "", "tools": [Responses.tool]}]
    calls = [("patch", {"input": "a\nb"}), ("patch", {"text": 1}), ("mcp__people__search", {"name": "Ada"})]
    options = {"tools": tools, "store": False, "include": ["reasoning.encrypted_content"]}
    options |= {"instructions": "One.", "reasoning": {"effort": "medium", "summary": "auto"}, "stream": True}
    start = [{"role": "developer", "content": "Two."}, user("a"), user([{"type": "input_text", "text": "b"}])]

    def agent(policy, example):
        reasoning, *made = respond(policy, start, **options).output
        assert [(call.type, call.name, call.namespace) for call in made] == [
            *[("custom_tool_call", "patch", None)] * 2,
            ("function_call", "search", "mcp__people"),
        ]
        assert [call.input for call in made[:2]] == ["a\nb", '{"text": 1}']
        sealed = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
        results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in made]
        respond(policy, [*start, sealed, *made, *results], **options)
        respond(policy, [user("another start"), sealed, *made, *results], **options)

    written = "".join(hermes(json.dumps({"name": name, "arguments": arguments})) for name, arguments in calls)
    first, second, third = turns(m, agent, [m.says(THINK + written), m.says("a"), m.says("b")])
    assert first.messages == [{"role": "system", "content": "One.\n\nTwo."}, user("a\n\nb")]
    assert "s: X" in m.text(first.prompt_ids)
    assert (second.parent, third.messages[2]["reasoning_content"]) == (0, "hm")


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_prefill_stop_sequences_and_limit(stream):
    m = model()

    def agent(policy, example):
        begun = [*HELLO, assistant("It is")]
        got = message(policy, begun, stream, stop_sequences=["never", " END"])
        assert (got.content[0].text, got.stop_reason, got.stop_sequence) == (" four", "stop_sequence", " END")
        assert (got.usage.input_tokens, got.usage.output_tokens) == (len(m.expected(HELLO) + m.ids("It is")), 9)
        got = message(policy, [*begun, assistant(got.content), user("more")], stream, max_tokens=2)
        assert (got.content[0].text, got.stop_reason) == ("ab", "max_tokens")
        assert [(block.type, block.text) for block in message(policy, HELLO, stream).content] == [("text", "")]

    first, second, _ = turns(m, agent, [m.spells(" four END")[:-1], m.spells("abc"), [m.end]])
    assert (first.prefix, first.text, second.parent) == ("It is", "It is four", 0)


def test_anthropics_client_works_from_either_url_and_counts_tokens_without_a_turn():
    m = model("qwen3")

    def agent(policy, example):
        for url in (policy.base_url, policy.base_url.removesuffix("/v1")):
            with claude(policy, base_url=url) as client:
                counted = client.beta.messages.count_tokens(model="any", messages=HELLO, tools=[Messages.tool])
                assert counted.input_tokens == len(m.expected(HELLO, tools=[SEARCH]))
                (card,) = client.models.list()
                assert typed(anthropic.types.ModelInfo, card.to_dict()).id == "policy"
        headers = {"Authorization": "Bearer of-another-service", "x-api-key": policy.api_key}
        assert post(policy, Messages.body, headers, path="/v1/messages/count_tokens")[0] == 200
        with claude(policy, api_key="wrong") as client, pytest.raises(anthropic.AuthenticationError) as caught:
            client.messages.create(model="any", messages=HELLO, max_tokens=1)
        assert caught.value.body["error"]["type"] == "authentication_error"
        message(policy, thinking={"type": "disabled"}, output_config={"effort": "high"}, extra_body={"new_field": 1})

    (turn,) = turns(m, agent, [m.says("a")])
    assert turn.prompt_ids == m.expected(HELLO, enable_thinking=False)
    assert "`new_field`" in turn.info["notice"]


def test_images_reach_the_model_from_messages_and_from_tool_results():
    m = qwen("qwen3_vl")

    def block(file):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
        return {"type": "image", "source": source}

    def with_messages(policy, example):
        start = [user([block(ONE)])]
        (call,) = message(policy, start, tools=[Messages.tool]).content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": [block(TALL)]}
        message(policy, [*start, assistant([call]), user([result])], tools=[Messages.tool])

    def with_responses(policy, example):
        one, tall = ([{"type": "input_image", "image_url": data_url(file)}] for file in (ONE, TALL))
        got = respond(policy, [user(one)], tools=[Responses.tool])
        result = {"type": "function_call_output", "call_id": got.output[0].call_id, "output": tall}
        respond(policy, [result], tools=[Responses.tool], previous_response_id=got.id)

    for agent in (with_messages, with_responses):
        _, second = turns(m, agent, [m.says(hermes()), m.says("a")])
        assert second.parent == 0
        assert_shows(m, second, [ONE, TALL])


def test_an_evaluation_on_an_endpoint_speaks_every_api_but_has_no_tokens():
    def agent(policy, example):
        assert message(policy, stream=True).content[0].text == respond(policy, "hello", True).output_text == "Oslo"
        assert post(policy, Messages.body, path="/v1/messages/count_tokens")[0] == 400
        assert post(policy, {"messages": HELLO, "logprobs": True})[0] == 400

    episode, bodies = play_on([says("Oslo"), says("Oslo")], agent)
    assert (episode.reason, [body["messages"] for body in bodies]) == (None, [HELLO] * 2)


def test_formats_and_forced_tools_of_every_api_become_the_grammars_of_policy_chat():
    m, schema = model(), SEARCH["function"]["parameters"]
    shaped = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    named = {"type": "function", "function": {"name": "search"}}
    asked = [
        [{"response_format": shaped}, {"tool_choice": "required"}, {"tool_choice": named}],
        [
            {"text": {"format": {"type": "json_schema", "name": "n", "schema": schema}}},
            {"tool_choice": "required"},
            {"tool_choice": {"type": "function", "name": "search"}},
        ],
        [
            {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
            {"tool_choice": {"type": "any"}},
            {"tool_choice": {"type": "tool", "name": "search"}},
        ],
    ]

    def agent(policy, example):
        for options in asked[0]:
            policy.chat(HELLO, tools=[SEARCH], **options)
        for api, bodies in zip(APIS, asked, strict=True):
            for body in bodies:
                api.whole(post(policy, api.body | {"tools": [api.tool]} | body, path=api.path)[1])

    grammars = [turn.grammar for turn in turns(m, agent, [m.says(hermes())] * 12)]
    assert None not in grammars and grammars[0] not in grammars[1:3] and grammars[1] != grammars[2]
    assert grammars == grammars[:3] * 4


def test_the_clients_pass_over_keep_alives_anywhere_in_a_stream(monkeypatch):
    monkeypatch.setattr(routes, "_KEEP_ALIVE_SECONDS", 0)
    m = model("qwen3")

    def agent(policy, example):
        assert respond(policy, "hello", True).output_text == "It is here"
        assert message(policy, stream=True).content[0].text == "It is here"
        with blocking(policy) as client, client.chat.completions.stream(model="any", messages=HELLO) as events:
            assert events.get_final_completion().choices[0].message.content == "It is here"

    assert len(turns(m, agent, [m.says(THINK + "It is here")] * 3)) == 3


@pytest.mark.parametrize("call", [respond, message])
def test_an_agent_that_dies_of_either_apis_context_error_is_truncated(call):
    episode = run(model(), lambda policy, example: call(policy, [user("word " * 100)]), max_context=64)
    assert episode.status == "truncated"


def test_the_web_search_that_codex_offers_is_left_out_of_the_prompt_and_named():
    def agent(policy, example):
        for tools in ([{"type": "web_search"}], []):
            assert post(policy, APIS[1].body | {"tools": tools}, path=APIS[1].path)[0] == 200

    m = model()
    offered, plain = turns(m, agent, [m.says("Hi."), m.says("Hi.")])
    assert offered.prompt_ids == plain.prompt_ids
    assert "`web_search`" in offered.info["notice"]


def test_what_only_the_providers_own_servers_have_is_refused_by_name():
    link = {"type": "image", "source": {"type": "url", "url": "/etc/hostname"}}
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
    faults = [
        (APIS[1], {"tools": [{"type": "file_search"}]}, "`tools.0.type`"),
        (APIS[1], {"background": True}, "`background`"),
        (APIS[1], {"previous_response_id": "resp_1"}, "Nothing is stored"),
        (APIS[1], {"input": [user([{"type": "input_file", "file_id": "f"}])]}, "`input.0.content.0`"),
        (APIS[2], {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`tools.0.type`"),
        (APIS[2], {"mcp_servers": [{}]}, "`mcp_servers`"),
        (APIS[2], {"messages": [user([pdf])]}, "`messages.0.content.0`"),
        (APIS[2], {"messages": [user([link])]}, "must be a data URL"),
    ]

    def agent(policy, example):
        for api, fields, cause in faults:
            status, body = post(policy, api.body | fields, path=api.path)
            assert (status, cause in api.error(body)) == (400, True), body

    assert turns(model(), agent, []) == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("trained", [0, 1, 3])
def test_logprobs_are_the_samplers_and_do_not_change_what_is_trained(stream, trained):
    m, lists = model(), []
    ids = m.says("Hi 🦩 there")
    likeliest = [[(id_, -0.5), *((100 + rank, -1.0 - rank) for rank in range(5))] for id_ in ids]

    async def generate(request, on_tokens=lambda tokens: None):
        top = [row[: request.top_logprobs] for row in likeliest]
        completion = Completion(token_ids=ids, logprobs=[-0.5] * len(ids), top_logprobs=top, finish_reason="stop")
        for place in range(len(ids) - 1):
            on_tokens(completion[place : place + 1])
        return completion

    def agent(policy, example):
        with blocking(policy) as client:
            got = client.chat.completions.create(
                model="m", messages=HELLO, logprobs=True, top_logprobs=2, stream=stream
            )
            choices = [chunk.choices[0] for chunk in got] if stream else got.choices
        lists.append([entry for choice in choices if choice.logprobs for entry in choice.logprobs.content])
        lists.append(respond(policy, "hello", stream, top_logprobs=2).output[0].content[0].logprobs)

    episode = asyncio.run(
        run_episode(replace(job(), top_logprobs=trained), TaskCode(name="t", agent=agent), m.chat, generate)
    )
    assert episode.status == "ok", episode.reason
    for entries, turn in zip(lists, episode.turns, strict=True):
        assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "Hi 🦩 there<|im_end|>"
        assert {(e.logprob, *(top.logprob for top in e.top_logprobs)) for e in entries} == {(-0.5, -0.5, -1.0)}
        assert {entry.top_logprobs[1].token for entry in entries} == {m.text([100])}
        assert turn.reply.top_logprobs == ([row[:trained] for row in likeliest] if trained else [])


def test_responses_that_each_bring_the_whole_conversation_take_linear_memory():
    def held(count):
        conversations, items = Conversations(), []
        tracemalloc.start()
        for turn in range(count):
            items.append(user(f"{turn}" + "x" * 1000))
            conversations.add_response(f"resp_{turn}", json.loads(json.dumps(items)), [])
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert conversations.response("resp_2") == items[:3]
        return size

    assert held(40) < 2.3 * held(20)


def test_a_served_model_forgets_old_responses_but_not_a_conversation_that_goes_on(monkeypatch):
    monkeypatch.setattr(served_model, "_KEPT_BYTES", 20_000)
    m = model("qwen3")

    def client(server):
        ids = [respond(server, "first").id]
        for _ in range(8):
            ids.append(respond(server, "more", previous_response_id=ids[-1]).id)
        with pytest.raises(openai.BadRequestError) as caught:
            respond(server, "again", previous_response_id=ids[0])
        assert caught.value.code == "previous_response_not_found"

    script = Script([m.says("a")] * 9)
    served(script, client)
    assert "first" in m.text(list(script.requests[-1].prompt_ids))


def test_anthropics_client_starts_a_forgotten_thread_again(monkeypatch):
    monkeypatch.setattr(served_model, "_KEPT_BYTES", 0)
    m = model("qwen3")

    def client(server):
        with claude(server) as anthropics:
            thread = anthropics.beta.messages.thread(model="any", max_tokens=9)
            thread.send(user("first"))
            message(server)
            message(server)
            thread.send(user("more"))

    script = Script([m.says("a")] * 4)
    served(script, client)
    assert script.requests[-1].prompt_ids == m.expected([user("first"), assistant("a"), user("more")])
