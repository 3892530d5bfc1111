"""Reward functions that fail, hang or crash cost their own episode and nothing else."""

from functools import partial

import pytest

from rollwright.orchestrator.ports import GroupScored
from rollwright.rollout.pools import RewardPool
from rollwright.rollout.task_code import load_code
from rollwright.types.episode import Episode
from rollwright.workers.jobs import REWARD_WORKER, RolloutDone, ScoreGroup
from workers import faults
from workers.rig import Rig, setup, task

TASKS = [
    task("patient", reward=faults.reward, timeout=300, retries=1),
    task("hasty", reward=faults.reward, timeout=0.3, retries=1),
    task("ranked", group_reward=faults.group_reward, retries=0),
]


@pytest.fixture
def rig(tmp_path):
    with Rig() as rig:
        code = {each.name: load_code(each) for each in TASKS}
        rig.pool = RewardPool(rig.workers, partial(rig.launch, REWARD_WORKER), 1, code, rig.events.append)
        rig.pool.load(setup(*TASKS))
        rig.episode = lambda name, task="patient", **example: Episode(
            id=name, task=task, group="g", example={"calls": str(tmp_path / name), **example}
        )
        yield rig


def outcomes(rig, tmp_path, *episodes):
    """The reward of each and how often its function was called, and the reasons."""
    for episode in episodes:
        rig.pool.submit(RolloutDone(episode))
    events = rig.scored(len(episodes))
    assert not any(event.retryable for event in events.values())
    rewards = {name: (event.episode.reward, len((tmp_path / name).read_text())) for name, event in events.items()}
    return rewards, {name: event.episode.reason for name, event in events.items()}


def test_a_reward_is_tried_again_only_where_that_can_help(rig, tmp_path):
    rewards, reasons = outcomes(
        rig,
        tmp_path,
        rig.episode("flaky", do="outage", times=1),
        rig.episode("down", do="outage"),
        rig.episode("exits", do="spawn_exit", times=1),
        rig.episode("bug", do="bug"),
        rig.episode("none", result=None),
        rig.episode("slow", "hasty", do="wait_for_ever"),
        # It can only finish if the worker takes a later job in the meantime.
        rig.episode("waits", after=str(tmp_path / "last")),
        rig.episode("last"),
    )
    assert rewards == {
        **dict.fromkeys(["flaky", "exits"], (1.0, 2)),
        **dict.fromkeys(["bug", "none", "slow"], (None, 1)),
        **dict.fromkeys(["waits", "last"], (1.0, 1)),
        "down": (None, 2),
    }
    assert "in outage" in reasons["down"] and "`timeout`" in reasons["slow"] and len(rig.processes) == 1


def test_a_stuck_reward_is_killed_and_not_tried_again(rig, tmp_path):
    rewards, reasons = outcomes(rig, tmp_path, rig.episode("stuck", "hasty", do="hold_the_lock"), rig.episode("fine"))
    assert rewards == {"stuck": (None, 1), "fine": (1.0, 1)}
    assert "ran past the task's `timeout`" in reasons["stuck"] and "in hold_the_lock" in reasons["stuck"]


def test_a_crash_fails_only_its_own_episode_after_its_retries(rig, tmp_path):
    waiting = rig.episode("waiting", do="wait_for_ever", times=1)
    rewards, reasons = outcomes(rig, tmp_path, waiting, rig.episode("crash", do="exit_process"))
    # Once beside other jobs, which proves nothing, and then with its one retry.
    assert rewards == {"waiting": (1.0, 2), "crash": (None, 3)}
    assert reasons["crash"] == "A reward function's worker died with exit code 7."


def test_a_group_reward_that_crashes_fails_its_group(rig):
    rig.pool.submit(ScoreGroup([rig.episode(name, "ranked", do="exit_process") for name in "ab"]))
    (group,) = rig.until(lambda: rig.seen(GroupScored))
    assert [(episode.status, "exit code 7" in episode.reason) for episode in group.episodes] == [("failed", True)] * 2
