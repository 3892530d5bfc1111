"""Which episodes an exported file holds."""

from collections import Counter

import pytest

from monitor.journals import BEGAN, add_step, episode, new_run, writing
from rollwright.monitor.viewer.run import open_runs
from rollwright.monitor.viewer.sample import ExportSample
from rollwright.types.episode import Span


def sample_of(path, episodes=100, size=10**9):
    [run] = open_runs([path])
    run.curves.catch_up()
    run.index.catch_up()
    sample = ExportSample(run, run.timeline(), episodes, size)
    assert len(sample.episodes()) <= episodes and sum(len(data) for _, data in sample.episodes()) <= size
    return sample, [row for row, _ in sample.episodes()]


def add_group(journal, group, episodes, split="train"):
    for each in episodes:
        journal.add_episode(each, split)
    journal.add_group(group, episodes, [], split, dropped=False)


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """Two tasks take turns for 128 groups of 4, with 3 failures, a straggler, and 5 evaluations of 30 examples."""
    with writing(path := new_run(tmp_path_factory.mktemp("sample") / "run")) as journal:
        for number in range(128):
            group, task = f"g{number}", ("maths", "code")[number % 2]
            members = [episode(group, index, task=task, start=BEGAN + number) for index in range(4)]
            if number in (17, 61, 99):
                members[2].status, members[2].reason = "failed", "it broke"
            if number == 43:
                members[1].timeline.append(Span("environment", BEGAN + 48, BEGAN + 90))
            add_group(journal, group, members)
            for example in range(30) if number % 30 == 0 else ():
                name = f"eval{number}-{example}"
                add_group(journal, name, [episode(name, 0, step=number)], "eval")
    return path


@pytest.mark.parametrize("limits", [{"episodes": 200}, {"episodes": 10**6, "size": 300_000}])
def test_every_task_split_failure_and_straggler_is_held_from_all_over_the_run(long_run, limits):
    sample, rows = sample_of(long_run, **limits)
    assert 100 < len(rows) < 400
    assert {"g17.2", "g61.2", "g99.2", "g43.1", "g127.3"} <= {row.id for row in rows}
    sizes = Counter((row.task, row.group) for row in rows if row.split == "train")
    for task in ("maths", "code"):
        whole = [int(group[1:]) for (of, group), size in sizes.items() if of == task and size == 4]
        assert {number // 32 for number in whole} == {0, 1, 2, 3}
    assert Counter(row.group.partition("-")[2] for row in rows if row.split == "eval")["1"] == 5
    counts = {(each["task"], each["split"], each["status"]): (each["held"], each["total"]) for each in sample.counts()}
    assert counts["code", "train", "failed"] == (3, 3)
    assert counts["maths", "train", "ok"] == (sum(size for (of, _), size in sizes.items() if of == "maths"), 256)


def test_a_run_within_the_limits_is_held_whole(long_run):
    sample, rows = sample_of(long_run, episodes=662)
    assert len(rows) == sample.total == 662


@pytest.mark.parametrize("letters", [200_000, 4_000], ids=["each is over the limit", "they would fill it"])
def test_a_huge_newest_group_leaves_room_for_the_others(tmp_path, letters):
    with writing(path := new_run(tmp_path / "run")) as journal:
        for step in range(1, 6):
            add_step(journal, step)
        add_step(journal, 6, [episode("g6", index, example={"text": "x" * letters}) for index in range(32)])
    _, rows = sample_of(path, size=150_000)
    held = Counter(row.group for row in rows)
    assert [held[f"g{step}"] for step in range(1, 6)] == [4] * 5


def test_episodes_that_still_have_their_turns_are_preferred(tmp_path):
    with writing(path := new_run(tmp_path / "run")) as journal:
        for number in range(40):
            members = [episode(f"g{number}", index, start=BEGAN + number) for index in range(4)]
            for each in members if number < 30 else ():
                each.turns, each.stripped = [], True
            add_group(journal, f"g{number}", members)
    _, rows = sample_of(path, episodes=61)
    assert sum(int(row.group[1:]) >= 30 for row in rows) == 40
