"""The driver's side of the learner and of the model worker, against scripted workers."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from rollwright.config.pools import Pool
from rollwright.config.settings import Settings
from rollwright.learner.client import LearnerClient, TurnTakingClient
from rollwright.learner.messages import (
    OUT_OF_MEMORY,
    PEER_LOST,
    FinishStep,
    LearnerLoaded,
    Publish,
    Published,
    Rest,
    Resting,
    WriteCheckpoint,
)
from rollwright.orchestrator.ports import Restarted, Saved, Serving
from rollwright.sampler.messages import SamplerLoaded
from rollwright.sampler.pool import SamplerPool
from rollwright.types.errors import RunError
from rollwright.types.step import Position, StepResult
from rollwright.workers.context import RuntimeContext
from rollwright.workers.rpc import Address
from rollwright.workers.worker import Died


def test_failed_pulls_bring_one_full_copy_and_the_samplers_wake_before_a_checkpoint_is_saved():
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

    # Samplers sleep while a checkpoint begins, and not until it is saved. The second is asked for during a rest.
    sent.clear()
    client._run_context.storage = Mock(draft=lambda _: "draft")
    client.checkpoint(Position(step=1))
    client.checkpoint(Position(step=2))
    answer(Resting())
    assert sampler_pool.wake.call_count == 2
    answer(Resting())
    assert sampler_pool.wake.call_count == 3
    answer(Saved(1), Saved(2))
    assert sent == [WriteCheckpoint(1, "draft"), Rest(), WriteCheckpoint(2, "draft"), Rest()]


def test_all_ranks_start_again_once_and_the_cause_is_that_of_the_rank_that_died_first():
    ranks, events, workers = [], [], Mock()

    def spawn(_launch, handler):
        ranks.append(Mock(say=lambda message: handler(None, message)))
        return ranks[-1]

    workers.spawn.side_effect = spawn
    launcher = Mock(pools={"train": Pool(kind="learner", replicas=2)})
    parts = {"workers": workers, "launcher": launcher, "emit": events.append, "route": Mock(), "running": True}
    context = RuntimeContext(settings=Settings.model_construct(), storage=None, notes=[], **parts)
    LearnerClient(context, "train", Mock(settings_for=lambda _, settings: settings))
    ranks[0].say(LearnerLoaded(512, []))
    ranks[0].say(Died(cause="lost its peer", exit_code=PEER_LOST))
    ranks[1].say(Died(cause="ran out of memory", exit_code=OUT_OF_MEMORY))
    workers.call_later.call_args.args[1]()
    assert [call.args[0] for call in workers.retire.call_args_list] == ranks[:2]
    assert events[1:] == [
        Restarted("The learner worker ran out of memory. It starts again, with micro-batches of 256 tokens.")
    ]
    setups = [rank.send.call_args.args[0] for rank in ranks[2:]]
    assert [(each.rank, each.ranks, each.settings.micro_batch_tokens) for each in setups] == [(0, 2, 256), (1, 2, 256)]


class ModelWorker:
    """The newest process of a run without pools."""

    def __init__(self):
        self.events, self.routes, self.workers = [], [], Mock()
        self.workers.spawn.side_effect = self._spawn
        self.context = RuntimeContext(
            settings=Settings.model_construct(),
            workers=self.workers,
            launcher=Mock(pools={"(learner)": Pool(kind="learner")}),
            storage=None,
            emit=self.events.append,
            route=self.routes.append,
            notes=[],
        )

    def _spawn(self, _launch, handler):
        self.process, self.handler = Mock(), handler
        return self.process

    def says(self, *messages):
        for message in messages:
            self.handler(self.process, message)

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


LOADED = SamplerLoaded(Address("127.0.0.1", 1, b""), 100, cache_tokens=700)


def stepped(step):
    return StepResult({"step": step, "micro_batch_tokens": 512}, {})


def test_a_lost_model_worker_is_one_restart_keeps_its_cache_size_and_samples_only_once_it_has_caught_up():
    model = ModelWorker()
    sampler_pool = SamplerPool(model.context, {}, None)
    LearnerClient(model.context, "(learner)", sampler_pool)
    model.says(LearnerLoaded(512, []), LOADED)
    assert sampler_pool.context == 100 and not sampler_pool.metrics()
    model.context.running = True
    route = sampler_pool.assign("g0", "t", 2)
    model.says(stepped(1), stepped(2), Died(cause="died"))
    assert model.seen(Restarted) == [Restarted("The model worker died. It starts again.")]
    model.says(LearnerLoaded(512, []), LOADED, stepped(1))
    assert not model.routes[-1].find(route)
    model.says(stepped(2))
    assert model.routes[-1].find(route) == LOADED.address
    assert model.seen(Serving) == [Serving(1), Serving(2)]
    (setup,) = [call.args[0] for call in model.process.send.call_args_list]
    assert setup.settings.cache_tokens == 700


def test_an_evaluations_model_worker_starts_again_until_its_fifth_loss():
    model = ModelWorker()
    SamplerPool(model.context, {"(learner)": 1}, None)
    tick = model.workers.call_soon.call_args.args[0]
    tick()
    model.says(LOADED)
    model.context.running = True
    for _ in range(4):
        model.says(Died(cause="died"))
        tick()
        assert model.process.send.call_args.args[0].settings.cache_tokens == 700
    assert model.seen(Restarted) == [Restarted("The model worker died. It starts again.")] * 4
    with pytest.raises(RunError, match="lost 5 times"):
        model.says(Died(cause="died"))
