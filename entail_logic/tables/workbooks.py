"""Reading and writing Excel workbooks. This module is imported only when one is used."""

import io
import logging
import math
import re
import warnings
from collections.abc import Iterable
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cache
from typing import IO, Any, NamedTuple
from zipfile import ZipFile

import openpyxl
import pyarrow as pa
from openpyxl.cell import WriteOnlyCell

from entail_logic.tables.cells import to_text
from entail_logic.tables.sources import InputFile
from entail_logic.tables.table import TextRow
from entail_logic.utils.errors import EntailError, format_names, format_suggestion

log = logging.getLogger(__name__)

MAX_UNZIPPED_BYTES = 1 << 30
_MAX_COVER_ROWS = 5
_MAX_ROWS, _MAX_COLUMNS, _MAX_TEXT_LENGTH, _MAX_DIGITS = 1_048_576, 16_384, 32_767, 15  # Excel's
# A workbook stores a character that XML forbids as _xHHHH_, and so must escape that pattern too.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|FFF[EF]|005F)_")


class Sheet(NamedTuple):
    """The non-empty rows of a worksheet."""

    rows: list[TextRow]
    percent_cells: list[tuple[int, int]]  # row number and position of numbers displayed with %


def read_sheet(source: InputFile, sheet_name: str | None) -> Sheet:
    """Read the named sheet, or else the first one that is more than a cover page."""
    try:
        with source.uncompressed_path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            members = ZipFile(file).infolist()
            if any(member.filename == "model.json" for member in members):
                raise EntailError(
                    f"{source.name} is a saved model. `entail-logic predict` applies it, and "
                    "`entail-logic rules` extracts its rule file."
                )
            if sum(member.file_size for member in members) > MAX_UNZIPPED_BYTES:
                raise EntailError(f"{source.name} unzips to over 1 GB. Save it as CSV or Parquet.")
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return _choose_sheet(source, workbook, sheet_name)
    except EntailError:
        raise
    except Exception as error:  # openpyxl propagates whatever its zip and XML readers raise
        raise EntailError(
            f"Cannot read {source.name} as a workbook: {error}. Save it as .xlsx or CSV."
        ) from error


def _choose_sheet(source: InputFile, workbook: openpyxl.Workbook, name: str | None) -> Sheet:
    names = [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    if name is not None and name not in workbook.sheetnames:
        raise EntailError(
            f'{source.name} has no sheet "{name}".{format_suggestion(name, names)} '
            f"Its sheets are {format_names(names)}."
        )
    sheets = {}
    for candidate in names if name is None else [name]:
        sheets[candidate] = _read_rows(workbook[candidate])
        if sum(len(row.cells) > 1 for row in sheets[candidate].rows) > _MAX_COVER_ROWS:
            break
    largest = max(sheets, key=lambda key: sum(len(row.cells) for row in sheets[key].rows))
    if name is None and len(names) > 1:
        log.info('%s: reading sheet="%s".', source.name, largest)
    return sheets[largest]


def _read_rows(worksheet: Any) -> Sheet:
    worksheet.reset_dimensions()  # some programs state a wrong size, which would truncate the table
    sheet = Sheet([], [])
    for row_number, row in enumerate(worksheet.iter_rows(), 1):
        values = [_unescape_text(cell.value) for cell in row]
        while values and (values[-1] is None or not str(values[-1]).strip()):
            values.pop()
        if values:
            sheet.rows.append(TextRow(row_number, values))
        sheet.percent_cells.extend(
            (row_number, position)
            for position, value in enumerate(values)
            if isinstance(value, int | float) and _is_percent_format(row[position].number_format)
        )
    return sheet


def _unescape_text(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)


@cache
def _is_percent_format(number_format: str) -> bool:
    """A quoted or escaped % is only displayed, and does not multiply by 100."""
    return "%" in re.sub(r'"[^"]*"|[\\_*].', "", number_format)


def write_sheet(tables: Iterable[pa.Table], file: IO[bytes]) -> None:
    """Write tables with the same columns as one worksheet."""
    workbook = openpyxl.Workbook(write_only=True)
    worksheet, row_count = workbook.create_sheet(), 1
    try:
        for index, table in enumerate(tables):
            if index == 0:
                worksheet.append([_create_cell(worksheet, name) for name in table.column_names])
            row_count += len(table)
            if row_count > _MAX_ROWS or table.num_columns > _MAX_COLUMNS:
                raise EntailError(
                    f"A sheet holds at most {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns. "
                    "Write .csv or .parquet instead."
                )
            columns = [to_text(c) if pa.types.is_nested(c.type) else c for c in table.columns]
            for values in zip(*(cells.to_pylist() for cells in columns), strict=True):
                worksheet.append([_create_cell(worksheet, value) for value in values])
    except BaseException:
        worksheet.close()
        raise
    buffer = io.BytesIO()  # a zip writer seeks, which a compressed stream cannot
    workbook.save(buffer)
    file.write(buffer.getbuffer())


def _create_cell(worksheet: Any, value: Any) -> Any:
    if value is None or value == "" or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, bool | date | time | timedelta) and not getattr(value, "tzinfo", None):
        return value
    text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
    if len(text) > _MAX_TEXT_LENGTH:
        raise EntailError(
            f"A cell of a workbook holds at most {_MAX_TEXT_LENGTH:,} characters, but "
            f"{text[:40]!r} has {len(text):,}. Write .csv or .parquet instead."
        )
    is_exact_integer = isinstance(value, int | Decimal) and abs(value) < 10**_MAX_DIGITS
    is_number = is_exact_integer or (isinstance(value, float) and math.isfinite(value))
    cell = WriteOnlyCell(worksheet, text)
    # By default openpyxl makes "=A1" a formula and rounds floats to 16 digits.
    cell.data_type = "n" if is_number else "s"
    return cell
