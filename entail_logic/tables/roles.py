"""The column roles that labels, scores and taxonomies share: ids and statuses."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow.compute as pc

from entail_logic.tables.cells import (
    Cells,
    has_fractions,
    list_distinct,
    to_floats,
    to_trimmed_text,
)
from entail_logic.tables.table import Chunk, Column, Table
from entail_logic.utils.names import normalize_name

type IdOption = str | int | Sequence[str | int] | None

PANDAS_INDEX_NAMES = ("", "unnamed: 0", "__index_level_0__", "__null_dask_index__")
_ID_NAMES = ("uuid", "index", "file", "filename", "file_name", "path", "url")
_ID_SUFFIX = re.compile(r"(?i:[\W_]id)$|[a-z]I[dD]$")
_MAX_STATUS_VALUES = 30
# Values that say that a row does not hold, or that it holds in another sense.
_NEGATION = re.compile(
    r"not([|_ ](present|relevant|\w+_\w+|enables)|\|.*)?|reject(ed)?|denied|absent|incorrect"
    r"|irrelevant|deleted|removed|retired|obsolete|deprecated|inactive|withdrawn"
    r"|(\w+:)?(related([_ ]?(to|match))?|(\w+[_ ])?regulates|has[_ ]?part|synonym([_ ]?of)?"
    r"|disjoint[_ ]?(from|with)|see[_ ]?also|narrower)"
)


def find_id_columns(
    table: Table,
    rows: Chunk,
    id_option: IdOption,
    candidates: Sequence[Column],
    *,
    allow_repeats: bool = False,
) -> tuple[Column, ...]:
    """Apply the id rule, and return the columns that together identify a row.

    `id_option` names them, or is "" for none. Otherwise the id is one of the `candidates`: a
    column that is named like an id, or a first column that counts the rows or holds text. One
    that never repeats in `rows` is preferred. An unnamed one may repeat only if `allow_repeats`.
    """
    if id_option == "":
        return ()
    if isinstance(id_option, str | int):
        column = table.find_column(id_option)
        return (column,) if column else tuple(map(table.get_column, str(id_option).split(",")))
    if id_option is not None:
        return tuple(map(table.get_column, id_option))

    named = list_id_like_columns(rows, candidates)
    counters = [column for column in named if is_pandas_index(column)]
    named = [column for column in named if column not in counters]
    first = [c for c in candidates[: len(counters) + 1] if c not in counters][:1]
    first = [c for c in first if c.position <= len(counters) and _is_key(rows, c, allow_repeats)]
    unique = [c for c in [*named[:1], *first] if is_unique(rows.get_cells(c))]
    ranked = [*unique, *named, *first, *counters] if allow_repeats else [*named, *counters, *unique]
    return tuple(ranked[:1])


def list_id_like_columns(rows: Chunk, candidates: Iterable[Column]) -> list[Column]:
    """Return the non-empty columns that are named like an id, the likeliest first."""
    ranked = []
    for column in candidates:
        name = normalize_name(column.name)
        signs = [
            name == "id",
            bool(_ID_SUFFIX.search(column.name)),
            name in _ID_NAMES,
            is_pandas_index(column),
        ]
        if any(signs):
            cells = rows.get_cells(column)
            # A column with a name such as "index" or "url" may hold a measurement instead.
            is_measurement = name != "id" and (
                has_fractions(cells)
                or (
                    name in _ID_NAMES and not (is_unique(cells) or np.isnan(to_floats(cells)).any())
                )
            )
            if not is_measurement and list_distinct(cells) != [""]:
                ranked.append((signs.index(True), column))
    return [column for _, column in sorted(ranked)]


def is_pandas_index(column: Column) -> bool:
    """Whether the column has a name that pandas gives to an unnamed index."""
    name = normalize_name(column.name)
    return name in PANDAS_INDEX_NAMES and (column.position == 0 or bool(name))


def is_unique(cells: Cells) -> bool:
    return len(to_trimmed_text(cells).unique()) == len(cells)


def _is_key(rows: Chunk, column: Column, allow_integers: bool) -> bool:
    """Whether a column holds text, counts the rows or, if allowed, holds any integers."""
    cells = rows.get_cells(column)
    numbers = to_floats(cells)
    if 2 * np.isnan(numbers).sum() > len(numbers):
        return list_distinct(cells) != [""]
    counts_rows = len(numbers) > 3 and bool((np.diff(numbers) == 1).all())
    return counts_rows or (allow_integers and not has_fractions(cells))


def read_ids(rows: Chunk, id_columns: Sequence[Column]) -> Cells:
    """Return each row's id as text."""
    return join_ids([rows.get_cells(column) for column in id_columns])


def join_ids(columns: Sequence[Cells]) -> Cells:
    """Join the parts of an id of several columns with commas, and escape their own commas."""
    parts = list(map(to_trimmed_text, columns))
    if len(parts) == 1:
        return parts[0]
    escaped = [pc.replace_substring_regex(part, r"[,\\]", r"\\\0") for part in parts]
    return pc.binary_join_element_wise(*escaped, ",")


def format_id_name(id_columns: Sequence[Column]) -> str:
    """Return the value of `id_column=` that names these columns."""
    return ",".join(column.name for column in id_columns)


def find_negation(cells: Cells) -> str | None:
    """Return a value such as "deleted" or "NOT" if the cells are a status that has one."""
    values = list_distinct(cells)
    if len(values) > _MAX_STATUS_VALUES:
        return None
    return next((value for value in values if _NEGATION.fullmatch(normalize_name(value))), None)
