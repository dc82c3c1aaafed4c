"""Connecting to a Dask cluster, and giving it work."""

import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from entail_logic.io.datasets.values import UNKNOWN, YES, LabelValueMap
from entail_logic.tables.parquet import open_directory
from entail_logic.tables.reader import RowFilter, Where, load_table
from entail_logic.tables.table import Table
from entail_logic.utils.errors import EntailError

log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def connect_to_cluster(address: str) -> Iterator[Any]:
    """Yield a client, on which Dask collections also compute. Its failures become `EntailError`."""
    try:
        import distributed
    except ImportError as error:
        raise EntailError(
            "A cluster needs Dask: pip install 'dask[dataframe,distributed]'"
        ) from error
    try:
        client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise EntailError(
            f'Cannot reach a Dask scheduler at "{address}": {error}. Give its address, as in '
            'scheduler="tcp://127.0.0.1:8786".'
        ) from error
    with client, client.as_current():
        if not client.nthreads():
            log.info("The scheduler at %s has no workers yet. Waiting for one.", address)
        try:
            yield client
        except EntailError:
            raise
        except Exception as error:  # dead workers, a lost scheduler, a missing package
            raise EntailError(
                f"The cluster at {address} could not finish: {error!r}. Each worker needs this "
                "version of entail-logic, and the directories at the same paths."
            ) from error


def map_on_cluster(
    address: str, function: Callable[..., Any], *arguments: Sequence[Any]
) -> Iterator[Any]:
    """Like `map`, but results come in order of completion. Each worker receives `function` once."""
    with connect_to_cluster(address) as client:
        from distributed import as_completed

        # Unlike scattered data, a task's result is recomputed if its worker dies.
        shared = client.submit(partial, function, pure=False)
        tasks = client.map(operator.call, [shared] * len(arguments[0]), *arguments, pure=False)
        for task in as_completed(tasks, loop=client.loop):
            yield task.result()
            task.release()  # otherwise a worker's death would repeat its finished tasks


def load_partitioned_labels(
    directory: Path,
    find_labels: Callable[[Path], Sequence[str]],
    value_map: LabelValueMap,
    where: Where = None,
) -> Any:
    """Return a Dask DataFrame of the 0/1 columns that `find_labels` names in the largest file."""
    import dask.dataframe

    if not directory.is_dir():
        raise EntailError(
            f"scheduler= needs a directory of Parquet files, and {directory} is not one."
        )
    parts = RowFilter.parse(where).apply(open_directory(directory)).parts
    paths = [directory / path for path in parts]
    labels = list(find_labels(max(paths, key=lambda path: path.stat().st_size)))
    return dask.dataframe.from_map(
        _read_labels,
        list(parts.values()),
        args=[labels, value_map],
        meta=pd.DataFrame(columns=labels, dtype=bool),
        enforce_metadata=False,
    )


def _read_labels(part: Table, labels: list[str], value_map: LabelValueMap) -> pd.DataFrame:
    table, rows = load_table(part)
    hint = "On a cluster each label needs a column. For a column of tags, leave out scheduler=."
    codes = np.column_stack(
        [value_map.decode(rows, table.get_column(name, hint)) for name in labels]
    )
    values = np.where(codes == UNKNOWN, np.nan, codes == YES) if UNKNOWN in codes else codes == YES
    return pd.DataFrame(values, columns=labels)
