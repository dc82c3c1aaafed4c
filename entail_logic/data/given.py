"""Given labels: those that are certain for some rows, such as an annotator's confirmed ones.

Beside dense scores they are a matrix of 1, 0 and NaN. Beside sparse scores they are a sparse matrix
of signs, which stores 1 for true and -1 for false.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.data.alignment import (
    RowIds,
    align_rows,
    count_rows,
    has_ids,
    match_names,
    validate_row_ids,
)
from entail_logic.data.containers import (
    get_index,
    is_named_row,
    is_partitioned,
    is_table,
    to_array,
    to_pandas,
)
from entail_logic.data.labels import read_labels
from entail_logic.data.scores import SparseScores, to_dense_with_nan
from entail_logic.utils.errors import EntailError, format_names, format_suggestion

_OWNERS = ("the scores", "the given labels")


def read_given_matrix(given: Any, labels: Sequence[str], rows: RowIds) -> NDArray[np.float64]:
    """Read `given=` as a matrix of 1, 0 and NaN of shape (rows, labels).

    A table or a list of dictionaries may name only some labels. One dictionary or Series holds for
    every row. An array has a column for each label.

    >>> read_given_matrix({"sea": 1}, ["sea", "sky"], 2)
    array([[ 1., nan],
           [ 1., nan]])
    """
    if is_named_row(given) or is_table(given) or isinstance(given, Mapping | SparseScores):
        values, columns = _read_named(given, labels, rows)
        matrix = np.full((count_rows(rows), len(labels)), np.nan)
        matrix[:, columns] = to_dense_with_nan(values) if sparse.issparse(values) else values
        return matrix
    values, index = _validate_values(given), get_index(given)
    _validate_shape(values.shape, labels)
    validate_row_ids(rows, index, _OWNERS)
    return values[align_rows(rows, len(values) if index is None else index, _OWNERS)]


def read_given_signs(given: Any, labels: Sequence[str], rows: RowIds) -> sparse.csr_array:
    """Read `given=` as a sparse matrix of signs. Only an array is ever dense over all labels."""
    if not (is_named_row(given) or is_table(given) or isinstance(given, Mapping | SparseScores)):
        return sparse.csr_array(to_signs(read_given_matrix(given, labels, rows)))
    values, columns = _read_named(given, labels, rows)
    if sparse.issparse(values):
        signs = sparse.csr_array(
            (to_signs(values.data), values.indices, values.indptr), values.shape
        )
    else:
        signs = np.broadcast_to(to_signs(values), (count_rows(rows), len(columns)))
    cells = sparse.coo_array(signs)
    cells.eliminate_zeros()
    return sparse.csr_array(
        (cells.data, (cells.row, columns[cells.col])), (count_rows(rows), len(labels))
    )


def to_signs(given: Any) -> Any:
    """Convert 1, 0 and NaN to the int8 values 1, -1 and 0. A sparse matrix holds signs already."""
    if sparse.issparse(given):
        return given
    return (given == 1).view(np.int8) - (given == 0).view(np.int8)


def from_signs(given: Any) -> NDArray[np.float64]:
    """Convert a sparse matrix of signs to 1, 0 and NaN. A dense matrix holds those already."""
    return (to_dense_with_nan(given) + 1) / 2 if sparse.issparse(given) else given


def map_partitions(
    query: Callable[..., Any], frame: Any, threads: int | None, given: Any = None
) -> Any:
    """Lazily apply `query(partition, threads=, given=)` to each partition of a Dask frame.

    `given` is one row for all, a Dask frame with the same partitions, or a table with row ids.
    """
    # Dask already runs one partition per thread.
    run, meta = partial(_run_partition, query, threads or 1), query(frame._meta)
    if given is None or isinstance(given, Mapping | pd.Series):
        return frame.map_partitions(partial(run, given=given), meta=meta)
    if is_partitioned(given):
        if given.divisions == frame.divisions:
            return frame.map_partitions(run, given, meta=meta)
    # An unnamed index with unknown divisions restarts at 0 in each partition, so it holds no ids.
    elif is_table(given) and (frame.known_divisions or frame.index.name is not None):
        table = to_pandas(given)
        if frame.known_divisions or has_ids(table.index):
            return frame.map_partitions(partial(_run_partition_by_id, run, table), meta=meta)
    raise EntailError(
        "given= cannot be aligned with the partitions of this Dask frame. Pass a Dask frame that "
        "is partitioned alike, or call set_index on both with the column of row ids."
    )


def _run_partition(query: Callable[..., Any], threads: int, partition: Any, given: Any) -> Any:
    return query(partition, threads=threads, given=given)


def _run_partition_by_id(run: Callable[..., Any], table: Any, partition: Any) -> Any:
    # The indexes are named, so that ids which happen to be 0, 1, 2... are not taken for positions.
    rows = align_rows(
        partition.index.rename("id"), table.index.rename("id"), _OWNERS, allow_extra_rows=True
    )
    return run(partition, table.iloc[rows].reset_index(drop=True))


def _read_named(given: Any, labels: Sequence[str], rows: RowIds) -> tuple[Any, NDArray[np.intp]]:
    """Return the aligned values, sparse or dense or one row for all, and their label columns."""
    if is_named_row(given):
        row = dict(given)
        return _validate_values([list(row.values())]), _find_labels(list(map(str, row)), labels)
    if isinstance(given, SparseScores):
        _validate_values(given.matrix.data)
        matrix = given.matrix[align_rows(rows, given.index, _OWNERS)]
        used = np.unique(matrix.indices)
        return matrix[:, used], _find_labels([given.names[column] for column in used], labels)
    validate_row_ids(rows, get_index(given), _OWNERS)
    table = read_labels(given if is_table(given) else to_pandas(given))
    values = table.to_dense()[align_rows(rows, table.index, _OWNERS)]
    if table.has_default_names and not set(table.names) <= set(labels):
        _validate_shape(values.shape, labels)
        return values, np.arange(len(labels))
    return values, _find_labels(table.names, labels)


def _validate_values(given: Any) -> NDArray[np.float64]:
    try:
        values = np.atleast_2d(to_array(given).astype(np.float64, copy=False))
    except (TypeError, ValueError) as error:
        raise EntailError(f"Given labels are rows of 1, 0 and NaN: {error}.") from error
    if len(invalid := values[(values != 0) & (values != 1) & ~np.isnan(values)]):
        raise EntailError(f"A given label is {invalid[0]:g}. Give 1, 0, or NaN for not given.")
    return np.asarray(values)


def _validate_shape(shape: tuple[int, ...], labels: Sequence[str]) -> None:
    if shape[1:] != (len(labels),):
        raise EntailError(
            f"The given labels have shape {shape}, but there are {len(labels)} labels. "
            "Give a column for each, or a table that names its columns."
        )


def _find_labels(names: Sequence[str], labels: Sequence[str]) -> NDArray[np.intp]:
    """Find the index in `labels` of each of `names`."""
    positions = match_names(labels, names, "The given labels")
    columns = np.full(len(names), -1, np.intp)
    for column, label in enumerate(labels):
        if label in positions:
            columns[positions[label]] = column
    if unknown := [names[position] for position in np.flatnonzero(columns < 0).tolist()]:
        raise EntailError(
            f"The given column {format_names(unknown)} is not a label."
            f"{format_suggestion(unknown[0], labels)} "
            "Leave it out, or make it the index if it is an id."
        )
    return columns
