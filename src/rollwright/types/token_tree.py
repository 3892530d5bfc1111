"""Token sequences merged by value, so that each distinct prefix is held once.

A `PrefixTree` grows as a step's turns arrive. A `TokenTree` numbers the tokens of some of its sequences, and a
`TreeSection` of that is one forward pass.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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


def _first_token(prefix: Prefix) -> bytes:
    return prefix.tail[:1].tobytes()


def _depth_first(prefixes: Sequence[Prefix], key: Callable[[Prefix], Any] = _first_token) -> Iterator[Prefix]:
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
        stack += sorted(children[visited], key=key, reverse=True)


class _Chain(NamedTuple):
    """The consecutive nodes that hold the tail of one prefix."""

    parent: "_Chain | None"
    start: int
    stop: int


class TreeSection(NamedTuple):
    """Consecutive nodes of a tree, after the ancestors of the first. Whatever else they see is among those.

    Ancestors and nodes are numbered together, as a tree of their own.
    """

    nodes: Ids
    """The number of each in the whole tree."""
    depth: int
    """How many are ancestors."""
    positions: Ids
    ends: Ids
    tokens: Ids
    """Without the ancestors, as is `parents`."""
    parents: Ids


class TokenTree:
    """One node for each distinct token.

    Nodes are numbered depth first, so node `k` is `q` or an ancestor of `q` exactly when `k <= q < ends[k]`. Larger
    subtrees come later, so a side branch follows its branch point closely.
    """

    def __init__(self, sequences: Sequence[Prefix | Ids], *, last: Prefix | None = None) -> None:
        """`sequences` are all arrays, or all prefixes of one tree. `last` is one more, whose path goes last."""
        tree = PrefixTree()
        prefixes = [each if isinstance(each, Prefix) else tree.extend(tree.root, each) for each in sequences]
        if last:
            prefixes.append(last)
        chains: dict[Prefix, _Chain] = {}
        size = 0
        for prefix in _depth_first(prefixes, key=_subtree_sizes(prefixes, last).__getitem__):
            chains[prefix] = _Chain(chains[prefix.parent] if prefix.parent else None, size, size + len(prefix.tail))
            size += len(prefix.tail)
        self._last_chains = [chains[prefix] for prefix in prefixes]
        self._chains = [chain for chain in chains.values() if chain.stop > chain.start]
        self.tokens: Ids = np.concatenate([_NO_IDS, *(prefix.tail for prefix in chains)])
        self.positions: Ids = np.concatenate([_NO_IDS, *(np.arange(prefix.start, prefix.length) for prefix in chains)])
        self.parents: Ids = np.arange(-1, size - 1)
        """-1 for a first token."""
        for chain in self._chains:
            self.parents[chain.start] = chain.parent.stop - 1 if chain.parent else -1
        self.ends: Ids = np.empty(size, dtype=np.int64)
        ends: dict[Prefix | None, int] = {}
        for prefix, chain in reversed(chains.items()):  # A prefix ends where its last child does.
            end = ends.get(prefix, chain.stop)
            self.ends[chain.start : chain.stop] = end
            ends.setdefault(prefix.parent, end)

    def last_nodes(self, index: int, count: int) -> Ids:
        """The nodes of the last `count` tokens of one of the sequences."""
        return _last_nodes(self._last_chains[index], count)

    def ancestors(self, node: int) -> Ids:
        chain = self._chains[bisect_right(self._chains, node, key=lambda chain: chain.start) - 1]
        return _last_nodes(chain._replace(stop=node), int(self.positions[node]))

    def section(self, nodes: Ids, depth: int) -> TreeSection:
        """`nodes` are ascending. The first `depth` are a path from the root, with all parents that the rest lack."""
        own = nodes[depth:]
        parents = np.where(self.parents[own] < 0, -1, np.searchsorted(nodes, self.parents[own]))
        ends = np.searchsorted(nodes, self.ends[nodes])
        return TreeSection(nodes, depth, self.positions[nodes], ends, self.tokens[own], parents)

    @property
    def whole(self) -> TreeSection:
        return self.section(np.arange(len(self)), 0)

    @property
    def paths(self) -> list[Ids]:
        """For each sequence, the node of each of its tokens. These are as large as the flat sequences."""
        return [self.last_nodes(index, len(self)) for index in range(len(self._last_chains))]

    def __len__(self) -> int:
        return len(self.tokens)


def _subtree_sizes(prefixes: Sequence[Prefix], last: Prefix | None) -> dict[Prefix | None, float]:
    """The tokens in and below each prefix. Those on the path of `last` count as endless."""
    sizes: defaultdict[Prefix | None, float] = defaultdict(float)
    if last:
        sizes[last] = math.inf
    for prefix in reversed(list(_depth_first(prefixes))):
        sizes[prefix] += len(prefix.tail)
        sizes[prefix.parent] += sizes[prefix]
    return sizes


def _last_nodes(chain: _Chain | None, count: int) -> Ids:
    pieces = [_NO_IDS]
    while chain and count:
        pieces.append(np.arange(max(chain.start, chain.stop - count), chain.stop))
        chain, count = chain.parent, count - len(pieces[-1])
    return np.concatenate(pieces[::-1])
