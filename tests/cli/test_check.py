"""What `rollwright check` makes of episodes. tests/driver runs the command itself."""

import pytest

from algorithms.batches import episode, group, turn
from rollwright.cli.check import faults, transcript
from tiny_models import tokenizer


def game(result):
    return episode(0, turn(result, player="x"), turn(-result, player="o"))


@pytest.mark.parametrize(
    ("members", "flat"),
    [([0.1 + 0.2, 0.3], True), ([1, 0], False), ([1], False), ([game(1), game(-1)], False), ([game(1), game(1)], True)],
    ids=["equal", "different", "alone", "either side wins", "one side wins"],
)
def test_only_a_group_with_nothing_to_tell_apart_is_called_flat(members, flat):
    assert ["flat rewards" in text for text in faults(group(*members), given=False)] == [True] * flat


def test_a_given_reply_may_hold_what_looks_like_a_call():
    episodes = group(episode(1, turn(text="Calls begin with <tool_call>.")))
    assert [len(list(faults(episodes, given=given))) for given in (False, True)] == [1, 0]


@pytest.mark.parametrize(("rewards", "shown"), [([0.5], ["0.5"]), ([0.5, 1, 0], ["1", "0"])])
def test_the_best_and_the_worst_episode_are_shown_once_each(rewards, shown):
    lines = transcript(group(*rewards), tokenizer().backend_tokenizer).plain.splitlines()
    assert [line.split()[4].rstrip(",") for line in lines if line.startswith("--- Episode")] == shown
