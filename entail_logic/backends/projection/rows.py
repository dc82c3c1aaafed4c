"""Kernels that project one row at a time.

A dense row is solved on all nodes. A sparse row is solved on a subgraph: its stored and given nodes
and their ancestors. There, each omitted node takes whichever value suits each bound. That is a
relaxation, so its solution is optimal if one assignment of the omitted nodes satisfies all
constraints at once. If a greedy search finds none, the omitted nodes that the bounds need are
added to the subgraph, and the row is solved again.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from entail_logic.backends.projection.isotonic import (
    FloatVector,
    IndexVector,
    IsotonicWorkspace,
    LinkGraph,
    propagate_max_upward,
    solve_isotonic,
)
from entail_logic.backends.projection.newton import (
    Bounds,
    NewtonWorkspace,
    RowState,
    clip_to_unit,
    enforce_bounds,
    exceeds_tolerance,
    propagate_signs,
)
from entail_logic.utils.jit import inlined, internal, kernel

ALL_CONVERGED = -1


class SparseRows(NamedTuple):
    """Rows in CSR form, whose columns are nodes."""

    offsets: NDArray[np.int64]
    nodes: IndexVector
    values: FloatVector


class BoundIndex(NamedTuple):
    """The bounds in CSR form, and their matrix again in CSC form."""

    bounds: Bounds
    node_offsets: IndexVector
    node_bounds: IndexVector
    node_coefficients: FloatVector
    max_slacks: FloatVector  # by bound: its limit minus the lowest possible sum
    raising_bounds: IndexVector  # those with a negative coefficient


class Subgraph(NamedTuple):
    """A set of nodes that is closed under ancestors, with parents before their children."""

    nodes: IndexVector
    is_included: NDArray[np.bool_]  # by node; all False between rows
    positions: IndexVector  # by included node: its index in `nodes`
    stack_nodes: IndexVector  # of the depth-first search
    stack_links: IndexVector

    @staticmethod
    def allocate(node_count: int) -> Subgraph:
        return Subgraph(
            nodes=np.empty(node_count, np.int32),
            is_included=np.zeros(node_count, bool),
            positions=np.empty(node_count, np.int32),
            stack_nodes=np.empty(node_count, np.int32),
            stack_links=np.empty(node_count, np.int32),
        )


class RowWorkspace(NamedTuple):
    """One thread's scratch arrays. A row uses a prefix of each, as long as its subgraph."""

    row: RowState
    subgraph: Subgraph
    links: LinkGraph  # of the subgraph, between positions
    isotonic: IsotonicWorkspace

    @staticmethod
    def allocate(links: LinkGraph) -> RowWorkspace:
        node_count, link_count = len(links.offsets) - 1, len(links.children)
        row = RowState(
            weights=np.empty(node_count),
            moments=np.empty(node_count),
            signs=np.empty(node_count, np.int8),
            targets=np.empty(node_count),
            values=np.empty(node_count),
        )
        subgraph_links = LinkGraph(
            offsets=np.empty_like(links.offsets),
            children=np.empty_like(links.children),
            parents=np.empty_like(links.parents),
            has_cycle=links.has_cycle,
        )
        isotonic = IsotonicWorkspace.allocate(node_count, link_count)
        return RowWorkspace(row, Subgraph.allocate(node_count), subgraph_links, isotonic)


class BoundSolver(NamedTuple):
    """The bounds, and one thread's scratch arrays for them."""

    bound_index: BoundIndex
    max_iterations: int
    newton: NewtonWorkspace
    subgraph_bounds: Bounds  # between positions
    selected_bounds: IndexVector
    entry_counts: IndexVector  # by bound; all 0 between rows
    ceilings: FloatVector  # by position: the lowest value among the solved ancestors

    @staticmethod
    def allocate(bound_index: BoundIndex, max_iterations: int) -> BoundSolver:
        node_count = len(bound_index.node_offsets) - 1
        bound_count, entry_count = len(bound_index.max_slacks), len(bound_index.node_bounds)
        return BoundSolver(
            bound_index=bound_index,
            max_iterations=max_iterations,
            newton=NewtonWorkspace.allocate(node_count, bound_count, entry_count),
            subgraph_bounds=Bounds.allocate(bound_count, entry_count),
            selected_bounds=np.empty(bound_count, np.int32),
            entry_counts=np.zeros(bound_count, np.int32),
            ceilings=np.empty(node_count),
        )


@kernel
def project_dense_rows(
    scores: NDArray[np.float64],
    signs: NDArray[np.int8],
    start: int,
    stop: int,
    links: LinkGraph,
    workspace: RowWorkspace,
    solver: BoundSolver | None,
) -> int:
    """Project `scores[start:stop]` in place. Return the row that failed, or ALL_CONVERGED.

    `signs` has the shape of `scores`, or no rows. If `solver` is None, numba compiles no code for
    bounds.
    """
    row, has_signs = workspace.row, len(signs) > 0
    for row_index in range(start, stop):
        for node in range(len(row.values)):
            row.weights[node], row.moments[node] = 1.0, scores[row_index, node]
            row.signs[node] = signs[row_index, node] if has_signs else 0
        _enforce_links(links, row, has_signs, workspace.isotonic)
        if solver is not None:
            bounds, max_iterations = solver.bound_index.bounds, solver.max_iterations
            if not enforce_bounds(
                links, bounds, row, max_iterations, workspace.isotonic, solver.newton
            ):
                return row_index
        for node in range(len(row.values)):
            scores[row_index, node] = row.values[node]
    return ALL_CONVERGED


@kernel
def collect_ancestors(
    first: SparseRows, second: SparseRows, links: LinkGraph, subgraph: Subgraph, result: SparseRows
) -> None:
    """Set `result.offsets` for the nodes of both inputs and their ancestors.

    The nodes themselves are written too, unless `result.nodes` is empty.
    """
    result.offsets[0] = 0
    for row_index in range(len(first.offsets) - 1):
        size = _start_subgraph(first, second, row_index, links, subgraph)
        offset = result.offsets[row_index]
        result.offsets[row_index + 1] = offset + size
        if len(result.nodes):
            for position in range(size):
                result.nodes[offset + position] = subgraph.nodes[position]
        _clear_subgraph(subgraph, size)


@kernel
def project_sparse_rows(
    scores: SparseRows,
    signs: SparseRows,
    result: SparseRows,
    start: int,
    stop: int,
    links: LinkGraph,
    workspace: RowWorkspace,
    solver: BoundSolver | None,
) -> int:
    """Like `project_dense_rows`, into `result`, whose offsets are from `collect_ancestors`."""
    subgraph = workspace.subgraph
    for row_index in range(start, stop):
        size = _start_subgraph(scores, signs, row_index, links, subgraph)
        workspace.row.targets[:size] = np.nan
        has_signs = signs.offsets[row_index] < signs.offsets[row_index + 1]
        is_optimal = False
        while not is_optimal:
            row = _load_sparse_row(scores, signs, row_index, size, workspace)
            row_links = _gather_links(links, size, workspace)
            _enforce_links(row_links, row, has_signs, workspace.isotonic)
            is_optimal = True
            if solver is not None:
                bounds = _gather_bounds(subgraph.nodes[:size], solver)
                if not enforce_bounds(
                    row_links, bounds, row, solver.max_iterations, workspace.isotonic, solver.newton
                ):
                    _clear_subgraph(subgraph, size)
                    return row_index
                size, is_optimal = _assign_omitted_nodes(links, size, workspace, solver)
        offset = result.offsets[row_index]
        for position in range(result.offsets[row_index + 1] - offset):
            result.nodes[offset + position] = subgraph.nodes[position]
            result.values[offset + position] = workspace.row.values[position]
        _clear_subgraph(subgraph, size)
    return ALL_CONVERGED


@inlined
def _enforce_links(
    links: LinkGraph, row: RowState, has_signs: bool, isotonic: IsotonicWorkspace
) -> None:
    if has_signs:
        propagate_signs(links, row)
    for node in range(len(row.values)):
        row.values[node] = row.moments[node] if row.weights[node] else np.inf
    solve_isotonic(links, row.weights, row.moments, row.values, isotonic)
    for node in range(len(row.values)):
        row.values[node] = clip_to_unit(row.values[node])


@inlined
def _start_subgraph(
    first: SparseRows, second: SparseRows, row_index: int, links: LinkGraph, subgraph: Subgraph
) -> int:
    """Include one row's nodes from both inputs, with their ancestors. Return the size."""
    size = 0
    for rows in (first, second):
        for entry in range(rows.offsets[row_index], rows.offsets[row_index + 1]):
            size = _include_node(rows.nodes[entry], links, subgraph, size)
    return size


@inlined
def _include_node(node: int, links: LinkGraph, subgraph: Subgraph, size: int) -> int:
    """Append a node's missing ancestors and then the node itself. Return the new size."""
    if subgraph.is_included[node]:
        return size
    stack_nodes, stack_links = subgraph.stack_nodes, subgraph.stack_links
    subgraph.is_included[node] = True
    stack_nodes[0], stack_links[0], depth = node, links.offsets[node], 0
    while depth >= 0:
        child, link = stack_nodes[depth], stack_links[depth]
        if link == links.offsets[child + 1]:
            subgraph.nodes[size], subgraph.positions[child] = child, size
            size += 1
            depth -= 1
            continue
        stack_links[depth] += 1
        parent = links.parents[link]
        if not subgraph.is_included[parent]:
            subgraph.is_included[parent] = True
            depth += 1
            stack_nodes[depth], stack_links[depth] = parent, links.offsets[parent]
    return size


@inlined
def _clear_subgraph(subgraph: Subgraph, size: int) -> None:
    for node in subgraph.nodes[:size]:
        subgraph.is_included[node] = False


@inlined
def _load_sparse_row(
    scores: SparseRows, signs: SparseRows, row_index: int, size: int, workspace: RowWorkspace
) -> RowState:
    row, positions = workspace.row, workspace.subgraph.positions
    for position in range(size):
        row.weights[position], row.moments[position], row.signs[position] = 0.0, 0.0, 0
    for entry in range(scores.offsets[row_index], scores.offsets[row_index + 1]):
        position = positions[scores.nodes[entry]]
        row.weights[position], row.moments[position] = 1.0, scores.values[entry]
    for entry in range(signs.offsets[row_index], signs.offsets[row_index + 1]):
        row.signs[positions[signs.nodes[entry]]] = signs.values[entry]
    return RowState(
        row.weights[:size],
        row.moments[:size],
        row.signs[:size],
        row.targets[:size],
        row.values[:size],
    )


@inlined
def _gather_links(links: LinkGraph, size: int, workspace: RowWorkspace) -> LinkGraph:
    """The links of the subgraph, between positions."""
    offsets, children, parents, has_cycle = workspace.links
    link_count = offsets[0] = 0
    for position in range(size):
        node = workspace.subgraph.nodes[position]
        for link in range(links.offsets[node], links.offsets[node + 1]):
            children[link_count] = position
            parents[link_count] = workspace.subgraph.positions[links.parents[link]]
            link_count += 1
        offsets[position + 1] = link_count
    return LinkGraph(offsets[: size + 1], children[:link_count], parents[:link_count], has_cycle)


@inlined
def _gather_bounds(nodes: IndexVector, solver: BoundSolver) -> Bounds:
    """The bounds on `nodes`, between positions. Other nodes take each bound's best values."""
    index, selected, entry_counts = solver.bound_index, solver.selected_bounds, solver.entry_counts
    offsets, positions, coefficients, limits = solver.subgraph_bounds
    bound_count = offsets[0] = 0
    for node in nodes:
        for entry in range(index.node_offsets[node], index.node_offsets[node + 1]):
            bound = index.node_bounds[entry]
            if entry_counts[bound] == 0:
                selected[bound_count] = bound
                bound_count += 1
            entry_counts[bound] += 1
    next_entries = entry_counts  # the counting sort reuses the array as its cursors
    for number in range(bound_count):
        offsets[number + 1] = offsets[number] + entry_counts[selected[number]]
        next_entries[selected[number]] = offsets[number]
    for position, node in enumerate(nodes):
        for entry in range(index.node_offsets[node], index.node_offsets[node + 1]):
            new_entry = next_entries[index.node_bounds[entry]]
            next_entries[index.node_bounds[entry]] += 1
            positions[new_entry] = position
            coefficients[new_entry] = index.node_coefficients[entry]
    for number in range(bound_count):
        entry_counts[selected[number]] = 0
        limits[number] = index.max_slacks[selected[number]]
        for entry in range(offsets[number], offsets[number + 1]):
            limits[number] += min(coefficients[entry], 0.0)
    return Bounds(offsets[: bound_count + 1], positions, coefficients, limits[:bound_count])


@inlined
def _compute_subgraph_excess(
    bounds: Bounds, bound: int, subgraph: Subgraph, values: FloatVector
) -> float:
    """A bound's excess over its limit, with `values` by position and 0 for the omitted nodes."""
    excess = -bounds.limits[bound]
    for entry in range(bounds.offsets[bound], bounds.offsets[bound + 1]):
        node = bounds.nodes[entry]
        if subgraph.is_included[node]:
            excess += bounds.coefficients[entry] * values[subgraph.positions[node]]
    return float(excess)


@internal
def _assign_omitted_nodes(
    links: LinkGraph, solved_size: int, workspace: RowWorkspace, solver: BoundSolver
) -> tuple[int, bool]:
    """Extend the subgraph's solution to the omitted nodes, in `row.targets`.

    Return the subgraph's new size, and whether the extension is feasible. If it is not, the
    subgraph has gained every node that could help a bound that 0 for the omitted nodes violates.
    """
    bounds, subgraph, row = solver.bound_index.bounds, workspace.subgraph, workspace.row
    violated_count = 0
    for bound in solver.bound_index.raising_bounds:
        excess = _compute_subgraph_excess(bounds, bound, subgraph, row.values)
        if exceeds_tolerance(excess, bounds.limits[bound]):
            solver.selected_bounds[violated_count] = bound
            violated_count += 1
    if violated_count == 0:
        return solved_size, True
    for position in range(solved_size):
        row.targets[position] = solver.ceilings[position] = row.values[position]
    size = solved_size
    for bound in solver.selected_bounds[:violated_count]:
        size = _raise_omitted_nodes(links, bound, solved_size, size, workspace, solver)
    propagate_max_upward(_gather_links(links, size, workspace), row.targets[:size])
    is_feasible = True
    for position in range(solved_size):
        is_feasible &= row.targets[position] == row.values[position]
    for bound in range(len(bounds.limits)):
        excess = _compute_subgraph_excess(bounds, bound, subgraph, row.targets)
        is_feasible &= not exceeds_tolerance(excess, bounds.limits[bound])
    if is_feasible:
        return size, True
    assigned_size = size
    for bound in solver.selected_bounds[:violated_count]:
        for entry in range(bounds.offsets[bound], bounds.offsets[bound + 1]):
            if bounds.coefficients[entry] < 0:
                size = _include_node(bounds.nodes[entry], links, subgraph, size)
    row.targets[assigned_size:size] = 0.0
    return size, size == solved_size  # with no node to add, the excess is a rounding error


@inlined
def _raise_omitted_nodes(
    links: LinkGraph,
    bound: int,
    solved_size: int,
    size: int,
    workspace: RowWorkspace,
    solver: BoundSolver,
) -> int:
    """Raise omitted nodes in turn, each up to its ceiling, until `bound` holds. Return the size."""
    bounds, subgraph = solver.bound_index.bounds, workspace.subgraph
    values, ceilings = workspace.row.targets, solver.ceilings
    excess = _compute_subgraph_excess(bounds, bound, subgraph, values)
    for entry in range(bounds.offsets[bound], bounds.offsets[bound + 1]):
        node, coefficient = bounds.nodes[entry], bounds.coefficients[entry]
        if not exceeds_tolerance(excess, bounds.limits[bound]):
            break
        if coefficient > 0:
            continue
        previous_size, size = size, _include_node(node, links, subgraph, size)
        for position in range(previous_size, size):
            values[position], ceilings[position] = 0.0, 1.0
            child = subgraph.nodes[position]
            for parent in links.parents[links.offsets[child] : links.offsets[child + 1]]:
                if subgraph.positions[parent] < position:
                    parent_ceiling = ceilings[subgraph.positions[parent]]
                    ceilings[position] = min(ceilings[position], parent_ceiling)
        position = subgraph.positions[node]
        if position >= solved_size:
            value = min(values[position] - excess / coefficient, ceilings[position])
            excess += coefficient * (value - values[position])
            values[position] = value
    return size
