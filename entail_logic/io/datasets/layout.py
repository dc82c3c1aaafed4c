"""Detecting the role of each column in a table of labels."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from entail_logic.io.datasets.tags import SCORES_HINT, detect_separator, expand_flags, split_tags
from entail_logic.io.datasets.values import EMPTY, INVALID, NO, UNKNOWN, YES, LabelValueMap
from entail_logic.tables.cells import (
    Cells,
    has_fractions,
    has_numbers,
    is_list_type,
    list_distinct,
    to_floats,
    to_trimmed_text,
)
from entail_logic.tables.reader import TableOptions
from entail_logic.tables.roles import (
    IdOption,
    find_id_columns,
    find_negation,
    format_id_name,
    is_pandas_index,
    is_unique,
    list_id_like_columns,
    read_ids,
)
from entail_logic.tables.table import Chunk, Column, Table
from entail_logic.utils.errors import EntailError, EntailWarning, format_names
from entail_logic.utils.names import normalize_name

# Names of a column of tags, from the most to the least certain.
_TAGS_NAME = re.compile(r"(tag|label)s?|cats")
_TAG_KEY_NAME = re.compile(r"(tag|label|class|category|term)[_ ]?(name|id)")
_TOPICS_NAME = re.compile(r"categor(y|ies)|class(es)?|genres|keywords|topics|.*[_ ](tags|labels)")
_VERDICT_NAME = re.compile(
    r"value|present|relevant|confidence|answer|verdict|decision|accepted|correct|judge?ment"
)
_SCORE_NAME = re.compile(
    r".*(score|probab|confidence|logit|likelihood|similarity).*|p|prob[sa]?|conf"
)
_FEATURE_NAME = re.compile(r"(is|has|feat|feature|flag)[_ ]|[fx]\d+$", re.IGNORECASE)
_LABEL_NAME = re.compile(r"(label|tag|class|target|y)[-_ :\d]", re.IGNORECASE)
_VERDICT_WORDS = {
    **dict.fromkeys(("accept", "accepted", "approve", "approved", "confirmed"), YES),
    **dict.fromkeys(("present", "correct", "relevant"), YES),
    **dict.fromkeys(("reject", "rejected", "denied", "absent", "incorrect", "irrelevant"), NO),
    **dict.fromkeys(("not", "not present", "not relevant"), NO),
}
_SPELLINGS = {"true": "true", "false": "true", "yes": "yes", "no": "yes", "y": "yes", "n": "yes"}
_UNCERTAINTY_MARKS = (-1, 0.5, -9, -99, -100, -999)
_MAX_TYPO_FRACTION = 0.02
_SHAPE_HINT = "Name the 0/1 columns with labels=, or the column or dotted path of tags with tags=."


@dataclass(frozen=True)
class LabelOptions(TableOptions):
    """The options of `load_dataset`."""

    labels: Sequence[str] | None = None
    tags: str | int | None = None
    separator: str | None = None
    id_column: IdOption = None
    verdict: str | int | None = None
    exact_tags: bool = False
    value_map: LabelValueMap = field(default_factory=LabelValueMap)
    rule_labels: Sequence[str] = ()
    is_given: bool = False  # the file holds given labels, so a column named like a label is one

    @property
    def verdict_map(self) -> LabelValueMap:
        return replace(self.value_map, words={**_VERDICT_WORDS, **self.value_map.words})

    def is_tags_name(self, name: str) -> bool:
        """Whether a column of this name is expected to hold tags."""
        name = normalize_name(name)
        if self.tags is not None:
            return name == normalize_name(str(self.tags))
        return bool(_TAGS_NAME.fullmatch(name) or _TOPICS_NAME.fullmatch(name))


@dataclass(frozen=True)
class LabelLayout:
    """The role of each column. Either `labels` or `tags` is set. Other columns are features."""

    id_columns: tuple[Column, ...]
    labels: tuple[Column, ...] = ()
    tags: Column | None = None
    has_flags: bool = False  # `tags` holds a flag for each label
    separator: str | None = None
    verdict: Column | None = None
    has_repeated_ids: bool = False
    joins_lines: bool = False  # lines with the same id are one row

    def to_keywords(self) -> dict[str, Any]:
        """Return the keywords of `load_dataset` that declare this layout."""
        names: Any = [column.name for column in self.labels]
        is_range = len(names) > 2 and {*np.diff([column.position for column in self.labels])} == {1}
        if is_range and not re.search("[:,]", names[0] + names[-1]):
            names = f"{names[0]}:{names[-1]}"
        return {
            "labels": names,
            "tags": self.tags and self.tags.name,
            "separator": self.separator,
            "verdict": self.verdict and self.verdict.name,
            # Naming an id that repeats would join the lines that share it.
            "id_column": format_id_name(self.id_columns)
            if self.joins_lines or not self.has_repeated_ids
            else "",
        }


class _Content(Enum):
    """What the cells of a column are, as labels go."""

    EMPTY = auto()
    BINARY = auto()
    NEARLY_BINARY = auto()  # a label with typos, or with marks such as -1
    NUMBERS = auto()
    TEXT = auto()


def detect_layout(table: Table, rows: Chunk, options: LabelOptions) -> LabelLayout:
    """Detect the layout from all `rows`, or raise an error that names the option to pass."""
    if options.labels is not None and options.tags is not None:
        raise EntailError("Pass labels= for 0/1 columns or tags= for a column of tags, not both.")
    named = list(find_id_columns(table, rows, options.id_column, ()))
    named += [table.get_column(options.verdict)] if options.verdict else []
    # A column that selects rows has no other role, unless it is the id or an option gives it one.
    filtered = {*options.row_filter.find_columns(table).values()}
    filtered -= {*list_id_like_columns(rows, filtered)}
    free = [column for column in table.columns if column not in named and column not in filtered]

    labels, tags = [], None
    if options.tags is not None:
        hint = "If the file has no header, pass no_header=True and count its columns from 1."
        tags = table.get_column(options.tags, hint)
    elif options.labels is not None:
        labels = [c for c in table.select_columns(options.labels) if c not in named]
    else:
        labels, tags = _detect_labels_or_tags(table, rows, free, options)
    if tags in named or not (labels or tags):
        raise EntailError(f"{table.name}: a column cannot hold labels and have another role too.")
    others = sorted(set(free) - {*labels, tags})
    id_columns = find_id_columns(table, rows, options.id_column, others)
    if tags is None:
        return LabelLayout(id_columns, tuple(labels))
    if tags.name not in table.class_names and expand_flags(table.sample, tags):
        return LabelLayout(id_columns, tags=tags, has_flags=True)
    return _detect_tags_layout(table, rows, LabelLayout(id_columns, tags=tags), others, options)


def _classify_cells(cells: Cells, value_map: LabelValueMap) -> _Content:
    for part in (cells[:1000], cells):  # the first rows rule out most features
        codes = value_map.encode(part)
        valid_count, invalid = np.count_nonzero(codes >= 0), part.filter(codes == INVALID)
        if not len(invalid):
            content = _Content.BINARY if valid_count else _Content.EMPTY
            continue
        numbers, texts = to_floats(invalid), set(list_distinct(invalid[:1000]))
        number_count = np.count_nonzero(
            np.isfinite(numbers) & ~np.isin(numbers, _UNCERTAINTY_MARKS)
        )
        if number_count:  # a column that is never 1 is a feature that is mostly 0
            is_rare = len(invalid) <= max(1, _MAX_TYPO_FRACTION * valid_count) < valid_count
            is_label = is_rare and YES in codes
        elif valid_count:
            is_label = len(invalid) <= valid_count or len(texts) <= 2
        else:
            is_label = texts <= {"-1", "-1.0", "?"}
        content = _Content.NUMBERS if 2 * number_count > len(invalid) else _Content.TEXT
        if len(texts) > 2 and len(invalid) > valid_count:
            break
        content = _Content.NEARLY_BINARY if is_label else content
    return content


def _detect_labels_or_tags(
    table: Table, rows: Chunk, free: Sequence[Column], options: LabelOptions
) -> tuple[list[Column], Column | None]:
    contents = {c: _classify_cells(rows.get_cells(c), options.value_map) for c in free}
    for column in list_id_like_columns(rows, free):
        # A yes-or-no column called "file" or "valid_id" is still a label.
        is_plain_id = normalize_name(column.name) == "id" or is_pandas_index(column)
        is_flag = contents[column] in (_Content.BINARY, _Content.NEARLY_BINARY) and len(rows) > 3
        is_tag_key = _TAG_KEY_NAME.fullmatch(normalize_name(column.name))
        if is_plain_id or not (is_flag or is_tag_key):
            del contents[column]

    def select(*kinds: _Content) -> list[Column]:
        return [column for column, content in contents.items() if content in kinds]

    given = table.match_columns(options.rule_labels if options.is_given else ())
    if named := contents.keys() & given.values():  # other 0/1 columns may be misspelled labels
        return sorted(named.union(select(_Content.BINARY))), None
    candidates = select(_Content.TEXT, _Content.NUMBERS, _Content.NEARLY_BINARY)
    certain = _match_names(_TAGS_NAME, candidates)
    flags = [c for c in select(_Content.BINARY, _Content.NEARLY_BINARY) if c not in certain]
    are_verdicts = options.verdict or flags == _match_names(_VERDICT_NAME, flags)
    if certain and not are_verdicts:
        raise EntailError(
            f'{table.name} has both "{certain[0].name}" and the 0/1 columns '
            f"{format_names([column.name for column in flags])}. {_SHAPE_HINT}"
        )
    candidates = [column for column in candidates if column not in flags]
    tags = certain or (_list_tag_candidates(table, candidates, options) if are_verdicts else [])
    if len(tags) > 1:
        raise EntailError(
            f"{table.name}: {format_names([column.name for column in tags])} could each hold the "
            "tags. Name one with tags=."
        )
    if tags:
        return [], tags[0]
    for column in select(_Content.NEARLY_BINARY):
        replace(options.value_map, empty=UNKNOWN).decode(rows, column)  # raises for the odd cell
    labels = select(_Content.BINARY)
    if not labels:
        raise EntailError(
            f"{table.name} has no column of only 0 and 1, true and false, or yes and no, and none "
            f"that clearly holds tags, among {format_names(table.column_names)}. Labels are read "
            "from a column for each label, from one column of tags, or from a line for each id and "
            f"tag. {_SHAPE_HINT} If the first line is not a header, add no_header=True. "
            f"{SCORES_HINT if select(_Content.NUMBERS) else ''}".rstrip()
        )
    _validate_label_names(table, labels)
    _validate_one_group(table, rows, labels, select(_Content.NUMBERS))
    _validate_wide_form(table, rows, labels, [c for c in free if c not in labels], candidates)
    return _add_empty_labels(table, labels, select(_Content.EMPTY), options.value_map), None


def _match_names(pattern: re.Pattern[str], columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if pattern.fullmatch(normalize_name(column.name))]


def _list_tag_candidates(
    table: Table, columns: Sequence[Column], options: LabelOptions
) -> list[Column]:
    """Return the columns that show the strongest sign of holding tags."""
    sample, terms = table.sample, pa.array(options.rule_labels, pa.string())
    topics = _match_names(_TOPICS_NAME, columns)
    for column in columns:
        # Lists of numbers may be anything, such as boxes or embeddings.
        data_type = sample.get_cells(column).type
        is_text_list = is_list_type(data_type) and "string" in str(data_type.value_type)[:12]
        if column not in topics and (is_text_list or column.name in table.class_names):
            topics.append(column)
    of_terms = [
        column
        for column in table.columns
        if not has_numbers(cells := sample.get_cells(column))
        and 2 * pc.is_in(to_trimmed_text(cells), terms).to_numpy().sum() > len(cells)
    ]
    has_id = len(table.columns) == 2 and (len(columns) == 1 or not table.has_header)
    beside_id = [c for c in columns[-1:] if has_id and not has_numbers(sample.get_cells(c))]
    return topics or _match_names(_TAG_KEY_NAME, columns) or of_terms or beside_id


def _validate_label_names(table: Table, labels: Sequence[Column]) -> None:
    names = [column.name for column in labels]
    if "" in names:
        raise EntailError(f"{table.name} has a 0/1 column with no name. Name it in the header.")
    if table.has_header and (LabelValueMap().encode(pa.chunked_array([names])) >= 0).all():
        raise EntailError(
            f"{table.name} seems to have no header: its labels would be called "
            f"{format_names(names)}. Pass no_header=True, or confirm these names with labels=."
        )


def _validate_one_group(
    table: Table, rows: Chunk, labels: list[Column], numeric_features: list[Column]
) -> None:
    """Refuse yes-or-no columns that fall into two groups, by position, name or spelling."""
    between = [column for column in numeric_features if labels[0] < column < labels[-1]]
    likely = [column for column in labels if _LABEL_NAME.match(column.name)]
    if len(likely) < 2:
        likely = [c for c in labels if not (numeric_features and _FEATURE_NAME.match(c.name))]
    reason = "their names are of two kinds"
    if between:
        likely = [column for column in labels if column > between[-1]]
        reason = f'the feature "{between[-1].name}" stands between them'
    elif numeric_features and len(likely) in (0, len(labels)):
        texts = ("".join(list_distinct(rows.get_cells(c)[:100])[:1]).lower() for c in labels)
        spellings = [_SPELLINGS.get(text, text and "number") for text in texts]
        last = next(filter(None, reversed(spellings)), "")
        likely = [c for c, kind in zip(labels, spellings, strict=True) if kind in (last, "")]
        reason = "they spell yes and no in different ways"
    if 0 < len(likely) < len(labels):
        others = [column.name for column in sorted(set(labels) - set(likely))]
        raise EntailError(
            f"{table.name}: the 0/1 columns {format_names(others)} and "
            f"{format_names([column.name for column in likely])} may not all be labels, since "
            f'{reason}. Name the label columns, as in labels="{likely[0].name}:{likely[-1].name}".'
        )


def _validate_wide_form(
    table: Table, rows: Chunk, labels: list[Column], others: list[Column], candidates: list[Column]
) -> None:
    """Refuse long form whose verdict would be taken for a label."""
    id_columns = find_id_columns(table, rows, None, others, allow_repeats=True)
    candidates = [c for c in candidates if c not in id_columns]
    texts = [c for c in candidates if len(labels) == 1 and not has_fractions(rows.get_cells(c))]
    tags = _match_names(_TAG_KEY_NAME, candidates) or texts
    if tags and id_columns and not is_unique(read_ids(rows, id_columns)):
        raise EntailError(
            f'{table.name}: "{format_id_name(id_columns)}" repeats, so "{labels[0].name}" may be a '
            f'verdict on the tag of each line. If so, name both, as in tags="{tags[-1].name}" and '
            f'verdict="{labels[0].name}". If it is a label, name the labels with labels=.'
        )


def _add_empty_labels(
    table: Table, labels: list[Column], empty_columns: list[Column], value_map: LabelValueMap
) -> list[Column]:
    """A named column with no values, among or beside the labels, may be a label too."""
    empty = {column.position: column for column in empty_columns if column.name}
    first, last = labels[0].position, labels[-1].position
    while first - 1 in empty and value_map.empty != EMPTY:
        first -= 1
    while last + 1 in empty and value_map.empty != EMPTY:
        last += 1
    if adjacent := [
        empty[position].name for position in (first - 1, last + 1) if position in empty
    ]:
        warnings.warn(
            f"{table.name}: {format_names(adjacent)} has no values, so it is not taken as a label. "
            "To include it, name the labels with labels=.",
            EntailWarning,
            stacklevel=2,
        )
    return sorted([*labels, *(c for c in empty.values() if first <= c.position <= last)])


def _detect_tags_layout(
    table: Table, rows: Chunk, layout: LabelLayout, others: list[Column], options: LabelOptions
) -> LabelLayout:
    """Find the separator, the verdict, and whether lines with the same id are one row."""
    assert layout.tags is not None
    cells, location = rows.get_cells(layout.tags), f'{table.name}, column "{layout.tags.name}"'
    if options.separator == "":
        raise EntailError('separator= is empty. Name what separates tags, as in separator=";".')
    verdicts = [c for c in others if _may_be_verdict(table, rows, c, options.verdict_map)]
    candidates = [column for column in others if column not in verdicts]
    item_columns = find_id_columns(table, rows, options.id_column, candidates, allow_repeats=True)
    items = read_ids(rows, item_columns) if item_columns else pa.array(np.arange(len(rows)))
    _, first_lines, groups = np.unique(
        pc.index_in(items, items.unique()).to_numpy(), return_index=True, return_inverse=True
    )
    has_repeats = len(first_lines) < len(rows)
    separator = options.separator or detect_separator(cells, location, has_repeats)
    lengths = pc.list_value_length(split_tags(cells, separator, location)).fill_null(0).to_numpy()
    is_long = bool(lengths.max() <= 1)
    # Where lines hold several tags, a repeated "user_id" is more likely a feature than a row id.
    joins_lines = has_repeats and (is_long or options.id_column is not None)
    id_columns = item_columns if joins_lines or not has_repeats else layout.id_columns
    if not (joins_lines or layout.id_columns) and id_columns and has_numbers(items):
        id_columns = ()  # distinct integers in the first column are a feature
    others = [column for column in others if column not in id_columns]

    def varies_within_item(column: Column) -> bool:
        text = to_trimmed_text(rows.get_cells(column))
        return not text.equals(text.take(first_lines[groups]))

    verdict = table.get_column(options.verdict) if options.verdict else None
    if options.verdict is None and is_long and len(verdicts) == 1:
        verdict = next(iter(_match_names(_VERDICT_NAME, verdicts)), None)
    for column in (column for column in others if column != verdict):
        other_cells = rows.get_cells(column)
        if options.verdict != "":
            is_score = is_long and has_fractions(other_cells) and varies_within_item(column)
            if is_score or _holds_tag_scores(
                table, column, lengths, is_long and column not in verdicts
            ):
                raise EntailError(
                    f'{table.name}: "{column.name}" gives each tag a score. {SCORES_HINT} If every '
                    'listed tag is true whatever that column says, pass verdict="".'
                )
            may_deny = column in verdicts and (is_long or _match_names(_VERDICT_NAME, [column]))
            may_deny = (
                may_deny and not verdict and (options.verdict_map.encode(other_cells) != YES).any()
            )
            if (negation := find_negation(other_cells)) or may_deny:
                raise EntailError(
                    f'{table.name}: "{column.name}" may say whether the tags of its line are true. '
                    f'If so, pass verdict="{column.name}", or leave lines out, as in '
                    f'where={{"{column.name}!": "{negation or 0}"}}. If not, pass verdict="".'
                )
    unexplained = [c for c in others if c not in verdicts and not is_pandas_index(c)]
    is_join_guessed = joins_lines and options.id_column is None
    if is_join_guessed and (varying := next(filter(varies_within_item, unexplained), None)):
        name = format_id_name(id_columns)
        raise EntailError(
            f'{table.name}: lines with the same "{name}" differ in "{varying.name}", so they may '
            f'not be about one item. To make them one row, pass id_column="{name}". To keep '
            'each line as a row, pass id_column="".'
        )
    return replace(
        layout,
        has_repeated_ids=has_repeats,
        id_columns=id_columns,
        separator=separator,
        verdict=verdict,
        joins_lines=joins_lines,
    )


def _may_be_verdict(table: Table, rows: Chunk, column: Column, verdict_map: LabelValueMap) -> bool:
    """Whether a column holds yes and no, perhaps with a mark or two for "unsure"."""
    if list_id_like_columns(rows, [column]) or (column.position == 0 and not table.has_header):
        return False
    cells = rows.get_cells(column)
    codes = verdict_map.encode(cells)
    invalid = to_trimmed_text(cells.filter(codes == INVALID)).unique()
    if _match_names(_VERDICT_NAME, [column]):
        return not has_fractions(cells) and (len(invalid) <= 3 or bool((codes >= 0).mean() > 0.5))
    has_counts = (to_floats(pa.chunked_array([invalid])) > 1).any()
    return bool((codes >= 0).any()) and len(invalid) <= 2 and not has_counts


def _holds_tag_scores(table: Table, column: Column, tag_counts: Any, is_long: bool) -> bool:
    """Whether a column has a number for each tag: named as a score, or as a parallel list."""
    is_named = _match_names(_SCORE_NAME, [column]) or _match_names(_VERDICT_NAME, [column])
    if is_long and is_named and has_numbers(table.sample.get_cells(column)):
        return True
    lists = [value or [] for value in table.sample.get_values(column)]
    return any(lists) and all(
        isinstance(items, list)
        and len(items) == count
        and all(isinstance(item, int | float) for item in items)
        for items, count in zip(lists, tag_counts, strict=False)
    )
