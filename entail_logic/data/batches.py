"""Reading dense scores from any array or table, and restoring results to the same form."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals
import numpy as np
import pandas as pd
from numpy.typing import DTypeLike, NDArray

from entail_logic.data.alignment import RowIds, has_ids, match_names
from entail_logic.data.columns import Columns
from entail_logic.data.containers import (
    get_column_names,
    get_index,
    is_instance,
    is_named_row,
    is_partitioned,
    is_table,
    to_array,
    to_eager_frame,
    to_pandas,
)
from entail_logic.data.scores import NotProbabilityError
from entail_logic.utils.errors import EntailError, format_names, format_suggestion

_KERNEL_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))  # read in place, with no copy
_PAIR_SUM_TOLERANCE = 0.01  # how far from 1 two half-precision probabilities may sum


class Batch(ABC):
    """Rows of scores in which the columns `names` have been found: the labels, then any leaks."""

    names: list[str]
    columns: Columns
    positions: list[int] | None = None  # the index of each name in the header, if there is one
    table: Any = None  # the input, if it is a data frame

    @abstractmethod
    def get_columns(self) -> list[NDArray[np.float64]]:
        """Return one vector for each of `names`."""

    def get_index(self) -> pd.Index | None:
        """Return the row ids, if the input has any."""
        return None

    @property
    def row_ids(self) -> RowIds:
        """The row ids or, if there are none, the row count."""
        index = self.get_index()
        return self.columns.row_count if index is None else index

    def find_row_ids(self, id_name: object) -> RowIds:
        """As `row_ids`, but a table with no ids in its index uses its column `id_name`."""
        if self.table is None or id_name is None or has_ids(self.get_index()):
            return self.row_ids
        header = get_column_names(self.table)
        position = match_names([str(id_name)], header, "The probabilities").get(str(id_name))
        if position is None or position in (self.positions or ()):
            return self.row_ids
        return pd.Index(to_pandas(self.table).iloc[:, position])

    def to_matrix(self, column_count: int) -> NDArray[np.float64]:
        """Validate the scores, and copy the first `column_count` columns to a float64 matrix."""
        self.validate()
        matrix = np.empty((self.columns.row_count, column_count), order="F")
        for column, vector in enumerate(self.get_columns()[:column_count]):
            matrix[:, column] = vector
        return matrix

    def allocate(self, column_count: int, dtype: DTypeLike) -> tuple[NDArray[Any], Columns]:
        """Allocate a result that `restore` need not copy, and its columns in `names` order."""
        result: NDArray[Any] = np.empty((self.columns.row_count, column_count), dtype, order="F")
        return result, Columns.from_matrix(result)

    def arrange(self, values: NDArray[Any]) -> NDArray[Any]:
        """Reorder columns from the order of `names` to the layout of `allocate`."""
        return values

    @abstractmethod
    def restore(self, result: NDArray[Any]) -> Any:
        """Return the input with `result` in place of its first `names`, and without the rest."""

    def restore_ordered(self, values: NDArray[Any]) -> Any:
        """As `restore`, for columns in the order of `names`."""
        return self.restore(self.arrange(values))

    @abstractmethod
    def restore_vector(self, values: NDArray[np.float64], name: str) -> Any:
        """Return one value for each row, in the vector type of the input's library."""

    def validate(self) -> None:
        """Raise `NotProbabilityError` for the first cell that is not a probability."""
        errors = []
        for name, vector in zip(self.names, self.get_columns(), strict=True):
            is_valid = (vector >= 0) & (vector <= 1)
            if not is_valid.all():
                errors.append((row := int(is_valid.argmin()), name, float(vector[row])))
        if errors:
            row, name, value = min(errors, key=lambda error: error[0])
            index = self.get_index()
            raise NotProbabilityError(row, name, value, None if index is None else index[row])


def read_batch(probabilities: Any, labels: list[str], leaks: list[str], ordered: bool) -> Batch:
    """Read a table by column name, or an array by position if the labels are `ordered`."""
    if not isinstance(probabilities, np.ndarray):
        if isinstance(probabilities, str | os.PathLike):
            raise EntailError(
                f"{probabilities} is a file name, not probabilities. "
                "Read it with load_probabilities."
            )
        if isinstance(probabilities, pd.DataFrame) or is_partitioned(probabilities):
            return _PandasBatch(to_pandas(probabilities), labels, leaks, ordered)
        if isinstance(probabilities, Mapping) or is_named_row(probabilities):
            return _RecordBatch([probabilities], labels, leaks, is_single_row=True)
        if is_table(probabilities):
            batch_type = _RecordBatch if isinstance(probabilities, list | tuple) else _FrameBatch
            return batch_type(probabilities, labels, leaks)
    return _ArrayBatch(probabilities, labels, leaks, ordered)


def read_matrix(matrix: NDArray[Any], names: Sequence[str]) -> Batch:
    """Read a matrix whose columns are `names`."""
    return _ArrayBatch(matrix, list(names), [], ordered=True)


def to_probability_frame(
    probabilities: Any, names: Sequence[str], leaks: Sequence[str] = (), id_name: Any = None
) -> pd.DataFrame:
    """Convert any dense input to its valid float64 columns `names`, then any `leaks` that it has.

    A table with no ids in its index takes them from its column `id_name`, if it has one.
    """
    batch = read_batch(probabilities, list(names), list(leaks), ordered=True)
    row_ids = batch.find_row_ids(id_name)
    index = None if isinstance(row_ids, int) else row_ids
    return pd.DataFrame(batch.to_matrix(len(batch.names)), index, batch.names, copy=False)


def get_array_column_names(
    shape: tuple[int, ...], labels: list[str], leaks: list[str], ordered: bool
) -> list[str]:
    """Return the names of the columns of an array of this shape."""
    if not ordered:
        raise EntailError(
            "These rules do not declare their labels, so the order of an array's columns would "
            "be a guess. Pass a DataFrame, or name the columns with labels=[...] in compile or "
            "reconcile."
        )
    if len(shape) not in (1, 2) or shape[-1] - len(labels) not in (0, len(leaks)):
        with_leaks = f", or {len(labels) + len(leaks)} with their leaks" if leaks else ""
        raise EntailError(
            f"The probabilities have shape {shape}, but the rules have {len(labels)} labels"
            f"{with_leaks}. Give one row per item, with the columns {format_names(labels)}."
        )
    return (labels + leaks)[: shape[-1]]


def to_float_column(values: NDArray[Any], name: str) -> NDArray[np.float64]:
    """Convert the column `name` to floats. None becomes NaN, and other text is an error."""
    if values.dtype.kind not in "biuf":
        for row, value in enumerate(values.astype(str if values.dtype.kind in "mM" else object)):
            try:
                float(np.nan if value is None else value)
            except TypeError, ValueError:
                raise NotProbabilityError(row, name, value) from None
    return _to_kernel_dtype(values)


class _ArrayBatch(Batch):
    def __init__(self, array: Any, labels: list[str], leaks: list[str], ordered: bool) -> None:
        values, self._index = _select_positive_class(array), get_index(array)
        self.names = get_array_column_names(values.shape, labels, leaks, ordered)
        self._is_single_row, values = values.ndim == 1, np.atleast_2d(values)
        if values.dtype.kind not in "biuf" and self.names:
            values = np.column_stack(list(map(to_float_column, values.T, self.names, strict=True)))
        self.matrix = _to_kernel_dtype(values)
        self.columns = Columns.from_matrix(self.matrix)

    def get_columns(self) -> list[NDArray[np.float64]]:
        return list(self.matrix.T)

    def get_index(self) -> pd.Index | None:
        return self._index

    def to_matrix(self, column_count: int) -> NDArray[np.float64]:
        if not ((self.matrix >= 0) & (self.matrix <= 1)).all():
            self.validate()
        return self.matrix[:, :column_count].astype(np.float64)

    def allocate(self, column_count: int, dtype: DTypeLike) -> tuple[NDArray[Any], Columns]:
        result = np.empty_like(self.matrix, dtype, shape=(len(self.matrix), column_count))
        return result, Columns.from_matrix(result)

    def restore(self, result: NDArray[Any]) -> Any:
        return result[0] if self._is_single_row else result

    def restore_vector(self, values: NDArray[np.float64], name: str) -> Any:
        return self.restore(values)


class _PandasBatch(Batch):
    """Unlike other frames, a pandas frame has an index, and holds its floats in one block."""

    positions: list[int]

    def __init__(
        self, frame: pd.DataFrame, labels: list[str], leaks: list[str], ordered: bool
    ) -> None:
        self.table, header = frame, frame.columns.tolist()
        if has_ids(frame.columns) or set(map(str, header)) >= set(labels):
            self.names, self.positions = _find_columns(header, labels, leaks)
        else:
            self.names = get_array_column_names(frame.shape, labels, leaks, ordered)
            self.positions = header
        first_row = frame.iloc[:1]
        values = first_row.to_numpy()
        # Two conversions share memory only if the frame is one block, which can be read whole.
        if values.dtype in _KERNEL_DTYPES and np.may_share_memory(values, first_row.to_numpy()):
            self.columns = Columns.from_matrix(frame.to_numpy(), self.positions)
        else:
            self.columns = Columns.from_vectors(self.get_columns(), len(frame))

    def get_columns(self) -> list[NDArray[np.float64]]:
        series = [column for _, column in self.table.items()]
        vectors = (series[position].to_numpy() for position in self.positions)
        return list(map(to_float_column, vectors, self.names, strict=True))

    def get_index(self) -> pd.Index:
        return self.table.index

    def allocate(self, column_count: int, dtype: DTypeLike) -> tuple[NDArray[Any], Columns]:
        result: NDArray[Any] = np.empty((len(self.table), column_count), dtype, order="F")
        ranks = np.argsort(np.argsort(self.positions[:column_count]))
        return result, Columns.from_matrix(result, ranks)

    def arrange(self, values: NDArray[Any]) -> NDArray[Any]:
        return values[:, np.argsort(self.positions[: values.shape[1]])]

    def restore(self, result: NDArray[Any]) -> pd.DataFrame:
        frame, replaced = self.table, sorted(self.positions[: result.shape[1]])
        header = frame.columns if len(replaced) == frame.shape[1] else frame.columns[replaced]
        restored = pd.DataFrame(result, frame.index, header, copy=False)
        if others := sorted(set(range(frame.shape[1])) - set(self.positions)):
            restored = pd.concat([restored, frame.iloc[:, others]], axis=1)
            restored = restored.iloc[:, np.argsort(replaced + others)]
        return restored

    def restore_vector(self, values: NDArray[np.float64], name: str) -> pd.Series:
        return pd.Series(values, self.table.index, name=name, copy=False)


class _FrameBatch(Batch):
    """A data frame of any other library, such as polars or Arrow."""

    def __init__(self, table: Any, labels: list[str], leaks: list[str]) -> None:
        self.table, self._frame = table, to_eager_frame(table)
        header = self._frame.columns
        self.names, self.positions = _find_columns(header, labels, leaks)
        self._column_names = [header[position] for position in self.positions]
        self.columns = Columns.from_vectors(self.get_columns(), len(self._frame))

    def get_columns(self) -> list[NDArray[np.float64]]:
        return [to_float_column(self._frame[name].to_numpy(), name) for name in self._column_names]

    def get_index(self) -> pd.Index | None:
        return get_index(self.table)

    def restore(self, result: NDArray[Any]) -> Any:
        frame = self._frame.drop(self._column_names[result.shape[1] :])
        frame = frame.with_columns(
            *map(self._to_series, result.T, self._column_names, strict=False)
        )
        if is_instance(self.table, "pyarrow", "RecordBatch"):
            table = frame.to_native()
            arrays = [column.combine_chunks() for column in table]
            return self.table.from_arrays(arrays, schema=table.schema)
        return self._to_input_library(frame)

    def restore_vector(self, values: NDArray[np.float64], name: str) -> Any:
        return self._to_input_library(self._to_series(values, name))

    def _to_series(self, values: NDArray[Any], name: str) -> narwhals.Series[Any]:
        return narwhals.new_series(name, values, backend=self._frame.implementation)

    def _to_input_library(self, value: Any) -> Any:
        return value if isinstance(self.table, narwhals.DataFrame) else value.to_native()


class _RecordBatch(Batch):
    """A list of dictionaries, or one row as a dictionary or a Series."""

    def __init__(
        self,
        records: Sequence[Any],
        labels: list[str],
        leaks: list[str],
        is_single_row: bool = False,
    ) -> None:
        self._records, self._is_single_row = records, is_single_row
        header = list(dict.fromkeys(key for record in records for key, _ in record.items()))
        self.names, self.positions = _find_columns(header, labels, leaks)
        self._keys = [header[position] for position in self.positions]
        cells = np.array([[record.get(key) for key in self._keys] for record in records], object)
        if cells.ndim != 2:
            raise EntailError("A dictionary is one row. Put lists of scores in a DataFrame.")
        self._matrix = _ArrayBatch(cells, self.names, [], ordered=True).matrix
        self.columns = Columns.from_matrix(self._matrix)

    def get_columns(self) -> list[NDArray[np.float64]]:
        return list(self._matrix.T)

    def restore(self, result: NDArray[Any]) -> Any:
        dropped_keys, restored = set(self._keys[result.shape[1] :]), []
        for record, values in zip(self._records, result.tolist(), strict=True):
            row = {key: value for key, value in record.items() if key not in dropped_keys}
            row.update(zip(self._keys, values, strict=False))
            is_series = isinstance(record, pd.Series)
            restored.append(type(record)(row, name=record.name) if is_series else row)
        return restored[0] if self._is_single_row else restored

    def restore_vector(self, values: NDArray[np.float64], name: str) -> Any:
        return values[0] if self._is_single_row else values


def _find_columns(
    header: list[Any], labels: list[str], leaks: list[str]
) -> tuple[list[str], list[int]]:
    """Find the labels, and the leaks if any is there. Returns their names and positions."""
    header = list(map(str, header))
    positions = match_names(labels + leaks, header, "The probabilities")
    names = labels + leaks if any(leak in positions for leak in leaks) else labels
    if missing := [name for name in names if name not in positions]:
        hint = (
            "Give a probability for every leak, or for none."
            if missing[0] in leaks
            else "Add them, or leave those labels out of the fit, or of labels= in compile. "
            'A table in long form has an id and the columns "label" and "score".'
        )
        suggestion = format_suggestion(missing[0], set(header) - set(names))
        raise EntailError(
            f"The probabilities have no column {format_names(missing)}.{suggestion} {hint}"
        )
    return names, [positions[name] for name in names]


def _select_positive_class(values: Any) -> NDArray[Any]:
    """Convert to an array, keeping the second of each pair of probabilities for no and yes."""
    if isinstance(values, list | tuple) and values and getattr(values[0], "ndim", 0) == 2:
        # scikit-learn's forests give one (rows, classes) array per label.
        for position, array in enumerate(values):
            if np.shape(array) != (len(values[0]), 2):
                raise EntailError(
                    f"Array {position} of the list has shape {np.shape(array)}, not (rows, 2). "
                    "Join batches of rows with np.concatenate. In a forest's output, a label that "
                    "was constant in training has one column: use classes_ to tell always from "
                    "never."
                )
        values = to_array(values).swapaxes(0, 1)
    array = to_array(values)
    if array.shape[2:] != (2,) or array.dtype.kind not in "biuf":
        return array
    if (np.abs(array.sum(axis=2) - 1) > _PAIR_SUM_TOLERANCE).any():
        raise EntailError(
            "These pairs do not sum to 1, so they are not each label's probabilities of no and "
            "yes. Give a (rows, labels) matrix; join batches of rows with np.concatenate."
        )
    return array[:, :, 1]


def _to_kernel_dtype(values: NDArray[Any]) -> NDArray[np.float64]:
    return values if values.dtype in _KERNEL_DTYPES else values.astype(np.float64)
