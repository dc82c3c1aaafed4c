"""`explain`: the contribution of each stage of the pipeline to one label's result in one row."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit

from entail_logic.analysis.attribution import (
    Contributions,
    NumpyCircuitOps,
    attribute_by_ablation,
    attribute_marginal,
    attribute_projection,
    rescale_contributions,
)
from entail_logic.analysis.explanation import OTHER_LABELS, Cause, Explanation
from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.data.alignment import count_rows, match_names
from entail_logic.data.containers import get_column_names
from entail_logic.data.given import from_signs, read_given_signs, to_signs
from entail_logic.data.model_scores import read_model_scores
from entail_logic.data.scores import SparseScores, from_dense_with_nan, to_dense_with_nan
from entail_logic.data.sparse_batches import SparseReader, read_listed_scores
from entail_logic.inference.absent_scores import SwitchedCircuit
from entail_logic.inference.circuit import Circuit
from entail_logic.inference.circuit_engine import CircuitEngine
from entail_logic.inference.conflicts import GivenConflictError
from entail_logic.inference.engine import CircuitCompiler, Query
from entail_logic.inference.pipeline import Pipeline
from entail_logic.inference.projection_engine import ProjectionEngine
from entail_logic.inference.reconciler import Reconciler
from entail_logic.inference.stages import CircuitStages
from entail_logic.logic.cardinality import CardinalityWeights, merge_cardinality_rules
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Relation
from entail_logic.rules.loader import RuleSource, to_rules
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.errors import (
    EntailError,
    LimitError,
    format_count,
    format_names,
    format_suggestion,
)
from entail_logic.utils.limits import Limits
from entail_logic.utils.threads import apply_thread_limit
from entail_logic.weights.combination import compute_model_terms
from entail_logic.weights.model import Combination, Weights
from entail_logic.weights.ops import NUMPY_OPS, FloatArray
from entail_logic.weights.transform import ScoreTransform, compute_mixture

log = logging.getLogger(__name__)

_MAX_PATH_STEPS = 500  # beyond this many, the scores nearest to their frequencies share one step


class _InputRow(NamedTuple):
    """One row. The arrays have shape (1, labels), and NaN where there is no value."""

    scores: dict[str, float]  # of the labels that have one, and any leaks
    label_scores: FloatArray
    given: FloatArray | None

    @property
    def is_complete(self) -> bool:
        return not np.isnan(self.label_scores).any()

    def to_sparse(self) -> tuple[sparse.csr_array, sparse.csr_array | None]:
        """Return the scores and the signs of the given labels, as an engine takes them."""
        signs = None if self.given is None else sparse.csr_array(to_signs(self.given))
        return from_dense_with_nan(self.label_scores), signs


class _StageContributions(NamedTuple):
    """The parts of an `Explanation` that depend on the engine."""

    calibrated: float
    others: dict[str, float]
    scoring: Contributions
    update: Contributions
    fitted_weight: float = 0.0
    program: Rules | None = None
    log_probability: float = 0.0


@apply_thread_limit
def explain(
    rules: Circuit | Reconciler | RuleSource | Iterable[RuleSource],
    probabilities: Any,
    label: str,
    *,
    row: int | None = None,
    given: Any = None,
    limits: Limits | None = None,
    seconds: float | None = None,
    threads: int | None = None,
) -> Explanation:
    """Split the change in one label among calibration, the other labels' scores and each rule.

    Parameters
    ----------
    rules : Circuit, Reconciler, Rules, path or list of those
        Rules and paths get the method of the `correct` command, so a taxonomy is projected.
    probabilities : table, array, sparse matrix, dict or None
        One or more rows, in any form that `correct` accepts. None is the rule file's example row.
        For weights that combine several models, a mapping from each model's name to its scores.
    label : str
        The label to explain, or the name of its term in an ontology.
    row : int, optional
        The row's position, from 0. Required if there are several rows.
    given : table, array or dict, optional
        Labels that are certain, as in `correct`.
    limits : Limits, optional
        Resource limits for compiling the rules.
    seconds : float, optional
        Replaces `limits.seconds`.
    threads : int, optional
        The maximum number of threads. The default is all cores.

    Returns
    -------
    Explanation
        The label's probability after each stage, and each rule's contribution.

    Raises
    ------
    EntailError
        If `label` or `row` does not exist, the label has no result in that row, or `given`
        contradicts a hard rule.

    Examples
    --------
    >>> result = explain("rules/toy.pl", None, "C")
    >>> round(result.before, 3), round(result.after, 3), result.effects["rule"][0]
    (0.2, 0.345, 'implies("D", "C")')
    """
    if isinstance(rules, Circuit | Reconciler):
        pipeline = rules._pipeline
    else:
        listed = read_listed_scores(probabilities)
        columns = listed.scores.names if listed else get_column_names(probabilities)
        resolved = to_rules(rules)._resolve_for_columns(columns, listed is not None).resolved()
        limits = limits or Limits()
        if seconds is not None:
            limits = replace(limits, seconds=seconds)
        pipeline = Pipeline(resolved, limits=limits)
        pipeline.warn_of_unused_rules()
    log.info(pipeline.describe())
    label = _find_label(str(label), pipeline.rules)
    combined, models = pipeline.combine(probabilities), {}
    if combination := pipeline.rules.weights.combination:
        models = _compute_model_terms(combination, probabilities, pipeline.labels, label, row)
        single_model = pipeline.rules._replace_weights(combination=None)
        pipeline = Pipeline(single_model, pipeline.method, None, pipeline.zeros, pipeline.compiler)
    explanation = replace(explain_row(pipeline, combined, label, row, given), models=models)
    if explanation.threshold is None:
        return explanation
    with suppress(LimitError):  # the decision may need a larger circuit than the result
        decisions = _run_query(pipeline, Query.DECIDE, explanation.scores, explanation.given)
        explanation = replace(explanation, decision=int(decisions.get(label, 0)))
    return explanation


def explain_row(
    pipeline: Pipeline, probabilities: Any, label: str, index: int | None, given: Any = None
) -> Explanation:
    """Explain `label` in the row at `index`, except for its decision."""
    row, column = _read_row(pipeline, probabilities, index, given), pipeline.labels.index(label)
    given_labels = {}
    if row.given is not None:
        pairs = zip(pipeline.labels, row.given[0].tolist(), strict=True)
        given_labels = {name: int(value) for name, value in pairs if value in (0, 1)}
    try:
        results = _run_query(pipeline, Query.CORRECT, row.scores, given_labels)
    except GivenConflictError as error:  # its message would call this row 0
        raise EntailError(f"In this row, {error.conflict}") from None
    if label not in results:
        raise EntailError(
            f'This row has no score for "{label}" or any label below it. Choose another label=.'
        )

    engine = pipeline.engine
    if row.given is not None:
        engine = next(each for each, rows in pipeline.group_rows(row.given) if len(rows))
    if isinstance(engine, CircuitEngine) and row.is_complete:
        stages = engine.get_stages(has_leaks=len(row.scores) > len(pipeline.labels))
        parts = _explain_circuit(pipeline.rules, stages, row, column, results[label])
    elif isinstance(engine, CircuitEngine) and not pipeline.rules.weights.is_fitted:
        parts = _explain_absent_scores(engine, pipeline.compiler, row, column, results[label])
    else:
        engine = engine.projection_engine if isinstance(engine, CircuitEngine) else engine
        assert isinstance(engine, ProjectionEngine)
        parts = _explain_projection(pipeline.rules, engine, row, column, results[label])

    updates = _merge_statements(parts.update)
    contributions = _merge_statements(parts.scoring) | updates
    if parts.fitted_weight:
        contributions[None] = parts.fitted_weight
    return Explanation(
        label,
        before=row.scores.get(label, 0.0),
        calibrated=parts.calibrated,
        adjusted=parts.calibrated + sum(parts.others.values()),
        after=float(results[label]),
        others=_sort_by_magnitude(parts.others),
        contributions={} if label in given_labels else _sort_by_magnitude(contributions),
        update_rules=frozenset(updates),
        is_fitted=pipeline.rules.weights.is_fitted,
        scores=row.scores,
        frequencies=pipeline.rules.metadata.example_row,
        threshold=pipeline.rules.weights.thresholds.get(label),
        given=given_labels,
        term_names=pipeline.rules.term_names,
        program=parts.program,
        log_probability=parts.log_probability,
    )


def _compute_model_terms(
    combination: Combination, probabilities: Any, labels: list[str], label: str, index: int | None
) -> dict[str, float]:
    """Return what each model that scores `label` in the row adds to its combined logit."""
    scores, terms = read_model_scores(probabilities, labels), {}
    for name, model in combination.models.items():
        matrix = scores.matrices[name]
        row = matrix[[_validate_index(index, matrix.shape[0])]]
        row_terms = compute_model_terms(name, model, row, scores.names)
        for column, term in zip(row_terms.indices, row_terms.data.tolist(), strict=True):
            if scores.names[column] == label:
                terms[name] = term
    return terms


def _find_label(name: str, rules: Rules) -> str:
    """Return the label that is `name`, or whose term has that name."""
    labels = list(rules.labels)
    if name in labels:
        return name
    term_names = [rules.term_names.get(label, "") for label in labels]
    if matches := match_names([name], term_names, "The terms"):
        return labels[matches[name]]
    hint = format_suggestion(name, labels) or f" Choose from {format_names(labels)}."
    raise EntailError(f'There is no label "{name}".{hint}')


def _read_row(pipeline: Pipeline, probabilities: Any, index: int | None, given: Any) -> _InputRow:
    rules, labels = pipeline.rules, pipeline.labels
    if probabilities is None:
        if not rules.metadata.example_row.keys() >= set(labels):
            raise EntailError("These rules hold no row of their own. Pass the probabilities.")
        probabilities = dict(rules.metadata.example_row)
    sparse_batch = SparseReader(labels, rules.declared_labels is not None).read(probabilities)
    if sparse_batch is not None:
        row_ids, names = sparse_batch.row_ids, labels
        index = _validate_index(index, count_rows(row_ids))
        values = to_dense_with_nan(sparse_batch.matrix[[index]])[0]
    else:
        batch = pipeline.read_dense(probabilities)
        batch.validate()
        row_ids, names = batch.row_ids, batch.names
        index = _validate_index(index, count_rows(row_ids))
        values = np.array([column[index] for column in batch.get_columns()], float)
    scores = {n: value for n, value in zip(names, values.tolist(), strict=True) if value >= 0}
    label_scores = values[None, : len(labels)]
    if pipeline.zeros == "absent" or rules.weights.zeros_are_absent:
        label_scores = np.where(label_scores == 0, np.nan, label_scores)
    if given is not None:
        given = from_signs(read_given_signs(given, labels, row_ids)[[index]])
    return _InputRow(scores, label_scores, given)


def _validate_index(index: int | None, row_count: int) -> int:
    if index is None and row_count == 1:
        return 0
    if index is None or not -row_count <= index < row_count:
        raise EntailError(
            f"The probabilities have {format_count(row_count, 'row')}. Choose one with row=, "
            "which counts from 0."
        )
    return index


def _run_query(
    pipeline: Pipeline, query: Query, scores: dict[str, float], given: dict[str, int]
) -> Mapping[str, float]:
    """Run the whole pipeline on one row. A label with no result has no key."""
    if scores.keys() >= set(pipeline.labels):
        return dict(pipeline.run(query, scores, given=given or None))
    matrix = from_dense_with_nan(np.array([[*scores.values()]]))
    row = SparseScores(tuple(scores), matrix, pd.RangeIndex(1))
    return dict(pipeline.run(query, row, given=given or None).row(0))


def _explain_circuit(
    rules: Rules, stages: CircuitStages, row: _InputRow, column: int, result: float
) -> _StageContributions:
    """Explain a row with every score: the circuit, any mixture, and the update."""
    ops, transform, circuit = NumpyCircuitOps(), stages.transform, stages.circuit
    label, label_count = transform.names[column], len(circuit.logic.labels)
    scores = np.array([[row.scores[name] for name in transform.names]])
    logits, odds = stages.compute_odds(ops, scores)
    log_odds = ops.to_log_odds(odds, row.given)[0]
    scored = stages.score(ops, scores, row.given)[:, :label_count]
    weight = transform.weights.mixture_weight

    circuit_input = (
        expit(np.log(odds[0, column])) if transform.weighted[column] else row.scores[label]
    )
    calibrated, others, fitted_weight = float(circuit_input), dict[str, float](), 0.0
    if transform.adjusted[column]:
        calibrated, others = _attribute_adjustment(transform, scores[0], column, rules)
        if transform.weights.circuit_reads_scores:  # adjustments then bypass the circuit
            others = {name: (1 - weight) * value for name, value in others.items()}
    if transform.adjusted[column] or transform.mixes:
        mixed_input = weight * circuit_input + (1 - weight) * expit(logits[0, column])
        fitted_weight = float(mixed_input - calibrated - sum(others.values()))

    scoring = attribute_marginal(circuit, log_odds, label)
    if transform.mixes:
        scoring = _attribute_mixture(stages, scores, row.given, column, scoring, scored[0, column])
    update: Contributions = {}
    if stages.update is not None:

        def compute_result(is_enabled: NDArray[np.bool_]) -> float:
            updated = stages.apply_update(NumpyCircuitOps(is_enabled), scored, row.given)
            return float(updated[0, column])

        hard_rules = tuple(rule for rule in circuit.logic.relations if rule.hard)
        logic = Logic(hard_rules + stages.update.rules, circuit.logic.labels)
        total = result - scored[0, column]
        update = attribute_by_ablation(logic, stages.update.rules, label, compute_result, total)

    log_total = circuit.compute_marginals(log_odds).log_total[0]
    log_probability = float(log_total - np.logaddexp(0, log_odds).sum())
    program = _build_program(rules, stages, expit(log_odds))
    return _StageContributions(
        calibrated, others, scoring, update, fitted_weight, program, log_probability
    )


def _attribute_mixture(
    stages: CircuitStages,
    scores: FloatArray,
    given: FloatArray | None,
    column: int,
    circuit_contributions: Contributions,
    scored: float,
) -> Contributions:
    """Combine the rules' effects on the marginal, on enforcing the mixture, and through `given`."""
    ops, transform, circuit = NumpyCircuitOps(), stages.transform, stages.circuit
    label, weight = transform.names[column], transform.weights.mixture_weight
    logits, odds = stages.compute_odds(ops, scores)
    unconditioned = circuit_contributions
    if given is not None:
        unconditioned = attribute_marginal(circuit, np.log(odds[0]), label)
    mixture = compute_mixture(ops, weight, logits, ops.compute_marginals(circuit, odds))
    before, after = (
        dict(zip(transform.names, values[0].tolist(), strict=True))
        for values in (mixture, stages.score(ops, scores))
    )
    contributions = defaultdict(float, attribute_projection(circuit.logic, before, after, label))
    # Given labels shift the whole mixture, not only the circuit's part of it.
    shifts = {rule: value - unconditioned[rule] for rule, value in circuit_contributions.items()}
    for rule, shift in rescale_contributions(shifts, scored - after[label]).items():
        contributions[rule] += weight * unconditioned[rule] + shift
    return dict(contributions)


def _explain_projection(
    rules: Rules, engine: ProjectionEngine, row: _InputRow, column: int, result: float
) -> _StageContributions:
    """Explain a projected row: any adjustments, the projection, and the update."""
    logic, label = Logic(rules.relations, rules.labels), rules.labels[column]
    scores, signs = row.to_sparse()
    calibrated, others = float(np.nan_to_num(row.label_scores[0, column])), dict[str, float]()
    if label in engine.transform.names and not np.isnan(row.label_scores[0, column]):
        inputs = np.nan_to_num(row.label_scores[0, engine.adjusted_columns])
        index = engine.transform.names.index(label)
        calibrated, others = _attribute_adjustment(engine.transform, inputs, index, rules)
    adjusted = engine.adjust_sparse(scores, None)
    projected = engine.projector.project_sparse(adjusted, signs, None)
    scoring = attribute_projection(
        logic, _to_dict(adjusted, logic), _to_dict(projected, logic), label
    )
    if (update := engine.update) is None:
        return _StageContributions(calibrated, others, scoring, {})

    values = to_dense_with_nan(projected)
    is_absent = np.isnan(values[:, update.columns])
    inputs = np.nan_to_num(values[:, update.columns])

    def compute_result(is_enabled: NDArray[np.bool_]) -> float:
        outputs = update.apply(NumpyCircuitOps(is_enabled), inputs, is_absent.astype(float))
        updated = values.copy()
        updated[:, update.columns] = np.where(is_absent, np.nan, outputs)
        return float(
            engine.projector.project_sparse(from_dense_with_nan(updated), signs, None)[0, column]
        )

    hard_rules = tuple(rule for rule in rules.relations if rule.hard)
    logic = Logic(hard_rules + update.rules, rules.labels)
    total = result - projected[0, column]
    updates = attribute_by_ablation(logic, update.rules, label, compute_result, total)
    return _StageContributions(calibrated, others, scoring, updates)


@dataclass(frozen=True)
class _AblationCompiler(CircuitCompiler):
    """Returns the compiled circuits with strength 0 for each soft rule that is not enabled."""

    is_enabled: tuple[bool, ...] = ()

    def __call__(self, logic: Logic) -> Evaluator:
        graph, is_enabled = super().__call__(logic).graph, iter(self.is_enabled)
        rules = (
            rule if rule.hard or next(is_enabled) else replace(rule, strength=0.0)
            for rule in logic.relations
        )
        return Evaluator(replace(logic, relations=tuple(rules)), graph, self.limits)


def _explain_absent_scores(
    engine: CircuitEngine, compiler: CircuitCompiler, row: _InputRow, column: int, result: float
) -> _StageContributions:
    """Explain ProbLog's reading of a row with absent scores: the hard rules, then the soft ones."""
    transform = engine.get_stages().transform
    logic, label = transform.logic, transform.names[column]
    soft_rules = [rule for rule in logic.relations if not rule.hard]

    def correct_row(is_enabled: Iterable[bool]) -> Any:
        ablation = _AblationCompiler(
            compiler.limits, compiler.use_cache, compiler.graphs, tuple(is_enabled)
        )
        return SwitchedCircuit(transform, ablation).run(Query.CORRECT, *row.to_sparse(), None)

    scores = np.nan_to_num(row.label_scores)
    is_calibrated = transform.weighted & ~np.isnan(row.label_scores)
    _, log_odds = transform.compute_circuit_inputs(NUMPY_OPS, scores)
    inputs = np.where(is_calibrated, expit(log_odds), scores)[0].tolist()
    before = dict(zip(logic.labels, inputs, strict=True))
    after = _to_dict(correct_row([False] * len(soft_rules)), logic)
    contributions = attribute_projection(logic, before, after, label) | attribute_by_ablation(
        logic, soft_rules, label, lambda mask: correct_row(mask)[0, column], result - after[label]
    )
    return _StageContributions(before[label], {}, contributions, {})


def _attribute_adjustment(
    transform: ScoreTransform, scores: FloatArray, column: int, rules: Rules
) -> tuple[float, dict[str, float]]:
    """Return the probability with each other score at its label's frequency, and their effects.

    The scores change from their frequencies to their values one at a time, the furthest first.
    """
    baseline = np.array([rules.metadata.example_row.get(name, 0.0) for name in transform.names])
    order = np.argsort(-np.abs(scores - baseline), kind="stable")
    order = order[(order != column) & transform.adjusted[order]]
    path = np.tile(baseline, (min(len(order), _MAX_PATH_STEPS) + 1, 1))
    for step, changed_column in enumerate([column, *order]):
        path[min(step, _MAX_PATH_STEPS) :, changed_column] = scores[changed_column]
    probabilities = expit(transform.compute_logits(NUMPY_OPS, path)[:, column])
    names = [transform.names[index] for index in order]
    if len(names) > _MAX_PATH_STEPS:
        names[_MAX_PATH_STEPS - 1 :] = [OTHER_LABELS]
    steps = zip(names, np.diff(probabilities).tolist(), strict=True)
    return float(probabilities[0]), {name: change for name, change in steps if change}


def _to_dict(row: sparse.csr_array, logic: Logic) -> dict[str, float]:
    """Map each label to its value in a matrix of one row, or to 0 if it is absent."""
    return dict(zip(logic.labels, row.toarray()[0].tolist(), strict=True))


def _merge_statements(contributions: Contributions) -> dict[Cause, float]:
    """Sum the contributions of the rules that one `labels_per_row` statement stands for."""
    rules = (rule for rule in contributions if isinstance(rule, Relation))
    statements: dict[Cause, Cause] = {}
    for statement in merge_cardinality_rules(rules):
        if isinstance(statement, CardinalityWeights):
            statements |= dict.fromkeys(statement.steps, statement)
    merged = defaultdict[Cause, float](float)
    for rule, contribution in contributions.items():
        merged[statements.get(rule, rule)] += float(contribution)
    return dict(merged)


def _sort_by_magnitude[K](values: Mapping[K, float]) -> dict[K, float]:
    return dict(sorted(values.items(), key=lambda item: -abs(item[1])))


def _build_program(rules: Rules, stages: CircuitStages, inputs: FloatArray) -> Rules:
    """Return the scoring circuit's rules, with `inputs` as the probabilities of their facts."""
    names, weight = stages.transform.names, stages.transform.weights.mixture_weight
    notes = ["One row's inputs to the circuit. To correct it, run: problog FILE -k sdd"]
    if weight < 1:
        notes.append(
            f"Its marginals are {weight:.0%} of the mixture; the adjusted scores are the rest."
        )
    logic = stages.circuit.logic
    logic = replace(logic, leaks=tuple(leak for leak in logic.active_leaks if leak.name in names))
    program = replace(rules, logic=logic, weights=Weights())
    if stages.update is not None:
        notes.append("Your soft rules are left out, as they act afterwards, on the result.")
        program = Rules(logic, metadata=rules.metadata)  # a clause could derive them again
    example_row = dict(zip(names, inputs.tolist(), strict=True))
    return program._replace_metadata(example_row=example_row, notes=tuple(notes), fit_notes=())
