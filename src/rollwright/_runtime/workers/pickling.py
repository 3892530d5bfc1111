"""Pickles the user's code for another process: cloudpickle, and what it gets wrong in a training script."""

import functools
import io
import marshal
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NewType
from weakref import WeakKeyDictionary

import cloudpickle

_CachedFunction = type(functools.cache(len))
DEFINITIONS = (FunctionType, type, _CachedFunction, NewType)
"""The kinds of object that pickle stores by their module and name."""


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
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
