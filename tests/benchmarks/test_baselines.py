"""Each baseline has the property that defines it, and is otherwise treated as Rollwright is."""

import asyncio
import importlib
from collections import defaultdict
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from rollwright.config.settings import Settings
from rollwright.config.task import Task, TaskData
from rollwright.planner.costs import Cluster, LearnerCosts, ModelledPool, SamplerCosts
from rollwright.planner.simulation import ModelledRuntime, Steps
from rollwright.planner.workload import Exchange, Script

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    names = ["baselines", "rollart", "rollart_runtimes", "slow_corridor"]
    baselines, rollart, runtimes, corridor = map(importlib.import_module, names)

LEARNING_SECONDS = 2.0
CLUSTER = Cluster(
    learner=LearnerCosts(update_seconds=0.0, token_seconds=LEARNING_SECONDS / 36),
    pools={"samplers": ModelledPool(1, SamplerCosts(cache_tokens=10**6, pass_seconds=1e-6))},
    tree=False,
)


def waits(episode_id):
    random = Random(episode_id)
    return [random.uniform(1, 5) for _ in range(2)]


def plain(job):
    """A batch of 2 groups of 2 has 36 tokens."""
    turns = [Exchange(0, 2, seconds) for seconds in waits(job.info.episode_id)]
    return Script(prompt=5, turns=turns, reward=float(job.info.index), reward_seconds=0.5)


def batch_waits(batch):
    return [waits(f"g{number}.{index}") for number in (2 * batch, 2 * batch + 1) for index in (0, 1)]


def run(system, workload=plain, steps=6, runtime=None, **values):
    runtime = runtime or (runtimes.LockstepRuntime if system == "Sync" else ModelledRuntime)(CLUSTER, workload)
    tasks = [Task("task", data=[], reward=len)]
    values |= {"steps": 100, "groups_per_step": 2, "group_size": 2, "max_lag": 1, "lr": 0.0}
    settings = Settings.model_construct(tasks=tasks, **values)
    return baselines.run(system, settings, [TaskData(name="task", train=[{}])], runtime, Steps(steps))


def column(steps, key):
    return [step[key] for step in steps]


def test_sync_waits_for_the_slowest_environment_of_each_turn_and_then_scores_and_trains():
    expected = [sum(map(max, zip(*batch_waits(batch), strict=True))) + 0.5 + LEARNING_SECONDS for batch in range(6)]
    assert column(run("Sync"), "seconds") == pytest.approx(expected, abs=1e-3)


def test_sync_plus_waits_for_the_slowest_episode_and_then_trains():
    steps = run("Sync+")
    expected = [max(map(sum, batch_waits(batch))) + 0.5 + LEARNING_SECONDS for batch in range(6)]
    assert column(steps, "seconds") == pytest.approx(expected, abs=1e-3)
    assert set(column(steps, "lag_max")) == {0}


def test_one_off_hides_training_behind_the_next_batch_and_is_exactly_one_step_stale():
    steps = run("One-off")[1:]
    expected = [max(map(sum, batch_waits(batch))) + 0.5 for batch in range(2, 7)]
    assert column(steps, "seconds") == pytest.approx(expected, abs=1e-3)
    assert set(column(steps, "lag_mean")) == {1}


def test_areal_style_trains_on_a_straggler_past_the_bound_which_rollwright_keeps():
    def one_straggler(job):
        return Script(prompt=5, turns=[Exchange(0, 4, 20 if job.group == "g0" else 1)], reward=float(job.info.index))

    assert max(column(run("AReaL-style", one_straggler, 15), "lag_max")) > 2
    assert max(column(run("Rollwright", one_straggler, 15), "lag_max")) == 1


def test_areal_style_admits_no_more_than_the_bound_however_slow_its_learner():
    def quick(job):
        return Script(prompt=5, turns=[Exchange(0, 4, 0.01)], reward=float(job.info.index))

    assert column(run("AReaL-style", quick), "lag_max") == [0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("system", [*baselines.LOOPS, "Rollwright"])
def test_a_failed_episode_is_played_again_and_its_tokens_count_as_wasted(system):
    def fails_once(job):
        fails = job.info.episode_id == "g3.1" and not job.info.attempt
        return Script(prompt=5, turns=[Exchange(0, 7, 1)], reward=None) if fails else plain(job)

    steps = run(system, fails_once)
    assert (sum(column(steps, "retries")), sum(column(steps, "tokens_wasted"))) == (1, 7)
    assert set(column(steps, "tokens")) == {36}


@pytest.mark.parametrize("system", [*baselines.LOOPS, "Rollwright"])
def test_only_rollwright_plays_spares(system):
    played = set()
    run(system, lambda job: played.add(job.info.index) or plain(job), steps=2, spare_episodes=1)
    assert played == ({0, 1, 2} if system == "Rollwright" else {0, 1})


def test_the_simulated_systems_are_timed_on_the_same_episodes():
    def tokens(system):
        small = rollart.Run(model="8B", tree=True, system=system, task="GEM-game", groups=1, max_lag=0, steps=3)
        return column(rollart.timed_steps(small), "tokens")

    assert tokens("Sync") == tokens("Sync+") == tokens("AReaL-style") == tokens("Rollwright")
    assert tokens("One-off")[1:] == tokens("Sync")[:-1]  # It learns from one batch while it waits for the next.


def test_a_dedicated_judge_queues_where_a_serverless_one_does_not():
    judge = SamplerCosts(cache_tokens=10**6, pass_seconds=1 / 256, max_replies=1)

    def workload(job):
        return Script(prompt=5, turns=[Exchange(0, 4)], reward=float(job.info.index))

    for gpus, seconds in ((0, 1), (1, 4), (2, 2)):
        steps = run("Sync+", runtime=runtimes.JudgedRuntime(CLUSTER, workload, judge, gpus))
        assert steps[-1]["seconds"] == pytest.approx(seconds + LEARNING_SECONDS, abs=1e-3)


@pytest.mark.parametrize("lockstep", [True, False])
def test_real_episodes_keep_step_only_for_sync_and_a_failure_does_not_hold_the_rest_for_ever(lockstep, monkeypatch):
    turns_seen, turns = [], defaultdict(int)

    async def sleep(seconds, real=asyncio.sleep):
        for _ in range(round(20 * seconds)):  # Turns of the event loop, so that the order is always the same.
            await real(0)

    async def play(index):
        async def chat(messages, choices):
            turns[index] += 1
            turns_seen.append(turns[index])
            return SimpleNamespace(text="left", message={})

        info = SimpleNamespace(episode_id=f"g13.{index}", index=index, attempt=0)
        example = {"latency": corridor.HEAVY_TAIL, "lockstep": lockstep, "mean_seconds": 1}
        return await corridor.walk(SimpleNamespace(info=info, chat=chat), example)

    async def play_all():
        return await asyncio.wait_for(asyncio.gather(*map(play, range(8)), return_exceptions=True), 60)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    results = asyncio.run(play_all())
    assert sum(isinstance(result, ConnectionError) for result in results) == 1
    assert (turns_seen == sorted(turns_seen)) == lockstep
