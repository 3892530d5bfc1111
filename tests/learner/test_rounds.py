import random

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flat_reference import make_turn, random_groups, random_ids, train_episodes
from rollwright.learner.batching import micro_batches, plan_rounds, text_samples, tree_tokens
from rollwright.learner.distributed import open_store, reach_store
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.types.errors import SettingsError


@given(seed=st.integers(0, 1000), budget=st.integers(1, 200), ranks=st.integers(2, 9), branching=st.booleans())
def test_each_sample_goes_to_one_rank_in_the_fewest_rounds(seed, budget, ranks, branching):
    samples = text_samples(turn for group in random_groups(seed) for episode in group for turn in episode.turns)
    rounds = plan_rounds(samples, budget, ranks, branching=branching, stretch=False)
    batches = [batch for batches in rounds for batch in batches]
    assert {len(batches) for batches in rounds} == {ranks}
    assert sorted(id(sample) for batch in batches for sample in batch) == sorted(map(id, samples))
    assert all(tree_tokens(batch) <= max([budget, *(sample.inputs.length for sample in batch)]) for batch in batches)
    assert (len(rounds) - 1) * ranks < len(micro_batches(samples, budget, branching=branching, stretch=False))


@pytest.mark.parametrize("groups", [4, 64])
def test_ranks_get_about_as_many_tree_tokens_each(groups):
    rng = random.Random(0)
    prompts = [random_ids(rng, rng.randint(100, 400)) for _ in range(groups)]
    turns = [make_turn(prompt, random_ids(rng, rng.randint(20, 400))) for prompt in prompts for _ in range(16)]
    rounds = plan_rounds(text_samples(turns), 8192, 8, branching=True, stretch=False)
    sizes = [[tree_tokens(batch) for batch in batches] for batches in rounds]
    assert sum(map(sum, sizes)) / sum(8 * max(each) for each in sizes) > 0.8


def step(learner, seed):
    for group in random_groups(seed):
        learner.add(train_episodes(group))
    return learner.finish_step(0.01)


def test_an_offloaded_learner_steps_as_a_plain_one(tiny):
    plain = Learner(load_policy_model(tiny(), precision="fp32", lora=4))
    other = Learner(load_policy_model(tiny(), precision="fp32", lora=4), offload_optimizer=True)
    for seed in range(2):
        assert step(other, seed).metrics["loss"] == pytest.approx(step(plain, seed).metrics["loss"], rel=1e-4)
        other.offload()
        assert not any(weight.untyped_storage().nbytes() for weight in other.policy_model.trainable().values())
        other.wake()
    assert {moment.device.type for moment in other.optimizer.moments().values()} == {"cpu"}
    torch.testing.assert_close(other.policy_model.trainable(), plain.policy_model.trainable())


def test_a_host_that_is_not_this_machine_is_refused_before_any_socket_is_opened(tmp_path):
    with pytest.raises(SettingsError, match=r"ROLLWRIGHT_HOST is '0\.0\.0\.0'"):
        open_store("0.0.0.0", tmp_path)


def test_ranks_on_one_machine_meet_without_a_port(tmp_path):
    before = psutil.Process().net_connections()
    store, place = open_store("127.0.0.1", tmp_path)
    store.set("key", "value")
    assert reach_store("127.0.0.1", place).get("key") == b"value"
    assert set(psutil.Process().net_connections()) <= set(before)


def test_ranks_on_several_machines_meet_at_a_port(tmp_path, monkeypatch):
    monkeypatch.setattr("rollwright.learner.distributed._interface", lambda host: ("eth0", False))
    store, port = open_store("127.0.0.1", tmp_path)
    store.set("key", "value")
    assert reach_store("127.0.0.1", port).get("key") == b"value" and not list(tmp_path.iterdir())
