import random

from hypothesis import given, settings
from hypothesis import strategies as st

from rollwright.orchestrator.scheduler import Scheduler
from rollwright.types.step import Position


@settings(max_examples=400)
@given(sizes=st.lists(st.integers(1, 4), min_size=1, max_size=8), max_lag=st.integers(0, 4), seed=st.integers())
def test_any_order_of_events_trains_every_group_once_within_the_bound(sizes, max_lag, seed):
    scheduler, rng = Scheduler(sizes, max_lag), random.Random(seed)
    unsampled, sampling, oldest, steps = [], [], {}, [[] for _ in sizes]
    sampler_version = 0
    while not scheduler.done:
        unsampled += scheduler.admit()
        for group in scheduler.take():
            assert scheduler.version - oldest[group] <= max_lag
            steps[scheduler.version].append(group)
        moves = ["sample"] * len(unsampled) + ["finish"] * len(sampling) + ["update"] * (not scheduler.missing)
        moves += ["serve"] * (scheduler.served < scheduler.version)
        assert moves, "deadlock"
        move = rng.choice(moves)
        if move == "sample":
            sampling.append(group := unsampled.pop(rng.randrange(len(unsampled))))
            oldest[group] = sampler_version
        elif move == "finish":
            group = sampling.pop(rng.randrange(len(sampling)))
            scheduler.finish(group, rng.choice([oldest[group], None]))
        elif move == "serve":
            scheduler.served += 1
        elif sampler_version == scheduler.version:
            sampler_version += 1  # The sampler has new weights before the scheduler hears of it.
        else:
            assert not scheduler.give_up()
            scheduler.advance()
    assert [len(step) for step in steps] == sizes
    assert sorted(group for step in steps for group in step) == list(range(sum(sizes)))


def test_at_lag_zero_nothing_starts_ahead_of_its_step():
    scheduler = Scheduler([2, 2], 0)
    assert list(scheduler.admit()) == [0, 1]
    for group in (0, 1):
        scheduler.finish(group, 0)
    assert scheduler.take() == [0, 1]
    assert not scheduler.admit()
    scheduler.advance()
    assert not scheduler.admit()
    scheduler.served = 1
    assert list(scheduler.admit()) == [2, 3]


def test_a_slow_group_is_overtaken_until_its_last_chance_and_then_waited_for():
    scheduler = Scheduler([1] * 4, 1)
    assert list(scheduler.admit()) == [0, 1]
    scheduler.finish(1, 0)
    assert scheduler.take() == [1]
    scheduler.advance()
    scheduler.served = 1
    assert list(scheduler.admit()) == [2]
    scheduler.finish(2, 1)
    assert scheduler.take() == []
    scheduler.finish(0, 0)
    assert scheduler.take() == [0]


def test_groups_that_outnumber_their_places_are_all_taken_back_after_a_resume():
    scheduler = Scheduler([1] * 6, 2, abort=True, position=Position(step=2, reached=4, passed=(0, 1)))
    assert [scheduler.readmit(group, 0) for group in (0, 1)] == [True, True]
    scheduler.finish(1, 0)
    assert (scheduler.take(), scheduler.give_up()) == ([1], [0])
