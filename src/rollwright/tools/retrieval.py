"""Keyword search over a local corpus, ranked by SQLite's BM25."""

import json
import os
import sqlite3
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollwright.tools.builtin import ToolError, described
from rollwright.types.errors import SettingsError, ToolUnavailable
from rollwright.utils.checks import check_count
from rollwright.utils.files import open_text
from rollwright.utils.user_code import valid_text

Corpus = str | os.PathLike[str] | Iterable[str | Mapping[str, Any]]
_TEXT_FILES = (".txt", ".md", ".rst")
_FORMS = f"Give a list of texts, a .jsonl file, or a folder of {', '.join(_TEXT_FILES)} files."

_MAX_WORDS = 64
_MAX_QUERY_CHARACTERS = 2000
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
    index = _SearchIndex(passages(corpus, _PASSAGE_CHARACTERS))

    def run(query: str) -> str:
        if len(query) > _MAX_QUERY_CHARACTERS:
            raise ToolError(f"the query is longer than {_MAX_QUERY_CHARACTERS} characters.")
        found = index.best(query, results)
        shown = (f"[{rank}] " + (f"{title}\n{text}" if title else text) for rank, (title, text) in enumerate(found, 1))
        return "\n\n".join(shown) or "[no results]"

    return described(run, name, description or _DESCRIPTION)


def passages(corpus: Corpus, size: int) -> list[tuple[str, str]]:
    """The corpus as pairs of a title and a text, each of at most `size` characters."""
    rows: list[tuple[str, str]] = []
    for where, document in _documents(corpus):
        fields = document if isinstance(document, Mapping) else {"text": document}
        text = fields.get("text")
        if not isinstance(text, str):
            raise SettingsError(f'{where} must be a string or a dict with a "text", but it is {document!r:.80}.')
        title = valid_text(str(fields.get("title") or ""))[:size]
        rows += [(title, piece) for piece in _cut(valid_text(text), size) if piece]
    if not rows:
        raise SettingsError(f"The corpus {corpus!r:.80} has no text. {_FORMS}")
    return rows


def _documents(corpus: Corpus) -> Iterator[tuple[str, Any]]:
    """Each document, after the words that name it in an error."""
    if not isinstance(corpus, str | os.PathLike):
        if isinstance(corpus, Mapping) or not isinstance(corpus, Iterable):
            raise SettingsError(f"The corpus is {corpus!r:.80}. {_FORMS}")
        yield from ((f"Document {number} of the corpus", item) for number, item in enumerate(corpus, start=1))
    elif os.path.isdir(corpus):
        for path in sorted(Path(corpus).rglob("*")):
            name = path.relative_to(corpus)
            is_hidden = any(part.startswith(".") for part in name.parts)
            if path.suffix.lower() in _TEXT_FILES and path.is_file() and not is_hidden:
                yield str(path), {"title": name.as_posix(), "text": _read(path)}
    elif os.path.isfile(corpus) and Path(corpus).suffix.lower() == ".jsonl":
        for number, line in enumerate(_read(Path(corpus)).split("\n"), start=1):
            if line.strip():
                try:
                    yield f"Line {number} of {corpus}", json.loads(line)
                except ValueError as error:
                    raise SettingsError(f"Line {number} of {corpus} is not JSON: {error}.") from None
    else:
        raise SettingsError(f"The corpus {os.fspath(corpus)!r:.200} is not a folder or a .jsonl file. {_FORMS}")


def _read(path: Path) -> str:
    try:
        with open_text(path) as file:
            return file.read()
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None


def _cut(text: str, size: int) -> Iterator[str]:
    """Cuts at the end of a paragraph, a line, a sentence or a word, in that order of preference."""
    start = 0
    while len(text) - start > size:
        positions = (text.rfind(mark, start + size // 2, start + size) for mark in ("\n\n", "\n", ". ", " "))
        end = next((position + 1 for position in positions if position >= 0), start + size)
        yield text[start:end].strip()
        start = end
    yield text[start:].strip()


class _SearchIndex:
    """A full-text index. It is pickled as its passages, and built in the process that first searches it."""

    def __init__(self, rows: list[tuple[str, str]]) -> None:
        self._rows = rows
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _SearchIndex, (self._rows,)

    def best(self, query: str, count: int) -> list[tuple[str, str]]:
        # Each word is quoted, so that nothing in a query is read as an operator.
        letters = "".join(map(_space_out, query.lower()))
        words = list(dict.fromkeys(letters.split()))[:_MAX_WORDS]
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
