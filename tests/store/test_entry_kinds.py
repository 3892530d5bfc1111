"""The entries that are only there to be read by people: failed attempts, stops, and the settings of each start."""

from collections import Counter
from contextlib import closing

import pytest
from msgspec.structs import replace

from planner.test_measuring import episode, write_run
from rollwright.planner.measuring import measure
from rollwright.store.entries import Kind, read_entries
from rollwright.store.export import export_episodes
from rollwright.store.journal import JournalWriter
from rollwright.store.resume import read_batches, read_history, read_replay_log
from rollwright.store.run import Run, stale_model_note
from rollwright.store.segments import SegmentWriter, read_frames
from simulation.calm import calm, task
from simulation.harness import Simulation
from simulation.virtual import Script
from store.folders import attempt, claim, contents
from store.test_recovery import flip, of_kind, resume

FOR_PEOPLE = (Kind.ATTEMPT, Kind.STOP, Kind.START, Kind.OBSERVATION)


def run_of(folder, frames):
    with closing(SegmentWriter(folder / "journal")) as writer:
        for frame in frames:
            writer.append(*frame)
    return Run(folder)


def with_entries_for_people(frames, folder, failed):
    """One of each after every entry."""
    with closing(JournalWriter(folder)) as journal:
        journal.add_attempt(failed)
        journal.add_stop("error", "It broke.")
        journal.add_start({}, {}, set(), {"lr": 1.0})
        journal.add_observation({"type": "Plan", "steps": 3})
    extra = list(read_frames(folder))
    return [each for frame in frames for each in (frame, *extra)]


def readings(run, frames):
    dest = run.path / "episodes.jsonl"
    export_episodes(run, dest, "train")
    public = run.episodes(), run.episodes("eval"), run.metrics(), run.evaluations(), stale_model_note(run)
    return public, dest.read_bytes(), list(read_batches(frames, 0, None)), list(read_replay_log(frames, None))


@pytest.mark.parametrize("seed", range(6))
def test_no_reader_is_moved_by_them(tmp_path, seed):
    plain = [frame for frame in Simulation.of_seed(seed).run().frames.frames if frame[0] not in FOR_PEOPLE]
    busy = with_entries_for_people(plain, tmp_path / "extra", replace(episode(0, 0), status="failed", reward=None))
    assert readings(run_of(tmp_path / "busy", busy), busy) == readings(run_of(tmp_path / "plain", plain), plain)
    for cut in range(1, len(plain), 7):
        assert read_history(busy[: cut * (1 + len(FOR_PEOPLE))]) == read_history(plain[:cut])


def test_the_planner_is_not_moved_by_them(tmp_path):
    expected, frames = measure(write_run(tmp_path)), list(read_frames(tmp_path / "journal"))
    (tmp_path / "journal").rename(tmp_path / "plain")
    run_of(tmp_path, with_entries_for_people(frames, tmp_path / "extra", episode(1, 0, reply_tokens=77)))
    assert measure(tmp_path) == expected


def test_an_episode_counts_once_whether_its_retry_succeeds_fails_or_is_cancelled(tmp_path):
    def script(job):
        failures = {0: 1, 1: 3, 3: 1}.get(job.info.index, 0) if job.info.split == "train" else 1
        if job.info.attempt < failures:
            return Script([(1, 0.1)], None, retryable=True)
        return Script([(2, 100 if job.info.index == 3 else 20)], 1.0)

    simulation = calm([task(held_out=[{"id": 0}])], steps=1, groups_per_step=1, spare_episodes=2)
    simulation._workload = script
    simulation.live()
    run = run_of(tmp_path, simulation.frames.frames)
    statuses = sorted((each.id, each.status) for each in run.episodes())
    assert statuses == [("g0.0", "ok"), ("g0.1", "failed"), ("g0.2", "ok"), ("g0.3", "cancelled")]
    assert Counter(each.id for each in run.attempts()) == {"g0.0": 1, "g0.1": 2, "g0.3": 1}
    assert {(each.status, each.reward, len(each.turns)) for each in run.attempts()} == {("failed", None, 1)}
    assert [(each.id, each.step) for each in run.attempts("eval")] == [("eval0-0.0", 0), ("eval1-0.0", 1)]
    (step,) = run.metrics()
    assert (step["episodes"], step["failed"], step["cancelled"], step["reward"]) == (3, 1, 1, 1.0)
    assert step["retries"] == len(run.attempts()) + 1  # With that of the evaluation before it.
    with pytest.raises(ValueError, match='"train" or "eval"'):
        run.attempts("test")


@pytest.mark.parametrize("kind", [Kind.ATTEMPT, Kind.STOP, Kind.START])
def test_damage_to_one_of_them_is_recovered_from_and_no_attempt_counts_as_a_lost_episode(tmp_path, kind):
    attempt(tmp_path, steps=2)
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        journal.add_stop("signal", "Stopped.")
    resume(tmp_path)
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        journal.add_attempt(episode(3, 0))
        journal.add_episode(episode(3, 0), "train")
    flip(tmp_path, of_kind(tmp_path, kind)[-1])
    with pytest.warns(RuntimeWarning, match="damaged") as warned:
        assert Run(tmp_path).attempts() == []
    assert warned[0].filename == __file__
    history, notes = resume(tmp_path)
    assert history.resume_state.position.step == 2 and list(history.resume_state.waiting) == ["g2"]
    assert notes[0].endswith("at least 1 episode.")


def test_they_hold_no_secret(tmp_path, monkeypatch):
    mark = "9xQplanted"
    monkeypatch.setenv("SERVICE_TOKEN", key := f"sk-{mark}-variable")

    def centred(group, *, api_key):
        return [0.0] * len(group)

    pools = {"far": {"kind": "reward", "url": f"https://user:{mark}1@rewards.invalid/{mark}2?code={mark}3"}}
    folder, _ = claim(tmp_path, advantage={"name": centred, "api_key": f"{mark}-option"}, pools=pools)
    folder.close()
    said = f"{key} is unknown to https://api.invalid/{mark}4"
    failed = replace(episode(0, 0), status="failed", reason=said, info={"used": key}, output=key, logged={key: 1.0})
    failed.turns[0].info = {"used": key}
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        journal.add_attempt(failed)
        journal.add_stop("error", said)
    start, written, stop = (entry for _, entry in read_entries(tmp_path / "journal", *FOR_PEOPLE))
    assert "rewards.invalid" in start["settings"]["pools"]["far"]["url"] and "api_key" in start["settings"]["advantage"]
    assert "<hidden:$SERVICE_TOKEN>" in written["reason"] and "<hidden:$SERVICE_TOKEN>" in stop["message"]
    assert not [path for path, data in contents(tmp_path).items() if data and mark.encode() in data]
