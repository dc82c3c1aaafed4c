"""Applying fitted weights: scores to the circuit's log-odds, and its marginals to results.

    scores -> calibrated log-odds -> (the circuit) -> marginals --+-> mixture
       +----> adjusted logits ------------------------------------+

Unless `Weights.circuit_reads_scores` is set, the calibration reads the adjusted logits.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from entail_logic.logic.model import Logic
from entail_logic.weights.constraints import ConstraintPasses
from entail_logic.weights.model import Weights
from entail_logic.weights.ops import (
    MAX_LOGIT,
    ArrayOps,
    Links,
    Values,
    merge_columns,
    multiply,
    subtract,
)

SCORE_SUM_OFFSET = 0.05  # bounds the log of a row's summed scores where all are near 0
_MIN_DIVISOR, _MIN_MIXTURE = 1e-30, 1e-15  # both within the range of float32


class AdjustmentFeatures(NamedTuple):
    """The features in which adjustments are linear."""

    scores: Values
    logits: Values
    row_summaries: Values  # three columns, in the order of `Adjustment.row_weights`


def compute_features(ops: ArrayOps, scores: Values, width: int, floor: float) -> AdjustmentFeatures:
    """Compute the features of `width` columns of scores, clipped to [floor, 1 - floor]."""
    scores = ops.clip(scores, floor, 1 - floor)
    odds = ops.odds(scores)
    logits = ops.log(odds)
    all_to_one = Links(np.arange(width), np.zeros(width, np.intp))

    def sum_columns(start: float, values: Values, weight: float = 1.0) -> Values:
        return ops.scatter_add(ops.constant(np.array([start])), all_to_one, values, weight)

    log_sums = ops.log(ops.join([sum_columns(SCORE_SUM_OFFSET, scores), sum_columns(0.0, odds)]))
    mean_logit = sum_columns(0.0, logits, 1 / width)
    return AdjustmentFeatures(scores, logits, ops.join([mean_logit, log_sums]))


def compute_mixture(
    ops: ArrayOps, mixture_weight: float, logits: Values, marginals: Values
) -> Values:
    """Compute mixture_weight * marginals + (1 - mixture_weight) * sigmoid(logits)."""
    adjusted_part = multiply(ops, ops.sigmoid(logits), 1 - mixture_weight)
    return ops.multiply_add(marginals, mixture_weight, adjusted_part)


class ScoreTransform:
    """The weights, for inputs that are the labels of `logic` followed by `leaks`."""

    def __init__(self, weights: Weights, logic: Logic, leaks: Sequence[str] = ()) -> None:
        self.weights, self.logic = weights, logic
        self.names = [*logic.labels, *leaks]
        self._columns = {name: column for column, name in enumerate(self.names)}
        self.adjusted = np.array([name in weights.adjustments for name in self.names], bool)
        self.calibrated = np.array([name in weights.calibration for name in self.names], bool)
        self.weighted = self.adjusted | self.calibrated  # other inputs keep their own odds
        self.mixes = 0 < weights.mixture_weight < 1

    @cached_property
    def constraints(self) -> ConstraintPasses:
        return ConstraintPasses(self.logic)

    def compute_logits(self, ops: ArrayOps, scores: Values) -> Values:
        """Compute each input's logit, adjusted by the rest of its row."""
        return self._compute_raw_and_adjusted_logits(ops, scores)[1]

    def compute_circuit_inputs(self, ops: ArrayOps, scores: Values) -> tuple[Values, Values]:
        """Compute the adjusted logits, and the calibrated log-odds that the circuit reads."""
        raw, adjusted = self._compute_raw_and_adjusted_logits(ops, scores)
        calibrations = [self.weights.calibration.get(name, (1.0, 0.0)) for name in self.names]
        scales, biases = np.array(calibrations, float).reshape(-1, 2).T
        log_odds = ops.multiply_add(
            raw if self.weights.circuit_reads_scores else adjusted,
            ops.parameter("scale", scales),
            ops.parameter("bias", biases),
        )
        return adjusted, ops.clip(log_odds, -MAX_LOGIT, MAX_LOGIT)

    def mix(
        self, ops: ArrayOps, logits: Values, marginals: Values, conditioned: Values = None
    ) -> Values:
        """Mix the labels' adjusted logits with their marginals, and enforce the hard rules.

        `conditioned` holds the marginals under given labels. These move the mixture's odds by as
        much as they move those of `marginals`, so whatever they decide stays exactly 0 or 1.
        """
        mixture = compute_mixture(ops, self.weights.mixture_weight, logits, marginals)
        if conditioned is None:
            return self.constraints.enforce(ops, mixture, marginals)
        if_true = mixture, conditioned, marginals
        true_weight = _reweight(ops, *if_true)
        false_weight = _reweight(ops, *(subtract(ops, 1.0, values) for values in if_true))
        mixture = ops.divide(true_weight, ops.multiply_add(true_weight, 1.0, false_weight))
        return self.constraints.enforce(ops, mixture, conditioned)

    def fill_zeros(self, ops: ArrayOps, scores: Values) -> Values:
        """Select the scores that the adjustments read, in their order, and impute exact zeros.

        A zero becomes the highest score among the label's descendants, or `Adjustment.if_absent`.
        """
        label_count, adjustments = len(self.logic.labels), self.weights.adjustments
        scores = ops.take(scores, np.arange(label_count))
        defaults = np.array([adjustment.if_absent for adjustment in adjustments.values()])
        # An adjusted label that is not an input reads an extra column of zeros.
        columns = np.array([self._columns.get(name, label_count) for name in adjustments], np.intp)
        selected, descendant_max = (
            ops.take(ops.join([values, ops.constant(np.zeros(1))]), columns)
            for values in (scores, self.constraints.propagate_max_upward(ops, scores))
        )
        return ops.replace_zeros(selected, ops.clip(descendant_max, ops.constant(defaults), 1.0))

    def _compute_raw_and_adjusted_logits(
        self, ops: ArrayOps, scores: Values
    ) -> tuple[Values, Values]:
        unadjusted = np.flatnonzero(~self.adjusted)
        floors = np.where(self.calibrated[unadjusted], self.weights.floor, 0.0)
        clipped = ops.clip(
            ops.take(scores, unadjusted), ops.constant(floors), ops.constant(1 - floors)
        )
        unadjusted_logits = ops.log(ops.odds(clipped))
        if not self.adjusted.any():
            return unadjusted_logits, unadjusted_logits
        names = list(self.weights.adjustments)
        used = np.flatnonzero([name in self._columns for name in names])
        columns = np.array([self._columns[names[index]] for index in used], np.intp)
        features = compute_features(
            ops, self.fill_zeros(ops, scores), len(names), self.weights.floor
        )
        raw, adjusted = (
            merge_columns(ops, (ops.take(logits, used), columns), (unadjusted_logits, unadjusted))
            for logits in (features.logits, self._apply_adjustments(ops, features))
        )
        return raw, adjusted

    def _apply_adjustments(self, ops: ArrayOps, features: AdjustmentFeatures) -> Values:
        adjustments = list(self.weights.adjustments.values())
        indices = {name: index for index, name in enumerate(self.weights.adjustments)}
        related = {
            target: adjustment.related
            for target, adjustment in enumerate(adjustments)
            if adjustment.related
        }
        links, coefficients = Links.from_weighted_pairs(
            [
                (indices[label], sum_index, coefficient)
                for sum_index, related_sum in enumerate(related.values())
                for label, coefficient in related_sum.coefficients
            ]
        )
        bases = ops.constant(np.array([each.base for each in related.values()], float))
        related_sums = ops.scatter_add(bases, links, features.scores, ops.constant(coefficients))

        # The columns are the scores, the logits, the row summaries and the logs of those sums.
        columns = ops.join([*features, ops.log(related_sums)])
        logit_offset, summary_offset = len(adjustments), 2 * len(adjustments)
        entries = [
            (column, target, related_sum.weight)
            for column, (target, related_sum) in enumerate(related.items(), summary_offset + 3)
        ]
        for target, adjustment in enumerate(adjustments):
            row_weights, terms = adjustment.row_weights, adjustment.terms
            entries += [(i, target, weight) for i, weight in enumerate(row_weights, summary_offset)]
            entries += [(logit_offset + indices[t.label], target, t.on_logit) for t in terms]
            entries += [(indices[term.label], target, term.on_score) for term in terms]
        links, weights = Links.from_weighted_pairs(entries)
        biases = ops.parameter("adjustment_bias", np.array([each.bias for each in adjustments]))
        weights = ops.parameter("adjustment_weight", weights)
        return ops.clip(ops.scatter_add(biases, links, columns, weights), -MAX_LOGIT, MAX_LOGIT)


def _reweight(ops: ArrayOps, prior: Values, after: Values, before: Values) -> Values:
    """Compute prior * after / before. The result is 0 only where `after` is."""
    ratio = ops.divide(after, ops.clip(before, _MIN_DIVISOR, 1.0))
    return multiply(ops, ops.clip(prior, _MIN_MIXTURE, 1.0), ratio)
