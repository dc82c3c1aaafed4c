"""Evaluating a rule's condition on the rows of a label matrix."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.logic.relations import Condition, Literal


def evaluate_condition(
    condition: Condition, matrix: sparse.csc_array, columns: Mapping[str, int]
) -> NDArray[np.bool_]:
    """Evaluate a condition on each row of a 0/1 matrix that stores only its ones."""
    return evaluate_partial_condition(condition, matrix, columns)[0]


def evaluate_partial_condition(
    condition: Condition,
    ones: sparse.csc_array,
    columns: Mapping[str, int],
    unknown: sparse.csc_array | None = None,
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Find the rows where a condition is true, and where it is false, in three-valued logic."""
    row_count = ones.shape[0]
    is_true: list[NDArray[np.bool_]] = []  # for each gate so far
    is_false: list[NDArray[np.bool_]] = []
    for gate in condition:
        negated_count = sum(isinstance(item, Literal) and not item.positive for item in gate.inputs)
        true_counts = np.full(row_count, negated_count, np.int32)
        unknown_counts = np.zeros(row_count, np.int32)
        for item in gate.inputs:
            if not isinstance(item, Literal):
                true_counts += is_true[item]
                unknown_counts += ~(is_true[item] | is_false[item])
                continue
            true_counts[_get_stored_rows(ones, columns[item.label])] += 1 if item.positive else -1
            if unknown is not None:
                unknown_rows = _get_stored_rows(unknown, columns[item.label])
                true_counts[unknown_rows] -= 0 if item.positive else 1
                unknown_counts[unknown_rows] += 1
        max_counts = true_counts + unknown_counts
        is_true.append((gate.low <= true_counts) & (max_counts <= gate.high))
        is_false.append((max_counts < gate.low) | (gate.high < true_counts))
    return is_true[-1], is_false[-1]


def _get_stored_rows(matrix: sparse.csc_array, column: int) -> NDArray[np.integer]:
    return np.asarray(matrix.indices[matrix.indptr[column] : matrix.indptr[column + 1]])
