"""The right answers that an example holds."""

import reprlib
from decimal import Decimal
from numbers import Real
from typing import Any

from rollwright._records.episode import Example


def target_of(example: Example) -> Any:
    if example.get("target") is None:
        raise ValueError(
            f'This reward compares the reply with example["target"], but the example has no value there. Its columns '
            f"are {list(example)}. Put the right answer in a column named `target` or `answer`."
        )
    return example["target"]


def accepted(target: Any) -> list[str]:
    """A list holds alternatives. A target that nothing could match is the data's fault, so it must not score 0."""
    target = target.tolist() if hasattr(target, "tolist") else target
    items = target if isinstance(target, list | tuple) else [target]
    # NaN, which differs from itself, is how pandas writes an empty cell.
    if not items or not all(isinstance(x, str | Real | Decimal) and x == x and str(x).strip() for x in items):
        raise ValueError(f"The target is {reprlib.repr(target)}. It must be some text, a number or a list of them.")
    return [str(item).strip() for item in items]
