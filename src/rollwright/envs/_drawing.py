"""Lets many episodes in one process draw with pygame or matplotlib, which keep global state and expect a screen."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from rollwright._agent.attempt import SharedLock

_HEADLESS_SDL = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_NO_SIGNAL_HANDLERS": "1",  # Or SDL would turn SIGTERM into an event that nobody reads.
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}
_IMPORTS_A_CANVAS = re.compile(r"^\s*(import|from) (pygame|matplotlib)\b", re.MULTILINE)
_one_at_a_time = SharedLock("drawing")


@cache
def go_headless() -> None:
    """For good, so only in a worker."""
    os.environ.update(_HEADLESS_SDL, MPLBACKEND="agg")


@contextmanager
def briefly_headless() -> Iterator[None]:
    """For the user's own process, which may want a window later."""
    before = {name: os.environ[name] for name in _HEADLESS_SDL if name in os.environ}
    os.environ.update(_HEADLESS_SDL)
    try:
        yield
    finally:
        for name in _HEADLESS_SDL:
            del os.environ[name]
        os.environ.update(before)


def drawing_turn(env: Any) -> AbstractContextManager[object]:
    """Hold this during any call that may draw."""
    return _one_at_a_time if any(_may_draw(kind.__module__) for kind in type(env.unwrapped).__mro__) else nullcontext()


def keep_pygame_running() -> None:
    """Environments quit pygame as they close, which would take its display and fonts from the other episodes."""
    if "pygame" in sys.modules:
        pygame = importlib.import_module("pygame")  # This waits if another episode is still importing it.
        vars(pygame)["quit"] = vars(pygame.display)["quit"] = lambda: None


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
