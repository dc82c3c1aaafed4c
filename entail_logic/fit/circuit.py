"""Fitting a circuit to adjusted scores: calibration, soft-rule strengths and the mixture weight."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import Bounds, minimize
from scipy.special import expit, logit

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.data.folds import Fold
from entail_logic.data.labels import LabelMatrix
from entail_logic.fit import settings
from entail_logic.fit.calibration import (
    CircuitData,
    CircuitParameters,
    JointTargets,
    compute_student_t_loss,
    fit_parameters,
    get_input_names,
)
from entail_logic.fit.neutral import fit_neutral_parameters
from entail_logic.fit.soft_rules import MarginalFunction
from entail_logic.fit.thresholds import compute_calibrated_thresholds
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Gate, Literal, Relation, find_needed_labels
from entail_logic.utils.limits import Limits
from entail_logic.weights.constraints import ConstraintPasses
from entail_logic.weights.model import Calibration, Weights
from entail_logic.weights.ops import NUMPY_OPS, FloatArray
from entail_logic.weights.transform import compute_mixture

# Conditions a label on its value. It is finite, so that the log partition function stays accurate.
_CONDITIONING_LOG_ODDS = 200.0


class CircuitFit:
    """The parameters of one circuit, with the data that they are fitted on.

    `logits` has a column per circuit input. `adjusted_logits` has a column per label, and is the
    other component of the mixture.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        logits: FloatArray,
        adjusted_logits: FloatArray,
        labels: LabelMatrix,
        row_weights: FloatArray,
    ) -> None:
        self.evaluator, self.labels = evaluator, labels
        self._logits, self._adjusted_logits = np.asfortranarray(logits), adjusted_logits
        self._row_weights, self._constraints = row_weights, ConstraintPasses(evaluator.logic)
        self.data = self._build_data()
        self.parameters = self._prior_mean = self._fit_prior_mean()

    @property
    def logic(self) -> Logic:
        return self.evaluator.logic

    def extend(self, evaluator: Evaluator) -> None:
        """Switch to a circuit with further soft rules, whose penalties start at 0."""
        self.evaluator = evaluator
        self.parameters = self.parameters.pad_penalties(len(evaluator.log_factors))
        self._prior_mean = self._prior_mean.pad_penalties(len(evaluator.log_factors))
        self.data = self._build_data()

    def fit(self) -> None:
        """Fit `parameters` on all rows, starting from their current values."""
        self.parameters = self._fit_parameters(self.data, self.parameters)

    def create_marginal_function(self) -> MarginalFunction:
        """Return the marginals at the current parameters, as a function of the given labels."""
        log_odds = self.parameters.compute_log_odds(self._logits)
        log_factors = -self.parameters.penalties

        def compute_marginals(*true_columns: int) -> FloatArray:
            conditioned = log_odds.copy(order="F")
            conditioned[:, list(true_columns)] = np.inf
            posterior = self.evaluator.compute_marginals(conditioned, log_factors)
            return posterior.marginals[:, : len(self.labels.names)]

        get_unconditioned = cache(compute_marginals)
        return lambda *columns: compute_marginals(*columns) if columns else get_unconditioned()

    def predict_mixture(self, mixture_weight: float) -> FloatArray:
        """Return the mixture of the marginals and the adjusted scores, on all rows."""
        marginals = self.parameters.compute_marginals(self.evaluator, self._logits)
        return self._mix(mixture_weight, self._adjusted_logits, marginals)

    def is_worse_than_input(self) -> bool:
        """Whether the marginals have a significantly higher training loss than the input logits."""
        marginals = self.parameters.compute_marginals(self.evaluator, self._logits)
        input_scores = expit(self._logits[:, : len(self.labels.names)])
        return is_significantly_worse(
            self.data.compute_log_loss(marginals), self.data.compute_log_loss(input_scores)
        )

    def cross_validate(self, folds: Sequence[Fold]) -> tuple[CircuitParameters, dict[float, float]]:
        """Return the parameters to use, and the held-out log loss of each mixture weight.

        On a small sample these are the neutral parameters, unless the fitted ones are better.
        """
        if self._logits.size > settings.MAX_CELLS_FOR_ALL_FOLDS:
            folds = folds[:1]
        losses = self._compute_held_out_losses(
            folds, lambda data: self._fit_parameters(data, self._prior_mean)
        )
        if len(self._logits) <= settings.SMALL_SAMPLE_ROWS:
            neutral_losses = self._compute_held_out_losses(folds, lambda _: self._prior_mean)
            if not is_significantly_worse(neutral_losses[1.0], losses[1.0]):
                return self._prior_mean, neutral_losses
        return self.parameters, losses

    def has_f1_loss_from_hard_rules(self, probabilities: FloatArray) -> bool:
        """Whether valid decisions have a significantly lower F1 than thresholding alone."""
        targets, cell_weights = self.data.targets, self.data.cell_weights

        def compute_f1(decisions: NDArray[np.int64] | NDArray[np.bool_]) -> float:
            true_positives = np.sum(cell_weights * decisions * targets)
            return float(2 * true_positives / max(np.sum(cell_weights * (decisions + targets)), 1))

        thresholds = compute_calibrated_thresholds(probabilities, self.labels.to_dense(), "f1")
        margins = probabilities - thresholds
        no_penalties = np.zeros_like(self.parameters.penalties)
        valid_f1 = compute_f1(self.evaluator.compute_mpe(margins, no_penalties).labels)
        return valid_f1 < compute_f1(margins > 0) * (1 - settings.F1_RELATIVE_TOLERANCE)

    def export_calibration(self, input_weights: Weights | None) -> dict[str, Calibration]:
        """Return the calibration by input name.

        `input_weights` is the per-label calibration that produced `logits`, if any. It is composed
        into the result, which then applies to the logits of the raw scores.
        """
        scales, biases = self.parameters.scales.copy(), self.parameters.biases.copy()
        if input_weights is not None:
            adjustments = [input_weights.adjustments[label] for label in self.logic.labels]
            label_columns = slice(len(adjustments))
            biases[label_columns] += scales[label_columns] * [item.bias for item in adjustments]
            scales[label_columns] *= [item.terms[0].on_logit for item in adjustments]
        composed = self.parameters._replace(scales=scales, biases=biases)
        return composed.to_calibration(get_input_names(self.logic))

    def export_relations(self) -> list[Relation]:
        """Return the circuit's relations, with the fitted strengths on the soft ones."""
        strengths = iter(_to_strengths(self.parameters.penalties))
        return [
            rule if rule.hard else replace(rule, strength=next(strengths))
            for rule in self.logic.relations
        ]

    def _mix(self, weight: float, adjusted_logits: FloatArray, marginals: FloatArray) -> FloatArray:
        """Return what the pipeline does: the mixture, with the hard rules enforced."""
        if weight == 1:
            return marginals
        mixture = compute_mixture(NUMPY_OPS, weight, adjusted_logits, marginals)
        return np.asarray(self._constraints.enforce(NUMPY_OPS, mixture, marginals))

    def _compute_held_out_losses(
        self, folds: Sequence[Fold], fit: Callable[[CircuitData], CircuitParameters]
    ) -> dict[float, float]:
        losses = dict.fromkeys(settings.MIXTURE_WEIGHTS, 0.0)
        for train_rows, test_rows in folds:
            parameters, test_data = fit(self.data.take(train_rows)), self.data.take(test_rows)
            marginals = parameters.compute_marginals(self.evaluator, test_data.logits)
            for weight in losses:
                mixture = self._mix(weight, self._adjusted_logits[test_rows], marginals)
                losses[weight] += test_data.compute_log_loss(mixture)
        return losses

    def _build_data(self) -> CircuitData:
        labels, label_count = self.labels, len(self.labels.names)
        targets = labels.to_dense()
        is_known = ~np.isnan(targets)
        input_values = np.zeros_like(self._logits)
        input_values[:, :label_count] = np.nan_to_num(targets)
        is_latent = np.zeros_like(self._logits, bool)
        for column, leak in enumerate(self.logic.active_leaks, label_count):
            input_values[:, column] = labels.find_satisfying_rows(leak.target)
            if leak.head is not None:  # a true member explains the head, with or without the leak
                head_values = input_values[:, labels.columns[leak.head]]
                is_latent[:, column] = head_values > input_values[:, column]
        violations = [
            ~labels.find_satisfying_rows(rule.condition)
            for rule in self.logic.relations
            if not rule.hard
        ]
        joint = JointTargets(
            settings.JOINT_LIKELIHOOD_WEIGHT * self._row_weights * is_known.all(axis=1),
            input_values,
            is_latent,
            np.reshape(violations, (-1, len(targets))).T.astype(float),
        )
        cell_weights = np.asfortranarray(is_known * self._row_weights[:, None])
        return CircuitData(self._logits, input_values[:, :label_count], cell_weights, joint)

    def _fit_prior_mean(self) -> CircuitParameters:
        """Return the parameters, with no penalties, whose marginals are closest to the input.

        Under a hard rule they differ from scale 1 and bias 0, which count shared evidence twice.
        """
        logic, label_count = self.logic, len(self.labels.names)
        identity = CircuitParameters.from_calibration({}, logic)
        identity.scales[label_count:] = 0
        identity.penalties[:] = 0
        constrained = {label for rule in logic.relations if rule.hard for label in rule.labels}
        is_free = np.array([label in constrained for label in logic.labels])
        logits = np.asfortranarray(self._logits[: settings.MIN_ROWS])
        targets = expit(logits[:, :label_count])
        data = CircuitData(logits, targets, np.ones_like(targets))
        return fit_neutral_parameters(self.evaluator, data, identity, is_free)

    def _fit_parameters(self, data: CircuitData, initial: CircuitParameters) -> CircuitParameters:
        is_label = np.arange(self._logits.shape[1]) < len(self.logic.labels)
        prior_scales = CircuitParameters(
            np.where(is_label, settings.CIRCUIT_SLOPE_PRIOR_SCALE, settings.LEAK_SLOPE_PRIOR_SCALE),
            np.where(is_label, settings.CIRCUIT_BIAS_PRIOR_SCALE, settings.LABEL_BIAS_PRIOR_SCALE),
            _get_penalty_prior_scales(rule for rule in self.logic.relations if not rule.hard),
        )
        return fit_parameters(self.evaluator, data, self._prior_mean, prior_scales, initial)


def select_mixture_weight(losses: Mapping[float, float], logic: Logic) -> float:
    """Return 0.5, unless another weight has a significantly lower held-out loss.

    An even mixture averages out the errors of both components. Under a hierarchy the lowest loss
    always wins, because mixing disturbs the rankings more than the log loss shows.
    """
    best = min(settings.MIXTURE_WEIGHTS, key=losses.__getitem__)
    is_hierarchy = 2 * len(logic.select_hard_positive("implies")) > len(logic.labels)
    return best if is_hierarchy or is_significantly_worse(losses[0.5], losses[best]) else 0.5


def is_significantly_worse(loss: float, reference_loss: float) -> bool:
    """Whether a summed log loss exceeds `reference_loss` by more than the tolerances."""
    relative_bound = reference_loss * (1 + settings.LOSS_RELATIVE_TOLERANCE)
    return loss > relative_bound + settings.LOSS_ABSOLUTE_TOLERANCE


def fit_learned_strengths(
    logic: Logic, scores: pd.DataFrame, labels: LabelMatrix, row_weights: FloatArray, limits: Limits
) -> tuple[Logic, FloatArray]:
    """Fit the `t(_)::` rules of a model that has no circuit.

    Such a model applies them to the adjusted `scores` on a circuit over their labels only. Their
    strengths maximize that circuit's likelihood of `labels`, under the prior of mined rules.
    Unknown labels are marginalized out. A label whose score is absent (NaN, or no column) is false
    and, as in the pipeline, switches off the rules that need it to be true.

    Returns `logic` with the fitted strengths, and `scores` after these rules.
    """
    learned_rules = tuple(rule for rule in logic.relations if rule.learned and not rule.hard)
    if not learned_rules:
        return logic, scores.to_numpy()
    names = list(Logic(learned_rules).labels)
    evaluator = Evaluator.from_logic(_add_switches(learned_rules, names), limits)
    rule_scores = scores.reindex(columns=names)
    is_absent = rule_scores.isna()
    is_switched_off = [is_absent[find_needed_labels(rule)].any(axis=1) for rule in learned_rules]
    input_scores = np.column_stack([rule_scores.fillna(0), *is_switched_off])
    targets = np.where(is_absent, np.nan, labels.select(names).to_dense())
    targets = np.pad(targets, ((0, 0), (0, len(learned_rules))), constant_values=np.nan)
    log_odds, observed_log_odds = (
        logit(values).clip(-_CONDITIONING_LOG_ODDS, _CONDITIONING_LOG_ODDS)
        for values in (input_scores, np.where(np.isnan(targets), input_scores, targets))
    )
    prior_scales = _get_penalty_prior_scales(learned_rules)
    # Subtracting the value at penalties of 0 keeps the optimizer's relative tolerance meaningful.
    baseline = (np.logaddexp(0, log_odds) - np.logaddexp(0, observed_log_odds)).sum(axis=1)

    def compute_objective(penalties: FloatArray) -> tuple[float, FloatArray]:
        model = evaluator.compute_marginals(log_odds, -penalties)
        observed = evaluator.compute_marginals(observed_log_odds, -penalties)
        prior_loss, prior_gradient = compute_student_t_loss(penalties, prior_scales)
        loss = row_weights @ (model.log_total - observed.log_total - baseline)
        return loss + prior_loss, row_weights @ (observed.broken - model.broken) + prior_gradient

    initial = np.zeros(len(learned_rules))
    bounds = Bounds(0, settings.MAX_PENALTY)
    penalties = minimize(compute_objective, initial, jac=True, method="L-BFGS-B", bounds=bounds).x
    strength_by_rule = dict(zip(learned_rules, _to_strengths(penalties), strict=True))
    relations = tuple(
        replace(rule, strength=strength_by_rule[rule]) if rule in strength_by_rule else rule
        for rule in logic.relations
    )
    marginals = evaluator.compute_marginals(log_odds, -penalties).marginals[:, : len(names)]
    updated = scores.copy()
    updated.update(pd.DataFrame(np.where(is_absent, np.nan, marginals), columns=names))
    return replace(logic, relations=relations), updated.to_numpy()


def _add_switches(rules: Sequence[Relation], labels: Sequence[str]) -> Logic:
    """Give each rule an extra input, after `labels`, that satisfies the rule when it is true."""
    columns = {label: str(column) for column, label in enumerate(labels)}  # no name can collide
    switches = [str(len(labels) + index) for index in range(len(rules))]
    relations = []
    for rule, switch in zip(rules, switches, strict=True):
        gates = [
            gate._replace(
                inputs=tuple(
                    item._replace(label=columns[item.label]) if isinstance(item, Literal) else item
                    for item in gate.inputs
                )
            )
            for gate in rule.condition
        ]
        rule_or_switch = Gate((len(gates) - 1, Literal(switch)), 1, 2)
        relations.append(Relation("broken", strength=0.0, gates=(*gates, rule_or_switch)))
    return Logic(tuple(relations), (*columns.values(), *switches))


def _get_penalty_prior_scales(soft_rules: Iterable[Relation]) -> FloatArray:
    return np.where(
        [rule.over_all_labels for rule in soft_rules],
        settings.CARDINALITY_PENALTY_PRIOR_SCALE,
        settings.RULE_PENALTY_PRIOR_SCALE,
    )


def _to_strengths(penalties: FloatArray) -> list[float]:
    """Convert penalties to strengths with four decimals, strictly between 0 and 1."""
    clipped = penalties.clip(settings.MIN_PENALTY, settings.MAX_PENALTY)
    return [round(float(strength), 4) for strength in -np.expm1(-clipped)]
