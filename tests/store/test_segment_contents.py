"""A closed segment's table of contents spares a reader the walk through it, and never changes what is read."""

import os
import shutil
from contextlib import closing

import pytest

from rollwright.store.segments import JournalDamaged, SegmentReader, SegmentWriter, read_frames, replace_segment

RARE, COMMON = 1, 2


def write(folder, kinds, letter=b"a"):
    """Ten frames fill a segment."""
    with closing(SegmentWriter(folder, segment_bytes=10 * (17 + 20))) as writer:
        for number, kind in enumerate(kinds):
            writer.append(kind, letter * 18 + b"%02d" % number)


def rare(folder):
    with closing(SegmentReader(folder)) as reader:
        return [payload for _, payload in reader.after(None, {RARE})]


def oracle(folder):
    return [payload for kind, payload in read_frames(folder) if kind == RARE]


def count_reads(folder, monkeypatch):
    reads, pread = [], os.pread
    with monkeypatch.context() as patch:
        patch.setattr(os, "pread", lambda *arguments: reads.append(arguments) or pread(*arguments))
        found = rare(folder)
    assert found == oracle(folder)
    return len(reads)


@pytest.fixture
def folder(tmp_path):
    """Three closed segments, the second of which two writers wrote, and one frame in the fourth."""
    kinds = [RARE, *[COMMON] * 9] * 3 + [COMMON]
    write(tmp_path, kinds[:15])
    write(tmp_path, kinds[15:], b"b")
    return tmp_path


def test_of_a_closed_segment_only_the_wanted_frames_and_the_last_header_are_read(folder, monkeypatch):
    assert count_reads(folder, monkeypatch) == 3 * 2 + 1
    replace_segment(folder, 2, [(COMMON, b"x")] * 50 + [(RARE, b"y")])
    assert count_reads(folder, monkeypatch) == 3 * 2 + 1


@pytest.mark.parametrize("harm", ["removed", "emptied", "cut", "zeroed", "flipped", "another's"])
def test_a_table_that_does_not_fit_is_ignored(folder, harm):
    table = folder / "000002.toc"
    data = table.read_bytes()
    harmed = {"emptied": b"", "cut": data[:-13], "zeroed": bytes(len(data)), "flipped": bytes([COMMON]) + data[1:]}
    table.write_bytes(harmed.get(harm, (folder / "000001.toc").read_bytes()))
    if harm == "removed":
        table.unlink()
    assert rare(folder) == oracle(folder) and len(rare(folder)) == 3


def test_a_table_that_fits_and_is_wrong_cannot_mislead_a_resume_about_its_images(folder, tmp_path_factory):
    write(other := tmp_path_factory.mktemp("other"), [COMMON] * 11)
    shutil.copy(other / "000001.toc", folder)
    assert len(rare(folder)) == 2, "The table fits."
    with closing(SegmentReader(folder)) as reader:
        assert [head for _, head in reader.after(None, {RARE}, head=20)] == oracle(folder)


def test_a_segment_that_is_written_again_does_not_keep_its_old_table(folder):
    for number in (3, 4):
        (folder / f"00000{number}.seg").unlink()
    os.truncate(folder / "000002.seg", 0)
    write(folder, [COMMON] * 5)
    assert not (folder / "000002.toc").exists()
    write(folder, [RARE] * 16)
    assert rare(folder) == oracle(folder) and len(rare(folder)) == 17


@pytest.mark.parametrize("harm", ["flipped", "cut"])
def test_damage_is_still_found(folder, harm):
    segment = folder / "000002.seg"
    data = segment.read_bytes()
    segment.write_bytes(data[:-1] if harm == "cut" else data.replace(b"a10", b"a1X"))
    with pytest.raises(JournalDamaged):
        rare(folder)
