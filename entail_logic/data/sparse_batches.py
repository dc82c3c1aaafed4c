"""Reading scores that leave labels out, and restoring results to the same form.

These are SciPy matrices, `SparseScores`, long-form tables, lists of {"label", "score"} pairs as
from a Hugging Face pipeline, and dictionaries that lack some labels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from entail_logic.data.alignment import RowIds, match_names
from entail_logic.data.batches import get_array_column_names, to_float_column
from entail_logic.data.containers import get_column_names, is_table, to_eager_frame, to_pandas
from entail_logic.data.scores import SparseScores, validate_stored_scores
from entail_logic.utils.errors import EntailError, format_names, format_row, format_suggestion

_LABEL, _SCORE = "label", "score"


@dataclass(frozen=True)
class SparseBatch:
    """Valid float64 scores of shape (rows, labels), and the way back to the form of the input."""

    matrix: sparse.csr_array
    row_ids: RowIds
    restore_matrix: Callable[[sparse.csr_array], Any] = lambda matrix: matrix
    is_single_row: bool = False

    def get_index(self) -> pd.Index | None:
        return None if isinstance(self.row_ids, int) else self.row_ids

    def restore(self, answer: Any) -> Any:
        """Restore a sparse matrix of results. One value for each row stays an array."""
        if answer.ndim == 2:
            return self.restore_matrix(answer)
        return answer[0] if self.is_single_row else answer


class ListedScores(NamedTuple):
    """Scores that name their labels, and the function that converts results back to their form."""

    scores: SparseScores
    restore: Callable[[SparseScores], Any]
    is_single_row: bool = False


class SparseReader:
    """Reads sparse input for `labels`. A SciPy matrix needs them to be `is_ordered`."""

    def __init__(self, labels: list[str], is_ordered: bool) -> None:
        self._labels, self._is_ordered = labels, is_ordered

    def read(self, scores: Any) -> SparseBatch | None:
        """Read sparse input. Return None if the input is dense."""
        if isinstance(scores, np.ndarray):
            return None
        if sparse.issparse(scores):
            return self._read_matrix(scores)
        listed = read_listed_scores(scores) or self._read_partial_records(scores)
        return listed and self._select_labels(listed)

    @cached_property
    def _columns(self) -> dict[str, int]:
        return {label: column for column, label in enumerate(self._labels)}

    def _read_matrix(self, scores: Any) -> SparseBatch:
        get_array_column_names(scores.shape, self._labels, [], self._is_ordered)
        matrix = sparse.csr_array(scores.reshape(-1, len(self._labels))).astype(np.float64)
        matrix.sum_duplicates()
        validate_stored_scores(matrix, self._labels, None)
        return SparseBatch(
            matrix, matrix.shape[0], lambda result: type(scores)(result.reshape(scores.shape))
        )

    def _read_partial_records(self, scores: Any) -> ListedScores | None:
        """Read a dictionary, or a list of them, if some label has no key."""
        is_single_row = isinstance(scores, Mapping)
        if not (is_single_row or (isinstance(scores, list | tuple) and is_table(scores))):
            return None
        records = [scores] if is_single_row else scores
        if all(record.keys() >= self._columns.keys() for record in records):
            return None
        keys = {str(key): key for record in records for key in record}
        names = list(keys)
        matches = {names[i] for i in self._match(names).values()}
        label_keys = {keys[name] for name in matches}
        other_scores = {
            str(key)
            for record in records
            for key, value in record.items()
            if key not in label_keys and isinstance(value, float) and 0 <= value <= 1
        }
        if all(record.keys() >= label_keys for record in records):
            missing_count = len(self._labels) - len(matches)
            # The dense reader reports a misspelt label, and values that are not single scores.
            is_misspelt = missing_count <= len(other_scores) and any(
                format_suggestion(name, self._labels) for name in other_scores
            )
            has_lists = any(np.ndim(records[0][key]) for key in label_keys)
            if not missing_count or not matches or is_misspelt or has_lists:
                return None
        score_names = matches | other_scores
        rows = [[(str(k), v) for k, v in each.items() if str(k) in score_names] for each in records]

        def restore(result: SparseScores) -> Any:
            restored = [
                {**record, **{keys.get(name, name): value for name, value in row}}
                for record, row in zip(records, _to_pair_lists(result), strict=True)
            ]
            return restored[0] if is_single_row else restored

        return ListedScores(_from_pair_lists(rows), restore, is_single_row)

    def _match(self, names: Sequence[str]) -> dict[str, int]:
        """As `match_names`, in time that does not grow with the labels if all names are exact."""
        if all(name in self._columns for name in names):
            return {name: position for position, name in enumerate(names)}
        return match_names(self._labels, names, "The probabilities")

    def _select_labels(self, listed: ListedScores) -> SparseBatch:
        scores, labels = listed.scores, self._labels
        label_columns = np.array([self._columns.get(name, -1) for name in scores.names], np.intp)
        if (label_columns < 0).any() or len(set(scores.names)) < len(scores.names):
            positions = scores.find_columns(labels, "The probabilities")
            if labels and not positions:
                raise EntailError(
                    f"No score is for a label. The scores name {format_names(scores.names, 3)}, "
                    f"and the rules {format_names(labels, 3)}. Use the same names in both."
                )
            label_columns[:] = -1
            label_columns[list(positions.values())] = [self._columns[name] for name in positions]
        cells = scores.matrix.tocoo()
        is_label = label_columns[cells.col] >= 0
        indices = cells.row[is_label], label_columns[cells.col[is_label]]
        shape = len(scores.index), len(labels)
        matrix = sparse.csr_array((cells.data[is_label].astype(np.float64), indices), shape)
        validate_stored_scores(matrix, labels, scores.index)
        restore = partial(self._restore_columns, listed, label_columns)
        return SparseBatch(matrix, scores.index, restore, listed.is_single_row)

    def _restore_columns(
        self, listed: ListedScores, label_columns: np.ndarray, result: sparse.csr_array
    ) -> Any:
        """Restore the input's columns, and append a column for each label that was added."""
        scores, results = listed.scores, result.tocoo()
        positions = np.full(len(self._labels), -1)
        positions[label_columns[label_columns >= 0]] = np.flatnonzero(label_columns >= 0)
        added = np.unique(results.col[positions[results.col] < 0])
        positions[added] = len(scores.names) + np.arange(len(added))
        names = (*scores.names, *(self._labels[column] for column in added))

        cells = scores.matrix.tocoo()
        is_other = label_columns[cells.col] < 0
        other_values = cells.data[is_other]
        if result.dtype.kind != "f":  # a name that no rule knows is decided at 0.5
            other_values = other_values > 0.5
        values = np.concatenate([results.data, other_values.astype(result.dtype)])
        rows = np.concatenate([results.row, cells.row[is_other]])
        columns = np.concatenate([positions[results.col], cells.col[is_other]])
        matrix = sparse.csr_array((values, (rows, columns)), (len(scores.index), len(names)))
        return listed.restore(SparseScores(names, matrix, scores.index))


def read_listed_scores(scores: Any) -> ListedScores | None:
    """Read `SparseScores`, a long-form table or Hugging Face lists. Return None for other input."""
    if isinstance(scores, SparseScores):
        return ListedScores(scores, lambda result: result)
    if isinstance(scores, list | tuple):
        if scores and _is_pair(scores[0]):
            pairs = _read_pair_lists([scores])
            return ListedScores(pairs, lambda result: _to_pair_dicts(result)[0], True)
        if _is_pair(next((row[0] for row in scores if isinstance(row, list) and row), None)):
            return ListedScores(_read_pair_lists(scores), _to_pair_dicts)
    return _read_long_form(scores) if is_table(scores) else None


def _is_pair(item: Any) -> bool:
    is_dictionary = isinstance(item, Mapping) and item.keys() == {_LABEL, _SCORE}
    return is_dictionary and isinstance(item[_LABEL], str)


def _read_pair_lists(rows: Sequence[Any]) -> SparseScores:
    for position, row in enumerate(rows):
        if not (isinstance(row, list | tuple) and all(map(_is_pair, row))):
            raise EntailError(
                f'{format_row(position)} must be a list of {{"label": ..., "score": ...}} '
                f"dictionaries, as the first is, got {row!r:.80}."
            )
    return _from_pair_lists([[(pair[_LABEL], pair[_SCORE]) for pair in row] for row in rows])


def _to_pair_dicts(result: SparseScores) -> list[list[dict[str, Any]]]:
    """Convert to a Hugging Face pipeline's form, with the highest score first."""
    return [
        [{_LABEL: name, _SCORE: value} for name, value in sorted(row, key=lambda pair: -pair[1])]
        for row in _to_pair_lists(result)
    ]


def _read_long_form(scores: Any) -> ListedScores | None:
    """Read a table with the columns "label" and "score", and at most one more: the id."""
    names = {name.strip().casefold(): name for name in get_column_names(scores)}
    if not {_LABEL, _SCORE} <= names.keys():
        return None
    table = to_pandas(scores).rename(columns=str)
    label_name, score_name = names[_LABEL], names[_SCORE]
    if table[label_name].dtype.kind == "f":  # these are two labels of a wide table
        return None
    id_names = [name for name in table.columns if name not in (label_name, score_name)]
    if len(id_names) > 1:
        raise EntailError(
            f'A table in long form has the columns "{label_name}", "{score_name}" and one id, but '
            f"this has {format_names(id_names)}. Select the id column, and drop the others."
        )
    ids = table[id_names[0]] if id_names else table.index
    if not id_names and isinstance(ids, pd.RangeIndex):  # the lines of a single row
        ids = np.zeros(len(table), int)
    rows, index = pd.factorize(ids, use_na_sentinel=False)
    index = pd.Index(index, name=getattr(ids, "name", None))
    listed = _from_cells(rows, table[label_name], table[score_name].to_numpy(), index)

    def restore(result: SparseScores) -> Any:
        cells = result.matrix.tocoo()
        columns = {label_name: np.array(result.names, object)[cells.col], score_name: cells.data}
        row_ids = result.index[cells.row]
        if id_names:
            frame = pd.DataFrame({id_names[0]: row_ids, **columns})[list(table.columns)]
        else:
            frame = pd.DataFrame(
                columns, None if isinstance(table.index, pd.RangeIndex) else row_ids
            )
        return _to_same_library(frame, scores)

    return ListedScores(listed, restore)


def _to_same_library(frame: pd.DataFrame, original: Any) -> Any:
    if isinstance(original, pd.DataFrame):
        return frame
    if isinstance(original, list | tuple):
        return frame.to_dict("records")
    backend = to_eager_frame(original).implementation
    return to_eager_frame(frame).from_dict(frame.to_dict("list"), backend=backend).to_native()


def _from_pair_lists(rows: Sequence[Sequence[tuple[str, Any]]]) -> SparseScores:
    row_indices = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    labels = [label for row in rows for label, _ in row]
    values = [value for row in rows for _, value in row]
    dtype = np.float64 if all(isinstance(value, Real) for value in values) else object
    return _from_cells(row_indices, labels, np.array(values, dtype), pd.RangeIndex(len(rows)))


def _from_cells(rows: np.ndarray, labels: Any, values: np.ndarray, index: pd.Index) -> SparseScores:
    columns, names = pd.factorize(np.asarray(labels, object))
    if (columns < 0).any():
        row = int(rows[columns.argmin()])
        raise EntailError(f"{format_row(row, index[row])} has a score with no label. Remove it.")
    cells = to_float_column(values, _SCORE).astype(np.float64), (rows, columns)
    matrix = sparse.csr_array(cells, (len(index), len(names)))
    if matrix.nnz < len(values):
        cell = int(pd.Index(rows * len(names) + columns).duplicated().argmax())
        raise EntailError(
            f"{format_row(int(rows[cell]), index[rows[cell]])} has more than one score for "
            f'"{names[columns[cell]]}". Keep one.'
        )
    return SparseScores(tuple(map(str, names)), matrix, index)


def _to_pair_lists(scores: SparseScores) -> list[list[tuple[str, Any]]]:
    matrix = scores.matrix
    names = [scores.names[column] for column in matrix.indices.tolist()]
    pairs = list(zip(names, matrix.data.tolist(), strict=True))
    return [pairs[start:stop] for start, stop in pairwise(matrix.indptr.tolist())]
