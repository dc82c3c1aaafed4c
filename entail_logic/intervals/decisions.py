"""Decisions from intervals: 1, 0 or UNDECIDED, such that a valid label set agrees with them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.data.labels import UNDECIDED
from entail_logic.intervals.decomposition import get_label_columns, split_components
from entail_logic.intervals.marginals import CHUNK_CELLS
from entail_logic.logic.evaluation import evaluate_condition
from entail_logic.logic.model import Logic
from entail_logic.weights.ops import FloatArray

_TIE_TOLERANCE = 1e-9


def decide_by_marginal(
    logic: Logic, get_circuit: Callable[[], Evaluator], bounds: FloatArray, threads: int | None
) -> NDArray[np.int64]:
    """Decide labels whose `bounds` are both on one side of 0.5, unless that violates a rule.

    `get_circuit` is called only if setting the undecided labels to 0 violates a hard rule.
    """
    decisions = _decide_by_sign(bounds - 0.5)
    rows = np.flatnonzero(_mark_violated_rules(logic, decisions == 1).any(axis=1))
    if not len(rows):
        return decisions
    circuit, is_undecided = get_circuit(), decisions[rows] == UNDECIDED
    votes = np.where(is_undecided, 0.0, 2.0 * decisions[rows] - 1)
    vote_weight = circuit.get_dominant_log_odds(np.zeros((1, votes.shape[1])))  # over soft rules
    nearest_valid = circuit.compute_mpe(votes * vote_weight, threads=threads).labels
    completed = np.where(is_undecided, nearest_valid, decisions[rows])
    # Choosing one label of a violated rule would be arbitrary, so all become undecided.
    is_conflicting = (completed != nearest_valid) | _mark_violated_rules(logic, completed == 1)
    decisions[rows] = np.where(is_conflicting, UNDECIDED, decisions[rows])
    return decisions


def _mark_violated_rules(logic: Logic, label_sets: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a mask of the labels that a violated hard rule names, for each label set."""
    matrix, label_columns = sparse.csc_array(label_sets), get_label_columns(logic)
    mask = np.zeros_like(label_sets)
    for rule in logic.relations:
        if rule.hard:
            is_violated = ~evaluate_condition(rule.condition, matrix, label_columns)
            mask[:, [label_columns[label] for label in rule.labels]] |= is_violated[:, None]
    return mask


def decide_by_sequence(
    evaluator: Evaluator, box: FloatArray, threads: int | None
) -> NDArray[np.int64]:
    """Decide labels where the MPE at the center of `box` dominates every set that differs."""
    label_count = len(evaluator.logic.labels)
    _, row_count, column_count = box.shape
    decisions = _decide_by_sign(box[..., :label_count])
    for component in split_components(evaluator):
        columns = component.get_columns(column_count)
        chunk_size = max(1, CHUNK_CELLS // len(columns))
        for start in range(0, row_count, chunk_size):
            rows = slice(start, start + chunk_size)
            decisions[rows, component.get_columns(label_count)] = _decide_by_dominance(
                component.evaluator, box[:, rows, columns], threads
            )
    return decisions


def _decide_by_sign(bounds: FloatArray) -> NDArray[np.int64]:
    lower, upper = bounds
    return np.select([lower > _TIE_TOLERANCE, upper < -_TIE_TOLERANCE], [1, 0], UNDECIDED)


def _decide_by_dominance(
    evaluator: Evaluator, box: FloatArray, threads: int | None
) -> NDArray[np.int64]:
    """Compare the center's MPE with the best set that flips each label, at its worst vertex."""
    low, high = box
    label_count, center = len(evaluator.logic.labels), (low + high) / 2
    log_weight, mpe = evaluator.compute_mpe(center, threads=threads)

    # Move to the vertex that favors the MPE least, and update its log-weight on the way.
    vertex = high.copy()
    vertex[:, :label_count] = np.where(mpe, low[:, :label_count], high[:, :label_count])
    label_columns = get_label_columns(evaluator.logic)
    leaks = evaluator.logic.active_leaks[: low.shape[1] - label_count]
    for column, leak in enumerate(leaks, label_count):
        has_member = mpe[:, [label_columns[member] for member in leak.members]].any(axis=1)
        needs_leak = ~has_member
        if leak.head is not None:
            needs_leak &= mpe[:, label_columns[leak.head]] == 1
        vertex[needs_leak, column] = low[needs_leak, column]
        log_weight = log_weight + needs_leak * (vertex[:, column] - center[:, column])
        if leak.head is not None:
            # With a true member the leak is summed out. A set without the head then gains from the
            # leak's lower end, and a set that needs the leak from its upper end. Shifting the
            # head's log-odds covers both cases.
            low_sum, center_sum, high_sum = (
                np.logaddexp(0, point[:, column]) for point in (low, center, high)
            )
            vertex[:, label_columns[leak.head]] += has_member * (low_sum - high_sum)
            log_weight = log_weight + has_member * (high_sum - center_sum)
    log_weight = log_weight + (mpe * (vertex - center)[:, :label_count]).sum(axis=1)

    evidence, decisions = evaluator.get_dominant_log_odds(vertex), mpe.copy()
    for column in range(label_count):
        log_odds = vertex[:, column].copy()
        shift = evidence * (1 - 2 * mpe[:, column])  # forces the opposite value, if that is valid
        vertex[:, column] = log_odds + shift
        alternative = evaluator.compute_mpe(vertex, threads=threads)
        vertex[:, column] = log_odds
        is_flipped = alternative.labels[:, column] != mpe[:, column]
        alternative_weight = alternative.log_weight - shift * alternative.labels[:, column]
        is_undominated = alternative_weight >= log_weight - _TIE_TOLERANCE
        decisions[is_flipped & is_undominated, column] = UNDECIDED
    return decisions
