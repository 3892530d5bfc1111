"""Chooses the reader for a source, and where its rows are kept."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rollwright._config.data import hugging_face
from rollwright._config.data.arrow import read_parquet
from rollwright._config.data.csv_files import read_csv
from rollwright._config.data.images import beside, map_paths
from rollwright._config.data.json_files import read_json
from rollwright._config.data.rows import Rows, Store
from rollwright._config.data.spool import Spool
from rollwright._config.task import hub_name
from rollwright._config.wording import brief, user_traceback
from rollwright._records.errors import SettingsError

_FORMATS = "a .jsonl, .json, .parquet, .csv or .tsv file"


def open_source(source: Any, named: Collection[str], note: Callable[[str], None]) -> tuple[Store, Rows]:
    """A store, and one pass over the rows. The store holds them all once that pass is over."""
    if hub := hub_name(source):
        source = hugging_face.from_hub(hub)
    elif isinstance(source, str | os.PathLike):
        path = Path(os.path.abspath(os.path.expanduser(source)))
        if not os.path.isdir(path):
            find = partial(beside, path.parent)
            return _spooled((place, map_paths(row, find)) for place, row in _read_file(path, named, note))
        source = hugging_face.from_folder(path)
    if hugging_face.is_dataset(source, "Dataset"):
        dataset = hugging_face.DatasetRows(source)
        return dataset, _numbered(dataset)
    if hugging_face.is_dataset(source, "IterableDataset"):
        return _spooled(_numbered(hugging_face.streamed_rows(source)))
    if isinstance(source, Mapping):
        raise SettingsError(
            f"The data is a dict with the keys {brief(list(source))}, not a list of examples. "
            'If it holds splits, choose one, as in data["train"]. If it is one example, put it in a list.'
        )
    if not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise SettingsError(f"The data is {brief(source)}. Give a list of dicts, a data set or {_FORMATS}.")
    # The user's own objects stay as they are, since not all of them can be pickled.
    rows: list[object] = []
    return rows, _keep(_numbered(source), rows.append)


def _read_file(path: Path, named: Collection[str], note: Callable[[str], None]) -> Rows:
    try:
        match path.suffix.lower():
            case ".jsonl" | ".ndjson" | ".json":
                yield from read_json(path, note)
            case ".csv" | ".tsv":
                yield from read_csv(path, named, note)
            case ".parquet":
                yield from read_parquet(path)
            case ".py":
                raise SettingsError(f'{path} is code. In a task, name a function in it, as "file.py:name".')
            case _ if os.path.exists(path):
                raise SettingsError(f"{path} is not {_FORMATS}. Convert it to one of these.")
            case _:
                raise SettingsError(
                    f"{path} does not exist. Name {_FORMATS}, or a Hugging Face data set as "
                    '"owner/name:split" or "owner/name:config:split".'
                )
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
        raise SettingsError(f"{path} {cause}. Correct the path.") from None


def _spooled(rows: Rows) -> tuple[Spool, Rows]:
    spool = Spool()

    def fill() -> Rows:
        yield from _keep(rows, spool.append)
        spool.finish()

    return spool, fill()


def _keep(rows: Rows, keep: Callable[[object], None]) -> Rows:
    for place, row in rows:
        keep(row)
        yield place, row


def _numbered(rows: Iterable[object]) -> Rows:
    try:
        for index, row in enumerate(rows):
            yield f"The example at index {index}", row
    except Exception as error:
        raise SettingsError(f"The data could not be read. Fix this error:\n{user_traceback(error)}") from None
