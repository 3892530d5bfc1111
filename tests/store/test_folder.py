import json
import os
from dataclasses import replace

import pytest

from rollwright.store.folder import RunFolder
from rollwright.store.journal import JournalWriter
from rollwright.store.run import open_run, stale_model_note
from rollwright.types.errors import SettingsError
from rollwright.types.step import Position
from store.folders import ROWS, TASK, assert_refused, attempt, claim, contents


def test_checking_creates_nothing(tmp_path):
    RunFolder(tmp_path / "a/b").check_usable()
    RunFolder(tmp_path).check_usable()
    assert contents(tmp_path) == {}


def test_a_new_run_records_its_format_and_settings(tmp_path):
    attempt(tmp_path / "a/b")
    manifest = json.loads((tmp_path / "a/b/run.json").read_text(), parse_constant=pytest.fail)
    assert (manifest["format"], manifest["settings"]["tasks"][0]["data"]) == (2, "<3 examples>")
    assert manifest["settings"]["pools"]["p"]["replicas"] == 1
    assert open_run(tmp_path / "a/b").model_path == tmp_path / "a/b/model"


@pytest.mark.parametrize(("name", "text"), [("thesis.tex", ""), ("run.json", '{"format": 1}'), ("run.json", "[")])
def test_a_folder_that_is_not_ours_is_never_touched(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert_refused(tmp_path, tmp_path, "not a Rollwright run")
    with pytest.raises(SettingsError, match="not a Rollwright run"):
        open_run(tmp_path)


def test_a_file_is_not_a_folder(tmp_path):
    (tmp_path / "file").touch()
    assert_refused(tmp_path / "file", tmp_path, "is a file")
    assert_refused(tmp_path / "file/run", tmp_path, "is under")


def test_an_unwritable_place_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Permissions do not bind root.
    assert_refused(tmp_path / "run", tmp_path, "cannot be written")


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("changes", [{}, {"steps": 2}, {"steps": 9, "lr": 1.0, "max_lag": 3, "precision": "fp16"}])
def test_a_run_goes_on_with_its_steps_and_its_waiting_episodes(tmp_path, steps, changes):
    attempt(tmp_path, steps=steps)
    folder, history = claim(tmp_path, **changes)
    folder.close()
    assert history.resume_state.position == Position(step=steps, reached=steps)
    assert [episode.id for episode in history.resume_state.waiting[f"g{steps}"].episodes] == ["e"]
    assert len(open_run(tmp_path).episodes()) == steps + 1


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"seed": 1}, "`seed` was 0 and is now 1"),
        ({"group_size": 4}, "`group_size`"),
        ({"groups_per_step": 4}, "`groups_per_step`"),
        ({"lora": 4}, "`lora`"),
        ({"model": "owner/other"}, "`model`"),
        ({"steps": 1}, "it has 2 steps"),
        ({"steps": None, "epochs": 5}, "`steps or epochs`"),
        ({"tasks": replace(TASK, name="other")}, "`tasks`"),
        ({"tasks": replace(TASK, weight=2)}, "`tasks.qa.weight`"),
        ({"tasks": replace(TASK, data=ROWS[::-1])}, "`tasks.qa.data`"),
        ({"tasks": replace(TASK, eval_data=ROWS)}, "`tasks.qa.eval_data`"),
    ],
)
def test_a_change_that_would_corrupt_the_run_is_refused_by_name(tmp_path, changes, name):
    attempt(tmp_path, steps=2)
    assert_refused(tmp_path, tmp_path, name, **changes)


def test_a_model_folder_may_move_but_not_change(tmp_path):
    (tmp_path / "here").mkdir()
    (tmp_path / "here/model.safetensors").write_bytes(b"one")
    attempt(tmp_path / "run", steps=1, model=tmp_path / "here")
    (tmp_path / "here").rename(tmp_path / "there")
    claim(tmp_path / "run", model=tmp_path / "there")[0].close()
    (tmp_path / "there/model.safetensors").write_bytes(b"two")
    assert_refused(tmp_path / "run", tmp_path, "`model`", model=tmp_path / "there")


def test_examples_that_hold_objects_are_the_same_in_the_next_process(tmp_path):
    first, second = (replace(TASK, data=[{"prompt": "a", "thing": object()}]) for _ in range(2))
    attempt(tmp_path, steps=1, tasks=first)
    folder, history = claim(tmp_path, tasks=second)
    folder.close()
    assert history.resume_state.position.step == 1


def test_a_model_that_the_run_did_not_make_is_kept(tmp_path):
    attempt(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").touch()
    assert_refused(tmp_path, tmp_path, "already holds model/", seed=1)


def test_a_live_run_keeps_others_out_until_it_closes(tmp_path):
    folder, _ = claim(tmp_path)
    assert_refused(tmp_path, tmp_path, "still going")
    assert open_run(tmp_path).metrics() == []
    folder.close()
    RunFolder(tmp_path).check_usable()


def test_a_start_that_learned_nothing_can_be_repeated_without_mixing_or_deleting(tmp_path):
    attempt(tmp_path, "first", steps=2, reward=None)
    (tmp_path / "notes.txt").touch()
    attempt(tmp_path, "second")
    attempt(tmp_path, "third", group_size=3)
    assert [episode.id for episode in open_run(tmp_path).episodes()] == ["third"]
    assert {"notes.txt", "journal.attempt-1", "journal.attempt-2"} <= set(os.listdir(tmp_path))


def test_a_missing_run_and_a_newer_format_are_explained(tmp_path):
    with pytest.raises(SettingsError, match="does not exist"):
        open_run(tmp_path / "nowhere")
    (tmp_path / "run.json").write_text('{"kind": "rollwright-run", "format": 99}')
    for action in (lambda: open_run(tmp_path), RunFolder(tmp_path).check_usable):
        with pytest.raises(SettingsError, match=r"format 99.*Upgrade"):
            action()


def test_a_manifest_with_no_identity_is_not_taken_to_match(tmp_path):
    (tmp_path / "run.json").write_text('{"kind": "rollwright-run", "format": 1}')
    assert_refused(tmp_path, tmp_path, "no `identity`")


def test_the_model_of_a_run_that_has_gone_on_is_called_stale(tmp_path):
    attempt(tmp_path, steps=1)
    journal = JournalWriter(tmp_path / "journal")
    journal.add_end(1)
    assert stale_model_note(open_run(tmp_path)) is None
    journal.add_step({"step": 2}, {})
    journal.close()
    assert "model of step 1" in stale_model_note(open_run(tmp_path))
