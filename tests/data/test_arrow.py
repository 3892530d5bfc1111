import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from rollout.support import template
from rollwright.data import load_data
from rollwright.types.errors import SettingsError


def row(name, parameters):
    schema = {"type": "object", "properties": parameters}
    return {
        "prompt": [{"role": "user", "content": f"Call {name}."}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
        "reward_model": {"ground_truth": "025"},
        "note": None,
    }


ROWS = [row("weather", {"city": {"type": "string"}}), row("add", {"a": {"type": "integer", "minimum": 0}})]


def prompts(examples):
    options = {"chat_template": template("qwen3"), "add_generation_prompt": True}
    return [render_jinja_template([each["messages"]], tools=each["tools"], **options)[0][0] for each in examples]


def test_tools_with_different_parameters_render_the_same_from_parquet_as_from_jsonl(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=1)
    assert "null" in json.dumps(pq.read_table(tmp_path / "a.parquet")["tools"].to_pylist())
    from_parquet, from_jsonl = load_data(tmp_path / "a.parquet"), load_data(tmp_path / "a.jsonl")
    assert from_parquet == from_jsonl
    assert prompts(from_parquet) == prompts(from_jsonl)
    assert '"city"' in prompts(from_parquet)[0]


def test_maps_become_dicts(tmp_path):
    column = pa.array([[("k", {"a": 1})]], pa.map_(pa.string(), pa.struct({"a": pa.int8(), "b": pa.int8()})))
    pq.write_table(pa.table({"m": column}), tmp_path / "a.parquet")
    assert load_data(tmp_path / "a.parquet") == [{"m": {"k": {"a": 1}}}]


def test_a_json_column_keeps_its_own_nulls(tmp_path):
    rows = [{"tools": [{"default": None}]}, {"tools": [{"minimum": 0}]}]
    dataset = datasets.Dataset.from_list(rows, features=datasets.Features({"tools": datasets.List(datasets.Json())}))
    dataset.to_parquet(tmp_path / "a.parquet")
    assert load_data(dataset) == load_data(tmp_path / "a.parquet") == rows


def test_a_data_set_is_read_like_a_list_in_any_order_and_format():
    dataset, expected = datasets.Dataset.from_list(ROWS), list(load_data(ROWS))
    for source in (dataset, dataset.with_format("pandas"), dataset.to_iterable_dataset()):
        examples = load_data(source)
        assert list(examples) == [examples[0], examples[1]] == expected
    assert load_data(dataset.select([1, 0])) == expected[::-1]


def test_a_transform_of_a_data_set_is_applied():
    dataset = datasets.Dataset.from_list([{"n": 1}]).with_transform(lambda batch: {"m": [n + 1 for n in batch["n"]]})
    assert load_data(dataset) == load_data(dataset)[:] == [{"m": 2}]


def test_a_saved_folder_is_read_and_one_of_several_splits_must_be_chosen(tmp_path):
    splits = datasets.DatasetDict({"train": datasets.Dataset.from_list(ROWS)})
    splits.save_to_disk(tmp_path / "saved")
    assert load_data(tmp_path / "saved" / "train") == load_data(ROWS)
    for source, message in ((tmp_path / "saved", "saved/train"), (splits, "choose one"), (tmp_path, "did not write")):
        with pytest.raises(SettingsError, match=message):
            load_data(source)


def test_a_name_gives_its_config_and_split_to_the_library(tmp_path, monkeypatch):
    # `datasets` reads a folder that is laid out like a repository in place of the hub's.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "owner" / "name"
    repository.mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(ROWS), repository / "a.parquet")
    config = {"config_name": "main", "data_files": [{"split": "test", "path": "a.parquet"}]}
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps([config])}\n---\n")
    assert load_data("owner/name:main:test") == load_data(ROWS)
    assert load_data("owner/name:test[1:]") == load_data(ROWS[1:])
    with pytest.raises(SettingsError, match=r"Cannot load the split 'train'.*test"):
        load_data("owner/name:train")
