import copy
import io
import pickle
from contextlib import suppress
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack
from PIL import Image

from model.seeing import ONE, OTHER, TALL, image, qwen
from remote.support import episode
from rollout.support import run, user
from rollwright.remote.wire import Unreadable, read_request, write_request
from rollwright.types import tokens
from rollwright.types.values import pack
from rollwright.workers.jobs import RolloutDone, ScoreGroup

KEYS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.floats(allow_nan=False),
    st.text(st.sampled_from("a\u00e9\ud800"), max_size=3),
    st.binary(max_size=3),
    st.fractions(),
    st.decimals(allow_nan=False),
    st.dates(),
    st.times(),
    st.datetimes(),
    st.just(Path("a/b")),
)
VALUES = st.recursive(
    KEYS | st.frozensets(KEYS, max_size=1) | st.sets(KEYS, max_size=1),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS | st.tuples(KEYS), inner),
    max_leaves=8,
)


def sent(value):
    return read_request(write_request(RolloutDone(episode("t", value=value)))).episode.example["value"]


@given(VALUES)
def test_values_arrive_equal_and_of_their_own_types(value):
    arrived = sent(value)
    assert arrived == value
    assert repr(arrived).replace(", fold=1", "") == repr(value).replace(", fold=1", "")


@pytest.mark.parametrize("value", [np.arange(6, dtype="f2").reshape(2, 3).T, np.array(["a", "bc"]), np.int32(3)])
def test_numpy_values_arrive_as_they_were(value):
    assert repr(sent(value)) == repr(value)


def test_whole_episodes_arrive_with_their_replies_texts():
    group = [episode("t", "a", "1"), episode("t", "b", "2")]
    work = ScoreGroup(group, {(32, 97, 10): " a\ud800", (32, 98, 10): ""})
    assert read_request(write_request(work)) == work


def test_a_remote_reward_gets_the_turns_images_and_the_examples():
    async def agent(policy, example):
        messages = []
        for file in (ONE, TALL, ONE):
            messages.append(user([image(file)]))
            messages.append((await policy.chat(messages)).message)

    shot = Image.open(io.BytesIO(OTHER)).convert("LA")
    work = RolloutDone(run(qwen(), agent, repeat(qwen().says("a")), {"image": shot}))
    assert [len(turn.images) for turn in work.episode.turns] == [1, 2, 3]
    assert read_request(write_request(work)) == work


def test_a_turns_model_and_a_new_column_travel(monkeypatch):
    monkeypatch.setitem(tokens.COLUMNS, "experts", tokens.id_array)
    work = RolloutDone(episode("t"))
    turn = work.episode.turns[1]
    turn.model, turn.reply = "other", turn.reply.with_column("experts", [7, 8, 9])
    assert read_request(write_request(work)) == work


def test_a_pickled_example_is_read_only_where_both_sides_have_agreed_to_that():
    work = RolloutDone(episode("t", value=range(3)))
    request = write_request(work, pickle_examples=True)
    assert read_request(request, pickle_examples=True) == work
    with pytest.raises(Unreadable, match="each `example` a map"):
        read_request(request)


LEFT_OUT = object()
IMAGE = {"digest": "d", "start": 0, "tokens": 1}
BAD_TURN_FIELDS = {
    "shared_ids": [LEFT_OUT, None, "1", 1.0, True, [1], -1, 1000, 2**70],
    "shared_messages": [LEFT_OUT, None, "1", 1.0, -1, 1000],
    "shared_images": [None, "1", -1, 1],
    "prompt_ids": [LEFT_OUT, None, "12", b"1234", [1.0], ["1"], [True], [2**31], [-(2**31) - 1], [2**70]],
    "token_ids": [
        LEFT_OUT,
        msgpack.Ext(16, msgpack.encode(["set", [1]])),
        None,
        [[1]],
        [2**31],
        msgpack.Ext(3, bytes(4)),
    ],
    "logprobs": [LEFT_OUT, None, ["0"], [None], [2**2000]],
    "versions": [LEFT_OUT, None, [0.5], [2**31]],
    "top_logprobs": [[[1, 0.0]], [[[1]]], [[[1, 0.0, 2]]], [[[2**31, 0.0]]], msgpack.Ext(6, msgpack.encode([]))],
    "images": [None, [{}], [IMAGE | {"start": "0"}], [IMAGE | {"unknown": 1}]],
    "messages": [None, ["text"]],
    "parent": ["0", 0.0],
    "finish_reason": ["abort"],
    "choice_ids": [[1]],
    "written": [3, b"text"],
    **{name: [3] for name in ("text", "prefix", "reasoning", "player", "model", "tool_calls", "info", "train")},
    **{name: ["1"] for name in ("temperature", "reward", "advantage")},
    # `Turn` takes some of these as arguments, or has them as attributes.
    **{name: [None, []] for name in ("unknown", "reply", "prompt", "conversation", "columns")},
}
BAD_EPISODE_FIELDS = {
    "id": [LEFT_OUT, 3],
    "example": [LEFT_OUT, None, []],
    "turns": [LEFT_OUT, None, {}, [3], [[]]],
    "status": ["unknown"],
    "rewards": [{"a": "1"}],
    "images": [["digest"]],
    "timeline": [[["reward", 0]]],
    "unknown": [None],
}


def cases(level, table):
    return [(level, name, value) for name, values in table.items() for value in values]


def test_a_malformed_field_is_refused():
    good, accepted = write_request(RolloutDone(episode("t"))), []
    assert read_request(pack(msgpack.decode(good)))
    for level, name, value in cases("turn", BAD_TURN_FIELDS) + cases("episode", BAD_EPISODE_FIELDS):
        message = msgpack.decode(good)
        [entry] = message["episodes"]
        fields = entry["turns"][1] if level == "turn" else entry
        fields[name] = value
        if value is LEFT_OUT:
            del fields[name]
        with suppress(Unreadable):
            read_request(pack(message))
            accepted.append((level, name, value))
    assert accepted == []


@pytest.mark.parametrize("value", [object(), {object(): 1}, {(1, object())}, np.array([None])], ids=type)
@pytest.mark.parametrize("use", [str, bool, len, float, lambda x: x == "4", lambda x: x != "4", lambda x: x.size])
def test_no_use_of_a_value_that_stayed_behind_goes_unnoticed(value, use):
    absent = pickle.loads(pickle.dumps(copy.deepcopy(sent(value))))
    with pytest.raises(TypeError):
        use(absent)
