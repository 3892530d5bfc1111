"""Sequences merged into a tree in which each distinct prefix appears once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]


def shared_prefix(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def depth_first_order(sequences: Sequence[Ids]) -> list[int]:
    """An order in which each sequence shares as much with its predecessor as with any earlier one."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


class TokenTree:
    """Nodes are numbered depth first, so node `k` is `q` or an ancestor of `q` exactly when `k <= q < ends[k]`."""

    def __init__(self, sequences: Sequence[Ids]) -> None:
        nothing: Ids = np.empty(0, dtype=np.int64)
        self.paths = [nothing] * len(sequences)
        """For each sequence, the node of each of its tokens."""
        tokens, positions = [nothing], [nothing]
        previous, path, size = nothing, nothing, 0
        for index in depth_first_order(sequences):
            sequence = sequences[index]
            shared = shared_prefix(previous, sequence)
            tokens.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            path = np.concatenate([path[:shared], np.arange(size, size + len(sequence) - shared)])
            size += len(sequence) - shared
            self.paths[index], previous = path, sequence
        self.tokens: Ids = np.concatenate(tokens)
        self.positions: Ids = np.concatenate(positions)
        self.ends: Ids = np.zeros(size, dtype=np.int64)
        for path in self.paths:
            self.ends[path] = np.maximum(self.ends[path], path[-1:] + 1)

    def __len__(self) -> int:
        return len(self.tokens)
