"""The entry points for taxonomies: from a file of any shape, and from Python objects."""

import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from entail_logic.logic.hierarchy import Hierarchy, Link
from entail_logic.logic.relations import Literal, Source
from entail_logic.tables.arff import read_attributes
from entail_logic.tables.reader import build_table, detect_table_format, load_table, open_table
from entail_logic.tables.sources import RULE_FORMATS, InputFile, get_format_suffix, read_text
from entail_logic.tables.table import Table, TextRow
from entail_logic.taxonomy.documents import FlatTree, read_json
from entail_logic.taxonomy.layout import (
    SHAPES,
    TaxonomyOptions,
    assign_roles,
    detect_direction,
    detect_headerless_layout,
    detect_layout,
    detect_separator,
    guess_role,
    has_links,
    read_texts,
)
from entail_logic.taxonomy.links import decode_groups, decode_paths, decode_table
from entail_logic.taxonomy.obo import read_obo
from entail_logic.utils.errors import EntailError
from entail_logic.utils.files import FilePath

log = logging.getLogger(__name__)

# For a file whose suffix names no format, such as rules.txt. Tried in order.
_FORMAT_PATTERNS = {
    "dimacs": r"^p +cnf ",
    "obo": r"^\[Term\]",
    "arff": r"^@(?i:relation)\s",
    "json": r'\A\s*(\{\s*"|\[\s*["\[{])',
    "XML or RDF": r"\A\s*<[?\w]|^@prefix ",
    "problog": r"^[ \t]*+(%|/\*|:-|(([\d.]+|t\([\w.]+\))\s*::\s*)?[a-z]\w*\((.*\)\.|.*:-|[\"\[]))",
    "YAML": r"\A---$|^[ ]*+- \w+:( |$)|^\w[\w ]*+:\n +\S",
}
_ID_AND_PATH = re.compile(r"((?=\S*?[\d/])\S++)\s++[-:]\s++(.+)")  # "7 - Tools > Saws"


@dataclass(frozen=True)
class TaxonomyPath(os.PathLike[str]):
    """A path, with the options for reading it if it holds a taxonomy."""

    path: FilePath
    options: TaxonomyOptions

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    __str__ = __fspath__


@dataclass(frozen=True)
class OpenRuleFile:
    """A file of rules and its format: "problog", "dimacs", or one that `read_taxonomy` takes."""

    file: InputFile
    format: str
    text: str  # empty for a workbook or Parquet
    options: TaxonomyOptions

    @property
    def name(self) -> str:
        return self.file.name


def open_rule_source(path: FilePath) -> OpenRuleFile:
    """Read a file of rules, and detect its format from its suffix or else its content."""
    options = path.options if isinstance(path, TaxonomyPath) else TaxonomyOptions()
    file_format = RULE_FORMATS.get(get_format_suffix(path))
    file = InputFile(path, None if file_format == "problog" else options.encoding)
    if detect_table_format(file) in ("parquet", "xlsx"):
        return OpenRuleFile(file, "table", "", options)
    text = read_text(file)
    matches = (name for name, regex in _FORMAT_PATTERNS.items() if re.search(regex, text, re.M))
    default = "table" if text.strip() else "problog"
    return OpenRuleFile(file, file_format or next(matches, default), text, options)


def read_taxonomy(source: OpenRuleFile) -> Hierarchy:
    """Return the hierarchy in a file that is neither ProbLog nor DIMACS."""
    name, options = source.name, source.options
    match source.format:
        case "obo":
            content: Hierarchy | Table = read_obo(source.text, name)
        case "json":
            content = read_json(source.text, name, options)
        case "arff":
            classes = (
                item for each in read_attributes(source.file) for item in each.parents.items()
            )
            links = (
                Link(c, parent, Source(name, 0)) for c, parents in classes for parent in parents
            )
            content = Hierarchy(tuple(links))
        case "table":
            content = _read_path_lines(source) or _open_table(source)
        case _:
            raise EntailError(f"{name} is {source.format}, which is not read. {SHAPES}")
    if isinstance(content, Table):
        tree = _read_table(content, options, has_lines=source.format == "table")
    else:
        options.row_filter.validate_unused(name)
        tree = content
    if not tree and source.format != "obo":
        raise EntailError(f"{name} links no term to a parent. {SHAPES}")
    return tree


def _read_path_lines(source: OpenRuleFile) -> Hierarchy | None:
    """Read whole lines as paths, whose names may contain commas and quotes; or return None."""
    options = source.options
    numbered = list(enumerate(map(str.strip, source.text.split("\n")), 1))[options.skip_rows :]
    lines = {number: line for number, line in numbered if line and line[0] != "#"}
    sample = list(lines.values())[:1000]
    if options.first or options.named_fields or options.levels or options.delimiter or not lines:
        return None
    if any("\t" in line or line[0] == line[-1] == '"' for line in sample):
        return None
    delimited_count = sum(bool(re.search(r"[,;](?! )", line)) for line in sample)
    are_pairs = {len(re.split(r"[,;] |\s+", line)) for line in sample} == {2}
    is_table = 2 * delimited_count >= len(sample) or (are_pairs and ">" not in source.text)
    if is_table and options.separator is None:
        return None
    sources = [Source(source.name, number) for number in lines]
    return _decode_path_lines(list(lines.values()), sources, options.separator)


def _decode_path_lines(
    lines: Sequence[str], sources: Sequence[Source | None], separator: str | None
) -> Hierarchy | None:
    """Decode one path per line, perhaps after an id. Return None if the lines are not paths."""
    matches = list(filter(None, map(_ID_AND_PATH.fullmatch, lines)))
    has_ids = len({match[1] for match in matches}) == len(lines)
    ids = [match[1] for match in matches] if has_ids else []
    paths = [match[2] for match in matches] if has_ids else lines
    separator = separator or detect_separator(paths)
    if separator is None:
        return None
    tree = decode_paths(paths, separator, sources, ids)
    return replace(tree, aliases={**tree.aliases, **dict(zip(lines, ids, strict=False))})


def _open_table(source: OpenRuleFile) -> Table:
    """Open the file with a header only if its first row names columns."""
    options = replace(source.options, where=None)
    table = open_table(source.file, options, allow_ragged_rows=True)
    levels = re.split("[,:]", options.levels) if isinstance(options.levels, str) else options.levels
    names = [*options.named_fields.values(), *levels]
    if (
        not all(str(name).isdecimal() for name in names)
        or all(map(guess_role, filter(None, table.column_names)))
        or has_links(assign_roles(table, TaxonomyOptions()).values())
    ):
        return table
    return open_table(source.file, replace(options, no_header=True), allow_ragged_rows=True)


def _read_table(
    table: Table, options: TaxonomyOptions, has_lines: bool, is_file: bool = True
) -> Hierarchy:
    table, rows = load_table(options.row_filter.apply(table))
    if isinstance(table, FlatTree):
        options = TaxonomyOptions(where=options.where)
    if table.is_text and table.has_header:  # a header repeats where two files were concatenated
        is_header = [np.array(read_texts(rows, c)) == c.name for c in table.columns if len(rows)]
        rows = rows.take(np.flatnonzero(~np.all(is_header, axis=0))) if is_header else rows
    if not (len(rows) and table.columns):
        return Hierarchy()
    numbers = rows.line_numbers.tolist() if has_lines else [0] * len(rows)
    sources = [Source(table.name, number) if is_file else None for number in numbers]

    has_roles = has_links(assign_roles(table, options).values())
    if len(table.columns) == 1 and not has_roles:
        return _read_single_column(table, read_texts(rows, table.columns[0]), numbers, options)
    if has_roles or options.named_fields or not (table.is_text or options.first):
        layout = detect_layout(table, rows, options)
    else:
        layout = detect_headerless_layout(table, rows, options)
    if table.is_text and len(table.columns) == 2 and layout.id and layout.parents:
        cells = zip(read_texts(rows, layout.id), read_texts(rows, layout.parents[0]), strict=True)
        _validate_delimiters(list(cells), sources)
    if is_file and not isinstance(table, FlatTree):
        keywords = options.format_keywords(table, **layout.to_keywords())
        log.info("%s: read with load_hierarchy(%s).", table.name, keywords)
    return decode_table(table, rows, layout, sources)


def _validate_delimiters(pairs: list[tuple[str, str]], sources: Sequence[Source | None]) -> None:
    """Refuse a row such as "dog animal" among rows of a child, a delimiter and a parent."""
    terms = {term for pair in pairs for term in pair}
    parents = {parent for _, parent in pairs}
    for (child, parent), source in zip(pairs, sources, strict=True):
        if (
            not parent
            and child not in parents
            and re.split(r"[\s,;]+", child)[-1] in terms - {child}
        ):
            raise EntailError(
                f'{source}: "{child}" does not match the header. '
                "Separate its cells as in the header."
            )


def _read_single_column(
    table: Table, lines: list[str], numbers: list[int], options: TaxonomyOptions
) -> Hierarchy:
    """Read lines that are paths, or else terms separated by spaces."""
    words = [line.split() for line in lines]
    # "01/02 01" is a pair of terms, not a path with a space in a name.
    are_pairs = options.separator is None and all(len(row) == 2 for row in words)
    first_words = {row[0] for row in words if row}
    are_pairs = are_pairs and any(
        right in first_words or left.startswith(right) or right.startswith(left)
        for left, right in words
    )
    sources = [Source(table.name, number) for number in numbers]
    if not (options.first or are_pairs) and (
        tree := _decode_path_lines(lines, sources, options.separator)
    ):
        return tree
    if max(map(len, words)) < 2:
        raise EntailError(
            f"{table.name} links no term to a parent. If its lines are paths, name what joins "
            f'their parts, as in load_hierarchy(separator="."). {SHAPES}'
        )
    rows = list(map(TextRow, numbers, words, strict=True))
    header = rows.pop(0).cells if all(map(guess_role, words[0])) else None
    split_table = build_table(table.name, "line", header, rows)
    return _read_table(split_table, replace(options, where=None), has_lines=True)


def build_taxonomy(links: Any, keywords: Mapping[str, Any]) -> Hierarchy:
    """Build a hierarchy from a DataFrame, (child, parents) pairs, or a mapping to parents."""
    options = TaxonomyOptions.from_keywords(keywords)
    if hasattr(links, "columns"):
        header = list(map(str, links.columns))
        columns = (map(_convert_cell, links[column]) for column in links.columns)
        records = [dict(zip(header, row, strict=True)) for row in zip(*columns, strict=True)]
        table = Table.from_records("The table", records)
        return _read_table(table, options, has_lines=False, is_file=False)
    options.row_filter.validate_unused("a list of links")
    rows = []
    for link in links.items() if isinstance(links, Mapping) else links:
        is_pair = not isinstance(link, str) and hasattr(link, "__len__") and len(link) == 2
        term, relatives = map(_convert_cell, link) if is_pair else ("", "")
        if not term or isinstance(term, list):
            raise EntailError(f'{link!r} is not a (child, parent) pair such as ("cat", "animal").')
        rows.append([term, *relatives] if isinstance(relatives, list) else [term, relatives])
    if options.first is None and _lists_children(rows):
        raise EntailError(
            'Each key seems to list its children, not its parents. If so, pass first="parent". '
            'If not, pass first="child".'
        )
    return decode_groups(((None, row) for row in rows), options.first or "child")


def _lists_children(rows: Sequence[list[str]]) -> bool:
    """Whether terms with several relatives branch like the parents of a tree."""
    groups = [row for row in rows if len(row) > 2]
    pairs = [(row[0], other) for row in rows for other in row[1:] if other]
    are_disjoint = len({other for _, other in pairs}) == len(pairs)
    return bool(groups) and (
        any(row[0] in row[1:] for row in groups)
        or (are_disjoint and len(groups) > 1)
        or detect_direction(pairs) == "parent"
    )


def _convert_cell(value: Any) -> Any:
    """Return a term, or a list of terms. A missing value becomes ""."""
    if isinstance(value, str | Literal):
        return str(value.label if isinstance(value, Literal) else value)
    if isinstance(value, Mapping):
        raise EntailError(
            "A nested tree is read from a JSON file. Pass its path to load_hierarchy."
        )
    if isinstance(value, Iterable):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        return [str(term) for term in map(_convert_cell, items) if term]
    if str(value) in ("None", "nan", "<NA>"):
        return ""
    # pandas turns a column of integers into floats if one is missing.
    is_integer = isinstance(value, Real) and not isinstance(value, bool) and float(value) % 1 == 0
    return str(round(value) if is_integer else value)


def build_taxonomy_from_paths(labels: Iterable[str], separator: str) -> Hierarchy:
    """Link each path to its prefixes. A term is its path as written."""
    paths = list(map(str, labels))
    return decode_paths(paths, separator, [None] * len(paths)) if separator else Hierarchy()
