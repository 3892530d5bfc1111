import json
import os
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import rollwright as rw
from rollwright.cli.main import app
from rollwright.config.settings import parse_settings
from rollwright.data import read_examples
from rollwright.store.export import EPISODE_WRITERS
from rollwright.store.journal import JournalWriter
from rollwright.store.manifest import write_manifest


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_data_prints_examples_and_reports_duplicates_apart(tmp_path):
    (tmp_path / "a.csv").write_text("q;gold\nWhy?;025\nWhy?;025\n")
    result = command("data", tmp_path / "a.csv", "--messages", "q", "--target", "gold")
    example = {"q": "Why?", "gold": "025", "messages": [{"role": "user", "content": "Why?"}], "target": "025"}
    assert [json.loads(line) for line in result.stdout.splitlines()] == [example] * 2
    assert "2 examples hold 1 unique" in result.stderr
    assert "No example has a prompt" in command("data", tmp_path / "a.csv").stderr


def test_data_prints_nothing_of_a_bad_file(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n{"prompt"}\n')
    result = command("data", tmp_path / "a.jsonl")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "a.jsonl, line 2" in result.stderr


def test_data_writes_utf8_in_any_locale_and_stops_quietly_for_head(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"prompt": "\\u00e9 {n}"}}\n' for n in range(5000)))
    arguments = [sys.executable, "-m", "rollwright", "data", tmp_path / "a.jsonl"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, env=os.environ | {"PYTHONIOENCODING": "ascii"}, **pipes) as process:
        assert json.loads(process.stdout.readline())["prompt"] == "é 0"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.fixture
def run(tmp_path):
    """A run that stopped early, with whatever users put in episodes."""
    folder = tmp_path / "run"
    folder.mkdir()
    task = rw.Task("t", data=[{}], reward=len)
    write_manifest(folder, parse_settings({"model": "owner/name", "out": folder, "tasks": task}), {})
    tokens = {
        "prompt_ids": [1, 2],
        "token_ids": [3],
        "logprobs": [-0.1],
        "versions": [0],
        "top_logprobs": [[(3, -0.1)]],
    }
    turn = rw.Turn(messages=[{"role": "user", "content": "Hi"}], text="é\ud800", choice_ids=[[3]], **tokens)
    journal = JournalWriter(folder / "journal")
    shared = {"task": "t", "group": "g"}
    info = {"nan": float("nan"), None: b"\xff", "big": 2**70}
    journal.add_episode(rw.Episode(id="a", example={"x": 1}, turns=[turn], reward=1.0, info=info, **shared), "train")
    journal.add_episode(rw.Episode(id="b", example={"x": "1", "y": None}, status="failed", **shared), "train")
    journal.add_step({"step": 1}, {"a": [0.5]})
    journal.close()
    return folder


def test_episodes_are_the_same_in_jsonl_and_in_parquet(run, tmp_path):
    for name in ("new/e.jsonl", "new/e.parquet"):
        assert "Wrote 2 episodes" in command("export", run, tmp_path / name).stdout
    first, second = rows = list(map(json.loads, (tmp_path / "new/e.jsonl").read_bytes().splitlines()))
    assert first.keys() == {*rw.Episode.__struct_fields__, "answer"}
    assert (first["step"], first["answer"], first["turns"][0]["advantage"]) == (1, "é\\ud800", 0.5)
    assert first["info"] == {"nan": None, "None": "/w==", "big": 2**70}
    assert (second["example"], second["reward"]) == ({"x": "1", "y": None}, None)
    stored = pq.read_table(tmp_path / "new/e.parquet").to_pylist()
    as_json = {"example", "rewards", "info", "timeline", "images", "logged"}
    as_json |= {"messages", "tool_calls", "top_logprobs"}
    for fields in [*stored, *stored[0]["turns"]]:
        for key in fields.keys() & as_json:
            fields[key] = json.loads(fields[key])
    assert stored == rows
    assert read_examples(tmp_path / "new/e.parquet", None).examples[1] == second


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model"], "has no final model"),
        (["e.jsonl", "--split", "eval"], "has no eval episodes"),
        (["e.jsonl", "--adapter"], "Name a folder"),
        (["e.csv"], "Name a .jsonl or .parquet file"),
        (["model", "--split", "eval"], "without --split"),
    ],
)
def test_an_export_that_cannot_be_made_is_explained_and_leaves_nothing(run, tmp_path, arguments, message):
    result = command("export", run, tmp_path / arguments[0], *arguments[1:])
    assert (result.exit_code, os.listdir(tmp_path)) == (2, ["run"])
    assert message in result.stderr


def test_an_export_never_overwrites(run, tmp_path, monkeypatch):
    (run / "model").mkdir()
    (tmp_path / "e.jsonl").write_text("mine")
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("nowhere")
    monkeypatch.setitem(
        EPISODE_WRITERS, ".parquet", lambda _, draft: (draft.touch(), (tmp_path / "late.parquet").write_text("mine"))
    )
    for name in ("e.jsonl", "empty", "link", "late.parquet"):
        assert "never overwrites" in command("export", run, tmp_path / name).stderr
    assert (tmp_path / "e.jsonl").read_text() == (tmp_path / "late.parquet").read_text() == "mine"
    assert "has no adapter" in command("export", run, tmp_path / "new", "--adapter").stderr
    assert "is in the folder" in command("export", run, run / "model" / "copy").stderr


def test_a_lora_trained_on_a_csv_is_exported_merged_and_apart(tiny, tmp_path):
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    (tmp_path / "a.csv").write_text("q;gold\none;01\ntwo;02\n")
    task = rw.Task(
        "t",
        data=tmp_path / "a.csv",
        eval_data=tmp_path / "a.csv",
        columns={"messages": "q", "target": "gold"},
        reward=lambda episode: float(sum(episode.turns[0].token_ids)),
        max_tokens=4,
    )
    run = rw.train(model=tiny(), tasks=task, out=tmp_path / "run", lora=2, lr=1e-2, group_size=4)
    for arguments in (["merged"], ["apart", "--adapter"], ["e.jsonl", "--split", "eval"]):
        assert command("export", run.path, tmp_path / arguments[0], *arguments[1:]).exit_code == 0
    ids = torch.tensor([[3, 4, 5]])
    base, merged = (AutoModelForCausalLM.from_pretrained(path)(ids).logits for path in (tiny(), tmp_path / "merged"))
    torch.testing.assert_close(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "apart")(ids).logits, merged)
    assert not torch.allclose(base, merged, atol=1e-3)
    rows = map(json.loads, (tmp_path / "e.jsonl").read_bytes().splitlines())
    assert sorted((row["step"], row["example"]["target"]) for row in rows) == [
        (step, target) for step in (0, 1) for target in ("01", "02")
    ]
