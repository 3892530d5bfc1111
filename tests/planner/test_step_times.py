"""Cases whose step time can be worked out by hand."""

from dataclasses import replace

import pytest

from rollwright.planner.costs import Cluster, LearnerCosts, ModelledPool, Roofline, SamplerCosts
from rollwright.planner.inputs import Batching, Hardware, Model
from rollwright.planner.simulation import ModelledRuntime, simulate
from rollwright.planner.workload import Exchange, Script

FREE = SamplerCosts(cache_tokens=10**6)
SCRIPT = Script(prompt=100, turns=[Exchange(0, 10, 30.0), Exchange(20, 10)])
TREE_TOKENS, FLAT_TOKENS = 100 + 4 * 40, 4 * 140


def cluster(sampler=FREE, learner=LearnerCosts(), **options):  # noqa: B008
    return Cluster(learner=learner, pools={"pool": ModelledPool(1, sampler)}, **options)


def rewarded(script):
    return lambda job: replace(script, reward=job.info.index)


def run(on, workload=None, max_lag=0, steps=12, tasks=("task",), **batching):
    runtime = ModelledRuntime(on, workload or rewarded(SCRIPT))
    batching = Batching(**{"groups_per_step": 2, "group_size": 4} | batching)
    return simulate(runtime, dict.fromkeys(tasks, 1), batching, max_lag=max_lag, steps=steps, drains=False)


def step_seconds(*arguments, **options):
    steps = run(*arguments, **options)
    return (steps[11].ended - steps[5].ended) / 6


def test_on_policy_a_step_is_the_sum_of_its_stages():
    sampler = replace(FREE, pass_seconds=0.1, prefill_token_seconds=0.01, pull_seconds=3, swap_seconds=1)
    learner = LearnerCosts(token_seconds=0.01, update_seconds=2, publish_seconds=5)
    script = replace(SCRIPT, preamble=60, setup_seconds=7, reward_seconds=11)
    sampling = 20 * 0.1 + (60 + 2 * 40 + 8 * 20) * 0.01
    expected = 7 + sampling + 30 + 11 + 2 * TREE_TOKENS * 0.01 + 2 + 5 + 3 + 1
    assert step_seconds(cluster(sampler, learner), rewarded(script)) == pytest.approx(expected)


@pytest.mark.parametrize("max_lag", [0, 1, 2, 5])
def test_lag_divides_the_wait_for_environments(max_lag):
    assert step_seconds(cluster(), max_lag=max_lag) == pytest.approx(30 / (max_lag + 1))
    assert max(step.metrics["lag_max"] for step in run(cluster(), max_lag=max_lag)) == max_lag


@pytest.mark.parametrize(("tree", "tokens"), [(True, TREE_TOKENS), (False, FLAT_TOKENS)])
def test_a_slow_learner_sets_the_pace_by_the_tokens_that_it_computes(tree, tokens):
    assert step_seconds(cluster(learner=LearnerCosts(token_seconds=1), tree=tree), max_lag=1) == 2 * tokens


def test_flat_groups_and_repeated_tokens_cost_the_learner_nothing():
    slow = cluster(learner=LearnerCosts(token_seconds=1))
    assert step_seconds(slow, lambda _: SCRIPT) == 30
    assert step_seconds(slow, rewarded(replace(SCRIPT, overlap=1))) == 30 + 2 * 140


def test_only_a_step_with_no_fresh_token_pays_for_a_probe():
    probing = cluster(learner=LearnerCosts(token_seconds=1, probe_seconds=7))
    assert step_seconds(probing, max_lag=0) == 30 + 2 * TREE_TOKENS
    assert step_seconds(probing, max_lag=1) == 2 * TREE_TOKENS + 7


def test_ranks_share_the_work_down_to_one_sequence_or_the_gradient_traffic():
    def learning(**costs):
        return step_seconds(cluster(learner=LearnerCosts(token_seconds=1, **costs))) - 30

    assert learning(ranks=2) == TREE_TOKENS
    assert learning(ranks=100) == 140
    assert learning(ranks=100, traffic_seconds=500) == 500


@pytest.mark.parametrize("devices", ["turns", "process"])
def test_on_a_shared_device_lag_hides_no_arithmetic(devices):
    sampler, learner = replace(FREE, decode_token_seconds=1), LearnerCosts(token_seconds=1)
    workload = rewarded(Script(prompt=100, turns=[Exchange(0, 40)]))
    assert step_seconds(cluster(sampler, learner), workload, max_lag=1) == pytest.approx(2 * TREE_TOKENS)
    shared = cluster(sampler, learner, devices=devices)
    assert step_seconds(shared, workload, max_lag=1) == pytest.approx(2 * TREE_TOKENS + 8 * 40)


@pytest.mark.parametrize(("devices", "groups_left"), [("turns", 2), ("process", 1)])
def test_in_one_process_the_learner_fills_the_lulls(devices, groups_left):
    def workload(job):
        slow = int(job.group[1:]) % 2
        return replace(SCRIPT, reward=job.info.index, reward_seconds=20 * slow)

    shared = cluster(learner=LearnerCosts(token_seconds=0.01), devices=devices)
    assert step_seconds(shared, workload) == pytest.approx(50 + groups_left * TREE_TOKENS * 0.01)


def test_pulling_hides_a_transfer_behind_sampling():
    sampler = replace(FREE, decode_token_seconds=1, max_replies=4, pull_seconds=25)
    workload = rewarded(Script(prompt=1, turns=[Exchange(0, 10)]))
    assert step_seconds(cluster(sampler), workload, max_lag=1) == pytest.approx(80)
    blocking, pass_under_way = cluster(sampler, pulled_weights=False), 4
    assert step_seconds(blocking, workload, max_lag=1) == pytest.approx(80 + 25 - pass_under_way)


def test_a_spare_stands_in_for_a_straggler_whose_tokens_are_wasted():
    def workload(job):
        return Script(prompt=1, turns=[Exchange(0, 1000 if job.info.index == 0 else 10)], reward=job.info.index)

    steps = run(cluster(replace(FREE, pass_seconds=1)), workload, spare_episodes=1)
    assert steps[-1].metrics["seconds"] == pytest.approx(11, abs=1)
    assert steps[-1].metrics["tokens_wasted"] == pytest.approx(21, abs=1)


def test_a_failed_attempt_is_played_again():
    steps = run(cluster(), lambda job: replace(SCRIPT, reward=job.info.index if job.info.attempt else None))
    assert all(step.metrics["retries"] == 8 and 60.5 <= step.metrics["seconds"] <= 61 for step in steps)


def test_the_router_finds_each_task_its_pool_and_pins_overrule_it():
    scripts = {
        "reads": Script(prompt=10, turns=[Exchange(500, 2)] * 4),
        "writes": Script(prompt=10, turns=[Exchange(0, 400)]),
    }
    pools = {
        "compute": ModelledPool(2, replace(FREE, prefill_token_seconds=1e-3, decode_token_seconds=2e-2)),
        "bandwidth": ModelledPool(2, replace(FREE, prefill_token_seconds=4e-3, decode_token_seconds=5e-3)),
    }

    def placed(**pins):
        on = Cluster(learner=LearnerCosts(), pools=pools, pins=pins)
        steps = run(on, lambda job: scripts[job.task], tasks=scripts, groups_per_step=8)
        return set(steps[-1].placed - steps[-3].placed)

    assert placed() == {("reads", "compute"), ("writes", "bandwidth")}
    assert placed(reads="bandwidth", writes="compute") == {("reads", "bandwidth"), ("writes", "compute")}


def test_the_roofline_of_a_70b_model():
    model = Model(parameters=70e9, layers=80, width=8192, heads=64, kv_heads=8, vocabulary=32_000)
    gpu = Hardware(count=64, tflops=1000, bandwidth_gb=2000, memory_gb=80, flops_efficiency=1, bandwidth_efficiency=1)
    roofline = Roofline(model, gpu)
    assert roofline.tensor_parallel_sizes(8192) == [2, 4, 8]
    assert roofline.tensor_parallel_sizes(32768) == [4, 8]
    four = roofline.sampler(4)
    assert four.cache_tokens == (4 * 72e9 - 140e9) // 327_680
    assert four.seconds(1, 0) - four.pass_seconds == pytest.approx(140e9 / 8e12)
    assert four.seconds(1, 10**5) - four.seconds(1, 0) == pytest.approx(327_680e5 / 8e12)
    all_reduces = 160 * 16384 * 1.5 / 200e9
    assert four.seconds(0, 0, prefill=4096) - four.pass_seconds == pytest.approx(4096 * (140e9 / 4e15 + all_reduces))
    assert roofline.learner(32).token_seconds == pytest.approx(8 * 70e9 / 1e15)
    assert roofline.learner(8).traffic_seconds == pytest.approx(3 * 280e9 * 7 / 8 / 200e9)
    assert [roofline.learner_fits(ranks, 8192) for ranks in (32, 64)] == [False, True]


def test_muon_fits_on_fewer_ranks_and_takes_longer_over_an_update():
    model = Model(parameters=70e9, layers=80, width=8192, vocabulary=32_000)
    gpu = Hardware(count=64, tflops=1000, bandwidth_gb=2000, memory_gb=80)
    adamw, muon = Roofline(model, gpu), Roofline(model, gpu, "muon")
    saved = adamw.learner_bytes(32, 8192) - muon.learner_bytes(32, 8192)
    assert saved == pytest.approx(4 * (70e9 - 2 * 32_000 * 8192) / 32)
    assert muon.learner_fits(32, 8192) and not adamw.learner_fits(32, 8192)
    assert muon.learner(32).update_seconds > adamw.learner(32).update_seconds
