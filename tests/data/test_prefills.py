"""A prefill goes from a row of data into the first reply of an agent."""

import openai
import pytest

from rollout.support import assistant, hermes, model, run, search, user
from rollwright import load_data, tools


def test_the_tool_agent_begins_only_its_first_reply_with_the_prefill():
    [example] = load_data([{"prompt": [user("Where?"), assistant("Let me look.")], "answer": "Oslo"}])
    m = model()
    episode = run(m, tools.agent([search]), [m.says(hermes()), m.says("Oslo")], example)
    first, second = episode.turns
    assert m.text(first.prompt_ids).endswith("Where?<|im_end|>\n<|im_start|>assistant\nLet me look.")
    assert (first.text, second.text, second.parent) == ("Let me look.", "Oslo", 0)


def through_chat(policy, messages):
    return policy.chat(messages).message


def through_a_client(policy, messages):
    with openai.OpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
        return assistant(client.chat.completions.create(model="m", messages=messages).choices[0].message.content)


@pytest.mark.parametrize("ask", [through_chat, through_a_client])
@pytest.mark.parametrize("rest", [" Oslo", ""])
def test_an_agent_that_passes_on_the_messages_continues_their_prefill(ask, rest):
    def agent(policy, example):
        messages = [system, *example["messages"]]
        messages += [ask(policy, messages), user("Sure?")]
        ask(policy, messages)

    [example] = load_data([{"prompt": [user("Where?"), assistant("It is in")], "answer": "Oslo"}])
    m, system = model(), {"role": "system", "content": "Be brief."}
    first, second = run(m, agent, [m.spells(rest), m.says("Yes")], example).turns
    assert first.prompt_ids == m.expected([system, user("Where?")]) + m.ids("It is in")
    assert (first.token_ids, second.parent, second.text) == (m.spells(rest), 0, "Yes")
    expected = m.expected([system, user("Where?"), assistant(f"It is in{rest}"), user("Sure?")])
    assert m.text(second.prompt_ids) == m.text(expected)


@pytest.mark.parametrize(("options", "prefix"), [({"choices": ["Oslo"]}, ""), ({"prefix": "In"}, "In")])
def test_an_agents_own_choices_or_prefix_replace_the_prefill(options, prefix):
    [example] = load_data([{"prompt": [user("Where?"), assistant("It is in")], "answer": "Oslo"}])
    m = model()
    [turn] = run(m, lambda policy, e: policy.chat(e["messages"], **options) and 1, [m.says("Oslo")], example).turns
    assert turn.prompt_ids == m.expected([user("Where?")]) + m.ids(prefix)
