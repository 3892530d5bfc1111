"""The types that pass by value between a solution and its tests.

The receiver builds each value from its parts with the real type, so no value brings behaviour with it.
"""

import importlib
from collections.abc import Callable, Iterable
from typing import Any

Split = Callable[[Any, Any], Iterable[Any]]
"""From a type and a value to the value's parts."""
Build = Callable[[Any, list[Any]], Any]
"""From a type and the parts to a new value."""


def _attributes(*names: str) -> tuple[Split, Build]:
    """For a type whose constructor takes these attributes in order."""
    return lambda kind, value: [getattr(value, name) for name in names], lambda kind, parts: kind(*parts)


def _with_fold(*names: str) -> tuple[Split, Build]:
    split, _ = _attributes(*names, "fold")
    return split, lambda kind, parts: kind(*parts[:-1], fold=parts[-1])


_ITEMS: tuple[Split, Build] = (lambda kind, value: kind.__iter__(value), lambda kind, parts: kind(parts))
_TEXT: tuple[Split, Build] = (lambda kind, value: [kind.__str__(value)], lambda kind, parts: kind(*parts))
_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo")

IMMUTABLE: dict[str, tuple[Split, Build]] = {
    "builtins.int": (lambda _, value: [hex(int.__int__(value))], lambda _, parts: int(parts[0], 16)),
    "builtins.float": (lambda _, value: [float.__float__(value)], lambda _, parts: float(parts[0])),
    "builtins.str": _TEXT,
    "builtins.bytes": (lambda _, value: [bytes.hex(value)], lambda _, parts: bytes.fromhex(parts[0])),
    "builtins.complex": _attributes("real", "imag"),
    "builtins.tuple": _ITEMS,
    "builtins.frozenset": _ITEMS,
    "builtins.range": _attributes("start", "stop", "step"),
    "builtins.slice": _attributes("start", "stop", "step"),
    "builtins.dict_keys": (_ITEMS[0], lambda _, parts: dict.fromkeys(parts).keys()),
    "builtins.dict_items": (_ITEMS[0], lambda _, parts: dict(parts).items()),
    "builtins.odict_keys": (_ITEMS[0], lambda _, parts: dict.fromkeys(parts).keys()),
    "builtins.odict_items": (_ITEMS[0], lambda _, parts: dict(parts).items()),
    "builtins.ellipsis": (lambda *_: [], lambda *_: ...),
    "builtins.NotImplementedType": (lambda *_: [], lambda *_: NotImplemented),
    "array.array": (lambda _, value: [value.typecode, *value], lambda kind, parts: kind(parts[0], parts[1:])),
    "datetime.date": _attributes(*_DATE),
    "datetime.time": _with_fold(*_TIME),
    "datetime.datetime": _with_fold(*_DATE, *_TIME),
    "datetime.timedelta": _attributes("days", "seconds", "microseconds"),
    "datetime.timezone": (lambda _, value: value.__getinitargs__(), lambda kind, parts: kind(*parts)),
    "decimal.Decimal": _TEXT,
    "fractions.Fraction": _attributes("numerator", "denominator"),
    "pathlib.PosixPath": _TEXT,
    "pathlib.PurePosixPath": _TEXT,
    "re.Pattern": (_attributes("pattern", "flags")[0], lambda _, parts: importlib.import_module("re").compile(*parts)),
    "uuid.UUID": _TEXT,
}
MUTABLE = {
    "builtins.list",
    "builtins.dict",
    "builtins.set",
    "builtins.bytearray",
    "collections.deque",
    "collections.Counter",
    "collections.OrderedDict",
    "collections.defaultdict",
}
_OTHER_TYPES = {"builtins.bool", "builtins.object"}
# The modules whose exceptions keep their types. Not unittest, since raising its SkipTest would pass a test.
_ERROR_MODULES = {
    "builtins",
    "asyncio.exceptions",
    "binascii",
    "configparser",
    "_csv",
    "dataclasses",
    "decimal",
    "graphlib",
    "io",
    "json.decoder",
    "queue",
    "_queue",
    "re",
    "sqlite3",
    "statistics",
    "struct",
    "zlib",
}


def name_of(kind: type) -> str:
    module = str(kind.__module__)
    return f"{'pathlib' if module.startswith('pathlib.') else module}.{kind.__name__}"  # Python 3.13 has a submodule.


def find_type(name: str) -> Any:
    """The standard type of that name, if it is a plain type or an exception. Calling one of these does no harm."""
    module, _, short = name.rpartition(".")
    if name in IMMUTABLE or name in MUTABLE or name in _OTHER_TYPES:
        return getattr(importlib.import_module(module), short, None)
    if module in _ERROR_MODULES:
        found = getattr(importlib.import_module(module), short, None)
        if isinstance(found, type) and issubclass(found, BaseException):
            return found
    return None


def plain_base(kind: type) -> Any:
    """The plain type that a class extends, as a namedtuple extends tuple, or None."""
    return next((base for base in kind.__mro__ if name_of(base) in IMMUTABLE or name_of(base) in MUTABLE), None)


def as_plain(value: Any) -> Any:
    """A copy of a subclass's instance, without the subclass."""
    base = plain_base(type(value))
    if name_of(base) in IMMUTABLE:
        split, build = IMMUTABLE[name_of(base)]
        return build(base, list(split(base, value)))
    copy = base()
    fill(copy, contents(base, value))
    return copy


def contents(kind: Any, container: Any) -> list[Any]:
    """What a mutable container holds. For a dict that is its default factory, its keys and then its values."""
    if issubclass(kind, dict):
        return [getattr(container, "default_factory", None), *kind.keys(container), *kind.values(container)]
    return list(kind.__iter__(container))


def fill(container: Any, parts: list[Any]) -> None:
    """The inverse of `contents`, in place."""
    container.clear()
    if isinstance(container, dict):
        if hasattr(container, "default_factory"):
            container.default_factory = parts[0]
        middle = len(parts) // 2 + 1
        for key, value in zip(parts[1:middle], parts[middle:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(parts)
    else:
        container.extend(parts)
