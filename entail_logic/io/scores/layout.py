"""Detecting where a table holds its scores. If that is ambiguous, the error names the option."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from entail_logic.rules.ruleset import validate_label_names
from entail_logic.tables.cells import (
    has_fractions,
    has_numbers,
    list_distinct,
    to_floats,
    to_trimmed_text,
)
from entail_logic.tables.reader import TableOptions, load_table, locate_input, open_table
from entail_logic.tables.roles import (
    IdOption,
    find_id_columns,
    format_id_name,
    is_pandas_index,
    list_id_like_columns,
)
from entail_logic.tables.sources import InputFile, read_text
from entail_logic.tables.table import ArrowChunk, Chunk, Column, Table
from entail_logic.utils.errors import EntailError, ParameterError, format_names
from entail_logic.utils.files import FilePath
from entail_logic.utils.names import normalize_name

SHAPES = (
    "Scores are read from a column for each label (prefix=), from lines of id, label and score "
    "(id_column=, label_column=, score_column=), from an object or list in each row (a dotted "
    'path, as in score_column="results.0.scores"), or from a bare matrix (names=).'
)
LEAK_PREFIXES = ("leak(", "none_of(")
_LABEL_NAME = r"(?:label|tag|term|class|category|concept)(?:_?name|_?id)?s?|classes|categories"
_SCORE_NAME = r"(?:score|prob|proba|probability|confidence|conf|logit|prediction)s?|probabilities|p"
_RANKED_NAME = re.compile(rf"(?:top)?[\W_]?(\d*)[\W_]?(?:({_LABEL_NAME})|{_SCORE_NAME})[\W_]?(\d*)")
_NO_COLUMN = Column(-1, "", "")
_MAX_LISTED_COLUMNS = 1000  # a wider table has a column for each label


@dataclass(frozen=True)
class ScoreOptions(TableOptions):
    """The options of every function that reads scores. `load_probabilities` documents them."""

    logits: bool = False
    percent: bool = False
    prefix: str | None = None
    names: FilePath | Sequence[str] | None = None
    label_column: str | int | None = None
    score_column: str | int | None = None
    id_column: IdOption = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logits and self.percent:
            raise ParameterError("Pass logits=True or percent=True, not both.")


@dataclass(frozen=True)
class KnownLabels:
    """The names that the caller expects, which may be none, and the order of a bare matrix."""

    names: Collection[str] = ()
    order: Sequence[str] | None = None

    @cached_property
    def exact(self) -> frozenset[str]:
        return frozenset(self.names)

    @cached_property
    def normalized(self) -> frozenset[str]:
        return frozenset(map(normalize_name, self.exact))

    def has_any(self, names: Iterable[object]) -> bool:
        spellings = (normalize_name(str(name)) for name in names)
        return bool(self.normalized) and not self.normalized.isdisjoint(spellings)


@dataclass(frozen=True)
class ScoreLayout:
    """The role of each column. Columns with no role pass through.

    The shapes are "wide" (a column for each label), "long" (a line for each id and label), and
    three nested ones: "object" ({"sea": 0.9}), "items" ([{"label": "sea", "score": 0.9}] or
    [["sea", 0.9]]) and "parallel" (a list of labels and a list of scores).
    """

    shape: Literal["wide", "long", "object", "items", "parallel"]
    id_columns: tuple[Column, ...] = ()
    candidates: Mapping[Column, str] = field(default_factory=dict)  # wide: each column's label
    prefix: str = ""
    labels: Column = _NO_COLUMN  # other shapes: where the labels are
    scores: Column = _NO_COLUMN  # the same column, for "object" and "items"
    label_key: Any = 0  # within an item
    score_key: Any = 1

    def to_keywords(self) -> dict[str, Any]:
        """Return the keywords of `load_probabilities` that declare this layout."""
        label_name, score_name = self.labels.name, self.scores.name
        if isinstance(self.label_key, str):
            label_name, score_name = (
                f"{label_name}.{self.label_key}",
                f"{score_name}.{self.score_key}",
            )
        return {
            "id_column": format_id_name(self.id_columns),
            "prefix": self.prefix,
            "label_column": label_name if label_name != score_name else None,
            "score_column": score_name,
        }


def detect_layout(
    path: FilePath, options: ScoreOptions, known: KnownLabels
) -> tuple[Table, ScoreLayout]:
    """Open a file and detect its layout from the first rows."""
    table = _open_score_table(path, options, known)
    id_columns = find_id_columns(table, table.sample, options.id_column, ())
    free = [column for column in table.columns if column not in id_columns]
    names_listing = options.label_column is not None or options.score_column is not None

    if not (table.has_header or names_listing or options.names is not None):
        filled = [c for c in free if list_distinct(table.sample.get_cells(c)) != [""]]
        keys = [*id_columns, *filled[:-1]]
        if table.is_text and len(keys) == 2 and not any(_has_fractions(table, c) for c in keys):
            return table, ScoreLayout("long", (keys[0],), labels=keys[1], scores=filled[-1])
    if options.names is not None or not (table.has_header or names_listing):
        return _name_matrix_columns(table, free, id_columns, options.names, known)

    labelled = [] if names_listing else _group_by_prefix(table, free, known)
    is_wide = options.prefix is not None or any(len(columns) > 1 for _, columns in labelled)
    if not is_wide and len(table.columns) <= _MAX_LISTED_COLUMNS:
        if not names_listing and (lists := _join_ranked_columns(table)):
            table, free = lists, lists.columns[:-2]
            layout = ScoreLayout("parallel", labels=table.columns[-2], scores=table.columns[-1])
        elif nested := _detect_nested(table, free, options, known):
            layout = nested
        elif long := _detect_long(table, free, id_columns, options, known):
            return table, long
        else:
            return table, _detect_wide(table, free, labelled, options, known)
        # Beside listed scores, a first column of text is what was classified, not an id.
        id_like = list_id_like_columns(table.sample, free)
        id_columns = find_id_columns(table, table.sample, options.id_column, id_like)
        return table, replace(layout, id_columns=id_columns)
    return table, _detect_wide(table, free, labelled, options, known)


def _open_score_table(path: FilePath, options: ScoreOptions, known: KnownLabels) -> Table:
    """Open the table. A first line of scores has a number, so one with none is a header.

    That lets `no_header` apply to only the other files of a command.
    """
    source = locate_input(path, options.encoding)
    table = open_table(source, replace(options, no_header=False, where=None), known.normalized)
    names = [name for name in table.column_names if name]
    if table.is_text and table.has_header and names and not known.has_any(names[-1:]):
        numbers = to_floats(pa.chunked_array([names]))
        is_long = len(names) == 3 and np.isnan(numbers[1]) and not np.isnan(numbers[2])
        is_matrix = np.isin(numbers, (0, 1)).all() and names not in (["0"], ["0", "1"])
        if is_long or is_matrix or (options.no_header and not np.isnan(numbers).all()):
            table = open_table(source, replace(options, no_header=True, where=None))
    return options.row_filter.apply(table)


def _has_fractions(table: Table, column: Column) -> bool:
    return has_fractions(table.sample.get_cells(column))


def _has_numbers(table: Table, column: Column) -> bool:
    return has_numbers(table.sample.get_cells(column))


def _match_names(pattern: str, columns: Iterable[Column]) -> list[Column]:
    return [column for column in columns if re.fullmatch(pattern, normalize_name(column.name))]


def _require_one(table: Table, columns: Sequence[Column], role: str, option: str) -> Column:
    if len(columns) != 1:
        names = [column.name for column in columns or table.columns]
        raise EntailError(
            f"{table.name} lists labels with their scores, but it is not clear which of "
            f"{format_names(names)} has the {role}. Name it with {option}=."
        )
    return columns[0]


def _group_by_prefix(
    table: Table, columns: Sequence[Column], known: KnownLabels
) -> list[tuple[str, list[Column]]]:
    """Group the columns that are named as a prefix, perhaps "", and a known label."""
    groups = defaultdict(list)
    for column in columns:
        ends = [0, *(match.end() for match in re.finditer(r"[\W_]+", column.name))]
        for end in (end for end in ends if known.has_any([column.name[end:]])):
            groups[column.name[:end].casefold()].append(column)
            break
    return [group for group in groups.items() if any(_has_numbers(table, c) for c in group[1])]


def _detect_wide(
    table: Table,
    free: Sequence[Column],
    groups: Sequence[tuple[str, list[Column]]],
    options: ScoreOptions,
    known: KnownLabels,
) -> ScoreLayout:
    # A column that has a label's exact name is never guessed to be an id.
    unlabelled = [c for c in free if c.name not in known.exact or not _has_numbers(table, c)]
    id_columns = find_id_columns(table, table.sample, options.id_column, unlabelled)
    excluded = {*id_columns, *list_id_like_columns(table.sample, unlabelled)}
    filtered = options.row_filter.find_columns(table).values()
    excluded.update(column for column in filtered if column.name not in known.exact)
    free = [column for column in free if column not in excluded]
    prefix = options.prefix if options.prefix is not None else _choose_prefix(table, free, groups)
    candidates = {
        column: column.name.strip()[len(prefix) :] if prefix else column.name
        for column in free
        if column.name.strip()[: len(prefix)].casefold() == prefix.casefold()
    }
    if prefix and not candidates:
        raise EntailError(
            f'No column of {table.name} begins with prefix="{prefix}". '
            f"Its columns are {format_names(table.column_names)}."
        )
    candidates |= {c: c.name.strip() for c in free if c.name.strip().startswith(LEAK_PREFIXES)}
    return ScoreLayout("wide", id_columns, candidates, prefix)


def _choose_prefix(
    table: Table, free: Sequence[Column], groups: Sequence[tuple[str, list[Column]]]
) -> str:
    """Beside columns such as true_sea, which are 0 or 1, the scores are those with fractions."""
    free_set = set(free)
    sizes = {prefix: len(columns) for prefix, columns in groups if free_set & {*columns}}
    scored = [p for p, columns in groups if any(_has_fractions(table, c) for c in columns)]
    prefixes = [prefix for prefix in scored or sizes if prefix in sizes]
    if "" in prefixes and sizes[""] == max(sizes[prefix] for prefix in prefixes):
        prefixes = [""]
    if len(prefixes) > 1:
        raise EntailError(
            f"{table.name} has scores under each of the prefixes {format_names(prefixes)}. "
            "Choose one with prefix=."
        )
    for prefix in prefixes if not scored else ():
        labels = [column.name[len(prefix) :].casefold() for column in dict(groups)[prefix]]
        for column in (column for column in free if _has_fractions(table, column)):
            if any(label in column.name.casefold() for label in labels if len(label) > 1):
                raise EntailError(
                    f'{table.name}: the columns of the labels hold integers, and "{column.name}" '
                    "looks like a score. Name the score columns as a prefix and a label, and pass "
                    f'prefix=. To use the integers, pass prefix="{prefix}".'
                )
    return prefixes[0] if prefixes else ""


def _detect_long(
    table: Table,
    free: Sequence[Column],
    id_columns: tuple[Column, ...],
    options: ScoreOptions,
    known: KnownLabels,
) -> ScoreLayout | None:
    labels, scores = (
        [] if name is None else [table.get_column(name, SHAPES)]
        for name in (options.label_column, options.score_column)
    )
    is_declared = bool(labels or scores)
    free = [c for c in free if c not in labels + scores and not is_pandas_index(c)]
    free = [column for column in free if normalize_name(column.name) != "rank"]
    if not scores and (scores := _match_names(_SCORE_NAME, free)):
        named = _match_names(rf"(.*[\W_])?({_SCORE_NAME})([\W_\d].*)?", free)
        scores += [c for c in named if c not in scores and _has_fractions(table, c)]
    values = {
        c: to_trimmed_text(table.sample.get_cells(c)).unique() for c in free if c not in scores
    }
    matching = [
        c for c in values if not _has_fractions(table, c) and known.has_any(values[c].to_pylist())
    ]
    # Numbered ids can look like numbered labels, so a column's name counts for more than its cells.
    labels = labels or _match_names(_LABEL_NAME, matching) or _match_names(_LABEL_NAME, values)
    labels = labels or matching
    if labels and not scores:
        scores = [c for c in values if c not in labels and _has_fractions(table, c)]
        has_label_columns = known.has_any(column.name for column in scores)
        if not is_declared and (has_label_columns or (len(scores) > 1 and not matching)):
            return None  # a column for each label, and one that names the most likely label
    others = [
        column
        for column in values
        if column not in scores and values[column][:2].to_pylist() != [""]
    ]
    if len(scores) == 1 and len(labels) != 1 and len(others) == (1 if id_columns else 2):
        labels = [] if _has_numbers(table, others[-1]) else others[-1:]
    if not (is_declared or (labels and scores)):
        return None
    label = _require_one(table, labels, "labels", "label_column")
    score = _require_one(table, scores, "scores", "score_column")
    if pa.types.is_nested((cells := table.sample.get_cells(score)).type) or any(
        text.startswith(("[", "{")) for text in list_distinct(cells[:1])
    ):
        raise EntailError(
            f'{table.name}: "{score.name}" does not hold labels with scores. {SHAPES}'
        )
    if not id_columns:
        others = [column for column in others if column != label]
        id_like = list_id_like_columns(table.sample, others)
        varied = [column for column in others if len(values[column]) > 1 or column in id_like]
        ids = _match_names("id", others) or varied or others
        id_columns = (_require_one(table, ids, "ids, which may be several columns", "id_column"),)
    return ScoreLayout("long", id_columns, labels=label, scores=score)


def _detect_nested(
    table: Table, free: Sequence[Column], options: ScoreOptions, known: KnownLabels
) -> ScoreLayout | None:
    """Find the column, or the two columns, in which each row lists its labels and scores."""
    names = [
        None if name is None else str(name) for name in (options.label_column, options.score_column)
    ]
    label, score = (name and table.find_column(name) for name in names)
    columns = [column for column in free if not _has_numbers(table, column)]
    for column in (column for column in (label, score) if column and column.path):
        parent = column._replace(name=column.name.rpartition(".")[0], path=column.path[:-1])
        columns += [parent, column]
    keys = [name and name.rpartition(".")[2] for name in names]
    layouts = list(_list_nested_layouts(table.sample, list(dict.fromkeys(columns)), *keys))

    def is_named(name: str | None, column: Any, container: Column, key: Any) -> bool:
        is_key = column == container.join(str(key)) or (not column and name == key)
        return name is None or is_key or column in (container, container.root)

    layouts = [
        layout
        for layout in layouts
        if is_named(names[0], label, layout.labels, layout.label_key)
        and is_named(names[1], score, layout.scores, layout.score_key)
    ]
    # Two fields of one list of objects are its items, not two parallel lists.
    if any(layout.shape == "items" for layout in layouts) and any(names):
        layouts = [layout for layout in layouts if layout.shape == "items"]
    matching = [each for each in layouts if known.has_any(_list_sample_labels(table.sample, each))]
    pattern = f"{_SCORE_NAME}|{_LABEL_NAME}|cats"
    named = [each for each in matching or layouts if _match_names(pattern, [each.scores.root])]
    is_wide = not any(names) and any(_has_fractions(table, column) for column in free)
    layouts = matching or named or ([] if is_wide else layouts)
    if not layouts:
        return None
    if (
        len({layout.scores for layout in layouts}) > 1
    ):  # beside true labels, the scores have fractions
        layouts = [each for each in layouts if _lists_fractions(table.sample, each)] or layouts
    _require_one(table, list({layout.scores: 0 for layout in layouts}), "scores", "score_column")
    layouts = [each for each in layouts if _match_names(_LABEL_NAME, [each.labels])] or layouts
    _require_one(table, [layout.labels for layout in layouts], "labels", "label_column")
    layout = layouts[0]
    if layout.label_key is None or layout.score_key is None:
        item = next(filter(None, table.sample.get_values(layout.scores)))[0]
        raise EntailError(
            f"{table.name}: it is not clear which of the keys {format_names(list(item))} in "
            f'"{layout.scores.name}" are the label and the score. Name them, as in '
            f'label_column="{layout.scores.name}.KEY" and score_column="{layout.scores.name}.KEY".'
        )
    return layout


def _list_nested_layouts(
    sample: Chunk, columns: Sequence[Column], label_key: str | None, score_key: str | None
) -> Iterator[ScoreLayout]:
    label_lists, score_lists = [], []
    for column in columns:
        values = sample.get_values(column)
        first = next(filter(None, values), None)
        if isinstance(first, dict) and _has_number(first.values()):
            yield ScoreLayout("object", labels=column, scores=column)
        if not isinstance(first, list):
            continue
        lengths = [len(value) if isinstance(value, list) else 0 for value in values]
        if all(type(item) in (str, int) for item in first):
            label_lists.append((column, lengths))
        if _has_number(first):
            score_lists.append((column, lengths))
        item = first[0]
        if isinstance(item, list) and item and isinstance(item[0], dict) and max(lengths) == 1:
            column, item = column.join("0"), item[0]  # a batch of one
        if isinstance(item, dict) and _has_number(item.values()):
            texts = [key for key, value in item.items() if isinstance(value, str)]
            numbers = [key for key, value in item.items() if _has_number([value])]
            label = _choose_key(item, label_key, [_LABEL_NAME, "name"], texts)
            score = _choose_key(item, score_key, [_SCORE_NAME], numbers)
            yield ScoreLayout("items", (), {}, "", column, column, label, score)
        elif (
            isinstance(item, list | tuple)
            and len(item) == 2
            and _has_number(item[1:])
            and type(item[0]) in (str, int)
        ):
            yield ScoreLayout("items", labels=column, scores=column)
    for labels, label_counts in label_lists:
        for scores, score_counts in score_lists:
            if labels != scores and next(filter(None, label_counts)) == next(
                filter(None, score_counts)
            ):
                yield ScoreLayout("parallel", labels=labels, scores=scores)


def _choose_key(
    item: Mapping[Any, Any], requested: str | None, patterns: Sequence[str], fallback: list[Any]
) -> Any:
    """Return the item's requested key, or else the only one that fits; or None."""
    named = ([k for k in item if re.fullmatch(p, normalize_name(str(k)))] for p in patterns)
    keys = [requested] if requested in item else next(filter(None, named), fallback)
    return keys[0] if len(keys) == 1 else None


def _list_sample_labels(sample: Chunk, layout: ScoreLayout) -> set[str]:
    """Return the texts in the first rows that may be labels."""
    items = [
        i for v in sample.get_values(layout.labels)[:100] if isinstance(v, list | dict) for i in v
    ]
    parts = (
        i.values() if isinstance(i, dict) else i[:1] if isinstance(i, list | tuple) else [i]
        for i in items
    )
    return {str(part) for values in parts for part in values if not isinstance(part, float)}


def _lists_fractions(sample: Chunk, layout: ScoreLayout) -> bool:
    return bool(re.search(r"\d\.\d*[1-9]|\de-\d", str(sample.get_values(layout.scores)[:100])))


def _has_number(values: Iterable[Any]) -> bool:
    """One number is enough, so that any other value gets an error of its own."""
    return any(
        type(value) in (float, int, Decimal) or re.fullmatch(r"-?\d*\.\d+(e-?\d+)?", str(value))
        for value in values
    )


def _join_ranked_columns(table: Table) -> Table | None:
    """Return the table with label_1, score_1, label_2... as the lists "labels" and "scores"."""
    labels: dict[int, Column] = {}  # by rank
    scores: dict[int, Column] = {}
    for column in table.columns:
        match = _RANKED_NAME.fullmatch(normalize_name(column.name))
        if match and (rank := match[1] or match[3]):
            (labels if match[2] else scores)[int(rank)] = column
    if not labels or labels.keys() != scores.keys() or _has_fractions(table, labels[min(labels)]):
        return None
    groups = [[columns[rank] for rank in sorted(labels)] for columns in (labels, scores)]
    ranked_keys = [column.key for group in groups for column in group]
    header = [*(key for key in table.header if key not in ranked_keys), "labels", "scores"]

    def read_chunks() -> Iterator[Chunk]:
        for chunk in table.read_chunks():
            texts = [[to_trimmed_text(chunk.get_cells(c)).to_numpy() for c in g] for g in groups]
            cells = np.array(texts).transpose(0, 2, 1)  # labels or scores, row, rank
            is_filled = (cells != "").any(axis=0)
            offsets = np.append(0, is_filled.sum(axis=1).cumsum())
            data = chunk.to_arrow().drop_columns(ranked_keys)
            for key, side in zip(header[-2:], cells, strict=True):
                values = pa.array(side[is_filled], pa.string())
                data = data.append_column(key, pa.ListArray.from_arrays(offsets, values))
            data = data.select(
                [*range(len(header) - 2), data.num_columns - 2, data.num_columns - 1]
            )
            yield ArrowChunk(data, chunk.origins, chunk.line_numbers, chunk.fraction)

    return replace(table, header=header, read_chunks=read_chunks, parts={})


def _name_matrix_columns(
    table: Table,
    free: Sequence[Column],
    id_columns: tuple[Column, ...],
    names: FilePath | Sequence[str] | None,
    known: KnownLabels,
) -> tuple[Table, ScoreLayout]:
    """Give the columns of a bare matrix their `names`, or else the known labels' order."""
    if isinstance(names, str | os.PathLike):
        names = _read_names(names)
    names = known.order if names is None else validate_label_names(names)
    if names is None and not known.names:
        names = list(map(str, range(len(free))))
    if names is None or len(names) != len(free):
        actual = "no names" if names is None else f"{len(names):,} names: {format_names(names, 3)}"
        raise EntailError(
            f"{table.name} is read as a matrix of {len(free):,} columns, for which there are "
            f'{actual}. Give one for each, in order: names="a,b,c", or names=FILE with a name on '
            "each line. For long form with no header, number its columns from 1 in id_column=, "
            "label_column= and score_column=."
        )
    candidates = dict(zip(free, names, strict=True))
    header = [candidates.get(column, column.key) for column in table.columns]

    def read_chunks() -> Iterator[Chunk]:
        for chunk in table.read_chunks():
            data = chunk.to_arrow().rename_columns(header)
            yield ArrowChunk(data, chunk.origins, chunk.line_numbers, chunk.fraction)

    renamed = replace(table, header=header, read_chunks=read_chunks, parts={})
    candidates = {renamed.columns[column.position]: name for column, name in candidates.items()}
    return renamed, ScoreLayout("wide", id_columns, candidates)


def _read_names(path: FilePath) -> list[str]:
    """Read "a,b,c", or a file: a name per line, a table with a name column, or JSON."""
    if "," in str(path) and not os.path.exists(path):  # noqa: PTH110, as a long list is no path
        return [name.strip() for name in str(path).split(",")]
    source = InputFile(Path(path))
    text = read_text(source)
    if source.suffix == ".json":
        try:
            value = json.loads(text)
            by_number = dict(enumerate(value)) if isinstance(value, list) else value["id2label"]
            return [by_number[number] for number in sorted(by_number, key=int)]
        except (ValueError, LookupError, TypeError) as error:
            raise EntailError(f'{path} must hold a list of names, or "id2label".') from error
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if source.suffix not in (".csv", ".tsv") or not re.search("[,;\t]", "".join(lines[:1])):
        return lines
    table, rows = load_table(open_table(source, TableOptions()))
    columns = _match_names(r"((display|label|tag|class)[_ ]?)?name|label|tag|class", table.columns)
    if len(columns) != 1:
        raise EntailError(
            f"{path} is a table of {format_names(table.column_names)}. For names= it needs one "
            'column called "name" or "label", with a row for each column of the matrix.'
        )
    return list(to_trimmed_text(rows.get_cells(columns[0])).to_pylist())
