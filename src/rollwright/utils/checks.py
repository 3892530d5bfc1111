"""Checks on the arguments of built-in environments, tools and rewards and on optional libraries; error phrases."""

import difflib
import importlib
import importlib.util
import math
import re
import reprlib
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from rollwright.types.errors import SettingsError

_MIN_LIKENESS = 0.8

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise SettingsError(f"`{name}` must be a whole number of at least {least}, but it is {value!r:.80}.")


def check_switch(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise SettingsError(f"`{name}` must be True or False, but it is {value!r:.80}.")


def check_system(system: Any) -> None:
    if system is not None and not isinstance(system, str):
        raise SettingsError(f"`system` must be some text, but it is {system!r:.80}.")


def check_timeout(timeout: Any) -> None:
    if not isinstance(timeout, Real) or not 0 < float(timeout) < math.inf:
        raise SettingsError(f"`timeout` must be a number of seconds above 0, but it is {timeout!r:.80}.")


def require(module: str, extra: str) -> Any:
    """Imports a module that comes with one of our extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not error.name or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise _missing(module, extra) from None


def check_installed(package: str, extra: str) -> None:
    """Like `require`, without importing the package."""
    # A mere folder of that name, such as W&B leaves behind, has a spec but no origin.
    if not getattr(importlib.util.find_spec(package), "origin", None):
        raise _missing(package, extra)


def _missing(module: str, extra: str) -> SettingsError:
    return SettingsError(f"{module} is not installed. In the Rollwright folder, run: pip install '.[{extra}]'")


def brief(value: object) -> str:
    """A repr that is short enough for an error message."""
    return _brief.repr(value)


def suggest(word: str, known: Iterable[str]) -> str:
    """The likeliest meaning of a mistyped word, or else every choice."""
    choices = list(known)
    if meant := closest(word, choices):
        return f"Did you mean `{meant}`?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is none to choose from."


def closest(name: str, known: Iterable[str]) -> str | None:
    """The one known name of which this is a misspelling or the first words. A wrong guess is worse than none."""
    words = _words(name)
    scores = {choice: _likeness(words, _words(choice)) for choice in known}
    best = max(scores.values(), default=0.0)
    likeliest = [choice for choice, score in scores.items() if score == best]
    return likeliest[0] if best >= _MIN_LIKENESS and len(likeliest) == 1 else None


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W_]+", name.lower()) if word not in ("n", "num")]


def _likeness(typed: list[str], known: list[str]) -> float:
    if "".join(typed) == "".join(known):
        return 1.0
    if typed and typed == known[: len(typed)]:
        return _MIN_LIKENESS
    # Shared words are no evidence: `weight_decay` is as unlike `weight_store` as "decay" is unlike "store".
    ours = "".join(word for word in typed if word not in known)
    theirs = "".join(word for word in known if word not in typed)
    if len(ours) <= 3 and len(ours) < len(theirs):  # Too short to tell: `dpo` is not a slip for `dppo`.
        return 0.0
    ratio = difflib.SequenceMatcher(None, ours, theirs).ratio()
    transposed = sorted(ours) == sorted(theirs)
    return max(ratio, _MIN_LIKENESS) if transposed else ratio
