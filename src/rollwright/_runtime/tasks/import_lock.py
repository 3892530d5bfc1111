"""Lets one episode of a worker import at a time.

Python locks each module apart. Threads that enter a package with circular imports at different modules would deadlock,
which Python avoids by handing one of them a half-imported module. A package that replaces itself in `sys.modules`, as
transformers does, gives a thread that waited for it the discarded module.

The event loop never waits for its turn, since every episode of the worker would wait with it.
"""

import builtins
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import TracebackType
from typing import Any

from rollwright._agent.attempt import Attempt, current

# An import that hangs, or waits for another episode, holds up the others' imports for no longer than this.
_LONGEST_TURN_SECONDS = 60.0

_importing = ContextVar("importing", default=False)


class _ImportLock:
    def __init__(self) -> None:
        self._complete = frozenset(sys.modules)
        """The modules that there were when no episode was importing."""
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._taken_at = time.monotonic()

    def has(self, name: str, attributes: Sequence[str]) -> bool:
        """Whether importing these would run no code, and so needs no turn."""
        namespace = getattr(sys.modules.get(name), "__dict__", None) if name in self._complete else None
        return namespace is not None and all(attribute in namespace for attribute in attributes)

    def run(self, load: Callable[..., Any], *arguments: Any) -> Any:
        # A thread that a module starts while it is imported belongs to no episode, and so cannot deadlock with it.
        if _importing.get() or (attempt := current.get()) is None:
            return load(*arguments)
        if (lock := self._acquire(attempt)) is None:
            return load(*arguments)
        token = _importing.set(True)
        try:
            return load(*arguments)
        finally:
            _importing.reset(token)
            if lock is self._lock and len(sys.modules) != len(self._complete):
                self._complete = frozenset(sys.modules)
            lock.release()

    def _acquire(self, attempt: Attempt) -> "threading.Lock | None":
        lock = self._lock
        if not lock.acquire(blocking=False):
            if threading.current_thread() is threading.main_thread():  # It runs the event loop.
                return None
            with attempt.queueing():
                lock = self._wait()
        self._taken_at = time.monotonic()
        return lock

    def _wait(self) -> threading.Lock:
        lock = self._lock
        since = time.monotonic()
        while not lock.acquire(timeout=0.1):
            if time.monotonic() > max(since, self._taken_at) + _LONGEST_TURN_SECONDS:
                self.reset()  # The others go on in turn, without the one that is late.
            lock = self._lock
        return lock


def import_one_at_a_time() -> None:
    lock, plain_import = _ImportLock(), builtins.__import__

    def locked_import(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        package = (globals or {}).get("__package__") if level else None
        absolute = importlib.util.resolve_name("." * level + name, package) if package else name
        try:
            if lock.has(absolute, fromlist or ()):
                return plain_import(name, globals, locals, fromlist or (), level)
            return lock.run(plain_import, name, globals, locals, fromlist or (), level)
        except Exception as error:
            error.__traceback__ = _without_own_frames(error.__traceback__)
            raise

    def locked_find(name: str, import_: object) -> Any:
        return plain_find(name, import_) if lock.has(name, ()) else lock.run(plain_find, name, import_)

    builtins.__import__ = locked_import
    # `importlib.import_module` and compiled modules pass by `__import__`, but all come through this function.
    bootstrap: Any = sys.modules["importlib._bootstrap"]
    plain_find, bootstrap._find_and_load = bootstrap._find_and_load, locked_find
    os.register_at_fork(after_in_child=lock.reset)


def _without_own_frames(frames: TracebackType | None) -> TracebackType | None:
    """They would bury the user's in the reason for a failed episode."""
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return frames
