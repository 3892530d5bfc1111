"""Outside the model, a step's cost is linear in its episodes' length, and its tree is that of the flat sequences."""

import random
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flat_reference import make_group, make_turn, random_ids, train_episodes
from rollwright.learner.batching import Sample, StepTree, text_samples
from rollwright.learner.cutting import Cutter, shares, tree_tokens
from rollwright.learner.learner import Learner
from rollwright.model.images import BatchImages, ImageInput, make_sequence_images
from rollwright.model.loading import load_policy_model
from rollwright.types.images import PlacedImage, first_key, keyed
from rollwright.types.token_tree import TokenTree, depth_first_order, shared_prefix, sort_prefixes
from rollwright.types.tokens import TreePath, id_array

PLACEHOLDER = 9
IMAGES = {
    digest: ImageInput(digest, b"", tokens, np.array([[0] * tokens, np.arange(tokens) // 2, np.arange(tokens) % 2]))
    for digest, tokens in (("a", 4), ("b", 4), ("c", 2))
}


def long_episode(rng, count, kind):
    """Turns of 145 tokens. A thinking template drops the start of each reply from the history."""
    history, turns = TreePath(), []
    for _ in range(count):
        prompt = history.extended(id_array(random_ids(rng, 100)))
        reply = random_ids(rng, 45)
        turns.append(make_turn(prompt.tolist() if kind == "hand-made" else prompt, reply))
        if kind == "thinking":
            history = prompt.cut(len(prompt) - 2).extended(id_array(reply[20:]))
        else:
            history = prompt.extended(turns[-1].reply.ids)
    return turns


@pytest.mark.parametrize("kind", ["continuing", "thinking", "hand-made"])
def test_ten_times_the_turns_allocate_about_ten_times_as_much(tiny, monkeypatch, kind):
    policy_model, read = load_policy_model(tiny()), []
    pieces = TreePath.pieces

    def counted_pieces(path, start=0):
        read.append(len(path) - start)
        return pieces(path, start)

    def measure(count):
        rng = random.Random(0)
        group = train_episodes(make_group([long_episode(rng, count, kind) for _ in range(4)], [0.0, 1.0, 0.0, 1.0]))
        learner = Learner(policy_model)
        read.clear()
        tracemalloc.start()
        try:
            learner.add(group)
            samples = learner._step.samples
            shares(samples, 4)
            batches = Cutter(recurrent=True).cut(samples, 512)
            assert sum(len(batch.section().tokens) for batch in batches) == tree_tokens(samples)
            assert all(len(batch.tree.last_nodes(index, 45)) == 45 for batch in batches for index in batch.indices)
            return tracemalloc.get_traced_memory()[1], sum(read)
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(TreePath, "pieces", counted_pieces)
    (short, _), (long, tokens_read) = measure(10), measure(100)
    assert long < 12 * short
    assert long < 100 * 4 * 100 * 145  # Flat prompts would take 400 bytes for each distinct token.
    if kind != "hand-made":  # Those hold their whole prompts, which have to be read.
        assert tokens_read < 3 * 4 * 100 * 145


def branching_episode(rng):
    """Each turn goes on from any point of an earlier one. It may show other images under the same placeholders."""
    paths, turns = [(TreePath(), TreePath())], []
    for _ in range(rng.randint(1, 8)):
        prompt, images = rng.choice(paths)
        length = rng.randint(0, len(prompt))
        kept = [image for image in images if image.start + image.tokens <= length]
        if len(kept) < len(images):
            length = min(length, images[len(kept)].start)
        ids = prompt.tolist()[:length]
        if kept and kept[0].digest == "a" and rng.random() < 0.3:
            kept[0] = PlacedImage("b", kept[0].start, kept[0].tokens)
        for _ in range(rng.randint(1, 3)):
            ids += rng.choices([0, 1, 256], k=rng.randint(1, 3))
            if rng.random() < 0.4:
                image = IMAGES[rng.choice("abc")]
                kept.append(PlacedImage(image.digest, len(ids), image.tokens))
                ids += [PLACEHOLDER] * image.tokens + [1]
        if rng.random() < 0.2:
            prompt, images = TreePath(), TreePath()
        paths.append((prompt.branched(ids, id_array), images.branched(kept)))
        turns.append(make_turn(paths[-1][0], rng.choices([0, 1, 256], k=rng.randint(1, 3)), images=paths[-1][1]))
    return turns


@given(st.integers(0, 10_000))
def test_any_part_of_a_steps_tree_is_the_tree_of_its_flat_sequences(seed):
    rng, step_tree, samples = random.Random(seed), StepTree(), []
    for _ in range(3):
        episode = [Sample(turn, 0.0) for turn in branching_episode(rng)]
        step_tree.add_episode(episode, {})
        samples += episode
    samples = rng.sample(samples, rng.randint(1, len(samples)))
    turns = [sample.turn for sample in samples]
    flat = [np.array(keyed(turn.prompt_ids, turn.images) + turn.token_ids[:-1]) for turn in turns]

    order, shared = sort_prefixes([sample.inputs for sample in samples])
    assert order == depth_first_order(flat)
    assert shared == [0, *(shared_prefix(flat[one], flat[other]) for one, other in pairwise(order))]
    tree = TokenTree([sample.inputs for sample in samples])
    assert len(tree) == len({tuple(row[: end + 1]) for row in flat for end in range(len(row))})
    shifts = BatchImages.of_tree(tree, {first_key(digest): image for digest, image in IMAGES.items()}).shifts
    for turn, row, path in zip(turns, flat, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == row.tolist()
        alone = make_sequence_images(turn.images, [IMAGES[image.digest] for image in turn.images])
        assert shifts[:, path].tolist() == alone.shifts_at(0, len(row)).tolist()


def test_a_chain_of_thousands_of_turns_needs_no_recursion():
    history, turns = TreePath(), []
    for _ in range(3000):
        history = history.extended(id_array([3, 4]))
        turns.append(make_turn(history, [3]))
    samples = text_samples(turns)
    assert len(TokenTree([sample.inputs for sample in samples])) == tree_tokens(samples) == 6000
