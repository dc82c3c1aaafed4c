"""Reading labels in any median_blanks in-memory form into one sparse matrix."""

from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.data.alignment import match_names, sort_labels
from entail_logic.data.containers import get_index, is_table, to_array, to_pandas
from entail_logic.logic.evaluation import evaluate_partial_condition
from entail_logic.logic.implications import ImplicationGraph
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Condition, Relation
from entail_logic.utils.errors import EntailError, find_duplicates, format_names
from entail_logic.utils.names import normalize_name

BOOLEAN_STRINGS = {"1": 1, "1.0": 1, "true": 1, "yes": 1, "0": 0, "0.0": 0, "false": 0, "no": 0}
UNDECIDED = -1  # the value of a decision that is neither 0 nor 1
_MIN_ONES_FOR_CONSTANT_LABEL = 50
_FILL_HINT = "Fill them with 0, as with fillna(0)."


@dataclass(frozen=True, eq=False)
class LabelMatrix:
    """Labels of shape (rows, labels). `matrix` stores the ones, and `unknown` the unknown cells."""

    names: tuple[str, ...]
    matrix: sparse.csr_array
    index: pd.Index
    unknown: sparse.csr_array | None = None

    @cached_property
    def columns(self) -> dict[str, int]:
        return {name: column for column, name in enumerate(self.names)}

    @property
    def has_default_names(self) -> bool:
        """Whether the columns came with no names, or with their positions as names."""
        return self.names == tuple(map(str, range(len(self.names))))

    @cached_property
    def by_column(self) -> sparse.csc_array:
        return self.matrix.tocsc()

    @cached_property
    def _unknown_by_column(self) -> sparse.csc_array | None:
        return None if self.unknown is None else self.unknown.tocsc()

    def to_dense(self) -> NDArray[np.float64]:
        """Convert to an array of 1, 0, and NaN where a label is unknown."""
        cells = self.matrix.astype(np.float64).toarray()
        if self.unknown is not None:
            cells[self.unknown.nonzero()] = np.nan
        return np.asarray(cells)

    def count_known_rows(self) -> NDArray[np.integer]:
        """Count the rows in which each label is known."""
        counts = np.full(len(self.names), len(self.index))
        return counts if self.unknown is None else counts - self.unknown.sum(axis=0)

    def compute_frequencies(self) -> dict[str, float]:
        """Compute each label's frequency among the rows in which it is known."""
        return compute_frequencies(self.names, self.matrix.sum(axis=0), self.count_known_rows())

    def evaluate(self, condition: Condition) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Find the rows known to satisfy a condition, and those known to violate it."""
        return evaluate_partial_condition(
            condition, self.by_column, self.columns, self._unknown_by_column
        )

    def find_satisfying_rows(self, condition: Condition) -> NDArray[np.bool_]:
        """Find the rows known to satisfy a rule's condition or a leak's target."""
        return self.evaluate(condition)[0]

    def find_violating_rows(self, relations: Iterable[Relation]) -> NDArray[np.bool_]:
        """Find the rows known to violate a hard rule among `relations`."""
        is_violated = np.zeros(len(self.index), bool)
        for rule in relations:
            if rule.hard:
                is_violated |= self.evaluate(rule.condition)[1]
        return is_violated

    def take(self, rows: NDArray[np.integer] | slice) -> LabelMatrix:
        """Select the rows at these positions."""
        unknown = None if self.unknown is None else self.unknown[rows]
        return LabelMatrix(self.names, self.matrix[rows], self.index[rows], unknown)

    def select(self, names: Sequence[str]) -> LabelMatrix:
        """Select the columns of these labels, in this order."""
        columns = [self.columns[name] for name in names]
        unknown = None if self.unknown is None else self.unknown[:, columns]
        return LabelMatrix(tuple(names), self.matrix[:, columns], self.index, unknown)

    def add_labels(self, names: Iterable[str]) -> LabelMatrix:
        """Append a column of zeros for each of `names` that is new."""
        names = tuple(dict.fromkeys([*self.names, *names]))
        zeros = sparse.csr_array((len(self.index), len(names) - len(self.names)), dtype=np.int32)
        unknown = None if self.unknown is None else sparse.hstack([self.unknown, zeros], "csr")
        return LabelMatrix(names, sparse.hstack([self.matrix, zeros], "csr"), self.index, unknown)

    def to_sparse(self) -> sparse.csr_array:
        """Convert to one sparse matrix of 1 and NaN, which `read_labels` takes."""
        return self.matrix if self.unknown is None else self.matrix + self.unknown * np.nan

    def concatenate(self, other: LabelMatrix) -> LabelMatrix:
        """Append the rows of `other`, which has the same labels."""
        cells = sparse.vstack([self.to_sparse(), other.to_sparse()], "csr")
        return _from_sparse(cells, self.names, pd.RangeIndex(cells.shape[0]))

    def match_spelling(self, names: Iterable[str]) -> LabelMatrix:
        """Rename each label that `names` spell differently, as "Sea" for "sea"."""
        renamed = list(self.names)
        for name, column in match_names(list(names), self.names, "The labels").items():
            renamed[column] = name
        return replace(self, names=tuple(renamed))

    def infer_names(self, *headers: Sequence[str]) -> LabelMatrix:
        """Replace default names by the first header that has as many columns."""
        if self.has_default_names:
            for header in headers:
                if set(header) >= set(self.names):
                    break
                if len(header) == len(self.names):
                    return replace(self, names=tuple(header))
        return self

    def close_upward(self, logic: Logic) -> tuple[LabelMatrix, int]:
        """Add the labels that the user's hard implications entail, and count the added cells."""
        user_logic = replace(
            logic, relations=tuple(rule for rule in logic.relations if not rule.mined)
        )
        ones, added = ImplicationGraph(user_logic, self.names).add_ancestors(self.matrix)
        unknown = None if self.unknown is None else (self.unknown > ones).astype(np.int32)
        return replace(self, matrix=ones, unknown=unknown), added

    def validate_unknown_cells(self, hint: str = _FILL_HINT) -> LabelMatrix:
        """Apply `validate_unknown_cells`, and return these labels."""
        if self.unknown is not None:
            ones, blanks = self.matrix.sum(axis=0), self.unknown.sum(axis=0)
            validate_unknown_cells(self.names, len(self.index), ones, blanks, hint)
        return self


def compute_frequencies(
    names: Sequence[str], ones: NDArray[Any], known: NDArray[Any]
) -> dict[str, float]:
    """Compute `ones / known` for each name, to the six digits that a rule file keeps."""
    frequencies = ones / np.maximum(known, 1)
    return {name: float(f"{value:.6g}") for name, value in zip(names, frequencies, strict=True)}


def validate_unknown_cells(
    names: Sequence[str],
    row_count: int,
    ones: NDArray[Any],
    blanks: NDArray[Any],
    hint: str = _FILL_HINT,
) -> None:
    """Refuse labels that are only ever 1 or unknown, as their blanks probably mean no.

    A label that is always true passes if it has about as many blanks as the others.
    """
    has_zero = ones + blanks < row_count
    is_suspect = ~has_zero & (ones > 0) & (blanks > 0)
    if has_zero.any():
        median_blanks = np.median(blanks[has_zero])
        is_typical = np.abs(blanks - median_blanks) <= 4 * np.sqrt(
            median_blanks * (1 - median_blanks / row_count)
        )
        is_suspect &= ~(is_typical & (ones >= _MIN_ONES_FOR_CONSTANT_LABEL))
    if refused := list(compress(names, is_suspect)):
        raise EntailError(
            f"The label {format_names(refused)} is only ever 1 "
            f"or unknown, so its blanks probably mean no. {hint}"
        )


def to_label_matrix(Y: Any) -> LabelMatrix:
    """Validate labels and store them sparsely. NaN is unknown; unnamed columns are "0", "1"...

    >>> to_label_matrix([{"sea", "water"}, {"water"}]).names
    ('sea', 'water')
    """
    return Y if isinstance(Y, LabelMatrix) else read_labels(Y).validate_unknown_cells()


def read_labels(Y: Any) -> LabelMatrix:
    """As `to_label_matrix`, but a label may be only ever 1 or unknown, as in given labels."""
    if isinstance(Y, LabelMatrix):
        return Y
    if is_table(Y):
        return _from_frame(to_pandas(Y))
    if sparse.issparse(Y) and Y.ndim == 2:
        return _from_sparse(Y, range(Y.shape[1]), pd.RangeIndex(Y.shape[0]))
    index, rows = get_index(Y), Y
    if not isinstance(Y, list | tuple):
        rows = to_array(Y) if getattr(Y, "ndim", 1) > 1 else np.asarray(Y)
    if _has_tags(rows):
        return _from_tags(rows, pd.RangeIndex(len(rows)) if index is None else index)
    if np.ndim(rows) == 1 and is_table(list(rows[:1])):
        return _from_frame(pd.DataFrame(list(rows), index))
    if (cells := to_array(rows)).ndim != 2:
        shape = f" of shape {cells.shape}" if cells.ndim else ""
        raise EntailError(
            "Labels must be a table with a 0/1 column for each label, or a set of tags for each "
            f"row, and not this {type(Y).__name__}{shape}. "
            "To read a file, use load_dataset(path).Y."
        )
    return _from_frame(pd.DataFrame(cells, index, copy=False))


def _has_tags(rows: Any) -> bool:
    """Whether the rows hold tags. Lists of numbers that all have one length do not."""
    if isinstance(rows, np.ndarray) and (rows.ndim != 1 or rows.dtype != object):
        return False
    lists = [row for row in rows if _is_collection(row)]
    return bool(lists) and (
        len(lists) < len(rows)
        or len(set(map(len, lists))) > 1
        or any(isinstance(row, Set) for row in lists)
        or any(isinstance(tag, str) and tag not in ("0", "1") for row in lists for tag in row)
    )


def _is_collection(row: object) -> bool:
    return isinstance(row, Set | list | tuple | np.ndarray)


def _from_tags(rows: Sequence[Collection[Any]] | NDArray[Any], index: pd.Index) -> LabelMatrix:
    for name, row in zip(index, rows, strict=True):
        if not _is_collection(row):
            raise EntailError(
                f"Row {name} holds {row!r}, not a set of tags. Give set() for a row with none."
            )
    tag_rows = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    tags = pd.Series([tag for row in rows for tag in row], dtype=object)
    codes, distinct = pd.factorize(tags)
    if (codes < 0).any():
        raise EntailError(f"Row {index[tag_rows[codes.argmin()]]} has a missing tag. Remove it.")
    tag_names = _validate_names(distinct)
    names = sort_labels(tag_names)
    codes = pd.Index(names).get_indexer(pd.Index(tag_names))[codes]
    present = sparse.csr_array(
        (np.ones(len(codes), bool), (tag_rows, codes)), shape=(len(rows), len(names))
    )
    return LabelMatrix(tuple(names), present.astype(np.int32), index)


def _from_sparse(cells: sparse.sparray, names: Iterable[object], index: pd.Index) -> LabelMatrix:
    matrix, names = sparse.csr_array(cells), _validate_names(names)
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.copy()  # the caller's matrix stays as it was
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    if (matrix.data == 1).all():
        return LabelMatrix(names, matrix.astype(np.int32, copy=False), index)
    if (invalid := np.flatnonzero((matrix.data != 1) & ~np.isnan(matrix.data))).size:
        row = int(np.searchsorted(matrix.indptr, invalid[0], side="right")) - 1
        raise _create_cell_error(
            index[row], names[matrix.indices[invalid[0]]], matrix.data[invalid[0]]
        )
    ones = (matrix == 1).astype(np.int32)
    return LabelMatrix(names, ones, index, (matrix != 0).astype(np.int32) - ones)


def _from_frame(frame: pd.DataFrame) -> LabelMatrix:
    stored = [_find_nonzero_cells(column) for _, column in frame.items()]
    starts = np.cumsum([0, *(len(rows) for rows, _ in stored)])
    rows = np.concatenate([np.empty(0, np.int32), *(rows for rows, _ in stored)])
    values = np.concatenate([np.empty(0, np.int32), *(values for _, values in stored)])
    cells = sparse.csc_array((values, rows, starts), shape=frame.shape)
    return _from_sparse(cells, frame.columns, frame.index)


def _find_nonzero_cells(column: pd.Series) -> tuple[NDArray[np.integer], NDArray[Any]]:
    """Find the rows of a column that are not 0, and their values."""
    stored: Any = column.array
    if isinstance(column.dtype, pd.SparseDtype) and column.dtype.fill_value == 0:
        return stored.sp_index.to_int_index().indices, stored.sp_values
    cells = column.to_numpy()
    if cells.dtype.kind not in "biuf":
        codes, words = pd.factorize(cells)
        word_values = [BOOLEAN_STRINGS.get(normalize_name(str(word)), -1) for word in words]
        cells = np.array([*word_values, np.nan])[codes]  # a missing cell has the code -1
        if (cells == -1).any():
            row = int((cells == -1).argmax())
            raise _create_cell_error(column.index[row], column.name, column.iloc[row])
    rows = np.flatnonzero(cells != 0)
    return rows, cells[rows]


def _create_cell_error(row: object, column: object, value: Any) -> EntailError:
    return EntailError(
        f'Row {row}, column "{column}" of the labels holds "{value}", but a label is 0, 1, or NaN '
        "for unknown. Correct the cell, or leave out columns that are not labels. "
        "Ids belong in the index."
    )


def _validate_names(columns: Iterable[object]) -> tuple[str, ...]:
    names = tuple(map(str, columns))
    if repeated := find_duplicates(names):
        raise EntailError(
            f"More than one label is called {format_names(repeated)}. Rename or drop one."
        )
    return names
