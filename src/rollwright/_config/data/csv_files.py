"""Reads CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from rollwright._config.data.rows import Rows
from rollwright._config.data.shapes import PROMPT_COLUMNS, TARGET_COLUMNS, fold
from rollwright._config.wording import brief
from rollwright._records.errors import SettingsError
from rollwright._system.text import SAVE_AS_UTF8, open_text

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
