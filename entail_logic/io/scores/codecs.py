"""Decoding chunks of scores into arrays, and encoding results back into the same shape."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit

from entail_logic.data.alignment import match_names
from entail_logic.data.scores import SparseScores
from entail_logic.io.scores.layout import SHAPES, ScoreLayout, ScoreOptions
from entail_logic.tables.cells import (
    Cells,
    to_floats,
    to_text,
    to_trimmed_text,
)
from entail_logic.tables.table import Chunk, Column, Table
from entail_logic.utils.errors import EntailError, format_names, format_suggestion
from entail_logic.utils.names import normalize_tag

type Scores = NDArray[Any] | SparseScores
type ExtraColumns = Mapping[str, NDArray[Any]]  # further results, with one value per row

_MIN_SCORES_TO_CHECK_SCALE = 40


class Pairs(NamedTuple):
    """The labels and scores that a chunk lists, row after row: long form, whatever the shape."""

    offsets: NDArray[np.integer]  # where each row starts, and then the number of pairs
    names: list[str]  # the distinct labels, as written
    name_indices: NDArray[np.integer]
    scores: NDArray[np.float64]  # NaN for a null, which is absent
    format_location: Callable[[int], str]

    @property
    def rows(self) -> NDArray[np.intp]:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


class DecodedChunk(NamedTuple):
    """A chunk and its probabilities, with a column for each selected label."""

    chunk: Chunk
    scores: Scores
    pairs: Any = None  # of a listed shape


@dataclass(frozen=True)
class ScoreFile(ABC):
    """An open file of scores. Call `select`, and then `decode` and `encode` on each chunk."""

    table: Table
    layout: ScoreLayout
    options: ScoreOptions
    names: tuple[str, ...] = ()  # the labels that the file may score, as it spells them
    labels: tuple[str, ...] = ()  # the selected ones
    positions: tuple[int, ...] = ()  # of each of `names` in `labels`, or -1

    @abstractmethod
    def select(self, labels: Sequence[str], leaks: Sequence[str] = (), hint: str = "") -> Self:
        """Choose the labels and leaks to read. `hint` ends the error for a missing label."""

    @abstractmethod
    def decode(self, chunk: Chunk) -> DecodedChunk: ...

    @abstractmethod
    def encode(self, decoded: DecodedChunk, result: Scores, extra: ExtraColumns) -> Chunk:
        """Put the `result` where the scores were."""

    @abstractmethod
    def list_row_columns(self) -> list[Column]:
        """Return the columns that describe whole rows and hold no selected score."""

    def list_unselected_names(self) -> list[str]:
        return [name for name, index in zip(self.names, self.positions, strict=True) if index < 0]

    def read_chunks(self) -> Iterator[Chunk]:
        """Yield chunks that never split a row of scores."""
        return self.table.read_chunks()

    def get_rows(self, chunk: Chunk) -> Chunk:
        """Return one line of the chunk for each row of scores."""
        return chunk

    def count_rows(self, chunk: Chunk) -> int:
        return len(self.get_rows(chunk))

    def read_all(self) -> Iterator[tuple[Scores, Mapping[Column, Cells]]]:
        """Yield the scores of each chunk, and the cells of its row columns."""
        for chunk in self.read_chunks():
            yield self.decode(chunk).scores, self.read_row_cells(chunk)

    def read_row_cells(self, chunk: Chunk) -> dict[Column, Cells]:
        rows, columns = self.get_rows(chunk), [*self.list_row_columns(), *self.layout.id_columns]
        return {column: rows.get_cells(column) for column in columns}

    def split_parts(self) -> list[Self]:
        """Return a file for each part of a directory."""
        return [replace(self, table=part) for part in self.table.parts.values()]

    def _convert_scores(
        self, columns: Mapping[Column, Cells], format_location: Callable[[int, Column], str]
    ) -> NDArray[np.float64]:
        """Return checked probabilities of shape (rows, columns)."""
        scores = np.empty((len(columns), max(map(len, columns.values()), default=0)))
        for values, (column, cells) in zip(scores, columns.items(), strict=True):
            values[:] = to_floats(cells)
            if self.options.percent and np.isnan(values).any():
                values[:] = to_floats(pc.utf8_rtrim(to_trimmed_text(cells), "%"))
            # A worksheet stores 0.9 in a cell that displays 90%.
            if self.options.percent and column.position not in self.table.percent_positions:
                values /= 100
        scores = expit(scores) if self.options.logits else scores
        if scores.size and not (scores.min() >= 0 and scores.max() <= 1):
            is_invalid = ~((scores.T >= 0) & (scores.T <= 1))
            row, index = divmod(int(is_invalid.argmax()), len(columns))
            column = list(columns)[index]
            text = to_trimmed_text(columns[column][row : row + 1])[0].as_py()
            is_outlier = len(is_invalid) > 2 and is_invalid.any(axis=1).sum() == 1
            problem = self._describe_invalid_score(text, scores[index, row], scores, is_outlier)
            raise EntailError(f"{format_location(row, column)} {problem}")
        return scores.T

    def _describe_invalid_score(
        self, text: str, value: float, scores: NDArray[np.float64], is_outlier: bool
    ) -> str:
        if not text:
            return (
                "is empty. Give it a score: a label is absent only where it is not listed. Leave "
                "out lines that are not scores with skip_rows= or where=."
            )
        if text.endswith("%") and not self.options.percent:
            return f'is "{text[:40]}", a percentage. To convert percentages, pass percent=True.'
        if np.isnan(value):
            return f'is "{text[:40]}", which is not a number. Correct the cell or remove the row.'
        if self.options.percent:
            return f'is "{text[:40]}", but a percentage is between 0 and 100.'
        hint = "Divide scores such as counts of votes by their total."
        if is_outlier:
            hint = "Correct that row, or pass logits=True or percent=True if all scores are such."
        elif np.nanmin(scores) < 0:
            hint = "These look like logits: to convert them, pass logits=True."
        elif np.nanmax(scores) <= 100:
            hint = "These look like percentages: to convert them, pass percent=True."
        return f'is "{text[:40]}", but a probability is between 0 and 1. {hint}'

    def _validate_scale(self, blocks: Iterable[NDArray[np.float64]]) -> None:
        """Refuse to convert what were probabilities already. The first block usually decides."""
        if not (self.options.logits or self.options.percent):
            return
        # The range to which the conversion maps numbers between 0 and 1.
        option, low, high = (
            ("logits", 0.5, 0.73106) if self.options.logits else ("percent", 0, 0.01)
        )
        score_count = 0
        for block in blocks:
            if ((block < low) | (block > high)).any():
                return
            score_count += block.size
        if score_count >= _MIN_SCORES_TO_CHECK_SCALE:
            raise EntailError(
                f"All {score_count:,} scores in {self.table.name} lie between 0 and 1, so they are "
                f"probabilities already. Leave out {option}=True."
            )


@dataclass(frozen=True)
class WideFile(ScoreFile):
    """Scores with a column for each label."""

    columns: tuple[Column, ...] = ()  # of `labels`

    def select(self, labels: Sequence[str], leaks: Sequence[str] = (), hint: str = "") -> Self:
        indices = match_names([*labels, *leaks], self.names, self.table.name)
        expected = list(labels)
        if indices.keys().isdisjoint(labels):
            hint = SHAPES
        elif indices.keys() >= set(labels) and not indices.keys().isdisjoint(leaks):
            expected, hint = [*labels, *leaks], "Give a probability for every leak, or for none."
        if missing := [name for name in expected if name not in indices]:
            unused = set(self.names).difference(self.names[index] for index in indices.values())
            raise EntailError(
                f"{self.table.name} has no column "
                f"{format_names([self.layout.prefix + name for name in missing])}."
                f"{format_suggestion(missing[0], unused)} Its columns are "
                f"{format_names(self.table.column_names)}. {hint}"
            )
        candidates = list(self.layout.candidates)
        positions = {index: position for position, index in enumerate(indices.values())}
        file = replace(
            self,
            labels=tuple(indices),
            positions=tuple(positions.get(index, -1) for index in range(len(candidates))),
            columns=tuple(candidates[index] for index in indices.values()),
        )
        self._validate_scale(np.asarray(file.decode(chunk).scores) for chunk in self.read_chunks())
        return file

    def decode(self, chunk: Chunk) -> DecodedChunk:
        cells = {column: chunk.get_cells(column) for column in self.columns}
        return DecodedChunk(chunk, self._convert_scores(cells, chunk.format_location))

    def encode(self, decoded: DecodedChunk, result: Scores, extra: ExtraColumns) -> Chunk:
        arrays = map(pa.array, np.ascontiguousarray(np.asarray(result).T))
        replaced = dict(zip(self.columns, arrays, strict=False))
        leaks = self.columns[len(replaced) :]  # about which a label set says nothing
        return decoded.chunk.update(replaced, to_arrays(extra), leaks)

    def list_row_columns(self) -> list[Column]:
        return sorted(set(self.table.columns).difference(self.columns))


@dataclass(frozen=True)
class ListedFile(ScoreFile):
    """Scores that come as pairs of label and score, so that a row may leave labels out."""

    # What `scan` decoded, if it was asked to keep that for `read_all`.
    scanned: Sequence[tuple[Pairs, Mapping[Column, Cells]]] = ()

    @abstractmethod
    def scan(self, keeps_pairs: bool) -> Self:
        """Check every pair of the file, and collect the `names` that it lists."""

    @abstractmethod
    def _read_pairs(self, chunk: Chunk) -> Pairs: ...

    def select(self, labels: Sequence[str], leaks: Sequence[str] = (), hint: str = "") -> Self:
        exact = {label: position for position, label in enumerate(labels)}
        loose = defaultdict(list)
        for position, label in enumerate(labels):
            loose[normalize_tag(label)].append(position)
        positions = []
        for name in self.names:  # two spellings may be one label
            matches = [exact[name]] if name in exact else loose.get(normalize_tag(name), [-1])
            if len(matches) > 1:
                raise EntailError(
                    f'{self.table.name}: "{name}" could be any of '
                    f"{format_names([labels[i] for i in matches])}. "
                    "Spell it exactly as one of them."
                )
            positions += matches
        if positions and max(positions) < 0:
            raise EntailError(
                f"{self.table.name} scores {format_names(self.names, 3)}, and none of the labels "
                f"{format_names(labels, 3)}. Use the same names in both."
            )
        return replace(self, labels=tuple(labels), positions=tuple(positions))

    def decode(self, chunk: Chunk) -> DecodedChunk:
        pairs = self._read_pairs(chunk)
        return DecodedChunk(chunk, self._build_matrix(pairs), pairs)

    def read_all(self) -> Iterator[tuple[Scores, Mapping[Column, Cells]]]:
        if not self.scanned:
            return super().read_all()
        return ((self._build_matrix(pairs), cells) for pairs, cells in self.scanned)

    def _collect_names(self, all_pairs: Iterable[Pairs]) -> tuple[str, ...]:
        names: dict[str, None] = {}
        blocks = (names.update(dict.fromkeys(pairs.names)) or pairs.scores for pairs in all_pairs)
        self._validate_scale(blocks)
        for _ in blocks:  # the check may have stopped early
            pass
        return tuple(names)

    def _build_pairs(
        self, offsets: Any, labels: Cells, scores: Cells, format_location: Callable[[int], str]
    ) -> Pairs:
        encoded = to_text(labels).combine_chunks().dictionary_encode(null_encoding="encode")
        names = to_trimmed_text(pa.chunked_array([encoded.dictionary])).to_pylist()
        indices = encoded.indices.to_numpy()
        values = self._convert_scores(
            {self.layout.scores: scores}, lambda pair, _: format_location(pair)
        )
        if "" in names:
            location = format_location(int(np.argmax(indices == names.index(""))))
            raise EntailError(f"{location} has a score but no label. Give it one.")
        return Pairs(offsets, names, indices, values[:, 0], format_location)

    def _get_columns(self, pairs: Pairs) -> NDArray[np.intp]:
        """Return the position of each pair's label in `labels`, or -1."""
        positions = dict(zip(self.names, self.positions, strict=True))
        return np.array([positions[name] for name in pairs.names], np.intp)[pairs.name_indices]

    def _build_matrix(self, pairs: Pairs) -> SparseScores:
        columns, row_count = self._get_columns(pairs), len(pairs.offsets) - 1
        kept = np.flatnonzero((columns >= 0) & ~np.isnan(pairs.scores))
        stored = pairs.scores[kept], columns[kept], np.searchsorted(kept, pairs.offsets)
        matrix = sparse.csr_array(stored, (row_count, len(self.labels)))
        matrix.sort_indices()
        if not matrix.has_canonical_format:  # a row repeats a label
            keys = pairs.rows[kept] * len(self.labels) + columns[kept]
            order = np.lexsort((-pairs.scores[kept], keys))
            is_first = np.diff(keys[order], prepend=-1) > 0
            self._report_repeated_pair(pairs, kept[order[is_first.argmin()]])
            kept = kept[order[is_first]]
            cells = pairs.scores[kept], (pairs.rows[kept], columns[kept])
            matrix = sparse.csr_array(cells, matrix.shape)
        return SparseScores(self.labels, matrix, pd.RangeIndex(row_count))

    def _report_repeated_pair(self, pairs: Pairs, pair: int) -> None:
        raise EntailError(
            f"{pairs.format_location(pair)} gives "
            f'"{pairs.names[pairs.name_indices[pair]]}" a second '
            "score in its row. Keep one, select one model's lines with where=, or name more id "
            "columns with id_column=."
        )

    def _merge_result(
        self, pairs: Pairs, result: SparseScores
    ) -> tuple[NDArray[np.intp], NDArray[np.float64], list[str]]:
        """Return the row and result of each pair, then of each added label; and those labels."""
        matrix, columns, rows = result.matrix.sorted_indices(), self._get_columns(pairs), pairs.rows
        result_rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        result_keys = np.append(
            result_rows * len(self.labels) + matrix.indices, np.iinfo(np.int64).max
        )
        keys = np.where(columns < 0, -1, rows * len(self.labels) + columns)
        cells = np.searchsorted(result_keys, keys)
        has_result = result_keys[cells] == keys
        scores = pairs.scores.copy()
        if matrix.dtype.kind != "f":  # the decision for a label under no rule
            scores = np.where(np.isnan(scores), np.nan, scores > 0.5)
        scores[has_result] = matrix.data[cells[has_result]]
        is_added = np.ones(matrix.nnz, bool)
        is_added[cells[has_result]] = False
        names = self._spell_labels()[matrix.indices[is_added]].tolist()
        return (
            np.append(rows, result_rows[is_added]),
            np.append(scores, matrix.data[is_added]),
            names,
        )

    def _spell_labels(self) -> NDArray[np.object_]:
        """Return `labels` as the file spells them, where it names them at all."""
        spellings = np.array([*self.labels, ""], object)
        spellings[np.array(self.positions[::-1], np.intp)] = self.names[::-1]
        return spellings[:-1]


def to_arrays(columns: ExtraColumns) -> dict[str, pa.Array]:
    return {name: pa.array(values) for name, values in columns.items()}
