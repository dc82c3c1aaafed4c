"""Correcting the score files of several models, under weights that combine them."""

import logging
from collections.abc import Mapping, Sequence

import pandas as pd

from entail_logic.data.alignment import has_ids, match_names, sort_labels
from entail_logic.data.scores import SparseScores
from entail_logic.inference.engine import Query
from entail_logic.inference.pipeline import Pipeline
from entail_logic.io.scores.codecs import ScoreFile, WideFile
from entail_logic.io.scores.layout import KnownLabels, ScoreOptions
from entail_logic.io.scores.loader import open_scores, read_given, read_scores
from entail_logic.tables.writer import write_table
from entail_logic.utils.errors import format_count
from entail_logic.utils.files import FilePath

log = logging.getLogger(__name__)


def correct_model_files(
    pipeline: Pipeline,
    query: Query,
    paths: Mapping[str, FilePath],
    output: FilePath,
    options: ScoreOptions,
    given: FilePath | None,
    threads: int | None,
) -> int:
    """Load each model's file whole, write the ids and the results, and return the number of rows.

    The output is in long form if any result is absent, and has a column for each label otherwise.
    """
    pipeline.validate_model_names(list(paths))
    files = {name: _open_model_file(path, pipeline.labels, options) for name, path in paths.items()}
    scores = {name: _read_model_file(file) for name, file in files.items()}
    given_labels = None
    if given is not None:
        longest = max(scores, key=lambda name: len(scores[name].index))
        given_labels = read_given(given, pipeline.labels, files[longest])
    log.info("%s", pipeline.describe())
    result = pipeline.run(query, scores, threads, given_labels)
    if isinstance(result, SparseScores):
        write_table(result.to_frame(), output)
    else:
        write_table(result.reset_index(drop=not has_ids(result.index)), output)
    log.info("Corrected %s and wrote them to %s.", format_count(len(result.index), "row"), output)
    return len(result.index)


def _open_model_file(path: FilePath, labels: Sequence[str], options: ScoreOptions) -> ScoreFile:
    """Select the labels that the file scores, which may be only some of `labels`."""
    file = open_scores(path, options, KnownLabels(labels, labels), in_memory=True)
    if isinstance(file, WideFile):
        return file.select(list(match_names(labels, file.names, file.table.name)) or labels)
    return file.select(sort_labels(file.names))


def _read_model_file(file: ScoreFile) -> pd.DataFrame | SparseScores:
    scores, keys, _ = read_scores(file)
    index = pd.RangeIndex(keys.row_count) if keys.ids is None else keys.ids
    if isinstance(scores, SparseScores):
        return SparseScores(scores.names, scores.matrix, index)
    return pd.DataFrame(scores, index, list(file.labels), copy=False)
