"""A shortcut for single rows, whose cost is all overhead: a known shape skips the reading stage."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from entail_logic.backends.cpu.assembler import Program
from entail_logic.backends.cpu.runner import RowRunner
from entail_logic.data.batches import Batch

_MAX_CACHED_SHAPES = 16


class SingleRowCache:
    """Cache of single-row kernel callables, keyed by array shape or dict keys."""

    def __init__(self, dtype: type[np.float64 | np.int64]) -> None:
        self._dtype = dtype
        self._runners: dict[tuple[Any, ...], Callable[[Any], Any]] = {}

    def run(self, row: Any) -> Any:
        """Answer for a row of valid probabilities in a cached shape, or else return None."""
        runner = self._runners.get(_get_cache_key(row))
        return runner and runner(row)

    def add(self, row: Any, batch: Batch, program: Program) -> None:
        """Cache a callable that runs `program` on rows like `row`, which was read as `batch`."""
        cache_key = _get_cache_key(row)
        if not cache_key or len(self._runners) >= _MAX_CACHED_SHAPES:
            return
        if type(row) is dict:
            all_keys = list(row)
            keys = [all_keys[position] for position in batch.positions or ()]
            self._runners[cache_key] = _create_dict_runner(
                keys, self._create_runner(program, len(keys))
            )
        elif row.shape[-1] == row.size == len(batch.names):
            self._runners[cache_key] = self._create_runner(program, row.shape)

    def _create_runner(self, program: Program, shape: Any) -> Callable[[Any], Any]:
        runner = RowRunner(program, shape)
        if self._dtype is np.float64:
            return runner
        return lambda row: None if (result := runner(row)) is None else result.view(np.int64)


def _get_cache_key(row: Any) -> tuple[Any, ...]:
    if type(row) is np.ndarray and row.dtype.kind == "f":
        return row.shape
    return (dict, *row) if type(row) is dict else ()


def _create_dict_runner(
    keys: list[Any], runner: Callable[[Any], Any]
) -> Callable[[dict[Any, Any]], Any]:
    get_values = itemgetter(*keys) if keys else lambda _: ()

    def run_row(row: dict[Any, Any]) -> Any:
        try:
            result = runner(get_values(row))
        except TypeError, ValueError:  # the reading stage reports the invalid value
            return None
        if result is None:
            return None
        answer = row.copy()
        answer.update(zip(keys, result.tolist(), strict=True))
        return answer

    return run_row
