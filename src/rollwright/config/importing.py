"""The user's code: loads the functions that settings name, imports their files, and reads their source and bytecode.

A file that "file.py:name" points to is imported again only after an edit.
"""

import dis
import hashlib
import importlib.util
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from rollwright.config.task import Code, Task, split_reference
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import brief, suggest
from rollwright.utils.user_code import user_traceback

Function = Callable[..., Any]

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep)
_PREFIX = "_rollwright_user_"

_folders: list[str] = []
"""What this module has added to sys.path."""
_under_way: set[Path] = set()
"""The files whose import has begun and not ended."""
_imported: dict[Path, bytes] = {}
"""The source of each named file, as it was imported."""
_pinned: dict[str, bytes] = {}
"""In a worker: the source of the user's files as it was when the run started, by their real paths."""
_code_from_disk = SourceFileLoader.get_code


def load_function(code: Code, label: str, arguments: tuple[str, ...]) -> Function:
    """The function that `code` is or names, checked to take `arguments`. `label` names the setting for errors."""
    function = resolve_function(code, label) if isinstance(code, str) else code
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SettingsError(f"{label} is a generator. Make it `return` its result instead of yielding it.")
    try:
        # A decorator may supply some of the arguments of the function that it wraps.
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return function  # Some built-in functions state no signature.
    try:
        signature.bind(*arguments)
    except TypeError:
        raise SettingsError(
            f"{label} is called with ({', '.join(arguments)}), but the function takes "
            f"({', '.join(signature.parameters)}). Change its parameters, or give the others defaults."
        ) from None
    return function


def resolve_function(code: str, label: str) -> Function:
    reference = split_reference(code)
    if reference is None:
        raise SettingsError(f'{label} is {code!r}, which names no function. Write it as "file.py:name".')
    file, name = reference
    found: Any = import_file(file, label)
    for part in name.split("."):
        if not hasattr(found, part):
            functions = [key for key in dir(found) if not key.startswith("_") and callable(getattr(found, key, None))]
            raise SettingsError(f"{label}: {file} defines no `{name}`. {suggest(part, functions)}")
        found = getattr(found, part)
    if not callable(found):
        raise SettingsError(f"{label}: `{name}` in {file} is {brief(found)}, not a function. Name a function.")
    function: Function = found
    return function


def load_memory(task: Task) -> Function | None:
    if task.memory is None:
        return None
    label = f"Task {task.name!r}: `memory`"
    function = load_function(task.memory, label, ("memory", "episodes"))
    if inspect.iscoroutinefunction(function):
        raise SettingsError(f"{label} is async. Make it a plain function, and leave slow work to the agent.")
    return function


def import_file(file: str, label: str) -> ModuleType:
    path = Path(os.path.realpath(os.path.expanduser(file)))
    if not os.path.isfile(path):
        raise SettingsError(f"{label} names the file {path}, which does not exist. Correct the path.")
    if path in _under_way:
        raise SettingsError(
            f"{label} names {path}, which starts a run when it is imported. "
            'Pass the function itself, or start the run under `if __name__ == "__main__":`.'
        )
    name = module_name(path)
    if name in sys.modules and _imported.get(path) == _source(path, label):
        return sys.modules[name]
    _put_on_path(path.parent)
    if path not in _imported and _file_of(path.stem) == path:
        # The user has already imported it by its own name.
        _imported[path] = _source(path, label)
        sys.modules[name] = sys.modules[path.stem]
        return sys.modules[name]
    if getattr(sys.modules.get(path.stem), "__name__", None) == name:  # It was edited since a notebook's last run.
        del sys.modules[path.stem]
    return _execute(name, path, label)


def pin_sources(sources: Mapping[str, bytes]) -> None:
    """From now on, this process imports these files as they are given here, whatever the disk holds."""
    _pinned.update(sources)
    SourceFileLoader.get_code = _pinned_code  # type: ignore[method-assign,assignment]


def _pinned_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    source = _pinned.get(os.path.realpath(loader.path))
    return _code_from_disk(loader, name) if source is None else loader.source_to_code(source, loader.path)


def _source(path: Path, label: str) -> bytes:
    try:
        return _pinned[str(path)] if str(path) in _pinned else path.read_bytes()
    except OSError as error:
        raise SettingsError(f"{label} names the file {path}, which cannot be read: {error.strerror}.") from None


def module_name(file: str | Path) -> str:
    """The name of a user's file in `sys.modules`. It depends only on the path, so pickles work in every process."""
    path = os.fsencode(os.path.realpath(os.path.expanduser(file)))
    return f"{_PREFIX}{hashlib.blake2b(path, digest_size=8).hexdigest()}"


def imported_from(module: str) -> str | None:
    """The file of a module that `import_file` has named, which `import` could not find."""
    return getattr(sys.modules.get(module), "__file__", None) if module.startswith(_PREFIX) else None


def _execute(name: str, path: Path, label: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or not isinstance(spec.loader, SourceFileLoader):
        raise SettingsError(f"{label} names {path}, which is not a Python file. Name a .py file.")
    source = _source(path, label)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _under_way.add(path)
    try:
        # Not from a .pyc file, which misses an edit of the same size within a second.
        exec(spec.loader.source_to_code(source, str(path)), vars(module))
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, KeyboardInterrupt):
            raise
        raise SettingsError(f"{label}: importing {path} failed. Fix this error:\n{user_traceback(error)}") from None
    finally:
        _under_way.discard(path)
    _imported[path] = source
    # A sibling that imports the file by its own name must get this module, not a second copy.
    if path.stem.isidentifier() and path.stem not in sys.modules:
        found = importlib.util.find_spec(path.stem)
        if found and found.origin == str(path):
            sys.modules[path.stem] = module
    return module


def _put_on_path(folder: Path) -> None:
    """Adds the folder to sys.path after installed packages, so that it hides none, but before other tasks' folders."""
    if str(folder) in sys.path and str(folder) not in _folders:
        return
    others = [other for other in _folders if other != str(folder)]
    sys.path[:] = [*(entry for entry in sys.path if entry not in _folders), str(folder), *others]
    _folders[:] = [str(folder), *others]
    # Two tasks may each have a `utils.py` beside them.
    for sibling in folder.glob("*.py"):
        loaded = _file_of(sibling.stem)
        if loaded and str(loaded.parent) in others:
            del sys.modules[sibling.stem]
    importlib.invalidate_caches()


def _file_of(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(os.path.realpath(file)) if file else None


# The source and bytecode of the user's own modules, as opposed to installed ones. Nothing here imports any.


class Source(NamedTuple):
    file: str
    text: bytes
    code: CodeType


def is_users(file: str | None) -> bool:
    """Whether the file is neither ours, nor of the standard library, nor of an installed package."""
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
        found[name] = None
        spec = _find(name)
        if spec and spec.origin and spec.origin.endswith(".py") and is_users(spec.origin):
            with suppress(OSError, SyntaxError, ValueError):  # Importing it will say what is wrong.
                text = Path(spec.origin).read_bytes()
                code, imported = _compile(text, spec.parent)
                found[name] = Source(spec.origin, text, code)
                waiting += imported
                if spec.parent:
                    waiting.append(spec.parent)
    return found


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and then that of the functions, classes and comprehensions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of all the `nested_code`."""
    for each in nested_code(code):
        yield from (step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG")


def global_names(code: CodeType) -> set[str]:
    """The names of the globals and built-ins that the code reads."""
    return {step.argval for step in instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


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
