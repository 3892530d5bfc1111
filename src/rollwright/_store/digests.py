"""Digests of Python values, functions included, that are the same in the next process and in a moved folder.

A pickle would not do: it holds file names, line numbers and the order of sets, and only the name of a module.
"""

import dis
import importlib.metadata
import logging
import os
import random
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import xxhash

_MAX_DEPTH = 100
_SCALARS = (type(None), bool, float, complex, type(...))
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep)
# Their state differs from one process to the next, although the program is the same.
_VOLATILE = (random.Random, logging.Logger, type(os.environ))


def value_digest(value: object) -> str:
    """Covers all that a function of the user's refers to: globals, captured values, and the user's own modules.

    Code of an installed package is known by its version. A file that the code opens is not covered.
    """
    return _Walk().digest(value, os.getcwd(), 0).hex()


class _Walk:
    def __init__(self) -> None:
        # Holding each value keeps its id from being used again.
        self._seen: dict[int, tuple[object, bytes]] = {}
        self._files: set[str] = set()

    def digest(self, value: Any, home: str, depth: int) -> bytes:
        """`home` is the folder of the code that refers to the value."""
        kind = type(value)
        if kind in _SCALARS or kind is int:
            return _hash(kind.__name__, hex(value) if kind is int else repr(value))
        if kind is str:
            return _hash("str", _relative(value, home))
        if kind in (bytes, bytearray):
            return xxhash.xxh3_64_digest(value)
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        result = _hash(kind.__qualname__)  # It stands for the value inside a cycle, and if the value cannot be read.
        if depth > _MAX_DEPTH:
            return result
        self._seen[id(value)] = value, result
        with suppress(Exception):  # Such as a lock or an open file.
            if kind is FunctionType and _is_users(file := value.__code__.co_filename) and os.path.isfile(file):
                home = os.path.dirname(os.path.abspath(file))
            parts = [self.digest(part, home, depth + 1) for part in self._parts(value)]
            result = xxhash.xxh3_64_digest(result + b"".join(sorted(parts) if kind in (set, frozenset) else parts))
        self._seen[id(value)] = value, result
        return result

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
            yield from self._module(value.__name__)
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
        elif not isinstance(value, _VOLATILE) and not kind.__module__.startswith("numpy.random"):
            yield from _state(value)

    def _function(self, function: FunctionType) -> Iterator[object]:
        code = function.__code__
        yield from (code, function.__defaults__, function.__kwdefaults__, vars(function))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                yield cell.cell_contents
        if not _is_users(code.co_filename):
            yield _version(function.__globals__.get("__name__", ""))
            return
        # Only the globals that it reads, so that the settings in the same script are free to change.
        instructions = list(_instructions(code))
        names = sorted({each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        attributes = sorted({each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")})
        for name in names:
            if name in function.__globals__ and name != "__name__":
                yield (value := function.__globals__[name])
                # A module's source does not show the values that it read from a file or the environment.
                if isinstance(value, ModuleType) and _is_users(getattr(value, "__file__", None)):
                    yield [vars(value).get(attribute) for attribute in attributes if not attribute.startswith("__")]
        for name in _imports(instructions, function.__globals__.get("__package__")):
            yield from self._module(name)

    def _module(self, name: str) -> Iterator[object]:
        """The source of a module of the user's and of those that it imports, whether they are loaded yet or not."""
        yield name
        waiting = [name]
        while waiting:
            spec = _find(name := waiting.pop())
            if not (spec and spec.origin and spec.origin.endswith(".py") and _is_users(spec.origin)):
                yield _version(name)
            elif spec.origin not in self._files:
                self._files.add(spec.origin)
                yield (code := compile(Path(spec.origin).read_bytes(), "", "exec", dont_inherit=True))
                waiting += _imports(list(_instructions(code)), spec.parent)


def _class(kind: type) -> Iterator[object]:
    yield kind.__qualname__
    module = sys.modules.get(kind.__module__)
    if kind.__module__ != "__main__" and not _is_users(getattr(module, "__file__", None)):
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


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _imports(instructions: list[dis.Instruction], package: str | None) -> Iterator[str]:
    """The names of the modules that the code may import, with their packages."""
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in instructions[index - 2 : index])
            with suppress(ImportError):  # A relative import outside a package.
                name = resolve_name("." * level + instruction.argval, package)
                parts = name.split(".")
                yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))
                yield from (f"{name}.{member}" for member in members or ())


def _find(name: str) -> ModuleSpec | None:
    """Unlike `find_spec` on a dotted name, this imports no package."""
    with suppress(ImportError, ValueError, KeyError):
        parent = name.rpartition(".")[0]
        if not parent or name in sys.modules:
            return find_spec(name)
        if (package := _find(parent)) and package.submodule_search_locations:
            return PathFinder.find_spec(name, list(package.submodule_search_locations))
    return None


def _is_users(file: str | None) -> bool:
    if not file or file.startswith(("<frozen", *_LIBRARY_FOLDERS)):
        return False
    return "/site-packages/" not in file and "/dist-packages/" not in file


def _version(module: str) -> str:
    return _package_version(module.partition(".")[0])


@cache
def _package_version(package: str) -> str:
    with suppress(importlib.metadata.PackageNotFoundError, ValueError):
        return importlib.metadata.version(package)
    return ""


def _relative(text: str, home: str) -> str:
    """A path beside the code, or under the working folder, moves with them."""
    if text.startswith(os.sep):
        for folder in (home, os.getcwd()):
            if text == folder or text.startswith(folder + os.sep):
                return text.removeprefix(folder)
    return text


def _hash(*words: str) -> bytes:
    return xxhash.xxh3_64_digest("\0".join(words).encode(errors="surrogatepass"))
