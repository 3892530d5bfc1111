"""Reads a source once, checks every row, reports duplicates and gaps, and gives the examples as a sequence."""

import os
import warnings
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, overload

from rollwright.config.task import FileName, check_columns, is_file_list
from rollwright.data.columns import PROMPT_COLUMNS, complete, has_prompt, is_blank, is_turns
from rollwright.data.images import first_fault, image_parts
from rollwright.data.readers import Rows
from rollwright.data.sources import Store, Subset, open_source, place_of
from rollwright.types.episode import Example
from rollwright.types.errors import BadRow, SettingsError
from rollwright.types.image_files import BadImage, fingerprint, map_embedded

Source = Iterable[Mapping[str, Any]] | FileName | Sequence[FileName]
Shape = Callable[[object, Mapping[str, str]], Example]
"""Makes an example of a row, given the names of its columns."""


class Examples(Sequence[Example]):
    """A read-only sequence that makes each example from its stored row when it is asked for."""

    def __init__(self, rows: Store, columns: Mapping[str, str], shape: Shape = complete) -> None:
        self._rows = rows
        self._columns = dict(columns)
        self._shape = shape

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

    def place(self, index: int) -> str:
        return place_of(self._rows, index)

    def subset(self, indices: Iterable[int]) -> "Examples":
        return Examples(Subset(self._rows, indices), self._columns, self._shape)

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

    `source` is a .jsonl, .json, .parquet, .csv or .tsv file, an iterable of dicts, a folder of Harbor tasks, or a
    Hugging Face data set: an object, a folder or "owner/name:split". A list of paths, or a glob pattern, is read as
    one. `columns` says where to look, as in {"messages": "q", "target": "gold"}.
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
    for location, row in rows:
        example = example_at(row, location, columns)
        if not census.add(example, location) and needs_prompts:
            raise no_prompt(example, location)
        if census.bad_images.count and needs_prompts:
            raise SettingsError(census.bad_images.first)
    if not len(store):
        names = [source] if isinstance(source, str | os.PathLike) else source
        name = os.fspath(names[0]) if is_file_list(names) and len(names) == 1 else "The data"
        raise SettingsError(f"{name} is empty: it has no examples. Give it at least one.")
    return DataReading(Examples(store, columns), notes + census.notes(store, expects_prompts=expects_prompts))


def example_at(row: object, location: str, columns: Mapping[str, str], shape: Shape = complete) -> Example:
    try:
        return shape(row, columns)
    except BadRow as error:
        raise SettingsError(f"{location} {error}") from None


def no_prompt(example: Example, location: str) -> SettingsError:
    if column := next((key for key, value in example.items() if is_turns(value) and len(value) > 1), None):
        return SettingsError(
            f"{location} has {len(example[column])} turns in `{column}`, but a task with no agent makes one reply. "
            "Write an agent that plays them in order."
        )
    return SettingsError(
        f"{location} has no prompt. Its columns are: {', '.join(map(str, example)) or 'none'}. A task with no agent "
        "needs text, or a list of {role, content} messages that ends with the user's, the system's or a tool's, "
        f"in one of: {', '.join(PROMPT_COLUMNS)}. "
        'Fill it in, name another column with columns = {"messages": "NAME"}, or write an agent.'
    )


class Census:
    """Counts duplicates, missing prompts and targets, and unusable images.

    It keeps 8 bytes for each example: the hash of its prompt, or of all of it if it has none.
    """

    def __init__(self) -> None:
        self._hashes = array("q")
        self._no_prompt = _FaultCount()
        self._no_target = _FaultCount()
        self.bad_images = _FaultCount()

    def add(self, example: Example, location: str) -> bool:
        """Counts the example, and returns whether it has a prompt."""
        prompted = has_prompt(example)
        # Harbor tasks with the same instruction may differ in all else.
        compared = (example["messages"], example.get("tools"), example.get("task_digest")) if prompted else example
        has_images = prompted and any(image_parts(example["messages"]))
        if has_images or not prompted:
            compared = map_embedded(compared, image_key)
        self._hashes.append(hash(repr(compared)))
        if has_images and (fault := first_fault(example["messages"])):
            self.bad_images.add(f"{location}: the image {fault}")
        if not prompted:
            self._no_prompt.add(location)
        if is_blank(example.get("target")):
            self._no_target.add(location)
        return prompted

    def notes(self, rows: Store, *, expects_prompts: bool) -> list[str]:
        """`rows` are those that were counted."""
        total = len(self._hashes)
        notes = self._duplicates(rows)
        if expects_prompts and self._no_prompt.count == total:
            notes.append(f"No example has a prompt in any of: {', '.join(PROMPT_COLUMNS)}. Name its column.")
        # Many tasks have no use for one of these. It is a gap in some of the examples that points to a mistake.
        for what, tally in (("prompt", self._no_prompt), ("target", self._no_target)):
            if 0 < tally.count < total:
                notes.append(f"There is no {what} in {tally.count:,} of {total:,} examples. The first: {tally.first}.")
        if count := self.bad_images.count:
            notes.append(f"An image cannot be used in {count:,} of {total:,} examples. {self.bad_images.first}")
        return notes

    def _duplicates(self, rows: Store) -> list[str]:
        import numpy

        hashes = numpy.frombuffer(self._hashes, dtype=numpy.int64)
        ordered = numpy.sort(hashes)
        repeats = ordered[1:] == ordered[:-1]
        if not repeats.any():
            return []
        # The earliest example that has a twin, looked for in slices so as to need no more large arrays.
        for start in range(0, len(hashes), 4096):
            chunk = hashes[start : start + 4096]
            twinned = ordered.searchsorted(chunk, "right") - ordered.searchsorted(chunk, "left") > 1
            if twinned.any():
                break
        first, second = (place_of(rows, int(index)) for index in numpy.flatnonzero(hashes == chunk[twinned][0])[:2])
        what = "row(s)" if self._no_prompt.count == len(hashes) else "prompt(s)"
        return [
            f"Duplicates: {len(hashes):,} examples hold {len(hashes) - repeats.sum():,} unique {what}. "
            f"{second[0].upper()}{second[1:]} repeats {first}. All are kept."
        ]


def image_key(value: Any, image: Any) -> Any:
    """What to compare in place of an image. A PIL image's repr is its address, which the next row's may reuse."""
    with suppress(BadImage):
        return fingerprint(image)
    return value


class _FaultCount:
    """How many examples have some fault, and where the first one is."""

    count = 0
    first = ""

    def add(self, location: str) -> None:
        self.count += 1
        self.first = self.first or location
