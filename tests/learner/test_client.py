"""The driver's side of a learner that takes turns, against a scripted rank."""

from types import SimpleNamespace
from unittest.mock import Mock

from rollwright.config.pools import Pool
from rollwright.config.settings import Settings
from rollwright.learner.client import TurnTakingClient
from rollwright.learner.messages import FinishStep, LearnerLoaded, Publish, Published, Rest, Resting
from rollwright.types.step import StepResult
from rollwright.workers.context import RuntimeContext


def test_failed_pulls_during_an_update_bring_one_full_copy_and_the_samplers_wake():
    sent, workers, sampler_pool = [], Mock(), Mock(sleep=lambda then: then())
    workers.spawn.return_value = rank = SimpleNamespace(send=sent.append)
    launcher = Mock(pools={"train": Pool(kind="learner")})
    parts = {"workers": workers, "launcher": launcher, "emit": Mock(), "route": Mock()}
    client = TurnTakingClient(
        RuntimeContext(settings=Settings.model_construct(), storage=None, notes=[], **parts), "train", sampler_pool
    )

    def answer(*messages):
        for message in messages:
            workers.spawn.call_args.args[1](rank, message)

    answer(LearnerLoaded(512, []), Resting())
    client.finish_step(0.1, [])
    sampler_pool.republish()
    sampler_pool.republish()
    answer(StepResult({"step": 1, "micro_batch_tokens": 512}, {}))
    sampler_pool.republish()
    answer(Published(1, 10), Resting())
    assert sent[1:] == [Rest(), FinishStep(0.1, []), Publish(1, afresh=True), Rest()]
    assert sampler_pool.wake.call_count == 2
