from collections import Counter

import pytest

from rollwright.config.task import Task, TaskData
from rollwright.orchestrator.groups import oldest_version
from rollwright.types.episode import Episode
from rollwright.types.turn import Turn
from simulation.calm import calm, logged, metrics, task, trained_ids
from simulation.virtual import Machines


def simulate(*args, **settings):
    life = calm(*args, **settings).live()
    assert life.ending == "finished"
    return life


def test_slow_tasks_are_trained_as_often_as_fast_ones():
    tasks = [task("fast", 20), task("slow", 20)]
    life = simulate(tasks, lambda job: 20 if job.task == "slow" else 1, epochs=1, groups_per_step=4, max_lag=1)
    assert Counter(name[:4] for step in trained_ids(life) for name in step) == {"fast": 20, "slow": 20}
    assert len(life.after.episodes) == 80
    assert max(metrics(life, "lag_max")) == (1,)


@pytest.mark.parametrize("max_lag", [0, 1, 5])
def test_the_last_short_batch_of_an_epoch_is_trained(max_lag):
    life = simulate([task(size=5)], epochs=1, groups_per_step=2, max_lag=max_lag)
    assert [len(step) for step in trained_ids(life)] == [2, 2, 1]


def test_tasks_are_mixed_by_weight_in_every_step():
    life = simulate([task("a", weight=3), task("b", 2)], steps=6, groups_per_step=4, max_lag=0)
    assert [Counter(name[0] for name in step) for step in trained_ids(life)] == [{"a": 3, "b": 1}] * 6


def test_the_seed_decides_the_order_of_examples():
    first, again, other = (trained_ids(simulate([task()], steps=3, groups_per_step=3, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other


def test_the_learner_gets_each_group_as_it_ends():
    life = simulate([task()], lambda job: 1 + int(job.group[1:]), steps=1, groups_per_step=3)
    assert [[call.time for call in logged(life, kind)] for kind in ("learn", "finish step")] == [[1, 2, 3], [3]]


def test_generated_held_out_examples_never_occur_in_training():
    generated = TaskData(name="a", train=lambda seed: {"id": seed}, held_out=lambda seed: {"id": seed})
    life = simulate([generated], steps=20, eval_samples=3, eval_temperature=0.0)
    jobs = [call.what for call in logged(life, "play")]
    assert {(job.info.split, job.example["id"] < 100, job.temperature) for job in jobs} == {
        ("train", False, 1.0),
        ("eval", True, 0.0),
    }
    assert [evaluation["episodes"] for evaluation in life.after.evaluations] == [300, 300]


def test_a_group_with_no_score_is_counted_and_reported_once():
    def reward(job):
        return None if job.group in ("g1", "g2") else 1.0

    life = simulate([task()], reward=reward, steps=2, groups_per_step=2, max_lag=0)
    assert metrics(life, "failed", "reward") == [(2, 1.0), (2, 1.0)]
    assert ["The environment failed" in note for note in life.notes] == [True]


def test_quick_failures_do_not_stop_a_task_that_also_succeeds_slowly():
    def fails(job):
        return int(job.group[1:]) % 8 != 7

    options = {"steps": 2, "groups_per_step": 32}
    life = simulate([task()], lambda job: 0 if fails(job) else 9, lambda job: None if fails(job) else 1.0, **options)
    assert len(life.after.steps) == 2


@pytest.mark.parametrize("steps", [1, 10_000])
def test_a_task_that_always_fails_stops_the_run_with_the_cause(steps):
    def reward(job):
        assert int(job.group[1:]) < 30, "it should have stopped by now"
        return None if job.task == "bad" else 1.0

    error = str(calm([task("good"), task("bad")], reward=reward, steps=steps, groups_per_step=2).live().ending)
    assert "task 'bad'" in error and "The environment failed" in error


def test_a_small_held_out_set_that_always_fails_stops_the_run_before_its_first_step():
    def reward(job):
        return None if job.info.split == "eval" else 1.0

    life = calm([task(held_out=[{"id": "held"}] * 3)], reward=reward, steps=100, groups_per_step=1).live()
    assert "No eval episode" in str(life.ending) and not life.after.batches


def test_a_weight_that_matches_no_part_is_reported_once():
    life = simulate([task()], steps=3, tasks=[Task("a", data=[], reward=len, reward_weights={"lenght": 2})])
    assert ["lenght" in note for note in life.notes] == [True]


def test_a_learner_that_is_never_idle_still_saves_every_ten_minutes():
    life = simulate([task()], machines=Machines(update_seconds=250), steps=8, groups_per_step=1)
    assert [call.what.step for call in logged(life, "checkpoint")] == [3, 6, 8]


def test_the_ten_minutes_count_from_the_end_of_a_write():
    life = simulate([task()], machines=Machines(update_seconds=250, save_seconds=700), steps=10, groups_per_step=1)
    assert [call.what.step for call in logged(life, "checkpoint")] == [3, 9, 10]


def test_a_reply_that_moved_to_a_sampler_with_older_weights_is_as_old_as_those():
    turn = Turn(prompt_ids=[], token_ids=[0, 0], logprobs=[0.0, 0.0], versions=[4, 3])
    assert oldest_version([Episode(id="g0.0", task="a", example={}, group="g0", reward=1.0, turns=[turn])]) == 3


def test_a_spare_episode_stands_in_for_the_slowest():
    life = simulate([task()], lambda job: 99 if job.info.index == 0 else 1, steps=2, max_lag=0, spare_episodes=1)
    assert metrics(life, "seconds", "episodes", "cancelled") == [(1.5, 16, 8)] * 2


def test_an_aborted_example_is_played_again_and_then_waited_for():
    def seconds(job):
        return 99 if job.group.startswith("g0") else 1

    life = simulate([task()], seconds, steps=8, groups_per_step=1, stragglers="abort")
    assert list(life.after.dropped) == ["g0"]
    assert "g0r1" in life.after.batched
