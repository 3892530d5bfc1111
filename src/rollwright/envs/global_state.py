"""Lets many episodes share a process with libraries that keep global state.

- Drawing: pygame and matplotlib have one canvas and expect a screen. Calls that may draw take a lock, and run headless.
- Setup: Sokoban's generators keep their search in module variables, so making and resetting one takes a lock too.
- Random numbers: environments seed and draw from the global generators. Swapping their state around each call would
  need a lock, and one hung call would then hold up every episode. So `random.choice`, `numpy.random.rand` and the rest
  are replaced, once in each worker, by functions that use the calling thread's own generator if it has one.
"""

import importlib
import inspect
import os
import random
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from types import ModuleType
from typing import Any

from rollwright.rollout.attempt import SharedLock

_HEADLESS_SDL = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_NO_SIGNAL_HANDLERS": "1",  # Or SDL would turn SIGTERM into an event that nobody reads.
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}
_IMPORTS_A_CANVAS = re.compile(r"^\s*(import|from) (pygame|matplotlib)\b", re.MULTILINE)

_NUMPY_ALIASES = {"ranf": "random_sample", "sample": "random_sample"}

_drawing_lock = SharedLock("drawing")
_setup_lock = SharedLock("setting up its environment")
_install_lock = threading.Lock()
_thread = threading.local()


@cache
def go_headless() -> None:
    """Turns off windows and sound for the rest of the process, so only a worker may call it."""
    os.environ.update(_HEADLESS_SDL, MPLBACKEND="agg")


@contextmanager
def briefly_headless() -> Iterator[None]:
    """Turns off windows and sound for a while, in the user's own process, which may want a window later."""
    before = {name: os.environ[name] for name in _HEADLESS_SDL if name in os.environ}
    os.environ.update(_HEADLESS_SDL)
    try:
        yield
    finally:
        for name in _HEADLESS_SDL:
            del os.environ[name]
        os.environ.update(before)


def drawing_lock(env: Any) -> AbstractContextManager[object]:
    """Hold this during any call that may draw."""
    may_draw = any(_may_draw(kind.__module__) for kind in type(env.unwrapped).__mro__)
    return _drawing_lock if may_draw else nullcontext()


def close_keeping_pygame(env: Any) -> None:
    """Environments quit pygame as they close, which would take its display and fonts from the other episodes."""
    if "pygame" in sys.modules:
        pygame = importlib.import_module("pygame")  # This waits if another episode is still importing it.
        vars(pygame)["quit"] = vars(pygame.display)["quit"] = lambda: None
    env.close()


@cache
def _may_draw(module: str) -> bool:
    """Read off the source, since these libraries are often imported inside `render`."""
    if module == "builtins":
        return False
    if module == "__main__":  # A worker's is not the script that defined the class.
        return True
    try:
        return bool(_IMPORTS_A_CANVAS.search(inspect.getsource(sys.modules[module])))
    except (KeyError, OSError, TypeError):
        return True


def shares_setup(bare_env: object) -> bool:
    """Whether its setup uses global state."""
    return any("sokoban" in kind.__name__.lower() for kind in type(bare_env).__mro__)


def setup_lock(shared: bool) -> AbstractContextManager[object]:
    """Hold this while an environment is made and reset."""
    return _setup_lock if shared else nullcontext()


@contextmanager
def own_generators(seed: int) -> Iterator[None]:
    """Within this, the thread's global generators start from `seed`, and no other thread can touch them."""
    with _install_lock:
        _install()
    import numpy as np

    _thread.generators = {"random": random.Random(seed), "numpy.random": np.random.RandomState(seed)}
    try:
        yield
    finally:
        del _thread.generators


@contextmanager
def borrowed_generators(seed: int) -> Iterator[None]:
    """Seeds the real global generators and then puts them back. For the user's own process, which is never patched."""
    import numpy as np

    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _PerThreadFunction:
    """Replaces a function of `random` or `numpy.random`."""

    def __init__(self, module: str, name: str) -> None:
        self._module = module
        self._name = name
        self._original = _find(module, name)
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
    replacements = {id(_find(*name)): _PerThreadFunction(*name) for name in names}
    # Every module, because `from random import choice` has copied the original there.
    for module in list(sys.modules.values()):
        # Not `vars`, which would make a lazy module load.
        namespace = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
        for key, value in list(namespace.items()):
            if id(value) in replacements:
                namespace[key] = replacements[id(value)]
