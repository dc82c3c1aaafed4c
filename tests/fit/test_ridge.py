import tracemalloc

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

from entail_logic.fit.adjustments import compute_large_term_count
from entail_logic.fit.ridge import LabelRegressions, RegressionPrior

ROW_COUNT, LABEL_COUNT = 150, 4
PRIOR = RegressionPrior(
    shared_scales=np.array([1.0, 0.5, 0.5]), label_scales=np.array([0.5, 0.2, 0.3])
)


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    features = np.vstack([np.ones(ROW_COUNT), rng.normal(size=(LABEL_COUNT + 1, ROW_COUNT))])
    feature_indices = np.array([[0, 1 + label, 1 + LABEL_COUNT] for label in range(LABEL_COUNT)])
    targets = rng.random((LABEL_COUNT, ROW_COUNT)) < expit(features[1:-1] - 0.5 * features[-1] - 1)
    return (
        features,
        feature_indices,
        np.zeros(targets.shape),
        targets,
        rng.random(targets.shape) < 0.9,
    )


def test_newton_fit_matches_a_general_optimizer(problem):
    features, feature_indices, _, targets, is_known = problem
    regressions = LabelRegressions(*problem)
    regressions.fit(PRIOR)
    designs = features[feature_indices] - regressions.feature_means[..., None]

    def compute_objective(flat):
        mean, coefficients = flat[:3], flat[3:].reshape(LABEL_COUNT, 3)
        logits = np.einsum("lf,lfr->lr", coefficients, designs)
        prior = 2.5 * np.log1p(((coefficients - mean) / PRIOR.label_scales) ** 2 / 4).sum()
        prior += ((mean / PRIOR.shared_scales) ** 2).sum() / 2
        return (is_known * (np.logaddexp(0, logits) - targets * logits)).sum() + prior

    expected = (
        minimize(compute_objective, np.zeros(3 + 3 * LABEL_COUNT)).x[3:].reshape(LABEL_COUNT, 3)
    )
    assert regressions.coefficients == pytest.approx(expected, abs=0.02)


def test_leave_one_out_logits_match_refitting_without_the_cell(problem):
    *data, is_known = problem
    held_out = LabelRegressions(*data, is_known).fit(PRIOR)
    for label, row in np.argwhere(is_known)[::40]:
        is_included = is_known.copy()
        is_included[label, row] = False
        refitted = LabelRegressions(*data, is_included).fit(PRIOR)
        assert held_out[label, row] == pytest.approx(refitted[label, row], abs=0.03)


def test_fit_holds_few_copies_of_the_hessians():
    label_count, feature_count, row_count = 1500, 40, 100
    rng = np.random.default_rng(0)
    features = np.vstack([np.ones(row_count), rng.normal(size=(200, row_count))])
    feature_indices = rng.integers(1, 201, (label_count, feature_count))
    feature_indices[:, 0] = 0
    targets = rng.random((label_count, row_count)) < 0.3
    offsets, cell_weights = np.zeros(targets.shape), np.ones(targets.shape)
    regressions = LabelRegressions(features, feature_indices, offsets, targets, cell_weights)
    scales = np.full(feature_count, 0.3)
    tracemalloc.start()
    try:
        regressions.fit(RegressionPrior(scales, scales))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * label_count * feature_count**2 * 8


def test_large_feature_set_shrinks_only_for_many_labels():
    assert [compute_large_term_count(count) for count in (10, 1000, 5000, 70_000)] == [
        64,
        64,
        28,
        8,
    ]
