"""Reads a corpus into passages."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rollwright._agent.values import clean
from rollwright._records.errors import SettingsError
from rollwright._system.text import open_text

Corpus = str | os.PathLike[str] | Iterable[str | Mapping[str, Any]]
_TEXT_FILES = (".txt", ".md", ".rst")
_FORMS = f"Give a list of texts, a .jsonl file, or a folder of {', '.join(_TEXT_FILES)} files."


def passages(corpus: Corpus, size: int) -> list[tuple[str, str]]:
    """The title and the text of each."""
    rows: list[tuple[str, str]] = []
    for where, document in _documents(corpus):
        fields = document if isinstance(document, Mapping) else {"text": document}
        if not isinstance(text := fields.get("text"), str):
            raise SettingsError(f'{where} must be a string or a dict with a "text", but it is {document!r:.80}.')
        title = clean(str(fields.get("title") or ""))[:size]
        rows += [(title, piece) for piece in _cut(clean(text), size) if piece]
    if not rows:
        raise SettingsError(f"The corpus {corpus!r:.80} has no text. {_FORMS}")
    return rows


def _documents(corpus: Corpus) -> Iterator[tuple[str, Any]]:
    if not isinstance(corpus, str | os.PathLike):
        if isinstance(corpus, Mapping) or not isinstance(corpus, Iterable):
            raise SettingsError(f"The corpus is {corpus!r:.80}. {_FORMS}")
        yield from ((f"Document {number} of the corpus", item) for number, item in enumerate(corpus, start=1))
    elif os.path.isdir(corpus):
        for path in sorted(Path(corpus).rglob("*")):
            name = path.relative_to(corpus)
            if path.suffix.lower() in _TEXT_FILES and path.is_file() and not any(p[0] == "." for p in name.parts):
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
        places = (text.rfind(mark, start + size // 2, start + size) for mark in ("\n\n", "\n", ". ", " "))
        end = next((place + 1 for place in places if place >= 0), start + size)
        yield text[start:end].strip()
        start = end
    yield text[start:].strip()
