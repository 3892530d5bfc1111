"""Finds mistakes when an adapter is called, in the user's process and before a model is loaded."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rollwright import SettingsError
from rollwright.envs._randomness import borrowed_generators


def check_env(env: str | Callable[..., Any], options: Mapping[str, Any] | None) -> None:
    if not isinstance(env, str) and not callable(env):
        raise SettingsError(
            f"Each episode needs an environment of its own, so give its name or a function that makes one, not "
            f"{env!r:.80}."
        )
    if options and not isinstance(env, str):
        raise SettingsError("`options` go with an environment's name. Let your function pass them itself.")


def own_copy(options: Any) -> Any:
    """An environment may change a list or an array that it is given, such as its map, and no other may see that."""
    import numpy as np

    if type(options) is dict:
        return {key: own_copy(value) for key, value in options.items()}
    if type(options) in (list, tuple, set):
        return type(options)(map(own_copy, options))
    return options.copy() if type(options) is np.ndarray else options


def check_known(library: str, name: str, known: Iterable[str]) -> None:
    if name not in (names := list(known)):
        close = difflib.get_close_matches(name, names, n=3, cutoff=0.5)
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else f"See {library}'s list of names."
        raise SettingsError(f"{library} has nothing named {name!r}. {hint}")


@contextmanager
def trial(library: str, env: object) -> Iterator[None]:
    """Whatever goes wrong within this is a mistake in the adapter's arguments."""
    try:
        with borrowed_generators(0):
            yield
    except SettingsError:
        raise
    except Exception as error:
        raise SettingsError(
            f"{library} could not set up {getattr(env, '__name__', env)!r}. Check its name and its options. "
            f"{type(error).__name__}: {error}"
        ) from error


def action_names(actions: Any) -> list[str] | None:
    if actions is None or callable(actions):
        return None
    names = list(actions) if isinstance(actions, Sequence) and not isinstance(actions, str) else []
    if not names or not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise SettingsError(f"`actions` must be a list of different names or a function, but it is {actions!r:.80}.")
    return names
