"""Reading the scores of several models for the same rows, each with its own form and labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from entail_logic.data.alignment import (
    RowIds,
    align_rows,
    count_rows,
    find_rows,
    has_ids,
    match_names,
    validate_row_ids,
)
from entail_logic.data.containers import (
    get_column_names,
    is_named_row,
    is_table,
    to_array,
    to_pandas,
)
from entail_logic.data.scores import SparseScores, from_dense_with_nan
from entail_logic.data.sparse_batches import read_listed_scores
from entail_logic.utils.errors import EntailError, format_names, format_row


class _SingleModel(NamedTuple):
    names: tuple[str, ...]
    matrix: sparse.csr_array
    row_ids: RowIds
    other_columns: pd.DataFrame | None = None  # of a table: those that hold no scores
    is_listed: bool = False


@dataclass(frozen=True)
class ModelScores:
    """Each model's scores as a matrix of shape (rows, names). An absent cell is unstored."""

    names: tuple[str, ...]
    matrices: dict[str, sparse.csr_array]
    index: pd.Index
    listed_models: frozenset[str]  # those that gave top-k lists, long form or a sparse matrix
    # Converts a matrix of the same shape to a form of scores like that of the inputs.
    restore: Callable[[sparse.csr_array], Any]


def is_model_mapping(scores: Any) -> bool:
    """Whether these are several models' scores by name, and not a row or a table's columns."""
    if not (isinstance(scores, Mapping) and scores):
        return False
    return all(
        isinstance(each, Mapping | SparseScores)
        or sparse.issparse(each)
        or is_table(each)
        or getattr(each, "ndim", 0) == 2
        or (isinstance(each, list) and bool(each) and isinstance(each[0], list))
        for each in scores.values()
    )


def read_model_scores(scores: Mapping[str, Any], labels: Sequence[str]) -> ModelScores:
    """Align the models' rows and columns. An array has a column for each of `labels`."""
    models = {str(name): _read_model(str(name), each, labels) for name, each in scores.items()}
    models = _use_shared_id_column(models)
    index, row_positions = _align_models(models)
    columns: dict[str, int] = {}
    entries = {}
    for name, model in models.items():
        matches = match_names([*labels, *columns], model.names, f'The model "{name}"')
        if labels and not matches.keys() & set(labels):
            raise EntailError(
                f'The model "{name}" scores no label. It names {format_names(model.names, 3)}, and '
                f"the labels are {format_names(labels, 3)}. Use the same names in both."
            )
        spellings = {position: label for label, position in matches.items()}
        model_names = [spellings.get(position, each) for position, each in enumerate(model.names)]
        model_columns = np.array(
            [columns.setdefault(x, len(columns)) for x in model_names], np.intp
        )
        cells = model.matrix.tocoo()
        entries[name] = cells.data, (row_positions[name][cells.row], model_columns[cells.col])
    names = tuple(columns)
    matrices = {
        name: sparse.csr_array(each, (len(index), len(names))) for name, each in entries.items()
    }
    listed_models = frozenset(name for name, model in models.items() if model.is_listed)

    def restore(matrix: sparse.csr_array) -> Any:
        inputs, listed = list(scores.values()), SparseScores(names, matrix, index)
        if all(is_named_row(each) and not read_listed_scores(each) for each in inputs):
            return listed.row(0)
        if matrix.nnz < len(index) * len(names) or listed_models == models.keys():
            has_names = any(get_column_names(each) or read_listed_scores(each) for each in inputs)
            return listed if has_names else matrix
        if not any(map(get_column_names, inputs)):
            return matrix.toarray()
        frame = pd.DataFrame(matrix.toarray(), index, names)
        name, model = next((name, model) for name, model in models.items() if not model.is_listed)
        if model.other_columns is None or not model.other_columns.shape[1]:
            return frame
        others = model.other_columns.iloc[np.argsort(row_positions[name])].set_axis(index)
        return pd.concat([others.drop(columns=index.name, errors="ignore"), frame], axis=1)

    return ModelScores(names, matrices, index, listed_models, restore)


def _read_model(name: str, scores: Any, labels: Sequence[str]) -> _SingleModel:
    if (listed := None if sparse.issparse(scores) else read_listed_scores(scores)) is not None:
        index = listed.scores.index
        rows = index if has_ids(index) else len(index)
        model = _SingleModel(listed.scores.names, listed.scores.matrix, rows, is_listed=True)
    elif is_named_row(scores) or get_column_names(scores):
        model = _read_table(name, scores, labels)
    else:
        matrix = scores if sparse.issparse(scores) else np.atleast_2d(to_array(scores))
        if matrix.ndim != 2 or matrix.shape[1] != len(labels) or matrix.dtype.kind not in "biuf":
            raise EntailError(
                f'The model "{name}" must be numbers of shape (rows, {len(labels)}), got '
                f"{matrix.dtype} of shape {matrix.shape}. To score only some labels, pass a table."
            )
        is_listed = sparse.issparse(matrix)
        cells = sparse.csr_array(matrix) if is_listed else _store_all_cells(matrix)
        model = _SingleModel(tuple(labels), cells, matrix.shape[0], is_listed=is_listed)
    matrix = model.matrix.astype(np.float64)
    if len(invalid := np.flatnonzero(~np.isfinite(matrix.data))):
        row = int(np.searchsorted(matrix.indptr, invalid[0], "right")) - 1
        row_id = None if isinstance(model.row_ids, int) else model.row_ids[row]
        raise EntailError(
            f'The model "{name}": {format_row(row, row_id)}, column '
            f'"{model.names[matrix.indices[invalid[0]]]}" holds {matrix.data[invalid[0]]}. Give a '
            "finite score or, for rows that score only some labels, sparse scores."
        )
    return model._replace(matrix=matrix)


def _read_table(name: str, scores: Any, labels: Sequence[str]) -> _SingleModel:
    """A column holds scores if it is a label, or if it holds floats."""
    table = pd.DataFrame([dict(scores)]) if is_named_row(scores) else to_pandas(scores)
    header = list(map(str, table.columns))
    is_score = np.array([dtype.kind == "f" for dtype in table.dtypes])
    is_score[list(match_names(labels, header, f'The model "{name}"').values())] = True
    try:
        values = table.loc[:, is_score].to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise EntailError(
            f'The model "{name}" has a score that is not a number: {error}.'
        ) from None
    is_records = isinstance(scores, list | tuple)  # in which a missing key is an absent score
    matrix = from_dense_with_nan(values) if is_records else _store_all_cells(values)
    rows = table.index if isinstance(scores, pd.DataFrame) else len(table)
    names = tuple(header[column] for column in np.flatnonzero(is_score))
    return _SingleModel(names, matrix, rows, table.loc[:, ~is_score], matrix.nnz < values.size)


def _store_all_cells(values: np.ndarray) -> sparse.csr_array:
    row_count, column_count = values.shape
    columns = np.tile(np.arange(column_count), row_count)
    offsets = column_count * np.arange(row_count + 1)
    return sparse.csr_array((values.ravel(), columns, offsets), values.shape)


def _use_shared_id_column(models: dict[str, _SingleModel]) -> dict[str, _SingleModel]:
    """Give a table with no ids in its index those of a column that another model has too."""

    def get_id_names(model: _SingleModel) -> list[Any]:
        if has_ids(model.row_ids):
            return [getattr(model.row_ids, "name", None)]
        columns = {} if model.other_columns is None else model.other_columns
        return [name for name, column in columns.items() if column.is_unique]

    candidates = [name for model in models.values() for name in get_id_names(model)]
    updated = {}
    for name, model in models.items():
        shared = [each for each in get_id_names(model) if candidates.count(each) > 1]
        if shared and not has_ids(model.row_ids) and model.other_columns is not None:
            model = model._replace(row_ids=pd.Index(model.other_columns[shared[0]]))
        updated[name] = model
    return updated


def _align_models(models: dict[str, _SingleModel]) -> tuple[pd.Index, dict[str, np.ndarray]]:
    """Return the ids of all rows, and the position among them of each model's rows.

    A listed model may omit rows, if all models have ids.
    """
    # The reference is a model that lists every row, and has ids if any such model does.
    reference_name = min(
        models, key=lambda x: (models[x].is_listed, not has_ids(models[x].row_ids))
    )
    rows = models[reference_name].row_ids
    all_have_ids = all(has_ids(model.row_ids) for model in models.values())
    if all_have_ids and models[reference_name].is_listed:
        for name, model in models.items():
            ids: Any = model.row_ids
            rows = pd.Index(rows).append(
                ids[find_rows(ids, pd.Index(rows), f'the model "{name}"') < 0]
            )
    positions = {}
    for name, model in models.items():
        owners = f'the model "{name}"', f'the model "{reference_name}"'
        validate_row_ids(model.row_ids, rows, owners)
        order = align_rows(
            model.row_ids, rows, owners, allow_extra_rows=model.is_listed and all_have_ids
        )
        positions[name] = np.arange(count_rows(rows))[order]
    return pd.RangeIndex(rows) if isinstance(rows, int) else rows, positions
