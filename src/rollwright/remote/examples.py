"""An example's values in msgpack, with their types kept. A reward function never sees a stand-in that looks real."""

import datetime
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn

from msgspec import msgpack

from rollwright.types.image_files import MAX_PIXELS, as_png, is_pil, open_header
from rollwright.types.values import pack, unpack

_TYPED = 16
"""The msgpack extension that holds `[kind, content]`. The journal's own have lower numbers."""
_MAX_DEPTH = 32
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_TIMES: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date, "time": datetime.time}


class Absent:
    """Takes the place of a value that cannot travel. Functions that leave it alone work, and any use is an error."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            f"This value of the example is a {self._kind}, which cannot be sent to a reward handler's URL. "
            "Store it in the example as text, numbers, bytes, lists and dicts."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Copying and pickling look for optional methods.
            raise AttributeError(name)
        self._refuse()

    __eq__ = __bool__ = __repr__ = __call__ = __len__ = __iter__ = __getitem__ = __array__ = _refuse


class _CannotTravel(Exception):
    pass


def typed(value: Any, depth: int = 0) -> Any:
    """The value as `pack` keeps it exactly."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    try:
        kind, content = _taken_apart(value, depth)
    except _CannotTravel:
        kind, content = "absent", type(value).__name__
    return msgpack.Ext(_TYPED, pack([kind, content])) if kind else content


def _taken_apart(value: Any, depth: int) -> tuple[str | None, Any]:
    name, numpy = type(value).__name__, sys.modules.get("numpy")
    if depth > _MAX_DEPTH:
        raise _CannotTravel
    if isinstance(value, list):
        return None, [typed(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        if all(type(key) is str and key.isascii() for key in value):
            return None, {key: typed(item, depth + 1) for key, item in value.items()}
        return "dict", [[_key(key, depth + 1), typed(item, depth + 1)] for key, item in value.items()]
    if type(value) is tuple:
        return name, [typed(item, depth + 1) for item in value]
    if type(value) in (set, frozenset):
        return name, [_key(item, depth + 1) for item in value]
    if type(value) in _TIMES.values():
        return name, value.isoformat()
    if type(value) is Fraction:
        return "fraction", [value.numerator, value.denominator]
    if type(value) is Decimal or isinstance(value, Path):
        return "decimal" if type(value) is Decimal else "path", str(value)
    if is_pil(value) and value.mode in _PNG_MODES and 0 < value.width * value.height <= MAX_PIXELS:
        with suppress(OSError, ValueError):
            return "image", as_png(value)
    is_array = numpy and type(value) is numpy.ndarray
    if (is_array or (numpy and isinstance(value, numpy.generic))) and value.dtype.kind in "biufcSUMm":
        if not value.dtype.itemsize:  # numpy's empty string
            return None, value.tolist()
        return "array", [value.dtype.str, list(value.shape) if is_array else None, value.tobytes()]
    raise _CannotTravel


def _key(key: Any, depth: int) -> Any:
    """An `Absent` cannot be hashed, so its whole dict or set stays behind."""
    if type(key) in (tuple, frozenset):
        for item in key:
            _key(item, depth + 1)
    elif key is not None and type(key) not in (bool, int, float, str, bytes):
        _taken_apart(key, depth)
    return typed(key, depth)


def unpack_typed(data: bytes | memoryview) -> Any:
    return msgpack.decode(data, ext_hook=_read_extension)


def _read_extension(code: int, data: memoryview) -> Any:
    if code != _TYPED:
        return unpack(msgpack.encode(msgpack.Ext(code, bytes(data))))
    kind, content = unpack_typed(data)
    return _READERS[kind](content)


def _array(content: list[Any]) -> Any:
    import numpy

    dtype, shape, data = content
    flat = numpy.frombuffer(data, dtype)  # It refuses arrays of objects.
    return flat[0] if shape is None else flat.reshape(shape).copy()


_READERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    **{name: kind.fromisoformat for name, kind in _TIMES.items()},
    "dict": dict,
    "fraction": lambda parts: Fraction(parts[0], parts[1]),
    "decimal": Decimal,
    "path": Path,
    "array": _array,
    "image": lambda data: open_header(data).copy(),
    "absent": Absent,
}
