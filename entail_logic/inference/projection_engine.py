"""The engine that compiles none of the hard rules: adjust, project, update, and decide."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.backends.projection.projector import Projector
from entail_logic.compiler.satisfiability import validate_satisfiable
from entail_logic.data.batches import Batch
from entail_logic.data.columns import Columns
from entail_logic.data.given import to_signs
from entail_logic.data.scores import add_zero_cells
from entail_logic.inference.decisions import DecisionSolver, compute_penalties, get_thresholds
from entail_logic.inference.engine import CircuitCompiler, Query, split_into_blocks
from entail_logic.inference.ops import KernelFunction
from entail_logic.inference.soft_rules import SoftRuleUpdate
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Relation
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import EntailError
from entail_logic.weights.model import Weights
from entail_logic.weights.ops import FloatArray, IndexArray
from entail_logic.weights.transform import ScoreTransform

_FREQUENCY_WEIGHT = 1e-3  # among absent labels, a decision adds the most frequent one that suffices


class ProjectionEngine:
    """An `Engine` for rule sets of any size. Sparse scores stay sparse.

    Attributes
    ----------
    transform : ScoreTransform
        The adjustments, for the labels at `adjusted_columns`.
    update : SoftRuleUpdate or None
        The soft rules that act on the projected scores.
    """

    def __init__(self, rules: Rules, compiler: CircuitCompiler) -> None:
        self._rules, self._compiler, weights = rules, compiler, rules.weights
        self._logic = Logic(tuple(r for r in rules.relations if r.hard), rules.labels)
        self.input_names = list(rules.labels)
        self.projector = Projector(self._logic)
        if not self.projector.allows_no_label:
            validate_satisfiable(self._logic)

        self.adjusted_columns = np.flatnonzero([x in weights.adjustments for x in rules.labels])
        adjusted_labels = tuple(rules.labels[column] for column in self.adjusted_columns)
        adjustments = Weights(floor=weights.floor, adjustments=weights.adjustments)
        self.transform = ScoreTransform(adjustments, Logic((), adjusted_labels))

        soft_rules = _find_update_rules(rules)
        self.update = SoftRuleUpdate(self._logic, soft_rules, compiler) if soft_rules else None

    def find_possible_conflicts(
        self, given: FloatArray | sparse.csr_array, threads: int | None
    ) -> IndexArray:
        return self.projector.find_possible_conflicts(sparse.csr_array(to_signs(given)))

    def run_dense(
        self,
        query: Query,
        batch: Batch,
        given: FloatArray | None,
        threads: int | None,
        dtype: np.dtype[Any],
    ) -> NDArray[Any]:
        _validate_query(query)
        signs = None if given is None else to_signs(given)
        if query is Query.CORRECT and not (len(self.adjusted_columns) or self.update):
            result, target = batch.allocate(len(self._logic.labels), np.float64)
            if not self.projector.project(batch.columns, target, signs, threads):
                batch.validate()
            return result.astype(dtype, copy=False)
        results = self.correct_matrix(batch.to_matrix(len(self._logic.labels)), signs, threads)
        if query is not Query.CORRECT:
            signs_matrix = None if signs is None else sparse.csr_array(signs)
            thresholds, solver = self._get_decision_rule(query)
            results = solver.solve(results - thresholds, signs_matrix).toarray()
        return batch.arrange(results.astype(dtype, copy=False))

    def run_sparse(
        self,
        query: Query,
        scores: sparse.csr_array,
        signs: sparse.csr_array | None,
        threads: int | None,
    ) -> sparse.csr_array:
        _validate_query(query)
        results = self.projector.project_sparse(self.adjust_sparse(scores, threads), signs, threads)
        if self.update is not None:
            results = self.projector.project_sparse(
                self._update_sparse(self.update, results, threads), signs, threads
            )
        if query is Query.CORRECT:
            return results
        thresholds, solver = self._get_decision_rule(query)
        margins = results.copy()
        margins.data -= thresholds[margins.indices]
        return add_zero_cells(solver.solve(margins, signs).astype(np.int64), results)

    def correct_matrix(
        self, scores: FloatArray, signs: NDArray[np.int8] | None, threads: int | None
    ) -> FloatArray:
        """Correct, in place, valid scores of shape (rows, labels)."""
        if len(columns := self.adjusted_columns):
            scores[:, columns] = self._adjust([scores[:, columns]], threads)
        in_place = Columns.from_matrix(scores)
        self.projector.project(in_place, in_place, signs, threads)
        if self.update is not None:
            columns = self.update.columns
            scores[:, columns] = self._update_complete_rows([scores[:, columns]], threads)
            self.projector.project(in_place, in_place, signs, threads)
        return scores

    def adjust_sparse(self, scores: sparse.csr_array, threads: int | None) -> sparse.csr_array:
        """Apply the adjustments to the stored scores."""
        if not len(self.adjusted_columns):
            return scores
        return _map_stored_cells(
            scores, self.adjusted_columns, lambda values, _: self._adjust([values], threads)
        )

    def _update_sparse(
        self, update: SoftRuleUpdate, results: sparse.csr_array, threads: int | None
    ) -> sparse.csr_array:
        return _map_stored_cells(
            results, update.columns, lambda *inputs: self._update_partial_rows(inputs, threads)
        )

    @cached_property
    def _adjust(self) -> KernelFunction:
        return KernelFunction(
            lambda ops, scores: ops.sigmoid(self.transform.compute_logits(ops, scores)),
            len(self.adjusted_columns),
        )

    @cached_property
    def _update_complete_rows(self) -> KernelFunction:
        assert self.update is not None
        return KernelFunction(self.update.apply, len(self.update.columns))

    @cached_property
    def _update_partial_rows(self) -> KernelFunction:
        assert self.update is not None
        column_count = len(self.update.columns)
        return KernelFunction(self.update.apply, column_count, column_count)

    def _get_decision_rule(self, query: Query) -> tuple[FloatArray, DecisionSolver]:
        """With no joint distribution, the most probable set is the one nearest to the results."""
        if query is Query.DECIDE and self._rules.weights.thresholds:
            return self._fitted_decision_rule
        return self._default_decision_rule

    @cached_property
    def _fitted_decision_rule(self) -> tuple[FloatArray, DecisionSolver]:
        return self._build_decision_rule(get_thresholds(self._rules.weights, self._logic.labels))

    @cached_property
    def _default_decision_rule(self) -> tuple[FloatArray, DecisionSolver]:
        return self._build_decision_rule(get_thresholds(Weights(), self._logic.labels))

    def _build_decision_rule(self, thresholds: FloatArray) -> tuple[FloatArray, DecisionSolver]:
        labels, frequencies = self._logic.labels, self._rules.metadata.example_row
        soft_rules = [r for r in self.update.rules if r.is_user_soft] if self.update else []
        penalties = compute_penalties(
            np.array([r.strength for r in soft_rules], float), len(labels)
        )
        priors = _FREQUENCY_WEIGHT * np.array([frequencies.get(label, 0.0) for label in labels])
        return thresholds, DecisionSolver(
            labels,
            (*self._logic.relations, *soft_rules),
            penalties,
            (priors - 1) * thresholds,
            self._compiler.limits,
        )


def _find_update_rules(rules: Rules) -> Sequence[Relation]:
    """Find the soft rules that act without a scoring circuit. Those that a fit mined do not."""
    soft_rules = [rule for rule in rules.relations if not rule.hard and rule.strength > 0]
    if not rules.weights.is_fitted:
        return soft_rules
    stated_rules = set(rules.weights.split_logic(rules.logic)[1])
    return [rule for rule in soft_rules if rule.learned or rule in stated_rules]


def _validate_query(query: Query) -> None:
    if query is Query.LOG_PROBABILITY:
        raise EntailError(
            "log_probability needs a circuit, and these weights have a mixture weight of 0, so "
            "they use none. Fit them on fewer labels, with a score for each."
        )


def _map_stored_cells(
    matrix: sparse.csr_array, columns: IndexArray, function: Any
) -> sparse.csr_array:
    """Replace the stored cells in `columns` by `function(values, is_absent)` of dense blocks."""
    positions = np.full(matrix.shape[1], -1)
    positions[columns] = np.arange(len(columns))
    cells = np.flatnonzero(positions[matrix.indices] >= 0)
    used_rows, cell_rows = np.unique(
        np.searchsorted(matrix.indptr, cells, "right") - 1, return_inverse=True
    )
    result = matrix.copy()
    for block in split_into_blocks(len(used_rows), len(columns)):
        span = slice(*np.searchsorted(cell_rows, [block.start, block.stop]))
        indices = cell_rows[span] - block.start, positions[matrix.indices[cells[span]]]
        shape = len(used_rows[block]), len(columns)
        values, is_absent = np.zeros(shape), np.ones(shape, np.float32)
        values[indices], is_absent[indices] = matrix.data[cells[span]], 0
        result.data[cells[span]] = function(values, is_absent)[indices]
    return result
