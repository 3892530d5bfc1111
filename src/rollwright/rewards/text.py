"""Rewards that compare text, and how every reward reads the right answers from an example."""

import re
import reprlib
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from numbers import Real
from typing import Any

from rollwright.types.episode import Episode, Example
from rollwright.types.errors import SettingsError, ToolUnavailable


class BadTarget(ValueError, ToolUnavailable):
    """No reply could be scored against this example, so its episodes are not held against the model."""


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


def target_of(example: Example) -> Any:
    if example.get("target") is None:
        raise BadTarget(
            f'This reward compares the reply with example["target"], but the example has no value there. Its columns '
            f"are {list(example)}. Put the right answer in a column named `target` or `answer`."
        )
    return example["target"]


def alternatives(target: Any) -> list[Any]:
    """A list holds several accepted answers, and any other target is one."""
    target = target.tolist() if hasattr(target, "tolist") else target
    return list(target) if isinstance(target, list | tuple) else [target]


def accepted(target: Any) -> list[str]:
    """The alternatives as text. A target that nothing could match is the data's fault, so it is an error."""
    items = alternatives(target)
    if not items or not all(map(_is_answer, items)):
        raise BadTarget(f"The target is {reprlib.repr(target)}. It must be some text, a number or a list of them.")
    return [str(item).strip() for item in items]


def _is_answer(item: object) -> bool:
    # NaN, which differs from itself, is how pandas writes an empty cell.
    return isinstance(item, str | Real | Decimal) and item == item and bool(str(item).strip())
