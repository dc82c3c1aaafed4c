"""Evaluating a graph one level at a time, on logarithms, so that no label count overflows.

A level is the nodes of one depth. Each level sends its values directly to the levels that read
them, so the work is linear in the graph's size, and the number of operations in its depth.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from entail_logic.backends.tensor.recorder import Recorder, SymbolicTensor
from entail_logic.compiler.graph import FIRST_VARIABLE, Graph
from entail_logic.weights.ops import IndexArray, Links

_LOG_ZERO = -1e15  # finite, so that no difference or gradient is NaN
_MISMATCH_PENALTY = 1e18  # for each given label that a branch contradicts; exceeds any log-weight


class _LevelEdges(NamedTuple):
    """The edges that leave or enter a level, grouped by the level at their other end."""

    indices: IndexArray  # of each edge, among the sender's nodes or the reader's operands
    other_levels: list[int]
    group_sizes: list[int]


class LevelLayout:
    """A graph's edges by level. Level 0 has the constants and variables; the last reads roots."""

    def __init__(self, graph: Graph, label_count: int) -> None:
        nodes, roots, groups, _ = graph.add_free_labels(label_count)
        self.variable_count = len(groups)
        first_node = FIRST_VARIABLE + self.variable_count
        depth_list = [0] * first_node
        for a, b, c in nodes.tolist():
            depth_list.append(1 + max(depth_list[a], depth_list[b], depth_list[c]))
        depths = np.array(depth_list)
        self.widths: list[int] = np.bincount(depths).tolist()
        members = np.split(np.argsort(depths, kind="stable"), np.cumsum(self.widths)[:-1])
        index_in_level = np.empty_like(depths)
        index_in_level[np.concatenate(members)] = np.concatenate(list(map(np.arange, self.widths)))

        # For nodes a * b + c, a level's operands are all its a, then all its b, then all its c.
        inner_operands = (nodes[level - first_node].T.ravel() for level in members[1:])
        operands = [roots[:0], *inner_operands, roots]
        reader_levels = np.repeat(np.arange(len(operands)), list(map(len, operands)))
        operand_indices = np.concatenate([np.arange(len(level)) for level in operands])
        senders = np.concatenate(operands)
        self.outgoing = _group_edges(
            depths[senders], reader_levels, index_in_level[senders], len(self.widths)
        )
        self.incoming = _group_edges(reader_levels, depths[senders], operand_indices, len(operands))


def _group_edges(
    levels: IndexArray, other_levels: IndexArray, indices: IndexArray, level_count: int
) -> list[_LevelEdges]:
    groups, ends = [], np.cumsum(np.bincount(levels, minlength=level_count))
    for edges in np.split(np.lexsort((other_levels, levels)), ends[:-1]):
        distinct_levels, sizes = np.unique(other_levels[edges], return_counts=True)
        groups.append(_LevelEdges(indices[edges], distinct_levels.tolist(), sizes.tolist()))
    return groups


class LevelSweep:
    """The graph at the variables' `log_weights`. With `maximize`, max replaces the sum.

    `signs` is 1 for a variable given as true, -1 for one given as false, and 0 otherwise. Only the
    valid assignments that agree with the most given variables count.

    Attributes
    ----------
    log_total : SymbolicTensor
        The logarithm of the total weight, in one column.
    """

    def __init__(
        self,
        ops: Recorder,
        layout: LevelLayout,
        log_weights: SymbolicTensor,
        signs: SymbolicTensor | None = None,
        maximize: bool = False,
    ) -> None:
        self._ops, self._layout, self._maximize = ops, layout, maximize
        # By depth, one tensor for the term a * b of each node and one for the term c.
        self._fractions: dict[int, list[SymbolicTensor]] = {}
        self._penalties: dict[int, list[SymbolicTensor]] = {}
        if signs is not None:
            self._evaluate_roots(signs, self._maximize_agreement)
        roots = self._evaluate_roots(log_weights, self._add_weights)
        all_to_one = Links(np.arange(roots.column_count), np.zeros(roots.column_count, np.intp))
        self.log_total = ops.sum_segments(1, all_to_one, roots)

    def compute_marginals(self) -> SymbolicTensor:
        """Send a flow of 1 down from each root, and return the flow that reaches each variable."""
        ops, layout = self._ops, self._layout
        messages: dict[tuple[int, int], SymbolicTensor] = {}  # by (lower level, upper level)
        flows = ops.broadcast_rows(ops.constant(np.ones(len(layout.incoming[-1].indices))))
        for depth in reversed(range(len(layout.widths))):
            incoming, outgoing = layout.incoming[depth + 1], layout.outgoing[depth]
            parts = ops.split(ops.take(flows, incoming.indices), incoming.group_sizes)
            for sender, part in zip(incoming.other_levels, parts, strict=True):
                messages[sender, depth + 1] = part
            received = ops.join([messages.pop((depth, reader)) for reader in outgoing.other_levels])
            pairs = np.column_stack([np.arange(received.column_count), outgoing.indices])
            flows = ops.sum_segments(layout.widths[depth], Links.from_pairs(pairs), received)
            if depth:
                product, addend = (ops.apply("multiply", flows, x) for x in self._fractions[depth])
                flows = ops.join([product, product, addend])
        variables = FIRST_VARIABLE + np.arange(layout.variable_count)
        return ops.clip(ops.take(flows, variables), 0.0, 1.0)

    def _maximize_agreement(self, depth: int, *terms: SymbolicTensor) -> SymbolicTensor:
        ops = self._ops
        agreement = ops.apply("maximum", *terms)
        deficits = (ops.apply("subtract", term, agreement) for term in terms)
        self._penalties[depth] = [ops.apply("multiply", x, _MISMATCH_PENALTY) for x in deficits]
        return agreement

    def _add_weights(
        self, depth: int, product: SymbolicTensor, addend: SymbolicTensor
    ) -> SymbolicTensor:
        ops = self._ops
        if self._penalties:
            product = ops.apply("add", product, self._penalties[depth][0])
            addend = ops.apply("add", addend, self._penalties[depth][1])
        if self._maximize:
            is_product = ops.apply("greater", product, addend)
            self._fractions[depth] = [is_product, ops.apply("subtract", 1.0, is_product)]
            return ops.apply("maximum", product, addend)
        total = ops.apply("logaddexp", product, addend)
        self._fractions[depth] = [
            ops.exp(ops.apply("subtract", term, total)) for term in (product, addend)
        ]
        return total

    def _evaluate_roots(
        self,
        variables: SymbolicTensor,
        add: Callable[[int, SymbolicTensor, SymbolicTensor], SymbolicTensor],
    ) -> SymbolicTensor:
        """Evaluate the graph upward, where a node is `add(depth, a + b, c)`."""
        ops, layout = self._ops, self._layout
        messages: dict[tuple[int, int], SymbolicTensor] = {}  # by (lower level, upper level)
        values = ops.join([ops.constant(np.array([_LOG_ZERO, 0.0])), variables])
        for depth in range(len(layout.widths)):
            outgoing, incoming = layout.outgoing[depth], layout.incoming[depth + 1]
            parts = ops.split(ops.take(values, outgoing.indices), outgoing.group_sizes)
            for reader, part in zip(outgoing.other_levels, parts, strict=True):
                messages[depth, reader] = part
            received = [messages.pop((sender, depth + 1)) for sender in incoming.other_levels]
            values = ops.take(ops.join(received), np.argsort(incoming.indices))
            if depth + 1 < len(layout.widths):
                a, b, c = ops.split(values, [values.column_count // 3] * 3)
                values = add(depth + 1, ops.apply("add", a, b), c)
        return values
