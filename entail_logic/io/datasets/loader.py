"""Loading labels, and the features beside them, from files."""

import logging
import os
import warnings
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from entail_logic.data.alignment import sort_labels
from entail_logic.data.labels import LabelMatrix
from entail_logic.io.datasets import sparse_formats
from entail_logic.io.datasets.decoder import (
    LabelFile,
    decode_features,
    decode_table,
    validate_column_names,
)
from entail_logic.io.datasets.features import (
    Matrix,
    build_feature_matrix,
    choose_features,
    concatenate_features,
)
from entail_logic.io.datasets.layout import LabelOptions, detect_layout
from entail_logic.io.datasets.values import UNKNOWN, CellValues, LabelCells, LabelValueMap
from entail_logic.rules.loader import RuleSource, to_rules
from entail_logic.tables.arff import is_arff, read_arff
from entail_logic.tables.reader import Where, load_table, locate_input, open_table
from entail_logic.tables.roles import IdOption, find_id_columns
from entail_logic.tables.sources import InputFile
from entail_logic.utils.errors import (
    EntailError,
    EntailWarning,
    LimitError,
    format_count,
    format_names,
)
from entail_logic.utils.files import FilePath
from entail_logic.utils.names import normalize_name

log = logging.getLogger(__name__)

MAX_DENSE_CELLS = 2_000_000_000
_MAX_SHOWN_LABELS = 30


class Dataset:
    """The labels, features and ids that `load_dataset` read. Its repr says how they were read.

    Parameters
    ----------
    files, options
        Built by `load_dataset`, which is the way to get a data set.

    Attributes
    ----------
    labels : tuple of str
        The names of the labels.
    ids : pandas.Index or None
        Each row's id, as text. The parts of an id of several columns are joined by commas.
    merged_tags : dict of str to str
        The spellings of tags that were read as a more frequent one.

    Examples
    --------
    >>> load_dataset("examples/data/tags.csv")  # doctest: +ELLIPSIS
    Dataset(400 rows, 10 labels: "indoor", ...; read with labels="indoor:person", id_column="id")
    """

    def __init__(self, files: Sequence[LabelFile], options: LabelOptions) -> None:
        names = list(dict.fromkeys(name for file in files for name in file.labels.names))
        for file in files:
            if file.lists_every_label and (missing := sorted(set(names) - set(file.labels.names))):
                raise EntailError(
                    f"{file.features.origin} lacks the label {format_names(missing)}. "
                    "The parts of a data set need the same labels."
                )
        are_tags = not any(file.lists_every_label for file in files)
        names = sort_labels(names) if are_tags else names
        self.raw_features = concatenate_features([file.features for file in files])
        self.ids = self.raw_features.ids
        self._keywords, self._options = files[0].keywords, options
        self._merges_spellings = are_tags and not options.exact_tags
        self._build_labels(LabelCells.concatenate([file.labels for file in files], names), ())
        if self.merged_tags:
            warnings.warn(
                f"The tags {format_names(sorted(self.merged_tags))} are read as their "
                "more frequent "
                "spellings. To keep them apart, pass exact_tags=True.",
                EntailWarning,
                stacklevel=3,
            )
        untagged_count = np.count_nonzero(np.diff(self._labels.matrix.indptr) == 0)
        untagged = f" Rows with no tag: {untagged_count:,}." if are_tags and untagged_count else ""
        log.info("%s: %s.%s", self.raw_features.origin, self._describe(), untagged)

    @property
    def labels(self) -> tuple[str, ...]:
        return self._labels.names

    @cached_property
    def label_matrix(self) -> LabelMatrix:
        """The labels stored sparsely, with the ids. `mine` and `audit` take it in place of `Y`."""
        return self._labels

    @cached_property
    def Y(self) -> pd.DataFrame:
        """The labels, of shape (rows, labels), indexed by the ids: 0, 1, and NaN where unknown."""
        cell_count = self.raw_features.row_count * len(self.labels)
        if cell_count > MAX_DENSE_CELLS:
            raise LimitError(f"Y would have {cell_count:,} cells. Use the sparse label_matrix.")
        labels = self.label_matrix
        is_known = labels.unknown is None
        values = labels.matrix.astype(np.int64).toarray() if is_known else labels.to_dense()
        return pd.DataFrame(values, labels.index, list(self.labels), copy=False)

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        """The name of each column of `X`. A category's column is named like "colour=red"."""
        return choose_features(self.raw_features)

    @cached_property
    def X(self) -> Matrix:
        """The features, of shape (rows, features): sparse for a sparse file, NaN where missing."""
        return build_feature_matrix(self.raw_features, self.feature_names)

    def __repr__(self) -> str:
        return f"Dataset({self._describe()})"

    def _describe(self) -> str:
        others = self.raw_features.column_names
        return (
            f"{format_count(self.raw_features.row_count, 'row')}, "
            f"{format_count(len(self.labels), 'label')}: "
            f"{format_names(self.labels, _MAX_SHOWN_LABELS)}; "
            f"{f'other columns: {format_names(others)}; ' if others else ''}"
            f"read with {self._keywords}"
        )

    def _build_labels(self, cells: LabelCells, distinct_tags: Collection[str]) -> None:
        rule_labels = self._options.rule_labels
        distinct_tags = [*rule_labels, *distinct_tags]
        merged = cells.find_spelling_variants(distinct_tags) if self._merges_spellings else {}
        self.merged_tags, self._unmerged_cells = merged, cells if merged else None
        cells = cells.rename(merged, [name for name in cells.names if name not in merged])
        index = pd.RangeIndex(self.raw_features.row_count) if self.ids is None else self.ids
        labels = cells.to_label_matrix(index)
        self._labels = labels if self._options.exact_tags else labels.match_spelling(rule_labels)

    def _separate_scored_spellings(self, scored_names: Collection[str], scores_name: str) -> None:
        """Undo the merging of spellings, such as "us" and "US", that each have their own scores."""
        pairs = [pair for pair in self.merged_tags.items() if set(pair).issubset(scored_names)]
        if not pairs or self._unmerged_cells is None:
            return
        tags = format_names([tag for tag, _ in pairs])
        if "label_matrix" in vars(self):  # the caller already holds the merged labels
            raise EntailError(
                f"{scores_name} scores both spellings of {tags}, which became one tag. "
                "To keep them "
                "apart, load the scores before using the labels, or pass exact_tags=True."
            )
        self._build_labels(self._unmerged_cells, [tag for pair in pairs for tag in pair])
        log.info("%s scores %s too, so that spelling is a label after all.", scores_name, tags)


class Features(NamedTuple):
    """The result of `load_features`.

    Attributes
    ----------
    X : numpy.ndarray or scipy.sparse.csr_matrix of shape (rows, features)
        The values, with NaN where one is missing.
    names : tuple of str
        The name of each column.
    ids : pandas.Index or None
        Each row's id, as text.
    """

    X: Matrix
    names: tuple[str, ...]
    ids: pd.Index | None


def load_dataset(
    path: FilePath | Iterable[FilePath],
    *more_paths: FilePath,
    labels: FilePath | Sequence[str] | None = None,
    rules: RuleSource | Iterable[RuleSource] | None = None,
    tags: str | int | None = None,
    separator: str | None = None,
    verdict: str | int | None = None,
    id_column: IdOption = None,
    exact_tags: bool = False,
    empty_as_zero: bool = False,
    positive: CellValues = None,
    negative: CellValues = None,
    unknown: CellValues = None,
    where: Where = None,
    delimiter: str | None = None,
    skip_rows: int = 0,
    no_header: bool = False,
    no_quotes: bool = False,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Dataset:
    """Load labels and features from CSV, Parquet, xlsx, JSON, ARFF or sparse text.

    Any option that names a column also takes a dotted path into nested values, such as
    "subjects.uri" or "annotations.0.choices".

    Parameters
    ----------
    path, *more_paths : str, os.PathLike or a list of them
        The parts of one data set. A directory stands for its Parquet files.
    labels : str, list of str or os.PathLike, optional
        The 0/1 columns: names, patterns such as "tag_*", ranges such as "river:sky", or a Mulan
        XML file. By default, the columns that hold only yes and no.
    rules : Rules, str or a list of them, optional
        A label takes the letter case and spacing that it has in these rules.
    tags : str or int, optional
        The one column that names each row's labels.
    separator : str, optional
        What stands between two tags.
    verdict : str or int, optional
        The column that says whether the tag of a line is true, or "" if there is none.
    id_column : str, int or list of str, optional
        The column or columns that identify a row, or "" if none does. Lines of tags with the same
        id are one row.
    exact_tags : bool, default=False
        Take tags as written: keep "Sea" and "sea" apart, and allow "401.9" and "NA".
    empty_as_zero : bool, default=False
        The same as `negative="empty"`.
    positive, negative, unknown : str, float or a list of them, optional
        Further cells that mean yes, no and unknown, such as -1 or "?". "empty" stands for an
        empty cell, and "unlisted" for a tag that a row does not name.
    where : dict, str or list of str, optional
        Read only the rows whose columns have these values: `{"status": "active"}`, or
        "status=active". A list of values matches any of them, "*" matches any characters, and a
        "!" after the column negates, as in "qualifier!=NOT*".
    delimiter : str, optional
        The character between cells. By default a tab, semicolon, comma or bar is detected.
    skip_rows : int, default=0
        The number of lines above the table, if they are not recognized as a title.
    no_header : bool, default=False
        The first line is a row, and the columns are called "1", "2" and so on.
    no_quotes : bool, default=False
        Double quotes are ordinary characters, and do not enclose cells.
    encoding : str, optional
        The encoding of a text file. The default is UTF-8.
    sheet : str, optional
        The sheet of a workbook. The default is the first that is more than a cover page.

    Returns
    -------
    Dataset

    Raises
    ------
    EntailError
        If a file is unreadable, or has more than one sensible reading. The message names the
        option that settles it.

    Examples
    --------
    >>> data = load_dataset("examples/data/photos.csv")
    >>> data.X.shape, data.Y.shape, data.labels[:2]
    ((400, 8), (400, 10), ('indoor', 'outdoor'))
    """
    options = LabelOptions(
        labels=_list_label_selectors(labels),
        tags=tags,
        separator=separator,
        id_column=id_column,
        verdict=verdict,
        exact_tags=exact_tags,
        value_map=LabelValueMap.from_options(positive, negative, unknown, empty_as_zero),
        rule_labels=to_rules(rules).labels,
        where=where,
        delimiter=delimiter,
        skip_rows=skip_rows,
        no_header=no_header,
        no_quotes=no_quotes,
        encoding=encoding,
        sheet=sheet,
    )
    paths = [*_list_paths(path), *more_paths]
    dataset = Dataset([_read_file(each, options) for each in paths], options)
    dataset._labels.validate_unknown_cells(
        f"If so, pass negative= in place of unknown= for {dataset.raw_features.origin}. If not, "
        "leave the label out with labels=."
    )
    return dataset


def load_given(path: FilePath, labels: Sequence[str] = (), **options: Any) -> Dataset:
    """Load given labels for rules with these `labels`. What a file leaves out is unknown."""
    value_map = LabelValueMap({"nan": UNKNOWN, "na": UNKNOWN}, empty=UNKNOWN, unlisted=UNKNOWN)
    label_options = LabelOptions(value_map=value_map, rule_labels=labels, is_given=True, **options)
    return Dataset([_read_file(path, label_options)], label_options)


def load_features(
    path: FilePath | Iterable[FilePath], feature_names: Sequence[str], **options: Any
) -> Features:
    """Load new rows to predict, encoded like the features of a training set.

    Parameters
    ----------
    path : str, os.PathLike or a list of them
        Files of any format that `load_dataset` reads. They need no labels.
    feature_names : sequence of str
        The `feature_names` of the training set.
    **options
        `id_column`, `where`, `delimiter`, `skip_rows`, `no_header`, `no_quotes`, `encoding` and
        `sheet`, as in `load_dataset`.

    Returns
    -------
    Features

    Raises
    ------
    EntailError
        If a feature is missing, or a cell of a numeric feature is not a number.

    Examples
    --------
    >>> load_features("examples/data/photos.csv", ["green", "blue"]).X.shape
    (400, 2)
    """
    label_options, parts = LabelOptions.from_keywords(options), []
    for source in (locate_input(each, label_options.encoding) for each in _list_paths(path)):
        if isinstance(source, InputFile) and _is_sparse_format(source, label_options):
            parts.append(
                sparse_formats.decode_arff_features(read_arff(source))
                if is_arff(source)
                else sparse_formats.read_sparse_text(source, len(feature_names)).features
            )
            continue
        table, rows = load_table(open_table(source, label_options))
        validate_column_names(table)
        used = {normalize_name(name.partition("=")[0]) for name in feature_names}
        candidates = [column for column in table.columns if normalize_name(column.name) not in used]
        id_columns = find_id_columns(table, rows, label_options.id_column, candidates)
        parts.append(decode_features(table, rows, id_columns))
    raw = concatenate_features(parts)
    return Features(build_feature_matrix(raw, feature_names), tuple(feature_names), raw.ids)


def _list_paths(path: FilePath | Iterable[FilePath]) -> list[FilePath]:
    if isinstance(path, str | os.PathLike):
        return [path]
    if isinstance(path, pd.DataFrame) or not isinstance(path, Iterable) or not (paths := [*path]):
        raise EntailError(f"Expected the path of a file or a list of paths, got {path!r:.40}.")
    return paths


def _list_label_selectors(labels: FilePath | Sequence[str] | None) -> list[str] | None:
    if isinstance(labels, int):
        raise EntailError('labels= takes names, not a count. Give a range, such as "first:last".')
    if labels is None:
        return None
    names = [os.fspath(labels)] if isinstance(labels, str | os.PathLike) else [*map(str, labels)]
    if len(names) == 1 and names[0].lower().endswith(".xml"):
        return sparse_formats.read_mulan_labels(Path(names[0]))
    return names


def _is_sparse_format(source: InputFile, options: LabelOptions) -> bool:
    if is_sparse := is_arff(source) or sparse_formats.is_sparse_text(source):
        options.row_filter.validate_unused(source.name)
    return is_sparse


def _read_file(path: FilePath, options: LabelOptions) -> LabelFile:
    source = locate_input(path, options.encoding)
    if isinstance(source, InputFile) and _is_sparse_format(source, options):
        if is_arff(source):
            return sparse_formats.decode_arff(read_arff(source), options)
        return sparse_formats.read_sparse_text(source)
    known_labels = set(map(normalize_name, options.rule_labels))
    table = open_table(source, options, known_labels, is_list_column=options.is_tags_name)
    if options.is_given and len(table.match_columns(options.rule_labels)) == len(table.columns):
        # With no ids, rows are aligned by position, so a row with nothing given still counts.
        table = open_table(source, options, known_labels, keep_empty_rows=True)
    table, rows = load_table(table)
    validate_column_names(table)
    if not len(rows):
        raise EntailError(f"{table.name} has a header but no rows.")
    return decode_table(table, rows, detect_layout(table, rows, options), options)
