"""The decisions, against a worked example and against enumeration."""

from itertools import product

import numpy as np
import pytest

from entail_logic import NaiveCredalClassifier
from entail_logic.credal.features import encode_features
from entail_logic.credal.network import DominanceTest

ROWS = np.repeat(list(product((0, 1), repeat=3)), [1, 3, 1, 1, 1, 5, 4, 4], axis=0)


def fit_model(X, Y, **parameters):
    return NaiveCredalClassifier(select_features=False, super_class=0, **parameters).fit(X, Y)


def compute_factors(model, X):
    dominance = DominanceTest(model.counts_, model.s, model.idm == "local")
    return next(dominance.iterate_factors(encode_features(np.asarray(X), model.features_)))


@pytest.mark.parametrize(
    ("idm", "expected_ratios", "decisions"),
    [
        ("local", [1.68, 0.3429, 1.7778, 0.8889, 0.56, 0.9408], [-1, -1]),
        ("global", [1.8, 0.4, 1.9556, 0.9778, 0.5977, 1.0759], [1, -1]),
    ],
)
def test_worked_example(idm, expected_ratios, decisions):
    model = fit_model(ROWS[:, 2:], ROWS[:, :2], idm=idm)
    flip_root, flip_child, keep_child, _ = compute_factors(model, [[1]])
    actual = [*flip_root[0], *flip_child[0, :, 0, 1], keep_child[0, 0, 0]]
    actual.append(flip_root[0, 0] + keep_child[0, 0, 0])
    assert np.exp(actual) == pytest.approx(expected_ratios, abs=5e-5)
    assert model.predict_credal([[1]]).tolist() == [decisions]
    assert model.predict([[1]]).tolist() == [[1, 0]]


def create_dataset(seed, label_count=3, feature_count=2, missing_rate=0.1):
    """Rows in which everything varies, with zero counts and missing values likely."""
    rng = np.random.default_rng(seed)
    row_count = rng.integers(6, 60)
    Y = (rng.random((row_count, label_count)) < rng.uniform(0.15, 0.85, label_count)).astype(int)
    X = Y[:, rng.integers(label_count, size=feature_count)].astype(float)
    X += rng.random((row_count, feature_count)) < 0.3
    X[rng.random(X.shape) < missing_rate] = np.nan
    X[:3], Y[:2] = np.arange(3)[:, None], np.arange(2)[:, None]
    return X, Y


def compute_vertices(X, Y, row, s):
    """For each table row of the network: its count, and its vertices under the local model.

    A table row is (label, feature or None, parent state); a feature's states are "has the
    value of `row`" and "has another".
    """
    rows = {(0, None, None): np.bincount(Y[:, 0], minlength=2)}
    for label, state in product(range(Y.shape[1]), (0, 1)):
        if label:
            rows[label, None, state] = np.bincount(Y[Y[:, 0] == state, label], minlength=2)
        for feature in np.flatnonzero(~np.isnan(row)):
            known = X[(Y[:, label] == state) & ~np.isnan(X[:, feature]), feature]
            rows[label, feature, state] = np.bincount(known != row[feature], minlength=2)
    extreme_priors = np.array([[1e-30, 1], [1, 1e-30]])
    return {key: (count + s * extreme_priors) / (count.sum() + s) for key, count in rows.items()}


def get_table_state(key, sequence):
    """The state that a sequence reads in a table row, or None if it does not read the row."""
    label, feature, parent = key
    if feature is not None:
        return 0 if sequence[label] == parent else None
    return sequence[label] if parent in (None, sequence[0]) else None


def decide_by_enumeration(sequences, compute_min_ratio):
    maximal = np.array(
        [c for c in sequences if all(compute_min_ratio(r, c) <= 1 + 1e-9 for r in sequences)]
    )
    return np.where(maximal.min(axis=0) == maximal.max(axis=0), maximal[0], -1)


@pytest.mark.parametrize("seed", range(40))
def test_local_model_equals_enumeration_of_vertices_and_pairs(seed):
    X, Y = create_dataset(seed, label_count=2 + seed % 3)
    s = [0.5, 1, 2][seed % 3]
    decided = fit_model(X, Y, idm="local", s=s).predict_credal(X[:6])
    for row, actual in zip(X[:6], decided, strict=True):
        vertices = compute_vertices(X, Y, row, s)

        def compute_min_ratio(rival, candidate, vertices=vertices):
            ratio = 1.0
            for key, corners in vertices.items():  # table rows vary independently
                numerator, denominator = (
                    get_table_state(key, rival),
                    get_table_state(key, candidate),
                )
                ratio *= min(
                    (1 if numerator is None else p[numerator])
                    / (1 if denominator is None else p[denominator])
                    for p in corners
                )
            return ratio

        expected = decide_by_enumeration(
            list(product((0, 1), repeat=Y.shape[1])), compute_min_ratio
        )
        assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("seed", range(25))
def test_global_model_decides_only_what_a_grid_of_priors_decides(seed):
    X, Y = create_dataset(seed, label_count=2)
    s, steps = 2, np.linspace(1e-9, 1 - 1e-9, 13)
    t1, t2_if_0, t2_if_1 = (grid.ravel() for grid in np.meshgrid(steps, steps, steps))
    prior = s * np.array(
        [[(1 - t1) * (1 - t2_if_0), (1 - t1) * t2_if_0], [t1 * (1 - t2_if_1), t1 * t2_if_1]]
    )
    label_priors = [prior.sum(axis=1), prior.sum(axis=0)]

    for row, actual in zip(X[:6], fit_model(X, Y, s=s).predict_credal(X[:6]), strict=True):

        def compute_min_ratio(rival, candidate, row=row):
            ratio = ((rival == Y).all(axis=1).sum() + prior[rival]) / (
                (candidate == Y).all(axis=1).sum() + prior[candidate]
            )
            for label, feature in product(range(2), np.flatnonzero(~np.isnan(row))):
                if rival[label] != candidate[label]:
                    for state, power in ((rival[label], 1), (candidate[label], -1)):
                        values = X[(Y[:, label] == state) & ~np.isnan(X[:, feature]), feature]
                        pseudo_count = label_priors[label][state]
                        count = (values == row[feature]).sum() + pseudo_count * (power < 0)
                        ratio = ratio * (count / (len(values) + pseudo_count)) ** power
            return ratio.min()

        expected = decide_by_enumeration(list(product((0, 1), repeat=2)), compute_min_ratio)
        assert ((actual == -1) | (actual == expected)).all()


def test_global_minimum_extreme_priors_the_prior_matches_a_fine_grid():
    interior_count = 0
    for seed in range(30):
        X, Y = create_dataset(seed, label_count=1, feature_count=5, missing_rate=0)
        s, x = 4, np.linspace(1e-9, 4 - 1e-9, 4001)
        actual = compute_factors(fit_model(X, Y, s=s), X[:5]).flip_root
        for row, a in product(range(5), (0, 1)):
            candidate, rival = X[Y[:, 0] == a], X[Y[:, 0] != a]
            curve = (len(rival) + s - x) / (len(candidate) + x)
            for candidate_count, rival_count in zip(
                (candidate == X[row]).sum(0), (rival == X[row]).sum(0), strict=True
            ):
                curve = (
                    curve
                    * rival_count
                    / (len(rival) + s - x)
                    * (len(candidate) + x)
                    / (candidate_count + x)
                )
            assert np.exp(actual[row, a]) == pytest.approx(curve.min(), rel=1e-4)
            interior_count += 0 < curve.argmin() < 4000
    assert interior_count > 20


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("eps", [0, 0.05])
@pytest.mark.parametrize("seed", range(25))
def test_local_decisions_are_a_subset_of_global_and_precise_ones(seed, eps):
    X, Y = create_dataset(seed, label_count=1 + seed % 6, feature_count=4)
    local_model, global_model = (fit_model(X, Y, idm=idm, eps=eps) for idm in ("local", "global"))
    local_decisions = local_model.predict_credal(X)
    global_decisions = global_model.predict_credal(X)
    precise = local_model.predict(X)
    assert ((local_decisions == -1) | (local_decisions == global_decisions)).all()
    assert ((global_decisions == -1) | (global_decisions == precise)).all()


@pytest.mark.parametrize("seed", range(10))
def test_precise_model_picks_the_most_probable_sequence(seed):
    X, Y = create_dataset(seed)
    sequences = list(product((0, 1), repeat=3))

    def compute_probability(sequence, row):
        parents = Y[Y[:, 0] == sequence[0]]
        result = len(parents) + 1 / 2
        for label, state in enumerate(sequence):
            if label:
                result *= ((parents[:, label] == state).sum() + 1 / 4) / (len(parents) + 1 / 2)
            for feature in np.flatnonzero(~np.isnan(row)):
                values = X[(Y[:, label] == state) & ~np.isnan(X[:, feature]), feature]
                result *= ((values == row[feature]).sum() + 1 / 6) / (len(values) + 1 / 2)
        return result

    model = fit_model(X, Y, eps=1)
    for row, actual, credal in zip(X, model.predict(X), model.predict_credal(X), strict=True):
        ranked = sorted(compute_probability(sequence, row) for sequence in sequences)
        assert compute_probability(actual, row) == pytest.approx(ranked[-1])
        if ranked[-1] > ranked[-2] * 1.001:
            assert credal.tolist() == actual.tolist()
