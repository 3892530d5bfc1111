"""Phrases that several error messages share."""

import difflib
import reprlib
import traceback
from collections.abc import Iterable

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def brief(value: object) -> str:
    return _brief.repr(value)


def suggest(word: str, known: Iterable[str]) -> str:
    """The likeliest meaning of a mistyped word, or else every choice."""
    choices = list(known)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean `{close[0]}`?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is none to choose from."


def user_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("rollwright.", "importlib.")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
