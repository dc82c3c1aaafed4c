"""Metrics of multi-label predictions.

Arguments have shape (rows, labels). `Y` holds 1, 0, or NaN for an unknown label, which is skipped.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from entail_logic.data.labels import LabelMatrix
from entail_logic.rules.ruleset import Rules
from entail_logic.weights.ops import FloatArray

_MIN_PROBABILITY = 1e-6  # keeps the log loss finite for exact zeros, which forests return


def compute_average_precisions(Y: ArrayLike, P: ArrayLike) -> FloatArray:
    """Return each label's average precision, or NaN for a label with no positive row.

    The values equal scikit-learn's, whose function dominates a cross-validation of 1,000 labels.
    """
    targets, scores = np.asarray(Y, float).T, np.asarray(P).T
    precisions = np.full(len(targets), np.nan)
    for label in np.flatnonzero((targets == 1).any(axis=1)):
        known_scores = np.sort(scores[label, ~np.isnan(targets[label])])
        positive_scores = np.sort(scores[label, targets[label] == 1])
        true_positives = len(positive_scores) - np.searchsorted(positive_scores, positive_scores)
        predicted_positives = len(known_scores) - np.searchsorted(known_scores, positive_scores)
        precisions[label] = np.mean(true_positives / predicted_positives)
    return precisions


def compute_cell_log_losses(Y: ArrayLike, P: ArrayLike) -> FloatArray:
    """Return the negative log-likelihood of each cell."""
    likelihoods = np.abs(1 - np.asarray(Y, float) - np.asarray(P))
    return np.asarray(-np.log(np.maximum(likelihoods, _MIN_PROBABILITY)))


# The scalar metrics are named as in `sklearn.metrics`.


def mean_average_precision(Y: ArrayLike, P: ArrayLike) -> float:
    """Return the mean average precision of the labels that have a positive row."""
    return _compute_mean(compute_average_precisions(Y, P))


def log_loss(Y: ArrayLike, P: ArrayLike) -> float:
    """Return the mean negative log-likelihood of all cells."""
    return _compute_mean(compute_cell_log_losses(Y, P))


def brier_score(Y: ArrayLike, P: ArrayLike) -> float:
    """Return the mean squared error of all cells."""
    return _compute_mean(np.square(np.asarray(P) - np.asarray(Y, float)))


def micro_f1(Y: ArrayLike, decisions: ArrayLike) -> float:
    """Return the F1 score of all cells together."""
    return macro_f1(np.reshape(Y, (-1, 1)), np.reshape(decisions, (-1, 1)))


def macro_f1(Y: ArrayLike, decisions: ArrayLike) -> float:
    """Return the mean F1 score of the labels that have a positive row."""
    targets, decisions = np.asarray(Y, float), np.asarray(decisions, float)
    true_positives = np.nansum(targets * decisions, axis=0)
    denominators = np.nansum(targets + decisions, axis=0)
    has_positive = (targets == 1).any(axis=0)
    return _compute_mean(2 * true_positives[has_positive] / denominators[has_positive])


def subset_accuracy(Y: ArrayLike, decisions: ArrayLike) -> float:
    """Return the fraction of rows in which every known label is decided correctly."""
    is_incorrect = np.asarray(Y, float) == 1 - np.asarray(decisions, float)
    return float(1 - is_incorrect.any(axis=1).mean())


def violation_rate(decisions: ArrayLike, rules: Rules, names: Sequence[str] = ()) -> float:
    """Return the fraction of rows that violate a hard rule.

    `names` are the columns, by default `rules.labels`. Rules on other labels are skipped.
    """
    matrix = sparse.csr_array(np.asarray(decisions, bool)).astype(np.int32)
    labels = LabelMatrix(tuple(names or rules.labels), matrix, pd.RangeIndex(matrix.shape[0]))
    applicable = (rule for rule in rules.relations if labels.columns.keys() >= set(rule.labels))
    return float(labels.find_violating_rows(applicable).mean())


def _compute_mean(values: FloatArray) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else np.nan
