"""The sampler pool against scripted samplers that answer in any order, die and come back."""

import random
from types import SimpleNamespace

import pytest

import rollwright as rw
from rollwright.config.pools import Pool
from rollwright.config.settings import Settings
from rollwright.orchestrator.ports import Serving
from rollwright.sampler import messages as say
from rollwright.sampler import pool as pool_module
from rollwright.weights.store import WeightStoreSpec
from rollwright.workers import replica_set
from rollwright.workers.context import RuntimeContext
from rollwright.workers.rpc import Address
from rollwright.workers.worker import Died

POOLS = {"fast": Pool(kind="sampler", replicas=2, fallback="slow"), "slow": Pool(kind="sampler")}
TASKS = [rw.Task(name, data=[], reward=len, pool=pool) for name, pool in (("a", "fast"), ("b", "slow"), ("c", None))]


class Scripted:
    def __init__(self, pool, handler, port):
        self.pool, self.handler, self.address = pool, handler, Address("host", port, b"")
        self.inbox, self.version = [], 0

    def send(self, message):
        self.inbox.append(message)

    def answer(self):
        match self.inbox.pop(0):
            case say.LoadSampler():
                self.handler(self, say.SamplerLoaded(self.address, 100))
            case say.Update(version) if version > self.version:
                self.version = version
                self.handler(self, say.Updated(version=version, probe=[], transfer_seconds=0, pause_seconds=0))


class World:
    def __init__(self, monkeypatch, storage=None):
        self.now, self.samplers, self.served, self.routes, self.ports = 0.0, [], 0, None, iter(range(10**6))
        self.room = True
        for module in (pool_module, replica_set):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        launcher = SimpleNamespace(pools=POOLS, launch_for=lambda name, *_: name, has_room=lambda _: self.room)
        parts = {"workers": self, "launcher": launcher, "emit": self.emit, "route": self.route, "tasks": TASKS}
        self.run_context = RuntimeContext(settings=Settings.model_construct(), storage=storage, notes=[], **parts)
        unused = WeightStoreSpec("folder", "")
        self.sampler_pool = pool_module.SamplerPool(self.run_context, {"fast": 2, "slow": 1}, unused)
        self.tick()
        for sampler in self.samplers:
            sampler.answer()
        self.run_context.running = True

    def spawn(self, pool, handler):
        self.samplers.append(Scripted(pool, handler, next(self.ports)))
        return self.samplers[-1]

    def retire(self, sampler):
        self.samplers.remove(sampler)

    def call_soon(self, action):
        self.tick = action

    def call_later(self, _, action):
        self.tick = action

    def emit(self, event):
        if isinstance(event, Serving):
            assert event.version > self.served
            self.served = event.version

    def route(self, routes):
        self.routes = routes

    def behind(self, route):
        return next((each for each in self.samplers if each.address == self.routes.find(route)), None)


@pytest.mark.parametrize("seed", range(40))
def test_no_group_is_sampled_from_old_weights_or_off_its_pool_and_all_end_up_served(monkeypatch, seed):
    monkeypatch.setattr(pool_module, "_MAX_LOSSES_IN_A_STEP", 1000)
    world, rng, groups, published = World(monkeypatch), random.Random(seed), {}, 0
    for number in range(300):
        world.now += 0.5
        match rng.choice(["answer"] * 6 + ["tick", "play", "release", "publish", "die"]):
            case "answer" if busy := [each for each in world.samplers if each.inbox]:
                rng.choice(busy).answer()
            case "tick":
                world.tick()
            case "play":
                task = rng.choice("abc")
                groups[f"g{number}"] = task, world.sampler_pool.assign(f"g{number}", task, 2)
            case "release" if groups:
                world.sampler_pool.release(group := rng.choice(list(groups)))
                del groups[group]
            case "publish":
                world.sampler_pool.update(published := published + 1, 0)
            case "die" if world.samplers:
                victim = rng.choice(world.samplers)
                victim.handler(victim, Died(cause="died"))
        serving = {each.pool for each in world.samplers if each.address in world.routes.addresses.values()}
        for task, route in groups.values():
            allowed = {"a": ({"fast"} & serving) or {"slow"}, "b": {"slow"}, "c": serving}[task] & serving
            sampler = world.behind(route)
            assert bool(sampler) == bool(allowed)
            assert not sampler or (sampler.version >= world.served and (task != "b" or sampler.pool == "slow"))
    for _ in range(3):
        world.now += 100
        world.tick()
        for sampler in world.samplers:
            while sampler.inbox:
                sampler.answer()
    assert len(world.samplers) == 3 and world.served == published
    assert all(world.behind(route) for _, route in groups.values())


def test_a_task_with_no_sampler_stops_the_run_with_the_cause(monkeypatch):
    world = World(monkeypatch)
    world.sampler_pool.assign("g0", "b", 2)
    world.room, slow = False, world.samplers[-1]
    slow.handler(slow, Died(cause="was lost with its node"))
    world.now += 599
    world.tick()
    world.now += 2
    with pytest.raises(rw.RunError, match=r"Task 'b' has had no sampler.*'slow' was lost with its node"):
        world.tick()


def test_a_pool_whose_sampler_cannot_start_waits_and_never_stops_the_run(monkeypatch):
    world = World(monkeypatch)
    slow = world.samplers[-1]
    slow.handler(slow, Died(cause="died"))
    for _ in range(10):
        world.now += 60
        world.tick()
        slow = world.samplers[2]
        slow.handler(slow, RuntimeError("no device"))
        world.tick()
        assert [sampler.pool for sampler in world.samplers] == ["fast", "fast"]


def test_a_pool_stops_the_run_at_five_losses_for_each_replica_within_one_step(monkeypatch):
    world = World(monkeypatch)

    def lose_and_replace(times):
        for _ in range(times):
            fast = next(sampler for sampler in world.samplers if sampler.pool == "fast")
            fast.handler(fast, Died(cause="died"))
            world.tick()
            for sampler in world.samplers:
                while sampler.inbox:
                    sampler.answer()

    lose_and_replace(8)
    world.sampler_pool.update(1, 0)
    lose_and_replace(10)  # The step is served just after the first of these.
    with pytest.raises(rw.RunError, match=r"'fast' died\.\nThe pool lost 10 with no step in between"):
        lose_and_replace(1)


def test_a_version_that_cannot_be_read_is_published_again_and_then_stops_the_run(monkeypatch):
    world, asked = World(monkeypatch), []
    world.sampler_pool.republish = lambda: asked.append(True)
    sampler = world.samplers[0]
    with pytest.raises(rw.RunError, match=r"cannot get the weights.*checksum"):
        for _ in range(3):
            sampler.handler(sampler, say.PullFailed("It does not match its checksum."))
    assert len(asked) == 2


def test_groups_that_wait_at_a_resume_are_spread_over_the_replicas(monkeypatch):
    world = World(monkeypatch, SimpleNamespace(resumes_at=7))
    routes = [world.sampler_pool.assign(f"g{number}", "a", 2) for number in range(8)]
    world.sampler_pool.update(7, 0)
    for sampler in world.samplers:
        while sampler.inbox:
            sampler.answer()
    assert [sum(world.behind(route) is sampler for route in routes) for sampler in world.samplers] == [4, 4, 0]


@pytest.mark.parametrize("out_of_memory", [False, True])
def test_an_evaluation_that_loses_its_model_worker_five_times_stops_with_any_advice(monkeypatch, out_of_memory):
    world = World(monkeypatch)
    world.run_context.launcher.pools = {"model": Pool(kind="learner")}
    world.run_context.tasks = []
    pool_module.SamplerPool(world.run_context, {"model": 1}, None)
    with pytest.raises(rw.RunError) as raised:
        for _ in range(5):
            world.tick()
            worker = world.samplers[-1]
            worker.handler(worker, Died(cause="died", out_of_memory=out_of_memory))
    expected = "The model worker died.\nIt was lost 5 times with no step between, so the run stops."
    if out_of_memory:
        expected += " Lower `cache_tokens` or a task's `max_context`, add ranks, or in a new run set `lora`."
    assert str(raised.value) == expected
