"""Reads CSV, TSV, JSON and JSON Lines, a row at a time."""

import csv
import itertools
import json
import re
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from rollwright.data.columns import PROMPT_COLUMNS, TARGET_COLUMNS, fold
from rollwright.data.rows import Rows
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import brief
from rollwright.utils.files import SAVE_AS_UTF8, open_text

# Reads CSV and TSV as spreadsheets save them. Every cell stays text.


_SAMPLE_LINES = 200
_HEADER_WITHIN = 20
_LONGEST_CELL = 2**31 - 1
_QUOTING = 'Put a cell that holds the separator, a line break or a quote in "quotes", and double the quotes inside it.'


class _Record(NamedTuple):
    """A row that is not blank."""

    line: int
    cells: list[str]
    after_blank: bool

    @property
    def width(self) -> int:
        """Up to its last filled cell."""
        return max(number for number, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells[: self.width]]

    def hits(self, known: set[str]) -> int:
        """How many of its cells are known names of columns."""
        return len(known.intersection(map(fold, self.cells)))


class _Table(NamedTuple):
    """The first lines of a file, as one separator splits them."""

    separator: str
    above: list[_Record]
    header: _Record
    rows: list[_Record]


def read_csv(path: Path, named: Collection[str], note: Callable[[str], None]) -> Rows:
    known = {*PROMPT_COLUMNS, *TARGET_COLUMNS, "target", *map(fold, named)}
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        with open_text(path, note) as file:
            lines = itertools.dropwhile(lambda pair: not pair[1].strip(), enumerate(file, 1))
            sample = list(itertools.islice(lines, _SAMPLE_LINES))
            if not sample:
                return
            first, head = sample[0][0], [line for _, line in sample]
            if "\0" in head[0]:
                raise SettingsError(f"{path}, line {first} holds NUL characters. {SAVE_AS_UTF8}")
            if (table := _table(head, first, path, known)) is None:
                return
            _check_header(table, path, known)
            if table.above:
                skipped = brief([table.separator.join(record.cells) for record in table.above])
                note(f"{path}: line {table.header.line} is taken as the header. Skipped above it: {skipped}.")
            body = itertools.islice(itertools.chain(head, file), table.header.line - first, None)
            yield from _rows(body, path, table, known, note)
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


def _table(head: list[str], first: int, path: Path, known: set[str]) -> _Table | None:
    """Chooses the separator. None if the file holds nothing but separators."""
    tables = []
    for separator in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        records = list(_records(head, first, path, separator))
        if not records:
            return None
        if len(head) == _SAMPLE_LINES and len(records) > 1:
            records.pop()  # The sample may end inside a quoted cell.
        # The header is the first row that is as wide as the table. What a row says never puts it before an earlier one.
        width = statistics.median_low(record.width for record in records[len(records) // 2 :])
        index = next((i for i, record in enumerate(records[:_HEADER_WITHIN]) if record.width >= width), 0)
        tables.append(_Table(separator, records[:index], records[index], records[index + 1 :]))
    return max(tables, key=lambda table: _fit(table, known))


def _fit(table: _Table, known: set[str]) -> tuple[float, ...]:
    """Larger is better. A separator that splits every line alike, from the first on, beats any other."""
    header = table.header
    regular = statistics.fmean(len(record.cells) == len(header.cells) for record in [header, *table.rows])
    whole = header.width > 1 and regular == 1 and not table.above
    return whole, header.hits(known), header.width > 1, regular, -len(table.above)


def _check_header(table: _Table, path: Path, known: set[str]) -> None:
    """Refuses a table in which either of two rows could be the header, since a wrong choice loses examples."""
    header = table.header
    if table.above and not _are_titles(table.above, header, known):
        earlier, later = table.above[0], header
        otherwise = f"Otherwise give every row the header's columns. {_QUOTING}"
    elif not header.hits(known) and (
        rivals := [row for row in table.rows[:_HEADER_WITHIN] if row.after_blank and row.hits(known) > 1]
    ):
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


def _rows(lines: Iterator[str], path: Path, table: _Table, known: set[str], note: Callable[[str], None]) -> Rows:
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
        yield f"{path}, line {line}", {name or f"column_{n}": cell for n, (name, cell) in pairs if name or cell}
    if repeats:
        note(f"{path}: {len(repeats):,} line(s) repeat the header, and are skipped. The first is line {repeats[0]}.")


# Reads a JSON list or JSON Lines a row at a time. Tools write either under both suffixes.


_CHUNK = 1 << 16
# Files that were joined with `cat` have byte-order marks between their rows.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_LONGEST_WORD = len("-Infinity") + len(r"\ud83d")
_FIX = "Write one JSON object on each line, or one list of objects."
_decode = json.JSONDecoder().raw_decode


def read_json(path: Path, note: Callable[[str], None]) -> Rows:
    with open_text(path, note) as file:
        values = _Values(file, path)
        if values.peek() == "[":
            yield from _list(values, path)
            return
        count = 0
        while values.peek():
            place, row = f"{path}, line {values.line}", values.take()
            count += 1
            if count == 1 and path.suffix.lower() == ".json" and isinstance(row, dict) and not values.peek():
                raise SettingsError(
                    f"{path} does not hold a list, but one object with the keys {brief(list(row))}. "
                    "Write a JSON list with one object per example."
                )
            yield place, row


def _list(values: "_Values", path: Path) -> Rows:
    values.skip()
    count = 0
    while (following := values.peek()) != "]":
        if not following:
            raise SettingsError(f"{path}, line {values.line} ends before the list does. Is the file cut short?")
        count += 1
        yield f"{path}, line {values.line} (item {count})", values.take()
    values.skip()
    if values.peek():
        raise SettingsError(f"{path}, line {values.line} goes on after the end of the list. {_FIX}")


class _Values:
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
        if more := self._file.read(max(_CHUNK, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, error: json.JSONDecodeError) -> SettingsError:
        if "\0" in self._text[self._at : self._at + 2]:
            return SettingsError(f"{self._path}, line {self.line} holds NUL characters. {SAVE_AS_UTF8}")
        line = self.line + self._text.count("\n", self._at, error.pos)
        near = self._text[error.pos : error.pos + 30]
        where = (f" on line {line}" if line != self.line else "") + (f" at {near!r}" if near else " at the end")
        return SettingsError(
            f"{self._path}, line {self.line} is not valid JSON ({error.msg.removesuffix(' at')}{where}). {_FIX}"
        )
