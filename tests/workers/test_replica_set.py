"""The edges of each restart policy, with workers that run nothing."""

from types import SimpleNamespace

import pytest

from rollwright.workers import replica_set
from rollwright.workers.replica_set import Replica, ReplicaSet, RestartPolicy
from rollwright.workers.worker import Workers


class IdleWorker:
    def __init__(self, deliver):
        self.say, self.killed = deliver, False

    def kill(self):
        self.killed = True


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(replica_set, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def replicas_with(**policy):
    return ReplicaSet(Workers(), IdleWorker, RestartPolicy(**policy), Replica, print)


def seconds_of_waiting(replicas, clock):
    start = clock.now
    while not replicas.missing(len(replicas) + 1) and clock.now < start + 1000:
        clock.now += 1
    return clock.now - start


def test_filling_starts_only_those_that_are_missing_and_ends_none():
    replicas = replicas_with(max_losses=1)
    replicas.fill(3)
    first, second, third = replicas
    replicas.retire(second)
    replicas.fill(3)
    replicas.fill(1)
    assert list(replicas)[:2] == [first, third] and len(replicas) == 3 and replicas.missing(1) == 0
    assert second.worker.killed and not any(replica.worker.killed for replica in replicas)


def test_a_message_comes_with_its_replica_unless_that_has_been_retired():
    workers, heard = Workers(), []
    replicas = ReplicaSet(workers, IdleWorker, RestartPolicy(max_losses=1), Replica, lambda *each: heard.append(each))
    kept, retired, newest = replicas.start(), replicas.start(), replicas.start()
    for replica in replicas:
        replica.worker.say("hello")
    replicas.retire(retired)
    for _ in range(3):
        workers.handle_next(0)
    assert heard == [(kept, "hello"), (newest, "hello")]


@pytest.mark.parametrize("ready", [False, True])
def test_it_gives_up_at_the_limit_of_losses_since_the_last_progress(ready):
    replicas = replicas_with(max_losses=3)

    def lose_one():
        replicas.fill(1)
        if ready:
            replicas.mark_ready(replicas[0])
        replicas.lose(replicas[0])
        return replicas.gave_up

    assert [lose_one(), lose_one()] == [False, False]
    replicas.mark_progress()
    assert [lose_one(), lose_one(), lose_one()] == [False, False, True]
    replicas.fill(1)
    assert replicas.losses == 3 and not replicas


@pytest.mark.parametrize("together", [False, True])
def test_one_loss_ends_the_others_only_if_they_restart_together(together):
    replicas = replicas_with(max_losses=2, together=together)
    replicas.fill(3)
    before = list(replicas)
    replicas.lose(before[1])
    assert [replica.worker.killed for replica in before] == [together, True, together]
    assert replicas.losses == 1 and replicas.missing(3) == (3 if together else 1)


def test_failed_starts_wait_twice_as_long_each_time_up_to_a_minute_and_are_not_counted(clock):
    replicas, waits = replicas_with(max_losses=1, back_off=True), []
    for _ in range(7):
        replicas.lose(replicas.start())
        replicas.mark_progress()  # Other pools' work says nothing of whether this one can start.
        replicas.fill(1)
        assert not replicas
        waits.append(seconds_of_waiting(replicas, clock))
    assert waits == [2, 4, 8, 16, 32, 60, 60]
    replicas.lose(replicas.start())
    assert not replicas.gave_up


def test_a_replica_that_becomes_ready_ends_the_back_off_and_its_own_loss_counts(clock):
    replicas = replicas_with(max_losses=2, back_off=True)
    replicas.fill(3)
    replicas.lose(replicas[0])
    replicas.lose(replicas[0])
    replicas.mark_ready(replicas[0])
    replicas.lose(replicas[0])
    assert (replicas.losses, seconds_of_waiting(replicas, clock)) == (1, 0)
    replicas.lose(replicas.start())
    assert (replicas.losses, seconds_of_waiting(replicas, clock)) == (1, 2)
