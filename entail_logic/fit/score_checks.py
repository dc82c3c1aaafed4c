"""Tests that scores are plausible held-out predictions of the given labels.

All tests use ranks, as the AUC does, so the scores need not be calibrated. Each test requires
strong evidence: a weak model or a small sample passes.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.stats import rankdata

from entail_logic.data.alignment import has_ids
from entail_logic.data.labels import LabelMatrix
from entail_logic.data.scores import SparseScores
from entail_logic.utils.errors import EntailError, EntailWarning, format_names
from entail_logic.weights.ops import FloatArray

_MAX_ROWS = 5000
_MAX_LABELS = 500
_CRITICAL_Z = 3.0  # standard errors at which a difference is significant
_MIN_REVERSED_FRACTION = 0.8  # of the labels, weighted, whose AUC is below 0.5
_DETECTABLE_AUC = 0.65  # unrelated scores are refused only if the sample rules out this AUC
_MIN_ROWS_FOR_UNRELATED = 80  # on fewer rows, a zero-shot model can look random
_MIN_EXPECTED_POSITIVES = 10  # with fewer, a sample may have no positive by chance
_MIN_SWAP_AUC_GAIN = 0.1
_MIN_SWAP_SUPPORT = 5
_NEAR_PERFECT_AVERAGE_PRECISION = 0.99
_OVERRIDE_HINT = "If they are as you mean them, pass check_scores=False."


class _RankedScores(NamedTuple):
    names: list[str]
    ranks: FloatArray  # (rows, labels); within each column, scaled to lie between -0.5 and 0.5
    targets: FloatArray  # (rows, labels); NaN where unknown


def validate_scores(scores: pd.DataFrame | SparseScores, labels: LabelMatrix) -> None:
    """Raise `EntailError` if the scores are reversed, in permuted columns, or unrelated."""
    _validate_has_positives(scores, labels)
    names, ranks, targets = _rank_scores(scores, labels)
    if not names:
        return
    centered = np.where(np.isnan(targets), 0, targets - np.nanmean(targets, axis=0))
    sums_of_squares = (centered**2).sum(axis=0)
    # The AUC less 0.5 of each score column (axis 0) for each label (axis 1).
    excess_auc = ranks.T @ centered / sums_of_squares
    standard_errors = np.sqrt(np.outer(ranks.var(axis=0, ddof=1), 1 / sums_of_squares))
    pooled_excess = np.average(excess_auc.diagonal(), weights=sums_of_squares)
    permutation_variance = ((ranks.T @ ranks) * (centered.T @ centered)).sum() / (len(ranks) - 1)
    margin = _CRITICAL_Z * np.sqrt(max(permutation_variance, 0)) / sums_of_squares.sum()

    message = f"These scores do not predict these labels (AUC {0.5 + pooled_excess:.2f})."
    reversed_fraction = np.average(excess_auc.diagonal() < 0, weights=sums_of_squares)
    if pooled_excess < -margin and reversed_fraction > _MIN_REVERSED_FRACTION:
        raise EntailError(
            f"{message} They may be each label's chance of being false. {_OVERRIDE_HINT}"
        )
    if columns := _find_permuted_columns(excess_auc, standard_errors, sums_of_squares):
        permuted_names = format_names([names[column] for column in columns])
        raise EntailError(
            f"These scores do not predict the labels {permuted_names}, which one another's "
            f"columns predict well. Check the columns' order. {_OVERRIDE_HINT}"
        )
    is_unrelated = pooled_excess <= margin and 0.5 + pooled_excess + margin < _DETECTABLE_AUC
    if len(ranks) < _MIN_ROWS_FOR_UNRELATED or not is_unrelated:
        return
    if isinstance(scores, SparseScores) and has_ids(scores.index):
        # Each such score names its row and its label, so it cannot be misaligned.
        warnings.warn(message, EntailWarning, stacklevel=3)
        return
    raise EntailError(
        f"{message} Check that both have their rows and columns in the same order, or give "
        f"both as tables with ids. {_OVERRIDE_HINT}"
    )


def has_near_perfect_ranking(scores: pd.DataFrame | SparseScores, labels: LabelMatrix) -> bool:
    """Whether nearly all positives rank first in their column, as on a model's training rows."""
    _, ranks, targets = _rank_scores(scores, labels)
    precisions: list[float] = []  # at the rank of each positive
    for label_ranks, label_targets in zip(ranks.T, targets.T, strict=True):
        positive_ranks = np.sort(label_ranks[label_targets == 1])
        known_ranks = np.sort(label_ranks[~np.isnan(label_targets)])
        true_positives = len(positive_ranks) - positive_ranks.searchsorted(positive_ranks)
        predicted_counts = len(known_ranks) - known_ranks.searchsorted(positive_ranks)
        precisions += (true_positives / predicted_counts).tolist()
    # A good model often ranks a small sample perfectly, so one misranked row is added to the mean.
    # Rows are the independent units: the positives of one row count as one.
    row_count = np.count_nonzero((targets == 1).any(axis=1))
    if not row_count:
        return False
    return bool(
        np.mean(precisions) * row_count / (row_count + 1) >= _NEAR_PERFECT_AVERAGE_PRECISION
    )


def _validate_has_positives(scores: pd.DataFrame | SparseScores, labels: LabelMatrix) -> None:
    if labels.matrix.nnz:
        return
    if isinstance(scores, SparseScores):
        expected_count = scores.matrix.sum()
    else:
        expected_count = scores[list(labels.names)].sum().sum()
    if expected_count >= _MIN_EXPECTED_POSITIVES:
        raise EntailError(
            f"No label is true in any row, but the scores expect about {expected_count:,.0f} true "
            f"labels. Check that the labels were read correctly. {_OVERRIDE_HINT}"
        )


def _rank_scores(scores: pd.DataFrame | SparseScores, labels: LabelMatrix) -> _RankedScores:
    """Rank evenly spaced rows, for the labels with the most rows in their minority class."""
    rows = slice(None, None, math.ceil(len(labels.index) / _MAX_ROWS))
    labels = labels.take(rows)
    if isinstance(scores, SparseScores):
        labels = labels.select(scores.names)
    positive_counts = labels.matrix.sum(axis=0)
    minority_counts = np.minimum(positive_counts, labels.count_known_rows() - positive_counts)
    column_count = min(_MAX_LABELS, np.count_nonzero(minority_counts))
    columns = np.sort(np.argsort(-minority_counts, kind="stable")[:column_count])
    names = [labels.names[column] for column in columns]
    if isinstance(scores, SparseScores):
        values = scores.matrix[rows][:, columns].toarray()
    else:
        values = scores[names].to_numpy()[rows]
    ranks = (rankdata(values, axis=0) - 0.5) / len(values) - 0.5
    return _RankedScores(names, ranks, labels.select(names).to_dense())


def _find_permuted_columns(
    excess_auc: FloatArray, standard_errors: FloatArray, supports: FloatArray
) -> list[int]:
    """Return the labels in each cycle of columns whose permutation raises the AUC significantly.

    `supports` is about the size of each label's minority class. If it is small and most scores
    are tied, a single row with two of the labels would look significant.
    """
    z_scores = np.divide(
        excess_auc, standard_errors, out=np.zeros_like(excess_auc), where=standard_errors > 0
    )
    columns, labels = linear_sum_assignment(z_scores, maximize=True)
    _, cycle_ids = connected_components(csr_array((np.ones(len(columns)), (columns, labels))))
    gains = excess_auc[columns, labels] - excess_auc[labels, labels]
    variances = standard_errors[columns, labels] ** 2 + standard_errors[labels, labels] ** 2
    permuted = []
    for cycle_id in np.flatnonzero(np.bincount(cycle_ids) > 1):
        is_member = cycle_ids == cycle_id
        weights = 1 / np.maximum(variances[is_member], 1e-12)
        mean_gain = np.average(gains[is_member], weights=weights)
        # The first term corrects for selecting the best of many columns.
        critical_z = np.sqrt(np.log(len(excess_auc))) + _CRITICAL_Z / np.sqrt(is_member.sum())
        min_gain = max(_MIN_SWAP_AUC_GAIN, critical_z / np.sqrt(weights.mean()))
        if np.median(supports[labels[is_member]]) >= _MIN_SWAP_SUPPORT and mean_gain > min_gain:
            permuted += labels[is_member].tolist()
    return sorted(permuted)
