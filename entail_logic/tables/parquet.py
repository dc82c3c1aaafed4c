"""Reading and writing Parquet files, and reading directories of them."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, takewhile
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

from entail_logic.tables.sources import InputFile
from entail_logic.tables.table import ArrowChunk, Table, get_range_index_name
from entail_logic.utils.errors import EntailError, format_names

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
CHUNK_CELLS = 1 << 20
_MIN_CHUNK_ROWS = 2048
_ROW_GROUP_BYTES = 64 << 20
_TRANSACTION_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", ".metadata.json": "an Iceberg"}


def open_parquet(source: InputFile, is_part: bool = False) -> Table:
    """Open a file. If it `is_part` of a directory, an unnamed range index is not an id."""
    with _open_file(source) as file:
        schema, row_count = file.schema_arrow, file.metadata.num_rows
    # pandas stores evenly spaced ids as a range in the metadata, not as a column.
    range_ids = {}
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and get_range_index_name(index) not in schema.names:
            ids = range(index["start"], index["stop"], index["step"])
            is_default = index["name"] is None and (is_part or ids == range(len(ids)))
            if len(ids) == row_count and not is_default:
                range_ids[get_range_index_name(index)] = ids
    read_chunks = partial(_read_chunks, source, range_ids)
    header = [*schema.names, *range_ids]
    return Table(source.name, header, read_chunks, class_names=_read_class_names(schema))


def open_directory(directory: Path) -> Table:
    """Open all Parquet files as one table. A subdirectory called key=value adds a text column."""
    paths = {path.relative_to(directory): path for path in _list_files(directory)}
    steps = (step for path in paths for step in path.parent.parts if "=" in step)
    schema = pa.schema({step.partition("=")[0]: pa.string() for step in steps})
    partitioning = pyarrow.dataset.HivePartitioning(schema)
    files = {
        relative_path: open_parquet(_locate_part(path), is_part=True)
        for relative_path, path in paths.items()
    }
    first_file = next(iter(files.values()))
    keys = [key for key in schema.names if key not in first_file.header]
    header, parts = [*first_file.header, *keys], {}
    for relative_path, file in files.items():
        if differences := sorted(set(first_file.header) ^ set(file.header)):
            raise EntailError(
                f"{file.name} and {first_file.name} differ in the column "
                f"{format_names(differences)}. Every file of a directory needs the same columns."
            )
        values = pyarrow.dataset.get_partition_keys(partitioning.parse(relative_path.as_posix()))
        read_part = partial(_read_part, file, header, {key: values.get(key) for key in keys})
        parts[relative_path] = Table(file.name, header, read_part, partition_keys=keys)

    def read_chunks() -> Iterator[ArrowChunk]:
        for part in parts.values():
            for chunk in part.read_chunks():
                yield replace(chunk, fraction=chunk.fraction / len(parts))  # type: ignore[misc]

    class_names = first_file.class_names
    return Table(str(directory), header, read_chunks, parts=parts, class_names=class_names)


def _locate_part(path: Path) -> InputFile:
    """Cluster workers have another working directory, so they need the absolute path."""
    source = InputFile(path)
    source.path = source.path.resolve()
    return source


def _list_files(directory: Path) -> list[Path]:
    """Return the Parquet files, part.2 before part.10. As in Spark, "_" and "." hide a name."""
    resolved = directory.resolve()
    partitions = takewhile(lambda path: "=" in path.name, [resolved, *resolved.parents])
    paths = list(directory.rglob("*", recurse_symlinks=True))
    for path in [*paths, *(partition.parent / "_delta_log" for partition in partitions)]:
        for ending, table_format in _TRANSACTION_LOGS.items():
            if path.name.endswith(ending) and path.exists():
                raise EntailError(
                    f"{directory} belongs to {table_format} table, whose directory also holds "
                    "deleted and replaced rows. Export the table as plain Parquet."
                )
    if unreadable := [path for path in paths if path.is_dir() and not _is_listable(path)]:
        raise EntailError(f"Cannot read the directory {unreadable[0]}. Check its permissions.")
    files = [
        path
        for path in paths
        if not any(step.startswith(("_", ".")) for step in path.relative_to(directory).parts)
        and path.is_file()
        # Hive gives its files no suffix.
        and (path.suffix.lower() in PARQUET_SUFFIXES or InputFile(path).head.startswith(b"PAR1"))
    ]
    if not files:
        raise EntailError(f"{directory} is a directory with no Parquet files. Name a file instead.")
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def _is_listable(directory: Path) -> bool:
    with suppress(OSError):
        next(directory.iterdir(), None)
        return True
    return False


@contextmanager
def _open_file(source: InputFile) -> Iterator[pq.ParquetFile]:
    try:
        # With a buffer, a large row group is never in memory all at once.
        path = source.uncompressed_path
        with pq.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise EntailError(f"Cannot read {source.name} as Parquet: {error}") from error


def _read_chunks(source: InputFile, range_ids: Mapping[str, range]) -> Iterator[ArrowChunk]:
    with _open_file(source) as file:
        row_count, start = file.metadata.num_rows, 0
        batch_size = max(_MIN_CHUNK_ROWS, CHUNK_CELLS // max(len(file.schema_arrow), 1))
        batches = file.iter_batches(batch_size, use_threads=False)
        for batch in batches if row_count else [pa.RecordBatch.from_pylist([], file.schema_arrow)]:
            table, rows = pa.Table.from_batches([batch]), np.arange(len(batch)) + start
            for name, ids in range_ids.items():
                table = table.append_column(name, pa.array(ids.start + ids.step * rows))
            start += len(batch)
            fraction = len(batch) / max(row_count, 1)
            yield ArrowChunk.create(table, f"{source.name}, row", rows + 1, fraction)


def _read_part(
    file: Table, header: Sequence[str], partition: Mapping[str, str | None]
) -> Iterator[ArrowChunk]:
    """Yield the chunks of one file with the columns of its directory, in the order of `header`."""
    for chunk in file.read_chunks():
        table = chunk.to_arrow()
        for key, value in partition.items():
            table = table.append_column(key, pa.repeat(pa.scalar(value, pa.string()), len(table)))
        yield ArrowChunk(table.select(header), chunk.origins, chunk.line_numbers, chunk.fraction)


def _read_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names of integer classes, by column, as Hugging Face datasets stores them."""
    class_names = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        for name, feature in json.loads(schema.metadata[b"huggingface"])["info"][
            "features"
        ].items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(item, dict) and item.get("_type") == "ClassLabel":
                class_names[name] = list(map(str, item["names"]))
    return class_names


def write_parquet(
    tables: Iterable[pa.Table], file: IO[bytes], metadata: Mapping[str, str] | None = None
) -> None:
    """Write tables of one schema, with `metadata` added to the file's own."""
    tables = iter(tables)
    first_table = next(tables)
    schema = first_table.schema
    schema = schema.with_metadata({**(schema.metadata or {}), **(metadata or {})})
    # Building a dictionary of distinct floats would take most of the time.
    dictionary_columns = [field.name for field in schema if not pa.types.is_floating(field.type)]
    try:
        with pq.ParquetWriter(file, schema, use_dictionary=dictionary_columns) as writer:
            row_group, byte_count = [], 0
            for table in chain([first_table], tables):
                row_group.append(table if table.schema == schema else table.cast(schema))
                byte_count += table.nbytes
                if byte_count > _ROW_GROUP_BYTES:
                    writer.write_table(pa.concat_tables(row_group))
                    row_group, byte_count = [], 0
            if row_group:
                writer.write_table(pa.concat_tables(row_group))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise EntailError(
            f"Cannot write a column as Parquet, or its type differs between rows: {error}. "
            "Write .jsonl or .csv instead."
        ) from error
