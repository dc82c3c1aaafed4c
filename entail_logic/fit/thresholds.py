"""Decision thresholds that maximize a metric or reach a target precision."""

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from entail_logic.utils.errors import ParameterError, format_names
from entail_logic.weights.ops import FloatArray

METRICS = ("f1", "macro_f1", "exact")


def validate_decision_target(metric: object, precision: object) -> None:
    """Raise `ParameterError` unless `metric` and `precision` are valid together."""
    if metric not in METRICS:
        raise ParameterError(
            f'There is no metric "{metric}". Set metric= to one of {format_names(METRICS)}.'
        )
    if precision is None:
        return
    if not isinstance(precision, Real) or not 0 < float(precision) < 1:
        raise ParameterError(f"precision= must be between 0 and 1, such as 0.9, got {precision!r}.")
    if metric == "exact":
        raise ParameterError(
            'The metric "exact" has no threshold, so it cannot reach a precision. '
            "Omit precision=, or choose another metric=."
        )


def tune_thresholds(
    scores: ArrayLike, targets: ArrayLike, metric: str = "f1", precision: float | None = None
) -> FloatArray:
    """Return the threshold of each label that is best on these rows. NaN cells are ignored.

    Under "f1" all labels share one threshold. With `precision`, it is the lowest that reaches it.
    """
    label_count = np.shape(scores)[1]
    if metric == "exact":
        return np.full(label_count, 0.5)
    thresholds = []
    for curve in _build_curves(scores, targets, metric):
        if precision is None:
            cut = int(curve.compute_f1().argmax())
        else:
            cut = curve.find_last_cut(precision)
        thresholds.append(curve.get_threshold(cut))
    return np.broadcast_to(thresholds, label_count).copy()


def compute_calibrated_thresholds(
    probabilities: FloatArray, targets: FloatArray, metric: str, precision: float | None = None
) -> FloatArray:
    """Like `tune_thresholds`, with less variance, for calibrated probabilities.

    Their optimal threshold is half of the best F1 (Lipton, Elkan and Naryanaswamy 2014). Under
    "macro_f1" a rare label has few positives, so its targets are averaged with its probabilities.
    """
    if metric == "macro_f1":
        targets = (targets + probabilities) / 2
    if precision is not None:
        return tune_thresholds(probabilities, targets, metric, precision)
    best_f1 = [curve.compute_f1().max() for curve in _build_curves(probabilities, targets, metric)]
    thresholds = [f1 / 2 if f1 > 0 else 0.5 for f1 in best_f1]
    return np.broadcast_to(thresholds, probabilities.shape[1]).copy()


class _PrecisionRecallCurve:
    """The counts at each cut between distinct scores, from predicting no cell to predicting all."""

    def __init__(self, scores: FloatArray, targets: FloatArray) -> None:
        is_known = ~(np.isnan(scores) | np.isnan(targets))
        order = np.argsort(-scores[is_known])
        sorted_scores = scores[is_known][order]
        last_of_ties = np.flatnonzero(np.diff(sorted_scores, append=-1))
        self._score_levels = np.concatenate([[1.0], sorted_scores[last_of_ties], [0.0]])
        self._predicted_counts = np.append(0, last_of_ties + 1)
        self._true_positives = np.append(0, targets[is_known][order].cumsum()[last_of_ties])
        self._positive_count = np.nansum(targets)

    def compute_f1(self) -> FloatArray:
        denominators = np.maximum(self._predicted_counts + self._positive_count, 1e-9)
        return 2 * self._true_positives / denominators

    def find_last_cut(self, min_precision: float) -> int:
        """Return the cut with the most predictions among those that reach `min_precision`."""
        is_precise = self._true_positives >= min_precision * self._predicted_counts
        return int(np.flatnonzero(is_precise)[-1])

    def get_threshold(self, cut: int) -> float:
        """Return the midpoint of the scores on either side of `cut`."""
        return float(self._score_levels[cut : cut + 2].mean())


def _build_curves(
    scores: ArrayLike, targets: ArrayLike, metric: str
) -> list[_PrecisionRecallCurve]:
    """Return one curve per label under "macro_f1", and otherwise one over all cells."""
    scores, targets = np.asarray(scores, float), np.asarray(targets, float)
    if metric == "macro_f1":
        return list(map(_PrecisionRecallCurve, scores.T, targets.T, strict=True))
    return [_PrecisionRecallCurve(scores.ravel(), targets.ravel())]
