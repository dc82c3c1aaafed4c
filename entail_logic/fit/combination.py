"""Fitting the combination of several models: one logistic regression that all labels share.

Its features are the logit of the label's base rate and, for each model, whether it scores the
label, its logit, its probability and, in a top-k list, the log of its rank.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import logit

from entail_logic.data.labels import LabelMatrix
from entail_logic.data.model_scores import ModelScores
from entail_logic.fit.ridge import LabelRegressions, RegressionPrior
from entail_logic.utils.errors import EntailError
from entail_logic.weights.combination import compute_model_features
from entail_logic.weights.model import Combination, ModelWeights
from entail_logic.weights.ops import MIN_WEIGHT, FloatArray

_PRIOR_SCALE = 3.0  # of a coefficient; wide, as every cell informs it
_MAX_CELLS = 1_000_000  # more would sharpen no coefficient
_MAX_FLOOR = 0.01  # so that the logit of a 0/1 vote is about that of a confident score
_FEATURES_PER_MODEL = 4
_DECIMALS = 4


class CombinationFit(NamedTuple):
    combination: Combination
    # By model: the fraction by which the leave-one-out log loss rises without it.
    contributions: dict[str, float]


def fit_combination(
    scores: ModelScores, labels: LabelMatrix, row_weights: FloatArray
) -> CombinationFit:
    """Fit on `labels`, whose rows are those of `scores`. Other scored names are ignored."""
    label_columns = np.array([labels.columns.get(name, -1) for name in scores.names])
    keys, targets = _select_cells(scores, labels, label_columns, row_weights)
    rows, columns = np.divmod(keys, len(scores.names))
    # A cell's own label is left out of its base rate, which would otherwise reveal it.
    positive_counts, known_counts = labels.matrix.sum(axis=0), labels.count_known_rows()
    base_rates = (positive_counts[label_columns[columns]] - targets + 0.5) / known_counts[
        label_columns[columns]
    ]

    models, blocks = {}, [np.column_stack([np.ones(len(keys)), logit(base_rates)])]
    for name, matrix in scores.matrices.items():
        models[name], features = _describe_model(matrix, scores.names, name in scores.listed_models)
        model_keys = _get_cell_keys(matrix)
        is_used = np.isin(model_keys, keys)
        blocks.append(np.zeros((len(keys), _FEATURES_PER_MODEL)))
        blocks[-1][np.searchsorted(keys, model_keys[is_used])] = features[is_used]
    design = np.hstack(blocks).T

    def fit_features(indices: np.ndarray) -> tuple[FloatArray, float]:
        offsets = np.full((1, len(keys)), logit((targets.sum() + 0.5) / (len(keys) + 1)))
        weights = row_weights[rows][None]
        regression = LabelRegressions(design, indices[None], offsets, targets[None], weights)
        prior = RegressionPrior(np.full(len(indices), _PRIOR_SCALE), np.zeros(len(indices)))
        loss = regression.compute_row_losses(regression.fit(prior)).sum()
        coefficients = np.array(regression.coefficients[0], float)
        coefficients[0] += offsets[0, 0] - coefficients @ regression.feature_means[0]
        return coefficients, float(loss)

    all_features = np.arange(len(design))
    coefficients, loss = fit_features(all_features)
    contributions = {}
    model_features = all_features[2:].reshape(-1, _FEATURES_PER_MODEL)
    for name, indices in zip(scores.matrices, model_features, strict=True):
        bias, on_logit, on_score, on_log_rank = (
            coefficients[indices].round(_DECIMALS) + 0.0
        ).tolist()
        models[name] = models[name]._replace(
            bias=bias, on_logit=on_logit, on_score=on_score, on_log_rank=on_log_rank
        )
        contributions[name] = fit_features(np.delete(all_features, indices))[1] / loss - 1

    def compute_priors(positives: np.ndarray, known: np.ndarray) -> FloatArray:
        return (coefficients[0] + coefficients[1] * logit((positives + 0.5) / (known + 1))).round(
            _DECIMALS
        )

    prior = float(compute_priors(np.zeros(1), np.array([len(labels.index)]))[0])
    label_priors = zip(
        labels.names, compute_priors(positive_counts, known_counts).tolist(), strict=True
    )
    combination = Combination(models, prior, {name: x for name, x in label_priors if x != prior})
    return CombinationFit(combination, contributions)


def _select_cells(
    scores: ModelScores, labels: LabelMatrix, label_columns: np.ndarray, row_weights: FloatArray
) -> tuple[np.ndarray, FloatArray]:
    """Return the sorted keys of the scored cells whose label is known, and those labels."""
    keys = np.unique(np.concatenate(list(map(_get_cell_keys, scores.matrices.values()))))
    rows, columns = np.divmod(keys, len(scores.names))
    keys = keys[(label_columns[columns] >= 0) & (row_weights[rows] > 0)]
    if len(keys) > _MAX_CELLS:
        keys = np.sort(np.random.default_rng(0).choice(keys, _MAX_CELLS, replace=False))
    rows, columns = np.divmod(keys, len(scores.names))
    targets = labels.to_sparse()[rows, label_columns[columns]] if len(keys) else np.empty(0)
    is_known = ~np.isnan(targets)
    if not is_known.any():
        raise EntailError("No model scores a label that is known. Check the ids and label names.")
    return keys[is_known], targets[is_known].astype(float)


def _describe_model(
    matrix: sparse.csr_array, names: tuple[str, ...], is_listed: bool
) -> tuple[ModelWeights, FloatArray]:
    """Choose how a model's scores become logits, and compute its features with that choice."""
    values = matrix.data
    # Any nonzero coefficient makes `compute_model_features` compute the ranks.
    model = ModelWeights(on_log_rank=float(is_listed))
    if ((values < 0) | (values > 1)).any():
        model = model._replace(center=_round(np.median(values)), scale=_round(values.std()) or 1.0)
    else:
        distances = np.minimum(values, 1 - values)
        smallest = distances[distances > 0].min(initial=1) if not distances.all() else 0
        model = model._replace(floor=_round(np.clip(smallest / 2, MIN_WEIGHT, _MAX_FLOOR)))
    features = compute_model_features(model, matrix)
    if is_listed:  # the mean of a label's few listed scores says little about the model's bias
        return model, features
    counts = np.bincount(matrix.indices, minlength=len(names))
    centers = (np.bincount(matrix.indices, features[:, 1], len(names)) / counts.clip(1)).round(2)
    features[:, 1] -= centers[matrix.indices]
    label_centers = tuple((names[i], float(centers[i])) for i in np.flatnonzero(centers))
    return model._replace(label_centers=label_centers), features


def _get_cell_keys(matrix: sparse.csr_array) -> np.ndarray:
    rows = np.repeat(np.arange(matrix.shape[0], dtype=np.int64), np.diff(matrix.indptr))
    return rows * matrix.shape[1] + matrix.indices


def _round(value: float) -> float:
    return float(f"{value:.4g}")
