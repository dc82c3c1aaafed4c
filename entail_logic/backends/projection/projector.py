"""Projecting arrays of scores: preparing the constraints, choosing a kernel and running it."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.backends.cpu.simd import CACHE_LINE, LANES, SLOT_BYTES, TILE
from entail_logic.backends.projection import newton
from entail_logic.backends.projection.forest import Forest, project_forest
from entail_logic.backends.projection.isotonic import LinkGraph
from entail_logic.backends.projection.rows import (
    ALL_CONVERGED,
    BoundIndex,
    BoundSolver,
    RowWorkspace,
    SparseRows,
    Subgraph,
    collect_ancestors,
    project_dense_rows,
    project_sparse_rows,
)
from entail_logic.data.columns import Columns
from entail_logic.logic.implications import ImplicationGraph
from entail_logic.logic.linear import LinearBound, split_implications
from entail_logic.logic.model import Logic
from entail_logic.utils.threads import Worker, run_in_chunks

# The cost of one cell in each kernel, in the units of `run_in_chunks`.
_FOREST_COST, _LINKS_COST, _BOUNDS_COST = 10, 200, 2_000
# The SIMD kernel's time is proportional to the mean depth. Past this one the row kernel is faster.
_MAX_MEAN_FOREST_DEPTH = 32
_EMPTY_FOREST = Forest(np.empty(0, np.int32), np.empty(0, np.int32))


class ConvergenceError(Exception):
    """Newton's method reached its iteration limit. `args[0]` is the row's index."""


class Projector:
    """Projects rows onto the hard rules of `logic`. The columns of a row are `logic.labels`.

    The kernels number the labels as *nodes*, in an order with parents before their children.
    """

    def __init__(self, logic: Logic) -> None:
        implications, bounds = split_implications(logic)
        self.implications = ImplicationGraph(implications)
        self.allows_no_label = all(bound.limit >= 0 for bound in bounds)
        forest = Forest(*self.implications.postorder)
        self._node_columns = forest.columns[::-1].copy()
        self._column_nodes = np.argsort(self._node_columns).astype(np.int32)
        self._links = _build_links(self.implications, self._node_columns)
        node_labels = [logic.labels[column] for column in self._node_columns]
        self._bound_index = _build_bound_index(bounds, node_labels) if bounds else None
        self._forest = forest if not bounds and _is_shallow_forest(forest, self._links) else None
        # A 0/1 row can satisfy the bounds of a nested condition and still violate the condition.
        self._has_nested_rules = any(len(rule.gates) > 1 for rule in logic.relations if rule.hard)

    def find_possible_conflicts(self, given: sparse.csr_array) -> NDArray[np.intp]:
        """The indices of the rows whose given labels may contradict the hard rules.

        A row has no conflict if its true labels and their ancestors are a valid label set that
        contains none of its false labels.
        """
        if self._has_nested_rules or not self.allows_no_label:
            return np.flatnonzero(np.diff(given.indptr))
        true_rows = self._to_node_rows(given > 0)
        closure = self._allocate_closure(true_rows, true_rows)
        subgraph = Subgraph.allocate(len(self._node_columns))
        collect_ancestors(true_rows, true_rows, self._links, subgraph, closure)
        closure.values.fill(1)
        may_conflict = self._to_matrix(closure).multiply(given < 0).sum(axis=1) > 0
        if (index := self._bound_index) is not None:
            limits = index.bounds.limits
            coefficients = sparse.csr_array(
                (index.node_coefficients, index.node_bounds, index.node_offsets),
                (given.shape[1], len(limits)),
            )
            by_node = sparse.csr_array(
                (closure.values, closure.nodes, closure.offsets), given.shape
            )
            sums = (by_node @ coefficients).tocoo()
            may_conflict[sums.row[sums.data > limits[sums.col]]] = True
        return np.flatnonzero(may_conflict)

    def project(
        self, source: Columns, target: Columns, given: NDArray[np.int8] | None, threads: int | None
    ) -> bool:
        """Write the projection of dense rows to `target`. Return False if a score is invalid.

        `given` has 1 for a true label, -1 for a false one, and otherwise 0.
        """
        if self._forest is not None and given is None:
            return self._run_forest_kernel(source, target, self._forest, threads)
        scores = np.empty((source.row_count, len(self._node_columns)))
        score_columns = Columns.from_matrix(scores, self._column_nodes)
        if not self.copy(source, score_columns, threads):
            return False
        if given is None:
            signs = np.empty((0, 0), np.int8)
        else:
            signs = np.ascontiguousarray(given[:, self._node_columns])
        self._run_row_kernel(project_dense_rows, (scores, signs), len(scores), scores.size, threads)
        return self.copy(score_columns, target, threads)

    def copy(self, source: Columns, target: Columns, threads: int | None) -> bool:
        """Copy one column for each label. Return False if a score is not a probability."""
        return self._run_forest_kernel(source, target, _EMPTY_FOREST, threads)

    def project_sparse(
        self, scores: sparse.csr_array, given: sparse.csr_array | None, threads: int | None
    ) -> sparse.csr_array:
        """Project sparse rows. A stored 0 is a score, and an unstored cell has no weight.

        The result has a cell for each stored score, each given label and all their ancestors.
        """
        row_count = scores.shape[0]
        score_rows = self._to_node_rows(scores)
        sign_rows = _allocate_rows(row_count) if given is None else self._to_node_rows(given)
        result = self._allocate_closure(score_rows, sign_rows)
        arrays = (score_rows, sign_rows, result)
        self._run_row_kernel(project_sparse_rows, arrays, row_count, len(result.nodes), threads)
        return self._to_matrix(result)

    def _to_node_rows(self, matrix: sparse.csr_array) -> SparseRows:
        nodes = self._column_nodes[matrix.indices]
        return SparseRows(matrix.indptr.astype(np.int64), nodes, matrix.data.astype(np.float64))

    def _to_matrix(self, rows: SparseRows) -> sparse.csr_array:
        offsets = rows.offsets.astype(sparse.get_index_dtype(maxval=len(rows.nodes)))
        shape = (len(offsets) - 1, len(self._node_columns))
        matrix = sparse.csr_array((rows.values, self._node_columns[rows.nodes], offsets), shape)
        matrix.sort_indices()
        return matrix

    def _allocate_closure(self, first: SparseRows, second: SparseRows) -> SparseRows:
        """Uninitialised rows with a cell for each node of both inputs and for each ancestor."""
        rows = _allocate_rows(len(first.offsets) - 1)
        subgraph = Subgraph.allocate(len(self._node_columns))
        collect_ancestors(first, second, self._links, subgraph, rows)
        cell_count = rows.offsets[-1]
        return SparseRows(rows.offsets, np.empty(cell_count, np.int32), np.empty(cell_count))

    def _run_forest_kernel(
        self, source: Columns, target: Columns, forest: Forest, threads: int | None
    ) -> bool:
        column_count = len(self._node_columns)
        layouts = [tuple(map(int, columns.layout)) for columns in (source, target)]

        def create_worker() -> Worker:
            buffer = np.empty((column_count + TILE) * SLOT_BYTES + CACHE_LINE, np.uint8)

            def project_chunk(start: int, stop: int) -> bool:
                address = buffer.ctypes.data + -buffer.ctypes.data % CACHE_LINE
                return bool(project_forest(*layouts, start, stop, forest, column_count, address))

            return project_chunk

        result = target.data if isinstance(target.data, np.ndarray) else None
        row_cost = _FOREST_COST * column_count
        return run_in_chunks(create_worker, source.row_count, row_cost, threads, LANES, result)

    def _run_row_kernel(
        self,
        row_kernel: Callable[..., int],
        arrays: tuple[object, ...],
        row_count: int,
        cell_count: int,
        threads: int | None,
    ) -> None:
        failed_rows = []

        def create_worker() -> Worker:
            workspace, solver = RowWorkspace.allocate(self._links), None
            if self._bound_index is not None:
                solver = BoundSolver.allocate(self._bound_index, newton.MAX_ITERATIONS)

            def project_chunk(start: int, stop: int) -> bool:
                failed_row = row_kernel(*arrays, start, stop, self._links, workspace, solver)
                if failed_row != ALL_CONVERGED:
                    failed_rows.append(failed_row)
                return failed_row == ALL_CONVERGED

            return project_chunk

        cell_cost = _LINKS_COST if self._bound_index is None else _BOUNDS_COST
        row_cost = cell_cost * cell_count // max(row_count, 1)
        if not run_in_chunks(create_worker, row_count, row_cost, threads):
            raise ConvergenceError(min(failed_rows))


def _allocate_rows(row_count: int) -> SparseRows:
    """Rows with no cells."""
    return SparseRows(np.zeros(row_count + 1, np.int64), np.empty(0, np.int32), np.empty(0))


def _build_links(implications: ImplicationGraph, node_columns: NDArray[np.int32]) -> LinkGraph:
    matrix = implications.parents[node_columns][:, node_columns]
    children = np.repeat(np.arange(len(node_columns), dtype=np.int32), np.diff(matrix.indptr))
    parents = matrix.indices.astype(np.int32)
    has_cycle = bool((parents > children).any())
    return LinkGraph(matrix.indptr.astype(np.int32), children, parents, has_cycle)


def _is_shallow_forest(forest: Forest, links: LinkGraph) -> bool:
    if links.has_cycle or (np.diff(links.offsets) > 1).any():
        return False
    descendant_counts = np.arange(len(forest.columns)) - forest.subtree_starts
    return bool(descendant_counts.sum() <= _MAX_MEAN_FOREST_DEPTH * len(forest.columns))


def _build_bound_index(bounds: Sequence[LinearBound], node_labels: Sequence[str]) -> BoundIndex:
    label_nodes = {label: node for node, label in enumerate(node_labels)}
    offsets = np.cumsum([0, *(len(bound.coefficients) for bound in bounds)], dtype=np.int32)
    entries = [entry for bound in bounds for entry in bound.coefficients.items()]
    nodes = np.array([label_nodes[label] for label, _ in entries], np.int32)
    coefficients = np.array([coefficient for _, coefficient in entries], float)
    limits = np.array([bound.limit for bound in bounds], float)
    matrix = sparse.csr_array((coefficients, nodes, offsets), (len(bounds), len(node_labels)))
    by_node = matrix.tocsc()
    min_sums = matrix.minimum(0).sum(axis=1)
    return BoundIndex(
        bounds=newton.Bounds(offsets, nodes, coefficients, limits),
        node_offsets=by_node.indptr.astype(np.int32),
        node_bounds=by_node.indices.astype(np.int32),
        node_coefficients=by_node.data,
        max_slacks=limits - min_sums,
        raising_bounds=np.flatnonzero(min_sums < 0).astype(np.int32),
    )
