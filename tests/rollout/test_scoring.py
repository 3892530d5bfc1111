import asyncio
import threading

import numpy as np
import pytest

from rollwright.config.task import TaskCode
from rollwright.rollout.scoring import score, score_group
from rollwright.types.episode import Episode
from rollwright.types.turn import Turn


def episode(turn_reward=None, **fields):
    turn = Turn(prompt_ids=[1], token_ids=[2], logprobs=[-1.0], versions=[0], reward=turn_reward)
    return Episode(id="e", task="t", example={"gold": [1]}, group="g", turns=[turn], **fields)


def scored(played, **task):
    return asyncio.run(score(played, TaskCode(name="t", **task)))


def group_scored(group, **task):
    return asyncio.run(score_group([scored(each, **task) for each in group], TaskCode(name="t", **task)))


def test_the_reward_is_the_weighted_parts_plus_the_turn_rewards():
    async def judge(episode):
        return {"style": 2, "length": -1}

    rewards = {"right": lambda episode: threading.current_thread() is threading.main_thread(), "judge": judge}
    result = scored(episode(0.25, rewards={"agent": 3}), rewards=rewards, reward_weights={"style": 0.5, "agent": 0})
    assert result.rewards == {"agent": 3, "right": 1, "style": 2, "length": -1}
    assert (result.status, result.reward) == ("ok", 1.25)


async def hangs(episode):
    await asyncio.Event().wait()


def exits(episode):
    raise SystemExit


@pytest.mark.parametrize("status", ["ok", "truncated"])
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda episode: None, "returned None"),
        (lambda episode: float("nan"), "nan"),
        (lambda episode: {"part": None}, "'part'"),
        (lambda episode: 1 / 0, "ZeroDivisionError"),
        (lambda episode: {"agent": 1}, "taken"),
        (exits, "SystemExit"),
        (hangs, "timed out"),
    ],
)
def test_an_episode_that_cannot_be_scored_fails_and_never_gets_zero(status, function, cause):
    result = scored(episode(status=status, rewards={"agent": 1}), rewards={"check": function}, timeout=0.01)
    assert (result.status, result.reward) == ("failed", None)
    assert cause in result.reason and "'check'" in result.reason


def test_cancelling_is_not_a_fault_of_the_reward():
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(score(episode(), TaskCode(name="t", rewards={"r": hangs})), 0.01))


def test_a_failed_episode_is_not_scored():
    failed = episode(1.0, status="failed", reason="why")
    assert scored(failed, rewards={"r": lambda episode: 1}) == failed


def test_only_a_truncated_episode_may_go_without_any_reward():
    assert "could not be scored" in scored(episode()).reason
    assert scored(episode(0.0)).reward == 0
    overflowed = scored(episode(status="truncated"))
    assert (overflowed.status, overflowed.cause, overflowed.reward) == ("truncated", "overflow", None)
    assert scored(episode(0.5, status="truncated")).reward == 0.5
    assert scored(episode(status="truncated"), rewards={"r": lambda episode: 2}).reward == 2


def test_rewards_cannot_change_the_record():
    def careless(episode):
        episode.turns[0].token_ids.clear()
        episode.turns.pop().logprobs.clear()
        return episode.example["gold"].pop()

    group_rewards = {"g": lambda group: map(careless, group)}
    [result] = group_scored([episode()], rewards={"a": careless, "b": careless}, group_rewards=group_rewards)
    assert (result.reward, result.turns, result.example) == (3, episode().turns, {"gold": [1]})


def test_group_rewards_see_only_episodes_that_did_not_fail():
    group = [episode(), episode(status="failed"), episode(1.0, status="truncated")]
    results = group_scored(group, group_rewards={"rank": lambda g: np.arange(len(g))}, reward_weights={"rank": 2})
    assert [(each.status, each.reward) for each in results] == [("ok", 0), ("failed", None), ("truncated", 3)]


def test_a_group_reward_can_leave_one_episode_unscored():
    results = group_scored([episode()] * 4, group_rewards={"g": lambda group: [1, None, {"x": 0}, {}]})
    assert [each.reward for each in results] == [1, None, 0, None]


@pytest.mark.parametrize(
    "function", [lambda g: [1], lambda g: 1, lambda g: None, lambda g: 1 / 0, lambda g: map(exits, g)]
)
def test_a_broken_group_reward_fails_the_group(function):
    results = group_scored([episode(1.0)] * 2, group_rewards={"g": function})
    assert [(each.status, each.reward) for each in results] == [("failed", None)] * 2
