"""Writing a table atomically, in the format that its suffix names."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import IO, Any

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from entail_logic.tables.cells import Cells, is_numeric_type, to_text
from entail_logic.tables.parquet import CHUNK_CELLS, PARQUET_SUFFIXES, write_parquet
from entail_logic.tables.records import JSON_LINES_SUFFIXES, encode_json_lines, write_json_array
from entail_logic.tables.sources import get_format_suffix, open_output
from entail_logic.tables.table import ArrowChunk, Chunk
from entail_logic.utils.errors import EntailError, find_duplicates, format_names
from entail_logic.utils.files import FilePath

_DELIMITERS = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t", ".tab": "\t"}


@dataclass(frozen=True)
class OutputFormat:
    """A writer in two steps: `encode` may run on several threads, and `write` takes its results."""

    encode: Callable[[Chunk], Any]
    write: Callable[[Iterable[Any], IO[bytes]], None]


def write_table(
    table: pd.DataFrame | pa.Table, path: FilePath, *, for_spreadsheets: bool | None = None
) -> None:
    """Write a table so that its floats and its text read back exactly.

    Parameters
    ----------
    table : pandas.DataFrame or pyarrow.Table
        The rows. A DataFrame's index is not written.
    path : str or os.PathLike
        The output, which is replaced only once it is complete. Its suffix names the format:
        `.csv`, `.tsv`, `.parquet`, `.xlsx`, `.jsonl`, `.json` or `.npy`, optionally followed by
        `.gz`, `.bz2`, `.xz` or `.zst`. "-" writes CSV to standard output.
    for_spreadsheets : bool, optional
        In CSV and TSV, put an apostrophe before text that a spreadsheet would run as a formula,
        such as `=1+1`. By default this is done only for tables that are meant for review, such as
        the result of `audit`. In a workbook, text is never a formula.

    Raises
    ------
    EntailError
        If the suffix is unknown, the format cannot hold a column, or the file cannot be written.

    Examples
    --------
    >>> import os, pandas as pd
    >>> write_table(pd.DataFrame({"id": ["007"], "sea": [0.9]}), os.devnull)
    """
    if isinstance(table, pd.DataFrame):
        if for_spreadsheets is None:
            for_spreadsheets = table.attrs.get("for_spreadsheets")
        arrays = [pa.array(column, from_pandas=True) for _, column in table.items()]
        table = pa.Table.from_arrays(arrays, list(map(str, table.columns)))
    elif not isinstance(table, pa.Table):
        raise EntailError(
            f"write_table expects a pandas DataFrame, got a {type(table).__name__}. "
            "For sparse scores, pass their to_frame()."
        )
    if for_spreadsheets and get_format_suffix(path) in _DELIMITERS:
        names = _escape_formulas(pa.chunked_array([table.column_names], pa.string())).to_pylist()
        table = pa.Table.from_arrays(list(map(_escape_formulas, table.columns)), names)
    output_format = choose_output_format(path)
    step = max(CHUNK_CELLS // max(table.num_columns, 1), 1)
    slices = (table.slice(start, step) for start in range(0, max(len(table), 1), step))
    chunks = (ArrowChunk.create(rows, "row", np.arange(len(rows))) for rows in slices)
    with open_output(path) as file:
        output_format.write(map(output_format.encode, chunks), file)


def choose_output_format(
    path: FilePath, has_header: bool = True, default_suffix: str = ".csv"
) -> OutputFormat:
    """Return the format for the suffix of `path`. Only delimited text can omit its header."""
    suffix = get_format_suffix(path) or default_suffix
    if suffix in _DELIMITERS:
        encode = partial(_encode_delimited, delimiter=_DELIMITERS[suffix])
        return OutputFormat(encode, partial(_write_delimited, has_header=has_header))
    if suffix in PARQUET_SUFFIXES:
        return OutputFormat(encode_parquet, write_parquet)
    if suffix in JSON_LINES_SUFFIXES:
        return OutputFormat(_encode_json, lambda blocks, file: file.writelines(blocks))
    if suffix == ".json":
        return OutputFormat(_encode_json, write_json_array)
    if suffix == ".npy":
        return OutputFormat(_encode_matrix, _write_matrix)
    if suffix == ".xlsx":
        from entail_logic.tables.workbooks import write_sheet

        return OutputFormat(lambda chunk: chunk.to_arrow(), write_sheet)
    raise EntailError(
        f"Cannot write {path}: end its name in .csv, .tsv, .parquet, .xlsx, .jsonl, .json or .npy."
    )


def encode_parquet(chunk: Chunk) -> pa.Table:
    """Return the chunk as an Arrow table with distinct column names."""
    table = chunk.to_arrow()
    if duplicates := find_duplicates(table.column_names):
        raise EntailError(
            f"More than one column is called {format_names(duplicates)}. Rename one, or write CSV."
        )
    return table


def _encode_json(chunk: Chunk) -> bytes:
    if isinstance(chunk, ArrowChunk):
        encode_parquet(chunk)  # JSON needs distinct column names too
    return encode_json_lines(chunk.to_records())


def _encode_matrix(chunk: Chunk) -> NDArray[Any]:
    table = chunk.to_arrow()
    if names := [field.name for field in table.schema if not is_numeric_type(field.type)]:
        raise EntailError(
            f"An .npy file holds only numbers, and would lose the column {format_names(names)}. "
            "Write .csv or .parquet instead."
        )
    return np.column_stack([cells.to_numpy() for cells in table.columns])


def _write_matrix(blocks: Iterable[NDArray[Any]], file: IO[bytes]) -> None:
    matrix = np.ascontiguousarray(np.concatenate(list(blocks)))
    # numpy's own writer bypasses a compressed stream by writing to its file descriptor.
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(matrix))
    file.write(matrix.reshape(-1).view(np.uint8).data)


def _escape_formulas(cells: Cells) -> Cells:
    if is_numeric_type(cells.type):
        return cells
    text = to_text(cells)
    escaped = pc.replace_substring_regex(text, r"^(\s*[-+=@]|[\t\r])", r"'\1")
    return pc.if_else(pc.match_substring_regex(text, r"^[-+]?\d*\.?\d*$"), text, escaped)


def _encode_delimited(chunk: Chunk, delimiter: str) -> tuple[bytes, pa.Buffer]:
    """Return the header line and the rows. Arrow's CSV writer is slower, and quotes all text."""
    table, pieces = chunk.to_arrow(), []
    for are_floats, columns in groupby(table.columns, _has_only_finite_floats):
        if are_floats:
            pieces.append(_format_floats(columns, delimiter))
        else:
            pieces += [_quote_cells(cells, delimiter).combine_chunks() for cells in columns]
    if table.num_columns == 1:  # readers skip an empty line
        pieces = [pc.if_else(pc.equal(pieces[0].fill_null(""), ""), '""', pieces[0])]
    join = partial(pc.binary_join_element_wise, null_handling="replace", null_replacement="")
    lines = join(*pieces[:-1], join(pieces[-1], "", "\n"), delimiter)
    _, offsets, text = lines.buffers()
    byte_count = np.frombuffer(offsets, np.int32)[len(lines)] if len(lines) else 0
    names = _quote_cells(pa.array(table.column_names), delimiter).to_pylist()
    return f"{delimiter.join(names)}\n".encode(), text[:byte_count] if byte_count else b""


def _write_delimited(
    blocks: Iterable[tuple[bytes, pa.Buffer]], file: IO[bytes], has_header: bool
) -> None:
    for index, (header, rows) in enumerate(blocks):
        if has_header and index == 0:
            file.write(header)
        file.write(rows)


def _has_only_finite_floats(cells: Cells) -> bool:
    is_float = cells.type == pa.float64() and len(cells) > 0
    return is_float and bool(np.isfinite(cells.to_numpy()).all())


def _format_floats(columns: Iterable[Cells], delimiter: str) -> pa.Array:
    """Return each row's text. orjson prints the shortest exact digits twice as fast as Arrow."""
    matrix = np.ascontiguousarray(np.array([cells.to_numpy() for cells in columns]).T)
    text = orjson.dumps(matrix, option=orjson.OPT_SERIALIZE_NUMPY)
    if delimiter != ",":
        text = text.replace(b",", delimiter.encode())
    rows = text.split(f"]{delimiter}[".encode())
    rows[0] = rows[0].removeprefix(b"[[")
    rows[-1] = rows[-1].removesuffix(b"]]")
    return pa.array(rows, pa.binary()).view(pa.string())


def _quote_cells(cells: Cells, delimiter: str) -> Cells:
    text = to_text(cells)
    if is_numeric_type(cells.type):
        return text
    needs_quotes = pc.match_substring_regex(text, f'["\r\n{re.escape(delimiter)}]')
    if not pc.any(needs_quotes).as_py():
        return text
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(needs_quotes, quoted, text)
