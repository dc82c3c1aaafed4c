"""The stages of the pipeline for rows that a circuit scores, written once for every backend."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.inference.decisions import MIN_BINDING_STRENGTH, compute_penalties, get_thresholds
from entail_logic.inference.ops import CircuitOps
from entail_logic.inference.soft_rules import SoftRuleUpdate
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Relation
from entail_logic.weights.ops import MAX_LOGIT, FloatArray, Values, replace_columns
from entail_logic.weights.transform import ScoreTransform


class CircuitStages:
    """Score, update, project and decide, in the operations of `CircuitOps`.

    In each method `scores` has a column for each of `transform.names`, and `given`, if it is not
    None, has a column for each label and contradicts no hard rule.

    Attributes
    ----------
    transform : ScoreTransform
        The weights.
    circuit : Evaluator
        The scoring circuit: every rule except those of `update`.
    update : SoftRuleUpdate or None
        The user's soft rules that act after a fit.
    """

    def __init__(
        self,
        transform: ScoreTransform,
        circuit: Evaluator,
        update: SoftRuleUpdate | None,
        compile_circuit: Callable[[Logic], Evaluator],
    ) -> None:
        self.transform, self.circuit, self.update = transform, circuit, update
        self._compile_circuit = compile_circuit
        self._label_columns = np.arange(len(circuit.logic.labels))

    @cached_property
    def joint_circuit(self) -> Evaluator:
        """The circuit of all rules, for queries about whole label sets."""
        if self.update is None:
            return self.circuit
        logic = self.circuit.logic
        return self._compile_circuit(replace(logic, relations=logic.relations + self.update.rules))

    def compute_odds(self, ops: CircuitOps, scores: Values) -> tuple[Values, Values]:
        """Compute the adjusted logits, or None if no weight needs them, and the circuit's odds."""
        transform, odds = self.transform, ops.odds(scores)
        if not (transform.weighted.any() or transform.mixes):
            return None, odds
        logits, log_odds = transform.compute_circuit_inputs(ops, scores)
        weighted = np.flatnonzero(transform.weighted)
        weighted_odds = ops.exp(ops.take(log_odds, weighted))
        return logits, replace_columns(ops, odds, len(transform.names), weighted, weighted_odds)

    def correct(self, ops: CircuitOps, scores: Values, given: Values = None) -> Values:
        """Compute the result for each input."""
        results = self.score(ops, scores, given)
        if self.update is None:
            return results
        labels = self.apply_update(ops, ops.take(results, self._label_columns), given)
        return self._replace_labels(ops, results, labels)

    def score(self, ops: CircuitOps, scores: Values, given: Values = None) -> Values:
        """Compute the result for each input without the user's soft rules. It obeys hard rules."""
        transform, columns = self.transform, self._label_columns
        logits, odds = self.compute_odds(ops, scores)
        marginals = self._compute_marginals(ops, scores, odds, given)
        labels = ops.take(marginals, columns)
        if given is not None or not transform.mixes:
            # Rounding must not lift a child above its parent.
            labels = transform.constraints.propagate_max_upward(ops, labels)
        if transform.mixes and given is not None:
            unconditioned = ops.take(self._compute_marginals(ops, scores, odds, None), columns)
            labels = transform.mix(ops, ops.take(logits, columns), unconditioned, labels)
            labels = ops.apply_given(labels, given)
        elif transform.mixes:
            labels = transform.mix(ops, ops.take(logits, columns), labels)
        return self._replace_labels(ops, marginals, labels)

    def apply_update(self, ops: CircuitOps, labels: Values, given: Values = None) -> Values:
        """Apply the user's soft rules to the labels' results from `score`."""
        if self.update is None:
            return labels
        columns = self.update.columns
        changed = self.update.apply(ops, ops.take(labels, columns))
        updated = replace_columns(ops, labels, len(self._label_columns), columns, changed)
        updated = self.transform.constraints.enforce(ops, updated, labels)
        return updated if given is None else ops.apply_given(updated, given)

    def most_probable(self, ops: CircuitOps, scores: Values, given: Values = None) -> Values:
        """Compute the most probable label set, as 0.0 and 1.0."""
        return ops.compute_mpe(self.joint_circuit, self.compute_odds(ops, scores)[1], None, given)

    def decide(self, ops: CircuitOps, scores: Values, given: Values = None) -> Values:
        """Compute the decision, as 0.0 and 1.0.

        It maximizes the sum of result minus threshold or, with no thresholds, the probability.
        """
        weights, circuit = self.transform.weights, self.joint_circuit
        if weights.thresholds:
            labels = ops.take(self.correct(ops, scores, given), self._label_columns)
            thresholds = get_thresholds(weights, circuit.logic.labels)
            odds = ops.exp(ops.multiply_add(labels, 1.0, ops.constant(-thresholds)))
        else:
            odds = self.compute_odds(ops, scores)[1]
        return ops.compute_mpe(circuit, odds, ops.constant(self.decision_log_factors), given)

    @cached_property
    def decision_log_factors(self) -> FloatArray:
        """The log-factor in `decide` of each soft rule of `joint_circuit`."""
        circuit, label_count = self.joint_circuit, len(self._label_columns)
        soft_rules = [rule for rule in circuit.logic.relations if not rule.hard]
        stated_rules = set(self._get_stated_rules(soft_rules))
        strengths = np.array([rule.strength * (rule in stated_rules) for rule in soft_rules], float)
        if self.transform.weights.thresholds:  # the results account for the other soft rules
            return -compute_penalties(strengths, max_gain=label_count)
        max_gain = 2 * MAX_LOGIT * len(self.transform.names) - circuit.log_factors.sum()
        is_binding = strengths >= MIN_BINDING_STRENGTH
        return np.where(is_binding, -compute_penalties(strengths, max_gain), circuit.log_factors)

    def _get_stated_rules(self, soft_rules: Sequence[Relation]) -> Sequence[Relation]:
        """Return the soft rules that act at the strength that the user stated."""
        if self.transform.weights.is_fitted:
            return self.update.rules if self.update else ()
        return [rule for rule in soft_rules if rule.is_user_soft]

    def _compute_marginals(
        self, ops: CircuitOps, scores: Values, odds: Values, given: Values
    ) -> Values:
        """Run the scoring circuit. A label with no rule and no weight keeps its exact score."""
        marginals = ops.compute_marginals(self.circuit, odds, None, given)
        free = self.circuit.graph.find_free_labels(len(self._label_columns))
        unchanged = free[~self.transform.weighted[free]]
        input_count = len(self.transform.names)
        marginals = replace_columns(
            ops, marginals, input_count, unchanged, ops.take(scores, unchanged)
        )
        if given is None:
            return marginals
        labels = ops.apply_given(ops.take(marginals, self._label_columns), given)
        return self._replace_labels(ops, marginals, labels)

    def _replace_labels(self, ops: CircuitOps, inputs: Values, labels: Values) -> Values:
        return replace_columns(ops, inputs, len(self.transform.names), self._label_columns, labels)
