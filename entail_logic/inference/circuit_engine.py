"""The engine that runs all stages on a compiled circuit, as one program for the CPU kernel."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from entail_logic.backends.cpu.assembler import Program, ValueIds
from entail_logic.backends.cpu.runner import run_program
from entail_logic.data.batches import Batch, read_matrix
from entail_logic.data.columns import Columns
from entail_logic.data.given import from_signs
from entail_logic.data.scores import from_dense_with_nan
from entail_logic.fit.neutral import recalibrate_after_edit
from entail_logic.inference.absent_scores import SwitchedCircuit
from entail_logic.inference.engine import CircuitCompiler, Query, merge_rows, split_into_blocks
from entail_logic.inference.label_sets import LabelSetQueries
from entail_logic.inference.ops import KernelFunction, ProgramBuilder
from entail_logic.inference.projection_engine import ProjectionEngine
from entail_logic.inference.soft_rules import SoftRuleUpdate
from entail_logic.inference.stages import CircuitStages
from entail_logic.rules.ruleset import Rules
from entail_logic.weights.model import Weights
from entail_logic.weights.ops import FloatArray, IndexArray
from entail_logic.weights.transform import ScoreTransform


class CircuitEngine:
    """An `Engine` on the circuit of `rules`.

    Fitted calibration assumes a score for every label, so with a fit, a row with absent scores
    skips the circuit and goes to `projection_engine`.
    """

    def __init__(self, rules: Rules, compiler: CircuitCompiler) -> None:
        self._rules, self._compiler = rules, compiler
        self._logic = replace(rules.logic, declared_labels=rules.labels)
        scoring_logic, update_rules = rules.weights.split_logic(self._logic)
        self.circuit = compiler(scoring_logic)
        self.input_names = [*rules.labels, *(leak.name for leak in rules.active_leaks)]
        self.update = (
            SoftRuleUpdate(scoring_logic, update_rules, compiler) if update_rules else None
        )
        self._stages: dict[bool, CircuitStages] = {}
        self._label_set_queries: dict[bool, LabelSetQueries] = {}
        self._programs: dict[tuple[Query, bool, bool], Program] = {}

    def get_stages(self, has_leaks: bool = False) -> CircuitStages:
        """Return the stages for scores with or without columns for the leaks."""
        if has_leaks not in self._stages:
            logic = self.circuit.logic
            leaks = [leak.name for leak in logic.active_leaks] if has_leaks else []
            transform = ScoreTransform(self._get_weights(leaks), logic, leaks)
            stages = CircuitStages(transform, self.circuit, self.update, self._compiler)
            self._stages[has_leaks] = stages
        return self._stages[has_leaks]

    def get_program(self, query: Query, has_leaks: bool, has_given: bool) -> Program:
        """Return the program that reads the scores and any given labels, and writes the answer."""
        if (key := (query, has_leaks, has_given)) not in self._programs:
            stages, builder = self.get_stages(has_leaks), ProgramBuilder()
            scores = builder.read_columns(len(stages.transform.names), between=(0, 1))
            given = builder.read_columns(len(self._logic.labels)) if has_given else None
            builder.write_columns(_emit_query(builder, query, stages, scores, given))
            self._programs[key] = builder.build_program()
        return self._programs[key]

    def get_label_set_queries(self, has_leaks: bool) -> LabelSetQueries:
        if has_leaks not in self._label_set_queries:
            self._label_set_queries[has_leaks] = LabelSetQueries(self.get_stages(has_leaks))
        return self._label_set_queries[has_leaks]

    @cached_property
    def projection_engine(self) -> ProjectionEngine:
        return ProjectionEngine(self._rules, self._compiler)

    def find_possible_conflicts(
        self, given: FloatArray | sparse.csr_array, threads: int | None
    ) -> IndexArray:
        if not any(rule.hard for rule in self._logic.relations):
            return np.empty(0, np.intp)
        blocks = split_into_blocks(*given.shape) if sparse.issparse(given) else [slice(None)]
        counts = [self._count_conflicts([from_signs(given[block])], threads) for block in blocks]
        return np.flatnonzero(np.concatenate(counts))

    def run_dense(
        self,
        query: Query,
        batch: Batch,
        given: FloatArray | None,
        threads: int | None,
        dtype: np.dtype[Any],
    ) -> NDArray[Any]:
        label_count = len(self._logic.labels)
        if query is Query.LOG_PROBABILITY:
            result = np.empty(batch.columns.row_count)
            target = Columns.from_matrix(result[:, None])
        else:
            width = len(batch.names) if query is Query.CORRECT else label_count
            result, target = batch.allocate(width, dtype)
        sources = [batch.columns] if given is None else [batch.columns, Columns.from_matrix(given)]
        program = self.get_program(query, len(batch.names) > label_count, given is not None)
        if not run_program(program, sources, [target], threads, dtype):
            batch.validate()
        return result

    def run_sparse(
        self,
        query: Query,
        scores: sparse.csr_array,
        signs: sparse.csr_array | None,
        threads: int | None,
    ) -> sparse.csr_array | FloatArray:
        is_complete = np.diff(scores.indptr) == scores.shape[1]
        parts = []
        if len(rows := np.flatnonzero(~is_complete)):
            is_projected = self._rules.weights.is_fitted and query is not Query.LOG_PROBABILITY
            run_rows = self.projection_engine.run_sparse if is_projected else self._switched.run
            row_signs = None if signs is None else signs[rows]
            parts.append((rows, run_rows(query, scores[rows], row_signs, threads)))
        if len(rows := np.flatnonzero(is_complete)) or not parts:
            batch = read_matrix(scores[rows].toarray(), self._logic.labels)
            given = None if signs is None else from_signs(signs[rows])
            answer = self.run_dense(query, batch, given, threads, query.get_dtype())
            parts.append((rows, answer if answer.ndim == 1 else from_dense_with_nan(answer)))
        return merge_rows(parts)

    @cached_property
    def _switched(self) -> SwitchedCircuit:
        weights = self._rules.weights
        if weights.is_fitted:  # the calibration compensates for rules that absence changes
            weights = replace(weights, calibration={})
        return SwitchedCircuit(ScoreTransform(weights, self._logic), self._compiler)

    @cached_property
    def _count_conflicts(self) -> KernelFunction:
        return KernelFunction(
            lambda builder, given: builder.count_conflicts(self.circuit, given),
            len(self._logic.labels),
        )

    def _get_weights(self, leaks: list[str]) -> Weights:
        """Return the weights, recalibrated if they were fitted for other rules or other leaks."""
        weights, logic = self._rules.weights, self.circuit.logic
        fitted_leaks = weights.fitted_for.leaks if weights.fitted_for else ()
        lacks_leak = any(
            x.name in weights.calibration and x.name not in leaks for x in fitted_leaks
        )
        if not (lacks_leak or self._rules._is_edited_since_fit):
            return weights
        logic = logic if leaks else replace(logic, leaks=())
        return recalibrate_after_edit(self._rules, logic, self._compiler.limits)


def _emit_query(
    builder: ProgramBuilder,
    query: Query,
    stages: CircuitStages,
    scores: ValueIds,
    given: ValueIds | None,
) -> ValueIds:
    match query:
        case Query.CORRECT:
            return np.asarray(stages.correct(builder, scores, given))
        case Query.DECIDE:
            return builder.to_int64(stages.decide(builder, scores, given))
        case Query.MOST_PROBABLE:
            return builder.to_int64(stages.most_probable(builder, scores, given))
        case Query.LOG_PROBABILITY:
            odds = stages.compute_odds(builder, scores)[1]
            false_weights = builder.compute_false_weights(scores, odds, stages.transform.weighted)
            return builder.compute_log_probability(stages.joint_circuit, odds, false_weights, given)
