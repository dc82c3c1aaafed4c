"""What a cell says about its label, and the labels that a file states."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.data.labels import BOOLEAN_STRINGS, LabelMatrix
from entail_logic.tables.cells import Cells, is_numeric_type, to_floats, to_trimmed_text
from entail_logic.tables.table import Chunk, Column
from entail_logic.utils.errors import EntailError, LimitError
from entail_logic.utils.names import normalize_tag

type CellValues = str | float | Iterable[str | float] | None
type Codes = NDArray[np.int8]

# The codes of cells. The negative ones are errors unless an option explains them.
NO, YES, UNKNOWN, EMPTY, INVALID = 0, 1, 2, -1, -2
MAX_UNLISTED_CELLS = 200_000_000
_DEFAULT_WORDS = {"": EMPTY, "y": YES, "n": NO, "x": YES, **BOOLEAN_STRINGS}


@dataclass(frozen=True)
class LabelValueMap:
    """The codes that the options assign, beyond the usual words for yes and no."""

    words: Mapping[str, int] = field(default_factory=dict)  # in lower case
    empty: int = EMPTY
    unlisted: int = NO  # for a label that a row's tags do not name

    @classmethod
    def from_options(
        cls, positive: CellValues, negative: CellValues, unknown: CellValues, empty_as_zero: bool
    ) -> LabelValueMap:
        words = {"empty": NO} if empty_as_zero else {}
        for code, values in ((YES, positive), (NO, negative), (UNKNOWN, unknown)):
            items = [values] if isinstance(values, str | int | float) else values or ()
            for word in (word for item in items for word in str(item).split(",")):
                if words.setdefault(word.strip().lower() or "empty", code) != code:
                    raise EntailError(f'The options give "{word}" two meanings. Keep one.')
        if words.get("unlisted") == YES:
            raise EntailError("Unlisted labels can be negative or unknown, but not positive.")
        empty, unlisted = words.pop("empty", EMPTY), words.pop("unlisted", NO)
        return cls(words, empty, unlisted)

    def encode(self, cells: Cells) -> Codes:
        """Return each cell's code, with EMPTY for every empty one. Numbers match by value."""
        if cells.type == pa.int8() and not (cells.null_count or self.words):
            values = cells.to_numpy()  # the usual case: `load_table` stores 0 and 1 like this
            return np.where(values.view(np.uint8) <= YES, values, np.int8(INVALID))
        if is_numeric_type(cells.type):
            return self.encode_numbers(to_floats(cells))
        encoded = pc.utf8_lower(to_trimmed_text(cells)).combine_chunks().dictionary_encode()
        distinct = pa.chunked_array([encoded.dictionary])
        codes = self.encode_numbers(to_floats(distinct))
        codes[codes == EMPTY] = INVALID
        words = {**_DEFAULT_WORDS, **self.words}
        indices = pc.index_in(distinct, pa.array(words)).fill_null(-1).to_numpy()
        codes = np.where(indices < 0, codes, np.array(list(words.values()), np.int8)[indices])
        return codes[encoded.indices.to_numpy()]

    def encode_numbers(self, numbers: NDArray[np.float64]) -> Codes:
        codes = np.where(numbers == 0, np.int8(NO), np.int8(INVALID))
        codes[numbers == 1], codes[np.isnan(numbers)] = YES, EMPTY
        for word, code in self.words.items():
            codes[numbers == to_floats(pa.chunked_array([[word]]))[0]] = code
        return codes

    def decode(self, rows: Chunk, column: Column, cells: Cells | None = None) -> Codes:
        """Return YES, NO or UNKNOWN for each cell of a column, or raise for the first other one."""
        cells = rows.get_cells(column) if cells is None else cells
        codes = self.encode(cells)
        codes[codes == EMPTY] = self.empty
        is_error = codes == (INVALID if INVALID in codes else EMPTY)
        if is_error.any():
            row = int(is_error.argmax())
            text = to_trimmed_text(cells[row : row + 1])[0].as_py() if codes[row] == INVALID else ""
            raise create_cell_error(rows.format_location(row, column), text[:40])
        return codes


def create_cell_error(location: str, text: str) -> EntailError:
    """Return the error for a label's cell that is empty or has no known meaning."""
    other_column = "If the column is not a label, name the labels with labels= or tags=."
    if not text:
        return EntailError(
            f"{location} is empty. Fill it in, or pass empty_as_zero=True if empty means no, or "
            f'unknown="empty" if it means unknown. {other_column}'
        )
    number = to_floats(pa.chunked_array([[text]]))[0]
    literal = f"{number:g}" if np.isfinite(number) else f'"{text}"'
    hint = " If it is a model's score, the file is for probabilities=." if 0 < number < 1 else ""
    return EntailError(
        f'{location} is "{text}", but a label is 0 or 1, true or false, or yes or no. Correct the '
        f"cell, or say what it means with unknown={literal}, negative= or positive=. "
        f"{other_column}{hint}"
    )


@dataclass(frozen=True)
class LabelCells:
    """The cells that a file states, in coordinate form.

    Any other cell is NO or, in a row that `is_incomplete`, UNKNOWN.
    """

    names: tuple[str, ...]
    rows: NDArray[np.integer]
    columns: NDArray[np.integer]
    codes: Codes
    is_incomplete: NDArray[np.bool_]

    @classmethod
    def from_columns(cls, names: Sequence[str], columns: Iterable[Codes]) -> LabelCells:
        """Build from the codes of each label in every row."""
        rows, codes = [], []
        for column_codes in columns:
            rows.append(np.flatnonzero(column_codes).astype(np.int32))
            codes.append(column_codes[rows[-1]])
        labels = np.repeat(np.arange(len(names), dtype=np.int32), list(map(len, rows)))
        is_incomplete = np.zeros(len(column_codes), bool)
        return cls(tuple(names), np.concatenate(rows), labels, np.concatenate(codes), is_incomplete)

    @classmethod
    def from_positives(
        cls, names: Sequence[str], rows: object, columns: object, is_incomplete: NDArray[np.bool_]
    ) -> LabelCells:
        """Build from the row and column of each cell that is YES."""
        indices = np.asarray(rows, np.int64), np.asarray(columns, np.int64)
        return cls(tuple(names), *indices, np.full(len(indices[0]), YES, np.int8), is_incomplete)

    @classmethod
    def concatenate(cls, parts: Sequence[LabelCells], names: Sequence[str]) -> LabelCells:
        """Stack the rows of `parts`, whose labels are all among `names`."""
        offsets = np.cumsum([0, *(len(part.is_incomplete) for part in parts)]).tolist()
        return cls(
            tuple(names),
            np.concatenate([p.rows + offset for p, offset in zip(parts, offsets, strict=False)]),
            np.concatenate([part.rename({}, names).columns for part in parts]),
            np.concatenate([part.codes for part in parts]),
            np.concatenate([part.is_incomplete for part in parts]),
        )

    def rename(self, new_names: Mapping[str, str], order: Sequence[str]) -> LabelCells:
        """Rename labels, possibly several to one name, and arrange the columns in `order`."""
        positions = {name: position for position, name in enumerate(order)}
        columns = np.array([positions[new_names.get(name, name)] for name in self.names], np.int32)
        return replace(self, names=tuple(order), columns=columns[self.columns])

    def select(self, *codes: int) -> sparse.csr_array:
        """Return a boolean matrix of the cells that have one of these codes."""
        mask = np.isin(self.codes, codes)
        coordinates = self.rows[mask], self.columns[mask]
        return sparse.csr_array(
            (mask[mask], coordinates), (len(self.is_incomplete), len(self.names))
        )

    def find_spelling_variants(self, distinct_names: Collection[str]) -> dict[str, str]:
        """Map tags such as "Sea" and "sea." to their most frequent spelling.

        Spellings stay apart if one row has two of them, or if `distinct_names` has two.
        """
        keys = list(map(normalize_tag, self.names))
        groups, unique_keys = pd.factorize(np.array(keys, object))
        if len(unique_keys) == len(keys):
            return {}
        rows, columns = self.select(YES, NO, UNKNOWN).nonzero()
        cells, counts = np.unique(rows * np.int64(len(keys)) + groups[columns], return_counts=True)
        apart = {*unique_keys[cells[counts > 1] % len(keys)]}
        apart |= {k for k, n in Counter(map(normalize_tag, set(distinct_names))).items() if n > 1}
        preferred: dict[str, str] = {}
        for column in np.argsort(-np.bincount(columns, minlength=len(keys)), kind="stable"):
            preferred.setdefault(keys[column], self.names[column])
        pairs = zip(self.names, keys, strict=True)
        return {n: preferred[key] for n, key in pairs if key not in apart and n != preferred[key]}

    def to_label_matrix(self, index: pd.Index) -> LabelMatrix:
        unlisted_count = int(self.is_incomplete.sum()) * len(self.names)
        if unlisted_count > MAX_UNLISTED_CELLS:
            raise LimitError(
                f"{unlisted_count:,} cells would be unknown, and the limit is "
                f"{MAX_UNLISTED_CELLS:,}. Keep fewer rows or labels, or let unlisted mean no."
            )
        all_labels = sparse.csr_array(np.ones((1, len(self.names)), bool))
        unknown = self.select(UNKNOWN) + sparse.csr_array(self.is_incomplete[:, None]) @ all_labels
        unknown = (unknown > self.select(YES, NO)).astype(np.int32) if unknown.nnz else unknown
        ones = self.select(YES).astype(np.int32)
        return LabelMatrix(self.names, ones, index, unknown if unknown.nnz else None)
