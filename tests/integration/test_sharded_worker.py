"""The learner pool's processes, spoken to as the driver does."""

import os
import random
import resource
import signal
import sys
import time

import psutil
import pytest
import torch

from flat_reference import make_group, make_turn, plain_model, random_groups, random_ids, relative_error, train_episodes
from learner.ranks import pool, wait_for
from rollwright.learner.learner import Learner
from rollwright.learner.messages import (
    LEARNING,
    OUT_OF_MEMORY,
    PEER_LOST,
    FinishStep,
    Learn,
    Publish,
    Published,
    Rest,
    Resting,
    WriteCheckpoint,
    WriteModel,
)
from rollwright.model.loading import load_policy_model
from rollwright.orchestrator.ports import ModelSaved, Saved
from rollwright.types.errors import RunError
from rollwright.types.step import StepResult
from rollwright.workers.worker import Died

LR = 1e-3


def assert_steps_alike(result, plain, groups, probe=()):
    for group in groups:
        plain.add(train_episodes(group))
    expected = plain.finish_step(LR, probe)
    assert isinstance(result, StepResult), result
    assert result.advantages == expected.advantages
    ignored = {"tokens_computed": 0, "micro_batch_tokens": 0, "learner_seconds": 0}
    assert result.metrics | ignored == pytest.approx(expected.metrics | ignored, rel=1e-3)


def assert_weights_alike(weights, plain):
    with torch.no_grad():
        assert (
            relative_error(dict(weights), {name: w.cpu() for name, w in plain.policy_model.trainable().items()}) < 1e-4
        )


@pytest.mark.slow
def test_two_ranks_serve_a_run_and_one_rank_resumes_it(tiny, tmp_path):
    plain, checkpoint = Learner(load_policy_model(tiny())), tmp_path / "checkpoint"
    checkpoint.mkdir()
    with pool(tiny(), tmp_path, 2, takes_turns=True, micro_batch_tokens=30) as ranks:
        loaded = ranks.wait_until_loaded()
        assert loaded.micro_batch_tokens == 30 and "LlamaForCausalLM on 2 cpu ranks" in loaded.notes[0]
        processes = [psutil.Process(worker.pid) for worker in ranks.workers]
        listening = [line for each in processes for line in each.net_connections() if line.status == "LISTEN"]
        assert {line.laddr.ip for line in listening} == {"127.0.0.1"}
        assert_weights_alike(ranks.weights(0), plain)

        # A rest in the middle of a step keeps its gradient.
        first, second = random_groups(1)
        ranks.send(Learn([train_episodes(first)]), Rest())
        ranks.expect(Resting)
        before, started = [sum(each.cpu_times()[:2]) for each in processes], time.monotonic()
        time.sleep(1)
        for each, used in zip(processes, before, strict=True):
            assert sum(each.cpu_times()[:2]) - used < 0.2 * (time.monotonic() - started), "an idle rank spins"
        result = ranks.step([second], LR)
        assert_steps_alike(result, plain, [first, second])

        ranks.send(Publish(0), WriteCheckpoint(0, checkpoint))  # Both have passed.
        assert_weights_alike(ranks.weights(1), plain)
        ranks.send(Publish(1))
        assert ranks.expect(Published).bytes == 0

        probe = [make_turn([3, 4], [5, 6], versions=[1, 1])]
        ranks.send(
            Learn(list(map(train_episodes, random_groups(2)))),
            WriteCheckpoint(1, checkpoint),
            FinishStep(LR, probe),
            Publish(2),
            Rest(),
        )
        assert ranks.expect(Saved).step == 1
        result = ranks.expect(StepResult)
        assert result.metrics["logprob_gap"] > 0
        assert_steps_alike(result, plain, random_groups(2), probe)
        assert ranks.expect(Published).bytes > 0
        ranks.expect(Resting)

        ranks.send(WriteModel(tmp_path / "model", tmp_path / "adapter"))
        ranks.expect(ModelSaved)
        assert_weights_alike(plain_model(tmp_path / "model").named_parameters(), plain)

        os.kill(ranks.workers[1].pid, signal.SIGKILL)
        ranks.expect(Died, rank=1)
        assert ranks.step(random_groups(3), LR).exit_code == PEER_LOST

    with pool(tiny(), tmp_path, 1, checkpoint, offload=True, takes_turns=True) as alone:
        alone.wait_until_loaded()
        assert not psutil.Process(alone.workers[0].pid).net_connections()
        assert alone.step(random_groups(2), LR).metrics["step"] == 2
        assert_weights_alike(alone.weights(2), plain)
        alone.send(WriteModel(checkpoint / "learner" / "state.json" / "model", tmp_path / "adapter"))
        assert "Cannot write" in str(alone.expect(RunError))


@pytest.mark.skipif(sys.platform != "linux", reason="Limits a CPU's memory on Linux")
def test_a_rank_that_runs_out_of_memory_says_so_and_leaves_none_hanging(tiny, tmp_path):
    rng = random.Random(0)
    turns = [[make_turn(random_ids(rng, 500), random_ids(rng, 2))] for _ in range(200)]
    with pool(tiny(), tmp_path, 2, micro_batch_tokens=200_000) as ranks:
        ranks.wait_until_loaded()
        ranks.step(random_groups(1), LR)  # Loads every library while there is room.
        cramped = psutil.Process(ranks.workers[1].pid)
        cramped.rlimit(resource.RLIMIT_AS, (cramped.memory_info().vms + (48 << 20), resource.RLIM_INFINITY))
        ranks.send(Learn([train_episodes(make_group(turns, [rng.random() for _ in turns]))]), FinishStep(LR))
        wait_for(lambda: not any(inbox.empty() for inbox in ranks.inboxes))
        death = ranks.expect(Died, rank=1)
        assert death.exit_code == OUT_OF_MEMORY and LEARNING in death.suspects
        assert ranks.expect(Died).exit_code == PEER_LOST
