"""`rollwright export`: takes the model or the episodes out of a run."""

import os
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from rollwright._records.errors import SettingsError

# A folder with such a name would be a surprise.
_OTHER_FILES = {".bin", ".csv", ".gguf", ".gz", ".json", ".pt", ".safetensors", ".tar", ".tsv", ".txt", ".zip"}


class _Split(StrEnum):
    train = "train"
    eval = "eval"


class _Dtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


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
) -> None:
    """Export a run's model, or its episodes."""
    from rollwright._store.export import EPISODE_WRITERS, export_episodes, export_model
    from rollwright._store.run import open_run, stale_model_note

    opened, dest = open_run(run), Path(os.path.abspath(os.path.expanduser(dest)))
    if dest.suffix.lower() in EPISODE_WRITERS:
        if adapter or dtype:
            option = "--adapter" if adapter else "--dtype"
            raise SettingsError(f"{option} exports a folder, but {dest} names a file of episodes. Name a folder.")
        count = export_episodes(opened, dest, "eval" if split is _Split.eval else "train")
        print(f"Wrote {count:,} episodes to {dest}")
    elif split is not None or dest.suffix.lower() in _OTHER_FILES:
        raise SettingsError(
            f"Cannot export to {dest}. Name a .jsonl or .parquet file for the episodes, "
            "or a folder, without --split, for the model."
        )
    else:
        if dtype:
            from rollwright._model.saving import copy_in_precision  # slow to import

            export_model(opened, dest, adapter=adapter, copy=partial(copy_in_precision, precision=dtype.value))
        else:
            export_model(opened, dest, adapter=adapter)
        print(f"Wrote the {'adapter' if adapter else 'model'} to {dest}")
        if note := stale_model_note(opened):
            print(note)
