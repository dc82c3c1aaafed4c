"""A compiled rule set, as index arrays."""

from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ZERO, ONE, FIRST_VARIABLE = 0, 1, 2
_MAX_SHARED_NODES = 2_000_000  # in the unique table; evicting one only costs a duplicate


class Graph(NamedTuple):
    """For each group of rules, the sum over its valid assignments of their true variables' weights.

    A false variable weighs 1, which makes every "none of these" part of an SDD vanish.
    Nodes are numbered: ZERO, ONE, the variables, then one per row (a, b, c) of `nodes`, with the
    value a * b + c. Each assignment is counted on exactly one path, so max can replace +.

    The variables are the labels; then one for each active leak that has a head, true where the
    head is and no antecedent is; then one for each soft rule, true where it is violated.
    """

    nodes: NDArray[np.int32]
    roots: NDArray[np.int32]  # one per group
    groups: NDArray[np.int32]  # each variable's group, or -1 if no rule names it
    size: int  # of the SDD

    def find_free_labels(self, label_count: int) -> NDArray[np.intp]:
        """The indices of the labels that no rule names."""
        return np.flatnonzero(self.groups[:label_count] < 0)

    def add_free_labels(self, label_count: int) -> Graph:
        """A copy with a root for each free label, whose value is 1 plus the label's weight."""
        free_labels = self.find_free_labels(label_count)
        nodes = np.full((len(free_labels), 3), ONE, np.int32)
        nodes[:, 0] = FIRST_VARIABLE + free_labels
        first_node = FIRST_VARIABLE + len(self.groups) + len(self.nodes)
        roots = np.concatenate([self.roots, first_node + np.arange(len(nodes))], dtype=np.int32)
        return self._replace(nodes=np.vstack([self.nodes, nodes]), roots=roots)


class NodeTable:
    """Builds the nodes of a graph, with hash consing."""

    def __init__(self, variable_count: int) -> None:
        self._first_node = FIRST_VARIABLE + variable_count
        self._operands = array("i")
        self._unique_table: dict[int, int] = {}

    def to_array(self) -> NDArray[np.int32]:
        return np.array(self._operands, np.int32).reshape(-1, 3)

    def add_node(self, a: int, b: int, c: int) -> int:
        """Return a node with the value a * b + c."""
        if a < b:
            a, b = b, a
        if b == ZERO:
            return c
        if b == ONE and c == ZERO:
            return a
        key = a << 64 | b << 32 | c
        if key not in self._unique_table:
            if len(self._unique_table) > _MAX_SHARED_NODES:
                self._unique_table.clear()
            self._unique_table[key] = self._first_node + len(self._operands) // 3
            self._operands.extend((a, b, c))
        return self._unique_table[key]
