"""Packs any value into msgpack. Examples and notes are the user's, and nothing in them may end a run."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec import msgpack

_BIG_INT, _BROKEN_TEXT = 1, 2
_MAX_DEPTH = 64
_MAX_ARRAY = 65_536
_MAX_REPR = 1_000
_KEPT = frozenset({type(None), float, bool, bytes, msgpack.Ext})
_LEAST_INT, _MOST_INT = -(2**63), 2**64 - 1


def pack(value: object) -> bytes:
    return msgpack.encode(plain(value))


def unpack(data: bytes) -> Any:
    return msgpack.decode(data, ext_hook=_read_extension)


def plain(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """JSON-like values are kept exactly, arrays, tuples and sets become lists, and the rest becomes its repr."""
    kind = type(value)
    if kind in _KEPT or (kind is str and value.isascii()) or (kind is list and _only_numbers(value)):
        return value
    if isinstance(value, int):
        number = int(value)
        if _LEAST_INT <= number <= _MOST_INT:
            return number
        return msgpack.Ext(_BIG_INT, number.to_bytes(number.bit_length() // 8 + 1, signed=True))
    if isinstance(value, str):
        return _text(str.__str__(value))
    if id(value) in parents or len(parents) > _MAX_DEPTH:
        return "..."
    try:
        return _compound(value, (*parents, id(value)))
    except Exception:
        return f"<{kind.__name__}>"


def _only_numbers(values: list[Any]) -> bool:
    """Most of a journal is lists of ids and log-probabilities, which this checks with no call for each."""
    kinds = set(map(type, values))
    return kinds <= {float} or (kinds == {int} and min(values) >= _LEAST_INT and max(values) <= _MOST_INT)


def _compound(value: Any, parents: tuple[int, ...]) -> Any:
    if type(value) is dict or isinstance(value, Mapping):
        return {
            key if type(key) is str and key.isascii() else _key(key): plain(item, parents)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, parents) for item in value]
    if isinstance(value, float):
        return float(value)
    if isinstance(value, os.PathLike):
        return plain(os.fspath(value))
    if hasattr(value, "tolist") and not (isinstance(size := getattr(value, "size", 0), int) and size > _MAX_ARRAY):
        return plain(value.tolist(), parents)
    if hasattr(value, "model_dump"):  # a pydantic model
        return plain(value.model_dump(), parents)
    return _text(repr(value)[:_MAX_REPR])


def _key(key: object) -> Any:
    kept = plain(key)
    if not isinstance(kept, list | dict | msgpack.Ext):  # These cannot be hashed.
        return kept
    try:
        return str(key).encode(errors="backslashreplace").decode()
    except Exception:
        return f"<{type(key).__name__}>"


def _text(text: str) -> str | msgpack.Ext:
    try:
        text.encode()
    except UnicodeEncodeError:
        return msgpack.Ext(_BROKEN_TEXT, text.encode(errors="surrogatepass"))
    return text


def _read_extension(code: int, data: memoryview) -> int | str:
    return int.from_bytes(data, signed=True) if code == _BIG_INT else bytes(data).decode(errors="surrogatepass")
