import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollwright.types.token_tree import TokenTree

sequences = st.lists(st.lists(st.sampled_from([0, 1, 256, 70_000]), min_size=1, max_size=8), min_size=1, max_size=10)


def prefixes(rows):
    return {tuple(row[: end + 1]) for row in rows for end in range(len(row))}


@given(sequences)
def test_each_distinct_prefix_is_one_node_that_sees_exactly_its_own_prefixes(rows):
    tree = TokenTree([np.array(row) for row in rows])
    assert len(tree) == len(prefixes(rows))
    for row, path in zip(rows, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == row
        assert tree.positions[path].tolist() == list(range(len(row)))
        for depth, node in enumerate(path):
            assert [key for key in range(len(tree)) if key <= node < tree.ends[key]] == path[: depth + 1].tolist()
