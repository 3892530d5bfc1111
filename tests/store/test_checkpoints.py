import errno
import itertools
import os
import shutil
import stat

import pytest

from dying_disk import killed_after
from rollwright.store.checkpoints import Checkpoints
from rollwright.types.errors import RunError


def save(store, step, **record):
    draft = store.draft(step)
    assert not os.listdir(draft)
    (draft / "weights").write_text(f"weights {step}")
    (draft / "learner").mkdir()
    (draft / "learner" / "moments").write_text(f"moments {step}")
    return store.seal(step, {"step": step} | record)


def newest(store, accept=lambda record: True):
    notes = []
    return store.newest(accept, notes.append), notes


def names(path):
    return sorted(os.listdir(path))


def test_only_the_newest_are_kept(tmp_path):
    store = Checkpoints(tmp_path / "checkpoints", keep=2)
    assert newest(store) == (None, [])
    sealed = [save(store, step, position=[step]) for step in (2, 4, 12)]
    assert names(store.path) == ["step-000004", "step-000012"]
    assert newest(store) == (sealed[-1], [])


@pytest.mark.parametrize("step", [4, 2])
def test_a_kill_at_any_write_leaves_a_whole_checkpoint_and_the_save_can_be_repeated(tmp_path, step):
    seen = set()
    for changes in itertools.count():
        path = tmp_path / str(changes)
        save(Checkpoints(path, keep=1), 2, new=False)
        with killed_after(changes) as fuse:
            save(Checkpoints(path, keep=1), step, new=True)
        store, unfinished = Checkpoints(path, keep=1), any(name.startswith(".draft") for name in names(path))
        found, notes = newest(store)
        assert found.step == (step if found.record["new"] else 2)
        assert (found.path / "weights").read_text() == f"weights {found.step}"
        assert (found.path / "learner" / "moments").read_text() == f"moments {found.step}"
        assert len(notes) == unfinished
        seen.add((found.record["new"], unfinished))
        store.discard_drafts()
        assert newest(store) == (found, [])
        save(store, step)
        assert names(path) == [f"step-{step:06d}"]
        if not fuse.blown:
            break
    assert seen == {(False, False), (False, True), (True, False)}


@pytest.mark.parametrize("name", ["checkpoint.json", "weights", "learner/moments"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 3)])
def test_a_damaged_checkpoint_is_skipped_with_a_note_and_replaced(tmp_path, name, damage):
    store = Checkpoints(tmp_path, keep=2)
    earlier = save(store, 2)
    damage(save(store, 4).path / name)
    found, (note,) = newest(store)
    assert found == earlier
    assert "step-000004" in note and name in note
    again = save(store, 4)
    assert newest(store) == (again, [])
    assert names(tmp_path) == ["step-000002", "step-000004"]


def test_rejected_and_damaged_checkpoints_push_no_good_one_out(tmp_path):
    for step in (2, 4, 5, 20):
        save(Checkpoints(tmp_path, keep=9), step)
    (tmp_path / "step-000005" / "weights").unlink()
    store = Checkpoints(tmp_path, keep=2)
    found, notes = newest(store, lambda record: record["step"] not in (4, 20))
    assert (found.step, len(notes)) == (2, 3)
    save(store, 6)
    assert {"step-000002", "step-000006"} <= set(names(tmp_path))
    save(store, 8)
    assert names(tmp_path) == ["step-000006", "step-000008", "step-000020"]


def test_what_a_user_put_there_is_left_alone(tmp_path):
    store = Checkpoints(tmp_path, keep=1)
    first = save(store, 2).path
    for name in ("best", "step-000002-copy", "step-000003", "step-2"):
        shutil.copytree(first, tmp_path / name)
    (tmp_path / "step-000001").mkdir()
    (tmp_path / ".notes").write_text("mine")
    theirs = set(names(tmp_path)) - {first.name}
    store.discard_drafts()
    save(store, 4)
    assert set(names(tmp_path)) == theirs | {"step-000004"}


def test_a_full_disk_is_explained_and_costs_no_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = Checkpoints(tmp_path, keep=1)
    save(store, 2)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match=r"step-000004: No space left.*same command resumes"):
        save(store, 4)
    assert names(tmp_path) == ["step-000002"]


def test_a_file_system_that_cannot_sync_folders_holds_checkpoints(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    store = Checkpoints(tmp_path, keep=1)
    sealed = save(store, 2)
    assert newest(store) == (sealed, [])
