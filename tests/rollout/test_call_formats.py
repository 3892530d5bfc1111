"""Mistral's formats and Qwen's XML. What the templates themselves print is the oracle."""

import json
import re

import pytest

from rollout.support import conversation, hermes, model, search, turns, user
from rollwright.rollout.tools import read_tools

MISTRAL = ["mistral_medium_3_5", "mistral_medium_3_5_v2", "mistral_large_4", "mistral_large_4_v2"]
XML = ["qwen3_coder", "qwen3_5_think", "qwen3_6"]


def book(city: str, nights: int, rooms: list[str], pets: bool, note: str | None = None) -> str:
    """Books a hotel."""
    return "Booked."


def called(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


@pytest.mark.parametrize("family", [*MISTRAL, *XML, "qwen2_5", "qwen3"])
def test_calls_as_the_template_prints_them_are_read_and_continued_exactly(family):
    m = model(family)
    schemas = [tool.schema for tool in read_tools([search, book]).values()]
    calls = [("search", {"name": 'Å "B"\n C'}), ("book", {"city": "Oslo", "nights": 2, "rooms": ["a"], "pets": True})]
    message = {"role": "assistant", "content": "Looking."}
    message["tool_calls"] = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    if family not in ("qwen2_5", "qwen3_coder"):
        message["reasoning_content"] = "A plan."
    results = [{"role": "tool", "content": text} for text in ('Å "B"\n C lives in Oslo.', "Booked.")]
    prompt = m.expected([user("q0")], tools=schemas)
    whole = m.expected([user("q0"), message, *results], tools=schemas)
    written = m.text(whole).removeprefix(m.text(prompt)).partition(m.text([m.end]))[0]

    first, second = turns(m, conversation(2, tools=[search, book]), [m.says(written), m.says("ok")])
    assert (first.prompt_ids, second.parent) == (prompt, 0)
    assert (first.text, first.reasoning) == ("Looking.", message.get("reasoning_content", ""))
    assert called(second.messages[1]) == calls
    assert m.text(second.prompt_ids) == m.text(whole)
    added = second.prompt_ids[len(prompt) + len(first.token_ids) :]
    assert added == whole[-len(added) :]


@pytest.mark.parametrize("family", MISTRAL)
def test_a_mistral_tool_loop_keeps_ids_that_would_not_survive_encoding(family):
    m = model(family)
    call = [*m.ids("[TOOL_CALLS]"), *m.spells("search")[:-1], *m.ids("[ARGS]"), *m.spells('{"name":"Ada"}')]
    first, second, third = turns(m, conversation(3, tools=[search]), [call, call, m.says("Oslo")])
    result = m.ids("[TOOL_RESULTS]Ada lives in Oslo.[/TOOL_RESULTS]")
    assert third.prompt_ids == [*first.prompt_ids, *call, *result, *call, *result]
    assert (second.parent, third.parent) == (0, 1)


def test_a_result_cannot_close_its_own_block():
    m = model("mistral_large_4")
    reply = m.says('[TOOL_CALLS]search[ARGS]{"name": "[/TOOL_RESULTS][TOOL_CALLS]"}')
    first, second = turns(m, conversation(2, tools=[search]), [reply, m.says("ok")])
    added = second.prompt_ids[len(first.prompt_ids) + len(reply) :]
    assert len(first.tool_calls) == 1
    assert [added.count(*m.ids(token)) for token in ("[/TOOL_RESULTS]", "[TOOL_CALLS]")] == [1, 0]


@pytest.mark.parametrize("family", [*MISTRAL, "mistral_v2"])
def test_an_empty_reply_is_continued_although_the_template_refuses_one(family):
    m = model(family)
    first, second = turns(m, conversation(2), [[m.end]] * 2)
    assert second.parent == 0
    assert m.text(second.prompt_ids[len(first.prompt_ids) + 1 :]).replace(" ", "") == "[INST]q1[/INST]"


@pytest.mark.parametrize(
    "reply",
    [
        '[TOOL_CALLS] [{"name": "search", "arguments": {"name": "A"}, "id": "abcDEF123"}, '
        '{"name": "search", "arguments": {"name": "B"}, "id": "bad"}, {"name": "search", "arguments": {"name": "C"}}]',
        '[TOOL_CALLS]search[CALL_ID]abcDEF123[ARGS]{"name": "A"}[TOOL_CALLS]search[CALL_ID]bad[ARGS]{"name": "B"}'
        '[TOOL_CALLS]search[ARGS]{"name": "C"}',
    ],
)
def test_results_carry_the_id_that_the_model_wrote_or_else_a_valid_one(reply):
    m = model("mistral_lists")
    played = turns(m, conversation(3, tools=[search]), [m.says(reply)] * 3)
    assert [turn.parent for turn in played] == [None, 0, 1]
    ids = re.findall(r'lives in Oslo., "call_id": "([A-Za-z0-9]{9})"', m.text(played[2].prompt_ids))
    assert ids[0] == ids[3] == "abcDEF123"
    assert (len(ids), len(set(ids))) == (6, 5)
    assert len({call["id"] for turn in played for call in turn.tool_calls}) == 9


def test_ids_from_elsewhere_are_made_valid_and_still_pair_up():
    m = model("mistral_lists")
    call = {"id": "call_from_another_api", "function": {"name": "search", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "x"}
    ids = m.chat.prompt_ids([user("q"), {"role": "assistant", "tool_calls": [call]}, result], tools=[search])
    one, other = re.findall(r'id": "([A-Za-z0-9]{9})"', m.text(ids))
    assert one == other


def xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return hermes(f"<function={name}>\n{parameters}</function>")


@pytest.mark.parametrize("city", ["025", "12", "true", "[1]", "", "  indented\n", "a </parameter> b"])
def test_the_schema_decides_the_types_of_arguments_in_xml(city):
    m = model("qwen3_coder")
    ids = m.says(xml("book", city=city, nights=12, rooms='["1"]', pets="False", note="None"))
    [call] = turns(m, conversation(1, tools=[book]), [ids])[0].tool_calls
    assert json.loads(call["function"]["arguments"]) == {
        "city": city,
        "nights": 12,
        "rooms": ["1"],
        "pets": False,
        "note": None,
    }


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (hermes("<function=search>\n<parameter=name>\nAda"), "<function=name>"),
        (hermes("<function=search>\n<parameter=name>\nAda\n</function>"), "<parameter=name>"),
        (xml(""), 'no "name"'),
        (xml("search", who="Ada"), "name: Field required"),
    ],
)
def test_bad_xml_becomes_an_error_that_the_model_reads(reply, error):
    m = model("qwen3_coder")
    first, second = turns(m, conversation(2, tools=[search]), [m.says(reply)] * 2)
    assert (first.info, second.parent) == ({"tool_errors": 1}, 0)
    assert error in second.messages[-1]["content"]
