import subprocess
import sys
from types import SimpleNamespace

import pytest

from rollwright.cli.main import main
from rollwright.types.errors import RunError, SettingsError


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.toml").write_text("epochs = 2\nseed = 1")

    def command(*arguments, train=None):
        monkeypatch.setitem(sys.modules, "rollwright.driver.training", SimpleNamespace(run_training=train))
        monkeypatch.setattr(sys, "argv", ["rollwright", *arguments])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code

    return command


def test_train_gets_the_file_with_its_overrides(command):
    calls = []
    assert command("train", "run.toml", "steps=3", "lr=1e-5", train=lambda values, _: calls.append(values)) == 0
    assert calls == [{"seed": 1, "steps": 3, "lr": 1e-5}]


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (SettingsError("a [bold]typo"), 2, "Error: a [bold]typo\n"),
        (RunError("it broke"), 1, "Error: it broke\n"),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
    ],
)
def test_an_expected_failure_is_one_message_and_an_exit_code(command, capsys, error, code, message):
    def train(*_):
        raise error

    assert command("train", "run.toml", train=train) == code
    assert capsys.readouterr() == ("", message)


def test_a_missing_config_file_is_named(command, capsys):
    assert command("train", "nowhere.toml") == 2
    assert "nowhere.toml: No such file" in capsys.readouterr().err


def test_the_version_is_shown(command, capsys):
    assert command("--version") == 0
    assert capsys.readouterr().out.startswith("rollwright 0.")


def test_the_module_gives_help_and_imports_nothing_heavy():
    arguments = [sys.executable, "-X", "importtime", "-m", "rollwright", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=60)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "train" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "pydantic", "pyarrow", "aiohttp", "PIL"}


def test_check_refuses_an_algorithm_that_train_would_before_it_loads_a_model(command, tmp_path, capsys):
    task = "[[tasks]]\nname = 't'\ndata = 'absent.jsonl'\nreward = 'exact'"
    (tmp_path / "run.toml").write_text(f"model = 'absent'\nepochs = 1\ngroup_filter = 'dapo'\n{task}")
    assert command("check", "run.toml") == 2
    assert "a filter leaves some out" in capsys.readouterr().err
    assert command("check", "run.toml", "group_filter=", "optimizer=absent.py:Lion") == 2
    assert "`optimizer`" in capsys.readouterr().err
