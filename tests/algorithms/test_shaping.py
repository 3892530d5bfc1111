from math import sqrt

import pytest

import rollwright as rw
from algorithms.batches import advantages, batch_builder, episode, group, near, step, turn
from rollwright.types.images import PlacedImage


def shaped(shaping, *members, **settings):
    return [train_episode.reward for train_episode in step(batch_builder(shaping=shaping, **settings), group(*members))]


def test_overlong_replies_pay_from_the_start_of_the_buffer_up_to_the_limit():
    replies = [episode(1, turn(tokens=count)) for count in (1, 80, 81, 90, 100, 150)]
    assert shaped("overlong", *replies) == near(1, 1, 0.95, 0.5, 0, 0)
    options = {"name": "overlong", "max_tokens": 200, "buffer": 0.5, "penalty": 3}
    assert shaped(options, *replies) == near(1, 1, 1, 1, 1, -0.5)


def test_only_the_player_that_ran_long_pays():
    def game(tokens):
        return episode(0, turn(tokens=tokens, player="x"), turn(player="o"), turn(tokens=100, train=False))

    assert advantages("dr_grpo", group(game(90), game(9)), shaping="overlong") == near(-0.25, 0, None, 0.25, 0, None)


def test_shaping_leaves_the_episodes_as_they_were_and_has_its_own_metric():
    episodes, taught = group(episode(1, turn(0.5, tokens=90)), 0, None), batch_builder(shaping="overlong")
    step(taught, episodes)
    assert (episodes[0].reward, episodes[0].turns[0].reward) == (1.5, 0.5)
    assert taught.metrics == {"shaped_reward": 0.5}


def test_turn_rewards_count_only_once_the_outcome_reaches_the_gate():
    tries = [episode(outcome, turn(0.1), turn(0.2)) for outcome in (10, 0, -1)]
    assert shaped({"name": "gated", "threshold": 0}, *tries) == near(10.3, 0.3, -1)
    # In floats this total, less its turn reward, is just under 1.
    assert shaped("gated", episode(1, turn(0.9)), episode(0, turn(0.9))) == near(1.9, 0)


@pytest.mark.parametrize("name", ["grpo", "gdpo", "rebn", "mapo"])
def test_nothing_behind_a_shut_gate_reaches_any_advantage(name):
    failures = [episode(tidy, turn(tidy), turn(), rewards={"right": 0, "tidy": tidy}) for tidy in (0, 1)]
    assert advantages(name, group(*failures), shaping={"name": "gated", "outcome": "right"}) == [0.0] * 4


def test_a_named_outcome_is_gated_before_its_weight_and_must_exist():
    tries = [episode(2 * right + 1, rewards={"right": right, "tidy": 1}) for right in (1, 0.5)]
    cut_short = episode(0, turn(1), status="truncated")
    gate = {"name": "gated", "outcome": "right"}
    assert shaped(gate, *tries, cut_short, weights={"right": 2}) == near(3, 1, 0)
    with pytest.raises(rw.RunError, match=r"only the parts \['right', 'tidy'\]"):
        shaped(gate | {"outcome": "rihgt"}, *tries)
    assert shaped(gate, episode(1, rewards={"tidy": 1}), weights={"right": 1}) == [0]


def test_fapo_puts_flawed_successes_between_right_and_wrong():
    verdicts = [(1, {"sound": 1}), (1, {"sound": 0}), (1, {}), (-1, {"sound": 0}), (-1, {"sound": 1})]
    judged = [episode(outcome, rewards=parts) for outcome, parts in verdicts]
    assert shaped({"name": "fapo", "penalty": 1}, *judged, weights={"sound": 0}) == [1, 0, 1, -1, -1]


def spell(ids):
    return "".join(chr(each) for each in ids if each)


def said(text, thought="", **fields):
    """One token for each character, and an end token."""
    raw = f"<think>{thought}</think>{text}" if thought else text
    return turn(text=text, reasoning=thought, token_ids=[*map(ord, raw), 0], **fields)


def explorer(variant):
    return batch_builder(shaping={"name": "exploration", "variant": variant, "weight": 2}, decode=spell)


def bonuses(taught, *answers, reward=0, prompt=3):
    """In a flat group, the advantage is the bonus alone."""
    train_episodes = step(taught, group(*(episode(reward, said(f"so #### {a}", prompt_ids=[prompt])) for a in answers)))
    return [
        each[0] / 2 if isinstance(each := train_episode.advantages[0], list) else each
        for train_episode in train_episodes
    ]


@pytest.mark.parametrize(
    ("variant", "first", "later"),
    [
        ("ucb", [1] * 5, [0.5, 1, 1]),
        ("ucb_constant", [0.5] * 5, [0, 0.5, 0.5]),
        ("ucb_mean", [0] * 5, [-0.5, 0.25, 0.25]),
        ("batch", [-0.6] * 4 + [0], [0, 0, 0]),
    ],
)
def test_exploration_pays_for_answers_that_this_prompt_has_seldom_had(variant, first, later):
    taught = explorer(variant)
    assert bonuses(taught, "7", "7.", "$7", "7 apples", "8") == near(*first)
    assert bonuses(taught, 7, 8, 9) == near(*later)
    assert bonuses(taught, 7, 7, 7, 7, 8, prompt=5) == near(*first)


def test_prompts_that_differ_only_in_their_images_are_counted_apart():
    def bonus(digest):
        picture = said("so #### 7", images=[PlacedImage(digest, start=0, tokens=1)])
        return step(taught, group(episode(0, picture), episode(0, picture)))[0].advantages[0][0] / 2

    taught = explorer("ucb")
    assert [bonus(digest) for digest in ("cat", "dog", "cat")] == near(1, 1, 1 / sqrt(2))


def test_a_group_that_is_all_right_gets_no_bonus_but_is_counted():
    taught = explorer("ucb")
    assert bonuses(taught, 7, 7, reward=1) == [0, 0]
    assert bonuses(taught, 7) == near(1 / sqrt(2))


def test_giving_no_answer_is_not_a_new_answer_each_time():
    rambles = [episode(0, said(text)) for text in ("let me think again", "well now that depends")]
    assert [train_episode.advantages[0] for train_episode in step(explorer("ucb_mean"), group(*rambles))] == [0, 0]
    taught = batch_builder(shaping={"name": "exploration", "variant": "batch"}, decode=spell)
    train_episodes = step(taught, group(*(episode(0, said(each.answer, "hm")) for each in rambles)))
    assert [train_episode.advantages[0][0] for train_episode in train_episodes] == near(-0.05, -0.05)


@pytest.mark.parametrize(
    ("text", "thought", "paid"),
    [
        (r"Try \boxed{1}. No: \boxed{2}.", "", r"Try \boxed{1}. No: "),
        ("42", r"is it \boxed{42}?", r"<think>is it \boxed{42}?</think>"),
        ("Six sevens. Answer: 42", "hm", "<think>hm</think>Six sevens. "),
        ("42", "", ""),
    ],
)
def test_the_bonus_is_added_to_the_advantage_of_the_reasoning_only(text, thought, paid):
    turns = said("search"), said("mine", player="other"), said(text, thought), said("thanks", train=False)
    train_episode, _ = step(explorer("ucb"), group(episode(1, *turns), episode(0, said("0"))))
    earlier, other, last, untrained = train_episode.advantages
    assert (earlier, other, untrained) == (pytest.approx(sqrt(0.5) + 2, rel=1e-5), 0, None)
    assert last == near(*[sqrt(0.5) + 2] * len(paid), *[sqrt(0.5)] * (len(turns[2].token_ids) - len(paid)))


def test_a_bonus_is_not_passed_to_a_value_head_as_a_reward():
    with pytest.raises(rw.RunError, match="'exploration' gives a bonus on the advantage, which 'gae'"):
        step(batch_builder(shaping="exploration", advantage="gae", decode=spell), group(episode(0, said("so #### 1"))))
