"""Combining several models' scores into one score for each label, before any other weight.

A label's combined logit is its prior plus a term from each model that scores it.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.special import expit, logit

from entail_logic.data.model_scores import ModelScores
from entail_logic.utils.errors import EntailError, format_row
from entail_logic.weights.model import Combination, ModelWeights
from entail_logic.weights.ops import MAX_LOGIT, FloatArray


def compute_model_features(model: ModelWeights, scores: sparse.csr_array) -> FloatArray:
    """Compute 1, the logit, the probability and the log of the rank of each stored cell."""
    if model.scale is None:
        probabilities = scores.data.clip(model.floor, 1 - model.floor)
        logits = logit(probabilities)
    else:
        logits = ((scores.data - model.center) / model.scale).clip(-MAX_LOGIT, MAX_LOGIT)
        probabilities = expit(logits)
    log_ranks = np.log(_rank_within_rows(scores)) if model.on_log_rank else np.zeros(len(logits))
    return np.column_stack([np.ones(len(logits)), logits, probabilities, log_ranks])


def compute_model_terms(
    name: str, model: ModelWeights, scores: sparse.csr_array, labels: Sequence[str]
) -> sparse.csr_array:
    """Compute what one model adds to the logit of each cell that it scores."""
    is_valid = (scores.data >= 0) & (scores.data <= 1)
    if model.scale is None and not is_valid.all():
        cell = int(is_valid.argmin())
        row = int(np.searchsorted(scores.indptr, cell, "right")) - 1
        raise EntailError(
            f'The model "{name}": {format_row(row)}, column "{labels[scores.indices[cell]]}" holds '
            f"{scores.data[cell]:g}, but the fit saw probabilities. Pass scores on that scale."
        )
    coefficients = model.bias, model.on_logit, model.on_score, model.on_log_rank
    values = compute_model_features(model, scores) @ coefficients
    if label_centers := dict(model.label_centers):
        centers = np.array([label_centers.get(label, 0.0) for label in labels])
        values -= model.on_logit * centers[scores.indices]
    return sparse.csr_array((values, scores.indices, scores.indptr), scores.shape)


def combine_scores(combination: Combination, scores: ModelScores) -> sparse.csr_array:
    """Compute the combined probability of each cell that any model scores."""
    terms = [
        compute_model_terms(name, model, scores.matrices[name], scores.names).tocoo()
        for name, model in combination.models.items()
    ]
    cells = np.concatenate([each.coords for each in terms], axis=1)
    values = np.concatenate([each.data for each in terms])
    combined = sparse.csr_array((values, tuple(cells)), terms[0].shape)  # sums the models' terms
    priors = np.array([combination.label_priors.get(x, combination.prior) for x in scores.names])
    combined.data = expit((combined.data + priors[combined.indices]).clip(-MAX_LOGIT, MAX_LOGIT))
    return combined


def _rank_within_rows(scores: sparse.csr_array) -> FloatArray:
    """Rank each row's stored cells from 1, highest first. Equal scores share the best rank."""
    rows = np.repeat(np.arange(scores.shape[0]), np.diff(scores.indptr))
    order = np.lexsort((-scores.data, rows))
    is_first_of_tie = (np.diff(scores.data[order], prepend=np.nan) != 0) | (
        np.diff(rows, prepend=-1) != 0
    )
    first_of_tie = np.maximum.accumulate(np.where(is_first_of_tie, np.arange(len(order)), 0))
    ranks = np.empty(len(order))
    ranks[order] = first_of_tie - scores.indptr[rows] + 1
    return ranks
