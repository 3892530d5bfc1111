"""What the viewer reads of a run besides its episodes: its curves, its state and its timeline."""

import errno
import fcntl
import json
import os
import time

import pytest

import rollwright as rw
from monitor.findings import diagnose
from monitor.journals import BEGAN, CUT_OFF, TASKS, add_step, episode, new_run, run_of, writing
from rollwright.monitor.viewer import timeline
from rollwright.monitor.viewer.run import Seen, open_runs
from rollwright.monitor.viewer.timeline import Window
from rollwright.store.entries import Kind
from rollwright.store.lock import FolderLock, Locked, is_held
from rollwright.store.segments import SegmentReader, read_segment, replace_segment


def read(path):
    [run] = open_runs([path])
    run.curves.catch_up()
    run.index.catch_up()
    return run


def state(run):
    return run.news(Seen())["state"]


def test_a_poll_reads_and_sends_only_what_is_new(tmp_path, monkeypatch):
    path = run_of(tmp_path / "run", 2)
    run = read(path)
    reading, kinds, read_frame = run.news(Seen())["reading"], [], SegmentReader._read
    monkeypatch.setattr(SegmentReader, "_read", lambda self, frame: kinds.append(frame.kind) or read_frame(self, frame))
    with writing(path) as journal:
        add_step(journal, 3)
    assert [step["step"] for step in run.news(Seen(reading, steps=2))["steps"]] == [3]
    assert kinds == [Kind.STEP, Kind.SERVING]


def test_the_curves_go_on_when_a_closed_segment_is_rewritten_under_them(tmp_path):
    run = read(path := run_of(tmp_path / "run", 3))
    before = run.news(Seen())
    with writing(path) as journal:
        journal._close_segment()
        kept = [(kind, payload) for kind, payload in read_segment(path / "journal", 1) if kind != Kind.TRAIN_EPISODE]
        replace_segment(path / "journal", 1, kept)
        add_step(journal, 4)
    after = run.news(Seen(before["reading"], steps=3))
    assert after["reading"] == before["reading"] and after["error"] is None
    assert before["steps"] + after["steps"] == rw.open_run(path).metrics()


def test_the_findings_of_a_growing_run_are_those_of_the_whole(tmp_path):
    run = read(path := new_run(tmp_path / "run", tasks=TASKS))
    with writing(path) as journal:
        for step in range(1, 21):
            add_step(journal, step, **CUT_OFF)
            run.news(Seen())
            findings = run.diagnosis()["findings"]
    assert findings and findings == diagnose(rw.open_run(path).metrics(), run.details()["starts"][0]["settings"])


def test_runs_in_folders_of_the_same_name_are_told_apart(tmp_path):
    paths = [new_run(tmp_path / name / "out") for name in ("a", "b")]
    assert [run.name for run in open_runs([*paths, paths[0]])] == ["a/out", "b/out"]


def test_the_state_follows_the_lock_and_the_latest_start(tmp_path):
    path = new_run(tmp_path / "run")
    (path / "run.json").write_text(json.dumps(json.loads((path / "run.json").read_text()) | {"format": 2}))
    run, lock = read(path), FolderLock(path)
    assert state(run).name == "not started"
    with writing(path) as journal:
        lock.acquire()
        journal.add_start({}, {}, set(), {})
        add_step(journal, 1)
        assert state(run).name == "live"
        journal.add_stop("signal", "Stopped by SIGTERM.")
        lock.release()
        assert (state(run).name, state(run).message) == ("stopped", "Stopped by SIGTERM.")
        journal.add_start({}, {}, set(), {})
        assert state(run).name == "killed"
        journal.add_end(1)
        assert state(run).name == "finished"
        journal.add_fork("/runs/parent", 1)
        assert state(run).name == "not started"
    segment = path / "journal/000001.seg"
    segment.write_bytes(segment.read_bytes().replace(b"SIGTERM", b"SIGTERX"))
    assert state(read(path)).name == "unfinished"


def test_a_run_of_format_1_is_not_called_killed_for_lack_of_an_entry_that_it_never_wrote(tmp_path):
    assert state(read(run_of(tmp_path / "run", 1))).name == "stopped"


def test_a_run_that_starts_waits_for_a_look_at_its_lock_and_not_for_another_run(tmp_path, monkeypatch):
    (tmp_path / ".rollwright.lock").touch()
    lock = FolderLock(tmp_path)
    with (tmp_path / ".rollwright.lock").open() as viewer:
        fcntl.flock(viewer, fcntl.LOCK_SH)
        monkeypatch.setattr(time, "sleep", lambda _: viewer.close())
        lock.acquire()
    assert is_held(tmp_path)
    monkeypatch.setattr(time, "sleep", pytest.fail)
    with pytest.raises(Locked):
        FolderLock(tmp_path).acquire()
    lock.release()
    assert is_held(tmp_path) is False


def test_without_flock_a_run_is_live_while_it_renews_its_lease(tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_flock)
    (lock := FolderLock(tmp_path)).acquire()
    assert is_held(tmp_path)
    lock.release()
    assert not is_held(tmp_path)
    (tmp_path / ".rollwright.lease").touch()
    os.utime(tmp_path / ".rollwright.lease", (time.time() - 31,) * 2)
    assert not is_held(tmp_path)


def test_the_timeline_gives_what_overlaps_the_window(tmp_path):
    shown = read(run_of(tmp_path / "run", 9)).timeline().show
    window = shown(Window(14, 21))
    assert {attempt["group"] for [attempt] in window["episodes"]} == {"g2", "g3"}
    assert (window["origin"], window["episodes"][0][0]["spans"][0]) == (BEGAN + 10, ("waiting", 10, 11))
    assert [(mark.kind, mark.number) for mark in window["marks"]] == [("step", 1), ("step", 2)]
    assert shown(Window(step=5))["window"][0] == 40
    assert shown(Window(episode="g7.1"))["window"] == (60, 65)
    assert shown(Window(step=10)) == shown(Window(episode="g10.0")) == {"window": None}


def test_a_sampled_timeline_keeps_the_failed_the_chosen_and_tasks_that_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_EPISODES", 50)
    members = [episode("g1", index, task=("maths", "code")[index % 2]) for index in range(400)]
    members[123].status = "failed"
    with writing(path := new_run(tmp_path / "run")) as journal:
        add_step(journal, 1, members)
        journal.add_evaluation({"step": 1})
        for version in range(400):
            journal.add_serving(version)
    monkeypatch.setattr(timeline, "_MAX_MARKS", 5)
    window = read(path).timeline().show(Window(0, 1e10, episode="g1.321"))
    assert [mark.kind for mark in window["marks"]] == ["step", *["serving"] * 5, "evaluation"]
    drawn = [attempt for [attempt] in window["episodes"]]
    assert (len(drawn), window["total"]) == (50, 400)
    assert {"g1.123", "g1.321"} <= {attempt["id"] for attempt in drawn}
    assert 15 <= sum(attempt["task"] == "code" for attempt in drawn) <= 35
