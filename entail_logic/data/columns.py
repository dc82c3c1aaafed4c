"""The memory layout of an array or a table, so that kernels can read and write it in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class MemoryLayout(NamedTuple):
    """What a kernel needs to address each cell. Addresses, strides and sizes are in bytes."""

    start: int  # the address of the first cell or, if `is_indirect`, of the columns' addresses
    is_indirect: int
    column_stride: int
    row_stride: int
    cell_size: int  # 4 or 8


class Columns(NamedTuple):
    """Columns of equal length. It keeps alive the memory that `layout` points to."""

    layout: MemoryLayout
    row_count: int
    data: Any  # the matrix or the vectors
    addresses: NDArray[np.intp] | None = None  # of each column, if the layout is indirect

    @classmethod
    def from_matrix(cls, matrix: NDArray[Any], order: ArrayLike | None = None) -> Columns:
        """Describe all of a matrix's columns, or those at the indices `order`."""
        start, (row_stride, column_stride) = matrix.ctypes.data, matrix.strides
        if order is None or np.array_equal(order, np.arange(matrix.shape[1])):
            layout = MemoryLayout(start, 0, column_stride, row_stride, matrix.itemsize)
            return cls(layout, len(matrix), matrix)
        addresses = start + column_stride * np.array(order, np.intp)
        return cls._from_addresses(addresses, row_stride, matrix.itemsize, len(matrix), matrix)

    @classmethod
    def from_vectors(cls, vectors: Sequence[NDArray[Any]], row_count: int) -> Columns:
        """Describe one vector per column. They are copied only if their types or strides differ."""
        if len({(vector.strides, vector.dtype) for vector in vectors}) > 1:
            vectors = [np.ascontiguousarray(vector, np.float64) for vector in vectors]
        addresses = np.array([vector.ctypes.data for vector in vectors], np.intp)
        first = vectors[0] if vectors else np.empty(0)
        return cls._from_addresses(addresses, first.strides[0], first.itemsize, row_count, vectors)

    @classmethod
    def _from_addresses(
        cls, addresses: NDArray[np.intp], row_stride: int, cell_size: int, row_count: int, data: Any
    ) -> Columns:
        layout = MemoryLayout(addresses.ctypes.data, 1, addresses.itemsize, row_stride, cell_size)
        return cls(layout, row_count, data, addresses)
