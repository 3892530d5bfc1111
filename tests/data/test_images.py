"""Images in data files, as verl, TRL and `datasets` keep them."""

import io
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

import rollwright as rw
from model.seeing import ONE, OTHER, TALL, data_url, image, text
from rollout.support import user
from rollwright.cli.main import app
from rollwright.config.settings import parse_settings
from rollwright.data import load_task_data, read_examples
from rollwright.store.identity import identify

SYSTEM, EMPTY = {"role": "system", "content": "s"}, {"type": "image"}
SHAPES = {
    "verl": (
        {"prompt": [SYSTEM, user("<image>a<image>")], "images": [{"bytes": ONE, "path": "1.png"}, {"bytes": TALL}]},
        [SYSTEM, user([image(ONE), text("a"), image(TALL)])],
    ),
    "marker in text": ({"problem": "a <image>", "Images": [ONE]}, [user([text("a "), image(ONE)])]),
    "trl strings": (
        {"prompt": [SYSTEM, user("a"), user("b")], "images": [ONE, TALL]},
        [SYSTEM, user([image(ONE), image(TALL), text("a")]), user("b")],
    ),
    "trl parts": (
        {"prompt": [user([text("<image>"), EMPTY])], "image": {"bytes": ONE}},
        [user([text("<image>"), image(ONE)])],
    ),
    "data url": ({"prompt": "a", "image": data_url(ONE)}, [user([image(data_url(ONE)), text("a")])]),
    "no images": ({"prompt": "a <image>", "images": [], "image": None}, [user("a <image>")]),
    "a container": ({"prompt": "docker run <image>", "image": "python:3.11"}, [user("docker run <image>")]),
}


def printed(path):
    return CliRunner().invoke(app, ["data", str(path)])


def identity(data):
    settings = parse_settings({"model": "owner/name", "out": "out", "tasks": rw.Task("t", data=data, reward=len)})
    return identify(settings, [load_task_data(settings.tasks[0])])["tasks.t.data"]


@pytest.mark.parametrize(("row", "messages"), SHAPES.values(), ids=SHAPES)
def test_images_take_their_places_in_the_messages(row, messages, tmp_path):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    for source in ([row], tmp_path / "a.parquet"):
        (example,) = rw.load_data(source)
        assert example["messages"] == messages
        assert rw.load_data([example]) == [example]


def test_paths_are_relative_to_the_data_file_which_may_move_with_them(tmp_path):
    (folder := tmp_path / "data" / "shots").mkdir(parents=True)
    (folder / "a.png").write_bytes(ONE)
    rows = [{"prompt": "a", "image": "shots/a.png"}, {"messages": [user([image("shots/a.png"), text("a")])]}]
    (folder.parent / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder.parent / "a.csv").write_text("prompt,images\na,shots/a.png\na,['shots/a.png']\n")
    for name in ("a.jsonl", "a.csv"):
        examples = read_examples(folder.parent / name, None).examples
        assert [each["messages"] for each in examples] == [[user([image(str(folder / "a.png")), text("a")])]] * 2
    before = identity(folder.parent / "a.jsonl")
    shutil.move(folder.parent, tmp_path / "moved")
    assert identity(tmp_path / "moved/a.jsonl") == before
    (tmp_path / "moved/shots/a.png").write_bytes(OTHER)
    assert identity(tmp_path / "moved/a.jsonl") != before


def test_a_data_sets_pil_images_are_told_apart_by_their_pixels():
    import datasets

    def dataset(*files):
        rows = [{"prompt": "a", "image": {"bytes": file, "path": None}} for file in files]
        return datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())

    reading = read_examples(dataset(ONE, OTHER, TALL, OTHER), None, needs_prompts=True)
    assert (
        reading.examples[1]["messages"][0]["content"][0]["image"].tobytes() == Image.open(io.BytesIO(OTHER)).tobytes()
    )
    assert "4 examples hold 3 unique prompt(s). Example 4 repeats example 2" in reading.notes[0]
    assert identity(dataset(ONE)) == identity(dataset(ONE)) != identity(dataset(OTHER))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "<image><image>", "images": ["a.png"]}, "has 1 image.* places for 2"),
        ({"prompt": "a", "image": "absent.png"}, "'absent.png' cannot be read"),
        ({"prompt": "a", "image": "https://example.invalid/a"}, "none is ever fetched"),
        ({"prompt": "a", "image": "bad.png"}, "is not a PNG"),
        ({"prompt": [user([EMPTY])]}, "is missing"),
    ],
)
def test_a_row_whose_image_cannot_be_shown_is_named_at_the_start(row, cause, tmp_path):
    (tmp_path / "bad.png").write_text("<html>")
    (tmp_path / "a.jsonl").write_text(f'{{"prompt": "fine"}}\n{json.dumps(row)}')
    with pytest.raises(rw.SettingsError, match=rf"a\.jsonl, line 2.*{cause}"):
        load_task_data(rw.Task("t", data=tmp_path / "a.jsonl", reward=len))
    assert "a.jsonl, line 2" in printed(tmp_path / "a.jsonl").stderr


def test_the_data_command_describes_images(tmp_path):
    pq.write_table(pa.Table.from_pylist([{"prompt": "a", "image": TALL}]), tmp_path / "a.parquet")
    shown = "<PNG image of 16x48>"
    expected = {"prompt": "a", "image": shown, "messages": [user([image(shown), text("a")])]}
    assert json.loads(printed(tmp_path / "a.parquet").stdout) == expected
