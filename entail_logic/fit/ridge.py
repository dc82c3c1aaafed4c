"""One logistic regression per label, fitted jointly under a prior with a shared mean.

Each regression has few features, so Newton's method is fast, and its Hessian gives approximate
leave-one-out predictions without refitting (Rad and Maleki 2020).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from entail_logic.fit.settings import PRIOR_DEGREES_OF_FREEDOM

type RealArray = NDArray[np.floating]  # float32 or float64

_BLOCK_CELLS = 2**19  # of the design matrices, so that a block stays in the CPU cache
_MAX_ITERATIONS = 15
_MAX_STEP_HALVINGS = 12
_RELATIVE_TOLERANCE = 2e-4
_MAX_LEVERAGE = 0.9  # the leave-one-out approximation diverges as the leverage approaches 1


class RegressionPrior(NamedTuple):
    """Prior scales per feature."""

    shared_scales: RealArray  # of the mean coefficient over the labels; normal
    label_scales: RealArray  # of one label's deviation from that mean; Student's t


class _NewtonSolution(NamedTuple):
    """The minimum of the quadratic approximation, and the Laplace posterior around it."""

    coefficients: RealArray
    mean: RealArray
    conditional_covariances: RealArray  # (labels, features, features), given the mean
    mean_covariance: RealArray
    prior_precisions: RealArray

    def compute_marginal_covariances(self, labels: slice) -> RealArray:
        """Return the covariances of these labels' coefficients, with the mean integrated out."""
        conditional = self.conditional_covariances[labels]
        mean_jacobians = conditional * self.prior_precisions[labels, None]
        return conditional + mean_jacobians @ self.mean_covariance @ mean_jacobians.mT


class LabelRegressions:
    """The regressions of all labels.

    `features` has shape (features, rows), and `feature_indices[label]` selects that label's. The
    first selected feature must be constant; the others are centered. `offsets`, `targets` and
    `cell_weights` have shape (labels, rows). Cells of weight 0 are ignored.
    """

    def __init__(
        self,
        features: RealArray,
        feature_indices: NDArray[np.intp],
        offsets: RealArray,
        targets: RealArray,
        cell_weights: RealArray,
    ) -> None:
        self._features = np.ascontiguousarray(features, np.float32)
        self._offsets = np.ascontiguousarray(offsets, np.float32)
        self._targets = np.ascontiguousarray(targets, np.float32)
        self._cell_weights = np.ascontiguousarray(cell_weights, np.float32)
        self.feature_indices = feature_indices
        self.coefficients: RealArray = np.zeros(feature_indices.shape)
        self._shared_mean: RealArray = np.zeros(feature_indices.shape[1])

        # The feature statistics weigh uncertain and mispredicted cells, where coefficients matter.
        scores = expit(self._offsets)
        weights = self._cell_weights * (
            scores * (1 - scores) + (self._targets - scores) ** 2 + 1e-6
        )
        weights /= weights.sum(axis=1, keepdims=True) + 1e-30
        self.feature_means = np.zeros(feature_indices.shape, np.float32)
        self.feature_deviations = np.zeros(feature_indices.shape, np.float32)
        for labels, design in self._iterate_designs():
            self.feature_means[labels, 1:] = _multiply_batched(design, weights[labels])[:, 1:]
            squares = (design - self.feature_means[labels, :, None]) ** 2
            self.feature_deviations[labels] = np.sqrt(_multiply_batched(squares, weights[labels]))

    def fit(self, prior: RegressionPrior) -> RealArray:
        """Update `coefficients` from their current values, and return the leave-one-out logits."""
        degrees = PRIOR_DEGREES_OF_FREEDOM
        label_variances = degrees * np.maximum(prior.label_scales, 1e-4) ** 2
        shared_variances = np.maximum(prior.shared_scales, 1e-4) ** 2

        def compute_objective(coefficients: RealArray, mean: RealArray, logits: RealArray) -> float:
            penalty = (degrees + 1) * np.log1p((coefficients - mean) ** 2 / label_variances).sum()
            penalty += (mean**2 / shared_variances).sum()
            return float(self.compute_row_losses(logits).sum() + penalty / 2)

        coefficients, mean = self.coefficients, self._shared_mean
        logits = self._compute_logits(coefficients)
        value = compute_objective(coefficients, mean, logits)
        for _ in range(_MAX_ITERATIONS):
            # Iterative reweighting: Student's t acts as a normal prior that widens with the offset.
            precisions = (degrees + 1) / (label_variances + (coefficients - mean) ** 2)
            solution = self._solve_newton_step(
                coefficients, logits, precisions, 1 / shared_variances
            )
            coefficient_step, mean_step = solution.coefficients - coefficients, solution.mean - mean
            logit_step = self._compute_logits(solution.coefficients) - logits
            for halvings in range(_MAX_STEP_HALVINGS):
                step_size = 0.5**halvings
                trial = (
                    coefficients + step_size * coefficient_step,
                    mean + step_size * mean_step,
                    logits + step_size * logit_step,
                )
                trial_value = compute_objective(*trial)
                if trial_value <= value:
                    break
            coefficients, mean, logits = trial
            improvement, value = value - trial_value, trial_value
            if improvement < _RELATIVE_TOLERANCE * value:
                break
        self.coefficients, self._shared_mean = coefficients, mean
        return self._approximate_leave_one_out(logits, solution)

    def compute_row_losses(self, logits: RealArray) -> NDArray[np.float64]:
        """Return each row's log loss, summed over the labels."""
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        cell_losses = self._cell_weights * (softplus - self._targets * logits)
        return np.sum(cell_losses, axis=0, dtype=np.float64)

    def _solve_newton_step(
        self,
        coefficients: RealArray,
        logits: RealArray,
        precisions: RealArray,
        shared_precisions: RealArray,
    ) -> _NewtonSolution:
        """Minimize the quadratic approximation of the objective.

        The labels are coupled only through the mean, which a Schur complement gives first.
        """
        probabilities = expit(logits)
        curvatures = self._cell_weights * probabilities * (1 - probabilities)
        residuals = self._cell_weights * (self._targets - probabilities)
        feature_count = precisions.shape[1]
        covariances = np.empty((*precisions.shape, feature_count))
        solutions_at_zero_mean = np.empty(precisions.shape)
        mean_precision = np.diag(shared_precisions).astype(float)
        for labels, design in self._iterate_designs():
            hessians = ((design * curvatures[labels, None]) @ design.mT).astype(float)
            prior_precisions = precisions[labels, :, None]
            covariances[labels] = np.linalg.inv(hessians + prior_precisions * np.eye(feature_count))
            right_sides = _multiply_batched(hessians, coefficients[labels])
            right_sides += _multiply_batched(design, residuals[labels])
            solutions_at_zero_mean[labels] = _multiply_batched(covariances[labels], right_sides)
            mean_precision += (prior_precisions * (covariances[labels] @ hessians)).sum(axis=0)

        mean_covariance = np.linalg.inv(mean_precision)
        mean = mean_covariance @ (precisions * solutions_at_zero_mean).sum(axis=0)
        solutions = solutions_at_zero_mean + _multiply_batched(covariances, precisions * mean)
        return _NewtonSolution(solutions, mean, covariances, mean_covariance, precisions)

    def _approximate_leave_one_out(self, logits: RealArray, solution: _NewtonSolution) -> RealArray:
        logit_variances = np.empty_like(logits)
        for labels, design in self._iterate_designs():
            covariances = solution.compute_marginal_covariances(labels).astype(np.float32)
            logit_variances[labels] = ((covariances @ design) * design).sum(axis=1)
        logit_variances *= self._cell_weights
        probabilities = expit(logits)
        leverages = np.minimum(logit_variances * probabilities * (1 - probabilities), _MAX_LEVERAGE)
        return logits + logit_variances * (probabilities - self._targets) / (1 - leverages)

    def _compute_logits(self, coefficients: RealArray) -> RealArray:
        logits = self._offsets.copy()
        for labels, design in self._iterate_designs():
            logits[labels] += _multiply_batched(design.mT, coefficients[labels].astype(np.float32))
        return logits

    def _iterate_designs(self) -> Iterator[tuple[slice, RealArray]]:
        """Yield blocks of labels, and their centered features as (labels, features, rows)."""
        label_count, feature_count = self.feature_indices.shape
        block_size = max(_BLOCK_CELLS // (feature_count * self._features.shape[1]), 1)
        for start in range(0, label_count, block_size):
            labels = slice(start, start + block_size)
            design = self._features[self.feature_indices[labels]]
            design -= self.feature_means[labels, :, None]
            yield labels, design


def _multiply_batched(matrices: RealArray, vectors: RealArray) -> RealArray:
    """Multiply each matrix by the vector of the same index."""
    return (matrices @ vectors[..., None])[..., 0]
