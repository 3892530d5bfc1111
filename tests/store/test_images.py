"""Images in the journal, in exports and on the way to a remote reward."""

import io
from contextlib import closing
from itertools import repeat

import pytest
from msgspec.structs import replace
from PIL import Image

import rollwright as rw
from model.seeing import ONE, OTHER, TALL, data_url, digest, image, qwen
from rollout.support import run, user
from rollwright.data.demonstrations import read_demonstrations
from rollwright.rollout.episode import imitate
from rollwright.store.entries import ImageIndex, Kind, read_entries
from rollwright.store.export import export_episodes
from rollwright.store.journal import JournalWriter
from rollwright.types.image_files import image_file
from tiny_vision_models import noise_image


def played(name, *files, example=None):
    async def agent(policy, example):
        messages = []
        for file in files:
            messages.append(user([image(file)]))
            messages.append((await policy.chat(messages)).message)

    return replace(run(qwen(), agent, repeat(qwen().says("a")), example), id=name, reward=1.0)


def write(folder, *episodes):
    with closing(JournalWriter(folder / "journal")) as journal:
        for episode in episodes:
            journal.add_episode(episode, "train")


def stored(folder):
    return [entry["file"] for _, entry in read_entries(folder / "journal", Kind.IMAGE)]


def test_each_image_is_stored_once_for_turns_and_examples_and_across_a_resume(tmp_path):
    unseen = noise_image(9)
    example = {"images": [{"bytes": ONE}], "url": data_url(TALL), "answer": unseen, "other": b"bytes"}
    first, second = played("a", ONE, TALL, ONE, example=example), played("b", TALL, OTHER, example=example)
    cancelled = rw.Episode(id="c", task="t", group="g", example=example, status="cancelled")
    write(tmp_path, first)
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        journal.add_episode(second, "train")
        journal.add_group("g", [first, second], [cancelled], "train", dropped=False)
        assert list(journal.replay_log()) == [journal.as_stored([first, second])] == [[first, second]]
    assert rw.Run(tmp_path).episodes() == [first, second, cancelled]
    assert stored(tmp_path) == [ONE, TALL, unseen, OTHER]
    whole = (tmp_path / "journal/000001.seg").read_bytes()
    assert whole.count(ONE) == 1 and data_url(TALL).encode() not in whole


def test_an_examples_pil_image_comes_back_as_the_file_that_the_model_saw(tmp_path):
    shot = Image.open(io.BytesIO(ONE))
    write(tmp_path, played("a", shot, example={"image": shot}))
    (episode,) = rw.Run(tmp_path).episodes()
    assert stored(tmp_path) == [episode.example["image"]] == [*episode.images.values()] == [image_file(shot).data]


@pytest.mark.parametrize("zeros", [False, True])
def test_an_image_in_a_torn_tail_is_written_again(tmp_path, zeros):
    first, second = played("a", ONE), played("b", ONE, TALL)
    write(tmp_path, first, second)
    whole = (segment := tmp_path / "journal/000001.seg").read_bytes()
    segment.write_bytes(whole[: whole.index(TALL) + 50].ljust(len(whole) * zeros, b"\0"))
    watcher = ImageIndex(tmp_path / "journal")
    assert (watcher.get(digest(ONE)), watcher.get(digest(TALL)), rw.Run(tmp_path).episodes()) == (ONE, None, [first])
    write(tmp_path, third := played("c", OTHER), second)
    assert (watcher.get(digest(TALL)), watcher.get(digest(OTHER))) == (TALL, OTHER)
    assert (stored(tmp_path), rw.Run(tmp_path).episodes()) == ([ONE, OTHER, TALL], [first, third, second])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_exported_episodes_can_be_imitated_with_their_images(tmp_path, name):
    write(tmp_path, episode := played("a", ONE, TALL, ONE))
    export_episodes(rw.Run(tmp_path), tmp_path / name, "train")
    (example,) = read_demonstrations(tmp_path / name, {}).examples
    again = run(qwen(), imitate, example=example)
    assert again.images == episode.images
    assert [(t.prompt_ids, t.images) for t in again.turns] == [(t.prompt_ids, t.images) for t in episode.turns]
