"""Reads the rows of a data file."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from rollwright._records.errors import SettingsError

Rows = Iterator[tuple[str, object]]
"""Each row with its place, for error messages."""


def read_rows(file: str | os.PathLike[str], label: str) -> Rows:
    path = Path(os.path.abspath(os.path.expanduser(file)))
    suffix = path.suffix.lower()
    if suffix == ".py":
        raise SettingsError(f'{label} names {path} but no function in it. Write it as "file.py:name".')
    if suffix not in (".jsonl", ".json"):
        cause = "is not a .jsonl or .json file" if os.path.exists(path) else "does not exist"
        raise SettingsError(
            f"{label} names {path}, which {cause}. Only .jsonl and .json files are read: convert the data, "
            "or load it yourself and pass a list of dicts or a Hugging Face Dataset."
        )
    try:
        yield from _json_lines(path, label) if suffix == ".jsonl" else _json_list(path, label)
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
        raise SettingsError(f"{label} names {path}, which {cause}. Correct the path.") from None


def _json_lines(path: Path, label: str) -> Rows:
    # Bytes split on "\n" only. Text would also split on the U+2028 that a JSON string may hold.
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            text = _decode(line, path, number, label)
            if not text.strip():
                continue
            try:
                row = json.loads(text.rstrip("\r\n"))
            except json.JSONDecodeError as error:
                raise _invalid(error, path, number, label, "Write one JSON object on each line.") from None
            yield f"{path}, line {number}", row


def _json_list(path: Path, label: str) -> Rows:
    text = _decode(path.read_bytes(), path, 1, label)
    if not text.strip():
        return
    try:
        rows = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" or not text.lstrip().startswith("{"):
            raise _invalid(error, path, error.lineno, label, "Write a JSON list of objects.") from None
        # Dataset.to_json writes JSON Lines, whatever the file is called.
        yield from _json_lines(path, label)
        return
    if not isinstance(rows, list):
        raise SettingsError(f"{label}: {path} does not hold a list. Write a JSON list with one object per example.")
    for number, row in enumerate(rows, 1):
        yield f"{path}, item {number}", row


def _decode(data: bytes, path: Path, first_line: int, label: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise SettingsError(f"{label}: {path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None


def _invalid(error: json.JSONDecodeError, path: Path, line: int, label: str, fix: str) -> SettingsError:
    return SettingsError(f"{label}: {path}, line {line} is not valid JSON ({error.msg}: column {error.colno}). {fix}")
