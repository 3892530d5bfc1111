"""Rewards that compare text."""

import re
from collections.abc import Callable

from rollwright._records.episode import Episode
from rollwright._records.errors import SettingsError
from rollwright.rewards._targets import accepted, target_of


def exact(episode: Episode) -> float:
    """1 if the reply is the example's `target`, apart from white space at either end."""
    return float(episode.answer.strip() in accepted(target_of(episode.example)))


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
        targets = accepted(target_of(episode.example))
        answers = [match["answer"] or "" for match in compiled.finditer(episode.answer)]
        return float(bool(answers) and answers[-1].strip() in targets)

    return regex
