"""Reads CSV, TSV, JSON, JSON Lines and Parquet files a row at a time, and says where each row stands.

Only Parquet goes through pyarrow. Its CSV reader finds neither the separator nor the header, and takes the rest of a
file for one cell after an open quote. Its JSON reader forces one type on each column, and turns text into dates.
"""

import csv
import itertools
import json
import os
import re
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rollwright.data.columns import PROMPT_COLUMNS, TARGET_COLUMNS, fold
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import brief
from rollwright.utils.files import SAVE_AS_UTF8, open_text

Rows = Iterator[tuple[str, object]]
"""Each row after its location, for error messages."""
Repair = Callable[[Any], Any]

FORMATS = "a .jsonl, .json, .parquet, .csv or .tsv file"
_PARQUET_BATCH_ROWS = 256

_SAMPLE_LINES = 200
_HEADER_WITHIN = 20
_LONGEST_CELL = 2**31 - 1
_QUOTING = 'Put a cell that holds the separator, a line break or a quote in "quotes", and double the quotes inside it.'

_JSON_CHUNK = 1 << 16
# Files that were joined with `cat` have byte-order marks between their rows.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
# An error this close to the end of a chunk may only mean that a number, a word or an escape is cut in two.
_LONGEST_WORD = len("-Infinity") + len(r"\ud83d")
_JSON_FIX = "Write one JSON object on each line, or one list of objects."
_decode = json.JSONDecoder().raw_decode


def read_file(path: Path, named: Collection[str], note: Callable[[str], None]) -> Rows:
    """`named` are the columns that the user has named, which help to find a header. `note` takes warnings."""
    try:
        match path.suffix.lower():
            case ".jsonl" | ".ndjson" | ".json":
                yield from _read_json(path, note)
            case ".csv" | ".tsv":
                yield from _read_csv(path, named, note)
            case ".parquet":
                yield from _read_parquet(path)
            case ".py":
                raise SettingsError(f'{path} is code. In a task, name a function in it, as "file.py:name".')
            case _ if os.path.exists(path):
                raise SettingsError(f"{path} is not {FORMATS}. Convert it to one of these.")
            case _:
                raise SettingsError(
                    f"{path} does not exist. Name {FORMATS}, or a Hugging Face data set as "
                    '"owner/name:split" or "owner/name:config:split".'
                )
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
        raise SettingsError(f"{path} {cause}. Correct the path.") from None


# CSV and TSV, as spreadsheets save them. Every cell stays text.


class _Record(NamedTuple):
    """A row that is not blank."""

    line: int
    cells: list[str]
    after_blank: bool

    @property
    def width(self) -> int:
        """The number of cells up to the last filled one."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells[: self.width]]

    def hits(self, known: set[str]) -> int:
        """How many of its cells are known names of columns."""
        return len(known.intersection(map(fold, self.cells)))


class _Sample(NamedTuple):
    """The first lines of a file, as one separator splits them."""

    separator: str
    above: list[_Record]
    header: _Record
    rows: list[_Record]


def _read_csv(path: Path, named: Collection[str], note: Callable[[str], None]) -> Rows:
    known = {*PROMPT_COLUMNS, *TARGET_COLUMNS, "target", *map(fold, named)}
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        with open_text(path, note) as file:
            lines = itertools.dropwhile(lambda pair: not pair[1].strip(), enumerate(file, 1))
            sample = list(itertools.islice(lines, _SAMPLE_LINES))
            if not sample:
                return
            first = sample[0][0]
            head = [line for _, line in sample]
            if "\0" in head[0]:
                raise SettingsError(f"{path}, line {first} holds NUL characters. {SAVE_AS_UTF8}")
            if (table := _find_table(head, first, path, known)) is None:
                return
            _check_header(table, path, known)
            if table.above:
                skipped = brief([table.separator.join(record.cells) for record in table.above])
                note(f"{path}: line {table.header.line} is taken as the header. Skipped above it: {skipped}.")
            body = itertools.islice(itertools.chain(head, file), table.header.line - first, None)
            yield from _csv_rows(body, path, table, known, note)
    finally:
        csv.field_size_limit(limit)


def _records(
    lines: Iterable[str], first: int, path: Path, separator: str, *, strict: bool = False, padded: bool = False
) -> Iterator[_Record]:
    # Files that were joined with `cat` have a byte-order mark before each header.
    unmarked = (line.removeprefix("\ufeff") for line in lines)
    reader = csv.reader(unmarked, delimiter=separator, strict=strict, skipinitialspace=padded)
    line, after_blank = first, False
    try:
        for cells in reader:
            blank = not any(map(str.strip, cells))
            if not blank:
                yield _Record(line, cells, after_blank)
            line, after_blank = first + reader.line_num, blank
    except csv.Error as error:
        raise SettingsError(f"{path}, line {line} has a quote that is stray or open ({error}). {_QUOTING}") from None


def _find_table(head: list[str], first: int, path: Path, known: set[str]) -> _Sample | None:
    """Chooses the separator. None if the file holds nothing but separators."""
    tables = []
    for separator in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        records = list(_records(head, first, path, separator))
        if not records:
            return None
        if len(head) == _SAMPLE_LINES and len(records) > 1:
            records.pop()  # The sample may end inside a quoted cell.
        # The header is the first row that is as wide as the table, even if a later row has better-known names.
        width = statistics.median_low(record.width for record in records[len(records) // 2 :])
        index = next((i for i, record in enumerate(records[:_HEADER_WITHIN]) if record.width >= width), 0)
        tables.append(_Sample(separator, records[:index], records[index], records[index + 1 :]))
    return max(tables, key=lambda table: _fit(table, known))


def _fit(table: _Sample, known: set[str]) -> tuple[float, ...]:
    """Larger is better. A separator that splits every line alike, from the first on, beats any other."""
    header = table.header
    regular = statistics.fmean(len(record.cells) == len(header.cells) for record in [header, *table.rows])
    whole = header.width > 1 and regular == 1 and not table.above
    return whole, header.hits(known), header.width > 1, regular, -len(table.above)


def _check_header(table: _Sample, path: Path, known: set[str]) -> None:
    """Refuses a table in which either of two rows could be the header, since a wrong choice loses examples."""
    header = table.header
    rivals = [row for row in table.rows[:_HEADER_WITHIN] if row.after_blank and row.hits(known) > 1]
    if table.above and not _are_titles(table.above, header, known):
        earlier, later = table.above[0], header
        otherwise = f"Otherwise give every row the header's columns. {_QUOTING}"
    elif rivals and not header.hits(known):
        earlier, later = header, rivals[0]
        otherwise = "Otherwise remove the blank line above it, or name the columns."
    else:
        return
    raise SettingsError(
        f"{path}: the header could be line {earlier.line}, {brief(earlier.names)}, or line {later.line}, "
        f"{brief(later.names)}. If it is line {later.line}, remove the lines above it. {otherwise}"
    )


def _are_titles(above: list[_Record], header: _Record, known: set[str]) -> bool:
    """Whether the narrow rows above the header cannot be the start of a narrower table."""
    if header.after_blank:
        return True
    if any(sum(map(bool, record.names)) > 1 for record in above):
        return False
    # A spreadsheet pads its titles with empty cells, and Excel's "sep=;" has one too.
    return all(len(record.cells) > 1 for record in above) or header.hits(known) > above[0].hits(known)


def _csv_rows(lines: Iterator[str], path: Path, table: _Sample, known: set[str], note: Callable[[str], None]) -> Rows:
    start, cells, _ = table.header
    # Spaces after the separators of the header show that those of the rows are not part of the cells.
    padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    records = _records(lines, start, path, table.separator, strict=True, padded=padded)
    header = next(records)
    names = header.names
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise SettingsError(f"{path}, line {start} has {count} columns named {name!r}. Give each its own name.")
    # Joined files repeat their header, but a list of words may well hold "word".
    may_repeat = len(names) > 1 or header.hits(known) > 0
    repeats = []
    for line, cells, _ in records:
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise SettingsError(
                f"{path}, line {line} has {len(cells)} cell(s), {brief(cells)}, but the header on line {start} names "
                f"{len(names)} column(s), {brief(names)}. Remove the line if it is not an example. {_QUOTING}"
            )
        if may_repeat and cells == header.cells:
            repeats.append(line)
            continue
        pairs = enumerate(zip(names, cells, strict=False), 1)
        row = {name or f"column_{number}": cell for number, (name, cell) in pairs if name or cell}
        yield f"{path}, line {line}", row
    if repeats:
        note(f"{path}: {len(repeats):,} line(s) repeat the header, and are skipped. The first is line {repeats[0]}.")


# JSON lists and JSON Lines. Tools write either under both suffixes.


def _read_json(path: Path, note: Callable[[str], None]) -> Rows:
    with open_text(path, note) as file:
        values = _JsonValues(file, path)
        if values.peek() == "[":
            yield from _json_list(values, path)
            return
        count = 0
        while values.peek():
            location = f"{path}, line {values.line}"
            row = values.take()
            count += 1
            if count == 1 and path.suffix.lower() == ".json" and isinstance(row, dict) and not values.peek():
                raise SettingsError(
                    f"{path} does not hold a list, but one object with the keys {brief(list(row))}. "
                    "Write a JSON list with one object per example."
                )
            yield location, row


def _json_list(values: "_JsonValues", path: Path) -> Rows:
    values.skip()
    count = 0
    while (following := values.peek()) != "]":
        if not following:
            raise SettingsError(f"{path}, line {values.line} ends before the list does. Is the file cut short?")
        count += 1
        yield f"{path}, line {values.line} (item {count})", values.take()
    values.skip()
    if values.peek():
        raise SettingsError(f"{path}, line {values.line} goes on after the end of the list. {_JSON_FIX}")


class _JsonValues:
    """The JSON values of a file, of which only a chunk is in memory."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.line = 1
        self._file, self._path = file, path
        self._text, self._at = "", 0

    def peek(self) -> str:
        """The first character of the next value, or nothing at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            assert gap is not None
            self._move(gap.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def take(self) -> object:
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                if not (cut and self._read_more()):
                    raise self._invalid(error) from None
            except (ValueError, RecursionError) as error:
                raise SettingsError(f"{self._path}, line {self.line} cannot be read: {error}.") from None
            else:
                self._move(end)
                return value

    def _move(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        # Doubling keeps the time for a very long row linear.
        if more := self._file.read(max(_JSON_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, error: json.JSONDecodeError) -> SettingsError:
        if "\0" in self._text[self._at : self._at + 2]:
            return SettingsError(f"{self._path}, line {self.line} holds NUL characters. {SAVE_AS_UTF8}")
        line = self.line + self._text.count("\n", self._at, error.pos)
        near = self._text[error.pos : error.pos + 30]
        where = (f" on line {line}" if line != self.line else "") + (f" at {near!r}" if near else " at the end")
        return SettingsError(
            f"{self._path}, line {self.line} is not valid JSON ({error.msg.removesuffix(' at')}{where}). {_JSON_FIX}"
        )


# Parquet


def _read_parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    number = 0
    with path.open("rb") as file:
        try:
            # With a buffer and no read-ahead, a row group is never in memory as a whole.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            repair = fields_repair(table.schema_arrow, parse_json=True)
            for batch in table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    yield f"{path}, row {number + 1}", repair(row)
                    number += 1
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise SettingsError(
                f"{path} cannot be read as Parquet{f' after row {number}' if number else ''}: "
                f"{str(error).strip().rstrip('.')}. Save or download it again."
            ) from None


def fields_repair(fields: Any, parse_json: bool) -> Repair:
    """A function that undoes, in place, what Arrow did to a row or a struct with this schema.

    Arrow gives every dict in a column the keys of all the others, as nulls. In a tool's schema they reach the prompt.
    """
    repairs = {field.name: repair for field in fields if (repair := _repair(field.type, parse_json))}

    def repair_fields(values: dict[str, Any]) -> dict[str, Any]:
        for name, repair in repairs.items():
            if values.get(name) is not None:
                values[name] = repair(values[name])
        return values

    return repair_fields


def _repair(kind: Any, parse_json: bool) -> Repair | None:
    """None if this type needs none. `datasets` may have decoded a value into something else, such as an image."""
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return json.loads if parse_json else None
    if isinstance(kind, pyarrow.StructType):
        return partial(_repair_struct, fields_repair(kind, parse_json))
    if isinstance(kind, pyarrow.MapType):
        inner = _repair(kind.item_type, parse_json)
        return partial(_repair_map, inner) if inner else None
    inner = _repair(kind.value_type, parse_json) if hasattr(kind, "value_type") else None
    return partial(_repair_list, inner) if inner else None


def _repair_struct(inner: Repair, value: Any) -> Any:
    return inner({key: item for key, item in value.items() if item is not None}) if isinstance(value, dict) else value


def _repair_map(inner: Repair, value: Any) -> Any:
    return {key: None if item is None else inner(item) for key, item in dict(value).items()}


def _repair_list(inner: Repair, value: Any) -> Any:
    return [None if item is None else inner(item) for item in value] if type(value) is list else value
