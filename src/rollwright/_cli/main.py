"""The `rollwright` command. Heavy imports wait until a subcommand needs them."""

import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from rollwright._records.errors import RunError, SettingsError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"rollwright {version('rollwright')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train language agents with reinforcement learning."""


@app.command()
def train(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file of settings.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="key=value", help="Settings to change: steps=10 tasks.NAME.max_tokens=64"),
    ] = None,
) -> None:
    """Train a model on the tasks of a config file."""
    try:
        from rollwright._config.toml_file import read_config

        values = read_config(config, overrides or [])

        from rollwright._train import train as run_training

        run_training(**values)
    except SettingsError as error:
        _fail(f"Error: {error}", 2)
    except RunError as error:
        _fail(f"Error: {error}", 1)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)


def _fail(message: str, code: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(code)


def main() -> None:
    app(prog_name="rollwright")
