"""Running a program on arrays, or on one row."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from entail_logic.backends.cpu.assembler import Program
from entail_logic.backends.cpu.interpreter import (
    FLOAT32_BLOCK_ROWS,
    INVALID_INPUT,
    get_workspace_size,
    run_rows,
)
from entail_logic.data.columns import Columns
from entail_logic.utils.threads import Worker, run_in_chunks


def run_program(
    program: Program,
    sources: list[Columns],
    targets: list[Columns],
    threads: int | None,
    dtype: DTypeLike = np.float64,
) -> bool:
    """Fill `targets`, of which the first is the largest. Returns False if an input is invalid.

    The arithmetic is float32 if `dtype` and all arrays are, and `program.supports_float32`.
    float64 scores are never rounded first, since that would lose 1 - p near 1.
    """
    arrays = sources + targets
    row_count = arrays[0].row_count
    if any(array.row_count != row_count for array in arrays):
        raise ValueError(
            f"The row counts must be equal, got {[array.row_count for array in arrays]}."
        )
    layouts = _stack_layouts(arrays)
    passes: list[NDArray[np.floating]] = [program.constants]  # the constants select the type
    is_all_float32 = np.dtype(dtype) == np.float32 and all(a.layout.cell_size == 4 for a in arrays)
    if is_all_float32 and program.supports_float32:
        passes.insert(0, program.constants.astype(np.float32))
    needs_float64 = np.ones(math.ceil(row_count / FLOAT32_BLOCK_ROWS), bool)

    def create_worker() -> Worker:
        workspace = np.empty(get_workspace_size(program.code), np.uint32)
        status = 0  # the number of blocks to start with extended floats, or INVALID_INPUT

        def process_rows(start: int, stop: int) -> bool:
            nonlocal status
            for constants in passes:
                status = run_rows(
                    program.code, constants, layouts, start, stop, workspace, needs_float64, status
                )
                if status == INVALID_INPUT:
                    return False
            return True

        return process_rows

    return run_in_chunks(
        create_worker, row_count, len(program.code), threads, FLOAT32_BLOCK_ROWS, targets[0].data
    )


class RowRunner:
    """Runs a program that maps one float64 row to a row of the same `shape`, with no setup cost."""

    def __init__(self, program: Program, shape: int | tuple[int, ...]) -> None:
        self._program, self._shape = program, shape
        # Each call takes a buffer and its bound kernel from this pool, so threads share none.
        self._pool: list[tuple[NDArray[np.float64], Callable[[], int]]] = []

    def __call__(self, values: ArrayLike) -> NDArray[np.float64] | None:
        """Return the result, or None if a value is out of bounds."""
        try:
            buffer, run_kernel = entry = self._pool.pop()
        except IndexError:
            buffer, run_kernel = entry = self._bind_kernel()
        buffer[:] = values
        result = None if run_kernel() == INVALID_INPUT else buffer.copy()
        self._pool.append(entry)
        return result

    def _bind_kernel(self) -> tuple[NDArray[np.float64], Callable[[], int]]:
        """Allocate a buffer, and bind the kernel to transform it in place."""
        buffer, code = np.empty(self._shape), self._program.code
        layouts = _stack_layouts([Columns.from_matrix(buffer.reshape(1, -1))] * 2)
        workspace, needs_float64 = np.empty(get_workspace_size(code), np.uint32), np.ones(1, bool)
        return buffer, partial(
            run_rows, code, self._program.constants, layouts, 0, 1, workspace, needs_float64, 0
        )


def _stack_layouts(arrays: list[Columns]) -> NDArray[np.intp]:
    return np.array([array.layout for array in arrays], np.intp)
