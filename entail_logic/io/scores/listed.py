"""The listed shapes: long form, and objects or lists in each row."""

import json
import logging
import pickle
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from entail_logic.io.scores.codecs import DecodedChunk, ExtraColumns, ListedFile, Pairs, to_arrays
from entail_logic.tables.cells import (
    build_cells,
    concatenate_cells,
    is_list_type,
    resolve_path,
    to_text,
)
from entail_logic.tables.roles import format_id_name, read_ids
from entail_logic.tables.table import Chunk, Column
from entail_logic.utils.errors import EntailError, EntailWarning

log = logging.getLogger(__name__)

MAX_LINES_IN_MEMORY = 200_000  # while grouping the scattered lines of long form by id


@dataclass(frozen=True)
class LongFile(ListedFile):
    """Scores with a line for each id and label. A row is all the lines with one id."""

    ids: pa.Array = None  # the distinct ids, in order of first occurrence
    line_count: int = 0
    is_scattered: bool = False  # the lines of some id are not consecutive

    def scan(self, keeps_pairs: bool = False) -> Self:
        id_pieces, line_count, run_count, last_id = [pa.array([], pa.string())], 0, 0, None

        def read_all_pairs() -> Iterator[Pairs]:
            nonlocal line_count, run_count, last_id
            for chunk in filter(len, self.table.read_chunks()):
                pairs = self._read_pairs(chunk)
                ids = read_ids(chunk, self.layout.id_columns).take(pairs.offsets[:-1])
                if (index := pc.index(ids, "").as_py()) >= 0:
                    location = chunk.format_location(
                        pairs.offsets[index], self.layout.id_columns[0]
                    )
                    raise EntailError(f"{location} is empty. Give it its id.")
                line_count += len(chunk)
                run_count += len(ids) - (ids[0] == last_id)
                last_id = ids[-1]
                id_pieces.append(ids.unique())
                if sum(map(len, id_pieces)) > 2 * len(id_pieces[0]):
                    id_pieces[:] = [pa.chunked_array(id_pieces).unique()]
                yield pairs

        names = self._collect_names(read_all_pairs())
        ids = pa.chunked_array(id_pieces).unique()
        is_scattered = run_count > len(ids)
        return replace(self, names=names, ids=ids, line_count=line_count, is_scattered=is_scattered)

    def read_chunks(self) -> Iterator[Chunk]:
        return self._group_lines() if self.is_scattered else self._align_chunks()

    def get_rows(self, chunk: Chunk) -> Chunk:
        return chunk.take(self._find_row_starts(chunk))

    def list_row_columns(self) -> list[Column]:
        return list(self.layout.id_columns)

    def split_parts(self) -> list[Self]:
        parts = [replace(part.scan(), names=self.names) for part in super().split_parts()]
        if sum(len(part.ids) for part in parts) > len(self.ids):
            raise EntailError(
                f'Some "{format_id_name(self.layout.id_columns)}" has lines in more '
                "than one file of "
                f"{self.table.name}, so the files cannot be corrected separately. Write one file, "
                "without scheduler=, or partition the directory by that column."
            )
        return parts

    def encode(self, decoded: DecodedChunk, result: Any, extra: ExtraColumns) -> Chunk:
        chunk, pairs, layout = decoded.chunk, decoded.pairs, self.layout
        if layout.labels.path or layout.scores.path:
            raise EntailError(
                f"{self.table.name}: long form in nested fields cannot be written back."
            )
        rows, scores, added_names = self._merge_result(pairs, result)
        order = np.argsort(rows, kind="stable")  # an id's added lines follow its other lines
        labels = chunk.get_cells(layout.labels)
        if not self._can_hold_labels(labels.type):
            labels = to_text(labels)
        labels = concatenate_cells(
            [labels, build_cells(added_names, pa.string()).cast(labels.type)]
        )
        if added_names:
            lines = np.append(np.arange(len(chunk)), pairs.offsets[rows[len(chunk) :]])
            id_columns = [column.root for column in layout.id_columns]
            chunk = chunk.take(lines[order]).clear_rows(order >= len(chunk), id_columns)
        scores = pa.array(scores[order].astype(result.matrix.dtype))
        appended = to_arrays({name: values[rows[order]] for name, values in extra.items()})
        return chunk.update({layout.labels: labels.take(order), layout.scores: scores}, appended)

    def _can_hold_labels(self, data_type: pa.DataType) -> bool:
        if pa.types.is_integer(data_type):
            return all(label.isdecimal() and label == str(int(label)) for label in self.labels)
        return bool(pa.types.is_large_string(data_type))

    def _read_pairs(self, chunk: Chunk) -> Pairs:
        return self._build_pairs(
            np.append(self._find_row_starts(chunk), len(chunk)),
            chunk.get_cells(self.layout.labels),
            chunk.get_cells(self.layout.scores),
            lambda line: chunk.format_location(line, self.layout.scores),
        )

    def _report_repeated_pair(self, pairs: Pairs, pair: int) -> None:
        # With a further column, such as a model's name, the lines may be about different things.
        if sum(map(bool, self.table.column_names)) > len(self.layout.id_columns) + 2:
            super()._report_repeated_pair(pairs, pair)
        message = f"{self.table.name} repeats some pairs of id and label. The highest score counts."
        warnings.warn(message, EntailWarning, stacklevel=1)

    def _find_row_starts(self, chunk: Chunk) -> NDArray[np.intp]:
        """Return the lines whose id differs from that of the line before."""
        ids = read_ids(chunk, self.layout.id_columns)
        differs = pc.not_equal(ids[1:], ids[:-1]).to_numpy()
        return np.flatnonzero(np.append(True, differs)[: len(ids)])

    def _align_chunks(self) -> Iterator[Chunk]:
        """Move the lines of each chunk's last id to the next chunk, where they may continue."""
        chunks = self.table.read_chunks()
        pending = next(chunks)
        for chunk in chunks:
            if start := self._find_row_starts(pending).max(initial=0):
                yield pending.take(np.arange(start))
                pending = replace(pending.take(np.arange(start, len(pending))), fraction=0)
            pending = pending.concatenate([chunk])
        yield pending

    def _group_lines(self) -> Iterator[Chunk]:
        """Bring the lines of each id together, through a temporary file for each range of ids."""
        log.info("%s: the lines of each id are brought together.", self.table.name)
        bucket_count = min(-(-self.line_count // MAX_LINES_IN_MEMORY), len(self.ids))
        with TemporaryDirectory(prefix="entail-logic-") as directory:
            for chunk in self.table.read_chunks():
                ranks = pc.index_in(read_ids(chunk, self.layout.id_columns), self.ids).to_numpy()
                buckets = ranks.astype(np.int64) * bucket_count // len(self.ids)
                for bucket in np.unique(buckets):
                    lines = np.flatnonzero(buckets == bucket)
                    piece = chunk.take(lines)
                    with Path(directory, str(bucket)).open("ab") as file:
                        pickle.dump(
                            (piece.data, piece.origins, piece.line_numbers, ranks[lines]), file
                        )
            for bucket in range(bucket_count):
                pieces, piece_ranks = [], []
                with Path(directory, str(bucket)).open("rb") as file:
                    while file.peek(1):
                        data, origins, numbers, ranks = pickle.load(file)
                        pieces.append(
                            replace(chunk, data=data, origins=origins, line_numbers=numbers)
                        )
                        piece_ranks.append(ranks)
                order = np.argsort(np.concatenate(piece_ranks), kind="stable")
                grouped = pieces[0].concatenate(pieces[1:]).take(order)
                yield replace(grouped, fraction=1 / bucket_count if chunk.fraction else 0)


@dataclass(frozen=True)
class NestedFile(ListedFile):
    """Scores that each row lists in one or two cells: JSON, Parquet's nested types, or text."""

    is_ranked: bool = False  # each row lists its best label first, and so will its result

    def scan(self, keeps_pairs: bool) -> Self:
        scanned, is_descending = [], True

        def read_all_pairs() -> Iterator[Pairs]:
            nonlocal is_descending
            for chunk in self.table.read_chunks():
                pairs = self._read_pairs(chunk)
                if keeps_pairs:
                    scanned.append((pairs, self.read_row_cells(chunk)))
                elif is_descending:
                    rises = np.flatnonzero(np.diff(pairs.scores) > 0) + 1
                    is_descending = bool(np.isin(rises, pairs.offsets).all())
                yield pairs

        names, sample = self._collect_names(read_all_pairs()), self.table.sample
        if keeps_pairs or not is_descending:
            return replace(self, names=names, scanned=scanned)
        pairs = self._read_pairs(sample)
        orders = {tuple(pairs.name_indices[start:end]) for start, end in pairwise(pairs.offsets)}
        # Another list may run parallel to the labels, and would not follow a new order.
        has_other_list = any(is_list_type(sample.get_type(c)) for c in self.list_row_columns())
        return replace(self, names=names, is_ranked=len(orders) > 1 and not has_other_list)

    def list_row_columns(self) -> list[Column]:
        positions = (self.layout.labels.position, self.layout.scores.position)
        return [column for column in self.table.columns if column.position not in positions]

    def encode(self, decoded: DecodedChunk, result: Any, extra: ExtraColumns) -> Chunk:
        chunk, layout = decoded.chunk, self.layout
        rows, scores, added_names = self._merge_result(decoded.pairs, result)
        entries = list(chain.from_iterable(self._get_containers(chunk, layout.labels)))
        first_label = next(iter(self._get_labels(entries[:1])), None)
        if type(first_label) is int:
            added_names = [int(name) if name.isdecimal() else name for name in added_names]  # type: ignore[misc]
        has_keys = isinstance(layout.label_key, str)
        if layout.shape == "items":
            entries += [{layout.label_key: name} if has_keys else [name] for name in added_names]
        else:
            entries += added_names
        if self.is_ranked or added_names:
            order = np.lexsort((-scores, rows) if self.is_ranked else (rows,))
            entries, scores = [entries[index] for index in order.tolist()], scores[order]
        values = np.nan_to_num(scores).astype(result.matrix.dtype).tolist()
        for index in np.flatnonzero(np.isnan(scores)):
            values[index] = None
        if has_keys:
            for entry, value in zip(entries, values, strict=True):
                entry[layout.score_key] = value
        elif layout.shape == "items":
            entries = [[entry[0], value] for entry, value in zip(entries, values, strict=True)]

        offsets = np.append(0, np.bincount(rows, minlength=len(chunk)).cumsum()).tolist()
        spans = [slice(*span) for span in pairwise(offsets)]
        number_type = pa.from_numpy_dtype(result.matrix.dtype)
        if layout.shape == "object":
            cells: list[Any] = [dict(zip(entries[s], values[s], strict=True)) for s in spans]
        else:
            cells = [(values if layout.shape == "parallel" else entries)[span] for span in spans]
        if layout.shape == "parallel" and (self.is_ranked or added_names):
            chunk = self._set_field(chunk, layout.labels, [entries[span] for span in spans], None)
        return self._set_field(chunk, layout.scores, cells, number_type).update(
            {}, to_arrays(extra)
        )

    def _get_containers(self, chunk: Chunk, column: Column) -> list[Any]:
        container_type = dict if self.layout.shape == "object" else list
        containers = chunk.get_values(column)
        for row, container in enumerate(containers):
            if container is None or container == "":
                containers[row] = container_type()
            elif type(container) is not container_type:
                raise self._create_shape_error(chunk, row)
        return containers

    def _get_labels(self, entries: list[Any]) -> list[Any]:
        key = self.layout.label_key
        return [entry[key] for entry in entries] if self.layout.shape == "items" else entries

    def _read_pairs(self, chunk: Chunk) -> Pairs:
        layout = self.layout
        containers = self._get_containers(chunk, layout.labels)
        counts = np.fromiter(map(len, containers), np.int64, len(containers))
        offsets, entries = np.append(0, counts.cumsum()), list(chain.from_iterable(containers))
        if layout.shape == "items":
            try:
                scores = [entry[layout.score_key] for entry in entries]
                entries = self._get_labels(entries)
            except LookupError, TypeError:
                keys = str(layout.label_key), str(layout.score_key)
                is_valid = [
                    all(resolve_path(e, [key]) is not None for key in keys) for e in entries
                ]
                row = np.searchsorted(offsets, np.argmin(is_valid), "right") - 1
                raise self._create_shape_error(chunk, int(row)) from None
        elif layout.shape == "object":
            scores = list(chain.from_iterable(map(dict.values, containers)))
        else:
            containers = self._get_containers(chunk, layout.scores)
            if len(invalid_rows := np.flatnonzero(counts != list(map(len, containers)))):
                raise self._create_shape_error(chunk, int(invalid_rows[0]))
            scores = list(chain.from_iterable(containers))
        if layout.shape == "parallel" and entries and entries[: counts[0]] * len(chunk) == entries:
            positions = np.tile(np.arange(counts[0]), len(chunk))  # every row has the same labels
            labels = build_cells(entries[: counts[0]], pa.string()).take(positions)
        else:
            labels = build_cells(entries, pa.string())
        score_cells = build_cells(scores, pa.float64())
        locations = replace(chunk, data=None)  # the pairs may outlive the chunk's data

        def format_location(pair: int) -> str:
            row = int(np.searchsorted(offsets, pair, "right")) - 1
            return f'{locations.format_location(row, layout.scores)}, label "{labels[pair]}"'

        filler = pa.scalar(0).cast(score_cells.type)
        pairs = self._build_pairs(offsets, labels, score_cells.fill_null(filler), format_location)
        pairs.scores[score_cells.is_null().to_numpy()] = np.nan
        return pairs

    def _create_shape_error(self, chunk: Chunk, row: int) -> EntailError:
        keys = self.layout.label_key, self.layout.score_key
        item = dict(zip(keys, ("sea", 0.9), strict=True)) if keys[0] else ["sea", 0.9]
        expected = {"object": 'like {"sea": 0.9}', "items": f"like {json.dumps([item])}"}
        shape = expected.get(self.layout.shape, "a list that is as long as the list of labels")
        location = chunk.format_location(row, self.layout.scores)
        return EntailError(f"{location} must be {shape}, as in other rows.")

    def _set_field(
        self, chunk: Chunk, column: Column, values: list[Any], number_type: pa.DataType | None
    ) -> Chunk:
        """Replace a column, or the field at its path. `number_type` is that of new scores."""
        data_type = self._update_type(chunk.get_type(column.root), column.path, number_type)
        if not column.path:
            return chunk.set_values(column, values, data_type)
        roots, (*steps, key) = chunk.get_values(column.root), column.path
        for root, value in zip(roots, values, strict=True):
            parent = resolve_path(root, steps)
            if isinstance(parent, list) and not key.isdecimal():
                raise EntailError(
                    f'{self.table.name}: results cannot be written to "{column.name}", '
                    "which passes "
                    'through a list. Give a position in each list, as in "results.0.scores".'
                )
            if value:
                parent[int(key) if isinstance(parent, list) else key] = value
        return chunk.set_values(column.root, roots, data_type)

    def _update_type(
        self, data_type: pa.DataType, path: Sequence[str], number_type: pa.DataType | None
    ) -> pa.DataType:
        """Return the column's type with room for the new labels and scores. Text stays text."""
        if is_list_type(data_type):
            item_type = data_type.value_type
            if path:
                return pa.list_(self._update_type(item_type, path[1:], number_type))
            if pa.types.is_struct(item_type):
                fields = {each.name: each.type for each in item_type}
                return pa.list_(pa.struct(fields | {self.layout.score_key: number_type}))
            return pa.list_(number_type or item_type)
        if pa.types.is_struct(data_type):
            fields = {each.name: each.type for each in data_type}
            if path:
                updated = self._update_type(fields[path[0]], path[1:], number_type)
                return pa.struct(fields | {path[0]: updated})
            return pa.struct(dict.fromkeys([*fields, *self._spell_labels()], number_type))
        is_map = pa.types.is_map(data_type) and not path
        return pa.map_(data_type.key_type, number_type) if is_map else pa.string()
