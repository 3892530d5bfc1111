import psutil
import pytest
import torch

from flat_reference import random_groups, train_episodes
from rollwright.learner.distributed import open_store, reach_store
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.types.errors import SettingsError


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
