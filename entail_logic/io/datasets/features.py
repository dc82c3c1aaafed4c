"""The columns beside the labels, as a matrix that scikit-learn takes."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.data.containers import get_min_category_count
from entail_logic.io.datasets.values import LabelValueMap
from entail_logic.tables.cells import (
    MISSING_WORDS,
    Cells,
    concatenate_cells,
    is_numeric_type,
    to_floats,
    to_trimmed_text,
)
from entail_logic.utils.errors import EntailError, format_names, format_suggestion
from entail_logic.utils.names import normalize_name

log = logging.getLogger(__name__)

type Matrix = NDArray[np.float64] | sparse.csr_matrix

MAX_CATEGORIES = 100
_MAX_SPARSE_DENSITY = 0.25
_THOUSANDS_PATTERN = r"^[+-]?[1-9]\d{0,2},\d{3}$"


@dataclass(frozen=True)
class RawFeatures:
    """What a file holds beside its labels or scores: ids, columns of cells, and sparse numbers."""

    origin: str  # the file's name
    row_count: int
    cells: Mapping[str, Cells]
    ids: pd.Index | None = None
    id_names: Collection[str] = ()  # the columns among `cells` that are never chosen as features
    sparse_names: Sequence[str] = ()
    sparse_values: sparse.csr_array | None = None
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)  # as ARFF declares them

    @property
    def column_names(self) -> list[str]:
        return [name for name in (*self.sparse_names, *self.cells) if name not in self.id_names]

    def select_sparse(self, names: Sequence[str]) -> sparse.csr_array:
        assert self.sparse_values is not None
        positions = {name: position for position, name in enumerate(self.sparse_names)}
        return self.sparse_values[:, [positions[name] for name in names]]


def concatenate_features(parts: Sequence[RawFeatures]) -> RawFeatures:
    """Stack the rows of the files of a data set."""
    first, *others = parts
    for part in others:
        if differences := set(first.column_names) ^ set(part.column_names):
            raise EntailError(
                f"{first.origin} and {part.origin} differ in the column "
                f"{format_names(sorted(differences))}. "
                "The parts of a data set need the same columns."
            )
    if not others:
        return first
    names = [name for name in first.cells if all(name in part.cells for part in others)]
    ids = [part.ids for part in parts if part.ids is not None]
    return replace(
        first,
        origin=", ".join(part.origin for part in parts),
        row_count=sum(part.row_count for part in parts),
        cells={name: concatenate_cells([part.cells[name] for part in parts]) for name in names},
        ids=ids[0].append(ids[1:]).rename(ids[0].name) if len(ids) == len(parts) else None,
        sparse_values=None
        if first.sparse_values is None
        else sparse.vstack([part.select_sparse(first.sparse_names) for part in parts], "csr"),
    )


def choose_features(raw: RawFeatures) -> tuple[str, ...]:
    """Name a feature for each numeric column and each common category, and none for free text."""
    names, unused = list(raw.sparse_names), []
    for name in raw.column_names[len(names) :]:
        values, is_invalid = _parse_numbers(raw.cells[name])
        if name not in raw.categories and np.count_nonzero(~np.isnan(values)) > is_invalid.sum():
            names.append(name)
        elif categories := _list_common_categories(raw.cells[name], raw.categories.get(name)):
            names += [f"{name}={category}" for category in categories]
        else:
            unused.append(name)
    if unused:
        message = "%s: not features, being free text, rare values or empty: %s."
        log.info(message, raw.origin, format_names(unused))
    return tuple(names)


def build_feature_matrix(raw: RawFeatures, names: Sequence[str]) -> Matrix:
    """Return these features in this order: sparse if the file is, unless a value is missing."""
    sparse_names = set(raw.sparse_names)
    sparse_positions = [index for index, name in enumerate(names) if name in sparse_names]
    dense_positions = [index for index, name in enumerate(names) if name not in sparse_names]
    cells = {**{normalize_name(name): column for name, column in raw.cells.items()}, **raw.cells}
    dense = np.empty((raw.row_count, len(dense_positions)))
    for column, position in enumerate(dense_positions):
        dense[:, column] = _build_feature(raw, cells, names[position])
    if not sparse_positions:
        return dense

    matrix = raw.select_sparse([names[position] for position in sparse_positions])
    if dense_positions:
        order = np.argsort(sparse_positions + dense_positions)
        matrix = sparse.hstack([matrix, dense], "csr")[:, order]
    if matrix.nnz > _MAX_SPARSE_DENSITY * raw.row_count * len(names) or np.isnan(matrix.data).any():
        return matrix.toarray()
    matrix.sort_indices()
    # Built from its arrays, a csr_matrix gets the 32-bit indices that decision trees require.
    return sparse.csr_matrix((matrix.data, matrix.indices, matrix.indptr), matrix.shape)


def _build_feature(raw: RawFeatures, cells: Mapping[str, Cells], name: str) -> NDArray[np.float64]:
    """Return a numeric column, or the indicator of a category named like "colour=red"."""
    splits = [index for index, character in enumerate(name) if character == "="]
    for split in [len(name), *reversed(splits)]:
        column = cells.get(name[:split], cells.get(normalize_name(name[:split])))
        if column is not None and split < len(name):
            return pc.equal(to_trimmed_text(column), name[split + 1 :]).to_numpy()
        if column is not None:
            return _read_numbers(column, raw.origin, name)
    suggestion = format_suggestion(name, raw.column_names)
    raise EntailError(f'{raw.origin} lacks the feature "{name}".{suggestion}')


def _read_numbers(cells: Cells, origin: str, name: str) -> NDArray[np.float64]:
    values, is_invalid = _parse_numbers(cells)
    hint = "Write a number, or leave the cell empty if it is unknown."
    if not is_invalid.any() and cells.type == pa.string():
        has_comma = pc.match_substring(cells, ",").fill_null(False).to_numpy()
        if has_comma.any() and (
            pc.any(pc.match_substring(cells, ".")).as_py()
            or pc.all(pc.match_substring_regex(cells.filter(has_comma), _THOUSANDS_PATTERN)).as_py()
        ):
            is_invalid = has_comma
            hint = "Its comma may mark decimals or thousands: write 1234.5, with a point."
    if np.any(is_invalid):
        row = int(np.argmax(is_invalid))
        raise EntailError(f'{origin}, data row {row + 1}: "{name}" is "{cells[row]}". {hint}')
    return values


def _parse_numbers(cells: Cells) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the values, with NaN where missing, and which cells are not numbers or missing."""
    values = to_floats(cells)
    if is_numeric_type(cells.type) or not np.isnan(values).any():
        return values, np.isinf(values)
    missing_words = pa.array(["", "?", *MISSING_WORDS])
    is_missing = pc.is_in(pc.utf8_lower(to_trimmed_text(cells)), missing_words).to_numpy()
    is_text = np.isnan(values) & ~is_missing
    if is_text.any() and ((codes := LabelValueMap().encode(cells))[is_text] >= 0).all():
        return np.where(is_text, codes, values), np.isinf(values)  # words for yes and no
    return values, is_text | np.isinf(values)


def _list_common_categories(cells: Cells, declared: Sequence[str] | None) -> list[str]:
    values, counts = to_trimmed_text(cells).value_counts().flatten()
    if not declared and len(values.filter(pc.not_equal(values, ""))) > MAX_CATEGORIES:
        return []
    is_common = counts.to_numpy() >= get_min_category_count(len(cells))
    common = set(values.filter(is_common).to_pylist()) - {""}
    return [value for value in declared or sorted(common) if value in common]
