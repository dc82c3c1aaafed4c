"""Duplicate rows, and folds that keep them together in any order of the rows."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.data.containers import to_pandas
from entail_logic.data.labels import LabelMatrix

type Fold = tuple[NDArray[np.intp], NDArray[np.intp]]  # the training rows and the test rows

# Coarse features repeat by chance, and each such row is separate evidence. Equal rows count as
# duplicates only among many distinct rows, and if equal features nearly always have equal labels.
_MIN_DISTINCT_ROWS = 30
_MAX_MEAN_DUPLICATES = 10
_MIN_LABEL_AGREEMENT = 0.9
_BLOCK_CELLS = 2**22


def find_duplicate_groups(X: Any, labels: LabelMatrix) -> NDArray[np.intp]:
    """Assign each row of features or scores a group number, which its duplicates share.

    The numbers start at 0, and depend on the rows' content but not on their order.

    >>> from entail_logic.data.labels import to_label_matrix
    >>> X = np.tile(np.arange(40.0), 2)[:, None]
    >>> len(set(find_duplicate_groups(X, to_label_matrix(X > 20))))
    40
    """
    sums, feature_hashes = _compute_sums_and_hashes(X)
    label_sums, label_hashes = _compute_sums_and_hashes(labels.matrix)
    if labels.unknown is not None:
        label_hashes += _compute_sums_and_hashes(-labels.unknown)[1]
    # Sums come first: unlike hashes, they survive rounding and another order of the columns.
    order = np.lexsort((label_hashes, feature_hashes, label_sums, sums.astype(np.float32)))
    is_new = np.ones(len(order), bool)
    is_new[1:] = (np.diff(feature_hashes[order]) != 0) | (np.diff(label_hashes[order]) != 0)
    distinct_count, repeat_count = int(is_new.sum()), len(order) - len(np.unique(feature_hashes))
    has_duplicates = (
        distinct_count >= max(_MIN_DISTINCT_ROWS, len(order) / _MAX_MEAN_DUPLICATES)
        and len(order) - distinct_count >= _MIN_LABEL_AGREEMENT * repeat_count
    )
    groups = np.empty(len(order), np.intp)
    groups[order] = is_new.cumsum() - 1 if has_duplicates else np.arange(len(order))
    return groups


def create_group_folds(groups: NDArray[Any], folds: int, seed: int = 0) -> list[Fold]:
    """Assign whole groups to at most `folds` folds. Each fold's rows are in the groups' order."""
    distinct, group_numbers = np.unique(groups, return_inverse=True)
    rows = np.argsort(group_numbers, kind="stable")
    fold = np.random.default_rng(seed).permutation(len(distinct))[group_numbers[rows]] % folds
    return [(rows[fold != test], rows[fold == test]) for test in range(min(folds, len(distinct)))]


def _compute_sums_and_hashes(X: Any) -> tuple[NDArray[np.float64], NDArray[np.uint64]]:
    """Compute the sum of each row's numbers, and a hash of all its cells."""
    if not (sparse.issparse(X) or isinstance(X, np.ndarray)):
        X = to_pandas(X) if hasattr(X, "columns") else np.asarray(X)
        if isinstance(X, pd.DataFrame) and all(dtype.kind in "biuf" for dtype in X.dtypes):
            X = X.to_numpy(float, na_value=np.nan)
    if sparse.issparse(X):
        X = sparse.csr_array(X)
    elif isinstance(X, pd.DataFrame) or X.dtype.kind not in "biuf":
        table = X if isinstance(X, pd.DataFrame) else pd.DataFrame(X.reshape(len(X), -1))
        keys = pd.util.hash_pandas_object(table.astype(str), index=False)
        return np.zeros(len(table)), keys.to_numpy(copy=True)
    else:
        X = X.reshape(len(X), -1)
    row_count, column_count = X.shape
    weights = np.random.default_rng(0).integers(2**63, size=column_count, dtype=np.uint64) * 2 + 1
    sums, hashes = np.zeros(row_count), np.zeros(row_count, np.uint64)
    block_size = max(row_count if sparse.issparse(X) else _BLOCK_CELLS // max(column_count, 1), 1)
    for start in range(0, row_count, block_size):
        block = sparse.csr_array(X[start : start + block_size].astype(np.float64))
        block.eliminate_zeros()
        cell_rows = start + np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))
        np.add.at(sums, cell_rows, np.nan_to_num(block.data, posinf=0, neginf=0))
        np.add.at(hashes, cell_rows, pd.util.hash_array(block.data) * weights[block.indices])
    return sums, hashes
