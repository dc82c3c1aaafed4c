"""Calibration without a model's scores: neutral weights, and recalibration after an edit.

A circuit counts shared evidence twice, so it changes even consistent scores. The calibration that
cancels this is fitted on synthetic scores: mixtures of valid label sets, which are consistent.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import logit

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.compiler.estimate import estimate_size
from entail_logic.compiler.sat import SatSolver
from entail_logic.fit import settings
from entail_logic.fit.calibration import (
    CircuitData,
    CircuitParameters,
    compute_log_loss,
    fit_parameters,
    get_input_names,
)
from entail_logic.logic.evaluation import evaluate_condition
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Relation
from entail_logic.mining.options import MAX_CIRCUIT_SIZE
from entail_logic.rules.ruleset import Rules
from entail_logic.utils.limits import Limits
from entail_logic.weights.constraints import ConstraintPasses
from entail_logic.weights.model import Calibration, Weights
from entail_logic.weights.ops import NUMPY_OPS, FloatArray

# Soft-rule penalty in log-odds, large enough to act as a hard constraint.
_DOMINANT_PENALTY = 30.0
_MIN_SYNTHETIC_SCORE = 1e-7
_RATE_MATCHING_ITERATIONS = 6


def fit_neutral_parameters(
    evaluator: Evaluator, data: CircuitData, initial: CircuitParameters, is_free: NDArray[np.bool_]
) -> CircuitParameters:
    """Fit the scales and biases of the labels in `is_free` so that marginals match the targets."""
    is_free = np.pad(is_free, (0, len(initial.scales) - len(is_free)))  # leaks stay fixed
    prior_scales = CircuitParameters(
        np.where(is_free, settings.NEUTRAL_SLOPE_PRIOR_SCALE, 0.0),
        np.where(is_free, settings.NEUTRAL_BIAS_PRIOR_SCALE, 0.0),
        np.zeros_like(initial.penalties),
    )
    return fit_parameters(evaluator, data, initial, prior_scales)


def add_neutral_weights(rules: Rules, limits: Limits) -> Rules:
    """Calibrate the labels that rules name, so that consistent scores change least.

    Fitted weights and hand-written calibration are kept. Leaks get no weights, and the user's soft
    rules take no part, so the weights cannot cancel them.
    """
    relations = tuple(rule for rule in rules.relations if not rule.is_user_soft)
    if rules.weights.fitted_for or not relations:
        return rules
    weights = _fit_neutral_weights(rules, Logic(relations, rules.labels), limits)
    return replace(rules, weights=weights)._mark_fitted()


def _fit_neutral_weights(rules: Rules, logic: Logic, limits: Limits) -> Weights:
    """Fit the calibration, and lower the mixture weight if no calibration is neutral."""
    weights, rng = rules.weights, np.random.default_rng(0)
    if estimate_size(logic, MAX_CIRCUIT_SIZE) > MAX_CIRCUIT_SIZE:
        return replace(weights, mixture_weight=0.0)
    is_free = _mask_labels(logic.relations, logic)
    is_free &= ~np.isin(logic.labels, list(weights.calibration))
    evaluator = Evaluator.from_logic(logic, limits)
    label_sets = _sample_label_sets(rules, logic, is_free, _count_label_sets(evaluator), rng)
    scores = _create_synthetic_scores(_repair_label_sets(evaluator, label_sets), rng)
    data = CircuitData(logit(scores), scores, np.ones_like(scores))
    initial = CircuitParameters.from_calibration(weights.calibration, logic)
    parameters = fit_neutral_parameters(evaluator, data, initial, is_free)
    calibration = _select_calibration(parameters, logic, is_free) | dict(weights.calibration)
    neutral_weights = replace(weights, calibration=calibration)
    if weights.calibration or not is_free.any():
        return neutral_weights

    cell_weights = np.broadcast_to(is_free.astype(float), scores.shape)
    marginals = parameters.compute_marginals(evaluator, data.logits)
    circuit_loss = compute_log_loss(scores, marginals, cell_weights)
    min_loss = compute_log_loss(scores, scores, cell_weights)
    if circuit_loss / min_loss - 1 > settings.MAX_NEUTRAL_LOSS_INCREASE:
        return replace(neutral_weights, mixture_weight=min(settings.MIXTURE_WEIGHTS))
    return neutral_weights


def recalibrate_after_edit(rules: Rules, logic: Logic, limits: Limits) -> Weights:
    """Adapt `rules.weights`, which were fitted for other relations or leaks, to `logic`.

    `logic` is the scoring logic, the first result of `Weights.split_logic`. The labels of changed
    rules are calibrated to reproduce their scores, and their neighbors to reproduce their previous
    results. All other labels keep their calibration.
    """
    weights = rules.weights
    assert weights.fitted_for is not None
    old_logic = _restrict_logic(weights.fitted_for, logic.labels, weights)
    # Weights that were fitted without leaks apply to rows without leaks.
    new_logic = logic if old_logic.leaks else replace(logic, leaks=())
    calibration = _refit_edited_labels(rules, old_logic, new_logic, limits)
    return replace(weights, calibration={**weights.calibration, **calibration}, fitted_for=logic)


def _refit_edited_labels(
    rules: Rules, old_logic: Logic, new_logic: Logic, limits: Limits
) -> dict[str, Calibration]:
    """Return the new calibration of the labels of changed rules, and of their neighbors."""
    added, removed = new_logic.find_changes(old_logic)
    added = _select_effective_rules(added, old_logic)
    removed = _select_effective_rules(removed, new_logic)
    is_edited = _mask_labels([*added, *removed], new_logic)
    changed_labels = set(compress(new_logic.labels, is_edited))
    for leak in set(old_logic.active_leaks).difference(new_logic.active_leaks):
        changed_labels.update(leak.labels)
    adjacent_rules = [
        rule
        for rule in (*new_logic.relations, *removed)
        if not rule.over_all_labels and not changed_labels.isdisjoint(rule.labels)
    ]
    is_free = is_edited | _mask_labels(adjacent_rules, new_logic)
    if not is_free.any():
        return {}

    rng = np.random.default_rng(0)
    old_evaluator = Evaluator.from_logic(old_logic, limits)
    new_evaluator = Evaluator.from_logic(new_logic, limits)
    set_count = _count_label_sets(new_evaluator)
    sampled_sets = _sample_label_sets(rules, old_logic, is_free, set_count, rng)
    label_sets = _repair_label_sets(old_evaluator, sampled_sets)
    label_sets = _repair_label_sets(new_evaluator, label_sets, enforced_soft_rules=added)

    # The synthetic scores have a column per label, then one per leak of either logic.
    label_count = len(new_logic.labels)
    leaks = {leak.name: leak for leak in (*old_logic.active_leaks, *new_logic.active_leaks)}
    column_by_name = {name: column for column, name in enumerate([*new_logic.labels, *leaks])}
    label_matrix = sparse.csc_array(label_sets)
    leak_values = [
        evaluate_condition(leak.target, label_matrix, column_by_name) for leak in leaks.values()
    ]
    is_rare = _get_base_rates(rules, column_by_name) < settings.RARE_LABEL_RATE
    scores = _create_synthetic_scores(np.column_stack([label_sets, *leak_values]), rng, is_rare)

    def select_logits(logic: Logic) -> FloatArray:
        columns = [column_by_name[name] for name in get_input_names(logic)]
        return np.asarray(logit(scores[:, columns]))

    old_parameters = CircuitParameters.from_calibration(rules.weights.calibration, old_logic)
    targets = old_parameters.compute_marginals(old_evaluator, select_logits(old_logic))
    targets[:, is_edited] = scores[:, :label_count][:, is_edited]
    # Nearly all scores of a rare label are close to 0, so its loss weighs relative errors.
    relative_weights = (targets.mean(axis=0) + _MIN_SYNTHETIC_SCORE) / (
        targets + _MIN_SYNTHETIC_SCORE
    )
    cell_weights = np.where(is_rare[:label_count], relative_weights, 1.0)
    data = CircuitData(select_logits(new_logic), targets, cell_weights)
    initial = CircuitParameters.from_calibration(rules.weights.calibration, new_logic)
    parameters = fit_neutral_parameters(new_evaluator, data, initial, is_free)
    return _select_calibration(parameters, new_logic, is_free)


def _select_calibration(
    parameters: CircuitParameters, logic: Logic, is_selected: NDArray[np.bool_]
) -> dict[str, Calibration]:
    calibration = parameters.to_calibration(get_input_names(logic))
    return {label: calibration[label] for label in compress(logic.labels, is_selected)}


def _select_effective_rules(relations: Sequence[Relation], logic: Logic) -> list[Relation]:
    """Drop the relations that have strength 0 or that the hard rules of `logic` entail."""
    with SatSolver(logic.labels) as solver:
        hard_rules = solver.encode_conjunction(
            [solver.encode_satisfied(rule) for rule in logic.relations if rule.hard]
        )
        return [
            rule
            for rule in relations
            if rule.strength > 0
            and solver.is_satisfiable([hard_rules, solver.encode_violated(rule)])
        ]


def _restrict_logic(logic: Logic, labels: tuple[str, ...], weights: Weights) -> Logic:
    """Keep the relations that name only `labels`, and the leaks that have a calibration."""
    label_set = set(labels)
    relations = tuple(rule for rule in logic.relations if label_set.issuperset(rule.labels))
    leaks = tuple(leak for leak in logic.leaks if leak.name in weights.calibration)
    return Logic(relations, labels, leaks)


def _mask_labels(relations: Iterable[Relation], logic: Logic) -> NDArray[np.bool_]:
    """Return, for each label of `logic`, whether one of `relations` names it."""
    named = {label for rule in relations for label in rule.labels}
    return np.array([label in named for label in logic.labels], bool)


def _count_label_sets(evaluator: Evaluator) -> int:
    """Return the number of label sets to sample: two per synthetic row."""
    row_cost = evaluator.graph.size + 20 * len(evaluator.logic.labels)
    row_count = settings.SYNTHETIC_OPERATION_BUDGET // row_cost
    return 2 * int(np.clip(row_count, *settings.SYNTHETIC_ROW_RANGE))


def _get_base_rates(rules: Rules, names: Iterable[str]) -> FloatArray:
    rates = [rules.metadata.example_row.get(name, 0.5) for name in names]
    return np.clip(rates, settings.MIN_BASE_RATE, 0.99)


def _sample_label_sets(
    rules: Rules,
    logic: Logic,
    is_oversampled: NDArray[np.bool_],
    set_count: int,
    rng: np.random.Generator,
) -> FloatArray:
    """Sample label sets that are closed under the implications, at about the base rates.

    Rare labels in `is_oversampled` get enough positives to be calibrated.
    """
    passes, base_rates = ConstraintPasses(logic), _get_base_rates(rules, logic.labels)
    uniform = rng.random((set_count, len(base_rates)))

    def sample_closed_sets(rates: FloatArray) -> FloatArray:
        return np.asarray(passes.propagate_max_upward(NUMPY_OPS, (uniform < rates).astype(float)))

    # Descendants also make a label true, so it is drawn directly at less than its base rate.
    direct_rates = base_rates.copy()
    for _ in range(_RATE_MATCHING_ITERATIONS):
        actual_rates = sample_closed_sets(direct_rates).mean(axis=0)
        direct_rates *= np.minimum(base_rates / np.maximum(actual_rates, 1 / set_count), 1)
    min_rate = settings.MIN_SYNTHETIC_POSITIVES / set_count
    raised_rate = min(min_rate, 1 / max(int(is_oversampled.sum()), 1))
    return sample_closed_sets(
        np.where(is_oversampled & (base_rates < min_rate), raised_rate, direct_rates)
    )


def _repair_label_sets(
    evaluator: Evaluator,
    label_sets: NDArray[np.number],
    enforced_soft_rules: Collection[Relation] = (),
) -> NDArray[np.int64]:
    """Return the nearest label sets that satisfy the hard rules and `enforced_soft_rules`."""
    flip_costs = np.random.default_rng(0).uniform(1, 2, label_sets.shape)  # random tie-breaking
    is_enforced = [
        rule in enforced_soft_rules for rule in evaluator.logic.relations if not rule.hard
    ]
    log_factors = np.where(is_enforced, -_DOMINANT_PENALTY, 0.0)
    return evaluator.compute_mpe((2 * label_sets - 1) * flip_costs, log_factors).labels


def _create_synthetic_scores(
    label_sets: NDArray[np.integer],
    rng: np.random.Generator,
    is_rare: NDArray[np.bool_] | bool = False,
) -> FloatArray:
    """Return one row per two `label_sets`: a mixture of a few of them, blended with their mean.

    Labels in `is_rare` get much less of the mean, as a model's scores for them are mostly tiny.
    """
    row_count, component_count = len(label_sets) // 2, settings.SYNTHETIC_SETS_PER_ROW
    concentrations = np.full(component_count, settings.SYNTHETIC_CONCENTRATION)
    component_weights = rng.dirichlet(concentrations, row_count)
    components = label_sets[rng.integers(len(label_sets), size=(row_count, component_count))]
    mixtures = np.einsum("ik,ikj->ij", component_weights, components)
    min_log_blend, max_log_blend = np.log(settings.SYNTHETIC_BLEND_RANGE)
    blend = np.exp(rng.uniform(min_log_blend, max_log_blend, (row_count, 1)))
    means = label_sets.mean(axis=0) * np.where(is_rare, blend**settings.RARE_BLEND_EXPONENT, 1.0)
    scores = np.asarray((1 - blend) * mixtures + blend * means)
    return scores.clip(_MIN_SYNTHETIC_SCORE, 1 - _MIN_SYNTHETIC_SCORE)
