"""Digests of Python values, functions included, that are the same in the next process and in a moved folder.

A pickle would not do: it holds file names, line numbers and the order of sets, and only the name of a module.
"""

import datetime
import importlib.metadata
import itertools
import logging
import os
import random
import re
import stat
import sys
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from http.cookiejar import CookieJar
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import psutil
import xxhash

from rollwright.config.importing import global_names, imports, instructions, is_users, with_imports

_TYPES = (random.Random, logging.Logger, type(os.environ), itertools.count, uuid.UUID, CookieJar)
# These hold open connections, progress, or the state of a generator of random numbers.
_TYPE_PREFIXES = (
    "httpcore.",
    "httpcore2.",
    "httpx._client.ClientState",
    "httpx2._client.ClientState",
    "urllib3.",
    "tqdm.",
    "numpy.random.",
)
_MADE_UP_TEXT = re.compile(
    r"""
    \btmp[a-z0-9_]{8}\b  # tempfile's names
    | 20\d\d-?[01]\d-?[0-3]\d[-_T ]?[0-2]\d[-_:]?[0-5]\d[-_:]?[0-5]\d(\.\d+)?  # a date and a time, to the second
    | [0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}  # uuid4
    """,
    re.VERBOSE,
)
_LONGEST_DEADLINE_SECONDS = 30 * 86400
_CONTAINERS = (dict, list, set, deque)
_MUTATORS = {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "popitem", "setdefault", "update"}
_VARIABLE_STORES = ("STORE_GLOBAL", "STORE_DEREF")

_MAX_DEPTH = 100
# Among more values than this, some number would equal a reading of a clock by chance.
_TABLE_SIZE = 200
_SCALARS = (type(None), bool, float, complex, type(...))

_first_seen: dict[str, tuple[object, str]] = {}
"""By a module's file: the `__spec__` that it was imported with, and the digest of its code when it was first seen."""


class Volatile:
    """Recognises the values that differ from one start of an unchanged program to the next, and so are no edit."""

    def __init__(self) -> None:
        self._now, self._monotonic = time.time(), time.monotonic()
        self._age = self._now - psutil.Process().create_time() + 2  # That time is only exact to a second.
        self._temporary = re.compile(re.escape(tempfile.gettempdir()) + "/[^/]+")

    def covers(self, value: object) -> bool:
        """Whether it is of a kind that always differs."""
        kind = type(value)
        return issubclass(kind, _TYPES) or f"{kind.__module__}.{kind.__name__}".startswith(_TYPE_PREFIXES)

    def is_time(self, value: object) -> bool:
        """Whether this process may have read it from a clock, or set it as a deadline."""
        if type(value) is datetime.datetime:
            with suppress(OverflowError, ValueError):
                value = value.timestamp()
        if type(value) is int:
            return any((self._now - self._age) * unit <= value <= self._now * unit for unit in (1, 1e3, 1e9))
        if type(value) is float:
            # The monotonic clock may show any small number, but a number that someone typed has few digits.
            is_monotonic = self._monotonic - self._age <= value <= self._monotonic and round(value, 4) != value
            return is_monotonic or -self._age <= value - self._now <= _LONGEST_DEADLINE_SECONDS
        return False

    def mask(self, text: str) -> str:
        """Takes out temporary names, time stamps and random ids."""
        if (match := self._temporary.match(text)) and _is_private(match[0]):  # `mkdtemp` with a prefix.
            text = "/*" + text[match.end() :]
        return _MADE_UP_TEXT.sub("*", text)


def _is_private(path: str) -> bool:
    with suppress(OSError, ValueError):
        return stat.S_IMODE(os.stat(path).st_mode) in (0o700, 0o600)
    return False


def written_by(function: FunctionType) -> Iterator[object]:
    """Its counters and caches: the id of each container that it writes into, and the `variable`s that it assigns."""
    code, steps = function.__code__, list(instructions(function.__code__))
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    # In the source, `cache[key] = ...` and `cache.add(...)` begin where `cache` does.
    writes = {
        each.positions[::2]
        for each in steps
        if each.positions
        and (
            each.opname == "STORE_SUBSCR" or (each.opname in ("LOAD_METHOD", "LOAD_ATTR") and each.argval in _MUTATORS)
        )
    }
    owner: object
    for each in steps:
        if each.opname.endswith("_GLOBAL"):
            owner, value = function.__globals__, function.__globals__.get(each.argval)
        elif each.opname.endswith("_DEREF") and each.argval in cells:
            owner, value = cells[each.argval], None
            with suppress(ValueError):  # The cell is empty.
                value = cells[each.argval].cell_contents
        else:
            continue
        if each.opname in _VARIABLE_STORES:
            yield variable(owner, each.argval)
        elif isinstance(value, _CONTAINERS) and each.positions and each.positions[::2] in writes:
            yield id(value)


def variable(owner: object, name: str) -> tuple[int, str]:
    """`owner` is a module's globals, or a closure's cell."""
    return id(owner), name


def value_digest(value: object) -> str:
    """For data, in which every number and text counts."""
    return _Walk(None, set()).digest(value, os.getcwd(), 0).hex()


def code_digest(value: object) -> str:
    """Covers all that a function of the user's refers to: globals, captured values, and the user's own modules.

    Code of an installed package is known by its version. A file that the code opens is not covered, nor are volatile
    values, such as the time of the start, or the counters and caches that the code itself writes to.
    """
    written: set[object] = set()
    digest = _Walk(Volatile(), written).digest(value, os.getcwd(), 0)
    if written:  # One function may have read a cache before the walk came to another that writes to it.
        digest = _Walk(Volatile(), written).digest(value, os.getcwd(), 0)
    return digest.hex()


class _Walk:
    def __init__(self, volatile: Volatile | None, written: set[object]) -> None:
        """It skips what is in `written`, and adds to that."""
        self._volatile, self._written = volatile, written
        # Holding each value keeps its id from being used again.
        self._seen: dict[int, tuple[object, bytes]] = {}
        self._checked_modules: set[str] = set()

    def digest(self, value: Any, home: str, depth: int, in_table: bool = False) -> bytes:
        """`home` is the folder of the code that refers to the value."""
        kind = type(value)
        if self._volatile and not in_table and self._volatile.is_time(value):
            return _hash("volatile")
        if kind in _SCALARS or kind is int:
            return _hash(kind.__name__, hex(value) if kind is int else repr(value))
        if kind is str:
            return _hash("str", self._text(value, home))
        if kind in (bytes, bytearray):
            return xxhash.xxh3_64_digest(value)
        if self._volatile and (id(value) in self._written or self._volatile.covers(value)):
            return _hash("volatile")
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        result = _hash(kind.__qualname__)  # It stands for the value inside a cycle, and if the value cannot be read.
        if depth > _MAX_DEPTH:
            return result
        self._seen[id(value)] = value, result
        with suppress(Exception):  # Such as a lock or an open file.
            if kind is FunctionType and is_users(file := value.__code__.co_filename) and os.path.isfile(file):
                home = os.path.dirname(os.path.abspath(file))
            in_table = in_table or (kind in (list, tuple, set, frozenset, dict) and len(value) > _TABLE_SIZE)
            parts = [self.digest(part, home, depth + 1, in_table) for part in self._parts(value)]
            result = xxhash.xxh3_64_digest(result + b"".join(sorted(parts) if kind in (set, frozenset) else parts))
        self._seen[id(value)] = value, result
        return result

    def _text(self, text: str, home: str) -> str:
        """A path beside the code, or under the working folder, moves with them."""
        mask = self._volatile.mask if self._volatile else str
        text = mask(text)
        if text.startswith(os.sep):
            for folder in (mask(home), mask(os.getcwd())):
                if text == folder or text.startswith(folder + os.sep):
                    return text.removeprefix(folder)
        return text

    def _parts(self, value: Any) -> Iterator[object]:
        kind = type(value)
        if kind in (list, tuple, set, frozenset):
            yield from value
        elif kind in (dict, MappingProxyType):
            # A dict that was built from a set has another order in each process.
            for key in sorted(value) if all(type(key) is str for key in value) else value:
                yield from (key, value[key])
        elif kind is CodeType:
            yield from (value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, value.co_varnames)
        elif kind is FunctionType:
            yield from self._function(value)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, ModuleType):
            yield from _module(value.__name__)
        elif isinstance(value, type):
            yield from _class(value)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, cached_property):
            yield value.func
        elif isinstance(value, os.PathLike):
            yield os.fspath(value)
        elif isinstance(value, staticmethod | classmethod) or hasattr(kind, "cache_info"):
            yield value.__wrapped__
        elif hasattr(kind, "__array__"):
            yield from _array(value)
        else:
            yield from _state(value)

    def _function(self, function: FunctionType) -> Iterator[object]:
        code = function.__code__
        yield from (code, function.__defaults__, function.__kwdefaults__, vars(function))
        if is_users(code.co_filename):
            self._written.update(written_by(function))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if variable(cell, name) not in self._written:
                with suppress(ValueError):  # The cell is empty.
                    yield cell.cell_contents
        module = function.__globals__.get("__name__", "")
        if not is_users(code.co_filename):
            yield _version(module)
            return
        # Only the globals that it reads, so that the settings in the same script are free to change.
        steps = list(instructions(code))
        names = global_names(code) - {"__name__"}
        attributes = {each.argval for each in steps if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        for value in self._variables(function.__globals__, names):
            yield value
            # A module's source does not show the values that it read from a file or the environment.
            if isinstance(value, ModuleType) and is_users(getattr(value, "__file__", None)):
                yield self._variables(vars(value), {name for name in attributes if not name.startswith("__")})
        for name in imports(code, function.__globals__.get("__package__")):
            yield from _module(name)
        if module != "__main__" and module not in self._checked_modules:
            self._checked_modules.add(module)
            yield from _edits_since_import(module)

    def _variables(self, namespace: dict[str, Any], names: set[str]) -> list[object]:
        present = sorted(names & namespace.keys())
        return [namespace[name] for name in present if variable(namespace, name) not in self._written]


def _module(name: str) -> Iterator[object]:
    """The source of a module of the user's and of those that it imports, whether they are loaded yet or not."""
    yield name
    for each, source in with_imports([name]).items():
        yield source.code if source else _version(each)


def _edits_since_import(name: str) -> Iterator[str]:
    """A notebook keeps the module that it has imported, but its next run's workers import the edited file."""
    for each, source in with_imports([name]).items():
        if source:
            spec, digest = getattr(sys.modules.get(each), "__spec__", None), value_digest(source.code)
            if source.file not in _first_seen or _first_seen[source.file][0] is not spec:
                _first_seen[source.file] = spec, digest
            if _first_seen[source.file][1] != digest:
                yield digest


def _class(kind: type) -> Iterator[object]:
    yield kind.__qualname__
    module = sys.modules.get(kind.__module__)
    if kind.__module__ != "__main__" and not is_users(getattr(module, "__file__", None)):
        yield _version(kind.__module__)
        return
    yield kind.__bases__
    # Under names such as __x__ and _x_, libraries keep tables that hold addresses.
    yield {name: item for name, item in vars(kind).items() if not name.endswith("_") or type(item) is FunctionType}


def _array(value: Any) -> Iterator[object]:
    """For numpy, pandas and torch. The pickle of a tensor holds an address."""
    import numpy

    array = numpy.asarray(value.detach() if hasattr(value, "detach") else value)
    yield from (array.shape, array.dtype.str, array.tolist() if array.dtype.hasobject else array.tobytes())


def _state(value: Any) -> Iterator[object]:
    """What pickle would keep of an object or, if it refuses, the object's attributes."""
    yield type(value)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        reduced = None
    if isinstance(reduced, tuple):
        yield from reduced[1:3]
        yield from (list(items) for items in reduced[3:5] if items)
    else:
        yield from (reduced, getattr(value, "pattern", None), getattr(value, "__dict__", None))


def _version(module: str) -> str:
    return _package_version(module.partition(".")[0])


@cache
def _package_version(package: str) -> str:
    with suppress(importlib.metadata.PackageNotFoundError, ValueError):
        return importlib.metadata.version(package)
    return ""


def _hash(*words: str) -> bytes:
    return xxhash.xxh3_64_digest("\0".join(words).encode(errors="surrogatepass"))
