"""Reads a source once, checks every row, and gives the examples as a sequence."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, overload

from rollwright.config.task import check_columns, hub_name
from rollwright.data import arrow
from rollwright.data.arrow import read_parquet
from rollwright.data.census import Census
from rollwright.data.columns import PROMPT_COLUMNS, complete, is_turns
from rollwright.data.images import beside, map_paths
from rollwright.data.rows import BadRow, Rows, Spool, Store
from rollwright.data.text_files import read_csv, read_json
from rollwright.types.episode import Example
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import brief, user_traceback

# Chooses the reader for a source, and where its rows are kept.


_FORMATS = "a .jsonl, .json, .parquet, .csv or .tsv file"


def open_source(source: Any, named: Collection[str], note: Callable[[str], None]) -> tuple[Store, Rows]:
    """A store, and one pass over the rows. The store holds them all once that pass is over."""
    if hub := hub_name(source):
        source = arrow.from_hub(hub)
    elif isinstance(source, str | os.PathLike):
        path = Path(os.path.abspath(os.path.expanduser(source)))
        if not os.path.isdir(path):
            find = partial(beside, path.parent)
            return _spooled((place, map_paths(row, find)) for place, row in _read_file(path, named, note))
        source = arrow.from_folder(path)
    if arrow.is_dataset(source, "Dataset"):
        dataset = arrow.DatasetRows(source)
        return dataset, _numbered(dataset)
    if arrow.is_dataset(source, "IterableDataset"):
        return _spooled(_numbered(arrow.streamed_rows(source)))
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


# Reads a source once, checks every row, and gives the examples as a sequence.


Source = Iterable[Mapping[str, Any]] | str | os.PathLike[str]
Shape = Callable[[object, Mapping[str, str]], Example]
"""Makes an example of a row, given the names of its columns."""


class Examples(Sequence[Example]):
    """Makes each example when it is asked for."""

    def __init__(self, rows: Store, columns: Mapping[str, str], shape: Shape = complete) -> None:
        self._rows, self._columns, self._shape = rows, dict(columns), shape

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return self._shape(self._rows[range(len(self))[index]], self._columns)

    def __iter__(self) -> Iterator[Example]:
        # A Hugging Face data set is much faster in a pass of its own than row by row.
        rows = self._rows if isinstance(self._rows, Iterable) else map(self._rows.__getitem__, range(len(self)))
        return (self._shape(row, self._columns) for row in rows)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Examples | list):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        # An agent that refers to the examples takes them to a worker, where the temporary file is not open.
        return list, (list(self),)

    def __repr__(self) -> str:
        return f"<{len(self):,} examples>"


class DataReading(NamedTuple):
    examples: Examples
    notes: list[str]


def load_data(source: Source, *, columns: Mapping[str, str] | None = None) -> Sequence[Example]:
    """The examples as dicts: every original column, plus `messages` and `target` where they can be told.

    `source` is a .jsonl, .json, .parquet, .csv or .tsv file, an iterable of dicts, or a Hugging Face data set: an
    object, a folder or "owner/name:split". `columns` says where to look, as in {"messages": "q", "target": "gold"}.
    Duplicates and gaps are reported as warnings. Raises `SettingsError` if the data cannot be read.
    """
    reading = read_examples(source, columns)
    for note in reading.notes:
        warnings.warn(note, stacklevel=2)
    return reading.examples


def read_examples(
    source: Source, columns: Mapping[str, str] | None, *, needs_prompts: bool = False, expects_prompts: bool = False
) -> DataReading:
    """A missing prompt is an error with `needs_prompts`, and data with none at all a note with `expects_prompts`."""
    columns = check_columns(columns)
    notes: list[str] = []
    census = Census()
    if isinstance(source, Examples):
        store: Store = source
        rows: Rows = ((f"The example at index {index}", row) for index, row in enumerate(source))
    else:
        store, rows = open_source(source, columns.values(), notes.append)
    for place, row in rows:
        example = example_at(row, place, columns)
        if not census.add(example, place) and needs_prompts:
            raise no_prompt(example, place)
        if census.bad_images.count and needs_prompts:
            raise SettingsError(census.bad_images.first)
    if not len(store):
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The data"
        raise SettingsError(f"{name} is empty: it has no examples. Give it at least one.")
    return DataReading(Examples(store, columns), notes + census.notes(expects_prompts=expects_prompts))


def example_at(row: object, place: str, columns: Mapping[str, str], shape: Shape = complete) -> Example:
    try:
        return shape(row, columns)
    except BadRow as error:
        raise SettingsError(f"{place} {error}") from None


def no_prompt(example: Example, place: str) -> SettingsError:
    if column := next((key for key, value in example.items() if is_turns(value) and len(value) > 1), None):
        return SettingsError(
            f"{place} has {len(example[column])} turns in `{column}`, but a task with no agent makes one reply. "
            "Write an agent that plays them in order."
        )
    return SettingsError(
        f"{place} has no prompt. Its columns are: {', '.join(map(str, example)) or 'none'}. A task with no agent "
        "needs text, or a list of {role, content} messages that ends with the user's, the system's or a tool's, "
        f"in one of: {', '.join(PROMPT_COLUMNS)}. "
        'Fill it in, name another column with columns = {"messages": "NAME"}, or write an agent.'
    )
