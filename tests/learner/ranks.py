"""Stands in for the driver of a learner pool."""

import queue
import time
from contextlib import contextmanager

from flat_reference import train_episodes
from rollwright.config.settings import Settings
from rollwright.learner.messages import (
    LEARNER_WORKER,
    FinishStep,
    Learn,
    LearnerLoaded,
    LoadLearner,
    Publish,
    Published,
    Rendezvous,
    RunFacts,
)
from rollwright.types.request import ChatSpec
from rollwright.weights.store import WeightStoreSpec
from rollwright.weights.sync import Subscriber
from rollwright.workers.process import WorkerProcess

DEADLINE = 400
ON_CPU = {"CUDA_VISIBLE_DEVICES": ""}


class Pool:
    def __init__(self, model, out, ranks, checkpoint=None, offload=False, takes_turns=False, **settings):
        self.weight_store = WeightStoreSpec("folder", str(out / "weights"))
        self.inboxes = [queue.SimpleQueue() for _ in range(ranks)]
        self.workers = [WorkerProcess(LEARNER_WORKER, inbox.put, environment=ON_CPU) for inbox in self.inboxes]
        settings = Settings.model_construct(model=model, tasks=[], out=out, **settings)
        facts = RunFacts(inherited=100)  # The tests' log-probabilities are made up, so no gap may be judged.
        for rank, worker in enumerate(self.workers):
            worker.send(
                LoadLearner(settings, rank, ranks, checkpoint, self.weight_store, offload, takes_turns, facts=facts)
            )

    def wait_until_loaded(self):
        self.expect(ChatSpec)
        if len(self.workers) > 1:
            rendezvous = self.expect(Rendezvous)
            for worker in self.workers[1:]:
                worker.send(rendezvous)
        return self.expect(LearnerLoaded)

    def send(self, *messages):
        for message in messages:
            self.workers[0].send(message)

    def expect(self, kind, rank=0):
        message = self.inboxes[rank].get(timeout=DEADLINE)
        assert isinstance(message, kind), (message, [inbox.get() for inbox in self.inboxes if not inbox.empty()])
        return message

    def step(self, groups, lr, probe=()):
        self.send(*(Learn([train_episodes(group)]) for group in groups), FinishStep(lr, list(probe)))
        return self.expect(object)

    def weights(self, version):
        self.send(Publish(version))
        assert self.expect(Published).version == version
        return Subscriber(self.weight_store.open()).pull(version, DEADLINE)


@contextmanager
def pool(*arguments, **options):
    started = Pool(*arguments, **options)
    try:
        yield started
    finally:
        for worker in started.workers:
            worker.kill()


def wait_for(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
