"""The subcommands on a run's folder: `view`, `export` and `fork`."""

import os
import shlex
import sys
from contextlib import suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollwright.cli.options import Overrides, TrustRemoteCode
from rollwright.types.errors import SettingsError

if TYPE_CHECKING:
    from rollwright.store.run import Run

# `export` refuses these suffixes: whoever types one expects a file, and would get a folder.
_OTHER_FILES = {".bin", ".csv", ".gguf", ".gz", ".json", ".pt", ".safetensors", ".tar", ".tsv", ".txt", ".zip"}


_Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder that was the run's `out`.")]


class _Split(StrEnum):
    train = "train"
    eval = "eval"


class _Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


def view(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The folders that were the runs' `out`.")],
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The default is 8765, or a free one if that is taken.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one self-contained file, and serve nothing.")
    ] = None,
) -> None:
    """Show runs in a browser, live or finished."""
    from rollwright.monitor.viewer.run import open_runs

    viewed = open_runs(runs)
    if html is not None:
        from rollwright.monitor.viewer.page import export_html

        held, total = export_html(viewed, html.expanduser())
        print(f"Wrote {html}, with every curve and {held:,} of {total:,} episodes")
        return

    from rollwright.monitor.viewer.server import listen

    with listen(viewed, port) as server, suppress(KeyboardInterrupt):
        print(f"The viewer is at {server.address} (Ctrl-C stops it)", file=sys.stderr)
        server.serve_forever()


def export(
    run: _Run,
    dest: Annotated[
        Path,
        typer.Argument(
            metavar="DEST", help="A new folder for the model, or a new .jsonl or .parquet file for episodes."
        ),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="key=value", help="For learning a step again: model=NEW_PLACE loss=file.py:name"),
    ] = None,
    step: Annotated[
        str | None, typer.Option(metavar="N|best", help="The step whose model to export. Unset: the final model.")
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Export the LoRA adapter alone, not merged into the model.")
    ] = False,
    dtype: Annotated[
        _Dtype | None,
        typer.Option(help="The type of the weights. 16 bits are rounded stochastically, which keeps small updates."),
    ] = None,
    split: Annotated[_Split | None, typer.Option(help="Which episodes to export. The default is train.")] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Export a run's model, or its episodes."""
    from rollwright.store.export import EPISODE_WRITERS, export_episodes, export_model
    from rollwright.store.run import open_run, stale_model_note

    opened = open_run(run)
    dest = Path(os.path.abspath(os.path.expanduser(dest)))
    if overrides and step is None:
        raise SettingsError(f"{overrides[0].partition('=')[0]!r} has a use only with --step. Remove it.")
    if dest.suffix.lower() in EPISODE_WRITERS:
        if adapter or dtype or step is not None:
            option = "--adapter" if adapter else "--dtype" if dtype else "--step"
            raise SettingsError(f"{option} exports a folder, but {dest} names a file of episodes. Name a folder.")
        count, stripped = export_episodes(opened, dest, "eval" if split is _Split.eval else "train")
        print(f"Wrote {count:,} episodes to {dest}")
        if stripped:
            print(f"{stripped:,} of them are `stripped`: `keep_detail` has removed their examples and turns.")
    elif split is not None or dest.suffix.lower() in _OTHER_FILES:
        raise SettingsError(
            f"Cannot export to {dest}. Name a .jsonl or .parquet file for the episodes, "
            "or a folder, without --split, for the model."
        )
    elif step is not None:
        number = _export_step(opened, dest, step, overrides or [], dtype, adapter, trust_remote_code)
        print(f"Wrote the {'adapter' if adapter else 'model'} of step {number} to {dest}")
    else:
        if dtype:
            from rollwright.model.saving import copy_in_precision  # slow to import

            copy = partial(copy_in_precision, precision=dtype.value, trust_remote_code=trust_remote_code)
            export_model(opened, dest, adapter=adapter, copy=copy)
        else:
            export_model(opened, dest, adapter=adapter)
        print(f"Wrote the {'adapter' if adapter else 'model'} to {dest}")
        if note := stale_model_note(opened):
            print(note)


def _export_step(
    run: "Run", dest: Path, step: str, overrides: list[str], dtype: _Dtype | None, adapter: bool, trusted: bool
) -> int:
    from rollwright.config.loading import parse_override
    from rollwright.driver.exporting import export_best, export_step
    from rollwright.store.manifest import read_manifest

    if step != "best" and not step.isdecimal():
        raise SettingsError(f"--step is {step!r}. Give the number of a step, or best.")
    settings = (read_manifest(run.path) or {}).get("settings", {})
    if adapter and settings and not settings.get("lora"):
        raise SettingsError(f"The run in {run.path} has no adapter, as it did not use `lora`. Leave out --adapter.")
    given = [(["trust_remote_code"], trusted), *map(parse_override, overrides)]

    def convert(source: Path, folder: Path) -> None:
        from rollwright.model.saving import export_checkpoint  # slow to import

        # best/ has the weights that were scored, and an adapter is small: both stay as they are, unless asked.
        as_it_is = adapter or (source == run.best_model_path and not settings.get("lora"))
        precision = dtype.value if dtype else None if as_it_is else settings.get("precision")
        export_checkpoint(source, folder, precision, adapter=adapter, trust_remote_code=trusted)

    if step == "best":
        return export_best(run, dest, convert, given)
    export_step(run, dest, int(step), convert, given)
    return int(step)


def fork(
    run: _Run,
    new: Annotated[Path, typer.Argument(metavar="NEW", help="A new folder, to be the fork's `out`.")],
    step: Annotated[int, typer.Option(min=1, metavar="N", help="The last step that the fork has from RUN.")],
    overrides: Overrides = None,
) -> None:
    """Make a new run that goes on from a step of another. With key=value, also train it."""
    from rollwright.config.loading import parse_override, read_config
    from rollwright.config.settings import parse_settings
    from rollwright.driver.exporting import fork_run
    from rollwright.store.command import recorded_overrides
    from rollwright.store.manifest import read_manifest
    from rollwright.store.run import open_run

    parent, new = open_run(run), Path(os.path.abspath(os.path.expanduser(new)))
    manifest = read_manifest(parent.path) or {}
    config = manifest.get("command", {}).get("config")
    inherited, hidden = recorded_overrides(manifest) if config else ([], [])
    keys = [".".join(parse_override(each)[0]) for each in overrides or ()]
    if overrides:
        _check_trainable(parent, config, keys, hidden)
        overrides = [*inherited, *overrides, f"out={new}"]
        parse_settings(read_config(config, overrides))  # A mistake leaves no folder behind.
    made = fork_run(parent, new, step)
    print(f"{new} is {'now' if made else 'already'} a fork of {parent.path} at step {step}.", flush=True)
    if overrides:
        print(f"Training it with the settings of {config}. The same command resumes it.", flush=True)
        train_from_file(config, overrides)
    elif config:
        words = ["rollwright", "train", config, *inherited, *(f"{key}=..." for key in hidden), f"out={new}"]
        print(f"To train it, add any new settings to: {shlex.join(words)}")
    else:
        print(f"To train it, run the parent's script or command with `out` set to {new}, and with any new settings.")


def _check_trainable(parent: "Run", config: str | None, keys: list[str], hidden: list[str]) -> None:
    if not config:
        raise SettingsError(
            f"The run in {parent.path} names no config file, and its run.json holds no code, so key=value has nothing "
            "to change. Fork it without, and then run its script or command with the fork as `out` and new settings."
        )
    if "out" in keys:
        raise SettingsError("A fork's `out` is NEW. Remove out=.")
    if missing := [key for key in hidden if key not in keys]:
        raise SettingsError(f"The run's command set `{missing[0]}`, which run.json hides. Add {missing[0]}=VALUE.")


def train_from_file(config: str | Path, overrides: list[str]) -> None:
    from rollwright.config.loading import parse_override, read_config

    values = read_config(config, overrides)

    from rollwright.driver.training import run_training
    from rollwright.store.command import TrainCommand

    keys = dict.fromkeys(".".join(parse_override(each)[0]) for each in overrides)
    run_training(values, TrainCommand(os.path.abspath(os.path.expanduser(config)), list(keys)))
