"""Paths and columns against plain lists."""

import copy
import pickle
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollwright.types.episode import EpisodeId, GroupId
from rollwright.types.tokens import Tokens, TreePath, common_length, id_array
from rollwright.types.turn import Turn, replace_turn
from rollwright.types.values import pack, pack_column, unpack

ITEMS = st.lists(st.integers(0, 2), max_size=6)
BOUND = st.none() | st.integers(-12, 12)
STEPS = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 15), ITEMS, st.booleans()), max_size=10)
TOPS = st.lists(st.lists(st.tuples(st.integers(0, 9), st.floats(-9, 0)), max_size=3), min_size=1, max_size=8)


def grown(steps):
    """Each path of a random tree, beside the list that it should equal."""
    pairs = [(TreePath(), [])]
    for which, length, items, by_value in steps:
        path, flat = pairs[which % len(pairs)]
        wanted = flat[:length] + items
        pairs.append((path.branched(wanted, id_array) if by_value else path.cut(length).extended(items), wanted))
    return pairs


@given(STEPS, BOUND, BOUND, st.sampled_from([None, 1, 2, -1]))
def test_a_path_reads_as_its_list(steps, start, stop, step):
    for path, flat in pickle.loads(pickle.dumps(grown(steps))):
        assert (list(path), path.tolist(), len(path)) == (flat, flat, len(flat))
        assert path == flat and path != [*flat, 0]
        assert path[start:stop:step] == flat[start:stop:step]
        assert [path[index] for index in range(-len(flat), len(flat))] == flat * 2
        with pytest.raises(IndexError):
            path[len(flat)]


@given(STEPS)
def test_what_the_tree_shares_is_a_common_prefix(steps):
    pairs = grown(steps)
    for path, flat in pairs:
        assert path.shared_by_tree(path) == len(flat)
        assert path.extended([7]).shared_by_tree(path) == len(flat)
        for other, theirs in pairs:
            common = max(size for size in range(min(len(flat), len(theirs)) + 1) if flat[:size] == theirs[:size])
            assert path.shared_by_tree(other) <= common_length(flat, theirs) == common


def test_the_last_turn_of_a_deep_tree_can_be_copied_alone():
    path = TreePath()
    for token in range(20_000):
        path = path.extended(id_array([token]))
    turn = Turn(prompt_ids=path)
    assert pickle.loads(pickle.dumps(turn)).prompt_ids == copy.deepcopy(turn).prompt_ids == list(range(20_000))


@given(TOPS, st.integers(0, 8))
def test_columns_are_cut_joined_and_stored_together(tops, cut):
    ids = list(range(len(tops)))
    whole = Tokens(ids, [-0.1 * id_ for id_ in ids], ids, tops)
    joined = whole[:cut]
    assert (joined.token_ids, joined.top_logprobs, whole[cut:].top_logprobs) == (ids[:cut], tops[:cut], tops[cut:])
    joined.extend(whole[cut:])
    assert joined == whole
    assert Tokens(**unpack(pack({name: pack_column(column) for name, column in whole.columns.items()}))) == whole


def test_stored_arrays_are_little_endian():
    assert bytes(pack_column(array("i", [1, -2])).data) == b"\x01\0\0\0\xfe\xff\xff\xff"


def test_changing_a_copy_of_a_turn_leaves_the_turn_as_it_was():
    turn = Turn(prompt_ids=[1], token_ids=[2], logprobs=[-0.5], versions=[0])
    changed = replace_turn(turn, prompt_ids=[3], logprobs=[-1.0])
    assert (changed.prompt_ids, changed.token_ids, changed.logprobs) == ([3], [2], [-1.0])
    assert (turn.prompt_ids, turn.logprobs, turn.top_logprobs) == ([1], [-0.5], None)
    with pytest.raises(TypeError, match="no field 'logprob'"):
        Turn(logprob=[0.0])


@pytest.mark.parametrize(
    ("text", "parts", "split"),
    [("g12", (12, None, 0), "train"), ("g0r3", (0, None, 3), "train"), ("eval0-7r1", (7, 0, 1), "eval")],
)
def test_ids_keep_the_text_that_journals_have(text, parts, split):
    assert (GroupId.parse(text), str(GroupId(*parts)), GroupId(*parts).split) == (parts, text, split)
    assert (EpisodeId.parse(f"{text}.10"), str(EpisodeId(text, 10))) == ((text, 10), f"{text}.10")
