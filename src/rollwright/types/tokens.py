"""Tokens as they are held and sent: sampled ones as named columns, and prompts as paths through a tree.

To record something new for each sampled token, add it to `COLUMNS`. It then travels from the sampler through the agent,
the driver and the journal to every rank of the learner.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, Generic, Self, TypeVar, overload

T = TypeVar("T")

Top = list[tuple[int, float]]
"""The likeliest ids at one place, with their log-probabilities, in falling order. None has a probability of 0."""


class Ragged:
    """A column that has a list for each token, stored as one flat array for each member of the list's items.

    With one typecode the items are numbers, and with several they are tuples.
    """

    def __init__(self, typecodes: str, rows: Iterable[Iterable[Any]] = ()) -> None:
        self.offsets = array("q", [0])
        """Token `n` has the items from `offsets[n]` up to `offsets[n + 1]`."""
        self.members: list[array[Any]] = [array(code) for code in typecodes]
        self.extend(rows)

    def append(self, row: Iterable[Any]) -> None:
        if len(self.members) == 1:
            self.members[0].extend(row)
        else:
            for item in row:
                for member, value in zip(self.members, item, strict=True):
                    member.append(value)
        self.offsets.append(len(self.members[0]))

    def extend(self, rows: Iterable[Iterable[Any]]) -> None:
        for row in rows:
            self.append(row)

    def tolist(self) -> list[list[Any]]:
        return [list(row) for row in self]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Sequence[Any]]:
        for start, end in pairwise(self.offsets):
            parts = [member[start:end] for member in self.members]
            yield parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))

    def __getitem__(self, tokens: slice) -> "Ragged":
        first, last, _ = tokens.indices(len(self))
        offsets = self.offsets[first : max(first, last) + 1]
        part = Ragged("")
        part.offsets = array("q", [offset - offsets[0] for offset in offsets])
        part.members = [member[offsets[0] : offsets[-1]] for member in self.members]
        return part

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ragged) and (self.offsets, self.members) == (other.offsets, other.members)


Column = array | Ragged  # type: ignore[type-arg]  # `array` takes no argument at run time before Python 3.12.


def id_array(ids: Iterable[int]) -> "array[int]":
    return array("i", ids)


COLUMNS: dict[str, Callable[[Iterable[Any]], Column]] = {
    "token_ids": id_array,
    "logprobs": lambda values: array("d", values),
    "versions": lambda values: array("i", values),
    "top_logprobs": lambda values: Ragged("id", values),
    "mask_checksums": lambda values: array("i", values),  # Of the ids that a grammar allowed
    "kept_ids": lambda values: Ragged("i", values),  # What top-k, top-p and min-p left, in rising order
}
"""What can be recorded for each sampled token, and how to store it."""


class Tokens:
    """A stretch of a reply. A column that was not recorded is absent, as `logprobs` is from a reply that was given."""

    def __init__(
        self,
        token_ids: Iterable[int] = (),
        logprobs: Sequence[float] = (),
        versions: Sequence[int] = (),
        top_logprobs: Sequence[Top] = (),
        **others: Sequence[Any],
    ) -> None:
        self.columns: dict[str, Column] = {"token_ids": id_array(token_ids)}
        for name, values in dict(others, logprobs=logprobs, versions=versions, top_logprobs=top_logprobs).items():
            if len(values):
                self.columns[name] = COLUMNS[name](values)

    @staticmethod
    def of(columns: dict[str, Column]) -> "Tokens":
        """Takes the columns over, without a copy."""
        tokens = Tokens.__new__(Tokens)
        tokens.columns = columns
        return tokens

    @property
    def ids(self) -> "array[int]":
        ids = self.columns["token_ids"]
        assert isinstance(ids, array)
        return ids

    def column(self, name: str) -> Sequence[Any]:
        """The values of a column with one number for each token, without a copy. Empty if it is absent."""
        values = self.columns.get(name, ())
        assert not isinstance(values, Ragged)
        return values

    def values(self, name: str) -> list[Any]:
        """A column as a new list. Empty if it is absent."""
        return self.columns[name].tolist() if name in self.columns else []

    @property
    def token_ids(self) -> list[int]:
        return self.values("token_ids")

    @property
    def logprobs(self) -> list[float]:
        return self.values("logprobs")

    @property
    def versions(self) -> list[int]:
        return self.values("versions")

    @property
    def top_logprobs(self) -> list[Top]:
        return self.values("top_logprobs")

    def append(self, **token: Any) -> None:
        """Adds one token, given as its value in each column."""
        for name, value in token.items():
            self._growing(name).append(value)

    def extend(self, more: "Tokens") -> None:
        for name, values in more.columns.items():
            self._growing(name).extend(values)

    def with_column(self, name: str, values: Sequence[Any]) -> "Tokens":
        """The same tokens with one column replaced. The others are shared."""
        others = {key: column for key, column in self.columns.items() if key != name}
        if len(values) or name == "token_ids":
            return Tokens.of(others | {name: COLUMNS[name](values)})
        return Tokens.of(others)

    def __len__(self) -> int:
        return len(self.columns["token_ids"])

    def __getitem__(self, tokens: slice) -> "Tokens":
        sliced = {name: column[tokens] for name, column in self.columns.items()}
        return Tokens.of({name: column for name, column in sliced.items() if len(column) or name == "token_ids"})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    def __repr__(self) -> str:
        columns = ", ".join(f"{name}={column.tolist()}" for name, column in self.columns.items())
        return f"{type(self).__name__}({columns})"

    def _growing(self, name: str) -> Column:
        if name not in self.columns:
            self.columns[name] = COLUMNS[name](())
        return self.columns[name]


Segment = tuple[int, int, Sequence[Any]]
"""A node of a tree, as `(parent, start, items)`: the items follow the first `start` of the path that ends with the
segment `parent`, which is -1 at a root. It is a plain tuple because a named one pickles several times more slowly."""


class TreePath(Sequence[T], Generic[T]):
    """An immutable sequence that shares its beginning with others: a path from the root of a tree of segments.

    The turns of an episode share one tree for their prompts and one for their messages, so each holds only what is new.
    A tree is a flat list that only grows, with parents before their children. So it pickles without recursion, and
    another process can be kept up to date by sending it the end of the list.
    """

    __slots__ = ("last", "length", "segments")

    def __init__(self, segments: list[Segment] | None = None, last: int = -1, length: int = 0) -> None:
        """With no arguments, the empty path of a new tree."""
        self.segments = [] if segments is None else segments
        self.last = last
        """The index of the segment that holds its last item."""
        self.length = length

    def extended(self, items: Sequence[T]) -> Self:
        """This path and then `items`, which the tree takes over without a copy."""
        if not len(items):
            return self
        self.segments.append((self.last, self.length, items))
        return type(self)(self.segments, len(self.segments) - 1, self.length + len(items))

    def cut(self, length: int) -> Self:
        """Its first `length` items."""
        if length >= self.length:
            return self
        last = self.last
        while last >= 0:
            parent, start, _ = self.segments[last]
            if start < length:
                break
            last = parent
        return type(self)(self.segments, last, max(length, 0))

    def branched(self, items: list[T], store: Callable[[list[T]], Sequence[T]] = list) -> Self:
        """`items` as a path in this tree, which shares with this path all that it can."""
        shared = common_length(self.tolist(), items)
        return self.cut(shared).extended(store(items[shared:]))

    def pieces(self, start: int = 0) -> list[Sequence[T]]:
        """Its items from `start` on, in the segments' own type. Do not change them."""
        pieces, index, end = [], self.last, self.length
        while end > start:
            parent, first, items = self.segments[index]
            if first < start or first + len(items) > end:
                items = items[max(start - first, 0) : end - first]
            pieces.append(items)
            index, end = parent, first
        return pieces[::-1]

    def tolist(self, start: int = 0) -> list[T]:
        items: list[T] = []
        for piece in self.pieces(start):
            items.extend(piece)
        return items

    def shared_by_tree(self, other: "TreePath[T]") -> int:
        """How many leading items the two paths get from the same segments. More may happen to be equal."""
        if self.segments is not other.segments:
            return 0
        ours, theirs, length = self.last, other.last, min(self.length, other.length)
        while ours != theirs:
            parent, start, _ = self.segments[max(ours, theirs)]
            ours, theirs, length = min(ours, theirs), parent, min(length, start)
        return length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self.pieces())

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            start, stop, step = index.indices(self.length)
            return self.cut(stop).tolist(start) if step == 1 else self.tolist()[index]
        place = range(self.length)[index]
        return self.cut(place + 1).pieces(place)[0][0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TreePath | list) and self.length == len(other) and self.tolist() == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.segments, self.last, self.length)

    def __repr__(self) -> str:
        return f"TreePath({self.tolist()})"


def common_length(first: Sequence[T], second: Sequence[T]) -> int:
    """The length of the common prefix of two sequences of one type. It compares slices, which is fast."""
    low, high = 0, min(len(first), len(second))
    if first[:high] == second[:high]:
        return high
    while high - low > 1:  # They agree before `low`, and differ before `high`.
        middle = (low + high) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle
    return low
