"""Selection of the rows and labels that a fit uses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from entail_logic.data.folds import Fold, create_group_folds
from entail_logic.data.labels import LabelMatrix
from entail_logic.data.scores import SparseScores
from entail_logic.fit import settings
from entail_logic.rules.ruleset import Rules
from entail_logic.weights.ops import FloatArray


class FitSample(NamedTuple):
    """The rows of a fit, in random order."""

    rows: NDArray[np.intp]  # indices into the input
    scores: pd.DataFrame  # a column per sampled label and per leak; NaN where absent
    labels: LabelMatrix  # the sampled labels
    row_weights: FloatArray
    folds: list[Fold]
    violating_row_count: int  # input rows that were excluded for violating a hard rule

    @property
    def is_empty(self) -> bool:
        return not (len(self.scores) and self.labels.names)


def sample_rows(
    rules: Rules,
    scores: pd.DataFrame | SparseScores,
    labels: LabelMatrix,
    sample_weight: ArrayLike | None,
    groups: ArrayLike | None,
    folds: int | Sequence[Fold],
) -> FitSample:
    """Draw a sample of bounded size from the rows that violate no hard rule.

    `folds` is a number of folds to create, or (train, test) indices into the input rows.
    """
    row_count = len(labels.index)
    row_weights = np.ones(row_count) if sample_weight is None else np.asarray(sample_weight, float)
    row_groups = np.arange(row_count) if groups is None else np.asarray(groups)
    if isinstance(scores, SparseScores):
        scores = _select_frequent_columns(scores, labels)
        names = scores.names
    else:
        names = rules.labels

    is_violating = labels.find_violating_rows(rules.relations)
    rows = np.flatnonzero(~is_violating & (row_weights > 0))
    # Sorting by group makes the sample independent of the order of the input rows.
    rows = rows[np.argsort(row_groups[rows], kind="stable")]
    rows = np.random.default_rng(0).permutation(rows)[: compute_max_rows(len(names))]

    if isinstance(scores, SparseScores):
        sampled_scores = pd.DataFrame(scores.take(rows).to_dense(), columns=list(names))
    else:
        sampled_scores = scores.iloc[rows]
    if isinstance(folds, int):
        sampled_folds = create_group_folds(row_groups[rows], folds)
    else:
        sampled_folds = [
            (np.flatnonzero(np.isin(rows, train)), np.flatnonzero(np.isin(rows, test)))
            for train, test in folds
        ]
    return FitSample(
        rows,
        sampled_scores,
        labels.take(rows).select(names),
        row_weights[rows],
        [(train, test) for train, test in sampled_folds if len(train) and len(test)],
        int(is_violating.sum()),
    )


def compute_max_rows(label_count: int) -> int:
    """Return the largest sample size for a fit on `label_count` labels."""
    max_rows = settings.MAX_CELLS // max(label_count, 1)
    return int(np.clip(max_rows, settings.MIN_ROWS, settings.MAX_ROWS))


def _select_frequent_columns(scores: SparseScores, labels: LabelMatrix) -> SparseScores:
    """Keep the labels with the most stored scores, in their original order."""
    score_counts = np.bincount(scores.matrix.indices, minlength=len(scores.names))
    score_counts[[name not in labels.columns for name in scores.names]] = 0
    columns = np.argsort(-score_counts, kind="stable")[: settings.MAX_SPARSE_LABELS]
    columns = np.sort(columns[score_counts[columns] > 0])
    names = tuple(scores.names[column] for column in columns)
    return SparseScores(names, scores.matrix[:, columns], scores.index)


def select_extra_rows(
    extra_labels: LabelMatrix, fit_labels: LabelMatrix, names: Sequence[str]
) -> sparse.csr_array:
    """Return the columns `names` of `extra_labels`, less `fit_labels` if it contains all of them.

    Users may pass the labels of the whole data set, which include the rows of the fit.
    """
    fit_matrix = fit_labels.select(names).matrix
    extra_matrix = extra_labels.select(names).matrix
    column_hashes = np.random.default_rng(0).integers(2**40, size=len(names))
    fit_keys = _number_duplicates(fit_matrix @ column_hashes)
    extra_keys = _number_duplicates(extra_matrix @ column_hashes)
    if fit_keys.isin(extra_keys).all():
        return extra_matrix[~extra_keys.isin(fit_keys)]
    return extra_matrix


def _number_duplicates(hashes: NDArray[np.int64]) -> pd.MultiIndex:
    """Pair each hash with its occurrence number, so that `isin` compares multisets."""
    return pd.MultiIndex.from_arrays([hashes, pd.Series(hashes).groupby(hashes).cumcount()])
