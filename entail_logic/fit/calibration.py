"""Maximum a posteriori estimation of a circuit's scales, biases and soft-rule penalties."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # `scipy.optimize` loads on first use, which `correct` seldom reaches
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import expit

from entail_logic.backends.cpu.evaluator import Evaluator
from entail_logic.fit import settings
from entail_logic.logic.evaluation import evaluate_condition
from entail_logic.logic.model import Logic
from entail_logic.logic.relations import Literal, Relation
from entail_logic.utils import progress
from entail_logic.weights.model import Calibration
from entail_logic.weights.ops import MAX_LOGIT, FloatArray

_LIKELIHOOD_EPSILON = 1e-10  # keeps the log loss finite at probabilities of 0 and 1


class JointTargets(NamedTuple):
    """The targets of the joint likelihood. The inputs are the labels, then the active leaks."""

    row_weights: FloatArray  # (rows,); 0 for a row with an unknown label
    input_values: FloatArray  # (rows, inputs); 1 where true
    is_latent: NDArray[np.bool_]  # (rows, inputs); leaks that the row's labels do not determine
    violations: FloatArray  # (rows, soft rules); 1 where the row violates the rule


class CircuitData(NamedTuple):
    """The training data of a circuit."""

    logits: FloatArray  # (rows, inputs), before calibration
    targets: FloatArray  # (rows, labels); 0, 1 or a probability
    cell_weights: FloatArray  # (rows, labels); 0 where the label is unknown
    joint: JointTargets | None = None

    def take(self, rows: NDArray[np.intp]) -> CircuitData:
        joint = None if self.joint is None else JointTargets._make(f[rows] for f in self.joint)
        return CircuitData(self.logits[rows], self.targets[rows], self.cell_weights[rows], joint)

    def compute_log_loss(self, probabilities: FloatArray) -> float:
        return compute_log_loss(self.targets, probabilities, self.cell_weights)


class CircuitLoss(NamedTuple):
    """A negative log-likelihood and its gradients."""

    value: float
    log_odds_gradient: FloatArray  # (rows, inputs)
    log_factor_gradient: FloatArray  # (soft rules,)


class CircuitParameters(NamedTuple):
    """A scale and a bias per input, and a penalty, -log(1 - strength), per soft rule."""

    scales: FloatArray
    biases: FloatArray
    penalties: FloatArray

    @classmethod
    def from_calibration(
        cls, calibration: Mapping[str, Calibration], logic: Logic
    ) -> CircuitParameters:
        """Read the parameters of a rule file. An input with no calibration gets the identity."""
        pairs = np.array([calibration.get(name, (1.0, 0.0)) for name in get_input_names(logic)])
        penalties = -np.log1p([-rule.strength for rule in logic.relations if not rule.hard])
        return cls(pairs[:, 0], pairs[:, 1], penalties)

    def to_calibration(self, names: Sequence[str]) -> dict[str, Calibration]:
        """Return the scales and biases by input name, rounded to four decimals."""
        scales = self.scales.round(4).tolist()
        biases = (self.biases.round(4) + 0.0).tolist()  # adding 0.0 turns -0.0 into 0.0
        return dict(zip(names, map(Calibration, scales, biases, strict=True), strict=True))

    def compute_log_odds(self, logits: FloatArray) -> FloatArray:
        return (logits * self.scales + self.biases).clip(-MAX_LOGIT, MAX_LOGIT)

    def compute_marginals(self, evaluator: Evaluator, logits: FloatArray) -> FloatArray:
        """Return the marginals of the labels, without those of the leaks."""
        posterior = evaluator.compute_marginals(self.compute_log_odds(logits), -self.penalties)
        return posterior.marginals[:, : len(evaluator.logic.labels)]

    def pad_penalties(self, soft_rule_count: int) -> CircuitParameters:
        """Append penalties of 0, for a circuit that has more soft rules."""
        padding = soft_rule_count - len(self.penalties)
        return self._replace(penalties=np.pad(self.penalties, (0, padding)))


def get_input_names(logic: Logic) -> list[str]:
    """Return the circuit's inputs in column order: the labels, then the active leaks."""
    return [*logic.labels, *(leak.name for leak in logic.active_leaks)]


def compute_log_loss(
    targets: FloatArray, probabilities: FloatArray, cell_weights: FloatArray
) -> float:
    """Return the weighted sum of the binary cross-entropy over all cells."""
    log_true = np.log(probabilities + _LIKELIHOOD_EPSILON)
    log_false = np.log(1 + _LIKELIHOOD_EPSILON - probabilities)
    log_likelihoods = log_false + targets * (log_true - log_false)
    return -float(np.einsum("ij,ij->", cell_weights, log_likelihoods))


def compute_circuit_loss(
    evaluator: Evaluator, data: CircuitData, log_odds: FloatArray, log_factors: FloatArray
) -> CircuitLoss:
    """Return the log loss of the marginals, plus the joint loss if `data.joint` is set."""
    label_count = data.targets.shape[1]
    posterior = evaluator.compute_marginals(log_odds, log_factors)
    marginals = posterior.marginals[:, :label_count]
    value = data.compute_log_loss(marginals)
    marginal_gradient = np.zeros_like(log_odds)
    marginal_gradient[:, :label_count] = data.cell_weights * (
        (1 - data.targets) / (1 + _LIKELIHOOD_EPSILON - marginals)
        - data.targets / (marginals + _LIKELIHOOD_EPSILON)
    )
    # The Jacobian is symmetric, so its product with the gradient is backpropagation.
    log_odds_gradient, row_factor_gradients = evaluator.compute_jvp(
        log_odds, marginal_gradient, log_factors
    )
    log_factor_gradient = row_factor_gradients.sum(axis=0)

    if (joint := data.joint) is not None:
        log_weights = np.einsum("ij,ij->i", log_odds, joint.input_values)
        log_weights += joint.violations @ log_factors
        residuals = posterior.marginals - joint.input_values
        if joint.is_latent.any():  # marginalize out the latent leaks
            log_weights += (np.logaddexp(0, log_odds) * joint.is_latent).sum(axis=1)
            residuals -= joint.is_latent / (1 + np.exp(-log_odds))
        value += joint.row_weights @ (posterior.log_total - log_weights)
        log_odds_gradient += joint.row_weights[:, None] * residuals
        log_factor_gradient += joint.row_weights @ (posterior.broken - joint.violations)
    return CircuitLoss(value, log_odds_gradient, log_factor_gradient)


def fit_parameters(
    evaluator: Evaluator,
    data: CircuitData,
    prior_mean: CircuitParameters,
    prior_scales: CircuitParameters,
    initial: CircuitParameters | None = None,
) -> CircuitParameters:
    """Minimize the loss plus the negative log prior. A prior scale of 0 fixes a parameter."""
    scale_vector = np.concatenate(prior_scales)
    is_free = scale_vector > 0
    if not is_free.any():
        return prior_mean
    label_count, input_count = data.targets.shape[1], len(prior_mean.scales)
    basis = _DecorrelatedBasis(evaluator.logic, data, prior_mean, prior_scales)
    # Diagonal preconditioning: the optimizer works in units of the approximate posterior deviation.
    units = (basis.curvature[is_free] + scale_vector[is_free] ** -2) ** -0.5

    def to_offsets(point: FloatArray) -> FloatArray:
        offsets = np.zeros(len(scale_vector))
        offsets[is_free] = point * units
        return offsets

    def compute_objective(point: FloatArray) -> tuple[float, FloatArray]:
        advance(1)
        offsets = to_offsets(point)
        parameters = basis.to_parameters(offsets)
        log_odds = parameters.compute_log_odds(data.logits)
        loss = compute_circuit_loss(evaluator, data, log_odds, -parameters.penalties)
        loss.log_odds_gradient[np.abs(log_odds) >= MAX_LOGIT] = 0  # these cells are clipped
        prior_loss, prior_gradient = _compute_prior_loss(
            offsets, scale_vector, input_count, label_count
        )
        gradient = basis.transform_gradient(loss.log_odds_gradient, -loss.log_factor_gradient)
        return loss.value + prior_loss, (gradient + prior_gradient)[is_free] * units

    lower, upper = basis.compute_bounds(label_count)
    with progress.track_task("Fitting weights") as advance:
        solution = scipy.optimize.minimize(
            compute_objective,
            basis.to_offsets(initial or prior_mean)[is_free] / units,
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(lower[is_free] / units, upper[is_free] / units),
            options={
                "ftol": settings.OPTIMIZER_TOLERANCE,
                "maxiter": settings.MAX_ITERATIONS,
                "maxcor": 20,
            },
        )
    return basis.to_parameters(to_offsets(solution.x))


def compute_student_t_loss(offsets: FloatArray, scales: FloatArray) -> tuple[float, FloatArray]:
    """Return the negative log density of Student's t priors, up to a constant, and its gradient."""
    degrees = settings.PRIOR_DEGREES_OF_FREEDOM
    variances = degrees * scales**2
    value = (degrees + 1) / 2 * np.log1p(offsets**2 / variances).sum()
    return value, (degrees + 1) * offsets / (variances + offsets**2)


def _compute_prior_loss(
    offsets: FloatArray, scales: FloatArray, input_count: int, label_count: int
) -> tuple[float, FloatArray]:
    """Return the negative log of the hierarchical prior, and its gradient.

    The labels' scales have a mean with a normal prior, and so have their biases. The deviations
    from these means, and all other parameters, have Student's t priors.
    """
    is_free = scales > 0
    deviations, groups = offsets.copy(), []
    for start, shared_scale in (
        (0, settings.SHARED_SLOPE_PRIOR_SCALE),
        (input_count, settings.SHARED_BIAS_PRIOR_SCALE),
    ):
        members = start + np.flatnonzero(is_free[start : start + label_count])
        if len(members):
            mean = offsets[members].mean()
            deviations[members] -= mean
            groups.append((members, mean, max(shared_scale, scales[members[0]])))

    value, gradient = compute_student_t_loss(deviations, np.where(is_free, scales, 1))
    for members, mean, shared_scale in groups:
        value += (mean / shared_scale) ** 2 / 2
        gradient[members] += mean / shared_scale**2 / len(members) - gradient[members].mean()
    return value, gradient


class _DecorrelatedBasis:
    """A linear reparameterization in which the offsets from `origin` are nearly uncorrelated.

    A scale multiplies its input's logit less the weighted mean logit. A penalty also shifts the
    biases, to cancel its mean effect on each label. Independent priors are then reasonable, and
    the optimizer converges in few iterations.
    """

    def __init__(
        self,
        logic: Logic,
        data: CircuitData,
        origin: CircuitParameters,
        prior_scales: CircuitParameters,
    ) -> None:
        self._origin = origin
        label_count = data.targets.shape[1]
        # The approximate second derivative of the loss by each cell's log-odds.
        scores = expit(data.logits)
        cell_curvature = scores * (1 - scores)
        cell_curvature[:, :label_count] += (data.targets - scores[:, :label_count]) ** 2
        cell_curvature[:, :label_count] *= data.cell_weights / 2
        cell_curvature += 1e-9
        self._mean_logits = np.average(data.logits, axis=0, weights=cell_curvature)
        self._centered_logits = data.logits - self._mean_logits

        self._bias_shifts = np.zeros((len(origin.penalties), len(origin.scales)))
        penalty_curvature = np.zeros(len(origin.penalties))
        column_by_label = {label: column for column, label in enumerate(logic.labels)}
        soft_rules = [rule for rule in logic.relations if not rule.hard]
        for index in np.flatnonzero(prior_scales.penalties):
            columns = [column_by_label[label] for label in soft_rules[index].labels]
            effects = compute_label_effects(soft_rules[index], data.targets[:, columns] > 0.5)
            weights = cell_curvature[:, columns]
            mean_effects = np.average(effects, axis=0, weights=weights)
            self._bias_shifts[index, columns] = mean_effects
            penalty_curvature[index] = np.sum(weights * (effects - mean_effects) ** 2) / 2

        scale_curvature = (cell_curvature * self._centered_logits**2).sum(axis=0)
        bias_curvature = cell_curvature.sum(axis=0)
        self.curvature = np.concatenate([scale_curvature, bias_curvature, penalty_curvature])

    def to_parameters(self, offsets: FloatArray) -> CircuitParameters:
        input_count = len(self._mean_logits)
        scales, biases, penalties = np.split(offsets, [input_count, 2 * input_count])
        biases = biases - scales * self._mean_logits + penalties @ self._bias_shifts
        origin = self._origin
        return CircuitParameters(
            origin.scales + scales, origin.biases + biases, origin.penalties + penalties
        )

    def to_offsets(self, parameters: CircuitParameters) -> FloatArray:
        scales, biases, penalties = map(np.subtract, parameters, self._origin, strict=True)
        biases = biases + scales * self._mean_logits - penalties @ self._bias_shifts
        return np.concatenate([scales, biases, penalties])

    def transform_gradient(
        self, log_odds_gradient: FloatArray, penalty_gradient: FloatArray
    ) -> FloatArray:
        """Return the gradient by the offsets."""
        scale_gradient = np.einsum("ij,ij->j", log_odds_gradient, self._centered_logits)
        bias_gradient = log_odds_gradient.sum(axis=0)
        penalty_gradient = penalty_gradient + self._bias_shifts @ bias_gradient
        return np.concatenate([scale_gradient, bias_gradient, penalty_gradient])

    def compute_bounds(self, label_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the lower and the upper bounds of the offsets."""
        scales, biases, penalties = self._origin
        min_scales = np.where(np.arange(len(scales)) < label_count, settings.MIN_LABEL_SLOPE, 0)
        infinite = np.full(len(biases), np.inf)
        return (
            np.concatenate([min_scales - scales, -infinite, -penalties]),
            np.concatenate([infinite, infinite, settings.MAX_PENALTY - penalties]),
        )


def compute_label_effects(rule: Relation, values: NDArray[np.bool_]) -> FloatArray:
    """Return, per cell, whether `rule` is violated with that label true, less with it false.

    `values` has a column for each of `rule.labels`. The other labels keep the row's values.
    """
    gate = rule.condition[-1]
    literals = [item for item in gate.inputs if isinstance(item, Literal)]
    if len(rule.condition) == 1 and tuple(item.label for item in literals) == rule.labels:
        # One gate over distinct labels has a closed form that is linear in the number of labels.
        is_positive = np.array([item.positive for item in literals])
        is_true = values == is_positive
        other_counts = is_true.sum(axis=1, keepdims=True) - is_true
        literal_effects = (other_counts == gate.high).astype(float) - (other_counts == gate.low - 1)
        return np.where(is_positive, literal_effects, -literal_effects)

    column_by_label = {label: column for column, label in enumerate(rule.labels)}

    def is_satisfied(column: int, value: bool) -> NDArray[np.bool_]:
        changed = values.copy()
        changed[:, column] = value
        return evaluate_condition(rule.condition, sparse.csc_array(changed), column_by_label)

    effects = np.zeros(values.shape)
    for column in range(values.shape[1]):
        effects[:, column] = is_satisfied(column, False).astype(float) - is_satisfied(column, True)
    return effects
