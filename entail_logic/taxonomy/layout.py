"""Detecting which column of a taxonomy's table has which role."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from entail_logic.tables.cells import (
    MISSING_WORDS,
    list_distinct,
    parse_collection,
    to_trimmed_text,
)
from entail_logic.tables.reader import TableOptions
from entail_logic.tables.roles import find_negation
from entail_logic.tables.table import Chunk, Column, Table
from entail_logic.utils.errors import EntailError, format_names
from entail_logic.utils.names import normalize_name

type FieldName = str | int  # a column's name or dotted path, or its position from 1

SHAPES = (
    "A hierarchy is read from columns headed child and parent (or id, parent and name), a column "
    "for each level, one path such as Tools > Saws per line, a parent and its children on each "
    "line, JSON, OBO or Clus ARFF."
)
_PATH_SEPARATORS = (">", "::", "|", "\u2192", "\u00bb", "/", "\\", ".")  # in order of priority
_NO_TERM = MISSING_WORDS | {"", "-", "-1"}
_ID_WORD = r"(ids?|codes?|keys?|uris?|iris?)"
# Tried in order, on a column name in lower-case words.
_ROLE_PATTERNS = {
    "level": r"(\w+ )?(tier|level|lvl|l|category|cat) ?\d+( name| label)?",
    "grandparent": r"grand ?parent( \w+)?",
    "status": r"(\w+ )?(status|state)|(is )?(active|enabled|valid|deleted|obsolete|deprecated)"
    r"|(relation\w*|rel|predicate|pred)( \w+)?|(link|edge) (type|kind)|(deleted|retired) (at|on)",
    "parent": r"(\w+ )?(parents?|broader)( \w+){0,2}|super ?(class|category)|is a|sub ?class of",
    "children": r"children( \w+)?|child (\w+s|\d+)|narrower|sub ?(classes|categories)",
    "child": r"child( \w+){0,2}|sub ?class",
    "subcategory": r"(sub ?)+category",
    "path": r"((full|category|class|label|tag|term|taxonomy) )*(path|breadcrumbs?)|full name",
    "id": rf"(\w+ )?{_ID_WORD}|mid|qcode|label ?name",
    "name": r"(\w+ )?(name|label|title|term|tag|category|class)",
    "endpoint": r"source|target|from|to",  # of a link whose direction is not stated
}
_IMPLYING_RELATION = re.compile(r"(\w+ )?(is ?a|part ?of|sub ?class ?of|broader)|")


@dataclass(frozen=True)
class TaxonomyOptions(TableOptions):
    """What a taxonomy's file does not show. `load_hierarchy` documents each option."""

    first: str | None = None
    id: FieldName | None = None
    child: FieldName | None = None  # a synonym of `id`
    parent: FieldName | None = None
    children: FieldName | None = None
    name: FieldName | None = None
    path: FieldName | None = None
    levels: Sequence[FieldName] | str = ()
    separator: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.first not in (None, "child", "parent"):
            raise EntailError(f'first= must be "child" or "parent", got "{self.first}".')
        if key := next((key for key, value in vars(self).items() if value == ""), None):
            raise EntailError(f'The hierarchy option "{key}" is empty. Give it a value.')

    @property
    def named_fields(self) -> dict[str, FieldName]:
        """The field that the options name for each role, except the levels."""
        names = {"id": self.child or self.id, "parent": self.parent, "children": self.children}
        names |= {"name": self.name, "path": self.path}
        return {role: name for role, name in names.items() if name is not None}

    def get_role(self, name: str) -> str:
        """Return the role of the field of this name, or "". A named role is never guessed."""
        named_fields = self.named_fields
        for role, field_name in named_fields.items():
            if normalize_name(str(field_name)) == normalize_name(name):
                return role
        role = guess_role(name)
        return "" if ("id" if role == "child" else role) in named_fields else role


@dataclass(frozen=True)
class TaxonomyLayout:
    """The role of each column. Exactly one of relatives, `levels`, `path` and `first` is set."""

    id: Column | None = None
    name: Column | None = None
    alias: Column | None = None  # an id that the relatives do not refer to
    parents: tuple[Column, ...] = ()
    children: tuple[Column, ...] = ()
    levels: tuple[Column, ...] = ()
    path: Column | None = None
    separator: str | None = None
    first: str | None = None  # each row is a term of this kind, and then its relatives

    def to_keywords(self) -> dict[str, Any]:
        """Return the keywords of `load_hierarchy` that declare this layout."""
        columns = {"id": self.id, "name": self.name, "path": self.path}
        columns |= {"parent": next(iter(self.parents), None)}
        columns |= {"children": next(iter(self.children), None)}
        keywords = {role: column.name for role, column in columns.items() if column}
        levels = [column.name for column in self.levels]
        return keywords | {"levels": levels, "separator": self.separator, "first": self.first}


def split_words(name: str) -> str:
    """Return "parent id" for any of "parentID", "Parent_Id" and "# parent id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", name).lower()))


@lru_cache(maxsize=256)
def guess_role(name: str) -> str:
    words = split_words(name)
    return next((role for role, regex in _ROLE_PATTERNS.items() if re.fullmatch(regex, words)), "")


def assign_roles(table: Table, options: TaxonomyOptions) -> dict[Column, str]:
    """Return each column's role, from the options or else from its name."""
    roles = {column: options.get_role(column.name) for column in table.columns}
    if options.levels or options.path:  # the options declare the shape
        linking = {"parent", "children", "level", "subcategory", "grandparent"}
        roles = {column: "" if role in linking else role for column, role in roles.items()}
    elif "subcategory" in roles.values() and "parent" not in roles.values():
        roles |= {c: "level" for c in roles if split_words(c.name).endswith("category")}
    for role, name in options.named_fields.items():
        roles[_get_field(table, name)] = role
    return roles | dict.fromkeys(_get_levels(table, options), "level")


def _get_field(table: Table, name: FieldName) -> Column:
    is_position = str(name).isdecimal() and 0 < int(name) <= len(table.columns)
    if is_position and table.find_column(name) is None:
        return table.columns[int(name) - 1]
    return table.get_column(name, "Check the options of the hierarchy.")


def _get_levels(table: Table, options: TaxonomyOptions) -> list[Column]:
    names = options.levels.split(",") if isinstance(options.levels, str) else options.levels
    if len(names) == 1:  # a range or a pattern
        return table.select_columns(names)
    return [_get_field(table, name) for name in names]


def has_links(roles: Collection[str]) -> bool:
    """Whether columns in these roles can state a hierarchy."""
    counts = Counter(roles)
    has_relatives = len(roles) > 1 and counts["parent"] + counts["children"] > 0
    return has_relatives or counts["path"] > 0 or counts["level"] > 1


def detect_layout(table: Table, rows: Chunk, options: TaxonomyOptions) -> TaxonomyLayout:
    """Detect the layout of a table whose header or options state its links."""
    roles = assign_roles(table, options)

    def list_columns(*names: str) -> list[Column]:
        return [column for name in names for column, role in roles.items() if role == name]

    if not has_links(roles.values()):
        raise EntailError(
            f"{table.name}: none of the fields {format_names(table.column_names)} is known to hold "
            'parents, children, paths or levels. Name them, as in load_hierarchy(id="NAME", '
            'parent="NAME").'
        )
    if grandparents := list_columns("grandparent"):
        column = grandparents[0]
        raise EntailError(
            f'{table.name}: the links to "{column.name}" would be lost. Name the columns from the '
            f'top down, as in load_hierarchy(levels="{column.name},parent,child").'
        )
    ids = [c for c in list_columns("id") if "id" in options.named_fields or _is_key(rows, c)]
    layout = TaxonomyLayout(id=next(iter(ids), None), name=next(iter(list_columns("name")), None))
    if list_columns("parent", "children"):
        layout = _detect_relatives(table, rows, roles, options, layout)
    elif len(levels := list_columns("level")) > 1:
        levels.sort(key=lambda column: int("0" + "".join(re.findall(r"\d", column.name))))
        layout = TaxonomyLayout(layout.id, levels=tuple(_get_levels(table, options) or levels))
    else:
        path = list_columns("path")[0]
        separator = options.separator or detect_separator(read_texts(rows, path))
        if separator is None:
            raise EntailError(
                f'{table.name}: it is not clear what joins the parts of each "{path.name}". '
                'Name it, as in load_hierarchy(separator="/").'
            )
        layout = replace(layout, path=path, separator=separator)
    filtered = options.row_filter.find_columns(table).values()
    for column in list_columns("status", ""):
        if column not in filtered and column != layout.id:
            _validate_unused_column(table, rows, column, roles[column] == "status")
    return layout


def _validate_unused_column(table: Table, rows: Chunk, column: Column, is_status: bool) -> None:
    """Refuse a column that may say that some links do not hold."""
    values = list_distinct(rows.get_cells(column))
    are_implications = all(_IMPLYING_RELATION.fullmatch(split_words(value)) for value in values)
    negation = find_negation(rows.get_cells(column))
    if negation or (is_status and len(values) > 1 and not are_implications):
        example = next((value for value in values if value != negation), "VALUE")
        raise EntailError(
            f'{table.name}: "{column.name}" holds {format_names(values, 4)}, so some links may not '
            f'apply. Select the rows that do, as in where={{"{column.name}": "{example}"}}, or '
            f'all rows with where={{"{column.name}": "*"}}.'
        )


def _detect_relatives(
    table: Table,
    rows: Chunk,
    roles: dict[Column, str],
    options: TaxonomyOptions,
    layout: TaxonomyLayout,
) -> TaxonomyLayout:
    """Choose the columns of relatives, and as the id the column that they refer to."""

    def list_columns(*names: str) -> list[Column]:
        return [column for name in names for column, role in roles.items() if role == name]

    def compute_overlap(key: Column, relatives: Column) -> float:
        terms = set(read_texts(rows, key))
        referenced = {term for row in read_relatives(rows, relatives, terms) for term in row}
        return len(referenced & terms) / max(len(referenced), 1)

    def holds_ids(column: Column) -> bool:
        return bool(re.search(rf"\b{_ID_WORD}$", split_words(column.name)))

    relatives = list_columns("parent", "children")
    keys = list_columns("child", "id", "name", "subcategory", "path")
    if "id" in options.named_fields:
        keys = list_columns("id")
    elif not keys and list_columns("parent") and list_columns("children"):
        keys, relatives = list_columns("parent"), list_columns("children")
    else:
        is_pair = sum(bool(column.name) for column in roles) == 2
        keys += [
            column
            for column in list_columns("", "endpoint", "level")
            if (is_pair and column.name)
            or (_is_key(rows, column) and any(compute_overlap(column, r) > 0.5 for r in relatives))
        ]
    if not keys:
        raise EntailError(
            f"{table.name}: it is not clear which of {format_names(table.column_names)} identifies "
            'the term of each row. Name it, as in load_hierarchy(id="NAME").'
        )
    pairs = [(key, column) for key in keys for column in relatives]
    if len(pairs) > 1:
        pairs.sort(key=lambda pair: (-compute_overlap(*pair), len(set(map(holds_ids, pair)))))
    key, best = pairs[0]
    if roles[key] == "name" and holds_ids(best) and not compute_overlap(key, best):
        raise EntailError(
            f'{table.name}: "{best.name}" holds ids, but no column has the id of each '
            f'"{key.name}". Add it, or name it with load_hierarchy(id="NAME").'
        )
    # "parent 1" goes with "parent 2", and "parent" with "children", but not with "parent name".
    stems = {column: split_words(column.name).rstrip("0123456789 ") for column in relatives}
    chosen = [
        column
        for column in relatives
        if stems[column] == stems[best]
        or (roles[column] != roles[best] and compute_overlap(key, column))
    ]
    return TaxonomyLayout(
        id=key,
        name=layout.name,
        alias=layout.id if layout.id != key else None,
        parents=tuple(column for column in chosen if roles[column] == "parent"),
        children=tuple(column for column in chosen if roles[column] == "children"),
    )


def _is_key(rows: Chunk, column: Column) -> bool:
    texts = list(filter(None, read_texts(rows, column)))
    return len(set(texts)) == len(texts)


def format_term(value: Any) -> str:
    """Return the term that a JSON value names. An object is a reference, or a name by language."""
    if isinstance(value, dict):
        ids = (item for key, item in value.items() if guess_role(str(key)) == "id")
        return format_term(next(ids, None) or list(value.values()))
    if isinstance(value, list):
        return format_term(value[0]) if value else ""
    return "" if value is None else str(value).strip()


def read_texts(rows: Chunk, column: Column, is_list: bool = False) -> list[str]:
    """Return one term per row. With `is_list`, a cell that lists several is left as text."""
    texts = to_trimmed_text(rows.get_cells(column)).to_pylist()
    # pandas writes integers as floats if their column has an empty cell.
    if all(re.fullmatch(r"(-?\d+\.0)?", text) for text in texts) and not is_list:
        return [text.removesuffix(".0") for text in texts]
    return [
        format_term(parse_collection(text) or text)
        if text.startswith(('{"', '["')) and not is_list
        else text
        for text in texts
    ]


def read_relatives(rows: Chunk, column: Column, terms: Collection[str]) -> list[list[str]]:
    """Return the terms in each cell of a column of parents or children."""
    texts = read_texts(rows, column, is_list=True)
    filled = {text for text in texts if text.lower() not in _NO_TERM}
    are_floats = filled.isdisjoint(terms) and all(re.fullmatch(r"-?\d+\.0", t) for t in filled)
    is_plural = split_words(column.name).endswith(("s", "children"))
    # Where other references resolve, a 0 that has no row marks a root.
    no_term = _NO_TERM if filled.isdisjoint(terms) and not are_floats else _NO_TERM | {"0"}

    def split_cell(text: str) -> list[str]:
        if text in terms:
            return [text] if text else []
        items = parse_collection(text)
        if items is None:
            separator = next((mark for mark in "|;," if mark in text), "|")
            parts = [part.strip(" []") for part in text.split(separator)]
            items = parts if is_plural or all(part in terms for part in parts) else [text]
        texts = map(format_term, [items] if isinstance(items, dict) else items)
        names = (_match_number(name, terms, are_floats) for name in texts)
        return [name for name in names if name and (name in terms or name.lower() not in no_term)]

    return list(map(split_cell, texts))


def _match_number(name: str, terms: Collection[str], is_float: bool) -> str:
    """A spreadsheet may write the id 100 as 100.0 or 1E+02."""
    if name in terms or not re.fullmatch(r"-?\d{1,15}\.0+|\d(\.\d+)?[Ee]\+\d\d?", name):
        return name
    integer = str(int(float(name)))
    return integer if is_float or integer in terms else name


def detect_separator(paths: Sequence[str]) -> str | None:
    """Return what joins the parts of these paths, or None if they are not paths.

    Names may contain any character, so most lines must share their root with another line.
    """
    distinct, support = set(filter(None, paths)), {}
    for separator in _PATH_SEPARATORS:
        splits = [path.strip(separator).split(separator) for path in distinct]
        root_counts = Counter(parts[0].strip() for parts in splits)
        deep_roots = [parts[0].strip() for parts in splits if len(parts) > 1]
        shared_count = sum(root_counts[root] > 1 for root in deep_roots)
        covered_count = sum(root_counts[root] for root in set(deep_roots))
        is_spaced = separator == ">" and any(" > " in path for path in distinct)
        # The one dot of a code such as E11.65 does not separate its levels.
        is_code = separator == "." and (
            max(map(len, splits), default=0) < 3 or any(" " in path for path in distinct)
        )
        is_tree = 2 * shared_count > len(deep_roots) and 2 * covered_count >= len(splits)
        if deep_roots and not is_code and (is_spaced or is_tree or len(deep_roots) == len(splits)):
            support[separator] = shared_count + is_spaced
    return max(support, key=support.__getitem__, default=None)


def detect_headerless_layout(table: Table, rows: Chunk, options: TaxonomyOptions) -> TaxonomyLayout:
    """Detect the layout of two or more columns with no header."""
    columns = tuple(table.columns)
    cells = list(zip(*(read_texts(rows, column) for column in columns), strict=True))
    if options.first is not None:
        return TaxonomyLayout(first=options.first)
    if all(sum(map(bool, row)) == 1 for row in cells):  # an outline
        return TaxonomyLayout(levels=columns)
    if _lists_every_prefix(cells):
        return TaxonomyLayout(levels=columns)
    has_ids = _is_key(rows, columns[0]) and len({row[1:] for row in cells}) == len(cells)
    if has_ids and len(columns) > 2 and _lists_every_prefix([row[1:] for row in cells]):
        return TaxonomyLayout(id=columns[0], levels=columns[1:])
    paths = [row[1] for row in cells] if has_ids and len(columns) == 2 else []
    separator = paths and (options.separator or detect_separator(paths))
    if separator and {row[0] for row in cells}.isdisjoint(paths):
        return TaxonomyLayout(id=columns[0], path=columns[1], separator=separator)
    lengths = {len(_trim_row(row)) for row in cells}
    is_grouped = all(all(_trim_row(row)) for row in cells) and (len(lengths) > 1 or lengths == {2})
    pairs = [(row[0], other) for row in cells for other in row[1:] if other]
    if first := is_grouped and detect_direction(pairs):
        return TaxonomyLayout(first=first)
    raise EntailError(
        f"{table.name}, line {rows.line_numbers[0]}: it is not clear which column is the child. If "
        'each line is a term and its relatives, pass load_hierarchy(first="parent") or '
        'first="child". Otherwise name the columns, as in load_hierarchy(id=1, parent=2) or '
        'levels="1,2,3", or a column of paths and what joins them, as in load_hierarchy(path=1, '
        f'separator="/"). {SHAPES}'
    )


def _trim_row(row: tuple[str, ...]) -> tuple[str, ...]:
    return row[: max((position + 1 for position, cell in enumerate(row) if cell), default=0)]


def _lists_every_prefix(rows: Sequence[tuple[str, ...]]) -> bool:
    """Whether each row adds one name to another row, as in a table of levels."""
    paths = set(map(_trim_row, rows))
    return all(all(path) and path[:-1] in paths for path in paths if len(path) > 1)


def detect_direction(pairs: Sequence[tuple[str, str]]) -> str | None:
    """Return which end comes first, if there are 20 links that branch like a tree one way only."""
    if len(pairs) < 20 or any(left == right for left, right in pairs):
        return None
    left, right = map(set, zip(*pairs, strict=True))
    for first, children, parents in (("child", left, right), ("parent", right, left)):
        leaf_count, root_count = len(children - parents), len(parents - children)
        is_sparse = len(pairs) <= 1.3 * len(children)
        if is_sparse and leaf_count >= 3 * root_count > 0 and root_count < len(parents):
            return first
    return None
