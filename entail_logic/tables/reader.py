"""Opening a table in any format: the options that all readers share, and the header rule."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import dropwhile, islice, zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from entail_logic.tables.cells import build_cells, to_floats, to_trimmed_text
from entail_logic.tables.delimited import COMMENT_PREFIXES, DelimitedFile
from entail_logic.tables.parquet import CHUNK_CELLS, PARQUET_SUFFIXES, open_directory, open_parquet
from entail_logic.tables.records import JSON_LINES_SUFFIXES, open_json
from entail_logic.tables.sources import InputFile
from entail_logic.tables.table import (
    ArrowChunk,
    Chunk,
    Column,
    JsonChunk,
    Table,
    TextRow,
    list_keys,
)
from entail_logic.utils.errors import EntailError, format_names, format_suggestion
from entail_logic.utils.files import FilePath
from entail_logic.utils.names import normalize_name

type Where = RowFilter | Mapping[str, Any] | str | Iterable[str] | None

NPY_MAGIC = b"\x93NUMPY"
_HEADER_SAMPLE_ROWS, _MAX_TITLE_ROWS = 60, 10
_NUMBER = re.compile(r"\s*-?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?\s*%?\s*", re.IGNORECASE)
_SCORE = re.compile(r"\s*(-\d+[.,]\d+|0?[.,]\d+|1[.,]0+|[\d.]+e-\d+|[\d.,]+ ?%)\s*", re.IGNORECASE)
_COLUMN_NAME = re.compile(r"(?i)\s*(id|tag|label|term|class|category|name|score)s?\s*")
_BINARY_DIGITS = {t: pa.array([0, 1]).cast(t) for t in (pa.string(), pa.int64(), pa.float64())}
_DELIMITER_NAMES = {"\\t": "\t", "tab": "\t", "space": " "}


@dataclass(frozen=True)
class RowFilter:
    """The conditions of `where=`: for each column and polarity, the patterns to match.

    A command applies one filter to all its files. Each file then needs only the columns of those
    conditions that no earlier file had, and only if `is_required`.
    """

    conditions: Mapping[tuple[str, bool], Sequence[str]] = field(default_factory=dict)
    is_required: bool = True
    applied_names: set[str] | None = None  # shared by the files of a command

    @classmethod
    def parse(cls, where: Where) -> RowFilter:
        """Parse a mapping, or texts like "status=active". A "!" after the column negates."""
        if isinstance(where, RowFilter):
            return where
        if not isinstance(where, Mapping):
            where = _parse_conditions([where] if isinstance(where, str) else where or ())
        conditions = {}
        for name, values in where.items():
            is_single = isinstance(values, str) or not isinstance(values, Iterable)
            patterns = ["" if v is None else str(v) for v in ([values] if is_single else values)]
            conditions[str(name).removesuffix("!").strip(), not str(name).endswith("!")] = patterns
        return cls(conditions)

    def find_columns(self, table: Table) -> dict[str, Column]:
        """Return the column of each condition that applies to `table`."""
        columns = {}
        for name, _ in self.conditions:
            if column := table.find_column(name):
                columns[name] = column
            elif self.is_required and name not in (self.applied_names or ()):
                raise table.create_missing_error([name], "Check where=.")
        return columns

    def validate_unused(self, source_name: str) -> None:
        """Refuse a condition that is meant for a source with no rows to select."""
        for name, _ in self.conditions:
            if self.is_required and name not in (self.applied_names or ()):
                raise EntailError(
                    f'where= names "{name}", but it selects the rows of a table, and '
                    f"{source_name} is not one."
                )

    def apply(self, table: Table) -> Table:
        """Return the table with only the rows that meet every condition."""
        columns = self.find_columns(table)
        if not columns:
            return table
        if self.applied_names is not None:
            self.applied_names.update(columns)
        parts = {
            path: replace(part, read_chunks=partial(self._filter_chunks, part, columns))
            for path, part in table.parts.items()
        }
        read_chunks = partial(self._filter_chunks, table, columns)
        filtered = replace(table, read_chunks=read_chunks, parts=parts)
        if len(table.sample) and not len(filtered.sample):
            values = table.sample.get_cells(next(iter(columns.values())))
            raise EntailError(
                f'No row of {table.name} matches where=. Its column "{next(iter(columns))}" holds '
                f"{format_names(to_trimmed_text(values).unique().to_pylist())}."
            )
        return filtered

    def to_keyword(self, table: Table) -> str | dict[str, list[str]]:
        """Return the conditions that apply to `table`, as the value of `where=`."""
        names = self.find_columns(table)
        conditions = {
            name if is_positive else f"{name}!": list(patterns)
            for (name, is_positive), patterns in self.conditions.items()
            if name in names
        }
        texts = [f"{name}={value}" for name, values in conditions.items() for value in values]
        return texts[0] if len(texts) == 1 and "," not in texts[0] else conditions

    def _filter_chunks(self, table: Table, columns: Mapping[str, Column]) -> Iterator[Chunk]:
        for chunk in table.read_chunks():
            mask = np.ones(len(chunk), bool)
            for (name, is_positive), patterns in self.conditions.items():
                if name in columns:
                    text = to_trimmed_text(chunk.get_cells(columns[name]))
                    values = text.unique()
                    matches = values.filter(_match_patterns(values, patterns))
                    mask &= pc.is_in(text, matches).to_numpy() == is_positive
            yield chunk.take(np.flatnonzero(mask))


def _parse_conditions(texts: Iterable[str]) -> dict[str, list[str]]:
    """Map each column to its values. A value with commas also stands for each of its parts."""
    conditions: dict[str, list[str]] = {}
    for text in texts:
        name, equals, value = str(text).partition("=")
        if not equals:
            raise EntailError(f"where= expects COLUMN=VALUE or COLUMN!=VALUE, got {text!r}.")
        conditions.setdefault(name, []).extend(dict.fromkeys([value, *value.split(",")]))
    return conditions


def _match_patterns(values: pa.Array, patterns: Sequence[str]) -> Any:
    """Compare numbers by value, and text in any letter case, with "*" for any characters."""
    numbers = to_floats(pa.chunked_array([patterns], pa.string()))
    globs = [re.sub(r"[\[?]", r"[\g<0>]", normalize_name(pattern)) for pattern in patterns]
    texts = map(normalize_name, values.to_pylist())
    is_text_match = [any(fnmatchcase(text, glob) for glob in globs) for text in texts]
    exact_numbers = numbers[np.abs(numbers) < 2**53]
    is_number_match = np.isin(to_floats(pa.chunked_array([values])), exact_numbers)
    return is_number_match | np.array(is_text_match, bool)


@dataclass(frozen=True)
class TableOptions:
    """The options that every reader of tables takes. `load_dataset` documents them."""

    where: Where = None
    delimiter: str | None = None
    skip_rows: int = 0
    no_header: bool = False
    no_quotes: bool = False
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if not str(self.skip_rows).isdecimal():
            raise EntailError(
                f"skip_rows= must be an integer of 0 or more, got {self.skip_rows!r}."
            )
        delimiter = _DELIMITER_NAMES.get(self.delimiter or "", self.delimiter)
        if delimiter is not None and not re.fullmatch(r"[\t !#-~]", str(delimiter)):
            raise EntailError(
                f'delimiter= must be one ASCII character or "tab", got {delimiter!r}.'
            )
        object.__setattr__(self, "delimiter", delimiter)
        object.__setattr__(self, "skip_rows", int(self.skip_rows))
        object.__setattr__(self, "where", RowFilter.parse(self.where))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Build the options, with a suggestion for a misspelled keyword."""
        names = [option.name for option in fields(cls)]
        if unknown := sorted(keywords.keys() - names):
            keyword = unknown[0]
            raise EntailError(
                f'There is no option "{keyword}".{format_suggestion(keyword, names)} '
                f"The options are {', '.join(names)}."
            )
        return cls(**keywords)

    @property
    def row_filter(self) -> RowFilter:
        return RowFilter.parse(self.where)

    def format_keywords(self, table: Table, **detected: Any) -> str:
        """Return the keywords that reproduce a reading: these options, and what was `detected`."""
        given = {option.name: getattr(self, option.name) for option in fields(TableOptions)}
        given["where"] = self.row_filter.to_keyword(table)
        given["no_header"] = table.is_text and not table.has_header
        keywords = {
            name: value or ""
            for name, value in (detected | given).items()
            if value or getattr(self, name, None) == ""  # "" declares that there is none
        }
        return ", ".join(f"{name}={_format_literal(value)}" for name, value in keywords.items())


def _format_literal(value: Any) -> str:
    """Return a Python literal with double quotes."""
    if isinstance(value, Mapping):
        items = (f"{_format_literal(k)}: {_format_literal(v)}" for k, v in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_literal, value))}]"
    literal = repr(value)
    return f'"{literal[1:-1]}"' if isinstance(value, str) and '"' not in value else literal


def locate_input(path: FilePath, encoding: str | None = None) -> InputFile | Path:
    """Return a file to read, or the path of a directory of Parquet files."""
    is_directory = isinstance(path, str | os.PathLike) and Path(path).is_dir()
    return Path(path) if is_directory else InputFile(path, encoding)


def detect_table_format(source: InputFile) -> str:
    """Return "parquet", "npy", "xlsx", "json" or "delimited". A pipe has only its content."""
    if source.head.startswith(b"\xd0\xcf\x11\xe0"):
        raise EntailError(
            f"{source.name} is an old or encrypted Excel workbook. Save it as plain .xlsx or CSV."
        )
    if source.head.startswith(b"PAR1\x15") or source.suffix in PARQUET_SUFFIXES:
        return "parquet"
    if source.head.startswith((NPY_MAGIC, b"PK\x03\x04")):
        return "npy" if source.head.startswith(NPY_MAGIC) else "xlsx"
    is_json = re.match(rb'\s*(\{\s*"|\[\s*(\[\s*)?["{])', source.head)
    return "json" if is_json or source.suffix in (".json", *JSON_LINES_SUFFIXES) else "delimited"


def open_table(
    source: InputFile | Path,
    options: TableOptions,
    known_labels: Collection[str] = (),
    *,
    is_list_column: Callable[[str], object] = lambda name: False,
    allow_ragged_rows: bool = False,
    keep_empty_rows: bool = False,
) -> Table:
    """Open a table, find its header and apply the row filter.

    Parameters
    ----------
    known_labels
        Normalized label names, which help to tell a header from a first row of data.
    is_list_column
        Whether a first line names the file's only column, whose cells may contain delimiters.
    allow_ragged_rows
        Read the whole file at once, and let its rows have any number of cells.
    keep_empty_rows
        Keep the empty rows of delimited text.
    """
    if isinstance(source, Path):
        return options.row_filter.apply(open_directory(source))
    match detect_table_format(source):
        case "parquet":
            table = open_parquet(source)
        case "json":
            table = open_json(source)
        case "npy":
            table = _open_matrix(source)
        case "xlsx":
            table = _open_workbook(source, options, known_labels)
        case _:
            file = DelimitedFile.open(
                source, options.delimiter, options.skip_rows, options.no_quotes
            )
            table = _open_list_column(file, options, is_list_column) or _open_delimited(
                file, options, known_labels, allow_ragged_rows, keep_empty_rows
            )
    return options.row_filter.apply(table)


def load_table(table: Table) -> tuple[Table, Chunk]:
    """Read all rows into one chunk. For JSON, the returned table has the keys of every row."""
    first, *others = map(_compact_binary_columns, table.read_chunks())
    rows = first.concatenate(others)
    header = list_keys(rows.data) if isinstance(rows, JsonChunk) else table.header
    return replace(table, header=header, read_chunks=lambda: iter([rows])), rows


def _compact_binary_columns(chunk: Chunk) -> Chunk:
    """Store columns of only 0 and 1 in one byte per cell."""
    if not isinstance(chunk, ArrowChunk):
        return chunk
    arrays = chunk.data.columns
    for position, cells in enumerate(arrays):
        if (digits := _BINARY_DIGITS.get(cells.type)) and len(cells) and cells[0] in digits:
            codes = pc.index_in(cells, digits)
            arrays[position] = cells if codes.null_count else codes.cast(pa.int8())
    return replace(chunk, data=pa.Table.from_arrays(arrays, chunk.data.column_names))


def _open_matrix(source: InputFile) -> Table:
    """Open an .npy file. An array of objects is never unpickled."""
    try:
        matrix = np.load(source.uncompressed_path, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        raise EntailError(f"Cannot read {source.name} as an array of numbers: {error}") from error
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or not matrix.shape[1]:
        raise EntailError(
            f"{source.name} holds {matrix.dtype} in the shape {matrix.shape}. Save numbers, with "
            "a row for each item and a column for each label."
        )
    header = _number_columns(matrix.shape[1])
    step = max(512, CHUNK_CELLS // len(header))

    def read_chunks() -> Iterator[Chunk]:
        for start in range(0, max(len(matrix), 1), step):
            columns = np.ascontiguousarray(matrix[start : start + step].T, np.float64)
            table = pa.Table.from_arrays(list(columns), header)
            numbers, fraction = np.arange(len(table)) + start + 1, len(table) / max(len(matrix), 1)
            yield ArrowChunk.create(table, f"{source.name}, row", numbers, fraction)

    return Table(source.name, header, read_chunks, has_header=False)


def _open_workbook(source: InputFile, options: TableOptions, labels: Collection[str]) -> Table:
    from entail_logic.tables.workbooks import read_sheet

    rows, percent_cells = read_sheet(source, options.sheet)
    rows = [row for row in rows if row.line_number > options.skip_rows]
    header, start = split_header(source.name, rows[:_HEADER_SAMPLE_ROWS], options.no_header, labels)
    table = build_table(source.name, "row", header, rows[start:])
    first_number = rows[start].line_number if rows[start:] else 0
    positions = {position for number, position in percent_cells if number >= first_number}
    return replace(table, percent_positions=positions)


def _open_list_column(
    file: DelimitedFile, options: TableOptions, is_list_column: Callable[[str], object]
) -> Table | None:
    """Open a file of one column of tags, in which an empty line is a row; or return None."""
    first, *others = [row.cells for row in islice(file.read_rows(), _HEADER_SAMPLE_ROWS)] or [[]]
    if options.no_header or len(first) != 1 or not is_list_column(first[0]):
        return None
    second, *later = [cells for cells in others if cells] or [[]]
    # The first line may instead be a title. The cells of a header below it would not recur.
    if file.delimiter != "|" and second[1:] and not any(set(second) & set(c) for c in later):
        return None
    rows = [TextRow(number, [file.delimiter.join(cells)]) for number, cells in file.read_rows()]
    while not rows[-1].cells[0].strip():
        rows.pop()
    return build_table(file.source.name, "line", first, rows[1:])


def _open_delimited(
    file: DelimitedFile,
    options: TableOptions,
    labels: Collection[str],
    allow_ragged_rows: bool,
    keep_empty_rows: bool,
) -> Table:
    name = file.source.name
    filled_rows: Iterator[TextRow] = (row for row in file.read_rows() if "".join(row.cells).strip())
    if options.no_header:  # a GAF file, for example, starts with any number of comments
        filled_rows = dropwhile(lambda row: row.cells[0].startswith(COMMENT_PREFIXES), filled_rows)
    rows = list(filled_rows if allow_ragged_rows else islice(filled_rows, _HEADER_SAMPLE_ROWS))
    header, start = split_header(name, rows[:_HEADER_SAMPLE_ROWS], options.no_header, labels)
    body = rows[start:]
    if header is not None and _has_row_names(header, body):
        header = ["", *header]
    if allow_ragged_rows or not body:
        body = [row for row in body if not row.cells[0].startswith("# ")]
        if header is None:
            return build_table(name, "line", None, body)

        @cache  # a row that is too long is an error only if the caller goes on with this header
        def fit_rows() -> Table:
            fitted = [file.fit_row(row, len(header), require_all_cells=False) for row in body]
            return build_table(name, "line", header, fitted)

        return Table(name, header, lambda: fit_rows().read_chunks(), is_text=True)
    first_row = body[0]
    if header is not None and keep_empty_rows:
        first_row = TextRow(rows[start - 1].line_number + 1, header)
    names = header or _number_columns(max(len(row.cells) for row in body))
    read_chunks = partial(file.read_chunks, names, first_row, bool(header), keep_empty_rows)
    return Table(name, names, read_chunks, is_text=True, has_header=bool(header))


def _has_row_names(header: Sequence[str], rows: Sequence[TextRow]) -> bool:
    """Whether each row starts with a name that has no header cell, as R writes tables."""
    return (
        {len(row.cells) for row in rows} == {len(header) + 1}
        and len({row.cells[0] for row in rows}) == len(rows) > 1
        and all(row.cells[-1].strip() for row in rows)
        and any(_NUMBER.fullmatch(cell) for cell in rows[0].cells[1:])
        and not re.search(r"(?i)(^|[\W_])id$", header[0].strip())
    )


def build_table(name: str, unit: str, header: list[str] | None, rows: Sequence[TextRow]) -> Table:
    """Build an in-memory table. Short rows end in empty cells, and extra columns have no name."""
    columns = list(zip_longest(*(row.cells for row in rows)))
    column_count = max(len(columns), len(header or ()))
    columns += [(None,) * len(rows)] * (column_count - len(columns))
    names = _number_columns(column_count) if header is None else header
    names = [*names, *[""] * (column_count - len(names))]
    table = pa.Table.from_arrays(list(map(build_cells, columns)), names)
    chunk = ArrowChunk.create(table, f"{name}, {unit}", [row.line_number for row in rows])
    return Table.from_chunk(name, names, chunk, is_text=True, has_header=header is not None)


def _number_columns(column_count: int) -> list[str]:
    return [str(position + 1) for position in range(column_count)]


def split_header(
    name: str, rows: Sequence[TextRow], no_header: bool, known_labels: Collection[str]
) -> tuple[list[str] | None, int]:
    """Apply the header rule to the first non-empty rows of delimited text or of a worksheet.

    Return the header, or None if there is none, and the index of the first row of data.
    """
    if not rows:
        raise EntailError(f"{name} is empty. It needs a header and then rows.")
    texts = [["" if cell is None else str(cell) for cell in row.cells] for row in rows]
    follows_gap = [
        index == 0 or rows[index - 1].line_number + 1 < row.line_number
        for index, row in enumerate(rows)
    ]
    is_comment = [cells[0].startswith(COMMENT_PREFIXES) for cells in texts]
    if no_header:
        candidates = [index for index in range(len(rows)) if not is_comment[index]] or [0]
        start = next((i for i in candidates if "".join(texts[i][1:]).strip()), candidates[0])
        start = start if texts[start][0].strip() else candidates[0]  # an indented outline
    else:
        start = _find_header_index(texts, follows_gap)
        if not _is_data_row(texts[start], texts[start + 1 :], known_labels):
            return texts[start], start + 1
    # With no header, only a comment or an empty line sets a title apart from the data.
    while not (follows_gap[start] or is_comment[start - 1]):
        start -= 1
    return None, start


def _find_header_index(rows: Sequence[list[str]], follows_gap: Sequence[bool]) -> int:
    """Return the first row that names most of the columns in use. Titles and notes name few."""
    filled = [{position for position, cell in enumerate(row) if cell.strip()} for row in rows]
    counts = Counter(position for positions in filled for position in positions)
    wide_row_count = sum(len(positions) > 1 for positions in filled)
    in_use = {position for position, count in counts.items() if 2 * count > wide_row_count} - {0}
    # The first column always counts as named, because pandas leaves the index's name empty.
    candidates = [
        index
        for index, positions in enumerate(filled)
        if 3 * (len(positions & in_use) + 1) > 2 * (len(in_use) + 1)
        and (positions != {0} or not wide_row_count)
    ]
    first = candidates[0] if candidates else 0

    # Above a narrow table a note is nearly as wide as the header, so use the cells' types too.
    number_counts = [sum(bool(_NUMBER.fullmatch(cell)) for cell in row) for row in rows]
    above_numbers = [
        index
        for index in range(min(len(rows) - 1, _MAX_TITLE_ROWS))
        if len(filled[index]) > 1 and not number_counts[index] and number_counts[index + 1]
    ]
    if first - 1 in above_numbers and number_counts[first] > 1 and not follows_gap[first]:
        return first - 1  # a header with too few cells
    for index in (index for index in above_numbers if index > first):
        extra_count = len(filled[index]) - len(filled[first])
        is_note = rows[first][0].startswith("#") or number_counts[first] or follows_gap[index]
        # Any other row of words is a row of units, or the header of a second, appended file.
        if extra_count > (0 not in filled[first]) or (
            extra_count >= 0 and is_note and first not in above_numbers
        ):
            return index
    return first


def _is_data_row(row: list[str], later_rows: Sequence[list[str]], labels: Collection[str]) -> bool:
    """Whether the candidate header holds a score, or a text that is like those below it."""
    if any(_SCORE.fullmatch(cell) and normalize_name(cell) not in labels for cell in row):
        return True
    if any(_COLUMN_NAME.fullmatch(cell) for cell in row):
        return False
    for position, cell in enumerate(row):
        below = [cells[position] for cells in later_rows if cells[position:] and cells != row]
        if below and cell.strip() and not _NUMBER.fullmatch(below[0]):
            label_count = sum(normalize_name(other) in labels for other in below)
            if cell == below[0] or (
                normalize_name(cell) in labels and 2 * label_count > len(below)
            ):
                return True
    return False
