"""What the learner service passes on: settings to its parts, and a lack of memory outside a pass to the user."""

import queue
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from colocated import Colocated
from rollwright.algorithms.algorithm import Objective
from rollwright.config.settings import Settings
from rollwright.learner import checkpoint_writer, service
from rollwright.learner.messages import LoadLearner, WriteCheckpoint
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.parallelize import ProcessGroup
from rollwright.types.errors import RunError
from rollwright.weights.store import WeightStoreSpec


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate")])
def test_a_checkpoint_that_does_not_fit_is_not_blamed_on_the_weights(tiny, tmp_path, monkeypatch, error):
    def exhausted(*_):
        raise error

    monkeypatch.setattr(service, "unpack_objective", lambda _: Objective())
    monkeypatch.setattr(checkpoint_writer, "prepare_learner", lambda *_: exhausted)
    driver, inbox = SimpleNamespace(send=id), queue.SimpleQueue()
    setup = LoadLearner(Settings.model_construct(model=tiny()), 0, 1, None, WeightStoreSpec("folder", ""))
    rank = service.LearnerService(driver, inbox, setup, ProcessGroup())
    ended = threading.Event()
    rank.writer.on_end = ended.set
    monkeypatch.setattr(service, "_serve", lambda _: (rank.work(), ended.wait(30), rank.work()))
    inbox.put(WriteCheckpoint(0, tmp_path))
    with pytest.raises(RunError, match=r"^The learner ran out of memory while writing a checkpoint"):
        service.serve(driver)


def test_the_setting_compile_reaches_the_learner_and_the_sampler(tiny, monkeypatch):
    compiler, kernels = Mock(), Mock(return_value=None)
    monkeypatch.setattr("rollwright.learner.learner.Compiler", compiler)
    monkeypatch.setattr("rollwright.sampler.engine.prove_kernels", kernels)
    settings = Settings.model_construct(model=tiny(), compile=False, steps=7, cache_tokens=64)
    engine = Colocated(settings, read_chat_spec(tiny()))
    computed = engine.finish_step(0.0).metrics["tokens_computed"]
    assert compiler.call_args.args[1:] == (False, 7) and kernels.call_args.args[1] is False
    compiler.return_value.after_step.assert_called_once_with(1, computed)
