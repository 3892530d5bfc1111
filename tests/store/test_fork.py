"""Forks and best/ as folders, with journals and checkpoints that are filled by hand."""

import json

import pytest

import rollwright as rw
from rollwright.config.loading import read_config
from rollwright.config.settings import parse_settings
from rollwright.driver.exporting import export_step, fork_run
from rollwright.orchestrator.learner_sync import LrSchedule
from rollwright.store.best import write_score
from rollwright.store.checkpoints import Checkpoints
from rollwright.store.command import TrainCommand, recorded_overrides
from rollwright.store.entries import Kind, strip_entry
from rollwright.store.folder import RunFolder
from rollwright.store.fork import RunAtStep
from rollwright.store.journal import JournalWriter
from rollwright.store.manifest import read_manifest, write_manifest
from rollwright.store.segments import list_segments, read_segment, replace_segment
from rollwright.store.storage import Storage
from rollwright.types.life import HeldOutScore
from rollwright.types.step import Position
from store.folders import attempt, claim, contents


def save(folder, history, *steps):
    storage = Storage(folder, history, LrSchedule(peak=1.0, steps=5), 2, print)
    for step in steps:
        (storage.draft(Position(step=step, reached=step)) / "weights").write_text(str(step))
        storage.seal(step)


@pytest.fixture
def parent(tmp_path):
    """A live run of 4 steps, with checkpoints of steps 2 and 4 and an episode that waits."""
    attempt(tmp_path / "parent", steps=4)
    folder, history = claim(tmp_path / "parent")
    save(folder, history, 2, 4)
    yield rw.open_run(folder.path)
    folder.close()


def test_a_fork_has_the_steps_and_the_newest_checkpoint_up_to_its_own_and_leaves_its_parent_alone(parent, tmp_path):
    before = contents(parent.path)
    assert fork_run(parent, tmp_path / "fork", 3) and not fork_run(parent, tmp_path / "fork", 3)
    fork = rw.open_run(tmp_path / "fork")
    assert fork.metrics() == parent.metrics()[:3] and fork.episodes() == parent.episodes()[:3]
    assert [path.name for path in (fork.path / "checkpoints").iterdir()] == ["step-000002"]
    for new, step, message in [
        (tmp_path / "fork", 2, "already exists"),
        (tmp_path / "late", 5, "has 4 steps"),
        (parent.path / "inside", 2, "Choose another place"),
    ]:
        with pytest.raises(rw.SettingsError, match=message):
            fork_run(parent, new, step)
    assert contents(parent.path) == before and sorted(path.name for path in tmp_path.iterdir()) == ["fork", "parent"]


def test_only_a_forks_first_start_may_change_what_a_resume_may_not(parent, tmp_path):
    fork_run(parent, fork := tmp_path / "fork", 2)
    with pytest.raises(rw.SettingsError, match="`model` was 'owner/name' and is now 'owner/other'"):
        claim(fork, model="owner/other")
    parents = (fork / "run.json").read_text()
    folder, history = claim(fork, loss="ppo", group_size=3)
    save(folder, history, 3, 4, 5)
    folder.close()
    assert "`group_size` was 8 and is now 3" in folder.notes[-1]
    assert [each.step for each in Checkpoints(fork / "checkpoints", 2).whole()] == [5, 4, 2]
    (fork / "run.json").write_text(parents)  # As if it had been killed before it wrote its own.
    with pytest.raises(rw.SettingsError, match="cannot go on, because `group_size` was 3 and is now 8"):
        claim(fork, loss="ppo")


def test_a_step_that_is_stripped_while_it_is_read_gives_no_fork(parent, tmp_path, monkeypatch):
    copy_to, journal = RunAtStep.copy_to, parent.path / "journal"

    def strip_and_copy(self, *paths):
        for number, _ in enumerate(list_segments(journal), start=1):
            frames = list(read_segment(journal, number))
            stripped = [(k, strip_entry(k, each) if k == Kind.TRAIN_EPISODE else each) for k, each in frames]
            replace_segment(journal, number, stripped)
        copy_to(self, *paths)

    monkeypatch.setattr(RunAtStep, "copy_to", strip_and_copy)
    with pytest.raises(rw.RunError, match="has stripped step 1"):
        fork_run(parent, tmp_path / "fork", 1)
    assert not (tmp_path / "fork").exists()


def test_a_checkpoint_that_is_pruned_while_it_is_read_is_not_exported(parent, tmp_path):
    def convert(checkpoint, folder):
        checkpoint.rename(checkpoint.with_name("gone"))
        folder.mkdir()

    with pytest.raises(rw.RunError, match="Try again"):
        export_step(parent, tmp_path / "model", 2, convert, [])
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("score", "kept"), [(HeldOutScore(2, 0.5), True), (HeldOutScore(2, 0.7), False), (HeldOutScore(3, 0.5), False)]
)
def test_a_best_model_counts_only_if_the_journal_has_its_evaluation(tmp_path, score, kept):
    attempt(tmp_path, steps=2)
    journal = JournalWriter(tmp_path / "journal")
    journal.add_evaluation({"step": 2, "reward": 0.5})
    journal.close()
    RunFolder(tmp_path).best_path.mkdir()
    write_score(tmp_path / "best", score)
    (tmp_path / ".best.old").mkdir()
    folder, history = claim(tmp_path)
    folder.close()
    assert history.resume_state.kept == (score if kept else None) and not (tmp_path / ".best.old").exists()
    assert (tmp_path / ("best" if kept else "best.attempt-1") / "best.json").exists()


def test_a_commands_overrides_come_back_from_any_directory_but_without_its_secrets(tmp_path, monkeypatch):
    (config := tmp_path / "run.toml").write_text(
        'model = "owner/name"\nout = "o"\nepochs = 2\nkl = 0.1\n'
        '[[tasks]]\nname = "qa"\ndata = "a.jsonl"\nreward = "exact"'
    )
    shown = ["steps=3", "kl=", "lora.rank=4", "tasks.qa.data=b.jsonl", 'loss={name="ppo",clip_low=0.1}', "out=here"]
    shown.append('pools.p={kind="learner",replicas=2}')
    overrides = [*shown, "tasks.0.template_args.api_key=abc1"]
    monkeypatch.chdir(tmp_path)
    settings = parse_settings(read_config(config, overrides))
    write_manifest(tmp_path, settings, {}, TrainCommand(str(config), [each.partition("=")[0] for each in overrides]))
    manifest = read_manifest(tmp_path)
    assert "abc1" not in json.dumps(manifest)
    monkeypatch.chdir(tmp_path.parent)
    inherited, hidden = recorded_overrides(manifest)
    assert hidden == ["tasks.0.template_args.api_key"]
    again = parse_settings(read_config(config, [*inherited, overrides[-1], f"out={settings.out}"]))
    assert again.model_dump() == settings.model_dump() and "gpus" not in again.pools["p"].model_fields_set
