"""Reads a source once, checks every row, and gives the examples as a sequence."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

from rollwright._config.data.census import Census
from rollwright._config.data.conversations import is_turns
from rollwright._config.data.rows import BadRow, Rows, Store
from rollwright._config.data.shapes import PROMPT_COLUMNS, complete
from rollwright._config.data.sources import open_source
from rollwright._config.task import check_columns
from rollwright._records.episode import Example
from rollwright._records.errors import SettingsError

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


class Reading(NamedTuple):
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
) -> Reading:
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
    return Reading(Examples(store, columns), notes + census.notes(expects_prompts=expects_prompts))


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
