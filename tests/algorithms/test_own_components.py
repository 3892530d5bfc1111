"""What the batch builder accepts from a user's advantage, shaping and replay, and what it says of the rest."""

import math
from functools import partial

import numpy as np
import pytest

import rollwright as rw
from algorithms.batches import advantages, algorithm, batch_builder, episode, group, step, turn
from rollwright.algorithms import Shaped, needs
from rollwright.orchestrator.batch_builder import BatchBuilder


def two_episodes():
    return group(episode(1, turn(tokens=2), turn(train=False)), episode(0, turn(tokens=2), turn()))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (np.array([1, -1]), [1, None, -1, -1]),
        ([None, [np.float32(2), None]], [None, None, 2, None]),
        ([[np.array([1, 2]), 5], 3], [[1, 2], None, 3, 3]),
    ],
)
def test_an_advantage_may_answer_for_episodes_turns_or_tokens(answer, expected):
    assert advantages(lambda group: answer, two_episodes()) == expected


@pytest.mark.parametrize(
    ("setting", "answer", "message"),
    [
        ("advantage", [1.0], r"gave \[1.0\] where a list of 2 values"),
        ("advantage", None, "gave None where a list of 2 values"),
        ("advantage", [[1.0], 0.0], r"gave \[1.0\] where a list of 2 values"),
        ("advantage", [[[1.0] * 3, 0.0], 0.0], "where a list of 2 values"),
        ("advantage", [0.0, math.nan], r"episode g\d+.1 the advantage nan"),
        ("advantage", [[[0.0, math.inf], 0.0], 0.0], "the advantage inf"),
        ("advantage", ["1", "0"], "gave '1' where"),
        ("shaping", [1.0] * 3, "where a list of 2 values"),
        ("shaping", [None, 0.0], "the reward None"),
        ("shaping", [math.nan, 0.0], "the reward nan"),
        ("shaping", [Shaped(0, turn_rewards=[0.0])] * 2, "where a list of 2 values"),
        ("shaping", [Shaped(0, turn_rewards=[math.nan, 0])] * 2, "the turn reward nan"),
        ("shaping", [Shaped(0, rewards={"part": math.inf})] * 2, "the reward inf"),
        ("shaping", [Shaped(0, bonus=[math.nan, 0])] * 2, "the advantage nan"),
        ("replay", None, "must return a list of updates"),
        ("replay", [[[1.0]]], "must return a list of updates"),
    ],
)
def test_a_bad_answer_names_the_component_and_the_fault(setting, answer, message):
    def mine(_):
        return answer

    with pytest.raises(rw.RunError, match=f"'mine'.*{message}"):
        step(batch_builder(**{setting: mine}), two_episodes())


@pytest.mark.parametrize("setting", ["advantage", "shaping", "replay"])
@pytest.mark.parametrize("lazily", [False, True])
def test_an_exception_comes_with_the_users_line(setting, lazily):
    def mine(items):
        values = (len(items) / 0 for _ in items)
        return values if lazily else list(values)

    with pytest.raises(rw.RunError, match=r"(?s)'mine' raised an exception.*len\(items\) / 0.*ZeroDivisionError"):
        step(batch_builder(**{setting: mine}), two_episodes())


def test_an_advantage_that_needs_the_batch_gets_it_once_the_step_is_whole():
    taught = batch_builder(advantage=needs("batch")(lambda groups: [[len(groups)] * len(each) for each in groups]))
    assert taught.add([group(1, 0)]) == taught.add([group(None), group(1)]) == []
    assert [train_episode.advantages for train_episode in step(taught)] == [[2]] * 3
    with pytest.raises(rw.RunError, match="where a list of 2 values"):
        step(batch_builder(advantage=needs("batch")(lambda groups: [[0.0]])), group(1), group(0))


def test_a_partial_keeps_what_was_declared_of_it_or_of_its_function():
    def count(groups, factor):
        return [[factor * len(groups)] * len(each) for each in groups]

    assert advantages(needs("batch")(partial(count, factor=2)), group(1), group(0)) == [4, 4]
    assert advantages(partial(needs("batch")(count), factor=3), group(1), group(0)) == [6, 6]


class Buffer:
    """It is falsy while it is empty."""

    def __init__(self):
        self.kept = []

    def __len__(self):
        return len(self.kept)

    def __call__(self, fresh, *, run):
        return self.last(fresh, count=run.groups_per_step)

    def last(self, fresh, *, count=1):
        self.kept += fresh
        return [self.kept[-count:]]


@pytest.mark.parametrize(
    "replay",
    [Buffer(), {"name": Buffer().last, "count": 2}, partial(Buffer().last, count=2)],
    ids=["object", "method", "partial"],
)
def test_each_batch_builder_gets_its_own_copy_of_a_component_that_keeps_state(replay):
    loaded = algorithm(replay=replay, groups_per_step=2)
    for taught in (BatchBuilder(loaded), BatchBuilder(loaded)):
        assert taught.stateful
        assert [[train_episode.reward for train_episode in step(taught, group(n))] for n in range(3)] == [
            [0],
            [0, 1],
            [1, 2],
        ]


def test_a_replay_that_has_a_length_is_called_while_it_is_empty():
    class Doubling(Buffer):
        def __call__(self, fresh):
            return [fresh, fresh]

    assert [train_episode.updates for train_episode in step(batch_builder(replay=Doubling), group(1))] == [(0,), (1,)]


@pytest.mark.parametrize(
    ("members", "error", "message"),
    [
        ({"__init__": lambda self, size: None, "__call__": len}, rw.SettingsError, "Make them keyword-only"),
        ({}, rw.SettingsError, "Give it a `__call__` method"),
        ({"__init__": lambda self: 1 / 0, "__call__": len}, rw.RunError, "(?s)'Mine' raised.*ZeroDivisionError"),
    ],
)
@pytest.mark.parametrize("setting", ["advantage", "shaping", "replay"])
def test_a_class_that_cannot_be_used_is_named(setting, members, error, message):
    with pytest.raises(error, match=message):
        batch_builder(**{setting: type("Mine", (), members)})


def test_failed_groups_leave_no_minibatch_empty():
    train_episodes = step(batch_builder(minibatches=2, passes=2), group(1), group(None), group(0), group(None))
    assert [train_episode.updates for train_episode in train_episodes] == [(0, 2), (1, 3)]


async def waiting(group):
    return [0.0] * len(group)


def scaled(group, *, factor):
    return [factor] * len(group)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"advantage": "RLOO"}, "not built in. Did you mean `rloo`"),
        ({"advantage": ["grpo", "rloo"]}, "a list of 2 parts, but a run has only one"),
        ({"loss": None}, "`loss` is empty"),
        ({"loss": {"clip_high": 0.3}}, "a table that has one of these as `name`"),
        ({"advantage": waiting}, "async or a generator"),
        ({"advantage": scaled}, "needs the option `factor`"),
    ],
)
def test_a_setting_that_names_no_usable_component_is_refused(settings, message):
    with pytest.raises(rw.SettingsError, match=message):
        algorithm(**settings)
