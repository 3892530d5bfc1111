"""A prefill goes from a row of data into the first reply of the built-in tool agent."""

from agent.support import assistant, hermes, model, run, search, user
from rollwright import load_data, tools


def test_the_tool_agent_begins_only_its_first_reply_with_the_prefill():
    [example] = load_data([{"prompt": [user("Where?"), assistant("Let me look.")], "answer": "Oslo"}])
    m = model()
    episode = run(m, tools.agent([search]), [m.says(hermes()), m.says("Oslo")], example)
    first, second = episode.turns
    assert m.text(first.prompt_ids).endswith("Where?<|im_end|>\n<|im_start|>assistant\nLet me look.")
    assert (first.text, second.text, second.parent) == ("Let me look.", "Oslo", 0)
