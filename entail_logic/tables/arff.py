"""Parsing ARFF, dense or sparse."""

import logging
import re
from dataclasses import dataclass
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.tables.cells import to_floats
from entail_logic.tables.sources import InputFile
from entail_logic.utils.errors import EntailError, find_duplicates, format_names

log = logging.getLogger(__name__)

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s++({_QUOTED}|[^\s{{]++)\s*+(\S.*)", re.IGNORECASE)
_CELL = re.compile(rf"(?:^|,)((?:\s*+(?:\d++\s++)?+(?:{_QUOTED}))?+[^,]*+)")
_SPACE_SEPARATED_CELL = re.compile(rf"{_QUOTED}|[^\s,]+")
_BEFORE_COMMENT = re.compile(rf"(?:{_QUOTED}|[^%])*+")
_ROW_WEIGHT = re.compile(r"(?:,\s*+|\s)\{\s*+[\d.eE+-]++\s*+\}$")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_NUMERIC_TYPES = ("numeric", "real", "integer")
_MAX_CLASS_DEPTH = 1000


@dataclass(frozen=True)
class Attribute:
    """The declaration of one column."""

    name: str
    values: tuple[str, ...] | None = None  # of a nominal attribute
    is_text: bool = False
    hierarchy: tuple[str, ...] = ()  # the entries of a Clus attribute, such as "01" and "01/02"

    @cached_property
    def parents(self) -> dict[str, list[str]]:
        """Each class's parents. Clus lists a tree as paths, and a DAG as parent/child links."""
        paths = [entry.split("/", _MAX_CLASS_DEPTH) for entry in self.hierarchy]
        parents: dict[str, list[str]] = {}
        are_pairs = all(len(path) == 2 for path in paths)
        if are_pairs and {path[0] for path in paths} & {"root", *(path[1] for path in paths)}:
            for parent, child in paths:
                if parent != "root":
                    parents.setdefault(parent, [])
                parents.setdefault(child, []).extend([] if parent == "root" else [parent])
            return parents
        for path in paths:
            for depth in range(len(path)):
                parents["/".join(path[: depth + 1])] = ["/".join(path[:depth])] if depth else []
        return parents


@dataclass(frozen=True)
class Arff:
    """A parsed file."""

    name: str
    relation: str
    attributes: list[Attribute]
    numbers: sparse.csr_array  # a nominal value is its position, "?" is NaN, and text is omitted
    line_numbers: NDArray[np.int64]
    class_cells: dict[int, list[str]]  # the cells of each hierarchical attribute


class _CellList(NamedTuple):
    """The cells that a file writes, in coordinate form."""

    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    texts: pa.Array


def is_arff(source: InputFile) -> bool:
    return source.suffix == ".arff" or bool(re.search(rb"(?im)^@relation\s", source.head))


def read_attributes(source: InputFile) -> list[Attribute]:
    """Read only the header."""
    with source.open_text() as stream:
        return _parse_header(stream, source.name)[1]


def read_arff(source: InputFile) -> Arff:
    name = source.name
    with source.open_text() as stream:
        relation, attributes, data_line = _parse_header(stream, name)
        lines = enumerate(map(_strip_comment, stream), data_line + 1)
        rows = {line_number: row for line_number, row in lines if row}
    if not rows or not attributes:
        raise EntailError(f"{name} needs @attribute lines, and rows after @data.")
    if duplicates := find_duplicates(attribute.name for attribute in attributes):
        raise EntailError(f"{name} declares {format_names(duplicates)} twice. Rename one.")

    line_numbers = np.fromiter(rows, np.int64)
    unweighted = [_ROW_WEIGHT.sub("", row) if row[-1] == "}" else row for row in rows.values()]
    if unweighted != list(rows.values()):
        log.info("%s: row weights are not used, so each row counts once.", name)
    cells = _split_rows(name, unweighted, line_numbers, len(attributes))
    class_cells = {i: ["?"] * len(rows) for i, item in enumerate(attributes) if item.hierarchy}
    for column, texts in class_cells.items():
        for index in np.flatnonzero(cells.columns == column):
            texts[cells.rows[index]] = _unquote(cells.texts[index].as_py())
    numbers = _convert_cells(name, cells, line_numbers, attributes)
    return Arff(name, relation, attributes, numbers, line_numbers, class_cells)


def _parse_header(stream: IO[str], name: str) -> tuple[str, list[Attribute], int]:
    """Return the @relation line, the attributes and the number of the @data line."""
    relation, attributes = "", list[Attribute]()
    for line_number, line in enumerate(map(_strip_comment, stream), 1):
        if line.lower().startswith("@data"):
            return relation, attributes, line_number
        if line.lower().startswith("@relation"):
            relation = line
        elif line:
            attributes.append(_parse_attribute(line, f"{name}, line {line_number}"))
    raise EntailError(f"{name} has no @data line, so it is not a complete ARFF file.")


def _strip_comment(line: str) -> str:
    match = _BEFORE_COMMENT.match(line) if "%" in line else None
    return (match[0] if match else line).strip()


def _unquote(text: str) -> str:
    text = text.strip()
    if len(text) < 2 or text[0] not in "'\"" or text[0] != text[-1]:
        return text
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), text[1:-1])


def _parse_attribute(line: str, location: str) -> Attribute:
    if match := _ATTRIBUTE.fullmatch(line):
        name, declaration = _unquote(match[1]), match[2]
        if declaration[0] + declaration[-1] == "{}":
            return Attribute(name, tuple(map(_unquote, _CELL.findall(declaration[1:-1]))))
        type_name, *arguments = declaration.split(maxsplit=1)
        if type_name.lower() == "hierarchical" and arguments:
            entries = filter(None, map(str.strip, arguments[0].split(",")))
            return Attribute(name, is_text=True, hierarchy=tuple(entries))
        if type_name.lower() in (*_NUMERIC_TYPES, "string", "date"):
            return Attribute(name, is_text=type_name.lower() not in _NUMERIC_TYPES)
    raise EntailError(
        f"{location}: cannot read {line[:60]!r}. Expected @attribute, a name, and then numeric, "
        "string, date, {a,list,of,values}, or hierarchical and its classes."
    )


def _convert_cells(
    name: str, cells: _CellList, line_numbers: NDArray[np.int64], attributes: list[Attribute]
) -> sparse.csr_array:
    """Convert the cells to numbers. Attributes that declare the same values form one group."""
    groups = {values: i for i, values in enumerate(dict.fromkeys(a.values for a in attributes))}
    cell_groups = np.array([-1 if a.is_text else groups[a.values] for a in attributes])
    cell_groups = cell_groups[cells.columns]
    order = np.argsort(cell_groups, kind="stable")
    offsets = np.searchsorted(cell_groups[order], np.arange(len(groups) + 1))
    numbers = np.zeros(len(cells.texts))
    for declared_values, group in groups.items():
        members = order[offsets[group] : offsets[group + 1]]
        encoded = cells.texts.take(members).dictionary_encode()
        texts = list(map(_unquote, encoded.dictionary.to_pylist()))
        if declared_values is None:
            lookup = to_floats(pa.chunked_array([texts], pa.string()))
        else:
            positions = {value: position for position, value in enumerate(declared_values)}
            lookup = np.array([positions.get(text, np.nan) for text in texts])
        codes = encoded.indices.to_numpy()
        numbers[members] = lookup[codes]
        is_invalid = ~np.isfinite(lookup) & np.array([text != "?" for text in texts], bool)
        if is_invalid.any():
            index = members[is_invalid[codes].argmax()]
            expected = f"one of {format_names(declared_values)}" if declared_values else "a number"
            raise EntailError(
                f"{name}, line {line_numbers[cells.rows[index]]}: "
                f'"{attributes[cells.columns[index]].name}" is "{cells.texts[index]}", not '
                f"{expected}. Correct it, or write ? if it is unknown."
            )
    shape = len(line_numbers), len(attributes)
    matrix = sparse.csr_array((numbers, (cells.rows, cells.columns)), shape)
    matrix.eliminate_zeros()
    return matrix


def _split_rows(
    name: str, lines: list[str], line_numbers: NDArray[np.int64], column_count: int
) -> _CellList:
    is_sparse = np.array([line[:1] + line[-1:] == "{}" for line in lines])
    bodies = [line[1:-1] if flag else line for line, flag in zip(lines, is_sparse, strict=True)]
    for row in np.flatnonzero(~is_sparse):  # Weka also separates values by tabs and spaces
        if bodies[row].count(",") != column_count - 1:
            values = _SPACE_SEPARATED_CELL.findall(bodies[row])
            bodies[row] = ",".join(values) if len(values) == column_count else bodies[row]
    if any("'" in body or '"' in body for body in bodies):
        lists = pa.array(map(_CELL.findall, bodies), pa.list_(pa.large_string()))
    else:
        lists = pc.split_pattern(pa.array(bodies, pa.large_string()), ",")
    offsets = lists.offsets.to_numpy()
    if len(invalid_rows := np.flatnonzero(~is_sparse & (np.diff(offsets) != column_count))):
        row = invalid_rows[0]
        raise EntailError(
            f"{name}, line {line_numbers[row]} has {np.diff(offsets)[row]} values for "
            f"{column_count} attributes. Give one value for each, "
            f"or a whole {{index value, ...}} row."
        )
    rows = pc.list_parent_indices(lists).to_numpy()
    columns = np.arange(len(rows)) - offsets[rows]
    texts = pc.utf8_trim_whitespace(lists.flatten())
    if not is_sparse.any():
        return _CellList(rows, columns, texts)

    # The cells of a sparse row are pairs of an index and a value. The row {} has none.
    is_written = ~is_sparse[rows] | pc.not_equal(texts, "").to_numpy(zero_copy_only=False)
    rows, columns, texts = rows[is_written], columns[is_written], texts.filter(is_written)
    is_pair = is_sparse[rows]
    pairs = pc.ascii_split_whitespace(texts.filter(is_pair), max_splits=1)
    tokens, starts = pairs.flatten(), pairs.offsets.to_numpy()
    indices = to_floats(pa.chunked_array([tokens.take(starts[:-1])]))
    is_invalid = (np.diff(starts) != 2) | ~np.isin(indices, np.arange(column_count))
    if not is_invalid.any():
        columns[is_pair] = indices
        keys = (rows * column_count + columns)[is_pair]
        order = np.argsort(keys, kind="stable")
        is_invalid[order[1:]] = np.diff(keys[order]) == 0
    if len(invalid_indices := np.flatnonzero(is_pair)[is_invalid]):
        index = invalid_indices[0]
        raise EntailError(
            f'{name}, line {line_numbers[rows[index]]}: cannot read "{texts[index]}". A sparse row '
            f"holds pairs of an index below {column_count} and a value, each index once."
        )
    values = tokens.take(starts[:-1] + 1)
    return _CellList(rows, columns, pc.replace_with_mask(texts, is_pair, values))
