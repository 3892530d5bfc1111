"""The model worker's learner service and sampler, driven by hand in the test's own process."""

import queue
from types import SimpleNamespace
from unittest.mock import patch

from rollwright.algorithms.algorithm import Objective
from rollwright.learner.colocated import sampler_beside
from rollwright.learner.messages import FinishStep, LoadLearner, RunFacts
from rollwright.learner.service import LearnerService
from rollwright.model.arbiter import DeviceArbiter
from rollwright.model.parallelize import ProcessGroup


class Colocated:
    def __init__(self, settings, chat, objective=None, inherited=-1):
        self.inbox, self.sent = queue.SimpleQueue(), []
        with patch("rollwright.learner.service.unpack_objective", return_value=objective or Objective()):
            setup = LoadLearner(settings, 0, 1, None, None, facts=RunFacts(inherited=inherited))
            self.service = LearnerService(SimpleNamespace(send=self.sent.append), self.inbox, setup, ProcessGroup())
        self.learner = self.service.learner
        self.arbiter = DeviceArbiter()
        self.service.attach(self.arbiter)
        backend = sampler_beside(self.service, self.arbiter, chat, settings)
        self.service.start([], backend)
        self.sampler = backend.engine

    def finish_step(self, lr):
        return self.service.obey(FinishStep(lr))
