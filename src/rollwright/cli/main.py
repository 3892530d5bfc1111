"""The `rollwright` command. Each subcommand imports what it needs when it is called, so that `--help` is quick."""

import os
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from rollwright.cli.check_command import check
from rollwright.cli.evaluate import evaluate
from rollwright.cli.options import Config, Overrides
from rollwright.cli.runs import export, fork, train_from_file, view
from rollwright.cli.serve import serve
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


def main() -> None:
    app(prog_name="rollwright")


def _register(name: str, command: Callable[..., None]) -> None:
    """The subcommand ends a mistake or a stopped run in one message, with no traceback."""

    # Another trainer's `--learning_rate` gets its answer from the reader of overrides.
    @app.command(name, context_settings={"ignore_unknown_options": name == "train"})
    @wraps(command)
    def guarded(**arguments: object) -> None:
        try:
            command(**arguments)
        except SettingsError as error:
            _fail(f"Error: {error}", 2)
        except RunError as error:
            _fail(f"Error: {error}", 1)
        except KeyboardInterrupt:
            _fail("Interrupted.", 130)


def _fail(message: str, code: int) -> NoReturn:
    print(without_secrets(message), file=sys.stderr)
    raise typer.Exit(code)


def train(config: Config, overrides: Overrides = None) -> None:
    """Train a model on the tasks of a config file."""
    train_from_file(config, overrides or [])


def data(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help=".jsonl, .json, .parquet, .csv or .tsv files, patterns, folders (save_to_disk, Harbor) or "
            "owner/name:split.",
        ),
    ],
    messages: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that holds the prompt.")] = None,
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that holds the target.")] = None,
) -> None:
    """Print the examples of a data set as JSON Lines."""
    from rollwright.data import read_examples
    from rollwright.store.export import to_json
    from rollwright.types.image_files import map_embedded

    columns = {key: name for key, name in (("messages", messages), ("target", target)) if name is not None}
    reading = read_examples(sources[0] if len(sources) == 1 else sources, columns, expects_prompts=True)
    for note in reading.notes:
        print(note, file=sys.stderr)
    try:
        # Bytes, because JSON is UTF-8 whatever the locale.
        sys.stdout.buffer.writelines(to_json(map_embedded(each, _described)) + b"\n" for each in reading.examples)
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        # The reader has seen enough, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _described(value: Any, image: Any) -> str:
    from rollwright.types.image_files import BadImage, open_header

    try:
        opened = open_header(image) if isinstance(image, bytes) else image
    except BadImage:
        return "<image that cannot be used>"
    kind = f"{opened.format} image" if opened.format else "image"
    return f"<{kind} of {opened.width}x{opened.height}>"


def plan(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE] [key=value]...",
            help="A TOML file of hardware, a model and tasks, and values to change: hardware.h100.count=64",
        ),
    ] = None,
    run: Annotated[
        Path | None, typer.Option("--from", metavar="RUN", help="Measure the tasks, and the speeds, in this run.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Rank ways to divide hardware by step time and by cost, in simulation."""
    from rollwright.planner.measuring import read_question
    from rollwright.planner.report import json_report, text_report
    from rollwright.planner.search import search

    overrides = list(arguments or ())
    file = None
    if overrides and ("=" not in overrides[0] or Path(overrides[0]).is_file()):
        file = Path(overrides.pop(0))
    answer = search(read_question(file, overrides, run))
    print(json_report(answer) if as_json else text_report(answer))


_register("train", train)
_register("eval", evaluate)
_register("check", check)
_register("data", data)
_register("serve", serve)
_register("view", view)
_register("plan", plan)
_register("export", export)
_register("fork", fork)
