"""What the viewer reads from a journal, against `Run` and against what was written."""

import shutil
from contextlib import closing

import pytest

import rollwright as rw
from monitor.journals import (
    TOKENIZER,
    add_step,
    episode,
    new_run,
    picture,
    run_of,
    seeing,
    writing,
)
from monitor.long_episodes import ids, listed, read, shown, tokens_of
from rollwright.monitor.viewer import follower, listing
from rollwright.monitor.viewer.run import Seen
from rollwright.store.segments import SegmentReader, SegmentWriter, read_frames
from rollwright.types.episode import Episode


def test_a_reader_goes_on_from_any_frame_across_segments(tmp_path):
    with closing(SegmentWriter(tmp_path, segment_bytes=60)) as writer:
        for number in range(12):
            writer.append(number % 3, bytes([number]) * number)
    entries = list(read_frames(tmp_path))
    with closing(SegmentReader(tmp_path)) as reader:
        frames = [None, *(frame for frame, _ in reader.after(None, (0, 1, 2)))]
        assert frames[-1].segment > 2
        for place, frame in enumerate(frames):
            expected = [payload for kind, payload in entries[place:] if kind]
            assert [payload for _, payload in reader.after(frame, (1, 2))] == expected


def test_episodes_agree_with_the_run_even_when_read_one_entry_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "SLICE_SECONDS", -1)
    monkeypatch.setattr(listing, "SLICE_SECONDS", -1)
    path = run_of(tmp_path / "run", 3)
    with writing(path) as journal:
        journal.add_episode(judged := episode("g9", 0), "train")
        judged.reward, judged.rewards, judged.status = 7.0, {"judge": 7.0}, "filtered"
        unplayed = Episode(id="g9.1", group="g9", task="maths", example={}, status="cancelled", reason="a spare")
        journal.add_group("g9", [judged], [unplayed], "train", dropped=False)
        journal.add_episode(episode("eval3-0", 0, step=3), "eval")
        journal.add_evaluation({"step": 3, "reward": 0.5})
    run, oracle = read(path), rw.open_run(path)
    assert (run.curves.steps, run.curves.evaluations) == (oracle.metrics(), oracle.evaluations())
    for split in ("train", "eval"):
        episodes = oracle.episodes(split)
        assert ids(run, split=split, order="oldest") == [each.id for each in episodes]
        for each in episodes:
            seen = shown(run, each.id)
            for key in ("status", "reward", "rewards", "step"):
                assert seen[key] == getattr(each, key)
            assert (seen["reason"], dict(seen["example"])) == (each.reason or "", each.example)
            assert ["".join(turn["texts"]) for turn in tokens_of(run, each.id)] == [turn.text for turn in each.turns]
            assert [turn["advantage"] for turn in seen["turns"]] == [turn.advantage for turn in each.turns]


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("lost", [8, 40, "most of the header"])
def test_a_torn_last_entry_is_passed_over_and_the_resumed_run_is_followed(tmp_path, lost, zeros):
    path = run_of(tmp_path / "run", 1)
    segment = path / "journal/000001.seg"
    whole = segment.stat().st_size
    with writing(path) as journal:
        journal.add_episode(episode("g7", 0), "train")
    data = segment.read_bytes()
    kept = data[: whole + 5] if isinstance(lost, str) else data[:-lost]
    segment.write_bytes(kept.ljust(len(data), b"\0") if zeros else kept)
    run = read(path)
    assert (len(ids(run)), run.curves.error, run.index.error) == (4, None, None)
    with writing(path) as journal:
        add_step(journal, 2)
    assert (run.indexed()["error"], len(ids(run))) == (None, 8)
    assert run.news(Seen())["steps"] == rw.open_run(path).metrics()


def test_a_journal_that_was_replaced_is_read_again(tmp_path):
    path = run_of(tmp_path / "run", 3)
    run = read(path)
    seen = Seen(run.news(Seen())["reading"], steps=3)
    shutil.rmtree(path / "journal")
    assert run.news(seen)["steps"] == []
    with writing(path) as journal:
        add_step(journal, 1, loss=5.0)
    assert [step["loss"] for step in run.news(seen)["steps"]] == [5.0]
    run.indexed()
    assert len(ids(run)) == 4


def test_a_new_run_that_ends_in_the_same_entry_at_the_same_place_is_read_again(tmp_path):
    def write(loss):
        with writing(new_run(tmp_path / "run")) as journal:
            journal.add_step({"step": 1, "loss": loss}, {})
            journal.add_end(1)

    write(0.5)
    run = read(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    write(0.25)
    assert run.news(Seen())["steps"] == [{"step": 1, "loss": 0.25}]


def test_damage_is_reported_and_what_came_before_it_is_shown(tmp_path):
    path = run_of(tmp_path / "run", 3)
    segment = path / "journal/000001.seg"
    segment.write_bytes(segment.read_bytes().replace(b"answer 2-0", b"answer 2-X"))
    run = read(path)
    assert "The journal is damaged" in run.indexed()["error"]
    assert ids(run, order="oldest") == ["g1.0", "g1.1", "g1.2", "g1.3"]


def test_entries_of_an_unknown_kind_are_passed_over(tmp_path):
    path = run_of(tmp_path / "run", 1)
    with closing(SegmentWriter(path / "journal")) as writer:
        writer.append(200, b"from a later version")
    with writing(path) as journal:
        add_step(journal, 2)
    run = read(path)
    assert (len(run.curves.steps), len(ids(run))) == (2, 8)


def test_filters_and_orders_pick_episodes_over_several_pages(tmp_path):
    run = read(run_of(tmp_path / "run", 30))
    assert len(set(ids(run))) == 120
    assert ids(run, step=7) == ["g7.3", "g7.2", "g7.1", "g7.0"]
    assert {row["task"] for row in listed(run, task="code")} == {"code"}
    assert ids(run, status="failed") == []
    assert [row["reward"] for row in listed(run, order="best")] == [1] * 60 + [0] * 60
    assert [row["reward"] for row in listed(run, order="worst")] == [0] * 60 + [1] * 60


@pytest.mark.parametrize(
    ("text", "found"),
    [("ÉCOLE", [0]), ("日本", [1]), ("needle", [2]), ("TOOL'S RES", [0, 1, 2, 3]), ("g1.3", [3]), ("logprobs", [])],
)
def test_search_finds_text_in_any_case_and_no_names_of_fields(tmp_path, text, found):
    with writing(path := new_run(tmp_path / "run")) as journal:
        answers = ["une École", "in 日本", "a lone \ud800 Needle", "nothing"]
        add_step(journal, 1, [episode("g1", index, answer) for index, answer in enumerate(answers)])
    assert ids(read(path), text=text, order="oldest") == [f"g1.{index}" for index in found]


def test_search_reads_the_text_beside_an_image_and_not_its_digest(tmp_path):
    with writing(path := new_run(tmp_path / "run")) as journal:
        add_step(journal, 1, [shown := seeing("g1", 0, picture("red"))])
    run, [digest] = read(path), shown.images
    assert [ids(run, text=text) for text in ("the screen", digest[:8], "image", "text")] == [["g1.0"], [], [], []]


def test_a_character_of_several_tokens_goes_with_the_last(tmp_path):
    with writing(path := new_run(tmp_path / "run")) as journal:
        add_step(journal, 1, [episode("g1", 0, "a日")])
    assert tokens_of(read(path), "g1.0")[1]["texts"] == ["a", "", "", "日"]


def test_without_its_own_tokenizer_a_run_uses_the_models_or_plain_text(tmp_path):
    run = read(run_of(tmp_path / "run", 1, tokenizer=False, model=str(tmp_path)))
    assert (tokens_of(run, "g1.0"), shown(run, "g1.0")["turns"][0]["reply"]["parts"]) == (None, ["look"])
    TOKENIZER.save(str(tmp_path / "tokenizer.json"))
    assert tokens_of(run, "g1.0")[0]["texts"] == list("look")
