"""The solution as its tests see it. This runs in the tests' process.

The solution's process can send any message at all, so every rule is kept on this side. There are two:

- The solution never judges itself. What a test expects is compared here, with plain values.
- The solution reaches only what the tests hand it, and nothing that leads on to their code, frames or files.
"""

import math
import operator
import os
from itertools import islice
from types import FunctionType, GeneratorType, SimpleNamespace
from typing import Any

from rollwright.rewards.sandboxed.proxies import (
    ARITHMETIC,
    CONVERSIONS,
    ORDER,
    Peer,
    ProxyClass,
    base_of,
    is_own_class,
    is_proxy,
    remotes,
)

_CONTAINERS = (tuple, list, dict, set, frozenset)
_DIFFERENCES = {f"__{form}{name}__" for name in ("sub", "xor") for form in ("", "r", "i")}
_COMPARING_METHODS = {"startswith", "endswith", "issubset", "issuperset", "isdisjoint"}
_CHANGES = {"__setitem__", "__delitem__", "__enter__", "__exit__", *(name for name in ARITHMETIC if name[2] == "i")}
"""The special methods that may change an object."""
_LABELS = {"__name__", "__qualname__", "__doc__"}
# The modules of standard objects whose public attributes are safe to offer: streams, queues, locks and data.
_OPEN_MODULES = {
    *("_io", "tempfile", "queue", "_queue", "threading", "_thread", "random", "re", "csv", "_csv", "ipaddress"),
    *("xml.etree.ElementTree", "zoneinfo"),
}
# Each message has to check every item of the containers that are kept in sync.
_MAX_SYNCED_ITEMS = 5000


class Solution(Peer):
    def __init__(self, reading: int, writing: int, names: dict[str, Any], source: str, records: list[str]) -> None:
        """`source` is that of the tests, and `records` are those of their classes that the solution may use."""
        super().__init__(reading, writing, names, sign=1)
        self._expects_stop = "StopIteration" in source
        self._records = records
        self._environment = dict(os.environ) if "environ" in source else None
        self._variables: dict[str, Any] = {}
        """The solution's globals that the tests use, other than functions and classes."""
        self._classes: set[int] = set()
        """The solution's classes that the tests take for classes. These sets hold the `id` of each proxy."""
        self._built: set[int] = set()
        """Objects that the tests made by calling a class. Any other may stand where they expect a plain value."""
        self._differences: set[int] = set()
        """Objects that the solution computed by adding or subtracting a test's value."""
        self._comparing: set[tuple[int, int]] = set()
        self._lengths: dict[int, int] = {}
        """What its objects have given as their lengths, since the tests last did anything that may change one."""

    def bind(self, name: str) -> bool:
        """Gives the tests one of the solution's globals, if it has it."""
        try:
            value = self.request("global", name)
        except AttributeError:
            return False
        self.names[name] = value
        if not callable(value):
            self._variables[name] = value
        return True

    def room(self) -> float:
        return math.inf if self.depth else _MAX_SYNCED_ITEMS

    def local_class_of(self, name: str) -> Any:
        return FunctionType if name == "builtins.function" else super().local_class_of(name)

    def request(self, *message: Any) -> Any:
        action = message[0]
        special = message[2] if action == "special" else None
        if action in ("call", "setattr", "delattr") or special in _CHANGES:
            self._lengths.clear()
        try:
            result = super().request(*message)
        except BaseException as error:
            self._check_error(type(error))
            # It would quietly end a `map` over the test's cases.
            if isinstance(error, StopIteration) and special != "__next__" and not self._expects_stop:
                raise RuntimeError("The solution raised StopIteration.") from None
            raise
        self._check_result(result)
        # Only the tests' name for it can tell, since a solution may define a class where they expect a function.
        if action == "global" and type(result) is ProxyClass and message[1][0].isupper() and "_" not in message[1]:
            self._classes.add(id(result))
        return result

    def _check_error(self, kind: type) -> None:
        """An exception that is a ValueError, a KeyError and a TypeError at once would be whichever a test expects."""
        standard = [each for each in kind.__mro__ if id(each) not in remotes and not is_own_class(each)]
        if any(not issubclass(standard[0], each) for each in standard):
            self.give_up()

    def _check_result(self, result: Any) -> None:
        """With `MyError = Exception`, a test's `except MyError` would catch anything, even its own failure."""
        for value in result if type(result) is tuple else [result]:
            if type(value) is type and issubclass(AssertionError, value) and value is not object:
                self.give_up()
        if self._built and not self.depth:
            self._built.discard(id(result))

    # What the tests do with the solution's objects

    def call(self, proxy: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for name in [name for name in self._records if name in self.names]:
            self._records.remove(name)
            self.request("offer", name, self.names[name])
        if self._environment is not None and self._environment != os.environ:
            self._environment = dict(os.environ)
            self.request("environ", tuple(self._environment.items()))
        result = super().call(proxy, args, kwargs)
        for name, value in list(self._variables.items()):  # The call may have assigned to a global.
            if self.names.get(name) is value:
                self.bind(name)
        if id(proxy) in self._classes and is_proxy(result):
            self._built.add(id(result))
        return result

    def attribute(self, proxy: Any, name: str) -> Any:
        if is_proxy(proxy):
            # A method that the prompt or the tests gave the class may be their oracle.
            local_class = remotes[id(type(proxy))].local_class
            for kind in local_class.__mro__ if is_own_class(local_class) else ():
                if isinstance(vars(kind).get(name), FunctionType | property | staticmethod | classmethod):
                    return vars(kind)[name].__get__(proxy, local_class)
        if id(proxy) in self._built:
            return super().attribute(proxy, name)
        base = base_of(proxy)
        compares = name in _COMPARING_METHODS
        if base and hasattr(base, name) and (compares or base in (str, bytes, int, float)):
            return getattr(self.plain(proxy), name)
        method = super().attribute(proxy, name)
        if not compares:
            return method

        def compare(other: Any) -> Any:
            if not is_proxy(other):
                raise TypeError(f"The solution gave a {type(proxy).__name__} in place of a string or a set.")
            return method(other)

        return compare

    def _decode_error(self, key: int, kind: Any, args: Any, attributes: Any, cause: Any) -> BaseException:
        error = super()._decode_error(key, kind, args, attributes, cause)
        if not _COMPARING_METHODS.isdisjoint(vars(error)):
            self.give_up()
        return error

    def plain(self, proxy: Any) -> Any:
        self._check_not_a_difference(proxy)
        return super().plain(proxy)

    def equal(self, proxy: Any, other: Any) -> Any:
        if base_of(proxy):
            return self.plain(proxy) == other
        if not is_proxy(other):
            return NotImplemented
        pair = (id(proxy), id(other))
        if proxy is other or pair in self._comparing:
            return True
        # Two of its objects are equal if their class says so and their fields bear that out.
        outermost = not self._comparing
        if outermost and self.request("special", proxy, "__eq__", (other,)) is not True:
            return False
        self._comparing.add(pair)
        try:
            fields = self.request("fields", proxy)
            return (bool(fields) or not outermost) and fields == self.request("fields", other)
        finally:
            self._comparing.remove(pair)

    def operate(self, proxy: Any, name: str, args: tuple[Any, ...]) -> Any:
        """Runs a special method. Whatever could decide a test is computed here, on plain values."""
        base = base_of(proxy)
        if name in CONVERSIONS:
            self._check_not_a_difference(proxy)
            if base and (not issubclass(base, _CONTAINERS) or name == "__bool__") and hasattr(base, name):
                return getattr(self.plain(proxy), name)(*args)
        if name == "__bool__" and base:
            return bool(self.plain(proxy))
        if (
            name in ("__len__", "__iter__")
            and id(proxy) not in self._built
            and any("__len__" in vars(kind) for kind in type(proxy).__mro__)
        ):
            return self._length(proxy) if name == "__len__" else self._items(proxy)
        if name == "__contains__" and id(proxy) not in self._built:
            return args[0] in (self.plain(proxy) if base else iter(proxy))
        if name in ORDER and not is_proxy(args[0]):
            return getattr(operator, name)(self.plain(proxy), args[0]) if base else NotImplemented
        if name in ARITHMETIC:
            return self._calculate(proxy, name, args)
        return super().operate(proxy, name, args)

    def _length(self, proxy: Any) -> int:
        if base_of(proxy):
            return len(self.plain(proxy))
        if id(proxy) not in self._lengths:
            self._lengths[id(proxy)] = super().operate(proxy, "__len__", ())
        return self._lengths[id(proxy)]

    def _items(self, proxy: Any) -> Any:
        """A result that had the right length and no items would pass `len(r) == n and all(ok(x) for x in r)`."""
        length = self._length(proxy)
        items = list(islice(super().operate(proxy, "__iter__", ()), length + 1))
        if len(items) != length:
            raise TypeError(f"The solution's {type(proxy).__name__} has another length than its number of items.")
        return iter(items)

    def _calculate(self, proxy: Any, name: str, args: tuple[Any, ...]) -> Any:
        """`abs(x - 2) < 1e-6` is a comparison too, and the solution would pass it if it could compute `x - 2`."""
        base = base_of(proxy)
        other = args[0]
        is_difference = id(proxy) in self._differences or id(other) in self._differences
        if is_proxy(other) and not is_difference:
            return super().operate(proxy, name, args)
        if base and not (name.startswith("__i") and hasattr(base, name)):
            # A vector may extend a tuple. But a test compares two sets with their operators.
            overridden = issubclass(base, tuple | list | dict) and name in remotes[id(type(proxy))].overrides
            if not overridden:
                return _calculate_plainly(name, self.plain(proxy), other)
        result = super().operate(proxy, name, args)
        if not is_proxy(result) or base_of(result) is not base:
            return NotImplemented
        adds_number = name.endswith("add__") and isinstance(other, int | float | complex) and other != 0
        if is_difference or name in _DIFFERENCES or adds_number:
            self._differences.add(id(result))
        return result

    def _check_not_a_difference(self, proxy: Any) -> None:
        if id(proxy) in self._differences:
            raise TypeError("The solution cannot measure its own distance from a test's value. Compare plain values.")

    # What the solution does with the tests' objects

    def perform(self, action: str, target: Any, *args: Any) -> Any:
        if action == "getattr" and not _may_read(target, *args):
            raise AttributeError(f"The tests' {type(target).__name__} has no attribute {args[0]!r} for the solution.")
        if action in ("setattr", "delattr") and not _may_write(target, args[0]):
            raise AttributeError(f"The solution cannot change {args[0]!r} of the tests' {type(target).__name__}.")
        # The class of every object is known there, and that of a file would open any file.
        if issubclass(type(target), type) and not is_own_class(target):
            raise TypeError(f"The solution cannot use the tests' class {target.__name__!r}.")
        if action == "call":
            return target(*args[0], **dict(args[1]))
        return super().perform(action, target, *args)


def _calculate_plainly(name: str, value: Any, other: Any) -> Any:
    if hasattr(operator, name):
        return getattr(operator, name)(value, other)
    return getattr(operator, f"__{name[3:]}")(other, value)  # A reflected one, such as __radd__


def _may_read(target: Any, name: str) -> bool:
    """Whether the solution may read this attribute of one of the tests' objects."""
    kind = type(target)
    if type(name) is not str:
        return False
    if name.startswith("__"):
        return name in _LABELS
    if is_own_class(target):
        return any(name in vars(each) for each in target.__mro__ if is_own_class(each))
    if is_own_class(kind) or kind is SimpleNamespace:
        return True
    if kind is GeneratorType:
        return name in ("send", "throw", "close")
    if name.startswith("_"):
        return False
    if kind.__module__ == "unittest.mock":  # Its children, but not the methods that configure it
        return not hasattr(kind, name) and name != "method_calls"
    return kind is FunctionType or kind.__module__ in _OPEN_MODULES


def _may_write(target: Any, name: str) -> bool:
    """Fields only. A method may be the tests' oracle."""
    kind = type(target)
    is_record = is_own_class(kind) or kind is SimpleNamespace
    return is_record and type(name) is str and not name.startswith("__") and not callable(getattr(kind, name, None))
