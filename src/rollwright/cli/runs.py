"""The subcommands on a run's folder: `view` and `export`."""

import os
import sys
from contextlib import suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rollwright.cli.options import TrustRemoteCode
from rollwright.types.errors import SettingsError

# `export` refuses these suffixes: whoever types one expects a file, and would get a folder.
_OTHER_FILES = {".bin", ".csv", ".gguf", ".gz", ".json", ".pt", ".safetensors", ".tar", ".tsv", ".txt", ".zip"}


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
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder that was the run's `out`.")],
    dest: Annotated[
        Path,
        typer.Argument(
            metavar="DEST", help="A new folder for the model, or a new .jsonl or .parquet file for episodes."
        ),
    ],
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
    if dest.suffix.lower() in EPISODE_WRITERS:
        if adapter or dtype:
            option = "--adapter" if adapter else "--dtype"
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
