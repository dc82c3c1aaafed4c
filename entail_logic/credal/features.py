"""Feature preprocessing: validation, discretization, and correlation-based selection.

Discretized features are integer codes, in a matrix that is as sparse as the input.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils.validation import check_array

from entail_logic.data.containers import get_min_category_count, is_table, to_pandas
from entail_logic.utils import progress
from entail_logic.utils.errors import EntailError, format_names

type FeatureTable = pd.DataFrame | sparse.csc_array | NDArray[np.number | np.bool_]

MAX_BINS = 1000  # per feature; rarer categories count as missing
# Among more categories than this, a rare one may identify a person, so it counts as missing.
_MAX_UNFILTERED_CATEGORIES = 20
_NUMERIC_INFERRED_DTYPES = {
    "boolean",
    "decimal",
    "empty",
    "floating",
    "integer",
    "mixed-integer-float",
}
_MAX_CACHED_VALUES = 2**25  # symmetrical uncertainties


def read_features(X: Any) -> FeatureTable:
    """Validate `X`, and return a DataFrame if it has names or text, or else a numeric matrix."""
    if is_table(X):
        frame = to_pandas(X)
        if frame.empty:
            raise EntailError(
                f"The features have shape {frame.shape}. Give at least one row and one column."
            )
        if duplicates := list(frame.columns[frame.columns.duplicated()]):
            raise EntailError(
                f"More than one feature is called {format_names(duplicates)}. Rename one."
            )
        return frame
    if isinstance(X, list | tuple):
        X = np.array(X, object)  # keeps numbers numeric beside text
    try:
        matrix = check_array(X, accept_sparse="csc", dtype=None, ensure_all_finite=False)
    except ValueError as error:
        raise EntailError(f"The features are not a table. {error}") from error
    if sparse.issparse(matrix):
        matrix = sparse.csc_array(matrix, copy=not matrix.has_canonical_format)
        matrix.sum_duplicates()
        return matrix
    return matrix if matrix.dtype.kind in "biuf" else pd.DataFrame(matrix)


def get_feature_names(X: FeatureTable) -> list[str]:
    """Return the column names, or an empty list unless all of them are strings."""
    names = list(getattr(X, "columns", ()))
    return names if all(isinstance(name, str) for name in names) else []


class Bins(NamedTuple):
    """The discretization of one column. A value equal to a cut belongs to the lower bin."""

    column: int
    cuts: list[float]
    categories: list[str] | None = None  # by decreasing frequency; the index is the value

    @property
    def size(self) -> int:
        """The number of bins, which is also the code of a missing value."""
        return len(self.cuts) + 1


def fit_bins(X: FeatureTable, bin_count: int) -> list[Bins]:
    """Discretize each column that has at least two distinct values."""
    features = []
    for column in range(X.shape[1]):
        if isinstance(X, pd.DataFrame) and _is_nominal(X.iloc[:, column]):
            categories = _select_categories(X.iloc[:, column])
            cuts = [index + 0.5 for index in range(len(categories) - 1)]
            features.append(Bins(column, cuts, categories))
        else:
            _, values = _read_nonzero_cells(X, column)
            features.append(Bins(column, _compute_quantile_cuts(values, X.shape[0], bin_count)))
    return [feature for feature in features if feature.cuts]


def encode_features(X: FeatureTable, features: Sequence[Bins]) -> sparse.csc_array:
    """Return the code of each row and feature. Codes are rotated so that the value 0 has code 0."""
    row_indices, codes, indptr = [np.empty(0, np.int32)], [np.empty(0, np.int16)], [0]
    for feature in features:
        rows, values = _read_nonzero_cells(X, feature.column, feature.categories)
        cuts = np.asarray(feature.cuts)
        feature_codes = (cuts.searchsorted(values) - cuts.searchsorted(0)) % feature.size
        feature_codes[np.isnan(values)] = feature.size
        nonzero = np.flatnonzero(feature_codes)
        row_indices.append(rows[nonzero].astype(np.int32))
        codes.append(feature_codes[nonzero].astype(np.int16))
        indptr.append(indptr[-1] + len(nonzero))
    return sparse.csc_array(
        (np.concatenate(codes), np.concatenate(row_indices), indptr),
        shape=(X.shape[0], len(features)),
    )


def _select_categories(cells: pd.Series) -> list[str]:
    counts = _to_strings(cells).value_counts().sort_index()
    if len(counts) > _MAX_UNFILTERED_CATEGORIES:
        counts = counts[counts >= get_min_category_count(len(cells))]
    return list(counts.sort_values(ascending=False, kind="stable").index[:MAX_BINS])


def _compute_quantile_cuts(
    nonzero_values: NDArray[np.float64], row_count: int, bin_count: int
) -> list[float]:
    """Return the cuts of equal-frequency bins, each midway between two distinct values."""
    values, counts = np.unique(nonzero_values[~np.isnan(nonzero_values)], return_counts=True)
    if zero_count := row_count - len(nonzero_values):
        index = values.searchsorted(0)
        values, counts = np.insert(values, index, 0), np.insert(counts, index, zero_count)
    if len(values) <= bin_count:
        lower = np.arange(len(values) - 1)
    else:
        cumulative = counts.cumsum()
        quantiles = cumulative.searchsorted(cumulative[-1] * np.arange(1, bin_count) / bin_count)
        lower = np.unique(np.minimum(quantiles, len(values) - 2))
    return list(map(float, values[lower] / 2 + values[lower + 1] / 2))


def _read_nonzero_cells(
    X: FeatureTable, column: int, categories: list[str] | None = None
) -> tuple[NDArray[np.integer], NDArray[np.float64]]:
    """Return the rows and the values of a column's nonzero cells. A missing value is NaN."""
    if isinstance(X, sparse.csc_array) and categories is None:
        stored = slice(X.indptr[column], X.indptr[column + 1])
        rows, values = X.indices[stored], X.data[stored].astype(float)
    else:
        rows, values = np.arange(X.shape[0], dtype=np.int32), _read_column(X, column, categories)
    if np.isinf(values).any():
        raise EntailError(
            f"{_format_cell(X, rows[np.isinf(values)][0], column)} is infinite. "
            "Give a finite number, or NaN for a missing value."
        )
    is_nonzero = values != 0
    return rows[is_nonzero], values[is_nonzero]


def _read_column(X: FeatureTable, column: int, categories: list[str] | None) -> NDArray[np.float64]:
    """Return a column as numbers or, given `categories`, as indices into them."""
    if isinstance(X, pd.DataFrame):
        cells = X.iloc[:, column]
    elif categories is None:
        return np.asarray(X[:, column], float)
    else:
        cells = pd.Series(sparse.csc_array(X[:, [column]]).toarray()[:, 0])
    if categories is not None:
        indices = pd.Index(categories).get_indexer(pd.Index(_to_strings(cells)))
        return np.where(indices < 0, np.nan, indices)
    if _is_nominal(cells):
        numbers = pd.to_numeric(_to_strings(cells), errors="coerce")
        if len(invalid_rows := np.flatnonzero(numbers.isna() & cells.notna())):
            row = invalid_rows[0]
            raise EntailError(
                f'{_format_cell(X, row, column)} is "{cells.iloc[row]}", but the feature was '
                "numeric in training. Give a number, or leave the cell empty."
            )
        cells = numbers
    return cells.to_numpy(dtype=float, na_value=np.nan)


def _is_nominal(cells: pd.Series) -> bool:
    if pd.api.types.is_numeric_dtype(cells):
        return False
    return pd.api.types.infer_dtype(cells) not in _NUMERIC_INFERRED_DTYPES


def _to_strings(cells: pd.Series) -> pd.Series:
    """Convert categories to text. 1.0 becomes "1", as a missing cell turns integers into floats."""
    return cells.astype(object).map(
        lambda cell: str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell),
        na_action="ignore",
    )


def _format_cell(X: FeatureTable, row: int, column: int) -> str:
    if isinstance(X, pd.DataFrame):
        return f'The feature in row {X.index[row]}, column "{X.columns[column]}"'
    return f"The feature in row {row}, column {column}"


class JointCounts:
    """Contingency tables of one discrete variable against all variables.

    The states of all variables share one axis: variable v has `offsets[v]` to `offsets[v + 1]`.
    """

    def __init__(self, codes: sparse.csc_array, state_counts: Sequence[int]) -> None:
        row_count = codes.shape[0]
        self.offsets = np.cumsum([0, *state_counts])
        self._zero_states, total_states = self.offsets[:-1], self.offsets[-1]
        states = np.repeat(self._zero_states, np.diff(codes.indptr)) + codes.data
        # Nonzero states are stored as bit sets over the rows, unless a sparse matrix is smaller.
        self._bit_sets = None
        if total_states * row_count <= 64 * len(states):
            self._bit_sets = np.zeros((math.ceil(row_count / 64), total_states), np.uint64)
            words, bit_indices = np.divmod(codes.indices, 64)
            bits = np.uint64(1) << bit_indices.astype(np.uint64)
            np.add.at(self._bit_sets.ravel(), words * total_states + states, bits)
        else:
            entries = np.ones(len(states), np.int32), (codes.indices, states)
            self._by_row = sparse.csr_array(entries, shape=(row_count, total_states))
            self._by_state = self._by_row.T.tocsr()
        self._state_totals = np.bincount(states, minlength=total_states)
        nonzero_totals = np.add.reduceat(self._state_totals, self._zero_states)
        self._state_totals[self._zero_states] = row_count - nonzero_totals
        frequencies = np.arange(1, row_count + 1) / row_count
        self._entropy_terms = np.append(0, -frequencies * np.log(frequencies))  # by row count
        self.entropies = np.add.reduceat(self._entropy_terms[self._state_totals], self._zero_states)

    def compute_table(self, variable: int) -> NDArray[np.int64]:
        """Count the rows with each state of `variable` (axis 0) and of any variable (axis 1)."""
        start, stop = self.offsets[variable : variable + 2]
        table = np.empty((stop - start, self.offsets[-1]), np.int64)
        if self._bit_sets is None:
            table[1:] = (self._by_state[start + 1 : stop] @ self._by_row).toarray()
        else:
            for state in range(start + 1, stop):
                intersections = self._bit_sets & self._bit_sets[:, state, None]
                table[state - start] = np.bitwise_count(intersections).sum(axis=0, dtype=np.uint32)
        # The counts of the zero states follow from the totals.
        nonzero_counts = np.add.reduceat(table[1:], self._zero_states, axis=1)
        table[1:, self._zero_states] = self._state_totals[start + 1 : stop, None] - nonzero_counts
        table[0] = self._state_totals - table[1:].sum(axis=0)
        return table

    def compute_mutual_information(self, variable: int) -> NDArray[np.float64]:
        """Return the mutual information of `variable` with every variable."""
        terms = self._entropy_terms[self.compute_table(variable)].sum(axis=0)
        joint_entropies = np.add.reduceat(terms, self._zero_states)
        return self.entropies[variable] + self.entropies - joint_entropies


def find_most_informative(counts: JointCounts, variables: range) -> int:
    """Return the index in `variables` of the first with the most information on the others."""
    totals = [
        counts.compute_mutual_information(variable)[variables].sum() - counts.entropies[variable]
        for variable in variables
    ]
    return int(np.argmax(np.round(totals, 12)))


def select_features(counts: JointCounts, feature_count: int, label_variables: range) -> list[int]:
    """Return the union over the labels of forward correlation-based feature selection (CFS).

    The features are the first `feature_count` variables. A subset's merit is its summed symmetrical
    uncertainty with the label (relevance), over the root of that within the subset (redundancy).
    """

    @lru_cache(_MAX_CACHED_VALUES // feature_count)
    def compute_uncertainties(variable: int) -> NDArray[np.float64]:
        information = counts.compute_mutual_information(variable)[:feature_count]
        return 2 * information / (counts.entropies[variable] + counts.entropies[:feature_count])

    selected = set()
    with progress.track_task("Selecting features", len(label_variables)) as advance:
        for label in label_variables:
            # What each feature would add to the subset.
            relevances, redundancies = compute_uncertainties(label).copy(), np.ones(feature_count)
            subset_relevance = subset_redundancy = subset_merit = 0.0
            while True:
                merits = (subset_relevance + relevances) / np.sqrt(subset_redundancy + redundancies)
                feature = int(np.argmax(merits.round(12)))
                if merits[feature] <= subset_merit + 1e-12:
                    break
                selected.add(feature)
                subset_merit = merits[feature]
                subset_relevance += relevances[feature]
                subset_redundancy += redundancies[feature]
                relevances[feature] = -np.inf
                redundancies += 2 * compute_uncertainties(feature)
            advance(1)
    return sorted(selected)
