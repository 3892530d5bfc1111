import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flat_reference import make_turn
from rollwright.learner.batching import micro_batches, text_samples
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


@given(sequences, st.integers(1, 30), st.booleans())
def test_micro_batches_hold_each_sample_once_within_their_bound(rows, budget, branching):
    samples = text_samples(make_turn(row, [5]) for row in rows)
    batches = micro_batches(samples, budget, branching=branching)
    assert sorted(samples.index(sample) for batch in batches for sample in batch) == list(range(len(rows)))
    for batch in batches:
        inputs = [sample.turn.prompt_ids for sample in batch]
        longest = max(map(len, inputs))
        assert len(prefixes(inputs)) <= (max(budget, 2 * longest) if branching else longest)


def test_a_prompt_longer_than_the_budget_is_still_shared():
    samples = text_samples(make_turn([1] * 100, [token, 3, 3]) for token in range(8))
    assert len(micro_batches(samples, 50, branching=True)) == 1
