"""Finding the 0/1 vector with the highest sum of margins under linear constraints, row by row.

Each variable starts at the sign of its margin, and flipping it costs the margin's magnitude. A
branch-and-bound kernel repairs the violated constraints, so it visits only the variables near a
conflict. A row that exceeds the kernel's work limit goes to an integer programming solver.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.utils.errors import LimitError
from entail_logic.utils.jit import internal, kernel
from entail_logic.weights.ops import FloatArray

MAX_SEARCH_WORK = 3_000_000  # coefficients read for one row; about the cost of the other solver
_ROWS_PER_CALL = 4096  # Ctrl-C is seen between calls
_COST_SCALE = 1e3  # lifts small differences of margins above the solver's absolute tolerance
_COST_TOLERANCE = 1e-12  # of two sets whose costs differ by less, the first found wins
_FREE, _KEPT, _FLIPPED = 0, 1, 2
_UNSOLVED = -1


class _CompressedMatrix(NamedTuple):
    """The arrays of a CSR or CSC matrix."""

    offsets: NDArray[np.int64]
    indices: NDArray[np.int64]
    values: FloatArray

    @staticmethod
    def from_sparse(matrix: Any) -> _CompressedMatrix:
        offsets, indices = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
        return _CompressedMatrix(offsets, indices, matrix.data.astype(np.float64))


class _SearchState(NamedTuple):
    """The kernel's working memory. Between rows, every variable is 0 and free."""

    values: NDArray[np.bool_]
    costs: FloatArray  # of flipping each variable
    statuses: NDArray[np.int8]
    stamps: NDArray[np.int64]  # the last node whose lower bound counted each variable
    trail: NDArray[np.int64]  # the variables that are not free, in the order of branching
    slacks: FloatArray
    violated: NDArray[np.int64]  # the constraints with a negative slack, in any order
    violated_positions: NDArray[np.int64]
    counters: NDArray[np.int64]  # the number of violated constraints, and of nodes visited


class LabelSearch:
    """Solves `matrix @ x <= upper_bounds`. Each variable has a margin in `default_margins`.

    The first variables are labels. No default margin is positive.
    """

    def __init__(
        self,
        matrix: sparse.csr_array,
        upper_bounds: FloatArray,
        default_margins: FloatArray,
        timeout: float,
    ) -> None:
        self._matrix, self._upper_bounds = matrix, upper_bounds
        self._default_margins, self._timeout = default_margins, timeout
        self._by_constraint = _CompressedMatrix.from_sparse(matrix)
        self._by_variable = _CompressedMatrix.from_sparse(matrix.tocsc())

    def solve(self, margins: sparse.csr_array) -> sparse.csr_array:
        """Return each row's best labels as booleans. An infinite margin fixes its label."""
        row_count, label_count = margins.shape
        rows, state = _CompressedMatrix.from_sparse(margins), self._allocate_state()
        flip_counts = np.empty(row_count, np.int64)
        buffer = np.empty(2 * len(self._default_margins) + 16 * min(row_count, _ROWS_PER_CALL), int)
        flips, start = [buffer[:0]], 0
        while start < row_count:
            stop = min(start + _ROWS_PER_CALL, row_count)
            arguments = self._by_constraint, self._by_variable, state, MAX_SEARCH_WORK
            stop = _search_rows(rows, start, stop, *arguments, flip_counts, buffer)
            flips.append(buffer[: flip_counts[start:stop].clip(0).sum()].copy())
            start = stop
        flip_rows = [np.repeat(np.arange(row_count), flip_counts.clip(0))]
        for row in np.flatnonzero(flip_counts == _UNSOLVED).tolist():
            flips.append(self._solve_integer_program(margins[[row]], row))
            flip_rows.append(np.full(len(flips[-1]), row))
        cell_rows, variables = np.concatenate(flip_rows), np.concatenate(flips)
        is_label = variables < label_count
        cells = cell_rows[is_label], variables[is_label]
        is_flipped = sparse.csr_array((np.ones(len(cells[0]), bool), cells), margins.shape)
        return (margins > 0) != is_flipped

    def _allocate_state(self) -> _SearchState:
        constraint_count, variable_count = self._matrix.shape
        violated, positions = np.zeros((2, constraint_count), np.int64)
        initially_violated = np.flatnonzero(self._upper_bounds < 0)
        violated[: len(initially_violated)] = initially_violated
        positions[initially_violated] = np.arange(len(initially_violated))
        return _SearchState(
            np.zeros(variable_count, bool),
            -self._default_margins,
            np.zeros(variable_count, np.int8),
            np.zeros(variable_count, np.int64),
            np.empty(variable_count, np.int64),
            self._upper_bounds.copy(),
            violated,
            positions,
            np.array([len(initially_violated), 0], np.int64),
        )

    def _solve_integer_program(self, row_margins: sparse.csr_array, row: int) -> NDArray[np.intp]:
        """Find the variables to flip, adding constraints until the solution violates none."""
        margins = self._default_margins.copy()
        margins[row_margins.indices] = row_margins.data
        solution, is_active = margins > 0, np.zeros(len(self._upper_bounds), bool)
        while (is_violated := self._matrix @ solution > self._upper_bounds).any():
            is_active |= is_violated
            constraints = self._matrix[is_active]
            variables = np.unique(constraints.indices)
            selected = margins[variables]
            result = scipy.optimize.milp(
                -_COST_SCALE * np.nan_to_num(selected, posinf=0, neginf=0),
                constraints=scipy.optimize.LinearConstraint(
                    constraints[:, variables], ub=self._upper_bounds[is_active]
                ),
                integrality=np.ones(len(variables)),
                bounds=scipy.optimize.Bounds(selected == np.inf, selected > -np.inf),
                options={"mip_rel_gap": 0, "time_limit": self._timeout},
            )
            if not result.success:
                raise LimitError(
                    f"Row {row}: no valid decision was found within seconds={self._timeout:g}. "
                    f"{result.message} Simplify the hard rules."
                )
            solution[variables] = result.x > 0.5
        return np.flatnonzero(solution != (margins > 0))


@kernel
def _search_rows(
    rows: _CompressedMatrix,
    start: int,
    stop: int,
    by_constraint: _CompressedMatrix,
    by_variable: _CompressedMatrix,
    state: _SearchState,
    max_work: int,
    flip_counts: NDArray[np.int64],
    flips: NDArray[np.int64],
) -> int:
    """Append each row's flipped variables to `flips`. Returns the first row that did not fit."""
    used = 0
    for row in range(start, stop):
        if used + len(state.values) > len(flips):
            return row
        # The row's margins and the default costs are swapped in, and afterwards swapped back.
        for cell in range(rows.offsets[row], rows.offsets[row + 1]):
            variable, margin = rows.indices[cell], rows.values[cell]
            rows.values[cell], state.costs[variable] = state.costs[variable], abs(margin)
            if margin > 0:
                _flip(variable, by_variable, state)
        flip_counts[row] = _search(by_constraint, by_variable, state, max_work, flips[used:])
        used += max(flip_counts[row], 0)
        for cell in range(rows.offsets[row], rows.offsets[row + 1]):
            variable = rows.indices[cell]
            state.costs[variable] = rows.values[cell]
            if state.values[variable]:
                _flip(variable, by_variable, state)
    return stop


@internal
def _search(
    by_constraint: _CompressedMatrix,
    by_variable: _CompressedMatrix,
    state: _SearchState,
    max_work: int,
    best_flips: NDArray[np.int64],
) -> int:
    """Search depth first, flipping a variable before keeping it. Returns the number of flips."""
    best_cost, best_count, cost, depth, work = np.inf, _UNSOLVED, 0.0, 0, 0
    while True:
        variable, lower_bound, node_work = _choose_variable(by_constraint, state)
        work += node_work
        is_promising = cost + lower_bound < best_cost - _COST_TOLERANCE and work <= max_work
        if is_promising and variable >= 0:
            state.trail[depth], state.statuses[variable] = variable, _FLIPPED
            depth, cost = depth + 1, cost + state.costs[variable]
            _flip(variable, by_variable, state)
            continue
        if is_promising:  # no constraint is violated
            best_cost, best_count = cost, 0
            for variable in state.trail[:depth]:
                if state.statuses[variable] == _FLIPPED:
                    best_flips[best_count], best_count = variable, best_count + 1
        while depth and state.statuses[state.trail[depth - 1]] == _KEPT:
            depth -= 1
            state.statuses[state.trail[depth]] = _FREE
        if depth == 0:
            return best_count if work <= max_work else _UNSOLVED
        variable = state.trail[depth - 1]
        state.statuses[variable], cost = _KEPT, cost - state.costs[variable]
        _flip(variable, by_variable, state)


@internal
def _choose_variable(matrix: _CompressedMatrix, state: _SearchState) -> tuple[int, float, int]:
    """Choose the cheapest repair of the violated constraint that has the fewest alternatives.

    Returns that variable or -1, a lower bound on the cost of all repairs, and the work done. The
    bound sums over violated constraints that share no variable.
    """
    state.counters[1] += 1
    node, lower_bound, work = state.counters[1], 0.0, 1
    choice, chosen_constraint, min_surplus = -1, -1, np.inf
    for constraint in state.violated[: state.counters[0]]:
        total_gain, total_cost, min_ratio, max_ratio = 0.0, 0.0, np.inf, 0.0
        cheapest, is_disjoint = -1, True
        for entry in range(matrix.offsets[constraint], matrix.offsets[constraint + 1]):
            variable, work = matrix.indices[entry], work + 1
            gain = matrix.values[entry] if state.values[variable] else -matrix.values[entry]
            if gain <= 0 or state.statuses[variable] != _FREE or state.costs[variable] == np.inf:
                continue
            ratio = state.costs[variable] / gain
            total_gain, total_cost = total_gain + gain, total_cost + state.costs[variable]
            if ratio < min_ratio:
                cheapest, min_ratio = variable, ratio
            max_ratio = max(max_ratio, ratio)
            is_disjoint &= state.stamps[variable] != node
            state.stamps[variable] = node
        deficit = -state.slacks[constraint]
        surplus = total_gain - deficit
        if surplus < 0:
            return -1, np.inf, work
        if is_disjoint:
            lower_bound += max(deficit * min_ratio, total_cost - surplus * max_ratio)
        # The order of `violated` depends on earlier rows, so ties go by the constraint's index.
        if surplus < min_surplus or (surplus == min_surplus and constraint < chosen_constraint):
            choice, chosen_constraint, min_surplus = cheapest, constraint, surplus
    return choice, lower_bound, work


@internal
def _flip(variable: int, by_variable: _CompressedMatrix, state: _SearchState) -> None:
    """Flip a variable, and update the slacks and the list of violated constraints."""
    sign = 1.0 if state.values[variable] else -1.0
    state.values[variable] = not state.values[variable]
    for entry in range(by_variable.offsets[variable], by_variable.offsets[variable + 1]):
        constraint = by_variable.indices[entry]
        was_violated = state.slacks[constraint] < 0
        state.slacks[constraint] += sign * by_variable.values[entry]
        count = state.counters[0]
        if state.slacks[constraint] < 0 and not was_violated:
            state.violated[count], state.violated_positions[constraint] = constraint, count
            state.counters[0] = count + 1
        elif was_violated and state.slacks[constraint] >= 0:
            last, position = state.violated[count - 1], state.violated_positions[constraint]
            state.violated[position], state.violated_positions[last] = last, position
            state.counters[0] = count - 1
