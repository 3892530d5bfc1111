"""The README's program and the first task are really trained, with a tiny model and fewer steps."""

import json
import shlex

from typer.testing import CliRunner

import rollwright as rw
from docs.pages import PAGES
from rollwright.cli.main import app


def test_the_readmes_program_trains(tiny, empty_folder, monkeypatch):
    train, smaller = rw.train, {"model": tiny(), "steps": 1, "groups_per_step": 1, "group_size": 2}
    monkeypatch.setattr(rw, "train", lambda **settings: train(**settings | smaller))
    names = {"__name__": "__main__"}
    for block in PAGES["README.md"].written_in("python"):
        exec(block.compiled(), names)
    assert [episode.status for episode in names["run"].episodes()] == ["ok", "ok"]
    assert (names["run"].model_path / "config.json").is_file()


def test_the_first_task_goes_from_an_empty_folder_to_a_model(tiny, empty_folder, capsys):
    page = PAGES["first-task.md"]
    page.save_files(empty_folder)
    # `check` and the longer run would each start a model again, so test_commands.py only parses them.
    data, _, train, view, _ = (block.text for block in page.written_in("sh"))
    model = shlex.quote(f"model={tiny()}")

    def run(line, more=""):
        program, *words = shlex.split(f"{line} {more}")
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert (program, result.exit_code) == ("rollwright", 0), result.output
        return result.stdout

    assert json.loads(run(data).splitlines()[0])["target"] == "Paris"
    run(train, f"{model} steps=1")
    trained = rw.open_run("runs/cities")
    (first,) = trained.metrics()
    assert first["episodes"] == 4 * 8 and first["grad_norm"] > 0
    assert [evaluation["step"] for evaluation in trained.evaluations()] == [0, 1]
    assert {part for episode in trained.episodes() for part in episode.rewards} == {"right", "short"}
    assert "Wrote" in run(view, "--html report.html")

    _, use = page.written_in("python")
    exec(use.compiled(), {})
    assert capsys.readouterr().out.strip()
