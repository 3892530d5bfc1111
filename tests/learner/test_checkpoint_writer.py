"""Checkpoints in the background, on a disk that waits until the test lets it go on."""

import errno
import os
import sys
import threading
import time
from itertools import chain

import pytest
import torch

from colocated import Colocated
from flat_reference import random_groups, train_episodes
from learner.ranks import wait_for
from rollwright.algorithms.algorithm import Objective
from rollwright.config.settings import Settings
from rollwright.learner import checkpoint_writer
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.messages import FinishStep, Learn, Rest, Resting, WriteCheckpoint, WriteModel
from rollwright.model import weight_files
from rollwright.model.chat_spec import read_chat_spec
from rollwright.orchestrator.ports import ModelSaved, Saved
from rollwright.types.errors import RunError
from rollwright.types.request import Request
from rollwright.types.step import StepResult
from rollwright.workers import heartbeat

CRITIC = Objective(critic={"gamma": 1.0, "lam": 1.0, "value_weight": 1.0, "value_lr": 0.1})


@pytest.fixture
def disk(monkeypatch):
    """It holds a writing thread back before it has read any tensor, until it is set."""
    free, prepare = threading.Event(), checkpoint_writer.prepare_learner

    def held_back(*arguments):
        write = prepare(*arguments)
        return lambda: free.wait(60) and write()

    monkeypatch.setattr(checkpoint_writer, "prepare_learner", held_back)
    yield free
    free.set()


def worker(model, objective=None, **options):
    settings = Settings.model_construct(model=model, cache_tokens=64, **options)
    return Colocated(settings, read_chat_spec(model), objective, inherited=100)


def step(seed):
    """With an advantage for each token, as a value head needs."""
    groups = [train_episodes(group) for group in random_groups(seed)]
    for episode in chain(*groups):
        for index, (turn, advantage) in enumerate(zip(episode.turns, episode.advantages, strict=True)):
            episode.advantages[index] = None if advantage is None else [advantage] * len(turn.reply)
    return Learn(groups), FinishStep(0.01)


def tell(engine, *orders):
    """Gives the learner the device for as long as it is urgent. Returns the kinds of its answers."""
    engine.sent.clear()
    for order in orders:
        engine.inbox.put(order)
    while engine.service.urgent:
        engine.service.work()
    return list(map(type, engine.sent))


def let_write(engine, disk):
    disk.set()
    wait_for(lambda: engine.service.urgent)
    return tell(engine)


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tensors(learner):
    return learner.policy_model.trainable() | learner.optimizer.moments()


@pytest.mark.parametrize(
    ("copy", "lora", "objective"), [(False, None, None), (True, None, CRITIC), (False, 4, None), (True, 4, None)]
)
def test_work_goes_on_and_the_checkpoint_is_of_the_version_asked_for(
    tiny, tmp_path, monkeypatch, disk, copy, lora, objective
):
    monkeypatch.setattr(checkpoint_writer, "has_room_for_copy", lambda _: copy)
    engine = worker(tiny(), objective, lora=lora)
    tell(engine, *step(0))
    save_learner(engine.learner, tiny(), tmp_path / "plain", engine.service._chat)
    assert tell(engine, WriteCheckpoint(1, tmp_path / "background"), *step(1)) == ([StepResult] if copy else [])
    assert not engine.learner.has_work and engine.learner.version == 1 + copy
    (reply,) = engine.sampler.run_now([Request(prompt_ids=[3, 4], max_tokens=1)])
    assert reply.versions == [1 + copy]
    assert let_write(engine, disk) == ([Saved] if copy else [Saved, StepResult]) and engine.sent[0] == Saved(1)
    assert files(tmp_path / "background") == files(tmp_path / "plain")
    resumed = worker(tiny(), objective, lora=lora)
    load_learner(resumed.learner, tmp_path / "background")
    tell(resumed, *step(1))
    torch.testing.assert_close(tensors(resumed.learner), tensors(engine.learner), rtol=0, atol=0)


def test_the_next_checkpoint_and_the_final_model_wait_for_the_one_before(tiny, tmp_path, monkeypatch, disk):
    monkeypatch.setattr(checkpoint_writer, "has_room_for_copy", lambda _: True)
    engine = worker(tiny())
    assert tell(engine, WriteCheckpoint(0, tmp_path / "0"), *step(0)) == [StepResult]
    assert not tell(engine, WriteCheckpoint(1, tmp_path / "1"), WriteModel(tmp_path / "model", tmp_path / "adapter"))
    answers = []
    while ModelSaved not in answers:
        answers += let_write(engine, disk)
    assert answers == [Saved, Saved, ModelSaved]


@pytest.mark.parametrize("copy", [False, True])
def test_live_tensors_are_not_offloaded_under_the_writer(tiny, tmp_path, monkeypatch, disk, copy):
    monkeypatch.setattr(checkpoint_writer, "has_room_for_copy", lambda _: copy)
    engine = worker(tiny())
    tell(engine, *step(0))
    assert tell(engine, WriteCheckpoint(1, tmp_path), Rest()) == ([Resting] if copy else [])
    assert let_write(engine, disk) == ([Saved] if copy else [Saved, Resting])
    load_learner(worker(tiny()).learner, tmp_path)


def test_a_learner_that_takes_turns_leaves_the_sampler_its_cache_until_it_can_update(tiny, tmp_path, disk):
    engine = worker(tiny())
    engine.service._takes_turns = True
    assert not tell(engine, WriteCheckpoint(0, tmp_path), *step(0))
    assert all(weight.grad is None for weight in engine.learner.policy_model.trainable().values())
    assert let_write(engine, disk) == [Saved, StepResult]


def test_a_failed_write_stops_the_run_before_its_model_is_saved(tiny, tmp_path, monkeypatch, disk):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(weight_files, "sync", full)
    engine = worker(tiny())
    tell(engine, WriteCheckpoint(0, tmp_path), WriteModel(tmp_path / "model", tmp_path / "adapter"))
    with pytest.raises(RunError, match=r"Cannot write .*No space left.*same command resumes"):
        let_write(engine, disk)
    assert not engine.sent and not os.listdir(tmp_path)


def test_a_write_that_hangs_comes_under_the_heartbeats_deadline(tiny, tmp_path, monkeypatch, disk):
    engine, deadlines, now = worker(tiny()), [], time.monotonic()
    tell(engine, WriteCheckpoint(0, tmp_path))
    monkeypatch.setattr(heartbeat, "set_deadline", lambda seconds: deadlines.append(seconds) or disk.set())
    monkeypatch.setattr(time, "monotonic", lambda: now + 3.4 * 3600)
    assert not engine.service.urgent
    monkeypatch.setattr(time, "monotonic", lambda: now + 3.6 * 3600)
    assert tell(engine) == [Saved] and deadlines == [1800]


def test_the_arbiter_samples_while_an_update_is_held_up_and_is_woken_for_it(tiny, tmp_path, disk):
    engine, sampled = worker(tiny()), []
    arbiter, step_sampler = engine.arbiter, engine.sampler.step

    def sample():
        sampled.extend(step_sampler().values())
        if not engine.sampler.busy:
            disk.set()
        return {}

    engine.sampler.step, engine.sampler.gained = sample, dict
    engine.sampler.add("reply", Request(prompt_ids=[3, 4], max_tokens=3, seed=1))
    engine.service._driver.send = lambda answer: isinstance(answer, StepResult) and sys.exit()
    for order in (WriteCheckpoint(0, tmp_path), *step(0)):
        engine.inbox.put(order)
    with pytest.raises(SystemExit):
        arbiter.serve()
    assert [reply.versions for reply in sampled] == [[0, 0, 0]]


@pytest.mark.parametrize(("spare", "copies"), [(2.1, True), (1.9, False)])
def test_a_gpus_tensors_are_copied_only_to_a_host_with_room_and_a_cpus_never(tiny, monkeypatch, spare, copies):
    engine = worker(tiny())
    tell(engine, *step(0))
    size = 12 * sum(weight.numel() for weight in engine.learner.policy_model.trainable().values())
    monkeypatch.setattr(checkpoint_writer, "available_memory", lambda: spare * size)
    monkeypatch.setattr(type(engine.learner.policy_model), "device", torch.device("cpu"))
    assert not checkpoint_writer.has_room_for_copy(engine.learner)
    monkeypatch.setattr(type(engine.learner.policy_model), "device", torch.device("cuda"))
    assert checkpoint_writer.has_room_for_copy(engine.learner) == copies
