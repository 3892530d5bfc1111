"""Which cache slot holds which token: a trie with one node, and one slot, for each distinct prefix."""

from collections import OrderedDict
from collections.abc import Sequence


class Node:
    __slots__ = ("children", "computed", "holders", "parent", "slot", "token")

    def __init__(self, parent: "Node | None", token: int, slot: int) -> None:
        self.parent, self.token, self.slot = parent, token, slot
        self.children: dict[int, Node] = {}
        self.holders = 0
        self.computed = False


class PrefixTree:
    """Nodes that no stream holds stay for later turns and prompts, until their slots are needed."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._root = Node(None, -1, -1)
        self._slots_used = 0
        # Least recently used first. Paths are released from their tips, so a node always comes before its parent.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def held(self) -> int:
        return self._slots_used - len(self._idle)

    def already_held(self, tokens: Sequence[int]) -> int:
        """The length of the longest prefix of `tokens` that some stream holds."""
        node = self._root
        for depth, token in enumerate(tokens):
            child = node.children.get(token)
            if child is None or not child.holders:
                return depth
            node = child
        return len(tokens)

    def extend(self, path: list[Node], tokens: Sequence[int]) -> None:
        """Holds a node for each token and appends it to `path`. The caller has made sure that there is room."""
        node = path[-1] if path else self._root
        for token in tokens:
            child = node.children.get(token)
            if child is None:
                child = node.children[token] = Node(node, token, self._free_slot())
            elif not child.holders:
                del self._idle[child]
            child.holders += 1
            path.append(child)
            node = child

    def release(self, path: Sequence[Node]) -> None:
        for node in reversed(path):
            node.holders -= 1
            if not node.holders:
                self._idle[node] = None

    def _free_slot(self) -> int:
        if self._slots_used < self._capacity:
            self._slots_used += 1
            return self._slots_used - 1
        evicted, _ = self._idle.popitem(last=False)
        assert evicted.parent is not None and not evicted.children
        del evicted.parent.children[evicted.token]
        return evicted.slot
