"""Sparse scores, in which an unstored cell is absent, and the error for an invalid score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.data.alignment import match_names
from entail_logic.utils.errors import EntailError, format_row
from entail_logic.utils.names import normalize_tag


class NotProbabilityError(EntailError):
    """A cell is missing, is text, or lies outside [0, 1]. `row` counts from 0."""

    def __init__(self, row: int, column: str, value: object, index: object = None) -> None:
        super().__init__(row, column, value, index)
        self.row, self.column, self.value, self.index = row, column, value, index

    def __str__(self) -> str:
        if not isinstance(self.value, float):
            reason = f"{self.value!r} is not a number. Give probabilities between 0 and 1."
        elif np.isnan(self.value):
            reason = (
                "the value is missing (NaN). Fill in a probability, or drop the row. If rows "
                "score only some labels, pass a SciPy sparse matrix."
            )
        else:
            reason = (
                f"{self.value!r} is not a probability between 0 and 1. "
                "Convert logits with scipy.special.expit, and divide percentages by 100."
            )
        return f'{format_row(self.row, self.index)}, column "{self.column}": {reason}'


@dataclass(frozen=True, eq=False)
class SparseScores:
    """Scores for some labels of each row. An unstored cell is absent; a stored 0 is a score.

    `load_probabilities` returns these for long form and top-k lists, and every query takes them.

    Parameters
    ----------
    names : tuple of str
        The label of each column.
    matrix : scipy.sparse.csr_array of shape (rows, names)
        The scores.
    index : pandas.Index of shape (rows,)
        The id of each row.

    Examples
    --------
    >>> scores = SparseScores(("sea", "sky"), sparse.csr_array([[0.9, 0]]), pd.Index(["a.jpg"]))
    >>> scores.row(0)
    {'sea': 0.9}
    """

    names: tuple[str, ...]
    matrix: sparse.csr_array
    index: pd.Index

    def row(self, position: int) -> dict[str, float]:
        """Return the scores of one row.

        Parameters
        ----------
        position : int
            The row's position, from 0.

        Returns
        -------
        dict of str to float
        """
        row = self.matrix[[position]]
        return {self.names[i]: float(x) for i, x in zip(row.indices, row.data, strict=True)}

    def take(self, rows: NDArray[np.integer] | slice) -> SparseScores:
        """Select rows.

        Parameters
        ----------
        rows : ndarray of int, or slice
            Their positions.

        Returns
        -------
        SparseScores
        """
        return SparseScores(self.names, self.matrix[rows], self.index[rows])

    def to_dense(self) -> NDArray[np.float64]:
        """Convert to an array.

        Returns
        -------
        ndarray of shape (rows, names)
            NaN marks an absent score.
        """
        return to_dense_with_nan(self.matrix)

    def to_frame(self) -> pd.DataFrame:
        """Convert to long form.

        Returns
        -------
        pandas.DataFrame
            The id, "label" and "score" of each stored cell.
        """
        cells = self.matrix.tocoo()
        table = pd.DataFrame({"label": pd.Index(self.names)[cells.col], "score": cells.data})
        id_name = "id" if self.index.name in (None, *table.columns) else self.index.name
        table.insert(0, id_name, self.index[cells.row])
        return table

    def validate(self) -> None:
        """Check that every stored cell is a probability.

        Raises
        ------
        EntailError
            For the first cell that is not.
        """
        validate_stored_scores(self.matrix, self.names, self.index)

    def find_columns(self, labels: Sequence[str], owner: str) -> dict[str, int]:
        """Find the column of each label, ignoring letter case where that is unambiguous.

        Parameters
        ----------
        labels : list of str
            The labels to find.
        owner : str
            What to call these scores in an error.

        Returns
        -------
        dict of str to int

        Raises
        ------
        EntailError
            If a row spells a label in another way, and would otherwise seem to lack its score.
        """
        columns = match_names(labels, self.names, owner)
        unmatched = sorted(set(range(len(self.names))).difference(columns.values()))
        labels_by_key = {normalize_tag(label): label for label in labels} if unmatched else {}
        for column in unmatched:
            if (label := labels_by_key.get(normalize_tag(self.names[column]))) is None:
                continue
            rows = np.setdiff1d(self._find_rows(column), self._find_rows(columns.get(label)))
            if rows.size:
                raise EntailError(
                    f"{format_row(int(rows[0]), self.index[rows[0]])} scores "
                    f'"{self.names[column]}" but not the label "{label}". If these are the same, '
                    "load the scores with load_probabilities(path, labels=...). If not, make both "
                    "labels."
                )
        return columns

    def _find_rows(self, column: int | None) -> NDArray[np.intp]:
        """Find the rows that store a score in `column`."""
        cells = np.flatnonzero(self.matrix.indices == column)
        return np.searchsorted(self.matrix.indptr, cells, "right") - 1


def is_sparse(scores: Any) -> bool:
    """Whether these are `SparseScores` or a SciPy matrix."""
    return isinstance(scores, SparseScores) or hasattr(scores, "tocsr")


def validate_stored_scores(matrix: sparse.csr_array, names: Sequence[str], index: Any) -> None:
    """Raise `NotProbabilityError` for the first stored cell that is not a probability."""
    if len(invalid := np.flatnonzero(~((matrix.data >= 0) & (matrix.data <= 1)))):
        cell = invalid[0]
        row = int(np.searchsorted(matrix.indptr, cell, "right")) - 1
        row_id = None if index is None else index[row]
        raise NotProbabilityError(
            row, names[matrix.indices[cell]], float(matrix.data[cell]), row_id
        )


def to_dense_with_nan(matrix: sparse.csr_array) -> NDArray[np.float64]:
    """Convert to a dense matrix with NaN in each unstored cell."""
    cells, values = matrix.tocoo(), np.full(matrix.shape, np.nan)
    values[cells.row, cells.col] = cells.data
    return values


def from_dense_with_nan(values: NDArray[Any]) -> sparse.csr_array:
    """Convert to a sparse matrix that stores every cell except NaN, zeros included."""
    cells = np.nonzero(~np.isnan(values))
    return sparse.csr_array((values[cells], cells), values.shape)


def add_zero_cells(matrix: sparse.csr_array, pattern: sparse.csr_array) -> sparse.csr_array:
    """Return `matrix` with a stored 0 in each cell that only `pattern` stores."""
    cells, extra = matrix.tocoo(), pattern.tocoo()
    values = np.concatenate([cells.data, np.zeros(len(extra.data), matrix.dtype)])
    indices = np.concatenate([cells.row, extra.row]), np.concatenate([cells.col, extra.col])
    return sparse.csr_array((values, indices), matrix.shape)
