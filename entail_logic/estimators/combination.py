"""The first step of a fit on several models: combining their scores into one."""

import warnings
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from entail_logic.data.containers import get_column_names, is_partitioned, to_pandas
from entail_logic.data.labels import to_label_matrix
from entail_logic.data.model_scores import read_model_scores
from entail_logic.data.scores import add_zero_cells
from entail_logic.estimators.inputs import read_scored_rows, select_distinct_rows
from entail_logic.fit.combination import CombinationFit, fit_combination
from entail_logic.rules.loader import RuleSource, to_rules
from entail_logic.utils.errors import EntailWarning
from entail_logic.weights.combination import combine_scores


def fit_combined_scores(
    scores: Mapping[str, Any],
    Y: Any,
    rules: RuleSource | list[RuleSource] | None = None,
    sample_weight: ArrayLike | None = None,
) -> tuple[Any, CombinationFit]:
    """Fit the combination of several models' `scores`. Returns the combined scores, and the fit.

    The rest of the fit then treats the combined scores as one model's.
    """
    scores = {name: to_pandas(x) if is_partitioned(x) else x for name, x in scores.items()}
    user_rules, headers = to_rules(rules), map(get_column_names, scores.values())
    label_names = to_label_matrix(Y).infer_names(*headers, user_rules.declared_labels or ()).names
    models = read_model_scores(scores, label_names)

    # Any scores of the same form tell how the labels align with the models' rows and names.
    pattern = reduce(add_zero_cells, models.matrices.values()).copy()
    pattern.data[:] = 0.5
    with warnings.catch_warnings(action="ignore", category=EntailWarning):  # the fit gives them
        labels = read_scored_rows(models.restore(pattern), Y, user_rules, dense=False).labels
    row_weights = np.ones(len(models.index))
    if sample_weight is not None:
        rows = select_distinct_rows(
            np.arange(len(row_weights))[:, None], labels, sample_weight, None, 2
        )
        row_weights[:] = 0
        row_weights[rows.indices] = rows.weights
    fit = fit_combination(models, labels, row_weights)
    return models.restore(combine_scores(fit.combination, models)), fit
