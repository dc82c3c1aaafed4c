"""The format-independent view of a table: its columns, and its rows in chunks."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from entail_logic.data.alignment import match_names
from entail_logic.tables.cells import (
    Cells,
    build_cells,
    concatenate_cells,
    infer_type,
    parse_collection,
    resolve_path,
)
from entail_logic.utils.errors import EntailError, format_names, format_suggestion
from entail_logic.utils.names import normalize_name

SAMPLE_ROW_COUNT = 1000
BARE_LIST_KEY = "labels"  # the column name of JSON rows that are lists
# Parquet metadata that states column types, and that would be stale after an update.
_STALE_METADATA = (b"org.apache.spark.sql.parquet.row.metadata", b"huggingface")


class Column(NamedTuple):
    """A column of a table or, with a `path`, a field that is nested in that column."""

    position: int
    key: str  # the header cell as written
    name: str  # the name for users
    path: tuple[str, ...] = ()

    @property
    def root(self) -> Column:
        """The whole column that contains this field."""
        return self._replace(name=self.key, path=()) if self.path else self

    def join(self, step: str) -> Column:
        """Return the field one key or list position deeper."""
        return self._replace(name=f"{self.name}.{step}", path=(*self.path, step))


class TextRow(NamedTuple):
    """A row of delimited text or of a worksheet, before the header is known."""

    line_number: int
    cells: list[Any]


class BareList(dict[str, Any]):
    """A JSON row that is a list, wrapped as an object with the one key `BARE_LIST_KEY`."""


@dataclass(frozen=True)
class Chunk(ABC):
    """Consecutive rows of a table. Methods that change rows return a new chunk."""

    data: Any
    origins: NDArray[np.object_]  # for each row, such as "scores.csv, line"
    line_numbers: NDArray[np.int64]
    fraction: float = 1.0  # of the whole table, approximately; 0 if that is unknown

    @classmethod
    def create(cls, data: Any, origin: str, line_numbers: Any, fraction: float = 1.0) -> Self:
        origins = np.broadcast_to(np.array(origin, object), len(line_numbers))
        return cls(data, origins, np.asarray(line_numbers, np.int64), fraction)

    def __len__(self) -> int:
        return len(self.line_numbers)

    def format_location(self, row: int, column: Column) -> str:
        return f'{self.origins[row]} {self.line_numbers[row]}, column "{column.name}"'

    def get_values(self, column: Column) -> list[Any]:
        """Return the cells as Python values. Lists and objects written as text are parsed."""
        values = self._get_raw_values(column)
        if str in set(map(type, values)):
            parsed = (parse_collection(v.strip()) if type(v) is str else None for v in values)
            values = [old if new is None else new for old, new in zip(values, parsed, strict=True)]
        return [resolve_path(value, column.path) for value in values] if column.path else values

    def take(self, rows: NDArray[np.intp]) -> Self:
        data, line_numbers = self._take_data(rows), self.line_numbers[rows]
        return replace(self, data=data, origins=self.origins[rows], line_numbers=line_numbers)

    def concatenate(self, others: Sequence[Self]) -> Self:
        chunks = [self, *others]
        return replace(
            self,
            data=self._concatenate_data([chunk.data for chunk in chunks]),
            origins=np.concatenate([chunk.origins for chunk in chunks]),
            line_numbers=np.concatenate([chunk.line_numbers for chunk in chunks]),
            fraction=sum(chunk.fraction for chunk in chunks),
        )

    @abstractmethod
    def get_cells(self, column: Column) -> Cells: ...

    @abstractmethod
    def update(
        self,
        replaced: Mapping[Column, Cells],
        appended: Mapping[str, Cells],
        dropped: Collection[Column] = (),
    ) -> Self:
        """Replace, append and drop whole columns."""

    @abstractmethod
    def set_values(self, column: Column, values: list[Any], data_type: pa.DataType) -> Self:
        """Replace a column with Python values, which have `data_type` in a typed format."""

    @abstractmethod
    def clear_rows(self, mask: NDArray[np.bool_], kept: Collection[Column]) -> Self:
        """Empty the cells of the rows in `mask`, except those in the `kept` columns."""

    @abstractmethod
    def get_type(self, column: Column) -> pa.DataType: ...

    @abstractmethod
    def to_arrow(self) -> pa.Table: ...

    @abstractmethod
    def to_records(self) -> list[Any]: ...

    @abstractmethod
    def _get_raw_values(self, column: Column) -> list[Any]: ...

    @abstractmethod
    def _take_data(self, rows: NDArray[np.intp]) -> Any: ...

    @abstractmethod
    def _concatenate_data(self, parts: list[Any]) -> Any: ...


@dataclass(frozen=True)
class ArrowChunk(Chunk):
    """Rows of any format but JSON."""

    data: pa.Table

    def get_cells(self, column: Column) -> Cells:
        return build_cells(self.get_values(column)) if column.path else self.data[column.position]

    def update(
        self,
        replaced: Mapping[Column, Cells],
        appended: Mapping[str, Cells],
        dropped: Collection[Column] = (),
    ) -> Self:
        names = [*self.data.column_names, *appended]
        arrays = dict(enumerate([*self.data.columns, *appended.values()]))
        arrays.update((column.position, cells) for column, cells in replaced.items())
        for column in dropped:
            del arrays[column.position]
        table = pa.Table.from_arrays(list(arrays.values()), [names[index] for index in arrays])
        metadata = _update_metadata(self.data.schema, table.schema)
        return replace(self, data=table.replace_schema_metadata(metadata))

    def set_values(self, column: Column, values: list[Any], data_type: pa.DataType) -> Self:
        return self.update({column: build_cells(values, data_type)}, {})

    def clear_rows(self, mask: NDArray[np.bool_], kept: Collection[Column]) -> Self:
        cleared = self.data.take(pa.array(np.arange(len(self)), mask=mask))
        return replace(self, data=cleared).update({c: self.get_cells(c) for c in kept}, {})

    def get_type(self, column: Column) -> pa.DataType:
        return self.data.field(column.position).type

    def to_arrow(self) -> pa.Table:
        return self.data

    def to_records(self) -> list[Any]:
        return list(self.data.to_pylist(maps_as_pydicts="lossy"))

    def _get_raw_values(self, column: Column) -> list[Any]:
        return list(self.data[column.position].to_pylist(maps_as_pydicts="lossy"))

    def _take_data(self, rows: NDArray[np.intp]) -> pa.Table:
        return self.data.take(rows)

    def _concatenate_data(self, parts: list[pa.Table]) -> pa.Table:
        columns = zip(*(part.columns for part in parts), strict=True)
        table = pa.Table.from_arrays(list(map(concatenate_cells, columns)), parts[0].column_names)
        return table.replace_schema_metadata(parts[0].schema.metadata)


@dataclass(frozen=True)
class JsonChunk(Chunk):
    """Rows of JSON as parsed, so that fields pass through unchanged. Updates modify the rows."""

    data: list[dict[str, Any]]
    # The type of each key over the whole file, which only a conversion to Arrow needs.
    infer_file_types: Callable[[], Mapping[str, pa.DataType]] = dict
    updated_types: Mapping[str, pa.DataType | None] = field(default_factory=dict)  # None: dropped

    def get_cells(self, column: Column) -> Cells:
        return build_cells(self.get_values(column) if column.path else self._get_raw_values(column))

    def update(
        self,
        replaced: Mapping[Column, Cells],
        appended: Mapping[str, Cells],
        dropped: Collection[Column] = (),
    ) -> Self:
        chunk = self
        new_columns = {Column(-1, key, key): cells for key, cells in appended.items()}
        for column, cells in {**replaced, **new_columns}.items():
            chunk = chunk.set_values(column, cells.to_pylist(), cells.type)
        for column in dropped:
            for record in self.data:
                del record[column.key]
        dropped_types = dict.fromkeys(column.key for column in dropped)
        return replace(chunk, updated_types={**chunk.updated_types, **dropped_types})

    def set_values(self, column: Column, values: list[Any], data_type: pa.DataType) -> Self:
        for record, value in zip(self.data, values, strict=True):
            if value is not None:
                record[column.key] = value
        return replace(self, updated_types={**self.updated_types, column.key: data_type})

    def clear_rows(self, mask: NDArray[np.bool_], kept: Collection[Column]) -> Self:
        records = [
            {column.key: record[column.key] for column in kept} if is_cleared else record
            for record, is_cleared in zip(self.data, mask, strict=True)
        ]
        return replace(self, data=records)

    def get_type(self, column: Column) -> pa.DataType:
        return infer_type(self._get_raw_values(column)[:100]) or pa.string()

    def to_arrow(self) -> pa.Table:
        types = {**self.infer_file_types(), **self.updated_types}
        return pa.table(
            {
                key: build_cells([record.get(key) for record in self.data], data_type)
                for key, data_type in types.items()
                if data_type is not None
            }
        )

    def to_records(self) -> list[Any]:
        return [
            record[BARE_LIST_KEY] if type(record) is BareList and len(record) == 1 else record
            for record in self.data
        ]

    def _get_raw_values(self, column: Column) -> list[Any]:
        return [record.get(column.key) for record in self.data]

    def _take_data(self, rows: NDArray[np.intp]) -> list[dict[str, Any]]:
        return [self.data[row] for row in rows.tolist()]

    def _concatenate_data(self, parts: list[Any]) -> list[dict[str, Any]]:
        return [record for part in parts for record in part]


@dataclass(frozen=True)
class Table:
    """An open table. Each call of `read_chunks` starts at the top and yields at least one chunk."""

    name: str
    header: Sequence[str]
    read_chunks: Callable[[], Iterator[Chunk]]
    is_text: bool = False  # delimited text or a worksheet, where spaces around a name are noise
    has_header: bool = True  # if not, the columns are called "1", "2" and so on
    parts: Mapping[Path, Table] = field(default_factory=dict)  # of a directory, by relative path
    partition_keys: Collection[str] = ()  # columns that come from directory names
    percent_positions: Collection[int] = ()  # where a worksheet displays 0.9 as 90%
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for integer columns

    @classmethod
    def from_chunk(cls, name: str, header: Sequence[str], chunk: Chunk, **fields: Any) -> Table:
        return cls(name, header, lambda: iter([chunk]), **fields)

    @classmethod
    def from_records(cls, name: str, records: list[dict[str, Any]]) -> Table:
        chunk = JsonChunk.create(records, f"{name}, row", np.arange(len(records)) + 1)
        return cls.from_chunk(name, list_keys(records), chunk)

    @cached_property
    def columns(self) -> list[Column]:
        names = list(self.header)
        if self.is_text:
            trimmed = [names[0].strip().removeprefix("# "), *map(str.strip, names[1:])]
            names = trimmed if len(set(trimmed)) == len(set(names)) else names
        return list(map(Column, range(len(names)), self.header, names, strict=True))

    @cached_property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def sample(self) -> Chunk:
        """The first rows, from which a layout is detected."""
        for chunk in self.read_chunks():
            if len(chunk):
                break
        return chunk.take(np.arange(min(len(chunk), SAMPLE_ROW_COUNT)))

    def match_columns(self, names: Sequence[str]) -> dict[str, Column]:
        """Return the column of each name that the table has. An exact match beats a loose one."""
        positions = match_names(names, self.column_names, self.name)
        return {name: self.columns[position] for name, position in positions.items()}

    def find_column(self, name: str | int) -> Column | None:
        """Return the column of this name, or else the field at this dotted path; or None."""
        steps = str(name).split(".")
        for depth in range(len(steps), 0, -1):
            for root in self.match_columns([".".join(steps[:depth])]).values():
                column = root._replace(name=".".join([root.name, *steps[depth:]]))
                column = column._replace(path=tuple(steps[depth:]))
                if not column.path or any(
                    value not in (None, []) for value in self.sample.get_values(column)
                ):
                    return column
        return None

    def get_column(self, name: str | int, hint: str = "") -> Column:
        """Like `find_column`, but raise an error that ends in `hint` if there is none."""
        column = self.find_column(name)
        if column is None:
            raise self.create_missing_error([str(name)], hint)
        return column

    def select_columns(self, selectors: str | Sequence[str | int]) -> list[Column]:
        """Return the columns for names, patterns ("tag_*"), ranges ("a:z") and comma lists."""
        items = [selectors] if isinstance(selectors, str) else list(map(str, selectors))
        named, selected = self.match_columns(items), []
        for item in items:
            if item in named:
                selected.append(named[item])
            elif matches := [
                column
                for column in self.columns
                if fnmatchcase(normalize_name(column.name), normalize_name(item))
            ]:
                selected += matches
            elif "," in item:
                selected += self.select_columns(item.split(","))
            elif item.count(":") == 1:
                first, last = sorted(self.get_column(end).position for end in item.split(":"))
                selected += self.columns[first : last + 1]
            else:
                selected.append(self.get_column(item))
        return list(dict.fromkeys(selected))

    def create_missing_error(self, names: Sequence[str], hint: str = "") -> EntailError:
        suggestion = format_suggestion(names[0], self.column_names)
        return EntailError(
            f"{self.name} has no column {format_names(names)}.{suggestion} "
            f"Its columns are {format_names(self.column_names)}. {hint}".rstrip()
        )


def list_keys(records: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys of JSON rows, in order of first occurrence."""
    return list(dict.fromkeys(key for record in records for key in record))


def _update_metadata(old: pa.Schema, new: pa.Schema) -> dict[bytes, bytes] | None:
    """Return the Parquet metadata of `old` without what the columns of `new` contradict."""
    metadata = {k: v for k, v in (old.metadata or {}).items() if k not in _STALE_METADATA}
    if pandas_metadata := old.pandas_metadata:
        old_types = dict(zip(old.names, old.types, strict=True))
        stated, entries = {entry["field_name"]: entry for entry in pandas_metadata["columns"]}, []
        for name, data_type in zip(new.names, new.types, strict=True):
            entry = stated.get(name, {"name": name, "field_name": name})
            if name not in stated or data_type != old_types.get(name):
                dtype = {pa.float64(): "float64", pa.int64(): "int64"}.get(data_type, "object")
                entry |= {"pandas_type": dtype, "numpy_type": dtype, "metadata": None}
            entries.append(entry)
        # A range index that the reader turned into a column is stored as that column.
        indexes = [
            get_range_index_name(index)
            if isinstance(index, dict) and get_range_index_name(index) in new.names
            else index
            for index in pandas_metadata["index_columns"]
        ]
        pandas_metadata.update(columns=entries, index_columns=indexes)
        metadata[b"pandas"] = json.dumps(pandas_metadata).encode()
    return metadata or None


def get_range_index_name(index: Mapping[str, Any]) -> str:
    """Return the column name for a range index in pandas' Parquet metadata."""
    return "__index_level_0__" if index["name"] is None else str(index["name"])
