"""Phrases that several error messages share."""

import difflib
import re
import reprlib
import traceback
from collections.abc import Iterable

_LIKE_ENOUGH = 0.8

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def brief(value: object) -> str:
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
    return likeliest[0] if best >= _LIKE_ENOUGH and len(likeliest) == 1 else None


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[^\W_]+", name.lower()) if word not in ("n", "num")]


def _likeness(typed: list[str], known: list[str]) -> float:
    if "".join(typed) == "".join(known):
        return 1.0
    if typed and typed == known[: len(typed)]:
        return _LIKE_ENOUGH
    # Shared words are no evidence: `weight_decay` is as unlike `weight_store` as "decay" is unlike "store".
    ours = "".join(word for word in typed if word not in known)
    theirs = "".join(word for word in known if word not in typed)
    if len(ours) <= 3 and len(ours) < len(theirs):  # Too short to tell: `dpo` is not a slip for `dppo`.
        return 0.0
    ratio = difflib.SequenceMatcher(None, ours, theirs).ratio()
    transposed = sorted(ours) == sorted(theirs)
    return max(ratio, _LIKE_ENOUGH) if transposed else ratio


def user_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("rollwright.", "importlib.")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
