"""Replies that are given in part or in whole: `prefix` and `choices`."""

import pytest

from rollout.support import Script, assistant, conversation, hermes, model, run, search, turns, user
from rollout.test_prompts import sentencepiece
from rollwright.config.foreign_arguments import trl_arguments, verl_arguments
from rollwright.model.chat_spec import chat_spec
from rollwright.rollout.messages import split_prefill
from rollwright.rollout.scoring import decoder


def continued(m, messages):
    return m.tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=False)


@pytest.mark.parametrize("family", ["qwen2_5", "llama3", "gemma"])
def test_a_prefix_is_in_the_prompt_and_the_text_but_not_in_the_trained_ids(family):
    m = model(family)
    first, second = turns(m, conversation(2, prefix="The answer is"), [m.spells(" 42")] * 2)
    assert first.prompt_ids == continued(m, [user("q0"), assistant("The answer is")])
    assert (first.token_ids, first.text) == (m.spells(" 42"), "The answer is 42")
    expected = continued(m, [user("q0"), assistant("The answer is 42"), user("q1"), assistant("The answer is")])
    assert (second.parent, m.text(second.prompt_ids)) == (0, m.text(expected))


def test_sentencepiece_adds_no_space_before_a_prefix_and_drops_none_after_it():
    m = sentencepiece("first")
    (turn,) = turns(m, conversation(1, prefix="hello"), [[m.tokenizer.convert_tokens_to_ids("▁hello"), m.end]])
    assert turn.prompt_ids == continued(m, [user("q0"), assistant("hello")])
    assert turn.text == "hello hello"


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "qwen3_5_think"])
def test_a_think_prefix_opens_the_reasoning_once(family):
    m = model(family)
    (turn,) = turns(m, conversation(1, prefix="<think>\nLet me"), [m.says(" see.\n</think>\n\n4")])
    assert m.text(turn.prompt_ids).endswith("assistant\n<think>\nLet me")
    assert (turn.reasoning, turn.text) == ("Let me see.", "4")


def test_a_prefix_can_begin_a_tool_call():
    m, prefix = model(), '<tool_call>\n{"name":"search",'
    replies = [m.says(hermes().removeprefix(prefix))] * 2
    first, second = turns(m, conversation(2, prefix=prefix, tools=[search]), replies)
    assert (first.text, first.finish_reason, second.parent) == ("", "tool_calls", 0)
    assert "Ada lives in Oslo." in m.text(second.prompt_ids)


@pytest.mark.parametrize(
    ("prefix", "stop", "sampled", "text", "kept"),
    [("```py\n", "```", "1\n```", "```py\n1\n", "1\n```"), ("a\n", "\n\n", "\nb\n\n", "a", "\n")],
    ids=["inside the prefix", "across its end"],
)
def test_a_stop_string_counts_if_the_model_completes_it(prefix, stop, sampled, text, kept):
    m = model()
    (turn,) = turns(m, conversation(1, prefix=prefix, stop=stop), [m.spells(sampled)[:-1]])
    assert (turn.text, m.text(turn.token_ids), turn.finish_reason) == (text, kept, "stop")
    assert len(turn.logprobs) == len(turn.versions) == len(turn.token_ids)


def test_choices_are_whole_replies_and_only_their_rest_is_sampled():
    m = model()
    script = Script([m.says(" right")])
    (turn,) = turns(m, conversation(1, prefix="go", choices=["go left", "stay", "go right"]), script)
    assert (turn.choice_ids, turn.text) == ([m.says(" left"), m.says(" right")], "go right")
    assert "put the prefix before each" in run(m, conversation(1, prefix="go", choices=["left"])).reason


def test_a_prefix_that_spells_an_end_token_stays_text():
    m = model()
    (turn,) = turns(m, conversation(1, prefix="<|im_end|>"), [m.says("a")])
    assert (turn.prompt_ids.count(m.end), turn.text) == (m.expected([user("q0")]).count(m.end), "<|im_end|>a")


def test_a_prefix_must_be_text_and_must_fit():
    assert "prefix must be a string" in run(model(), conversation(1, prefix=[1])).reason
    assert run(model(), conversation(1, prefix="word " * 100), max_context=64).status == "truncated"


@pytest.mark.parametrize(
    ("last", "prefix"),
    [
        (assistant("<think>"), "<think>"),
        (assistant([{"type": "text", "text": "So"}]), "So"),
        (assistant("") | {"reasoning_content": "Hm"}, "<think>\nHm"),
        (assistant("So") | {"reasoning_content": "Hm"}, "<think>\nHm\n</think>\n\nSo"),
    ],
)
def test_a_final_assistant_message_is_a_prefix(last, prefix):
    assert split_prefill([user("q"), last]) == ([user("q")], prefix)
    assert split_prefill([last, user("q")]) == ([last, user("q")], "")


@pytest.mark.parametrize(
    ("make", "prefill", "sampled", "whole", "answer"),
    [
        (model, "<think>", ["Ġa", "</think>", "4"], "<think> a</think>4", "4"),
        (model, "It is", ["Ġ", "4"], "It is 4", "It is 4"),
        (lambda: sentencepiece("first"), "hello", ["▁hello"], "hello hello", "hello hello"),
    ],
)
def test_a_task_with_no_agent_continues_a_prefill_and_rewards_see_all_of_it(make, prefill, sampled, whole, answer):
    m = make()
    messages = [user("q"), assistant(prefill)]
    episode = run(m, None, [[*m.tokenizer.convert_tokens_to_ids(sampled), m.end]], {"messages": messages})
    (turn,) = episode.turns
    assert (turn.prompt_ids, turn.prefix, episode.answer) == (continued(m, messages), prefill, answer)
    decode = decoder(chat_spec(m.tokenizer, set(), 512))
    assert trl_arguments([episode], decode, as_text=False)["completions"] == [[assistant(whole)]]
    assert verl_arguments(episode, decode)[1] == whole


@pytest.mark.parametrize(
    ("family", "choice"),
    [
        ("qwen2_5", hermes()),
        ("smollm2", hermes()),
        (
            "qwen3_5_think",
            "<tool_call>\n<function=search>\n<parameter=name>\nAda\n</parameter>\n</function>\n</tool_call>",
        ),
        ("llama3_1", '{"name": "search", "parameters": {"name": "Ada"}}'),
        ("mistral_lists", '[TOOL_CALLS][{"name": "search", "arguments": {"name": "Ada"}}]'),
    ],
)
def test_a_choice_that_is_a_tool_call_is_parsed_and_run(family, choice):
    m = model(family)
    agent = conversation(2, choices=[choice, "Oslo"], tools=[search])
    first, second = turns(m, agent, [m.says(choice), m.says("Oslo")])
    assert first.token_ids in first.choice_ids
    assert [call["function"] for call in first.tool_calls] == [{"name": "search", "arguments": '{"name": "Ada"}'}]
    assert (first.text, first.finish_reason, second.text) == ("", "tool_calls", "Oslo")
    assert "Ada lives in Oslo." in m.text(second.prompt_ids)


def test_a_choice_has_its_reasoning_split_off_and_without_tools_a_call_is_text():
    m, choice = model("qwen3"), f"<think>\nhm\n</think>\n\n{hermes()}"
    (turn,) = turns(m, conversation(1, choices=[choice]), [m.says(choice)])
    assert (turn.reasoning, turn.text, turn.tool_calls) == ("hm", hermes(), [])
