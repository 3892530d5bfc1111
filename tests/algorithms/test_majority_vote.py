from itertools import permutations

import pytest
from msgspec.structs import replace

import rollwright as rw
from rewards.episodes import episode, rewards, turn
from simulation.calm import calm, task
from simulation.faults import FaultyRuntime


def votes(*replies, step=None, **example):
    return rewards(*(replace(episode(reply, **example), step=step) for reply in replies), group_reward="majority_vote")


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        (["#### 7", "#### 7", r"\boxed{\frac{1}{2}}", "Answer: 0.5", "1/2"], [0, 0, 1, 1, 1]),
        (["#### 1", "#### 2", "#### 1.0", "#### 2", "#### 3"], [1, 1, 1, 1, 0]),
        (["#### 1", "#### 2", "#### 3"], [0, 0, 0]),
        (["I do not know."] * 3 + ["", "", "", "#### 4", "4"], [0] * 6 + [1, 1]),
        (["", ""], [0, 0]),
        ([turn("12", finish_reason="length")] * 3 + ["5", "5"], [0, 0, 0, 1, 1]),
        (["Answer: B) 12 eV", r"\boxed{B}", "Answer: C) 12 eV", "Answer: B or C"], [1, 1, 0, 0]),
        (["Answer: 4π", r"\boxed{4\pi}", "#### 4", r"\boxed{2x + y = 4}"], [1, 1, 0, 0]),
        (["..."] * 3 + ["Answer: 1 1/2", "Answer: 1.5 cups"], [0, 0, 0, 1, 1]),
    ],
    ids=["equivalent", "tie", "no agreement", "no answer", "no votes", "cut off", "options", "notation", "punctuation"],
)
def test_the_commonest_answer_wins(replies, expected):
    assert votes(*replies) == expected


def test_an_answer_too_slow_to_work_out_has_no_vote_and_costs_no_other_its_own(monkeypatch):
    monkeypatch.setattr("rollwright.rewards.math_process.SECONDS", 1)
    assert votes(*[r"\boxed{9^{9^{9^9}}}"] * 3, "1/2", "0.5") == [0, 0, 0, 1, 1]


def test_the_order_of_the_episodes_does_not_matter():
    results = {frozenset(zip(order, votes(*order), strict=True)) for order in permutations(["0.25", "25%", "25"])}
    assert len(results) == 1


def test_only_an_evaluation_reads_the_target():
    assert votes("#### 7", "#### 7", "#### 0", target=0) == [1, 1, 0]
    assert votes("#### 7", "#### 7", "#### 0", target=0, step=0) == [0, 0, 1]
    assert votes("#### 7", "#### 7", "#### 0", target=None, step=0) == [1, 1, 0]


def test_the_loop_tells_a_group_reward_which_episodes_are_of_an_evaluation():
    seen = set()

    class Watching(FaultyRuntime):
        def score_group(self, episodes):
            seen.update((each.group[0], each.step) for each in episodes)
            super().score_group(episodes)

    calm([task(held_out=[{"id": "h"}])], steps=2, groups_per_step=1).live(Watching)
    assert seen == {("e", 0), ("g", None), ("e", 2)}


def test_a_failed_episode_has_no_vote():
    group = [episode("1", status="failed")] * 3 + [episode("2")] * 2
    assert rewards(*group, group_reward="majority_vote") == [None, None, None, 1, 1]


def test_it_is_refused_as_the_reward_of_single_episodes():
    with pytest.raises(rw.SettingsError, match="Give it as `group_reward`"):
        rewards(episode("1"), reward="majority_vote")
