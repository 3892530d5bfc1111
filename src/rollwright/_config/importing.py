"""Imports the files that "file.py:name" points to, each once per process."""

import hashlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from rollwright._config.wording import user_traceback
from rollwright._records.errors import SettingsError

_PREFIX = "_rollwright_user_"

_folders: list[str] = []
"""What this module has added to sys.path."""
_under_way: set[Path] = set()


def import_file(file: str, label: str) -> ModuleType:
    path = Path(os.path.realpath(os.path.expanduser(file)))
    if not os.path.isfile(path):
        raise SettingsError(f"{label} names the file {path}, which does not exist. Correct the path.")
    if path in _under_way:
        raise SettingsError(
            f"{label} names {path}, which starts a run when it is imported. "
            'Pass the function itself, or start the run under `if __name__ == "__main__":`.'
        )
    # The name depends only on the path, so that what one process pickles another can read.
    name = f"{_PREFIX}{hashlib.blake2b(os.fsencode(path), digest_size=8).hexdigest()}"
    if name in sys.modules:
        return sys.modules[name]
    _put_on_path(path.parent)
    if _file_of(path.stem) == path:
        sys.modules[name] = sys.modules[path.stem]
        return sys.modules[name]
    return _execute(name, path, label)


def imported_from(module: str) -> str | None:
    """The file of a module that `import_file` has named, which `import` could not find."""
    return getattr(sys.modules.get(module), "__file__", None) if module.startswith(_PREFIX) else None


def _execute(name: str, path: Path, label: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise SettingsError(f"{label} names {path}, which is not a Python file. Name a .py file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _under_way.add(path)
    try:
        spec.loader.exec_module(module)
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, KeyboardInterrupt):
            raise
        raise SettingsError(f"{label}: importing {path} failed. Fix this error:\n{user_traceback(error)}") from None
    finally:
        _under_way.discard(path)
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
