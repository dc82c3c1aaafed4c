"""Fitting the adjustments: each label's logit as a linear function of its row of scores.

Feature sets are tried in order of size. A larger one must lower the leave-one-out log loss.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from entail_logic.fit import settings
from entail_logic.fit.ridge import LabelRegressions, RealArray, RegressionPrior
from entail_logic.logic.model import Logic
from entail_logic.weights.model import Adjustment, RelatedScoreSum, ScoreTerm, Weights
from entail_logic.weights.ops import MAX_LOGIT, NUMPY_OPS, FloatArray
from entail_logic.weights.transform import ScoreTransform, compute_features

# The indices of a label's features. The other labels' scores start at _FIRST_TERM, and are
# followed by the same labels' logits.
_BIAS = 0
_LOGIT = 1
_SCORE = 2
_ROW_SUMMARIES = slice(3, 6)
_RELATED_SUM = 6
_FIRST_TERM = 7

_LABEL_BLOCK_SIZE = 512  # a (labels, labels) matrix may not fit in memory


class FeatureSet(Enum):
    """The features that adjustments read. The value is the note in the rule file."""

    NONE = ""
    LABEL_SCORE = "Each score is calibrated by itself."
    FEW_LABELS = "Each score is adjusted by those of a few related labels."
    MANY_LABELS = "Each score is adjusted by those of many other labels, which say much about it."


class AdjustmentFit(NamedTuple):
    """The selected adjustments."""

    weights: Weights
    held_out_logits: FloatArray  # (rows, labels); leave-one-out
    feature_set: FeatureSet
    per_label: AdjustmentFit | None = None  # the best fit that reads only each label's own score


def fit_calibration(
    scores: ArrayLike, targets: ArrayLike, labels: Sequence[str] | None = None
) -> Weights:
    """Fit a scale and a bias per label (Platt scaling, with shrinkage). NaN cells are ignored."""
    columns = getattr(scores, "columns", range(np.shape(scores)[1]))
    logic = Logic((), tuple(map(str, labels or columns)))
    data = _AdjustmentData(logic, np.asarray(scores, float), np.asarray(targets, float))
    regressions = data.create_regressions(term_count=None)
    regressions.fit(data.create_prior(regressions))
    return data.export_weights(regressions, regressions.coefficients)


def fit_adjustments(
    logic: Logic,
    scores: FloatArray,
    targets: FloatArray,
    row_weights: FloatArray,
    extra_labels: sparse.csr_array | None = None,
) -> AdjustmentFit:
    """Select a feature set and fit it. NaN is an absent score or an unknown target.

    `extra_labels` holds the labels of rows without scores, which add to the co-occurrence counts.
    """
    data = _AdjustmentData(logic, scores, targets, row_weights, extra_labels)

    def fit_candidate(
        feature_set: FeatureSet, regressions: LabelRegressions, prior_factor: float = 1
    ) -> _Candidate:
        held_out_logits = regressions.fit(data.create_prior(regressions, prior_factor))
        return _Candidate(feature_set, regressions, regressions.coefficients, held_out_logits)

    def export_candidate(candidate: _Candidate, per_label: AdjustmentFit | None) -> AdjustmentFit:
        weights = data.export_weights(candidate.regressions, candidate.coefficients)
        logits = candidate.held_out_logits.T.astype(float).clip(-MAX_LOGIT, MAX_LOGIT)
        return AdjustmentFit(weights, logits, candidate.feature_set, per_label)

    regressions = data.create_regressions(term_count=None)
    best = _Candidate(FeatureSet.NONE, regressions, regressions.coefficients, data.logits)
    candidate = fit_candidate(FeatureSet.LABEL_SCORE, regressions)
    if candidate.is_better_than(best):
        best = candidate
    per_label = export_candidate(best, None)
    if data.mask_ignored_scores(best.coefficients).any():  # the row features would read them too
        return per_label

    regressions = data.create_regressions(settings.SMALL_TERM_COUNT)
    candidate = fit_candidate(FeatureSet.FEW_LABELS, regressions)
    if candidate.is_better_than(best):
        best = candidate

    # The large feature set is slow to fit, so it is tried only if a wider prior helps the small.
    min_gain = settings.MIN_LARGE_MODEL_GAIN
    term_count = compute_large_term_count(len(logic.labels))
    probe = fit_candidate(FeatureSet.FEW_LABELS, regressions, settings.PRIOR_SCALE_FACTORS[0])
    if probe.is_better_than(best, min_gain / 4):
        regressions = data.create_regressions(term_count)
        for prior_factor in settings.PRIOR_SCALE_FACTORS:
            candidate = fit_candidate(FeatureSet.MANY_LABELS, regressions, prior_factor)
            if not candidate.is_better_than(best, min_gain):
                break
            best, min_gain = candidate, 0
    return export_candidate(best, per_label)


def compute_large_term_count(label_count: int) -> int:
    """Return the size of the large feature set, reduced so that all Hessians fit their budget."""
    max_feature_count = math.isqrt(settings.MAX_HESSIAN_CELLS // label_count)
    max_term_count = (max_feature_count - _FIRST_TERM) // 2
    return int(np.clip(max_term_count, settings.SMALL_TERM_COUNT, settings.LARGE_TERM_COUNT))


class _Candidate(NamedTuple):
    """One fit of `regressions`, whose coefficients a later fit replaces."""

    feature_set: FeatureSet
    regressions: LabelRegressions
    coefficients: RealArray
    held_out_logits: RealArray  # (labels, rows)

    def is_better_than(self, other: _Candidate, min_relative_gain: float = 0) -> bool:
        """Whether the held-out loss is significantly below `1 - min_relative_gain` of the other."""
        losses = self.regressions.compute_row_losses(self.held_out_logits)
        other_losses = other.regressions.compute_row_losses(other.held_out_logits)
        gains = other_losses * (1 - min_relative_gain) - losses
        margin = settings.SELECTION_STANDARD_ERRORS * gains.std() * len(gains) ** 0.5
        return bool(gains.sum() > margin + settings.LOSS_ABSOLUTE_TOLERANCE)


class _AdjustmentData:
    """The features and targets of all labels. Arrays have shape (labels or features, rows)."""

    def __init__(
        self,
        logic: Logic,
        scores: FloatArray,
        targets: FloatArray,
        row_weights: FloatArray | float = 1.0,
        extra_labels: sparse.csr_array | None = None,
    ) -> None:
        self._names, self._extra_labels = logic.labels, extra_labels
        self._has_absent_scores = bool(np.isnan(scores).any())
        self._cell_weights = ~(np.isnan(scores) | np.isnan(targets)).T * row_weights
        self._targets = np.nan_to_num(targets).T
        scores = np.nan_to_num(scores)
        self._identity = _create_identity_weights(self._names, scores)
        scores = ScoreTransform(self._identity, logic).fill_zeros(NUMPY_OPS, scores)
        features = compute_features(NUMPY_OPS, scores, len(self._names), self._identity.floor)
        self._scores = np.ascontiguousarray(features.scores.T, np.float32)
        self.logits = np.ascontiguousarray(features.logits.T, np.float32)
        self._row_summaries = np.ascontiguousarray(features.row_summaries.T, np.float32)

    def create_regressions(self, term_count: int | None) -> LabelRegressions:
        """Use terms in `term_count` other labels or, for None, only a bias and the own logit."""
        label_count, row_count = self._scores.shape
        label_indices = np.arange(label_count)[:, None]
        first_logit = 1
        features = [np.ones((1, row_count), np.float32), self.logits]
        indices = [np.zeros_like(label_indices), first_logit + label_indices]
        if term_count is not None:
            first_score = first_logit + label_count
            first_summary = first_score + label_count
            first_related_sum = first_summary + len(self._row_summaries)
            features += [self._scores, self._row_summaries, self._compute_related_features()]
            neighbors = self._find_correlated_labels(term_count)
            indices += [
                first_score + label_indices,
                np.tile(np.arange(first_summary, first_related_sum), (label_count, 1)),
                first_related_sum + label_indices,
                first_score + neighbors,
                first_logit + neighbors,
            ]
        return LabelRegressions(
            np.vstack(features), np.hstack(indices), self.logits, self._targets, self._cell_weights
        )

    def create_prior(self, regressions: LabelRegressions, factor: float = 1) -> RegressionPrior:
        """Return the prior scales. A `factor` above 1 widens those of single labels."""
        feature_count = regressions.coefficients.shape[1]
        term_count = max(feature_count - _FIRST_TERM, 0) // 2
        deviations = np.sqrt(np.mean(regressions.feature_deviations**2, axis=0))
        inverse_deviations = 1 / (deviations + 1e-3)

        shared_scales = settings.SHARED_FEATURE_PRIOR_SCALE * inverse_deviations
        shared_scales[_BIAS] = settings.SHARED_BIAS_PRIOR_SCALE
        shared_scales[_LOGIT] = settings.SHARED_SLOPE_PRIOR_SCALE
        shared_scales[_FIRST_TERM:] = 0
        label_scales = settings.LABEL_FEATURE_PRIOR_SCALE * max(factor / 2, 1) * inverse_deviations
        label_scales[_BIAS] = settings.LABEL_BIAS_PRIOR_SCALE
        label_scales[_LOGIT] = settings.LABEL_SLOPE_PRIOR_SCALE * factor**0.5
        first_logit_term = _FIRST_TERM + term_count
        logit_deviation = self.logits.std(axis=1).mean() + 0.1
        label_scales[_FIRST_TERM:first_logit_term] = settings.SCORE_TERM_PRIOR_SCALE * factor**0.5
        label_scales[first_logit_term:] = settings.LOGIT_TERM_PRIOR_SCALE * factor / logit_deviation

        if self._has_absent_scores and feature_count > _SCORE:
            # The logit of an absent score is imputed, and far from the one that a longer list
            # would give. So the mean logit and the other labels' logits get no coefficient.
            logit_features = [_ROW_SUMMARIES.start, *range(first_logit_term, feature_count)]
            shared_scales[logit_features] = label_scales[logit_features] = 0
        return RegressionPrior(shared_scales, label_scales)

    def mask_ignored_scores(self, coefficients: RealArray) -> NDArray[np.bool_]:
        """Return the labels whose score is constant and needs a large shift.

        A shift that was fitted at one score must not be extrapolated to others, so these labels get
        a slope of 0. In top-k lists a constant score is a vote, whose presence is informative.
        """
        is_constant = self.logits.std(axis=1) < settings.MAX_CONSTANT_DEVIATION
        is_shifted = np.abs(coefficients[:, _BIAS]) > settings.MAX_EXTRAPOLATED_SHIFT
        return is_constant & is_shifted & (not self._has_absent_scores)

    def export_weights(self, regressions: LabelRegressions, coefficients: RealArray) -> Weights:
        """Convert centered coefficients to adjustments, pruned and rounded to four decimals."""
        effects = np.abs(coefficients) * regressions.feature_deviations
        rounded = np.where(effects >= settings.MIN_TERM_EFFECT, coefficients, 0).round(4)
        rounded += 0.0  # turns -0.0 into 0.0
        biases = coefficients[:, _BIAS] - (rounded * regressions.feature_means).sum(axis=1)
        rounded[:, _LOGIT] = (1 + rounded[:, _LOGIT]).round(4)  # the logit is also the offset
        is_ignored = self.mask_ignored_scores(coefficients)
        biases[is_ignored] += (rounded * regressions.feature_means)[is_ignored, _LOGIT]
        rounded[is_ignored, _LOGIT] = 0
        rounded = np.pad(rounded, ((0, 0), (0, max(_FIRST_TERM - rounded.shape[1], 0))))
        first_logit_term = _FIRST_TERM + (rounded.shape[1] - _FIRST_TERM) // 2

        adjustments = {}
        for index, (name, identity) in enumerate(self._identity.adjustments.items()):
            values = rounded[index].tolist()
            terms = [ScoreTerm(name, values[_LOGIT], values[_SCORE])]
            for neighbor, on_logit, on_score in zip(
                regressions.feature_indices[index, first_logit_term:] - 1,
                values[first_logit_term:],
                values[_FIRST_TERM:first_logit_term],
                strict=True,
            ):
                if on_logit or on_score:
                    terms.append(ScoreTerm(self._names[neighbor], on_logit, on_score))
            related = None
            if values[_RELATED_SUM]:
                related = self._related_sums[index]._replace(weight=values[_RELATED_SUM])
            adjustments[name] = identity._replace(
                bias=round(float(biases[index]), 4) + 0.0,
                row_weights=tuple(values[_ROW_SUMMARIES]),
                terms=tuple(terms),
                related=related,
            )
        return replace(self._identity, adjustments=adjustments)

    def _find_correlated_labels(self, count: int) -> NDArray[np.intp]:
        """Return each label's `count` neighbors by the absolute correlation of the scores.

        The targets take no part, so the leave-one-out loss stays unbiased.
        """
        normalized = self._scores - self._scores.mean(axis=1, keepdims=True)
        normalized /= np.linalg.norm(normalized, axis=1, keepdims=True) + 1e-12
        blocks = [
            _select_top_columns(np.abs(normalized[labels] @ normalized.T), labels, count)
            for labels in self._split_labels()
        ]
        return np.vstack(blocks)

    def _compute_related_features(self) -> RealArray:
        index_by_name = {name: index for index, name in enumerate(self._names)}
        features = np.empty_like(self._scores)
        for index, (_, base, terms) in enumerate(self._related_sums):
            scores = self._scores[[index_by_name[name] for name, _ in terms]]
            features[index] = np.log(base + np.array([weight for _, weight in terms]) @ scores)
        return features

    @cached_property
    def _related_sums(self) -> list[RelatedScoreSum]:
        return list(self._iterate_related_sums())

    def _iterate_related_sums(self) -> Iterator[RelatedScoreSum]:
        """Yield each label's sum of other scores, weighted by P(label | other label).

        The conditional rates come from the scores and from `extra_labels`. Using the targets would
        leak each row's labels into its own features.
        """
        extra_labels = self._extra_labels
        totals, row_count = self._scores.sum(axis=1), self._scores.shape[1]
        if extra_labels is not None:
            totals, row_count = totals + extra_labels.sum(axis=0), row_count + extra_labels.shape[0]
        for labels in self._split_labels():
            cooccurrences = self._scores[labels] @ self._scores.T
            if extra_labels is not None:
                cooccurrences = cooccurrences + (extra_labels[:, labels].T @ extra_labels).toarray()
            conditional_rates = cooccurrences / (totals + 0.1)
            base_rates = totals[labels, None] / row_count
            log_lifts = np.log(conditional_rates / base_rates + 1e-9)
            relevance = conditional_rates * log_lifts * np.sqrt(totals)
            neighbors = _select_top_columns(relevance, labels, settings.RELATED_LABEL_COUNT)
            for rates, base_rate, columns in zip(
                conditional_rates, base_rates[:, 0], neighbors, strict=True
            ):
                base = max(_round_to_two_digits(settings.RELATED_BASE_FRACTION * base_rate), 1e-9)
                terms = [(self._names[k], _round_to_two_digits(rates[k])) for k in columns]
                yield RelatedScoreSum(
                    0.0, base, tuple((name, rate) for name, rate in terms if rate > base)
                )

    def _split_labels(self) -> list[NDArray[np.intp]]:
        label_count = len(self._names)
        return np.array_split(np.arange(label_count), math.ceil(label_count / _LABEL_BLOCK_SIZE))


def _select_top_columns(
    values: RealArray, excluded_columns: NDArray[np.intp], count: int
) -> NDArray[np.intp]:
    """Return the `count` largest columns of each row but its excluded one. Modifies `values`."""
    values[np.arange(len(values)), excluded_columns] = -np.inf
    return np.argsort(-values, axis=1, kind="stable")[:, : min(count, values.shape[1] - 1)].copy()


def _create_identity_weights(names: Sequence[str], scores: FloatArray) -> Weights:
    """Return adjustments that only replace scores of exactly 0 and 1."""
    distances = np.minimum(scores, 1 - scores)
    floor = 0.0
    if not distances.all():  # a quarter of the smallest scores that the model otherwise gives
        smallest = np.quantile(distances[distances > 0], 0.01) if distances.any() else 1
        floor = round(float(f"{min(smallest / 4, settings.MAX_FLOOR):.0e}"), 12)
    # Scores that are never 0 in the fit may later be truncated to top-k lists.
    imputed_scores = np.zeros(len(names))
    if scores.all():
        imputed_scores = np.quantile(scores, 0.25, axis=0).clip(0, settings.MAX_FLOOR)
    adjustments = {
        name: Adjustment(if_absent=_round_to_two_digits(score), terms=(ScoreTerm(name, 1.0),))
        for name, score in zip(names, imputed_scores, strict=True)
    }
    return Weights(floor=floor, adjustments=adjustments)


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")
