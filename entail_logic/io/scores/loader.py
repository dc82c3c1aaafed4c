"""Opening and loading files of scores, and aligning their rows with those of other files."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.data.alignment import align_rows, match_names, sort_labels
from entail_logic.data.labels import LabelMatrix
from entail_logic.data.scores import SparseScores
from entail_logic.io.datasets.decoder import validate_column_names
from entail_logic.io.datasets.features import RawFeatures
from entail_logic.io.datasets.loader import Dataset, load_given
from entail_logic.io.scores.codecs import ScoreFile, Scores, WideFile
from entail_logic.io.scores.layout import (
    LEAK_PREFIXES,
    SHAPES,
    KnownLabels,
    ScoreOptions,
    detect_layout,
)
from entail_logic.io.scores.listed import LongFile, NestedFile
from entail_logic.rules.loader import RuleSource, to_rules
from entail_logic.rules.ruleset import Rules
from entail_logic.tables.cells import (
    Cells,
    concatenate_cells,
    has_fractions,
    has_numbers,
    to_trimmed_text,
)
from entail_logic.tables.roles import PANDAS_INDEX_NAMES, format_id_name, is_unique, join_ids
from entail_logic.tables.table import Column, Table
from entail_logic.utils.errors import (
    EntailError,
    ParameterError,
    format_count,
    format_names,
    format_suggestion,
)
from entail_logic.utils.files import FilePath
from entail_logic.utils.names import normalize_name, split_commas

log = logging.getLogger(__name__)

_BLOCK_CELLS = 1 << 22


class ScoredLabels(NamedTuple):
    """A data set, split by whether its rows have scores. `scores` has the rows of `labels`."""

    scores: pd.DataFrame | SparseScores | None
    labels: LabelMatrix
    more_labels: LabelMatrix | None  # the rows with no scores


class SelectedRow(NamedTuple):
    """One row of a file of scores."""

    rules: Rules  # with their labels declared
    scores: dict[str, float] | SparseScores
    given: dict[str, float]


def load_probabilities(
    path: FilePath,
    like: Dataset | None = None,
    *,
    labels: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """Load checked probabilities from CSV, Parquet, xlsx, JSON or .npy, in any shape.

    Any option that names a column also takes a dotted path into nested values, such as
    "results.0.category_scores".

    Parameters
    ----------
    path : str or os.PathLike
        A file, a directory of Parquet files, or "-" for standard input.
    like : Dataset, optional
        Return the rows and labels of this data set, indexed by its ids. Rows are aligned by id
        where both files have one, and else by position. Spellings of a tag that the data set
        merged, and that each have scores, become separate labels in it.
    labels : sequence of str, optional
        The labels to read. By default, all listed ones, or the numeric columns that are not ids.
    **options
        logits, percent : bool
            Convert such scores to probabilities.
        prefix : str
            What precedes each label in the column names, such as "prob_".
        names : list of str, str or os.PathLike
            The labels of a bare matrix's columns, or a file of them.
        label_column, score_column : str or int
            Where long form, or each row's object or lists, hold these.
        id_column, where, delimiter, skip_rows, no_header, no_quotes, encoding, sheet
            As in `load_dataset`.

    Returns
    -------
    pandas.DataFrame or SparseScores of shape (rows, labels)
        `SparseScores` if any score is absent. Without `like`, a DataFrame keeps the file's other
        columns. Its `attrs["read_with"]` holds the options that reproduce the reading.

    Raises
    ------
    EntailError
        If a score is not a probability, rows cannot be aligned, or the file has more than one
        sensible reading. The message names the option that settles it.

    Examples
    --------
    >>> load_probabilities("examples/data/scores.csv").loc[0, ["id", "water"]].to_dict()
    {'id': '001', 'water': 0.842}
    """
    score_options = ScoreOptions.from_keywords(options)
    expected = labels or (None if like is None else like.labels)
    file = open_scores(path, score_options, KnownLabels(expected or (), expected), in_memory=True)
    if like is not None:
        like._separate_scored_spellings(set(file.names), file.table.name)
        file = _select_for_dataset(file, labels or like.labels, None)
        scores, keys, _ = read_scores(file)
        return _take_rows(file, scores, align_files(like.raw_features, keys), like.label_matrix)

    validate_column_names(file.table)
    names = _list_numeric_names(file) if isinstance(file, WideFile) else sort_labels(file.names)
    if not (labels or names) and isinstance(file, WideFile):
        raise _create_no_scores_error(file.table)
    file = file.select(labels or names, _list_leaks(file))
    scores, keys, cells = read_scores(file)
    if isinstance(scores, SparseScores):
        return SparseScores(
            scores.names, scores.matrix, scores.index if keys.ids is None else keys.ids
        )
    columns = file.list_row_columns()
    # Beside the scores prob_sea, a column of true labels may be called sea too.
    names = [f"{c.name} (no prefix)" if c.name in file.labels else c.name for c in columns]
    others = [cells[c].to_pandas().to_frame(name) for c, name in zip(columns, names, strict=True)]
    frame = pd.concat(
        [*others, pd.DataFrame(scores, columns=list(file.labels), copy=False)], axis=1
    )
    frame.attrs["read_with"] = _format_keywords(file)
    if isinstance(file, WideFile):  # keep the file's order of columns
        return frame.iloc[:, np.argsort([column.position for column in (*columns, *file.columns)])]
    return frame


def load_scored_labels(
    path: FilePath,
    dataset: Dataset,
    rules: Rules | None = None,
    partial: bool = False,
    **options: Any,
) -> ScoredLabels:
    """Like `load_probabilities`, but the data set may have more ids than the scores.

    Scores are also read for the labels of `rules` that the data set never names, and a term of
    their hierarchy needs none. If `partial`, no label needs a column.
    """
    known = KnownLabels(_list_known_names(rules or Rules(), dataset.labels), dataset.labels)
    file = open_scores(path, ScoreOptions.from_keywords(options), known, in_memory=True)
    dataset._separate_scored_spellings(set(file.names), file.table.name)
    scored_labels = partial and list(match_names(dataset.labels, file.names, file.table.name))
    file = _select_for_dataset(file, scored_labels or dataset.labels, rules)
    (scores, keys, _), labels = read_scores(file), dataset.label_matrix
    if keys.row_count >= len(labels.index):
        rows = align_files(dataset.raw_features, keys)
        return ScoredLabels(_take_rows(file, scores, rows, labels), labels, None)
    rows = align_files(keys, dataset.raw_features, "they have no scores")
    scored, unscored = labels.take(np.sort(rows)), np.setdiff1d(np.arange(len(labels.index)), rows)
    return ScoredLabels(
        _take_rows(file, scores, np.argsort(rows), scored), scored, labels.take(unscored)
    )


def load_row(
    path: FilePath,
    rules: RuleSource | Sequence[RuleSource],
    labels: Sequence[str] | None = None,
    row: int | None = None,
    row_id: str | None = None,
    given: FilePath | None = None,
    **options: Any,
) -> SelectedRow:
    """Load the row at position `row`, the row with `row_id`, or the only row."""
    if row is not None and row_id is not None:
        raise ParameterError("Pass row= or row_id=, not both.")
    loaded = to_rules(rules, split_commas(labels))
    file, resolved = open_for_rules(path, loaded, labels, ScoreOptions.from_keywords(options))
    scores, keys, _ = read_scores(file)
    if row_id is not None:
        if keys.ids is None:
            raise EntailError(
                f"{keys.origin} has no id column. Name one with id_column=, or use row=."
            )
        if len(matches := np.flatnonzero(keys.ids == row_id)) != 1:
            raise EntailError(
                f'{keys.origin} has {len(matches):,} rows whose "{keys.ids.name}" is "{row_id}". '
                "Give an id that one row has, or use row=."
            )
        row = int(matches[0])
    if (row is None and keys.row_count != 1) or (row or 0) >= keys.row_count:
        raise EntailError(
            f"{keys.origin} has {keys.row_count:,} rows. Choose one with row=, counting from 0, or "
            "with row_id=."
        )
    row = row or 0
    given_row = {} if given is None else read_given(given, resolved.labels, file).row(row)
    if not isinstance(scores, SparseScores):
        return SelectedRow(
            resolved, dict(zip(file.labels, scores[row].tolist(), strict=True)), given_row
        )
    if labels is None and loaded.declared_labels is None and loaded.clauses.hierarchy:
        resolved = loaded._resolve_for_columns(scores.row(row) | given_row, with_ancestors=True)
    return SelectedRow(resolved, scores.take(np.array([row])), given_row)


def open_scores(
    path: FilePath, options: ScoreOptions, known: KnownLabels, in_memory: bool = False
) -> ScoreFile:
    """Detect the layout and find the file's labels. `in_memory` trades memory for one pass less."""
    table, layout = detect_layout(path, options, known)
    file: ScoreFile
    if layout.shape == "wide":
        file = WideFile(table, layout, options, tuple(layout.candidates.values()))
    else:
        file = (LongFile if layout.shape == "long" else NestedFile)(table, layout, options).scan(
            in_memory
        )
    log.info("%s: read with %s.", table.name, _format_keywords(file) or "no options")
    return file


def open_for_rules(
    path: FilePath, rules: Rules, labels: Sequence[str] | None, options: ScoreOptions
) -> tuple[ScoreFile, Rules]:
    """Return the file with the rules' labels selected, and the rules with their labels declared."""
    if not (rules.labels or rules.relations or rules.clauses.awaits_labels):
        raise EntailError(f"There are no rules to apply to {path}. Check rules=.")
    requested = split_commas(labels)
    known = KnownLabels(_list_known_names(rules, requested), requested or rules.declared_labels)
    file = open_scores(path, options, known)
    names = list(file.names)
    if isinstance(file, WideFile):
        for label, index in match_names(rules.labels, names, file.table.name).items():
            names[index] = label
    if labels is not None and isinstance(file, WideFile):
        columns = Table(file.table.name, names, file.table.read_chunks).select_columns(labels)
        rules = rules.resolved([column.name for column in columns])
    elif labels is not None:
        rules = rules.resolved(requested)
    elif rules.declared_labels is None and rules.clauses.hierarchy:
        rules = _resolve_taxonomy(file, rules, names, known)
    rules = rules.resolved()
    rules = rules.resolved(rules.labels) if rules.declared_labels is None else rules
    leaks = [leak.name for leak in rules.active_leaks]
    return file.select(rules.labels, leaks, "Every label of the rules needs a column."), rules


def _resolve_taxonomy(file: ScoreFile, rules: Rules, names: list[str], known: KnownLabels) -> Rules:
    """Restrict a taxonomy to the scored terms and, for listed scores, their ancestors."""
    is_wide = isinstance(file, WideFile)
    if is_wide:  # a column of text, such as "note", is not the term "Note"
        sample, columns = (
            file.table.sample,
            zip(file.layout.candidates, file.names, names, strict=True),
        )
        names = [
            name
            for column, written, name in columns
            if written in known.exact or has_numbers(sample.get_cells(column))
        ]
        if not names:
            raise _create_no_scores_error(file.table)
    try:
        return rules._resolve_for_columns(names, with_ancestors=not is_wide) if names else rules
    except EntailError as error:
        raise EntailError(
            f"The labels of {file.table.name} do not match the rules. {error}"
            f"{f' {SHAPES}' if is_wide and not known.has_any(names) else ''}"
        ) from error


def _list_known_names(rules: Rules, labels: Iterable[str]) -> list[str]:
    """Return every name by which a file may refer to one of the rules' labels."""
    hierarchy = rules.clauses.hierarchy
    return [*labels, *rules.labels, *hierarchy.names.values(), *hierarchy.aliases]


def _list_numeric_names(file: WideFile) -> list[str]:
    sample = file.table.sample
    return [name for c, name in file.layout.candidates.items() if has_numbers(sample.get_cells(c))]


def _list_leaks(file: ScoreFile) -> list[str]:
    return [name for name in file.names if name.startswith(LEAK_PREFIXES)]


def _create_no_scores_error(table: Table) -> EntailError:
    return EntailError(
        f"{table.name} has no scores in {format_names(table.column_names)}. {SHAPES}"
    )


def _format_keywords(file: ScoreFile) -> str:
    options = file.options
    given = {"logits": options.logits, "percent": options.percent, "names": options.names}
    return options.format_keywords(file.table, **file.layout.to_keywords(), **given)


def _select_for_dataset(file: ScoreFile, labels: Sequence[str], rules: Rules | None) -> ScoreFile:
    selected = list(labels)
    if not isinstance(file, WideFile):
        selected += file.select(labels).list_unselected_names()
    elif rules is not None:
        # A term with no column still makes its ancestors true.
        terms = rules.clauses.hierarchy.match_terms(labels) if rules.clauses.hierarchy else {}
        scored = match_names([*labels, *rules.labels], file.names, file.table.name)
        selected = [*(label for label in labels if label in scored or label not in terms), *scored]
    hint = "If that is not a label, name the labels with labels=."
    return file.select(list(dict.fromkeys(selected)), _list_leaks(file), hint)


def read_scores(file: ScoreFile) -> tuple[Scores, RawFeatures, Mapping[Column, Cells]]:
    """Read all scores (sparse if any is absent), their rows' keys, and the other cells."""
    blocks, pieces = zip(*file.read_all(), strict=True)
    scores: Any
    if isinstance(file, WideFile):
        scores = np.concatenate(blocks)
    else:
        scores = sparse.vstack([block.matrix for block in blocks], "csr")
    cells = {column: concatenate_cells([piece[column] for piece in pieces]) for column in pieces[0]}
    keys = _build_row_keys(file, cells, scores.shape[0])
    if sparse.issparse(scores):
        is_dense = scores.nnz == scores.shape[0] * scores.shape[1]
        index = pd.RangeIndex(keys.row_count)
        scores = scores.toarray() if is_dense else SparseScores(file.labels, scores, index)
    return scores, keys, cells


def _build_row_keys(file: ScoreFile, cells: Mapping[Column, Cells], row_count: int) -> RawFeatures:
    ids, id_columns = None, file.layout.id_columns
    if id_columns:
        texts = join_ids([cells[column] for column in id_columns])
        ids = pd.Index(texts.to_pandas(), name=format_id_name(id_columns))
    return RawFeatures(file.table.name, row_count, {c.name: v for c, v in cells.items()}, ids)


def _take_rows(file: ScoreFile, scores: Scores, rows: NDArray[np.intp], labels: LabelMatrix) -> Any:
    """Return the scores of these `rows`, which are those of `labels`."""
    if isinstance(scores, SparseScores):
        return SparseScores(scores.names, scores.matrix[rows], labels.index)
    is_aligned = np.array_equal(rows, np.arange(len(scores)))
    frame = pd.DataFrame(
        scores if is_aligned else scores[rows], labels.index, list(file.labels), copy=False
    )
    frame.attrs["read_with"] = _format_keywords(file)
    return frame


def align_files(
    left: RawFeatures, right: RawFeatures, extra_rows_note: str | None = "they are left out"
) -> NDArray[np.intp]:
    """Return the row of `right` for each row of `left`. `right` may have extra ids."""
    names = left.origin, right.origin
    left_ids, right_ids = _choose_keys(left, right)
    if left_ids is None or right_ids is None:
        log.info("%s and %s share no id, so their rows are aligned by position.", *names)
        return np.arange(right.row_count)[align_rows(left.row_count, right.row_count, names)]
    for name, ids in zip(names, (left_ids, right_ids), strict=True):
        if _is_row_counter(ids) and not left_ids.equals(right_ids):
            raise EntailError(
                f"{names[0]} and {names[1]} differ in their ids, "
                f"but those of {name} may only count "
                "its rows. To align by them, give that column a name such as id. To align by "
                "position, remove it."
            )
    rows = align_rows(
        left_ids, right_ids, names, allow_extra_rows=True, hint="id_column= names another id."
    )
    if extra_rows_note and (extra_count := len(right_ids) - len(left_ids)):
        extra_rows = format_count(extra_count, "row")
        log.info("%s has %s that %s lacks: %s.", names[1], extra_rows, names[0], extra_rows_note)
    return np.arange(right.row_count)[rows]


def _choose_keys(left: RawFeatures, right: RawFeatures) -> list[pd.Index | None]:
    """Prefer a column that both files have: either one's id or, failing ids, any unique one."""
    ids = [
        keys.ids for keys in (left, right) if keys.ids is not None and not _is_row_counter(keys.ids)
    ]
    names = [str(index.name) for index in ids] + ([] if len(ids) == 2 else list(left.cells))
    if len(ids) == 2 and normalize_name(names[0]) == normalize_name(names[1]):
        return list(ids)
    sides = [{normalize_name(name): c for name, c in keys.cells.items()} for keys in (left, right)]
    for name in filter(None, map(normalize_name, names)):
        columns = [side[name] for side in sides if name in side]
        if len(columns) == 2 and all(is_unique(c) and not has_fractions(c) for c in columns):
            return [pd.Index(to_trimmed_text(cells).to_pandas(), name=name) for cells in columns]
    return [left.ids, right.ids]


def _is_row_counter(ids: pd.Index) -> bool:
    is_unnamed = normalize_name(str(ids.name)) in PANDAS_INDEX_NAMES
    return is_unnamed and ids.equals(pd.RangeIndex(len(ids)).astype(str))


def read_given(path: FilePath, labels: Sequence[str], file: ScoreFile) -> SparseScores:
    """Read given labels as stored ones and zeros, with a row for each row of the scores."""
    id_column = file.options.id_column if file.table.has_header else None
    dataset = load_given(path, labels, id_column=id_column, encoding=file.options.encoding)
    given, left = dataset.label_matrix.match_spelling(labels), dataset.raw_features
    positions = {label: position for position, label in enumerate(labels)}
    if unknown := [name for name in given.names if name not in positions]:
        raise EntailError(
            f"{path} gives {format_names(unknown)}, which is not a label of these rules."
            f"{format_suggestion(unknown[0], labels)} Leave it out."
        )
    # Of the scores, keep only the columns that may hold their ids.
    shared_names = set(map(normalize_name, left.cells))
    columns = [c for c in file.list_row_columns() if normalize_name(c.name) in shared_names]
    pieces: dict[Column, list[pa.ChunkedArray]] = {
        c: [] for c in (*columns, *file.layout.id_columns)
    }
    row_count = 0
    for rows in map(file.get_rows, file.read_chunks()):
        row_count += len(rows)
        for column, cells in pieces.items():
            cells.append(rows.get_cells(column))
    keys = _build_row_keys(file, {c: concatenate_cells(p) for c, p in pieces.items()}, row_count)
    row_of_given = align_files(left, keys, extra_rows_note=None)

    blocks, step = [], max(_BLOCK_CELLS // max(len(given.names), 1), 1)
    for start in range(0, left.row_count, step):
        block = given.take(slice(start, start + step)).to_dense()
        block_rows, block_columns = np.nonzero(~np.isnan(block))
        blocks.append((block_rows + start, block_columns, block[block_rows, block_columns]))
    given_rows, given_columns, values = map(np.concatenate, zip(*blocks, strict=True))
    column_of_given = np.array([positions[name] for name in given.names], np.intp)
    coordinates = row_of_given[given_rows], column_of_given[given_columns]
    matrix = sparse.csr_array((values, coordinates), (row_count, len(labels)))
    log.info("%s gives %s.", path, format_count(matrix.nnz, "label"))
    has_ids = keys.ids is not None and keys.ids.is_unique
    index = keys.ids if has_ids else pd.RangeIndex(row_count, name="row")
    return SparseScores(tuple(labels), matrix, index)
