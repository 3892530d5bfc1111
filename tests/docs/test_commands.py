"""The pages' command lines, in blocks and in the text. They are parsed here, and test_walks.py runs some."""

import re
import shlex
import tomllib

import pytest
import typer.main

from docs.pages import PAGES, ROOT
from rollwright.cli.main import app
from rollwright.config.loading import read_config
from rollwright.config.settings import parse_settings
from rollwright.types.errors import SettingsError

COMMANDS = typer.main.get_command(app).commands


def lines_of(page):
    blocks = page.written_in("", "sh", "console")
    return [*page.spans, *(line for block in blocks for line in block.text.replace("\\\n", " ").splitlines())]


def found(pattern):
    """On any page, each once."""
    return sorted({each for page in PAGES.values() for line in lines_of(page) for each in re.findall(pattern, line)})


def parse(line):
    # A synopsis has its optional parts in brackets.
    line = re.sub(r"\[(--[^\]]+)\]", r"\1", line.replace("[key=value ...]", "")).replace("CONFIG", "run.toml")
    name, *words = shlex.split(line, comments=True)
    command = COMMANDS[name]
    if words:  # Otherwise the text only names the command.
        given = command.make_context(name, words).params
        if "overrides" in given:
            parse_settings(read_config(given.get("config", "run.toml"), given["overrides"] or ()))


@pytest.mark.parametrize("line", found(r"(?:^|\$ |-- )rollwright ([a-z].*)"))
def test_the_command_takes_the_line_and_its_overrides_are_valid_settings(line, readers_folder):
    parse(line)


def test_a_wrong_option_or_override_is_found(readers_folder):
    with pytest.raises(Exception, match="No such option"):
        parse("view runs/a --htm report.html")
    with pytest.raises(SettingsError, match="Unknown setting"):
        parse("train run.toml step=3")


def test_the_scripts_targets_and_extras_that_are_named_exist():
    scripts = found(r"\b(?:examples|benchmarks|(?<!/)tests|docs)/[\w/-]+\.(?:py|toml|sh)\b")
    assert scripts and [name for name in scripts if not (ROOT / name).is_file()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {"demo"} <= set(found(r"^make ([\w-]+)")) <= set(targets)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = {name for names in found(r"pip install '(?:\.|rollwright)\[(.+)\]'") for name in names.split(",")}
    assert {"browser"} <= named <= set(extras)
