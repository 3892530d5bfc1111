"""Imports the files that "file.py:name" points to, again only after an edit."""

import hashlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from rollwright._config.wording import user_traceback
from rollwright._records.errors import SettingsError

_PREFIX = "_rollwright_user_"

_folders: list[str] = []
"""What this module has added to sys.path."""
_under_way: set[Path] = set()
_imported: dict[Path, bytes] = {}
"""The source of each named file, as it was imported."""
_pinned: dict[str, bytes] = {}
"""In a worker: the source of the user's files as it was when the run started, by their real paths."""
_code_from_disk = SourceFileLoader.get_code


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
        sys.modules[name], _imported[path] = sys.modules[path.stem], _source(path, label)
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
    """It depends only on the path, so that what one process pickles another can read."""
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
    """After the installed packages, so that a user's `random.py` hides nothing, but before other tasks' folders."""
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
