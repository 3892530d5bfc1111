"""Values as they are stored and sent: msgpack for any value, and derived seeds.

Examples and notes are the user's, and nothing in them may end a run.
"""

import os
from array import array
from collections.abc import Mapping
from hashlib import blake2b
from itertools import pairwise
from typing import Any

from msgspec import Raw, msgpack

from rollwright.types.tokens import Column, Ragged

# The numbers of our msgpack extensions.
_BIG_INT = 1
_BROKEN_TEXT = 2
_ARRAYS = {"i": 3, "q": 4, "d": 5}
_RAGGED = 6
_TYPECODES = {code: typecode for typecode, code in _ARRAYS.items()}
_MAX_DEPTH = 64
_MAX_ARRAY = 65_536
_MAX_REPR = 1_000
_KEPT = frozenset({type(None), float, bool, bytes, msgpack.Ext, Raw})
_MIN_INT, _MAX_INT = -(2**63), 2**64 - 1


def pack(value: object) -> bytes:
    return msgpack.encode(plain(value))


def prepacked(value: object) -> Raw:
    """For a value that is nearly always plain already. `pack` takes the result as it is, and is spared the walk."""
    try:
        return Raw(msgpack.encode(value))
    except (TypeError, ValueError, OverflowError, RecursionError):
        return Raw(pack(value))


def unpack(data: bytes) -> Any:
    return msgpack.decode(data, ext_hook=_read_extension)


def plain(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """JSON-like values are kept exactly, arrays, tuples and sets become lists, and the rest becomes its repr."""
    kind = type(value)
    if kind in _KEPT or (kind is str and value.isascii()) or (kind is int and _MIN_INT <= value <= _MAX_INT):
        return value
    if (kind is list and _only_numbers(value)) or (kind is dict and not value):
        return value
    if isinstance(value, int):
        number = int(value)
        if _MIN_INT <= number <= _MAX_INT:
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
    """Checks a long list of ids or scores with no call for each item."""
    kinds = set(map(type, values))
    return kinds <= {float} or (kinds == {int} and min(values) >= _MIN_INT and max(values) <= _MAX_INT)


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


def pack_column(column: Column) -> msgpack.Ext:
    """A column as its bytes, which `unpack` gives back as a list. They are little-endian, as torch's platforms are."""
    if isinstance(column, Ragged):
        return msgpack.Ext(_RAGGED, msgpack.encode([pack_column(each) for each in (column.offsets, *column.members)]))
    return msgpack.Ext(_ARRAYS[column.typecode], column.tobytes())


def _read_extension(code: int, data: memoryview) -> Any:
    if code in _TYPECODES:
        return array(_TYPECODES[code], bytes(data)).tolist()
    if code == _RAGGED:
        offsets, *members = unpack(bytes(data))
        items = members[0] if len(members) == 1 else [list(item) for item in zip(*members, strict=True)]
        return [items[start:end] for start, end in pairwise(offsets)]
    return int.from_bytes(data, signed=True) if code == _BIG_INT else bytes(data).decode(errors="surrogatepass")


def _hash64(parts: tuple[int | str, ...]) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest())


def derive_seed(*parts: int | str) -> int:
    """A seed that depends on what a thing is, never on when it ran. It is below 2**31, which every library accepts."""
    return _hash64(parts) >> 33


def derive_uniform(*parts: int | str) -> float:
    """A number in [0, 1)."""
    return (_hash64(parts) >> 11) / 2**53
