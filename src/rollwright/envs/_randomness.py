"""Gives an episode's thread its own copy of Python's and numpy's global generators.

Environments seed and draw from the global generators. Swapping their state around each call would need a lock, and one
slow or hung call would then hold up every episode. So `random.choice`, `numpy.random.rand` and the rest are replaced,
once per worker, by stand-ins that use the calling thread's generator if it has one, and the original otherwise.
"""

import importlib
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

_thread = threading.local()
_installing = threading.Lock()
_NUMPY_ALIASES = {"ranf": "random_sample", "sample": "random_sample"}


@contextmanager
def own_generators(seed: int) -> Iterator[None]:
    """Within this, the thread's global generators start from `seed`, and no other thread can touch them."""
    with _installing:
        _install()
    import numpy as np

    _thread.generators = {"random": random.Random(seed), "numpy.random": np.random.RandomState(seed)}
    try:
        yield
    finally:
        del _thread.generators


@contextmanager
def borrowed_generators(seed: int) -> Iterator[None]:
    """Seeds the real global generators and then puts them back. For the user's own process, which gets no stand-ins."""
    import numpy as np

    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _StandIn:
    def __init__(self, module: str, name: str) -> None:
        self._module, self._name, self._original = module, name, _find(module, name)
        self._method = _NUMPY_ALIASES.get(name, name) if module == "numpy.random" else name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        generators = getattr(_thread, "generators", None)
        function = getattr(generators[self._module], self._method) if generators else self._original
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (self._module, self._name)


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


@cache
def _install() -> None:
    import numpy as np

    names = [("random", name) for name in random.__all__ if hasattr(random.Random, name)]
    names += [("numpy.random", name) for name in np.random.__all__ if hasattr(np.random.RandomState, name)]
    names += [("numpy.random", name) for name in _NUMPY_ALIASES]
    stand_ins = {id(_find(*name)): _StandIn(*name) for name in names}
    # Every module, because `from random import choice` has copied the original there.
    for module in list(sys.modules.values()):
        # Not `vars`, which would make a lazy module load.
        namespace = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
        for key, value in list(namespace.items()):
            if id(value) in stand_ins:
                namespace[key] = stand_ins[id(value)]
