"""The one path from any input to results: read, score, update, project and decide."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum
from functools import cached_property, partial
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy import sparse

from entail_logic.backends.projection.projector import ConvergenceError
from entail_logic.data.alignment import RowIds
from entail_logic.data.batches import Batch, read_batch, read_matrix
from entail_logic.data.containers import get_index, is_partitioned
from entail_logic.data.given import map_partitions, read_given_matrix, read_given_signs, to_signs
from entail_logic.data.model_scores import is_model_mapping, read_model_scores
from entail_logic.data.scores import add_zero_cells
from entail_logic.data.sparse_batches import SparseBatch, SparseReader
from entail_logic.fit.neutral import recalibrate_after_edit
from entail_logic.inference.circuit_engine import CircuitEngine
from entail_logic.inference.conflicts import group_rows_by_active_rules
from entail_logic.inference.engine import CircuitCompiler, Engine, Query, merge_rows
from entail_logic.inference.label_sets import LabelSetQueries
from entail_logic.inference.projection_engine import ProjectionEngine
from entail_logic.inference.single_row import SingleRowCache
from entail_logic.logic.relations import format_with_source
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import (
    EntailError,
    EntailWarning,
    LimitError,
    format_count,
    format_names,
    format_row,
)
from entail_logic.utils.limits import Limits
from entail_logic.utils.threads import validate_thread_count
from entail_logic.weights.combination import combine_scores
from entail_logic.weights.model import Weights
from entail_logic.weights.ops import FloatArray, IndexArray

log = logging.getLogger(__name__)

type ZeroMode = Literal["score", "absent"]

MAX_TOP_SETS = 10_000
_MAX_NODES_FOR_ROW_CACHE = 1_000_000  # each cached callable keeps its working memory


class Method(Enum):
    """How scores become results."""

    PROBLOG = "problog"  # the circuit of all rules, with each score as independent evidence
    FITTED = "fitted"  # adjustments, the fitted circuit and their mixture
    PROJECTION = "projection"  # any adjustments, then the nearest scores that obey the hard rules


def choose_method(rules: Rules, force_circuit: bool = False) -> Method:
    """Choose the method from the rules alone.

    A taxonomy says that the scores are marginals already, so with no weights they are projected,
    unless `force_circuit` asks for ProbLog's reading.
    """
    weights = rules.weights
    if weights.is_fitted:
        return Method.FITTED if weights.mixture_weight else Method.PROJECTION
    if rules.clauses.hierarchy and not (weights.calibration or force_circuit):
        return Method.PROJECTION
    return Method.PROBLOG


def remove_fit(rules: Rules) -> Rules:
    """Return the rules that `reconcile` applies: the hard rules and the user's soft rules."""
    relations = tuple(rule for rule in rules.relations if not rule.fitted)
    # A label that only the weights name stays a label.
    labels = rules.labels if rules.weights.names else rules.declared_labels
    logic = replace(rules.logic, relations=relations, declared_labels=labels)
    return replace(rules, logic=logic, weights=Weights())


class Pipeline:
    """Resolved `rules`, ready for any number of rows of any kind of input.

    Parameters
    ----------
    rules : Rules
    method : Method, optional
        The default is `choose_method(rules)`.
    limits : Limits, optional
        On each compilation.
    zeros : {"score", "absent"}
        How an exact 0 is read.
    compiler : CircuitCompiler, optional
        Replaces `limits`.
    """

    def __init__(
        self,
        rules: Rules,
        method: Method | None = None,
        limits: Limits | None = None,
        zeros: ZeroMode = "score",
        compiler: CircuitCompiler | None = None,
    ) -> None:
        if zeros not in ("score", "absent"):
            raise EntailError(f'zeros= must be "score" or "absent", got {zeros!r}.')
        self.method, self.zeros = method or choose_method(rules), zeros
        self.compiler = compiler or CircuitCompiler(limits or Limits())
        if self.method is Method.FITTED and rules._is_edited_since_fit:
            rules = _recalibrate_edited_rules(rules, self.compiler.limits)
        self.rules = rules
        self.labels = list(rules.labels)
        self.leaks = [leak.name for leak in rules.active_leaks]
        self.engine = self._create_engine(rules)
        self._is_ordered = rules.declared_labels is not None
        self._zeros_are_absent = zeros == "absent" or rules.weights.zeros_are_absent
        self._sparse_reader = SparseReader(self.labels, self._is_ordered)
        self._result_cache = SingleRowCache(np.float64)
        self._decision_cache = SingleRowCache(np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self.rules, self.method, None, self.zeros, self.compiler)

    def describe(self) -> str:
        """Say in one line which method is used."""
        weights = self.rules.weights
        if self.method is Method.PROBLOG:
            steps = "ProbLog's circuit, which takes each score as independent evidence"
        elif self.method is Method.FITTED:
            steps = f"the fitted circuit, at a mixture weight of {weights.mixture_weight:g}"
        else:
            adjustments = "fitted adjustments, then " if weights.adjustments else ""
            steps = f"{adjustments}projection to the nearest scores that obey the hard rules"
        if weights.combination:
            steps = f"a combination of {len(weights.combination.models)} models, then {steps}"
        if update := self.engine.update:
            steps += f", then {format_count(len(update.rules), 'soft rule')}"
        return f"Method: {steps}."

    def warn_of_unused_rules(self) -> None:
        """Warn of a user's soft rule that an older fit with no circuit has no way to apply."""
        if self.method is Method.PROJECTION:
            applied = set(self.engine.update.rules if self.engine.update else ())
            for rule in self.rules.relations:
                if rule.is_user_soft and rule.strength > 0 and rule not in applied:
                    message = (
                        f"{format_with_source(rule)} has no effect, as it is part of a fit of "
                        "format 2 that uses no circuit. Fit the weights again to apply it."
                    )
                    warnings.warn(message, EntailWarning, stacklevel=3)
                    return

    def correct(
        self,
        scores: Any,
        threads: int | None = None,
        *,
        given: Any = None,
        dtype: DTypeLike = np.float64,
    ) -> Any:
        """Compute each label's result, in the form of `scores`."""
        if dtype is np.float64:
            if threads is not None:
                validate_thread_count(threads)
            if given is None and (row := self._result_cache.run(scores)) is not None:
                return row
        elif np.dtype(dtype) not in (np.float32, np.float64):
            raise EntailError(f'dtype= must be "float32" or "float64", got {np.dtype(dtype)}.')
        return self.run(Query.CORRECT, scores, threads, given, dtype)

    def decide(self, scores: Any, threads: int | None = None, *, given: Any = None) -> Any:
        """Compute each row's decision, as 0 and 1, in the form of `scores`."""
        if (
            given is None
            and threads is None
            and (row := self._decision_cache.run(scores)) is not None
        ):
            return row
        return self.run(Query.DECIDE, scores, threads, given)

    def most_probable(self, scores: Any, threads: int | None = None, *, given: Any = None) -> Any:
        """Compute each row's most probable label set, as 0 and 1, in the form of `scores`."""
        return self.run(Query.MOST_PROBABLE, scores, threads, given)

    def log_probability(self, scores: Any, threads: int | None = None, *, given: Any = None) -> Any:
        """Compute the log of each row's probability of obeying the rules."""
        has_circuit = self.method is not Method.PROJECTION or self.rules.weights.is_fitted
        pipeline = self if has_circuit else self._problog_pipeline
        return pipeline.run(Query.LOG_PROBABILITY, scores, threads, given)

    def find_top_label_sets(
        self, scores: Any, set_count: int, threads: int | None = None, given: Any = None
    ) -> tuple[NDArray[np.int8], FloatArray]:
        """Find each row's most probable valid label sets, and their probabilities."""
        if not (isinstance(set_count, Integral) and 1 <= set_count <= MAX_TOP_SETS):
            raise EntailError(
                f"k= must be an integer from 1 to {MAX_TOP_SETS:,}, got {set_count!r}."
            )
        batch, sets, probabilities = self._read_for_label_sets(scores), [], []
        for queries, rows, inputs, row_given in self._group_label_set_rows(batch, given, threads):
            answer = queries.find_top_sets(inputs, row_given, int(set_count), threads)
            sets.append((rows, answer[0]))
            probabilities.append((rows, answer[1]))
        return merge_rows(sets), merge_rows(probabilities)

    def compute_label_set_log_probability(
        self, scores: Any, labels: Any, threads: int | None = None, given: Any = None
    ) -> Any:
        """Compute the log of each row's probability of `labels`, in which NaN is summed out."""
        batch = self._read_for_label_sets(scores)
        labels = read_given_matrix(labels, self.labels, _get_row_ids(batch, labels))
        parts = [
            (rows, queries.compute_log_probability(inputs, row_given, labels[rows], threads))
            for queries, rows, inputs, row_given in self._group_label_set_rows(
                batch, given, threads
            )
        ]
        return batch.restore_vector(merge_rows(parts), "log_probability")

    def read_dense(self, scores: Any) -> Batch:
        """Find the labels, and any leaks, in one model's input with a score for each label."""
        self.validate_single_model()
        return self._read_batch(scores)

    def validate_single_model(self) -> None:
        """Refuse weights that combine several models, for a query that reads only one."""
        if combination := self.rules.weights.combination:
            raise EntailError(
                f"These weights combine the models {format_names(list(combination.models))}, but "
                "this takes the scores of one. Use correct or decide, or a fit on one model."
            )

    def validate_model_names(self, names: list[str]) -> None:
        """Refuse any models but those of the fit. One unnamed model is the empty list."""
        combination = self.rules.weights.combination
        expected = list(combination.models) if combination else []
        if set(names) == set(expected):
            return
        if not expected:
            raise EntailError(
                f"These are the scores of the models {format_names(names)}, but the rules were "
                "not fitted on several. Pass one model's scores, or fit on all."
            )
        start = f"These weights combine the models {format_names(expected)}"
        if not names:
            raise EntailError(f"{start}. Pass the scores of each by name.")
        raise EntailError(
            f"{start}, got {format_names(names)}. Pass the scores of exactly those models, or fit "
            "again."
        )

    def combine(self, scores: Any) -> Any:
        """Combine several models' scores into one, if the weights were fitted on several."""
        combination = self.rules.weights.combination
        self.validate_model_names(list(scores) if is_model_mapping(scores) else [])
        if combination is None:
            return scores
        if any(map(is_partitioned, scores.values())):
            return _combine_partitions(self.combine, scores)
        models = read_model_scores(scores, self.labels)
        return models.restore(combine_scores(combination, models))

    def _read_batch(self, scores: Any) -> Batch:
        return read_batch(scores, self.labels, self.leaks, self._is_ordered)

    def run(
        self,
        query: Query,
        scores: Any,
        threads: int | None = None,
        given: Any = None,
        dtype: DTypeLike = np.float64,
    ) -> Any:
        """Answer `query` for any kind of input, in the form of that input."""
        validate_thread_count(threads)
        return self._run_combined(query, self.combine(scores), threads, given, dtype)

    def _run_combined(
        self,
        query: Query,
        scores: Any,
        threads: int | None = None,
        given: Any = None,
        dtype: DTypeLike = np.float64,
    ) -> Any:
        if is_partitioned(scores):
            run_partition = partial(self._run_combined, query, dtype=dtype)
            return map_partitions(run_partition, scores, threads, given)
        result_dtype = query.get_dtype(dtype)
        if (sparse_batch := self._sparse_reader.read(scores)) is not None:
            answer = self._run_sparse(query, sparse_batch, given, threads)
            return sparse_batch.restore(answer.astype(result_dtype, copy=False))
        batch = self._read_batch(scores)
        if self._zeros_are_absent and not (matrix := batch.to_matrix(len(self.labels))).all():
            sparse_batch = SparseBatch(sparse.csr_array(matrix), _get_row_ids(batch, given))
            answer = self._run_sparse(query, sparse_batch, given, threads).astype(result_dtype)
            answer = answer if answer.ndim == 1 else batch.arrange(answer.toarray())
        else:
            answer = self._run_dense(query, batch, given, threads, result_dtype)
            if batch.columns.row_count == 1:
                self._cache_row(query, scores, batch)
        if query is Query.LOG_PROBABILITY:
            return batch.restore_vector(answer, query.value)
        return batch.restore(answer)

    def group_rows(
        self, given: FloatArray | sparse.csr_array, index: Any = None, threads: int | None = None
    ) -> list[tuple[Engine, IndexArray]]:
        """Group all rows by the engine that serves them. The first group's is `engine`.

        Given labels override the mined rules that they contradict, so their rows get an engine
        without those rules. `index` names the rows in errors.
        """
        all_rows, groups = np.arange(given.shape[0]), []
        if len(candidates := self.engine.find_possible_conflicts(given, threads)):
            logic = replace(self.rules.logic, declared_labels=self.rules.labels)
            groups = group_rows_by_active_rules(logic, to_signs(given), candidates, index)
        if not groups:
            return [(self.engine, all_rows)]
        other_rows = np.setdiff1d(all_rows, np.concatenate([rows for _, rows in groups]))
        engines = [(self._create_engine(replace(self.rules, logic=x)), rows) for x, rows in groups]
        return [(self.engine, other_rows), *engines]

    def _create_engine(self, rules: Rules) -> Engine:
        if self.method is Method.PROJECTION:
            return ProjectionEngine(rules, self.compiler)
        return CircuitEngine(rules, self.compiler)

    @cached_property
    def _problog_pipeline(self) -> Pipeline:
        return Pipeline(self.rules, Method.PROBLOG, zeros=self.zeros, compiler=self.compiler)

    def _run_dense(
        self, query: Query, batch: Batch, given: Any, threads: int | None, dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        index = batch.get_index()
        if given is not None:
            given = read_given_matrix(given, self.labels, _get_row_ids(batch, given))
            if len(groups := self.group_rows(given, index, threads)) > 1:
                inputs = batch.to_matrix(len(batch.names))
                parts = []
                for engine, rows in groups:
                    with _name_failed_row(rows, index):
                        answer = _run_group(
                            engine, query, batch.names, inputs[rows], given[rows], threads
                        )
                    parts.append((rows, answer))
                answer = merge_rows(parts).astype(dtype, copy=False)
                return answer if answer.ndim == 1 else batch.arrange(answer)
        with _name_failed_row(range(batch.columns.row_count), index):
            return self.engine.run_dense(query, batch, given, threads, dtype)

    def _run_sparse(self, query: Query, batch: SparseBatch, given: Any, threads: int | None) -> Any:
        scores, index = batch.matrix, batch.get_index()
        if self._zeros_are_absent:
            scores = scores.copy()
            scores.eliminate_zeros()
        if given is None:
            with _name_failed_row(range(scores.shape[0]), index):
                answer = self.engine.run_sparse(query, scores, None, threads)
        else:
            signs, parts = read_given_signs(given, self.labels, batch.row_ids), []
            for engine, rows in self.group_rows(signs, index, threads):
                with _name_failed_row(rows, index):
                    parts.append(
                        (rows, engine.run_sparse(query, scores[rows], signs[rows], threads))
                    )
            answer = merge_rows(parts)
        has_dropped_cells = answer.ndim == 2 and scores.nnz < batch.matrix.nnz
        return add_zero_cells(answer, batch.matrix) if has_dropped_cells else answer

    def _read_for_label_sets(self, scores: Any) -> Batch:
        if self.method is Method.PROJECTION:
            raise EntailError(
                "Queries about label sets need a circuit, and these weights have a mixture weight "
                "of 0, so they use none. Fit them on fewer labels, with a score for each."
            )
        if self._sparse_reader.read(scores := self.combine(scores)) is not None:
            raise EntailError(
                "Queries about label sets need a score for every label, but these scores leave "
                "some out. Pass a dense array or table."
            )
        return self._read_batch(scores)

    def _group_label_set_rows(
        self, batch: Batch, given: Any, threads: int | None
    ) -> Iterator[tuple[LabelSetQueries, IndexArray, FloatArray, FloatArray | None]]:
        """Yield each engine's queries, with its rows, their inputs and their given labels."""
        validate_thread_count(threads)
        inputs, has_leaks = batch.to_matrix(len(batch.names)), len(batch.names) > len(self.labels)
        if given is None:
            assert isinstance(self.engine, CircuitEngine)
            yield self.engine.get_label_set_queries(has_leaks), np.arange(len(inputs)), inputs, None
            return
        given = read_given_matrix(given, self.labels, _get_row_ids(batch, given))
        for engine, rows in self.group_rows(given, batch.get_index(), threads):
            assert isinstance(engine, CircuitEngine)
            row_inputs = inputs[np.ix_(rows, _find_input_columns(engine, batch.names))]
            yield engine.get_label_set_queries(has_leaks), rows, row_inputs, given[rows]

    def _cache_row(self, query: Query, row: Any, batch: Batch) -> None:
        engine = self.engine
        if self._zeros_are_absent or self.rules.weights.combination:
            return
        if not isinstance(engine, CircuitEngine):
            return
        if len(engine.circuit.graph.nodes) > _MAX_NODES_FOR_ROW_CACHE:
            return
        has_leaks = len(batch.names) > len(self.labels)
        if query is Query.CORRECT:
            self._result_cache.add(row, batch, engine.get_program(query, has_leaks, False))
        elif query is Query.DECIDE and not has_leaks:  # the output must be as wide as the input
            self._decision_cache.add(row, batch, engine.get_program(query, False, False))


def _combine_partitions(combine: Callable[[Any], Any], frames: Mapping[str, Any]) -> Any:
    """Lazily combine Dask frames, one for each model, partition by partition."""
    first, *others = frames.values()
    if not all(
        is_partitioned(each) and each.divisions == first.divisions for each in frames.values()
    ):
        raise EntailError(
            "The models' scores must be all Dask frames that are partitioned alike, or none. Call "
            "set_index on each with the column of row ids and the same divisions."
        )
    names = list(frames)

    def combine_partition(*partitions: Any) -> Any:
        return combine(dict(zip(names, partitions, strict=True)))

    meta = combine_partition(*(frame._meta for frame in frames.values()))
    return first.map_partitions(combine_partition, *others, meta=meta)


def _get_row_ids(batch: Batch, given: Any) -> RowIds:
    """Return the ids by which to align `given`. They may be a column named like its index."""
    return batch.find_row_ids(getattr(get_index(given), "name", None))


def _recalibrate_edited_rules(rules: Rules, limits: Limits) -> Rules:
    logic = rules.weights.split_logic(replace(rules.logic, declared_labels=rules.labels))[0]
    rules = replace(rules, weights=recalibrate_after_edit(rules, logic, limits))
    log.info(
        "The rules have changed since their weights were fitted, and the weights follow them. "
        "Fitting again would gain a little more."
    )
    return rules


def _find_input_columns(engine: Engine, names: list[str]) -> IndexArray:
    input_names = set(engine.input_names)
    return np.flatnonzero([name in input_names for name in names])


def _run_group(
    engine: Engine,
    query: Query,
    names: list[str],
    inputs: FloatArray,
    given: FloatArray,
    threads: int | None,
) -> NDArray[Any]:
    """Answer for one group of rows. The leak of an overridden rule keeps its score."""
    columns = _find_input_columns(engine, names)
    batch = read_matrix(inputs[:, columns], [names[column] for column in columns])
    answer = engine.run_dense(query, batch, given, threads, query.get_dtype())
    if query is not Query.CORRECT or isinstance(engine, ProjectionEngine):
        return answer
    inputs[:, columns] = answer
    return inputs


@contextmanager
def _name_failed_row(rows: IndexArray | range, index: Any) -> Iterator[None]:
    try:
        yield
    except ConvergenceError as error:
        row = int(rows[error.args[0]])
        raise LimitError(
            f"{format_row(row, None if index is None else index[row])} did not converge, so there "
            "is no result. Heavily overlapping rules can cause this: delete some, or use correct."
        ) from None
