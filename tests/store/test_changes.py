"""What a start notices of the changes since the one before."""

import datetime
import json
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from rollwright.store.entries import Kind
from rollwright.store.journal import JournalWriter
from rollwright.store.run import open_run
from rollwright.store.segments import SegmentWriter, read_frames
from rollwright.types.episode import Episode
from rollwright.types.errors import SettingsError
from store.folders import ROWS, TASK, assert_refused, attempt, claim

EDITED = replace(TASK, reward=lambda episode: 1)


def start(path, **changes):
    folder, history = claim(path, **changes)
    folder.close()
    return history.resume_state.outdated, " ".join(folder.notes)


def add_episode(path, example):
    with closing(JournalWriter(path / "journal")) as journal:
        journal.add_episode(Episode(id="later", task="qa", example=example, group="g9"), "train")


def as_format_1(path, **identity):
    """Format 1 had no start entries, and other digests."""
    entries = [entry for entry in read_frames(path / "journal") if entry[0] != Kind.START]
    shutil.rmtree(path / "journal")
    with closing(SegmentWriter(path / "journal")) as writer:
        for entry in entries:
            writer.append(*entry)
    manifest = json.loads((path / "run.json").read_text())
    (path / "run.json").write_text(json.dumps(manifest | {"format": 1, "identity": manifest["identity"] | identity}))


@pytest.mark.parametrize(
    ("field", "value", "outdated"),
    [
        ("reward", EDITED.reward, {"qa"}),
        ("agent", lambda policy, example: 1, {"qa"}),
        ("reward_weights", {"reward": 2}, {"qa"}),
        ("group_reward", lambda episodes: [], set()),
    ],
)
def test_an_edit_outdates_the_waiting_episodes_of_its_task_alone(tmp_path, field, value, outdated):
    other = replace(TASK, name="other")
    attempt(tmp_path, steps=1, tasks=[TASK, other])
    assert start(tmp_path, tasks=[TASK, other], lr=0.5) == (set(), "")
    found, log = start(tmp_path, tasks=[replace(TASK, **{field: value}), other])
    assert found == outdated
    assert f"`tasks.qa.{field}` has changed" in log and ("played again" in log) == bool(outdated)


def test_an_edited_function_of_a_seed_outdates_them_too(tmp_path):
    attempt(tmp_path, steps=1, tasks=replace(TASK, data=lambda seed: {"prompt": "a"}))
    assert start(tmp_path, tasks=replace(TASK, data=lambda seed: {"prompt": "a"}))[0] == set()
    assert start(tmp_path, tasks=replace(TASK, data=lambda seed: {"prompt": "b"}))[0] == {"qa"}


def test_an_edit_is_remembered_until_a_start_has_got_as_far_as_playing(tmp_path):
    attempt(tmp_path, steps=1)
    assert [start(tmp_path, tasks=EDITED)[0] for _ in range(3)] == [{"qa"}] * 3
    add_episode(tmp_path, {})
    assert start(tmp_path, tasks=EDITED) == (set(), "")
    assert start(tmp_path)[0] == {"qa"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a", "b"),
        ({"a", "b"}, {"a", "c"}),
        (np.array([1, 2]), np.array([2, 1])),
        (datetime.date(2000, 1, 1), datetime.date(2000, 1, 2)),
        (SimpleNamespace(answer=1), SimpleNamespace(answer=2)),
        ({(0, 1): "wall"}, {(0, 2): "wall"}),
    ],
    ids=["text", "set", "array", "date", "object", "tuple key"],
)
def test_a_change_to_any_one_example_is_refused(tmp_path, before, after):
    def task(value):
        return replace(TASK, data=[{"prompt": str(n), "value": value if n == 1 else 0} for n in range(1001)])

    attempt(tmp_path, steps=1, tasks=task(before))
    start(tmp_path, tasks=task(before))
    assert_refused(tmp_path, tmp_path, "`tasks.qa.data`", tasks=task(after))


def weights(folder, changed_at=None):
    data = bytearray(2**21)
    if changed_at is not None:
        data[changed_at] = 1
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(data)
    return folder


@pytest.mark.parametrize("place", [100_000, -1])
def test_a_change_to_any_one_weight_is_refused(tmp_path, place):
    attempt(run := tmp_path / "run", steps=1, model=weights(tmp_path / "model"))
    assert_refused(run, run, "`model`", model=weights(tmp_path / "model", place))


# As the release recorded `weights` and `ROWS`, and the rows of the test after next.
RELEASED = {
    "model": "a folder with the weights a8c6fb3afaf9",
    "tasks.qa.data": "3 examples with the digest c5ee14a9a5c4",
}
RELEASED_ALPACA = "3 examples with the digest 12c6f433d6b2"


def test_a_run_of_format_1_is_compared_by_its_samples_and_from_then_on_in_full(tmp_path):
    attempt(run := tmp_path / "run", steps=1, model=(model := weights(tmp_path / "model")))
    as_format_1(run, **RELEASED)
    assert_refused(run, run, "`tasks.qa.data`", model=model, tasks=replace(TASK, data=ROWS[::-1]))
    assert_refused(run, run, "`model`", model=weights(tmp_path / "other", 0))
    copy = shutil.copytree(run, tmp_path / "copy")
    assert start(copy, model=model, tasks=replace(TASK, reward_weights={"reward": 2}))[0] == {"qa"}
    assert start(run, model=model) == (set(), "")
    assert_refused(run, run, "`model`", model=weights(model, 100_000))


def test_a_run_of_format_1_resumes_although_its_rows_now_give_prompts(tmp_path):
    rows = [{"instruction": "add", "input": f"{n}+1", "output": str(n + 1)} for n in range(3)]
    task = replace(TASK, agent=lambda policy, example: 0, data=rows)
    attempt(tmp_path, steps=1, tasks=task, example=rows[1])
    as_format_1(tmp_path, **{"tasks.qa.data": RELEASED_ALPACA})
    assert_refused(tmp_path, tmp_path, "`tasks.qa.data`", tasks=replace(task, data=[rows[0], rows[0], rows[2]]))
    outdated, log = start(tmp_path, tasks=task)
    assert outdated == {"qa"} and "another prompt or target" in log


def finished(path, **settings):
    attempt(path, steps=5, **settings)
    with closing(JournalWriter(path / "journal")) as journal:
        journal.add_end(5)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"lr": 0.5}, "`lr` was None and is now 0.5"),
        ({"temperature": 0.7, "max_lag": 0}, "`max_lag` was 1 and is now 0; `temperature` was 1.0 and is now 0.7"),
        ({"tasks": replace(TASK, max_tokens=9)}, "`tasks.qa.max_tokens` was 1024 and is now 9"),
        ({"tasks": replace(TASK, template_args={"x": 1})}, "`tasks.qa.template_args` has changed"),
        ({"tasks": EDITED, "keep_checkpoints": 3}, "`tasks.qa.reward` has changed; `keep_checkpoints` was 2"),
    ],
)
def test_a_finished_run_does_not_pass_for_another(tmp_path, changes, named):
    finished(tmp_path)
    assert_refused(tmp_path, tmp_path, f"finished run that is not this one, because {named}", **changes)
    start(tmp_path, steps=6, **changes)


def test_nor_for_one_with_an_edited_part_of_the_algorithm(tmp_path):
    finished(tmp_path, advantage=lambda group: [0] * len(group))
    start(tmp_path, advantage=lambda group: [0] * len(group))
    assert_refused(tmp_path, tmp_path, "`advantage` has changed", advantage=lambda group: [1] * len(group))


def test_a_finished_run_stands_for_the_same_command_wherever_that_runs(tmp_path):
    finished(tmp_path)
    assert start(tmp_path, out="moved") == (set(), "")
    assert start(tmp_path, keep_checkpoints=3)[1] == "`keep_checkpoints` was 2 and is now 3"


def test_an_empty_run_json_loses_neither_the_journal_nor_the_check_of_the_settings(tmp_path):
    attempt(tmp_path, steps=2)
    (tmp_path / "run.json").write_text("")
    with pytest.raises(SettingsError, match=r"run\.json is empty") as refusal:
        claim(tmp_path)
    (tmp_path / "run.json").write_text("{" + str(refusal.value).partition("{")[2].rpartition("}")[0] + "}")
    assert_refused(tmp_path, tmp_path, "`seed` was 0", seed=1)
    assert start(tmp_path) == (set(), "")
    assert (len(open_run(tmp_path).metrics()), len(open_run(tmp_path).episodes())) == (2, 3)
