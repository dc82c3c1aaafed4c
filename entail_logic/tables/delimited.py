"""Parsing CSV and other delimited text. Every cell stays text.

Arrow receives only buffers that it allocated itself. Given a Python stream or callback, its
read-ahead thread needs the GIL. If it asks for it during interpreter shutdown, it blocks for ever,
and so does the exit handler that joins Arrow's thread pool.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from entail_logic.tables.sources import InputFile
from entail_logic.tables.table import ArrowChunk, TextRow
from entail_logic.utils.errors import EntailError

BLOCK_CHARACTERS = 4 << 20
MAX_CELL_CHARACTERS = 4 << 20
COMMENT_PREFIXES = ("# ", "!")
_MIN_BLOCK_ROWS, _MAX_BLOCK_GROWTH = 1024, 6  # wide tables get larger blocks
_SAMPLE_CHARACTERS, _SAMPLE_LINES = 1 << 17, 60
_DELIMITERS = "\t;,|"  # in order of priority: cells often contain commas, and seldom tabs
_QUOTES_HINT = "Check that its quotes come in pairs, or pass no_quotes=True if they are plain text."


@dataclass(frozen=True)
class DelimitedFile:
    """A text file and its dialect."""

    source: InputFile
    delimiter: str
    skip_rows: int
    no_quotes: bool
    has_padded_quotes: bool  # as in `a, "b,c"`, which Arrow does not parse

    @classmethod
    def open(
        cls, source: InputFile, delimiter: str | None, skip_rows: int, no_quotes: bool
    ) -> DelimitedFile:
        """Detect the dialect from the first lines."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
        with source.open_text() as stream:
            text = next(islice(stream, skip_rows, None), "") + stream.read(_SAMPLE_CHARACTERS)
            text += stream.readline()
        delimiter = delimiter or _detect_delimiter(text, "\t" if source.suffix == ".tsv" else ",")
        padded_quote = rf'(?m)^[^"\n]*{re.escape(delimiter)} +"[^"]'
        has_padded_quotes = '"' in text and bool(re.search(padded_quote, text))
        return cls(source, delimiter, skip_rows, no_quotes, has_padded_quotes)

    def read_rows(self) -> Iterator[TextRow]:
        """Yield every row, including empty ones, with as many cells as it has."""
        for first_line, block in self._read_blocks(self.skip_rows, BLOCK_CHARACTERS // 64):
            yield from self._parse_rows(block, first_line)

    def read_chunks(
        self, header: Sequence[str], first_row: TextRow, has_header: bool, keep_empty_rows: bool
    ) -> Iterator[ArrowChunk]:
        """Yield the rows from `first_row` on. Only a file with no header may have short rows."""
        row_length = sum(len(cell) + 1 for cell in first_row.cells)
        max_size = _MAX_BLOCK_GROWTH * BLOCK_CHARACTERS
        size = int(np.clip(_MIN_BLOCK_ROWS * row_length, BLOCK_CHARACTERS, max_size))
        for first_line, block in self._read_blocks(first_row.line_number - 1, size):
            table = self._parse_with_arrow(block, len(header))
            if table is None:
                rows = [
                    self.fit_row(row, len(header), has_header)
                    for row in self._parse_rows(block, first_line)
                ]
                arrays = [
                    pa.array(cells, pa.string())
                    for cells in zip(*(row.cells for row in rows), strict=True)
                ]
                line_numbers = np.array([row.line_number for row in rows])
            else:
                arrays, line_numbers = table.columns, np.arange(len(table)) + first_line
                if '"' in block and len(table) < block.count("\n"):  # cells with line breaks
                    breaks = sum(pc.count_substring(cells, "\n").to_numpy() for cells in arrays)
                    line_numbers += np.cumsum(breaks) - breaks
            chunk = ArrowChunk.create(
                pa.Table.from_arrays(arrays, list(header)),
                f"{self.source.name}, line",
                line_numbers,
                self.source.estimate_fraction(len(block)),
            )
            yield chunk if keep_empty_rows else _drop_empty_rows(chunk)

    def fit_row(self, row: TextRow, column_count: int, require_all_cells: bool) -> TextRow:
        """Pad or trim a row to `column_count` cells. Only empty cells are trimmed."""
        cells = row.cells
        is_short = require_all_cells and len(cells) < column_count
        if "".join(cells if is_short else cells[column_count:]).strip():
            raise EntailError(
                f"{self.source.name}, line {row.line_number}: {self.delimiter.join(cells)[:60]!r} "
                f"has {len(cells)} cells, but the header has {column_count}. Give each row a cell "
                f"for every column, and put a cell that contains {self.delimiter!r} in double "
                "quotes. If the table starts further down or has another delimiter, pass "
                "skip_rows= or delimiter=."
            )
        return TextRow(row.line_number, cells[:column_count] + [""] * (column_count - len(cells)))

    def _read_blocks(self, skipped_lines: int, size: int) -> Iterator[tuple[int, str]]:
        """Yield blocks of whole rows, each with the number of its first line."""
        delimiter = re.escape(self.delimiter)
        at_cell_start = rf"(?:(?<![^{delimiter}\r\n])|(?<={delimiter} ))"
        # Matches up to the first quote that opens a cell and is not properly closed.
        closed_text = re.compile(
            rf'(?:[^"]++|(?!{at_cell_start})"|"(?:[^"\r\n]++|"")*+"'
            rf'|"(?:[^"]++|"")*+"(?= *+(?:[{delimiter}\r\n]|\Z)))*+'
        )
        line_number = skipped_lines + 1
        with self.source.open_text(newline="") as stream:
            for _ in islice(stream, skipped_lines):
                pass
            while block := stream.read(size) + stream.readline():
                end = 0 if '"' in block and not self.no_quotes else len(block)
                while (match := closed_text.match(block, end)) and match.end() < len(block):
                    end = match.end()
                    more = stream.read(len(block) - end) + stream.readline()
                    if not more or len(block) - end > MAX_CELL_CHARACTERS:
                        raise EntailError(
                            f"{self.source.name}, line {line_number + _count_lines(block[:end])}: "
                            f"a quoted cell is not closed within 4 MB. {_QUOTES_HINT}"
                        )
                    block += more
                if self.delimiter == "\t" and not self.no_quotes and '"' in block:
                    self._validate_tab_quoting(block, line_number)
                yield line_number, block
                line_number += _count_lines(block)

    def _validate_tab_quoting(self, block: str, first_line: int) -> None:
        """TSV is often written with no quoting, and two stray quotes would then merge rows."""
        for match in re.finditer(r'(?<![^\t\n])"(?:[^"]++|"")*+"', block):
            if "\n" in match[0] and "\t" in match[0]:
                start, end = block.rfind("\n", 0, match.start()) + 1, block.find("\n", match.end())
                lines = block[start : end if end >= 0 else None].split("\n")
                if len({line.count("\t") for line in lines if line.strip()}) == 1:
                    raise EntailError(
                        f"{self.source.name}, line {first_line + _count_lines(block[:start])}: a "
                        f"quoted cell spans {len(lines)} lines that each look like a row. "
                        f"{_QUOTES_HINT}"
                    )

    def _parse_rows(self, block: str, first_line: int) -> Iterator[TextRow]:
        reader = csv.reader(
            io.StringIO(block, newline=""),
            delimiter=self.delimiter,
            skipinitialspace=self.has_padded_quotes or self.delimiter == " ",
            quoting=csv.QUOTE_NONE if self.no_quotes else csv.QUOTE_MINIMAL,
        )
        line_number = first_line
        try:
            for cells in reader:
                yield TextRow(line_number, cells)
                line_number = first_line + reader.line_num
        except csv.Error as error:
            raise EntailError(f"{self.source.name}, line {line_number}: {error}.") from error

    def _parse_with_arrow(self, block: str, column_count: int) -> pa.Table | None:
        """Parse a regular block quickly. Return None if it needs the general parser."""
        if self.has_padded_quotes:
            return None
        sink = pa.BufferOutputStream()
        sink.write(block.encode())
        buffer, keys = sink.getvalue(), list(map(str, range(column_count)))
        with suppress(pa.ArrowInvalid):
            return pyarrow.csv.read_csv(
                pa.BufferReader(buffer),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=buffer.size + 1, column_names=keys
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=False if self.no_quotes else '"',
                    newlines_in_values='"' in block,
                    ignore_empty_lines=False,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(keys, pa.string())
                ),
            )
        return None


def _detect_delimiter(text: str, default: str) -> str:
    """Return the delimiter that the most lines contain equally often, outside quoted cells."""
    lines = re.sub(r'(?<![^\t;,| \n])"(?:[^"]++|"")*+"', "", text).split("\n")
    lines = [line for line in lines if line.strip() and not line.startswith(COMMENT_PREFIXES)]
    lines = lines[:_SAMPLE_LINES]
    if 2 * sum("\t" in line.strip() for line in lines) > len(lines):
        return "\t"
    support = {default: 0}
    for delimiter in _DELIMITERS:
        counts = Counter(line.count(delimiter) for line in lines if delimiter in line)
        support[delimiter] = max(counts.values(), default=0)
    best = max(_DELIMITERS, key=support.__getitem__)
    return best if support[best] else default


def _count_lines(text: str) -> int:
    if "\r" not in text:
        return text.count("\n")
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def _drop_empty_rows(chunk: ArrowChunk) -> ArrowChunk:
    is_filled = np.zeros(len(chunk), bool)
    for cells in chunk.data.itercolumns():
        is_filled |= pc.binary_length(pc.utf8_trim_whitespace(cells)).to_numpy() > 0
        if is_filled.all():
            return chunk
    return chunk.take(np.flatnonzero(is_filled))
