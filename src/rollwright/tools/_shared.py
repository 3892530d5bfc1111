"""What the built-in tools have in common."""

import math
import re
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, TypeVar

from rollwright._records.errors import SettingsError

F = TypeVar("F", bound=Callable[..., Any])


class ToolError(Exception):
    """A call went wrong in a way that the model should read."""


def described(function: F, name: str, description: str) -> F:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise SettingsError(f"A tool's `name` must be 1 to 64 letters, digits, - or _, but it is {name!r:.80}.")
    function.__name__, function.__doc__ = name, description
    return function


def check_counts(**options: Any) -> None:
    for name, value in options.items():
        if not isinstance(value, Integral) or isinstance(value, bool) or value < 1:
            raise SettingsError(f"`{name}` must be a whole number of at least 1, but it is {value!r:.80}.")


def check_timeout(value: Any) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise SettingsError(f"`timeout` must be a number of seconds above 0, but it is {value!r:.80}.")


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}\n[{len(text) - limit} characters left out]"
