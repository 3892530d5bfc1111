"""Token sequences merged by value, so that each distinct prefix is held once.

A `PrefixTree` grows as a step's turns arrive. A `TokenTree` lays some of its sequences out for one forward pass.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

_NO_IDS: Ids = np.empty(0, dtype=np.int64)


def shared_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def depth_first_order(sequences: Sequence[Ids]) -> list[int]:
    """An order in which each sequence shares as much with its predecessor as with any earlier one."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


class Prefix:
    """A sequence in a `PrefixTree`: `parent`, and then `tail`. Equal sequences of one tree are the same object."""

    __slots__ = ("length", "parent", "tail")

    def __init__(self, parent: "Prefix | None", tail: Ids) -> None:
        self.parent, self.tail = parent, tail
        self.length: int = len(tail) + (parent.length if parent else 0)

    @property
    def start(self) -> int:
        """The position of the first token of `tail`."""
        return self.length - len(self.tail)


class PrefixTree:
    """A radix tree. A `Prefix` that it has returned stands for the same tokens whatever is added later."""

    def __init__(self) -> None:
        self.root = Prefix(None, _NO_IDS)
        # By parent and first token. Kept here, so that prefixes form no cycles and are freed at once with the tree.
        self._children: dict[tuple[Prefix, int], Prefix] = {}

    def extend(self, prefix: Prefix, tokens: Ids) -> Prefix:
        """`prefix` and then `tokens`."""
        while len(tokens):
            key = prefix, int(tokens[0])
            if key not in self._children:
                self._children[key] = Prefix(prefix, tokens.copy())  # A view would keep the known tokens alive too.
                return self._children[key]
            child = self._children[key]
            shared = shared_prefix(child.tail, tokens)
            prefix, tokens = self.cut(child, child.start + shared), tokens[shared:]
        return prefix

    def cut(self, prefix: Prefix, length: int) -> Prefix:
        """The first `length` tokens of `prefix`."""
        while prefix.parent and prefix.start >= length:
            prefix = prefix.parent
        if prefix.parent is None or prefix.length <= length:
            return prefix
        kept = length - prefix.start
        head = Prefix(prefix.parent, prefix.tail[:kept])
        self._children[prefix.parent, int(head.tail[0])] = head
        prefix.parent, prefix.tail = head, prefix.tail[kept:]
        self._children[head, int(prefix.tail[0])] = prefix
        return head


def sort_prefixes(prefixes: Sequence[Prefix]) -> tuple[list[int], list[int]]:
    """Their `depth_first_order`, and the tokens that each in that order shares with its predecessor."""
    indices = defaultdict(list)
    for index, prefix in enumerate(prefixes):
        indices[prefix].append(index)
    order, shared, common = [], [], 0
    for prefix in _depth_first(prefixes):
        common = min(common, prefix.start)
        for index in indices.get(prefix, ()):
            order.append(index)
            shared.append(common)
            common = prefix.length
    return order, shared


def _depth_first(prefixes: Sequence[Prefix]) -> Iterator[Prefix]:
    """The prefixes and their ancestors, each once and before its children. No other part of their tree is visited."""
    children: defaultdict[Prefix | None, list[Prefix]] = defaultdict(list)
    seen = set()
    prefix: Prefix | None
    for prefix in prefixes:
        while prefix and prefix not in seen:
            seen.add(prefix)
            children[prefix.parent].append(prefix)
            prefix = prefix.parent
    stack = children[None]
    while stack:
        yield (visited := stack.pop())
        stack += sorted(children[visited], key=lambda child: child.tail[:1].tobytes(), reverse=True)


class _Chain(NamedTuple):
    """The consecutive nodes that hold the tail of one prefix."""

    parent: "_Chain | None"
    start: int
    stop: int


class TokenTree:
    """One node for each distinct token.

    Nodes are numbered depth first, so node `k` is `q` or an ancestor of `q` exactly when `k <= q < ends[k]`.
    """

    def __init__(self, sequences: Sequence[Prefix | Ids]) -> None:
        """`sequences` are all arrays, or all prefixes of one tree."""
        tree = PrefixTree()
        prefixes = [each if isinstance(each, Prefix) else tree.extend(tree.root, each) for each in sequences]
        chains: dict[Prefix, _Chain] = {}
        size = 0
        for prefix in _depth_first(prefixes):
            chains[prefix] = _Chain(chains[prefix.parent] if prefix.parent else None, size, size + len(prefix.tail))
            size += len(prefix.tail)
        self._last_chains = [chains[prefix] for prefix in prefixes]
        self.tokens: Ids = np.concatenate([_NO_IDS, *(prefix.tail for prefix in chains)])
        self.positions: Ids = np.concatenate([_NO_IDS, *(np.arange(prefix.start, prefix.length) for prefix in chains)])
        self.ends: Ids = np.empty(size, dtype=np.int64)
        ends: dict[Prefix | None, int] = {}
        for prefix, chain in reversed(chains.items()):  # A prefix ends where its last child does.
            end = ends.get(prefix, chain.stop)
            self.ends[chain.start : chain.stop] = end
            ends.setdefault(prefix.parent, end)

    def last_nodes(self, index: int, count: int) -> Ids:
        """The nodes of the last `count` tokens of one of the sequences."""
        pieces = [_NO_IDS]
        chain: _Chain | None = self._last_chains[index]
        while chain and count:
            pieces.append(np.arange(max(chain.start, chain.stop - count), chain.stop))
            chain, count = chain.parent, count - len(pieces[-1])
        return np.concatenate(pieces[::-1])

    @property
    def paths(self) -> list[Ids]:
        """For each sequence, the node of each of its tokens. These are as large as the flat sequences."""
        return [self.last_nodes(index, len(self)) for index in range(len(self._last_chains))]

    def __len__(self) -> int:
        return len(self.tokens)
