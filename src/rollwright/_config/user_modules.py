"""Finds the source of the user's own modules, as opposed to installed ones, without importing any."""

import dis
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep)


class Source(NamedTuple):
    file: str
    text: bytes
    code: CodeType


def is_users(file: str | None) -> bool:
    if not file or file.startswith(("<frozen", *_LIBRARY_FOLDERS)):
        return False
    return "/site-packages/" not in file and "/dist-packages/" not in file


def with_imports(names: Iterable[str]) -> dict[str, Source | None]:
    """These modules and all that the user's among them may import, by name. Only the user's have a source."""
    found: dict[str, Source | None] = {}
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) in found:
            continue
        found[name], spec = None, _find(name)
        if spec and spec.origin and spec.origin.endswith(".py") and is_users(spec.origin):
            with suppress(OSError, SyntaxError, ValueError):  # Importing it will say what is wrong.
                text = Path(spec.origin).read_bytes()
                code, imported = _compile(text, spec.parent)
                found[name] = Source(spec.origin, text, code)
                waiting += imported
                waiting += [spec.parent] if spec.parent else []
    return found


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and classes that it defines."""
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def imports(code: CodeType, package: str | None) -> Iterator[str]:
    """The names of the modules that the code may import, with their packages."""
    steps = list(instructions(code))
    for index, instruction in enumerate(steps):
        if instruction.opname == "IMPORT_NAME":
            level, members = (each.argval for each in steps[index - 2 : index])
            with suppress(ImportError):  # A relative import outside a package.
                name = resolve_name("." * level + instruction.argval, package)
                parts = name.split(".")
                yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))
                yield from (f"{name}.{member}" for member in members or ())


@lru_cache(maxsize=4096)
def _compile(text: bytes, package: str | None) -> tuple[CodeType, list[str]]:
    code = compile(text, "", "exec", dont_inherit=True)
    return code, list(imports(code, package))


def _find(name: str) -> ModuleSpec | None:
    """Unlike `find_spec` on a dotted name, this imports no package."""
    with suppress(ImportError, ValueError, KeyError):
        parent = name.rpartition(".")[0]
        if not parent or name in sys.modules:
            return find_spec(name)
        if (package := _find(parent)) and package.submodule_search_locations:
            return PathFinder.find_spec(name, list(package.submodule_search_locations))
    return None
