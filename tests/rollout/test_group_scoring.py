"""An episode that breaks a group reward fails alone."""

import asyncio
from collections import deque
from statistics import stdev

import pytest

from algorithms.batches import episode, group
from rollwright.config.task import TaskCode
from rollwright.rollout.pools import GroupScoring
from rollwright.rollout.scoring import score_group


def scored(function, *answers):
    """The outcome of each episode, and the number of calls."""
    task = TaskCode(name="t", group_rewards={"r": function}, timeout=0.05)
    orders, results, calls = deque(), [], 0
    scoring = GroupScoring(orders.append, results.append)
    scoring.start(group(*(episode(0, info={"answer": answer}) for answer in answers)))
    while orders:
        calls += 1
        scoring.on_answer(asyncio.run(score_group(orders.pop(), task)))
    (result,) = results
    return [each.cause or each.reward for each in result.episodes], calls


def against_the_best(episodes):
    numbers = [int(each.info["answer"]) for each in episodes]
    stdev(numbers)
    return [number - max(numbers) for number in numbers]


async def hangs_on_words(episodes):
    if not all(each.info["answer"].isdigit() for each in episodes):
        await asyncio.Event().wait()
    return against_the_best(episodes)


@pytest.mark.parametrize(("function", "cause"), [(against_the_best, "error"), (hangs_on_words, "timeout")])
def test_the_others_are_scored_together_without_the_culprits(function, cause):
    assert scored(function, "1", "x", "4", "y") == ([-3, cause, 0, cause], 6)


def test_a_group_that_scores_or_meets_an_outage_takes_one_call():
    def down(episodes):
        raise ConnectionRefusedError

    assert scored(against_the_best, "1", "4") == ([-3, 0], 1)
    assert scored(down, "1", "4") == (["unavailable"] * 2, 1)


def test_the_whole_group_fails_if_all_are_culprits_or_none():
    assert scored(against_the_best, "x", "y") == (["error"] * 2, 3)
    assert scored(lambda episodes: [1 / (len(episodes) - 3)] * len(episodes), 1, 2, 3) == (["error"] * 3, 4)
