"""Keyword search over a local corpus, ranked by SQLite's BM25."""

import sqlite3
import threading
import unicodedata
from collections.abc import Callable
from typing import Any

from rollwright._records.errors import ToolUnavailable
from rollwright._records.options import check_count
from rollwright.tools._corpus import Corpus, passages
from rollwright.tools._shared import ToolError, described

_MOST_WORDS, _LONGEST_QUERY = 64, 2000
_PASSAGE_CHARACTERS = 800
_DESCRIPTION = "Searches the documents for keywords and returns the passages that match best."


def search(
    corpus: Corpus,
    *,
    name: str = "search",
    description: str | None = None,
    results: int = 3,
) -> Callable[[str], str]:
    """A tool that returns the passages that best match a query.

    Args:
        corpus: Strings, or dicts with a "text" and maybe a "title"; a .jsonl file of them; or a folder of text files.
        name: What the model calls it.
        description: What the model is told.
        results: The most passages in a result.
    """
    check_count("results", results)
    index = _Index(passages(corpus, _PASSAGE_CHARACTERS))

    def run(query: str) -> str:
        if len(query) > _LONGEST_QUERY:
            raise ToolError(f"the query is longer than {_LONGEST_QUERY} characters.")
        found = index.best(query, results)
        shown = (f"[{rank}] " + (f"{title}\n{text}" if title else text) for rank, (title, text) in enumerate(found, 1))
        return "\n\n".join(shown) or "[no results]"

    return described(run, name, description or _DESCRIPTION)


class _Index:
    """Travels as its passages, and is built in the process that first searches it."""

    def __init__(self, rows: list[tuple[str, str]]) -> None:
        self._rows = rows
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Index, (self._rows,)

    def best(self, query: str, count: int) -> list[tuple[str, str]]:
        # Each word is quoted, so that nothing in a query is read as an operator.
        words = list(dict.fromkeys("".join(map(_space_out, query.lower())).split()))[:_MOST_WORDS]
        if not words:
            return []
        select = "SELECT rowid FROM passages WHERE passages MATCH ? ORDER BY bm25(passages), rowid LIMIT ?"
        with self._lock:
            try:
                self._connection = self._connection or self._build()
            except (sqlite3.Error, MemoryError) as error:
                raise ToolUnavailable(f"The search index failed: {error!r}. It needs a SQLite with FTS5.") from None
            found = self._connection.execute(select, [" OR ".join(f'"{word}"' for word in words), count]).fetchall()
        return [self._rows[number] for (number,) in found]

    def _build(self) -> sqlite3.Connection:
        connection = sqlite3.connect(":memory:", check_same_thread=False)
        with connection:
            connection.execute(
                "CREATE VIRTUAL TABLE passages USING fts5("
                "title, text, content='', tokenize='porter unicode61 remove_diacritics 2')"
            )
            rows = ((number, *row) for number, row in enumerate(self._rows))
            connection.executemany("INSERT INTO passages(rowid, title, text) VALUES (?, ?, ?)", rows)
        return connection


def _space_out(letter: str) -> str:
    """Keeps letters, digits and the marks that belong to them."""
    return letter if unicodedata.category(letter)[0] in "LNM" else " "
