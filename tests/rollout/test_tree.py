"""A turn costs what is new in it, at every stage, and the work that is saved changes no prompt."""

import json
import pickle
import socket
from array import array
from contextlib import suppress
from queue import SimpleQueue

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout.support import FAMILIES, Script, assistant, conversation, model, run, turns, user
from rollout.test_long_prompts import tokenised  # noqa: F401
from rollout.test_prompts import sentencepiece
from rollwright import ContextFull
from rollwright.rollout import history
from rollwright.sampler.protocol import RequestEncoder, read_requests
from rollwright.store.entries import episode_from_entry, episode_to_entry
from rollwright.types import tokens
from rollwright.types.memory import pack_memory, unpack_memory
from rollwright.types.request import Completion, Request
from rollwright.types.tokens import TreePath, id_array
from rollwright.types.values import pack, unpack
from rollwright.workers.rpc import Channel

# Qwen3's template drops the reasoning of earlier replies, so that every turn starts a branch.
REPLIES = {"qwen2_5": "reply {}", "qwen3": "<think>\nlet me see\n</think>\n\nreply {}"}


def taking_turns(count, players):
    async def agent(policy, example):
        conversations = [[user(f"You are player {player}.")] for player in range(players)]
        for number in range(count):
            messages = conversations[number % players]
            messages += [(await policy.chat(messages)).message, user(f"q{number}")]

    return agent


def episode_of(family, count, players=1):
    m = model(family)
    script = Script(m.says(REPLIES[family].format(number)) for number in range(count))
    episode = run(m, taking_turns(count, players), script)
    assert len(episode.turns) == count, episode.reason
    assert sum(turn.parent is None for turn in episode.turns) == (count if family == "qwen3" else players)
    return episode, script.requests


def bytes_sent(requests):
    encoder = RequestEncoder()
    # The tree has grown since the earlier requests were made, so the first one carries all of it.
    return sum(len(pickle.dumps(encoder.encode(0, request, "t", session=1))) for request in requests)


@pytest.mark.parametrize("players", [1, 2])
@pytest.mark.parametrize("family", REPLIES)
def test_ten_times_the_turns_cost_ten_times_as_much(family, players, tokenised):  # noqa: F811
    def costs(count):
        before = tokenised()
        episode, requests = episode_of(family, count, players)
        entry = pack(episode_to_entry(episode))
        read_back = episode_from_entry(unpack(entry))
        assert read_back == episode
        sizes = [len(pickle.dumps(episode)), len(entry), len(pickle.dumps(read_back)), bytes_sent(requests)]
        return np.array([*sizes, tokenised() - before])

    assert max(costs(100) / costs(10)) < 12


@pytest.mark.parametrize("template_args", [{}, {"enable_thinking": False}])
def test_a_turn_that_starts_a_branch_does_not_try_every_earlier_turn(monkeypatch, template_args):
    m, hashed = model("qwen3"), []
    monkeypatch.setattr(history, "hash", lambda text: hashed.append(len(text)) or hash(text), raising=False)
    replies = [m.says("reply" if template_args else REPLIES["qwen3"].format(number)) for number in range(50)]
    assert {turn.parent for turn in turns(m, conversation(50), replies, template_args=template_args)} == {None}
    assert len(hashed) <= 2 * 50


def test_a_refused_prompt_is_not_kept():
    m = model()

    async def agent(policy, example):
        messages = [user("q0")]
        for number in range(1, 4):
            with pytest.raises(ContextFull):
                await policy.chat([*messages, user("word " * 300)])
            messages += [(await policy.chat(messages)).message, user(f"q{number}")]

    *_, last = recorded = turns(m, agent, [m.says("a")] * 3, max_context=200)
    assert [turn.parent for turn in recorded] == [None, 0, 1]
    assert last.prompt_ids == m.expected(last.messages)
    for path in (last.prompt, last.conversation):
        assert sum(len(items) for _, _, items in path.segments) == len(path)


def test_an_agent_that_retries_a_refused_call_for_ever_times_out():
    async def agent(policy, example):
        while True:
            with suppress(ContextFull):
                await policy.chat([user("word " * 300)])

    assert run(model(), agent, max_context=200, timeout=0.1, max_calls=10**5).cause == "timeout"


def test_numbers_that_are_equal_but_read_differently_are_told_apart():
    m, call = model(), {"function": {"name": "f", "arguments": {}}}

    async def agent(policy, example):
        messages = [user("q0"), {"role": "assistant", "content": "", "tool_calls": [call]}, user("q1")]
        for value in (1, True, 1.0):
            call["function"]["arguments"]["x"] = value
            await policy.chat(messages)

    for turn, text in zip(turns(m, agent, [m.says("a")] * 3), ("1", "true", "1.0"), strict=True):
        assert f'{{"x": {text}}}' in m.text(turn.prompt_ids)
        assert json.dumps(turn.messages[1]["tool_calls"][0]["function"]["arguments"]["x"]) == text


def test_a_memory_can_hold_an_episode():
    episode, _ = episode_of("qwen2_5", 2)
    assert (
        unpack_memory(pack_memory({"best": episode}))["best"]["turns"][1]["prompt_ids"] == episode.turns[1].prompt_ids
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_message_that_the_agent_edits_in_place_is_sent_as_it_is_now(family):
    m, expected = model(family), []

    async def agent(policy, example):
        messages = [user("q0"), assistant("a0"), user("q1")]
        for place, text in ((0, "q0"), (0, "other"), (1, "changed"), (0, "q0"), (2, "<|im_start|")):
            messages[place]["content"] = text
            expected.append(m.expected(messages))
            await policy.chat(messages)

    recorded = turns(m, agent, [m.says("unused")] * 5)
    assert [turn.prompt_ids for turn in recorded] == expected
    assert [turn.messages[0]["content"] for turn in recorded] == ["q0", "other", "other", "q0", "q0"]


@pytest.mark.parametrize("strip", [False, True])
@pytest.mark.parametrize("scheme", ["first", "always", "legacy"])
def test_a_text_gives_the_same_ids_in_pieces_as_whole(scheme, strip):
    codec, known = sentencepiece(scheme, strip).chat.codec, {}
    words = [*codec.aliases.values(), *codec.added, "a", "b", " ", "  ", "\n"]

    @given(st.lists(st.sampled_from(words), max_size=12).map("".join))
    def check(text):
        assert codec.encode_in_pieces(text, None, known) == codec.encode(text)

    check()


def test_a_new_column_reaches_the_journal_with_no_other_change(monkeypatch):
    monkeypatch.setitem(tokens.COLUMNS, "scores", lambda values: array("d", values))
    m = model()

    async def generate(request):
        return Completion(token_ids=m.says("a"), scores=[0.25, 0.5], finish_reason="stop")

    episode = pickle.loads(pickle.dumps(run(m, conversation(2), generate)))
    read_back = episode_from_entry(unpack(pack(episode_to_entry(episode))))
    assert [turn.reply.values("scores") for turn in read_back.turns] == [[0.25, 0.5]] * 2


def test_a_sampler_gets_whole_prompts_although_each_segment_is_sent_once():
    ours, theirs = (Channel(end.detach()) for end in socket.socketpair())
    inbox, encoder = SimpleQueue(), RequestEncoder()
    read_requests(theirs, lambda _, batch: inbox.put(*batch))

    def segments_sent(path, session):
        message = encoder.encode(0, Request(prompt_ids=path, max_tokens=1), "t", session)
        ours.send([message])
        assert inbox.get(timeout=30).request.prompt_ids == path.tolist()
        return [list(items) for _, _, items in message.prompt.segments], list(message.ended)

    root, other = TreePath().extended(id_array([1, 2])), TreePath().extended(id_array([9]))
    assert segments_sent(root, 1) == ([[1, 2]], [])
    assert segments_sent(other, 2) == ([[9]], [])
    assert segments_sent(root.extended(id_array([3])), 1) == ([[3]], [])
    assert segments_sent(root.cut(1).extended(id_array([4])), 1) == ([[4]], [])
    assert segments_sent(root, 1) == ([], [])
    encoder.end_session(2)
    assert segments_sent(other, 1) == ([[9]], [2])  # A session may move on to another tree.
    ours.close()
