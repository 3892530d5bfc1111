"""The `rollwright` command. Heavy imports wait until a subcommand needs them."""

import functools
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from rollwright.cli.commands import check, data, evaluate, export, plan, serve, train, view
from rollwright.types.errors import RunError, SettingsError
from rollwright.utils.redaction import without_secrets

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
    """Train language and vision agents with reinforcement learning."""


def _register(name: str, command: Callable[..., None]) -> None:
    """Every command ends a mistake or a stopped run in one message, with no traceback."""

    @app.command(name)
    @functools.wraps(command)
    def guarded(**arguments: object) -> None:
        try:
            command(**arguments)
        except SettingsError as error:
            _fail(f"Error: {error}", 2)
        except RunError as error:
            _fail(f"Error: {error}", 1)
        except KeyboardInterrupt:
            _fail("Interrupted.", 130)


_register("train", train)
_register("eval", evaluate)
_register("check", check)
_register("data", data)
_register("serve", serve)
_register("view", view)
_register("plan", plan)
_register("export", export)


def _fail(message: str, code: int) -> NoReturn:
    print(without_secrets(message), file=sys.stderr)
    raise typer.Exit(code)


def main() -> None:
    app(prog_name="rollwright")
