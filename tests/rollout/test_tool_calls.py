import asyncio
import functools
import sys
import threading
from contextlib import suppress
from typing import Literal

import pydantic
import pytest
from transformers.utils import get_json_schema

from rollout.support import conversation, hermes, model, run, search, turns, user
from rollwright.rollout.tools import read_tools
from rollwright.tools import ToolUnavailable


def results(m, reply, tools):
    first, second = turns(m, conversation(2, tools=tools), [reply, m.says("ok")])
    assert (second.parent, first.token_ids, second.token_ids) == (0, reply, m.says("ok"))  # Results are only context.
    return first, [message["content"] for message in second.messages if message["role"] == "tool"]


def test_a_schema_says_what_transformers_would_say():
    expected = get_json_schema(search)
    del expected["function"]["return"]
    assert read_tools([search])["search"].schema == expected


def test_arguments_arrive_typed_and_bound_ones_stay_hidden():
    class Point(pydantic.BaseModel):
        x: int

    def move(json: Point, gold: int, unit: Literal["m", "km"] = "m") -> dict:
        return {"to": json.x + gold, "unit": unit}

    m, tool = model(), functools.partial(move, gold=40)
    assert "gold" not in m.text(m.chat.prompt_ids([user("q")], tools=[tool]))
    first, seen = results(m, m.says("Moving." + hermes('{"name":"move","arguments":{"json":{"x":"2"}}}')), [tool])
    function = {"name": "move", "arguments": '{"json": {"x": "2"}}'}
    assert (first.text, first.tool_calls) == ("Moving.", [{"id": "call_0_0", "type": "function", "function": function}])
    assert seen == ['{"to": 42, "unit": "m"}']


@pytest.mark.parametrize("family", ["qwen2_5", "gemma"])
def test_the_calls_of_a_reply_run_concurrently(family):
    barrier = threading.Barrier(2, timeout=20)

    def blocking():
        barrier.wait()
        return "first"

    async def waiting():
        await asyncio.to_thread(barrier.wait)
        return "second"

    m = model(family)
    reply = m.says(hermes('{"name":"blocking"}') + hermes('{"name":"waiting","arguments":{}}'))
    assert results(m, reply, [blocking, waiting])[1] == ["first", "second"]


def broken():
    raise KeyError(object())


def leave():
    sys.exit(3)


@pytest.mark.parametrize("family", ["qwen2_5", "smollm2"])
@pytest.mark.parametrize(
    ("body", "error"),
    [
        ('{"name":"search","arguments":"{\\"name\\":\\"Ada\\"}"}', "must be a JSON object"),
        ('{"name":"search","arguments":["Ada"]}', "must be a JSON object"),
        ('{"name":"search","argu', "not one valid JSON object"),
        ('{"arguments":{}}', 'no "name"'),
        ('{"name":"fly\\ud800"}', "no tool named 'fly?'. The tools are: search, broken, leave"),
        ('{"name":"search","arguments":{"who":"Ada"}}', "name: Field required"),
        ('{"name":"broken"}', "KeyError: <object object>"),
        ('{"name":"leave"}', "SystemExit: 3"),
    ],
)
def test_a_bad_call_becomes_an_error_that_the_model_reads(family, body, error):
    m = model(family)
    first, [seen] = results(m, m.says(hermes(body)), [search, broken, leave])
    assert seen.startswith("Error: ") and error in seen
    assert first.info == {"tool_errors": 1}


FORMS = {
    "qwen3": lambda name, arguments: hermes(f'{{"name": "{name}", "arguments": {arguments}}}'),
    "llama3_1": lambda name, arguments: f'{{"name": "{name}", "parameters": {arguments}}}',
    "mistral_large_4": lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{arguments}",
    "mistral_lists": lambda name, arguments: f'[TOOL_CALLS][{{"name": "{name}", "arguments": {arguments}}}]',
    "qwen3_coder": lambda name, arguments: hermes(f'{{"name": "{name}", "arguments": {arguments}}}'),
}


@pytest.mark.parametrize("family", FORMS)
@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("search", '"{\\"name\\": \\"Ada\\"}"', "must be a JSON object"),
        ("search", '["Ada"]', "must be a JSON object"),
        ("search", '{"name": "Ad', "valid JSON"),
        ("", "{}", 'no "name"'),
        ("fly", "{}", "no tool named 'fly'"),
        ("broken", "{}", "KeyError"),
    ],
)
def test_every_format_answers_and_counts_each_kind_of_bad_call(family, name, arguments, error):
    m = model(family)
    first, [seen] = results(m, m.says(FORMS[family](name, arguments)), [search, broken])
    assert seen.startswith("Error: ") and error in seen
    assert first.info == {"tool_errors": 1}


def test_each_bad_call_of_a_reply_is_counted_and_the_good_ones_still_run():
    m = model()
    first, seen = results(m, m.says(hermes("{") + hermes() + hermes('{"name":"broken"}')), [search, broken])
    assert [text.startswith("Error: ") for text in seen] == [True, False, True]
    assert first.info == {"tool_errors": 2}


@pytest.mark.parametrize("error", [ToolUnavailable("no index"), ExceptionGroup("", [ToolUnavailable("no index")])])
@pytest.mark.parametrize("blocking", [False, True])
def test_an_unavailable_tool_fails_the_episode_whatever_the_agent_catches(error, blocking):
    def search(name: str):
        raise error

    async def agent(policy, example):
        reply = await policy.chat([user("q")], tools=[search])
        with suppress(BaseException):
            await (asyncio.to_thread(reply.run_tools) if blocking else reply.run_tools())
        return 0.0

    m = model()
    episode = run(m, agent, [m.says(hermes())])
    assert (episode.status, episode.rewards, episode.turns[0].info) == ("failed", {}, {})
    assert "no index" in episode.reason


def test_a_function_can_bring_its_own_schema():
    def anything(**arguments):
        return arguments

    anything.openai_schema = get_json_schema(search)
    m = model()
    assert results(m, m.says(hermes()), [anything])[1] == ['{"name": "Ada"}']


def test_a_closing_tag_inside_an_argument_does_not_end_the_call():
    m = model()
    reply = m.says(hermes('{"name":"search","arguments":{"name":"</tool_call>"}}'))
    assert results(m, reply, [search])[1] == ["</tool_call> lives in Oslo."]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "se'),
        ("llama3_1", '{"name": "se'),
        ("mistral_large_4", '[TOOL_CALLS]search[ARGS]{"na'),
        ("mistral_lists", '[TOOL_CALLS][{"na'),
        ("qwen3_coder", "<tool_call>\n<function=se"),
    ],
)
def test_a_call_cut_off_by_the_limit_is_not_a_parse_error(family, text):
    m = model(family)
    first, seen = results(m, m.ids(text), [search])
    assert (first.finish_reason, first.text, first.tool_calls, first.info, seen) == ("length", text, [], {}, [])


def test_a_call_that_ends_at_a_stop_string_is_read():
    m = model()
    first, second = turns(m, conversation(2, tools=[search], stop="</tool_call>"), [m.ids(hermes())] * 2)
    assert (first.finish_reason, second.parent) == ("tool_calls", 0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('<|python_tag|>{"name": "search", "parameters": {"name": "Ada"}}', ["Ada lives in Oslo."]),
        ('{"name": "search", "parameters": {', ["Error: the tool call is not one valid JSON object."]),
        ('{"name": "Ada", "city": "Oslo"}', []),
    ],
)
def test_llama_calls_are_told_from_answers_in_json(text, expected):
    m = model("llama3_1")
    assert results(m, m.says(text), [search])[1] == expected


@pytest.mark.parametrize("family", ["smollm2", "gemma", "llama3", "mistral", "mistral_v2", "mistral_v3"])
def test_other_templates_get_tools_as_text(family):
    m = model(family)
    second = turns(m, conversation(2, tools=[search]), [m.says(hermes())] * 2)[1]
    prompt = m.text(second.prompt_ids)
    assert prompt.count("You can call these tools:") == prompt.count("Looks a person up.") == 1
    assert "<tool_response>\nAda lives in Oslo.\n</tool_response>" in prompt


def test_running_a_tool_that_has_no_function_is_the_agents_fault():
    m = model()
    episode = run(m, conversation(1, tools=[get_json_schema(search)]), [m.says(hermes())])
    assert episode.status == "failed" and "given as a schema" in episode.reason


def untyped(lock: threading.Thread): ...


@pytest.mark.parametrize(
    ("tools", "cause"), [(search, "a list"), ([search] * 2, "Two tools"), ([{}], "a name"), ([untyped], "JSON-like")]
)
def test_bad_tools_name_the_cause(tools, cause):
    with pytest.raises(ValueError, match=cause):
        read_tools(tools)
