"""The hard implications among some labels, as a directed graph."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.logic.model import Logic


class ImplicationGraph:
    """Nodes are the indices of `labels`. A child implies each of its `parents`.

    Cycles are allowed. An implication that names a label outside `labels` is omitted.

    >>> import entail_logic as el
    >>> graph = ImplicationGraph(el.hierarchy({"cat": "mammal", "mammal": "animal"}).logic)
    >>> closed, added_count = graph.add_ancestors(sparse.csr_array([[1, 0, 0], [0, 0, 1]]))
    >>> closed.toarray().tolist(), added_count
    ([[1, 1, 1], [0, 0, 1]], 2)
    """

    def __init__(self, logic: Logic, labels: Sequence[str] | None = None) -> None:
        self.labels = tuple(logic.labels if labels is None else labels)
        indices = {label: index for index, label in enumerate(self.labels)}
        pairs = (rule.literals for rule in logic.select_hard_positive("implies"))
        endpoints = [indices.get(literal.label, -1) for pair in pairs for literal in pair]
        child, parent = np.array(endpoints, np.int32).reshape(-1, 2).T
        is_edge = (child >= 0) & (parent >= 0) & (child != parent)
        self.parents = sparse.csr_array(
            (np.ones(is_edge.sum(), bool), (child[is_edge], parent[is_edge])),
            (len(self.labels), len(self.labels)),
        )

    @cached_property
    def ancestors(self) -> sparse.csr_array:
        """A row for each label, true for all that it implies. On a cycle that includes itself."""
        return compute_reachable(self.parents, self.parents)

    @cached_property
    def postorder(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The post-order of a depth-first search from the roots, and where each subtree starts.

        In the search's forest, the descendants of `order[n]` are `order[subtree_starts[n]:n]`.
        """
        by_parent = self.parents.tocsc()
        offsets, children = by_parent.indptr.tolist(), by_parent.indices.tolist()
        is_visited = [False] * len(self.labels)
        order: list[int] = []
        subtree_starts = []
        roots_first = np.argsort(np.diff(self.parents.indptr) > 0, kind="stable").tolist()
        # An entry's start is None before its label is visited.
        stack: list[tuple[int, int | None]] = [(label, None) for label in reversed(roots_first)]
        while stack:
            label, start = stack.pop()
            if start is not None:
                order.append(label)
                subtree_starts.append(start)
            elif not is_visited[label]:
                is_visited[label] = True
                stack.append((label, len(order)))
                label_children = children[offsets[label] : offsets[label + 1]]
                stack += [(child, None) for child in reversed(label_children)]
        return np.array(order, np.int32), np.array(subtree_starts, np.int32)

    def add_ancestors(self, ones: sparse.csr_array) -> tuple[sparse.csr_array, int]:
        """Add each true label's ancestors to a 0/1 matrix, and count the cells that are new."""
        closed = compute_reachable(ones, self.parents)
        return closed.astype(ones.dtype), int(closed.nnz - ones.count_nonzero())


def compute_reachable(starts: sparse.csr_array, edges: sparse.csr_array) -> sparse.csr_array:
    """For each row, mark its start nodes and all that the boolean matrix `edges` leads to."""
    reached = frontier = starts != 0
    while frontier.nnz:
        frontier = (frontier @ edges) > reached
        reached = reached + frontier
    reached.sort_indices()
    return reached
