"""The model worker's learner service and sampler, driven by hand in the test's own process."""

import queue
from types import SimpleNamespace
from unittest.mock import patch

from rollwright.algorithms.algorithm import Objective
from rollwright.learner.messages import FinishStep, LoadLearner, RunFacts
from rollwright.learner.service import LearnerService
from rollwright.model.arbiter import DeviceArbiter
from rollwright.model.parallelize import ProcessGroup
from rollwright.sampler.builtin import BuiltinBackend


class Colocated:
    def __init__(self, settings, chat, objective=None, inherited=-1):
        with patch("rollwright.learner.service.unpack_objective", return_value=objective or Objective()):
            setup = LoadLearner(settings, 0, 1, None, None, facts=RunFacts(inherited=inherited))
            self.service = LearnerService(SimpleNamespace(send=id), queue.SimpleQueue(), setup, ProcessGroup())
        self.learner = self.service.learner
        backend = BuiltinBackend(DeviceArbiter(), self.learner.policy_model, chat, settings.cache_tokens)
        self.service.start([], backend)
        self.sampler = backend.engine

    def finish_step(self, lr):
        return self.service.obey(FinishStep(lr))
