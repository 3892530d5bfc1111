"""What all readers of data have in common."""

from collections.abc import Iterator
from typing import Any, Protocol

Rows = Iterator[tuple[str, object]]
"""Each row with its place, for error messages."""


class Store(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class BadRow(Exception):
    """The message goes after the place of the row."""


def is_blank(value: object) -> bool:
    # pandas writes a missing value as NaN.
    return (
        not value.strip() if isinstance(value, str) else value is None or (isinstance(value, float) and value != value)
    )
