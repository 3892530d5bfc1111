"""Several files as one task's data: lists of paths, and glob patterns."""

import json
import os
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

import rollwright as rw
from rollwright.cli.main import app
from rollwright.config.loading import read_config
from rollwright.config.settings import parse_settings
from rollwright.data import load_for_evaluation, load_for_training, load_task_data, read_examples
from rollwright.store.identity import identify
from rollwright.store.manifest import recorded_settings


@pytest.fixture(autouse=True)
def in_a_folder_with_brackets(tmp_path, monkeypatch):
    (tmp_path / "work[1]").mkdir()
    monkeypatch.chdir(tmp_path / "work[1]")


def write(name, *prompts, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps({"prompt": prompt} | columns) + "\n" for prompt in prompts))


def prompts(examples):
    return [example["messages"][0]["content"] for example in examples]


def task(data, **more):
    return rw.Task("t", data=data, reward="exact", **more)


def test_files_of_any_format_and_columns_are_read_in_the_lists_order():
    write("a.jsonl", "a", answer=1)
    Path("b.csv").write_text("Question;Solution\nb;02\n")
    verl = {"prompt": [{"role": "user", "content": "c"}], "reward_model": {"ground_truth": "3"}}
    pq.write_table(pa.Table.from_pylist([verl]), "c.parquet")
    examples = rw.load_data(("c.parquet", Path("a.jsonl"), "b.csv"))
    assert list(zip(prompts(examples), [each["target"] for each in examples], strict=True)) == [
        ("c", "3"),
        ("a", 1),
        ("b", "02"),
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("d/*.jsonl", ["10", "2", "B", "a"]),
        (Path("d/?.jsonl"), ["2", "B", "a"]),
        ("**/[ax].jsonl", ["a", "deep/x"]),
        (["d/deep/*", "d/[0-9]*"], ["deep/x", "10", "2"]),
        ("[a].jsonl", ["literal"]),
    ],
)
def test_a_patterns_matches_are_sorted_and_a_real_name_is_no_pattern(source, expected):
    for name in ("a", "2", "deep/x", "B", ".hidden", "10"):
        write(f"d/{name}.jsonl", name)
    if expected == ["literal"]:
        write("[a].jsonl", "literal")
        write("a.jsonl", "matched")
    assert prompts(rw.load_data(source)) == expected


def test_a_saved_data_set_may_be_among_the_files():
    import datasets

    write("a.jsonl", "a")
    datasets.Dataset.from_list([{"prompt": "b"}, {"prompt": ""}]).save_to_disk("saved")
    with pytest.warns(UserWarning, match="no prompt in 1 of 3 examples. The first: .*/saved, index 1"):
        assert [each["prompt"] for each in rw.load_data(["a.jsonl", "saved"])] == ["a", "b", ""]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (["good.jsonl", "bad.jsonl"], r"/bad.jsonl, line 2 is not valid JSON"),
        (["good.jsonl", "blank.jsonl"], r"/blank.jsonl, line 1 has no prompt"),
        (["bad.jsonl", "gone.jsonl"], r"/gone.jsonl does not exist"),
        (["bad.jsonl", "gone-*.jsonl"], r"The pattern .*/gone-\*.jsonl matches no file"),
        (".", r'or several with a pattern such as ".*/\*.parquet"'),
        ("gone/*", r"The pattern .*/gone/\* matches no file"),
        (["good.jsonl", "./good.jsonl"], "/good.jsonl is named twice"),
        (["good.jsonl", "g*.jsonl"], r"/good.jsonl is named twice, the second time by 'g\*.jsonl'"),
        (["good.jsonl", "link.jsonl"], "/link.jsonl is the same file as .*/good.jsonl"),
        ("empty-*.jsonl", r"empty-\*.jsonl is empty"),
        (["What is 2*2?", "Why?"], r"lists 'What is 2\*2\?', which is not a dict, and names no file"),
        (["What is 2*2?"], "which is not a dict, and names no file"),
        (["good.jsonl", ""], "lists '', which is not a dict"),
        (iter([Path("good.jsonl")]), "is the path good.jsonl. Give files as a list"),
    ],
)
def test_a_mistake_names_its_file(source, message):
    write("good.jsonl", "a", "b", "c")
    write("blank.jsonl", "")
    write("empty-1.jsonl")
    write("empty-2.jsonl")
    Path("bad.jsonl").write_text('{"prompt": "d"}\n{"prompt"}\n')
    Path("link.jsonl").symlink_to("good.jsonl")
    with pytest.raises(rw.SettingsError, match=message):
        load_task_data(task(source))


def test_reports_count_within_each_file():
    write("a.jsonl", "a", "b")
    write("b.jsonl")
    write("c.jsonl", "c", "d", "b")
    write("test-1.jsonl", "x")
    write("test-2.jsonl", "y", "d")
    both = task("?.jsonl", eval_data="test-*.jsonl")
    (data,) = load_for_training([both])
    empty, duplicates, overlap = (note.replace(f"{os.getcwd()}/", "") for note in data.notes)
    assert "b.jsonl has no examples" in empty
    assert "Example 3 of c.jsonl repeats example 2 of a.jsonl" in duplicates
    assert data.left_out == {2} and "The first is example 2 of test-2.jsonl" in overlap
    (evaluated,) = load_for_evaluation([both], None)
    assert prompts(evaluated.held_out) == ["x", "y"]
    assert evaluated.held_out.place(1) == f"example 1 of {os.path.abspath('test-2.jsonl')}"


def test_an_image_is_found_beside_its_own_file():
    for folder in ("red", "blue"):
        write(f"{folder}/rows.jsonl", "a", image="it.png")
        Image.new("RGB", (4, 4), folder).save(f"{folder}/it.png")
    found = [each["messages"][0]["content"][0]["image"] for each in rw.load_data("*/rows.jsonl")]
    assert found == [os.path.abspath("blue/it.png"), os.path.abspath("red/it.png")]


def test_the_data_command_takes_files_and_patterns():
    for name in ("a-1", "a-2", "b"):
        write(f"{name}.jsonl", name)
    result = CliRunner().invoke(app, ["data", "b.jsonl", "a-*.jsonl"])
    assert prompts(map(json.loads, result.stdout.splitlines())) == ["b", "a-1", "a-2"]


def test_a_warm_start_reads_several_files():
    write("a.jsonl", "a", completion="1")
    write("b.jsonl", "b", completion="2")
    examples = load_task_data(rw.Task("t", "imitate", data="*.jsonl")).train
    assert [each["conversations"][0]["messages"][-1]["content"] for each in examples] == ["1", "2"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ["there b", "there 1", "there 2"]),
        (['tasks.t.data=["b.jsonl", "a-*.jsonl"]'], ["here b", "here 1", "here 2"]),
        (["tasks.t.data=[a-2.jsonl, b.jsonl]"], ["here 2", "here b"]),
        (["tasks.t.data=[ab]*.jsonl"], ["here 1", "here 2", "here b"]),
        (["tasks.t.data.0=b.jsonl"], ["here b", "there 1", "there 2"]),
    ],
)
def test_paths_are_from_the_config_file_and_those_of_overrides_from_here(overrides, expected):
    for folder, word in ((".", "here"), ("conf[ab]", "there")):
        for name in ("a-1", "a-2", "b"):
            write(f"{folder}/{name}.jsonl", f"{word} {name[-1]}")
    Path("conf[ab]/run.toml").write_text('[[tasks]]\nname = "t"\ndata = ["b.jsonl", "a-*.jsonl"]')
    (values,) = read_config("conf[ab]/run.toml", overrides)["tasks"]
    assert prompts(rw.load_data(values["data"])) == expected


def test_a_run_is_known_by_its_examples_and_their_order_not_by_its_files():
    def identity(data):
        settings = parse_settings({"model": "owner/name", "out": "run", "tasks": task(data)})
        return identify(settings, load_for_training(settings.tasks))

    write("whole.jsonl", "a", "b")
    write("part-1.jsonl", "a")
    write("part-2.jsonl", "b")
    settings = parse_settings({"model": "owner/name", "out": "run", "tasks": task(["whole.jsonl", Path("b.csv")])})
    assert recorded_settings(settings)["tasks"][0]["data"] == ["whole.jsonl", "b.csv"]
    first = identity("part-*.jsonl")
    assert first == identity("whole.jsonl") != identity(["part-2.jsonl", "part-1.jsonl"])
    write("part-3.jsonl", "c")
    assert identity("part-*.jsonl") != first


def test_shards_take_neither_memory_nor_open_files():
    for shard in range(100):
        write(f"{shard}.jsonl", *(f"{shard} {row} {'x' * 10_000}" for row in range(10)))
    read_examples("1*.jsonl", None)  # Imports what it needs.
    before = len(os.listdir("/dev/fd"))
    tracemalloc.start()
    try:
        examples = rw.load_data("*.jsonl")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(examples) == 1000 and peak < 3e6  # The rows are 10 MB.
    assert len(os.listdir("/dev/fd")) <= before + 1
