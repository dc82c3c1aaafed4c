"""Converting cells to text, numbers and Python collections."""

import ast
import csv
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

type Cells = pa.ChunkedArray

MISSING_WORDS = frozenset(["na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"])

_NUMBER = r"[-+]?(?:\d++\.?+\d*+|\.\d++)(?:e[-+]?\d++)?+"
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_PRINTED_ITEM = re.compile(rf"(?:np\.\w++\()?({_QUOTED}|{_NUMBER}|True|False)\)?")
# A flat list, tuple, set or array as Python, numpy or R prints it.
_PRINTED_LIST = re.compile(
    rf"(?:(?:array|frozenset|set|c|list)\()?[\[{{(]?((?:\s*+{_PRINTED_ITEM.pattern}\s*+,?)*+)"
    r"\s*+[\]})]?(?:,\s*dtype=[^)]*+)?\)?"
)
_COLLECTION_START = re.compile(
    r"""[\[{]|\((?:['")]|np\.|\d+,)|(?:array|frozenset|set)\(|(?:c|list)\([")\d]"""
)
_POSTGRES_ITEM = r'"(?:[^"\\]|\\.)*+"|[^{}\[\],"\'\\]++'
_POSTGRES_ARRAY = re.compile(rf"\{{(?:{_POSTGRES_ITEM})(?:,(?:{_POSTGRES_ITEM}))*+\}}")
_R_EMPTY_VECTOR = re.compile(r"(character|integer|numeric|logical)\(0\)")
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, csv.Error)
_SCALAR_TYPES = {
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
    frozenset([str]): pa.string(),
}


def infer_type(values: Sequence[Any]) -> pa.DataType | None:
    """Return the type of scalars or flat lists: null for no value, and None for a mix."""
    types = frozenset(map(type, values)) - {type(None)}
    if types != {list}:
        return _SCALAR_TYPES.get(types) if types else pa.null()
    item_type = infer_type([item for value in values if value for item in value])
    return None if item_type is None or is_list_type(item_type) else pa.list_(item_type)


def build_cells(values: Sequence[Any], data_type: pa.DataType | None = None) -> Cells:
    """Convert Python values to `data_type` or to the type that they share, and else to text."""
    data_type = data_type or infer_type(values)
    if data_type is not None:
        with suppress(pa.ArrowException, OverflowError):
            return pa.chunked_array([pa.array(values, data_type)])
    return pa.chunked_array([pa.array(map(format_value, values), pa.string())])


def concatenate_cells(pieces: Sequence[Cells]) -> Cells:
    """Join the pieces of one column, as floats or text if their types differ."""
    types = {piece.type for piece in pieces}
    if len(types) > 1:
        are_numbers = all(pa.types.is_floating(t) or t == pa.int8() for t in types)
        pieces = [piece.cast(pa.float64()) if are_numbers else to_text(piece) for piece in pieces]
    return pa.chunked_array([chunk for piece in pieces for chunk in piece.chunks], pieces[0].type)


def format_value(value: Any) -> str | None:
    """Return a Python value as the text of a cell. A list or a dictionary becomes JSON."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)


def is_numeric_type(data_type: pa.DataType) -> bool:
    checks = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    return any(check(data_type) for check in checks)


def is_list_type(data_type: pa.DataType) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(check(data_type) for check in checks)


def to_text(cells: Cells) -> Cells:
    """Convert to text, with the digits that restore each float. Null cells stay null."""
    with suppress(pa.ArrowException):
        return cells.cast(pa.string())
    return pa.chunked_array([list(map(format_value, cells.to_pylist()))], pa.string())


def to_trimmed_text(cells: Cells) -> Cells:
    """Convert to text without surrounding whitespace. Null cells become ""."""
    return pc.utf8_trim_whitespace(to_text(cells)).fill_null("")


def to_floats(cells: Cells) -> NDArray[np.float64]:
    """Convert to float64, with NaN for a cell that is not a number. Accepts decimal commas."""
    with suppress(pa.ArrowException):
        cells[:1].cast(pa.float64(), safe=False)  # a failing cast of a whole column is slow
        return cells.cast(pa.float64(), safe=False).to_numpy()
    text = pc.replace_substring(to_trimmed_text(cells), ",", ".")
    with suppress(pa.ArrowException):
        return text.cast(pa.float64()).to_numpy()
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    pattern = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
    is_number = pc.match_substring_regex(text, pattern, ignore_case=True)
    return pc.if_else(is_number, text, "nan").cast(pa.float64()).to_numpy()


def has_numbers(cells: Cells) -> bool:
    """Whether at least half of the cells are numbers or percentages."""
    return bool(2 * np.isnan(_to_floats_ignoring_percent(cells)).sum() <= len(cells))


def has_fractions(cells: Cells) -> bool:
    """Whether the cells are numbers of which some are not integers."""
    numbers = _to_floats_ignoring_percent(cells)
    return has_numbers(cells) and bool((numbers[np.isfinite(numbers)] % 1).any())


def _to_floats_ignoring_percent(cells: Cells) -> NDArray[np.float64]:
    if pa.types.is_nested(cells.type):
        return np.full(len(cells), np.nan)
    numbers = to_floats(cells)
    if np.isnan(numbers).any() and not is_numeric_type(cells.type):
        return to_floats(pc.utf8_rtrim(to_trimmed_text(cells), "%"))
    return numbers


def list_distinct(cells: Cells) -> list[str]:
    """Return the distinct trimmed texts, in order of first occurrence."""
    return list(to_trimmed_text(cells).unique().to_pylist())


def parse_collection(text: str) -> list[Any] | dict[Any, Any] | None:
    """Parse a list or an object as JSON, Python, numpy, R or PostgreSQL prints it; else None.

    >>> parse_collection("['sea' 'sky']"), parse_collection("{sea,sky}"), parse_collection("sea")
    (['sea', 'sky'], ['sea', 'sky'], None)
    """
    if _R_EMPTY_VECTOR.fullmatch(text):
        return []
    if not (_COLLECTION_START.match(text) and text[-1] in "]})"):
        return None
    with suppress(*_PARSE_ERRORS):
        return json.loads(text)
    with suppress(*_PARSE_ERRORS), warnings.catch_warnings(action="ignore"):  # on invalid escapes
        if match := _PRINTED_LIST.fullmatch(text):
            return [ast.literal_eval(item) for item in _PRINTED_ITEM.findall(match[1])]
        if _POSTGRES_ARRAY.fullmatch(text) and ": " not in text:
            return next(csv.reader([text[1:-1]], escapechar="\\"))
        value = ast.literal_eval(text)
        return value if isinstance(value, dict) else list(value)
    return None


def resolve_path(value: Any, path: Sequence[str]) -> Any:
    """Follow keys and list positions into a nested value. Return None if one is missing.

    A key that meets a list is applied to each item, and the results are flattened.

    >>> resolve_path({"subjects": [{"uri": "a"}, {"uri": "b"}]}, ["subjects", "uri"])
    ['a', 'b']
    """
    for depth, step in enumerate(path):
        if isinstance(value, dict):
            value = value.get(step)
        elif not isinstance(value, list):
            return None
        elif step.isdecimal():
            value = value[int(step)] if int(step) < len(value) else None
        else:
            results = (resolve_path(item, path[depth:]) for item in value)
            return [item for result in results for item in to_list(result)]
    return value


def to_list(value: Any) -> list[Any]:
    """Return a list as it is, None as an empty list, and any other value as a list of one."""
    if isinstance(value, list):
        return value
    return [] if value is None else [value]
