import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from remote.support import episode
from rollwright.remote.wire import Order, read_order, write_order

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
    return read_order(write_order(Order([episode("t", value=value)], False, {}))).episodes[0].example["value"]


@given(VALUES)
def test_values_arrive_equal_and_of_their_own_types(value):
    arrived = sent(value)
    assert arrived == value
    assert repr(arrived).replace(", fold=1", "") == repr(value).replace(", fold=1", "")


@pytest.mark.parametrize("value", [np.arange(6, dtype="f2").reshape(2, 3).T, np.array(["a", "bc"]), np.int32(3)])
def test_numpy_values_arrive_as_they_were(value):
    assert repr(sent(value)) == repr(value)


def test_whole_episodes_arrive_with_their_replies_texts():
    order = Order([episode("t", "a", "1"), episode("t", "b", "2")], True, {(32, 97, 10): " a\ud800", (32, 98, 10): ""})
    assert read_order(write_order(order)) == order


@pytest.mark.parametrize("value", [object(), {object(): 1}, {(1, object())}, np.array([None])], ids=type)
@pytest.mark.parametrize("use", [str, bool, len, float, lambda x: x == "4", lambda x: x != "4", lambda x: x.size])
def test_no_use_of_a_value_that_stayed_behind_goes_unnoticed(value, use):
    absent = pickle.loads(pickle.dumps(copy.deepcopy(sent(value))))
    with pytest.raises(TypeError):
        use(absent)
