"""The agent pool against modelled workers that die in every way."""

import random
from collections import Counter

import pytest

from rollwright import RunError
from rollwright.orchestrator.ports import Cancelled, EpisodeScored, Restarted
from rollwright.rollout.pools import AgentPool
from rollwright.sampler.protocol import Routes
from rollwright.types.episode import Episode
from rollwright.workers.isolation import EXTRA_WORKERS
from rollwright.workers.jobs import Cancel, JobResult, LoadTasks, Ready, StartRollout
from rollwright.workers.worker import Died, NeedsRecycle
from workers.rig import job

ROUTES = Routes({"model": "somewhere"})
KILLERS = ["blocks", "crashes", "crashes among threads", "leaks"]


class FakeWorker:
    def __init__(self, handler):
        self.handler, self.open, self.cancelled = handler, {}, set()
        self.loaded = self.ready = self.draining = False
        self.routes, self.taken = None, 0

    def say(self, message):
        self.handler(self, message)

    def send(self, message):
        match message:
            case LoadTasks():
                self.loaded = True
            case Routes():
                self.routes = message
            case StartRollout(job_id, played):
                assert self.loaded and self.routes == ROUTES and not self.draining and played.info.attempt == 0
                self.open[job_id], self.taken = played, self.taken + 1
            case Cancel(job_id):
                self.cancelled.add(job_id)

    def act(self, rng):
        if not self.ready:
            self.ready = True
            return self.say(Ready())
        if not self.open:
            return None
        job_id = rng.choice(list(self.open))
        played = self.open[job_id]
        if job_id in self.cancelled and rng.random() < 0.7:
            return self.say(JobResult(job_id, Cancelled(self.open.pop(job_id).example["number"])))
        if rng.random() < 0.01 and not self.draining:
            self.draining = True
            return self.say(NeedsRecycle())
        if rng.random() < 0.005 and len(self.open) > 1:
            return self.say(Died(cause="was lost with its machine"))
        if rng.random() < 0.005:
            return self.say(Died(cause="was ended by the thread of an old episode", suspects=frozenset([job_id, -1])))
        threads = frozenset([job_id, *rng.sample(list(self.open), rng.randint(0, len(self.open)))])
        match played.example["kind"]:
            case "blocks":
                return self.say(Died(cause="was stuck", stuck=True, suspects=threads, culprit=job_id))
            case "crashes":
                return self.say(Died(cause="crashed", suspects=frozenset([job_id])))
            case "crashes among threads":
                return self.say(Died(cause="crashed", suspects=threads))
            case "leaks":
                return self.say(Died(cause="grew"))
        del self.open[job_id]
        return self.say(
            JobResult(job_id, EpisodeScored(Episode(id=played.info.episode_id, task="", example={}, group="")))
        )


class FakeWorkers:
    def __init__(self):
        self.alive, self.timers = [], []

    def spawn(self, launch, handler):
        self.alive.append(FakeWorker(handler))
        return self.alive[-1]

    def retire(self, worker):
        self.alive.remove(worker)


def start(replicas):
    workers, events = FakeWorkers(), []
    pool = AgentPool(workers, None, replicas, events.append)
    workers.call_later = lambda seconds, action: workers.timers.append(action)
    pool.route(ROUTES)
    pool.load(LoadTasks([], None))
    return workers, pool, events


@pytest.mark.parametrize("seed", range(60))
def test_every_job_is_answered_once_and_only_killers_are_blamed(seed):
    rng = random.Random(seed)
    replicas, share = rng.randint(1, 3), rng.choice([0.01, 0.1, 0.5])
    workers, pool, events = start(replicas)
    kinds = {str(n): rng.choice(KILLERS) if rng.random() < share else "fine" for n in range(rng.randint(1, 150))}
    unplayed, cancelled = list(kinds), set()
    for _ in range(100_000):
        answers = [event for event in events if not isinstance(event, Restarted)]
        if not unplayed and len(answers) >= len(kinds):
            break
        if unplayed and rng.random() < 0.1:
            for name in [unplayed.pop() for _ in range(rng.randint(1, len(unplayed)))]:
                pool.start_rollout(job(name, kind=kinds[name], number=int(name)), "model")
        if rng.random() < 0.05:
            cancelled.add(name := rng.choice(list(kinds)))
            pool.cancel(name)
        if workers.timers and rng.random() < 0.1:
            workers.timers.pop(0)()
        rng.choice(workers.alive).act(rng)
        assert len(workers.alive) <= replicas + 2 * EXTRA_WORKERS

    scored = [event for event in answers if isinstance(event, EpisodeScored)]
    assert len(answers) == len(kinds) and set(Counter(event.episode.id for event in scored).values()) <= {1}
    assert kinds.keys() - {event.episode.id for event in scored} <= cancelled
    for event in scored:
        assert (event.episode.status == "failed") == event.retryable == (kinds[event.episode.id] != "fine")
    for action in workers.timers:
        action()
    assert len(workers.alive) == replicas and not any(worker.open for worker in workers.alive) and not pool._open


def test_a_job_that_is_lost_again_and_again_gets_away_from_its_neighbours():
    workers, pool, _ = start(1)
    pool.start_rollout(job("long"), "model")
    for number in range(3):
        (worker,) = workers.alive
        worker.say(Ready())
        pool.start_rollout(job(str(number)), "model")
        worker.say(Died(cause="was stuck", culprit=max(worker.open)))
    pool.start_rollout(job("new"), "model")
    assert [len(worker.open) for worker in workers.alive] == [1, 1]


def test_replacements_get_a_few_tries_to_start():
    workers, _, events = start(1)
    workers.alive[0].say(Ready())
    for _ in range(3):
        workers.alive[0].say(Died(cause="died"))
    with pytest.raises(RunError, match="An import hung"):
        workers.alive[0].say(Died(cause="was stuck", stuck=True))
    assert len(events) == 3
