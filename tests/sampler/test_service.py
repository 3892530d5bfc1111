"""How the sampler service starts, and the deadlines of its two threads, in a pool and in the model worker."""

import asyncio
import sys
import threading
from types import SimpleNamespace

import pytest

from rollwright.config.pools import Pool
from rollwright.config.settings import Settings
from rollwright.learner import colocated
from rollwright.learner import service as learner_service
from rollwright.model import arbiter
from rollwright.sampler import builtin, service
from rollwright.sampler.backend import EngineLost
from rollwright.sampler.engine import Sampler
from rollwright.sampler.messages import LoadSampler, SamplerLoaded
from rollwright.types.errors import RunError
from rollwright.types.request import ChatSpec
from rollwright.weights.store import WeightStoreSpec
from rollwright.workers import heartbeat
from rollwright.workers.worker import Died
from sampler.contract import in_loop
from sampler.support import ask, sample


@pytest.fixture(autouse=True)
def quick_pings(monkeypatch):
    monkeypatch.setattr(arbiter, "_PING_SECONDS", 0.02)


def setup_for(model, kind="sampler", weight_store=None):
    return LoadSampler(Settings.model_construct(model=model, cache_tokens=64), Pool(kind=kind), weight_store)


def test_a_replica_that_cannot_open_the_weight_store_never_says_that_it_has_loaded(model, monkeypatch):
    def refuse(_):
        raise RunError("The store is out of reach.")

    setup, sent = setup_for(model, weight_store=WeightStoreSpec("folder", "")), []
    monkeypatch.setattr(service, "listen_to_driver", lambda _, deliver: deliver(setup))
    monkeypatch.setattr(service, "open_weight_store", refuse)
    with pytest.raises(RunError, match="out of reach"):
        service.serve(SimpleNamespace(send=sent.append))
    assert list(map(type, sent)) == [ChatSpec]


def test_only_the_event_loop_of_a_replica_renews_its_deadline(model, monkeypatch):
    deadlines = []

    def listen(_, deliver):
        deliver(setup_for(model))
        deliver(RunError("That is all."))

    monkeypatch.setattr(service, "listen_to_driver", listen)
    monkeypatch.setattr(heartbeat, "set_deadline", lambda seconds: deadlines.append((threading.get_ident(), seconds)))
    service.serve(SimpleNamespace(send=id))
    assert set(deadlines) == {(threading.get_ident(), 4 * 3600), (threading.get_ident(), 600)}


@in_loop
async def test_a_pass_that_does_not_end_loses_the_engine_and_an_idle_one_does_not(model, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(builtin, "PASS_SECONDS", 1.0)
    monkeypatch.setattr(Sampler, "step", lambda _: released.wait(30) and {})
    async with builtin.open_builtin(model=model, cache_tokens=64) as backend:
        try:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(backend.watch(), 1.5)
            for waiting in (sample(backend, ask()), backend.watch()):
                with pytest.raises(EngineLost, match=r"^A pass of the model did not end within 1 s\.$"):
                    await asyncio.wait_for(waiting, 10)
        finally:
            released.set()


def test_a_model_worker_whose_event_loop_is_blocked_is_reported_as_stuck(model, monkeypatch):
    device, released, sent = arbiter.DeviceArbiter(), threading.Event(), []

    async def block(*_):
        released.wait(10)
        device.post(sys.exit)

    def send(message):
        sent.append(message)
        if isinstance(message, Died):
            released.set()

    monkeypatch.setattr(learner_service, "listen_to_driver", lambda _, deliver: deliver(setup_for(model, "learner")))
    monkeypatch.setattr(colocated, "DeviceArbiter", lambda: device)
    monkeypatch.setattr(colocated, "PASS_SECONDS", 1.0)
    monkeypatch.setattr(service.SamplerService, "run", block)
    with pytest.raises(SystemExit):
        colocated.serve(SimpleNamespace(send=send))
    assert list(map(type, sent)) == [ChatSpec, SamplerLoaded, Died]
    assert sent[-1].cause == "was stuck for 1 s and was killed"
