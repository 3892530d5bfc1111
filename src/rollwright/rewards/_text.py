"""Rewards that compare text."""

import re
import unicodedata
from collections.abc import Callable

from rollwright._records.episode import Episode
from rollwright._records.errors import SettingsError
from rollwright.rewards._targets import accepted, alternatives, target_of


def exact(episode: Episode) -> float:
    """1 if the reply is the example's `target`, apart from white space at either end."""
    return float(_is_target(episode.answer, target_of(episode.example)))


def regex(pattern: str | re.Pattern[str]) -> Callable[[Episode], float]:
    """Makes a reward that is 1 if `pattern` occurs in the reply.

    If the pattern has a group named `answer`, that group of the last match must also be the example's `target`.
    """
    try:
        compiled = re.compile(pattern)
        compiled.search("")  # Refuses a pattern of bytes.
    except (re.error, TypeError) as error:
        raise SettingsError(f"`regex` needs a regular expression, but {pattern!r} is not one: {error}.") from None

    def regex(episode: Episode) -> float:
        if "answer" not in compiled.groupindex:
            return float(compiled.search(episode.answer) is not None)
        answers = [match["answer"] or "" for match in compiled.finditer(episode.answer)]
        return float(_is_target(answers[-1] if answers else "", target_of(episode.example)))

    return regex


def _is_target(text: str, target: object) -> bool:
    """Spellings that look the same are the same: é as one character or two, and either kind of line ending."""
    spellings = accepted(target)
    # A column of whole numbers with a gap in it, or from some JSON writers, holds 27.0 for 27.
    spellings += [str(int(each)) for each in alternatives(target) if isinstance(each, float) and each.is_integer()]
    return _canonical(text) in map(_canonical, spellings)


def _canonical(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n"))
