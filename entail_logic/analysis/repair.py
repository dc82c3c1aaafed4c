"""Minimum-cost changes that make each row of labels satisfy the rules.

Most rows violate one or two of possibly thousands of rules. So each row's integer program uses
constraint generation: it starts with the violated rules, and gains any that a solution violates.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from entail_logic.data.labels import LabelMatrix
from entail_logic.logic.relations import Literal, Relation
from entail_logic.weights.ops import FloatArray, IndexArray

_ROWS_PER_PROGRAM = 64  # amortizes the solver's start-up, which takes longer than one row


class Repairs(NamedTuple):
    """The cells to flip, each with the index of the first rule that required it."""

    rows: IndexArray
    columns: IndexArray
    rule_indices: IndexArray


class _FlipConstraint(NamedTuple):
    """The sum of `coefficients[column]` over a row's flipped cells is from `low` to `high`."""

    rule_index: int
    coefficients: dict[int, int]
    low: float
    high: float


def find_repairs(
    labels: LabelMatrix, costs: FloatArray, rules: Sequence[Relation], penalties: Sequence[float]
) -> Repairs:
    """Minimize the `costs` of flipped cells plus the `penalties` of rules that remain violated."""
    rules_by_column = defaultdict(set)
    for rule_index, rule in enumerate(rules):
        for label in rule.labels:
            rules_by_column[labels.columns[label]].add(rule_index)
    values = labels.matrix.astype(bool).toarray()
    flips = np.zeros_like(values)
    constraints: list[list[_FlipConstraint]] = [[] for _ in values]
    rows, pending_rules = np.arange(len(values)), set(range(len(rules)))
    while len(rows):
        repaired = sparse.csr_array(values[rows] ^ flips[rows])
        candidate = LabelMatrix(labels.names, repaired, labels.index[rows])
        violating_rows = set()
        for rule_index in sorted(pending_rules):
            rule = rules[rule_index]
            for row in rows[~candidate.find_satisfying_rows(rule.condition)]:
                constraint = _build_constraint(rule_index, rule, labels, values[row], flips[row])
                if constraint not in constraints[row]:
                    constraints[row].append(constraint)
                    violating_rows.add(row)
        rows = np.array(sorted(violating_rows), np.intp)
        previous_flips = flips[rows]
        for start in range(0, len(rows), _ROWS_PER_PROGRAM):
            chunk = rows[start : start + _ROWS_PER_PROGRAM]
            flips[chunk] = _solve_rows([constraints[row] for row in chunk], costs[chunk], penalties)
        changed_columns = np.flatnonzero((previous_flips ^ flips[rows]).any(axis=0)).tolist()
        pending_rules = set().union(*(rules_by_column[column] for column in changed_columns))

    rows, columns = np.nonzero(flips)
    rule_indices = [
        next(each.rule_index for each in constraints[row] if column in each.coefficients)
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True)
    ]
    return Repairs(rows, columns, np.array(rule_indices, np.intp))


def _build_constraint(
    rule_index: int,
    rule: Relation,
    labels: LabelMatrix,
    values: NDArray[np.bool_],
    flips: NDArray[np.bool_],
) -> _FlipConstraint:
    """Express `rule` as a linear constraint on the flips of one row of `values`."""
    if len(rule.condition) > 1:  # nested gates are not linear: exclude only the current `flips`
        columns = [labels.columns[label] for label in rule.labels]
        coefficients = {column: -1 if flips[column] else 1 for column in columns}
        return _FlipConstraint(rule_index, coefficients, 1 - int(flips[columns].sum()), np.inf)
    (gate,) = rule.condition
    coefficients, true_count = defaultdict(int), 0
    for literal in gate.inputs:
        assert isinstance(literal, Literal)
        column = labels.columns[literal.label]
        is_true = bool(values[column]) == literal.positive
        coefficients[column] += -1 if is_true else 1
        true_count += is_true
    return _FlipConstraint(rule_index, coefficients, gate.low - true_count, gate.high - true_count)


def _solve_rows(
    row_constraints: list[list[_FlipConstraint]], costs: FloatArray, penalties: Sequence[float]
) -> NDArray[np.bool_]:
    """Solve one program with a binary variable for each cell and two slacks for each constraint."""
    constraints, entries = list[_FlipConstraint](), []
    for row, row_items in enumerate(row_constraints):
        for constraint in row_items:
            for column, coefficient in constraint.coefficients.items():
                entries.append((len(constraints), row * costs.shape[1] + column, coefficient))
            constraints.append(constraint)
    constraint_indices, cell_indices, coefficients = np.array(entries, np.intp).reshape(-1, 3).T
    cells, variable_indices = np.unique(cell_indices, return_inverse=True)
    matrix = sparse.coo_array(
        (coefficients, (constraint_indices, variable_indices)), (len(constraints), len(cells))
    )
    slacks = sparse.eye_array(len(constraints))
    slack_costs = [penalties[constraint.rule_index] for constraint in constraints]
    variable_counts = [len(cells), 2 * len(constraints)]
    solution = milp(
        np.concatenate([costs.flat[cells], slack_costs, slack_costs]),
        constraints=LinearConstraint(
            sparse.hstack([matrix, slacks, -slacks]),
            [constraint.low for constraint in constraints],
            [constraint.high for constraint in constraints],
        ),
        integrality=np.repeat([1, 0], variable_counts),
        bounds=Bounds(0, np.repeat([1, np.inf], variable_counts)),
        options={"mip_rel_gap": 0},
    )
    flips = np.zeros(costs.shape, bool)
    flips.flat[cells] = solution.x[: len(cells)] > 0.5
    return flips
