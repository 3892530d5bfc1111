import importlib.util
import itertools
import math
import random
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollwright.sampler import router as routing
from rollwright.sampler.balancing import Demand, PoolAssignment, Speed, Speeds, Work, distinct_tokens, group_work
from rollwright.sampler.router import Router
from rollwright.types.episode import Episode
from rollwright.types.turn import Turn

WORK = {"turns": Work(8000, 100), "long": Work(100, 1000)}
SPEEDS = {"compute": (1e-4, 4e-3), "bandwidth": (4e-4, 1e-3)}
_names = map(str, itertools.count())


def router_with(pools, pins=None, fallbacks=None):
    router = Router(pins or {}, fallbacks or {})
    for pool, size in pools.items():
        for index in range(size):
            router.join(f"{pool}/{index}", pool)
    return router


def step(router, tasks, speeds=SPEEDS, work=WORK):
    """A burst of groups runs to its end. Returns how many of each task went to each pool."""
    placed = [(group := next(_names), task, router.assign(group, task, 1)) for task in tasks]
    for _, task, sampler in placed:
        prefill, decode = speeds[sampler.split("/")[0]]
        router.observe_sampler(sampler, prefill * work[task][0], work[task][0], 0)
        router.observe_sampler(sampler, decode * work[task][1], 0, work[task][1])
    for group, task, _ in placed:
        router.release(group)
        router.observe_task(task, *work[task], 1)
    return Counter((task, sampler.split("/")[0]) for _, task, sampler in placed)


BURST = ["turns"] * 8 + ["long"] * 8
SUITED = {("turns", "compute"): 8, ("long", "bandwidth"): 8}


def test_a_pinned_task_follows_its_fallbacks_only_while_its_pool_is_down():
    router = router_with({"a": 1, "b": 1, "c": 1, "other": 1}, {"task": "a"}, {"a": "b", "b": "c", "c": "a"})
    for sampler in ("a/0", "b/0", "c/0"):
        assert {router.assign(str(group), "task", 8) for group in range(20)} == {sampler}
        assert router.mapping() == {"task": {sampler[0]: 1}}
        router.leave(sampler)
    assert router.assign("0", "task", 8) is None
    assert router.mapping() == {"task": {}}
    router.join("c/1", "c")
    assert router.assign("0", "task", 8) == "c/1"
    router.join("a/1", "a")
    assert (router.assign("0", "task", 8), router.assign("1", "task", 8)) == ("c/1", "a/1")


@settings(max_examples=30)
@given(st.integers())
def test_groups_stick_to_live_and_allowed_samplers_whatever_happens(seed):
    draw, router, live, held = random.Random(seed), Router({"pinned": "a"}, {"a": "b"}), {}, {}
    for _ in range(80):
        sampler, group, roll = f"s{draw.randrange(4)}", draw.randrange(12), draw.random()
        task = ["pinned", "x", "y"][group % 3]
        if roll < 0.15:
            live.pop(sampler, None)
            held = {group: holder for group, holder in held.items() if holder != sampler}
            router.leave(sampler)
            if roll > 0.04:
                live[sampler] = draw.choice("abc")
                router.join(sampler, live[sampler])
        elif roll < 0.55:
            allowed = [name for name in live if task != "pinned" or live[name] == min({*live.values(), "b"})]
            chosen = router.assign(str(group), task, draw.randint(1, 8))
            assert chosen in ([held[group]] if group in held else allowed or [None])
            held |= {group: chosen} if chosen else {}
        elif roll < 0.7:
            router.release(str(group))
            held.pop(group, None)
        elif roll < 0.8:
            router.observe_task(task, draw.choice([0, 10, 1e7]), draw.choice([0, 10, 1e6]), draw.randrange(3))
        else:
            router.observe_sampler(sampler, *draw.choices([0, 1e-3, 1, 1e6, -1, math.nan], [2, 3, 3, 3, 1, 1], k=3))
        assert {int(group): name for name in live for group in router.groups_of(name)} == held
        for shares in router.mapping().values():
            assert shares.keys() <= set(live.values())
            assert not shares or sum(shares.values()) == pytest.approx(1)


def test_before_any_measurement_every_sampler_gets_an_equal_load():
    router = router_with({"small": 1, "large": 3})
    loads = Counter(router.assign(str(index), task, 8) for index, task in enumerate(BURST))
    assert list(loads.values()) == [4] * 4


@pytest.mark.parametrize("order", [BURST, BURST[::-1], ["long", "turns"] * 8])
def test_each_task_goes_where_it_suits_in_whatever_order_the_burst_arrives(order):
    router = router_with({"compute": 2, "bandwidth": 2})
    step(router, order)
    assert step(router, order) == SUITED
    assert router.mapping() == {"turns": {"compute": 1}, "long": {"bandwidth": 1}}


def test_a_pool_that_is_worse_at_everything_gets_the_task_at_which_it_is_least_bad():
    router, speeds = router_with({"fast": 1, "slow": 1}), {"fast": (1e-4, 1e-3), "slow": (8e-4, 1.5e-3)}
    step(router, BURST, speeds)
    placed = step(router, BURST, speeds)
    assert placed["turns", "fast"] == 8 and placed["long", "slow"] >= 6


def test_a_pool_that_would_be_idle_takes_overflow():
    router = router_with({"compute": 1, "bandwidth": 1})
    for _ in range(3):
        step(router, BURST * 2)
    # 1.2 s a group on one pool and 3.3 s on the other.
    assert step(router, ["turns"] * 32)["turns", "bandwidth"] in (7, 8, 9)


def test_free_tasks_make_way_for_a_pinned_one():
    router = router_with({"compute": 1, "bandwidth": 1}, {"long": "compute"})
    step(router, BURST)
    assert step(router, BURST) == {("long", "compute"): 8, ("turns", "bandwidth"): 8}


def test_a_new_pool_and_a_new_task_are_served_at_once():
    router = router_with({"compute": 1})
    step(router, BURST)
    router.join("bandwidth/0", "bandwidth")
    placed = step(router, [*BURST, "new"], work=WORK | {"new": Work(10, 10)})
    assert 4 < sum(count for (_, pool), count in placed.items() if pool == "bandwidth") < 13


def test_a_task_is_spread_until_it_is_measured_rather_than_taken_for_another():
    router = router_with({"compute": 1, "bandwidth": 1})
    step(router, ["turns"] * 8)
    assert step(router, ["long"] * 8) == {("long", "compute"): 4, ("long", "bandwidth"): 4}


def test_a_pool_that_was_too_slow_to_use_is_tried_again():
    router = router_with({"compute": 1, "bandwidth": 1})
    broken = SPEEDS | {"bandwidth": (1, 1)}
    step(router, BURST, broken)
    assert {pool for _, pool in step(router, BURST, broken)} == {"compute"}
    assert any(step(router, BURST) == SUITED for _ in range(100))


def test_a_large_burst_on_500_samplers_is_balanced_with_few_plans(monkeypatch):
    router, plans = router_with({"compute": 250, "bandwidth": 250}), []
    step(router, BURST * 125)
    monkeypatch.setattr(routing, "PoolAssignment", lambda *arguments: plans.append(1) or PoolAssignment(*arguments))
    loads = Counter(router.assign(str(-index), task, 1) for index, task in enumerate(BURST * 125))
    assert len(loads) == 500 and max(loads.values()) <= 5
    assert len(plans) < 150


def test_the_fit_separates_the_cost_of_a_token_from_that_of_a_step():
    draw, speeds, truth = random.Random(0), Speeds(), {"a": Speed(1e-4, 2e-4, 1e-2), "b": Speed(5e-4, 1e-4, 4e-3)}
    for pool, speed in list(truth.items()) * 200:
        prefill, steps, batch = draw.randrange(4000), draw.randrange(60), draw.randint(1, 64)
        seconds = speed.prefill_token * prefill + (speed.decode_token * batch + speed.step) * steps
        speeds.observe(pool, seconds * draw.uniform(0.97, 1.03), Work(prefill, steps * batch), batch)
    for pool, speed in speeds.fit({"a": 1, "b": 1}).items():
        assert list(speed) == pytest.approx(list(truth[pool]), rel=0.1)


def test_a_pool_that_saw_one_mix_matches_it_and_thinks_no_work_free():
    speeds = Speeds()
    for _ in range(50):
        speeds.observe("a", 1.0, Work(5000, 80), 8)
    for speed in speeds.fit({"a": 1, "unseen": 1}).values():
        assert 5000 * speed.prefill_token + 80 * speed.decode_token + 10 * speed.step == pytest.approx(1, rel=0.01)
        assert min(speed) > 0


@pytest.mark.parametrize("pools, mean, worst", [(2, 1.05, 1.15), (3, 1.06, 1.3)])
def test_a_placement_is_close_to_the_best_of_all_placements(pools, mean, worst):
    ratios, names = [], "abc"[:pools]
    for draw in map(random.Random, range(12)):
        speeds = {pool: Speed(draw.uniform(1, 4), draw.uniform(1, 4), 0) for pool in names}
        demands = {task: Demand(5, 1, Work(draw.random(), draw.random()), None) for task in "xyz"}
        cost = {
            pool: [speed[0] * demand.work[0] + speed[1] * demand.work[1] for demand in demands.values()]
            for pool, speed in speeds.items()
        }

        def finish(splits, cost=cost):
            return max(sum(s[at] * c for s, c in zip(splits, cost[p], strict=True)) for at, p in enumerate(names))

        splits = [split for split in itertools.product(range(6), repeat=pools) if sum(split) == 5]
        groups = PoolAssignment(demands, speeds, dict.fromkeys(names, 1)).groups
        chosen = [tuple(groups[pool][task] for pool in names) for task in demands]
        assert all(split in splits for split in chosen)
        ratios.append(finish(chosen) / min(map(finish, itertools.product(splits, repeat=3))))
    assert sum(ratios) / len(ratios) < mean and max(ratios) < worst


@given(st.integers())
def test_the_work_of_a_group_counts_each_prefix_once(seed):
    draw, episodes, prefilled, decoded = random.Random(seed), [], set(), 0
    for index in range(3):
        turns = []
        for _ in range(draw.randrange(5)):
            parent = draw.choice([None, *range(len(turns))])
            history = [] if parent is None else turns[parent].prompt_ids + turns[parent].token_ids
            prompt = history + draw.choices([0, 1], k=draw.randint(1, 4))
            reply = draw.choices([2, 3], k=draw.randint(1, 2))
            turns.append(Turn(parent=parent, prompt_ids=prompt, token_ids=reply, logprobs=[], versions=[]))
            prefilled |= {tuple(prompt[: end + 1]) for end in range(len(history), len(prompt))}
            decoded += len(reply)
        episodes.append(Episode(id=str(index), task="task", example={}, group="group", turns=turns))
    assert group_work(episodes) == (len(prefilled), decoded)


@given(st.integers())
def test_prefixes_are_counted_once_however_turns_share_their_trees(seed):
    draw, episodes, prefixes = random.Random(seed), [], set()
    for index in range(3):
        turns = []
        for _ in range(draw.randrange(8)):
            base = draw.choice([Turn(), *turns])
            whole = base.prompt.extended(base.reply.ids)
            prompt = whole.cut(draw.randint(0, len(whole))).extended(draw.choices([0, 1], k=draw.randrange(4)))
            turns.append(Turn(prompt_ids=prompt, token_ids=draw.choices([0, 1], k=draw.randrange(3))))
            ids = turns[-1].prompt_ids + turns[-1].token_ids
            prefixes |= {tuple(ids[: end + 1]) for end in range(len(ids))}
        episodes.append(Episode(id=str(index), task="task", example={}, group="group", turns=turns))
    assert sum(distinct_tokens(episodes)) == len(prefixes)


@pytest.fixture(scope="module")
def affinity():
    spec = importlib.util.spec_from_file_location("affinity", Path(__file__).parents[2] / "benchmarks/affinity.py")
    module = sys.modules["affinity"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    "name, limit",
    [
        ("one sampler a pool, 4 groups", 1.05),
        ("mostly many-turn", 1.05),
        ("the tasks swap shapes", 0.8),
        ("the pools swap speeds", 0.8),
    ],
)
def test_simulated_mapping_keeps_up_with_the_best_fixed_one(affinity, name, limit):
    scenario = replace(affinity.SCENARIOS[name], steps=10 if "swap" in name else 6)
    automatic, fixed = affinity.Simulation(scenario, 0, {}).run(), affinity.best_fixed(scenario, 0)
    assert automatic.after_first_steps < limit * fixed.after_first_steps
