"""Recognises the values that differ from one start of an unchanged program to the next, and so are no edit of it."""

import datetime
import itertools
import logging
import os
import random
import re
import stat
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from http.cookiejar import CookieJar
from types import FunctionType

import psutil

from rollwright._config.user_modules import instructions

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


class Volatile:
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
