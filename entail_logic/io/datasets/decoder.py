"""Decoding a table into labels, ids and features, as its layout says."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from entail_logic.data.alignment import sort_labels
from entail_logic.io.datasets.features import RawFeatures
from entail_logic.io.datasets.layout import LabelLayout, LabelOptions
from entail_logic.io.datasets.tags import expand_flags, has_flat_lists, split_tags, validate_tags
from entail_logic.io.datasets.values import (
    EMPTY,
    NO,
    UNKNOWN,
    YES,
    LabelCells,
    create_cell_error,
)
from entail_logic.tables.cells import Cells, list_distinct, to_trimmed_text
from entail_logic.tables.roles import format_id_name, list_id_like_columns, read_ids
from entail_logic.tables.table import Chunk, Column, Table
from entail_logic.utils.errors import EntailError, find_duplicates


@dataclass(frozen=True)
class LabelFile:
    """The content of one file of a data set."""

    labels: LabelCells
    features: RawFeatures
    keywords: str  # the options that reproduce this reading
    lists_every_label: bool = True  # false if a label is known only by being used


def validate_column_names(table: Table) -> None:
    if duplicates := find_duplicates(filter(None, table.column_names)):
        name = duplicates[0]
        first, second, *_ = (column.position + 1 for column in table.columns if column.name == name)
        raise EntailError(
            f'{table.name}: columns {first} and {second} are both called "{name}". Start the table '
            "with a header that gives each column a distinct name."
        )


def decode_features(
    table: Table, rows: Chunk, id_columns: Sequence[Column], used: Collection[Column | None] = ()
) -> RawFeatures:
    """Return the ids, and the cells of the columns that are not `used` for anything else."""
    used = set(used)
    columns = [column for column in table.columns if column.name and column not in used]
    ids = None
    if id_columns:
        ids = pd.Index(read_ids(rows, id_columns).to_pandas(), name=format_id_name(id_columns))
    # An id is never a feature: a model would learn the order of the rows from it.
    id_names = {column.name for column in (*id_columns, *list_id_like_columns(rows, columns))}
    cells = {column.name: rows.get_cells(column) for column in columns}
    return RawFeatures(table.name, len(rows), cells, ids, id_names)


def decode_table(
    table: Table, rows: Chunk, layout: LabelLayout, options: LabelOptions
) -> LabelFile:
    value_map, tags = options.value_map, layout.tags
    if tags is None:
        codes = (value_map.decode(rows, column) for column in layout.labels)
        labels = LabelCells.from_columns([column.name for column in layout.labels], codes)
    elif layout.has_flags:
        flags = expand_flags(rows, tags)
        if flags is None:
            raise EntailError(
                f'{table.name}: "{tags.name}" starts with a flag for each label, but later rows '
                "have another form or length."
            )
        codes = (value_map.decode(rows, tags.join(name), cells) for name, cells in flags.items())
        labels = LabelCells.from_columns(list(flags), codes)
    else:
        labels = _decode_tags(table, rows, tags, layout.separator, options)
    if layout.verdict is not None:
        # The verdict of a line with no tag may be empty.
        cells = to_trimmed_text(rows.get_cells(layout.verdict))
        is_unused = ~np.isin(np.arange(len(rows)), labels.rows) & pc.equal(cells, "").to_numpy()
        verdicts = options.verdict_map.decode(
            rows, layout.verdict, pc.if_else(is_unused, "0", cells)
        )
        labels = replace(labels, codes=verdicts[labels.rows])
    if layout.joins_lines:
        rows, labels = _join_lines(table, rows, labels, layout.id_columns)
    filtered = options.row_filter.find_columns(table).values()
    used = [*layout.labels, tags and table.columns[tags.position], layout.verdict, *filtered]
    features = decode_features(table, rows, layout.id_columns, used)
    keywords = options.format_keywords(table, **layout.to_keywords())
    return LabelFile(labels, features, keywords, tags is None or layout.has_flags)


def _decode_tags(
    table: Table, rows: Chunk, column: Column, separator: str | None, options: LabelOptions
) -> LabelCells:
    """Return the tags of each line."""
    cells, value_map = rows.get_cells(column), options.value_map
    location = f'{table.name}, column "{column.name}"'
    if has_flat_lists(cells):
        is_null = cells.is_null().to_numpy()
        if is_null.any() and value_map.empty == EMPTY:
            raise create_cell_error(rows.format_location(int(is_null.argmax()), column), "")
        is_incomplete = is_null & (value_map.empty == UNKNOWN)
    else:
        # Numbers among the options explain verdicts, and here may well be tags.
        marks = {
            word: code for word, code in value_map.words.items() if not re.match(r"-?\d", word)
        }
        marks = {word: code for word, code in marks.items() if code != YES} | {"": value_map.empty}
        cells = to_trimmed_text(cells)
        indices = pc.index_in(pc.utf8_lower(cells), pa.array(marks)).fill_null(-1).to_numpy()
        is_incomplete = np.array([*marks.values(), YES])[indices] == UNKNOWN
        _validate_header(table, rows, column, cells)
        cells = pc.if_else(indices >= 0, "", cells)
    lists = split_tags(cells, separator, location)
    tags = to_trimmed_text(pa.chunked_array([lists.flatten()]))
    if class_names := table.class_names.get(column.name):
        tags = _name_classes(tags, class_names, location)
    names = sort_labels(set(list_distinct(tags)) - {""})
    columns = pc.index_in(tags, pa.array(names, pa.string())).fill_null(-1).to_numpy()
    lines, is_tag = pc.list_parent_indices(lists).to_numpy(), columns >= 0

    is_guessed = options.tags is None and not options.is_given
    if not (names or options.is_given) or (is_guessed and len(rows) == len(names) == len(tags) > 5):
        raise EntailError(
            f"{location} {'never repeats a value' if names else 'is empty'}, "
            "so it does not seem to "
            "hold tags. Name the column that does with tags=."
        )
    if not options.exact_tags:
        validate_tags(names, options.rule_labels, location)
    is_incomplete |= value_map.unlisted == UNKNOWN
    return LabelCells.from_positives(names, lines[is_tag], columns[is_tag], is_incomplete)


def _name_classes(tags: Cells, class_names: Sequence[str], location: str) -> Cells:
    indices = pc.index_in(tags, pa.array([*map(str, range(len(class_names))), ""]))
    if indices.null_count:
        raise EntailError(
            f"{location} holds the class {tags.filter(indices.is_null())[0]}, but the file's "
            f"metadata names only the classes 0 to {len(class_names) - 1}."
        )
    return pa.chunked_array([[*class_names, ""]]).take(indices)


def _validate_header(table: Table, rows: Chunk, column: Column, cells: Cells) -> None:
    """Refuse a first row that was taken for the header, or a header that is taken for a row."""
    is_numbered = table.column_names == list(map(str, range(len(table.columns))))
    if not (table.is_text and table.has_header) or is_numbered:
        return
    is_header = pc.equal(cells, column.name).to_numpy() & (len(table.columns) > 1)
    for other in table.columns if is_header.any() else ():
        is_header &= pc.equal(to_trimmed_text(rows.get_cells(other)), other.name).to_numpy()
    if is_header.any():
        row = int(is_header.argmax())
        raise EntailError(
            f"{rows.format_location(row, column)} repeats the header. Remove that line or, if the "
            "file has no header, pass no_header=True."
        )
    tags = {tag.strip() for text in list_distinct(cells) for tag in re.split("[|;,]", text)}
    header_tags = {tag.strip() for tag in re.split("[|;,]", column.name)}
    is_like_tags = header_tags <= tags or all(map(str.isdecimal, header_tags | (tags - {""})))
    if is_like_tags and not re.match(r"(?i)tag|label|class|categor|topic|term", column.name):
        raise EntailError(
            f'{table.name} seems to have no header: "{column.name}" is like the tags below it. '
            f"Pass no_header=True and tags={column.position + 1}, or rename the column."
        )


def _join_lines(
    table: Table, lines: Chunk, labels: LabelCells, id_columns: Sequence[Column]
) -> tuple[Chunk, LabelCells]:
    """Make one row of the lines with the same id. Return each row's first line, and its labels."""
    ids = read_ids(lines, id_columns)
    if (line := pc.index(ids, "").as_py()) >= 0:
        raise EntailError(
            f"{lines.format_location(line, id_columns[0])} is empty. In long form every line needs "
            "its id."
        )
    distinct_ids = ids.unique()
    groups = pc.index_in(ids, distinct_ids).to_numpy()
    is_incomplete = np.bincount(groups, labels.is_incomplete) > 0
    labels = replace(labels, rows=groups[labels.rows], is_incomplete=is_incomplete)
    conflict_rows, conflict_columns = labels.select(YES).multiply(labels.select(NO)).nonzero()
    if len(conflict_rows):
        row, column = conflict_rows[0], conflict_columns[0]
        raise EntailError(
            f'{table.name} says both yes and no to "{labels.names[column]}" for '
            f'"{distinct_ids[row]}". Keep one verdict for each id and tag.'
        )
    return lines.take(np.unique(groups, return_index=True)[1]), labels
