"""Recognizing and converting users' tables and arrays, without importing optional libraries."""

import sys
from collections.abc import Mapping
from typing import Any

import narwhals
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from entail_logic.data.alignment import RowIds, has_ids
from entail_logic.data.scores import SparseScores
from entail_logic.utils.errors import EntailError


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the caller does not use."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_partitioned(table: Any) -> bool:
    """Whether this is a Dask DataFrame."""
    return hasattr(type(table), "map_partitions")


def is_table(value: Any) -> bool:
    """Whether this has a header: any library's data frame, or a list of dictionaries."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return hasattr(type(value), "columns") or hasattr(type(value), "column_names")


def is_named_row(value: Any) -> bool:
    """Whether this is a dictionary or a Series with one value, and no list, for each name."""
    if isinstance(value, Mapping):
        return all(isinstance(cell, float) or not np.ndim(cell) for cell in value.values())
    return isinstance(value, pd.Series) and not any(map(np.ndim, value))


def to_eager_frame(table: Any) -> Any:
    """Wrap any library's data frame in an eager narwhals frame."""
    frame = narwhals.from_native(table, pass_through=True)
    if isinstance(frame, narwhals.LazyFrame):
        return frame.collect()
    if isinstance(frame, narwhals.DataFrame):
        return frame
    if hasattr(table, "__arrow_c_stream__"):
        return narwhals.from_arrow(table, backend="pyarrow")
    raise EntailError(f"Cannot read a {type(table).__name__}. Convert it to a pandas DataFrame.")


def to_pandas(table: Any) -> pd.DataFrame:
    """Convert anything for which `is_table` holds, or a dictionary of columns."""
    if is_partitioned(table):
        table = table.compute()
    if isinstance(table, list | tuple | Mapping):
        return pd.DataFrame(table)
    return table if isinstance(table, pd.DataFrame) else to_eager_frame(table).to_pandas()


def to_array(values: Any) -> NDArray[Any]:
    """Convert lists, a column of lists, a tensor or a sparse matrix. Masked cells become NaN."""
    if is_instance(values, "torch", "Tensor"):
        values = values.detach().cpu()
        return np.asarray(values.float() if values.element_size() < 4 else values)
    if hasattr(values, "toarray"):
        return np.asarray(values.toarray())
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.nan, values.data.astype(float))
    if isinstance(values, list | tuple) and values and is_instance(values[0], "torch", "Tensor"):
        values = list(map(to_array, values))
    try:
        array = np.asarray(values)
        holds_lists = array.dtype == object and array.ndim == 1 and array.size and np.ndim(array[0])
        return np.asarray(array.tolist()) if holds_lists else array
    except ValueError as error:
        raise EntailError("The rows differ in length. Give every label in every row.") from error


def get_column_names(table: Any) -> list[str]:
    """Return the column names, or an empty list if the columns have only positions."""
    if isinstance(table, SparseScores):
        return list(table.names)
    if is_named_row(table):
        return list(map(str, table.keys()))
    if isinstance(table, list | tuple):
        return list(map(str, table[0])) if is_table(table) else []
    header = getattr(table, "column_names", getattr(table, "columns", ()))
    return list(map(str, header)) if has_ids(header) else []


def get_index(table: Any) -> pd.Index | None:
    """Return the index of a pandas object, or None for any other input."""
    if isinstance(table, narwhals.DataFrame):
        table = table.to_native()
    return table.index if isinstance(table, pd.DataFrame | pd.Series) else None


def get_row_ids(table: Any) -> RowIds:
    """Return the index or, if there is none, the row count."""
    if (index := get_index(table)) is not None:
        return index
    return len(table) if isinstance(table, list | tuple) else int(np.shape(table)[0])


def get_min_category_count(row_count: int) -> float:
    """Return how often a text value must occur to be saved. A rarer one may name a person."""
    return min(max(0.05 * row_count, 5), 20)
