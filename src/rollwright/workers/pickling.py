"""Pickles the user's code for a worker, so that it behaves there as it does in the user's script.

`dumps` is cloudpickle, with fixes for what that gets wrong in a training script. `pack_task` builds on it.

A worker never runs the script: what a task needs of it travels by value. But multiprocessing pickles a function by its
name in `__main__`, which neither a worker nor its children could look up. They refer to its index in the packed task
instead. A forked child has the task already, and a spawned one loads it once from a file.

The source of the user's modules travels too, so that a worker that starts after an edit runs the run's code.
"""

import functools
import hashlib
import inspect
import io
import marshal
import os
import pickle
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter, getitem
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, NewType
from weakref import WeakKeyDictionary

import cloudpickle
from msgspec import Struct, structs

from rollwright.config.importing import import_file, imported_from, imports, module_name, pin_sources, with_imports
from rollwright.config.task import Task, split_reference
from rollwright.types.episode import Episode, Span
from rollwright.types.errors import SettingsError
from rollwright.workers.worker import OWN_FOLDER_VARIABLE

_CachedFunction = type(functools.cache(len))
DEFINITIONS = (FunctionType, type, _CachedFunction, NewType)
"""The kinds of object that pickle stores by their module and name."""
_ADVICE = 'Create that inside the function, or put the function in a file and give "file.py:name".'
_OFFSET = struct.Struct("<Q")


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # Turns hold none of the user's code, and plain pickle is three times as fast.
        if isinstance(value, Episode) and value.turns:
            bare = structs.replace(value, turns=[], timeline=[])
            spans = list(map(tuple, value.timeline))  # Named tuples pickle several times more slowly.
            return _with_turns, (bare, pickle.dumps((value.turns, spans)))
        # Our messages and their classes need none of the checks below, which would be most of the time.
        kind = value if isinstance(value, type) else type(value)
        if value is _with_turns or (issubclass(kind, Struct) and kind.__module__.startswith("rollwright.")):
            return NotImplemented
        # cloudpickle drops a function's file name, and the user's tracebacks would lose their source lines.
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        # These two would go by name, which a worker cannot look up in a script that it never ran.
        if isinstance(value, _CachedFunction | NewType) and not _importable(value):
            return _reduce_by_value(value)
        if isinstance(value, functools.cached_property):  # It holds a lock, before Python 3.12.
            return type(value), (value.func,), _attributes(value, but="lock")
        if type(value) is WeakKeyDictionary:  # `functools.singledispatch` keeps one.
            return WeakKeyDictionary, (), None, None, iter(value.items())
        return super().reducer_override(value)


def dumps(value: object) -> bytes:
    file = io.BytesIO()
    CodePickler(file).dump(value)
    return file.getvalue()


def _with_turns(episode: Episode, data: bytes) -> Episode:
    episode.turns, spans = pickle.loads(data)
    episode.timeline = list(map(Span._make, spans))
    return episode


def _importable(value: Any) -> bool:
    module = getattr(value, "__module__", "__main__")
    if module == "__main__" or module in cloudpickle.list_registry_pickle_by_value():
        return False
    found: object = sys.modules.get(module)
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def _reduce_by_value(value: Any) -> tuple[Any, ...]:
    if isinstance(value, NewType):
        return NewType, (value.__name__, value.__supertype__), vars(value)
    return _with_cache, (value.__wrapped__, value.cache_parameters()), _attributes(value, but="cache_parameters")


def _with_cache(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _attributes(value: object, but: str) -> dict[str, Any]:
    return {name: each for name, each in vars(value).items() if name != but}


class _Unpacked(NamedTuple):
    packed: bytes
    definitions: list[Any]
    """The script's functions and classes that the task uses."""


_unpacked: dict[str, _Unpacked] = {}
"""By the digest of the packed task."""
_definition_indices: dict[int, tuple[str, int]] = {}
"""By the `id` of each definition: that digest, and its index."""


class _TaskPickler(CodePickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self.modules: set[str] = set()
        """Those that loading or running the pickle may import."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, CodeType):
            self.modules.update(imports(value, None))
        elif (module := _module_of(value)) and module != "__main__":
            self.modules.add(module)
        elif module:
            self.definitions.append(value)
            # cloudpickle leaves behind the globals that only postponed annotations name. A tool's schema needs them.
            if isinstance(value, FunctionType) or hasattr(value, "cache_parameters"):
                with suppress(Exception):
                    value.__annotations__ = inspect.get_annotations(value, eval_str=True)
        return super().reducer_override(value)


class _WithArguments:
    """Is unpickled as the task, after `sys.argv` is set: a module may parse the arguments when it is imported."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ((_Arguments(), self._task), 1)


class _Arguments:
    def __reduce__(self) -> tuple[Any, ...]:
        return setattr, (sys, "argv", sys.argv)


def pack_task(task: Task) -> bytes:
    """A pickle of the task without its data, followed by what `unpack_task` needs. Loading it sets `sys.argv`."""
    file = io.BytesIO()
    pickler = _TaskPickler(file)
    try:
        pickler.dump(_WithArguments(replace(task, data=(), eval_data=None, memory=None)))
        pickler.dump(list(pickler.definitions))
    except Exception as error:
        raise SettingsError(
            f"The code of task {task.name!r} cannot be sent to a worker process: {error}. It refers to something that "
            f"cannot be pickled. {_ADVICE}"
        ) from error
    sources = with_imports(pickler.modules.union(_named_modules([task.agent, task.reward, task.group_reward])))
    offset = file.tell()
    pickle.dump({os.path.realpath(source.file): source.text for source in sources.values() if source}, file)
    return file.getvalue() + _OFFSET.pack(offset)


def _named_modules(code: object) -> Iterator[str]:
    """The module of each "file.py:name"."""
    if isinstance(code, Mapping | list | tuple):
        for each in code.values() if isinstance(code, Mapping) else code:
            yield from _named_modules(each)
    elif reference := split_reference(code):
        yield module_name(reference[0])


def unpack_task(packed: bytes) -> Task:
    """Only for a worker: it changes `__main__`, how files are imported, and how multiprocessing pickles."""
    (offset,) = _OFFSET.unpack(packed[-_OFFSET.size :])
    pin_sources(pickle.loads(packed[offset:]))
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    try:
        task: Task = unpickler.load()
    except AttributeError as error:
        if "'__main__'" not in str(error):
            raise
        raise SettingsError(
            "A task's code uses an object of the script that can only be pickled by its name, which a "
            f"worker process cannot look up: {error}. {_ADVICE}"
        ) from error
    digest = hashlib.sha256(packed).hexdigest()
    definitions = unpickler.load()
    _unpacked[digest] = _Unpacked(packed, definitions)
    for index, definition in enumerate(definitions):
        _definition_indices[id(definition)] = digest, index
        if getattr(definition, "__qualname__", "").isidentifier():  # For plain pickle, as in a cache on disk.
            vars(sys.modules["__main__"]).setdefault(definition.__qualname__, definition)
    _extend_multiprocessing()
    return task


def _module_of(value: Any) -> str | None:
    return getattr(value, "__module__", None) if isinstance(value, DEFINITIONS) else None


def _extend_multiprocessing() -> None:
    """Children need it too, for the instances of the user's classes that they return."""
    ForkingPickler.reducer_override = _reduce_for_child  # type: ignore[method-assign,assignment]


def _reduce_for_child(_pickler: ForkingPickler, value: Any) -> Any:
    module = _module_of(value)
    if id(value) in _definition_indices:
        digest, index = _definition_indices[id(value)]
        return _from_task, (digest, _file_of(digest), index)
    if module == "__main__":  # It came with an example, or was made while the task ran.
        return _from_pickle, (dumps(value),)
    if module and (file := imported_from(module)) and "<" not in value.__qualname__:
        return _from_file, (file, value.__qualname__)
    return NotImplemented


def _file_of(digest: str) -> Path:
    if not (folder := os.environ[OWN_FOLDER_VARIABLE]):
        raise OSError(f"A process pool needs a temporary folder, but none could be made in {tempfile.gettempdir()}.")
    file = Path(folder, f"task-{digest}")
    if not file.exists():
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(_unpacked[digest].packed)
        os.replace(draft.name, file)
    return file


def _from_task(digest: str, file: Path, index: int) -> Any:
    if digest not in _unpacked:
        unpack_task(file.read_bytes())
    return _unpacked[digest].definitions[index]


def _from_pickle(data: bytes) -> Any:
    _extend_multiprocessing()
    return pickle.loads(data)


def _from_file(file: str, name: str) -> Any:
    _extend_multiprocessing()
    return attrgetter(name)(import_file(file, "A process pool"))
