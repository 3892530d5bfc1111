"""Notices whether a reward function reads a completion as a string or as a list of messages.

TRL passes either form and ms-swift always strings, to the same signature. Given the wrong form, a function such as
`float("42" in completion)` raises nothing and scores 0. So completions come as subclasses of `str` and `list` that
behave as usual, and record any use that only makes sense for the other form.
"""

from collections.abc import Iterator
from typing import Any, NoReturn, Self

from rollwright._records.episode import Message


class Watch:
    """Watches the completions of one call."""

    def __init__(self, tests_for_lists: bool) -> None:
        """`tests_for_lists` says whether the function's code has `isinstance` and `list`."""
        self._tests_for_lists = tests_for_lists
        self._is_misused = False

    def over(self, completion: str | list[Message]) -> Any:
        watched = _WatchedText(completion) if isinstance(completion, str) else _WatchedMessages(completion)
        watched.watch = self
        return watched

    def is_other_form_wanted(self, error: Exception | None = None) -> bool:
        # Code in C, such as `re.match`, calls no method of ours, but names the type that it was given.
        return self._is_misused or _WatchedMessages.__name__ in str(error)

    def note_type_test(self) -> None:
        self._is_misused |= self._tests_for_lists

    def misuse(self) -> NoReturn:
        self._is_misused = True
        raise TypeError("The completion has the other form.")


class _WatchedText(str):
    """Its characters are watched too, since `completion[0]["content"]` goes wrong only at the second index."""

    watch: Watch

    @property  # type: ignore[misc]
    def __class__(self) -> type[str]:  # type: ignore[override]
        """`isinstance` looks here when it is asked about another type than `str`."""
        self.watch.note_type_test()
        return str

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            self.watch.misuse()
        return self.watch.over(super().__getitem__(key)) if self else self

    def __iter__(self) -> Iterator[Self]:
        return map(self.watch.over, super().__iter__())

    def __getattr__(self, name: str) -> Any:
        if name in ("get", "keys", "values", "items"):
            self.watch.misuse()
        raise AttributeError(f"'str' object has no attribute {name!r}")

    def __eq__(self, other: object) -> bool:
        is_messages = isinstance(other, list) and any(isinstance(each, dict) for each in other)
        return self.watch.misuse() if is_messages else super().__eq__(other)

    def __radd__(self, other: Any) -> Any:  # As in `prompt + completion`
        return self.watch.misuse() if isinstance(other, list) else other + str(self)

    def __hash__(self) -> int:
        return super().__hash__()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class _WatchedMessages(list[Message]):
    watch: Watch

    def __contains__(self, item: object) -> bool:
        return self.watch.misuse() if isinstance(item, str) else super().__contains__(item)

    def __eq__(self, other: object) -> bool:
        return self.watch.misuse() if isinstance(other, str) else super().__eq__(other)

    def count(self, item: Any, /) -> int:
        return self.watch.misuse() if isinstance(item, str) else super().count(item)

    def __getattr__(self, name: str) -> Any:
        if hasattr(str, name) and not name.startswith("_"):
            self.watch.misuse()
        raise AttributeError(f"'list' object has no attribute {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
