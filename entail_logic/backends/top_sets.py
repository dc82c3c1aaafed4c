"""The k heaviest assignments of a graph, by Lawler's partitioning of its max-product derivations.

A derivation takes the product or the addend at each node that it reaches. The best one takes the
larger everywhere. Any other is a list of deviations, and each costs the difference of the two.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from entail_logic.compiler.graph import FIRST_VARIABLE, ONE, ZERO, Graph
from entail_logic.utils.jit import internal, kernel
from entail_logic.utils.threads import run_in_chunks
from entail_logic.weights.ops import FloatArray

_BLOCK_ROWS = 16  # the forward pass is vectorized over this many rows
_COST_PER_NODE = 10


class _TopSetWorkspace(NamedTuple):
    """One thread's memory. A candidate is a parent candidate with one more deviation."""

    values: FloatArray  # (nodes, _BLOCK_ROWS): the log-weight of each node's best derivation
    stack: NDArray[np.int32]
    is_deviation: NDArray[np.bool_]  # by node
    # These three are sorted by log-weight, and the first of them have been expanded.
    log_weights: FloatArray
    parents: NDArray[np.int64]
    deviations: NDArray[np.int64]


def find_top_sets(
    graph: Graph, log_weights: FloatArray, label_count: int, set_count: int, threads: int | None
) -> tuple[NDArray[np.int8], FloatArray]:
    """Find each row's `set_count` best label sets, for variables with these `log_weights`.

    Returns the sets, of shape (rows, set_count, labels), and their log-weights. Where a row has
    fewer valid sets, the rest are all 0 and have a log-weight of -inf.
    """
    graph, row_count = graph.add_free_labels(label_count), len(log_weights)
    nodes, roots = np.array(graph.nodes, np.int32, order="C"), np.array(graph.roots, np.int32)
    node_count = FIRST_VARIABLE + len(graph.groups) + len(nodes)
    sets = np.zeros((row_count, set_count, label_count), np.int8)
    set_log_weights = np.empty((row_count, set_count))
    inputs = nodes, roots, np.ascontiguousarray(log_weights)

    def create_worker() -> Callable[[int, int], bool]:
        workspace = _TopSetWorkspace(
            np.zeros((node_count, _BLOCK_ROWS)),
            np.empty(node_count + len(roots), np.int32),
            np.zeros(node_count, bool),
            np.empty(set_count),
            *np.empty((2, set_count), np.int64),
        )

        def process_rows(start: int, stop: int) -> bool:
            _search_rows(*inputs, start, stop, workspace, sets, set_log_weights)
            return True

        return process_rows

    run_in_chunks(create_worker, row_count, _COST_PER_NODE * node_count, threads, _BLOCK_ROWS)
    return sets, set_log_weights


@kernel
def _search_rows(
    nodes: NDArray[np.int32],
    roots: NDArray[np.int32],
    log_weights: FloatArray,
    start: int,
    stop: int,
    workspace: _TopSetWorkspace,
    sets: NDArray[np.int8],
    set_log_weights: FloatArray,
) -> None:
    values, first_node = workspace.values, FIRST_VARIABLE + log_weights.shape[1]
    for lane in range(_BLOCK_ROWS):
        values[ZERO, lane], values[ONE, lane] = -np.inf, 0.0
    for block_start in range(start, stop, _BLOCK_ROWS):
        lane_count = min(_BLOCK_ROWS, stop - block_start)
        for lane in range(lane_count):
            for variable in range(log_weights.shape[1]):
                values[FIRST_VARIABLE + variable, lane] = log_weights[block_start + lane, variable]
        for index in range(len(nodes)):
            a, b, c = values[nodes[index, 0]], values[nodes[index, 1]], values[nodes[index, 2]]
            output = values[first_node + index]
            for lane in range(_BLOCK_ROWS):
                product = a[lane] + b[lane]
                output[lane] = product if product > c[lane] else c[lane]
        for lane in range(lane_count):
            row = block_start + lane
            workspace.log_weights[0], workspace.parents[0] = 0.0, -1
            for root in roots:
                workspace.log_weights[0] += values[root, lane]
            for rank in range(1, sets.shape[1]):
                workspace.log_weights[rank] = -np.inf
            for rank in range(sets.shape[1]):
                set_log_weights[row, rank] = workspace.log_weights[rank]
                if workspace.log_weights[rank] > -np.inf:
                    _expand(nodes, roots, lane, rank, workspace, sets[row, rank])


@internal
def _expand(
    nodes: NDArray[np.int32],
    roots: NDArray[np.int32],
    lane: int,
    rank: int,
    workspace: _TopSetWorkspace,
    labels: NDArray[np.int8],
) -> None:
    """Walk candidate `rank`, set its `labels`, and add each candidate that deviates later."""
    values, stack, is_deviation, log_weights, parents, deviations = workspace
    first_node, last = len(values) - len(nodes), len(log_weights) - 1
    remaining_deviations, candidate = 0, rank
    while parents[candidate] >= 0:
        is_deviation[deviations[candidate]] = True
        remaining_deviations, candidate = remaining_deviations + 1, parents[candidate]
    for depth in range(len(roots)):
        stack[depth] = roots[depth]
    depth = len(roots)
    while depth:
        depth -= 1
        node = stack[depth]
        while node >= first_node:
            a, b, c = nodes[node - first_node]
            advantage = values[a, lane] + values[b, lane] - values[c, lane]
            takes_product = advantage > 0
            if is_deviation[node]:
                takes_product, is_deviation[node] = not takes_product, False
                remaining_deviations -= 1
            elif remaining_deviations == 0 and rank < last:
                log_weight = log_weights[rank] - abs(advantage)
                if log_weight > log_weights[last]:
                    _insert_candidate(log_weight, rank, node, workspace)
            if takes_product:
                stack[depth], depth, node = b, depth + 1, a
            else:
                node = c
        if FIRST_VARIABLE <= node < FIRST_VARIABLE + len(labels):
            labels[node - FIRST_VARIABLE] = 1


@internal
def _insert_candidate(
    log_weight: float, parent: int, deviation: int, workspace: _TopSetWorkspace
) -> None:
    """Insert in sorted order, after `parent`, and drop the last candidate."""
    _, _, _, log_weights, parents, deviations = workspace
    index = len(log_weights) - 1
    while index > parent + 1 and log_weights[index - 1] < log_weight:
        log_weights[index], parents[index] = log_weights[index - 1], parents[index - 1]
        deviations[index] = deviations[index - 1]
        index -= 1
    log_weights[index], parents[index], deviations[index] = log_weight, parent, deviation
