import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from control.virtual import simulate
from rollwright._config.loaded import TaskData
from rollwright._config.task import Task
from rollwright._records.errors import RunError


def task(name="a", size=10, **fields):
    return TaskData(name=name, train=[{"id": f"{name}{index}"} for index in range(size)], **fields)


def trained_ids(world):
    return [[group[0].example["id"] for group in step] for step in world.trained]


@given(
    sizes=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    batch=st.integers(1, 5),
    epochs=st.integers(1, 3),
    max_lag=st.integers(0, 3),
    seed=st.integers(0, 1000),
)
def test_each_example_is_trained_once_an_epoch_within_the_lag_and_evaluated_on_one_version(
    sizes, batch, epochs, max_lag, seed
):
    rng = random.Random(seed)
    tasks = [task(f"t{n}-", size, weight=n + 1, held_out=[{"id": "held"}] * 2) for n, size in enumerate(sizes)]
    options = {"epochs": epochs, "groups_per_step": batch, "max_lag": max_lag, "seed": seed, "eval_every": 2}
    world = simulate(tasks, lambda job: rng.paretovariate(1.0), **options)
    counts = Counter(name for step in trained_ids(world) for name in step)
    assert counts == {example["id"]: epochs for each in tasks for example in each.train}
    for number, (step, metrics) in enumerate(zip(world.trained, world.steps, strict=True), start=1):
        lags = [number - 1 - version for group in step for e in group for version in e.turns[0].versions]
        assert 0 <= min(lags) <= max(lags) == metrics["lag_max"] <= max_lag
    last = len(world.steps)
    assert [metrics["step"] for metrics in world.evaluations] == [*range(0, last, 2), last]
    assert all(episode.turns[0].versions == [episode.step] * 2 for episode in world.episodes["eval"])


def test_slow_tasks_are_trained_as_often_as_fast_ones():
    tasks = [task("fast", 20), task("slow", 20)]
    world = simulate(tasks, lambda job: 20 if job.task == "slow" else 1, epochs=1, groups_per_step=4, max_lag=1)
    assert Counter(group[0].task for step in world.trained for group in step) == {"fast": 20, "slow": 20}
    assert len(world.episodes["train"]) == 80
    assert max(metrics["lag_max"] for metrics in world.steps) == 1


@pytest.mark.parametrize("max_lag", [0, 1, 5])
def test_the_last_short_batch_of_an_epoch_is_trained(max_lag):
    world = simulate([task(size=5)], epochs=1, groups_per_step=2, max_lag=max_lag)
    assert [len(step) for step in world.trained] == [2, 2, 1]


def test_tasks_are_mixed_by_weight_in_every_step():
    world = simulate([task("a", weight=3), task("b", 2)], steps=6, groups_per_step=4, max_lag=0)
    assert [Counter(group[0].task for group in step) for step in world.trained] == [{"a": 3, "b": 1}] * 6


def test_the_seed_decides_the_order_of_examples():
    first, again, other = (trained_ids(simulate([task()], steps=3, groups_per_step=3, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other


def test_the_learner_gets_each_group_as_it_ends():
    world = simulate([task()], lambda job: 1 + int(job.group[1:]), steps=1, groups_per_step=3)
    assert (world.learned_at, world.updated_at) == ([1, 2, 3], [3])


def test_generated_held_out_examples_never_occur_in_training():
    generated = TaskData(name="a", train=lambda seed: {"seed": seed}, held_out=lambda seed: {"seed": seed})
    world = simulate([generated], steps=20, eval_samples=3, eval_temperature=0.0)
    parities = {split: {e.example["seed"] % 2 for e in episodes} for split, episodes in world.episodes.items()}
    assert parities == {"train": {0}, "eval": {1}}
    assert [metrics["episodes"] for metrics in world.evaluations] == [300, 300]
    assert {episode.info["temperature"] for episode in world.episodes["eval"]} == {0}


def test_a_group_with_no_score_is_counted_and_reported_once():
    def reward(job):
        return None if job.group in ("g1", "g2") else 1.0

    world = simulate([task()], reward=reward, steps=2, groups_per_step=2, max_lag=0)
    assert [(metrics["failed"], metrics["reward"]) for metrics in world.steps] == [(2, 1.0), (2, 1.0)]
    assert ["the environment broke" in note for note in world.notes] == [True]


def test_quick_failures_do_not_stop_a_task_that_also_succeeds_slowly():
    def fails(job):
        return int(job.group[1:]) % 8 != 7

    options = {"steps": 2, "groups_per_step": 32}
    world = simulate([task()], lambda job: 0 if fails(job) else 9, lambda job: None if fails(job) else 1.0, **options)
    assert len(world.steps) == 2


@pytest.mark.parametrize("steps", [1, 10_000])
def test_a_task_that_always_fails_stops_the_run_with_the_cause(steps):
    def reward(job):
        assert int(job.group[1:]) < 30, "it should have stopped by now"
        return None if job.task == "bad" else 1.0

    with pytest.raises(RunError, match=r"(?s)task 'bad'.*the environment broke"):
        simulate([task("good"), task("bad")], reward=reward, steps=steps, groups_per_step=2)


def test_a_long_wait_says_what_it_is_waiting_for():
    world = simulate([task("sandbox")], lambda job: 200, steps=1, groups_per_step=2)
    assert ["2 of sandbox" in note for note in world.notes] == [True]


def test_a_small_held_out_set_that_always_fails_stops_the_run_before_its_first_step():
    def reward(job):
        assert not job.group.startswith("g9"), "it should have stopped by now"
        return None if job.info.split == "eval" else 1.0

    with pytest.raises(RunError, match="No eval episode"):
        simulate([task(held_out=[{}] * 3)], reward=reward, steps=100, groups_per_step=1)


def test_a_weight_that_matches_no_part_is_reported_once():
    world = simulate([task()], steps=3, tasks=[Task("a", data=[], reward=len, reward_weights={"lenght": 2})])
    assert ["lenght" in note for note in world.notes] == [True]
