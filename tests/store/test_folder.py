import json
import os

import pytest

from rollwright._config.settings import parse_settings
from rollwright._config.task import Task
from rollwright._records.episode import Episode
from rollwright._records.errors import SettingsError
from rollwright._store.folder import RunFolder
from rollwright._store.journal import JournalWriter
from rollwright._store.run import open_run

TASK = Task("qa", data=[{"prompt": "a"}], reward=lambda episode: 0, template_args={"x": float("nan")})
SETTINGS = parse_settings({"model": "owner/name", "tasks": TASK, "out": "run", "pools": {"p": {"kind": "agent"}}})


def attempt(path, episode_id="e", steps=0):
    folder = RunFolder(path)
    folder.create(SETTINGS)
    journal = JournalWriter(folder.journal_path)
    journal.add_episode(Episode(id=episode_id, task="qa", example={}, group="g"), "train")
    for step in range(steps):
        journal.add_step({"step": step + 1}, {})
    journal.close()
    folder.close()


def contents(path):
    return {file: file.is_file() and file.read_bytes() for file in path.rglob("*")}


def assert_refused(path, root, message):
    before = contents(root)
    for action in (RunFolder(path).check_usable, lambda: RunFolder(path).create(SETTINGS)):
        with pytest.raises(SettingsError, match=f"{message}.*Choose another `out`"):
            action()
    assert contents(root) == before


def test_checking_creates_nothing(tmp_path):
    RunFolder(tmp_path / "a/b").check_usable()
    RunFolder(tmp_path).check_usable()
    assert contents(tmp_path) == {}


def test_a_new_run_records_its_format_and_settings(tmp_path):
    attempt(tmp_path / "a/b")
    manifest = json.loads((tmp_path / "a/b/run.json").read_text(), parse_constant=pytest.fail)
    assert (manifest["format"], manifest["settings"]["tasks"][0]["data"]) == (1, "<1 examples>")
    assert manifest["settings"]["pools"] == {"p": {"kind": "agent", "replicas": 1}}
    assert open_run(tmp_path / "a/b").model_path == tmp_path / "a/b/model"
    assert RunFolder(tmp_path).checkpoint_path(12) == tmp_path / "checkpoints/step-000012"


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


def test_a_run_that_finished_a_step_is_kept(tmp_path):
    attempt(tmp_path, steps=1)
    assert_refused(tmp_path, tmp_path, "finished a step")


def test_a_saved_model_is_kept(tmp_path):
    attempt(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").touch()
    assert_refused(tmp_path, tmp_path, "already holds model/")


def test_a_live_run_keeps_others_out_until_it_closes(tmp_path):
    folder = RunFolder(tmp_path)
    folder.create(SETTINGS)
    assert_refused(tmp_path, tmp_path, "still going")
    assert open_run(tmp_path).metrics() == []
    folder.close()
    RunFolder(tmp_path).check_usable()


def test_a_start_that_failed_can_be_repeated_without_mixing_or_deleting(tmp_path):
    attempt(tmp_path, "first")
    (tmp_path / "notes.txt").touch()
    attempt(tmp_path, "second")
    attempt(tmp_path, "third")
    assert [episode.id for episode in open_run(tmp_path).episodes()] == ["third"]
    assert {"notes.txt", "journal.attempt-1", "journal.attempt-2"} <= set(os.listdir(tmp_path))


def test_a_missing_run_and_a_newer_format_are_explained(tmp_path):
    with pytest.raises(SettingsError, match="does not exist"):
        open_run(tmp_path / "nowhere")
    (tmp_path / "run.json").write_text('{"kind": "rollwright-run", "format": 2}')
    for action in (lambda: open_run(tmp_path), RunFolder(tmp_path).check_usable):
        with pytest.raises(SettingsError, match=r"format 2.*Upgrade"):
            action()
