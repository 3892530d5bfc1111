"""The right answers that an example holds."""

import reprlib
from decimal import Decimal
from numbers import Real
from typing import Any

from rollwright._records.episode import Example
from rollwright._records.errors import ToolUnavailable


class BadTarget(ValueError, ToolUnavailable):
    """No reply could be scored against this example, so its episodes are not held against the model."""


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
    # NaN, which differs from itself, is how pandas writes an empty cell.
    if not items or not all(isinstance(x, str | Real | Decimal) and x == x and str(x).strip() for x in items):
        raise BadTarget(f"The target is {reprlib.repr(target)}. It must be some text, a number or a list of them.")
    return [str(item).strip() for item in items]
