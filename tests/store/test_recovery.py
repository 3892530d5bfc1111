import io
import itertools
import os
import shutil
from contextlib import closing

import pytest
from PIL import Image

from dying_disk import killed_after
from rollwright.store.checkpoints import Checkpoints
from rollwright.store.entries import Kind
from rollwright.store.journal import JournalWriter
from rollwright.store.run import open_run
from rollwright.store.segments import SegmentReader, SegmentWriter, read_frames
from rollwright.types.episode import Episode
from rollwright.types.errors import RunError
from store.folders import assert_refused, attempt, claim, contents

HEADER_BYTES = 17


def frames(path):
    with closing(SegmentReader(path / "journal")) as reader:
        return [frame for frame, _ in reader.after(None, set(Kind))]


def of_kind(path, kind):
    return [frame for frame in frames(path) if frame.kind == kind]


def flip(path, frame, place=0):
    """`place` counts from the start of the payload."""
    segment = path / f"journal/{frame.segment:06d}.seg"
    data = bytearray(segment.read_bytes())
    data[frame.offset + place] ^= 0x04
    segment.write_bytes(data)


def save_checkpoints(path, *steps):
    checkpoints = Checkpoints(path / "checkpoints", keep=9)
    for step in steps:
        (checkpoints.draft(step) / "weights").write_text(str(step))
        checkpoints.seal(step, {})


def finish(path, step):
    (path / "model").mkdir()
    (path / "model/weights").write_text(str(step))
    with closing(JournalWriter(path / "journal")) as journal:
        journal.add_end(step)


def split_into_segments(path):
    entries = list(read_frames(path / "journal"))
    shutil.rmtree(path / "journal")
    with closing(SegmentWriter(path / "journal", segment_bytes=1)) as writer:
        for entry in entries:
            writer.append(*entry)


def resume(path, **changes):
    folder, history = claim(path, **changes)
    folder.close()
    return history, folder.notes


def test_readers_give_what_comes_before_a_flipped_bit_in_any_byte_and_change_nothing(tmp_path):
    attempt(tmp_path, steps=2)
    run, written = open_run(tmp_path), frames(tmp_path)
    for number, frame in enumerate(written):
        kinds = [earlier.kind for earlier in written[:number]]
        for place in [*range(-HEADER_BYTES, 1), frame.length - 1]:
            flip(tmp_path, frame, place)
            before = contents(tmp_path)
            with pytest.warns(RuntimeWarning, match=f"byte {frame.offset - HEADER_BYTES} of .*000001.seg"):
                assert run.metrics() == [{"step": 1}, {"step": 2}][: kinds.count(Kind.STEP)]
                assert len(run.episodes()) == kinds.count(Kind.TRAIN_EPISODE)
                assert run.evaluations() == []
            assert contents(tmp_path) == before
            flip(tmp_path, frame, place)


@pytest.mark.parametrize(
    ("kind", "index", "place", "steps_left", "lost"),
    [
        (Kind.TRAIN_EPISODE, 3, 5, 3, "at least 1 episode."),
        (Kind.STEP, 2, 5, 2, "at least 1 episode, 1 step."),
        (Kind.BATCH, 2, -12, 2, "at least 1 episode, 1 step."),
        (Kind.TRAIN_EPISODE, 0, 5, 0, "at least 4 episodes, 3 steps."),
    ],
)
def test_a_resume_sets_the_damaged_end_aside_and_says_what_was_lost(tmp_path, kind, index, place, steps_left, lost):
    attempt(tmp_path, steps=3)
    frame = of_kind(tmp_path, kind)[index]
    flip(tmp_path, frame, place)
    damaged, start = (tmp_path / "journal/000001.seg").read_bytes(), frame.offset - HEADER_BYTES
    assert_refused(tmp_path, tmp_path, "`seed`", seed=1)
    history, (note,) = resume(tmp_path)
    assert history.resume_state.position.step == len(open_run(tmp_path).metrics()) == steps_left
    assert f"after step {steps_left}" in note and note.endswith(f"damaged-1: {lost}")
    assert (tmp_path / "journal/000001.seg").read_bytes().startswith(damaged[:start])
    assert (tmp_path / f"damaged-1/000001.seg.from-{start}").read_bytes() == damaged[start:]
    assert resume(tmp_path)[1] == []


@pytest.mark.parametrize("damage", ["flipped", "missing segment", "short segment", "an older copy"])
def test_weights_that_are_newer_than_the_surviving_journal_are_set_aside_with_it(tmp_path, damage):
    attempt(tmp_path, steps=4)
    save_checkpoints(tmp_path, 2, 4)
    finish(tmp_path, 4)
    split_into_segments(tmp_path)
    frame = of_kind(tmp_path, Kind.STEP)[2]
    segment = tmp_path / f"journal/{frame.segment:06d}.seg"
    match damage:
        case "flipped":
            flip(tmp_path, frame)
        case "missing segment":
            segment.unlink()
        case "short segment":
            os.truncate(segment, 20)
        case "an older copy":
            for later in [path for path in segment.parent.iterdir() if path >= segment]:
                later.unlink()
    history, (note,) = resume(tmp_path)
    assert (history.resume_state.position.step, history.resume_state.unfinished[0].step, history.ended) == (2, 3, None)
    assert "model/, step-000004/" in note
    assert os.listdir(tmp_path / "checkpoints") == ["step-000002"] and not (tmp_path / "model").exists()
    assert [(tmp_path / "damaged-1" / name / "weights").read_text() for name in ("model", "step-000004")] == ["4", "4"]
    assert len(open_run(tmp_path).metrics()) == 2


def test_a_kill_while_the_end_is_set_aside_loses_nothing_more(tmp_path):
    attempt(start := tmp_path / "start", steps=3)
    save_checkpoints(start, 1, 3)
    split_into_segments(start)
    flip(start, of_kind(start, Kind.STEP)[1])
    segments = {path.read_bytes() for path in (start / "journal").iterdir()}
    for changes in itertools.count():
        path = shutil.copytree(start, tmp_path / str(changes))
        with killed_after(changes) as fuse:
            resume(path)
        assert resume(path)[0].resume_state.position.step == 1
        assert os.listdir(path / "checkpoints") == ["step-000001"]
        kept = b"".join(file.read_bytes() for file in path.rglob("*.seg*"))
        assert all(segment in kept for segment in segments)
        if not fuse.blown:
            break
    assert changes > 5


def test_damage_far_from_the_end_is_refused_and_the_way_out_works(tmp_path):
    attempt(run := tmp_path / "run", steps=14)
    save_checkpoints(run, 14)
    finish(run, 14)
    flip(run, of_kind(run, Kind.STEP)[3])
    before = contents(run)
    with pytest.raises(RunError, match=r"whole only up to step 3.*reached step 14.*Restore.*move .*checkpoints"):
        resume(run, steps=20)
    assert contents(run) == before
    (run / "checkpoints").rename(tmp_path / "kept")
    assert resume(run, steps=20)[0].resume_state.position.step == 3
    assert (run / "damaged-1/model/weights").read_text() == "14"


def test_episodes_before_the_damage_keep_their_images(tmp_path):
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), "PNG")
    attempt(tmp_path, steps=1)
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        for name, images in (("seen", {"a" * 64: file.getvalue()}), ("lost", {}), ("also lost", {})):
            journal.add_episode(Episode(id=name, task="qa", example={}, group="g9", images=images), "train")
    flip(tmp_path, of_kind(tmp_path, Kind.TRAIN_EPISODE)[-2], -HEADER_BYTES)
    (episode,) = resume(tmp_path)[0].resume_state.waiting["g9"].episodes
    assert episode.images == {"a" * 64: file.getvalue()}


def test_an_entry_that_a_kill_cut_short_is_no_damage(tmp_path):
    attempt(tmp_path, steps=1)
    os.truncate(tmp_path / "journal/000001.seg", frames(tmp_path)[-1].offset + 3)
    history, notes = resume(tmp_path)
    assert (history.resume_state.position.step, notes, list(tmp_path.glob("damaged-*"))) == (1, [], [])
