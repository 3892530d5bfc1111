import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flat_reference import make_turn, random_groups, random_ids
from rollwright.learner.batching import text_samples
from rollwright.learner.cutting import Cutter, shares, tree_tokens

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=12)


def prefixes(rows):
    return {tuple(row[: end + 1]) for row in rows for end in range(len(row))}


def prefixes_in(batch):
    section = batch.section()
    rows = [batch.tree.tokens[[*batch.tree.ancestors(node), node]].tolist() for node in section.nodes[section.depth :]]
    return list(map(tuple, rows))


@given(sequences, st.integers(1, 30), st.booleans())
def test_each_token_and_each_sample_is_in_one_micro_batch_after_all_that_depend_on_it(rows, budget, recurrent):
    samples = text_samples(make_turn(row, [5]) for row in rows)
    batches = Cutter(recurrent=recurrent).cut(samples, budget)
    assert sorted(samples.index(sample) for batch in batches for sample in batch.samples) == list(range(len(rows)))
    assert sorted(prefix for batch in batches for prefix in prefixes_in(batch)) == sorted(prefixes(rows))
    number = {prefix: index for index, batch in enumerate(batches) for prefix in prefixes_in(batch)}
    assert all(number[prefix[:-1]] >= index for prefix, index in number.items() if len(prefix) > 1)
    prefills = [prefill.stop - prefill.start for batch in batches for prefill in batch.prefills]
    assert max(prefills + [batch.tokens for batch in batches]) <= budget
    assert sum(prefills) < len(number)


def test_a_prompt_longer_than_the_budget_is_cut_and_still_shared():
    samples = text_samples(make_turn([1] * 100, [token, 3, 3]) for token in range(8))
    assert [batch.tokens for batch in Cutter().cut(samples, 50)] == [50, 50, 16]


def test_an_episode_whose_reasoning_is_dropped_keeps_few_states():
    rng, history, turns = random.Random(0), [], []
    for _ in range(100):
        history = history + random_ids(rng, 10)
        turns.append(make_turn(history, [0, *random_ids(rng, 39)]))
    batches = Cutter(recurrent=True).cut(text_samples(turns), 1000)
    assert sum(len(prefill.saves) for batch in batches for prefill in batch.prefills) <= 2 * len(batches) <= 12


@given(seed=st.integers(0, 1000), ranks=st.integers(1, 9))
def test_each_sample_goes_to_one_rank(seed, ranks):
    samples = text_samples(turn for group in random_groups(seed) for episode in group for turn in episode.turns)
    parts = shares(samples, ranks)
    assert len(parts) == ranks
    assert sorted(id(sample) for part in parts for sample in part) == sorted(map(id, samples))


@pytest.mark.parametrize("groups", [4, 64])
def test_ranks_get_about_as_many_tree_tokens_each(groups):
    rng = random.Random(0)
    prompts = [random_ids(rng, rng.randint(100, 400)) for _ in range(groups)]
    turns = [make_turn(prompt, random_ids(rng, rng.randint(20, 400))) for prompt in prompts for _ in range(16)]
    parts = shares(text_samples(turns), 8)
    assert sum(map(tree_tokens, parts)) / (8 * max(map(tree_tokens, parts))) > 0.9
    rounds = [[batch.tokens for batch in Cutter().cut(part, 8192)] for part in parts]
    slowest = [max(sizes[number] for sizes in rounds if number < len(sizes)) for number in range(max(map(len, rounds)))]
    assert sum(map(sum, rounds)) / (8 * sum(slowest)) > 0.8
