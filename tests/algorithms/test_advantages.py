"""Each expected number was worked out from the method's formula, without our code."""

from math import exp, sqrt

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollwright as rw
from algorithms.batches import advantages, algorithm, episode, group, near, turn
from rollwright.algorithms.advantages import ADVANTAGES
from rollwright.algorithms.components import Component, RunInfo
from rollwright.types.episode import Episode
from rollwright.types.turn import Turn

WITHOUT_CRITIC = [*(name for name in ADVANTAGES if name != "gae"), {"name": "reinforce_pp", "baseline": True}]
HALF = sqrt(0.5)


@pytest.mark.parametrize(
    ("name", "first", "others"), [("grpo", 1.5, -0.5), ("dr_grpo", 0.75, -0.25), ("rloo", 1, -1 / 3)]
)
def test_one_success_in_four(name, first, others):
    assert advantages(name, group(1, 0, 0, 0)) == near(first, others, others, others)


@pytest.mark.parametrize("name", WITHOUT_CRITIC, ids=str)
@pytest.mark.parametrize("rewards", [[0.2] * 8, [0.1] * 3, [0.35] * 7, [0.1 + 0.2, 0.3], [7.0]])
def test_equal_or_lone_rewards_give_exactly_zero(name, rewards):
    assert advantages(name, group(*rewards)) == [None if name == "mc_grpo" else 0.0] + [0.0] * (len(rewards) - 1)


@pytest.mark.parametrize("name", [*WITHOUT_CRITIC, "gae"], ids=str)
def test_failed_episodes_and_untrained_turns_change_nothing_for_the_rest(name):
    def played(*extra):
        return [
            episode(outcome, turn(first), *extra, turn(tokens=2)) for outcome, first in [(1, 0.5), (0, 0.2), (0, 0)]
        ]

    plain = advantages(name, group(*played()))
    unteachable = [episode(None), episode(9, turn(train=False))]
    mixed = advantages(name, group(*played(turn(tokens=5, train=False)), *unteachable), group(None))
    assert mixed == [value for n in (0, 2, 4) for value in (plain[n], None, plain[n + 1])] + [None] * 3
    assert any(plain)
    assert advantages(name, group(None, None)) == [None, None]


@pytest.mark.parametrize("name", [name for name in WITHOUT_CRITIC if name != "mc_grpo"], ids=str)
def test_each_player_is_judged_on_the_shared_reward_and_its_own_turns(name):
    def game(result):
        return episode(0.5, turn(result, player="x"), turn(-result, player="o"), turn(player="referee", train=False))

    values = advantages(name, group(game(1), game(-1)))
    high = values[0]
    assert high > 0.5
    assert values == near(high, -high, None, -high, high, None)


@given(st.sampled_from(WITHOUT_CRITIC), st.lists(st.integers(-8, 8), min_size=2, max_size=7), st.integers(-50, 50))
def test_with_one_turn_better_episodes_get_more_and_a_constant_changes_nothing(name, rewards, shift):
    values = advantages(name, group(*rewards))
    ranked = [value for _, value in sorted(pair for pair in zip(rewards, values, strict=True) if pair[1] is not None)]
    assert ranked == sorted(ranked)
    if name != "tmn":  # Whether a reward that equals the mean is above it is up to rounding.
        assert advantages(name, group(*(reward + shift for reward in rewards))) == near(*values)


def test_one_outlier_gets_a_bounded_advantage():
    assert advantages("grpo", group(*[0.35] * 7, 0))[-1] == pytest.approx(-7 / sqrt(8), rel=1e-4)


def test_reinforce_pp_whitens_over_tokens_and_carries_the_outcome_to_earlier_turns():
    # The tokens' returns are 3, 1, 1 and 0, 0: mean 1, variance 6 / 4.
    batch = group(episode(1, turn(2), turn(tokens=2))), group(episode(0, turn(tokens=2)))
    assert advantages("reinforce_pp", *batch, group_size=1) == near(2 / sqrt(1.5), 0, -1 / sqrt(1.5))


def test_reinforce_pp_can_first_subtract_each_groups_mean():
    # The tokens have 1, 1, 1, -1 and 0, 0: mean 1/3, variance 2/3.
    batch = group(episode(1, turn(1), turn(tokens=2)), 0), group(5, 5)
    expected = [value / sqrt(2 / 3) for value in (2 / 3, 2 / 3, -4 / 3, -1 / 3, -1 / 3)]
    assert advantages({"name": "reinforce_pp", "baseline": True}, *batch) == near(*expected)


def test_rebn_counts_each_turn_once_whatever_its_length():
    # Returns 1 + 4 / 2, 4, and -1: mean 2, variance 14 / 3.
    batch = group(episode(4, turn(1, tokens=9), turn())), group(-1)
    expected = [value / sqrt(14 / 3) for value in (1, 2, -3)]
    assert advantages({"name": "rebn", "gamma": 0.5}, *batch, group_size=1) == near(*expected)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([0, 1, 3, 5, 9], [-1.5, -1, None, 1, 3]),
        ([1, 0, 0, 0, 0], [4, None, 0, 0, 0]),
        ([0, 1, 2, 3, 42], [-0.2, -0.1, None, 0.1, 4]),
        ([0, 1, None, 3, 4], [-4 / 3, -2 / 3, None, 2 / 3, 4 / 3]),
    ],
    ids=["spread", "no median deviation", "outlier", "no middle after a failure"],
)
def test_mc_grpo_measures_from_the_median_and_leaves_it_out(rewards, expected):
    assert advantages("mc_grpo", group(*rewards)) == near(*expected)


def test_no_advantage_reads_the_whole_history_of_a_turn_that_was_told_something(monkeypatch):
    def played(reward):
        messages = [{"role": "user", "content": "go"}]
        turns = [Turn(prompt_ids=[1], messages=messages, token_ids=[2]) for _ in range(3)]
        return Episode(id="", task="task", example={}, group="", reward=reward, turns=turns)

    episodes = [played(0.0), played(1.0)]
    as_list = type(vars(Turn)["messages"])  # `prompt_ids` is one too.
    monkeypatch.setattr(as_list, "__get__", lambda *_: pytest.fail("A whole history was built."))
    for advantage in ADVANTAGES.values():
        component = Component("advantage", advantage)
        assert component.build(RunInfo())([episodes] if component.traits.scope == "batch" else episodes)


def test_gdpo_gives_parts_their_weights_whatever_their_scales():
    parts = [
        {"right": 1, "long": 0, "same": 3, "verl.logged": 0},
        {"right": 0, "long": 100, "same": 3, "verl.logged": 9},
    ]
    first = group(*(episode(2 * each["right"] + each["long"] + 3, rewards=each) for each in parts))
    # What is in no part, here a turn reward, is one more: the sums are +-(2 - 1) and +-(2 + 1), times the root of 1/2.
    second = group(episode(2, turn(0.01), rewards={"right": 1}), episode(0, rewards={"right": 0}))
    expected = [value / sqrt(20 / 3) for value in (1, -1, 3, -3)]
    assert advantages("gdpo", first, second, weights={"right": 2}) == pytest.approx(expected, rel=1e-3)


def test_tmn_scales_by_task_and_favours_rare_successes():
    other = group(episode(10, task="u"), episode(0, task="u"))
    # Task t has the variances 1/4, 1/4 and 0. A quarter of its first group does well, and three of its second.
    up, scale = exp(0.25), sqrt(1 / 6)
    rare = [0.75 * up / scale] + [-0.25 / up / scale] * 3
    common = [0.25 / up / scale] * 3 + [-0.75 * up / scale]
    batch = group(1, 0, 0, 0), group(1, 1, 1, 0), group(0, 0, 0, 0), other
    assert advantages("tmn", *batch) == near(*rare, *common, 0, 0, 0, 0, HALF, -HALF)


def test_tmn_judges_a_weak_group_partly_by_its_task():
    # The bar is 0.8 * 0.5 + 0.2 * 5 = 1.4 for the first group, and 8.6 for the second: none pass, and all do.
    up = exp(0.5)
    assert advantages("tmn", group(1, 0), group(10, 9)) == near(HALF * up, -HALF / up, HALF / up, -HALF * up)


def walk(outcome, *rooms):
    history, turns = [{"role": "system", "content": "Walk."}], []
    for room in rooms:
        turns.append(turn(messages=[*history, {"role": "user", "content": room}]))
        history = [*turns[-1].messages, {"role": "assistant", "content": f"step {outcome}"}]
    return episode(outcome, *turns)


def test_gigpo_compares_turns_that_saw_the_same_at_any_point():
    # The hall has the returns 2, 4 and 0, and the attic 8 and 0. The cellar is seen once.
    walks = group(walk(8, "hall", "hall", "attic"), walk(0, "hall", "attic", "cellar"))
    options = {"name": "gigpo", "gamma": 0.5}
    assert advantages(options, walks) == near(4 + 0, 4 + 2, 4 + 4, -4 - 2, -4 - 4, -4)
    scaled = [HALF, HALF + 2, 3 * HALF, -HALF - 2, -3 * HALF, -HALF]
    assert advantages(options | {"scale": True, "step_weight": 2}, walks) == near(*scaled)


def test_gigpo_can_join_observations_that_are_nearly_the_same():
    walks = group(walk(3, "You are in the hall at 10:01"), walk(0, "You are in the hall at 10:02"), walk(0, "Attic"))
    assert advantages("gigpo", walks) == near(2, -1, -1)
    assert advantages({"name": "gigpo", "similarity": 0.95}, walks) == near(3.5, -2.5, -1)


def test_mapo_mixes_returns_by_turn_number_with_rewards_over_all_turns():
    # The first turns' returns are 1 + 4 / 2 and 2.5; the second turn is alone. The rewards 1, 4, 2.5 have variance 1.5.
    talks, z = group(episode(0, turn(1), turn(4)), episode(0, turn(2.5))), sqrt(1.5)
    assert advantages({"name": "mapo", "gamma": 0.5, "alpha": 0.25}, talks) == near(0.25 - 0.75 * z, 0.75 * z, -0.25)


def test_dr_mas_counts_an_episode_once_for_each_call_of_the_agent():
    calls = [turn(player="solver"), turn(player="solver"), turn(player="solver"), turn(player="checker")]
    process_group = group(
        episode(0, *calls), episode(1, turn(player="solver"), turn(player="checker"), turn(player="rare"))
    )
    assert advantages("dr_mas", process_group) == near(-0.5, -0.5, -0.5, -HALF, 1.5, HALF, 0)


def test_mars_sums_first_and_then_centres_each_role_over_the_batch():
    # x has the returns 3, 2 and -2, with mean 1. o has -2 and 4, with mean 1.
    first = episode(0, turn(1, player="x"), turn(-2, player="o"), turn(2, player="x"))
    second = episode(0, turn(-2, player="x"), turn(4, player="o"))
    assert advantages("mars", group(first), group(second), group_size=1) == near(2, -3, 1, -3, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({"advantage": name, "group_size": 1}, "lone episode teaches nothing")
            for name in ("grpo", "dr_grpo", "rloo", "mc_grpo", "gdpo", "tmn", "gigpo", "mapo", "dr_mas")
        ),
        ({"advantage": {"name": "reinforce_pp", "baseline": True}, "group_size": 1}, "`baseline` is the group's mean"),
        ({"advantage": "mc_grpo", "group_size": 8}, "Set `group_size` to 9 to train on 8"),
        ({"advantage": {"name": "gigpo", "gamma": 1.5}}, "`gamma` is 1.5"),
        ({"advantage": "gae", "replay": "rollout_replay"}, "value head"),
        ({"shaping": "fapo"}, "weight 0"),
        ({"shaping": "fapo", "weights": {"sound": 0.5}}, "weight 0"),
        ({"shaping": {"name": "overlong", "buffer": 4096}}, "`buffer` is 4096"),
        ({"shaping": {"name": "exploration", "variant": "UCB"}}, "'ucb_mean'"),
        ({"replay": {"name": "rollout_replay", "ratio": 0.01}}, "not one group"),
        ({"replay": "rorecomp", "group_size": 2}, "would prefer nothing"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(settings, message):
    with pytest.raises(rw.SettingsError, match=message):
        algorithm(**settings)
