"""Reads a JSON list or JSON Lines a row at a time. Tools write either under both suffixes."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from rollwright._config.data.rows import Rows
from rollwright._config.wording import brief
from rollwright._records.errors import SettingsError
from rollwright._system.text import SAVE_AS_UTF8, open_text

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
