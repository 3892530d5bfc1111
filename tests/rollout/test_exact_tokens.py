import asyncio
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.support import FAMILIES, Script, assistant, conversation, hermes, model, run, search, turns, user


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("ended", [True, False])
def test_later_turns_add_exactly_what_the_template_adds(family, ended):
    m = model(family)
    reply = m.says("hello") if ended else m.ids("hello")
    played = turns(m, conversation(3), [reply] * 3)
    assert [turn.parent for turn in played] == [None, 0, 1]
    expected = m.expected([user("q0"), assistant("hello"), user("q1"), assistant("hello"), user("q2")])
    assert m.text(played[2].prompt_ids) == m.text(expected)
    added = played[2].prompt_ids[len(played[1].prompt_ids) + len(reply) :]
    assert added == expected[-len(added) :]
    for turn in played:  # An end token is recorded if it was sampled, and only then.
        assert (turn.token_ids, turn.logprobs, turn.versions) == (reply, [-4.6] * len(reply), [3] * len(reply))
        assert (turn.text, turn.finish_reason) == ("hello", "stop" if ended else "length")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_loop_keeps_ids_that_would_not_survive_encoding(family):
    m = model(family)
    call = '{"name":"search","parameters":{"name":"Ada"}}' if family.startswith("llama3_") else "hello" + hermes()
    played = turns(m, conversation(3, tools=[search]), [m.spells(call), m.spells(call), m.says("Oslo")])
    assert [turn.parent for turn in played] == [None, 0, 1]
    assert [turn.finish_reason for turn in played] == ["tool_calls", "tool_calls", "stop"]
    assert played[0].token_ids == m.spells(call) != m.says(call)
    assert m.text(played[2].prompt_ids).count("Ada lives in Oslo.") == 2


def test_the_newline_after_a_reply_is_context_and_not_a_sampled_token():
    m = model("qwen2_5")
    first, second = turns(m, conversation(2, tools=[search]), [m.says(hermes()), m.says("Oslo")])
    added = second.prompt_ids[len(first.prompt_ids) + len(first.token_ids) :]
    assert (first.token_ids, second.token_ids) == (m.says(hermes()), m.says("Oslo"))
    assert added == m.ids(
        "\n<|im_start|>user\n<tool_response>\nAda lives in Oslo.\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("end", ["<|endoftext|>", "<|eom_id|>", "<|eot_id|>"])
def test_every_end_token_stops_a_reply_and_is_kept(end):
    m = model("llama3_1", ends=("<|eom_id|>",))
    script = Script([m.ids("hi" + end)] * 2)
    first, second = turns(m, conversation(2), script)
    assert script.requests[0].end_ids == set(m.ids("<|endoftext|><|eom_id|><|eot_id|>"))
    assert (first.text, first.finish_reason, first.token_ids) == ("hi", "stop", m.ids("hi" + end))
    closer = "<|eot_id|>" if end == "<|endoftext|>" else ""
    assert f"hi{end}{closer}<|start_header_id|>user" in m.text(second.prompt_ids)


def test_ids_that_overshoot_a_stop_string_are_kept():
    m = model()
    first, second = turns(m, conversation(2, stop="hel"), [m.ids("say hello")] * 2)
    assert (first.text, first.finish_reason, second.parent) == ("say ", "stop", 0)
    assert "say hello<|im_end|>\n<|im_start|>user\nq1" in m.text(second.prompt_ids)


def test_ids_beyond_the_vocabulary_are_kept_and_read_as_nothing():
    m = model()
    reply = [*range(len(m.tokenizer), len(m.tokenizer) + 40), *m.says("hi")]
    first, second = turns(m, conversation(2), [reply] * 2)
    assert (first.text, first.token_ids, second.parent) == ("hi", reply, 0)


def test_replies_trimmed_only_later_are_still_the_same_replies():
    async def agent(policy, example):
        messages = [user("q")]
        for _ in range(4):
            reply = await policy.chat(messages)
            messages = [each | {"content": each["content"].strip()} for each in messages]
            messages += [assistant(reply.text), user("q")]

    m = model()
    assert [turn.parent for turn in turns(m, agent, [m.spells(" hello\n")] * 4)] == [None, 0, 1, 2]


@pytest.mark.parametrize("rewrite", [lambda value: value, lambda value: json.dumps(value, indent=2, sort_keys=True)])
def test_reserialised_arguments_are_still_the_same_reply(rewrite):
    def keep(reply):
        function = {"name": "search", "arguments": rewrite(json.loads(reply.tool_calls[0]["function"]["arguments"]))}
        return {"role": "assistant", "content": None, "tool_calls": [{"id": "other", "function": function}]}

    m = model()
    reply = m.says(hermes('{"name":"search","arguments":{"name":"Å","age":1}}'))
    assert turns(m, conversation(2, keep, tools=[search]), [reply] * 2)[1].parent == 0


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        ([user("summary")], None),
        ([user("q"), assistant("edited"), user("r")], None),
        ([user("other"), assistant("hello"), user("r")], None),
        ([user("q"), assistant("hello"), user("r")], [search]),
    ],
)
def test_a_rewritten_history_starts_a_branch(messages, tools):
    async def agent(policy, example):
        await policy.chat([user("q")])
        await policy.chat(messages, tools=tools)

    m = model()
    second = turns(m, agent, [m.spells("hello")] * 2)[1]
    assert (second.parent, second.prompt_ids) == (None, m.chat.prompt_ids(messages, tools=tools))


def test_reasoning_that_the_template_drops_starts_a_branch():
    m = model("qwen3")
    first, second = turns(m, conversation(2), [m.says("<think>a</think>b"), m.says("<think>c</think>d")])
    assert [(turn.reasoning, turn.text) for turn in (first, second)] == [("a", "b"), ("c", "d")]
    assert (second.parent, second.prompt_ids) == (None, m.expected([user("q0"), assistant("b"), user("q1")]))


def test_reasoning_is_kept_through_a_tool_loop_until_the_next_question():
    m = model("qwen3")
    call, answer = m.says("<think>plan</think>" + hermes()), m.says("<think>done</think>Oslo")
    played = turns(m, conversation(4, tools=[search]), [call, call, answer, answer])
    assert [turn.parent for turn in played] == [None, 0, 1, None]
    assert "plan" not in m.text(played[3].prompt_ids)


def test_an_empty_think_block_that_the_template_drops_starts_a_branch():
    m = model("qwen3")
    second = turns(m, conversation(2), [m.says("b")] * 2, template_args={"enable_thinking": False})[1]
    assert second.parent is None
    assert second.prompt_ids == m.expected([user("q0"), assistant("b"), user("q1")], enable_thinking=False)


@pytest.mark.parametrize(("keep", "parent"), [(lambda r: r.message, 0), (lambda r: assistant(r.text), None)])
def test_with_a_template_that_knows_no_reasoning_the_agent_decides(keep, parent):
    m = model("qwen2_5")
    second = turns(m, conversation(2, keep), [m.says("<think>plan</think>b")] * 2)[1]
    assert second.parent == parent
    assert ("plan" in m.text(second.prompt_ids)) == (parent == 0)


def test_reasoning_that_the_prompt_opened_is_split_from_the_text():
    m = model("qwen3_thinking_2507")
    played = turns(m, conversation(2), [m.says("a\n</think>\n\nb"), m.ids("unfinished")])
    assert [(turn.reasoning, turn.text) for turn in played] == [("a", "b"), ("unfinished", "")]


def test_concurrent_forks_each_continue_their_own_ids():
    async def agent(policy, example):
        replies = await asyncio.gather(*(policy.chat([user("q")]) for _ in range(2)))
        await asyncio.gather(*(policy.chat([user("q"), reply.message, user("r")]) for reply in replies * 2))

    m = model()
    script = Script([m.spells("hello"), *[m.says("hello")] * 5])

    async def first_is_slowest(request):
        completion = await script(request)
        await asyncio.sleep(0.01 if len(script.requests) == 1 else 0)
        return completion

    played = turns(m, agent, first_is_slowest)
    assert [turn.parent for turn in played] == [None, None, 0, 1, 0, 1]
    assert played[0].token_ids == m.spells("hello")


def test_turns_keep_their_messages_as_sent_and_store_each_once():
    async def agent(policy, example):
        messages = [user("long " * 50)]
        first = policy.chat(messages)
        messages += [user("added")]
        await first
        await policy.chat(messages)
        messages[0]["content"] = "changed"

    m = model()
    first, second = pickle.loads(pickle.dumps(run(m, agent, [m.says("a")] * 2))).turns
    assert first.messages == [user("long " * 50)]
    assert second.messages[0] is first.messages[0]


PIECES = st.lists(
    st.sampled_from(["a", "hello", " ", "\n", "é", "1", '"', "<|im_end|>", "<|eot_id|>", "<bos>"]), max_size=5
)
STEPS = st.lists(st.tuples(st.integers(0, 9), PIECES.map("".join), PIECES.map("".join), st.booleans()), max_size=6)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(FAMILIES), STEPS)
def test_any_tree_of_calls_reuses_sampled_ids_and_reads_as_its_template(family, steps):
    m = model(family)
    parents = []

    async def agent(policy, example):
        histories = [[]]
        for pick, question, _, _ in steps:
            parents.append(pick % len(histories) - 1)
            messages = [*histories[parents[-1] + 1], user(f"{len(histories)}{question}")]
            histories.append([*messages, (await policy.chat(messages)).message])

    played = turns(m, agent, [m.spells("." + text)[: None if ended else -1] for _, _, text, ended in steps])
    assert [-1 if turn.parent is None else turn.parent for turn in played] == parents
    for turn in played:
        assert "".join(m.text(turn.prompt_ids).split()) == "".join(m.text(m.expected(turn.messages)).split())
        harmless = [message | {"content": "x"} for message in turn.messages]
        assert turn.prompt_ids.count(m.end) == m.expected(harmless).count(m.end)
