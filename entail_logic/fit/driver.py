"""The stages of a fit: sample rows, adjust scores, fit the circuit, and choose thresholds."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import expit

from entail_logic.data.folds import Fold
from entail_logic.data.labels import LabelMatrix
from entail_logic.data.scores import SparseScores
from entail_logic.fit import settings
from entail_logic.fit.adjustments import AdjustmentFit, FeatureSet, fit_adjustments
from entail_logic.fit.calibration import compute_log_loss, get_input_names
from entail_logic.fit.circuit import CircuitFit, fit_learned_strengths, select_mixture_weight
from entail_logic.fit.report import FitReport, FitRoute
from entail_logic.fit.sampling import FitSample, sample_rows, select_extra_rows
from entail_logic.fit.soft_rules import (
    compile_within_size,
    extend_with_all,
    extend_with_prefix,
    propose_cardinality_rules,
    propose_soft_rules,
    remove_decided_rules,
)
from entail_logic.fit.thresholds import compute_calibrated_thresholds, validate_decision_target
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Relation
from entail_logic.mining.options import MAX_CIRCUIT_SIZE, MiningOptions
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.limits import Limits
from entail_logic.weights.model import DecisionTarget, Weights
from entail_logic.weights.ops import NUMPY_OPS, FloatArray


@dataclass(frozen=True)
class FitOptions:
    """The options of `fit_rules`."""

    mining: MiningOptions | None = None  # None adds no rule and softens none
    metric: str = "f1"
    precision: float | None = None
    limits: Limits | None = None
    fold_count: int = 3
    keep_scores: bool = False  # only make the scores consistent, as when they are training scores
    user_rules: Rules | None = None  # never softened, even those that were once mined

    def __post_init__(self) -> None:
        validate_decision_target(self.metric, self.precision)


class FitResult(NamedTuple):
    rules: Rules
    report: FitReport


class _ScoringFit(NamedTuple):
    """Rules with all weights but the thresholds, and their results on the sample."""

    rules: Rules
    probabilities: FloatArray  # (rows, sampled labels); NaN where the score is absent
    report: FitReport  # the fields that depend on the circuit


def fit_rules(
    rules: Rules,
    scores: pd.DataFrame | SparseScores,
    labels: LabelMatrix,
    options: FitOptions | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    folds: Sequence[Fold] | None = None,
    more_labels: LabelMatrix | None = None,
) -> FitResult:
    """Replace the weights of `rules` with ones fitted on aligned `scores` and `labels`.

    The user's soft rules take no part, so the weights cannot cancel them. A leak with no column
    in `scores` is dropped. Rows with the same value in `groups` stay in one fold, unless `folds`
    gives the (train, test) row indices. `more_labels` holds the labels of rows without scores,
    such as the model's training rows.
    """
    options = options or FitOptions()
    rules = select_leaks(replace(rules, weights=Weights()), getattr(scores, "columns", ()))
    sample = sample_rows(
        rules, scores, labels, sample_weight, groups, folds or int(options.fold_count)
    )
    if sample.is_empty:
        return FitResult(rules, FitReport(rows_breaking_rules=sample.violating_row_count))

    names = sample.labels.names
    raw_scores = sample.scores[list(names)].to_numpy(float)
    targets = raw_scores if options.keep_scores else sample.labels.to_dense()
    has_absent_scores = isinstance(scores, SparseScores) or bool(np.isnan(raw_scores).any())
    scoring_rules = rules._replace_logic(
        relations=tuple(rule for rule in rules.relations if not rule.is_user_soft),
        declared_labels=rules.labels,
    )
    adjustment = fit_adjustments(
        Logic((), names) if has_absent_scores else scoring_rules.logic,
        raw_scores,
        targets,
        sample.row_weights,
        None if more_labels is None else select_extra_rows(more_labels, labels, names),
    )
    adjusted_scores = np.where(np.isnan(raw_scores), np.nan, expit(adjustment.held_out_logits))
    scoring_rules = replace(scoring_rules, weights=adjustment.weights)

    scoring = (
        None if has_absent_scores else _fit_circuit(scoring_rules, sample, adjustment, options)
    )
    if scoring is None:
        route = FitRoute.ABSENT_SCORES if has_absent_scores else FitRoute.TOO_LARGE
        report = FitReport(context=adjustment.feature_set, route=route, mixture_weight=0.0)
        sampled_labels = labels.take(sample.rows)
        logic, probabilities = fit_learned_strengths(
            scoring_rules.logic,
            pd.DataFrame(adjusted_scores, columns=list(names)),
            sampled_labels,
            sample.row_weights,
            options.limits or Limits(),
        )
        scoring = _ScoringFit(
            select_leaks(replace(scoring_rules, logic=logic), ()), probabilities, report
        )

    report = replace(
        scoring.report,
        rows=len(raw_scores),
        rows_breaking_rules=sample.violating_row_count,
        raw_loss=_compute_mean_log_loss(targets, raw_scores, sample.row_weights),
        adjusted_loss=_compute_mean_log_loss(targets, adjusted_scores, sample.row_weights),
    )
    fitted = scoring.rules._replace_weights(
        mixture_weight=report.mixture_weight,
        thresholds=_fit_thresholds(scoring, targets, names, options),
        zeros_are_absent=has_absent_scores,
        decision_target=DecisionTarget(options.metric, options.precision),
    )
    fitted = fitted._replace_logic(relations=_restore_user_soft_rules(fitted, rules))
    # `recalibrate_after_edit` reads the base rates from the example row.
    fitted = fitted._replace_metadata(
        example_row=labels.compute_frequencies() | dict(fitted.metadata.example_row),
        fit_notes=tuple(report.format_notes()),
    )
    return FitResult(fitted.resolved()._mark_fitted(), report)


def select_leaks(rules: Rules, names: Container[str]) -> Rules:
    """Keep only the active leaks whose name is in `names`."""
    kept = {leak for leak in rules.active_leaks if leak.name in names}
    return rules._drop_inputs(leak.name for leak in rules.leaks if leak not in kept)


def _fit_circuit(
    rules: Rules, sample: FitSample, adjustment: AdjustmentFit, options: FitOptions
) -> _ScoringFit | None:
    """Fit the calibration, the soft rules and the mixture weight; None if too large to compile."""
    limits = options.limits or Limits()
    evaluator = compile_within_size(rules.logic, MAX_CIRCUIT_SIZE, limits)
    if evaluator is None:
        return None

    # A mixture gains most from components with different errors, so the circuit reads the scores
    # with per-label calibration only, unless those are far worse than the adjusted scores.
    reads_scores = adjustment.feature_set is not FeatureSet.MANY_LABELS
    circuit_input = (adjustment.per_label or adjustment) if reads_scores else adjustment
    leak_names = get_input_names(rules.logic)[len(rules.labels) :]
    floor = rules.weights.floor
    leak_scores = sample.scores[leak_names].to_numpy(float).clip(floor, 1 - floor)
    logits = np.hstack([circuit_input.held_out_logits, NUMPY_OPS.log(NUMPY_OPS.odds(leak_scores))])
    circuit = CircuitFit(
        evaluator, logits, adjustment.held_out_logits, sample.labels, sample.row_weights
    )

    report = FitReport(context=adjustment.feature_set)
    if not options.keep_scores:
        report = _fit_and_mine_soft_rules(circuit, rules, options.mining, limits, report)
    if not circuit.logic.relations:
        return _ScoringFit(rules, expit(adjustment.held_out_logits), report)

    circuit.parameters, losses = circuit.cross_validate([] if options.keep_scores else sample.folds)
    mixture_weight = select_mixture_weight(losses, rules.logic)
    probabilities = circuit.predict_mixture(mixture_weight)
    softened_rules = _find_rules_to_soften(circuit, probabilities, options)
    report = replace(report, mixture_weight=mixture_weight, softened_rules=softened_rules)

    weights = rules.weights
    if reads_scores and mixture_weight == 1:  # no result would read the larger adjustments
        weights, report = circuit_input.weights, replace(report, context=circuit_input.feature_set)
    weights = replace(
        weights,
        calibration=circuit.export_calibration(circuit_input.weights if reads_scores else None),
        circuit_reads_scores=reads_scores,
    )
    relations = [
        replace(rule, strength=settings.SOFTENED_STRENGTH) if rule in softened_rules else rule
        for index, rule in enumerate(circuit.export_relations())
        if index < len(rules.relations) or rule.strength >= settings.MIN_MINED_STRENGTH
    ]
    fitted = replace(rules, weights=weights)._replace_logic(relations=tuple(relations))
    return _ScoringFit(fitted, probabilities, report)


def _fit_and_mine_soft_rules(
    circuit: CircuitFit,
    rules: Rules,
    mining: MiningOptions | None,
    limits: Limits,
    report: FitReport,
) -> FitReport:
    """Fit `circuit` with cardinality rules, then again with the soft rules that it lacks.

    Returns a copy of `report` with the counts of the candidates.
    """
    decided = (*rules.relations, *rules.metadata.rejected)
    if mining is not None and mining.kinds is None:
        candidates = remove_decided_rules(propose_cardinality_rules(circuit.labels), decided)
        if extended := extend_with_all(circuit.evaluator, candidates, limits):
            circuit.extend(extended)
        report = replace(report, row_size_over_budget=bool(candidates) and extended is None)
    if circuit.logic.relations:
        circuit.fit()
    # A circuit that is worse than its input gets a small mixture weight, so more rules gain little.
    if mining is None or circuit.is_worse_than_input():
        return report

    candidates = propose_soft_rules(circuit.create_marginal_function(), circuit.labels, mining)
    candidates = remove_decided_rules(candidates, decided)
    added_count = 0
    if extended := extend_with_prefix(circuit.evaluator, candidates, limits):
        added_count = len(extended.logic.relations) - len(circuit.logic.relations)
        circuit.extend(extended)
        circuit.fit()
    return replace(
        report,
        soft_rules_proposed=len(candidates),
        soft_rules_over_budget=len(candidates) - added_count,
    )


def _find_rules_to_soften(
    circuit: CircuitFit, probabilities: FloatArray, options: FitOptions
) -> tuple[Relation, ...]:
    """Return the mined "parent needs a child" rules if enforcing the hard rules lowers F1.

    Such a rule forces a decision to guess a child where predicting only the parent is safer.
    """
    if options.mining is None or options.metric == "exact":
        return ()
    user_relations = set(options.user_rules.relations if options.user_rules else ())
    candidates = tuple(
        rule
        for rule in circuit.logic.relations
        if rule.hard and rule.mined and rule.kind == "never" and rule not in user_relations
    )
    return candidates if candidates and circuit.has_f1_loss_from_hard_rules(probabilities) else ()


def _fit_thresholds(
    scoring: _ScoringFit, targets: FloatArray, names: tuple[str, ...], options: FitOptions
) -> dict[str, float]:
    """Return a threshold per label. Labels that are not in `names` get the median."""
    if options.metric == "exact":
        return {}
    thresholds = compute_calibrated_thresholds(
        scoring.probabilities, targets, options.metric, options.precision
    ).round(4)
    defaults = dict.fromkeys(scoring.rules.labels, float(np.median(thresholds)))
    return defaults | dict(zip(names, thresholds.tolist(), strict=True))


def _restore_user_soft_rules(fitted: Rules, original: Rules) -> tuple[Relation, ...]:
    """Insert the user's soft rules of `original` at their positions among the fitted relations.

    `fitted.relations` starts with the other relations of `original`, in the same order.
    """
    remaining = iter(fitted.relations)
    relations = [rule if rule.is_user_soft else next(remaining) for rule in original.relations]
    return (*relations, *remaining)


def _compute_mean_log_loss(
    targets: FloatArray, probabilities: FloatArray, row_weights: FloatArray
) -> float:
    """Return the weighted mean over the cells where neither array is NaN."""
    cell_weights = ~(np.isnan(probabilities) | np.isnan(targets)) * row_weights[:, None]
    cell_weights /= max(cell_weights.sum(), 1e-9)
    return compute_log_loss(np.nan_to_num(targets), np.nan_to_num(probabilities), cell_weights)
