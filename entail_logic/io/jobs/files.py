"""The functions behind `correct` and `reconcile`: from a file of scores to a file of results."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from entail_logic.data.scores import SparseScores
from entail_logic.inference.circuit import Circuit, get_pipeline
from entail_logic.inference.engine import Query
from entail_logic.inference.pipeline import Method, Pipeline, ZeroMode, choose_method, remove_fit
from entail_logic.intervals.bounds import bound_results
from entail_logic.io.jobs.combination import correct_model_files
from entail_logic.io.jobs.streaming import FileJob
from entail_logic.io.scores.codecs import ScoreFile
from entail_logic.io.scores.layout import ScoreOptions
from entail_logic.io.scores.loader import align_files, open_for_rules, read_given, read_scores
from entail_logic.rules.loader import RuleSource, to_rules
from entail_logic.tables.sources import STANDARD_STREAM
from entail_logic.tables.writer import write_table
from entail_logic.utils.errors import (
    EntailError,
    ParameterError,
    find_duplicates,
    format_count,
    format_names,
)
from entail_logic.utils.files import FilePath, validate_output_path
from entail_logic.utils.limits import Limits
from entail_logic.utils.names import split_commas
from entail_logic.utils.threads import apply_thread_limit

log = logging.getLogger(__name__)

type RulesOrCircuit = Circuit | RuleSource | Sequence[RuleSource]


@apply_thread_limit
def correct_file(
    rules: RulesOrCircuit,
    probabilities: FilePath | Mapping[str, FilePath],
    output: FilePath,
    *,
    given: FilePath | None = None,
    most_probable: bool = False,
    decisions: bool = False,
    log_probability: bool = False,
    circuit: bool = False,
    zeros: ZeroMode | None = None,
    labels: Sequence[str] | None = None,
    limits: Limits | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> int:
    """Correct a file of scores of any size, or a directory of Parquet files.

    The result has the shape of the input, and other columns pass through. The method follows from
    the rules alone: a taxonomy with no weights is projected, as by `reconcile`.

    Parameters
    ----------
    rules : Circuit, Rules, path, or a list of Rules and paths
        The rules to apply.
    probabilities : str, os.PathLike, or a dict of those
        The scores, in any shape that `load_probabilities` reads. For a fit on several models, each
        model's file by name. Those are loaded whole, and the output has the ids and the results.
    output : str or os.PathLike
        Replaced only once it is complete. Its suffix names the format, as in `write_table`. With
        no suffix, a directory of scores gives a directory.
    given : str or os.PathLike, optional
        A file of labels that are certain for some rows.
    most_probable, decisions : bool, default=False
        Write 0 and 1, as from `Circuit.most_probable` or `Circuit.decide`.
    log_probability : bool, default=False
        Add a column from `Circuit.log_probability`.
    circuit : bool, default=False
        Use ProbLog's reading even for a taxonomy, as `compile` does.
    zeros : {"score", "absent"}, optional
        How to read an exact 0. The default is "score", or the setting of a compiled circuit.
    labels : sequence of str, optional
        The labels, if the rules do not declare them.
    limits : Limits, optional
        Bounds on compiling the rules.
    threads : int, optional
        The maximum number of threads. The default is every core.
    scheduler : str, optional
        The address of a Dask cluster that processes a directory's files.
    **options
        How to read the scores: the options of `load_probabilities`.

    Returns
    -------
    int
        The number of rows.

    Raises
    ------
    EntailError
        If an input is invalid or the output cannot be written. An earlier output is then kept.

    Examples
    --------
    >>> import os
    >>> correct_file("rules/photos_fitted.pl", "examples/data/scores.csv", os.devnull)
    400
    """
    if most_probable and decisions:
        raise ParameterError("Pass most_probable=True or decisions=True, not both.")
    query = Query.MOST_PROBABLE if most_probable else Query.DECIDE if decisions else Query.CORRECT
    if isinstance(probabilities, Mapping):
        if log_probability or scheduler:
            raise ParameterError("log_probability= and scheduler= take one model's scores.")
        validate_output_path(output, *probabilities.values(), given, *_list_rule_paths(rules))
        if isinstance(rules, Circuit):
            zeros = zeros or get_pipeline(rules).zeros
            rules = rules.rules
        resolved = to_rules(rules, split_commas(labels)).resolved()
        pipeline = Pipeline(resolved, limits=limits, zeros=zeros or "score")
        score_options = ScoreOptions.from_keywords(options)
        return correct_model_files(
            pipeline, query, probabilities, output, score_options, given, threads
        )
    validate_output_path(output, probabilities, given, *_list_rule_paths(rules))
    file, pipeline = _open_with_pipeline(
        probabilities, rules, labels, limits, options, circuit, zeros
    )
    job = FileJob(pipeline, query, (Query.LOG_PROBABILITY,) if log_probability else (), threads)
    return _run_job("Corrected", job, file, given, output, scheduler)


@apply_thread_limit
def reconcile_file(
    rules: RuleSource | Sequence[RuleSource],
    probabilities: FilePath,
    output: FilePath,
    *,
    given: FilePath | None = None,
    decisions: bool = False,
    zeros: ZeroMode = "score",
    labels: Sequence[str] | None = None,
    limits: Limits | None = None,
    threads: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> int:
    """Write the nearest scores that obey the hard rules, for a file or a directory of any size.

    Parameters
    ----------
    rules : Rules, path, or a list of these
        A taxonomy, an ontology or other rules. Fitted weights are not used.
    decisions : bool, default=False
        Write 0 and 1 that break no hard rule, as from `Reconciler.decide`.
    zeros : {"score", "absent"}, default="score"
        How to read an exact 0. "absent" suits top-k lists that are padded with zeros.
    probabilities, output, given, labels, limits, threads, scheduler, **options
        As in `correct_file`.

    Returns
    -------
    int
        The number of rows.

    Raises
    ------
    EntailError
        If an input is invalid or the output cannot be written. An earlier output is then kept.

    Examples
    --------
    >>> import os
    >>> reconcile_file("examples/data/taxonomy.tsv", "examples/data/scores.csv", os.devnull)
    400
    """
    validate_output_path(output, probabilities, given, *_list_rule_paths(rules))
    loaded = remove_fit(to_rules(rules, split_commas(labels)))
    file, resolved = open_for_rules(
        probabilities, loaded, labels, ScoreOptions.from_keywords(options)
    )
    pipeline = Pipeline(resolved, Method.PROJECTION, limits, zeros)
    job = FileJob(pipeline, Query.DECIDE if decisions else Query.CORRECT, (), threads)
    return _run_job("Reconciled", job, file.select(pipeline.labels), given, output, scheduler)


@apply_thread_limit
def correct_interval_files(
    rules: RulesOrCircuit,
    lower: FilePath,
    upper: FilePath,
    output: FilePath,
    *,
    by_sequence: bool = False,
    circuit: bool = False,
    labels: Sequence[str] | None = None,
    limits: Limits | None = None,
    threads: int | None = None,
    **options: Any,
) -> int:
    """Correct intervals of probabilities, given as a file of lower and a file of upper bounds.

    The output has the other columns of `lower`, and then four columns for each label: its decision
    (1, 0, or -1 for undecided), `_lower`, `_upper` and `_exact`. Both files must fit in memory.

    Parameters
    ----------
    lower, upper : str or os.PathLike
        The bounds of every label. Rows are aligned by id, or else by position.
    by_sequence : bool, default=False
        Decide as `Intervals.by_sequence` does, and not as `Intervals.by_marginal`.
    rules, output, circuit, labels, limits, threads, **options
        As in `correct_file`.

    Returns
    -------
    int
        The number of rows.

    Raises
    ------
    EntailError
        If a bound is absent or invalid, or a lower bound is above its upper bound.

    Examples
    --------
    >>> import os
    >>> scores = "examples/data/scores.csv"
    >>> correct_interval_files("rules/photos.pl", scores, scores, os.devnull)
    400
    """
    validate_output_path(output, lower, upper, *_list_rule_paths(rules))
    lower_file, pipeline = _open_with_pipeline(lower, rules, labels, limits, options, circuit, None)
    upper_file, _ = open_for_rules(upper, pipeline.rules, None, lower_file.options)
    (low, lower_keys, cells), (high, upper_keys, _) = (
        read_scores(lower_file),
        read_scores(upper_file),
    )
    if isinstance(low, SparseScores) or isinstance(high, SparseScores):
        raise EntailError(f"Intervals need both bounds for every label, in {lower} and {upper}.")
    if low.shape[1] != high.shape[1]:
        raise EntailError(f"Give the leaks in both {lower} and {upper}, or in neither.")
    high = high[align_files(lower_keys, upper_keys)]
    if (low > high).any():
        row, column = np.argwhere(low > high)[0]
        raise EntailError(
            f'Data row {row + 1}, column "{lower_file.labels[column]}": {low[row, column]} in '
            f"{lower} is above {high[row, column]} in {upper}. Check lower= and upper=."
        )

    log.info("%s", pipeline.describe())
    intervals = bound_results(pipeline, low, high, given=None, threads=threads)
    results = {
        "": intervals.by_sequence if by_sequence else intervals.by_marginal,
        "_lower": intervals.lower,
        "_upper": intervals.upper,
        "_exact": intervals.exact.astype(np.int64),
    }
    columns = lower_file.list_row_columns()
    names = [label + suffix for label in pipeline.labels for suffix in results]
    if duplicates := find_duplicates([*{column.key for column in columns}, *names]):
        raise EntailError(
            f"Two output columns would be called {format_names(duplicates)}. Rename one."
        )
    arrays = [values[:, i] for i in range(len(pipeline.labels)) for values in results.values()]
    names = [*(column.key for column in columns), *names]
    write_table(pa.Table.from_arrays([*map(cells.get, columns), *arrays], names), output)
    _log_summary("Corrected", lower_file, pipeline, len(low), output)
    return len(low)


def _list_rule_paths(rules: RulesOrCircuit) -> list[FilePath]:
    sources = rules if isinstance(rules, list | tuple) else [rules]
    return [source for source in sources if isinstance(source, str | os.PathLike)]


def _open_with_pipeline(
    path: FilePath,
    rules: RulesOrCircuit,
    labels: Sequence[str] | None,
    limits: Limits | None,
    options: dict[str, Any],
    force_circuit: bool,
    zeros: ZeroMode | None,
) -> tuple[ScoreFile, Pipeline]:
    """Open the scores, and build a pipeline that declares its labels, as arrays require."""
    loaded = rules.rules if isinstance(rules, Circuit) else to_rules(rules, split_commas(labels))
    file, resolved = open_for_rules(path, loaded, labels, ScoreOptions.from_keywords(options))
    if not isinstance(rules, Circuit):
        return file, Pipeline(
            resolved, choose_method(resolved, force_circuit), limits, zeros or "score"
        )
    pipeline = get_pipeline(rules)
    zeros = zeros or pipeline.zeros
    if (resolved.declared_labels, zeros) != (loaded.declared_labels, pipeline.zeros):
        pipeline = Pipeline(resolved, pipeline.method, None, zeros, pipeline.compiler)
    return file, pipeline


def _run_job(
    verb: str,
    job: FileJob,
    file: ScoreFile,
    given: FilePath | None,
    output: FilePath,
    scheduler: str | None,
) -> int:
    log.info("%s", job.pipeline.describe())
    job.pipeline.warn_of_unused_rules()
    given_labels = None if given is None else read_given(given, job.pipeline.labels, file)
    row_count = job.run(file, given_labels, output, scheduler)
    _log_summary(verb, file, job.pipeline, row_count, output)
    return row_count


def _log_summary(
    verb: str, file: ScoreFile, pipeline: Pipeline, row_count: int, output: FilePath
) -> None:
    if names := file.list_unselected_names():
        log.info("Not labels of these rules, so passed through: %s.", format_names(names))
    destination = "standard output" if os.fspath(output) == STANDARD_STREAM else output
    size = f"{format_count(row_count, 'row')} of {format_count(len(pipeline.labels), 'label')}"
    log.info("%s %s and wrote them to %s.", verb, size, destination)
